"""Joins the tables' steps into the six arrays, with what stands beside them."""

from typing import Any

import numpy as np

from .joining import concatenated
from .roles import plain
from .table import Table

ROLES = {"observations": "obs", "actions": "action", "rewards": "reward", "next_observations": "next_obs"}
ROLES |= {"terminals": "terminated", "timeouts": "truncated"}
BESIDE = ("obs_names", "action_names", "obs_keys_by_feature", "obs_keys")


def joined(tables: list, env_keys: Any) -> dict:
    first = tables[0]
    first.refuse(not any(tables), "no row has a next observation, so there is nothing to learn from")
    for table in tables:
        match_keys(table, env_keys or first.about.get("obs_keys"))
        for role, field in (("obs", "obs_names"), ("next_obs", "obs_names"), ("action", "action_names")):
            own, firsts = (list(map(plain, x.about.get(field, []))) for x in (table, first))
            if own != firsts and sorted(own) == sorted(firsts):
                setattr(table, role, getattr(table, role)[:, list(map(own.index, firsts))])
    arrays = {name: concatenated([vars(x).pop(role) for x in tables]) for name, role in ROLES.items()}
    arrays["episode_returns"] = np.concatenate([table.about["episode_returns"] for table in tables])
    return arrays | {name: np.array(first.about[name]) for name in BESIDE if first.about.get(name)}


def match_keys(table: Table, wanted: Any) -> None:
    """Equal Dict spaces may list their keys in different orders."""
    paths = table.about.get("obs_keys_by_feature", [])
    keys = keys_in(paths) or table.about.get("obs_keys")
    if keys and wanted and keys != wanted:
        order = sorted(range(len(paths)), key=lambda index: place_of(paths[index], wanted))
        paths = [paths[index] for index in order]
        table.refuse(keys_in(paths) != wanted, f"it has the keys {keys}, but the env or the other data has {wanted}")
        table.obs, table.next_obs, keys = table.obs[:, order], table.next_obs[:, order], wanted
    table.about |= {"obs_keys_by_feature": paths, "obs_keys": keys}


def keys_in(paths: list) -> list:
    """["a/x", "a/y", "b"] -> ["a", "x", "y", "b"], which is how a script describes its env."""
    steps = [tuple(path.split("/")[: depth + 1]) for path in paths if path for depth in range(path.count("/") + 1)]
    return [step[-1] for step in dict.fromkeys(steps)]


def place_of(path: str, keys: list) -> int:
    """In such a list. An inner key is the first of its name after its outer one."""
    place = 0
    for key in path.split("/"):
        place = [*keys, key].index(key, place)
    return place
