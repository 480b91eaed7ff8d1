"""The companions in minimal/: each is held to its full script, weight for weight."""

import ast
import dataclasses
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cql
import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import COMPANION, ENVIRONMENT, SCRIPTS, both_tiers, each, flags, probe, run, train, train_companion

MOST_LINES = {ddpg: 260, ppo: 260, cql: 310, central: 340}
SPEAKER = {"env_id": "mpe2.simple_speaker_listener_v4"}
PAIRS = {
    "ddpg-pendulum": (ddpg, {"units": 7}),
    "ddpg-wrapping": (ddpg, {"buffer_size": 30, "n_step": 5, "anneal_lr_after": 60, **probe(ddpg, "Walk")}),
    "ddpg-terminating": (ddpg, {"learning_starts": 5, "seed": 7, **probe(ddpg, length=4, action="matrix")}),
    "ddpg-recent": (ddpg, {"buffer_size": 30, "recency": 3, "caution": 4, **probe(ddpg, end="truncated")}),
    "ddpg-falling": (ddpg, {"learning_starts": 5, "recency": 3, "caution": 4, **probe(ddpg, length=25)}),
    "ddpg-uneven": (ddpg, {"n_step": 1, **probe(ddpg, "Target", action="uneven", best=[12, 0.02])}),
    "cql-pendulum": (cql, {"units": 5}),
    "cql-lagrange": (cql, {"lagrange_target": 1.0, "cql_temperature": 0.5, "seed": 7, **probe(cql, "Walk")}),
    "cql-uneven": (cql, probe(cql, "Target", action="uneven", best=[12, 0.02])),
    "cql-file": (cql, {"dataset": "data.npz", "env_id": "Pendulum-v1", "n_step": 5}),
    "cql-unmarked": (cql, {"dataset": "unmarked.npz", "env_id": "Pendulum-v1"}),
    "ppo-cartpole": (ppo, {"units": 25, "lr_const_iters": 3}),
    "ppo-pendulum": (ppo, {"units": 12, "env_id": "Pendulum-v1", "ent_coef": 0.01, "lr_const_iters": 0, "seed": 7}),
    "ppo-discrete": (ppo, probe(ppo, "Target", action="discrete", best=-1)),
    "ppo-uneven": (ppo, {"num_minibatches": 3, **probe(ppo, "Target", action="uneven", best=[12, 0.02])}),
    "central-game": (central, {"units": 25}),
    "central-unlike": (central, {"env_id": "probe_envs:Unlike", "env_kwargs": '{"order": "cab"}', "seed": 7}),
    "central-speaker": (central, SPEAKER),
    "central-box": (central, {"units": 8, "env_kwargs": '{"continuous_actions": true}', **SPEAKER}),
}


def write_dataset(name="data.npz", **changes):
    """Episodes of 7 steps, of which every second terminates."""
    random, step = np.random.default_rng(0), np.arange(1, 701)
    obs = random.normal(size=(701, 3))
    arrays = {"observations": obs[:-1], "next_observations": obs[1:], "terminals": step % 14 == 0}
    arrays |= {
        "actions": random.uniform(-2, 2, (700, 1)),
        "rewards": random.normal(size=700),
        "timeouts": step % 7 == 0,
    }
    np.savez(name, **{key: x for key, x in (arrays | changes).items() if x is not None})


def distance(companion, result, script):
    ours, theirs = dict(companion.named_parameters()), dict(script.load(result["run_dir"]).named_parameters())
    assert ours.keys() == theirs.keys()
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


@pytest.mark.parametrize("pair", PAIRS)
def test_both_tiers_end_with_the_same_weights(pair, capsys):
    script, settings = PAIRS[pair]
    write_dataset()
    write_dataset("unmarked.npz", timeouts=None, terminals=np.arange(700) == 50)
    companion, printed = train_companion(script, **settings), capsys.readouterr().out
    result = train(script, **both_tiers(script, **settings))
    # An off-centre Box rounds on its way to the env and back, which only the full central critic takes.
    assert distance(companion, result, script) <= (1e-5 if pair == "central-box" else 0)
    step, eval_return = re.fullmatch(r"step (\d+): evaluation return (\S+)", printed.splitlines()[-1]).groups()
    assert int(step) == result["steps"] and float(eval_return) == pytest.approx(result["eval_return"], abs=0.01)


