"""What the stages hand to each other.

An `about` is what a file says of itself, under any of these keys:

    action_units             as the flag has them; or "rllib", which may be normalised
    low, high                the bounds of the actions
    env                      JSON of the settings of the env that it was recorded on
    obs_names, action_names  of the features
    obs_keys_by_feature      for each feature of a Dict observation, its key, as "outer/inner"
    obs_keys                 or only the keys, in order, as a script describes its env
    are_shards               its files are pieces of one long table
    is_clean                 every row is a true step, as in what reference_rl.convert wrote
    episode_returns          of such a file, with the rows that it has lost
    layout                   "apart" if it stores each episode by itself, or "stacked" if along an axis
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from .errors import require, say
from .options import Options


class Chunk(NamedTuple):
    """A stretch of a file's rows."""

    columns: dict  # by name: an array or a list, with a cell for each row
    place: Callable  # names the file and the line or row of one of them
    about: dict = {}


class Table:
    """R rows. Each array has an entry for each of them, and a cell with no number is NaN."""

    obs: Any  # [R, O]
    action: Any  # [R, A]
    reward: Any  # [R], as are all further arrays
    next_obs: Any = None
    is_dated = False  # whether the order holds dates, as seconds since 1970
    is_counted = False  # or counts steps

    def __init__(self, name: str, chunk: Chunk, options: Options) -> None:
        columns, self.place, self.about = chunk
        self.name, self.options, self.given = name, options, options.columns
        self.roles = {role: [role] for role in columns}  # the names of each role's columns
        self.keys: dict = {}  # by name, the columns of the order. The first rules, and the others must agree.
        self.unread: dict = {}  # by name, the columns without a role that could be labels or flags
        self.earlier_rows: list = []  # see stored_runs.py
        shape = 5, len(columns["reward"])
        self.terminated, self.truncated, self.done, self.start, self.mask = np.zeros(shape, bool)
        self.ends, self.gaps, self.restarts, self.lacking, self.no_next_obs = np.zeros(shape, bool)  # found later
        self.recording, self.file, self.stream, self.agent, self.episode = np.zeros(shape, int)  # labels
        vars(self).update(columns)
        self.row_numbers = np.arange(len(self))  # as read

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def order(self) -> ndarray:
        return next(iter(self.keys.values()))

    @property
    def flagged_ends(self) -> ndarray:
        return self.terminated | self.truncated | self.done

    @property
    def source(self) -> ndarray:
        """A label for each env, plant or agent in each recording."""
        return combined(self.recording, self.stream, self.agent)

    @property
    def group(self) -> ndarray:
        return combined(self.source, self.episode)

    def keep(self, rows: ndarray) -> None:
        """Keeps these rows, in this order."""
        if len(rows) < len(self) or (steps_of(rows) < 0).any():
            for arrays in (vars(self), self.keys, self.unread):
                for name, x in arrays.items():  # one at a time, which spares memory
                    arrays[name] = x[rows] if isinstance(x, ndarray) else x

    def leave_out(self, rows: ndarray, reason: str) -> None:
        if rows.any():
            self.refuse(rows.all(), f"all its rows {reason}")
            self.say(f"{rows.sum():,} rows {reason}, and are left out; the first is {self.where(rows)}")
            self.keep(np.flatnonzero(~rows))

    def where(self, rows: Any) -> str:
        """The place of the first row that is marked. One truth value stands for the whole table."""
        return self.place(self.row_numbers[rows.argmax()]) if np.ndim(rows) else self.name

    def say(self, message: str) -> None:
        say(f"{self.name}: {message}")

    def refuse(self, rows: Any, problem: str) -> None:
        require(not np.any(rows), f"{self.where(rows)}: {problem}")

    def doubt(self, rows: Any, problem: str, *remedies: Any) -> None:
        """If any row is marked: see Options.doubt."""
        if np.any(rows):
            self.options.doubt(f"{self.where(rows)}: {problem}", *remedies)

    def moves(self, before: ndarray, after: ndarray) -> ndarray:
        """[N, O] twice -> [N]: how far apart they are, in standard deviations of the observations."""
        spread = np.nan_to_num(some_of(self.obs)).std(axis=0, dtype=float)
        return np.nan_to_num(abs(after - before) / np.where(spread, spread, np.inf)).mean(axis=1)


def combined(label: Any, *others: ndarray) -> ndarray:
    for other in others:
        label = label * (other.max() + 1) + other
    return label


def following(x: ndarray) -> ndarray:
    """Each row's next one, and for the last the first."""
    return np.roll(x, -1, axis=0)


def steps_of(x: ndarray) -> ndarray:
    """From each row to the next, and 0 for the last."""
    return np.ediff1d(x, to_end=0)


def last_of(labels: ndarray) -> ndarray:
    """Marks the last row of each run of equal labels."""
    return np.append(np.diff(labels) != 0, True)


def some_of(rows: ndarray) -> ndarray:
    """A few thousand, evenly spread, which are enough for a typical value."""
    return rows[:: len(rows) // 4096 + 1]


def rows_with(cells: ndarray) -> ndarray:
    """cells.any(axis=1), which numpy does slowly along short rows."""
    found = np.zeros(len(cells), bool)
    found[np.flatnonzero(cells) // cells.shape[1]] = True
    return found


def row_in(source: Any, row: int, first: int = 0) -> str:
    """A chunk's place, in a source that has no lines."""
    return f"{source}, row {first + row}"
