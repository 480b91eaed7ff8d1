"""Ways to run the four scripts alike."""

import importlib.util
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import cql
import ddpg
import ppo_central_critic
import ppo_lr_schedule
from reference_rl.run_folders import scalars

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
SCRIPTS = (ddpg, cql, ppo_central_critic, ppo_lr_schedule)
ONLINE, PPOS = (ddpg, ppo_central_critic, ppo_lr_schedule), (ppo_central_critic, ppo_lr_schedule)
PLUMBING = (ddpg, ppo_central_critic)  # it is the same text in all four, so the two most unlike scripts test it
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT / 'tests'}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": "1"}
FEW_LARGE_STEPS = {"learning_rate": 5e-3, "update_epochs": 4, "target_kl": None}
SMALL = {  # one iteration, or ddpg's warm-up, is UNIT steps
    ddpg: {"learning_starts": 40, "batch_size": 32, "num_envs": 2},
    cql: {"updates_per_iter": 40, "batch_size": 32, "cql_rows": 8, "random_steps": 200},
    ppo_central_critic: {"num_envs": 2, "num_steps": 20, "num_minibatches": 2},
    ppo_lr_schedule: {"num_envs": 2, "num_steps": 20, "num_minibatches": 2} | FEW_LARGE_STEPS,
}
UNIT = 40


def module_at(path):
    spec = importlib.util.spec_from_file_location(f"{Path(path).parent.name}_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def edited(script, *edits):
    """A copy of the script, as a module, in which each old text has given way to its new one."""
    source = Path(script.__file__).read_text()
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    return module_at(Path("mine.py").resolve())


def after_init(monkeypatch, owner, change):
    """Calls change(instance) on each new instance of the class."""
    plain = owner.__init__
    monkeypatch.setattr(owner, "__init__", lambda self, *args: plain(self, *args) or change(self) and None)


def add_link(monkeypatch, link):
    """Adds the scheduler link(optimizer) to the end of PPO's chain."""
    plain = ppo_lr_schedule.make_schedulers

    def make_schedulers(optimizer, *rest):
        return torch.optim.lr_scheduler.ChainedScheduler([plain(optimizer, *rest), link(optimizer)])

    monkeypatch.setattr(ppo_lr_schedule, "make_schedulers", make_schedulers)


def each(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def budget(script, units):
    return {"stop_iters": units} if script is cql else {"total_timesteps": units * UNIT}


def small(script, units=2, **settings):
    common = {"hidden_sizes": (16, 16), "eval_episodes": 1, "eval_every": 10**6}
    return common | SMALL[script] | budget(script, units) | settings


def probe(script, name="Probe", **kwargs):
    """The settings that point a script at an env of probe_envs.py."""
    if script is ppo_central_critic:
        return {"env_id": "probe_envs:Solo", "env_kwargs": json.dumps({"name": name, **kwargs})}
    return {"env_id": f"probe_envs:{name}-v0", "env_kwargs": json.dumps(kwargs)}


def train(script, units=2, **settings):
    """A small run in this process."""
    return script.train(script.Args(**small(script, units, **settings)))


def flags(settings):
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def command(script, **settings):
    return [sys.executable, getattr(script, "__file__", str(script)), *flags(settings)]


def run(words, status=0, **options):
    done = subprocess.run(words, **{"capture_output": True, "text": True, "env": ENVIRONMENT, "timeout": 600} | options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def result_of(done):
    return json.loads(done.stdout.splitlines()[-1])


def main(script, words, capsys):
    """The command line, in this process. Returns the exit status and the output."""
    status = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__file__, *words])
        try:
            script.main()
        except SystemExit as stop:
            status = stop.code
        finally:
            torch.set_flush_denormal(False)  # main sets it for the whole process
    return status, capsys.readouterr()


def run_main(name, words, stderr):
    os.setsid()  # a group of its own, for signals that reach the workers too
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under `nohup pytest &`, the script would rightly ignore these two
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) if stderr is None else stderr.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)
    script = sys.modules[name]
    sys.argv = [script.__file__, *words]
    script.main()


@contextmanager
def started(script, stderr=None, **settings):
    """The command line in a process of its own, forked from one that has the slow imports done."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro", "pytest"])
    process = processes.Process(target=run_main, args=(script.__name__, flags(settings), stderr))
    process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def exit_status(process):
    process.join(60)
    return process.exitcode


def saved_steps(run_dir):
    return checkpoint(run_dir)["progress"][0] if Path(run_dir, "checkpoint.pt").exists() else -1


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def checkpoint(run_dir, name="checkpoint.pt"):
    return torch.load(Path(run_dir, name), "cpu", weights_only=True)


def weights(run_dir):
    return torch.cat([x.flatten().double() for x in checkpoint(run_dir)["parts"]["agent"].values()])


def logged(result, tag):
    return scalars(Path(result["run_dir"]), tag)[1]


def predict(script, agent, obs):
    obs = np.float32(obs)
    return agent.predict({"solo": obs})["solo"] if script is ppo_central_critic else agent.predict(obs)


def value(script, result, obs):
    """What the trained critic expects from one observation."""
    agent, obs = script.load(result["run_dir"]), np.float32(obs)
    action = predict(script, agent, obs)
    if script is ppo_central_critic:
        return agent.values({"solo": obs}, {"solo": action})["solo"]
    return agent.values(obs) if script is ppo_lr_schedule else agent.q_values(obs, action)


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual.detach() if torch.is_tensor(actual) else actual, expected, 0, tolerance)


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if torch.is_tensor(a) else a == b


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
