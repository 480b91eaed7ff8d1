"""Other people's formats and layouts, as the six arrays that offline RL learns from. It knows no script.

    files     sources.py finds them, and a module of formats/ gives each one's cells, in chunks
    table     roles.py says what each column is; cells.py and dates.py make numbers of it; joining.py joins the chunks
    order     ordering.py puts each episode's rows in sequence, with clocks.py for a log that a clock orders
    episodes  fillers.py and missing.py find what is no step; episodes.py finds how each episode ends
    arrays    actions.py settles the units and the bounds, and arrays.py joins all tables

A reader reads what the file or the user says. A pattern in the values is a reason to refuse a file, by `doubt`, and
never to regroup, retype or drop rows unasked. The exceptions cannot be meant otherwise: an empty cell, an exact
duplicate, a gap in a clock, and the documented layout of a library.
"""

from .errors import DatasetError
from .preparing import fitted_env, prepare
from .reading import read

__all__ = ["DatasetError", "fitted_env", "prepare", "read"]
