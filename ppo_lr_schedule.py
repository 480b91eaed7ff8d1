# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "numpy>=2.0", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.13",
# ]
# ///
"""Proximal policy optimisation (PPO), with a chain of learning-rate schedulers.

Each iteration plays a rollout, then makes the actions that did better than a critic expected more likely. A clip takes
away the gain from moving far from the policy that played, so the rollout can be reused for several epochs. The learning
rate follows a chain of torch's own schedulers. `make_schedulers`, `Agent.learn` and `learn` are the algorithm.

    python ppo_lr_schedule.py
    python ppo_lr_schedule.py --env-id Acrobot-v1 --total-timesteps 300_000 --lr-warmup-iters 5 --anneal-lr cosine

[1] Schulman et al. 2017, PPO, https://arxiv.org/abs/1707.06347
[2] Engstrom et al. 2020, the additions in the authors' code, https://arxiv.org/abs/2005.12729
[3] Andrychowicz et al. 2020, a study of such choices, https://arxiv.org/abs/2006.05990

Shapes: T rollout steps, N envs, B batch, O observation, A action dimensions, K choices in a discrete dimension.
"""

import copy
import inspect
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime
from fractions import Fraction
from functools import cache, partial
from importlib import import_module
from importlib.machinery import PathFinder
from itertools import pairwise
from pathlib import Path
from types import ModuleType, NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor, nn
from torch.optim import lr_scheduler
from torch.optim.adam import adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec


class WithPresets(type):
    """Lets Args(preset=...) and Args(resume=...) fill in what is not given, before the dataclass does its own work."""

    def __call__(cls, **given: Any) -> Any:
        settings = inherited_settings(given) | given  # what is given wins
        return super().__call__(**settings)


@dataclass
class Args(metaclass=WithPresets):
    """Train PPO on a Gymnasium env with discrete or continuous actions."""

    preset: Literal["quick", "paper", "cleanrl", "rllib", "mujoco"] = "quick"  # a set of defaults; typed flags win
    learning_rate: float = 5e-3  # the rate that the schedulers multiply
    lr_const_factor: float = 0.9  # ConstantLR: the factor during the first iterations
    lr_const_iters: int = 10  # ConstantLR: how many iterations those are
    lr_exp_decay: float | None = None  # ExponentialLR: each iteration's factor; None is 0.99, or slower if long
    lr_warmup_iters: int = 0  # LinearLR: iterations in which the rate climbs to its full size
    anneal_lr: Literal["none", "linear", "cosine"] = "none"  # bring the rate to 0 at the budget's end
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 trusts the critic after one step, 1 sums the real rewards
    clip_coef: float = 0.2  # how far the probability ratio may leave 1 and still gain
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss, which has no factor 1/2
    clip_vloss: bool = False  # clip the value's change by clip_coef too [2]
    num_steps: int = 32  # steps of each env in a rollout
    update_epochs: int = 4  # passes over a rollout
    num_minibatches: int = 4  # updates in a pass
    target_kl: float | None = None  # end an iteration's updates once the policy has moved this far
    max_grad_norm: float | None = 0.5  # the gradient is clipped to this norm [2]
    normalize_obs: bool = True  # standardise observations by running statistics [2]
    normalize_returns: bool = True  # the critic learns returns that are standardised likewise [3]
    norm_adv: bool = True  # standardise a rollout's advantages [3]
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of both networks
    activation: Literal["tanh", "relu", "linear"] = "tanh"  # of the hidden layers
    share_layers: bool = False  # let the actor and the critic share their hidden layers

    env_id: str = "CartPole-v1"  # a registered id, or module:Id for your own
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    num_envs: int = 32  # envs stepped side by side
    subprocess_envs: bool = False  # give each env a process, which pays for slow envs
    native_envs: bool = False  # use the env's own vector form, if it has one: quicker, but it skips make_env
    total_timesteps: Annotated[int, tyro.conf.arg(aliases=["--stop-timesteps"])] = 150_000  # env steps, all envs added
    stop_iters: int | None = None  # a second limit, in iterations
    stop_reward: float | None = None  # stop once an evaluation reaches this return
    as_test: bool = False  # exit 1 unless --stop-reward (450 if not given) is reached; check the rate's closed form
    eval_every: int = 4  # iterations between evaluations
    eval_sampled: bool = False  # evaluate with sampled actions, not greedy ones

    eval_episodes: int = 10  # episodes in an evaluation; with 0, no env is opened for it
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one
    compile: bool = False  # compile the update, which pays in a run of over a minute or two; needs a C++ compiler
    threads: int = 1  # torch threads
    exp_name: str = Path(globals().get("__file__", "ppo_lr_schedule")).stem  # part of the run folder's name
    run_dir: str | None = None  # the run folder; a fresh one under runs/ if not given
    resume: str | None = None  # go on with the run in this folder
    eval_only: bool = False  # with --resume: evaluate the saved agent and change nothing
    init_from: str | None = None  # start with the weights and statistics of the run in this folder
    checkpoint_seconds: float = 30.0  # time between checkpoints
    capture_video: bool = False  # film the first episode of each evaluation
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "reference-rl"  # with --track: the project
    wandb_entity: str | None = None  # with --track: the team


# fmt: off
PLAIN = dict(lr_const_iters=0, lr_exp_decay=1.0, normalize_obs=False, normalize_returns=False)
PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(PLAIN, learning_rate=3e-4, num_envs=1, num_steps=2048, update_epochs=10, num_minibatches=32,
                  norm_adv=False, max_grad_norm=None, total_timesteps=1_000_000, eval_every=10),  # [1], Table 3
    "cleanrl": dict(PLAIN, learning_rate=2.5e-4, anneal_lr="linear", num_envs=4, num_steps=128, ent_coef=0.01,
                    vf_coef=0.25, clip_vloss=True, total_timesteps=500_000, eval_every=50),  # its value loss has a 1/2
    "rllib": dict(learning_rate=0.03, update_epochs=6, vf_coef=0.01, hidden_sizes=(32,), activation="linear",
                  share_layers=True, gae_lambda=1.0, clip_coef=0.3, num_steps=125, total_timesteps=248_000,
                  eval_every=1, lr_exp_decay=0.99),  # its example of chained schedulers
    "mujoco": dict(learning_rate=6e-4, lr_exp_decay=1.0, anneal_lr="linear", gae_lambda=0.9, hidden_sizes=(128, 128),
                   activation="relu", num_envs=16, num_steps=128, update_epochs=8, num_minibatches=8,
                   total_timesteps=999_424, eval_every=50),
}
# fmt: on


# ---- The algorithm ----


def make_schedulers(new_optimizer: Callable[[], torch.optim.Optimizer], args: Args, iterations: int) -> list[Any]:
    """The chain. To add any of torch's schedulers, add a line; for --as-test, add its factor to scheduled_rate too.

    Each link turns the rate of an empty optimiser of its own up or down, and the agent's rate gets all their factors.
    On one optimiser, a link that sets the rate outright, such as OneCycleLR, would wipe out the others.
    """
    chain: list[Any] = []
    if args.lr_const_iters:
        chain.append(lr_scheduler.ConstantLR(new_optimizer(), args.lr_const_factor, args.lr_const_iters))
    chain.append(lr_scheduler.ExponentialLR(new_optimizer(), exp_decay(args, iterations)))
    if args.lr_warmup_iters:
        chain.append(lr_scheduler.LinearLR(new_optimizer(), 1 / (args.lr_warmup_iters + 1), 1.0, args.lr_warmup_iters))
    if args.anneal_lr == "linear":
        chain.append(lr_scheduler.LinearLR(new_optimizer(), 1.0, 0.0, iterations))
    if args.anneal_lr == "cosine":
        chain.append(lr_scheduler.CosineAnnealingLR(new_optimizer(), iterations))
    return chain


def exp_decay(args: Args, iterations: int) -> float:
    """As given; or else 0.99, but never so fast that less than a fifth of the rate is left at the budget's end."""
    return args.lr_exp_decay or max(0.99, 0.2 ** (1 / iterations))


def scheduled_rate(args: Args, k: int, iterations: int) -> float:
    """The chain in closed form, a factor for each link: the rate at which iteration k, from 0, trains."""
    return (
        args.learning_rate
        * (args.lr_const_factor if k < args.lr_const_iters else 1)
        * exp_decay(args, iterations) ** k
        * min((k + 1) / (args.lr_warmup_iters + 1), 1)
        * (1 - k / iterations if args.anneal_lr == "linear" else 1)
        * ((1 + math.cos(math.pi * k / iterations)) / 2 if args.anneal_lr == "cosine" else 1)
    )


class Rollout(NamedTuple):
    obs: Tensor  # [T, N, O]
    action: Tensor  # [T, N, A]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, O]; at an episode's end, its true last observation
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]
    acted: Tensor  # [T, N]; False where a native env spent the step on a reset, so that there is no transition


