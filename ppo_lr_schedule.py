# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "numpy>=2.0", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.13",
# ]
# ///
"""Proximal policy optimisation (PPO), with a chain of learning-rate schedulers.

Each iteration plays a rollout, then makes the actions that did better than a critic expected more likely. A clip takes
away the gain from moving far from the policy that played, so the rollout can be reused for several epochs. The learning
rate follows a chain of torch's schedulers. `make_schedulers`, `Agent.learn`, `Agent.update` and `learn` are the core.

    python ppo_lr_schedule.py
    python ppo_lr_schedule.py --env-id Acrobot-v1 --total-timesteps 300_000 --lr-warmup-iters 5 --anneal-lr cosine

[1] Schulman et al. 2017, PPO, https://arxiv.org/abs/1707.06347
[2] Engstrom et al. 2020, the additions in the authors' code, https://arxiv.org/abs/2005.12729
[3] Andrychowicz et al. 2020, a study of such choices, https://arxiv.org/abs/2006.05990

Shapes: T rollout steps, N envs, B batch, O observation, A action dimensions, K choices in a discrete dimension.
"""

import json
import math
import multiprocessing
import os
import random
import re
import signal
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, fields
from datetime import datetime
from fractions import Fraction
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.optim import lr_scheduler
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


class WithPresets(type):
    """What Args(...) is not given comes from the run to resume, or else from the preset."""

    def __call__(cls, **given: Any) -> Any:
        if isinstance(given.get("env_kwargs"), dict):
            given["env_kwargs"] = json.dumps(plain(given["env_kwargs"]))
        return super().__call__(**inherited_settings(given) | given)


@dataclass
class Args(metaclass=WithPresets):
    """Train PPO on a Gymnasium env with discrete or continuous actions."""

    preset: Literal["quick", "paper", "cleanrl", "rllib", "mujoco"] = "quick"  # a set of defaults; typed flags win
    learning_rate: float = 1.3e-3  # the rate that the schedulers multiply
    lr_const_factor: float = 0.9  # ConstantLR: the factor during the first iterations
    lr_const_iters: int = 10  # ConstantLR: how many iterations those are
    lr_exp_decay: float | None = None  # ExponentialLR: each iteration's factor; None is 0.99, or slower if long
    lr_warmup_iters: int = 0  # LinearLR: iterations in which the rate climbs to its full size
    anneal_lr: Literal["none", "linear", "cosine"] = "none"  # bring the rate to 0 at the budget's end
    gamma: float = 0.995  # discount factor
    gae_lambda: float = 0.95  # 0 trusts the critic after one step, 1 sums the real rewards
    clip_coef: float = 0.2  # how far the probability ratio may leave 1 and still gain
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss, which has no factor 1/2
    clip_vloss: bool = False  # clip the value's change by clip_coef too [2]
    num_steps: int = 128  # steps of each env in a rollout
    update_epochs: int = 10  # passes over a rollout
    num_minibatches: int = 8  # updates in a pass
    target_kl: float | None = 0.02  # end an iteration's updates once the policy has moved this far
    max_grad_norm: float | None = 0.5  # the gradient is clipped to this norm [2]
    normalize_obs: bool = True  # standardise observations by running statistics [2]
    normalize_returns: bool = True  # the critic learns returns that are standardised likewise [3]
    norm_adv: bool = True  # standardise a rollout's advantages [3]
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of both networks
    activation: Literal["tanh", "relu", "linear"] = "tanh"  # of the hidden layers
    hidden_gain: float = 0.8  # the scale of their first weights; if small, the networks start nearly linear
    share_layers: bool = False  # let the actor and the critic share their hidden layers

    env_id: str = "CartPole-v1"  # a registered id, or module:Id for your own
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    num_envs: int = 16  # envs stepped side by side
    subprocess_envs: bool = False  # give each env a process, which pays for slow envs
    total_timesteps: Annotated[int, tyro.conf.arg(aliases=["--stop-timesteps"])] = 150_000  # env steps, all envs added
    stop_iters: int | None = None  # a second limit, in iterations
    stop_reward: float | None = None  # stop once an evaluation reaches this return
    as_test: bool = False  # exit 1 unless --stop-reward (450 if not given) is reached; check the rate's closed form
    eval_every: int = 4  # iterations between evaluations
    eval_sampled: bool = False  # evaluate with sampled actions, not greedy ones

    eval_episodes: int = 10  # episodes in an evaluation; with 0, no env is opened for it
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one
    compile: bool = False  # compile the update, which pays in a longer run; needs the package and a C++ compiler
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
USUAL = dict(gamma=0.99, target_kl=None, hidden_gain=math.sqrt(2))
PLAIN = dict(USUAL, lr_const_iters=0, lr_exp_decay=1.0, anneal_lr="linear", normalize_returns=False)
PRESETS: dict[str, dict] = {
    "quick": {},
    "paper": dict(PLAIN, learning_rate=3e-4, num_envs=1, num_steps=2048, update_epochs=10, num_minibatches=32,
                  max_grad_norm=None, total_timesteps=1_000_000, eval_every=10),  # [1], Table 3, and its code [2]
    "cleanrl": dict(PLAIN, learning_rate=2.5e-4, num_envs=4, num_steps=128, update_epochs=4, num_minibatches=4,
                    normalize_obs=False, ent_coef=0.01, clip_vloss=True, total_timesteps=500_000, eval_every=50,
                    vf_coef=0.25),  # its value loss has a 1/2
    "rllib": dict(USUAL, learning_rate=0.03, update_epochs=6, num_minibatches=4, vf_coef=0.01, hidden_sizes=(32,),
                  activation="linear", share_layers=True, gae_lambda=1.0, clip_coef=0.3, num_envs=32, num_steps=125,
                  total_timesteps=248_000, eval_every=1, lr_exp_decay=0.99),  # its example of chained schedulers
    "mujoco": dict(USUAL, learning_rate=6e-4, lr_exp_decay=1.0, anneal_lr="linear", gae_lambda=0.9,
                   hidden_sizes=(128, 128), activation="relu", num_envs=16, num_steps=128, update_epochs=8,
                   num_minibatches=8, total_timesteps=999_424, eval_every=50),
}
# fmt: on


