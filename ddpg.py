# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "numpy>=2.0", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.13",
# ]
# ///
"""Deep deterministic policy gradient (DDPG), for continuous actions.

A critic Q(s, a) learns from replayed transitions, against targets from slowly moving copies of both networks.
An actor mu(s) learns to pick the action that the critic rates highest. `Agent.update` and `learn` are the algorithm.
The defaults add later papers' improvements to [1], most with a flag. `--preset paper` switches nearly all off.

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
    learning_starts: int = 1_000  # random steps before the first update, as in [2]
    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration: Ornstein-Uhlenbeck in [1], Gaussian in [2]
    exploration_noise: float = 0.4  # the first noise scale, in halves of the action range
    final_noise: float = 0.1  # the last noise scale; it shrinks on a schedule, as in [8]
    noise_anneal_steps: int = 100_000  # env steps from the first noise scale to the last
    anneal_lr_after: int | None = 100_000  # from this step, the learning rates fall to 0 at total_timesteps [7]
    anneal_noise: bool = True  # with the learning rates, the exploration noise falls to 0 too
    n_step: int = 2  # rewards summed before bootstrapping [4]; the later ones came from older policies' actions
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
    compile: bool = False  # compile the update, which pays in a longer run; needs the package and a C++ compiler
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
MILLION = dict(total_timesteps=1_000_000, eval_every=20_000, learning_starts=25_000, hidden_sizes=(256, 256),
               noise_anneal_steps=20_000)
LONG = dict(MILLION, target_noise=0.2, anneal_lr_after=400_000,
            num_envs=4, train_every=100)  # in bursts, the envs and the updates each keep the CPU's cache
PRESETS: dict[str, dict] = {
    "quick": {},
    "paper": dict(PLAIN, tau=0.001, actor_lr=1e-4, critic_lr=1e-3, weight_decay=0.01, hidden_sizes=(400, 300),
                  batch_size=64, learning_starts=64, policy_frequency=1, noise="ou", exploration_noise=0.2,
                  final_noise=0.2, noise_anneal_steps=20_000),  # [1], Section 7, but for the networks' layout
    "cleanrl": dict(PLAIN, **MILLION, actor_lr=3e-4, critic_lr=3e-4, batch_size=256, exploration_noise=0.1,
                    normalize_obs=False, tau=0.0025),  # CleanRL's DDPG, which moves targets by 0.005 half as often
    "long": dict(LONG, n_step=1, tau=0.0025),  # with faster targets, Q runs away
    "td3": dict(LONG, num_critics=2, utd_ratio=0.5, tau=0.01,  # twice the critics, so half the updates
                gamma=0.995, n_step=3, noise_anneal_steps=500_000),  # a far horizon [7] sees a fall coming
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
    def __init__(self, args: Args, spaces: dict) -> None:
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
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(
            self.critics.parameters(), args.critic_lr, weight_decay=args.weight_decay, fused=True
        )

    def replay(self, buffer: "ReplayBuffer", update_actor: bool) -> dict:
        """Draws a batch of past transitions, and learns from it. Returns the metrics."""
        rows, batch = buffer.sample()
        if self.args.scale_rewards:  # what observe took for a glitch counts as 0, until the unit has caught up with it
            is_usual = batch.reward.abs() < 1000 * self.reward_unit
            batch = batch._replace(reward=batch.reward.where(is_usual, 0))
        metrics, td_error = self.update(batch, update_actor)
        if self.args.prioritized:
            buffer.set_priorities(rows, td_error)
        return metrics

    def update(self, batch: Batch, update_actor: bool) -> tuple[dict[str, Tensor], Tensor]:
        """The update in [1], Algorithm 1. Returns the metrics and the TD errors [B]."""
        args = self.args
        unit = self.reward_unit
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
            # Deviation: unlike [5], no penalty while |action| < tanh(2.5) = 0.99. Beyond it, tanh is nearly flat.
            saturation = (pre_tanh.abs() - 2.5).relu().square().mean()
            self.actor_optimizer.zero_grad()
            (actor_loss + args.saturation_weight * saturation).backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
            metrics["losses/actor_loss"] = unit * actor_loss.detach()

        soft_update(self.target_actor, self.actor, args.tau)
        soft_update(self.target_critics, self.critics, args.tau)
        return metrics, y - q[0].detach()

    def observe(self, obs: Tensor, reward: Tensor, weight: Tensor) -> None:  # [N, O], [N], []
        """Moves the running statistics, which free the networks of the env's units. At weight 0, they stand still."""
        share = self.normalize.observe(obs, weight)  # how much these rows count, among all so far
        if self.args.scale_rewards:  # Deviation: the rewards' root mean square, unlike the returns' spread in [7]
            unit = self.reward_unit
            size = reward.double().abs()
            # Deviation: a reward of 20,000 units may be a glitch, so it counts as 10. The floor below then doubles
            # the unit, and a reward that recurs soon counts whole. A unit of 1e-30 means that all were 0 so far.
            size = size.where((size < 20_000 * unit) | (unit <= 1e-30), 10 * unit)
            mean_square = unit.square().lerp(size.square().mean(), share)
            floor = weight * size.max() / 5  # as in [7], or a first reward after many zeros is enormous
            unit.copy_(torch.maximum(mean_square.sqrt(), floor).clamp(min=1e-30))

    @torch.no_grad()
    def act(self, obs: Tensor, noise: Tensor) -> Tensor:  # mu(s) plus the noise: [N, O], [N, A] -> [N, A]
        return (self.actor(self.normalize(obs)).tanh() + noise).clamp(-1, 1)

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


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.lerp_(fast, tau)  # theta' = (1 - tau) * theta' + tau * theta


