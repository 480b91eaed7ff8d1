"""Runs of every stored format open today, whole. The folders in fixtures/ were written by each format's release."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic
import ppo_lr_schedule
from helpers import PPOS, ROOT, SCRIPTS, budget, checkpoint, close, contents, each, same
from reference_rl import migrate

OLD = range(1, ddpg.CHECKPOINT_FORMAT)


def stored(script, version, **args):
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}" / script.__name__, "run")
    if args:
        saved = checkpoint("run")
        torch.save(saved | {"args": saved["args"] | args}, "run/checkpoint.pt")
    return checkpoint("run")


def assert_predicts_as_stored(script):
    expected = json.loads(Path("run/expected.json").read_text())
    close(helpers.predict(script, script.load("run"), expected["obs"]), expected["action"])
    close(helpers.value(script, {"run_dir": "run"}, expected["obs"]), expected["value"], 1e-4)


def assert_rates(factor):
    """Each optimiser was last set to its flag's rate times the factor."""
    saved = checkpoint("run")
    flags = {".actor_optimizer": "actor_lr", ".critic_optimizer": "critic_lr", ".dual_optimizer": "alpha_lr"}
    rates = {key: float(part["param_groups"][0]["lr"]) for key, part in saved["parts"].items() if "optimizer" in key}
    assert rates and rates == pytest.approx(
        {key: factor * saved["args"][flags.get(key, "learning_rate")] for key in rates}
    )


@each(SCRIPTS)
@pytest.mark.parametrize("version", [*OLD, ddpg.CHECKPOINT_FORMAT])
def test_every_format_opens_and_goes_on(script, version):
    old, before = stored(script, version), Path("run/checkpoint.pt").read_bytes()
    assert old["format_version"] == version
    if version in OLD:
        with pytest.raises(script.BadInput, match="python -m reference_rl.migrate run"):
            script.load("run")
    migrate.migrate("run")
    assert version not in OLD or Path(f"run/checkpoint.format-{version}.pt").read_bytes() == before
    again = script.train(script.Args(resume="run", eval_only=True))
    assert (again["steps"], again["train_seconds"]) == (80, old["progress"][-1]["train_seconds"])
    assert_predicts_as_stored(script)
    assert script.train(script.Args(resume="run", **budget(script, 3)))["steps"] == 120
    last_factor = {cql: 1 / 120, ppo_lr_schedule: 0.9 * 0.99**3}.get(script, 1)  # PPO's chain has stepped once more
    assert_rates(last_factor)


RELEASED = ROOT / "tests/fixtures/format-4/release-0.3.0"  # stopped after 80 of 160 steps, by make_fixtures.py


@pytest.mark.parametrize(
    ("name", "script", "factor"),
    [
        ("ddpg", ddpg, (1 - 120 / 160) ** 2),
        ("cql", cql, 1 - 119 / 160),
        ("ppo_central_critic", ppo_central_critic, 1 - 2 / 4),
        ("ppo_lr_schedule", ppo_lr_schedule, 0.9 * 0.99**3 * (1 - 3 / 4)),
        ("native-envs", ppo_lr_schedule, 0.9 * 0.99**3 * (1 - 3 / 4)),
    ],
)
def test_a_run_that_stored_its_annealed_rate_goes_on_along_its_schedule(name, script, factor):
    shutil.copytree(RELEASED / name, "run")
    assert_predicts_as_stored(script)
    assert script.train(script.Args(resume="run"), on_evaluation=lambda *_: True)["steps"] == 120
    assert_rates(factor)


def test_a_stored_run_of_cql_keeps_its_plain_cloning():
    args = cql.Args(resume=RELEASED / "cql")
    assert (args.bc_beta, args.bc_limit, args.cql_weight, args.cql_temperature) == (0, 0.999, 0.4, 0.4)


def test_a_stored_run_of_the_central_critic_keeps_the_defaults_of_its_release():
    args = ppo_central_critic.Args(resume=RELEASED / "ppo_central_critic")
    assert (args.learning_rate, args.target_kl, args.hidden_gain) == (3e-3, None, 2**0.5)