# ---- The algorithm ----


def make_schedulers(optimizer: torch.optim.Optimizer, args: Args, iterations: int) -> lr_scheduler.ChainedScheduler:
    """The chain. Each link multiplies the rate that it finds. To add one, add a line here and in scheduled_rate.

    A scheduler that sets the rate outright, such as OneCycleLR or LambdaLR, wipes out the others: use it alone.
    """
    chain: list[Any] = []
    if args.lr_const_iters:
        chain.append(lr_scheduler.ConstantLR(optimizer, args.lr_const_factor, args.lr_const_iters))
    chain.append(lr_scheduler.ExponentialLR(optimizer, exp_decay(args, iterations)))
    if args.lr_warmup_iters:
        chain.append(lr_scheduler.LinearLR(optimizer, 1 / (args.lr_warmup_iters + 1), 1.0, args.lr_warmup_iters))
    if args.anneal_lr == "linear":
        chain.append(lr_scheduler.LinearLR(optimizer, 1.0, 0.0, iterations))
    if args.anneal_lr == "cosine":
        chain.append(lr_scheduler.CosineAnnealingLR(optimizer, iterations))
    return lr_scheduler.ChainedScheduler(chain)


def exp_decay(args: Args, iterations: int) -> float:
    """As given; or else 0.99, but never so fast that less than a fifth of the rate is left at the budget's end."""
    return args.lr_exp_decay or max(0.99, 0.2 ** (1 / iterations))


def scheduled_rate(args: Args, k: int, iterations: int) -> float:
    """The chain in closed form, a factor for each link: the rate at which iteration k, from 0, trains."""
    annealing = {"none": 1, "linear": 1 - k / iterations, "cosine": (1 + math.cos(math.pi * k / iterations)) / 2}
    return (
        args.learning_rate
        * (args.lr_const_factor if k < args.lr_const_iters else 1)
        * exp_decay(args, iterations) ** k
        * min((k + 1) / (args.lr_warmup_iters + 1), 1)
        * annealing[args.anneal_lr]
    )


class Rollout(NamedTuple):
    obs: Tensor  # [T, N, O]
    action: Tensor  # [T, N, A]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, O]; at an episode's end, its true last observation
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]


class Batch(NamedTuple):
    obs: Tensor  # [B, O], standardised
    action: Tensor  # [B, A]
    log_prob: Tensor  # [B], under the policy that played
    advantage: Tensor  # [B]
    returns: Tensor  # [B], the critic's target, standardised
    value: Tensor  # [B], the critic's own output before it learnt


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
    def __init__(self, args: Args, spaces: dict) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        self.normalize = Normalizer(spaces["obs_size"], args.normalize_obs)
        self.return_stats = Normalizer(1, args.normalize_returns)
        self.return_stats.var.zero_()  # Deviation: V is 0 until a return is seen; any other guess assumes a unit
        self.policy = Categorical(spaces) if "counts" in spaces else Gaussian(spaces)
        width = args.hidden_sizes[-1]
        body = hidden_layers(spaces["obs_size"], args)
        self.actor = nn.Sequential(*body, linear(width, self.policy.size, gain=0.01))  # starts with no preference [3]
        if not args.share_layers:
            body = hidden_layers(spaces["obs_size"], args)
        self.critic = nn.Sequential(*body, linear(width, 1, gain=1.0))
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:  # a draw from the policy, not yet in the env's units: [N, O] -> [N, A]
        return self.policy.sample(self.actor(self.normalize(obs)))

    def value(self, obs: Tensor) -> Tensor:  # V(s) in the env's units: [B, O] -> [B]
        return self.return_stats.inverse(self.critic(self.normalize(obs)).squeeze(-1))

    def learn(self, rollout: Rollout, lr_factor: float) -> dict:
        """Estimates the rollout's advantages, and trains on it for several epochs. Returns the mean metrics."""
        args = self.args
        shape = rollout.reward.shape
        raw_obs = rollout.obs.flatten(0, 1)  # [T, N, O] -> [B, O]
        obs = self.normalize(raw_obs)
        action = rollout.action.flatten(0, 1)
        with torch.no_grad():  # nothing has changed since the rollout, so one large pass gives the old values
            log_prob, _ = self.policy.log_prob_and_entropy(self.actor(obs), action)
            critic_output = self.critic(obs).squeeze(-1)
            value = self.return_stats.inverse(critic_output)
            next_value = self.value(rollout.next_obs.flatten(0, 1))
        rollout = rollout._replace(reward=self.return_stats.clip_outliers(rollout.reward.flatten()).view(shape))
        advantage = gae(rollout, value.view(shape), next_value.view(shape), args.gamma, args.gae_lambda).flatten()
        returns = value + advantage
        self.return_stats.observe(returns[:, None])
        batch = Batch(
            obs=obs,
            action=action,
            log_prob=log_prob,
            advantage=standardized(advantage) if args.norm_adv else advantage,
            returns=self.return_stats(returns, limit=math.inf),
            value=critic_output,  # not by the new statistics, or the clip would hold V to a value that it never gave
        )

        history = []
        self.train()
        for rows in minibatches(len(obs), args, obs.device):
            history.append(self.update(Batch(*(column.index_select(0, rows) for column in batch))))
            if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
                break
        self.eval()
        # Only now, as new statistics change the policy. Deviation: and they move less as the rate falls.
        self.normalize.observe(raw_obs, weight=lr_factor)
        metrics = {f"losses/{name}": torch.stack([x[name] for x in history]).mean() for name in history[0]}
        return metrics | {"losses/explained_variance": explained_variance(value, returns)}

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
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
        self.optimizer.zero_grad()
        loss.backward()
        if args.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters(), args.max_grad_norm)
        self.optimizer.step()
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        metrics["approx_kl"] = (log_ratio.expm1() - log_ratio).mean()  # KL(pi_old, pi) ~ mean(r - 1 - log r)
        metrics["clipfrac"] = (ratio != clipped).float().mean()
        return {name: x.detach() for name, x in metrics.items()}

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


