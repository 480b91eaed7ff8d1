"""Puts a table's rows in order, by their ids and their counter or clock, and holds those against each other.

It finds `ends`, where the layout shows that an episode ends, and `gaps`, where the next step is missing.
"""

import numpy as np
from numpy import ndarray

from . import clocks, fillers, stored_runs
from .errors import extra
from .options import SPELLINGS
from .roles import plain
from .table import Table, following, last_of, some_of, steps_of


def put_in_order(table: Table) -> None:
    fillers.drop_padding(table)
    stored_runs.remember_rows(table)
    table.ends[-1] = True
    if table.keys or np.ptp(table.file) or table.roles.keys() & {"episode", "stream", "agent"}:
        arrange(table)
    check_order(table)
    if "start" in table.roles:
        table.done |= following(table.start) & ~last_of(table.source)
        table.roles.setdefault("done", table.roles["start"])


def arrange(table: Table) -> None:
    if "order" in table.given and len(table.keys) > 1:
        count_by_digits(table)
    if table.keys and not table.is_counted and table.next_obs is None:
        clocks.repair(table)
    rows, restarts = best_order(table) if table.keys else (np.argsort(table.group, kind="stable"), table.restarts)
    as_logged = np.lexsort((table.order if table.is_dated else table.row_numbers, table.source))
    place_in_source = np.argsort(as_logged)[rows]
    table.keep(rows)
    table.restarts, same = restarts, ~last_of(table.group)
    is_inner = same & ~table.flagged_ends
    if table.is_counted:
        table.gaps |= clocks.jumps(steps_of(table.order) * same)
    if table.keys and table.next_obs is None:
        compare_keys(table, is_inner)
    apart = same & (abs(steps_of(place_in_source)) != 1)  # other episodes' rows lay between the two
    table.ends = ~same | restarts | new_recordings(table, rows, apart, is_inner)
    firsts = np.roll(table.ends, 1)
    table.keep(np.argsort(rows[firsts][np.cumsum(firsts) - 1], kind="stable"))  # the episodes stand as in the files


def count_by_digits(table: Table) -> None:
    """Makes one counter of several columns, such as a day and an hour."""
    name, last_digit = list(table.keys.items())[-1]
    frame = extra("pandas").DataFrame({0: table.group} | table.keys)
    rank = frame.groupby(list(frame)).ngroup().to_numpy()
    rows, steps = clocks.steps_within(table.group, last_digit, rank)
    problem = f"column {name} skips after this row: to read that as a gap, join the order's columns into one"
    table.doubt(clocks.jumps(steps)[np.argsort(rows)], problem)
    table.keys, table.is_counted = {" and ".join(table.keys): rank}, True


def best_order(table: Table) -> tuple:
    """The file's order, its reverse, or a sorted one: whichever the key bears out, with the fewest new starts."""
    name, key, group = next(iter(table.keys)), table.order, table.group
    table.refuse(np.isnan(key), f"column {name} has no value: fill it, or give it the role ignore in --columns")
    # A column that is only called t, time or date may be a temperature, a duration or a deadline.
    is_trusted = "order" in table.given or plain(name) in ("timestamp", "datetime") or table.options.resumed
    candidates = []
    for sort_key in (np.arange(len(key)), -np.arange(len(key)), key):
        rows, steps = clocks.steps_within(group, key, sort_key)
        is_flagged, is_least = table.flagged_ends[rows], following(key[rows]) == key.min()
        if table.is_counted:
            restarts = is_least & ((steps < 0) | (steps == 0) & (is_flagged | (table.next_obs is not None)))
        else:
            restarts = (steps < 0) & (is_least | is_flagged | last_of(table.file[rows]))
        may_stall = table.next_obs is not None and not table.is_counted  # then a coarse clock does no harm
        faults = (steps < 0 if may_stall else steps <= 0) & ~restarts
        if sort_key is not key or is_trusted or clocks.is_even(steps):
            candidates.append((faults.sum(), restarts.sum(), rows, restarts, faults))
        if not (faults | restarts).any():
            break
    count, _, rows, restarts, faults = min(candidates, key=lambda x: x[:2])
    problem = (
        f"column {name} should order the rows, but repeats or falls in an episode: if a row is there twice, delete "
        "one; if plants, envs or runs are interleaved, give their column the role stream; "
        "or else, to ignore it, or to sort by it"
    )
    table.doubt(np.isin(np.arange(len(key)), rows[np.roll(faults, 1)]), problem, [name], {"order": [name]})
    return (candidates[0][2], np.zeros_like(restarts)) if count else (rows, restarts)  # a resumed run goes as written