class Batch(NamedTuple):
    obs: Tensor  # [B, O], standardised
    action: Tensor  # [B, A]
    log_prob: Tensor  # [B], under the policy that played
    advantage: Tensor  # [B]
    returns: Tensor  # [B], the critic's target, standardised
    value: Tensor  # [B], the critic's answer before it learnt, in the same units


def gae(rollout: Rollout, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float) -> Tensor:  # all [T, N]
    """A_t = delta_t + gamma * lambda * A_t+1, where delta_t = r_t + gamma * V(s_t+1) - V(s_t)   ([1], Eq. 11-12)

    The sum stops at an episode's end. V(s_t+1) is 0 after a termination, but not at a time limit.
    """
    delta = rollout.reward + gamma * next_value * ~rollout.terminated - value
    carry = gamma * gae_lambda * ~(rollout.terminated | rollout.truncated)
    advantage = delta.clone()
    for t in reversed(range(len(delta) - 1)):
        advantage[t] = delta[t] + carry[t] * advantage[t + 1]
    return advantage


class Agent(nn.Module):
    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        self.normalize = Normalizer(spaces["obs_size"], args.normalize_obs)
        self.return_stats = Normalizer(1, args.normalize_returns)
        self.return_stats.var.zero_()  # Deviation: V is 0 until a return is seen; any other guess assumes a unit
        self.policy = Categorical(spaces) if "counts" in spaces else Gaussian(spaces)
        body, width = hidden_layers(spaces["obs_size"], args), args.hidden_sizes[-1]
        self.actor = nn.Sequential(*body, linear(width, self.policy.size, gain=0.01))  # starts with no preference [3]
        body = body if args.share_layers else hidden_layers(spaces["obs_size"], args)
        self.critic = nn.Sequential(*body, linear(width, 1, gain=1.0))
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)
        self.train_returns: list[float | None] = []  # of each iteration, for a scheduler that watches them

    @torch.no_grad()
    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A sampled action for each observation [N, O]: as the policy drew it, and in the env's units."""
        action = self.policy.sample(self.actor(self.normalize(obs)))
        return action, self.policy.to_env_units(action)

    def value(self, obs: Tensor) -> Tensor:  # V(s) in the env's units: [B, O] -> [B]
        return self.return_stats.inverse(self.critic(self.normalize(obs)).squeeze(-1))

    def learn(self, rollout: Rollout, fade: float) -> dict[str, Tensor]:
        """Estimates the rollout's advantages, and trains on it for several epochs. Returns the mean metrics."""
        args, acted = self.args, rollout.acted
        obs, action = rollout.obs[acted], rollout.action[acted]  # [T, N, ...] -> [B, ...]
        with torch.no_grad():  # nothing has changed since the rollout, so one large pass gives the old values
            log_prob, _ = self.policy.log_prob_and_entropy(self.actor(self.normalize(obs)), action)
            value = self.value(rollout.obs.flatten(0, 1)).view_as(rollout.reward)
            next_value = self.value(rollout.next_obs.flatten(0, 1)).view_as(rollout.reward)
            advantage = gae(rollout, value, next_value, args.gamma, args.gae_lambda)
        value, advantage = value[acted], advantage[acted]
        returns = value + advantage
        self.return_stats.observe(returns[:, None])
        batch = Batch(
            obs=self.normalize(obs),
            action=action,
            log_prob=log_prob,
            advantage=standardized(advantage) if args.norm_adv else advantage,
            returns=self.return_stats(returns, limit=math.inf),
            value=self.return_stats(value, limit=math.inf),
        )

        history = []
        self.train()
        for rows in minibatches(len(obs), args, obs.device):
            history.append(self.update(Batch(*(column.index_select(0, rows) for column in batch))))
            if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
                break
        self.eval()
        # Only now, as new statistics change the policy. Deviation: so they move less as the rate fades.
        self.normalize.observe(obs, fade)
        return mean_metrics(history) | {"losses/explained_variance": explained_variance(value, returns)}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One step on L = L_clip + c1 * (V - returns)**2 - c2 * entropy   ([1], Eq. 9, negated)"""
        args = self.args
        # L_clip = -mean(min(r * A, clip(r, 1 - c, 1 + c) * A)), where r = pi(a|s) / pi_old(a|s)   ([1], Eq. 7)
        log_prob, entropy = self.policy.log_prob_and_entropy(self.actor(batch.obs), batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(ratio * batch.advantage, clipped * batch.advantage).mean()
        value = self.critic(batch.obs).squeeze(-1)
        if args.clip_vloss:  # the worse of V and its clipped form counts, as with the ratio
            near = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
            value = torch.where((near - batch.returns).abs() > (value - batch.returns).abs(), near, value)
        value_loss = nn.functional.mse_loss(value, batch.returns)
        loss = policy_loss + args.vf_coef * value_loss
        if args.ent_coef:
            loss = loss - args.ent_coef * entropy
        self.optimizer.zero_grad()
        loss.backward()
        if args.max_grad_norm is not None:
            clip_gradient(self, args.max_grad_norm)
        self.optimizer.step()
        with torch.no_grad():
            metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
            metrics["approx_kl"] = (log_ratio.expm1() - log_ratio).mean()  # KL(pi_old, pi) ~ mean(r - 1 - log r)
            metrics["clipfrac"] = (ratio != clipped).float().mean()
            return {f"losses/{name}": x.detach() for name, x in metrics.items()}

    def forward(self, obs: Tensor, sample: bool = False) -> Tensor:  # raw observations -> actions in the env's units
        output = self.actor(self.normalize(obs))
        return self.policy.to_env_units(self.policy.sample(output) if sample else self.policy.greedy(output))

    @torch.no_grad()
    def predict(self, obs: np.ndarray, sample: bool = False) -> np.ndarray:  # forward in numpy: [B, O], or one [O]
        action = self(self.normalize.as_batch(obs), sample).cpu().numpy()
        return action[0] if np.ndim(obs) == 1 else action

    @torch.no_grad()
    def values(self, obs: np.ndarray) -> np.ndarray:  # value in numpy
        value = self.value(self.normalize.as_batch(obs)).cpu().numpy()
        return value[0] if np.ndim(obs) == 1 else value


def learn(args: Args, envs: VectorEnv, agent: Agent, schedule: "Schedule", run: "Run") -> None:
    """[1], Algorithm 1: play a rollout, learn from it, repeat. The agent is in eval mode, except during its updates."""
    device = agent.normalize.mean.device
    rollout_size, iterations = plan_iterations(args)
    iteration = run.result.setdefault("iterations", 0)  # a checkpoint holds run.result, but not these local variables
    run.steps = iteration * rollout_size  # a rollout that an error broke off is played again, whole
    schedule.replay(iteration, agent.train_returns)
    episodes = Episodes(args.num_envs)
    will_act = np.ones(args.num_envs, bool)  # which envs make a transition in the next step

    obs, infos = envs.reset(seed=mixed_seed(args.seed, run.steps))  # infos[n] is the info of env n
    while not run.is_over():
        # Play: sample actions until the rollout is full.
        steps = []
        while run.steps < (iteration + 1) * rollout_size:
            seed_torch(args.seed, run.steps)
            action, in_env_units = agent.act(torch.as_tensor(obs, device=device))
            env_action = in_env_units.cpu().numpy()
            require_finite(f"at step {run.steps}", observation=obs, action=env_action)
            next_obs, reward, terminated, truncated, infos = envs.step(env_action)
            require_finite(f"at step {run.steps + args.num_envs}", observation=next_obs, reward=reward)
            steps.append((obs, action, reward.astype(np.float32), next_obs, terminated, truncated, will_act))
            run.steps += int(will_act.sum())

            obs, ended = next_obs, terminated | truncated
            episodes.add(reward, will_act, ended)
            if isinstance(envs, NativeEnvs):  # they reset by themselves, and spend the next step on it
                will_act = ~ended
            elif ended.any():
                obs, _ = envs.reset(options={"reset_mask": ended})

        # Learn at this iteration's rate.
        seed_torch(args.seed, run.steps, iteration)
        fade = schedule.apply(agent.optimizer)
        rate = agent.optimizer.param_groups[0]["lr"]
        if args.as_test:
            check_rate(rate, args, iteration, iterations)
        metrics = agent.learn(stacked(steps, device), fade)
        require_finite(f"at step {run.steps}", loss=float(metrics["losses/policy_loss"] + metrics["losses/value_loss"]))

        # The chain steps once, however many updates there were.
        charts = episodes.report()
        train_return = charts.get("charts/episodic_return")  # None if no episode has ended
        schedule.step(train_return)
        agent.train_returns.append(train_return)
        iteration += 1
        run.result["iterations"] = iteration
        if train_return is not None:
            run.result["train_return"] = train_return

        run.log(metrics | charts | {"charts/learning_rate": rate, "charts/SPS": run.steps / run.train_seconds()})
        if iteration % args.eval_every == 0:
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> dict[str, Any]:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    args = checked(args)
    if args.eval_only:
        return score_saved_agent(load(run_folder(args)), args)
    rollout_size, iterations = plan_iterations(args)
    schedule = Schedule(args, iterations)
    with torch_settings(args), seeded(args.seed):
        with make_env(args) as env:
            warn_of_masks_and_images(env)
            spaces, native = env.spaces, native_spec(env, args)
        require_memory(2 * rollout_size * spaces["obs_size"], "--num-steps")
        with closing(NativeEnvs(native, args.num_envs)) if native else open_envs(args) as envs:
            device = pick_device(args)
            seed_all(args.seed)  # again, as an env's constructor may have seeded torch
            agent = Agent(args, spaces).to(device).eval()
            if args.init_from and not args.resume:
                copy_weights(args.init_from, agent)
            with open_run(args, agent, {}, iterations * rollout_size, on_evaluation) as run:
                if args.compile:
                    compile_updates("update", agent)
                    agent.act = one_graph(agent.act)  # type: ignore[method-assign]
                learn(args, envs, agent, schedule, run)
                result = run.finish()
    warn_if_greedy_is_stuck(result, args)
    return result


# ---- Its parts ----


class Schedule:
    """Steps the links of make_schedulers, and multiplies them into one factor on the learning rate."""

    def __init__(self, args: Args, iterations: int) -> None:
        self.first_rate = args.learning_rate or 1.0  # a factor cannot be read from a rate of 0
        self.links = make_schedulers(self.new_optimizer, args, iterations)
        for link in self.links:
            name, others = type(link).__name__, [other.optimizer for other in self.links if other is not link]
            require(link.optimizer not in others, f"{name} shares an optimiser: give each link a new_optimizer()")
            require(getattr(link, "total_steps", iterations) >= iterations, f"{name} must last {iterations} iterations")
            link.optimizer.step()  # which moves nothing; torch warns if a scheduler steps first
        if exp_decay(args, iterations) ** (iterations / 2) < 1e-3:
            say("warning: most of the run has under a thousandth of the first rate: raise --lr-exp-decay, or drop it")

    def new_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([torch.zeros(1)], self.first_rate)

    def apply(self, optimizer: torch.optim.Optimizer) -> float:
        """Sets the optimiser's rates for this iteration. Returns the factor on them."""
        factor = 1.0
        for link in self.links:
            own = link.optimizer.param_groups[0]
            factor *= float(own["lr"]) / self.first_rate
            if "base_momentum" in own:  # OneCycleLR and CyclicLR move Adam's momentum too
                for group in optimizer.param_groups:
                    group["betas"] = own["betas"]
        fade_rates(factor, optimizer)
        return factor

    def step(self, train_return: float | None) -> None:
        for link in self.links:
            if not isinstance(link, lr_scheduler.ReduceLROnPlateau):
                link.step()
            elif train_return is not None:  # in either mode, a plateau is a return that has stopped rising
                link.step(train_return if link.mode == "max" else -train_return)

    def replay(self, iterations: int, train_returns: list[float | None]) -> None:
        """Winds the chain forward for a resume. Unlike a saved state, this lets it follow a budget that has grown."""
        for k in range(iterations):
            self.step(train_returns[k] if k < len(train_returns) else None)


