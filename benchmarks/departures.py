"""Runs each of our own departures from the papers in a trial, beside a copy of the script that lacks it.

    python benchmarks/departures.py --trials floor margin --seeds 1 2 3

It prints how many seeds pass the trial, with the departure and without it.
"""

import contextlib
import io
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tyro

from process import ROOT


class LateGoal(gym.Env):
    """Steer a point into a circle, which pays 1. In training, the circle appears only after `delay` steps."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))
    delay = 0  # counted down by the training env, so it is over by the time of the final evaluation

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        LateGoal.delay -= 1
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        arrived = LateGoal.delay < 0 and bool(np.linalg.norm(self.position - 0.4) < 0.25)
        return self.position.astype(np.float32), float(arrived), arrived, False, {}


class Glitchy(gym.Env):
    """The action must hit a goal that is in sight, which pays up to 1. In step 505, one number is absurd."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))
    steps = 0  # of all copies

    def __init__(self, glitch: str) -> None:
        self.glitch = glitch

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return self.goal, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        Glitchy.steps += 1
        outcome: dict[str, Any] = {"reward": 1 - 12 * np.mean((action - self.goal) ** 2), "obs": self.reset()[0]}
        if Glitchy.steps == 505:  # within an episode, or the reset would replace the observation
            outcome[self.glitch] = outcome[self.glitch] - 1e6
        return outcome["obs"], float(outcome["reward"]), False, False, {}


def scaled(base: str, by: float) -> gym.Env:
    return gym.wrappers.TransformReward(gym.make(base), lambda reward: by * float(reward))


gym.register("LateGoal-v0", f"{__name__}:LateGoal", max_episode_steps=30)
gym.register("Glitchy-v0", f"{__name__}:Glitchy", max_episode_steps=20)
SCALED = f"{__name__}:scaled"
gym.register("LargePendulum-v0", SCALED, max_episode_steps=200, kwargs={"base": "Pendulum-v1", "by": 1e3})
gym.register("SmallCartPole-v0", SCALED, max_episode_steps=500, kwargs={"base": "CartPole-v1", "by": 1e-6})


def train(script: Any, on_evaluation: Any = None, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        return script.train(script.Args(run_dir=folder, **settings), on_evaluation)


def finds_a_late_goal(script: Any, seed: int) -> bool:
    LateGoal.delay = 1_500  # 500 steps after learning starts
    small = {"hidden_sizes": (64, 64), "batch_size": 64, "learning_starts": 1_000, "total_timesteps": 4_000}
    return (
        train(script, seed=seed, env_id="LateGoal-v0", eval_every=4_000, eval_episodes=20, **small)["eval_return"] == 1
    )


def reaches(stop_reward: float, **settings: Any) -> Callable[[Any, int], bool]:
    return lambda script, seed: train(script, seed=seed, stop_reward=stop_reward, **settings)["reached_stop_reward"]


def outlives_a_glitch(glitch: str, steps: int) -> Callable[[Any, int], bool]:
    def passes(script: Any, seed: int) -> bool:  # an untrained policy has a return of 0, and the best one 20
        Glitchy.steps = 0
        task = {"env_id": "Glitchy-v0", "env_kwargs": {"glitch": glitch}, "total_timesteps": steps}
        return train(script, seed=seed, eval_every=steps, **task)["eval_return"] > 10

    return passes


def keeps_its_return(script: Any, seed: int) -> bool:
    """After 12 iterations, the rate is below a millionth of its first value. So the policy should stay as it is."""
    returns: list[float] = []
    settings = {"lr_exp_decay": 0.3, "eval_every": 12, "stop_iters": 48}
    train(script, lambda steps, eval_return: returns.append(eval_return), seed=seed, **settings)
    return returns[-1] == returns[0]


class Trial(NamedTuple):
    script: str
    departure: str  # its text in the script
    replacement: str  # what stands there without it
    passes: Callable[[Any, int], bool]


TRIALS = {
    "unit": Trial(
        "ddpg",
        "scale_rewards: bool = True",
        "scale_rewards: bool = False",
        reaches(-200 * 1e3, env_id="LargePendulum-v0", total_timesteps=5_000),
    ),
    "floor": Trial("ddpg", "floor = weight *", "floor = 0 *", finds_a_late_goal),
    "margin": Trial("ddpg", "pre_tanh.abs() - 2.5", "pre_tanh.abs()", reaches(-200, total_timesteps=5_000)),
    "first-value": Trial(
        "ppo_lr_schedule",
        "self.return_stats.var.zero_()",
        "",
        reaches(450 * 1e-6, env_id="SmallCartPole-v0", eval_every=1, total_timesteps=30_000),
    ),
    "still-statistics": Trial("ppo_lr_schedule", "(raw_obs, weight=lr_factor)", "(raw_obs)", keeps_its_return),
    "ppo-obs-glitch": Trial("ppo_lr_schedule", "reach = 100 *", "reach = 1e30 *", outlives_a_glitch("obs", 20_000)),
    "ppo-reward-glitch": Trial(
        "ppo_lr_schedule", "reach = 100 *", "reach = 1e30 *", outlives_a_glitch("reward", 20_000)
    ),
    "ddpg-obs-glitch": Trial("ddpg", "100 * self.std", "1e30 * self.std", outlives_a_glitch("obs", 5_000)),
    "ddpg-reward-glitch": Trial("ddpg", "20_000 * unit", "1e30 * unit", outlives_a_glitch("reward", 5_000)),
}


@dataclass
class Args:
    """Measure what our own departures from the papers are worth."""

    trials: tuple[str, ...] = tuple(TRIALS)
    seeds: tuple[int, ...] = tuple(range(1, 11))


def as_module(source: str) -> ModuleType:
    module = sys.modules["on_trial"] = ModuleType("on_trial")  # dataclasses look there
    exec(source, vars(module))
    return module


def main() -> None:
    args = tyro.cli(Args)
    if unknown := set(args.trials) - set(TRIALS):
        sys.exit(f"error: there is no trial {unknown.pop()}: choose from {', '.join(TRIALS)}")
    print("| Trial | Seeds that pass with it | Without it |\n|---|--:|--:|")
    for name in args.trials:
        trial = TRIALS[name]
        source = (ROOT / f"{trial.script}.py").read_text(encoding="utf-8")
        if source.count(trial.departure) != 1:
            sys.exit(f"error: {trial.script}.py no longer has exactly one {trial.departure!r}")
        counts = []
        for version in (source, source.replace(trial.departure, trial.replacement)):
            script = as_module(version)
            counts.append(f"{sum(trial.passes(script, seed) for seed in args.seeds)} of {len(args.seeds)}")
        print(f"| {name} | {' | '.join(counts)} |", flush=True)


if __name__ == "__main__":
    main()
