"""The scripts as a notebook or another program meets them, and on a machine that gets in their way."""

import json
import multiprocessing
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import ddpg
import helpers
from helpers import SCRIPTS, budget, each, probe, saved_steps, small, train


@each(SCRIPTS)
def test_the_caller_keeps_its_generators_and_threads(script):
    def draws(between):
        script.seed_all(5)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.get_num_threads()

    def work():
        train(script, 1, run_dir="run", threads=2, **brief, **probe(script))
        script.train(script.Args(resume="run", eval_only=True))
        script.load("run")

    brief = {"updates_per_iter": 1} if script is helpers.cql else {}  # two threads crawl on a busy machine
    assert draws(work) == draws(lambda: None)


@each(SCRIPTS)
def test_a_script_pasted_into_a_cell(script):
    cell = {"__name__": "__main__"}
    exec("from __future__ import annotations\n" + Path(script.__file__).read_text(), cell)
    assert f"__{script.__name__}__" in cell["train"](cell["Args"](**small(script, 1, **probe(script))))["run_dir"]


@each(SCRIPTS)
def test_a_callback_watches_and_ends_a_run(script):
    seen, args = [], script.Args(**small(script, 5, eval_every=40 if script is ddpg else 1, **probe(script)))
    result = script.train(args, on_evaluation=lambda *point: seen.append(point) or len(seen) == 2)
    assert seen == [(40, 1), (80, 1)] and json.loads(Path(result["run_dir"], "result.json").read_text())["steps"] == 80


def test_a_resume_with_nothing_to_do_says_why(capsys):
    train(ddpg, 1, run_dir="run")
    assert ddpg.train(ddpg.Args(resume="run"))["steps"] == 40
    assert "at step 40 of 40" in capsys.readouterr().err


def test_whole_numbers_may_be_written_as_floats(capsys):
    assert train(ddpg, total_timesteps=5e1, env_kwargs={"g": np.float32(9)}, hidden_sizes=(np.int64(4),))["steps"] == 50
    _, output = helpers.main(ddpg, [*helpers.flags(small(ddpg)), "--total-timesteps", "6e1"], capsys)
    assert json.loads(output.out)["steps"] == 60


@each(SCRIPTS)
def test_env_kwargs_may_be_a_dict(script):
    settings = probe(script, length=3, reward=2.0)
    as_dict = json.loads(settings["env_kwargs"]) | {"reward": np.float32(2)}
    result = train(script, 1, **settings | {"env_kwargs": as_dict})
    assert result["eval_return"] == 6 and script.load(result["run_dir"]).args.env_kwargs == settings["env_kwargs"]


@pytest.mark.slow
def test_a_closed_pipe_does_not_stop_a_run():
    reader, writer = multiprocessing.Pipe(duplex=False)
    reader.close()
    with helpers.started(ddpg, stderr=writer, **small(ddpg, run_dir="run")) as process:
        assert helpers.exit_status(process) == 0 and saved_steps("run") == 80


def test_nohup_still_ignores_a_closed_terminal():
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        result = ddpg.train(ddpg.Args(**small(ddpg, eval_every=40)), lambda *_: signal.raise_signal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert result["steps"] == 80


def test_stopping_evaluation_leaves_no_stale_return(capsys):
    train(ddpg, 1, run_dir="run")
    assert ddpg.train(ddpg.Args(resume="run", eval_episodes=0, **budget(ddpg, 2)))["eval_return"] is None


@pytest.mark.slow
def test_tracking_counts_steps_and_leaves_the_callers_own_run_open(monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": os.getcwd()}.items():
        monkeypatch.setenv(name, value)
    wandb, points = pytest.importorskip("wandb"), []
    log = wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, metrics, step: points.append((run, step, *metrics)))
    callers = wandb.init()
    try:
        train(ddpg, eval_every=40, track=True)
        (ours,) = {run for run, *_ in points}
        assert wandb.run is callers
        log(callers, {"mine": 1})
        with pytest.raises(wandb.errors.UsageError, match="finished"):
            log(ours, {"mine": 1})
    finally:
        wandb.teardown()
    assert [step for _, step, tag, *_ in points if tag == "eval/episodic_return"] == [40, 80]


@each(SCRIPTS)
def test_a_cuda_seed_that_waits_for_cuda_to_start_is_left_alone(script):
    torch.manual_seed(42)
    pending = torch.cuda._lazy_seed_tracker.get_calls()
    script.load(train(script, 1, **probe(script))["run_dir"])
    assert torch.cuda._lazy_seed_tracker.get_calls() == pending


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="'gama'"):
        ddpg.Args(gama=0.5)
