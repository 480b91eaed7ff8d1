"""What an env's spaces show, before any step."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils import passive_env_checker

from reference_rl.check.env_interfaces import ALONE, Interface, OneAgent
from reference_rl.check.findings import Problem, Unusable, shown

NO_BOUND = 1e9  # as in the scripts: some envs write 3.4e38 for infinity
WIDE_RANGE = 100  # which a percentage just fits in


def label(agent: Any, what: str) -> str:
    return f"the {what}" if agent is ALONE else f"{agent}'s {what}"


def parts_of(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    """The spaces within any Dicts and Tuples, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(part, (*path, key))
    else:
        yield path, space


def part_label(agent: Any, path: tuple[Any, ...]) -> str:
    return label(agent, "observation") + "".join(f"[{key!r}]" for key in path)


def space_problems(env: Interface) -> Iterator[Problem]:
    for agent, observation_space in env.observation_spaces.items():
        action_space = env.action_spaces[agent]
        try:
            passive_env_checker.check_observation_space(observation_space)
            passive_env_checker.check_action_space(action_space)
        except (TypeError, AssertionError) as error:
            raise Unusable(f"{label(agent, 'spaces')} must be valid spaces of gymnasium.spaces: {error}") from None
        yield from observation_problems(agent, observation_space)
        yield from action_problems(agent, action_space)


def observation_problems(agent: Any, space: spaces.Space) -> Iterator[Problem]:
    for path, part in parts_of(space):
        name = part_label(agent, path)
        try:
            spaces.flatdim(part)
        except (NotImplementedError, ValueError):
            remedy = "drop it with gymnasium.wrappers.FilterObservation" if path else "pad it to a Box of a fixed shape"
            yield Problem("flatten", f"{name} is a {type(part).__name__}, which cannot be flattened: {remedy}", True)
        if is_image(part):
            remedy = "for one agent, python -m reference_rl.recipe pixels writes a PPO with convolutions"
            yield Problem("image", f"{name} looks like an image {part.shape}, which the scripts flatten: {remedy}")


def is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    is_grey = len(space.shape) == 2 and bool(np.all(space.high == 255))
    return is_grey or (len(space.shape) >= 3 and sorted(space.shape)[-2] >= 8)  # a small board is fine when flat


def action_problems(agent: Any, space: spaces.Space) -> Iterator[Problem]:
    name = label(agent, "actions")
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
        remedy = "the bounds set the scale of exploration, so"
        if not is_bounded(space):
            effect = "DDPG and CQL refuse them, and PPO tries only actions of about ±1"
            yield Problem("bounds", f"{name} lack a bound ({effect}): {remedy} give the Box the useful range")
        elif (high - low).max() > WIDE_RANGE:
            widest = (high - low).argmax()
            span = f"range from {low[widest]:g} to {high[widest]:g}"
            yield Problem("bounds", f"{name} {span}: {remedy} narrow them if the useful actions fill only a small part")
    elif not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        remedy = "use a Box of floats, Discrete or MultiDiscrete, and convert the action in step"
        if isinstance(space, spaces.MultiBinary):
            remedy = f"use MultiDiscrete([2] * {np.prod(space.shape)})"
        if isinstance(space, spaces.Tuple) and agent is ALONE:
            remedy += "; if it has a part for each agent, use the adapter in docs/envs.md"
        yield Problem("actions", f"{name} are a {shown(space)}, which no script takes: {remedy}", True)


def is_bounded(space: spaces.Box) -> bool:
    return bool(np.abs([space.low, space.high]).astype(float).max() < NO_BOUND)


def scripts_for(env: Interface) -> str:
    if not isinstance(env, OneAgent):
        return "ppo_central_critic.py"
    space = env.action_spaces[ALONE]
    if isinstance(space, spaces.Box) and is_bounded(space):
        return "ddpg.py, cql.py and ppo_lr_schedule.py"
    return "ppo_lr_schedule.py"
