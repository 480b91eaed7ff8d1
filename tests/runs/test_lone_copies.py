"""A script that is copied alone into an empty folder trains, resumes and loads, with no package to import."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
from helpers import ENVIRONMENT, SCRIPTS, budget, each, flags, run, saved_steps, small, train, weights

OBS = np.linspace(-1, 1, 21)[:, None]
ARRAYS = {"observations": OBS[:-1], "actions": 2 * OBS[:-1], "rewards": OBS[1:, 0], "next_observations": OBS[1:]}
ARRAYS |= {"terminals": np.arange(20) == 19, "timeouts": np.zeros(20, bool)}
ON_A_FILE = {"dataset": "log.npz", "action_low": -2, "action_high": 2}
WITHOUT_THE_PACKAGE = """
import json, runpy, sys
sys.modules["reference_rl"] = None
for name, *words in json.loads(sys.argv[1]):
    sys.argv = [name, *words]
    runpy.run_path(name, run_name="__main__")["load"](words[-1])
"""


def without_the_package(script, monkeypatch):
    for name in ["reference_rl", *(name for name in sys.modules if name.startswith("reference_rl."))]:
        monkeypatch.setitem(sys.modules, name, None)
    return helpers.module_at(Path(shutil.copy(script.__file__, "mine.py")).resolve())


@pytest.mark.slow
def test_in_another_process_each_gives_the_weights_that_it_gives_here():
    """One process for all four, since the imports take longer than the runs."""
    commands = []
    for script in SCRIPTS:
        settings = small(script, eval_every=40 if script is ddpg else 1, cuda=True)
        commands.append([shutil.copy(script.__file__, "."), *flags(settings), "--run-dir", script.__name__])
    environment = ENVIRONMENT | {"PYTHONPATH": "", "PYTHONHASHSEED": "7", "CUDA_VISIBLE_DEVICES": ""}
    done = run([sys.executable, "-c", WITHOUT_THE_PACKAGE, json.dumps(commands)], env=environment)
    assert done.stderr.count("no GPU") == 4 and "it/s" not in done.stderr  # a log file gets no progress bar

    for script, line in zip(SCRIPTS, done.stdout.splitlines(keepends=True), strict=True):
        folder = Path(script.__name__)
        assert torch.equal(weights(folder), weights(train(script)["run_dir"]))
        assert not torch.equal(weights(folder), weights(train(script, seed=2)["run_dir"]))
        assert line == (folder / "result.json").read_text()
        assert {"run_dir", "steps", "eval_return", "train_seconds", "reached_stop_reward"} <= json.loads(line).keys()
        assert json.loads((folder / "args.json").read_text())["hidden_sizes"] == [16, 16]


@each(SCRIPTS)
def test_it_trains_resumes_and_loads(script, monkeypatch, capsys):
    np.savez("log.npz", **ARRAYS)
    mine, data = without_the_package(script, monkeypatch), ON_A_FILE if script is cql else {}
    assert helpers.main(mine, flags(small(script, run_dir="run", **data)), capsys)[0] == 0
    before = weights("run")
    assert helpers.main(mine, flags({"resume": "run"} | budget(script, 3)), capsys)[0] == 0
    assert saved_steps("run") == 120 and not torch.equal(weights("run"), before)
    assert helpers.same(mine.load("run").state_dict(), helpers.checkpoint("run")["parts"]["agent"])


def test_cql_learns_from_an_npz_as_with_the_package_and_each_resumes_the_others_run(monkeypatch):
    np.savez("log.npz", **ARRAYS)
    settings = small(cql, 1, dataset="log.npz", action_low=(-2,), action_high=(2,))
    cql.train(cql.Args(run_dir="with", **settings))
    with monkeypatch.context() as patch:
        mine = without_the_package(cql, patch)
        mine.train(mine.Args(run_dir="without", **settings))
        assert mine.READERS is None and torch.equal(weights("with"), weights("without"))
        mine.train(mine.Args(resume="with", stop_iters=2))
    assert cql.train(cql.Args(resume="without", stop_iters=2))["steps"] == 80
    assert torch.equal(weights("with"), weights("without"))


@pytest.mark.parametrize(
    ("settings", "arrays", "message"),
    [
        ({"dataset": "missing.npz"}, {}, "missing.npz must be one .npz file"),
        ({"dataset": "mine.py"}, {}, "mine.py must be one .npz file"),
        ({"action_low": ()}, {}, "give --env-id, or --action-low and --action-high"),
        ({}, {"timeouts": np.zeros(19)}, "timeouts needs 20 rows"),
        ({}, {"observations": np.nan * OBS[:-1]}, "observations needs 20 rows of finite numbers"),
        ({}, {"actions": 50 * OBS[:-1]}, "do not fit the bounds"),
    ],
)
def test_cql_refuses_a_file_that_it_cannot_use_in_a_sentence(settings, arrays, message, monkeypatch, capsys):
    np.savez("log.npz", **ARRAYS | arrays)
    status, output = helpers.main(without_the_package(cql, monkeypatch), flags(ON_A_FILE | settings), capsys)
    assert status == 2 and message in output.err and not Path("runs").exists()