def test_a_run_that_had_native_envs_resumes_from_the_command_line(capsys):
    shutil.copytree(RELEASED / "native-envs", "run")
    assert checkpoint("run")["args"]["native_envs"]
    status, output = helpers.main(ppo_lr_schedule, ["--resume", "run"], capsys)
    assert status == 0 and json.loads(output.out)["iterations"] == 4


@each(SCRIPTS)
def test_each_weight_keeps_its_own_moments(script):
    """In the fixtures, the old optimisers hold their weights in the order of the old state_dict."""
    old = stored(script, 3)["parts"]
    migrate.migrate("run")
    script.train(script.Args(resume="run"))  # restores all, and saves it again
    agent, new = script.load("run"), checkpoint("run")["parts"]
    for key in (key for key in old if "optimizer" in key):
        prefix = {".actor_optimizer": "actor", ".critic_optimizer": "critic", ".dual_optimizer": "log_"}.get(key)
        names = [x for x in old["agent"] if x.endswith(("weight", "bias", "log_std", "log_alpha", "log_multiplier"))]
        weights = [old["agent"][x] for x in names if prefix is None or x.startswith(prefix)]
        key_now = key.replace("networks", "learners")
        (group,) = script.optimizers_of(agent)[key_now].param_groups
        assert old[key]["state"] and len(new[key_now]["state"]) == len(old[key]["state"])
        for index, moments in new[key_now]["state"].items():
            (was,) = (i for i, x in enumerate(weights) if torch.equal(x, group["params"][index]))
            assert same(moments, old[key]["state"][was])


@pytest.mark.parametrize("version", OLD)
def test_the_replay_and_its_priorities_are_whole(version):
    old = stored(ddpg, version)["parts"]["buffer"]
    migrate.migrate("run")
    ddpg.train(ddpg.Args(resume="run"))
    new = checkpoint("run")["parts"]["buffer"]
    assert same(new["filled"], old["filled"] | {"priority": old["tree"][0][:80]}) and len(old["tree"][0].unique()) > 9
    assert (new["added"], new["max_priority"]) == (old["added"], old["max_priority"])


@each((ddpg, cql, *PPOS))
def test_a_rate_that_had_fallen_to_zero_starts_from_the_flag_again(script):
    old = stored(script, 3)
    for part in (x for name, x in old["parts"].items() if "optimizer" in name):
        part["param_groups"][0]["lr"] = 0.0
    torch.save(old, "run/checkpoint.pt")
    migrate.migrate("run")
    before = helpers.predict(script, script.load("run"), [0.3])
    script.train(script.Args(resume="run", **budget(script, 4)))
    rates = [x["param_groups"][0] for name, x in checkpoint("run")["parts"].items() if "optimizer" in name]
    assert all(x["lr"] > 0 for x in rates)
    assert helpers.predict(script, script.load("run"), [0.3]) != before


def test_a_stored_team_still_meets_the_goal_that_it_met():
    bar = stored(PPOS[0], 4)["progress"][1]["train_return"]
    assert PPOS[0].train(PPOS[0].Args(resume="run", eval_only=True, stop_reward=bar))["reached_stop_reward"]


def test_retired_flags_are_named():
    stored(ddpg, 3, calibration_rate=0.0, caution=4, recency=1, pessimistic=True)
    assert migrate.migrate("run")[1] == "a resume will train without the retired --caution 4, --pessimistic True"


@pytest.mark.parametrize("stop", [0, 1, 2])
def test_it_is_safe_to_interrupt_and_to_run_twice(stop, monkeypatch):
    def replace(path, target, plain=Path.replace):
        if next(calls) == stop:
            raise KeyboardInterrupt
        plain(path, target)

    stored(ddpg, 2)
    before, calls = Path("run/checkpoint.pt").read_bytes(), iter(range(9))
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        migrate.migrate("run")
    assert Path("run/checkpoint.pt").read_bytes() == before
    migrate.migrate("run")
    after = contents("run")
    migrate.migrate("run")
    assert contents("run") == after and after[Path("run/checkpoint.format-2.pt")] == before
    assert sorted(x.name for x in Path("run").glob("*.p*")) == ["checkpoint.format-2.pt", "checkpoint.pt"]


