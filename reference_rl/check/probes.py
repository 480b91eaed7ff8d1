"""Tiny envs whose right answers are known. `python -m reference_rl.check` trains on them, and so do the tests."""

import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,), np.float32)
SPACES: dict[str, Any] = {  # by name, so that --env-kwargs can choose one
    "box": UNIT,
    "pair": spaces.Box(-1, 1, (2,), np.float32),
    "three": spaces.Discrete(3),
    "uneven": spaces.Box(np.array([10, -0.01], np.float32), np.array([20, 0.03], np.float32)),
}
IMAGE = spaces.Box(0, 255, (12, 12, 3), np.uint8)

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Probe(gym.Env):
    """Pays `reward` a step for `length` steps, then ends as `end` says. Refuses an action outside its space.

    `end` is terminated, truncated, both or never. `obs` and `action` name SPACES; with `obs`, observations are random.
    Each step takes `delay` seconds, and shows the `fault` once `after` steps have passed.
    """

    step_calls = 0  # of all probes in this process

    def __init__(
        self,
        length: int = 1,
        end: str = "terminated",
        reward: float = 1.0,
        obs: str | None = None,
        action: str = "box",
        fault: str | None = None,
        after: int = 0,
        delay: float = 0,
    ) -> None:
        self.length, self.end, self.reward = length, end, reward
        self.fault, self.after, self.delay = fault, after, delay
        self.random_obs = obs is not None
        self.lifetime = 0  # steps in all episodes
        self.observation_space, self.action_space = SPACES[obs or "box"], SPACES[action]

    def observe(self) -> Any:
        return self.observation_space.sample() if self.random_obs else np.array([0.5], np.float32)

    def pay(self, action: Any) -> float:
        return self.reward

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.side = 0, self.np_random.choice([-1, 1])
        return self.observe(), {}

    def step(self, action: Any) -> Step:
        is_legal = np.shape(action) == self.action_space.shape and self.action_space.contains(np.asarray(action))
        assert is_legal, f"the action {action!r} is not in {self.action_space}"
        assert self.time < self.length or self.end == "never", "a step after the episode's end"
        Probe.step_calls += 1
        self.time += 1
        self.lifetime += 1
        if self.delay:
            time.sleep(self.delay)
        reward = self.pay(action)
        obs = self.observe()
        if self.fault and self.lifetime > self.after:
            obs, reward = self.show_fault(obs, reward)
        is_over = self.time >= self.length
        terminated = is_over and self.end in ("terminated", "both")
        truncated = is_over and self.end in ("truncated", "both")
        return obs, reward, terminated, truncated, {}

    def show_fault(self, obs: Any, reward: float) -> tuple[Any, float]:
        match self.fault:
            case "observation":
                obs = obs * np.nan
            case "reward":
                reward = np.nan
            case "huge" if self.lifetime == self.after + 1:
                reward = -1e20
            case "raise":
                raise ValueError("the user's own bug")
            case "exit":
                sys.exit(3)
            case "die" if multiprocessing.current_process().name.endswith("-0"):  # the first worker alone
                os._exit(1)
            case "hang":
                Path("hanging").touch()
                time.sleep(600)
        return obs, reward


class Chain(Probe):
    """Pays 1, 2 and 4, and terminates. With gamma 1/2, the first state is worth 1 + 1 + 1."""

    def __init__(self) -> None:
        super().__init__(length=3)
        self.observation_space = spaces.Discrete(4)

    def observe(self) -> int:
        return self.time

    def pay(self, action: Any) -> float:
        return 2.0 ** (self.time - 1)


class LastObservation(Probe):
    """A pays 0, moves to B and is cut off. B pays 1 and C pays -1. So V(A) = gamma, but only if B is bootstrapped."""

    A, B, C = range(3)

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.choice([self.A, self.A, self.B, self.C]) if self.lifetime else self.A
        return self.position, {}  # a new env starts in A, so an evaluation does

    def step(self, action: Any) -> Step:
        self.lifetime += 1
        is_cut_off = bool(self.position == self.A)
        return self.B, [0.0, 1.0, -1.0][self.position], not is_cut_off, is_cut_off, {}


