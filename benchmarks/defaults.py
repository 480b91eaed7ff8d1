"""Our defaults beside Stable-Baselines3's: each gets an env's name, a seed and the same number of steps.

    python benchmarks/defaults.py ppo
    python benchmarks/defaults.py ddpg --envs Swimmer-v5 --seeds 1 2 3
    python benchmarks/defaults.py ppo --run        # trains nothing, and prints what is stored

Each finished run is added to defaults.jsonl and never repeated, so the command may be stopped and given again. Our
runs count only while the script's defaults stay the same. After another change to it, delete its lines.
Seconds are CPU time on one thread, without start-up and evaluation. If the peer's runs are from another machine than
ours, it is timed on ours for a fifteenth of the steps, and its seconds follow from that: its steps all cost the same.
The envs need the mujoco extra, and `pip install swig box2d`.
"""

import hashlib
import json
import math
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from statistics import median
from time import process_time
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import tyro

from peers import Referee
from process import ROOT

sys.path.insert(0, str(ROOT))

Run = dict[str, Any]  # a line of the results file


class Suite(NamedTuple):
    script: str
    steps: int
    envs: str


SUITES = {
    "ppo": Suite(
        "ppo_lr_schedule",
        150_000,
        "Pendulum-v1 LunarLander-v3 InvertedDoublePendulum-v5 Hopper-v5 HalfCheetah-v5 Ant-v5"  # tuned on
        " Acrobot-v1 BipedalWalker-v3 Reacher-v5 Humanoid-v5",
    ),
    "ddpg": Suite(
        "ddpg",
        30_000,
        "Pendulum-v1 LunarLanderContinuous-v3 Reacher-v5 InvertedDoublePendulum-v5 Hopper-v5 HalfCheetah-v5",
    ),
}


@dataclass
class Args:
    """Compare our defaults with Stable-Baselines3's."""

    algorithm: tyro.conf.Positional[Literal["ppo", "ddpg"]]
    envs: tuple[str, ...] = ()  # in place of the usual list
    seeds: tuple[int, ...] = (101, 102, 103)
    steps: int | None = None  # in place of 150,000 for PPO, or 30,000 for DDPG
    run: tuple[Literal["ours", "sb3"], ...] = ("ours", "sb3")  # whose missing runs to train
    results: Path = ROOT / "benchmarks/defaults.jsonl"


class Curve:
    """A run's evaluations, each as [steps, seconds of training, mean return of ten greedy episodes]."""

    def __init__(self) -> None:
        self.points: list[list[float]] = []
        self.began = process_time()

    def add(self, steps: int, evaluate: Callable[[], float]) -> float:
        paused = process_time()
        score = evaluate()
        self.points.append([steps, round(paused - self.began, 2), round(score, 2)])
        self.began += process_time() - paused
        return score


def train_ours(algorithm: str, env_id: str, steps: int, seed: int) -> Curve:
    script: Any = import_module(SUITES[algorithm].script)
    unit = script.Args.num_envs * script.Args.num_steps if algorithm == "ppo" else 1  # of eval_every
    curve, learn, score = Curve(), script.learn, script.Run.score

    def timed_learn(*parts: Any) -> None:
        curve.began = process_time()
        learn(*parts)

    def timed_score(run: Any) -> dict[str, float]:
        return {"eval_return": curve.add(run.steps, lambda: score(run)["eval_return"])}

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(script, "learn", timed_learn),
        patch.object(script.Run, "score", timed_score),
    ):
        every = math.ceil(steps / unit / 10)
        script.train(script.Args(env_id=env_id, total_timesteps=steps, seed=seed, eval_every=every, run_dir=folder))
    return curve


def train_sb3(algorithm: str, env_id: str, steps: int, seed: int) -> Curve:
    model = getattr(import_module("stable_baselines3"), algorithm.upper())("MlpPolicy", env_id, seed=seed, device="cpu")
    referee = Referee(env_id, goal=math.inf, every=math.inf, patience=math.inf, warm_up=0)

    def evaluate() -> float:
        returns = [referee.play(lambda obs: model.predict(obs, deterministic=True)[0], 1000 + i) for i in range(10)]
        return float(np.mean(returns))

    def after_step(*_: Any) -> bool:
        if model.num_timesteps % math.ceil(steps / 5) == 0 and model.num_timesteps < steps:
            curve.add(model.num_timesteps, evaluate)
        return True

    curve = Curve()
    model.learn(steps, callback=after_step)
    curve.add(model.num_timesteps, evaluate)
    return curve


def digest_of_defaults(algorithm: str) -> str:
    script = import_module(SUITES[algorithm].script)
    settings = {name: x for name, x in vars(script.Args()).items() if name not in script.FREE_ON_RESUME}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def describe_machine() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    cpu = f"{model[1] if model else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}"
    packages = "torch", "gymnasium", "mujoco", "stable_baselines3"
    return {"machine": cpu, "versions": ", ".join(f"{name} {version(name)}" for name in packages)}


def stored_run(results: Path, job: Run) -> Run | None:
    runs = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    return next((run for run in runs if job.items() <= run.items()), None)


