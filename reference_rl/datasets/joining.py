"""Joins the chunks of all files that have the same roles into one table, with an array for each role."""

import re
from bisect import bisect_right
from contextlib import suppress

import numpy as np
from numpy import ndarray

from . import cells, dates
from .errors import DatasetError, explained, require, require_size
from .options import Options
from .roles import FLAGS, NUMBERS, assign, is_extra, plain, settle_unread
from .table import Chunk, Table, combined

IDS = ("episode", "stream", "agent")
# Spellings of a role that mean something else in a plant or a shop.
EVERYDAY_WORDS = "terminal|termination|timeout|trajectory|env|worker_id|agent|agent_id|mask|valid|is_valid|filled"


class Piece:
    """A chunk whose numbers are read, which frees most of its memory."""

    def __init__(self, chunk: Chunk, options: Options, *origin: int) -> None:
        columns, self.place, self.about = chunk
        self.origin = origin  # the numbers of its recording and its file
        self.numbers: dict = {}  # by role: [R, size]
        self.others: dict = {}  # by plain name: the cells [R] of any other column that is not ignored
        self.names = {plain(name): name for name in columns}
        self.roles = assign(tuple(columns), options)
        if "layout" in self.about and all(f"next_{x}" in columns for x in self.roles["obs"]):
            self.roles = self.roles | {"next_obs": [f"next_{x}" for x in self.roles["obs"]]}
        if {"obs", "actions", "rewards", "eps_id"} <= columns.keys():
            self.about = self.about | {"action_units": "rllib"}
        role_of = {name: role for role, names in self.roles.items() for name in names}
        self.rows = len(columns[self.roles["reward"][0]])
        require(self.rows, "it is empty")

        for name, column in columns.items():
            role = role_of.get(name, "ignore" if is_extra(name) or len(column) != self.rows else "")
            problem = f"column {name} has {len(column)} rows, but column {self.roles['reward'][0]} {self.rows}"
            require(role == "ignore" or len(column) == self.rows, problem)
            if role not in (*NUMBERS, "ignore"):
                self.others[plain(name)] = one_each(column)
        for role in filter(self.roles.get, NUMBERS):
            parts = [cells.numbers(columns[name], name, self.place) for name in self.roles[role]]
            x = np.hstack(parts) if parts[1:] else parts[0]
            may_be_discrete = role == "action" and x.dtype.kind != "f"
            self.numbers[role] = x if may_be_discrete else cells.in_float32(x, f"one of {self.roles[role]}")
        self.widths = {role: x.shape[1] for role, x in self.numbers.items()}

    def likeness(self) -> str:
        """Equal for pieces that may continue each other. A column without a role has no say in it."""
        names = [sorted(map(plain, names)) for role, names in self.roles.items() if role != "ignore"]
        return f"{names} {self.widths} {self.about}"


def one_each(column: object) -> ndarray:
    with suppress(ValueError):  # else a cell holds several values
        return np.reshape(column, len(column))
    return np.fromiter(column, object)


def table_of(name: str, pieces: list, options: Options) -> Table:
    first, lengths = pieces[0], [x.rows for x in pieces]
    starts, places = np.cumsum([0, *lengths]), [x.place for x in pieces]

    def place(row: int) -> str:
        piece = bisect_right(starts, row) - 1
        return places[piece](row - starts[piece])

    widths = first.widths | {"reward": 1} | ({"next_obs": first.widths["obs"]} if "next_obs" in first.roles else {})
    roles, names = {}, {}
    for piece in pieces:
        require(piece.widths == widths, f"{piece.place(0)}: the columns have the sizes {piece.widths}, not {widths}")
        roles, names = piece.roles | roles, piece.names | names
    with explained(DatasetError, name):
        require_size(4 * starts[-1] * sum(widths.values()))
    columns = {role: concatenated([x.numbers.pop(role) for x in pieces]) for role in widths}  # which frees the pieces'
    columns["reward"] = columns["reward"].ravel()
    about = {f"{role}_names": roles[role] for role in ("obs", "action") if len(roles[role]) == widths[role]}
    table = Table(name, Chunk(columns, place, about | first.about), options)
    table.roles = roles
    table.recording, table.file = np.repeat([x.origin for x in pieces], lengths, axis=0).T
    table.file -= table.file[0]

    others = {}
    for key in dict.fromkeys(key for x in pieces for key in x.others):
        others[key] = concatenated([x.others.get(key, np.full(x.rows, np.nan)) for x in pieces])
    marks = [(role, own, others.pop(plain(own))) for role in (*IDS, *FLAGS, "mask") for own in roles.get(role, [])]
    unread = dates.read_order(table, {names[key]: x for key, x in others.items()})
    for role, own, column in marks:
        has_effect = (read_ids if role in IDS else read_flag)(table, role, own, column)
        # In a log with dates, or with names of the user's own, an Agent may be a person and a Terminal a depot.
        is_own_log = (table.is_dated or "obs" in table.given) and table.next_obs is None
        if has_effect and is_own_log and role not in table.given and re.fullmatch(EVERYDAY_WORDS, plain(own)):
            table.doubt(True, f"column {own} has the role {role} only by its name", [own], {role: roles[role]})
    for own, column in unread.items():  # whole numbers, as floats, and the labels of texts may tell rows apart
        with suppress(TypeError):  # a cell holds a list
            if column.dtype.kind not in "biuf":
                table.unread[own] = cells.labels(column)
            elif not np.any(column % 1 > 0):
                table.unread[own] = np.nan_to_num(column.astype(float))
    settle_unread(table, list(unread))
    return table


def concatenated(parts: list) -> ndarray:
    are_unlike = len({x.dtype.kind in "biuf" for x in parts}) > 1
    return np.concatenate(parts, dtype=object if are_unlike else None) if parts[1:] else parts[0]


def read_ids(table: Table, role: str, name: str, column: ndarray) -> object:
    is_empty = cells.is_empty(column)
    if is_empty.all():  # RLlib has an agent_id of nulls
        return False
    table.doubt(is_empty, f"column {name} has no value: fill it, or if it is no id", [name])
    with explained(TypeError, f"{table.name}: column {name} has several ids in a row"):
        labels = cells.labels(column)
    setattr(table, role, combined(getattr(table, role), labels))
    return labels.any()


def read_flag(table: Table, role: str, name: str, column: ndarray) -> object:
    """A flag may be written only where it is set. But beside a written 0, an empty cell is a missing value."""
    x = cells.numbers(column, name, table.place).min(axis=1)
    is_set = (x != 0) & (x == x)
    is_odd = np.where(x == x, is_set & (x != 1) & (role not in table.given), ~cells.is_empty(column) | (x == 0).any())
    table.doubt(is_odd, f"column {name} has the role {role}, but is not 0 or 1 here; if it is no such flag", [name])
    marked = ~is_set if role == "mask" else is_set  # table.mask is set in the rows that are masked out
    setattr(table, role, getattr(table, role) | marked)
    return marked.any()
