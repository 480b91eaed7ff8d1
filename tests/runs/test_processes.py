"""Envs that start processes of their own, and the workers of --subprocess-envs."""

import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import ddpg
import probe_envs
from helpers import PLUMBING, each, flags, probe, run, small, train


class Remote(probe_envs.Probe):
    """Runs a simulator beside it, and notes how that ended."""

    def __init__(self, how):
        super().__init__()
        if how == "fork":
            started = multiprocessing.Event()
            self.simulator = multiprocessing.get_context("fork").Process(target=lambda: started.set() or time.sleep(9))
            self.simulator.start()
            started.wait()
        else:
            self.simulator = subprocess.Popen(["sleep", "9"])

    def close(self):
        self.simulator.terminate()
        is_forked = hasattr(self.simulator, "join")
        with open("ends.txt", "a") as file:
            print(self.simulator.join() or self.simulator.exitcode if is_forked else self.simulator.wait(), file=file)


gym.register("Remote-v0", Remote)


@pytest.mark.parametrize(("how", "workers", "count"), [("fork", False, 3), ("fork", True, 4), ("exec", True, 4)])
def test_an_env_may_start_a_simulator_and_end_it(how, workers, count):
    assert train(ddpg, 1, env_id="Remote-v0", env_kwargs={"how": how}, subprocess_envs=workers)["eval_return"] == 1
    ends = Path("ends.txt").read_text().split()
    assert len(ends) == count and set(ends) <= {"-15", "143"}  # by SIGTERM, and not after its nine seconds


def test_a_forked_worker_leaves_cudas_generators_alone(monkeypatch):
    generator = torch.Generator().manual_seed(7)
    monkeypatch.setattr(torch.cuda, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    ddpg.seed_all(1)
    assert generator.initial_seed() == 7


@pytest.mark.slow
def test_a_spawned_workers_refusal_comes_back_and_its_prints_stay_off_stdout():
    source = Path(ddpg.__file__).read_text()
    source = source.replace("    main()\n", '    __import__("multiprocessing").set_start_method("spawn")\n    main()\n')
    Path("mine.py").write_text(source.replace("    # Your wrappers go here.", "    print('made', flush=True)  #"))
    settings = small(ddpg, num_envs=1, subprocess_envs=True, **probe(ddpg, "Quirky", quirk="large for multidiscrete"))
    done = run([sys.executable, "mine.py", *flags(settings)], status=2, timeout=120)
    assert "outside its observation space" in done.stderr.splitlines()[-1]
    assert done.stderr.count("made\n") == 2 and not done.stdout


@each(PLUMBING)
def test_an_env_may_lie_in_the_current_folder(script, monkeypatch):
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x])
    name = f"beside_{script.__name__}"
    Path(f"{name}.py").write_text("from probe_envs import Solo")
    settings = probe(script)
    assert train(script, 1, **settings | {"env_id": settings["env_id"].replace("probe_envs", name)})["steps"] == 40
