"""Checks and times the four scripts on a GPU, with and without --compile. Run nothing else meanwhile.

    python benchmarks/devices.py

The checks of all cases run side by side, which also compiles them. Then each case is timed alone. The exit status is 1
if a check fails.
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
import tyro
from torch.overrides import TorchFunctionMode

from compiling import timed
from process import ROOT

sys.path.insert(0, str(ROOT))
TOLERANCE = 0.02  # of the distance that training moved the weights; a wrong update is near 1


class Case(NamedTuple):
    script: str
    settings: dict[str, Any]
    budget: str  # the flag that sets the run's length
    short: int  # its value for a few updates
    long: int  # and for a few seconds of work


CASES = {
    "ddpg": Case("ddpg", {"learning_starts": 20}, "total_timesteps", 30, 1_100),
    "long": Case("ddpg", {"preset": "long", "learning_starts": 20}, "total_timesteps", 32, 800),
    "cql": Case("cql", {"random_steps": 2_000, "stop_iters": 1}, "updates_per_iter", 10, 600),
    "locomotion": Case(
        "cql", {"preset": "locomotion", "random_steps": 2_000, "stop_iters": 1}, "updates_per_iter", 10, 400
    ),
    "ppo": Case("ppo_lr_schedule", {}, "stop_iters", 1, 25),
    "central": Case("ppo_central_critic", {}, "stop_iters", 1, 15),
}


@dataclass
class Args:
    """Check and time the scripts on a GPU."""

    cases: tuple[str, ...] = tuple(CASES)


class CpuDraws(TorchFunctionMode):
    """Takes every random number from the CPU's generator, so that runs on both devices draw the same ones."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.rand_like, torch.randn_like):
            return function(args[0].cpu()).to(args[0].device)
        if function is torch.Tensor.uniform_:
            return args[0].copy_(function(args[0].cpu(), *args[1:], **kwargs))
        if function in (torch.randint, torch.randperm):
            return function(*args).to(kwargs.get("device"))
        return function(*args, **kwargs)


def train(case: Case, **settings: Any) -> dict[str, Any]:
    script = import_module(case.script)
    with contextlib.redirect_stderr(io.StringIO()):
        return script.train(script.Args(**settings))


def weights(case: Case, folder: str) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(import_module(case.script).load(folder).parameters()).detach()


def distance(case: Case, folder: str, reference: str) -> float:
    """Between two runs' weights, as a share of how far the second moved them from the seed's first ones."""
    script = import_module(case.script)
    agent = script.load(reference)
    with script.reproducible(agent.args.seed):
        first = torch.nn.utils.parameters_to_vector(script.Agent(agent.args, agent.spaces).parameters()).detach()
    end = weights(case, reference)
    return float((weights(case, folder) - end).norm() / (end - first).norm())


def check(case: Case) -> tuple[float, float, bool]:
    """The GPU's distance from the CPU, the compiled run's from the plain one, and whether runs change devices."""
    short = case.settings | {case.budget: case.short, "eval_episodes": 0}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        with CpuDraws():
            train(case, run_dir="cpu", **short)
            train(case, run_dir="gpu", cuda=True, **short)
        train(case, run_dir="plain", cuda=True, **short)
        train(case, run_dir="compiled", cuda=True, compile=True, **short)
        distances = distance(case, "gpu", "cpu"), distance(case, "compiled", "plain")

        resumes = True
        further = {"stop_iters": 2} if case.script == "cql" else {case.budget: 2 * case.short}
        for folder, cuda in (("cpu", True), ("compiled", False)):
            before = weights(case, folder)
            result = train(case, resume=folder, cuda=cuda, compile=False, eval_episodes=1, **further)
            resumes &= result["eval_return"] is not None and not torch.equal(weights(case, folder), before)
    return *distances, resumes


def rates(case: Case) -> list[float]:
    settings = case.settings | {case.budget: case.long}
    ways: list[dict] = [{}, {"cuda": True}, {"cuda": True, "compile": True}]
    return [timed(import_module(case.script), settings | way)[0] for way in ways]


def main() -> None:
    args = tyro.cli(Args)
    if unknown := set(args.cases) - set(CASES):
        sys.exit(f"error: there is no case {unknown.pop()}: choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; steps or updates a second")
    header = "Case", "GPU from CPU", "Compiled from plain", "Resumes", "One core", "--cuda", "--cuda --compile"
    print(f"| {' | '.join(header)} |\n" + "|---" * len(header) + "|", flush=True)
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in args.cases}
    checks = {name: worker.submit(check, CASES[name]) for name, worker in workers.items()}
    errors = {name: future.exception() for name, future in checks.items()}  # which waits for them all
    passed = not any(errors.values())
    for name, worker in workers.items():
        with worker:
            if errors[name]:
                print(f"| {name} | {errors[name]!r} |", flush=True)
                continue
            *distances, resumes = checks[name].result()
            passed &= resumes and max(distances) < TOLERANCE
            speeds = worker.submit(rates, CASES[name]).result()
        cells = name, *(f"{x:.1e}" for x in distances), "yes" if resumes else "NO", *(f"{x:,.0f}" for x in speeds)
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