def learn(args: Args, envs: gym.vector.VectorEnv, agent: Agent, schedule: lr_scheduler.LRScheduler, run: "Run") -> None:
    """[1], Algorithm 1: play a rollout, learn from it, repeat. The agent is in eval mode, except during its updates."""
    device = agent.normalize.mean.device
    rollout_size, iterations = plan_iterations(args)
    iteration = run.result.setdefault("iterations", 0)  # a checkpoint holds run.result, but not these local variables
    run.steps = iteration * rollout_size  # a rollout that an error broke off is played again, whole
    wind_forward(schedule, iteration)
    returns, lengths = np.zeros((2, args.num_envs))  # of the episodes under way

    obs, infos = envs.reset(seed=mixed_seed(args.seed, run.steps))  # infos[n] is the info of env n
    while not run.is_over():
        # Play: sample actions until the rollout is full.
        steps, episodes = [], []
        for _ in range(args.num_steps):
            seed_torch(args.seed, run.steps)  # or an env that seeds torch would make the draws repeat
            action = agent.act(torch.as_tensor(obs, device=device))
            env_action = agent.policy.to_env_units(action).cpu().numpy()
            require_finite(observation=obs, action=env_action)
            next_obs, reward, terminated, truncated, infos = envs.step(env_action)
            require_finite(observation=next_obs, reward=reward)
            steps.append((obs, action, reward.astype(np.float32), next_obs, terminated, truncated))
            run.steps += args.num_envs
            returns += reward
            lengths += 1

            # Start new episodes. The envs never do so by themselves, so the rollout got the true last observation.
            obs = next_obs
            ended = terminated | truncated
            if ended.any():
                episodes += list(zip(returns[ended], lengths[ended], strict=True))
                returns[ended] = lengths[ended] = 0
                obs, _ = envs.reset(options={"reset_mask": ended})
        rollout = Rollout(*(stacked(column, device) for column in zip(*steps, strict=True)))

        # Learn at this iteration's rate. Then the chain steps once, however many updates there were.
        seed_torch(args.seed, run.steps, iteration)
        rate = agent.optimizer.param_groups[0]["lr"]
        expected = scheduled_rate(args, iteration, iterations)
        if args.as_test and not math.isclose(rate, expected, rel_tol=1e-6, abs_tol=1e-15):
            raise RunFailed(f"--as-test: iteration {iteration} has the rate {rate}, but scheduled_rate says {expected}")
        metrics = agent.learn(rollout, lr_factor=rate / args.learning_rate if args.learning_rate else 1)
        schedule.step()
        iteration += 1
        run.result["iterations"] = iteration

        if episodes:
            mean_return, mean_length = np.mean(episodes, axis=0).tolist()
            metrics |= {"charts/episodic_return": mean_return, "charts/episodic_length": mean_length}
            run.result["train_return"] = mean_return
        run.log(metrics | {"charts/learning_rate": rate, "charts/SPS": run.steps / run.train_seconds()})
        if iteration % args.eval_every == 0:
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable | None = None) -> dict:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    require_within(args, 0, 1, "gamma", "gae_lambda")
    require_within(args, 1e-12, 1, "lr_const_factor", "lr_exp_decay")
    require_within(args, 1e-12, 1e15, "clip_coef", "max_grad_norm", "target_kl")
    require_within(args, 0, 1e15, "lr_const_iters", "ent_coef", "vf_coef")
    require_within(args, 1, 1e15, "total_timesteps", "stop_iters")
    require_within(args, 1, 16_384, "hidden_sizes", "num_envs")
    require_within(args, 1, args.num_envs * args.num_steps, "num_minibatches")
    if args.eval_only:
        return score_saved_agent(args)
    device = pick_device(args)
    rollout_size, iterations = plan_iterations(args)
    with reproducible(args.seed, args.threads), open_envs(args) as envs:
        spaces = envs.get_attr("spaces")[0]
        seed_torch(args.seed)  # again, as an env's constructor may have seeded torch
        agent = Agent(args, spaces).to(device).eval()
        schedule = make_schedulers(agent.optimizer, args, iterations)
        if args.compile:
            import_module("reference_rl.compiling").compile_methods(agent, "update", "act", error=BadInput)
        with Run(args, agent, iterations * rollout_size, on_evaluation).opened() as run:
            learn(args, envs, agent, schedule, run)
    return run.summary()


