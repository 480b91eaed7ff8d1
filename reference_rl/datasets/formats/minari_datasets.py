"""Minari datasets, through the minari library, which knows their HDF5 and Arrow storage."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..cells import in_float32
from ..errors import DISCRETE, explained, extra, require, require_size, say
from ..options import Options
from ..table import Chunk, Table, row_in


def folders_of(dataset_id: str) -> list:
    folder = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"), dataset_id).expanduser()
    return [folder] if folder.is_dir() else []


def read(folder: Path, options: Options) -> Table:
    with explained(Exception, f"cannot read {folder}"):
        library = extra("minari.dataset.minari_storage").MinariStorage
        metadata = library.read_raw_metadata(folder)
        # Without the spaces, minari would run the entry point that the file names.
        require({"observation_space", "action_space"} <= metadata.keys(), "its metadata.json gives no spaces")
        storage = library.read(folder)
        space, box = storage.observation_space, storage.action_space
        require(box.dtype.kind == "f" or options.action_units == "discrete", DISCRETE)
        require_size(4 * storage.total_steps * (2 * gym.spaces.flatdim(space) + gym.spaces.flatdim(box)))
        episodes = [columns_of(x, space) for x in storage.get_episodes(range(storage.total_episodes))]
        require(episodes, "it is empty")
        columns = {role: np.concatenate([x.pop(role) for x in episodes]) for role in list(episodes[0])}
    about: dict = {"action_units": "env", "env": env_of(metadata, folder)}
    if any(keys := keys_of(space)):
        about["obs_keys_by_feature"] = keys
    if box.dtype.kind == "f" and box.is_bounded():
        about |= {"low": box.low.tolist(), "high": box.high.tolist()}
    return Table(str(folder), Chunk(columns, partial(row_in, folder), about), options)


def columns_of(episode: dict, space: Any) -> dict:
    obs = in_float32(flattened(space, episode["observations"]), "an observation")
    steps = len(obs) - 1
    require(len(episode["actions"]) == steps, "an episode's columns differ in length")
    return {
        "obs": obs[:-1],
        "action": np.float32(episode["actions"]).reshape(steps, -1),
        "reward": np.float32(episode["rewards"]).reshape(steps),
        "next_obs": obs[1:],
        "terminated": np.reshape(episode["terminations"], steps) != 0,
        "truncated": np.arange(steps) == steps - 1,
    }


def parts_of(space: Any) -> list:
    """Of a Dict or a Tuple, with their keys."""
    parts = getattr(space, "spaces", ())
    return list(parts.items() if isinstance(parts, dict) else enumerate(parts))


def flattened(space: Any, obs: Any) -> Any:
    """An episode's observations as [T + 1, O], each as gymnasium.spaces.flatten would give it."""
    if isinstance(space, gym.spaces.Box):
        return np.reshape(obs, (len(obs), -1))
    if parts := parts_of(space):
        return np.hstack([flattened(part, obs[key]) for key, part in parts])
    return np.array([gym.spaces.flatten(space, x) for x in obs])


def keys_of(space: Any, *outer: Any) -> list:
    """For each flat feature, the keys of the Dicts that lead to it."""
    inner = [path for key, part in parts_of(space) for path in keys_of(part, *outer, key)]
    return inner or ["/".join(key for key in outer if isinstance(key, str))] * gym.spaces.flatdim(space)


def env_of(metadata: dict, folder: Path) -> str:
    """The settings that make the dataset's own env. Wrappers would be code that the file names, so then none do."""
    spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
    if spec.get("additional_wrappers"):
        say(f"{folder} had wrappers, so its env is not used: to score, add them in make_env, and give --env-id")
    if spec.get("additional_wrappers") or not spec.get("id"):
        return ""
    kwargs = json.dumps({name: x for name, x in spec.get("kwargs", {}).items() if name != "render_mode"})
    return json.dumps({"env_id": spec["id"], "env_kwargs": kwargs, "max_episode_steps": spec.get("max_episode_steps")})
