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
[11] Seitzer et al. 2022, beta-NLL, https://arxiv.org/abs/2203.09168

Shapes: B batch, K steps of a return, P rows in the penalty, S sampled actions, R dataset rows, O observation, A action;
a leading 2 is the twin critics. Actions lie in [-1, 1] until `to_env_units`. alpha and tau are those of [2].
"""

import copy
import hashlib
import json
import math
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
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple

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
    """Train CQL on a dataset with continuous actions."""

    preset: Literal["quick", "paper", "locomotion", "clone"] = "quick"  # a set of defaults; typed flags still win
    conservatism: float = 1.0  # divides the rewards: more stays nearer to the data, less trusts the critic more
    cql_weight: float = 2.8  # weight of the conservative term, which is alpha in [1]; 0 switches it off
    cql_temperature: float = 0.7  # the softness of the term's maximum; the entropy's weight also starts here
    cql_actions: int = 2  # actions from each of the term's three proposals
    cql_rows: int = 32  # rows of a batch that estimate the term
    lagrange_target: float | None = None  # tune a multiplier on the weight, to hold the term at this: tau in [1]
    bc_updates: int = 0  # first updates in which the actor only clones the data, as in the code of [1]
    bc_weight: float = 0.1  # weight of cloning beside Q in the actor's loss [6]; 0 in [1]
    bc_beta: float = 0.5  # weights it by the policy's variance to this power [11], or a narrow policy would only clone
    bc_limit: float = 0.9  # it clips the data's actions to this size, as a tanh needs an infinite input to reach 1
    relative_bc: bool = False  # multiply bc_weight by the mean |Q| [4], so that Q does not outgrow the cloning
    gamma: float = 0.99  # discount factor; the policy looks about 1 / (1 - gamma) steps ahead
    n_step: int = 2  # steps of the data in a target [3]; 1 in [1]
    peng_lambda: float = 0.5  # how far a target trusts the data's next step over the critic [3]
    tau: float = 0.02  # how far each update moves the targets
    actor_lr: float = 2e-3  # the actor's learning rate
    critic_lr: float = 3e-3  # the critics' learning rate
    alpha_lr: float | None = None  # of the entropy's weight and the multiplier; None is 1e-3, or more in a short run
    momentum: float = 0.5  # Adam's beta1. The critics push Q down wherever the actor goes, and at 0.9 both overshoot
    actor_decay: float = 0.0  # AdamW's weight decay, against an actor that learns a small dataset's noise [7]
    anneal_lr: Literal["none", "linear"] = "linear"  # bring the rates to 0 at the budget's end
    target_entropy: float | Literal["narrow"] | None = "narrow"  # narrow is -10 for each action, and None -1
    min_log_std: float = -5.0  # the policy's least log std, as in the code of [1]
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
    compile: bool = False  # compile the update, which pays in a longer run; needs the package and a C++ compiler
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
PRESETS: dict[str, dict] = {
    "quick": {},
    "paper": dict(cql_weight=10.0, cql_temperature=1.0, cql_actions=10, cql_rows=256, bc_weight=0.0, n_step=1,
                  tau=0.005, actor_lr=3e-5, critic_lr=3e-4, alpha_lr=3e-5, momentum=0.9, anneal_lr="none",
                  batch_size=256, hidden_sizes=(256, 256, 256), layer_norm=False, scale_rewards=False, stop_iters=1_000,
                  eval_every=10, center_rewards=False, clip_targets=False, gamma=0.99, min_log_std=-5.0,
                  target_entropy=None),  # the code of [1], with CORL's settings
    "locomotion": dict(cql_weight=0.4, cql_temperature=0.04, bc_weight=0.01, bc_beta=0.0, bc_limit=0.999,
                       relative_bc=True, n_step=5, peng_lambda=0.9, hidden_sizes=(256, 256), critic_sizes=(128, 128),
                       actor_decay=0.1, center_rewards=False, clip_targets=False, target_entropy=None,
                       alpha_lr=1e-3, cql_rows=64, eval_every=10, gamma=0.999),  # at 0.99, a fall costs too little
    "clone": dict(bc_updates=10**15, cql_weight=0.0, cql_rows=1, n_step=1, critic_sizes=(1,),  # the critics go unused
                  cql_temperature=0.12, target_entropy=None, alpha_lr=1e-3, min_log_std=-3.8),  # these set the noise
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
        return mean, log_std.clamp(self.min_log_std, 2)


class TwinCritic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        widths = args.critic_sizes or args.hidden_sizes
        self.twins = nn.ModuleList(mlp(obs_size + action_size, widths, 1, args.layer_norm) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [B, O], [..., B, A] -> [2, ..., B]
        pairs = torch.cat([obs.expand(*action.shape[:-1], -1), action], dim=-1).flatten(end_dim=-2)
        pieces = pairs.split(1024) if pairs.is_cpu else [pairs]  # a CPU is quicker on what fits its cache
        return torch.cat([twin(piece) for twin in self.twins for piece in pieces]).view(2, *action.shape[:-1])


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:  # [..., A] -> that, [...]
    """a = tanh(u), and log pi(a) = log N(u) - sum(log(1 - tanh(u)**2))   ([2], Appendix C)"""
    u = mean + log_std.exp() * noise
    log_normal = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # 1 - tanh(u)**2 itself would round to 0
    return u.tanh(), (log_normal - log_slope).sum(dim=-1)


def log_likelihood(mean: Tensor, log_std: Tensor, action: Tensor, limit: float = 0.999, beta: float = 0.0) -> Tensor:
    """log pi of given actions, less a constant: [B, A] -> [B]. Each dimension is weighted by variance**beta [11]."""
    noise = (action.clamp(-limit, limit).atanh() - mean) / log_std.exp()  # the draw that would have given them
    weight = (2 * beta * log_std.detach()).exp()
    return (weight * (-noise.square() / 2 - log_std)).sum(dim=-1)


class Agent(nn.Module):
    def __init__(self, args: Args, spaces: dict) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces  # the observation size and the action bounds
        obs_size, action_size = spaces["obs_size"], np.size(spaces["low"])
        self.normalize = Normalizer(obs_size, args.normalize_obs)
        self.to_env_units = ActionScale(spaces)
        self.reward_unit = nn.Buffer(torch.ones(()))  # Q = q_offset + reward_unit * what a critic gives
        self.q_offset = nn.Buffer(torch.zeros(()))
        self.q_range = nn.Buffer(torch.tensor([-math.inf, math.inf]), persistent=False)  # what the rewards allow
        named: dict = {None: -action_size, "narrow": -10 * action_size}  # at [2]'s -1, no policy can be on-off
        self.target_entropy: Any = named.get(args.target_entropy, args.target_entropy)

        self.actor = Actor(obs_size, action_size, args)
        self.critic = TwinCritic(obs_size, action_size, args)
        self.target_critic = copy.deepcopy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.cql_temperature)))
        self.log_multiplier = nn.Parameter(torch.zeros(()))
        betas = args.momentum, 0.999
        self.actor_optimizer = torch.optim.AdamW(
            self.actor.parameters(), args.actor_lr, betas, weight_decay=args.actor_decay, fused=True
        )
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.critic_lr, betas, fused=True)
        self.dual_optimizer = torch.optim.Adam([self.log_alpha, self.log_multiplier], alpha_lr(args), fused=True)

    def update(self, batch: Batch, only_clone: bool) -> dict[str, Tensor]:
        """One step each for the critics, the actor and the two multipliers, then the targets. Returns the metrics."""
        args, obs, next_obs = self.args, self.normalize(batch.obs), self.normalize(batch.next_obs)
        alpha, multiplier = self.log_alpha.detach().exp(), self.log_multiplier.detach().exp()
        mean, log_std = self.actor(obs)
        with torch.no_grad():
            next_mean, next_log_std = self.actor(next_obs)
            next_action, _ = tanh_gaussian(next_mean, next_log_std, torch.randn_like(next_mean))
            y = self.target(batch, next_obs, next_action)  # [B]

        # The critics: minimise weight * gap + (Q - y)**2, where gap = soft maximum of Q - Q on the data ([1], Eq. 4).
        q = self.critic(obs, batch.action)  # [2, B]
        rows = slice(args.cql_rows)  # the batch is random, so its first P rows are too
        policies = (mean[rows], log_std[rows]), (next_mean[0, rows], next_log_std[0, rows])
        gap = (self.soft_maximum(obs[rows], policies) - q[:, rows]).mean(dim=1)  # [2]
        critic_loss = (args.cql_weight * multiplier * gap + (q - y).square().mean(dim=1)).sum()
        self.critic_optimizer.zero_grad()
        critic_loss.backward(inputs=list(self.critic.parameters()))
        self.critic_optimizer.step()

        # The actor: maximise Q + alpha * entropy, as in [2]. Cloning maximises log pi of the data's action.
        action, log_prob = tanh_gaussian(mean, log_std, torch.randn_like(mean))
        if only_clone:
            score = log_likelihood(mean, log_std, batch.action)
        else:
            score = self.critic(obs, action).amin(dim=0)
            if args.bc_weight:
                bc_weight = args.bc_weight * (q.detach().abs().mean() if args.relative_bc else 1)
                score = score + bc_weight * log_likelihood(mean, log_std, batch.action, args.bc_limit, args.bc_beta)
        actor_loss = (alpha * log_prob - score).mean()
        self.actor_optimizer.zero_grad()
        actor_loss.backward(inputs=list(self.actor.parameters()))
        self.actor_optimizer.step()

        # alpha rises while the entropy is too low ([2], Eq. 18), and the multiplier while the gap is too large.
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

        soft_update(self.target_critic, self.critic, args.tau)
        metrics = {"actor_loss": actor_loss, "entropy": entropy, "alpha": alpha}
        if args.preset != "clone":
            metrics |= {"qf_loss": critic_loss, "cql_gap": gap.mean(), "cql_multiplier": multiplier}
        return {f"losses/{name}": x.detach() for name, x in metrics.items()}

    def target(self, batch: Batch, next_obs: Tensor, next_action: Tensor) -> Tensor:  # [K, B, O], [K, B, A] -> [B]
        """y = r + gamma * min(Q1', Q2')(s', a'), where a' is the policy's. [1] drops SAC's entropy here."""
        args = self.args
        next_q = self.target_critic(next_obs, next_action).amin(dim=0)  # [K, B]
        if args.clip_targets:  # [9]; otherwise each step of bootstrapping adds to what the gap takes from Q
            low, high = (self.q_range - self.q_offset) / self.reward_unit
            next_q = next_q.clamp(low, high)
        reward = self.centered(batch.reward, batch.terminated) / self.reward_unit
        y = next_q[-1]
        for k in reversed(range(args.n_step)):  # with K > 1, the next step's own y takes a share lambda of Q' [3]
            share = args.peng_lambda * batch.continues[k]
            later = (1 - share) * next_q[k] + share * y
            y = reward[k] + args.gamma * ~batch.terminated[k] * later
        return y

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

    def unscaled_q(self, obs: Tensor, action: Tensor) -> Tensor:  # the lower twin, in the data's unit of reward
        return self.q_offset + self.reward_unit * self.critic(obs, action).amin(dim=0)

    def forward(self, obs: Tensor) -> Tensor:  # the greedy policy, from raw observations to actions in the env's units
        return self.to_env_units(self.actor(self.normalize(obs))[0].tanh())

    @torch.no_grad()
    def predict(self, obs: Any) -> np.ndarray:  # forward in numpy, for flat observations [B, O], one [O], or a table
        obs = by_name(obs, self.args.obs_names, self.args)
        action = self(self.normalize.as_batch(obs)).cpu().numpy()
        return action[0] if np.ndim(obs) == 1 else action

    @torch.no_grad()
    def q_values(self, obs: Any, action: Any) -> np.ndarray:  # in the data's units; one row is broadcast
        args = self.args
        require(args.preset != "clone", "--preset clone learns no Q")
        obs, action = by_name(obs, args.obs_names, args), by_name(action, args.action_names, args)
        states, actions = self.normalize(self.normalize.as_batch(obs)), self.to_env_units.inverse(action)
        values = self.unscaled_q(states, actions.expand(max(len(states), len(actions)), -1)).cpu().numpy()
        return values[0] if np.ndim(obs) == 1 and len(values) == 1 else values


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.lerp_(fast, tau)  # theta' = (1 - tau) * theta' + tau * theta