# ---- Its parts ----


def plan_iterations(args: Args) -> tuple[int, int]:
    """The steps in a rollout and the number of rollouts. The budget is rounded up to whole ones."""
    size = args.num_envs * args.num_steps
    iterations = math.ceil(args.total_timesteps / size)
    return size, min(iterations, args.stop_iters or iterations)


def wind_forward(schedule: lr_scheduler.LRScheduler, iterations: int) -> None:
    """Brings a new chain to where a resumed run stands. Unlike a saved state, it follows a budget that has grown."""
    for group, first_rate in zip(schedule.optimizer.param_groups, schedule.get_last_lr(), strict=True):
        group["lr"] = first_rate  # in place of the checkpoint's
    schedule.optimizer.step()  # with no gradients yet, this moves nothing; torch warns if a scheduler steps first
    for _ in range(iterations):
        schedule.step()


def stacked(steps: Any, device: torch.device) -> Tensor:  # T arrays or tensors [N, ...] -> [T, N, ...]
    return torch.stack([torch.as_tensor(step) for step in steps]).to(device)


def minibatches(size: int, args: Args, device: torch.device) -> Iterator[Tensor]:  # the rows of each, over all epochs
    for _ in range(args.update_epochs):
        yield from torch.randperm(size, device=device).tensor_split(min(args.num_minibatches, size))


def standardized(advantage: Tensor) -> Tensor:  # [B]
    std = advantage.std(correction=0)
    return (advantage - advantage.mean()) / std.where(std > 0, 1)  # no epsilon, which would depend on the reward's unit


def explained_variance(value: Tensor, returns: Tensor) -> Tensor:  # both [B]
    """1 - Var(R - V) / Var(R): 1 for a perfect critic, 0 for a constant one, and 0 where the returns do not vary."""
    total = returns.var(correction=0)
    return torch.where(total > 0, 1 - (returns - value).var(correction=0) / total, 0.0)


def hidden_layers(in_size: int, args: Args) -> nn.Sequential:
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "linear": nn.Identity}[args.activation]
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *args.hidden_sizes)):
        layers.extend([linear(before, after, gain=args.hidden_gain), activation()])
    return layers


def linear(in_size: int, out_size: int, gain: float) -> nn.Linear:  # with orthogonal weights [2]
    layer = nn.Linear(in_size, out_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Categorical(nn.Module):
    """For Discrete and MultiDiscrete: a softmax in each dimension. Actions [B, A] count from 0."""

    def __init__(self, space: dict) -> None:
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

    def __init__(self, space: dict) -> None:
        super().__init__()
        low, high = torch.tensor(np.array([space["low"], space["high"]], space["dtype"]))
        bounded = torch.max(low.abs(), high.abs()) < 1e9  # some envs write 3.4e38 for infinity
        center = torch.where(bounded, (high + low) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded & (high > low), (high - low) / 2, 1)
        self.low = nn.Buffer(low, persistent=False)
        self.high = nn.Buffer(high, persistent=False)
        self.center = nn.Buffer(center, persistent=False)
        self.radius = nn.Buffer(radius, persistent=False)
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
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.ones(size))
        self.std = nn.Buffer(torch.ones(size))
        self.double()

    def clip_outliers(self, x: Tensor) -> Tensor:  # [B, size], or [B] if the size is 1
        """Deviation: clip outliers, or one glitch would ruin the statistics for good. The limit grows if they recur."""
        if not self.enabled:
            return x
        center = x.median(dim=0).values
        reach = 100 * (x - center).abs().quantile(0.75, dim=0).maximum(self.std)
        return x.clamp(center - reach, center + reach).float()

    def observe(self, x: Tensor, weight: float = 1.0) -> None:
        """Pools the rows [B, size] with the earlier ones, each counted `weight` times."""
        var, mean = torch.var_mean(self.clip_outliers(x).double(), dim=0, correction=0)
        self.count.add_(weight * len(x))
        share = weight * len(x) / self.count.clamp(min=1e-30)
        self.var.lerp_(var + (1 - share) * (mean - self.mean).square(), share)  # a.lerp_(b, t) is a += t * (b - a)
        self.mean.lerp_(mean, share)
        # A feature that varies only in float32's last bits is constant, and dividing by that would blow it up.
        # The test is relative: a fixed epsilon would hide features that come in small units.
        std, size = self.var.sqrt(), self.mean.abs()
        self.std.copy_(torch.where(std > 2.5e-7 * size, std, size.clamp(min=1)))

    def forward(self, x: Tensor, limit: float = 10) -> Tensor:  # clipped, as what was steady so far may yet jump
        return ((x - self.mean) / self.std).float().clamp(-limit, limit) if self.enabled else x

    def inverse(self, x: Tensor) -> Tensor:
        return (self.mean + self.var.sqrt() * x).float() if self.enabled else x

    def as_batch(self, obs: Any) -> Tensor:  # a user's observations [B, size] or [size] -> a tensor [B, size]
        rows = np.array(obs, np.float32, ndmin=2)
        require(rows.shape[1:] == self.mean.shape, "need flat observations, as from gymnasium.spaces.flatten")
        return torch.as_tensor(rows, device=self.mean.device)


# ---- Environments and evaluation ----


