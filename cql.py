# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "numpy>=2.0", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.13",
# ]
# ///
"""Conservative Q-learning (CQL), which learns continuous control from a fixed dataset.

Offline, nothing corrects a critic that overrates an action which the data never tried, and the actor seeks out just
those. CQL is soft actor-critic [2] with one more term, which pushes Q down where it is high and up on the data's own
actions. `Agent.update` and `learn` are the algorithm. An env, if there is one, serves for evaluation only.

    python cql.py
    python cql.py --dataset my_logs.npz --env-id Pendulum-v1

[1] Kumar et al. 2020, CQL, https://arxiv.org/abs/2006.04779, and its code, https://github.com/aviralkumar2907/CQL
[2] Haarnoja et al. 2018, SAC, https://arxiv.org/abs/1812.05905
[3] Kim and Oh 2026, Peng's Q(lambda) in CQL, https://arxiv.org/abs/2605.14779
[4] Fujimoto and Gu 2021, TD3+BC, https://arxiv.org/abs/2106.06860
[5] Tarasov et al. 2023, ReBRAC, https://arxiv.org/abs/2305.09836
[6] Park et al. 2024, cloning by log-likelihood beside Q, https://arxiv.org/abs/2406.09329
[7] Tarasov et al. 2024, regularising the actor offline, https://arxiv.org/abs/2409.07606
[8] Naik et al. 2024, reward centring, https://arxiv.org/abs/2405.09999
[9] Andrychowicz et al. 2017, HER, https://arxiv.org/abs/1707.01495, whose code clips targets to the possible returns
[10] Wiewiora 2003, shaping by a potential only shifts Q, https://arxiv.org/abs/1106.5267
[11] Hu et al. 2022, the discount factor in offline RL, https://arxiv.org/abs/2206.03383

Shapes: B batch, K steps of a return, P rows in the penalty, S sampled actions, R dataset rows, O observation, A action;
a leading 2 is the twin critics. Actions lie in [-1, 1] until `to_env_units`. alpha and tau are those of [2].
"""

import copy
import glob
import hashlib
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
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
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
    """Train CQL on a dataset with continuous actions."""

    preset: Literal["quick", "paper", "locomotion", "clone"] = "quick"  # a set of defaults; typed flags still win
    conservatism: float = 1.0  # the dial: more stays nearer to the data, less trusts the critic to improve on it
    cql_weight: float = 0.4  # weight of the conservative term, which is alpha in [1]; 0 switches it off
    cql_temperature: float = 0.4  # the softness of the term's maximum, and alpha's first value
    cql_actions: int = 2  # actions from each of the term's three proposals
    cql_rows: int = 64  # rows of a batch that estimate the term
    lagrange_target: float | None = None  # tune a multiplier on the weight, to hold the term at this: tau in [1]
    bc_updates: int = 0  # first updates in which the actor only clones the data, as in the code of [1]
    bc_weight: float = 0.1  # weight of cloning beside Q in the actor's loss [6]; 0 in [1]
    relative_bc: bool = False  # multiply bc_weight by the mean |Q| [4], so that Q does not outgrow the cloning
    gamma: float = 0.95  # discount factor; offline, a nearer horizon adds up fewer of the critic's errors [11]
    n_step: int = 2  # steps of the data in a target [3]; 1 in [1]
    peng_lambda: float = 0.7  # how far a target trusts the data's next step over the critic [3]
    tau: float = 0.02  # how far each update moves the targets
    actor_lr: float = 2e-3  # the actor's learning rate
    critic_lr: float = 3e-3  # the critics' learning rate
    alpha_lr: float = 1e-3  # the learning rate of the entropy's weight alpha, and of the Lagrange multiplier
    momentum: float = 0.5  # Adam's beta1. The critics push Q down wherever the actor goes, and at 0.9 both overshoot
    actor_decay: float = 0.0  # AdamW's weight decay, against an actor that learns a small dataset's noise [7]
    anneal_lr: Literal["none", "linear"] = "linear"  # bring the rates to 0 at the budget's end
    target_entropy: float | None = -2.5  # the entropy that alpha aims at; None is minus the action size, as in [2]
    min_log_std: float = -3.8  # the policy's least log std; if lower, a noiseless log can make alpha soar
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of all networks
    critic_sizes: tuple[int, ...] | None = None  # other widths for the critics, which are most of the cost
    layer_norm: bool = True  # LayerNorm in the critics [5]
    normalize_obs: bool = True  # standardise observations by the data's statistics [4]
    center_rewards: bool = True  # take off the rewards' mean [8], so that a constant in them hides nothing
    scale_rewards: bool = True  # count rewards in units of their spread, so that the weights suit any data
    clip_targets: bool = True  # keep the next step's Q within the returns that the rewards allow [9]
    batch_size: int = 128  # transitions in an update
    updates_per_iter: int = 1_000  # updates in an iteration

    dataset: tuple[str, ...] = ()  # files, folders, globs, Minari ids or DDPG runs; with none, random play is recorded
    columns: str = "{}"  # the roles of a table's columns, as in {"obs": ["temp", "flow"], "reward": "pay"}
    action_units: Literal["auto", "env", "normalized"] = "auto"  # of the data's actions; normalized is -1 to 1
    action_low: tuple[float, ...] = ()  # without an env: the lower bounds, one for all dimensions or one for each
    action_high: tuple[float, ...] = ()  # without an env: the upper bounds
    obs_names: tuple[str, ...] = ()  # by which predict takes a table's columns; a dataset with names sets them
    action_names: tuple[str, ...] = ()  # the same, for q_values
    random_steps: int = 30_000  # without a dataset: the steps of random play to record
    inspect: bool = False  # print what the dataset holds, and exit
    env_id: str | None = None  # a registered id, or module:Id; if not given, the dataset's own; "" for none
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    max_episode_steps: int | None = None  # a time limit, in place of the env's own; it also cuts data that marks none
    stop_iters: int = 10  # the budget, in iterations
    stop_reward: float | None = None  # stop once an evaluation reaches this return
    as_test: bool = False  # exit 1 unless --stop-reward (-300 if not given) is reached
    eval_every: int = 1  # iterations between evaluations

    eval_episodes: int = 10  # episodes in an evaluation; with 0, no env is opened for it
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one
    compile: bool = False  # compile the update, which pays in a run of over a minute or two; needs a C++ compiler
    threads: int = 1  # torch threads
    exp_name: str = Path(globals().get("__file__", "cql")).stem  # part of the run folder's name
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
PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(cql_weight=10.0, cql_temperature=1.0, cql_actions=10, cql_rows=256, bc_weight=0.0, n_step=1,
                  tau=0.005, actor_lr=3e-5, critic_lr=3e-4, alpha_lr=3e-5, momentum=0.9, anneal_lr="none",
                  batch_size=256, hidden_sizes=(256, 256, 256), layer_norm=False, scale_rewards=False, stop_iters=1_000,
                  eval_every=10, center_rewards=False, clip_targets=False, gamma=0.99, min_log_std=-5.0,
                  target_entropy=None),  # the code of [1], with CORL's settings
    "locomotion": dict(cql_weight=0.4, cql_temperature=0.04, bc_weight=0.01, relative_bc=True, n_step=5,
                       peng_lambda=0.9, hidden_sizes=(256, 256), critic_sizes=(128, 128), actor_decay=0.1,
                       center_rewards=False, clip_targets=False, target_entropy=None, min_log_std=-5.0,
                       eval_every=10, gamma=0.999),  # at 0.99, a fall costs too little to be avoided
    "clone": dict(bc_updates=10**15, cql_weight=0.0, cql_rows=1, n_step=1, critic_sizes=(1,),  # the critics go unused
                  cql_temperature=0.12, target_entropy=None),  # alpha's first value and its aim
}
# fmt: on


