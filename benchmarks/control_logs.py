"""CQL on control logs, beside cloning and the controller that made the log. Prints a table of scores.

    python benchmarks/control_logs.py --out sweeps/control
    python benchmarks/control_logs.py --out sweeps/control --neorl2 DATA_FOLDER --conservatism 3 0.1 --ablations all

A plant's score is its return. NeoRL-2 (Gao et al. 2025, https://arxiv.org/abs/2503.19267) has its own scale, from 0 to
100. Its tasks need the simulators of https://github.com/polixir/NeoRL2 on the Python path, and its training sets as
DMSD.npz and SafetyHalfCheetah.npz. The same command goes on from where it was stopped. A run is known by its data and
its settings, so new defaults are measured afresh; after a change to the algorithm's code, give another --out.
"""

import hashlib
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from reference_rl.plants import PLANTS, record
from reference_rl.whole_files import replacing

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
HELD_OUT = ("digester", "chlorine")  # no default was chosen on these
ABLATIONS: dict[str, dict[str, Any]] = {  # each takes one mechanism out of the defaults
    "no-conservative-term": {"cql_weight": 0.0},
    "no-cloning": {"bc_weight": 0.0},
    "plain-cloning": {"bc_beta": 0.0},
    "one-step": {"n_step": 1},
    "no-clip-targets": {"clip_targets": False},
    "no-center-rewards": {"center_rewards": False},
    "no-scale-rewards": {"scale_rewards": False},
    "no-layer-norm": {"layer_norm": False},
    "no-normalize-obs": {"normalize_obs": False},
    "no-annealing": {"anneal_lr": "none"},
    "usual-momentum": {"momentum": 0.9},
    "usual-entropy": {"target_entropy": None},
}


@dataclass
class Options:
    """Train CQL on control logs, and score it in their simulators."""

    out: Path  # the folder for logs, runs and scores
    neorl2: Path | None = None  # the folder of NeoRL-2's data
    tasks: tuple[str, ...] = ()  # if not given, all the plants, and with --neorl2 its two tasks
    conservatism: tuple[float, ...] = (cql.Args.conservatism,)  # the values to try
    clone: bool = True  # run --preset clone too
    ablations: tuple[str, ...] = ()  # names in ABLATIONS, or all
    seeds: tuple[int, ...] = (611, 612, 613)  # no default was chosen on these
    stop_iters: int = 10  # thousands of updates in a run
    compile: bool = False  # give cql.py --compile
    episodes: int = 20  # in an evaluation; episode i starts from seed 1000 + i
    workers: int = 1  # runs at a time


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


def train_and_score(task: str, variant: dict[str, Any], seed: int, options: Options) -> dict[str, Any]:
    """A run's result, with its score. Training sees only the log and the actions' bounds."""
    log_path, env = options.out / f"{task}.npz", make_env(task)
    low, high = tuple(env.action_space.low.tolist()), tuple(env.action_space.high.tolist())
    settings: dict[str, Any] = variant | {
        "seed": seed,
        "stop_iters": options.stop_iters,
        "action_low": low,
        "action_high": high,
    }
    identity = hashlib.sha256(log_path.read_bytes() + repr(cql.Args(**settings)).encode()).hexdigest()
    run_dir = options.out / task / f"seed-{seed}-{identity[:12]}"
    score_path = run_dir / f"score-{options.episodes}.json"
    if score_path.exists():
        return json.loads(score_path.read_text())

    # With both, the run starts, or goes on if it was stopped.
    place: dict[str, Any] = {"run_dir": str(run_dir), "resume": str(run_dir)}
    try:
        result = cql.train(cql.Args(dataset=(str(log_path),), compile=options.compile, **place, **settings))
        result["score"] = as_score(task, mean_return(env, cql.load(run_dir).predict, options.episodes))
    except cql.RunFailed:  # a non-finite loss is an ablation's result, and must not end the others
        result = {"score": float("nan"), "diverged": True}

    with replacing(score_path) as file:
        file.write(json.dumps(result).encode())
    return result


def table_cell(results: list[dict[str, Any]]) -> str:
    scores = [result["score"] for result in results]
    each_seed = ", ".join(f"{x['score']:.1f}" + (" diverged" if x["diverged"] else "") for x in results)
    return f"{mean(scores):.1f} ({each_seed})"


def variants_of(options: Options) -> dict[str, dict[str, Any]]:
    variants: dict[str, dict[str, Any]] = {"clone": {"preset": "clone"}} if options.clone else {}
    for value in options.conservatism:
        variants[f"conservatism-{value:g}"] = {"conservatism": value}
    return variants | {name: x for name, x in ABLATIONS.items() if {name, "all"} & set(options.ablations)}


def require_known(names: tuple[str, ...], known: list[str], hint: str = "") -> None:
    for name in names:
        if name not in known:
            print(f"error: {name} is none of {', '.join(known)}{hint}", file=sys.stderr)
            sys.exit(2)


def main() -> None:
    options = tyro.cli(Options)
    available = [*PLANTS, *NEORL2] if options.neorl2 else [*PLANTS]
    require_known(options.tasks, available, "; NeoRL-2's tasks need --neorl2")
    require_known(options.ablations, ["all", *ABLATIONS])
    tasks, variants = options.tasks or available, variants_of(options)

    options.out.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        log: dict[str, Any] = make_log(task, options)
        np.savez(options.out / f"{task}.npz", **log)

    pool = ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"))
    try:
        runs = {  # seed by seed, so that a stopped benchmark has covered every task
            (task, name, seed): pool.submit(train_and_score, task, variants[name], seed, options)
            for seed, name, task in product(options.seeds, variants, tasks)
        }
        results = {key: run.result() for key, run in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)

    header = ["Task", "Used in tuning", "The controller", *variants]
    rows = [header, ["---"] * len(header)]
    for task in tasks:
        controller = as_score(task, loggers_return(task, options.out / f"{task}.npz", options.episodes))
        cells = [table_cell([results[task, name, seed] for seed in options.seeds]) for name in variants]
        rows.append([task, "no" if task in HELD_OUT else "yes", f"{controller:.1f}", *cells])
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