def learn(args: Args, envs: gym.vector.VectorEnv, agent: Agent, buffer: "ReplayBuffer", run: "Run") -> None:
    """[1], Algorithm 1, as one loop over steps. The agent is in eval mode, except during its updates."""

    def to_tensor(x: Any) -> Tensor:  # without waiting for a GPU
        return torch.as_tensor(x).to(buffer.device, non_blocking=True)

    noise = torch.zeros(args.num_envs, np.size(agent.spaces["low"]), device=buffer.device)  # [N, A]
    ou_theta = {"ou": 0.15, "gaussian": 1.0}[args.noise]  # how quickly the noise forgets its last value
    returns, lengths = np.zeros((2, args.num_envs))  # of the episodes under way
    updates = run.result.setdefault("updates", 0)  # a checkpoint holds run.result, but not these local variables
    metrics: dict = {}

    env_obs, infos = envs.reset(seed=mixed_seed(args.seed, run.steps))  # infos[n] is the info of env n
    while not run.is_over():
        lr_factor = rate_factor(args, run.steps + args.num_envs)  # 1, or late in a long run, down to 0
        noise_scale = np.interp(run.steps, [0, args.noise_anneal_steps], [args.exploration_noise, args.final_noise])
        if args.anneal_noise:
            noise_scale *= lr_factor

        # Act: with the actor and noise, but at random while the actor is untrained.
        seed_torch(args.seed, run.steps)  # or an env that seeds torch would make the noise repeat
        obs = to_tensor(env_obs)
        if run.steps < args.learning_starts and not args.init_from:
            action = torch.empty_like(noise).uniform_(-1, 1)
        else:
            noise = (1 - ou_theta) * noise + torch.randn_like(noise)
            action = agent.act(obs, noise * noise_scale)
        env_action = agent.to_env_units(action).cpu().numpy()
        require_finite(observation=env_obs, action=env_action)

        # Step and store.
        env_obs, reward, terminated, truncated, infos = envs.step(env_action)
        require_finite(observation=env_obs, reward=reward)
        buffer.add(obs, action, *map(to_tensor, (reward, env_obs, terminated, truncated)))
        # Deviation: the statistics move less as the rates fall, so that the policy settles when learning ends.
        agent.observe(obs, to_tensor(reward), weight=to_tensor(lr_factor))
        run.steps += args.num_envs
        returns += reward
        lengths += 1

        # Start new episodes. The envs never do so by themselves, so the buffer got the true last observation.
        ended = terminated | truncated
        if ended.any():
            run.log({"charts/episodic_return": returns[ended].mean(), "charts/episodic_length": lengths[ended].mean()})
            returns[ended] = lengths[ended] = noise[ended] = 0
            env_obs, _ = envs.reset(options={"reset_mask": ended})

        # Learn: as many updates as the steps so far have earned.
        earned = int(args.utd_ratio * (run.steps - args.learning_starts))
        if updates < earned and is_due(run, args.train_every):
            seed_torch(args.seed, run.steps, updates)
            scale_rates(lr_factor, agent.actor_optimizer, agent.critic_optimizer)
            agent.train()
            while updates < earned:
                metrics |= agent.replay(buffer, update_actor=updates % args.policy_frequency == 0)
                updates += 1
                run.result["updates"] = updates
            agent.eval()

        if is_due(run, 100):
            metrics |= {"charts/learning_rate": lr_factor * args.critic_lr, "charts/noise_scale": noise_scale}
            run.log(metrics | {"charts/SPS": run.steps / run.train_seconds()})
        if is_due(run, args.eval_every):
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable | None = None) -> dict:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    require_within(args, 0, 1, "gamma", "priority_alpha", "priority_beta")
    require_within(args, 1e-9, 1, "tau")
    require_within(args, 1e-9, 1e6, "utd_ratio", "batch_size")
    require_within(args, 1, 16_384, "hidden_sizes", "num_envs", "num_critics", "n_step", "frame_skip")
    if args.eval_only:
        return score_saved_agent(args)
    device = pick_device(args)
    with reproducible(args.seed, args.threads), open_envs(args) as envs:
        spaces = envs.get_attr("spaces")[0]
        seed_torch(args.seed)  # again, as an env's constructor may have seeded torch
        agent = Agent(args, spaces).to(device).eval()
        buffer = ReplayBuffer(args, spaces, device)
        if args.compile:
            import_module("reference_rl.compiling").compile_methods(agent, "replay", "act", "observe", error=BadInput)
        with Run(args, agent, args.total_timesteps, on_evaluation, buffer=buffer).opened() as run:
            learn(args, envs, agent, buffer, run)
    return run.summary()