def learn(args: Args, data: "Dataset", agent: Agent, run: "Run") -> None:
    """Updates on batches of the data. The agent is in eval mode, except during its updates."""
    while not run.is_over():
        lr_factor = {"linear": 1 - run.steps / run.budget, "none": 1.0}[args.anneal_lr]
        scale_rates(lr_factor, agent.actor_optimizer, agent.critic_optimizer, agent.dual_optimizer)
        seed_torch(args.seed, run.steps)  # so that a resume draws what an unbroken run would
        if not agent.training:  # reports and saves leave it in eval mode
            agent.train()
        metrics = agent.update(data.sample(), only_clone=run.steps < args.bc_updates)
        run.steps += 1

        if run.steps % 100 == 0 or run.steps == run.budget:
            require_finite(loss=float(sum(metrics.values())))
            run.log(metrics | {"charts/learning_rate": lr_factor * args.critic_lr})
            run.log({"charts/SPS": run.steps / run.train_seconds()})
        if run.steps % args.updates_per_iter == 0:
            report_q(agent.eval(), data, run)
        if run.steps % (args.eval_every * args.updates_per_iter) == 0:
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable | None = None) -> dict:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    require_within(args, 0, 1, "gamma", "peng_lambda", "bc_beta")
    require_within(args, 1e-9, 1, "tau", "bc_limit")
    require_within(args, 0, 1e38, "cql_weight", "bc_weight")
    require_within(args, 1e-9, 1e9, "cql_temperature", "conservatism")
    require_within(args, -20, 2, "min_log_std")
    require_within(args, 1, 16_384, "hidden_sizes", "critic_sizes", "n_step")
    require_within(args, 1, 1e6, "batch_size", "cql_rows")
    require_within(args, 1, 1e15, "stop_iters", "updates_per_iter")
    if args.eval_only:
        return score_saved_agent(args)
    device = pick_device(args)
    with reproducible(args.seed, args.threads):
        data = Dataset(args, device)
        if args.inspect:
            return data.summary
        args = data.args  # with the data's own env and column names
        seed_torch(args.seed)  # again, as an env may have seeded torch
        agent = Agent(args, data.spaces).to(device).eval()
        set_scales(agent, data.columns["obs"], data.columns["reward"], data.columns["terminated"])
        if args.compile:
            compiling = import_module("reference_rl.compiling")
            compiling.compile_methods(agent, "update", error=BadInput)
            compiling.compile_methods(data, "sample", error=BadInput)
        with Run(args, agent, args.stop_iters * args.updates_per_iter, on_evaluation, dataset=data).opened() as run:
            learn(args, data, agent, run)
    return run.summary()


