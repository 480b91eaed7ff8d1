"""What all four scripts promise about runs: seeds, resuming, interrupts and checkpoints. See docs/running.md."""

import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic
import ppo_lr_schedule
from helpers import (
    PLUMBING,
    SCRIPTS,
    budget,
    checkpoint,
    contents,
    each,
    exit_status,
    probe,
    same,
    saved_steps,
    small,
    started,
    train,
    weights,
)
from reference_rl.run_folders import scalars


@each(SCRIPTS)
def test_a_resume_restores_every_part(script):
    result = train(script, 3, **({"prioritized": True} if script is ddpg else {}))
    before = checkpoint(result["run_dir"])
    assert any("optimizer" in name and part["state"] for name, part in before["parts"].items())
    again = script.train(script.Args(resume=result["run_dir"]))  # there is nothing left to do, but it saves anew
    after = checkpoint(result["run_dir"])
    assert same(before["parts"], after["parts"]) and before["progress"][0] == after["progress"][0]
    assert again["eval_return"] == result["eval_return"]


@each(SCRIPTS)
def test_a_larger_budget_extends_one_curve(script):
    first = train(script, 2, **probe(script), run_dir="run", eval_every=40 if script is ddpg else 1)
    shutil.copy("run/checkpoint.pt", "early.pt")
    for _ in range(2):  # the second time is as after a kill, with points logged beyond the checkpoint
        shutil.copy("early.pt", "run/checkpoint.pt")
        result = script.train(script.Args(resume="run", **budget(script, 4)))
    steps, _ = scalars(Path("run"), "eval/episodic_return")
    assert (steps // 40).tolist() == [1, 2, 3, 4] and steps[-1] == result["steps"]
    assert result["train_seconds"] > first["train_seconds"]


@each(SCRIPTS)
def test_eval_only_changes_nothing(script, capsys):
    result = train(script)
    before = contents(result["run_dir"])
    status, output = helpers.main(script, ["--resume", result["run_dir"], "--eval-only"], capsys)
    assert status == 0 and json.loads(output.out)["eval_return"] == result["eval_return"]
    assert contents(result["run_dir"]) == before


@each(PLUMBING)
def test_a_resume_refuses_other_settings(script, capsys):
    train(script, run_dir="run", gamma=0.5)
    before = contents("run")
    rate = "--critic-lr" if script in (ddpg, cql) else "--learning-rate"
    for words in ([rate, "0.123"], ["--gamma", "0.99"], ["--run-dir", "elsewhere"]):  # 0.99 is the default
        status, output = helpers.main(script, ["--resume", "run", *words], capsys)
        assert status == 2 and f"{words[0]} cannot change" in output.err
    status, output = helpers.main(script, ["--run-dir", "run"], capsys)
    assert status == 2 and "already holds a run" in output.err
    assert contents("run") == before


@each(PLUMBING)
def test_from_python_a_default_means_the_runs_own_value(script):
    first = train(script, run_dir="run", gamma=0.5)
    assert script.train(script.Args(resume="run", run_dir="run"))["steps"] == first["steps"]
    with pytest.raises(script.BadInput, match="--gamma cannot change"):
        script.train(script.Args(resume="run", gamma=script.Args.gamma))


def test_from_python_a_given_default_counts_as_on_the_command_line(capsys):
    trained = train(ddpg, 1, run_dir="run", env_kwargs='{"g": 2}')["eval_return"]
    _, output = helpers.main(ddpg, ["--resume", "run", "--eval-only", "--env-kwargs", "{}"], capsys)
    result = ddpg.train(ddpg.Args(resume="run", eval_only=True, env_kwargs="{}"))
    assert result["eval_return"] == json.loads(output.out)["eval_return"] != trained


@each(PLUMBING)
def test_a_run_that_opens_its_env_slowly_does_not_overwrite_one_that_finished_meanwhile(script, monkeypatch):
    def slow_env(*args, plain=script.make_env):
        monkeypatch.undo()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            train(script, 1, run_dir="run", seed=2)
        finished.update(contents(folder / "run"))
        return plain(*args)

    folder, finished = Path.cwd(), {}
    monkeypatch.setattr(script, "make_env", slow_env)
    with pytest.raises(script.BadInput, match="already holds a run"):
        train(script, run_dir=folder / "run")
    assert contents(folder / "run") == finished


@each(SCRIPTS)
def test_the_best_agent_is_kept_beside_the_last(script, monkeypatch):
    def evaluate(agent, *_):
        action = helpers.predict(script, agent, [0.5]).item()
        if action not in scores:
            scores[action] = next(returns)
        return {"eval_return": scores[action]}

    returns, scores = iter([1.0, 5.0, 2.0, 4.0]), {}
    monkeypatch.setattr(script, "evaluate", evaluate)
    settings = {"eval_every": 40, "learning_starts": 10} if script is ddpg else {"eval_every": 1}
    assert train(script, 3, run_dir="run", **settings, **probe(script, "Walk"))["eval_return"] == 2
    script.train(script.Args(resume="run", **budget(script, 4)))
    best, last = (helpers.predict(script, script.load("run", best=x), [0.5]).item() for x in (True, False))
    assert (scores[best], scores[last]) == (5, 4)


def test_the_best_agent_is_compared_on_the_same_episodes(monkeypatch):
    def evaluate(agent, args, *_):  # one episode flatters any agent
        return {"eval_return": agent.normalize.count.item() + 1000 * (args.eval_episodes == 1)}

    monkeypatch.setattr(ddpg, "evaluate", evaluate)
    train(ddpg, 1, run_dir="run")
    ddpg.train(ddpg.Args(resume="run", total_timesteps=80, eval_episodes=20))
    assert checkpoint("run", "best.pt")["progress"][0] == 80


@each(SCRIPTS)
def test_one_command_starts_a_run_and_goes_on_with_it(script, capsys):
    settings = small(script, 3, run_dir="run", resume="run", eval_every=40 if script is ddpg else 1, **probe(script))
    with pytest.raises(SystemExit):
        script.train(script.Args(**settings), lambda *_: signal.raise_signal(signal.SIGTERM))
    status, output = helpers.main(script, helpers.flags(settings), capsys)
    assert status == 0 and "at step 40 of 120" in output.err and json.loads(output.out)["steps"] == 120


def test_that_command_keeps_its_preset(capsys):
    words = helpers.flags(small(ddpg, 1, run_dir="run", resume="run", preset="paper"))
    assert [helpers.main(ddpg, words, capsys)[0] for _ in range(2)] == [0, 0]
    assert ddpg.load("run").args.noise == "ou"


@each(PLUMBING)
def test_no_signal_cuts_a_save_short(script, monkeypatch):
    def save_under_fire(*args, plain=torch.save):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        plain(*args)

    def interrupt(*_):
        monkeypatch.setattr(torch, "save", save_under_fire)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit, match="130"):
        script.train(script.Args(**small(script, 3, run_dir="run", eval_every=40 if script is ddpg else 1)), interrupt)
    assert saved_steps("run") == 40