class Target(Probe):
    """Pays for closeness to the `best` action."""

    def __init__(self, action: str, best: Any) -> None:
        super().__init__(action=action)
        self.best = np.array(best)

    def pay(self, action: Any) -> float:
        if isinstance(self.action_space, spaces.Box):
            return -float(np.square((action - self.best) / (self.action_space.high - self.action_space.low)).sum())
        return float(np.all(action == self.best))


class Bandit(Probe):
    """Pays 1 for an action above 1/2. So a policy's mean return is the chance that it picks one."""

    def pay(self, action: Any) -> float:
        return float(action[0] > 0.5)


class Lottery(Probe):
    """Pays 10 one time in ten."""

    def pay(self, action: Any) -> float:
        return 10.0 * (self.np_random.random() < 0.1)


class Noise(Probe):
    """Shows 16 random numbers, pays -1 and 1 by turns, and is cut off. There is nothing to learn but noise."""

    def __init__(self) -> None:
        super().__init__(end="truncated")
        self.observation_space = spaces.Box(-1, 1, (16,), np.float32)

    def observe(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 16).astype(np.float32)

    def pay(self, action: Any) -> float:
        return (-1.0) ** self.lifetime  # random signs would leave a mean, which the discount multiplies by 20


class LateReward(Probe):
    """Shows a side, -1 or 1. The first action times that side is paid, but only in the second step."""

    def __init__(self) -> None:
        super().__init__(length=2)
        self.observation_space = SPACES["pair"]
        self.earned = 0.0

    def observe(self) -> np.ndarray:
        return np.array([self.side, 0] if self.time == 0 else [0, self.earned], np.float32)

    def pay(self, action: Any) -> float:
        if self.time == 1:
            self.earned = float(action[0] * self.side)
            return 0.0
        return self.earned


class Walk(Probe):
    """Pays the action times a random observation. With `in_place`, it hands out the same array every time."""

    def __init__(self, in_place: bool = False) -> None:
        super().__init__(length=5, end="truncated")
        self.in_place, self.position = in_place, np.zeros(1, np.float32)

    def observe(self) -> Any:
        self.position[:] = self.np_random.uniform(-1, 1)
        return self.position if self.in_place else self.position.copy()

    def pay(self, action: Any) -> float:
        return float(action[0] * self.position[0])


class Steer(Probe):
    """Four steps from 0 towards 1/2. Nothing is random, so a new env goes on as one whose episode has just ended."""

    def __init__(self) -> None:
        super().__init__(length=4, end="truncated")

    def observe(self) -> np.ndarray:
        if self.time == 0:
            self.position = 0.0
        return np.array([self.position], np.float32)

    def pay(self, action: Any) -> float:
        self.position += float(action[0]) / 4
        return -abs(self.position - 0.5)


def adapted(probe: str, discrete: bool = False, images: bool = False, **kwargs: Any) -> gym.Env:
    """A probe for an agent that needs other spaces: three choices for the actions -1, 0 and 1, or images."""
    env = globals()[probe](**kwargs)
    own_space = env.observation_space

    def to_action(choice: int) -> np.ndarray:
        return np.array([choice - 1], np.float32)

    def to_image(obs: Any) -> np.ndarray:  # the observation's numbers, as brightnesses, over and over
        brightness = (np.asarray(spaces.flatten(own_space, obs)) + 1) / 2 * 255
        return np.resize(brightness, IMAGE.shape).astype(np.uint8)

    if discrete:
        env = gym.wrappers.TransformAction(env, to_action, spaces.Discrete(3))
    if images:
        env = gym.wrappers.TransformObservation(env, to_image, IMAGE)
    return env


gym.register("AdaptedProbe-v0", f"{__name__}:adapted", disable_env_checker=True)


# ---- Parallel envs, as PettingZoo defines them ----