# ---- Its parts ----


def mlp(in_size: int, widths: tuple[int, ...], out_size: int, layer_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *widths)):
        layers.append(nn.Linear(before, after))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(nn.ReLU(inplace=True))
    return layers.append(nn.Linear(widths[-1], out_size))


def alpha_lr(args: Args) -> float:
    """As given; or else 1e-3, but more if annealing would stop alpha while it is still large, and the policy timid."""
    if args.alpha_lr is not None:
        return args.alpha_lr
    updates = args.stop_iters * args.updates_per_iter if args.anneal_lr == "linear" else math.inf
    return float(np.clip(10 / updates, 1e-3, 1e-2))


def scale_rates(factor: float, *optimizers: torch.optim.Optimizer) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = factor * group.setdefault("initial_lr", group["lr"])


def set_scales(agent: Agent, obs: Tensor, reward: Tensor, terminated: Tensor) -> None:  # [R, O], [R], [R]
    args = agent.args
    agent.normalize.fit(obs)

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
    figures = {"action_distance": float((greedy - action).abs().mean())}
    run.result |= {"q_data": None, "q_policy": None, "diverged": False}
    if agent.args.preset != "clone":
        q = agent.unscaled_q(obs, torch.stack([action, greedy])).mean(dim=1).tolist()
        figures |= {"q_data": q[0], "q_policy": q[1]}
        low, high = agent.q_range.tolist()
        margin = float(agent.reward_unit) + 0.05 * (high - low)
        run.result["diverged"] = q[0] < low - margin or max(q) > high + margin  # off the data, Q is meant to be low
    run.log({f"losses/{name}": x for name, x in figures.items()})
    run.result |= figures


