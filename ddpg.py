# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "numpy>=2.0", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.13",
# ]
# ///
"""Deep deterministic policy gradient (DDPG), for continuous actions.

A critic Q(s, a) learns from replayed transitions, against targets from slowly moving copies of both networks.
An actor mu(s) learns to pick the action that the critic rates highest. `Agent.update` and `learn` are the algorithm.
The defaults add later papers' improvements to [1], each with a flag. `--preset paper` switches them off.

    python ddpg.py --env-id Pendulum-v1 --cuda
    python ddpg.py --env-id HalfCheetah-v4 --preset long

[1] Lillicrap et al. 2016, DDPG, https://arxiv.org/abs/1509.02971
[2] Fujimoto et al. 2018, TD3, https://arxiv.org/abs/1802.09477
[3] Schaul et al. 2016, prioritised replay, https://arxiv.org/abs/1511.05952
[4] Barth-Maron et al. 2018, D4PG, https://arxiv.org/abs/1804.08617
[5] Andrychowicz et al. 2017, HER, https://arxiv.org/abs/1707.01495
[6] Ball et al. 2023, RLPD, https://arxiv.org/abs/2302.02948
[7] Lee et al. 2025, SimbaV2, https://arxiv.org/abs/2502.15280
[8] Yarats et al. 2021, DrQ-v2, https://arxiv.org/abs/2107.09645

Shapes: B batch, N envs, O observation, A action, C critics. Actions lie in [-1, 1] until `to_env_units`.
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
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, fields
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
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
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
    """Train DDPG on a Gymnasium env with bounded continuous actions."""

    preset: Literal["quick", "paper", "cleanrl", "long", "td3"] = "quick"  # a set of defaults; typed flags still win
    gamma: float = 0.99  # discount factor
    tau: float = 0.02  # how far each update moves the targets
    actor_lr: float = 1e-3  # the actor's learning rate
    critic_lr: float = 2e-3  # the critic's learning rate
    weight_decay: float = 0.0  # L2 penalty on the critic
    hidden_sizes: tuple[int, ...] = (128, 128)  # widths of both networks
    batch_size: int = 128  # transitions in an update
    buffer_size: int = 1_000_000  # transitions kept for replay
    utd_ratio: float = 1.0  # update-to-data: updates for each env step; may be a fraction
    train_every: int = 10  # collect this many env steps, then do their updates together
    learning_starts: int = 2_000  # random steps before the first update, as in [2]
    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration: Ornstein-Uhlenbeck in [1], Gaussian in [2]
    exploration_noise: float = 0.4  # the first noise scale, in halves of the action range
    final_noise: float = 0.1  # the last noise scale; it shrinks on a schedule, as in [8]
    noise_anneal_steps: int = 20_000  # env steps from the first noise scale to the last
    anneal_lr_after: int | None = 100_000  # from this step, the learning rates fall to 0 at total_timesteps [7]
    anneal_noise: bool = True  # with the learning rates, the exploration noise falls to 0 too
    n_step: int = 3  # rewards summed before bootstrapping [4]
    num_critics: int = 1  # the target takes their minimum; 2 in [2]
    target_noise: float = 0.1  # noise on the target's action [2]
    policy_frequency: int = 2  # critic updates for each actor update [2]
    saturation_weight: float = 1.0  # weight of the loss that keeps the actor off the flat ends of tanh [5]
    normalize_obs: bool = True  # standardise observations by running statistics [5], in place of batch norm [1]
    scale_rewards: bool = True  # divide rewards by their running size [7]
    layer_norm: bool = True  # LayerNorm in the critic [6]
    prioritized: bool = False  # replay transitions with large TD errors more often [3]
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
    as_test: bool = False  # exit 1 unless --stop-reward (if not given, Pendulum's -200) is reached
    eval_every: int = 1_000  # env steps between evaluations

    eval_episodes: int = 10  # episodes in an evaluation; with 0, no env is opened for it
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one
    compile: bool = False  # compile the update, which pays in a run of over a minute or two; needs a C++ compiler
    threads: int = 1  # torch threads
    exp_name: str = Path(globals().get("__file__", "ddpg")).stem  # part of the run folder's name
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
PLAIN = dict(n_step=1, target_noise=0.0, saturation_weight=0.0, scale_rewards=False, layer_norm=False,
             anneal_lr_after=None, train_every=1)  # the later papers' additions, switched off
MILLION = dict(total_timesteps=1_000_000, eval_every=20_000, learning_starts=25_000, hidden_sizes=(256, 256))
LONG = dict(MILLION, target_noise=0.2, anneal_lr_after=400_000,
            num_envs=4, train_every=100)  # in bursts, the envs and the updates each keep the CPU's cache
PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(PLAIN, tau=0.001, actor_lr=1e-4, critic_lr=1e-3, weight_decay=0.01, hidden_sizes=(400, 300),
                  batch_size=64, learning_starts=64, policy_frequency=1, noise="ou", exploration_noise=0.2,
                  final_noise=0.2),  # [1], Section 7, but for batch norm and the layer at which the action joins
    "cleanrl": dict(PLAIN, **MILLION, actor_lr=3e-4, critic_lr=3e-4, batch_size=256, exploration_noise=0.1,
                    normalize_obs=False, tau=0.0025),  # CleanRL's DDPG, which moves targets by 0.005 half as often
    "long": dict(LONG, n_step=1, tau=0.0025),  # with faster targets, Q runs away
    "td3": dict(LONG, num_critics=2, utd_ratio=0.5, tau=0.01,  # twice the critics, so half the updates
                gamma=0.995, noise_anneal_steps=500_000),  # a far horizon [7] sees a fall coming
}
# fmt: on


# ---- The algorithm ----


class Batch(NamedTuple):
    obs: Tensor  # [B, O]
    action: Tensor  # [B, A]
    reward: Tensor  # [B], the discounted sum over k <= n_step steps
    next_obs: Tensor  # [B, O], after those steps
    discount: Tensor  # [B], gamma**k, or 0 if the episode terminated
    weight: Tensor  # [B], the importance weight of [3]; 1 in uniform replay


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(obs_size + action_size, args.hidden_sizes, 1, args.layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [B, O], [B, A] -> [B]
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)  # the action joins at the first layer, as in [2]


class Agent(nn.Module):
    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces  # the env's observation size and action bounds
        obs_size, action_size = spaces["obs_size"], np.size(spaces["low"])
        self.normalize = Normalizer(obs_size, args.normalize_obs)
        self.to_env_units = ActionScale(spaces)
        self.reward_unit = nn.Buffer(torch.ones((), dtype=torch.float64))  # Q counts in the rewards' running size

        self.actor = mlp(obs_size, args.hidden_sizes, action_size)  # mu(s) = tanh(actor(s))
        self.critics = nn.ModuleList(Critic(obs_size, action_size, args) for _ in range(args.num_critics))
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.online_weights = (*self.actor.parameters(), *self.critics.parameters())
        self.target_weights = (*self.target_actor.parameters(), *self.target_critics.parameters())
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(
            self.critics.parameters(), args.critic_lr, weight_decay=args.weight_decay, fused=True
        )

    def replay(self, buffer: "ReplayBuffer", update_actor: bool) -> dict[str, Tensor]:
        """Draws a batch of past transitions, and learns from it. Returns the metrics."""
        rows, batch = buffer.sample()
        metrics, td_error = self.update(batch, update_actor)
        if self.args.prioritized:
            buffer.set_priorities(rows, td_error)
        return metrics

    def update(self, batch: Batch, update_actor: bool) -> tuple[dict[str, Tensor], Tensor]:
        """The update in [1], Algorithm 1. Returns the metrics and the TD errors [B]."""
        args, unit = self.args, self.reward_unit
        obs, next_obs = self.normalize(batch.obs), self.normalize(batch.next_obs)

        # The critic: minimise (y - Q(s, a))**2, where y = R + discount * Q'(s', mu'(s')).
        with torch.no_grad():
            smoothing = (args.target_noise * torch.randn_like(batch.action)).clamp(-0.5, 0.5)  # [2], Section 5.3
            next_action = (self.target_actor(next_obs).tanh() + smoothing).clamp(-1, 1)
            next_q = torch.stack([critic(next_obs, next_action) for critic in self.target_critics])  # [C, B]
            y = batch.reward / unit + batch.discount * next_q.amin(dim=0)  # the lowest critic's: [2], Section 4.2
        q = torch.stack([critic(obs, batch.action) for critic in self.critics])
        critic_loss = (batch.weight * (y - q).square()).mean()
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()
        metrics = {"losses/qf1_loss": unit**2 * critic_loss.detach(), "losses/qf1_values": unit * q.detach().mean()}

        # The actor: maximise Q(s, mu(s)). The chain rule makes this the policy gradient of [1], Eq. 6.
        if update_actor:
            pre_tanh = self.actor(obs)
            actor_loss = -self.critics[0](obs, pre_tanh.tanh()).mean()
            # Deviation: unlike [5], no penalty while |action| < tanh(2.5) = 0.99. Beyond it, tanh passes no gradient.
            saturation = (pre_tanh.abs() - 2.5).relu().square().mean()
            self.actor_optimizer.zero_grad()
            (actor_loss + args.saturation_weight * saturation).backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
            metrics["losses/actor_loss"] = unit * actor_loss.detach()

        # The targets: theta' = (1 - tau) * theta' + tau * theta.
        with torch.no_grad():
            torch._foreach_lerp_(self.target_weights, self.online_weights, args.tau)
            return metrics, y - q[0]

    def observe(self, obs: Tensor, reward: Tensor, pace: Tensor) -> None:  # [N, O], [N], []
        """Moves the running statistics, which free the networks of the env's units. At pace 0, they stand still."""
        share = self.normalize.observe(obs, pace)  # how much these rows count, among all so far
        if self.args.scale_rewards:  # Deviation: the rewards' root mean square, unlike the returns' spread in [7]
            mean_square = self.reward_unit.square().lerp(reward.double().square().mean(), share)
            floor = pace * reward.abs().max() / 5  # as in [7]; after many zeros, a first reward would else be enormous
            self.reward_unit.copy_(torch.maximum(mean_square.sqrt(), floor).clamp(min=1e-30))

    @torch.no_grad()
    def act(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:  # [N, O], [N, A]
        """mu(s) plus the noise: in [-1, 1] for the buffer, and in the env's units."""
        action = (self.actor(self.normalize(obs)).tanh() + noise).clamp(-1, 1)
        return action, self.to_env_units(action)

    def forward(self, obs: Tensor) -> Tensor:  # the greedy policy, from raw observations to actions in the env's units
        return self.to_env_units(self.actor(self.normalize(obs)).tanh())

    @torch.no_grad()
    def predict(self, obs: np.ndarray) -> np.ndarray:  # forward in numpy, for flat observations [B, O] or one [O]
        action = self(self.normalize.as_batch(obs)).cpu().numpy()
        return action[0] if np.ndim(obs) == 1 else action

    @torch.no_grad()
    def q_values(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:  # in the env's units; one row is broadcast
        states, actions = self.normalize(self.normalize.as_batch(obs)), self.to_env_units.inverse(action)
        size = max(len(states), len(actions))
        q = torch.stack([critic(states.expand(size, -1), actions.expand(size, -1)) for critic in self.critics])
        values = (self.reward_unit * q.amin(dim=0)).cpu().numpy()
        return values[0] if np.ndim(obs) == 1 and len(values) == 1 else values


def learn(args: Args, envs: VectorEnv, agent: Agent, buffer: "ReplayBuffer", run: "Run") -> None:
    """[1], Algorithm 1, as one loop over steps. The agent is in eval mode, except during its updates."""
    to_tensor = partial(torch.as_tensor, device=buffer.device)
    noise = torch.zeros(args.num_envs, np.size(agent.spaces["low"]), device=buffer.device)  # [N, A]
    ou_theta = 0.15 if args.noise == "ou" else 1.0  # how quickly the noise forgets; at 1, it is plain Gaussian
    returns, lengths = np.zeros(args.num_envs), np.zeros(args.num_envs)  # of the episodes under way
    updates = run.result.setdefault("updates", 0)  # a checkpoint holds run.result, but not these local variables
    metrics: dict[str, Tensor] = {}

    env_obs, infos = envs.reset(seed=mixed_seed(args.seed, run.steps))  # infos[n] is the info of env n
    while not run.is_over():
        fade = rate_factor(args, run.steps + args.num_envs)  # on the learning rates: 1, or late on, down to 0
        noise_scale = anneal(args.exploration_noise, args.final_noise, run.steps / args.noise_anneal_steps)
        if args.anneal_noise:
            noise_scale *= fade

        # Act: with the actor and noise, but at random while the actor is untrained.
        seed_torch(args.seed, run.steps)
        obs = to_tensor(env_obs)
        if run.steps < args.learning_starts and not args.init_from:
            action = torch.empty_like(noise).uniform_(-1, 1)
            in_env_units = agent.to_env_units(action)
        else:
            noise = (1 - ou_theta) * noise + torch.randn_like(noise)
            action, in_env_units = agent.act(obs, noise_scale * noise)
        env_action = in_env_units.cpu().numpy()
        require_finite(f"at step {run.steps}", observation=env_obs, action=env_action)

        # Step and store.
        env_obs, reward, terminated, truncated, infos = envs.step(env_action)
        require_finite(f"at step {run.steps + args.num_envs}", observation=env_obs, reward=reward)
        buffer.add(obs, action, to_tensor(reward), to_tensor(env_obs), to_tensor(terminated), to_tensor(truncated))
        if args.normalize_obs or args.scale_rewards:  # Deviation: with the fade, so inputs settle as learning ends
            agent.observe(obs, to_tensor(reward), to_tensor(fade))
        run.steps += args.num_envs
        returns += reward
        lengths += 1

        # Start new episodes. The envs never do so by themselves, so the buffer got the true last observation.
        ended = terminated | truncated
        if ended.any():  # to log a figure such as a success rate, read infos[n] here, for each n in ended.nonzero()[0]
            run.log({"charts/episodic_return": returns[ended].mean(), "charts/episodic_length": lengths[ended].mean()})
            returns[ended] = lengths[ended] = noise[ended] = 0
            env_obs, _ = envs.reset(options={"reset_mask": ended})

        # Learn: as many updates as the steps so far have earned.
        earned = int(args.utd_ratio * (run.steps - args.learning_starts))
        if updates < earned and is_due(args, run.steps, args.train_every):
            seed_torch(args.seed, run.steps, updates)
            fade_rates(fade, agent.actor_optimizer, agent.critic_optimizer)
            agent.train()
            while updates < earned:
                metrics |= agent.replay(buffer, update_actor=updates % args.policy_frequency == 0)
                updates += 1
                run.result["updates"] = updates
            agent.eval()

        if is_due(args, run.steps, 100):
            rate = agent.critic_optimizer.param_groups[0]["lr"]
            run.log(metrics | {"charts/learning_rate": rate, "charts/noise_scale": noise_scale})
            run.log({"charts/SPS": run.steps / run.train_seconds()})
        if is_due(args, run.steps, args.eval_every):
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> dict[str, Any]:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    args = checked(args)
    if args.eval_only:
        return score_saved_agent(load(run_folder(args)), args)
    if args.preset == "quick" and args.total_timesteps >= 250_000:
        say("note: the defaults suit short runs; for a long one, try --preset long, or td3 if episodes can end early")
    if args.total_timesteps <= args.learning_starts:
        say("note: nothing will be learnt, as the budget ends before --learning-starts")
    with torch_settings(args), seeded(args.seed), open_envs(args) as envs:
        spaces, device = envs.get_attr("spaces")[0], pick_device(args)
        seed_all(args.seed)  # again, as an env's constructor may have seeded torch
        agent = Agent(args, spaces).to(device).eval()
        if args.init_from and not args.resume:
            copy_weights(args.init_from, agent)
        buffer = ReplayBuffer(args, spaces, device)
        parts = {"buffer": buffer}  # what a checkpoint holds beside the agent: anything that has a state_dict
        with open_run(args, agent, parts, args.total_timesteps, on_evaluation) as run:
            if args.compile:
                compile_updates("replay", agent)
                agent.act = one_graph(agent.act)  # type: ignore[method-assign]
                agent.observe = one_graph(agent.observe)  # type: ignore[method-assign]
            learn(args, envs, agent, buffer, run)
            return run.finish()


# ---- Its parts ----


def mlp(in_size: int, widths: tuple[int, ...], out_size: int, layer_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *widths)):
        layers.append(nn.Linear(before, after))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(nn.ReLU(inplace=True))
    layers.append(nn.Linear(widths[-1], out_size))
    for parameter in layers[-1].parameters():  # outputs start near 0, where tanh still has a gradient ([1], Section 7)
        nn.init.uniform_(parameter, -3e-3, 3e-3)
    return layers


def is_due(args: Args, steps: int, interval: int) -> bool:
    """Whether the envs' last step passed a multiple of the interval, or the budget's end."""
    return steps % interval < args.num_envs or steps >= args.total_timesteps


def anneal(first: float, last: float, progress: float) -> float:
    return first + (last - first) * min(max(progress, 0), 1)


def rate_factor(args: Args, step: int) -> float:
    """1 until anneal_lr_after, then a parabola to 0. A rate that learns quickly also keeps the policy unstable."""
    if args.anneal_lr_after is None or args.total_timesteps <= args.anneal_lr_after:
        return 1.0
    return anneal(1, 0, (step - args.anneal_lr_after) / (args.total_timesteps - args.anneal_lr_after)) ** 2


def fade_rates(fade: float, *optimizers: torch.optim.Optimizer) -> None:
    """Sets each learning rate to fade times its unfaded value, and so keeps the changes of any scheduler of yours."""
    fade = max(fade, 1e-30)  # a factor of 0 could not be taken off again
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] *= fade / group.get("fade", 1.0)  # takes the last factor off, and puts this one on
            group["fade"] = fade