# ---- The algorithm ----


class Batch(NamedTuple):
    obs: Tensor  # [B, O]
    action: Tensor  # [B, A]
    reward: Tensor  # [K, B], of this step and the next ones
    next_obs: Tensor  # [K, B, O], after each of them
    terminated: Tensor  # [K, B]
    continues: Tensor  # [K, B], whether the episode has a further step in the data


class Actor(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(obs_size, args.hidden_sizes, 2 * action_size)
        self.min_log_std = args.min_log_std

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:  # [..., O] -> mean and log_std before the tanh, [..., A]
        output = self.net(obs.flatten(end_dim=-2))  # as [rows, O], which layers such as batch norm expect
        mean, log_std = output.view(*obs.shape[:-1], output.shape[-1]).chunk(2, dim=-1)
        return mean, log_std.clamp(self.min_log_std, 2)  # from -5 in the code of [1]


class TwinCritic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        widths = args.critic_sizes or args.hidden_sizes
        self.twins = nn.ModuleList(mlp(obs_size + action_size, widths, 1, args.layer_norm) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [B, O], [..., B, A] -> [2, ..., B]
        pairs = torch.cat([obs.expand(*action.shape[:-1], -1), action], dim=-1).flatten(end_dim=-2)
        pieces = pairs.split(1024) if pairs.is_cpu else [pairs]  # a CPU is quicker on what fits its cache
        return torch.cat([twin(x) for twin in self.twins for x in pieces]).view(2, *action.shape[:-1])


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:  # [..., A] -> that, [...]
    """a = tanh(u), and log pi(a) = log N(u) - sum(log(1 - tanh(u)**2))   ([2], Appendix C)"""
    u = mean + log_std.exp() * noise
    log_normal = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # 1 - tanh(u)**2 itself would round to 0
    return u.tanh(), (log_normal - log_slope).sum(dim=-1)


def log_likelihood(mean: Tensor, log_std: Tensor, action: Tensor) -> Tensor:  # log pi of given actions: [B, A] -> [B]
    noise = (action.clamp(-0.999, 0.999).atanh() - mean) / log_std.exp()  # the draw that would have given them
    return tanh_gaussian(mean, log_std, noise)[1]


class Agent(nn.Module):
    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces
        obs_size, action_size = spaces["obs_size"], np.size(spaces["low"])
        self.normalize = Normalizer(obs_size, args.normalize_obs)
        self.to_env_units = ActionScale(spaces)
        self.reward_unit = nn.Buffer(torch.ones(()))  # Q = q_offset + reward_unit * what a critic gives
        self.q_offset = nn.Buffer(torch.zeros(()))
        self.q_range = nn.Buffer(torch.tensor([-math.inf, math.inf]), persistent=False)  # what the rewards allow
        self.target_entropy = -action_size if args.target_entropy is None else args.target_entropy

        self.actor = Actor(obs_size, action_size, args)
        self.critic = TwinCritic(obs_size, action_size, args)
        self.target_critic = copy.deepcopy(self.critic)
        self.online_weights = tuple(self.critic.parameters())
        self.target_weights = tuple(self.target_critic.parameters())
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.cql_temperature)))
        self.log_multiplier = nn.Parameter(torch.zeros(()))
        betas = args.momentum, 0.999
        self.actor_optimizer = torch.optim.AdamW(
            self.actor.parameters(), args.actor_lr, betas, weight_decay=args.actor_decay, fused=True
        )
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.critic_lr, betas, fused=True)
        self.dual_optimizer = torch.optim.Adam([self.log_alpha, self.log_multiplier], args.alpha_lr, fused=True)

    def update(self, batch: Batch, only_clone: bool) -> dict[str, Tensor]:
        """One step each for the critics, the actor and the two multipliers, then the targets. Returns the metrics."""
        args, obs, next_obs = self.args, self.normalize(batch.obs), self.normalize(batch.next_obs)
        alpha, multiplier = self.log_alpha.detach().exp(), self.log_multiplier.detach().exp()
        mean, log_std = self.actor(obs)

        # The target: y = r + gamma * min(Q1', Q2')(s', a'), where a' is the policy's. [1] drops SAC's entropy here.
        with torch.no_grad():
            next_mean, next_log_std = self.actor(next_obs)
            next_action, _ = tanh_gaussian(next_mean, next_log_std, torch.randn_like(next_mean))
            next_q = self.target_critic(next_obs, next_action).amin(dim=0)  # [K, B]
            if args.clip_targets:  # what the term takes from Q would else add up along an endless episode [9]
                low, high = (self.q_range - self.q_offset) / self.reward_unit
                next_q = next_q.clamp(low, high)
            reward = self.centered(batch.reward, batch.terminated) / self.reward_unit
            y = next_q[-1]
            for k in reversed(range(args.n_step)):  # with K > 1, the next step's own y takes a share lambda of Q' [3]
                share = args.peng_lambda * batch.continues[k]
                later = (1 - share) * next_q[k] + share * y
                y = reward[k] + args.gamma * ~batch.terminated[k] * later

        # The critics: minimise weight * gap + (Q - y)**2, where gap = soft maximum of Q - Q on the data ([1], Eq. 4).
        rows = slice(args.cql_rows)  # the batch is random, so its first P rows are too
        policies = (mean[rows], log_std[rows]), (next_mean[0, rows], next_log_std[0, rows])
        q = self.critic(obs, batch.action)  # [2, B]
        gap = (self.soft_maximum(obs[rows], policies) - q[:, rows]).mean(dim=1)  # [2]
        critic_loss = (args.cql_weight * multiplier * gap + (q - y).square().mean(dim=1)).sum()
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()

        # The actor: maximise Q + alpha * entropy, as in [2]. Cloning maximises log pi of the data's action.
        action, log_prob = tanh_gaussian(mean, log_std, torch.randn_like(mean))
        if only_clone:
            score = log_likelihood(mean, log_std, batch.action)
        else:
            score = self.critic(obs, action).amin(dim=0)
            if args.bc_weight:
                bc_weight = args.bc_weight * (q.detach().abs().mean() if args.relative_bc else 1)
                score = score + bc_weight * log_likelihood(mean, log_std, batch.action)
        actor_loss = (alpha * log_prob - score).mean()
        self.actor_optimizer.zero_grad()
        actor_loss.backward(inputs=list(self.actor.parameters()))
        self.actor_optimizer.step()

        # alpha rises while the entropy is below its target ([2], Eq. 18), the multiplier while the gap is above its.
        entropy = -log_prob.detach().mean()
        dual_loss = -self.log_alpha * (self.target_entropy - entropy)
        if args.lagrange_target is not None:
            dual_loss = dual_loss - self.log_multiplier * (gap.detach().mean() - args.lagrange_target)
        self.dual_optimizer.zero_grad()
        dual_loss.backward()
        self.dual_optimizer.step()

        with torch.no_grad():
            for log_value in (self.log_alpha, self.log_multiplier):  # a target out of reach must not overflow them
                log_value.clamp_(-math.log(1e6), math.log(1e6))
            torch._foreach_lerp_(self.target_weights, self.online_weights, args.tau)  # target += tau * (Q - target)
            metrics = {"qf_loss": critic_loss, "actor_loss": actor_loss, "cql_gap": gap.mean(), "entropy": entropy}
            metrics |= {"alpha": alpha, "cql_multiplier": multiplier}
            return {f"losses/{name}": x.detach() for name, x in metrics.items()}

    def centered(self, reward: Tensor, terminated: Tensor) -> Tensor:
        """The rewards whose values are Q - q_offset. A step pays 1 - gamma of the offset, and a termination all of it.

        Where nothing terminates, this takes off the mean [8]. Elsewhere, that alone would change the task, so this
        is shaping by a constant potential [10], which does not.
        """
        return reward - self.q_offset * (1 - self.args.gamma * ~terminated)

    def soft_maximum(self, obs: Tensor, policies: Any) -> Tensor:  # [P, O] -> [2, P]
        """T * log(integral of exp(Q(s, a) / T) da) ~ T * log(mean(exp(Q / T) / density))   ([1], Appendix F)

        The actions are uniform ones, the policy's at s, and as in the code of [1], the policy's at s'.
        """
        with torch.no_grad():
            uniform = obs.new_empty(self.args.cql_actions, *policies[0][0].shape).uniform_(-1, 1)
            actions, log_densities = [uniform], [torch.full_like(uniform, math.log(1 / 2)).sum(dim=-1)]
            for mean, log_std in policies:
                drawn, log_prob = tanh_gaussian(mean, log_std, torch.randn_like(uniform))
                actions.append(drawn)
                log_densities.append(log_prob)
            action, log_density = torch.cat(actions), torch.cat(log_densities)  # [S, P, A], [S, P]
        terms = self.critic(obs, action) / self.args.cql_temperature - log_density
        return self.args.cql_temperature * (terms.logsumexp(dim=1) - math.log(len(action)))

    def forward(self, obs: Tensor) -> Tensor:  # the greedy policy, from raw observations to actions in the env's units
        return self.to_env_units(self.actor(self.normalize(obs))[0].tanh())

    @torch.no_grad()
    def predict(self, obs: Any) -> np.ndarray:  # forward in numpy, for flat observations [B, O], one [O], or a table
        obs = by_name(obs, self.args.obs_names)
        action = self(self.normalize.as_batch(obs)).cpu().numpy()
        return action[0] if np.ndim(obs) == 1 else action

    @torch.no_grad()
    def q_values(self, obs: Any, action: Any) -> np.ndarray:  # in the data's units; one row is broadcast
        obs, action = by_name(obs, self.args.obs_names), by_name(action, self.args.action_names)
        states, actions = self.normalize(self.normalize.as_batch(obs)), self.to_env_units.inverse(action)
        q = self.critic(states, actions.expand(max(len(states), len(actions)), -1)).amin(dim=0)
        values = (self.q_offset + self.reward_unit * q).cpu().numpy()
        return values[0] if np.ndim(obs) == 1 and len(values) == 1 else values