class Normalizer(nn.Module):
    """Standardises by the mean and standard deviation of the data."""

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.std = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def fit(self, x: Tensor) -> None:  # [R, size]
        var, mean = torch.var_mean(x.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        # A feature that varies only in float32's last bits is constant, and dividing by that would blow it up.
        # The test is relative: a fixed epsilon would hide features that come in small units.
        std, size = var.sqrt(), mean.abs()
        self.std.copy_(torch.where(std > 2.5e-7 * size, std, size.clamp(min=1)))

    def forward(self, x: Tensor) -> Tensor:  # clipped, as what was steady in the data may yet jump
        return ((x - self.mean) / self.std).float().clamp(-10, 10) if self.enabled else x

    def as_batch(self, obs: Any) -> Tensor:  # a user's observations [B, size] or [size] -> a tensor [B, size]
        rows = np.array(obs, np.float32, ndmin=2)
        require(rows.shape[1:] == self.mean.shape, "need flat observations, as from gymnasium.spaces.flatten")
        return torch.as_tensor(rows, device=self.mean.device)


def by_name(values: Any, names: tuple[str, ...], args: Args) -> Any:
    """A DataFrame, one of its rows or a dict gives its columns in the order of the names. An array stays as it is."""
    is_one_column = str(getattr(values, "name", "")) in names  # a Series that is a column, and not a row
    if names and hasattr(values, "keys") and not is_one_column:
        columns = {str(key).strip().lower(): x for key, x in values.items()}
        require(all(name.lower() in columns for name in names), f"need the columns {names}")
        values = np.stack([values[name] if name in values else columns[name.lower()] for name in names], axis=-1)
    numbers, missing = np.asarray(values, np.float32), np.float32(json.loads(args.columns).get("missing", []))
    require(np.isfinite(numbers).all(), "an observation or action is NaN or infinite")
    require(not np.isin(numbers, missing).any(), "an observation or action is a number that stands for no reading")
    return values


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


# ---- Data ----

ARRAYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")  # D4RL's names
READERS: Any = find_spec("reference_rl") and import_module("reference_rl.datasets")  # None in a lone copy


class Dataset:
    """The transitions in their episodes' order, with actions in [-1, 1]. `args` is a copy that the data fills in."""

    def __init__(self, args: Args, device: Any = "cpu") -> None:
        self.args = args = copy.copy(args)
        played = None if args.dataset else record_random_play(args)
        if READERS:  # they know many formats, and find what would teach the wrong thing: see docs/datasets.md
            found = READERS.prepare(args, played, make_env, holds_run(args.resume), BadInput)
        else:
            found = prepare(args, played or read_npz(args))
        self.spaces, self.summary, self.accepts = found["spaces"], found["summary"], found.get("accepts")

        obs, action, reward, next_obs, terminated, truncated = (found[name] for name in ARRAYS)
        leads_to_next_row = (next_obs[:-1] == obs[1:]).all(axis=1)  # False where a step is missing
        continues = np.append(leads_to_next_row, False) & (terminated == 0) & (truncated == 0)
        columns = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        columns |= {"terminated": terminated != 0, "continues": continues}
        self.columns = {name: torch.as_tensor(x, device=device) for name, x in columns.items()}
        self.digest = [hashlib.sha256(np.ascontiguousarray(x).data).hexdigest() for x in columns.values()]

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

    def state_dict(self) -> dict:  # files are only recognised; another machine may not repeat random play
        return {"digest": self.digest, "is_exact": True} if self.args.dataset else self.columns

    def load_state_dict(self, state: dict) -> None:
        if not self.args.dataset:
            self.columns = {name: state[name].to(x.device) for name, x in self.columns.items()}
        elif not (self.accepts and self.accepts(state)):  # the readers know how earlier releases read the same files
            problem = "the checkpoint does not fit the dataset: give the run's own, or use migrate --accept-dataset"
            require(state.get("digest") == self.digest, problem)


def record_random_play(args: Args) -> dict:
    require(args.action_units == "auto", "--action-units describes a --dataset")
    args.env_id = args.env_id or "Pendulum-v1"
    say(f"no --dataset: recording {args.random_steps:,} steps of random play on {args.env_id}")
    steps = []
    with make_env(args) as env:
        env.action_space.seed(args.seed + 1)  # not the env's seed, or both would draw the same numbers
        obs, _ = env.reset(seed=args.seed)
        for _ in range(args.random_steps):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action.copy())
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs = env.reset()[0] if terminated or truncated else next_obs
    return {name: np.array([step[i] for step in steps]) for i, name in enumerate(ARRAYS)}


