"""Other people's formats and layouts, as the six arrays that offline RL learns from. It knows no script.

    format    sources.py finds the files, and a module of formats/ gives each one's cells, in chunks
    table     joining.py joins the chunks; cells.py and dates.py make numbers of them
    roles     roles.py says what each column is
    order     ordering.py puts each episode's rows in sequence, after clocks.py has mended a plant's clock
    episodes  fillers.py and missing.py find what is no step; episodes.py finds how each episode ends
    arrays    actions.py settles the units and the bounds, and arrays.py joins all

Each rule sees all the files that have the same columns at once.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from . import actions, arrays, episodes, fillers, missing, ordering, sources, stored_runs
from .errors import DatasetError, explained
from .preparing import fitted_env, prepare
from .roles import parse_columns
from .table import Options

__all__ = ["DatasetError", "fitted_env", "prepare", "read"]


def read(
    paths: Sequence[str],
    columns: str = "{}",
    action_units: str = "auto",
    describe_task: Callable[[dict[str, Any]], dict[str, Any]] = lambda beside: {},
    *,
    resumed: bool = False,
    for_file: bool = False,
) -> dict[str, Any]:
    """The six arrays under D4RL's names, and what may stand beside them: see docs/datasets.md.

    describe_task gets {"env": the JSON of the env that the data names}, or {}. It gives what the caller knows:
    any of time_limit, obs_keys, and the actions' low and high.

    With resumed, a doubt is no refusal, since the run's digest decides. With for_file, bounds may yet come later.
    """
    options = Options(*parse_columns(columns), action_units=action_units, resumed=resumed, for_file=for_file)
    with explained(MemoryError, f"{', '.join(paths)}: out of memory"):
        tables = sources.read_tables(paths, options)
        own_env = next((table.about.env for table in tables if table.about.env), {})
        beside = {"env": json.dumps(own_env)} if own_env else {}
        task = describe_task(beside)
        for table in tables:
            ordering.put_in_order(table, options)
            fillers.align_steps(table, options)
            stored_runs.remember_rows(table, options)
            missing.blank_error_codes(table, options)
        result = actions.units_and_bounds(tables, task, options)
        if resumed:
            result["fits_old_digest"] = partial(
                stored_runs.fits, [table.earlier_rows for table in tables], dict(result)
            )
        for table in tables:
            episodes.find_episodes(table, task.get("time_limit"), options)
        return result | beside | arrays.joined(tables, task.get("obs_keys", []))