def learn(args: Args, data: "Dataset", agent: Agent, run: "Run") -> None:
    """Updates on batches of the data. The agent is in eval mode, except during its updates."""
    while not run.is_over():
        seed_torch(args.seed, run.steps)
        fade = 1 - run.steps / run.budget if args.anneal_lr == "linear" else 1.0
        fade_rates(fade, agent.actor_optimizer, agent.critic_optimizer, agent.dual_optimizer)
        if not agent.training:  # reports, evaluations and saves leave it in eval mode
            agent.train()
        metrics = agent.update(data.sample(), only_clone=run.steps < args.bc_updates)
        run.steps += 1

        if run.steps % 100 == 0 or run.steps == run.budget:
            require_finite(f"at step {run.steps}", loss=float(metrics["losses/qf_loss"] + metrics["losses/actor_loss"]))
            rate = agent.critic_optimizer.param_groups[0]["lr"]
            run.log(metrics | {"charts/learning_rate": rate, "charts/SPS": run.steps / run.train_seconds()})
        if run.steps % args.updates_per_iter == 0:
            report_q(agent.eval(), data, run)
        if run.steps % (args.eval_every * args.updates_per_iter) == 0:
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> dict[str, Any]:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    args = checked(args)
    if args.eval_only:
        return score_saved_agent(fitted_to_env(load(run_folder(args)), args), args)
    with torch_settings(args), seeded(args.seed):
        device = pick_device(args)
        data = Dataset(args, device)
        if args.inspect:
            return data.summary
        args = data.args  # with the data's own env and column names
        seed_all(args.seed)
        agent = Agent(args, data.spaces).to(device).eval()
        set_scales(agent, data.columns["obs"], data.columns["reward"], data.columns["terminated"])
        if args.init_from and not args.resume:
            copy_weights(args.init_from, agent)
        parts = {"dataset": data}  # what a checkpoint holds beside the agent: anything that has a state_dict
        with open_run(args, agent, parts, args.stop_iters * args.updates_per_iter, on_evaluation) as run:
            if args.compile:
                compile_updates("update", agent)
                data.sample = one_graph(data.sample)  # type: ignore[method-assign]
            learn(args, data, agent, run)
            return run.finish()