def read_npz(args: Args) -> dict:
    path, *others = np.ravel(args.dataset)
    is_plain = os.path.isfile(path) and path.endswith(".npz") and not others and args.columns == "{}"
    require(is_plain, f"{path} must be one .npz file of the six arrays, as python -m reference_rl.convert writes")
    args.dataset = (os.path.abspath(path),)  # so that the run resumes from any folder
    return dict(np.load(path))  # which unpickles nothing


def prepare(args: Args, arrays: dict) -> dict:
    """For a lone copy: checks the shapes, values and bounds, and scales the actions. The rest is taken on trust."""
    spaces: dict
    if args.env_id:
        with make_env(args) as env:
            spaces = env.spaces
    else:
        bounds = args.action_low or arrays.get("action_low", ()), args.action_high or arrays.get("action_high", ())
        require(all(map(len, bounds)), "give --env-id, or --action-low and --action-high")
        low, high = (np.full(arrays["actions"][0].size, side).tolist() for side in bounds)
        spaces = {"obs_size": arrays["observations"][0].size, "low": low, "high": high, "dtype": "float32"}
    low, high = np.ravel(spaces["low"]), np.ravel(spaces["high"])

    rows = len(arrays["rewards"])
    shapes = (rows, spaces["obs_size"]), (rows, len(low)), rows, (rows, spaces["obs_size"]), rows, rows
    for name, shape in zip(ARRAYS, shapes, strict=True):
        x = arrays[name].astype(np.float32)
        require(len(x) == rows and np.isfinite(x).all(), f"{name} needs {rows} rows of finite numbers")
        arrays[name] = x.reshape(shape)  # which fails for rows of another size

    action = arrays["actions"]
    units = arrays.get("action_units") if args.action_units == "auto" else args.action_units
    require(units != "unknown", "the file's actions are in unknown units: give --action-units")
    if units != "normalized":
        action -= (low + high) / 2
        action /= np.where(high > low, (high - low) / 2, 1)
    limit = 10 if units == "normalized" else 2  # PPO records its normalised Gaussian samples unclipped
    require((low <= high).all() and np.abs(action).max() <= limit, f"the actions do not fit the bounds {low} to {high}")
    return arrays | {"actions": action.clip(-1, 1), "spaces": spaces, "summary": {"transitions": rows}}


