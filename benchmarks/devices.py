"""Each script's rate on one CPU thread and on the GPU, with its defaults and with large networks. Run nothing else.

python benchmarks/devices.py
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from statistics import median
from types import ModuleType
from typing import Any

import torch

from process import ROOT

sys.path.insert(0, str(ROOT))
import cql
import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo

SEEDS = (41, 42, 43)
WIDE = {"hidden_sizes": (512, 512)}
CQL_PAPER = {"hidden_sizes": (256, 256, 256), "batch_size": 256, "cql_rows": 256, "cql_actions": 10}
CASES: list[tuple[ModuleType, dict[str, Any], dict[str, Any]]] = [  # the script, its budget, and its sizes
    (ddpg, {"total_timesteps": 1500, "learning_starts": 0}, {}),
    (ddpg, {"total_timesteps": 1000, "learning_starts": 0}, {"hidden_sizes": (256, 256), "batch_size": 256}),
    (ddpg, {"total_timesteps": 500, "learning_starts": 0}, WIDE | {"batch_size": 512}),
    (ppo, {"stop_iters": 40}, {}),
    (ppo, {"stop_iters": 10}, WIDE),
    (central, {"stop_iters": 20}, {}),
    (central, {"stop_iters": 5}, WIDE),
    (cql, {"stop_iters": 1, "updates_per_iter": 500}, {}),
    (cql, {"stop_iters": 1, "updates_per_iter": 100}, CQL_PAPER),
]


def rate(script: ModuleType, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        result = script.train(script.Args(run_dir=f"{folder}/run", eval_episodes=0, **settings))
    return result["steps"] / result["train_seconds"]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; steps or updates a second, median (range)")
    print("| Script | Sizes | CPU | GPU | GPU / CPU |\n" + "|---" * 5 + "|")
    for script, budget, sizes in CASES:
        rate(script, cuda=True, **budget | sizes)  # the first run loads CUDA's kernels
        pairs = [[rate(script, cuda=cuda, seed=seed, **budget | sizes) for cuda in (False, True)] for seed in SEEDS]
        cells = [f"{median(side):,.0f}" for side in zip(*pairs, strict=True)]
        gains = [gpu / cpu for cpu, gpu in pairs]
        cells.append(f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})")
        print(f"| {script.__name__} | {sizes or 'defaults'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