# ---- Its parts ----


def mlp(in_size: int, widths: tuple[int, ...], out_size: int, layer_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *widths)):
        layers.append(nn.Linear(before, after))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(nn.ReLU(inplace=True))
    return layers.append(nn.Linear(widths[-1], out_size))


def set_scales(agent: Agent, obs: Tensor, reward: Tensor, terminated: Tensor) -> None:  # [R, O], [R], [R]
    args = agent.args
    for piece in obs.split(65_536):  # to spare memory
        agent.normalize.observe(piece)

    # A return lies between the worst and the best reward, had for ever. An early end, or a new critic, can give 0.
    worst, best = float(reward.min()), float(reward.max())
    if terminated.any() or not args.center_rewards:
        worst, best = min(worst, 0), max(best, 0)
    agent.q_range.copy_(torch.tensor([worst, best]) / max(1 - args.gamma, 1e-6))

    if args.center_rewards:  # the offset at which the centred rewards have a mean of 0
        share_paid = 1 - args.gamma * ~terminated
        agent.q_offset.copy_(reward.double().mean() / share_paid.double().mean().clamp(min=1e-6))

    # The unit is 1.5 standard deviations of centred rewards, or else a large reward. A rare goal counts in both.
    unit = 1.0
    deviation = float(agent.centered(reward, terminated).double().std(correction=0))
    if args.scale_rewards and args.center_rewards and deviation > 0:
        unit = 1.5 * deviation
    elif args.scale_rewards and reward.any():
        unit = max(deviation, float(np.quantile(reward[reward != 0].abs().cpu().numpy(), 0.99)))
    agent.reward_unit.fill_(args.conservatism * unit)  # smaller rewards leave more say to the term and to cloning


@torch.no_grad()
def report_q(agent: Agent, data: "Dataset", run: "Run") -> None:
    """Logs the signs that need no env: mean Q on the data's actions and on the policy's, and how far those differ."""
    stride = math.ceil(len(data.columns["obs"]) / 4096)  # at most 4,096 rows, spread evenly over the data
    obs, action = agent.normalize(data.columns["obs"][::stride]), data.columns["action"][::stride]
    greedy = agent.actor(obs)[0].tanh()
    scaled_q = agent.critic(obs, torch.stack([action, greedy])).amin(dim=0).mean(dim=1)
    q = (agent.q_offset + agent.reward_unit * scaled_q).tolist()
    figures = {"q_data": q[0], "q_policy": q[1], "action_distance": float((greedy - action).abs().mean())}
    run.log({f"losses/{name}": x for name, x in figures.items()})
    run.result |= figures
    low, high = agent.q_range.tolist()
    margin = float(agent.reward_unit) + 0.05 * (high - low)
    run.result["diverged"] = min(q) < low - margin or max(q) > high + margin
    if run.result["diverged"]:
        say(f"warning: the critic has diverged: Q is {np.round(q, 2)}, but the rewards allow {low:.4g} to {high:.4g}")


def fade_rates(fade: float, *optimizers: torch.optim.Optimizer) -> None:
    """Sets each learning rate to fade times its unfaded value, and so keeps the changes of any scheduler of yours."""
    fade = max(fade, 1e-30)  # a factor of 0 could not be taken off again
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] *= fade / group.get("fade", 1.0)  # takes the last factor off, and puts this one on
            group["fade"] = fade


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