# ---- Environments and evaluation ----


def make_env(args: Any, **options: Any) -> Any:
    if ":" in args.env_id and os.getcwd() not in sys.path:  # module:Id may name a file in the current folder
        sys.path.append(os.getcwd())
    require(args.env_kwargs.lstrip().startswith("{"), "--env-kwargs must be a JSON object")
    try:
        options = {"max_episode_steps": args.max_episode_steps} | json.loads(args.env_kwargs) | options
        env = gym.make(args.env_id, **options)
    except (gym.error.Error, ModuleNotFoundError, json.JSONDecodeError) as error:
        raise BadInput(f"check --env-id (Id, or module:Id) and --env-kwargs (a JSON object): {error}") from error
    # Your wrappers go here. They apply to evaluation and to the random play, but not to a dataset from a file.
    require(not env.has_wrapper_attr("update_running_mean"), "drop the Normalize wrappers: the agent scales both")
    flat: Any = gym.wrappers.TransformObservation(env, partial(flatten, env.observation_space), None)
    flat.spaces = describe_obs(env.observation_space) | describe_actions(env.action_space)  # all that an agent needs
    return flat


def describe_obs(space: gym.Space) -> dict:
    keys = re.findall(r"'([^']*)': ", str(space))  # of any Dict in it, in the features' order
    return {"obs_size": int(gym.spaces.flatdim(space)), "obs_keys": keys}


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


