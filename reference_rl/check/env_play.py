"""What an env shows in random play."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from reference_rl.check.env_interfaces import ALONE, Interface, OneAgent, Turn
from reference_rl.check.env_spaces import NO_BOUND, label, part_label, parts_of
from reference_rl.check.findings import Problem, Unusable, shown

STEPS, EPISODES = 1_000, 3  # play goes on until it has seen both, or meets a limit
MOST_SECONDS = 10
OPENING_STEPS = 50  # these are played twice, to see whether a seed repeats them
SHORT_GAME = 10  # episodes of fewer steps end by the game's rules, and need no time limit


class Feature:
    """A part of an agent's observation, and the values that it has taken."""

    def __init__(self, agent: Any, path: tuple[Any, ...], space: spaces.Space) -> None:
        self.path, self.space, self.name = path, space, part_label(agent, path)
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.latest: np.ndarray | None = None  # in this episode
        self.rises: Any = True  # for each entry: whether it has risen in every step
        self.falls: Any = True

    def observe(self, obs: Any) -> None:
        value = self.part_of(obs)
        if isinstance(self.space, spaces.Box):
            row = self.numbers_in(value, self.space)
        elif value not in self.space:
            remedy = "widen the space, or return values of its type and range"
            raise Unusable(f"{self.name} is {shown(value)}, which is outside its space {shown(self.space)}: {remedy}")
        elif isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            row = np.array(value, float).ravel()
        else:
            return
        self.low, self.high = np.minimum(self.low, row), np.maximum(self.high, row)
        if self.latest is not None:
            self.rises, self.falls = self.rises & (row > self.latest), self.falls & (row < self.latest)
        self.latest = row

    def part_of(self, obs: Any) -> Any:
        try:
            for key in self.path:
                obs = obs[key]
        except (LookupError, TypeError):
            raise Unusable(f"{self.name} is missing from {shown(obs)}: return every part of the space") from None
        return obs

    def numbers_in(self, value: Any, space: spaces.Box) -> np.ndarray:
        try:
            row = np.array(value, float).ravel()
        except (ValueError, TypeError):
            remedy = "return one array of numbers, as np.hstack gives, or use a Dict space"
            raise Unusable(f"{self.name} is {shown(value)}, but its space is a Box: {remedy}") from None
        if row.size != space.low.size:
            sizes = f"has the shape {np.shape(value)}, but its space has {space.shape}"
            raise Unusable(f"{self.name} {sizes}: correct one of the two")
        is_finite = np.isfinite(row.astype(np.float32))
        if not is_finite.all():
            entry = is_finite.argmin()
            remedy = "look for a division by 0, a missing value or a state that grows without limit"
            raise Unusable(f"entry {entry} of {self.name} is {row[entry]:g}, which is not finite in float32: {remedy}")
        return row

    def is_a_clock(self) -> bool:
        return self.latest is not None and bool(np.any(self.rises | self.falls))

    def problems(self) -> Iterator[Problem]:
        if not isinstance(self.space, spaces.Box) or np.ndim(self.low) == 0:  # then it was never observed
            return
        spread = self.high - self.low
        is_blurred = (spread > 1e-4) & (spread < 1e-6 * np.abs(self.low))  # it truly moves, but only in the 7th digit
        if is_blurred.any():
            entry = is_blurred.argmax()
            values = f"varies by only {spread[entry]:.2g} around {self.low[entry]:,.0f}"
            text = f"entry {entry} of {self.name} {values}, which float32 cannot resolve: subtract an offset from it"
            yield Problem("precision", text, True)


