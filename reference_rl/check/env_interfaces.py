"""A Gymnasium env and a parallel env, behind one interface. Each raises Unusable where it breaks a script's rules."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils import env_checker

from reference_rl.check.findings import Unusable, shown

ADDED_BY_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
ALONE = None  # the name of a Gymnasium env's only agent


class Turn(NamedTuple):
    """What a reset or a step gives. The dicts go by agent."""

    obs: dict[Any, Any]  # those that a script reads
    infos: dict[Any, Any]
    rewards: dict[Any, Any]
    acting: list[Any]  # in the next step; none once the episode has ended
    truncated: bool = False


class OneAgent:
    time_limit_remedy = "give gym.register a max_episode_steps, or the script --max-episode-steps"

    def __init__(self, env: gym.Env) -> None:
        self.observation_spaces = {ALONE: env.observation_space}
        self.action_spaces = {ALONE: env.action_space}
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        while isinstance(env, ADDED_BY_MAKE):  # on the old API, these crash without naming the cause
            env = env.env
        self.env = env

        require_seed_parameter(env)
        if not takes(env.reset, "options"):
            raise Unusable("reset takes no options, which Gymnasium passes to it: add the parameter options=None")
        if env.has_wrapper_attr("update_running_mean"):
            raise Unusable("evaluation would lack a Normalize wrapper's statistics: drop it, as the agent normalises")

    def reset(self, seed: int | None) -> Turn:
        self.time = 0
        obs, info = require_obs_and_info(self.env.reset(seed=seed, options=None))
        return Turn({ALONE: obs}, {ALONE: info}, {}, [ALONE])

    def step(self, actions: dict[Any, Any]) -> Turn:
        self.time += 1
        obs, reward, terminated, truncated, info = require_five_values(self.env.step(actions[ALONE]))
        terminated = as_bool("terminated", terminated)
        truncated = as_bool("truncated", truncated) or self.time == self.time_limit
        acting = [] if terminated or truncated else [ALONE]
        return Turn({ALONE: obs}, {ALONE: info}, {ALONE: reward}, acting, truncated and not terminated)

    def run_library_checker(self) -> None:
        env_checker.check_env(PlainFlags(self.env), skip_render_check=True, skip_close_check=True)


class PlainFlags(gym.Wrapper):
    """check_env takes numpy's False for a truncation."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, bool(terminated), bool(truncated), info


