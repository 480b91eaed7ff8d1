"""From a column's cells, as a library gives them, to numbers and labels."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import ndarray

from .errors import DatasetError, require
from .formats.packed_arrays import unpacked

WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
AROUND_NUMBERS = r"np\.\w+|array|tensor|dtype=[\w.]+|[\[\](){},;]"  # in a printed list or array


def numbers(cells: Any, name: str, place: Callable) -> ndarray:
    """[R, size], with NaN for a cell that is empty, or holds words such as "I/O Timeout"."""
    with suppress(TypeError, ValueError):  # else it takes a look at each cell
        x = np.asarray(cells)
        return (x if x.dtype.kind in "biuf" else x.astype(float)).reshape(len(x), -1)
    rows, width = [], 0
    try:
        for cell in cells:
            own = numbers_in(unpacked(cell))
            width = width or len(own)
            require(len(own) in (0, width), f"has {len(own)} numbers, but earlier rows {width}")
            rows.append(own)
    except (TypeError, ValueError) as error:
        raise DatasetError(f"{place(len(rows))}: column {name} {error}") from error
    return np.array([x or [np.nan] * max(width, 1) for x in rows])


def numbers_in(cell: Any) -> list:
    """Empty if there is no reading. A number in an odd spelling is an error: to leave those out would bias the data."""
    if not isinstance(cell, str):
        values = np.asarray(cell, float).ravel()
        return [] if np.isnan(values).all() else values.tolist()
    text = cell.strip().lower()
    with suppress(ValueError):
        return [float(WORDS.get(text, text))]
    bare = re.sub(AROUND_NUMBERS, " ", text)
    if not re.search(r"\d", text) or re.search(r"[^\W\d]{3}", bare):
        return []
    with suppress(ValueError):
        if re.search(r"[\[{]|\(.*,(\)| )", text):  # but (2) and (2,5) may be a spreadsheet's negative numbers
            return [float(x) for x in bare.split()]
    raise DatasetError(f"holds {cell[:40]!r}, which is not a plain number: write it like -1234.5, or ignore the column")


def in_float32(x: ndarray, name: str) -> ndarray:
    """[R, size]. Of each feature's movement from row to row, float32 may round away a tenth at most."""
    with np.errstate(over="ignore", invalid="ignore"):  # what does not fit becomes infinite, and so missing
        if x.itemsize > 4:
            head = np.nan_to_num(x[:4096].astype(float), posinf=0, neginf=0)
            moves = abs(np.diff(head, axis=0))
            lost = (moves * (np.diff(head.astype(np.float32), axis=0) == 0)).sum(axis=0)
            noise = 1e-11 * abs(head).sum(axis=0)  # a constant feature may wobble in float64's last digits
            problem = f"{name} is so far from 0 that float32 merges its values: subtract an offset"
            require((lost <= moves.sum(axis=0) / 10 + noise).all(), problem)
        return x.astype(np.float32, copy=False)


def one_each(cells: Any) -> ndarray:
    """[R], of objects if a cell holds several values."""
    with suppress(ValueError):
        return np.reshape(cells, len(cells))
    return np.fromiter(cells, object)


def is_empty(cells: ndarray) -> ndarray:
    if cells.dtype != object:
        return cells != cells
    return np.array([x is None or (isinstance(x, float) and x != x) for x in cells])


def labels(cells: ndarray) -> ndarray:
    """Numbers the ids in order of first appearance. 7, 7.0 and "7" are one id."""
    known: dict = {}
    is_new = np.append(True, cells[1:] != cells[:-1])  # ids come in runs, and Python need only see each run
    ids = cells[is_new].tolist()
    label_of = {x: known.setdefault(str(x).strip().removesuffix(".0"), len(known)) for x in dict.fromkeys(ids)}
    return np.fromiter(map(label_of.get, ids), int)[np.cumsum(is_new) - 1]