@pytest.mark.parametrize(("rows", "unit"), [(50_000, 3), (400_000, 1.5), (1_200_000, 3 / 10**0.5)])
def test_more_data_shrinks_cqls_unit_of_reward_up_to_a_million_rows(rows, unit):
    obs, column = np.zeros((rows, 3), "f"), np.zeros(rows, "f")
    np.savez("big", observations=obs, next_observations=obs, actions=column, rewards=column - 3, terminals=column + 1)
    settings = {"dataset": "big.npz", "env_id": "Pendulum-v1", "eval_episodes": 1, "units": 1}
    assert train_companion(cql, **settings).reward_unit == pytest.approx(unit)
    assert cql.load(train(cql, **both_tiers(cql, **settings))["run_dir"]).reward_unit == pytest.approx(unit)


@each(SCRIPTS)
def test_a_control_differs(script):
    assert distance(train_companion(script, gamma=0.9), train(script, **both_tiers(script)), script) > 1e-4


@each(SCRIPTS)
def test_the_flags_are_a_subset_with_the_same_defaults(script):
    ours, theirs = dataclasses.asdict(COMPANION[script].Args()), dataclasses.asdict(script.Args())
    assert ours.pop("dataset", None) is None and not theirs.get("dataset")  # one file here, and any number there
    assert ours.items() <= theirs.items()


@each(SCRIPTS)
def test_a_companion_is_short_and_needs_five_packages(script):
    source = Path(COMPANION[script].__file__).read_text()
    nodes = list(ast.walk(ast.parse(source)))
    modules = [x.module for x in nodes if isinstance(x, ast.ImportFrom)]
    modules += [name.name for x in nodes if isinstance(x, ast.Import) for name in x.names]
    assert {x.split(".")[0] for x in modules} <= {"torch", "numpy", "gymnasium", "tyro", *sys.stdlib_module_names}
    assert source.count("\n") <= MOST_LINES[script]


@pytest.mark.slow
@each(SCRIPTS)
def test_a_lone_copy_runs_and_saves_its_weights(script):
    settings = {name: x for name, x in both_tiers(script, cuda=True).items() if hasattr(COMPANION[script].Args, name)}
    words = [sys.executable, shutil.copy(COMPANION[script].__file__, "."), *flags(settings)]
    done = run(words, env=ENVIRONMENT | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""})
    (path,) = Path("runs").glob("*/agent.pt")
    assert "training on cpu" in done.stdout and list(path.parent.glob("events.*"))
    torch.testing.assert_close(torch.load(path), train_companion(script).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("script", "settings", "changes"),
    [
        *((x, probe(x, action=action), {}) for x in SCRIPTS for action in ("multibinary", "infinite", "huge")),
        *((x, probe(x, action="multidiscrete"), {}) for x in (ppo, central)),
        (central, {"env_id": "probe_envs:Shifts"}, {}),
        (central, {"env_id": "mpe2.simple_spread_v4:env"}, {}),
        *(
            (central, {"env_id": "probe_envs:Masked", "env_kwargs": json.dumps({"where": x})}, {})
            for x in ("obs", "info")
        ),
        (cql, {"dataset": "data.npz"}, {}),
        (cql, {"dataset": "data.json", "env_id": "Pendulum-v1"}, {}),
        (cql, {"dataset": "data.npz", "env_id": "MountainCarContinuous-v0"}, {}),
        (cql, {"dataset": "data.npz", "env_id": "Pendulum-v1"}, {"next_observations": None}),
        (cql, {"dataset": "data.npz", "env_id": "Pendulum-v1"}, {"actions": np.full((700, 1), 9.0)}),
        (cql, {"dataset": "data.npz", "env_id": "Pendulum-v1"}, {"rewards": np.full(700, np.nan)}),
    ],
)
def test_a_refusal_is_one_line_that_names_the_full_script(script, settings, changes):
    write_dataset(**changes)
    with pytest.raises(SystemExit, match=rf"^.*{script.__name__}\.py.*$"):
        train_companion(script, **settings)