def by_name(values: Any, names: tuple[str, ...]) -> Any:
    """A DataFrame, a Series or a dict gives its columns in the order of the names. An array stays as it is."""
    is_one_column = str(getattr(values, "name", "")) in names  # a Series that is a column, and not a row
    if names and hasattr(values, "keys") and not is_one_column:
        columns = {str(key).strip().lower(): x for key, x in values.items()}
        absent = [name for name in names if name.lower() not in columns]
        require(not absent, f"the run's columns are {list(names)}, but {absent} are not among {list(values.keys())}")
        values = np.stack([values[name] if name in values else columns[name.lower()] for name in names], axis=-1)
    try:
        is_finite = np.isfinite(np.asarray(values, np.float32)).all()
    except (TypeError, ValueError) as error:
        raise BadInput(f"need rows of numbers, as from gymnasium.spaces.flatten(space, obs): {error}") from error
    require(is_finite, "an observation or action is empty, NaN or infinite: fill it in, or leave its row out")
    return values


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


# ---- Data ----

ARRAYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")  # D4RL's names
BESIDE = ("action_", "obs_names", "obs_keys", "env", "episode_returns", "infos", "metadata")  # prefixes of extras
MAX_UNPACKED_BYTES = 16 * 2**30  # a million D4RL rows take well under 1 GiB


class Dataset:
    """The transitions in their episodes' order, with actions in [-1, 1]. `args` is a copy that the data fills in."""

    def __init__(self, args: Args, device: Any = "cpu") -> None:
        args = copy.copy(args)
        args.dataset = whole_paths(args.dataset)
        if args.dataset:
            arrays = read_arrays(args)
        else:
            args.env_id = args.env_id or "Pendulum-v1"
            arrays = record_random_play(args)
        self.args = filled_in(args, arrays)
        self.spaces = spaces_of(arrays, self.args)
        self.fits_old_digest = arrays.get("fits_old_digest")

        obs, _, reward, next_obs, terminated, truncated = (arrays[name] for name in ARRAYS)
        action = scaled_actions(arrays, self.spaces, self.args)
        ends = terminated | truncated
        ends[-1] = True
        leads_to_next_row = (next_obs[:-1] == obs[1:]).all(axis=1)  # False where a step is missing
        continues = ~ends & np.append(leads_to_next_row, False)
        columns = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        columns |= {"terminated": terminated, "continues": continues}
        self.columns = {name: torch.as_tensor(x, device=device) for name, x in columns.items()}

        starts = np.flatnonzero(np.roll(ends, 1))  # row 0, and each row after an end
        returns = arrays.get("episode_returns", np.add.reduceat(reward, starts))  # a reader counts dropped rows too
        self.summary = {"transitions": len(obs), "episodes": len(returns), "mean_return": float(returns.mean())}
        say(f"dataset: {len(obs):,} transitions, {len(returns):,} episodes, mean return {returns.mean():.2f}")
        if args.inspect:
            say_ranges("obs", obs, self.args.obs_names)
            say_ranges("action", arrays["actions"], self.args.action_names)
            say_ranges("reward", reward[:, None], ("reward",))

    def sample(self) -> Batch:
        data = self.columns
        rows = [torch.randint(len(data["obs"]), (self.args.batch_size,), device=data["obs"].device)]
        for _ in range(self.args.n_step - 1):
            rows.append(rows[-1] + data["continues"][rows[-1]])  # at an episode's end, its last row repeats
        steps = torch.stack(rows)  # [K, B]
        return Batch(
            obs=data["obs"][steps[0]],
            action=data["action"][steps[0]],
            reward=data["reward"][steps],
            next_obs=data["next_obs"][steps],
            terminated=data["terminated"][steps],
            continues=data["continues"][steps],
        )

    @cached_property
    def digest(self) -> list[str]:
        return [hashlib.sha256(x.cpu().contiguous().numpy().data).hexdigest() for x in self.columns.values()]

    def state_dict(self) -> dict[str, Any]:  # files are only recognised; another machine may not repeat random play
        return {"digest": self.digest, "is_exact": True} if self.args.dataset else self.columns

    def load_state_dict(self, state: dict[str, Any]) -> None:
        problem = "the checkpoint does not fit the dataset: give --dataset the run's own"
        require(("digest" in state) == bool(self.args.dataset), problem)
        if not self.args.dataset:
            self.columns = {name: state[name].to(x.device) for name, x in self.columns.items()}
        elif state["digest"] not in (self.digest, None):  # an earlier version may have read the same rows otherwise
            is_same = "is_exact" not in state and self.fits_old_digest and self.fits_old_digest(state["digest"])
            require(is_same, f"{problem}, or first run python -m reference_rl.migrate --accept-dataset on its folder")
        self.fits_old_digest = None  # it holds a copy of the data


def whole_paths(dataset: Any) -> tuple[str, ...]:
    """So that a run resumes from any folder. In a glob, the current folder's name is text, and no pattern."""
    paths = []
    for path in map(str, [dataset] if isinstance(dataset, str | Path) else dataset or ()):
        if os.path.exists(path):
            path = os.path.abspath(path)
        elif glob.glob(path, recursive=True):
            path = os.path.normpath(os.path.join(glob.escape(os.getcwd()), path))
        paths.append(path)
    return tuple(paths)


def read_arrays(args: Args) -> dict[str, Any]:
    """One .npz of the six arrays is read here. Any other source, or one that needs mending, goes to the readers."""
    arrays = None
    if len(args.dataset) == 1 and args.columns == "{}" and zipfile.is_zipfile(args.dataset[0]):
        arrays = read_npz(args.dataset[0])
    if arrays is None:
        return read_with_package(args, reason="it is not one .npz of the six arrays")
    is_converted = "episode_returns" in arrays  # reference_rl.convert wrote it, and has mended it
    flaw = None if is_converted else flaw_in(arrays)
    return read_with_package(args, reason=flaw) if flaw else arrays