def make_env(args: Args, **options: Any) -> "FlatEnv":
    if ":" in args.env_id and os.getcwd() not in sys.path:  # module:Id may name a file in the current folder
        sys.path.append(os.getcwd())
    try:
        env = gym.make(args.env_id, **json.loads(args.env_kwargs) | options)
    except (gym.error.Error, ModuleNotFoundError, json.JSONDecodeError, TypeError) as error:
        raise BadInput(f"check --env-id (Id, or module:Id) and --env-kwargs (a JSON object): {error}") from error
    # Your wrappers go here. Training and evaluation each get new ones, so they must learn nothing from what they see.
    return FlatEnv(env)


class FlatEnv(gym.Wrapper):
    """Gives flat float32 observations, and plain rewards and flags. `spaces` is all that an agent needs of the env."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        require(not env.has_wrapper_attr("update_running_mean"), "drop the Normalize wrappers: the agent scales both")
        size = int(gym.spaces.flatdim(env.observation_space))
        keys = re.findall(r"'([^']*)': ", str(env.observation_space))  # of any Dict in it, in the features' order
        self.spaces = {"obs_size": size, "obs_keys": keys} | describe_actions(env.action_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.first_rows: list = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None:  # an env may draw from the global generators, of which each worker has a copy
            seed_all(seed)
        obs, info = self.env.reset(seed=seed)
        return self.observe(obs), info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.observe(obs), np.asarray(reward, float).item(), bool(terminated), bool(truncated), info

    def observe(self, obs: Any) -> np.ndarray:
        return to_float32(flatten(self.env.observation_space, obs), self.first_rows)


def describe_actions(space: Any) -> dict:
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        counts = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        return {"counts": counts.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}
    is_box = isinstance(space, gym.spaces.Box) and space.dtype.kind == "f"
    require(is_box, f"actions must be Discrete, MultiDiscrete or a Box of floats, not {space}: wrap it in make_env")
    return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}


def flatten(space: Any, obs: Any) -> Any:
    """As gym.spaces.flatten, which would cut the fractions in an integer Box, and misplace a choice out of range."""
    if isinstance(space, gym.spaces.Discrete):
        return np.bincount([obs - space.start], minlength=space.n)  # one-hot
    if isinstance(space, gym.spaces.Box):
        return np.array(obs).ravel()
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([flatten(space[key], obs[key]) for key in keys])
    if obs not in space:
        raise BadInput(f"the env gave {obs!r}, which is outside its observation space {space}")
    return gym.spaces.flatten(space, obs)


def to_float32(row: np.ndarray, first_rows: list) -> np.ndarray:
    """In float32, 5,400,000.1 and 5,400,000.2 are the same. An env's first 100 rows show if it has such a feature."""
    if len(first_rows) < 100 and row.dtype == np.float64:
        first_rows.append(row)
        if len(first_rows) == 100:
            spread = np.ptp(first_rows, axis=0)
            lost = row[(spread > 1e-4) & (spread < 1e-6 * abs(row))]
            require(lost.size == 0, f"float32 loses the changes of observations near {lost}: subtract an offset")
    return row.astype(np.float32)


@contextmanager
def open_envs(args: Args) -> Iterator[Any]:
    """N envs side by side. They never reset by themselves, so every step is a transition."""
    vector: Any = gym.vector.SyncVectorEnv
    if args.subprocess_envs:
        require_within(args, 1, 1024, "num_envs")
        vector = partial(gym.vector.AsyncVectorEnv, daemon=False)  # a daemon could not start a simulator's process
    envs = vector([partial(make_nth_env, args, n) for n in range(args.num_envs)], autoreset_mode="Disabled")
    envs._add_info = keep_infos_apart
    try:
        yield envs
    finally:
        with suppress(Exception):  # a worker that has died or hangs cannot be closed, and the first error should show
            envs.close(timeout=5)
        for worker in getattr(envs, "processes", []):
            worker.kill()


def make_nth_env(args: Args, n: int) -> gym.Env:
    if multiprocessing.current_process().name.startswith("Worker<"):  # one of --subprocess-envs
        sys.stdout = sys.stderr  # stdout is for the result
        vars(sys.modules["__main__"])["BadInput"] = BadInput  # or a spawned worker could not send this error back
        if os.name != "nt":
            os.setpgrp()  # Ctrl-C is for the main process, which saves and then ends its workers
    seed_all(mixed_seed(args.seed, n))  # a constructor may draw from the global generators
    return make_env(args)


def keep_infos_apart(infos: dict, info: dict, n: int) -> dict:
    """In place of gymnasium's stacking of infos into arrays, which fails or rounds where their types vary."""
    infos[n] = info
    return infos