def test_one_huge_reward_leaves_everything_finite():
    train(ddpg, run_dir="run", **probe(ddpg, fault="huge", after=5))
    assert weights("run").isfinite().all() and 0.5 < ddpg.load("run").reward_unit < 3


@pytest.mark.parametrize("part", ["reward_unit", "target_critics.0.net.0.bias"])
def test_nothing_non_finite_is_saved(part, monkeypatch):
    def spoil(agent, *args, plain=ddpg.Agent.update, **options):
        outcome = plain(agent, *args, **options)
        agent.state_dict()[part].fill_(torch.inf)
        return outcome

    train(ddpg, 1, run_dir="run", eval_episodes=0)
    before = checkpoint("run")["parts"]
    monkeypatch.setattr(ddpg.Agent, "update", spoil)
    with pytest.raises(ddpg.RunFailed, match="non-finite"):
        ddpg.train(ddpg.Args(resume="run", total_timesteps=42))
    assert same(checkpoint("run")["parts"], before)


@contextmanager
def files_limited_to(size):  # as on a full disk
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's writer dies
def test_a_disk_that_fills_under_the_logs_loses_nothing():
    with files_limited_to(100_000), pytest.raises(OSError, match="File too large"):
        train(ddpg, 100, run_dir="run", hidden_sizes=(2,), learning_starts=10**6, buffer_size=10, **probe(ddpg))
    assert saved_steps("run") > 0


@each(PLUMBING)
def test_an_old_peak_does_not_meet_a_new_goal(script):
    # A stand-in for a policy that gets worse: the first evaluation and the first iteration alone are paid.
    train(script, 1, run_dir="run", **probe(script, reward=1.0))
    saved = checkpoint("run")
    saved["args"] |= probe(script, reward=0.0)
    torch.save(saved, "run/checkpoint.pt")
    script.train(script.Args(resume="run", **budget(script, 2)))
    result = script.train(script.Args(resume="run", stop_reward=0.5, **budget(script, 3)))
    assert (result["steps"], result["reached_stop_reward"]) == (120, False)


