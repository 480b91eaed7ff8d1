"""Joins the chunks of all files that have the same roles into one table, with an array for each role."""

import re
from bisect import bisect_right
from contextlib import suppress

import numpy as np
from numpy import ndarray

from . import cells, dates
from .errors import DatasetError, explained, require, require_size
from .options import Options
from .roles import FLAGS, NUMBERS, assign, is_extra, named, plain, settle_unread
from .table import Chunk, Table, combined

IDS = ("episode", "stream", "agent")
# Spellings of a role that mean something else in a plant or a shop.
EVERYDAY_WORDS = "terminal|termination|timeout|trajectory|env|worker_id|agent|agent_id|mask|valid|is_valid|filled"


class Piece:
    """A chunk whose numbers are read, which frees most of its memory."""

    def __init__(self, chunk: Chunk, options: Options, *origin: int) -> None:
        columns, self.place, self.about = chunk
        self.origin = origin  # the numbers of its recording and its file
        self.numbers = {}  # by role: [R, size]
        self.others = {}  # by name: the cells [R] of any other column that is not ignored
        self.roles = assign(tuple(columns), options)
        if "layout" in self.about and columns.keys() >= set(nexts := [f"next_{x}" for x in self.roles["obs"]]):
            self.roles = self.roles | {"next_obs": nexts}
        if {"obs", "actions", "rewards", "eps_id"} <= columns.keys():
            self.about = self.about | {"action_units": "rllib"}
        self.rows = len(columns[self.roles["reward"][0]])
        require(self.rows, "it is empty")

        role_of = {name: role for role, names in self.roles.items() for name in names}
        for name, column in columns.items():
            role, fits = role_of.get(name), len(column) == self.rows
            require(fits or role in (None, "ignore"), f"column {name} has {len(column)} rows, the rewards {self.rows}")
            if fits and role not in (*NUMBERS, "ignore") and (role or not is_extra(name)):
                self.others[name] = cells.one_each(column)
        for role in filter(self.roles.get, NUMBERS):
            parts = [cells.numbers(columns[name], name, self.place) for name in self.roles[role]]
            x = np.hstack(parts) if len(parts) > 1 else parts[0]
            may_be_discrete = role == "action" and x.dtype.kind != "f"
            self.numbers[role] = x if may_be_discrete else cells.in_float32(x, f"one of {self.roles[role]}")
        self.widths = {role: x.shape[1] for role, x in self.numbers.items()}

    def likeness(self) -> str:
        """Equal for pieces that may continue each other. A column without a role has no say in it."""
        names = [sorted(map(plain, names)) for role, names in self.roles.items() if role != "ignore"]
        return f"{names} {self.widths} {self.about}"


def table_of(pieces: list, name: str, options: Options) -> Table:
    first, lengths = pieces[0], [x.rows for x in pieces]
    starts, places = np.cumsum([0, *lengths]), [x.place for x in pieces]

    def place(row: int) -> str:
        piece = bisect_right(starts, row) - 1
        return places[piece](row - starts[piece])

    widths = {role: {"reward": 1, "next_obs": first.widths["obs"]}.get(role, x) for role, x in first.widths.items()}
    roles: dict = {}
    for piece in pieces:
        require(piece.widths == widths, f"{piece.place(0)}: {piece.roles} have the sizes {piece.widths}, not {widths}")
        roles = piece.roles | roles  # a flag may be written only where it is set
    with explained(DatasetError, name):
        require_size(4 * starts[-1] * sum(widths.values()))
    columns = {role: concatenated([x.numbers.pop(role) for x in pieces]) for role in widths}
    columns["reward"] = columns["reward"].ravel()
    columns["recording"], columns["file"] = np.array([x.origin for x in pieces], np.int32).T.repeat(lengths, axis=1)
    about = {
        f"{role}_names": roles[role]
        for role in ("obs", "action")
        if len(roles[role]) == widths[role] and roles[role][0] not in ("observations", "actions")
    }
    table = Table(name, Chunk(columns, place, about | first.about), options)
    table.roles = roles
    read_others(table, joined_others(pieces))
    return table


def joined_others(pieces: list) -> dict:
    """Under the first piece's spelling of each name. Where a piece lacks a column, its cells are empty."""
    first = tuple(pieces[0].others)
    respelled = [{[*named(name, first), name][0]: x for name, x in piece.others.items()} for piece in pieces]
    blanks = [np.broadcast_to(np.nan, piece.rows) for piece in pieces]
    names = dict.fromkeys(name for own in respelled for name in own)
    return {x: concatenated([own.get(x, blank) for own, blank in zip(respelled, blanks, strict=True)]) for x in names}


def read_others(table: Table, others: dict) -> None:
    """The order, the ids, the flags, and what may tell rows apart among the columns without a role."""
    dates.read_order(table, others)
    # In a log with dates, or with names of the user's own, an Agent may be a person and a Terminal a depot.
    is_own_log = (table.is_dated or "obs" in table.given) and table.next_obs is None
    words = f"{EVERYDAY_WORDS}|done" if table.is_dated and "obs" in table.given else EVERYDAY_WORDS
    for role in (*IDS, *FLAGS, "mask"):
        for name in table.roles.get(role, []):
            has_effect = (read_ids if role in IDS else read_flag)(table, role, name, others[name])
            if has_effect and is_own_log and role not in table.given and re.fullmatch(words, plain(name)):
                problem = f"column {name} has the role {role} only by its name; to ignore it, or to confirm that"
                table.doubt(True, problem, [name], {role: [name]})
    unread = [name for name in others if name not in sum(table.roles.values(), [])]
    for name in unread:
        with suppress(TypeError, ValueError):  # a cell holds several values
            if others[name].dtype.kind not in "biuf":
                table.unread[name] = cells.labels(others[name])
            elif not np.any(others[name] > np.floor(others[name])):
                table.unread[name] = np.nan_to_num(others[name].astype(float))
    settle_unread(table, unread)


def concatenated(parts: list) -> ndarray:
    are_unlike = len({x.dtype.kind in "biuf" for x in parts}) > 1
    return np.concatenate(parts, dtype=object if are_unlike else None) if len(parts) > 1 else parts[0]


def read_ids(table: Table, role: str, name: str, column: ndarray) -> object:
    """Returns whether they tell any rows apart."""
    is_empty = cells.is_empty(column)
    if is_empty.all() and role != "episode":  # RLlib has an agent_id of nulls
        return False
    table.doubt(is_empty, f"column {name} has no value: fill it, or if it is no id", [name])
    with explained((TypeError, ValueError), f"{table.name}: column {name} has several ids in a row"):
        labels = cells.labels(column)
    setattr(table, role, combined(getattr(table, role), labels))
    return labels.any()


def read_flag(table: Table, role: str, name: str, column: ndarray) -> object:
    """A flag may be written only where it is set. But beside a written 0, an empty cell is a missing value.

    Returns whether the column has any effect. A flag that is never set has one: it says that no episode ends so.
    """
    x = cells.numbers(column, name, table.place)
    table.refuse(x.shape[1] > 1 and role != "mask", f"column {name} has several numbers in a row")
    x = x.min(axis=1)
    is_set = np.nan_to_num(x) != 0
    is_odd = np.isnan(x) & (~cells.is_empty(column) | (x == 0).any())
    is_odd |= is_set & (x != 1) & (role not in table.given)
    table.doubt(is_odd, f"column {name} has the role {role}, but is not 0 or 1 here; if it is no such flag", [name])
    marked = ~is_set if role == "mask" else is_set  # table.mask marks the padding
    setattr(table, role, getattr(table, role) | marked)
    return role != "mask" or marked.any()