# ---- Its parts ----


def mlp(in_size: int, widths: tuple[int, ...], out_size: int, layer_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *widths)):
        layers.append(nn.Linear(before, after))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(nn.ReLU(inplace=True))
    last = nn.Linear(widths[-1], out_size)
    for parameter in last.parameters():  # outputs start near 0, where tanh still has a gradient ([1], Section 7)
        nn.init.uniform_(parameter, -3e-3, 3e-3)
    return layers.append(last)


def is_due(run: "Run", interval: int) -> bool:
    """Whether the envs' last step passed a multiple of the interval, or the budget's end."""
    return run.steps % interval < run.args.num_envs or run.steps >= run.budget


def rate_factor(args: Args, step: int) -> float:
    """1 until anneal_lr_after, then a parabola to 0. A rate that learns quickly also keeps the policy unstable."""
    if args.anneal_lr_after is None or args.total_timesteps <= args.anneal_lr_after:
        return 1.0
    return float(np.interp(step, [args.anneal_lr_after, args.total_timesteps], [1, 0])) ** 2


def scale_rates(factor: float, *optimizers: torch.optim.Optimizer) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = factor * group.setdefault("initial_lr", group["lr"])


BLOCK = 256  # prioritised replay draws a block of rows, then a row in it: a sum tree of two levels


