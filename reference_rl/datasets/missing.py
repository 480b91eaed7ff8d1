"""Finds the cells that hold no reading."""

import numpy as np
from numpy import ndarray

from .roles import NUMBERS
from .table import Table, rows_with

NINES = np.array([999, 9_999, 99_999, 999_999, 9_999_999, 999.9, 999.99, 9_999.9, 9_999.99, 999.25, 32_767], "f4")
ERROR_CODES = [*NINES, *-NINES, -32_768, 65_535]


def blank_error_codes(table: Table) -> None:
    """A historian writes a number such as -9999 where a sensor failed. Only the user can say that it is no reading."""
    is_plant_log = len(table.keys) > table.is_counted and table.next_obs is None  # it has a clock
    for role in filter(table.roles.get, NUMBERS):
        x = getattr(table, role)
        may_be_penalty = role == "reward" and (not is_plant_log or table.flagged_ends.any())
        if "missing" in table.given:
            is_code = np.isin(x, np.float32(table.given["missing"]))
        elif not may_be_penalty and "is_clean" not in table.about and (is_plant_log or x.min() <= -999):
            features = enumerate(np.atleast_2d(x.T))
            is_code = np.transpose([stray_codes(table, role, *x, is_plant_log) for x in features]).reshape(x.shape)
        else:
            continue
        if is_code.any():
            setattr(table, role, np.where(is_code, np.nan, np.float32(x)))


def stray_codes(table: Table, role: str, index: int, x: ndarray, is_plant_log: bool) -> ndarray:
    """Doubts a well-known code far from the column's other values, and in a plant's log any very far value."""
    is_code = np.isin(x, ERROR_CODES) | (abs(x) > 1e30)
    rest = np.unique(x[~is_code & np.isfinite(x)]).astype(float)

    def is_far(inner: ndarray, spans: int) -> ndarray:
        margin = spans * np.ptp(inner)
        return np.isfinite(x) & ((x < inner[0] - margin) | (x > inner[-1] + margin))

    is_stray = is_code = is_code & (len(rest) > 0 and is_far(rest, 1))
    if is_plant_log and role != "reward" and len(rest) > 8:
        is_stray = is_code | is_far(rest[1:-1], 100)
    codes = np.unique(x[is_stray]).astype(str).astype(float).tolist()  # as float32 prints them
    problem = (
        f"column {name_of(table, role, index)} holds {codes}, far from all the rest; to leave it out, or to keep it"
    )
    table.doubt(is_stray, problem, {"missing": codes}, {"missing": []})
    return is_code & is_plant_log


def is_incomplete(table: Table, role: str) -> ndarray:
    """[R]: the rows that lack a number of this role. Refuses a column that mostly does."""
    is_bad = ~np.isfinite(getattr(table, role).reshape(len(table), -1))
    for index, share in enumerate(is_bad.mean(axis=0) if is_bad.any() else ()):
        problem = f"column {name_of(table, role, index)} has no number in {share:.0%} of the rows"
        table.refuse(
            is_bad[:, index] & (share >= 0.5), f"{problem}: fill it with numbers, or leave it out of --columns"
        )
    return rows_with(is_bad)


def name_of(table: Table, role: str, feature: int) -> str:
    return table.roles.get(role, [role])[: feature + 1][-1]
