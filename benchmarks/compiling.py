"""Times each script with and without --compile, in alternating rounds. Run nothing else meanwhile.

    python benchmarks/compiling.py --cases ddpg long
    python benchmarks/compiling.py --baseline ../older-checkout

A rate runs from a run's first logged update to its last, which leaves out start-up and compiling. A start is the time
to that first update in a new process: cold with empty caches, and warm after that.
"""

import contextlib
import importlib.util
import io
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from process import ROOT

CHEETAH = {"env_id": "HalfCheetah-v4"}
CASES: dict[str, tuple[str, dict[str, Any]]] = {  # each is a few seconds of work
    "ddpg": ("ddpg", {"learning_starts": 50, "total_timesteps": 1_100}),
    "long": ("ddpg", {"preset": "long", "learning_starts": 52, "total_timesteps": 600, **CHEETAH}),
    "cql": ("cql", {"random_steps": 2_000, "updates_per_iter": 600, "stop_iters": 1}),
    "locomotion": (
        "cql",
        {"preset": "locomotion", "random_steps": 2_000, "updates_per_iter": 300, "stop_iters": 1, **CHEETAH},
    ),
    "ppo": ("ppo_lr_schedule", {"stop_iters": 12}),
    "mujoco": ("ppo_lr_schedule", {"preset": "mujoco", "stop_iters": 8, "env_id": "Hopper-v4"}),
    "central": ("ppo_central_critic", {"stop_iters": 20}),
}


@dataclass
class Args:
    """Time the scripts with and without --compile."""

    cases: tuple[str, ...] = tuple(CASES)
    rounds: int = 5
    baseline: Path | None = None  # another checkout, to compare with its plain scripts too


def script_in(checkout: Path, script: str, side: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"{side}_{script}", checkout / f"{script}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def timed(script: ModuleType, settings: dict[str, Any]) -> tuple[float, float]:
    """Steps a second, and the seconds before the first logged update."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        began = time.time()
        script.train(script.Args(run_dir=folder, eval_episodes=0, **settings))
        events = EventAccumulator(folder).Reload()
        first, *_, last = events.Scalars(next(tag for tag in events.Tags()["scalars"] if tag.endswith("_loss")))
    return (last.step - first.step) / (last.wall_time - first.wall_time), first.wall_time - began


def start_seconds(case: str) -> float:
    name, settings = CASES[case]
    return timed(script_in(ROOT, name, "new"), settings | {"compile": True})[1]


def cold_and_warm_start(case: str, cache: str) -> list[float]:
    os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # torch keeps its headers in the first
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        return list(processes.map(start_seconds, [case] * 2))


def gain(rates: list[float], yardsticks: list[float]) -> str:
    ratios = [rate / yardstick for rate, yardstick in zip(rates, yardsticks, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def table_row(case: str, args: Args, cache: str) -> list[str]:
    starts = cold_and_warm_start(case, cache)
    name, settings = CASES[case]
    script = script_in(ROOT, name, "new")
    sides = {"plain": (script, settings), "compiled": (script, settings | {"compile": True})}
    if args.baseline:
        sides["baseline"] = (script_in(args.baseline, name, "old"), settings)

    rates: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(args.rounds):
        for side, run in sides.items():
            rates[side].append(timed(*run)[0])

    row = [case, f"{median(rates['plain']):,.0f}", f"{median(rates['compiled']):,.0f}"]
    row += [gain(rates["compiled"], rates["plain"]), *(f"{seconds:.0f}" for seconds in starts)]
    if args.baseline:
        row += [gain(rates["plain"], rates["baseline"]), gain(rates["compiled"], rates["baseline"])]
    return row


def main() -> None:
    args = tyro.cli(Args)
    if unknown := set(args.cases) - set(CASES):
        sys.exit(f"error: there is no case {unknown.pop()}: choose from {', '.join(CASES)}")
    header = ["Case", "Plain, steps/s", "Compiled, steps/s", "Speed-up", "Cold start, s", "Warm start, s"]
    if args.baseline:
        header += ["Plain over the baseline", "Compiled over the baseline"]
    print(f"| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    with tempfile.TemporaryDirectory() as caches:
        for case in args.cases:
            print(f"| {' | '.join(table_row(case, args, tempfile.mkdtemp(dir=caches)))} |", flush=True)


if __name__ == "__main__":
    main()