def compare_keys(table: Table, is_inner: ndarray) -> None:
    """Adds the gaps in a clock. Any further key must not contradict the first."""
    first, *others = table.keys
    if not table.is_counted:
        table.gaps |= clocks.outages(table, first, is_inner)
    for name in others:
        steps = steps_of(table.keys[name]) * is_inner
        breaks = clocks.outages(table, name, is_inner) | (steps < 0)
        problem = f"the columns {first} and {name} disagree on which row follows this one; to choose"
        differs = (steps != 0) & (breaks != (table.gaps | table.restarts))
        table.doubt(differs, problem, {"order": [first]}, {"order": [name]})
        if table.is_counted and plain(name) in SPELLINGS["order"].split():  # a resumed run heeds both
            table.gaps |= breaks


def new_recordings(table: Table, rows: ndarray, apart: ndarray, is_inner: ndarray) -> ndarray:
    """[R]: where rows with equal ids belong to different recordings, as when each numbers its episodes from 0."""
    new_file, has_episodes = last_of(table.file), "episode" in table.roles
    if table.is_counted:
        return new_file & table.gaps  # the counter has settled the rest
    if table.about.get("action_units") == "rllib" and has_episodes:  # its ids are random, and never come again
        return np.zeros_like(apart)
    if table.next_obs is not None:
        ends, joins = np.zeros_like(apart), np.flatnonzero((new_file | apart)[:-1])
        ends[joins] = (table.next_obs[joins] != table.obs[joins + 1]).any(axis=1)
        return ends
    if not has_episodes:
        return new_file & ("are_shards" not in table.about)

    as_read = np.argsort(rows)
    opening_ids = table.group[as_read][np.roll(last_of(table.file[as_read]), 1)]
    comes_again = apart & (apart.sum() < is_inner.sum() / 2)  # in blocks, and not row by row, as envs interleave
    ends = new_file & (comes_again | (len(set(opening_ids)) < len(opening_ids)))
    problem = (
        f"an id of {table.roles['episode']} comes again, and nothing shows whether its episode goes on: add a step "
        "counter or next observations, or give the column of runs the role stream in --columns"
    )
    table.doubt(comes_again & is_inner & ~(ends | table.gaps | table.restarts), problem)
    return ends


def check_order(table: Table) -> None:
    flags = table.flagged_ends
    is_by_chance = "obs" in table.given and "next_obs" not in table.given  # as a sequencer's next_state would be
    if table.next_obs is not None and (table.keys or is_by_chance) and table.about.get("action_units") != "rllib":
        rows = some_of(np.flatnonzero(~(table.ends | table.gaps | flags)))
        problem = (
            f"most next observations, {table.roles['next_obs']}, are not the next row's observation: check "
            "both lists in --columns, name a missing stream, or give them or the order the role ignore"
        )
        table.doubt(clocks.middle(table.moves(table.next_obs[rows], table.obs[rows + 1])) > 0.01, problem)
    elif table.next_obs is None and not table.keys and "episode" in table.roles:
        problem = "its episodes end on their first rows, as if the newest came first: add a step column, or reverse it"
        table.doubt(flags & ~table.ends & np.roll(table.ends, 1)[flags].all(), problem)
