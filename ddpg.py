# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "numpy>=1.26", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.18", "tqdm>=4.66"]
# ///
"""Deep deterministic policy gradient (DDPG), for continuous actions.

A critic Q(s, a) learns from replayed transitions, against targets that slowly moving copies of both networks give.
An actor mu(s) learns to pick the action that the critic rates highest. Noise on its actions does the exploring.

Lillicrap et al. 2016, Continuous control with deep reinforcement learning, https://arxiv.org/abs/1509.02971

    python ddpg.py --env-id Pendulum-v1 --cuda
    python ddpg.py --env-id HalfCheetah-v4 --hidden-sizes 256 256 --total-timesteps 1_000_000 --eval-every 20_000

Shapes: B batch, N envs, O observation size, A action size. Actions lie in [-1, 1] until ActionScale maps them.
"""

import copy
import importlib
import io
import itertools
import json
import math
import os
import random
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec


class Quick(int):
    """A default for quick results, which suited_to_budget replaces in a long run. A number that is given is kept."""


@dataclass
class Args:
    """Train DDPG on a Gymnasium env with bounded continuous actions."""

    gamma: float = 0.99  # discount factor
    n_step: int = Quick(3)  # rewards summed before bootstrapping. Deviation: quicker than 1, which a long run gets
    tau: float = 0.02  # how far each update moves the targets. Deviation: 0.001 in the paper, which learns slowly
    actor_lr: float = 1e-3  # the actor's learning rate. Deviation: 1e-4 in the paper, which learns slowly
    critic_lr: float = 2e-3  # the critic's learning rate. Deviation: 1e-3 in the paper; LayerNorm allows more
    anneal_lr_after: int | None = 100_000  # env steps after which both rates fall, to 0 at the budget's end
    weight_decay: float = 0.0  # L2 penalty on the critic. Deviation: 0.01 in the paper; LayerNorm restrains Q instead
    scale_rewards: bool = field(default=True, kw_only=True)  # by their running size. Deviation: frees Q of their unit
    target_noise: float = field(default=0.1, kw_only=True)  # noise on the target's action. Deviation: TD3's; smooths Q
    calibration_rate: float = field(default=2e-3, kw_only=True)  # Deviation: how fast an overrating critic leans low
    caution: int = field(default=Quick(1), kw_only=True)  # Deviation: Q leans low after a fall; long runs: 4
    pessimistic: bool = field(default=False, kw_only=True)  # bootstrap from min(Q, Q'), which always leans low
    saturation_weight: float = 1.0  # weight of the loss that keeps the actor off the flat ends of tanh
    hidden_sizes: tuple[int, ...] = (128, 128)  # widths of both networks. Deviation: 400 300 in the paper, costlier
    layer_norm: bool = True  # LayerNorm in the critic. Deviation: the paper's batch norm ties Q to the batch
    batch_size: int = 128  # transitions in an update. Deviation: 64 in the paper; larger steps need more
    policy_frequency: int = 2  # critic updates for each actor update. Deviation: 1 in the paper; 2 is cheaper
    utd_ratio: float = 1.0  # updates for each env step; may be a fraction
    train_every: int = 1  # collect this many env steps, then do their updates together
    learning_starts: int = Quick(2_000)  # random steps first; 25,000 in a long run. Deviation: they vary the data
    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration. Deviation: ou in the paper; gaussian is simpler
    exploration_noise: float = 0.4  # the first noise scale, in halves of the action range
    final_noise: float = 0.1  # the last noise scale. Deviation: constant in the paper; a good policy needs less
    noise_anneal_steps: int = 20_000  # env steps from the first noise scale to the last
    anneal_noise: bool = field(default=True, kw_only=True)  # Deviation: noise falls with the rates, as learning ends
    buffer_size: int = 1_000_000  # transitions kept for replay
    recency: int = field(default=Quick(1), kw_only=True)  # Deviation: new rows are replayed more; long runs: 3
    prioritized: bool = False  # replay transitions with large TD errors more often
    priority_alpha: float = 0.6  # with --prioritized: priority = |TD error| ** alpha
    priority_beta: tuple[float, float] = (0.4, 1.0)  # with --prioritized: first and last importance exponent

    env_id: str = "Pendulum-v1"  # a registered id, or module:Id for your own
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    num_envs: int = 1  # envs stepped side by side
    subprocess_envs: bool = False  # give each env a process, which pays for slow envs
    frame_skip: int = 1  # frames for which each action is repeated; together they count as one step
    max_episode_steps: int | None = None  # a time limit in frames, in place of the env's own
    total_timesteps: Annotated[int, tyro.conf.arg(aliases=["--stop-timesteps"])] = 15_000  # env steps, all envs added
    stop_reward: float | None = None  # stop once an evaluation reaches this return
    as_test: bool = False  # exit 1 unless --stop-reward (-200 if not given) is reached
    eval_every: int = 1_000  # env steps between evaluations

    eval_episodes: int = 10  # greedy episodes in an evaluation; with 0, no env is opened for it
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one
    threads: int = 1  # torch threads
    exp_name: str = Path(globals().get("__file__", "ddpg")).stem  # part of the run folder's name
    run_dir: str | None = None  # the run folder; a fresh one under runs/ if not given
    resume: str | None = None  # go on with the run in this folder
    eval_only: bool = False  # with --resume: evaluate the saved agent and change nothing
    checkpoint_seconds: float = 30.0  # time between checkpoints
    capture_video: bool = False  # film the first episode of each evaluation
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "reference-rl"  # with --track: the project
    wandb_entity: str | None = None  # with --track: the team
    init_from: str | None = None  # start with the weights and statistics of the run in this folder


# ---- Equations ----