def evaluate(agent: Agent, args: Args, video: Any = None) -> dict:
    """Plays episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes = []
    with reproducible(1000, args.threads), make_eval_env(args, agent.spaces, video) as env:
        max_steps = getattr(env.spec, "max_episode_steps", None) or np.clip(args.total_timesteps, 15_000, 100_000)
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1000 + episode)
            total, steps, ended = 0.0, 0, False
            while not ended and steps < max_steps:
                obs, reward, terminated, truncated, info = env.step(agent.predict(obs, args.eval_sampled))
                total, steps, ended = total + reward, steps + 1, terminated or truncated
                require_finite(evaluation=np.append(obs, total))
            episodes.append({"eval_return": total})  # add any figure here, such as "eval_success": info["is_success"]
            if not ended:
                say(f"warning: the env has no time limit, so evaluation was cut at {steps:,} steps of one episode")
                break
    return {name: fmean(episode[name] for episode in episodes) for name in episodes[0]}


def make_eval_env(args: Args, spaces: dict, video: Any) -> Any:
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    require_fit(spaces, env.spaces)
    return gym.wrappers.RecordVideo(env, video, lambda episode: episode == 0, video_length=3000) if video else env


def require_fit(saved: dict, found: dict) -> None:
    require(saved.items() <= found.items(), f"the agent does not fit the env: it has {saved}, and the env {found}")


# ---- What the runs need to know about this script ----

ALGORITHM = "ppo_lr_schedule"
TEST_REWARD = 450.0  # the bar of --as-test
STOP_MEASURE = "eval_return"  # the result that --stop-reward looks at
# Any other setting, a new one too, stays as the run began.
FREE_ON_RESUME = {
    "total_timesteps", "stop_iters", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only",
    "eval_sampled", "cuda", "compile", "threads", "subprocess_envs", "run_dir", "resume", "checkpoint_seconds",
    "capture_video", "track", "wandb_project_name", "wandb_entity",
}  # fmt: skip


def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    rows = np.sin(np.arange(8 * agent.spaces["obs_size"])).reshape(8, -1)
    return np.append(agent.predict(rows), agent.values(rows)).tolist()


def conventions(agent: Agent) -> dict:
    """What the weights take for granted, and their shapes do not show. None is unknown."""
    names = "normalize_obs", "normalize_returns", "activation", "share_layers"
    return {name: getattr(agent.args, name) for name in names} | {"features": agent.spaces.get("obs_keys") or None}


def upgrade_checkpoint(saved: dict) -> None:
    saved["args"].pop("native_envs", None)  # a flag of earlier releases
    saved["args"].setdefault("hidden_gain", math.sqrt(2))  # as it was before the flag


# ---- Runs: logs, checkpoints and the command line. Nothing from here on depends on the algorithm. ----

CHECKPOINT_FORMAT = 4
SOURCE = Path(__file__).read_bytes() if "__file__" in globals() else b""  # read at once, as you may go on editing


class Run:
    """A run and its folder. It counts the steps, and logs, evaluates and saves when the loop says so."""

    steps = 0
    evaluated_at = -1
    best_return = -math.inf
    stopped = False  # by on_evaluation
    signal_number = 0  # of the signal that came, if any
    closing = False

    def __init__(self, args: Args, agent: Agent, budget: int, on_evaluation: Any, **parts: Any) -> None:
        self.args = args
        self.agent = agent
        self.budget = budget
        self.on_evaluation = on_evaluation
        self.parts = parts  # saved beside the agent: anything that has a state_dict
        self.result: dict = {"eval_return": None, "train_seconds": 0.0}  # saved too; the loop may add to it
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
        self.dir = Path(args.resume or args.run_dir or f"runs/{name}__{datetime.now():%Y%m%d-%H%M%S-%f}")
        require(Path(args.run_dir or self.dir) == self.dir, "--run-dir cannot change on a resume")
        self.goal = TEST_REWARD if args.as_test and args.stop_reward is None else args.stop_reward
        self.evaluates = args.env_id and args.eval_episodes
        if self.goal is not None and STOP_MEASURE == "eval_return":
            require(self.evaluates, "--stop-reward and --as-test need an env and some --eval-episodes")

    @contextmanager
    def opened(self) -> Iterator["Run"]:
        """Starts or restores the run. However its loop ends, by an error or a signal too, its work is saved."""
        if not holds_run(self.args.resume):
            prepare_new_run(self.args, self.agent)
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.dir / "lock").acquire(timeout=0)
        except OSError as error:
            raise BadInput(f"cannot write to {self.dir}, or another process uses it ({error})") from error
        with lock, ExitStack() as stack:
            if holds_run(self.args.resume):
                self.restore(read_checkpoint(self.dir))
            else:
                is_used = {"checkpoint.pt", "best.pt", "result.json"} & set(os.listdir(self.dir))
                require(not is_used, f"{self.dir} already holds a run: go on with --resume")
            self.start_logs(stack)
            self.catch_signals(stack)
            try:
                yield self
                self.evaluate()
            finally:
                self.closing = True
                if self.steps:
                    self.save()
                    say(f"saved {self.dir} at step {self.steps:,}")
                if self.signal_number:
                    sys.exit(128 + self.signal_number)
            (self.dir / "result.json").write_text(json.dumps(self.summary()) + "\n")

    def catch_signals(self, stack: ExitStack) -> None:
        """The first signal lets the loop end its turn. A second one does not wait, as the env may hang."""
        own_process = os.getpid()

        def handle(number: int, frame: Any) -> None:
            is_urgent = self.signal_number and not self.closing  # nothing may cut the last save short
            if is_urgent or os.getpid() != own_process:  # a simulator that an env forks inherits this handler
                sys.exit(128 + number)
            self.signal_number = number

        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            with suppress(AttributeError, ValueError):  # Windows has no SIGHUP, and only the main thread has handlers
                number = getattr(signal, name)
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, handle))  # puts the old one back

    def start_logs(self, stack: ExitStack) -> None:
        args = self.args
        if args.track:
            self.tracker = import_module("wandb").init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                name=self.dir.name,
                config=vars(args),
                reinit="create_new",  # or it would take over a run that the caller has open
            )
            stack.enter_context(self.tracker)
        (self.dir / "result.json").unlink(missing_ok=True)  # it marks a finished run
        (self.dir / "args.json").write_text(json.dumps(settings_of(args), indent=2))
        (self.dir / f"source_step_{self.steps}.py").write_bytes(SOURCE)
        self.writer = stack.enter_context(SummaryWriter(self.dir, purge_step=self.steps + 1))  # hides unsaved steps
        self.bar = stack.enter_context(tqdm(total=self.budget, initial=self.steps, disable=None))  # on a terminal only
        say(f"run folder: {self.dir}, at step {self.steps:,} of {self.budget:,}")
        self.next_save = perf_counter() + args.checkpoint_seconds
        self.began = perf_counter() - self.result["train_seconds"]

    def train_seconds(self) -> float:
        return perf_counter() - self.began

    def reached_goal(self) -> bool | None:  # None if there is no goal
        latest = self.result.get(STOP_MEASURE)
        return None if self.goal is None else latest is not None and latest >= self.goal

    def is_over(self) -> bool:
        return any([self.steps >= self.budget, self.stopped, self.signal_number, self.reached_goal()])

    def summary(self) -> dict:
        return dict(run_dir=str(self.dir), steps=self.steps, **self.result, reached_stop_reward=self.reached_goal())

    def log(self, metrics: dict) -> None:
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value, self.steps)
        if self.args.track:
            self.tracker.log(metrics, step=self.steps)
        self.bar.update(self.steps - self.bar.n)

    def score(self) -> dict:
        return evaluate(self.agent, self.args, self.args.capture_video and f"{self.dir}/videos/step-{self.steps}")

    def evaluate(self) -> None:
        """Puts an evaluation's figures in the result and the logs, and keeps the best agent so far."""
        if not self.evaluates:  # the figures of an earlier agent must not stand
            self.result |= {name: None for name in self.result if "eval_" in name}
        elif self.evaluated_at < self.steps and not self.signal_number:
            began = perf_counter()
            if self.evaluated_at < 0 and (self.dir / "best.pt").exists():  # a resume may have other evaluation flags
                self.best_return = evaluate(load(self.dir, best=True), self.args)["eval_return"]
            figures = self.score()
            self.began += perf_counter() - began  # evaluating is no training time
            self.evaluated_at = self.steps
            self.result |= figures
            self.log({name.replace("eval_", "eval/episodic_"): x for name, x in figures.items() if "eval_" in name})
            score = figures["eval_return"]
            say(f"step {self.steps:,}: evaluation return {score:.2f}")
            if not holds_run(self.dir):  # best.pt alone could not be resumed
                self.save()
            if score >= self.best_return:
                self.best_return = score
                self.save(best=True)
            self.stopped = self.on_evaluation and self.on_evaluation(self.steps, score)

    def save_if_due(self) -> None:
        began = perf_counter()
        if began >= self.next_save:
            self.save()
            # Saving takes at most 3% of the time.
            self.next_save = began + max(self.args.checkpoint_seconds, (perf_counter() - began) / 0.03)

    def save(self, best: bool = False) -> None:
        with reproducible(0):
            answers = fingerprint(self.agent.eval())
        require_finite(weights=[x.sum().item() for x in self.agent.parameters()] + answers)
        self.result["train_seconds"] = self.train_seconds()
        parts = {"agent": self.agent} | ({} if best else self.parts | optimizers_of(self.agent))
        contents = {
            "format_version": CHECKPOINT_FORMAT,
            "algorithm": ALGORITHM,
            "args": settings_of(self.args) | {"resume": None, "run_dir": None},
            "spaces": self.agent.spaces,
            "parts": {key: part.state_dict() for key, part in parts.items()},
            "progress": (self.steps, plain(self.result)),
            "fingerprint": answers,
        }
        with suppress(OSError):  # a disk that is too full for the logs may yet hold a checkpoint
            self.writer.flush()
        draft = self.dir / "checkpoint.partial"  # renamed once it is whole, so that a kill or a full disk loses nothing
        with open(draft, "wb") as file:
            torch.save(contents, file)
            os.fsync(file)
        unloadable = torch.serialization.get_unsafe_globals_in_checkpoint(draft)
        require(not unloadable, f"a checkpoint cannot hold {unloadable}: use tensors and Python's own types")
        draft.replace(self.dir / ("best.pt" if best else "checkpoint.pt"))

    def restore(self, saved: dict) -> None:
        for name, value in settings_of(self.args).items():
            before = saved["args"].get(name, value)
            if name not in FREE_ON_RESUME:
                require(value == before, f"--{name.replace('_', '-')} cannot change from {before} on a resume")
        require_fit(saved["spaces"], self.agent.spaces)
        restore_agent(self.agent, saved)
        for key, part in (self.parts | optimizers_of(self.agent)).items():
            part.load_state_dict(saved["parts"][key])
        self.steps, self.result = saved["progress"]


