"""Settles which units the actions are in and what their bounds are, and scales them to [-1, 1]."""

from typing import Any

import numpy as np
from numpy import ndarray

from .errors import DISCRETE, require, say
from .table import Table, rows_with


def units_and_bounds(tables: list, task: dict) -> dict:
    """The bounds are the task's, else a file's, else the data's own range. Integers may be discrete, so have none."""
    first, are_floats = tables[0], all(x.action.dtype.kind == "f" for x in tables)
    size = np.size(task["low"]) if "obs_size" in task else first.action.shape[1]
    sizes = task.get("obs_size", first.obs.shape[1]), size
    for table in tables:
        own = table.obs.shape[1], table.action.shape[1]
        problem = f"observations and actions have sizes {own}, but the env or the other data has {sizes}"
        table.refuse(own != sizes, problem if are_floats else f"{problem}, and {DISCRETE}")
    abouts = task, *(table.about for table in tables)
    bounds: Any = next(([x["low"], x["high"]] for x in abouts if "low" in x), [])
    first.refuse(any(np.size(x) not in (1, size) for x in bounds), f"each bound needs 1 number, or {size}")
    bounds = [np.array(x) if np.size(x) > 1 else np.resize(x, size) for x in bounds]

    units = common_units(tables, list(map(np.ravel, bounds)))
    if not bounds and units == "normalized":
        bounds = [-np.ones(size), np.ones(size)]
    elif not bounds and (are_floats or units == "discrete"):
        features = np.ma.masked_invalid(np.hstack([table.action.T for table in tables]).copy())
        bounds = [np.array(x.tolist()) for x in (features.min(axis=1), features.max(axis=1))]
    return {"action_units": units} | dict(zip(("action_low", "action_high"), bounds, strict=False))


def common_units(tables: list, bounds: list) -> str:
    """If only some tables' actions are normalised, this puts them into the env's units."""
    units = [units_of(table, bounds) for table in tables]
    if len(set(units)) == 1:
        return units[0]
    if not {"normalized", "unknown"} & set(units):
        return "auto"
    problem = "the sources' actions are in different units: give --env-id, or --action-low and --action-high"
    tables[0].refuse(not bounds or "unknown" in units, problem)
    low, high = bounds
    for table, own in zip(tables, units, strict=True):
        if own == "normalized":
            table.action = np.float32(low + (table.action.clip(-1, 1) + 1) / 2 * (high - low))
    return "env"


def units_of(table: Table, bounds: list) -> str:
    """Stays auto if nothing says. Nor does RLlib, but its actions are normalised, unless someone converted them."""
    flag = table.options.action_units
    units = table.about.get("action_units", flag) if flag == "auto" else flag
    if units != "rllib":
        return units
    is_within_one = not np.any(abs(table.action) > 1.001)
    if not bounds and not table.options.for_file:
        return "env"  # the policy will act in the data's own units, whichever they are
    if not bounds:
        return "normalized" if is_within_one and table.action.dtype.kind == "f" else "unknown"
    is_outside = np.any(abs(scaled(table.action, *bounds)) > 1.01)
    units = "normalized" if is_outside or is_within_one and abs(np.hstack(bounds)).max() > 1.001 else "env"
    table.say(f"RLlib does not say, so its actions are read in {units} units (a guess: see --action-units)")
    return units


def scaled(action: ndarray, low: ndarray, high: ndarray) -> ndarray:
    action = action.astype(np.float32)
    action -= (low + high) / 2
    action /= np.where(high > low, (high - low) / 2, 1)
    return action


def within_one(action: ndarray, units: str, low: ndarray, high: ndarray, may_ask: object) -> ndarray:
    """Scaled, and clipped to [-1, 1]. With may_ask, it refuses units that only the user can tell."""
    action, bounds = action.astype(np.float32), f"the bounds {low} to {high}"
    largest = abs(action).max()
    fill_one = largest <= 1.001 and np.abs([low, high]).max() > 1.2 and (largest > 0.9 or (action < low).any())
    problem = (
        f"the actions reach {largest:.3g}, within {bounds}: give --action-units normalized if -1 and 1 stand for the "
        "bounds, or else --action-units env"
    )
    require(not (may_ask and (units == "unknown" or units == "auto" and fill_one)), problem)
    units, limit = ("normalized", 10) if units == "normalized" else ("env", 2)  # PPO records its samples unclipped
    action = scaled(action, low, high) if units == "env" else action
    is_far = rows_with(abs(action) > limit)
    problem = f"far outside {bounds}, read in {units} units: check --action-units and the env"
    require(not is_far.any(), f"column actions, row {is_far.argmax()}: {problem}")
    say(f"actions: in {units} units, for {bounds}; {np.mean(abs(action) > 1.0001):.1%} clipped")
    return action.clip(-1, 1)
