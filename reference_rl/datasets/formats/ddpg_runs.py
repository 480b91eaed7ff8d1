"""The replay of a ddpg.py run, or of a changed copy's, as a dataset."""

import json
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import explained, require, say
from ..options import Options
from ..table import Chunk, Table, row_in

NEWEST_FORMAT = 4  # the older ones' replay reads alike


def has_replay(folder: Path) -> bool:
    """Judged by its settings, so that a CQL run in its own dataset's folder costs no time and does no harm."""
    settings = folder / "args.json"
    return not settings.is_file() or b'"buffer_size"' in settings.read_bytes()


def read(folder: Path, options: Options) -> Table:
    import torch

    with explained(Exception, f"{folder}/checkpoint.pt is cut off, damaged or no checkpoint"):
        with zipfile.ZipFile(folder / "checkpoint.pt") as archive:
            require(archive.testzip() is None, "a wrong checksum")
        saved = torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
        algorithm, version = saved["algorithm"], saved["format_version"]
    require(algorithm == "ddpg" and version <= NEWEST_FORMAT, f"{folder} is no run of ddpg.py, or has a newer format")
    args, spaces, buffer = saved["args"], saved["spaces"], saved["parts"]["buffer"]
    filled = {name: x.numpy() for name, x in buffer["filled"].items()}
    size = len(filled["reward"])
    require(size, f"{folder}: its replay is empty")

    # The ring's oldest row is the one after the newest. Each step of the envs filled a row for each of them.
    rows = np.roll(np.arange(size), -(buffer["added"] % size)).reshape(-1, args["num_envs"]).T.ravel()
    columns: dict = {role: np.float32(filled[role][rows]).reshape(size, -1) for role in ("obs", "action", "next_obs")}
    columns |= {"reward": np.float32(filled["reward"][rows]), "terminated": filled["terminated"][rows]}
    columns["truncated"] = ~filled["continues"][rows]  # also where a resume or the run's end cut an episode off
    low, high = np.array([spaces["low"], spaces["high"]], np.float32)
    columns["action"] = low.ravel() + (columns["action"] + 1) / 2 * (high - low).ravel()

    about = {"action_units": "env", "low": low.tolist(), "high": high.tolist(), "obs_keys": spaces.get("obs_keys")}
    if args["frame_skip"] > 1:
        say(f"{folder} has --frame-skip, so no env is used: add RepeatAction in make_env, and give --env-id")
    else:
        about["env"] = json.dumps({name: args[name] for name in ("env_id", "env_kwargs", "max_episode_steps")})
    return Table(str(folder), Chunk(columns, partial(row_in, folder), about), options)
