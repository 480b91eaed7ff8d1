"""What the scripts' own parts cost, in time and memory. Run nothing else meanwhile.

python benchmarks/costs.py priorities formats saving agents memory
"""

import io
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import log_files
from process import ROOT, measure, script_command

sys.path.insert(0, str(ROOT))
import cql
import ddpg

CPU = torch.device("cpu")


CHEETAH = {"obs_size": 17, "low": [-1.0] * 6, "high": [1.0] * 6, "dtype": "float32"}


def median_seconds(repeats: int, *calls: Callable[[], Any]) -> list[float]:
    """The calls take turns, so that a change in the machine's pace hits them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [median(own) for own in times]


def full_buffer(args: ddpg.Args) -> ddpg.ReplayBuffer:
    buffer, never = ddpg.ReplayBuffer(args, CHEETAH, CPU), torch.zeros(args.num_envs, dtype=torch.bool)
    obs = torch.randn(args.num_envs, 17)
    while buffer.added < args.buffer_size:
        buffer.add(obs, obs[:, :6], obs[:, 0], obs, never, never)
    return buffer


def priorities() -> None:
    def cycle(buffer: ddpg.ReplayBuffer) -> None:
        buffer.set_priorities(buffer.sample()[0], torch.randn(128))

    sizes = (10_000, 1_000_000)
    buffers = [
        full_buffer(ddpg.Args(prioritized=True, buffer_size=size, total_timesteps=size, num_envs=1000))
        for size in sizes
    ]
    for size, seconds in zip(sizes, median_seconds(1000, *(partial(cycle, x) for x in buffers)), strict=True):
        print(f"{size:,} rows: {1e6 * seconds:.0f} us to sample 128 and set their priorities")


def agents() -> None:
    """One iteration of 2,000 steps with the defaults, for agents that each see 18 numbers."""
    for count, flag in itertools.product((3, 30, 100), ("--no-share-parameters", "--share-parameters")):
        flags = f'--env-id costs:Crowd --env-kwargs {{"count":{count}}} --stop-iters 1 --eval-episodes 0 {flag}'
        x = measure(script_command("ppo_central_critic", flags), import_path=ROOT / "benchmarks")
        print(f"{count} agents, {flag}: {x['train_seconds']:.1f} s, peak {x['peak_mb']:.0f} MB", flush=True)


class Crowd:
    def __init__(self, count: int) -> None:
        self.possible_agents = self.agents = [f"agent_{i}" for i in range(count)]
        self.observation_space = lambda name: gym.spaces.Box(0, 1, (18,))
        self.action_space = lambda name: gym.spaces.Discrete(5)

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        return dict(zip(self.agents, np.random.rand(len(self.agents), 18), strict=True)), {}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        return self.reset()[0], actions, {}, {}, {}


def formats() -> None:
    """Reading a log of Hopper's sizes, beside a bare read by the format's library."""
    print(
        "| Format | Rows | Seconds | Times the bare read | Peak MB above start-up | Times the arrays |\n"
        + "|---" * 6
        + "|"
    )
    for name, (write, read_bare) in log_files.FORMATS.items():
        for rows in (1_000, 100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                path, log = str(Path(folder, name)), log_files.made_up(rows)
                write(log, path)
                peak = measure([*script_command("cql", "--inspect --dataset"), path])["peak_mb"]
                if rows == 1_000:
                    start_up = peak
                    continue
                with redirect_stderr(io.StringIO()):
                    calls = partial(cql.Dataset, cql.Args(dataset=(path,))), partial(read_bare, path)
                    ours, bare = median_seconds(1 if rows > 100_000 and "json" in name else 3, *calls)
            above, size = peak - start_up, sum(x.nbytes for x in log.values()) / 2**20
            print(
                f"| {name} | {rows:,} | {ours:.2f} | {ours / bare:.1f} | {above:.0f} | {above / size:.1f} |", flush=True
            )


def with_full_buffer() -> None:
    """Saves a full buffer in ./run, or restores it if it is there."""
    settings: dict[str, Any] = {"resume": "run"} if Path("run").exists() else {"run_dir": "run"}
    args = ddpg.Args(num_envs=1000, total_timesteps=10**6, eval_episodes=0, **settings)
    buffer = ddpg.ReplayBuffer(args, CHEETAH, CPU) if args.resume else full_buffer(args)
    with ddpg.Run(args, ddpg.Agent(args, CHEETAH).eval(), 1, None, buffer=buffer).opened() as run:
        print(json.dumps({"seconds": median_seconds(3, run.save)[0]}))


def saving() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for when in ("filled", "resumed"):
            x = measure([sys.executable, str(Path(__file__).resolve()), "with_full_buffer"], folder)
            print(f"a million HalfCheetah rows, {when}: {x['seconds']:.2f} s a save, peak {x['peak_mb']:.0f} MB")


def memory() -> None:
    for script, budgets in (("ppo_lr_schedule", (20_000, 500_000)), ("ppo_central_critic", (20_000, 200_000))):
        for steps in budgets:
            peak = measure(script_command(script, f"--total-timesteps {steps} --eval-every 50"))["peak_mb"]
            print(f"{script}, {steps:,} steps: peak {peak:.0f} MB")


def main() -> None:
    parts = {x.__name__: x for x in (priorities, formats, saving, agents, memory, with_full_buffer)}
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        parts[name]()


if __name__ == "__main__":
    main()