def prepare_new_run(args: Args, agent: Agent) -> None:
    require(args.run_dir or not args.resume, f"there is no run in {args.resume}")
    preset = PRESETS[args.preset]
    unapplied = [name for name in preset if getattr(args, name) == getattr(Args, name)]
    require(len(unapplied) <= len(preset) / 2, "the preset is not applied: give it as Args(preset=...)")
    if args.init_from:
        donor = load(args.init_from)
        for name, old in conventions(donor).items():
            new = conventions(agent)[name]
            require(old == new or None in (old, new), f"--init-from needs the same {name}: it has {old}, not {new}")
        agent.load_state_dict(donor.state_dict())


def score_saved_agent(args: Any) -> dict:
    require(args.resume and args.eval_episodes, "--eval-only needs --resume and some --eval-episodes")
    run = Run(args, load(args.resume), budget=0, on_evaluation=None)
    run.steps, run.result = read_checkpoint(run.dir)["progress"]
    run.result |= run.score()
    return run.summary()


def optimizers_of(agent: Agent) -> dict:
    """By path, the attributes that have a state_dict, so schedulers too. Keep any other state in an nn.Buffer."""
    return {
        f"{path}.{name}": value
        for path, module in agent.named_modules()
        for name, value in vars(module).items()
        if hasattr(value, "state_dict")
    }


