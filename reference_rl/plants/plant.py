"""What all plants share: the env around their equations, and the recording of a log."""

from typing import Any

import gymnasium as gym
import numpy as np


class Plant(gym.Env):
    """A subclass gives `start`, `observe`, `advance` and `control`, in the plant's own units."""

    low: tuple[float, ...]  # the actions' bounds
    high: tuple[float, ...]
    noise: float  # the deviation of the noise on the logged actions
    rows = 20_000  # the log's length
    episode_steps = 288  # a plant runs for ever, so its env has a time limit

    def __init__(self) -> None:
        self.action_space = gym.spaces.Box(np.array(self.low, np.float32), np.array(self.high, np.float32))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset(seed=0)[0].shape, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.start()
        return np.array(self.observe(), np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self.advance(np.clip(action, self.low, self.high).tolist())
        return np.array(self.observe(), np.float32), reward, self.has_tripped(), False, {}

    def drift(self, value: float, mean: float, pull: float, noise: float) -> float:
        """The next value of a disturbance that wanders about its mean."""
        return value + pull * (mean - value) + noise * self.np_random.normal()

    def measure(self, value: float, noise: float) -> float:
        return value + noise * self.np_random.normal()

    def has_tripped(self) -> bool:
        return False

    def start(self) -> None:
        raise NotImplementedError

    def observe(self) -> list[float]:
        raise NotImplementedError

    def advance(self, action: list[float]) -> float:
        """Moves on by a step, and returns its reward."""
        raise NotImplementedError

    def control(self) -> list[float]:
        """The logging controller's action. Call it once a step: it may have a memory."""
        raise NotImplementedError


def record(plant: Plant, seed: int = 0) -> dict[str, np.ndarray]:
    """The controller's log, as the six arrays that cql.py reads. The plant runs on, and restarts only after a trip."""
    random = np.random.default_rng(seed + 1)
    obs, _ = plant.reset(seed=seed)
    rows = []
    for row in range(plant.rows):
        noise = plant.noise * random.normal(size=len(plant.low))
        action = np.clip(plant.control() + noise, plant.low, plant.high)
        next_obs, reward, terminated, _, _ = plant.step(action)
        rows.append((obs, action, reward, next_obs, terminated, row == plant.rows - 1))
        obs = plant.reset()[0] if terminated else next_obs
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
