"""Writes any dataset that cql.py takes as one .npz of six arrays, which a lone copy of the script reads.

python -m reference_rl.convert SOURCES... --out data.npz
"""

import json
import os
import sys
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from reference_rl import datasets
from reference_rl.datasets.errors import explained, require, say
from reference_rl.datasets.preparing import bounds_in
from reference_rl.datasets.sources import files_of, is_dataset
from reference_rl.whole_files import replacing


@dataclass
class Args:
    """Write a dataset as the six arrays that a lone cql.py reads. The flags mean what they do there."""

    sources: tyro.conf.Positional[tuple[str, ...]]  # files, folders, globs, Minari ids or DDPG runs
    out: Path  # the .npz to write
    columns: str = "{}"  # the roles of a table's columns, as in {"obs": ["temp", "flow"], "reward": "pay"}
    action_units: Literal["auto", "env", "normalized"] = "auto"  # of the data's actions; normalized is -1 to 1
    action_low: tuple[float, ...] = ()  # without an env: the lower bounds, one for all dimensions or one for each
    action_high: tuple[float, ...] = ()  # without an env: the upper bounds
    env_id: str | None = None  # the env that gives the bounds and the time limit; the file names it
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    max_episode_steps: int | None = None  # cuts data that marks no time limits


def env_settings(args: Args, beside: dict[str, Any]) -> dict[str, Any]:
    """The flags, over the data's own settings if it names the same env."""
    own = json.loads(beside.get("env", "{}"))
    given = {"env_id": args.env_id, "env_kwargs": args.env_kwargs, "max_episode_steps": args.max_episode_steps}
    given = {name: x for name, x in given.items() if x not in (None, "{}")}
    return own | given if own.get("env_id") == args.env_id else given


def describe_task(args: Args, bounds: dict[str, Any], beside: dict[str, Any]) -> dict[str, Any]:
    if not args.env_id:
        return {"time_limit": args.max_episode_steps, **bounds}
    settings = env_settings(args, beside)
    if ":" in args.env_id:
        sys.path.append(str(Path.cwd()))
    with explained(Exception, "check --env-id and --env-kwargs"):
        env: Any = gym.make(
            args.env_id, settings.get("max_episode_steps"), **json.loads(settings.get("env_kwargs", "{}"))
        )
    with env:
        space = env.action_space
        task = {"time_limit": env.spec.max_episode_steps, "obs_keys": keys_of(env.observation_space)}
    return task | ({"low": space.low, "high": space.high} if isinstance(space, gym.spaces.Box) else {})


def keys_of(space: Any) -> list[str]:
    if isinstance(space, gym.spaces.Dict):
        return [name for key, part in space.items() for name in (key, *keys_of(part))]
    return [name for part in space for name in keys_of(part)] if isinstance(space, gym.spaces.Tuple) else []


def is_converted(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as file:
        return {"episode_returns.npy", "action_units.npy"} <= set(file.namelist())
    return False


def convert(args: Args) -> dict[str, Any]:
    """Returns the summary that cql.py --inspect gives."""
    require(args.sources, "name at least one source")
    require(args.out.suffix.lower() == ".npz", f"--out must end in .npz, unlike {args.out}")
    require(args.max_episode_steps is None or args.max_episode_steps > 0, "--max-episode-steps must be at least 1")
    bounds = bounds_in(args)
    files = {file.resolve() for source in args.sources for file in files_of(source) if is_dataset(file)}
    if args.out.exists():
        require(args.out.resolve() not in files, f"{args.out} is among the sources: give --out another place")
        require(is_converted(args.out), f"{args.out} exists, and convert did not write it: give --out another place")

    task = partial(describe_task, args, bounds)
    arrays = datasets.read(args.sources, args.columns, args.action_units, task, for_file=True)
    if args.env_id:
        arrays["env"] = json.dumps(env_settings(args, arrays))
    folder = args.out.resolve().parent
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        arrays["converted_from"] = np.array(sorted(os.path.relpath(file, folder) for file in files), str)

    with explained(OSError, f"cannot write {args.out}"):
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(args.out) as file:
            np.savez(file, **arrays)
    returns = arrays["episode_returns"]
    return {"transitions": len(arrays["rewards"]), "episodes": len(returns), "mean_return": float(returns.mean())}


def main() -> None:
    try:
        print(json.dumps(convert(tyro.cli(Args))))
    except datasets.DatasetError as error:
        say(f"error: {' '.join(str(error).split())}")
        sys.exit(2)


if __name__ == "__main__":
    main()
