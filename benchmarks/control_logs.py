"""CQL on control logs, beside cloning and the controller that made the log. Prints a table of mean scores.

    python benchmarks/control_logs.py --out sweeps/control
    python benchmarks/control_logs.py --out sweeps/control --neorl2 DATA_FOLDER --tasks DMSD SafetyHalfCheetah

A plant's score is its return. NeoRL-2 (Gao et al. 2025, https://arxiv.org/abs/2503.19267) has its own scale, from 0 to
100. Its tasks need the simulators of https://github.com/polixir/NeoRL2 on the Python path, and its training sets as
DMSD.npz and SafetyHalfCheetah.npz. The same command goes on from where it was stopped; after a change to cql.py,
give another --out.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from reference_rl.plants import PLANTS, record

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import cql

NEORL2 = {"DMSD": (30.6, 849.51), "SafetyHalfCheetah": (-283.0, 2507.0)}  # the returns that score 0 and 100
D4RL_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "done": "terminals",
    "truncated": "timeouts",
}


@dataclass
class Options:
    """Train CQL on control logs, and score it in their simulators."""

    out: Path  # the folder for logs, runs and scores
    neorl2: Path | None = None  # the folder of NeoRL-2's data
    tasks: tuple[str, ...] = ()  # if not given, all the plants, and with --neorl2 its two tasks
    conservatism: tuple[float, ...] = (1.0,)  # the values to try
    clone: bool = True  # run --preset clone too
    seeds: tuple[int, ...] = (1, 2, 3)
    stop_iters: int = 10  # thousands of updates in a run
    compile: bool = False  # give cql.py --compile
    episodes: int = 20  # in an evaluation; episode i starts from seed 1000 + i


def make_env(task: str) -> Any:
    return gym.make(f"neorl2:{task}" if task in NEORL2 else f"{task}-v0")


def make_log(task: str, options: Options) -> dict[str, np.ndarray]:
    if task in NEORL2:
        with np.load(f"{options.neorl2}/{task}.npz") as arrays:
            return {ours: arrays[theirs] for theirs, ours in D4RL_NAMES.items()}
    return record(PLANTS[task]())


def mean_return(env: gym.Env, policy: Callable[[np.ndarray], np.ndarray], episodes: int) -> float:
    total = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=1000 + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            total += np.asarray(reward).item()
    return total / episodes


def loggers_return(task: str, log_path: Path, episodes: int) -> float:
    """A plant's controller plays the same episodes as the agents, without noise. Of NeoRL-2's there is only the log."""
    if task in NEORL2:
        with np.load(log_path) as log:
            return float(log["rewards"].sum() / log["timeouts"].sum())
    env = make_env(task)
    return mean_return(env, lambda obs: np.array(env.unwrapped.control()), episodes)


def as_score(task: str, episode_return: float) -> float:
    if task not in NEORL2:
        return episode_return
    worst, best = NEORL2[task]
    return 100 * (episode_return - worst) / (best - worst)


def train_and_score(task: str, run_dir: Path, settings: dict[str, Any], episodes: int) -> dict[str, Any]:
    """A run's result, with its score. Training sees only the log and the actions' bounds."""
    score_path = run_dir / f"score-{episodes}.json"
    if score_path.exists():
        return json.loads(score_path.read_text())

    env = make_env(task)
    low, high = tuple(env.action_space.low.tolist()), tuple(env.action_space.high.tolist())
    # With both, the run starts, or goes on if it was stopped.
    place: dict[str, Any] = {"run_dir": str(run_dir), "resume": str(run_dir)}
    result = cql.train(cql.Args(action_low=low, action_high=high, **place, **settings))
    result["score"] = as_score(task, mean_return(env, cql.load(run_dir).predict, episodes))

    draft = score_path.with_suffix(".partial")  # renamed once whole, so that a stopped benchmark leaves no half file
    draft.write_text(json.dumps(result))
    draft.replace(score_path)
    return result


def table_cell(results: list[dict[str, Any]]) -> str:
    scores = [result["score"] for result in results]
    each_seed = ", ".join(f"{x['score']:.1f}" + (" diverged" if x["diverged"] else "") for x in results)
    return f"{mean(scores):.1f} ({each_seed})"


def table_row(task: str, variants: dict[str, dict[str, Any]], options: Options) -> list[str]:
    log_path = options.out / f"{task}.npz"
    log: dict[str, Any] = make_log(task, options)
    np.savez(log_path, **log)
    row = [task, f"{as_score(task, loggers_return(task, log_path, options.episodes)):.1f}"]
    for name, variant in variants.items():
        results = []
        for seed in options.seeds:
            run_dir = options.out / task / f"{name}-iters-{options.stop_iters}-seed-{seed}"
            settings = variant | {"dataset": (str(log_path),), "seed": seed, "stop_iters": options.stop_iters}
            settings["compile"] = options.compile
            results.append(train_and_score(task, run_dir, settings, options.episodes))
        row.append(table_cell(results))
    return row


def main() -> None:
    options = tyro.cli(Options)
    available = [*PLANTS, *NEORL2] if options.neorl2 else [*PLANTS]
    for task in options.tasks:
        if task not in available:
            print(f"error: {task} is none of {', '.join(available)}; NeoRL-2's tasks need --neorl2", file=sys.stderr)
            sys.exit(2)

    variants: dict[str, dict[str, Any]] = {"clone": {"preset": "clone"}} if options.clone else {}
    for value in options.conservatism:
        variants[f"conservatism-{value:g}"] = {"conservatism": value}
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [table_row(task, variants, options) for task in options.tasks or available]

    header = ["Task", "The logger", *variants]
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