class Solo:
    """A registered single-agent env as a parallel env, so that ppo_central_critic.py takes the same probes."""

    possible_agents = ("solo",)

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.env = gym.make(f"{name}-v0", disable_env_checker=True, **kwargs)

    def observation_space(self, agent: str) -> gym.Space:
        return self.env.observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self.env.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents = ["solo"]
        obs, info = self.env.reset(seed=seed)
        return {"solo": obs}, {"solo": info}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        obs, reward, terminated, truncated, info = self.env.step(actions["solo"])
        self.agents = [] if terminated or truncated else ["solo"]
        return {"solo": obs}, {"solo": reward}, {"solo": terminated}, {"solo": truncated}, {"solo": info}

    def close(self) -> None:
        self.env.close()


class Team:
    """One terminating step for agents a and b. Subclasses say what they see and what they are paid."""

    possible_agents: tuple[str, ...] = ("a", "b")

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def observation_space(self, agent: str) -> Any:
        return UNIT

    def action_space(self, agent: str) -> Any:
        return spaces.Discrete(2)

    def observe(self, agent: str) -> Any:
        return np.zeros(self.observation_space(agent).shape, np.float32)

    def pay(self, agent: str, actions: dict[str, Any]) -> float:
        return {"a": 1.0, "b": -1.0}[agent]

    def info(self, agent: str) -> dict[str, Any]:
        return {}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.coin = self.random.choice([-1.0, 1.0])
        return {name: self.observe(name) for name in self.agents}, {name: self.info(name) for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        names, self.agents = self.agents, []
        assert all(self.action_space(name).contains(actions[name]) for name in names), f"illegal actions: {actions}"
        obs = {name: self.observe(name) for name in names}
        rewards = {name: self.pay(name, actions) for name in names}
        infos = {name: self.info(name) for name in names}
        return obs, rewards, dict.fromkeys(names, True), dict.fromkeys(names, False), infos


class Coin(Team):
    """Both are paid a coin, -1 or 1, that only b sees."""

    def observe(self, agent: str) -> np.ndarray:
        return np.array([self.coin if agent == "b" else 0], np.float32)

    def pay(self, agent: str, actions: dict[str, Any]) -> float:
        return self.coin


class Favour(Team):
    """a is paid b's action, 0 or 1."""

    def pay(self, agent: str, actions: dict[str, Any]) -> float:
        return float(actions["b"]) if agent == "a" else 0.0


class Shifts(Team):
    """Each is paid 1 a step: a for steps 1 and 2, b for all five, and c for steps 4 and 5."""

    possible_agents: tuple[str, ...] = ("a", "b", "c")
    SHIFTS: tuple[tuple[str, int, int], ...] = (("a", 0, 2), ("b", 0, 5), ("c", 3, 5))

    def observation_space(self, agent: str) -> gym.Space:
        return spaces.Discrete(6)

    def observe(self, agent: str) -> Any:
        return self.time

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.time, self.agents = 0, ["a", "b"]
        return {name: self.observe(name) for name in self.agents}, {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        assert sorted(actions) == self.agents, "only live agents may be sent actions"
        self.time += 1
        self.agents = [name for name, first, last in self.SHIFTS if first <= self.time < last]
        names = sorted({*actions, *self.agents})
        obs = {name: self.observe(name) for name in names}
        rewards = {name: float(name in actions) for name in names}
        terminated = {name: name not in self.agents for name in names}
        infos: dict[str, Any] = {name: {} for name in names}
        return obs, rewards, terminated, dict.fromkeys(names, False), infos


class Leaver(Shifts):
    """a stays for one step, and b for five. Both see only 0, which is also what stands in for an absent agent."""

    possible_agents = ("a", "b")
    SHIFTS = (("a", 0, 1), ("b", 0, 5))

    def observation_space(self, agent: str) -> gym.Space:
        return UNIT

    def observe(self, agent: str) -> Any:
        return np.zeros(1, np.float32)
