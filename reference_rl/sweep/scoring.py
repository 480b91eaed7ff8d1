"""Evaluates a run's final agent on starts of its own: python scoring.py SCRIPT RUN_DIR SEED OUT

A script evaluates every seed on the same episodes. Their luck is then the same in all seeds, and an interval over the
seeds leaves it out. Here each seed gets other episodes, so the seeds' spread includes that luck.

This file runs in a process of its own, and needs only the standard library, as a Ray node may lack the package.
"""

import importlib.util
import json
import random
import sys
from pathlib import Path
from typing import Any


def score(script_path: Path, run_dir: str, run_seed: str) -> float | None:
    """The mean return; or None if the script's evaluation does not seed an env from its make_env."""
    spec: Any = importlib.util.spec_from_file_location("scored_script", script_path)
    script: Any = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = script  # dataclasses look there
    spec.loader.exec_module(script)
    plain_make_env, replaced_seeds = script.make_env, []

    def make_env(*args: Any, **options: Any) -> Any:
        env = plain_make_env(*args, **options)
        plain_reset = env.reset

        def reset(*, seed: int | None = None, **rest: Any) -> Any:
            if seed is not None:
                replaced_seeds.append(seed)
                seed = random.Random(f"{run_seed} {seed}").getrandbits(31)
            return plain_reset(seed=seed, **rest)

        env.reset = reset
        return env

    script.make_env = make_env
    args = script.Args(resume=run_dir, eval_only=True)
    args.capture_video = False  # or it would overwrite the run's last video
    result = script.train(args)
    return result["eval_return"] if replaced_seeds else None


if __name__ == "__main__":
    script_path, run_dir, run_seed, out = sys.argv[1:]
    Path(out).write_text(json.dumps(score(Path(script_path), run_dir, run_seed)))
