"""The stages, in their order. Each sees all the files that have the same roles at once."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from . import actions, arrays, episodes, fillers, missing, ordering, sources, stored_runs
from .errors import explained, require
from .joining import Piece, table_of
from .options import Options, parse_columns
from .table import Chunk


def read(
    paths: Sequence[str],
    columns: str = "{}",
    action_units: str = "auto",
    describe_task: Callable = lambda about: {},
    *,
    resumed: bool = False,
    for_file: bool = False,
    played: dict | None = None,
) -> dict:
    """The six arrays under D4RL's names, and what may stand beside them: see docs/datasets.md.

    describe_task gets {"env": the JSON of the env that the data names}, or {}. It gives what the caller knows:
    any of time_limit, obs_keys, and the actions' low and high.

    With resumed, a doubt is no refusal, since the run's digest decides. With for_file, bounds may yet come later.
    played, the six arrays of an env's own steps, takes the place of the paths.
    """
    options = Options(parse_columns(columns), action_units, resumed, for_file)
    with explained(MemoryError, f"{', '.join(paths)}: out of memory"):
        tables = sources.read_tables(paths, options)
        if played:
            for name, x in played.items():  # a log may have an empty cell, but this is a fault of the env
                is_bad = ~np.isfinite(x).reshape(len(x), -1).all(axis=1)
                require(not is_bad.any(), f"random play: {name} is NaN or infinite in row {is_bad.argmax()}")
            chunk = Chunk(played, str, {"is_clean": True, "action_units": "env"})
            tables = [table_of([Piece(chunk, options, 0, 0)], "random play", options)]
        env = next(({"env": table.about["env"]} for table in tables if table.about.get("env")), {})
        task = describe_task(env)
        for table in tables:
            ordering.put_in_order(table)
            fillers.align_steps(table)
            stored_runs.remember_rows(table)
            missing.blank_error_codes(table)
        result = actions.units_and_bounds(tables, task)
        if resumed:
            result["fits_old_digest"] = partial(stored_runs.fits, [table.earlier_rows for table in tables])
        for table in tables:
            episodes.find_episodes(table, task.get("time_limit"))
        return result | env | arrays.joined(tables, task.get("obs_keys"))