@pytest.mark.parametrize("cause", ["changed copy", "another process", "damaged", "newer release"])
def test_what_cannot_be_migrated_is_left_alone(cause, monkeypatch, capsys):
    saved = stored(ddpg, 3, **{"my_flag": 1} if cause == "changed copy" else {})
    if cause == "damaged":
        Path("run/checkpoint.pt").write_bytes(b"PK")
    if cause == "newer release":
        torch.save(saved | {"format_version": 99}, "run/checkpoint.pt")
    before = Path("run/checkpoint.pt").read_bytes()
    monkeypatch.setattr(sys, "argv", ["migrate", "run"])
    with closing(sqlite3.connect("run/lock")) as lock, pytest.raises(SystemExit, match="2"):
        lock.execute("BEGIN EXCLUSIVE" if cause == "another process" else "SELECT 1")  # as an old script locks it
        migrate.main()
    assert cause in capsys.readouterr().err and [x.read_bytes() for x in Path("run").glob("*.pt")] == [before]


def test_a_run_on_a_file_with_unknown_columns_goes_on():
    obs = np.linspace(-1, 1, 20)
    np.savez("data.npz", observations=obs, actions=obs, rewards=obs, terminals=obs > 0, shift=np.arange(20) % 3)
    saved = stored(cql, 3, dataset=(str(Path("data.npz").resolve()),))
    saved["parts"]["dataset"] = {"digest": ["as the old reader had it"]}
    torch.save(saved, "run/checkpoint.pt")
    assert "read differently" in migrate.migrate("run")[-1]
    assert cql.train(cql.Args(resume="run", stop_iters=3))["steps"] == 120


ON_DATASETS = ROOT / "tests/fixtures/format-4/cql-datasets"  # written by make_dataset_fixtures.py


@pytest.mark.parametrize("case", sorted(x.name for x in ON_DATASETS.iterdir()))
def test_a_released_run_goes_on_with_its_dataset_and_with_no_other(case):
    """Some of these are now read better, and a new run on some would be refused."""
    shutil.copytree(ON_DATASETS / case, "stored")
    dataset = tuple(sorted(Path("stored").glob("data*")))
    np.savez("other.npz", observations=np.eye(2), actions=np.full(2, 0.5), rewards=np.ones(2), terminals=np.ones(2))
    for _ in ("as the release saved it", "as it is saved today"):
        with pytest.raises(cql.BadInput):
            cql.train(cql.Args(resume="stored", dataset="other.npz"))
        before = checkpoint("stored")["progress"][0]
        assert cql.train(cql.Args(resume="stored", dataset=dataset, stop_iters=before + 1))["steps"] == before + 1


@pytest.mark.parametrize("column", ["observations", "actions", "rewards"])
def test_a_released_run_takes_changed_data_only_when_told_to(column):
    shutil.copytree(ON_DATASETS / "no-next-obs", "run")
    arrays = dict(np.load("run/data.npz"))
    np.savez("changed.npz", **arrays | {column: arrays[column] / 2})
    args = {"resume": "run", "dataset": "changed.npz", "stop_iters": 2}
    with pytest.raises(cql.BadInput, match="does not fit the dataset.*--accept-dataset"):
        cql.train(cql.Args(**args))
    migrate.migrate("run", take_dataset=True)
    assert cql.train(cql.Args(**args))["steps"] == 2


def test_a_copy_with_weights_of_its_own_is_left_alone():
    saved = stored(ddpg, 3)
    saved["parts"]["agent"]["encoder.0.weight"] = torch.ones(1)
    torch.save(saved, "run/checkpoint.pt")
    with pytest.raises(migrate.CannotMigrate, match="changed copy.*encoder"):
        migrate.migrate("run")
