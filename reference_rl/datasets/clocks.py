"""What is particular to a log that a clock orders: outages, summer time, rows that stand twice, and several plants."""

from typing import Any

import numpy as np
from numpy import ndarray

from .errors import extra
from .table import Table, combined, last_of, some_of, steps_of

HOUR, DAY = 3_600, 86_400  # seconds
UNIX_TIME = 1e8  # any time of a wall clock is above this, in any unit


def middle(x: ndarray) -> Any:
    """The lower median."""
    return np.quantile(x, 0.5, method="lower") if len(x) else np.nan


def usual(steps: ndarray) -> Any:
    return middle(steps[steps > 0])


def jumps(steps: ndarray) -> ndarray:
    """Which steps of a counter or a clock go well past the usual one. Jitter does not."""
    step = usual(steps)
    return steps > step + max(0.6 * step, 5 * middle(abs(steps[steps > 0] - step)))


def is_even(steps: ndarray) -> bool:
    """NaN is no step."""
    return np.isclose(steps, usual(steps), rtol=0.1).sum() > 0.6 * np.isfinite(steps).sum()


def steps_within(group: ndarray, time: ndarray, *sort_keys: ndarray) -> tuple:
    """The order by group and then by the keys; and each row's step to the next in it, or NaN at a group's last."""
    order = np.lexsort((*sort_keys, group))
    return order, np.where(last_of(group[order]), np.nan, steps_of(time[order]))


def repair(table: Table) -> None:
    """For a log in which nothing but the clock shows which row follows which."""
    name, is_untimed = next(iter(table.keys)), np.isnan(table.order)
    table.doubt(is_untimed.mean() >= 0.5, f"column {name} is mostly empty", [name])
    table.leave_out(is_untimed & ~table.flagged_ends, "have no time")
    if not table.roles.keys() & {"stream", "agent"}:
        doubt_several_plants(table)
    if table.order.min() > UNIX_TIME:  # then no episode starts the clock again
        plant = combined(table.stream, table.agent, table.episode)
        table.leave_out(is_copy(table, plant), "are copies of other rows")
        if "episode" not in table.roles:
            join_files(table)
    if table.is_dated:
        undo_summer_time(table)
        is_shared = shares_time(table, table.group) & ~table.flagged_ends
        if "repeated_times" not in table.given:
            is_shared &= is_shared.mean() < 0.02  # if there are many, ordering.py names the likelier causes
            problem = f"column {name} has this time twice, with different values: delete one row, or to leave out both"
            table.doubt(is_shared, problem, {"repeated_times": "drop"})
        table.leave_out(is_shared, "share their time with another row")


def doubt_several_plants(table: Table) -> None:
    """A column may name plants if its values take turns, and their own rows tick more evenly or move less."""

    def roughness(order: ndarray, pairs: ndarray) -> float:
        rows = some_of(np.flatnonzero(pairs[:-1]))
        return table.moves(table.obs[order[rows]], table.obs[order[rows + 1]]).mean()

    by_time, ticks = steps_within(table.stream, table.order, table.order)
    for name, values in table.unread.items():
        plant, turns = np.unique(values, return_inverse=True)[1], last_of(values[by_time])
        if turns.mean() > 0.25 and 0 < plant.max() < len(table) / 3:
            by_plant, steps = steps_within(plant, table.order, table.order)
            is_calendar = usual(steps) % DAY == 0 and is_even(ticks)  # as a weekday is
            if is_even(steps) and not is_calendar:
                is_smoother = roughness(by_plant, steps >= 0) < 0.7 * roughness(by_time, turns)
                problem = f"column {name} may tell plants apart; to split the log by it, to ignore it, or to sort by it"
                remedies = {"stream": [name]}, [name], {"order": [*table.roles["order"], name]}
                table.doubt(is_smoother or not is_even(ticks), problem, *remedies)
                if is_smoother:
                    table.stream = plant
                    return


def shares_time(table: Table, group: ndarray) -> ndarray:
    order, steps = steps_within(group, table.order, table.order)
    return np.isin(np.arange(len(table)), order[np.add.outer(np.flatnonzero(steps == 0), [0, 1])])


def is_copy(table: Table, plant: ndarray) -> ndarray:
    """As where two exports overlap. Those agree throughout, and two idle plants in a file each only now and then."""
    rows = shares_time(table, plant)
    if rows.any():
        columns = table.file, plant, table.order, table.obs, table.action, table.reward
        frame = extra("pandas").DataFrame(np.column_stack([x[rows] for x in columns]))
        copies = frame.duplicated(frame.columns[1:])
        files_differ = frame[~copies].groupby([1, 2])[0].nunique().max() > 1
        rows[rows] = frame.duplicated() if files_differ else copies
    return rows


def join_files(table: Table) -> None:
    """Files that follow each other in time are one log. If they cover the same time, each is a plant of its own."""
    stream = combined(table.stream, table.agent)
    part = combined(stream, table.file)
    take_turns = last_of(part[np.lexsort((table.order, stream))]).sum() > len(np.unique(part))
    table.recording, table.about["are_shards"] = table.file * take_turns, True


def undo_summer_time(table: Table) -> None:
    """Local time falls back by an hour in an autumn night, though the log goes on by its usual step."""
    time = table.order
    direction = np.sign(np.sum(np.sign(steps_of(time))))  # the newest row may come first
    order, steps = steps_within(table.group, time, direction * np.arange(len(time)))
    is_night = ((time[order] + steps) / HOUR + 1) % 24 < 5
    falls = (steps <= 0) & is_night & (abs(steps + HOUR - usual(steps)) < usual(steps) / 2)
    if falls.any() and np.mean(steps <= 0) < 0.2:  # and not by chance, among shuffled rows
        time[order[1:]] += HOUR * np.cumsum(falls[:-1])
        table.say("the clock falls back by an hour at night, which is read as the end of summer time")


def outages(table: Table, name: str, is_inner: ndarray) -> ndarray:
    """[R]: the rows after which this key jumps. is_inner marks those whose episode goes on."""
    time = table.keys[name]
    steps = steps_of(time) * is_inner
    if "longest_step" in table.given:
        return steps > table.given["longest_step"] * usual(steps)
    # A simulator's steps follow each other however long each took, and most take less than a second.
    is_marked = table.is_counted or "episode" in table.roles or table.flagged_ends.any()
    is_simulated = is_marked and time.min() > UNIX_TIME and middle(steps[is_inner]) < 1
    gaps, step = jumps(steps) & (not is_simulated), usual(steps)
    skips_weekdays = step in (1, DAY) and len(np.unique(time // step % 7)) < 7
    if not table.is_counted and gaps.sum() > (1 if skips_weekdays else max(2, is_inner.sum() / 5)):
        problem = (
            f"column {name} skips so often, as over weekends, that these may be no outages; to step over them, to "
            "break the log there, or to ignore it"
        )
        table.doubt(gaps, problem, {"longest_step": 5}, {"longest_step": 1.5}, [name])
    return gaps