def read_npz(path: str) -> dict[str, Any] | None:  # None if it holds other arrays than the six
    try:
        with np.load(path) as file:  # which unpickles nothing
            if {name for name in file if not name.startswith(BESIDE)} != set(ARRAYS):
                return None
            unpacked_bytes = sum(member.file_size for member in file.zip.infolist())
            require(unpacked_bytes <= MAX_UNPACKED_BYTES, "it is too large")
            return checked_arrays({name: file[name] for name in file if not name.startswith(("infos", "metadata"))})
    except Exception as error:
        raise BadInput(f"cannot read {path}: {error}") from error


def read_with_package(args: Args, reason: str) -> dict[str, Any]:
    if "__file__" in globals() and not find_spec("reference_rl"):  # a script that was loaded by its path
        sys.path.append(str(Path(__file__).resolve().parent))
    try:
        datasets = import_module("reference_rl.datasets")
    except ImportError as error:
        cure = "in a checkout of reference-rl, pip install '.[datasets]', or run python -m reference_rl.convert on it"
        raise BadInput(f"{args.dataset[0]}: {reason}, so it needs reference_rl: {cure}") from error

    def task_of(extras: dict[str, Any]) -> dict[str, Any]:  # the readers ask once they know what env the data names
        return describe_task(filled_in(args, extras))

    try:
        return datasets.read(args.dataset, args.columns, args.action_units, task_of, resumed=bool(args.resume))
    except datasets.DatasetError as error:
        raise BadInput(error) from error


def checked_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    """Observations and actions become [R, size], and the rest [R]."""
    rows = int(np.median([len(arrays[name]) for name in ARRAYS]))  # what most have, so that the odd one is blamed
    require(rows, "it is empty")
    for name in ARRAYS:
        require(len(arrays[name]) == rows, f"{name} has {len(arrays[name])} rows, but the others {rows}")
        arrays[name] = arrays[name].reshape(rows, -1)
        row_is_finite = np.isfinite(arrays[name].astype(np.float32, copy=False)).all(axis=1)
        require(row_is_finite.all(), f"{name} is NaN or infinite in row {row_is_finite.argmin()}")

    widths = {"next_observations": arrays["observations"].shape[1], "rewards": 1, "terminals": 1, "timeouts": 1}
    for name, width in widths.items():
        require(arrays[name].shape[1] == width, f"{name} has {arrays[name].shape[1]} numbers in a row, not {width}")
    require_float32_suffices(arrays["observations"][:4096].astype(float))
    return arrays | {
        "observations": arrays["observations"].astype(np.float32, copy=False),
        "rewards": arrays["rewards"][:, 0].astype(np.float32, copy=False),
        "next_observations": arrays["next_observations"].astype(np.float32, copy=False),
        "terminals": arrays["terminals"][:, 0].astype(bool, copy=False),
        "timeouts": arrays["timeouts"][:, 0].astype(bool, copy=False),
    }


def require_float32_suffices(obs: np.ndarray) -> None:  # [R, O]
    """Of each feature's movement from row to row, float32 may round away a tenth at most."""
    moves = np.abs(np.diff(obs, axis=0))
    is_rounded_away = np.diff(obs.astype(np.float32), axis=0) == 0
    lost = (moves * is_rounded_away).sum(axis=0)
    mere_noise = 1e-11 * np.abs(obs).sum(axis=0)  # a constant feature may wobble in float64's last digits
    is_kept = lost <= moves.sum(axis=0) / 10 + mere_noise
    require(is_kept.all(), "a feature is so far from 0 that float32 merges its values: subtract an offset")


def flaw_in(arrays: dict[str, Any]) -> str | None:
    """What would train without complaint, but teach the wrong thing. A recorder's habits show in the first rows."""
    obs, action, reward, next_obs, terminated, truncated = (arrays[name][:50_000] for name in ARRAYS)
    ends = terminated | truncated
    leads_on = (next_obs == np.roll(obs, -1, axis=0)).all(axis=1)  # its next observation is that of the next row
    spread = obs.std(axis=0) + 1e-6 * np.abs(obs[0]) + 1e-30  # never 0
    distance = (np.abs(next_obs - obs) / spread).sum(axis=1)  # how far each step goes

    def after(rows: np.ndarray) -> np.ndarray:  # marks the rows that follow the marked ones
        return np.roll(rows, 1)

    def are_leaps(rows: np.ndarray) -> bool:  # a reset goes much further than a real step does
        return bool(rows.any() and not rows.all() and distance[rows].mean() > 2 * distance[~rows].mean())

    # Vector envs reset by themselves. A recorder then stores a jump to the next start, or to zeros, as if it were play.
    cut_rows = truncated & ~terminated & (leads_on | (next_obs == 0).all(axis=1))
    reset_steps = after(ends & leads_on) & (reward == 0)
    if are_leaps(cut_rows) or are_leaps(reset_steps):
        return "a reset stands in place of an episode's last observation, or as a step of its own"

    terminated_again = terminated & after(terminated & ~truncated & leads_on)
    if terminated_again.any() and not terminated.all():  # if all rows terminate, episodes simply have one step
        return "terminals stays on after a termination"

    blank = (obs == 0).all(axis=1) & (action == 0).all(axis=1) & (reward == 0)
    if (blank & after(blank & after(ends))).any():  # an episode's end, and then two rows of zeros
        return "it has padding"

    jumps_between_rows = ~(ends | leads_on)[:-1]
    if (distance == 0).all() and jumps_between_rows.any():
        return "the next observations are only copies"
    return None


def filled_in(args: Args, arrays: dict[str, Any]) -> Args:
    """A copy, with the columns' names and the env that the data gives."""
    args = copy.copy(args)
    for name in arrays.keys() & {"obs_names", "action_names"}:
        setattr(args, name, tuple(arrays[name].tolist()))
    env = json.loads(str(arrays.get("env", "{}")))
    if args.env_id is None and not args.inspect and env.get("env_id") in gym.registry:
        args.env_id = env["env_id"]  # only a registered one: any other id would let a file choose what is imported
    if args.env_id == env.get("env_id"):
        args.max_episode_steps = args.max_episode_steps or env.get("max_episode_steps")
        if args.env_kwargs == "{}":
            args.env_kwargs = env.get("env_kwargs", "{}")
    return args


