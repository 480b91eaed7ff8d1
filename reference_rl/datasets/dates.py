"""From the columns of the order to numbers. pandas knows the spellings of dates; this settles what it would guess."""

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import ndarray

from .cells import is_empty
from .clocks import DAY, is_even, jumps
from .errors import extra
from .roles import FLAGS, plain
from .table import Table, steps_of

TIME_OF_DAY = r"\d\d?:\d\d"
DATE = rf"\s*(\w+,? )?(\d+[-./ ]+\w+[-./ ]+\d\d|[A-Za-z]+\.? \d\d?,? \d\d\d\d|{TIME_OF_DAY})"
FORMATS = {"day first": "%d %m %Y", "month first": "%m %d %Y", "year first": "%Y %m %d"}


def read_order(table: Table, others: dict) -> None:
    """Sets the table's keys."""
    taken = sum(table.roles.values(), [])
    order = table.roles.get("order", []) + [x for x in others if x not in taken and may_be_clock(table, others[x])]
    counters, numbers, dates, times_of_day = {}, {}, {}, {}
    for name in order:
        x, are_seconds = values_of(table, name, others[name])
        if are_seconds and np.any(x > 2 * DAY):
            dates[name] = x
        elif are_seconds:
            times_of_day[name] = x
        elif plain(name) in ("datetime", "timestamp", "date", "time") or np.any(x > np.floor(x)):
            numbers[name] = x
        else:
            counters[name] = x
    if times_of_day:
        (name, time), day = next(iter(times_of_day.items())), next(iter(dates.values()), None)
        if day is None:  # each midnight starts the next day
            steps = np.nan_to_num(np.diff(time, prepend=time[0]))
            direction = -1 if np.median(steps) < 0 else 1
            numbers[name] = time + direction * DAY * np.cumsum(direction * steps < -DAY / 2)
        elif not np.any(day % DAY > 0) and len(np.unique(day)) < len(day):  # else the date says all by itself
            day += time

    # A counter rules. But beside dates, a T or a Step that wanders is a temperature or a recipe's stage.
    steady = {name: x for name, x in counters.items() if not dates or is_even(np.diff(x)) or is_even(-np.diff(x))}
    keys = steady | dates | numbers | counters
    table.keys = {x: keys[x] for x in (order if "order" in table.given else keys) if x in keys and np.ptp(keys[x])}
    first = next(iter(table.keys), None)
    table.is_dated, table.is_counted, table.roles["order"] = first in dates, first in counters, order


def may_be_clock(table: Table, column: ndarray) -> bool:
    """A log's clock may have any name. But beside other marks of episodes or order, dates that repeat are a note."""
    head = list(map(str, column[:100]))
    is_dated = sum(bool(re.match(DATE, x)) for x in head) > len(head) / 2
    is_note = len(set(head)) < len(head) and table.roles.keys() & {"order", "episode", *FLAGS}
    return is_dated and not is_note and "order" not in table.given and table.next_obs is None


def values_of(table: Table, name: str, column: ndarray) -> tuple:
    """And whether they are seconds: since 1970, or since midnight where there is no date."""
    if column.dtype.kind == "M":
        return in_seconds(column), True
    if digits := re.fullmatch(r"20\d\d[01]\d[0-3]\d((\d\d){0,3})(\.0)?", str(column[0])):  # as in 20261231
        return parsed(np.char.partition(column.astype(str), ".")[:, 0], "%Y%m%d%H%M%S"[: 6 + len(digits[1])]), True
    with suppress(TypeError, ValueError):
        return column.astype(int if column.dtype.kind in "iu" else float), False
    seconds = seconds_of(table, name, extra("pandas").Series(column, dtype="string").fillna("").str.strip())
    is_odd = np.isnan(seconds) & ~is_empty(column)
    problem = f"column {name} should order the rows, but {column[is_odd.argmax()]!r:.40} is no number or date"
    table.doubt(is_odd, f"{problem}: delete the line, or write it as 2026-12-31 23:59; if it is no order", [name])
    return np.zeros(len(column)) if is_odd.any() else seconds, True


def seconds_of(table: Table, name: str, text: Any) -> ndarray:
    """NaN for a text that is no date or time."""
    if text.str.match(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.+Z-]*)?$|$").all():
        return parsed(text, "ISO8601")
    # A log has few different days and times of day, and so each is parsed once.
    parts = text.str.extract(rf"(?s)^(.*?)[ T,]*({TIME_OF_DAY}.*)?$").fillna("")
    (day_of_row, days), (time_of_row, times) = parts[0].factorize(), parts[1].factorize()
    time = np.where(text == "", np.nan, parsed("1970-01-01 " + times, "mixed")[time_of_row])
    readings = {order: midnights(days, spelling)[day_of_row] + time for order, spelling in FORMATS.items()}
    if "dates" in table.given:
        return readings[table.given["dates"]]

    # The other reading must be impossible, give the same order, or tear a log that runs on.
    flaws = {order: (np.isnan(x).sum(), jumps(np.diff(np.sort(x))).sum()) for order, x in readings.items()}
    best, other, _ = sorted(flaws, key=flaws.__getitem__)
    runs_on = flaws[best] < flaws[other] and not {-1, 1} <= set(np.sign(steps_of(readings[best])))
    differs = np.argsort(readings[best], kind="stable") != np.argsort(readings[other], kind="stable")
    if flaws[best][0] == flaws[other][0] == np.sum(text == "") and not runs_on:
        table.doubt(differs, f"in column {name}, day and month are ambiguous", {"dates": best}, {"dates": other})
    return readings[best]


def midnights(days: Any, spelling: str) -> ndarray:
    """NaN where a day cannot be read in this order. Left alone, pandas would swap day and month for that one."""
    digits = days.str.replace(r"\D+", " ", regex=True).str.strip()
    by_order = np.fmax(parsed(digits, spelling), parsed(digits, spelling.lower()))  # 2026 or 26
    kinds = days == "", days.str.fullmatch(r"\D*\d\d?\W+\d\d?\W+\d+\W*"), days.str.contains(r"\d\D+\d")
    return np.select(kinds, [0, by_order, parsed(days, "mixed")], np.nan)


def parsed(texts: Any, spelling: str) -> ndarray:
    with warnings.catch_warnings(action="ignore"):
        return in_seconds(extra("pandas").to_datetime(texts, format=spelling, utc=True, errors="coerce").values)


def in_seconds(moments: ndarray) -> ndarray:
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