class ReplayBuffer:
    """A ring of single steps. A step of the envs fills N rows, so where it `continues`, row i leads to row i + N."""

    def __init__(self, args: Args, spaces: dict, device: torch.device) -> None:
        self.args = args
        self.device = device
        self.added = 0
        rows = math.ceil(min(args.buffer_size, args.total_timesteps) / args.num_envs) * args.num_envs
        with device:  # with torch.empty, a row takes up memory only once it is written
            self.data = {
                "obs": torch.empty(rows, spaces["obs_size"]),
                "action": torch.empty(rows, np.size(spaces["low"])),
                "reward": torch.empty(rows),
                "next_obs": torch.empty(rows, spaces["obs_size"]),
                "terminated": torch.zeros(rows, dtype=torch.bool),
                "continues": torch.zeros(rows, dtype=torch.bool),
                "priority": torch.zeros(math.ceil(rows / BLOCK) * BLOCK),
            }
            self.mid_episode = torch.tensor(False)  # a resume starts new episodes
            self.max_priority = torch.ones(())  # a new row's, so that it is soon seen
            self.size = torch.tensor(0)  # tensors, as --compile would take a Python number for a constant
            self.beta = torch.ones(())

    def add(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: Tensor, truncated: Tensor
    ) -> None:
        data = self.data
        count = len(obs)
        capacity = len(data["obs"])
        first = self.added % capacity
        previous = (first - count) % capacity
        data["continues"][previous : previous + count] = self.mid_episode
        rows = slice(first, first + count)
        data["obs"][rows] = obs
        data["action"][rows] = action
        data["reward"][rows] = reward
        data["next_obs"][rows] = next_obs
        data["terminated"][rows] = terminated
        data["continues"][rows] = False  # until the next step is stored
        data["priority"][rows] = self.max_priority
        self.mid_episode = ~(terminated | truncated)
        self.added += count
        self.size.fill_(min(self.added, capacity))
        if self.args.prioritized:
            self.beta.fill_(np.interp(self.added, [0, self.args.total_timesteps], self.args.priority_beta))

    def sample(self) -> tuple[Tensor, Batch]:
        args = self.args
        data = self.data
        if args.prioritized:
            rows, weight = self.draw_by_priority()
        else:  # randint's own bound cannot be a tensor
            rows = torch.randint(2**62, (args.batch_size,), device=self.device).remainder(self.size)
            weight = torch.ones_like(rows)

        # R = r_0 + gamma * r_1 + ..., over k <= n_step steps of one episode [4]
        last = rows
        reward = data["reward"].take(rows)  # take and index_select are quicker forms of [rows]
        discount = torch.full_like(reward, args.gamma)
        for _ in range(args.n_step - 1):
            goes_on = data["continues"].take(last)
            last = torch.where(goes_on, (last + args.num_envs).remainder(self.size), last)
            reward = torch.where(goes_on, reward + discount * data["reward"].take(last), reward)
            discount = torch.where(goes_on, args.gamma * discount, discount)
        discount = discount * ~data["terminated"].take(last)  # a time limit only ends the sum
        obs, action = data["obs"].index_select(0, rows), data["action"].index_select(0, rows)
        return rows, Batch(obs, action, reward, data["next_obs"].index_select(0, last), discount, weight)

    def draw_by_priority(self) -> tuple[Tensor, Tensor]:
        """P = priority / sum(priority), and w = P**-beta / max(w)   ([3], Algorithm 1)"""
        blocks = self.data["priority"].view(-1, BLOCK)
        block = torch.multinomial(blocks.sum(dim=1), self.args.batch_size, replacement=True)
        rows = BLOCK * block + torch.multinomial(blocks[block], 1, replacement=True)[:, 0]
        priority = self.data["priority"].take(rows)
        return rows, (priority.min() / priority) ** self.beta

    def set_priorities(self, rows: Tensor, td_error: Tensor) -> None:
        priority = (td_error.abs().nan_to_num(posinf=0) + 1e-8) ** self.args.priority_alpha  # at 0, a row is lost
        self.data["priority"][rows] = priority
        self.max_priority.clamp_(min=priority.max())

    def state_dict(self) -> dict:  # through numpy, or torch would save the whole ring behind each slice
        filled = {name: torch.from_numpy(column[: self.added].cpu().numpy()) for name, column in self.data.items()}
        return {"filled": filled, "added": self.added, "max_priority": self.max_priority}

    def load_state_dict(self, state: dict) -> None:
        self.added = state["added"]
        self.max_priority.copy_(state["max_priority"])
        for name, filled in state["filled"].items():  # all of them stay, even if the budget has shrunk
            self.data[name] = torch.cat([filled.to(self.device), self.data[name][len(filled) :]])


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

    def observe(self, x: Tensor, weight: Tensor) -> Tensor:
        """Pools the rows [B, size] with the earlier ones, each counted `weight` times. Returns their share of all."""
        # Deviation: clip outliers, or one glitch would ruin the statistics for good. The limit grows if they recur.
        reach = torch.where(self.count > 0, 100 * self.std, math.inf)
        var, mean = torch.var_mean(x.clamp(self.mean - reach, self.mean + reach), dim=0, correction=0)
        added = weight * len(x)
        share = added / self.count.add_(added).clamp(min=1e-30)
        self.var.lerp_(var + (1 - share) * (mean - self.mean).square(), share)  # a.lerp_(b, t) is a += t * (b - a)
        self.mean.lerp_(mean, share)
        # A feature that varies only in float32's last bits is constant, and dividing by that would blow it up.
        # The test is relative: a fixed epsilon would hide features that come in small units.
        std, size = self.var.sqrt(), self.mean.abs()
        self.std.copy_(torch.where(std > 2.5e-7 * size, std, size.clamp(min=1)))
        return share

    def forward(self, x: Tensor) -> Tensor:  # clipped, as what was steady so far may yet jump
        return ((x - self.mean) / self.std).float().clamp(-10, 10) if self.enabled else x

    def as_batch(self, obs: Any) -> Tensor:  # a user's observations [B, size] or [size] -> a tensor [B, size]
        rows = np.array(obs, np.float32, ndmin=2)
        require(rows.shape[1:] == self.mean.shape, "need flat observations, as from gymnasium.spaces.flatten")
        return torch.as_tensor(rows, device=self.mean.device)