class SeveralAgents:
    time_limit_remedy = "count the steps in the env, and set truncated at a limit"
    time_limit = None  # the parallel interface does not tell

    def __init__(self, env: Any) -> None:
        self.env = env
        if isinstance(env, gym.Env) and not hasattr(env, "possible_agents"):
            raise Unusable("this is a Gymnasium env: register it with gym.register, and give --env-id module:Id")
        if hasattr(env, "agent_iter"):
            remedy = "use its parallel_env, or wrap it in pettingzoo.utils.turn_based_aec_to_parallel"
            raise Unusable(f"the env is turn-based (AEC): {remedy}")
        if not len(getattr(env, "possible_agents", ())):
            remedy = "list all the agents' names in it, or for one agent, register a subclass of gymnasium.Env"
            raise Unusable(f"the env has no possible_agents: {remedy}")
        for method in ("observation_space", "action_space"):
            if not callable(getattr(env, method, None)):
                raise Unusable(f"{method} is no method: define {method}(self, agent), which returns that agent's space")
        require_seed_parameter(env)
        self.names = list(env.possible_agents)
        self.observation_spaces = {name: env.observation_space(name) for name in self.names}
        self.action_spaces = {name: env.action_space(name) for name in self.names}

    def reset(self, seed: int | None) -> Turn:
        obs, infos = require_obs_and_info(self.env.reset(seed=seed))
        require_dicts(observations=obs)
        acting = self.live_agents()
        if not acting:
            raise Unusable("no agent is there after reset: set self.agents = list(self.possible_agents) in it")
        return Turn(observations_of(acting, obs), infos, {}, acting)

    def step(self, actions: dict[Any, Any]) -> Turn:
        obs, rewards, terminated, truncated, infos = require_five_values(self.env.step(dict(actions)))
        require_dicts(observations=obs, rewards=rewards, terminations=terminated, truncations=truncated)
        for name, reward in rewards.items():
            if name not in actions and np.any(reward):
                remedy = "pay an agent under its own name, and in a step in which it acts"
                raise Unusable(f"the reward for {name!r} would be lost, as no such agent acted: {remedy}")

        stopped, timed_out = self.flagged("terminated", terminated), self.flagged("truncated", truncated)
        acting = [name for name in self.live_agents() if name not in stopped | timed_out]
        cut_off = [name for name in actions if name in timed_out - stopped]
        return Turn(observations_of(acting + cut_off, obs), infos, rewards, acting, bool(cut_off))

    def live_agents(self) -> list[Any]:
        agents = list(getattr(self.env, "agents", ()))
        for name in agents:
            if name not in self.names:
                raise Unusable(f"the agent {name!r} is not in possible_agents: list every agent that may ever join")
        return [name for name in self.names if name in agents]

    def flagged(self, what: str, flags: dict[Any, Any]) -> set[Any]:
        names = {name for name, flag in flags.items() if as_bool(what, flag)}
        return set(self.names) if "__all__" in names else names  # RLlib's way to end the episode for everyone

    def run_library_checker(self) -> None:
        """Only for a subclass of PettingZoo's own: the test asks for much that a plain class need not have."""
        if any(kind.__module__.startswith("pettingzoo.") for kind in type(self.env).__mro__):
            from pettingzoo.test import parallel_api_test

            parallel_api_test(self.env, num_cycles=100)


Interface = OneAgent | SeveralAgents


def takes(method: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(parameter.name == keyword or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def require_seed_parameter(env: Any) -> None:
    if not takes(env.reset, "seed"):
        remedy = "define reset(self, seed=None, options=None), which returns (obs, info)"
        raise Unusable(f"reset takes no seed, as in the old Gym API: {remedy}")


def require_obs_and_info(outcome: Any) -> Any:
    if not (isinstance(outcome, tuple | list) and len(outcome) == 2 and isinstance(outcome[1], dict)):
        raise Unusable(f"reset returns {shown(outcome)}: return (obs, info), in which info may be {{}}")
    return outcome


def require_five_values(outcome: Any) -> Any:
    remedy = "return (obs, reward, terminated, truncated, info)"
    if isinstance(outcome, tuple) and len(outcome) == 4:
        raise Unusable(f"step returns four values, as in the old Gym API: {remedy}")
    if not (isinstance(outcome, tuple) and len(outcome) == 5):
        raise Unusable(f"step returns {shown(outcome)}: {remedy}")
    if not isinstance(outcome[4], dict):
        raise Unusable(f"step's info is {shown(outcome[4])}: {remedy}, in which info is a dict and may be {{}}")
    return outcome


def require_dicts(**values: Any) -> None:
    for what, value in values.items():
        if not isinstance(value, dict):
            raise Unusable(f"the {what} are {shown(value)}: return a dict, with an entry under each agent's name")


def observations_of(names: list[Any], obs: dict[Any, Any]) -> dict[Any, Any]:
    for name in names:
        if name not in obs:
            remedy = "give one to each agent that acts next, and to each that a time limit has just cut off"
            raise Unusable(f"{name!r} gets no observation: {remedy}")
    return {name: obs[name] for name in names}


def as_bool(what: str, flag: Any) -> bool:
    if isinstance(flag, list | tuple | dict) or np.size(flag) != 1:  # bool([False]) is True
        raise Unusable(f"{what} is {shown(flag)}: return one bool, as any() or all() gives")
    return bool(flag)