def td_target(reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:  # all [B]
    """y = R + discount * Q'(s', mu'(s'))   (Lillicrap et al. 2016, Algorithm 1)

    discount is gamma**k after k steps, and 0 if the episode terminated. A time limit is no termination.
    """
    return reward + discount * next_q


def critic_loss(td_error: Tensor, weight: Tensor) -> Tensor:  # both [B]
    """L = mean(w * (y - Q(s, a))**2)   (Lillicrap et al. 2016, Algorithm 1, where w is 1)"""
    return (weight * td_error.square()).mean()


def expectile_weight(td_error: Tensor, expectile: Tensor) -> Tensor:  # [B], [] -> [B]
    """w = 2 * e where y > Q, else 2 * (1 - e). With e = 0.5, Q learns y's mean; with less, it leans to the low y.

    Deviation: the actor seeks out the critic's errors, and y copies them. Along today's policy, mean(y - Q) =
    (1 - gamma) * mean(true return - Q). So e += rate * mean(is_fresh * (y - Q)) lowers e for as long as Q overrates.
    Once an episode has terminated, e stays at or below 1 / (1 + caution), which keeps the actor away from a fall.
    """
    return 2 * torch.where(td_error > 0, expectile, 1 - expectile)


def recent_age(age: Tensor, size: int, recency: int) -> Tensor:  # [B]
    """age' = size * (age / size)**recency. With 3, half of a uniform draw lands in the newest eighth of the buffer.

    Deviation: the paper replays uniformly, so a large buffer spends the critic on states that the policy has left.
    """
    return (age * (age.double() / size) ** (recency - 1)).long()


def actor_loss(policy_q: Tensor) -> Tensor:  # [B]
    """L = -mean(Q(s, mu(s))); the chain rule makes this the policy gradient   (Lillicrap et al. 2016, Algorithm 1)"""
    return -policy_q.mean()


def saturation_loss(pre_tanh: Tensor) -> Tensor:  # [B, A]
    """L = mean(max(0, |z| - 2.5)**2), where mu(s) = tanh(z).

    Deviation: not in the paper. An early, wrong critic can push z so far out that tanh passes no gradient, and the
    actor never recovers. Actions within tanh(2.5) = 98.7% of the bounds are left alone.
    """
    return (pre_tanh.abs() - 2.5).relu().square().mean()


def importance_weight(priority: Tensor, beta: float) -> Tensor:  # [B]
    """w = (buffer size * P)**-beta / max(w), where P = priority / sum(priority)   (Schaul et al. 2016, Algorithm 1)

    The size and the sum cancel. The max is the batch's and not the buffer's, so one stale row cannot shrink all.
    """
    return (priority.min() / priority) ** beta


def next_noise(noise: Tensor, normal: Tensor, kind: str) -> Tensor:  # both [N, A]
    """x' = (1 - theta) * x + N(0, 1): Ornstein-Uhlenbeck noise with the paper's theta, or Gaussian with theta = 1.

    The first remembers, so its standard deviation settles at 1.9 rather than 1. The paper scales it by 0.2.
    """
    theta = 0.15 if kind == "ou" else 1.0
    return (1 - theta) * noise + normal


def anneal(first: float, last: float, progress: float) -> float:
    """A straight line from first to last as progress goes from 0 to 1, and last from then on."""
    return first + (last - first) * min(progress, 1.0)


def rate_factor(step: int, start: int | None, budget: int) -> float:
    """1 until start, then (share of the remaining steps that is left)**2.

    Deviation: the paper's rates are constant. At rates that learn quickly, a good policy keeps being lost again; the
    square leaves a long, quiet end.
    """
    if start is None or step <= start or budget <= start:
        return 1.0
    return anneal(1, 0, (step - start) / (budget - start)) ** 2


# ---- Networks ----


def mlp(in_size: int, hidden_sizes: tuple[int, ...], out_size: int, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden_sizes:
        layers += [nn.Linear(in_size, width), *([nn.LayerNorm(width)] if layer_norm else []), nn.ReLU(inplace=True)]
        in_size = width
    head = nn.Linear(in_size, out_size)
    for parameter in head.parameters():  # as in the paper: outputs start near 0, where tanh still has a gradient
        nn.init.uniform_(parameter, -3e-3, 3e-3)
    return nn.Sequential(*layers, head)


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, hidden_sizes: tuple[int, ...], layer_norm: bool) -> None:
        super().__init__()
        # Deviation: the action joins at the first layer and not the second, which keeps this a plain MLP.
        self.net = mlp(obs_size + action_size, hidden_sizes, 1, layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [B, O], [B, A] -> [B]
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)


# ---- Agent ----


class Batch(NamedTuple):
    obs: Tensor  # [B, O]
    action: Tensor  # [B, A]
    reward: Tensor  # [B], the discounted sum over up to n steps
    next_obs: Tensor  # [B, O], after those steps
    discount: Tensor  # [B]
    weight: Tensor  # [B]


class Agent(nn.Module):
    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args, self.spaces = args, spaces
        self.normalize = Normalizer(spaces["obs_size"])  # Deviation: running statistics, for the paper's batch norm
        self.reward_unit = nn.Buffer(torch.ones(()), persistent=args.scale_rewards)  # the critic's Q is in this unit
        self.expectile = nn.Buffer(torch.tensor(0.5), persistent=args.calibration_rate > 0 or args.caution > 1)
        self.to_env_units = ActionScale(spaces["low"], spaces["high"], spaces["dtype"])
        self.obs_size, self.action_size = spaces["obs_size"], np.size(spaces["low"])
        self.actor = mlp(self.obs_size, args.hidden_sizes, self.action_size)  # before the tanh
        self.critic = Critic(self.obs_size, self.action_size, args.hidden_sizes, args.layer_norm)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.online_weights: list[Tensor] = [*self.actor.parameters(), *self.critic.parameters()]
        self.target_weights: list[Tensor] = [*self.target_actor.parameters(), *self.target_critic.parameters()]
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(
            self.critic.parameters(), args.critic_lr, weight_decay=args.weight_decay, fused=True
        )

    def forward(self, obs: Tensor) -> Tensor:
        """The greedy policy, from raw observations to actions in the env's units."""
        return self.to_env_units(self.actor(self.normalize(obs)).tanh())

    @torch.no_grad()
    def explore(self, obs: Tensor, noise: Tensor) -> Tensor:  # [N, O], [N, A] -> [N, A]
        return (self.actor(self.normalize(obs)).tanh() + noise).clamp(-1, 1)

    def observe_rewards(self, reward: Tensor) -> None:  # [N]
        """Keeps reward_unit at the root mean square of all rewards, of which there is one for each observation."""
        mean_square = self.reward_unit.square().lerp(reward.square().mean(), len(reward) / self.normalize.count.float())
        self.reward_unit.copy_(mean_square.sqrt().clamp(min=1e-12))

    def update(
        self, batch: Batch, update_actor: bool, is_fresh: Any = False, can_fall: Any = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """One step for the critic, perhaps one for the actor, then the targets. Returns metrics and TD errors [B]."""
        args, unit = self.args, self.reward_unit
        obs, next_obs = self.normalize(batch.obs), self.normalize(batch.next_obs)
        with torch.no_grad():
            next_action = self.target_actor(next_obs).tanh()
            if args.target_noise:
                next_action = (next_action + args.target_noise * torch.randn_like(next_action)).clamp(-1, 1)
            next_q = self.target_critic(next_obs, next_action)
            if args.pessimistic:
                next_q = next_q.minimum(self.critic(next_obs, next_action))
            target = td_target(batch.reward / unit, batch.discount, next_q)
        q = self.critic(obs, batch.action)
        td_error, weight = target - q, batch.weight
        if args.calibration_rate or args.caution > 1:  # only fresh rows show the bias: they are the policy's own
            weight = weight * expectile_weight(td_error, self.expectile)
            fresh_error = (is_fresh * batch.weight * td_error.detach()).mean()
            self.expectile.add_(args.calibration_rate * fresh_error).clamp_(min=0.1)
            self.expectile.clamp_(max=1 / (1 + args.caution**can_fall))  # 0.5 until the first fall
        q_loss = critic_loss(td_error, weight)
        descend(self.critic_optimizer, q_loss)
        metrics = {"losses/qf1_loss": unit**2 * q_loss.detach(), "losses/qf1_values": unit * q.detach().mean()}

        if update_actor:
            pre_tanh = self.actor(obs)
            policy_loss = actor_loss(self.critic(obs, pre_tanh.tanh()))
            descend(self.actor_optimizer, policy_loss + args.saturation_weight * saturation_loss(pre_tanh))
            metrics["losses/actor_loss"] = unit * policy_loss.detach()

        with torch.no_grad():  # target = (1 - tau) * target + tau * online
            torch._foreach_lerp_(self.target_weights, self.online_weights, args.tau)
        return metrics, unit * td_error.detach()

    def scale_rates(self, factor: float) -> None:
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            for group in optimizer.param_groups:
                group["lr"] = factor * optimizer.defaults["lr"]

    @torch.no_grad()
    def predict(self, obs: np.ndarray) -> np.ndarray:
        """Greedy actions in the env's units and shape, for flattened raw observations [B, O] or one [O]."""
        return as_numpy(self(self.normalize.as_batch(obs)), single=np.ndim(obs) == 1)

    @torch.no_grad()
    def q_values(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Q [B] in the env's reward units, for actions in the env's units."""
        batch, actions = self.normalize(self.normalize.as_batch(obs)), self.to_env_units.inverse(action)
        q = self.critic(batch.expand(len(actions), -1), actions)  # one observation may meet many actions
        return as_numpy(self.reward_unit * q, single=np.ndim(obs) == 1 and len(q) == 1)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step. Only the optimiser's own weights get gradients, so the actor's loss spares the critic."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:  # optimizer.zero_grad(), without its overhead
        weight.grad = None
    loss.backward(inputs=weights)
    torch.set_flush_denormal(True)  # a dead unit's momentum sticks near 1e-45, where some CPUs are many times slower
    optimizer.step()
    torch.set_flush_denormal(False)


# ---- Training ----


def suited_to_budget(given: Args) -> Args:
    """What is quick at first holds a long run back: little data fixes a poor gait, and old actions bias n-step sums.

    Caution and recency pay over a long run. A short one does without them, so that its Q is the expected return.
    """
    args = checked(given)
    is_long = args.total_timesteps >= 250_000 and not args.resume
    long_run: dict[str, Any] = {"n_step": 1, "learning_starts": 25_000, "caution": 4, "recency": 3} if is_long else {}
    return replace(args, **{name: x for name, x in long_run.items() if isinstance(vars(given)[name], Quick)})


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> dict[str, Any]:
    """Returns the result. on_evaluation(steps, eval_return) may watch the run, and end it by returning True."""
    args = suited_to_budget(args)
    if args.eval_only:
        return Run(args).evaluate_saved()
    with Run(args, on_evaluation) as run, closing(Envs(args, run)) as envs:
        agent = Agent(args, envs.spaces).to(run.device)
        buffer = ReplayBuffer(args, agent.obs_size, agent.action_size, run.device, args.total_timesteps)
        run.result["updates"] = 0
        run.start(agent, args.total_timesteps, buffer=buffer)  # on a resume, this restores agent, buffer and result
        if run.steps >= run.budget:  # no turn of the loop is left to do the updates that an interrupt cut off
            replay(agent, buffer, run)
        envs.reset()
        noise = torch.zeros(args.num_envs, agent.action_size, device=run.device)
        metrics: dict[str, Any] = {}

        while run.continues():
            obs = envs.obs
            agent.normalize.observe(obs)
            noise_scale = anneal(args.exploration_noise, args.final_noise, run.steps / args.noise_anneal_steps)
            if args.anneal_noise:  # by the factor that the rates will have after this step
                noise_scale *= rate_factor(run.steps + args.num_envs, args.anneal_lr_after, run.budget)
            if run.steps < args.learning_starts:
                action = torch.empty_like(noise).uniform_(-1, 1)
            else:
                noise = next_noise(noise, torch.randn_like(noise), args.noise)
                action = agent.explore(obs, noise_scale * noise)
            reward, next_obs, terminated, truncated = envs.step(agent.to_env_units(action))  # counts run.steps
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            if args.scale_rewards:
                agent.observe_rewards(reward)
            noise *= ~(terminated | truncated)[:, None]  # an episode does not inherit the last one's noise

            if run.every(args.train_every):
                metrics |= replay(agent, buffer, run)
            if run.every(100):
                run.log({**metrics, "charts/noise_scale": noise_scale, "charts/SPS": run.steps_per_second()})
            if run.every(args.eval_every):
                run.evaluate()  # which ends the loop if it reaches --stop-reward
        return run.finish()


def replay(agent: Agent, buffer: "ReplayBuffer", run: "Run") -> dict[str, Any]:
    """Does the updates that the steps so far have earned. Returns the latest metrics."""
    args = agent.args
    factor = rate_factor(run.steps, args.anneal_lr_after, run.budget)
    agent.scale_rates(factor)
    metrics: dict[str, Any] = {"charts/learning_rate": factor * args.critic_lr, "charts/expectile": agent.expectile}
    made, earned = run.result["updates"], int(args.utd_ratio * (run.steps - args.learning_starts))
    for update in range(made, earned):
        rows, batch = buffer.sample(beta=anneal(*args.priority_beta, run.steps / run.budget))
        update_actor = update % args.policy_frequency == 0
        latest, td_error = agent.update(batch, update_actor, buffer.is_fresh(rows), buffer.can_fall)
        if args.prioritized:
            run.require_finite({"TD error": td_error})
            buffer.set_priorities(rows, td_error / agent.reward_unit)
        metrics |= latest
        run.result["updates"] = update + 1
        run.save_if_due()
    return metrics


# ---- Replay ----


def n_step_return(
    rows: Tensor, reward: Tensor, terminated: Tensor, continues: Tensor, stride: int, n_step: int, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """R = r_0 + gamma * r_1 + ... over k <= n steps of one episode. Returns R, the discount and the last row, all [B].

    Where continues[i] is set, row i + stride is the same episode's next step. With gamma 0.5, an episode that pays
    1, 10, 100 gives R = 1 + 5 + 25 = 31, and a discount of 0 if it terminated or 0.125 if it was only cut off.
    The later actions are the data's and not today's policy's. Nothing corrects for that, so keep n small.
    """
    total = reward[rows]
    discount = torch.full_like(total, gamma)
    for _ in range(n_step - 1):
        goes_on = continues[rows]
        rows = (rows + stride * goes_on) % len(reward)
        total = total + goes_on * discount * reward[rows]
        discount = torch.where(goes_on, gamma * discount, discount)
    return total, discount * ~terminated[rows], rows


class ReplayBuffer:
    """A ring of single steps, N rows for each step of the envs. The n-step returns are summed when sampling."""

    def __init__(self, args: Args, obs_size: int, action_size: int, device: torch.device, budget: int = 2**62) -> None:
        self.args, self.device = args, device
        self.capacity = math.ceil(min(args.buffer_size, budget) / args.num_envs) * args.num_envs
        self.added, self.max_priority = 0, torch.ones((), device=device)
        with device:  # empty, because the system then lends memory only as the rows fill
            self.obs, self.next_obs = torch.empty(self.capacity, obs_size), torch.empty(self.capacity, obs_size)
            self.action, self.reward = torch.empty(self.capacity, action_size), torch.empty(self.capacity)
            self.terminated, self.continues = (torch.empty(self.capacity, dtype=torch.bool) for _ in range(2))
            self.mid_episode = torch.zeros(args.num_envs, dtype=torch.bool)  # not saved: a resume starts afresh
            self.can_fall = torch.tensor(False)  # whether any episode has terminated
            self.tree = SumTree(self.capacity if args.prioritized else 1)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: Tensor, truncated: Tensor
    ) -> None:
        first, previous = self.added % self.capacity, (self.added - len(obs)) % self.capacity
        rows = slice(first, first + len(obs))
        self.continues[previous : previous + len(obs)] = self.mid_episode
        self.obs[rows], self.action[rows], self.reward[rows] = obs, action, reward
        self.next_obs[rows], self.terminated[rows], self.continues[rows] = next_obs, terminated, False
        self.mid_episode, self.can_fall = ~(terminated | truncated), self.can_fall | terminated.any()
        self.added += len(obs)
        if self.args.prioritized:  # the highest priority, so that a new row is soon seen
            self.tree.set(torch.arange(rows.start, rows.stop, device=self.device), self.max_priority)

    def sample(self, beta: float) -> tuple[Tensor, Batch]:
        args = self.args
        if args.prioritized:
            rows = self.tree.sample(args.batch_size)
            weight = importance_weight(self.tree.levels[0][rows], beta)
        else:
            rows = torch.randint(len(self), (args.batch_size,), device=self.device)
            weight = torch.ones(args.batch_size, device=self.device)
            if args.recency > 1:  # but uniform after a fall: old rows hold the falls that a good policy avoids
                age = recent_age((self.added - 1 - rows) % self.capacity, len(self), args.recency)
                rows = rows.where(self.can_fall, (self.added - 1 - age) % self.capacity)
        reward, discount, last = n_step_return(
            rows, self.reward, self.terminated, self.continues, args.num_envs, args.n_step, args.gamma
        )
        return rows, Batch(self.obs[rows], self.action[rows], reward, self.next_obs[last], discount, weight)

    def is_fresh(self, rows: Tensor) -> Tensor:  # among the newest hundredth
        return (self.added - 1 - rows) % self.capacity <= len(self) // 100

    def set_priorities(self, rows: Tensor, td_error: Tensor) -> None:
        priority = (td_error.abs() + 1e-8) ** self.args.priority_alpha  # never 0, or the row would be lost
        self.tree.set(rows, priority)
        self.max_priority = self.max_priority.maximum(priority.max())

    def state_dict(self) -> dict[str, Any]:
        names = ("obs", "action", "reward", "next_obs", "terminated", "continues")
        # Through numpy, because torch would save the whole ring behind a slice.
        filled = {name: torch.from_numpy(getattr(self, name)[: len(self)].cpu().numpy()) for name in names}
        scalars = {"added": self.added, "max_priority": self.max_priority, "can_fall": self.can_fall}
        return {"filled": filled, "tree": self.tree.levels, **scalars}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.max_priority = state["added"], state["max_priority"].to(self.device)
        self.capacity = max(self.capacity, len(state["filled"]["obs"]))  # the budget may have shrunk
        for name, column in state["filled"].items():
            getattr(self, name).resize_(self.capacity, *column.shape[1:])[: len(self)] = column.to(self.device)
        self.can_fall = state.get("can_fall", self.can_fall).to(self.device)  # older runs have none, and no use for it
        if self.args.prioritized:  # from the leaves, as the tree's size follows the budget
            with self.device:
                self.tree = SumTree(self.capacity)
                self.tree.set(torch.arange(len(self)), state["tree"][0][: len(self)].to(self.device))


class SumTree:
    """Draws rows in proportion to their priorities, in O(log n). levels[0] holds those; a node above sums WIDTH."""

    WIDTH = 32

    def __init__(self, size: int) -> None:
        self.levels: list[Tensor] = []
        while size > 1 or not self.levels:
            size = math.ceil(size / self.WIDTH)
            self.levels.append(torch.zeros(size * self.WIDTH))

    def set(self, rows: Tensor, priority: Tensor) -> None:
        for level in self.levels:  # sums are made afresh from the children, so rounding errors never build up
            level[rows] = priority
            rows = rows // self.WIDTH
            priority = level.view(-1, self.WIDTH).index_select(0, rows).sum(dim=1)

    def sample(self, count: int) -> Tensor:
        rows = self.levels[0].new_zeros(count, dtype=torch.long)
        for level in reversed(self.levels):  # from the root down, pick a child in proportion to its sum
            children = level.view(-1, self.WIDTH).index_select(0, rows)  # [count, WIDTH]
            sums = children.cumsum(dim=1)
            beyond = sums > torch.rand_like(sums[:, -1:]) * sums[:, -1:]
            rows = rows * self.WIDTH + (beyond & (children > 0)).byte().argmax(dim=1)  # the first; never an empty one
        return rows


# ---- Scaling ----


class Normalizer(nn.Module):
    """Standardises by the mean and variance of all that it has observed. Sums in float64, which long runs need."""

    def __init__(self, size: int, min_var: float = 1e-8) -> None:
        super().__init__()
        self.min_var = min_var
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.std = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def observe(self, x: Tensor) -> None:  # [B, size]
        var, mean = torch.var_mean(x.double(), dim=0, correction=0)
        share, shift = len(x) / self.count.add_(len(x)), mean - self.mean
        self.var.lerp_(var + (1 - share) * shift.square(), share)  # the variance of two groups, pooled
        self.mean.lerp_(mean, share)
        torch.sqrt(self.var + self.min_var, out=self.std)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).float().clamp(-10, 10)  # a feature that was constant so far may yet move

    def as_batch(self, obs: np.ndarray) -> Tensor:
        obs = np.array(obs, dtype=np.float32, ndmin=2)
        require(obs.shape[1:] == self.mean.shape, f"need flat observations of size {len(self.mean)}, not {obs.shape}")
        return torch.as_tensor(obs, device=self.mean.device)


class ActionScale(nn.Module):
    """Maps actions [B, A] in [-1, 1] to the bounds, shape and dtype of the env's Box."""

    def __init__(self, low: Any, high: Any, dtype: str) -> None:
        super().__init__()
        self.low = nn.Buffer(torch.tensor(low, dtype=getattr(torch, dtype)))
        self.high = nn.Buffer(torch.tensor(high, dtype=getattr(torch, dtype)))

    def forward(self, action: Tensor) -> Tensor:
        share = (action.reshape(-1, *self.low.shape).to(self.low.dtype) + 1) / 2
        return torch.lerp(self.low, self.high, share).clamp(self.low, self.high)  # rounding must not leave the Box

    def inverse(self, action: np.ndarray) -> Tensor:
        low, width = self.low.flatten().float(), (self.high - self.low).flatten().float()
        flat = torch.as_tensor(np.array(action, dtype=np.float32), device=low.device).reshape(-1, len(low))
        return (2 * (flat - low) - width) / width.where(width > 0, 1)  # 0 where the bounds are equal


# ---- Environments ----


def make_env(args: Args, **options: Any) -> gym.Env:
    env = gym_make(args, max_episode_steps=args.max_episode_steps, **options)
    if args.frame_skip > 1:
        env = gym.wrappers.RepeatAction(env, args.frame_skip)
    # Your wrappers go here. Training and evaluation each get new ones, so they must learn nothing from what they see.
    stateful = env.has_wrapper_attr("update_running_mean") and not args.resume
    require(not stateful, "drop NormalizeObservation and NormalizeReward: the agent scales both, and saves its scales")
    return FlatEnv(env)


class FlatEnv(gym.Wrapper):
    """Gives flat copies of observations, so that an env may reuse its array, and rewards as plain numbers."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.space, self.in_vector = env.observation_space, False  # a vector cannot stack infos whose types vary
        require(self.space.is_np_flattenable, f"cannot flatten the observation space {self.space}: wrap it in make_env")
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(self.space),))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = call_env(self.env.reset, 2, **options)
        return flattened(self.space, obs), {} if self.in_vector else info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = call_env(self.env.step, 5, action)
        reward = np.asarray(reward, float).item()
        return flattened(self.space, obs), reward, terminated, truncated, {} if self.in_vector else info


def gym_make(args: Args, **options: Any) -> gym.Env:
    """gym.make, with a wrong id or argument as BadInput. The env's own exceptions keep their tracebacks."""
    env_id, options = str(args.env_id), {name: value for name, value in options.items() if value is not None}
    if ":" in env_id:
        imported(env_id.rpartition(":")[0], "--env-id module:Id needs the module installed or in this directory")
    try:
        return gym.make(env_id, **json.loads(args.env_kwargs) | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, gym.error.Error) or (isinstance(error, ImportError) and ":" not in env_id):
            raise BadInput(f"cannot make --env-id {env_id}: {error} (gym.pprint_registry() lists the ids)") from error
        refuse_unknown_kwargs(error, args)
        raise


def describe(env: gym.Env) -> dict[str, Any]:
    """All that the agent needs to know of an env, in plain values that a checkpoint can hold."""
    space = env.action_space
    if not isinstance(space, gym.spaces.Box) or space.dtype.kind != "f":
        cure = "use PPO" if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete) else "wrap it in make_env"
        raise BadInput(f"{ALGORITHM} needs a Box of floats for actions, not {space}: {cure}")
    bounded = max(abs(space.low).max(), abs(space.high).max()) < 1e9  # some envs write 3.4e38 for infinity
    require(bounded, f"the action space {space} is unbounded: give it bounds, or use ppo_lr_schedule.py")
    bounds = {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    return {"obs_size": int(gym.spaces.flatdim(env.observation_space)), **bounds}


def play(env: gym.Env, agent: Agent, seed: int) -> Iterator[float]:
    """The rewards of one greedy episode."""
    obs, _ = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(agent.predict(obs))
        yield float(reward) if np.isfinite(obs).all() else math.nan  # which stops the run


def vectorize(args: Args) -> gym.vector.VectorEnv:
    """N envs that reset in the step that ends an episode, so that every step is a transition."""
    main_process = os.getpid()

    def make(index: int) -> gym.Env:
        if os.getpid() != main_process:  # a worker
            seed_everything(hash((args.seed, index)) % 2**32)  # an env may use the global generators
            for number in STOP_SIGNALS:  # it must outlive an interrupt: the main process saves, then closes it
                signal.signal(number, signal.SIG_IGN)
        (env := make_env(args)).set_wrapper_attr("in_vector", True)
        return env

    kind = gym.vector.AsyncVectorEnv if args.subprocess_envs else gym.vector.SyncVectorEnv
    return kind([partial(make, n) for n in range(args.num_envs)], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class Envs:
    """The training envs, in tensors. Counts the run's steps and logs its episodes."""

    def __init__(self, args: Args, run: "Run") -> None:
        with closing(make_env(args)) as env:
            self.spaces = describe(env)
        size, batch = self.spaces["obs_size"], args.batch_size * 4 * sum(args.hidden_sizes)
        replay_size = size * max(args.buffer_size, 2 * min(args.buffer_size, args.total_timesteps))
        require_memory(args, size, {"--batch-size": batch, "--buffer-size": replay_size})
        self.run, self.vector = run, vectorize(args)
        self.returns, self.lengths = np.zeros(args.num_envs), np.zeros(args.num_envs)

    def reset(self) -> None:
        obs, _ = self.vector.reset(seed=fresh_seed())
        self.run.require_finite({"observation": obs})
        self.obs = self.run.tensor(obs)

    def step(self, action: Tensor) -> tuple[Tensor, ...]:
        """Returns reward, next_obs, terminated and truncated. self.obs is what to act on next."""
        run, env_action = self.run, action.cpu().numpy()
        run.require_finite({"action": env_action})
        obs, reward, terminated, truncated, info = self.vector.step(env_action)
        run.steps += self.vector.num_envs  # the run's clock: one step for each env
        next_obs, ended = obs.copy(), terminated | truncated
        self.returns += reward
        self.lengths += 1
        if ended.any():
            next_obs[ended] = np.stack(info["final_obs"][ended])  # obs already belongs to the next episode
        run.require_finite({"reward": reward, "observation": (obs, next_obs)})
        run.log_episodes(self.returns[ended], self.lengths[ended])
        self.returns[ended] = self.lengths[ended] = 0
        table = run.tensor(np.column_stack([reward, terminated, truncated, next_obs, obs]))  # one copy to a GPU
        next_obs_tensor, self.obs = table[:, 3:].chunk(2, dim=1)
        return table[:, 0], next_obs_tensor, table[:, 1].bool(), table[:, 2].bool()

    def close(self) -> None:
        stuck = isinstance(sys.exc_info()[1], EOFError | ConnectionError | KeyboardInterrupt)
        if stuck and isinstance(self.vector, gym.vector.AsyncVectorEnv):
            say("error: a worker process died, hangs or lost its env")
            for worker in self.vector.processes:  # gymnasium would wait for them for ever
                worker.kill()
            self.vector.closed = True
        self.vector.close()


# ---- What the run plumbing needs to know ----

ALGORITHM, TEST_REWARD, STOP_MEASURE = "ddpg", -200.0, "eval_return"
# How runs behave that were stored before these flags:
OLDER_RUNS = {"anneal_lr_after": None, "scale_rewards": False, "target_noise": 0.0, "pessimistic": False}
OLDER_RUNS |= {"calibration_rate": 0.0, "anneal_noise": False, "caution": 1, "recency": 1}
RULES = {
    "at least 1": "n_step hidden_sizes batch_size policy_frequency train_every noise_anneal_steps buffer_size "
    "num_envs frame_skip max_episode_steps total_timesteps caution recency",
    "at least 0": "actor_lr critic_lr anneal_lr_after weight_decay saturation_weight learning_starts "
    "exploration_noise final_noise target_noise calibration_rate",
    "above 0": "utd_ratio",
    "in [0, 1]": "gamma priority_alpha priority_beta",
    "in (0, 1]": "tau",
}


# ---- Run plumbing: the same text in all four scripts ----

CHECKPOINT_FORMAT = 3
EVAL_STEP_CAP = 10_000
NEVER, INTERRUPTED = -1, -2  # in place of the step of the last evaluation
SAVE_TIME_SHARE = 0.03  # checkpoints come less often if they would take more of the run than this
STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has no SIGHUP
RESUME_FLAGS = (  # what may change when a run is resumed
    "total_timesteps stop_iters stop_reward as_test cuda threads subprocess_envs eval_every eval_episodes eval_only "
    "checkpoint_seconds capture_video track wandb_project_name wandb_entity"
)
RANGES = {  # for each rule: its test, and the flags that it binds in every script
    "at least 1": (lambda x: x >= 1, "eval_every threads"),
    "at least 0": (lambda x: x >= 0, "checkpoint_seconds eval_episodes"),
    "above 0": (lambda x: x > 0, ""),
    "in [0, 1]": (lambda x: 0 <= x <= 1, ""),
    "in [0, 1)": (lambda x: 0 <= x < 1, ""),
    "in (0, 1]": (lambda x: 0 < x <= 1, ""),
    "in [0, 2**32)": (lambda x: 0 <= x < 2**32, "seed"),
}


class BadInput(ValueError):
    """A flag, env or file that cannot be used. Exit status 2."""


class RunFailed(RuntimeError):
    """Training cannot go on, and the last checkpoint stands. Exit status 1."""


class ResumeArgs(Args):
    """Flags parsed over a run's own settings, so that whatever differs from those was typed."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


def say(message: str) -> None:
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError:  # the terminal or the pipe has closed, which is no reason to lose the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def imported(module: str, cure: str) -> Any:
    """An optional package or a user's module, which may lie in the current directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    require(all(module.split(".")), f"{module!r} is no module name: {cure}")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        require(not f"{module}.".startswith(f"{error.name}."), f"no module named {module}: {cure}")
        raise  # the module is there, but one that it imports is not


def refuse_unknown_kwargs(error: Exception, args: Args) -> None:
    for name in [*json.loads(args.env_kwargs), "render_mode"]:
        if f"unexpected keyword argument '{name}'" in str(error):
            raise BadInput(f"{args.env_id} takes no argument {name}: check --env-kwargs and --capture-video")


def call_env(method: Callable[..., Any], count: int, *args: Any, **kwargs: Any) -> Any:
    """An env's reset or step, which must give count values. Gymnasium's wrappers may trip over too few first."""
    try:
        if isinstance(result := method(*args, **kwargs), (tuple, list)) and len(result) == count:
            return result
    except (TypeError, ValueError) as error:
        if not re.search(r"expected 5, got 4|reset\(\) got an unexpected keyword", str(error)):
            raise
    raise BadInput("the env has the old Gym API: reset(seed, options) must give obs and info, and step five values")


def flattened(space: Any, obs: Any) -> np.ndarray:
    """As gym.spaces.flatten, but always a float32 copy, and without cutting fractions to an integer Box's dtype."""
    if type(space) not in (gym.spaces.Dict, gym.spaces.Tuple):
        return np.array(obs if type(space) is gym.spaces.Box else gym.spaces.flatten(space, obs), np.float32).ravel()
    keys = space.keys() if type(space) is gym.spaces.Dict else range(len(space))
    return np.concatenate([flattened(space[key], obs[key]) for key in keys])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked_value(name: str, x: Any, kind: Any) -> Any:
    """One setting as a plain value that a checkpoint can hold, checked against its type and the rules."""
    if name in ("env_kwargs", "columns"):  # the text of a JSON object, or from Python a dict
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            text = json.dumps(x, default=lambda array: array.tolist()) if isinstance(x, dict) else x
            copy.deepcopy(dict(**json.loads(text)))  # as gym.make will, which fails on deep nesting
            return text
        raise BadInput(f"""{flag(name)} must be a JSON object such as '{{"g": 5}}', not {str(x)[:80]}""")
    x = x.tolist() if hasattr(x, "tolist") else x
    if isinstance(x, list | tuple):
        return tuple(checked_value(name, item, kind) for item in x)
    require(get_origin(kind) is not Literal or x in get_args(kind), f"{flag(name)} must be one of {get_args(kind)}")
    require(not isinstance(x, float) or math.isfinite(x), f"{flag(name)} must be finite, not {x}")
    if isinstance(x, int | float) and int in (kind, *get_args(kind)):  # such as 1e6, or an IntEnum
        require(x == int(x), f"{flag(name)} must be a whole number, not {x}")
        x = int(x)
    for rule, (holds, names_in_all_scripts) in RANGES.items():
        if x is not None and name in names_in_all_scripts.split() + RULES.get(rule, "").split():
            require(holds(x), f"{flag(name)} must be {rule}, not {x}")
    return x if isinstance(x, int | float | None) else str(x)


def checked(given: Args) -> Args:
    """The settings in plain values, checked against the rules and, on a resume, merged with the run's own."""
    kinds, cure = get_type_hints(Args, globals()), "use gym.register('Mine-v0', MyEnv), or for a team 'module:MyEnv'"
    require(isinstance(given.env_id, str | None), f"env_id must be a name, not {given.env_id!r}: {cure}")
    require(vars(given).keys() <= kinds.keys(), f"put {vars(given).keys() - kinds} in Args itself, not in a subclass")
    args = Args(**{name: checked_value(name, x, kinds[name]) for name, x in vars(given).items()})
    require(args.hidden_sizes, "--hidden-sizes needs at least one width")
    require(args.resume or not args.eval_only, "--eval-only needs --resume RUN_DIR")
    if not args.resume:
        return args
    saved, free = saved_args(args.resume), RESUME_FLAGS + " env_id env_kwargs max_episode_steps" * args.eval_only
    unset = saved if isinstance(given, ResumeArgs) else Args()  # from Python, a default counts as not given
    changes = {name: x for name, x in vars(args).items() if x not in (vars(unset)[name], vars(saved)[name])}
    for name in changes:
        require(name in free.split(), f"{flag(name)} cannot change on --resume: the run has {vars(saved)[name]}")
    return replace(saved, **changes)


def require_memory(args: Args, obs_size: int, floats: dict[str, int]) -> None:
    """Refuses sizes that cannot fit. floats holds, by flag, the fewest that the script's own settings call for."""
    floats["--hidden-sizes"] = 8 * sum(map(math.prod, itertools.pairwise((obs_size, *args.hidden_sizes))))
    floats["--num-envs"] = vars(args).get("num_envs", 1) * (2**21 if vars(args).get("subprocess_envs") else 2**12)
    gigabytes, name = max((4 * count // 10**9, name) for name, count in floats.items())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9 if hasattr(os, "sysconf") else math.inf
    require(gigabytes < memory, f"{name} needs {gigabytes:,} GB with {obs_size:,} inputs, more than there is: lower it")


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt")
    require(os.path.isfile(path), f"there is no {path}: give the folder of a run")
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at its own checksums
            require(archive.testzip() is None, "a wrong checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version, algorithm = int(saved["format_version"]), saved["algorithm"]
    except Exception as error:  # torch raises many kinds on a damaged file
        raise BadInput(f"{path} is cut off, damaged or no checkpoint ({type(error).__name__})") from error
    require(version <= CHECKPOINT_FORMAT, f"{path} has the newer format {version}: open it with a newer script")
    require(algorithm == ALGORITHM, f"{path} comes from another script: open it with {algorithm}.py")
    foreign = sorted(saved["args"].keys() - vars(Args()).keys())
    require(not foreign, f"{path} comes from a changed script, with the settings {foreign}: open it with that one")
    progress = *saved["progress"][:2], saved["progress"][-1]  # format 1 also kept the best return, third
    return saved | {"args": OLDER_RUNS | saved["args"], "progress": progress}


def saved_args(run_dir: str) -> Args:
    return replace(Args(**read_checkpoint(run_dir)["args"]), resume=run_dir, run_dir=run_dir)


def load(run_dir: str | Path) -> Agent:
    """The agent of a run, on the CPU. Needs no env and no data."""
    return agent_from(read_checkpoint(run_dir))


def agent_from(saved: dict[str, Any]) -> Agent:
    with seeded(0):
        agent = Agent(Args(**saved["args"]), saved["spaces"])
    agent.load_state_dict(saved["parts"]["agent"])
    return agent


def as_numpy(batch: Tensor, single: bool) -> np.ndarray:
    return batch.cpu().numpy()[0] if single else batch.cpu().numpy()


def seed_everything(seed: int) -> None:
    random.seed(seed)  # only torch's generator is used here, but an env may use the other two
    np.random.seed(seed)
    torch.manual_seed(seed)


def seeded(seed: int) -> ExitStack:
    """Seeds the global generators. They are put back at the end of the with block."""
    (stack := ExitStack()).callback(set_random_state, *random_state())
    seed_everything(seed)
    return stack


def fresh_seed() -> int:
    """A seed for envs. It comes from the saved generator, so a resumed run does not repeat its first episodes."""
    return int(torch.randint(2**31 - 2**20, ()))


def random_state() -> tuple[Any, ...]:
    numpy_state = [x.tolist() if isinstance(x, np.ndarray) else x for x in np.random.get_state()]
    gpu_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), tuple(numpy_state), torch.get_rng_state(), gpu_state


def set_random_state(python_state: Any, numpy_state: Any, cpu_state: Tensor, gpu_state: Tensor | None) -> None:
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(cpu_state)
    if gpu_state is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(gpu_state)


def require_video(args: Args) -> None:
    """Draws one frame, so that a renderer which cannot work is refused before the run starts."""
    imported("moviepy", "--capture-video needs pip install moviepy pygame-ce")
    with seeded(0), closing(make_env(args, render_mode="rgb_array")) as env:
        require("rgb_array" in env.metadata.get("render_modes", ()), "--capture-video: the env cannot render")
        env.reset(seed=0)
        try:
            env.render()
        except Exception as error:
            raise BadInput(f"--capture-video: {error!r} (with no screen, set MUJOCO_GL=egl or osmesa)") from error


def filmed(steps: Iterator[Any], env: Any, path: Path) -> Iterator[Any]:
    """Passes an episode's steps through, and writes a frame for each."""
    imageio, rate = importlib.import_module("imageio.v2"), env.metadata.get("render_fps", 30)  # comes with moviepy
    path.parent.mkdir(exist_ok=True)
    with imageio.get_writer(path, "FFMPEG", fps=rate, macro_block_size=2) as video:  # H.264 needs even sizes
        for step in steps:
            video.append_data(env.render())
            yield step


class Run(ExitStack):
    """A run's device, folder, logs, evaluations and checkpoints. Nothing is written before start."""

    def __init__(self, args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> None:
        super().__init__()
        if args.cuda and not torch.cuda.is_available():
            say("warning: --cuda was given, but there is no GPU: using the CPU")
        self.args, self.device = args, torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id or 'no-env'}__{args.exp_name}", flags=re.ASCII)[:150]
        name += f"__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.dir = Path(args.run_dir or f"runs/{name}")
        if not args.resume and any(os.path.exists(self.dir / x) for x in ("checkpoint.pt", "args.json", "result.json")):
            crashed_at_once = (self.dir / "checkpoint.pt").exists() and read_checkpoint(self.dir)["progress"][0] == 0
            require(crashed_at_once, f"{self.dir} already holds a run: go on with --resume {self.dir}")
        self.goal = TEST_REWARD if args.as_test and args.stop_reward is None else args.stop_reward
        judged = args.eval_only or args.capture_video or (self.goal is not None and STOP_MEASURE == "eval_return")
        advice = "--stop-reward, --as-test, --eval-only and videos need an env: give --env-id, and --eval-episodes > 0"
        require((args.env_id and args.eval_episodes) or not judged, advice)
        self.result: dict[str, Any] = {"eval_return": None, "train_seconds": 0.0}  # saved; a script may add to it
        self.steps, self.evaluated_at, self.signal, self.on_evaluation = 0, NEVER, 0, on_evaluation
        self.played, self.stopped, self.gpu_state = False, False, None  # gpu_state outlasts a resume on the CPU
        if args.capture_video:
            require_video(args)
        self.enter_context(seeded(args.seed))  # at the run's end, the caller gets its generators and threads back
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)

    def start(self, agent: Agent, budget: int, **parts: Any) -> None:
        """Opens the run, or restores it. Checkpoints hold the agent, its optimisers and the other parts given."""
        args, self.agent, self.budget = self.args, agent, budget
        wandb = imported("wandb", "--track needs pip install wandb") if args.track else None
        # A module's state_dict leaves out optimisers and plain tensors, so look for them among the attributes.
        members = {f"{path}.{name}": x for path, module in agent.named_modules() for name, x in vars(module).items()}
        unsaved = [name for name, x in members.items() if isinstance(x, Tensor) and x.requires_grad]
        require(not unsaved, f"a checkpoint would lose the agent's {unsaved}: make it an nn.Parameter")
        optimizers = {name: x for name, x in members.items() if isinstance(x, torch.optim.Optimizer)}
        self.parts = {"agent": agent, **optimizers, **parts}
        if args.init_from and not args.resume:
            self.take_weights(read_checkpoint(args.init_from))
        try:  # SQLite has the one lock in Python that works on every system and ends with its process
            self.dir.mkdir(parents=True, exist_ok=True)
            self.enter_context(closing(sqlite3.connect(self.dir / "lock", timeout=0))).execute("BEGIN EXCLUSIVE")
        except (OSError, sqlite3.Error) as error:
            require("is locked" not in str(error), f"another process is using {self.dir}: let it finish, or stop it")
            raise BadInput(f"cannot write to {self.dir} ({error}): give another --run-dir") from error
        if args.resume:
            self.restore(read_checkpoint(self.dir))
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup must still work
                self.callback(signal.signal, number, signal.signal(number, self.note_signal))
        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = self.enter_context(SummaryWriter(str(self.dir), purge_step=self.steps + 1))
        place = {"project": args.wandb_project_name, "entity": args.wandb_entity, "dir": self.dir}
        self.wandb = wandb and wandb.init(name=self.dir.name, group=args.exp_name, config=vars(args), **place)
        self.clock = time.perf_counter()
        self.push(self.leave)
        self.save()  # only now, so that a failed login changes nothing
        (self.dir / "result.json").unlink(missing_ok=True)  # it marks a finished run
        (self.dir / "args.json").write_text(json.dumps(vars(args), indent=2))
        texts = {name: re.sub(r"[^\w ,.()-]", lambda c: f"&#{ord(c[0])};", str(x)) for name, x in vars(args).items()}
        table = "".join(f"|{name}|{text}|\n" for name, text in texts.items())  # escaped, or it would be markup
        self.writer.add_text("hyperparameters", f"|setting|value|\n|-|-|\n{table}", self.steps)
        say(f"run folder: {self.dir}")
        self.bar = self.enter_context(tqdm(total=budget, initial=self.steps, disable=None))  # on a terminal only
        self.previous_steps, self.clock = self.steps, time.perf_counter()
        if self.evaluated_at == INTERRUPTED:
            self.evaluate()

    def take_weights(self, saved: dict[str, Any]) -> None:
        """Gives the agent another run's weights and statistics. Its action space and expectile stay its own."""
        activation, own = saved["args"].get("activation"), r"\.(low|high|center|radius|start|padding)$|expectile"
        require(activation == vars(self.args).get("activation"), f"--init-from needs its --activation {activation}")
        learnt = {name: x for name, x in saved["parts"]["agent"].items() if not re.search(own, name)}
        buffers = {k: x for k, x in self.agent.named_buffers(remove_duplicate=False) if k in self.agent.state_dict()}
        try:
            self.agent.load_state_dict(buffers | learnt)
        except RuntimeError as error:  # which names both shapes
            raise BadInput(f"--init-from {self.args.init_from} does not fit: {error}") from error

    def restore(self, saved: dict[str, Any]) -> None:
        self.require_fit(saved["spaces"], self.agent.spaces)
        for name, part in self.parts.items():
            part.load_state_dict(saved["parts"][name])
        (self.steps, self.evaluated_at, self.result), self.gpu_state = saved["progress"], saved["random_state"][-1]
        set_random_state(*saved["random_state"])
        if self.steps >= self.budget:
            say(f"the budget of {self.budget:,} steps is used up: give a larger one (in Python, not Args' default)")

    def continues(self) -> bool:
        """Whether the loop should take another turn. Draws the bar; saves, or saves and exits, when it is time to."""
        self.bar.update(self.steps - self.previous_steps)
        self.previous_steps = self.steps
        if self.stopped or self.reached_goal() or self.steps >= self.budget:
            return False
        self.save_if_due()
        return True

    def every(self, steps: int) -> bool:
        """Whether this turn of the loop passed a multiple of steps, or is the last."""
        return self.steps // steps > self.previous_steps // steps or self.steps >= self.budget

    def reached_goal(self) -> bool | None:
        latest = self.result.get(STOP_MEASURE)
        return None if self.goal is None else latest is not None and latest >= self.goal

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(bool if array.dtype == bool else np.float32)).to(self.device)

    def require_finite(self, values: dict[str, Any]) -> None:
        for name, x in values.items():
            if not (x.isfinite() if isinstance(x, Tensor) else np.isfinite(x)).all():
                raise RunFailed(f"non-finite {name} at step {self.steps}; the last good checkpoint is in {self.dir}")

    def require_fit(self, saved: Any, found: Any) -> None:
        require(saved == found, f"the checkpoint does not fit the env or dataset: it has {saved}, not {found}")

    def steps_per_second(self) -> float:
        self.count_training_time()
        return self.steps / self.result["train_seconds"]

    def count_training_time(self) -> None:
        before, self.clock = self.clock, time.perf_counter()
        self.result["train_seconds"] += self.clock - before

    def log(self, metrics: dict[str, Any]) -> None:
        if tensors := {tag: x.reshape(()) for tag, x in metrics.items() if isinstance(x, Tensor)}:  # in one copy
            metrics = metrics | dict(zip(tensors, torch.stack([*tensors.values()]).tolist(), strict=True))
        self.require_finite(metrics)
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value, self.steps)
        if self.wandb:
            self.wandb.log({**metrics, "global_step": self.steps})

    def log_episodes(self, returns: Any, lengths: Any) -> None:
        if len(returns):
            self.log({"charts/episodic_return": np.mean(returns), "charts/episodic_length": np.mean(lengths)})

    def note_signal(self, number: int, frame: Any) -> None:
        """save_if_due acts on it, between updates. If the env hangs it never will, so a second Ctrl-C does not wait."""
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt("interrupted twice: stopping without a new checkpoint")
        self.signal = number

    def save_if_due(self) -> None:
        if self.signal:
            self.save()
            words = [sys.executable, globals().get("__file__", f"{ALGORITHM}.py"), "--resume", str(self.dir)]
            command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
            say(f"interrupted and saved at step {self.steps}. To go on: {command}")
            raise SystemExit(128 + self.signal)
        if time.perf_counter() >= self.next_save:
            self.save(may_wait=True)

    def leave(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Runs however the run ends. An error in the env, or anywhere else, must not cost the work so far."""
        if self.wandb:
            self.wandb.finish(exit_code=int(isinstance(error, Exception)))  # an interrupt is no failure
        if isinstance(error, Exception) and not isinstance(error, RunFailed):
            with suppress(RunFailed):  # such as non-finite weights; the first error is the one to show
                self.save()
                hint = ". If only one env can be open, add --eval-episodes 0" * (self.evaluated_at == INTERRUPTED)
                say(f"saved at step {self.steps}: go on with --resume {self.dir}{hint}")

    def save(self, may_wait: bool = False) -> None:
        self.require_finite({"weights": nn.utils.parameters_to_vector(self.agent.parameters())})
        self.count_training_time()
        self.writer.flush()
        checkpoint = {
            "format_version": CHECKPOINT_FORMAT,
            "algorithm": ALGORITHM,
            "args": vars(self.args),
            "spaces": self.agent.spaces,
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "progress": (self.steps, self.evaluated_at, self.result),
            "random_state": (*random_state()[:-1], self.gpu_state) if self.device.type == "cpu" else random_state(),
        }
        draft, path = self.dir / "checkpoint.partial", self.dir / "checkpoint.pt"
        try:  # write beside, then rename: a kill at any moment leaves a whole checkpoint
            with draft.open("wb") as file:
                torch.save(checkpoint, file)
                os.fsync(file.fileno())
            draft.replace(path)
        except (OSError, RuntimeError) as error:
            draft.unlink(missing_ok=True)
            left = "the previous checkpoint is whole" if path.exists() else "there is no checkpoint yet"
            if not (may_wait and isinstance(error, PermissionError)):  # on Windows, a reader blocks the rename
                raise RunFailed(f"cannot save in {self.dir} ({error}); {left}") from error
            say(f"warning: cannot save in {self.dir} ({error}); {left}, and the next save tries again")
        took = time.perf_counter() - self.clock
        self.next_save = self.clock + max(self.args.checkpoint_seconds, took / SAVE_TIME_SHARE)

    def play_episodes(self) -> None:
        """Puts the greedy return in the result, unless a signal comes first. Draws none of training's randomness."""
        args, episodes = self.args, [list[Any]() for _ in range(self.args.eval_episodes)]
        with seeded(1000), closing(make_env(args, **{"render_mode": "rgb_array"} if args.capture_video else {})) as env:
            self.require_fit(self.agent.spaces, describe(env))
            cap = None if getattr(getattr(env, "spec", None), "max_episode_steps", None) else EVAL_STEP_CAP
            for episode, rewards in enumerate(episodes):
                steps = itertools.islice(play(env, self.agent, seed=1000 + episode), cap)
                video = self.dir / "videos" / f"step-{self.steps}.mp4"
                for reward in filmed(steps, env, video) if args.capture_video and episode == 0 else steps:
                    self.require_finite({"reward or observation in evaluation": reward})
                    rewards.append(reward)
                    if self.signal:
                        return
        if cap in [len(x) for x in episodes] and not self.played:
            say(f"warning: no time limit is known, so evaluation is capped at {cap:,} steps an episode")
        mean = np.mean([np.sum(x, axis=0) for x in episodes], axis=0)  # with several agents, a return for each
        self.result["eval_return"], self.played = float(mean.sum()), True
        if mean.ndim:
            self.result["agent_returns"] = dict(zip(self.agent.spaces, mean.tolist(), strict=True))

    def evaluate(self) -> None:
        if not (self.args.env_id and self.args.eval_episodes):
            self.result["eval_return"] = None  # an earlier one would not be this agent's
            return
        self.require_finite({"weights": nn.utils.parameters_to_vector(self.agent.parameters())})
        self.count_training_time()
        logged_before = self.evaluated_at == self.steps
        self.evaluated_at = self.steps if logged_before else INTERRUPTED  # if a save comes first, a resume tries again
        self.play_episodes()
        self.clock = time.perf_counter()
        if self.signal:
            self.save_if_due()
        if not logged_before:
            self.log({"eval/episodic_return": self.result["eval_return"]})
        self.evaluated_at = self.steps
        say(f"step {self.steps:,}: evaluation return {self.result['eval_return']:.2f}")
        self.stopped = bool(self.on_evaluation and self.on_evaluation(self.steps, self.result["eval_return"]))

    def evaluate_saved(self, adapt: Callable[[Agent, Args], Agent] = lambda agent, args: agent) -> dict[str, Any]:
        with self:
            saved = read_checkpoint(self.dir)
            self.agent = adapt(agent_from(saved), self.args).to(self.device)
            self.steps, _, self.result = saved["progress"]
            self.play_episodes()
        return self.summary()

    def summary(self) -> dict[str, Any]:
        reached = self.reached_goal()
        return {"run_dir": str(self.dir), "steps": self.steps, **self.result, "reached_stop_reward": reached}

    def finish(self) -> dict[str, Any]:
        if self.evaluated_at != self.steps or not self.played:  # a finished run, resumed, is scored anew
            self.evaluate()
        self.save()
        (self.dir / "result.partial").write_text(json.dumps(self.summary()) + "\n")
        (self.dir / "result.partial").replace(self.dir / "result.json")
        return self.summary()


def parse(default: Args) -> Args:
    number = PrimitiveConstructorSpec(1, "INT", lambda x: float(*x), lambda x: isinstance(x, int), lambda x: [str(x)])
    registry = ConstructorRegistry()  # ints are read as floats, for 1e6; checked turns them back
    registry.primitive_rule(lambda found: number if found.type is int else None)
    try:
        with redirect_stderr(io.StringIO()) as box:
            return tyro.cli(Args, default=default, registry=registry)
    except SystemExit as stop:  # tyro draws its errors in a box of ten lines; keep the words that name the cause
        if stop.code:  # strip colours, borders and the pointer to --help
            cause = re.sub(r"(?s)\x1b\[[\d;]*m|╭.*?╮|[│─]|(Argument|For full) help.*", "", box.getvalue())
            raise BadInput(cause) from None
        raise


def main() -> None:
    try:
        args = parse(Args())
        if args.resume:
            args = ResumeArgs(**vars(parse(saved_args(args.resume))))
        with redirect_stdout(sys.stderr):  # whatever the env prints, stdout holds the result alone
            result = train(args)
        print(json.dumps(result))
        if args.as_test and result.get("reached_stop_reward") is False:
            raise RunFailed("--as-test: the return never reached the bar")
    except (BadInput, RunFailed, KeyboardInterrupt) as error:
        say(f"error: {' '.join(str(error).split()) or 'interrupted'}")
        sys.exit(2 if isinstance(error, BadInput) else 1 if isinstance(error, RunFailed) else 130)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it only defines things
    main()
