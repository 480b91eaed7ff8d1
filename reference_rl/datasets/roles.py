"""Gives each column a role by its name, and refuses to leave out one that could change the result."""

import re
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from .errors import require
from .options import SPELLINGS, Options
from .table import Table

NUMBERS = ("obs", "next_obs", "action", "reward")
FLAGS = ("terminated", "truncated", "done", "start")
EXTRAS = (  # of D4RL, d3rlpy, Stable-Baselines, RLlib and Minari
    "(infos?|metadata)(_.*)?|qpos|qvel|version|discrete_action|episode_returns|converted_from|type"
    "|unroll_id|module_id|weights(_seq_no)?"
    "|action_(logp|prob|dist_inputs)|prev_(actions|rewards)|vf_preds|advantages|value_targets|values_bootstrapped"
    r"|q_values|seq_lens|state_(in|out)(_\d+)?|total_steps|rewards_(sum|mean|std|min|max)|discount"
)
LOOKS_LIKE = re.compile(  # the starts of names that may belong to a role
    "(?P<next_obs>(next|new)_?(obs|state)|(obs|state).*_next|(obs|state)2)"
    "|(?P<obs>obs|state)"
    r"|(?P<action>act(ion|s?(\b|_|\d)))"
    r"|(?P<reward>(next_)?rew(ard|s?(\b|_|\d)))"
    "|(?P<truncated>(is_|next_)?(trunc|time_?(out|limit)))"
    "|(?P<terminated>(is_|next_)?(termin|done))"
    r"|(?P<episode>eps?(\b|_)|episode|traj)"
    "|(?P<stream>(env|agent|worker)_?(id|idx|index|n)|.*_id$)"
    "|(?P<order>(global_|env_)?(time_?)?step|(unnamed_0|index|idx|index_level_0|row)$)"
    "|(?P<mask>mask|valid)"
)


@lru_cache(4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def is_extra(name: str) -> object:
    return re.fullmatch(EXTRAS, plain(name))


def numeric_order(name: object) -> str:
    """A key that sorts part-9 before part-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name))


def has_reward(names: Iterable, options: Options) -> bool:
    """Which tells a header from a title, and an episode's group or a sheet of data from any other."""
    rewards = options.columns.get("reward", SPELLINGS["reward"].split())
    return not set(map(plain, rewards)).isdisjoint(map(plain, names))


@lru_cache(64)  # a source may have thousands of chunks
def assign(names: tuple, options: Options) -> dict:
    """The columns of each role that the table has."""
    given = {}
    for role in options.columns.keys() & SPELLINGS:
        found = [named(x, names) for x in options.columns[role]]
        may_be_absent = role in (*FLAGS, "ignore")  # a flag may be written only where it is set
        hint = """ (it is not UTF-8: add an "encoding" such as "cp1252")""" if "\ufffd" in "".join(names) else ""
        require(all(found) or may_be_absent, f"--columns names {options.columns[role]}, but it has {list(names)}{hint}")
        given[role] = sum(found, [])
    taken, ignored = sum(given.values(), []), given.pop("ignore", [])
    free = [name for name in names if name not in taken]
    roles = {role: [x for x in given.get(role, spelled_as(role, free)) if x not in ignored] for role in SPELLINGS}
    for role in ("reward", "obs", "action"):
        require(roles[role], f"no column of {list(names)} is the {role}: name it in --columns, under the key {role}")
    require(len(roles["reward"]) == 1, f"{roles['reward']} are several rewards: name one in --columns")
    return {role: own for role, own in (roles | {"ignore": ignored}).items() if own}


def named(wanted: str, names: tuple) -> list:
    """The column of this name, else of another letter case, else the members of an HDF5 group."""
    if wanted in names:
        return [wanted]
    return [x for x in names if plain(x) == plain(wanted)][:1] or [x for x in names if x.startswith(f"{wanted}/")]


def spelled_as(role: str, names: list) -> list:
    """Numbers come from one family such as obs_0 and obs_1, one column, or one HDF5 group. Other roles take all."""
    words = SPELLINGS[role].split()
    if role not in NUMBERS:
        return [x for word in words for x in names if plain(x) == word]
    family = max(([x for x in names if re.fullmatch(rf"{word}_?\d+", plain(x))] for word in words), key=len)
    single = next(filter(None, (named(word, tuple(names)) for word in words)), family)
    return sorted(family, key=numeric_order) if len(family) > 1 else single


def settle_unread(table: Table, unread: list) -> None:
    """Shows the roles, and doubts the columns without one that may matter."""
    shown = table.roles | {"no role": unread}
    table.say("; ".join(f"{role}: {', '.join(names)}" for role, names in shown.items() if names))
    doubtful = []
    remedy: dict = {}
    for name in unread:
        if role := likely_role(table, name):
            doubtful.append(name)
            remedy[role] = [name] if role == "reward" else [*(table.roles | remedy).get(role, []), name]
    table.doubt(
        bool(doubtful),
        f"the columns {doubtful} have no role, and could change the result; to ignore them, or to read them",
        doubtful,
        remedy,
    )


def likely_role(table: Table, name: str) -> str | None:
    """Once --columns names a role, the user has seen the table. Then only an end's mark is likely to be forgotten."""
    match, values = LOOKS_LIKE.match(plain(name)), table.unread.get(name, np.zeros(1))
    role = match.lastgroup if match else None
    varies = values.dtype == float and np.ptp(values)  # else they are the labels of texts
    is_flag = varies and np.isin(values, (0, 1)).all()
    if table.given.keys() & SPELLINGS:
        if is_flag and role in FLAGS:
            return role
        # An end's mark is set on a few single rows. A pump's status, say, stays on.
        is_mark = is_flag and values.mean() < 0.4 and not (values[1:] * values[:-1]).any()
        return "terminated" if is_mark and not (table.terminated | table.done).any() else None
    counts_rows = varies and np.sum(np.diff(values) != 1) <= np.ptp(table.file)
    if (counts_rows and role in (None, "order", "stream")) or (role == "order" and table.keys):
        return None
    return role or ("terminated" if is_flag else "stream" if varies else None)
