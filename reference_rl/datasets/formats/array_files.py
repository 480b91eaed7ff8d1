"""Named arrays, in HDF5 or .npz: with a row for each step, stacked as [episodes, steps, ...], or by episode."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DISCRETE, extra, require, require_size
from ..options import Options
from ..roles import assign, has_reward, is_extra, numeric_order
from ..table import Chunk, row_in

ABOUT = {x: x for x in ("action_units", "obs_names", "action_names", "obs_keys", "obs_keys_by_feature")}
ABOUT |= {"action_low": "low", "action_high": "high"}
NpzFile: Any = np.lib.npyio.NpzFile  # which, unless told to, unpickles nothing


def sources_of(path: Path) -> set:
    """The files that reference_rl.convert wrote this one from."""
    with NpzFile(path) as file:
        return {(path.parent / name).resolve() for name in file.get("converted_from", [])}


def chunks(path: Path, options: Options) -> Iterator:
    if path.suffix.lower() == ".npz":
        with NpzFile(path) as file:
            require_size(sum(x.file_size for x in file.zip.infolist()))
            yield whole({name: file[name] for name in filter(is_wanted, file)}, path, options)
        return
    with extra("h5py").File(path) as file:
        datasets = datasets_in(file)
        episodes = of_d3rlpy(datasets) if "num_episodes" in datasets else in_groups(file, datasets, options)
        for index, name in enumerate(sorted(episodes, key=numeric_order)):
            yield episode(episodes[name], index, f"{path}, episode {name}", options)
        if not episodes:
            yield whole(loaded(datasets, filter(is_wanted, datasets)), path, options)


def datasets_in(group: Any) -> dict:
    found: dict = {}
    group.visititems(lambda name, x: found.update({name: x} if hasattr(x, "shape") else {}))
    return found


def in_groups(file: Any, datasets: dict, options: Options) -> dict:
    """An episode is a numbered group with actions or rewards in it, such as robomimic's data/demo_0."""
    paths = [name.rpartition("/") for name in datasets]
    groups = {group for group, _, name in paths if name == "actions" or has_reward([name], options)}
    return {} if "" in groups else {group: datasets_in(file[group]) for group in groups if re.search(r"\d", group)}


def of_d3rlpy(datasets: dict) -> dict:
    """Its version 2 has actions_7 for episode 7, and observations_7_0 and so on for a tuple."""
    episodes: dict = defaultdict(dict)
    for name, x in datasets.items():
        if parts := re.fullmatch(r"(\D+)_(\d+)(.*)", name):
            episodes[parts[2]][parts[1] + parts[3]] = x
    return episodes


def is_wanted(name: str) -> bool:
    return name in ("discrete_action", "episode_returns") or not is_extra(name)


def loaded(datasets: dict, names: Any) -> dict:
    wanted = {name: datasets[name] for name in names}
    require_size(sum(4 * (x.size or 0) for x in wanted.values()))
    return {name: np.asarray(x[()]) for name, x in wanted.items()}


def episode(datasets: dict, index: int, source: str, options: Options) -> Chunk:
    """Only what has a role is read, since a simulator's states and a camera's images are large."""
    roles = assign(tuple(datasets), options)
    sensors = [name for name in roles["obs"] if datasets[name].ndim < 4]
    if sensors != roles["obs"] and "obs" not in options.columns:
        options.doubt(f"its observations {roles['obs']} include images; to leave those out", {"obs": sensors})
    wanted = {*sum(roles.values(), []), *(f"next_{name}" for name in roles["obs"])} - {*roles.get("ignore", [])}
    arrays = loaded(datasets, (name for name in datasets if name in wanted))
    steps = len(arrays[roles["action"][0]])
    for name, x in list(arrays.items()):
        if not x.ndim:  # d3rlpy has one flag for an episode
            arrays[name] = x * (np.arange(steps) == steps - 1)
        elif name == "truncated":  # ManiSkill's stays on, while the episode goes on past its time limit
            arrays[name] = np.diff(x.ravel().astype(int), append=0) < 0
        elif name in roles["obs"] and len(x) == steps + 1:
            arrays |= {name: x[:-1], f"next_{name}": x[1:]}
    paths = [name.partition("/")[2] for name in roles["obs"] for _ in arrays[name][:1].flat]
    about = {"layout": "apart", "obs_keys_by_feature": paths if all(paths) else []}
    return Chunk(arrays | {"episode_index": np.full(steps, index)}, partial(row_in, source), about)


def whole(arrays: dict, path: Path, options: Options) -> Chunk:
    require(not np.any(arrays.get("discrete_action")) or options.action_units == "discrete", DISCRETE)
    about = {key: arrays.pop(name).tolist() for name, key in ABOUT.items() if name in arrays}
    if str(arrays.get("env")).startswith("{"):  # else it is a column of streams
        about["env"] = str(arrays.pop("env"))
    if {"episode_returns", "next_observations", "timeouts"} <= arrays.keys():
        about |= {"episode_returns": arrays["episode_returns"], "is_clean": path}  # no other file shares its table
    if {"indices", "rews", "terminal"} <= arrays.keys():
        arrays = from_imitation(arrays)
    arrays = {name: x for name, x in arrays.items() if x.ndim}
    roles = assign(tuple(arrays), options)
    obs, action, reward = (arrays[roles[role][0]] for role in ("obs", "action", "reward"))
    if obs.ndim > 2 and reward.size > len(reward) and reward.shape[:2] == action.shape[:2]:
        arrays, about["layout"] = unstacked(arrays, roles, options), "stacked"
    return Chunk(arrays, partial(row_in, path), about)


def unstacked(arrays: dict, roles: dict, options: Options) -> dict:
    """From [episodes, steps, ...] to a row for each step. A vector env's recorder has the steps first."""
    axes = options.columns.get("axes")
    arrays = {name: x.swapaxes(0, 1) if x.ndim > 1 and axes == "steps first" else x for name, x in arrays.items()}
    obs, (episodes, steps) = arrays[roles["obs"][0]], arrays[roles["reward"][0]].shape[:2]
    if not axes and episodes > 1 and obs.shape[1] == steps:  # a step's outcome is near the next observation
        before, after = (arrays[roles.get(role, roles["obs"])[0]][:64, :64] * 1.0 for role in ("obs", "next_obs"))
        if np.nanmean(abs(after[:-1] - before[1:])) < 0.7 * np.nanmean(abs(after[:, :-1] - before[:, 1:])):
            problem = f"its arrays are shaped [{episodes}, {steps}, ...], and seem to have the steps first"
            options.doubt(problem, {"axes": "steps first"}, {"axes": "episodes first"})
    for name in roles["obs"]:
        if obs.shape[1] == steps + 1:
            arrays |= {name: arrays[name][:, :-1], f"next_{name}": arrays[name][:, 1:]}
    arrays["episode_index"] = np.arange(episodes)
    return {name: x.repeat(steps) if x.ndim == 1 else x.reshape(-1, *x.shape[2:]) for name, x in arrays.items()}


def from_imitation(arrays: dict) -> dict:
    """The imitation library stores T + 1 observations for an episode of T steps."""
    ends, steps = np.append(arrays["indices"], len(arrays["rews"])), np.arange(len(arrays["rews"]))
    episodes = np.searchsorted(ends, steps + 1)
    done = np.isin(steps + 1, ends[arrays["terminal"] != 0])  # it only says that the episode is whole, by either end
    pairs = {"obs": arrays["obs"][steps + episodes], "next_obs": arrays["obs"][steps + episodes + 1]}
    return pairs | {"action": arrays["acts"], "reward": arrays["rews"], "done": done, "episode": episodes}