class Play:
    """Takes random actions, and keeps what the env's answers show."""

    def __init__(self, env: Interface) -> None:
        self.env = env
        self.features = {
            agent: [Feature(agent, path, part) for path, part in parts_of(space)]
            for agent, space in env.observation_spaces.items()
        }
        self.action_spaces = {agent: to_sample_from(space) for agent, space in env.action_spaces.items()}
        for seed, space in enumerate(self.action_spaces.values()):
            space.seed(seed)
        self.steps = 0
        self.lengths: list[int] = []  # of the episodes that have ended
        self.has_truncated = self.has_masks = False
        self.opening: list[Any] = []  # the first observations and rewards

    def run(self, most_steps: int) -> None:
        deadline = time.monotonic() + MOST_SECONDS
        turn, length = self.record(self.env.reset(seed=0)), 0
        while self.steps < most_steps and not self.has_seen_enough() and time.monotonic() < deadline:
            if not turn.acting:
                for features in self.features.values():
                    for feature in features:
                        feature.latest = None
                turn, length = self.record(self.env.reset(seed=None)), 0
            turn = self.record(self.env.step({agent: self.random_action(agent, turn) for agent in turn.acting}))
            self.steps, length = self.steps + 1, length + 1
            if not turn.acting:
                self.lengths.append(length)

    def has_seen_enough(self) -> bool:
        return self.steps >= STEPS and bool(self.env.time_limit or len(self.lengths) >= EPISODES)

    def record(self, turn: Turn) -> Turn:
        for agent, obs in turn.obs.items():
            for feature in self.features[agent]:
                feature.observe(obs)
        for agent, reward in turn.rewards.items():
            require_one_number(agent, reward)
        self.has_truncated |= turn.truncated
        if len(self.opening) <= OPENING_STEPS:
            self.opening.append(copy.deepcopy((turn.obs, turn.rewards)))
        return turn

    def random_action(self, agent: Any, turn: Turn) -> Any:
        """A legal one, since an env with masks may raise on any other."""
        space = self.action_spaces[agent]
        for holder in (turn.obs[agent], turn.infos.get(agent)):
            if isinstance(holder, dict) and "action_mask" in holder:
                self.has_masks = True
                if isinstance(space, spaces.Discrete) and np.shape(holder["action_mask"]) == (space.n,):
                    return space.sample(mask=np.array(holder["action_mask"], bool).astype(np.int8))
        return space.sample()

    def problems(self) -> Iterator[Problem]:
        for features in self.features.values():
            for feature in features:
                yield from feature.problems()
        yield from self.mask_problems()
        yield from self.time_limit_problems()

    def mask_problems(self) -> Iterator[Problem]:
        is_alone = isinstance(self.env, OneAgent)
        recipe = f"python -m reference_rl.recipe {'masks' if is_alone else 'team-masks'} writes a PPO that obeys them"
        if self.has_masks and is_alone:
            yield Problem("masks", f"the env gives action masks, which the scripts ignore: {recipe}")
        elif self.has_masks:
            yield Problem("masks", f"the env gives action masks, which ppo_central_critic.py refuses: {recipe}", True)
        elif is_alone and self.env.env.has_wrapper_attr("action_masks"):
            remedy = f'put the masks in info["action_mask"], and {recipe}'
            yield Problem("masks", f"no script calls the env's action_masks: {remedy}")

    def time_limit_problems(self) -> Iterator[Problem]:
        if self.has_truncated:
            return
        has_clock = any(feature.is_a_clock() for features in self.features.values() for feature in features)
        longest = max(self.lengths, default=0)
        is_capped = self.lengths.count(longest) >= max(EPISODES, len(self.lengths) / 2)
        if is_capped and longest >= SHORT_GAME and not has_clock:
            remedy = "if that is a time limit, set truncated in its place, or put the time in the observation"
            yield Problem("time", f"episodes are terminated after exactly {longest:,} steps: {remedy}")
        if self.env.time_limit or is_capped:
            return
        if not self.lengths:
            yield Problem("time", f"no episode ended within {self.steps:,} steps: {self.env.time_limit_remedy}")
        elif longest >= SHORT_GAME and isinstance(self.env, OneAgent):  # a team's limit may just lie further off
            remedy = f"if a policy can keep an episode going for ever, {self.env.time_limit_remedy}"
            yield Problem("time", f"no time limit is registered, and random play met none: {remedy}")


def to_sample_from(space: spaces.Space) -> spaces.Space:
    """A copy. Where a bound is missing, it gives actions of about ±1, as PPO does, and not of 1e38."""
    if not isinstance(space, spaces.Box):
        return copy.deepcopy(space)
    low = np.where(space.low.astype(float) > -NO_BOUND, space.low, -np.inf)
    high = np.where(space.high.astype(float) < NO_BOUND, space.high, np.inf)
    return spaces.Box(low, high, space.shape, space.dtype.type)


def require_one_number(agent: Any, reward: Any) -> None:
    name = label(agent, "reward")
    try:
        number = np.asarray(reward, float).item()
    except (ValueError, TypeError):
        remedy = "return one number, such as a weighted sum of its parts"
        if agent is ALONE:
            remedy += "; if it has a part for each agent, use the adapter in docs/envs.md"
        raise Unusable(f"{name} is {shown(reward)}: {remedy}") from None
    if not np.isfinite(np.float32(number)):
        raise Unusable(f"{name} is {shown(reward)}: return a finite number, also as the penalty for a failure")