def say_ranges(kind: str, values: np.ndarray, names: tuple[str, ...]) -> None:
    for index, x in enumerate(values.T):
        say(f"  {names[index] if index < len(names) else f'{kind} {index}'}: {x.min():g} to {x.max():g}")


def describe_task(args: Args) -> dict[str, Any]:
    """The time limit, and the env's spaces or the bounds from the flags."""
    if not args.env_id:
        require(bool(args.action_low) == bool(args.action_high), "give both --action-low and --action-high")
        bounds = {"low": args.action_low, "high": args.action_high} if args.action_low else {}
        return bounds | {"time_limit": args.max_episode_steps}
    require(not (args.action_low or args.action_high), "the env has bounds: drop --action-low and --action-high")
    with seeded(args.seed), make_env(args) as env:
        task = env.spaces | {"time_limit": getattr(env.spec, "max_episode_steps", None)}
    return task


def spaces_of(arrays: dict[str, Any], args: Args) -> dict[str, Any]:
    """The bounds are the env's, else the flags', else the file's, else those of the data's actions."""
    action, source = arrays["actions"], ", ".join(args.dataset)
    sizes = arrays["observations"].shape[1], action.shape[1]
    discrete = "" if action.dtype.kind == "f" else "the actions are discrete: docs/recipes/discrete.diff is for those"
    task = describe_task(args)
    del task["time_limit"]
    if args.env_id:
        expected = task["obs_size"], np.size(task["low"])
        problem = f"observations and actions have sizes {sizes}, but the env has {expected}. {discrete}"
        require(sizes == expected, f"{source}: {problem}")
        keys = np.ravel(arrays.get("obs_keys", task["obs_keys"])).tolist()
        problem = f"it has the keys {keys}, but the env {task['obs_keys']}: convert it again, with this --env-id"
        require(keys == task["obs_keys"] or not task["obs_keys"], f"{source}: {problem}")
        return task
    if task:
        fit = len(task["low"]) in (1, sizes[1]) and len(task["high"]) in (1, sizes[1])
        require(fit, f"--action-low and --action-high each need 1 number, or {sizes[1]}")
        low, high = np.broadcast_to(task["low"], sizes[1]), np.broadcast_to(task["high"], sizes[1])
        require((low < high).all(), "--action-low must be below --action-high")
    elif "action_low" in arrays:
        low, high = arrays["action_low"], arrays["action_high"]
    else:
        require(not discrete, f"{source}: {discrete}; if they are amounts, give --action-low and --action-high")
        low, high = action.min(axis=0).astype("f4"), action.max(axis=0).astype("f4")
        if args.action_units == "normalized":
            low, high = -np.ones(sizes[1]), np.ones(sizes[1])
    return {"obs_size": sizes[0], "low": low.tolist(), "high": high.tolist(), "dtype": "float32"}


def units_of_actions(arrays: dict[str, Any], low: np.ndarray, high: np.ndarray, args: Args) -> str:
    """Either "env" or "normalized": as the flag says, or else the file, or else the actions' range."""
    if args.action_units != "auto":
        return args.action_units
    units, action = str(arrays.get("action_units", "auto")), arrays["actions"].astype(np.float32, copy=False)
    largest = np.abs(action).max()
    if units == "auto":  # actions that fill [-1, 1] under wider bounds may be normalised, and only the user can say
        could_be_normalized = largest <= 1.001 and np.abs([low, high]).max() > 1.2
        looks_normalized = largest > 0.9 or (action < low).any()
        units = "unknown" if could_be_normalized and looks_normalized else "env"
    if units == "unknown" and (args.env_id or args.action_low) and not args.resume:  # a run has settled it
        problem = f"the actions reach {largest:.3g}, and the bounds are {low} to {high}"
        cure = "give --action-units normalized if -1 and 1 stand for the bounds, or else --action-units env"
        raise BadInput(f"{', '.join(args.dataset)}: {problem}: {cure}")
    return "normalized" if units == "normalized" else "env"


def scaled_actions(arrays: dict[str, Any], spaces: dict[str, Any], args: Args) -> np.ndarray:  # [R, A] in [-1, 1]
    low, high = np.ravel(spaces["low"]), np.ravel(spaces["high"])
    units = units_of_actions(arrays, low, high, args)
    action = arrays["actions"].astype(np.float32)
    if units == "env":
        action -= (low + high) / 2
        action /= np.where(high > low, (high - low) / 2, 1)

    limit = 2 if units == "env" else 10  # PPO records its normalised Gaussian samples unclipped
    row_is_far = (np.abs(action) > limit).any(axis=1)
    problem = f"far outside the bounds {low} to {high}, read in {units} units: check --action-units and the env"
    require(not row_is_far.any(), f"{', '.join(args.dataset)}: column actions, row {row_is_far.argmax()}: {problem}")
    say(f"actions: in {units} units, for the bounds {low} to {high}; {np.mean(np.abs(action) > 1.0001):.1%} clipped")
    return action.clip(-1, 1, out=action)


def record_random_play(args: Args) -> dict[str, Any]:
    require(args.action_units == "auto", "--action-units describes a --dataset: give one, or drop the flag")
    say(f"no --dataset: recording {args.random_steps:,} steps of random play on {args.env_id}")
    with seeded(args.seed), make_env(args) as env:
        sizes = env.spaces["obs_size"], np.size(env.spaces["low"]), 1, env.spaces["obs_size"], 1, 1
        require_memory(args.random_steps * sum(sizes), "--random-steps")
        arrays = {name: np.empty((args.random_steps, size), "f4") for name, size in zip(ARRAYS, sizes, strict=True)}
        env.action_space.seed(args.seed + 1)  # not the env's seed, or both would draw the same numbers
        obs, _ = env.reset(seed=args.seed)
        for row in range(args.random_steps):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action.copy())
            step: Any = obs, action, reward, next_obs, terminated, truncated
            for name, x in zip(ARRAYS, step, strict=True):
                arrays[name][row] = np.ravel(x)
            require_finite(f"in the random play at step {row + 1}", reward=reward, observation=[obs, next_obs])
            obs = env.reset()[0] if terminated or truncated else next_obs
    return checked_arrays(arrays) | {"action_units": "env"}


