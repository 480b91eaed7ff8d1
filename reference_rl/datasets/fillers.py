"""Finds the rows that are no steps: padding, an episode's extra row, and what a vector env records of a reset."""

import numpy as np
from numpy import ndarray

from .roles import FLAGS, plain
from .table import Table, following, last_of, some_of


def is_blank(x: ndarray) -> ndarray:  # [R] or [R, size] -> [R]
    return ((x == 0) | (x != x)).all(axis=tuple(range(1, x.ndim)))


def drop_padding(table: Table) -> None:
    if table.mask.any():
        names, order = table.roles["mask"], np.argsort(table.group, kind="stable")
        problem = (  # some libraries call 1 - terminated a mask, and its zeros are real steps
            f"{names} is 0 in a row with an action or a reward: if it is 1 - terminated, write that column; or else, "
            "to ignore it, or to confirm it"
        )
        is_step = ~(is_blank(table.action) & is_blank(table.reward))
        table.doubt(table.mask & is_step & ("mask" not in table.given), problem, names, {"mask": names})
        table.gaps[order] = following(table.mask[order]) & ~table.flagged_ends[order]
        table.leave_out(table.mask, "are masked")


def doubt_unmasked_padding(table: Table, ends: ndarray) -> None:
    if "mask" not in table.roles and not table.is_dated:  # padding would have no dates, but an idle plant has
        blank = table.reward == 0
        blank[blank] = is_blank(table.obs[blank]) & is_blank(table.action[blank])
        padded = blank & following(blank) & (np.roll(ends, 1) | following(ends))
        table.doubt(padded, "rows of zeros start here, as in padding: add a mask column")


def align_steps(table: Table) -> None:
    """An episode of T steps may have T + 1 rows. Then this moves each step onto one row, and drops the last."""
    lasts = table.ends | table.flagged_ends
    if table.next_obs is None and (late := late_roles(table, lasts)):
        table.say(f"each episode has a filler row, so {', '.join(late)} come from the next row")
        table.next_obs, table.ends = table.obs, lasts
        for role in (*late, "ends", *FLAGS):
            setattr(table, role, following(getattr(table, role)))
        table.keep(np.flatnonzero(~lasts & ~table.gaps))
        table.ends[-1:] = True


def late_roles(table: Table, lasts: ndarray) -> list:
    """The roles that stand a row after their step's observation, if there are filler rows.

    In Dreamer's layout a row has the action and the reward that led to it, and the first row has fillers. In RLDS's
    the last row has them, as it holds only the last observation.
    """
    firsts, action, reward = np.roll(lasts, 1), table.action, table.reward

    def fills(x: ndarray, rows: ndarray) -> object:
        inner = np.flatnonzero(~(firsts | lasts))[:4096]
        return not lasts.all() and is_blank(x[rows]).all() and is_blank(x[inner]).sum() < len(x[:4096]) / 4

    flag_names = {plain(name) for role in FLAGS for name in table.roles.get(role, [])}
    no_first_reward, no_last_reward = is_blank(reward[firsts]).all(), is_blank(reward[lasts]).all()
    if fills(action, lasts) and (no_first_reward or no_last_reward):
        late, fillers = [] if no_last_reward else ["reward"], lasts
    elif fills(action, firsts) and no_first_reward:
        late, fillers = ["action", "reward"], firsts
    elif {"is_last", "is_terminal"} <= flag_names and fills(reward, lasts):
        late, fillers = [], lasts
    else:
        return []
    # The first or last row of a single log may be empty by chance.
    if flag_names & {"is_first", "is_last"} or np.isnan(action[fillers]).all() and (flag_names or lasts.sum() > 1):
        return ["next_obs", *late]
    problem = "each episode's first or last action is 0, like a filler: if it is one, empty those cells; if it is not"
    table.doubt(lasts.sum() > 1 and "action" not in table.given, problem, {"action": table.roles["action"]})
    return []


def leap(table: Table, rows: ndarray) -> bool:
    """Whether the marked steps move the observation much further than the others do, as a reset would."""
    own, others = (some_of(np.flatnonzero(marked)) for marked in (rows, ~rows))
    own_move, usual_move = (
        table.moves(table.obs[x], table.next_obs[x]).sum() / (len(x) or np.nan) for x in (own, others)
    )
    return own_move > 2 * usual_move


def is_among(rows: ndarray, others: ndarray) -> ndarray:  # [N, O], [M, O] -> [N]
    known = set(map(ndarray.tobytes, others))
    return np.array([x.tobytes() in known for x in rows], bool)


def drop_reset_steps(table: Table) -> None:
    """A Gymnasium vector env answers the step after an end with the reset: from the last observation, for no reward."""
    flagged = table.flagged_ends
    resets = np.append(False, (flagged | table.ends)[:-1]) & ~flagged & (table.reward == 0)
    if resets.any():
        resets[resets] = is_among(table.obs[resets], table.next_obs[flagged])
    if resets.sum() > flagged.sum() / 2 and leap(table, resets) and not leap(table, flagged):
        table.leave_out(resets, "only lead from an episode's end to the next reset")
        table.ends[-1] = True


def false_last_observations(table: Table, ends: ndarray, terminated: ndarray) -> ndarray:
    """[R]: the time limits at which a vector env has put zeros, or the reset, in place of the last observation."""
    is_stated = bool(table.roles.keys() & {"terminated", "truncated"}) or not table.done.any()
    limits, suspect = ends & ~terminated & (table.done | is_stated), np.zeros_like(ends)
    if limits.sum() <= max(len(ends) / 2, 4096):  # single steps have no episodes to mix up
        last = table.next_obs[limits]
        suspect[limits] = is_blank(last) | is_among(last, table.obs[np.roll(ends, 1)])
    # A process that never ends may be cut into episodes too. Then the next one does start there, and nothing leaps.
    if suspect.sum() < max(limits.sum() / 2, 1) or is_stated and not leap(table, suspect):
        return np.zeros_like(ends)
    suspect[limits] |= last_of(table.source[limits]) & table.flagged_ends[limits]  # its reset is not in the data
    table.say(f"{suspect.sum():,} episodes end in zeros or in the next reset's observation")
    return suspect & (table.next_obs != table.obs).any(axis=1)