def check_rate(rate: float, args: Args, k: int, iterations: int) -> None:
    expected = scheduled_rate(args, k, iterations)
    if not math.isclose(rate, expected, rel_tol=1e-6, abs_tol=1e-15):
        raise RunFailed(f"--as-test: iteration {k} has the rate {rate}, but scheduled_rate says {expected}")


def fade_rates(fade: float, *optimizers: torch.optim.Optimizer) -> None:
    """Sets each learning rate to fade times its unfaded value, and so keeps the changes of any scheduler of yours."""
    fade = max(fade, 1e-30)  # a factor of 0 could not be taken off again
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] *= fade / group.get("fade", 1.0)  # takes the last factor off, and puts this one on
            group["fade"] = fade


def stacked(steps: list[Any], device: torch.device) -> Rollout:
    """T single steps, each [N, ...], as one rollout [T, N, ...]. Arrays become tensors only now, which is quicker."""
    columns = []
    for column in zip(*steps, strict=True):
        is_tensor = isinstance(column[0], Tensor)
        columns.append(torch.stack(column) if is_tensor else torch.as_tensor(np.array(column), device=device))
    return Rollout(*columns)


class Episodes:
    """Adds up the returns and lengths of N envs' episodes."""

    def __init__(self, num_envs: int) -> None:
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs)  # of those under way
        self.ended: list[tuple[float, float]] = []

    def add(self, reward: np.ndarray, acted: np.ndarray, ended: np.ndarray) -> None:  # all [N]
        self.returns += reward * acted
        self.lengths += acted
        for n in ended.nonzero()[0]:
            self.ended.append((self.returns[n], self.lengths[n]))
            self.returns[n] = self.lengths[n] = 0

    def report(self) -> dict[str, float]:
        """The means of those that ended since the last report, if any did."""
        if not self.ended:
            return {}
        mean_return, mean_length = np.mean(self.ended, axis=0).tolist()
        self.ended = []
        return {"charts/episodic_return": mean_return, "charts/episodic_length": mean_length}


def minibatches(size: int, args: Args, device: torch.device) -> Iterator[Tensor]:  # the rows of each, over all epochs
    for _ in range(args.update_epochs):
        yield from torch.randperm(size, device=device).tensor_split(min(args.num_minibatches, size))


def clip_gradient(module: nn.Module, max_norm: float) -> None:
    """As nn.utils.clip_grad_norm_, whose overhead at these sizes is more than Adam's whole step."""
    gradients = [x.grad for x in module.parameters() if x.grad is not None]
    norm = nn.utils.parameters_to_vector(gradients).norm()
    torch._foreach_div_(gradients, ((norm + 1e-6) / max_norm).clamp(min=1))


def standardized(advantage: Tensor) -> Tensor:  # [B]
    std = advantage.std(correction=0)
    return (advantage - advantage.mean()) / std.where(std > 0, 1)  # no epsilon, which would depend on the reward's unit


def explained_variance(value: Tensor, returns: Tensor) -> Tensor:  # both [B]
    """1 - Var(R - V) / Var(R): 1 for a perfect critic, 0 for a constant one, and 0 where the returns do not vary."""
    total = returns.var(correction=0)
    return torch.where(total > 0, 1 - (returns - value).var(correction=0) / total, 0.0)


def mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.stack([metrics[tag] for metrics in history]).mean() for tag in history[0]}


def plan_iterations(args: Args) -> tuple[int, int]:
    """The steps in a rollout and the number of rollouts. The budget is rounded up to whole ones."""
    size = args.num_envs * args.num_steps
    iterations = math.ceil(args.total_timesteps / size)
    return size, min(iterations, args.stop_iters or iterations)


def warn_if_greedy_is_stuck(result: dict[str, Any], args: Args) -> None:
    greedy, sampled = result["eval_return"], result.get("train_return")
    if greedy is None or sampled is None or args.eval_sampled:
        return
    if sampled - greedy > abs(sampled) / 2:
        say(f"warning: greedy play gets {greedy:.4g}, but training's sampled play {sampled:.4g}: try --eval-sampled")


def hidden_layers(in_size: int, args: Args) -> nn.Sequential:
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "linear": nn.Identity}[args.activation]
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *args.hidden_sizes)):
        layers.extend([linear(before, after, gain=math.sqrt(2)), activation()])
    return layers


