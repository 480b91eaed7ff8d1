"""The scripts as a notebook or another program meets them, and on a machine that gets in their way."""

import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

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
        train(script, 1, run_dir="run", threads=2, **probe(script))
        script.train(script.Args(resume="run", eval_only=True))
        script.load("run")

    assert draws(work) == draws(lambda: None)


@each(SCRIPTS)
def test_a_script_pasted_into_a_cell(script):
    cell = {"__name__": "__main__"}
    exec("from __future__ import annotations\n" + Path(script.__file__).read_text(), cell)
    assert f"__{script.__name__}__" in cell["train"](cell["Args"](**small(script, 1, **probe(script))))["run_dir"]
    choice = "noise" if script is ddpg else "anneal_lr"
    with pytest.raises(cell["BadInput"], match="must be one of"):
        cell["train"](cell["Args"](**{choice: "other"}))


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


def test_any_experiment_name_gives_a_folder_and_stays_text():
    result = train(ddpg, 1, exp_name="a|b\n<img>" + "é" * 300)
    (event,) = EventAccumulator(result["run_dir"]).Reload().Tensors("hyperparameters/text_summary")
    assert json.loads(event.tensor_proto.string_val[0].strip(b"`"))["exp_name"].startswith("a|b\n<img>")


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


def test_a_refused_rename_is_tried_again(monkeypatch):
    def replace(path, target):
        if next(refusals):
            raise PermissionError("in use by another process")
        os.replace(path, target)

    refusals = itertools.cycle([True, False])
    monkeypatch.setattr(Path, "replace", replace)
    train(ddpg, 1, run_dir="run")
    assert saved_steps("run") == 40 and Path("run/best.pt").exists() and Path("run/result.json").exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (None, 1)])
def test_tracking_tells_an_interrupt_from_a_failure(number, status, monkeypatch):
    class Tracker:
        init, log, finish = (
            (lambda self, **_: self),
            (lambda *_, step: None),
            (lambda _, exit_code: ends.append(exit_code)),
        )

    ends = []
    monkeypatch.setitem(sys.modules, "wandb", Tracker())
    with pytest.raises(SystemExit if number else TypeError):
        ddpg.train(ddpg.Args(**small(ddpg, eval_every=40, track=True)), lambda *_: signal.raise_signal(number))
    assert ends == [status]


def test_stopping_evaluation_leaves_no_stale_return(capsys):
    train(ddpg, 1, run_dir="run")
    assert ddpg.train(ddpg.Args(resume="run", eval_episodes=0, **budget(ddpg, 2)))["eval_return"] is None


def test_trackings_axis_counts_steps(monkeypatch):
    points = []
    tracker = SimpleNamespace(log=lambda metrics, step: points.append((step, *metrics)), finish=lambda exit_code: None)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: tracker))
    train(ddpg, eval_every=40, track=True)
    assert [step for step, tag, *_ in points if tag == "eval/episodic_return"] == [40, 80]


@each(SCRIPTS)
def test_a_cuda_seed_that_waits_for_cuda_to_start_is_left_alone(script):
    torch.manual_seed(42)
    pending = torch.cuda._lazy_seed_tracker.get_calls()
    script.load(train(script, 1, **probe(script))["run_dir"])
    assert torch.cuda._lazy_seed_tracker.get_calls() == pending


def test_denormal_floats_are_flushed_in_a_run_and_not_after_it():
    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU cannot flush denormal floats")
    seen = []
    ddpg.train(ddpg.Args(**small(ddpg, 1)), lambda *_: seen.append((torch.tensor(1e-37) / 100).item()))
    assert seen == [0] and (torch.tensor(1e-37) / 100).item() > 0


def test_a_setting_outside_args_is_refused():
    with pytest.raises(ddpg.BadInput, match="bonus is not declared in Args itself"):
        ddpg.train(dataclasses.make_dataclass("Mine", [("bonus", float, 0.1)], bases=(ddpg.Args,))())
    with pytest.raises(TypeError, match="'gama'"):
        ddpg.train(ddpg.Args(gama=0.5))