BLOCK = 256  # prioritised replay draws a block of rows, then a row in it: a sum tree of two levels


class ReplayBuffer:
    """A ring of single steps. A step of the envs fills N rows, so where it `continues`, row i leads to row i + N."""

    def __init__(self, args: Args, spaces: dict[str, Any], device: torch.device) -> None:
        self.args, self.spaces, self.device = args, spaces, device
        self.added = 0
        self.size = torch.tensor(0, device=device)  # tensors, as --compile would take a Python number for a constant
        self.beta = torch.ones((), device=device)
        self.max_priority = torch.ones((), device=device)  # a new row's, so that it is soon seen
        self.mid_episode = torch.zeros(args.num_envs, dtype=torch.bool, device=device)  # a resume starts new episodes
        self.allocate(math.ceil(min(args.buffer_size, args.total_timesteps) / args.num_envs) * args.num_envs)

    def allocate(self, capacity: int) -> None:
        obs_size, action_size = self.spaces["obs_size"], np.size(self.spaces["low"])
        require_memory(capacity * (2 * obs_size + action_size), "--buffer-size")
        self.capacity = capacity
        with self.device:  # with torch.empty, a row takes up memory only once it is written
            self.data = {
                "obs": torch.empty(capacity, obs_size),
                "action": torch.empty(capacity, action_size),
                "reward": torch.empty(capacity),
                "next_obs": torch.empty(capacity, obs_size),
                "terminated": torch.zeros(capacity, dtype=torch.bool),
                "continues": torch.zeros(capacity, dtype=torch.bool),
                "priority": torch.zeros(math.ceil(capacity / BLOCK) * BLOCK),
            }

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: Tensor, truncated: Tensor
    ) -> None:
        first, previous = self.added % self.capacity, (self.added - len(obs)) % self.capacity
        self.data["continues"][previous : previous + len(obs)] = self.mid_episode
        rows = slice(first, first + len(obs))
        self.data["obs"][rows] = obs
        self.data["action"][rows] = action
        self.data["reward"][rows] = reward
        self.data["next_obs"][rows] = next_obs
        self.data["terminated"][rows] = terminated
        self.data["continues"][rows] = False  # until the next step is stored
        self.data["priority"][rows] = self.max_priority
        self.mid_episode = ~(terminated | truncated)
        self.added += len(obs)
        self.size.fill_(len(self))
        self.beta.fill_(anneal(*self.args.priority_beta, self.added / self.args.total_timesteps))

    def sample(self) -> tuple[Tensor, Batch]:
        args, data = self.args, self.data
        rows, weight = self.draw_by_priority() if args.prioritized else self.draw_uniformly()

        # R = r_0 + gamma * r_1 + ..., over k <= n_step steps of one episode [4]
        last = rows
        reward = data["reward"].take(rows)  # take and index_select are quicker forms of [rows]
        discount = torch.full_like(reward, args.gamma)
        for _ in range(args.n_step - 1):
            goes_on = data["continues"].take(last)
            last = torch.where(goes_on, (last + args.num_envs) % self.capacity, last)
            reward = torch.where(goes_on, reward + discount * data["reward"].take(last), reward)
            discount = torch.where(goes_on, args.gamma * discount, discount)
        discount = discount * ~data["terminated"].take(last)  # a time limit only ends the sum
        obs, action = data["obs"].index_select(0, rows), data["action"].index_select(0, rows)
        return rows, Batch(obs, action, reward, data["next_obs"].index_select(0, last), discount, weight)

    def draw_uniformly(self) -> tuple[Tensor, Tensor]:
        rows = torch.randint(2**62, (self.args.batch_size,), device=self.device) % self.size
        return rows, torch.ones(len(rows), device=self.device)

    def draw_by_priority(self) -> tuple[Tensor, Tensor]:
        """P = priority / sum(priority), and w = P**-beta / max(w)   ([3], Algorithm 1)"""
        blocks = self.data["priority"].view(-1, BLOCK)
        block = torch.multinomial(blocks.sum(dim=1), self.args.batch_size, replacement=True)
        sums = blocks.index_select(0, block).cumsum(dim=1)  # [B, BLOCK]
        total = sums[:, -1:]
        draw = (1 - torch.rand_like(total)) * total  # above 0, so it never falls in a row that is still empty
        rows = BLOCK * block + torch.searchsorted(sums, draw)[:, 0]
        priority = self.data["priority"].take(rows)
        return rows, (priority.min() / priority) ** self.beta

    def set_priorities(self, rows: Tensor, td_error: Tensor) -> None:
        priority = (td_error.abs().nan_to_num(posinf=0) + 1e-8) ** self.args.priority_alpha  # at 0, a row is lost
        self.data["priority"][rows] = priority
        self.max_priority.clamp_(min=priority.max())

    def state_dict(self) -> dict[str, Any]:  # through numpy, or torch would save the whole ring behind each slice
        filled = {name: torch.from_numpy(column[: len(self)].cpu().numpy()) for name, column in self.data.items()}
        return {"filled": filled, "added": self.added, "max_priority": self.max_priority}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["filled"]["obs"]) > self.capacity:  # the budget has shrunk
            self.allocate(len(state["filled"]["obs"]))
        self.added = state["added"]
        self.size.fill_(len(self))
        self.max_priority.copy_(state["max_priority"])
        for name, column in self.data.items():
            column[: len(self)] = state["filled"].pop(name)  # pop frees each column once it is copied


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

    def as_batch(self, obs: Any) -> Tensor:  # a user's observations [B, size] or [size] -> a tensor [B, size]
        rows = np.array(obs, ndmin=2)
        if rows.shape[1:] != self.mean.shape or isinstance(obs, dict):
            raise BadInput(f"need rows of size {len(self.mean)}, as from gymnasium.spaces.flatten(space, obs)")
        return torch.tensor(rows.astype(np.float32), device=self.mean.device)