# ---- Environments and evaluation ----


def make_env(args: Args, **options: Any) -> "FlatEnv":
    if args.max_episode_steps:
        options["max_episode_steps"] = args.max_episode_steps
    env = gym_make(str(args.env_id), json.loads(args.env_kwargs) | options)
    # Your wrappers go here. They apply to evaluation and to the random play, but not to a dataset from a file.
    return FlatEnv(env)


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> dict[str, Any]:
    """Plays greedy episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes, budget = [], args.stop_iters * args.updates_per_iter
    with seeded(1000), open_eval_env(args, agent.spaces, video) as env:
        # An env with no time limit may never end, so it gets about as many steps as training does.
        max_steps = getattr(env.spec, "max_episode_steps", None) or np.clip(budget, 15_000, 100_000)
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
        cure = "wrap it in make_env, or for Discrete, apply docs/recipes/discrete.diff"
        raise BadInput(f"actions must be a Box of floats, not {space}: {cure}")
    bounded = np.abs([space.low, space.high]).max() < 1e9  # some envs write 3.4e38 for infinity
    require(bounded, f"the action space {space} is unbounded: give it bounds, or use ppo_lr_schedule.py")
    return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}


def fitted_to_env(agent: Agent, args: Args) -> Agent:
    """For --eval-only. Without an env, a run took its bounds from flags or data: those must lie within the env's."""
    require(args.env_id, "--eval-only needs an --env-id")
    with seeded(args.seed), make_env(args) as env:
        own, found = agent.spaces, env.spaces
    problem = f"the checkpoint does not fit the env: it has {own}, not {found}"
    require(own["obs_size"] == found["obs_size"] and np.size(own["low"]) == np.size(found["low"]), problem)
    env_low, env_high = np.array(found["low"]), np.array(found["high"])
    low, high = np.reshape(own["low"], env_low.shape), np.reshape(own["high"], env_high.shape)
    if agent.args.action_units == "normalized" and not (agent.args.action_low or agent.args.env_id):
        low, high = env_low, env_high  # its -1 and 1 stood for bounds that were not known yet
    require(np.all(low >= env_low - 1e-4) and np.all(high <= env_high + 1e-4), problem)
    if np.any(high - low < 0.6 * (env_high - env_low)):
        say(f"warning: the agent acts within {low} to {high}: if its data was normalised, train it with --action-low")
    bounds = {"low": low.clip(env_low, env_high), "high": high.clip(env_low, env_high)}
    agent.to_env_units = ActionScale(found | bounds)
    agent.spaces = found | {"obs_keys": own.get("obs_keys", found["obs_keys"])}
    return agent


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

ALGORITHM = "cql"
TEST_REWARD = -300.0  # the bar of --as-test
STOP_MEASURE = "eval_return"  # the result that --stop-reward looks at

# Any other setting, a new one too, stays as the run began. The dataset may move, since its digest is what counts.
FREE_ON_RESUME = {"stop_iters", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only", "dataset"}
FREE_ON_RESUME |= {"cuda", "compile", "threads", "run_dir", "resume", "checkpoint_seconds"}
FREE_ON_RESUME |= {"capture_video", "track", "wandb_project_name", "wandb_entity"}


def check_limits(args: Args) -> None:
    require_within(args, 0, 1, "gamma", "peng_lambda")
    require_within(args, 0, 0.999, "momentum")
    require_within(args, -20, 2, "min_log_std")
    require_within(args, 1e-9, 1, "tau")
    require_within(args, 1e-9, 1e9, "cql_temperature", "conservatism")
    require_within(args, 0, 1e38, "actor_lr", "critic_lr", "alpha_lr", "cql_weight", "bc_weight", "actor_decay")
    require_within(args, 0, 1e38, "bc_updates", "seed", "eval_episodes", "checkpoint_seconds")
    require_within(args, 1, 1e15, "stop_iters", "updates_per_iter", "random_steps", "max_episode_steps", "eval_every")
    require_within(args, 1, 1e6, "batch_size", "cql_rows")
    require_within(args, 1, 16_384, "hidden_sizes", "critic_sizes", "cql_actions", "n_step", "threads")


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
    later_flags = {"conservatism": 1.0, "center_rewards": False, "clip_targets": False, "min_log_std": -5.0}
    saved["args"] |= later_flags  # at the values with which it trained
    saved["parts"]["agent"]["q_offset"] = torch.zeros(())


def copy_weights(run_dir: str, agent: Agent) -> None:  # for --init-from
    donor = load(run_dir)
    for name in ("normalize_obs", "center_rewards", "conservatism"):  # the donor's scales come with its weights
        require(getattr(donor.args, name) == getattr(agent.args, name), f"--init-from needs the same {name}")
    old = list(donor.args.obs_names or donor.spaces.get("obs_keys", []))
    new = list(agent.args.obs_names or agent.spaces.get("obs_keys", []))
    if old and new:  # features without names cannot be compared
        require(old == new, f"--init-from does not fit: it has the features {old}, not {new}")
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
        if result.get("diverged"):
            raise RunFailed("the critic has diverged: do not use this policy")
        if args.as_test and result.get("reached_stop_reward") is False:
            raise RunFailed("--as-test: the bar was missed")
    except (BadInput, RunFailed) as error:
        say("error: " + " ".join(str(error).split()))
        sys.exit(2 if isinstance(error, BadInput) else 1)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it only defines things
    main()
