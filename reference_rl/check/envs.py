"""Says what is wrong with an env, and which scripts can use it."""

import random
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence

from reference_rl.check.copies import quiet
from reference_rl.check.env_ids import BadId, Maker, find_maker
from reference_rl.check.env_interfaces import Interface, OneAgent, SeveralAgents
from reference_rl.check.env_play import OPENING_STEPS, Play
from reference_rl.check.env_spaces import scripts_for, space_problems
from reference_rl.check.findings import Problem, Unusable, one_line

MOST_STEPS = 15_000  # a script's evaluation cuts an episode off no sooner than this


class Diagnosis:
    def __init__(self) -> None:
        self.problems: dict[str, Problem] = {}  # the first of each kind, as a team's agents tend to share theirs
        self.summary = ""

    @property
    def is_usable(self) -> bool:
        return not any(problem.is_fatal for problem in self.problems.values())

    def add(self, *problems: Problem) -> None:
        for problem in problems:
            self.problems.setdefault(problem.kind, problem)

    def examine(self, maker: Maker) -> None:
        with opened(maker) as env:
            self.add(*space_problems(env))
            if not self.is_usable:
                return
            play = Play(env)
            play.run(MOST_STEPS)
            self.add(*play.problems())
            self.summary = f"after {play.steps:,} random steps: {scripts_for(env)} can use this env"
        with opened(maker) as env:
            self.add(*seed_problems(play, env))
            if self.is_usable and not self.problems.keys() & {"masks", "seed"}:  # it would only stumble over these
                self.add(*library_problems(env))


def check_env(env_id: str, env_kwargs: str) -> bool:
    """Prints a line for each problem, and returns whether a script can use the env."""
    diagnosis = Diagnosis()
    try:
        with quiet(), warnings.catch_warnings(action="ignore"):  # the libraries warn of much that does no harm
            diagnosis.examine(find_maker(env_id, env_kwargs))
    except BadId:
        raise
    except Unusable as reason:
        diagnosis.add(Problem("unusable", str(reason), is_fatal=True))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        text = f"the env raised {type(error).__name__}, where the traceback above shows: {one_line(error)}"
        diagnosis.add(Problem("crash", text, is_fatal=True))

    for problem in diagnosis.problems.values():
        print(f"{'error' if problem.is_fatal else 'warning'}: {problem.text}")
    print(diagnosis.summary if diagnosis.is_usable else "the scripts cannot use this env as it is")
    return diagnosis.is_usable


@contextmanager
def opened(maker: Maker) -> Iterator[Interface]:
    """One env at a time, as a simulator may allow no more. Like the scripts, this seeds the global generators."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    env = maker.make()
    try:
        yield SeveralAgents(env) if maker.is_team else OneAgent(env)
    finally:
        if hasattr(env, "close"):
            env.close()


def seed_problems(first: Play, env: Interface) -> Iterator[Problem]:
    second = Play(env)
    second.run(OPENING_STEPS)
    if not all(map(data_equivalence, first.opening, second.opening)):
        remedy = "make the env's generator from the seed that reset gets"
        if isinstance(env, OneAgent):
            remedy = "call super().reset(seed=seed) in reset, and draw from self.np_random"
        yield Problem("seed", f"the same seed and actions give another episode, so no run can be repeated: {remedy}")


def library_problems(env: Interface) -> Iterator[Problem]:
    try:
        env.run_library_checker()
    except Exception as error:
        checker = "Gymnasium's check_env" if isinstance(env, OneAgent) else "PettingZoo's parallel_api_test"
        reason = one_line(str(error) or traceback.extract_tb(error.__traceback__)[-1].line)  # or the bare assert
        yield Problem("library", f"the scripts do not mind, but other libraries may, as {checker} objects: {reason}")
