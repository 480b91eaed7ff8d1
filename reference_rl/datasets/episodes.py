"""The rules for episodes. Each row has two facts: whether it terminated, and whether its episode ends there."""

from itertools import pairwise

import numpy as np
from numpy import ndarray

from . import fillers
from .missing import is_incomplete
from .table import Table, following, rows_with


def find_episodes(table: Table, limit: int | None) -> None:
    """Keeps the true steps, and sets their next_obs, terminated and truncated. The episodes' returns count all rows."""
    has_next_obs, is_raw = table.next_obs is not None, "is_clean" not in table.about
    no_obs = is_incomplete(table, "obs")
    table.no_next_obs = is_incomplete(table, "next_obs") if has_next_obs else following(no_obs)
    table.lacking = no_obs | is_incomplete(table, "action") | is_incomplete(table, "reward")
    table.next_obs = table.next_obs if has_next_obs else following(table.obs)
    if is_raw:
        fillers.drop_reset_steps(table)

    ends = table.ends | table.flagged_ends
    breaks = np.append(rows_with(table.next_obs[:-1] != table.obs[1:]), False) & has_next_obs
    has_ids = "episode" in table.roles or table.restarts.any()
    if not (has_ids or "truncated" in table.roles or table.done.any()):
        # A break in the next observations shows a time limit. But if one more follows, only a step is missing.
        lost = breaks & ~table.no_next_obs & ~following(table.lacking)
        ends |= lost & ~following(lost | ends)
        cut_at_limit(table, ends, limit, has_next_obs)
    terminated, guessed = terminations(table, ends, limit)
    is_step = terminated | has_next_obs | ~(ends | table.gaps)
    reward = np.where(np.isfinite(table.reward), table.reward, 0)
    if is_raw:
        are_copies = (breaks & ~ends).any() and np.array_equal(table.next_obs, table.obs)
        table.doubt(are_copies, "the next observations are only copies of the observations: leave them out")
        fillers.doubt_unmasked_padding(table, ends)
        doubt_lasting_terminations(table, terminated, breaks)
        is_step &= ~fillers.false_last_observations(table, ends, terminated) if has_next_obs else True
        doubt_lost_rewards(table, abs(reward), guessed | ends & ~is_step)

    usable = is_step & ~table.lacking & (terminated | ~table.no_next_obs)
    interrupted = ~ends & (breaks | table.gaps)
    counts = f"{len(table):,} rows, {terminated.sum():,} terminations, {interrupted.sum():,} breaks in episodes"
    table.say(f"{counts}, {np.sum(~is_step):,} rows dropped for want of a true next observation")
    if (unusable := is_step & ~usable).any():
        table.say(f"{unusable.sum():,} steps touch a cell with no number; the first is {table.where(unusable)}")
    if (unknown := terminated & (table.no_next_obs | (not has_next_obs))).any():  # nothing bootstraps from there
        table.next_obs = np.where(unknown[:, None], table.obs, table.next_obs)

    firsts = np.roll(table.ends if table.about.get("layout") == "apart" else ends, 1)
    table.about = {"episode_returns": np.add.reduceat(reward, np.flatnonzero(firsts))} | table.about
    table.terminated, table.truncated = terminated, ~terminated & (ends | interrupted | ~following(usable))
    table.keep(np.flatnonzero(usable))


def cut_at_limit(table: Table, ends: ndarray, limit: int | None, has_next_obs: bool) -> None:
    """For data that marks no time limits. It adds them to `ends`."""
    if limit:
        table.say(f"it marks no time limits, so episodes are cut at {limit} steps")
        for before, last in pairwise([-1, *np.flatnonzero(ends)]):
            ends[before + limit : last : limit] = True
    elif not (has_next_obs or table.keys):
        problem = (
            "nothing marks where time limits end its episodes, so a reset would be learnt as a step: give "
            f"--max-episode-steps or --env-id; if there are no resets, --max-episode-steps {len(table)}; or name the "
            "episode or the order in --columns"
        )
        table.doubt(may_hide_resets(table, ends), problem)


def may_hide_resets(table: Table, ends: ndarray) -> bool:
    """Whether the stretches with no marked end are by far the longest, or a step leaps as far as the marked resets."""
    lengths, is_marked = np.diff(np.flatnonzero(ends), prepend=-1), table.flagged_ends[ends]
    if lengths[~is_marked].max(initial=0) > 2 * np.sort([0, *lengths])[-2] or ends.all() or len(lengths) < 2:
        return not is_marked[lengths.argmax()]
    moves = table.moves(table.obs, table.next_obs)
    return 4 * np.median(moves[~ends]) < np.median(moves[ends][:-1]) < 1.25 * moves[~ends].max()


def terminations(table: Table, ends: ndarray, limit: int | None) -> tuple:
    """Which rows terminated, and which dones are only guessed not to have. If both flags are set, termination wins."""
    done, guessed = table.done, np.zeros_like(ends)
    if "terminated" in table.roles or not done.any():
        return table.terminated, guessed
    if "truncated" in table.roles:
        return done & ~table.truncated, guessed

    # Gym's done is either. A time limit is the env's, or else a greatest length that most episodes share.
    length = np.zeros(len(ends), int)
    length[ends] = np.diff(np.flatnonzero(ends), prepend=-1)
    longest = done & (length == length[done].max()) & (length > 1)
    if longest.sum() > max(done.sum() / 2, 1):
        guessed = longest & (length != limit)
    timed_out = done & (guessed | (length == limit))
    table.say(f"by the episodes' lengths, {timed_out.sum()} of {done.sum()} dones are time limits")
    return done & ~timed_out, guessed


def doubt_lasting_terminations(table: Table, terminated: ndarray, breaks: ndarray) -> None:
    """As in AntMaze, where the flag stays on at the goal. Each of those rows would count as an episode."""
    repeats = terminated & np.roll(terminated & ~(table.ends | table.truncated | breaks), 1)
    is_bandit = terminated.all() and not table.is_dated and "episode" not in table.roles
    is_meant = "terminated" in table.given or table.about.get("layout") == "apart"
    if repeats.sum() > terminated.sum() / 3 and not is_meant and not is_bandit:
        names = table.roles.get("terminated") or table.roles["done"]
        problem = f"column {names[0]} stays on after a termination; to ignore it, or to end an episode each time"
        table.doubt(repeats, problem, names, {"terminated": names})


def doubt_lost_rewards(table: Table, size: ndarray, doubtful: ndarray) -> None:
    """A payoff at the end must not be dropped with its row, or bootstrapped past."""
    share = doubtful.mean()
    if size[doubtful].sum() > size.sum() * max(0.25, 3 * share / (1 + 2 * share)):
        problem = (
            "the reward lies in the episodes' last rows, which would be dropped or taken for time limits: mark "
            "terminations, as by --columns with the role terminated; or if that line is a total, delete it"
        )
        table.doubt(size * doubtful, problem)
