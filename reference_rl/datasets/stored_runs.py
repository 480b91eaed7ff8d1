"""Recognises the data of a run that version 0.2 stored.

Its checkpoint holds hashes of the observations, the scaled actions and the rewards, before any row was left out. Data
that has the same ones is the same data, even if its episodes are read better now.
"""

import hashlib
from collections.abc import Callable
from itertools import islice, permutations
from typing import Any

import numpy as np

from .table import Table


def remember_rows(table: Table) -> None:
    """Called before and after ordering, since that version could not read every spelling of a date."""
    if table.options.resumed:
        rows = slice(None) if table.earlier_rows else np.argsort(table.group, kind="stable")
        table.earlier_rows.append((table.obs[rows], table.action[rows], table.reward[rows]))


def fits(tables: list, scale: Callable, digest: list) -> bool:
    for stage in (-1, 0):
        for order in islice(permutations(tables), 24):  # that version read some formats before others
            obs, actions, rewards = zip(*(table[stage] for table in order), strict=True)
            if [hash_of(obs), hash_of(rewards)] == digest[0:3:2]:
                # Each source had its own units, so only a single one's actions can be told.
                return len(tables) > 1 or hash_of([scale(actions[0]).clip(-1, 1)]) == digest[1]
    return False


def hash_of(parts: Any) -> str:
    return hashlib.sha256(np.concatenate(parts, dtype=np.float32).tobytes()).hexdigest()