def evaluate(agent: Agent, args: Args, video: Any = None) -> dict[str, float]:
    """Plays greedy episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes, budget = [], args.stop_iters * args.updates_per_iter
    with reproducible(1000, args.threads), make_eval_env(args, agent.spaces, video) as env:
        max_steps = getattr(env.spec, "max_episode_steps", None) or np.clip(budget, 15_000, 100_000)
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
    return {name: float(np.mean([episode[name] for episode in episodes])) for name in episodes[0]}


def make_eval_env(args: Args, spaces: dict, video: Any) -> Any:
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    if READERS and args.eval_only:  # a run that had no env may be scored in any whose bounds hold its own
        env = READERS.fitted_env(env, spaces, args, BadInput)
    require_fit(spaces, env.spaces)
    return gym.wrappers.RecordVideo(env, video, lambda episode: episode == 0, video_length=3000) if video else env


def require_fit(saved: dict, found: dict) -> None:
    require(saved.items() <= found.items(), f"the agent does not fit the env: it has {saved}, and the env {found}")


# ---- What the runs need to know about this script ----

ALGORITHM = "cql"
TEST_REWARD = -300.0  # the bar of --as-test
STOP_MEASURE = "eval_return"  # the result that --stop-reward looks at
# Any other setting, a new one too, stays as the run began. The dataset may move, since its digest is what counts.
FREE_ON_RESUME = {
    "stop_iters", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only", "dataset", "cuda", "compile",
    "threads", "run_dir", "resume", "checkpoint_seconds", "capture_video", "track", "wandb_project_name",
    "wandb_entity",
}  # fmt: skip


@torch.no_grad()
def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    obs = agent.normalize.as_batch(np.sin(np.arange(4 * agent.spaces["obs_size"])).reshape(4, -1))
    action = agent(obs).cpu().numpy()
    q = agent.unscaled_q(agent.normalize(obs), agent.to_env_units.inverse(action))
    return np.append(action, q.cpu().numpy()).tolist()


def conventions(agent: Agent) -> dict:
    """What the weights take for granted, and their shapes do not show. None is unknown."""
    names = "normalize_obs", "center_rewards", "conservatism"
    features = list(agent.args.obs_names) or agent.spaces.get("obs_keys")
    return {name: getattr(agent.args, name) for name in names} | {"features": features or None}


def upgrade_checkpoint(saved: dict) -> None:
    """Gives a run the settings that came after it, at the values with which it trained, and today's buffers."""
    later_flags = {"conservatism": 1.0, "center_rewards": False, "clip_targets": False, "min_log_std": -5.0}
    saved["args"] = later_flags | {"bc_beta": 0.0, "bc_limit": 0.999} | saved["args"]
    weights = saved["parts"]["agent"]
    weights.setdefault("q_offset", torch.zeros(()))
    for name in ("normalize.count", "normalize.var"):
        weights.pop(name, None)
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
