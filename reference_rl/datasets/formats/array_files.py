"""Named arrays, in HDF5 or .npz."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DISCRETE, explained, require, require_size
from ..roles import EXTRAS, plain
from ..table import About, Chunk


def chunks(path: Path) -> Iterator[Chunk]:
    with explained(Exception, f"cannot read {path}"):
        arrays = from_npz(path) if path.suffix.lower() == ".npz" else from_hdf5(path)
        require("num_episodes" not in arrays, "this is d3rlpy's version 2: docs/datasets.md shows how to convert it")
        require(not np.any(arrays.get("discrete_action", False)), DISCRETE)
        if {"indices", "rews", "terminal"} <= arrays.keys():
            arrays = from_imitation(arrays)
        about = take_about(arrays)
    yield Chunk({name: x for name, x in arrays.items() if np.ndim(x)}, lambda row: f"{path}, row {row}", about)


def take_about(arrays: dict[str, Any]) -> About:
    """Takes out what may stand beside the six arrays."""
    names = "action_low", "action_high", "obs_names", "action_names", "obs_keys_by_feature", "obs_keys"
    found = {name: arrays.pop(name).tolist() for name in names if name in arrays}
    has_env = "env" in arrays and str(arrays["env"]).startswith("{")  # else it is a column of streams
    return About(
        action_units=str(arrays.pop("action_units", "auto")),
        bounds=(found["action_low"], found["action_high"]) if {"action_low", "action_high"} <= found.keys() else None,
        env=json.loads(str(arrays.pop("env"))) if has_env else None,
        obs_names=found.get("obs_names"),
        action_names=found.get("action_names"),
        key_paths=found.get("obs_keys_by_feature"),
        obs_keys=found.get("obs_keys"),
    )


def is_wanted(name: str) -> bool:
    return name == "discrete_action" or not EXTRAS.fullmatch(plain(name))


def from_npz(path: Path) -> dict[str, Any]:
    open_npz: Any = np.lib.npyio.NpzFile  # which, unless told to, unpickles nothing
    with open_npz(path) as file:
        require_size(sum(x.file_size for x in file.zip.infolist()))
        return {name: file[name] if is_wanted(name) else [] for name in file}


def from_hdf5(path: Path) -> dict[str, Any]:
    with explained(ImportError, "HDF5 files need pip install h5py"):
        import h5py
    with h5py.File(path) as file:
        found: dict[str, Any] = {}
        file.visititems(lambda name, x: found.update({name: x} if isinstance(x, h5py.Dataset) else {}))
        size = sum(4 * (x.size or 0) for name, x in found.items() if is_wanted(name))
        require_size(size)
        extras: dict[str, Any] = {name.partition("/")[0]: [] for name in found if not is_wanted(name)}
        return extras | {name: x[()] for name, x in found.items() if is_wanted(name)}


def from_imitation(arrays: dict[str, Any]) -> dict[str, Any]:
    """The imitation library stores T + 1 observations for an episode of T steps."""
    obs, ends = arrays["obs"], np.append(arrays["indices"], len(arrays["rews"]))
    lasts, steps = ends + np.arange(len(ends)), np.arange(1, ends[-1] + 1)
    # Its `terminal` only says that the episode is whole, by either kind of end.
    flags = {"done": np.isin(steps, ends[arrays["terminal"] != 0]), "episode": np.searchsorted(ends, steps)}
    pairs = {"obs": np.delete(obs, lasts, 0), "next_obs": np.delete(obs, [0, *lasts[:-1] + 1], 0)}
    return {"action": arrays["acts"], "reward": arrays["rews"], **pairs, **flags}