@each(PLUMBING)
def test_a_failed_tracking_login_leaves_the_run_as_it_was(script, monkeypatch):
    def refuse(**_):
        raise PermissionError("not logged in")

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=refuse))
    train(script, run_dir="run")
    before = contents("run")
    with pytest.raises(PermissionError):
        script.train(script.Args(resume="run", track=True))
    assert before.items() <= contents("run").items()


@pytest.mark.slow
def test_a_worker_that_dies_ends_the_run():
    settings = small(ddpg, 5, run_dir="run", subprocess_envs=True, **probe(ddpg, fault="die", after=30))
    with started(ddpg, **settings) as process:
        assert exit_status(process) == 1
    assert saved_steps("run") == 60


@each(PLUMBING)
@pytest.mark.parametrize("cause", ["missing, damaged", "wrong checksum", "another script", "another format", "not fit"])
def test_an_unusable_checkpoint_is_refused(script, cause, capsys):
    train(script, run_dir="run")
    path, saved = Path("run/checkpoint.pt"), checkpoint("run")
    if cause == "not fit":
        saved["args"] |= probe(script, obs="pair")
    changes = {
        "another script": {"algorithm": "other"},
        "another format": {"format_version": script.CHECKPOINT_FORMAT + 1},
    }
    torch.save(saved | changes.get(cause, {}), path)
    if cause == "missing, damaged":
        path.write_bytes(path.read_bytes()[:-100])
    if cause == "wrong checksum":  # within a weight, where torch would not notice
        weight = max(saved["parts"]["agent"].values(), key=torch.numel).numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    before = contents("run")
    for extra in ([], ["--eval-only"]):
        status, output = helpers.main(script, ["--resume", "run", *extra], capsys)
        assert status == 2 and cause in " ".join(output.err.replace("│", "").split())  # tyro may draw a box around it
    assert contents("run") == before


@each(PLUMBING)
def test_load_imports_nothing_that_a_checkpoint_names(script):
    train(script, run_dir="run")
    Path("trap.py").write_text("open('sprung', 'w')")
    saved = checkpoint("run")
    saved["args"]["env_id"] = "trap:Env-v0"
    torch.save(saved, "run/checkpoint.pt")
    assert isinstance(script.load("run"), script.Agent) and not Path("sprung").exists()


@each(PLUMBING)
def test_a_checkpoint_from_a_gpu_opens_without_one(script, monkeypatch):
    with monkeypatch.context() as patch:  # a file differs only in the device that it names for each tensor
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        train(script, run_dir="run", cuda=True)
    assert b"cuda:0" in Path("run/checkpoint.pt").read_bytes()
    assert script.train(script.Args(resume="run", **budget(script, 3)))["steps"] >= 120