def linear(in_size: int, out_size: int, gain: float) -> nn.Linear:  # with orthogonal weights [2]
    layer = nn.Linear(in_size, out_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Categorical(nn.Module):
    """For Discrete and MultiDiscrete: a softmax in each dimension. Actions [B, A] count from 0."""

    def __init__(self, space: dict[str, Any]) -> None:
        super().__init__()
        counts = torch.tensor(space["counts"]).reshape(-1, 1)  # [A, 1]
        is_choice = torch.arange(int(counts.max())) < counts  # [A, K]
        self.start = nn.Buffer(torch.tensor(np.array(space["start"], space["dtype"])), persistent=False)
        self.padding = nn.Buffer(torch.where(is_choice, 0.0, -1e9), persistent=False)
        self.size = self.padding.numel()

    def logits(self, output: Tensor) -> Tensor:  # [B, A * K] -> [B, A, K]; a shorter dimension is padded
        return output.view(-1, *self.padding.shape) + self.padding

    def greedy(self, output: Tensor) -> Tensor:
        return self.logits(output).argmax(dim=-1)

    def sample(self, output: Tensor) -> Tensor:
        """The Gumbel-max trick: with U uniform, argmax(logits - log(-log U)) is an exact draw from softmax(logits)."""
        return self.greedy(output - torch.log(-torch.log(torch.rand_like(output))))

    def log_prob_and_entropy(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:  # -> [B], mean entropy
        log_p = self.logits(output).log_softmax(dim=-1)
        log_prob = log_p.gather(-1, action[..., None]).sum(dim=(1, 2))  # the dimensions are independent, so logs add
        return log_prob, -(log_p.exp() * log_p).sum() / len(action)

    def to_env_units(self, action: Tensor) -> Tensor:
        return action.view(-1, *self.start.shape).to(self.start.dtype) + self.start


class Gaussian(nn.Module):
    """For Box: a normal in each dimension, with a learnt spread. Actions [B, A] of -1 and 1 are the bounds."""

    def __init__(self, space: dict[str, Any]) -> None:
        super().__init__()
        low = torch.tensor(np.array(space["low"], space["dtype"]))
        high = torch.tensor(np.array(space["high"], space["dtype"]))
        bounded = torch.max(low.abs(), high.abs()) < 1e9  # some envs write 3.4e38 for infinity
        center = torch.where(bounded, (high + low) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded & (high > low), (high - low) / 2, 1)
        self.low, self.high = nn.Buffer(low, persistent=False), nn.Buffer(high, persistent=False)
        self.center, self.radius = nn.Buffer(center, persistent=False), nn.Buffer(radius, persistent=False)
        self.size = low.numel()
        self.log_std = nn.Parameter(torch.full((self.size,), -0.5))  # nine in ten samples start within the bounds [3]

    def greedy(self, mean: Tensor) -> Tensor:
        return mean

    def sample(self, mean: Tensor) -> Tensor:
        return mean + self.log_std.exp() * torch.randn_like(mean)

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:  # -> [B], mean entropy
        log_scale = self.log_std + math.log(2 * math.pi) / 2
        log_p = -((action - mean) / self.log_std.exp()).square() / 2 - log_scale
        return log_p.sum(dim=-1), (log_scale + 0.5).sum()

    def to_env_units(self, action: Tensor) -> Tensor:  # only the env's copy is clipped: the ratio needs the sample
        action = action.view(-1, *self.low.shape).to(self.low.dtype)
        return (self.center + self.radius * action).clamp(self.low, self.high)


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that it has observed. Sums in float64, which long runs need."""

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.std = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def observe(self, x: Tensor, weight: float | Tensor = 1.0) -> Tensor:
        """Pools the rows [B, size] with the earlier ones, each counted `weight` times. Returns their share of all."""
        var, mean = torch.var_mean(x.double(), dim=0, correction=0)
        self.count.add_(weight * len(x))
        share = weight * len(x) / self.count.clamp(min=1e-30)
        self.var.lerp_(var + (1 - share) * (mean - self.mean).square(), share)  # a.lerp_(b, t) is a += t * (b - a)
        self.mean.lerp_(mean, share)
        # A feature that varies only in float32's last bits is constant, and dividing by that would blow it up.
        # The test is relative: a fixed epsilon would hide features that come in small units.
        std, size = self.var.sqrt(), self.mean.abs()
        self.std.copy_(torch.where(std > 2.5e-7 * size, std, size.clamp(min=1)))
        return share

    def forward(self, x: Tensor, limit: float = 10) -> Tensor:  # clipped, as what was steady so far may yet jump
        return ((x - self.mean) / self.std).float().clamp(-limit, limit) if self.enabled else x

    def inverse(self, x: Tensor) -> Tensor:
        return (self.mean + self.var.sqrt() * x).float() if self.enabled else x

    def as_batch(self, obs: Any) -> Tensor:  # a user's observations [B, size] or [size] -> a tensor [B, size]
        rows = np.array(obs, ndmin=2)
        if rows.shape[1:] != self.mean.shape or isinstance(obs, dict):
            raise BadInput(f"need rows of size {len(self.mean)}, as from gymnasium.spaces.flatten(space, obs)")
        return torch.tensor(rows.astype(np.float32), device=self.mean.device)


# ---- Environments and evaluation ----


def make_env(args: Args, **options: Any) -> "FlatEnv":
    env = gym_make(args.env_id, json.loads(args.env_kwargs) | options)
    # Your wrappers go here. Training and evaluation each get new ones, so they must learn nothing from what they see.
    return FlatEnv(env)


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> dict[str, Any]:
    """Plays episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes = []
    with seeded(1000), open_eval_env(args, agent.spaces, video) as env:
        # An env with no time limit may never end, so it gets about as many steps as training does.
        max_steps = getattr(env.spec, "max_episode_steps", None) or np.clip(args.total_timesteps, 15_000, 100_000)
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1000 + episode)
            total, steps, ended = 0.0, 0, False
            while not ended and steps < max_steps:
                obs, reward, terminated, truncated, info = env.step(agent.predict(obs, args.eval_sampled))
                require_finite("in evaluation", observation=obs, reward=reward)
                total += float(reward)
                steps += 1
                ended = terminated or truncated
            # Add any figure here. "eval_success": info["is_success"] joins the result, and logs eval/episodic_success.
            episodes.append({"eval_return": total})
            if not ended:
                say(f"warning: the env has no time limit, so evaluation was cut at {steps:,} steps of one episode")
                break
    return {name: float(np.mean([episode[name] for episode in episodes])) for name in episodes[0]}


def describe_actions(space: gym.Space) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        counts = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        return {"counts": counts.tolist(), "start": space.start.tolist(), "dtype": np.dtype(space.dtype).name}
    cure = "wrap it in make_env as Discrete, MultiDiscrete or a float Box"
    if isinstance(space, gym.spaces.Tuple):
        cure += "; if it has a part for each agent, use the adapter in docs/envs.md"
    raise BadInput(f"unsupported action space {space}: {cure}")


def warn_of_masks_and_images(env: "FlatEnv") -> None:
    _, info = env.reset(seed=0)
    if "action_mask" in info or "action_mask" in env.spaces["obs_keys"]:
        say("warning: the env gives action masks, which are ignored: docs/recipes/masks.diff adds them")
    if len(env.env.observation_space.shape or ()) == 3:
        say("warning: the env gives images, which are flattened: docs/recipes/pixels.diff adds convolutions")


def native_spec(env: "FlatEnv", args: Args) -> EnvSpec | None:
    """For --native-envs: how to make the env's own vector form, if it has one and needs none of our wrappers."""
    if not args.native_envs or args.subprocess_envs or env.spec is None or env.spec.vector_entry_point is None:
        return None
    is_flat = env.env.observation_space.shape == env.observation_space.shape
    has_no_wrappers = len(env.spec.additional_wrappers) == 1  # which is FlatEnv
    return replace(env.spec, additional_wrappers=()) if is_flat and has_no_wrappers else None


class NativeEnvs(gym.wrappers.vector.DictInfoToList):
    """An env's own vector form. It may reuse its arrays, so they are copied."""

    def __init__(self, spec: EnvSpec, num_envs: int) -> None:
        super().__init__(gym.make_vec(spec, num_envs))
        mode = AutoresetMode(self.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        require(mode is AutoresetMode.NEXT_STEP, f"--native-envs needs next-step autoreset, not {mode.value}: drop it")

    def reset(self, **options: Any) -> Any:
        obs, infos = super().reset(**options)
        return np.array(obs, np.float32), infos

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, infos = super().step(actions)
        return np.array(obs, np.float32), reward, terminated.copy(), truncated.copy(), infos


def gym_make(env_id: str, options: dict[str, Any]) -> gym.Env:
    """gym.make, with one sentence for a wrong id, a wrong option or the old API."""
    if ":" in env_id:
        import_env_module(env_id.partition(":")[0])
    try:
        env = gym.make(env_id, **options)
    except gym.error.Error as error:
        raise BadInput(f"{error} Check --env-id: an env from another package is named as module:Id") from error
    except TypeError as error:
        require("unexpected keyword" not in str(error), f"check --env-kwargs: {error}")
        raise
    refuse_old_api(env.unwrapped)
    return env


def import_env_module(name: str) -> ModuleType:
    """Python looks beside the script. The current folder is added only if the env lies there: it may hold any code."""
    if os.getcwd() not in sys.path and PathFinder.find_spec(name.partition(".")[0], [os.getcwd()]):
        sys.path.append(os.getcwd())
    return import_or_refuse(name, "check --env-id, pip install that module, or run from its folder")


OLD_API = "the env has the old Gym API: reset(seed, options) must give (obs, info), and step five values"


def refuse_old_api(env: Any) -> None:
    """The old reset takes no seed, and the old step gives four values, on which gymnasium's TimeLimit would crash."""
    require(inspect.signature(env.reset).parameters, OLD_API)
    if "step" not in vars(env):  # a trial step here would move a real rig, so the check waits for the first true one
        env.step = partial(checked_first_step, env)


def checked_first_step(env: Any, action: Any) -> Any:
    del env.step  # from now on, it is the class's own method again
    outcome = env.step(action)
    require(len(outcome) == 5, OLD_API)
    return outcome


class FlatEnv(gym.Wrapper):
    """Gives flat float32 observations, and rewards and flags as plain numbers. `spaces` is all that an agent needs."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        require(not env.has_wrapper_attr("update_running_mean"), "drop the Normalize wrappers: the agent scales both")
        self.spaces = describe_actions(env.action_space) | describe_obs(env.observation_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.spaces["obs_size"],))
        self.flatten = Flattener(env.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:  # an env may draw from the global generators, of which each worker has a copy
            seed_all(seed)
        outcome = self.env.reset(seed=seed)
        require(isinstance(outcome, tuple | list) and isinstance(outcome[-1], dict), OLD_API)
        obs, info = outcome
        return self.flatten(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.flatten(obs), one_number(reward), bool(terminated), bool(truncated), info


def one_number(reward: Any) -> float:
    array = np.asarray(reward, float)
    if array.size != 1:
        raise BadInput(f"a reward must be one number, not {reward}: add its parts up, by a wrapper in make_env")
    return array.item()


def describe_obs(space: gym.Space) -> dict[str, Any]:
    try:
        size = int(gym.spaces.flatdim(space))
    except (NotImplementedError, ValueError) as error:
        raise BadInput(f"cannot flatten {space}: use FilterObservation in make_env") from error
    keys = re.findall(r"'([^']*)': ", str(space))  # those of any Dict in it, whose order is the features' order
    return {"obs_size": size, "obs_keys": keys}


class Flattener:
    """Turns one env's observations into rows of float32. Refuses those of a wrong size, or that float32 would blur."""

    def __init__(self, space: gym.Space) -> None:
        self.space, self.size = space, gym.spaces.flatdim(space)
        self.seen, self.low, self.high = 0, np.inf, -np.inf

    def __call__(self, obs: Any) -> np.ndarray:
        row = flattened(self.space, obs)
        if len(row) != self.size:
            raise BadInput(f"the env gave an observation of size {len(row)}, but its space is {self.space}")
        if row.itemsize > 4 and self.seen < 100:
            self.check_precision(row)
        return row.astype(np.float32)

    def check_precision(self, row: np.ndarray) -> None:
        """float32 has 7 digits, so 5,400,000.1 and 5,400,000.2 become one. The first 100 rows show such a feature."""
        self.seen += 1
        self.low, self.high = np.minimum(self.low, row), np.maximum(self.high, row)
        if self.seen == 100:
            spread = self.high - self.low
            lost = row[(spread > 1e-4) & (spread < 1e-6 * np.abs(row))]  # it truly moves, but only in the 7th digit
            require(lost.size == 0, f"float32 loses the changes of observations near {lost}: subtract an offset")


def flattened(space: Any, obs: Any) -> np.ndarray:
    """As gym.spaces.flatten, but keeps the fractions in an integer Box, and refuses a Discrete that is out of range."""
    if isinstance(space, gym.spaces.Box):
        return np.asarray(obs).ravel()
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete) and not space.contains(obs):
        raise BadInput(f"the env gave {obs!r}, which is outside its observation space {space}: mend either")
    if isinstance(space, gym.spaces.Dict):
        return np.concatenate([flattened(part, obs[key]) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return np.concatenate([flattened(part, obs[i]) for i, part in enumerate(space)])
    return np.asarray(gym.spaces.flatten(space, obs), np.float32)


@contextmanager
def open_envs(args: Args) -> Iterator[Any]:
    """N envs side by side. They never reset by themselves, so every step is a transition."""
    require(args.num_envs <= 1024 or not args.subprocess_envs, "--subprocess-envs takes at most 1,024 envs")
    vector: Any = gym.vector.AsyncVectorEnv if args.subprocess_envs else gym.vector.SyncVectorEnv
    makers = [partial(make_nth_env, args, n, os.getpid()) for n in range(args.num_envs)]
    envs = vector(makers, autoreset_mode="Disabled")
    envs._add_info = keep_info_apart
    try:
        yield envs
    finally:
        workers = envs.processes if args.subprocess_envs else []
        awaits_answer = args.subprocess_envs and envs._state.value != "default"
        one_has_died = any(not worker.is_alive() for worker in workers)
        if awaits_answer or one_has_died:  # close would wait for that worker for ever
            for worker in workers:
                worker.kill()
        else:
            envs.close()
        envs.closed = True


def make_nth_env(args: Args, index: int, main_process: int) -> gym.Env:
    """make_env for one of the N. With --subprocess-envs, it runs in a worker, which it sets up too."""
    if os.getpid() != main_process:
        catch_signals(lambda number, frame: None)  # the main process saves first, and then ends the workers
        sys.stdout = sys.stderr  # stdout is for the result alone
        # A worker sends its errors back by their class's name, which a spawned one (macOS, Windows) lacks.
        vars(sys.modules["__main__"])["BadInput"] = BadInput
    seed_all(args.seed, index)  # a constructor may draw from the global generators
    return make_env(args)


def keep_info_apart(infos: dict[int, Any], info: dict[str, Any], index: int) -> dict[int, Any]:
    """Takes the place of gymnasium's stacking of infos into arrays, which fails or rounds where their types vary."""
    infos[index] = info
    return infos


def open_eval_env(args: Args, spaces: dict[str, Any], video: Path | None) -> gym.Env:
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    require_fit(spaces, env.spaces)
    return filmed(env, video) if video else env


def filmed(env: gym.Env, path: Path) -> gym.Env:
    env.reset(seed=1000)
    try:
        env.render()
    except Exception as error:
        raise BadInput(f"cannot film the env ({error}); with no screen, set MUJOCO_GL=egl or osmesa") from error
    with warnings.catch_warnings(action="ignore"):  # that the folder holds videos already
        return gym.wrappers.RecordVideo(
            env, str(path.parent), lambda episode: episode == 0, video_length=3_000, name_prefix=path.name
        )


def require_fit(saved: dict[str, Any], found: dict[str, Any]) -> None:
    require(saved.items() <= found.items(), f"the agent does not fit the env: it has {saved}, and the env {found}")


# ---- This script's limits, and what its checkpoints hold ----

ALGORITHM = "ppo_lr_schedule"
TEST_REWARD = 450.0  # the bar of --as-test
STOP_MEASURE = "eval_return"  # the result that --stop-reward looks at

# Any other setting, a new one too, stays as the run began.
FREE_ON_RESUME = {"total_timesteps", "stop_iters", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only"}
FREE_ON_RESUME |= {"eval_sampled", "cuda", "compile", "threads", "subprocess_envs", "run_dir", "resume"}
FREE_ON_RESUME |= {"checkpoint_seconds", "capture_video", "track", "wandb_project_name", "wandb_entity"}


def check_limits(args: Args) -> None:
    require_within(args, 1e-12, 1, "lr_const_factor", "lr_exp_decay")
    require_within(args, 0, 1e15, "lr_const_iters", "lr_warmup_iters")
    require_within(args, 0, 1, "gamma", "gae_lambda")
    require_within(args, 1e-12, 1e38, "clip_coef", "max_grad_norm", "target_kl")
    require_within(args, 0, 1e38, "learning_rate", "ent_coef", "vf_coef", "seed", "eval_episodes", "checkpoint_seconds")
    require_within(args, 1, 1e15, "total_timesteps", "stop_iters", "num_steps", "update_epochs", "eval_every")
    require_within(args, 1, 16_384, "hidden_sizes", "num_envs", "threads")
    require_within(args, 1, args.num_envs * args.num_steps, "num_minibatches")


def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    rows = np.sin(np.arange(8 * agent.spaces["obs_size"])).reshape(8, -1)
    return np.append([agent.predict(obs) for obs in rows], agent.values(rows)).tolist()


def update_old_checkpoint(saved: dict[str, Any]) -> None:
    """Release 0.2 stored the faded learning rates, without the factor that fade_rates would take off."""
    for part in saved["parts"].values():
        for group in part.get("param_groups", []):
            group["lr"] = group.get("initial_lr", group["lr"])


def copy_weights(run_dir: str, agent: Agent) -> None:  # for --init-from
    donor, keys = load(run_dir), agent.spaces["obs_keys"]
    for name in ("normalize_obs", "normalize_returns", "activation", "share_layers"):  # no weight's shape shows these
        require(getattr(donor.args, name) == getattr(agent.args, name), f"--init-from needs the same {name}")
    require(donor.spaces.get("obs_keys", keys) == keys, f"--init-from does not fit the observation's keys {keys}")
    load_weights(agent, donor.state_dict(), f"--init-from {run_dir} does not fit")


# ---- Settings, devices and seeds. Nothing from here on depends on the algorithm. ----


class BadInput(ValueError):
    """A flag, env or file that cannot be used. Exit status 2."""


class RunFailed(RuntimeError):
    """Training cannot go on, and the last good checkpoint stands. Exit status 1."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


def require_within(args: Args, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(args, name)  # a number, several of them, or None for "off"
        fits = value is None or (np.size(value) > 0 and low <= np.min(value) and np.max(value) <= high)
        require(fits, f"{flag(name)} must lie in [{low:g}, {high:g}]")


def require_memory(floats: int, flags: str) -> None:
    if hasattr(os, "sysconf"):  # Windows has none, but there the allocation itself fails at once
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        require(4 * floats < memory, f"{flags} needs {4 * floats / 1e9:,.0f} GB, more than there is: lower it")


def require_finite(where: str, **values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise RunFailed(f"non-finite {name} {where}; the last good checkpoint stands")


def import_or_refuse(name: str, cure: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise BadInput(f"{error}: {cure}") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal or pipe is no reason to lose the run
        tqdm.write(message, sys.stderr)


say_once = cache(say)


def holds_run(folder: str | Path | None) -> bool:
    return folder is not None and os.path.isfile(Path(folder, "checkpoint.pt"))


def inherited_settings(given: dict[str, Any]) -> dict[str, Any]:
    """What Args takes where nothing is given: the settings of the run to resume, or else the preset's."""
    missing = [field.name for field in fields(Args) if field.init and field.name not in given]
    if missing and holds_run(given.get("resume")):
        saved = read_checkpoint(given["resume"])["args"]
        return {name: saved[name] for name in missing if name in saved}
    return PRESETS.get(given.get("preset", "quick"), {})


def plain_settings(args: Args) -> dict[str, Any]:
    """The settings in types that a checkpoint can hold."""
    settings = dict(vars(args))
    for name, value in settings.items():
        if isinstance(value, Path):
            settings[name] = str(value)
        if isinstance(value, list):
            settings[name] = tuple(value)
    return settings


def without_numpy(value: Any) -> Any:  # a setting ends up in checkpoints, which cannot hold numpy's types
    if type(value) in (tuple, list):
        return type(value)(map(without_numpy, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def checked(args: Args) -> Args:
    """A copy of the settings, once they have passed every check that needs no env."""
    args = copy.copy(args)
    for name, value in vars(args).items():
        require(hasattr(Args(), name), f"{name} is not declared in Args itself")
        setattr(args, name, without_numpy(value))
    for name, kind in get_type_hints(Args, globals()).items():
        if get_origin(kind) is Literal:
            require(getattr(args, name) in get_args(kind), f"{flag(name)} must be one of {get_args(kind)}")
    check_limits(args)

    if isinstance(args.env_kwargs, dict):
        args.env_kwargs = json.dumps(args.env_kwargs, default=without_numpy)
    try:
        dict(**json.loads(args.env_kwargs))  # raises unless the text is a JSON object
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"""--env-kwargs must be a JSON object, such as '{{"g": 5}}' ({error})""") from error
    if args.compile and not args.eval_only:
        require_compiler()
    if args.track:
        import_or_refuse("wandb", "--track needs pip install wandb")
    if args.capture_video:
        import_or_refuse("moviepy", "--capture-video needs pip install moviepy")

    if args.resume and args.run_dir:  # the same command starts a run, and goes on with it
        require(Path(args.resume) == Path(args.run_dir), "--run-dir cannot change on --resume")
        args.resume = args.resume if holds_run(args.resume) else None
    require(not args.eval_only or (args.resume and args.eval_episodes), "--eval-only needs --resume and some episodes")
    if args.resume:
        require_unchanged(args)
    elif args.preset in PRESETS:  # dataclasses.replace(args, preset=...) would change the name and nothing else
        preset = PRESETS[args.preset]
        still_default = [name for name in preset if getattr(args, name) == getattr(Args(), name)]
        problem = "most of the preset is not applied: make the settings by Args(preset=...)"
        require(len(still_default) <= len(preset) / 2, problem)
    return args


def require_unchanged(args: Args) -> None:
    before = plain_settings(Args()) | read_checkpoint(str(args.resume))["args"]
    free = FREE_ON_RESUME | ({"env_id", "env_kwargs", "max_episode_steps"} if args.eval_only else set())
    for name, value in plain_settings(args).items():
        require(name in free or value == before[name], f"{flag(name)} cannot change from {before[name]} on a resume")


def pick_device(args: Args) -> torch.device:
    if args.cuda and not torch.cuda.is_available():
        say("warning: --cuda was given, but there is no GPU: using the CPU")
        return torch.device("cpu")
    return torch.empty(0, device="cuda" if args.cuda else "cpu").device  # this starts CUDA, so that it can be seeded


@contextmanager
def torch_settings(args: Args) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # a dead unit's momentum sticks near 1e-45, where some CPUs are far slower
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)


def mixed_seed(*numbers: int) -> int:
    return hash(numbers) % 2**32  # for whole numbers, the hash is the same in every process


def torch_generators() -> list[torch.Generator]:  # a forked worker must not touch CUDA's
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def seed_torch(*numbers: int) -> None:
    """The loop calls this with its counters. So a resume draws as an unbroken run, even if an env seeds torch."""
    for generator in torch_generators():
        generator.manual_seed(mixed_seed(*numbers))


def seed_all(*numbers: int) -> None:
    random.seed(mixed_seed(*numbers))
    np.random.seed(mixed_seed(*numbers))
    seed_torch(*numbers)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, and gives the caller's states back at the end."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [(generator, generator.get_state()) for generator in torch_generators()]
    seed_all(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)


# ---- For --compile ----


def one_graph(function: Callable[..., Any], variants: int = 8) -> Callable[..., Any]:
    """Compiles the function whole. What does not fit in one graph, or needs ever new ones, is an error."""
    torch._dynamo.config.trace_autograd_ops = True  # lets the graph hold backward
    torch._dynamo.config.record_runtime_overhead = False  # marks for the profiler, which slow every call
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"  # or torch 2.13 silently drops writes to a float64 scalar
    torch._dynamo.config.specialize_float = True  # which the line above needs: a Python float is always a constant
    options: Any = {
        "fallback_random": True,  # the same random numbers as without compiling
        "size_asserts": False,  # the shapes are checked once already, on the way in
        "cpp_wrapper": not torch.cuda.is_initialized(),  # on the CPU, the code between the kernels becomes C++ too
        "cpp.use_decompose_tanh": True,  # tanh(x) = 2 / (1 + exp(-2x)) - 1, which is quicker
    }
    limits: Any = {"recompile_limit": variants, "isolate_recompiles": True}  # an earlier run's graphs do not count
    return torch.compile(function, fullgraph=True, options=options, **limits)


def compile_updates(method: str, *owners: Any) -> None:
    """Replaces the method of each owner, which steps the owner's optimisers, by one graph."""
    graph = one_graph(getattr(type(owners[0]), method), variants=8 * len(owners))
    for owner in owners:
        stand_ins = {}
        for name, value in vars(owner).items():
            if type(value) in (torch.optim.Adam, torch.optim.AdamW):
                stand_ins[name] = TraceableAdam(value)
        setattr(owner, method, partial(call_with_stand_ins, graph, owner, stand_ins))


def call_with_stand_ins(graph: Any, owner: Any, stand_ins: dict[str, Any], *inputs: Any, **options: Any) -> Any:
    """Only while the graph runs, each Adam gives way to its stand-in. So schedulers and checkpoints see the Adam."""
    for name, stand_in in stand_ins.items():
        stand_in.read_settings()
        vars(owner)[name] = stand_in
    try:
        return graph(owner, *inputs, **options)
    finally:
        for name, stand_in in stand_ins.items():
            vars(owner)[name] = stand_in.optimizer
        # Once it has traced a weight without a gradient, torch 2.13 would read every later None from that weight.
        torch._dynamo.variables.ConstantVariable.create(None).source = None


class TraceableAdam:
    """Steps an Adam's own state by torch's functional Adam. The optimiser's methods would each break the graph."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.weights = []  # each with its moments, and the index of its group
        for index, group in enumerate(optimizer.param_groups):
            for x in group["params"]:
                fresh = {"step": x.new_zeros(()), "exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
                optimizer.state[x] = optimizer.state[x] or fresh
                self.weights.append((x, optimizer.state[x], index))

    def read_settings(self) -> None:
        """What a schedule moves goes in as a tensor, since each new Python number would need a new graph."""
        self.settings = []
        for group in self.optimizer.param_groups:
            as_tensor = group["params"][0].new_tensor
            fixed = {x: group[x] for x in ("eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")}
            lr = max(group["lr"], 1e-30)  # this form of Adam divides by the rate
            beta1, beta2 = group["betas"]
            self.settings.append(dict(fixed, lr=as_tensor(lr), beta1=as_tensor(beta1), beta2=beta2))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for x, _, _ in self.weights:
            x.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for x, state, group_index in self.weights:
            if x.grad is not None:
                mean, square, step = state["exp_avg"], state["exp_avg_sq"], state["step"]
                settings = self.settings[group_index]
                adam([x], [x.grad], [mean], [square], [], [step], foreach=False, capturable=True, **settings)


def require_compiler() -> None:
    require(torch.__version__ >= "2.13", f"--compile needs torch 2.13 or later, not {torch.__version__}")
    try:
        import_module("torch._inductor.cpp_builder").get_cpp_compiler()
    except RuntimeError as error:
        raise BadInput("--compile needs a C++ compiler: install g++, or name another in the variable CXX") from error


# ---- Checkpoints ----

CHECKPOINT_FORMAT = 4
SOURCE = Path(__file__).read_bytes() if "__file__" in globals() else b""  # as it was when it began to run
NOT_STATE = {*vars(nn.Module()), "args", "spaces"}


def loose_state(agent: Agent) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes that the agent's state_dict leaves out, by path: optimisers and their like, and plain values."""
    registered = {id(x) for x in (*agent.parameters(), *agent.buffers())}
    parts, values = {}, {}
    for path, module in agent.named_modules():
        for name in vars(module).keys() - NOT_STATE:
            key, value = f"{path}.{name}", getattr(module, name)
            if isinstance(value, np.generic):
                value = value.item()
            if isinstance(value, list | tuple):
                items = list(value)
            elif type(value) is dict:
                items = list(value.values())
            else:
                items = [value]
            if all(id(item) in registered or callable(item) for item in items):
                continue  # only another name for weights, a module or a function
            if hasattr(value, "state_dict"):  # an optimiser or a scheduler
                parts[key] = value
            elif all(hasattr(item, "state_dict") for item in items):  # a list or dict of them
                parts |= {f"{key}.{i}": item for i, item in enumerate(items)}
            elif isinstance(value, Tensor) or all(type(item) in (bool, int, float, str, NoneType) for item in items):
                values[key] = value
            else:
                say_once(f"warning: the agent's {name} is not saved: make it an nn.Buffer, or give it a state_dict")
    return parts, values


def pack_checkpoint(agent: Agent, parts: dict[str, Any], steps: int, result: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint holds. Refuses an agent that has diverged, which must not take the place of a good one."""
    with seeded(0):
        answers = fingerprint(agent.eval())
    tensors = [*agent.parameters(), torch.tensor(answers)]
    for part in parts.values():
        if isinstance(part, torch.optim.Optimizer):
            tensors += [x for moments in part.state.values() for x in moments.values() if isinstance(x, Tensor)]
    if not all(x.isfinite().all() for x in tensors):
        raise RunFailed(f"non-finite weights at step {steps}; the last good checkpoint stands")
    _, plain_values = loose_state(agent)
    return {
        "format_version": CHECKPOINT_FORMAT,
        "algorithm": ALGORITHM,
        "args": plain_settings(agent.args) | {"resume": None, "run_dir": None},
        "spaces": agent.spaces,
        "parts": {name: part.state_dict() for name, part in ({"agent": agent} | parts).items()},
        "numbers": plain_values,
        "progress": (steps, result),
        "fingerprint": answers,
    }


def restore_agent(agent: Agent, saved: dict[str, Any]) -> None:
    problem = "this script would act otherwise than the saved agent did: use the source_step_N.py in the run's folder"
    load_weights(agent, saved["parts"]["agent"], problem)
    for key, value in saved["numbers"].items():
        path, _, name = key.rpartition(".")
        module = agent.get_submodule(path)
        current = getattr(module, name, None)
        if isinstance(current, Tensor) and isinstance(value, Tensor):
            current.data = value.to(current.device, copy=True)  # in place, as an optimiser may hold it
        else:
            setattr(module, name, value)
    if "fingerprint" in saved:
        with seeded(0):
            require(np.allclose(fingerprint(agent), saved["fingerprint"], rtol=1e-2, atol=1e-4), problem)


def load_weights(agent: Agent, weights: dict[str, Tensor], problem: str) -> None:
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        raise BadInput(f"{problem} ({error})") from error


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    draft = path.with_suffix(".partial")  # renamed once whole, so that a kill or a full disk loses nothing
    try:
        torch.save(contents, draft)
        with open(draft, "ab") as file:
            os.fsync(file.fileno())
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(draft)  # torch.load would refuse these
        require(not foreign, f"a checkpoint cannot hold {foreign}: use tensors and Python's own types")
        rename(draft, path)
    except (OSError, RuntimeError) as error:
        raise RunFailed(f"cannot save in {path.parent}; any earlier save is whole ({error})") from error
    finally:
        draft.unlink(missing_ok=True)


def rename(draft: Path, path: Path) -> None:
    for _ in range(100):  # on Windows, a reader or a virus scanner blocks it for a moment
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(0.1)
    draft.replace(path)


def read_checkpoint(run_dir: str | Path, name: str = "checkpoint.pt", mmap: bool = True) -> dict[str, Any]:
    """With mmap, tensors stay on the disk until they are used."""
    path = Path(run_dir, name)
    require(os.path.isfile(path), f"there is no {path}: give the folder of a run")
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, "a wrong checksum")  # torch does not look at them
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        version, algorithm = saved["format_version"], saved["algorithm"]
    except Exception as error:
        raise BadInput(f"{path} is cut off, damaged or no checkpoint ({error})") from error
    require(version >= CHECKPOINT_FORMAT, f"{path} has an older format: python -m reference_rl.migrate {run_dir}")
    require(version == CHECKPOINT_FORMAT, f"{path} has a newer format than this script reads")
    is_ours = algorithm == ALGORITHM and saved["args"].keys() <= vars(Args()).keys()
    require(is_ours, f"{path} is from another script, or a copy with other flags: use the source_step_N.py beside it")
    if "fingerprint" not in saved:
        update_old_checkpoint(saved)
    return saved


def load(run_dir: str | Path, best: bool = False) -> Agent:
    """A run's latest agent, or that of its best evaluation, on the CPU and in eval mode. Needs no env and no data."""
    saved = read_checkpoint(run_dir, "best.pt" if best else "checkpoint.pt")
    args = Args()
    vars(args).update(saved["args"])
    with seeded(0):  # making the networks draws random numbers
        agent = Agent(args, saved["spaces"]).eval()
    restore_agent(agent, saved)
    return agent


# ---- Runs: the folder, its logs, and interrupts ----

SAVE_TIME_SHARE = 0.03  # checkpoints come less often if they would take more of the run than this


class Logs:
    """TensorBoard, the progress bar and, with --track, Weights & Biases."""

    def __init__(self, args: Args, folder: Path, steps: int, budget: int) -> None:
        self.wandb = None
        if args.track:
            place = {"project": args.wandb_project_name, "entity": args.wandb_entity, "group": args.exp_name}
            self.wandb = import_module("wandb").init(name=folder.name, dir=folder, config=vars(args), **place)
        self.writer = SummaryWriter(folder, purge_step=steps + 1)  # hides what a killed run logged after its last save
        self.writer.add_text("hyperparameters", f"```\n{json.dumps(vars(args), indent=2, default=str)}\n```", steps)
        say(f"run folder: {folder}, at step {steps:,} of {budget:,}")
        self.bar = tqdm(total=budget, initial=steps, disable=None)  # on a terminal only

    def write(self, metrics: dict[str, float], steps: int) -> None:
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value, steps)
        if self.wandb:
            self.wandb.log(metrics, step=steps)
        self.bar.update(steps - self.bar.n)

    def close(self, failed: bool) -> None:
        self.bar.close()
        self.writer.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(failed))


class Run:
    """Counts a run's steps, and keeps its results. It evaluates and saves when the loop says so."""

    logs: Logs

    def __init__(self, args: Args, agent: Agent, parts: dict[str, Any], budget: int, on_evaluation: Any) -> None:
        self.args, self.agent, self.budget, self.on_evaluation = args, agent, budget, on_evaluation
        self.parts = parts
        self.dir = run_folder(args)
        self.steps = 0
        self.result: dict[str, Any] = {"eval_return": None, "train_seconds": 0.0}  # the loop may add to it
        self.best_return: float | None = None
        self.evaluated_at: int | None = None
        self.stopped = False  # by on_evaluation
        self.signal = 0  # the number of the signal that came, if any
        self.activity: Literal["training", "evaluating", "saving"] = "training"
        self.started = time.perf_counter()  # shifted later by each evaluation, so that only training is timed
        self.next_save = self.started + args.checkpoint_seconds

    def restore(self) -> None:
        saved = read_checkpoint(self.dir, mmap=False)
        require_fit(saved["spaces"], self.agent.spaces)
        restore_agent(self.agent, saved)
        optimizers, _ = loose_state(self.agent)
        for name, part in (optimizers | self.parts).items():
            part.load_state_dict(saved["parts"][name])
        self.steps, self.result = saved["progress"]

    def save(self, best: bool = False) -> None:
        self.activity = "saving"
        self.result["train_seconds"] = self.train_seconds()
        optimizers, _ = loose_state(self.agent)
        contents = pack_checkpoint(self.agent, {} if best else optimizers | self.parts, self.steps, self.result)
        write_checkpoint(self.dir / ("best.pt" if best else "checkpoint.pt"), contents)
        self.activity = "training"

    def save_if_due(self) -> None:
        began = time.perf_counter()
        if began >= self.next_save:
            self.save()
            cost = time.perf_counter() - began
            self.next_save = began + max(self.args.checkpoint_seconds, cost / SAVE_TIME_SHARE)

    def log(self, metrics: dict[str, Any]) -> None:
        self.logs.write({tag: float(value) for tag, value in metrics.items()}, self.steps)

    def evaluate(self) -> None:
        """Puts an evaluation's figures in the result and the logs, and keeps the best agent so far."""
        if self.signal:
            return
        self.evaluated_at = self.steps
        if not (self.args.env_id and self.args.eval_episodes):
            self.result |= {name: None for name in self.result if name.startswith("eval_")}
            return
        began, self.activity = time.perf_counter(), "evaluating"
        if self.best_return is None and (self.dir / "best.pt").exists():
            # A resume may change the evaluation flags, so best.pt is scored again under the present ones.
            self.best_return = evaluate(load(self.dir, best=True), self.args)["eval_return"]
        video = self.dir / f"videos/step-{self.steps}"
        figures = evaluate(self.agent.eval(), self.args, video if self.args.capture_video else None)
        self.started += time.perf_counter() - began
        self.activity = "training"

        self.result |= figures
        self.log({name.replace("eval_", "eval/episodic_"): x for name, x in figures.items() if isinstance(x, float)})
        score = figures["eval_return"]
        say(f"step {self.steps:,}: evaluation return {score:.2f}")
        if self.best_return is None or score >= self.best_return:
            self.best_return = score
            self.save(best=True)
        self.stopped = bool(self.on_evaluation and self.on_evaluation(self.steps, score))

    def train_seconds(self) -> float:
        return time.perf_counter() - self.started

    def is_over(self) -> bool:
        return bool(self.steps >= self.budget or self.stopped or self.signal or reached_goal(self.args, self.result))

    def note_signal(self, number: int, frame: Any) -> None:
        """The first signal lets the loop end its turn. The env may hang, so a second does not. Neither stops a save."""
        is_urgent = self.signal or self.activity == "evaluating"
        self.signal = number
        if is_urgent and self.activity != "saving":
            self.exit_by_signal()

    def exit_by_signal(self) -> None:
        self.activity = "saving"  # which open_run does next, and no further signal may cut short
        sys.exit(128 + self.signal)

    def finish(self) -> dict[str, Any]:
        if self.evaluated_at != self.steps:
            self.evaluate()
        if self.signal:
            self.exit_by_signal()
        self.save()
        result = summary(self.args, self.dir, self.steps, self.result)
        (self.dir / "result.partial").write_text(json.dumps(result) + "\n")
        rename(self.dir / "result.partial", self.dir / "result.json")
        return result


@contextmanager
def open_run(args: Args, agent: Agent, parts: dict[str, Any], budget: int, on_evaluation: Any) -> Iterator[Run]:
    """Starts a run in its folder, or restores it. If the loop ends by an error or a signal, its work is saved."""
    has_goal = args.as_test or args.stop_reward is not None
    needs_episodes = args.capture_video or (has_goal and STOP_MEASURE == "eval_return")
    require(not needs_episodes or (args.env_id and args.eval_episodes), "goals and videos need an env and episodes")
    run = Run(args, agent, parts, budget, on_evaluation)
    with lock_folder(run.dir):  # only under the lock is it certain what the folder holds
        if args.resume:
            run.restore()
        else:
            require_unused(run.dir)
        run.logs = Logs(args, run.dir, run.steps, budget)
        run.started = time.perf_counter() - run.result["train_seconds"]
        try:
            catch_signals(run.note_signal)
            run.save()
            record_start(args, run.dir, run.steps)
            yield run
        except BaseException:
            with suppress(Exception):  # if this fails too, the last good checkpoint stands, and the first error shows
                run.save()
                say(f"saved at step {run.steps}. To go on: {resume_command(run.dir)}")
            raise
        finally:
            release_signals()
            run.logs.close(failed=isinstance(sys.exception(), Exception))


def run_folder(args: Args) -> Path:
    name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}", flags=re.ASCII)  # legal anywhere
    return Path(args.resume or args.run_dir or f"runs/{name[-150:]}__{datetime.now():%Y%m%d-%H%M%S-%f}")


def lock_folder(folder: Path) -> Any:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / "lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise BadInput(f"another process uses {folder}") from error
    except OSError as error:
        raise BadInput(f"cannot write to {folder} ({error})") from error


def require_unused(folder: Path) -> None:  # a run that crashed at step 0 does not count
    has_results = (folder / "best.pt").exists() or (folder / "result.json").exists()
    has_steps = holds_run(folder) and read_checkpoint(folder)["progress"][0] > 0
    require(not (has_results or has_steps), f"{folder} already holds a run: go on with --resume {folder}")


def record_start(args: Args, folder: Path, steps: int) -> None:
    """Writes the settings, and the script itself unless the folder has that very version."""
    (folder / "result.json").unlink(missing_ok=True)  # it marks a finished run
    (folder / "args.json").write_text(json.dumps(vars(args), indent=2, default=str))
    if SOURCE and SOURCE not in [path.read_bytes() for path in folder.glob("source_step_*.py")]:
        (folder / f"source_step_{steps}.py").write_bytes(SOURCE)


def resume_command(folder: Path) -> str:
    words = [sys.executable, globals().get("__file__", f"{ALGORITHM}.py"), "--resume", str(folder)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def reached_goal(args: Args, result: dict[str, Any]) -> bool | None:  # None if there is no goal
    bar = TEST_REWARD if args.as_test and args.stop_reward is None else args.stop_reward
    if bar is None:
        return None
    latest = result.get(STOP_MEASURE)
    return latest is not None and latest >= bar


def summary(args: Args, folder: Path, steps: int, result: dict[str, Any]) -> dict[str, Any]:
    return {"run_dir": str(folder), "steps": steps, **result, "reached_stop_reward": reached_goal(args, result)}


def score_saved_agent(agent: Agent, args: Args) -> dict[str, Any]:  # for --eval-only
    folder = run_folder(args)
    steps, result = read_checkpoint(folder)["progress"]
    video = folder / f"videos/step-{steps}" if args.capture_video else None
    with torch_settings(args):
        result |= evaluate(agent.to(pick_device(args)), args, video)
    return summary(args, folder, steps, result)


usual_handlers: dict[int, Any] = {}  # by signal, those that catch_signals has replaced


def catch_signals(handler: Callable[[int, Any], None]) -> None:
    """Gives Ctrl-C, SIGTERM and a closed terminal to the handler. Python allows that in the main thread only."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not on Windows or under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            usual_handlers.setdefault(number, signal.signal(number, handler))


def release_signals() -> None:
    while usual_handlers and threading.current_thread() is threading.main_thread():
        signal.signal(*usual_handlers.popitem())


if hasattr(os, "register_at_fork"):  # an env's forked simulator could not be ended if it kept our handlers
    os.register_at_fork(after_in_child=release_signals)


# ---- The command line ----


def parse_flags() -> Args:
    class Flags(Args):
        __doc__ = Args.__doc__

        def __post_init__(self) -> None:
            """Keeps a __post_init__ that you give Args from running before the flags are all known."""

    whole_number = PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: int(str(Fraction(words[0]))),  # takes 1e6, but not 1.5
        is_instance=lambda value: isinstance(value, int | float),
        str_from_instance=lambda value: [str(value)],
    )
    registry = ConstructorRegistry()
    registry.primitive_rule(lambda field: whole_number if field.type is int else None)
    first = tyro.cli(Flags, registry=registry)  # only to learn where the defaults come from
    defaults = Flags(resume=first.resume) if holds_run(first.resume) else Flags(preset=first.preset)
    flags = tyro.cli(Flags, default=defaults, registry=registry)
    return Args(**{field.name: getattr(flags, field.name) for field in fields(Args) if field.init})


def main() -> None:
    try:
        args = parse_flags()
        # In a pipe or a file, stdout holds the result alone, whatever the env prints. A terminal is left to debuggers.
        with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):
            result = train(args)
        print(json.dumps(result))
        if args.as_test and result.get("reached_stop_reward") is False:
            raise RunFailed("--as-test: the bar was missed")
    except (BadInput, RunFailed) as error:
        say("error: " + " ".join(str(error).split()))
        sys.exit(2 if isinstance(error, BadInput) else 1)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it only defines things
    main()