def obtain_run(args: Args, job: Run, setup: dict[str, str]) -> Run | None:
    """The stored run; or else a new one, if that is wanted and this machine can make it."""
    run = stored_run(args.results, job)
    if run is None and job["side"] in args.run and job.get("machine", setup["machine"]) == setup["machine"]:
        train = {"ours": train_ours, "sb3": train_sb3}[job["side"]]
        run = job | {"curve": train(job["algorithm"], job["env_id"], job["steps"], job["seed"]).points} | setup
        with args.results.open("a") as file:
            print(json.dumps(run), file=file)
        print(f"{job['side']}, {job['env_id']}, seed {job['seed']}: {run['curve'][-1][2]}", file=sys.stderr)
    return run


def timed_on(machine: str, run: Run, args: Args, setup: dict[str, str]) -> Run:
    """The peer's run, with the seconds that it would take on that machine. They are NaN if that is not known."""
    if run["machine"] == machine:
        return run
    job = {name: run[name] for name in ("algorithm", "side", "env_id")}
    trial = obtain_run(args, job | {"steps": math.ceil(run["steps"] / 15), "seed": 0, "machine": machine}, setup)
    trial_steps, seconds, _ = trial["curve"][-1] if trial else (1, math.nan, 0)
    return run | {"curve": [[steps, steps * seconds / trial_steps, score] for steps, _, score in run["curve"]]}


def verdict(ours: np.ndarray, theirs: np.ndarray) -> str:  # of the final returns, seed by seed
    """A difference counts if it is more than twice its standard error."""
    if min(len(ours), len(theirs)) < 2:
        return "too few seeds"
    lead, error = ours.mean() - theirs.mean(), math.sqrt(sum(x.var(ddof=1) / len(x) for x in (ours, theirs)))
    return "level" if abs(lead) <= 2 * error else "ahead" if lead > 0 else "behind"


def time_shares(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:  # of two mean curves [points, 3]
    """When we first have the peer's final return, and from when on we keep it, as shares of the peer's whole time."""
    _, their_seconds, goal = theirs[-1]
    shares, reached = ours[:, 1] / their_seconds, ours[:, 2] >= goal
    kept = np.logical_and.accumulate(reached[::-1])[::-1]
    return min(shares[reached], default=math.inf), min(shares[kept], default=math.inf)


def cells(curves: np.ndarray) -> list[str]:  # [seeds, points, 3] -> the final returns and the seconds
    if not len(curves):
        return ["", ""]
    _, seconds, returns = curves[:, -1].T
    digits = int(abs(returns).max() < 20)
    each = "; ".join(f"{x:,.{digits}f}" for x in returns)
    return [f"{returns.mean():,.{digits}f} ({each})", f"{seconds.mean():.0f}"]


def as_share(share: float) -> str:
    return "never" if share == math.inf else f"{share:.2f}"


def print_table(runs: dict[str, dict[str, list[Run]]]) -> None:  # by env and side
    print("| Env | Our return (by seed) | Seconds | SB3's return (by seed) | Seconds | We are ", end="")
    print("| Share of SB3's time to reach its return | And to keep it |\n" + "|---" * 8 + "|")
    all_shares = []
    for env_id, sides in runs.items():
        ours, theirs = (np.array([run["curve"] for run in sides[side]]) for side in ("ours", "sb3"))
        comparison = ["", "", ""]
        if len(ours) and len(theirs):
            all_shares.append(time_shares(ours.mean(axis=0), theirs.mean(axis=0)))
            comparison = [verdict(ours[:, -1, 2], theirs[:, -1, 2]), *map(as_share, all_shares[-1])]
        print(f"| {' | '.join([env_id, *cells(ours), *cells(theirs), *comparison])} |")
    if all_shares:
        medians = [as_share(median(column)) for column in zip(*all_shares, strict=True)]
        print(f"| Median of {len(all_shares)} | | | | | | {' | '.join(medians)} |")
    setups = {(run["machine"], run["versions"]) for sides in runs.values() for side in sides.values() for run in side}
    for machine, versions in sorted(setups):
        print(f"\nMeasured on {machine}, with {versions}.")


def main() -> None:
    args = tyro.cli(Args)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as the scripts' command lines do, and here for both sides
    suite, setup = SUITES[args.algorithm], describe_machine()
    steps = args.steps or suite.steps
    runs: dict[str, dict[str, list[Run]]] = {name: {"ours": [], "sb3": []} for name in args.envs or suite.envs.split()}
    for seed in args.seeds:  # outermost, so that a stopped command has covered every env
        for env_id, sides in runs.items():
            for side in sides:
                job: Run = {"algorithm": args.algorithm, "side": side, "env_id": env_id, "steps": steps, "seed": seed}
                job |= {"defaults": digest_of_defaults(args.algorithm)} if side == "ours" else {}
                run = obtain_run(args, job, setup)
                if run and side == "sb3" and sides["ours"]:
                    run = timed_on(sides["ours"][-1]["machine"], run, args, setup)
                sides[side] += [run] if run else []
    print_table(runs)


if __name__ == "__main__":
    main()