class ActionScale(nn.Module):
    """Maps actions [B, A] in [-1, 1] to the bounds, shape and dtype of the env's Box."""

    def __init__(self, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.low = nn.Buffer(torch.tensor(np.array(spaces["low"], spaces["dtype"])), persistent=False)
        self.high = nn.Buffer(torch.tensor(np.array(spaces["high"], spaces["dtype"])), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        share = (action.reshape(-1, *self.low.shape).to(self.low.dtype) + 1) / 2
        return torch.lerp(self.low, self.high, share).clamp(self.low, self.high)  # rounding must not leave the Box

    def inverse(self, action: np.ndarray) -> Tensor:
        low, width = self.low.flatten(), (self.high - self.low).flatten()
        flat = torch.tensor(np.array(action), device=low.device).reshape(-1, len(low))
        return torch.where(width > 0, 2 * (flat - low) / width - 1, 0).float()


# ---- Environments and evaluation ----


def make_env(args: Args, **options: Any) -> "FlatEnv":
    if args.max_episode_steps:
        options["max_episode_steps"] = args.max_episode_steps
    env = gym_make(args.env_id, json.loads(args.env_kwargs) | options)
    if args.frame_skip > 1:
        env = gym.wrappers.RepeatAction(env, args.frame_skip)
    # Your wrappers go here. Training and evaluation each get new ones, so they must learn nothing from what they see.
    return FlatEnv(env)


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> dict[str, Any]:
    """Plays greedy episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes = []
    with seeded(1000), open_eval_env(args, agent.spaces, video) as env:
        # An env with no time limit may never end, so it gets about as many steps as training does.
        max_steps = getattr(env.spec, "max_episode_steps", None) or np.clip(args.total_timesteps, 15_000, 100_000)
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1000 + episode)
            total, steps, ended = 0.0, 0, False
            while not ended and steps < max_steps:
                obs, reward, terminated, truncated, info = env.step(agent.predict(obs))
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
    if not (isinstance(space, gym.spaces.Box) and space.dtype.kind == "f"):
        raise BadInput(f"actions must be a Box of floats, not {space}: use PPO, or wrap it in make_env")
    bounded = np.abs([space.low, space.high]).max() < 1e9  # some envs write 3.4e38 for infinity
    require(bounded, f"the action space {space} is unbounded: give it bounds, or use ppo_lr_schedule.py")
    return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}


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

ALGORITHM = "ddpg"
TEST_REWARD = -200.0  # the bar of --as-test
STOP_MEASURE = "eval_return"  # the result that --stop-reward looks at

# Any other setting, a new one too, stays as the run began.
FREE_ON_RESUME = {"total_timesteps", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only"}
FREE_ON_RESUME |= {"cuda", "compile", "threads", "subprocess_envs", "run_dir", "resume", "checkpoint_seconds"}
FREE_ON_RESUME |= {"capture_video", "track", "wandb_project_name", "wandb_entity"}


def check_limits(args: Args) -> None:
    require_within(args, 0, 1, "gamma", "priority_alpha", "priority_beta")
    require_within(args, 1e-9, 1, "tau")
    require_within(args, 1e-9, 1e6, "utd_ratio")
    require_within(args, 0, 1e38, "actor_lr", "critic_lr", "weight_decay", "saturation_weight", "anneal_lr_after")
    require_within(args, 0, 1e38, "exploration_noise", "final_noise", "target_noise", "learning_starts")
    require_within(args, 0, 1e38, "seed", "eval_episodes", "checkpoint_seconds")
    require_within(args, 1, 1e15, "total_timesteps", "buffer_size", "train_every", "policy_frequency", "frame_skip")
    require_within(args, 1, 1e15, "noise_anneal_steps", "max_episode_steps", "eval_every")
    require_within(args, 1, 1e6, "batch_size")
    require_within(args, 1, 16_384, "hidden_sizes", "num_envs", "num_critics", "n_step", "threads")


def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    obs = np.sin(np.arange(4 * agent.spaces["obs_size"])).reshape(4, -1)
    action = agent.predict(obs)
    return np.append(action, agent.q_values(obs, np.nan_to_num(action))).tolist()


def update_old_checkpoint(saved: dict[str, Any]) -> None:
    """Release 0.2 stored the faded learning rates, without the factor that fade_rates would take off."""
    for part in saved["parts"].values():
        for group in part.get("param_groups", []):
            group["lr"] = group.get("initial_lr", group["lr"])


def copy_weights(run_dir: str, agent: Agent) -> None:  # for --init-from
    donor, keys = load(run_dir), agent.spaces["obs_keys"]
    require(donor.args.normalize_obs == agent.args.normalize_obs, "--init-from needs the same normalize_obs")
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