@each(PLUMBING)
def test_a_failed_write_leaves_the_previous_checkpoint(script):
    wide = {"hidden_sizes": (128, 128), "eval_episodes": 0}  # so that the checkpoint is the largest file
    train(script, 1, run_dir="run", **wide, **probe(script))
    before = Path("run/checkpoint.pt").read_bytes()
    with files_limited_to(len(before) // 2), pytest.raises((OSError, RuntimeError)):
        script.train(script.Args(resume="run", **budget(script, 2)))
    assert Path("run/source_step_40.py").stat().st_size == len(script.SOURCE)
    assert Path("run/checkpoint.pt").read_bytes() == before


@each(PLUMBING)
def test_default_folders_are_distinct_and_legal_on_windows(script):
    settings = {"env_id": "probe_envs:ns/Probe-v0"} if script is not ppo_central_critic else probe(script)
    results = [train(script, 1, exp_name='a<b>"|?*\\', **settings) for _ in range(2)]
    folders = {Path(x["run_dir"]) for x in results}
    assert len(folders) == 2
    assert all(x.parent == Path("runs") and not re.search(r'[<>:"/\\|?*]', x.name) for x in folders)


def sessions():
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            yield os.getsid(int(folder.name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "number"), [(ddpg, signal.SIGINT), (ppo_lr_schedule, signal.SIGTERM), (cql, signal.SIGHUP)]
)
def test_an_interrupt_saves_and_leaves_no_process(script, number):
    workers = {"subprocess_envs": True} if hasattr(script.Args, "subprocess_envs") else {}
    settings = small(
        script, 10**5, run_dir="my run", eval_every=40 if script is ddpg else 1, **workers, **probe(script, "Walk")
    )
    with started(script, **settings) as process:
        helpers.wait_for(lambda: saved_steps("my run") > 0)
        os.killpg(process.pid, number)  # the whole group, as a terminal and a cluster do
        assert exit_status(process) == 128 + number
        assert process.pid not in sessions()  # its workers have groups of their own, but stay in its session
    errors = Path("stderr.txt").read_text()
    steps = saved_steps("my run")
    assert f"saved my run at step {steps:,}" in errors and "Traceback" not in errors
    assert not Path("my run/result.json").exists() and (script is not ppo_lr_schedule or steps % 40 == 0)
    assert script.train(script.Args(resume="my run", **budget(script, steps // 40 + 2)))["steps"] > steps


@pytest.mark.parametrize("moment", ["update", "evaluation"])
def test_cql_resumes_bit_for_bit(moment, monkeypatch):
    settings = {
        "lagrange_target": 1.0,
        "bc_updates": 14,
        "eval_every": 1,
        "updates_per_iter": 8,
        "max_episode_steps": 20,
    }
    unbroken = train(cql, 3, **settings)
    interrupt_at_call(monkeypatch, cql.Agent, "update" if moment == "update" else "predict", 11)
    with pytest.raises(SystemExit, match="143"):
        train(cql, 3, run_dir="run", **settings)
    assert saved_steps("run") == (11 if moment == "update" else 8)
    resumed = cql.train(cql.Args(resume="run"))
    assert torch.equal(weights("run"), weights(unbroken["run_dir"]))
    assert resumed["eval_return"] == unbroken["eval_return"]


def interrupt_at_call(monkeypatch, owner, name, number):
    plain, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*args, **kwargs):
        if next(calls) == number:
            signal.raise_signal(signal.SIGTERM)
        return plain(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


def test_an_interrupt_costs_ddpg_no_update(monkeypatch):
    interrupt_at_call(monkeypatch, ddpg.Agent, "update", 5)
    with pytest.raises(SystemExit):
        train(ddpg, 3, run_dir="run", train_every=1000)
    assert ddpg.train(ddpg.Args(resume="run"))["updates"] == 80


@each(PLUMBING)
def test_a_goal_survives_an_interrupted_evaluation_and_a_resume(script, monkeypatch):
    interrupt_at_call(monkeypatch, script, "evaluate", 1)
    with pytest.raises(SystemExit):
        train(script, 5, run_dir="run", stop_reward=-1e9, eval_every=40 if script is ddpg else 1, **probe(script))
    first, again = (script.train(script.Args(resume="run")) for _ in range(2))
    assert first["reached_stop_reward"] and again["reached_stop_reward"] and first["steps"] == again["steps"] <= 80


@pytest.mark.slow
def test_a_run_survives_kills_and_keeps_others_out():
    moments, steps = random.Random(0), 0
    settings = small(ddpg, 10**4, run_dir="run", checkpoint_seconds=0.0)
    for _ in range(3):
        with started(ddpg, **settings) as process:
            helpers.wait_for(lambda: saved_steps("run") > steps or not process.is_alive())  # noqa: B023
            with pytest.raises(ddpg.BadInput, match="another process"):
                ddpg.train(ddpg.Args(resume="run"))
            time.sleep(moments.uniform(0, 0.1))
        assert process.exitcode == -signal.SIGKILL and saved_steps("run") > steps
        steps, settings = saved_steps("run"), {"resume": "run"}
    Path("run/checkpoint.partial").write_bytes(b"PK")  # as a kill in a save leaves it
    assert ddpg.train(ddpg.Args(resume="run", **budget(ddpg, steps // 40 + 5)))["steps"] > steps
    assert (np.diff(scalars(Path("run"), "charts/SPS")[0]) > 0).all()


@pytest.mark.slow
def test_a_kill_before_the_first_checkpoint_leaves_the_folder_free():
    with started(ddpg, **small(ddpg, run_dir="run", **probe(ddpg, fault="hang", after=10))):
        helpers.wait_for(Path("hanging").exists)
    assert Path("run/args.json").exists() and saved_steps("run") < 0
    assert train(ddpg, run_dir="run", **probe(ddpg))["steps"] == saved_steps("run") == 80


def test_slow_saves_come_less_often(monkeypatch):
    clock, saves, plain = [0.0], [], torch.save

    def save_in_three_seconds(*args):
        clock[0] += 3
        saves.append(clock[0])
        plain(*args)

    def step_in_one_second(*args, add=ddpg.ReplayBuffer.add):
        clock[0] += 1
        return add(*args)

    monkeypatch.setattr(ddpg, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch, "save", save_in_three_seconds)
    monkeypatch.setattr(ddpg.ReplayBuffer, "add", step_in_one_second)
    train(ddpg, 20, learning_starts=10**6)
    assert np.diff(saves)[:3].tolist() == [100] * 3  # 3% of the time
