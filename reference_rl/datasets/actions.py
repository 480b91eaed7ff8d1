"""Settles which units the actions are in and what their bounds are, and scales them to [-1, 1]."""

import numpy as np
from numpy import ndarray

from .errors import DISCRETE, require, say
from .table import Table, rows_with


def units_and_bounds(tables: list, task: dict) -> dict:
    """The bounds are the task's, else a file's, else the data's own range. Integers may be discrete, so have none."""
    first, are_floats = tables[0], all(x.action.dtype.kind == "f" for x in tables)
    sizes = (
        (task["obs_size"], np.size(task["low"])) if "obs_size" in task else (first.obs.shape[1], first.action.shape[1])
    )
    for table in tables:
        own = table.obs.shape[1], table.action.shape[1]
        problem = f"observations and actions have sizes {own}, but the env or the other data has {sizes}"
        table.refuse(own != sizes, problem if are_floats else f"{problem}, and {DISCRETE}")
    given = next((x for x in (task, *(table.about for table in tables)) if "low" in x), None)
    bounds = [np.ravel(given["low"]), np.ravel(given["high"])] if given else []
    first.refuse(any(len(x) not in (1, sizes[1]) for x in bounds), f"each bound needs 1 number, or {sizes[1]}")

    units = [units_of(table, bounds) for table in tables]
    kind = units[0] if len(set(units)) == 1 else "auto"
    if kind == "auto" and {"normalized", "unknown"} & set(units):
        problem = "the sources' actions are in different units: give --env-id, or --action-low and --action-high"
        first.refuse(not bounds or "unknown" in units, problem)
        (low, high), kind = bounds, "env"
        for table, own_units in zip(tables, units, strict=True):
            if own_units == "normalized":
                table.action = np.float32(low + (table.action.clip(-1, 1) + 1) / 2 * (high - low))
    if not bounds and (are_floats or kind == "discrete"):
        features = [x[np.isfinite(x)] for x in np.concatenate([table.action for table in tables]).T]
        bounds = (
            [-1.0, 1.0]
            if kind == "normalized"
            else [[side(x if len(x) else 0).item() for x in features] for side in (np.min, np.max)]
        )
    shape = np.shape(given["low"]) if given and np.ndim(given["low"]) > 1 else sizes[1]
    return {"action_units": kind} | {
        f"action_{side}": np.resize(x, shape) for side, x in zip(("low", "high"), bounds, strict=False)
    }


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
    action, bounds = np.float32(action), f"the bounds {low} to {high}"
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