def holds_run(folder: Any) -> bool:
    return folder and Path(folder, "checkpoint.pt").is_file()


def read_checkpoint(run_dir: Any, name: str = "checkpoint.pt") -> dict:
    path = Path(run_dir, name)
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, "a wrong checksum")  # torch does not look at them
        saved = torch.load(path, "cpu", weights_only=True, mmap=os.name != "nt")  # Windows cannot replace a mapped file
    except Exception as error:
        raise BadInput(f"{path} is missing, damaged or no checkpoint ({error})") from error
    require(saved.get("algorithm") == ALGORITHM, f"{path} is from another script")
    problem = f"{path} has another format; if an older one, run python -m reference_rl.migrate {run_dir}"
    require(saved["format_version"] == CHECKPOINT_FORMAT, problem)
    upgrade_checkpoint(saved)
    return saved


def restore_agent(agent: Agent, saved: dict) -> None:
    agent.load_state_dict(saved["parts"]["agent"])
    with reproducible(0):
        answers = fingerprint(agent)
    problem = "this script would act otherwise than the saved agent did: use the source_step_N.py of that run"
    require(np.allclose(answers, saved.get("fingerprint", answers), rtol=1e-2, atol=1e-4), problem)


def load(run_dir: Any, best: bool = False) -> Agent:
    """A run's latest agent, or that of its best evaluation, on the CPU and in eval mode. Needs no env and no data."""
    saved = read_checkpoint(run_dir, "best.pt" if best else "checkpoint.pt")
    with reproducible(0):  # making the networks draws random numbers
        agent = Agent(Args(**saved["args"]), saved["spaces"]).eval()
    restore_agent(agent, saved)
    return agent


def inherited_settings(given: dict) -> dict:
    if holds_run(given.get("resume")):
        return read_checkpoint(given["resume"])["args"]
    return PRESETS[given.get("preset", "quick")]


def settings_of(args: Args) -> dict:
    return plain({field.name: getattr(args, field.name) for field in fields(args) if field.init})


def plain(value: Any) -> Any:  # in Python's own types, since torch.load refuses numpy's, and paths
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value


def pick_device(args: Args) -> torch.device:
    if args.cuda:
        if torch.cuda.is_available():
            return torch.device("cuda")
        say("warning: --cuda was given, but there is no GPU: using the CPU")
    return torch.device("cpu")


def mixed_seed(*numbers: int) -> int:
    return hash(numbers) % 2**32  # for whole numbers, the hash is the same in every process


def seed_torch(*numbers: int) -> None:  # torch.manual_seed takes too long to call in every step
    torch.default_generator.manual_seed(mixed_seed(*numbers))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(mixed_seed(*numbers))


def seed_all(seed: int) -> None:
    random.seed(mixed_seed(seed))
    np.random.seed(mixed_seed(seed))
    seed_torch(seed)


@contextmanager
def reproducible(seed: int, threads: int = 1) -> Iterator[None]:
    """Seeds the global generators and sets the threads. At the end, the caller gets its own back."""
    with ExitStack() as undo, torch.random.fork_rng([0] if torch.cuda.is_initialized() else []):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        seed_all(seed)
        torch.set_num_threads(threads)
        yield


class BadInput(ValueError):
    """A flag, env or file that cannot be used. Exit status 2."""


class RunFailed(RuntimeError):
    """Training cannot go on, and the last good checkpoint stands. Exit status 1."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


def require_within(args: Args, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        if value is not None and not low <= np.min(value) <= np.max(value) <= high:
            raise BadInput(f"--{name.replace('_', '-')} must lie in [{low:g}, {high:g}]")


def require_finite(**values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise RunFailed(f"non-finite {name}; the last good checkpoint stands")


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal is no reason to lose the run
        tqdm.write(message, sys.stderr)


def parse_flags() -> Args:
    whole_number = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: int(str(Fraction(words[0]))),  # takes 1e6, but not 1.5
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: whole_number if field.type is int else None)
    first = tyro.cli(Args, registry=registry)  # only to learn where the defaults come from
    defaults = object.__new__(Args)  # Args() would run any __post_init__ of yours before the flags are known
    defaults.__dict__ |= inherited_settings(vars(first))
    return tyro.cli(Args, default=defaults, registry=registry)


def main() -> None:
    torch.set_flush_denormal(True)  # a dead unit's momentum sticks near 1e-45, where some CPUs are far slower
    try:
        args = parse_flags()
        with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):  # a pipe gets the result alone
            result = train(args)
        print(json.dumps(result))
        if result.get("diverged"):
            raise RunFailed("training has diverged: do not use this policy")
        if args.as_test and result.get("reached_stop_reward") is False:
            raise RunFailed("--as-test: the bar was missed")
    except (BadInput, RunFailed) as error:
        say(f"error: {error}")
        sys.exit(1 if isinstance(error, RunFailed) else 2)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it only defines things
    main()