class ActionScale(nn.Module):
    """Maps actions [B, A] in [-1, 1] to the bounds, shape and dtype of the env's Box."""

    def __init__(self, spaces: dict) -> None:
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
    if ":" in args.env_id and os.getcwd() not in sys.path:  # module:Id may name a file in the current folder
        sys.path.append(os.getcwd())
    try:
        options = {"max_episode_steps": args.max_episode_steps} | json.loads(args.env_kwargs) | options
        env = gym.make(args.env_id, **options)
    except (gym.error.Error, ModuleNotFoundError, json.JSONDecodeError, TypeError) as error:
        raise BadInput(f"check --env-id (Id, or module:Id) and --env-kwargs (a JSON object): {error}") from error
    if args.frame_skip > 1:
        env = gym.wrappers.RepeatAction(env, args.frame_skip)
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
    is_box = isinstance(space, gym.spaces.Box) and space.dtype.kind == "f"
    bounded = is_box and np.abs([space.low, space.high]).max() < 1e9  # some envs write 3.4e38 for infinity
    require(bounded, f"actions must be a bounded Box of floats, not {space}: use PPO, or wrap it in make_env")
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
    """Plays greedy episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes = []
    with reproducible(1000, args.threads), make_eval_env(args, agent.spaces, video) as env:
        max_steps = getattr(env.spec, "max_episode_steps", None) or np.clip(args.total_timesteps, 15_000, 100_000)
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1000 + episode)
            total, steps, ended = 0.0, 0, False
            while not ended and steps < max_steps:
                obs, reward, terminated, truncated, info = env.step(agent.predict(obs))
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

ALGORITHM = "ddpg"
TEST_REWARD = -200.0  # the bar of --as-test
STOP_MEASURE = "eval_return"  # the result that --stop-reward looks at
# Any other setting, a new one too, stays as the run began.
FREE_ON_RESUME = {
    "total_timesteps", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only", "cuda", "compile",
    "threads", "subprocess_envs", "run_dir", "resume", "checkpoint_seconds", "capture_video", "track",
    "wandb_project_name", "wandb_entity",
}  # fmt: skip


def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    obs = np.sin(np.arange(4 * agent.spaces["obs_size"])).reshape(4, -1)
    action = agent.predict(obs)
    return np.append(action, agent.q_values(obs, action)).tolist()


def conventions(agent: Agent) -> dict:
    """What the weights take for granted, and their shapes do not show. None is unknown."""
    return {"normalize_obs": agent.args.normalize_obs, "features": agent.spaces.get("obs_keys") or None}


def upgrade_checkpoint(saved: dict) -> None:
    for part in saved["parts"].values():
        for group in part.get("param_groups", []):  # release 0.3 stored the annealed rate and its factor
            group.setdefault("initial_lr", group["lr"] / group.get("fade", 1))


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
