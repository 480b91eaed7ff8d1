"""benchmarks/defaults.py: its verdicts, and that it repeats no run."""

import math
import sys

import numpy as np
import pytest

from helpers import ROOT, module_at


@pytest.fixture
def defaults(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return module_at(ROOT / "benchmarks/defaults.py")


@pytest.mark.parametrize(("lead", "expected"), [(2.9, "ahead"), (2.8, "level"), (-2.8, "level"), (-2.9, "behind")])
def test_a_lead_counts_from_twice_its_standard_error(defaults, lead, expected):
    returns = np.array([-1.0, 1])  # each mean has a standard error of 1, and their difference of 1.41
    assert defaults.verdict(returns + lead, returns) == expected


@pytest.mark.parametrize(("goal", "shares"), [(5, (0.1, 0.3)), (7, (0.1, math.inf)), (9, (math.inf, math.inf))])
def test_a_return_that_is_lost_again_is_reached_but_not_kept(defaults, goal, shares):
    ours = np.array([[10, 1.0, 8], [20, 2, 0], [30, 3, 6]])
    assert defaults.time_shares(ours, np.array([[30, 10.0, goal]])) == shares


@pytest.mark.parametrize(("ours_on", "seconds"), [("theirs", 10), ("this", 45), ("a third", math.nan)])
def test_the_peer_is_timed_on_the_machine_of_our_runs(defaults, monkeypatch, tmp_path, ours_on, seconds):
    def train(algorithm, env_id, steps, seed):  # 0.3 seconds a step
        return type("Curve", (), {"points": [[steps, 0.3 * steps, 0]]})

    monkeypatch.setattr(defaults, "train_sb3", train)
    args = defaults.Args("ppo", results=tmp_path / "runs")
    run = {"algorithm": "ppo", "side": "sb3", "env_id": "E", "steps": 150, "machine": "theirs", "curve": [[150, 10, 7]]}
    timed = defaults.timed_on(ours_on, run, args, {"machine": "this"})
    np.testing.assert_allclose(timed["curve"], [[150, seconds, 7]])
    assert args.results.exists() == (ours_on == "this")


def test_a_run_is_repeated_only_under_other_defaults(defaults, monkeypatch, capsys):
    command = "defaults.py ddpg --envs Pendulum-v1 --seeds 1 --steps 1 --run ours --results x"
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(defaults, "describe_machine", lambda: {"machine": "any", "versions": "any"})
    monkeypatch.setattr(defaults.torch, "set_flush_denormal", lambda on: None)  # it would hold for the later tests
    trained = []
    for gamma in (0.99, 0.99, 0.9):
        monkeypatch.setitem(sys.modules["ddpg"].PRESETS, "quick", {"gamma": gamma, "eval_episodes": 1})
        defaults.main()
        output = capsys.readouterr()
        trained.append("ours, Pendulum-v1, seed 1" in output.err)
        assert "| Pendulum-v1 | -" in output.out
    assert trained == [True, False, True]
