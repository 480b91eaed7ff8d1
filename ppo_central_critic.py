# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "numpy>=2.0", "gymnasium>=1.3", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "filelock>=3.13",
# ]
# ///
"""Multi-agent PPO with a centralised critic.

Each agent acts on its own observation alone. Its critic, which only training needs, also sees what the other agents
observed and did. The luck that they bring is thereby taken out of the advantage, which leaves the agent's own share.
`Learner.critic_input`, `Agent.learn` and `learn` are the algorithm.

    python ppo_central_critic.py
    python ppo_central_critic.py --env-id mpe2.simple_spread_v4 --preset mpe --share-parameters

[1] Schulman et al. 2017, PPO, https://arxiv.org/abs/1707.06347
[2] Engstrom et al. 2020, the additions in its authors' code, https://arxiv.org/abs/2005.12729
[3] Andrychowicz et al. 2020, a study of such choices, https://arxiv.org/abs/2006.05990
[4] Yu et al. 2022, MAPPO, https://arxiv.org/abs/2103.01955
[5] Lowe et al. 2017, MADDPG, https://arxiv.org/abs/1706.02275

Shapes: T rollout steps, N envs, B batch, O an agent's observation, A its action dimensions, K choices in a discrete
dimension, J all agents' views joined. Lists hold an entry for each agent, in the order of their names.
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
from dataclasses import dataclass, fields
from datetime import datetime
from fractions import Fraction
from functools import cache, partial
from importlib import import_module
from importlib.machinery import PathFinder
from itertools import accumulate, pairwise
from pathlib import Path
from types import ModuleType, NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.utils.checkpoint import checkpoint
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
    """Train several agents with PPO on a PettingZoo parallel env."""

    preset: Literal["quick", "paper", "mpe"] = "quick"  # a set of defaults; typed flags still win
    critic: Literal["central", "local"] = "central"  # local sees only the agent's observation: independent PPO
    critic_actions: bool = True  # a central critic sees the others' actions too, as in [5] and RLlib's example
    share_parameters: bool = False  # one policy and one critic for all agents, told which agent they serve [4]
    learning_rate: float = 3e-3  # Adam's learning rate
    anneal_lr: Literal["none", "linear"] = "none"  # bring the rate to 0 at the budget's end
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 trusts the critic after one step, 1 sums the real rewards
    clip_coef: float = 0.2  # how far the probability ratio may leave 1 and still gain
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss, which has no factor 1/2
    num_steps: int = 50  # steps of each env in a rollout
    update_epochs: int = 4  # passes over a rollout
    num_minibatches: int = 2  # updates in a pass
    target_kl: float | None = None  # end an iteration's updates once the policy has moved this far
    max_grad_norm: float | None = 0.5  # the gradient is clipped to this norm [2]
    normalize_obs: bool = True  # standardise observations by running statistics [2]
    normalize_returns: bool = True  # the critic learns returns that are standardised likewise [3]
    norm_adv: bool = True  # standardise a rollout's advantages [3]
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of both networks
    activation: Literal["tanh", "relu", "linear"] = "tanh"  # of the hidden layers

    env_id: str = "TwoStepGame"  # or a module that has parallel_env, module:callable, or an id of PettingZoo's
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    num_envs: int = 40  # envs stepped side by side
    total_timesteps: Annotated[int, tyro.conf.arg(aliases=["--stop-timesteps"])] = 60_000  # env steps, all envs added
    stop_iters: int | None = None  # a second limit, in iterations
    stop_reward: float | None = None  # stop once the latest training episodes reach this mean team return
    as_test: bool = False  # exit 1 unless --stop-reward (7.99 if not given) is reached
    eval_every: int = 10  # iterations between evaluations
    eval_sampled: bool = False  # evaluate with sampled actions, not greedy ones

    eval_episodes: int = 10  # episodes in an evaluation; with 0, no env is opened for it
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one
    compile: bool = False  # compile the update, which pays in a run of over a minute or two; needs a C++ compiler
    threads: int = 1  # torch threads
    exp_name: str = Path(globals().get("__file__", "ppo_central_critic")).stem  # part of the run folder's name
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
    "paper": dict(critic_actions=False, share_parameters=True, learning_rate=7e-4, num_envs=128, num_steps=25,
                  update_epochs=10, num_minibatches=1, max_grad_norm=10.0),  # [4] on simple_spread
    "mpe": dict(hidden_sizes=(128, 128), activation="relu", learning_rate=1.5e-3, anneal_lr="linear", gamma=0.9,
                gae_lambda=0.8, num_steps=25, update_epochs=5, total_timesteps=1_000_000, eval_every=100),
}
# fmt: on


# ---- The algorithm ----


class Rollout(NamedTuple):  # what one agent went through
    obs: Tensor  # [T, N, O]
    action: Tensor  # [T, N, A]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, O]; at an episode's end, its true last observation
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]
    acted: Tensor  # [T, N]; False where the agent was absent, so that there is no transition
    acts_next: Tensor  # [T, N]; whether it acts in the next step, or would but for the episode's time limit


class Batch(NamedTuple):
    obs: Tensor  # [B, O], as from own_view
    step: Tensor  # [B], the row of the joined views; they are kept once, as a copy for each agent would fill the memory
    place: Tensor  # [B], the column at which the agent's own view starts in them
    action: Tensor  # [B, A]
    log_prob: Tensor  # [B], under the policy that played
    advantage: Tensor  # [B]
    returns: Tensor  # [B], the critic's target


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


class Learner(nn.Module):
    """A policy and its critic. Each agent has one of its own, or all have the same one."""

    def __init__(self, args: Args, space: dict[str, Any], identity_size: int, others_size: int) -> None:
        super().__init__()
        self.args = args
        self.normalize = Normalizer(space["obs_size"], args.normalize_obs)
        self.return_stats = Normalizer(1, args.normalize_returns)
        self.return_stats.var.zero_()  # Deviation: V is 0 until a return is seen; any other guess assumes a unit
        self.policy = make_policy(space)
        self.others_size = others_size
        size, width = space["obs_size"] + identity_size, args.hidden_sizes[-1]
        self.actor = hidden_layers(size, args).append(linear(width, self.policy.size, gain=0.01))  # no preference [3]
        self.critic = hidden_layers(size + others_size, args).append(linear(width, 1, gain=1.0))
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)

    def public_view(self, obs: Tensor, env_action: Tensor, present: Tensor) -> Tensor:  # [B, O], [B, ...], [B]
        """What the other agents' critics see of this agent: 1, its observation and its action; or zeros if absent."""
        if self.args.critic == "local":
            return obs.new_zeros(len(obs), 0)
        action = self.policy.features(env_action)
        if not self.args.critic_actions:
            action = torch.zeros_like(action)
        return present[:, None] * torch.cat([present[:, None], self.normalize(obs), action], dim=-1)

    def critic_input(self, obs: Tensor, views: Tensor, place: Tensor) -> Tensor:  # [B, O], [B, J], [B]
        """x_i = (o_i, and o_j and a_j for each other agent j): the joined views, with the agent's own cut out.

        Its own action a_i must stay out. A baseline that does not depend on it leaves the policy gradient unbiased;
        one that saw it would learn Q, and cancel the very advantage that the policy learns from.
        """
        own_size = views.shape[1] - self.others_size
        before, after = views[:, : self.others_size], views[:, own_size:]  # of views A B C, for B: A B, and B C
        columns = torch.arange(self.others_size, device=obs.device)
        return torch.cat([obs, torch.where(columns < place[:, None], before, after)], dim=-1)  # which gives A C

    def value(self, obs: Tensor, views: Tensor, place: Tensor) -> Tensor:  # V_i(x_i) in the env's units, [B]
        return self.return_stats.inverse(self.critic(self.critic_input(obs, views, place)).squeeze(-1))

    def learn(self, batch: Batch, views: Tensor) -> dict[str, Tensor]:
        """Trains for several epochs. Returns the mean metrics."""
        self.return_stats.observe(batch.returns[:, None])
        advantage = standardized(batch.advantage) if self.args.norm_adv else batch.advantage
        batch = batch._replace(advantage=advantage, returns=self.return_stats(batch.returns, limit=math.inf))
        history = []
        self.train()
        for rows in minibatches(len(advantage), self.args, advantage.device):
            history.append(self.update(Batch(*(column.index_select(0, rows) for column in batch)), views))
            if self.args.target_kl is not None and history[-1]["losses/approx_kl"] > self.args.target_kl:
                break
        self.eval()
        self.optimizer.zero_grad()  # frees memory for the next learner
        return mean_metrics(history)

    def update(self, batch: Batch, views: Tensor) -> dict[str, Tensor]:
        """One step on L = L_clip + c1 * (V - returns)**2 - c2 * entropy   ([1], Eq. 9, negated)"""
        args = self.args
        # L_clip = -mean(min(r * A, clip(r, 1 - c, 1 + c) * A)), where r = pi(a|s) / pi_old(a|s)   ([1], Eq. 7)
        log_prob, entropy = self.policy.log_prob_and_entropy(self.actor(batch.obs), batch.action)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(ratio * batch.advantage, clipped * batch.advantage).mean()
        value_loss = nn.functional.mse_loss(critic_in_pieces(self, batch, views), batch.returns)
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


class Agent(nn.Module):
    """The whole team."""

    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces  # by name: each agent's observation size and actions
        own = list(spaces.values())
        sizes = [1 + space["obs_size"] + make_policy(space).size for space in own]  # of the public views
        if args.critic == "local":
            sizes = [0] * len(own)
        self.places = nn.Buffer(torch.tensor([0, *accumulate(sizes)]), persistent=False)  # where each view starts
        self.identity = nn.Buffer(torch.eye(len(own)), persistent=False)
        if args.share_parameters:
            require(all(space == own[0] for space in own), "--share-parameters needs equal spaces: drop it, or pad")
            shared = Learner(args, own[0], identity_size=len(own), others_size=sum(sizes) - sizes[0])
            learners = [shared] * len(own)
        else:
            learners = [Learner(args, space, 0, sum(sizes) - size) for space, size in zip(own, sizes, strict=True)]
        self.learner_of = learners  # for each agent
        self.learners: Any = nn.ModuleList(learners[:1] if args.share_parameters else learners)

    def own_view(self, i: int, obs: Tensor) -> Tensor:  # [B, O]: standardised, and with shared parameters, whose it is
        own = self.learner_of[i].normalize(obs)
        return torch.cat([own, self.identity[i].expand(own.shape[0], -1)], -1) if self.args.share_parameters else own

    def act(self, i: int, obs: Tensor, sample: bool = True) -> tuple[Tensor, Tensor]:
        """Agent i's actions, as the policy gives them and in the env's units."""
        policy, output = self.learner_of[i].policy, self.learner_of[i].actor(self.own_view(i, obs))
        action = policy.sample(output) if sample else policy.greedy(output)
        return action, policy.to_env_units(action)

    @torch.no_grad()
    def act_together(self, obs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """act for each agent, on its own columns of obs [N, all O]."""
        sizes = [space["obs_size"] for space in self.spaces.values()]
        pairs = [self.act(i, own) for i, own in enumerate(obs.split(sizes, dim=1))]
        return [action for action, _ in pairs], [env_action for _, env_action in pairs]

    def learn(self, rollouts: list[Rollout], fade: float) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Gives each agent advantages from its own critic and its own rewards, and trains the learners on them.

        Returns the mean metrics, and each agent's explained variance.
        """
        present = [i for i, rollout in enumerate(rollouts) if rollout.acted.any()]
        with torch.no_grad():
            views, next_views = self.joined_views(rollouts)
            batches = {i: self.batch(i, rollouts[i], views, next_views) for i in present}
        names = list(self.spaces)
        explained = {names[i]: explained_variance(x.returns - x.advantage, x.returns) for i, x in batches.items()}

        if self.args.share_parameters:  # the one learner gets all the agents' rows
            batches = {0: Batch(*(torch.cat(column) for column in zip(*batches.values(), strict=True)))}
        history = [self.learner_of[i].learn(batch, views) for i, batch in batches.items()]
        # Only now, as new statistics change the policy. Deviation: so they move less as the rate fades.
        for i in present:
            self.learner_of[i].normalize.observe(rollouts[i].obs[rollouts[i].acted], fade)
        return mean_metrics(history), explained

    def joined_views(self, rollouts: list[Rollout]) -> tuple[Tensor, Tensor]:
        """All agents' public views side by side, [T * N, J]: at each step, and after it with sampled actions."""
        views, next_views = [], []
        for i, (learner, rollout) in enumerate(zip(self.learner_of, rollouts, strict=True)):
            own = Rollout(*(column.flatten(0, 1) for column in rollout))  # [T * N, ...]
            _, next_action = self.act(i, own.next_obs)
            views.append(learner.public_view(own.obs, learner.policy.to_env_units(own.action), own.acted))
            next_views.append(learner.public_view(own.next_obs, next_action, own.acts_next))
        return torch.cat(views, dim=-1), torch.cat(next_views, dim=-1)

    def batch(self, i: int, rollout: Rollout, views: Tensor, next_views: Tensor) -> Batch:
        learner, place = self.learner_of[i], self.places[i].expand(len(views))
        obs, next_obs = self.own_view(i, rollout.obs.flatten(0, 1)), self.own_view(i, rollout.next_obs.flatten(0, 1))
        value = learner.value(obs, views, place).view_as(rollout.reward)  # [T, N]
        # V(s_t+1) needs the others' next actions. Within an episode they were played, and the next row has that value.
        # At a time limit and at the rollout's end none were, so their policies' samples stand in, as in [5], Eq. 6.
        next_value = learner.value(next_obs, next_views, place).view_as(rollout.reward)
        next_value[:-1] = torch.where(rollout.truncated[:-1], next_value[:-1], value[1:])
        advantage = gae(rollout, value, next_value, self.args.gamma, self.args.gae_lambda).flatten()
        action, step = rollout.action.flatten(0, 1), torch.arange(len(obs), device=obs.device)
        log_prob, _ = learner.policy.log_prob_and_entropy(learner.actor(obs), action)
        batch = Batch(obs, step, place, action, log_prob, advantage, value.flatten() + advantage)
        return Batch(*(column[rollout.acted.flatten()] for column in batch))

    def forward(self, obs: dict[Any, Tensor], sample: bool = False) -> dict[Any, Tensor]:  # raw -> in the env's units
        return {name: self.act(index_of(name, self), x, sample)[1] for name, x in obs.items()}

    @torch.no_grad()
    def predict(self, obs: dict[Any, Any], sample: bool = False) -> dict[Any, np.ndarray]:  # each [B, O], or one [O]
        actions = {}
        for name, own in obs.items():
            i = index_of(name, self)
            action = self.act(i, self.learner_of[i].normalize.as_batch(own), sample)[1].cpu().numpy()
            actions[name] = action[0] if np.ndim(own) == 1 else action
        return actions

    def values(self, obs: dict[Any, Any], actions: dict[Any, Any]) -> dict[Any, np.ndarray]:  # V in numpy, by name
        return values_by_name(self, obs, actions)


def learn(args: Args, envs: "TeamEnvs", agent: Agent, run: "Run") -> None:
    """[1], Algorithm 1, for a team. The agents are in eval mode, except during their updates."""
    device = agent.places.device
    rollout_size, iterations = plan_iterations(args)
    iteration = run.result.setdefault("iterations", 0)  # a checkpoint holds run.result, but not these local variables
    run.result.setdefault("train_return", None)
    run.steps = iteration * rollout_size  # a rollout that an error broke off is played again, whole
    episodes = Episodes(args.num_envs, list(agent.spaces))

    obs, acts, infos = envs.reset(seed=mixed_seed(args.seed, run.steps))  # infos[n][name] is an agent's info in env n
    while not run.is_over():
        # Play: each agent samples from its own observation. obs is [N, all O]; reward and the flags are [N, agents].
        steps = []
        for _ in range(args.num_steps):
            seed_torch(args.seed, run.steps)
            require_finite(f"at step {run.steps}", observation=obs)
            actions, env_actions = agent.act_together(torch.as_tensor(obs, device=device))
            next_obs, reward, terminated, truncated, infos = envs.step([x.cpu().numpy() for x in env_actions])
            require_finite(f"at step {run.steps + args.num_envs}", observation=next_obs, reward=reward)
            steps.append((obs, actions, reward, next_obs, terminated, truncated, acts))
            run.steps += args.num_envs

            ended = (terminated | truncated).all(axis=1)  # [N]; an absent agent counts as terminated
            episodes.add(reward, ended)
            obs, acts, _ = envs.reset(only=ended)  # obs is every env's, reset or not

        # Learn.
        seed_torch(args.seed, run.steps, iteration)
        fade = 1 - iteration / iterations if args.anneal_lr == "linear" else 1.0
        fade_rates(fade, *(learner.optimizer for learner in agent.learners))
        metrics, explained = agent.learn(as_rollouts(steps, envs.obs_sizes, device), fade)
        require_finite(f"at step {run.steps}", loss=float(metrics["losses/policy_loss"] + metrics["losses/value_loss"]))
        iteration += 1
        run.result["iterations"] = iteration

        rate = agent.learner_of[0].optimizer.param_groups[0]["lr"]
        run.log(metrics | {"charts/learning_rate": rate, "charts/SPS": run.steps / run.train_seconds()})
        report_explained_variance(explained, run)
        episodes.report(run)
        if iteration % args.eval_every == 0:
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable[[int, float], Any] | None = None) -> dict[str, Any]:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    args = checked(args)
    if args.eval_only:
        return score_saved_agent(load(run_folder(args)), args)
    rollout_size, iterations = plan_iterations(args)
    with torch_settings(args), seeded(args.seed), closing(TeamEnvs(args)) as envs:
        require_memory(2 * rollout_size * sum(envs.obs_sizes), "--num-steps")
        device = pick_device(args)
        seed_all(args.seed)  # again, as an env's constructor may have seeded torch
        agent = Agent(args, envs.spaces).to(device).eval()
        if args.init_from and not args.resume:
            copy_weights(args.init_from, agent)
        with open_run(args, agent, {}, iterations * rollout_size, on_evaluation) as run:
            if args.compile:
                compile_updates("update", *agent.learners)
                agent.act_together = one_graph(agent.act_together)  # type: ignore[method-assign]
            learn(args, envs, agent, run)
            result = run.finish()
    warn_if_greedy_is_stuck(result, args)
    return result


# ---- Its parts ----


MAX_INPUTS = 2**22  # numbers that a critic takes in at once


def critic_in_pieces(learner: Learner, batch: Batch, views: Tensor) -> Tensor:
    """The critic's output [B]. Inputs grow with the team, so large ones are made in pieces, and again for backward."""

    def output(obs: Tensor, step: Tensor, place: Tensor) -> Tensor:
        return learner.critic(learner.critic_input(obs, views.index_select(0, step), place)).squeeze(-1)

    if len(batch.obs) * views.shape[1] <= MAX_INPUTS:
        return output(batch.obs, batch.step, batch.place)
    size = MAX_INPUTS // views.shape[1] + 1
    pieces = zip(batch.obs.split(size), batch.step.split(size), batch.place.split(size), strict=True)
    return torch.cat([checkpoint(output, *piece, use_reentrant=False) for piece in pieces])


@torch.no_grad()
def values_by_name(team: Agent, obs: dict[Any, Any], actions: dict[Any, Any]) -> dict[Any, np.ndarray]:
    """V [B] in reward units, for actions in the env's units. Agents that are left out count as absent."""
    names = {index_of(name, team): name for name in obs}
    rows = {i: team.learner_of[i].normalize.as_batch(obs[name]) for i, name in names.items()}
    present = torch.ones(len(rows[min(names)]), device=team.places.device)
    views = present.new_zeros(len(present), int(team.places[-1]))
    for i, name in names.items():
        action = torch.as_tensor(np.array(actions[name]), device=present.device)
        views[:, team.places[i] : team.places[i + 1]] = team.learner_of[i].public_view(rows[i], action, present)
    values = {}
    for i, name in names.items():
        value = team.learner_of[i].value(team.own_view(i, rows[i]), views, team.places[i : i + 1]).cpu().numpy()
        values[name] = value[0] if np.ndim(obs[name]) == 1 else value
    return values


def index_of(name: Any, team: Agent) -> int:
    if str(name) not in team.spaces:
        raise BadInput(f"there is no agent {name}: the agents are {list(team.spaces)}")
    return list(team.spaces).index(str(name))


def as_rollouts(steps: list[Any], obs_sizes: list[int], device: torch.device) -> list[Rollout]:
    """The team's T steps, as a rollout for each agent. Arrays become tensors only now, which is quicker."""

    def stacked(column: Any) -> Tensor:
        return torch.as_tensor(np.array(column), device=device)

    obs, actions, reward, next_obs, terminated, truncated, acted = zip(*steps, strict=True)
    stays = ~(stacked(terminated) | stacked(truncated))  # [T, N, agents]
    hit_limit = stacked(truncated) & ~stays.any(dim=-1, keepdim=True)  # and with it, the whole episode did
    by_agent = zip(
        stacked(obs).split(obs_sizes, dim=-1),
        [torch.stack(own) for own in zip(*actions, strict=True)],
        stacked(reward).float().unbind(dim=-1),
        stacked(next_obs).split(obs_sizes, dim=-1),
        stacked(terminated).unbind(dim=-1),
        stacked(truncated).unbind(dim=-1),
        stacked(acted).unbind(dim=-1),
        (stays | hit_limit).unbind(dim=-1),
        strict=True,
    )
    return [Rollout(*columns) for columns in by_agent]


def report_explained_variance(explained: dict[str, Tensor], run: "Run") -> None:
    by_agent = {name: float(x) for name, x in explained.items()}
    mean = sum(by_agent.values()) / len(by_agent)
    run.result |= {"explained_variance": mean, "agent_explained_variances": by_agent}
    run.log({"losses/explained_variance": mean})
    run.log({f"agents/{name}/explained_variance": x for name, x in by_agent.items()})


class Episodes:
    """Adds up the returns and lengths of N envs' episodes."""

    def __init__(self, num_envs: int, names: list[str]) -> None:
        self.names = names
        self.returns, self.lengths = np.zeros((num_envs, len(names))), np.zeros(num_envs)  # of those under way
        self.ended_returns: list[np.ndarray] = []  # since the last report
        self.ended_lengths: list[float] = []
        self.sums, self.counts = np.zeros(num_envs), np.zeros(num_envs)  # of team returns, since the last fair_return

    def add(self, reward: np.ndarray, ended: np.ndarray) -> None:  # [N, agents], [N]
        self.returns += reward
        self.lengths += 1
        self.ended_returns.extend(self.returns[ended])
        self.ended_lengths.extend(self.lengths[ended])
        self.sums[ended] += self.returns[ended].sum(axis=1)
        self.counts += ended
        self.returns[ended] = self.lengths[ended] = 0

    def report(self, run: "Run") -> None:
        if self.ended_returns:
            returns = np.mean(self.ended_returns, axis=0)
            run.result["train_return"] = float(returns.sum())
            run.log({"charts/episodic_return": returns.sum(), "charts/episodic_length": np.mean(self.ended_lengths)})
            run.log({f"agents/{name}/episodic_return": x for name, x in zip(self.names, returns, strict=True)})
            self.ended_returns, self.ended_lengths = [], []
        # The first episodes to end are the quickest, and no fair sample. So wait for every env, and weigh them alike.
        if self.counts.all():
            run.result["fair_return"] = float(np.mean(self.sums / self.counts))
            self.sums[:] = self.counts[:] = 0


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


def fade_rates(fade: float, *optimizers: torch.optim.Optimizer) -> None:
    """Sets each learning rate to fade times its unfaded value, and so keeps the changes of any scheduler of yours."""
    fade = max(fade, 1e-30)  # a factor of 0 could not be taken off again
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] *= fade / group.get("fade", 1.0)  # takes the last factor off, and puts this one on
            group["fade"] = fade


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


def make_policy(space: dict[str, Any]) -> "Categorical | Gaussian":
    return Categorical(space) if "counts" in space else Gaussian(space)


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

    def features(self, env_action: Tensor) -> Tensor:  # -> [B, A * K], one-hot
        choice = env_action.reshape(-1, len(self.padding)) - self.start.flatten()
        return nn.functional.one_hot(choice.long(), self.padding.shape[1]).flatten(1).float()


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

    def features(self, env_action: Tensor) -> Tensor:  # -> [B, A], as the env got it, but in the policy's units
        return ((env_action.reshape(-1, self.size) - self.center.flatten()) / self.radius.flatten()).float()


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


class TwoStepGame:
    """The two-step game of QMIX (https://arxiv.org/abs/1803.11485), with PettingZoo's parallel interface.

    Agent 0's first action picks a branch. A pays 7 whatever is done. B pays 8, but only if both agents then pick 1.
    """

    START, A, B = range(3)
    TEAM_REWARD = (((0, 0), (0, 0)), ((7, 7), (7, 7)), ((0, 1), (1, 8)))  # by state, then by each agent's action

    def __init__(self) -> None:
        self.metadata = {"name": "TwoStepGame", "render_modes": []}
        self.possible_agents, self.unwrapped = ["agent_0", "agent_1"], self
        self.observation_spaces: dict[str, gym.Space] = {name: gym.spaces.Discrete(6) for name in self.possible_agents}
        self.action_spaces: dict[str, gym.Space] = {name: gym.spaces.Discrete(2) for name in self.possible_agents}
        self.observation_space, self.action_space = self.observation_spaces.get, self.action_spaces.get

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents, self.position = list(self.possible_agents), self.START
        return self.observe(), {name: {} for name in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        reward = self.TEAM_REWARD[self.position][actions["agent_0"]][actions["agent_1"]] / 2
        terminated = self.position != self.START
        if terminated:
            self.agents = []
        else:
            self.position = self.B if actions["agent_0"] else self.A
        names = self.possible_agents
        rewards, terminations = dict.fromkeys(names, reward), dict.fromkeys(names, terminated)
        return self.observe(), rewards, terminations, dict.fromkeys(names, False), {name: {} for name in names}

    def observe(self) -> dict[str, int]:
        return {"agent_0": self.position, "agent_1": self.position + 3}


def make_env(args: Args, **options: Any) -> "TeamEnv":
    env = parallel_make(args.env_id, json.loads(args.env_kwargs) | options)
    # Your wrappers go here. Training and evaluation each get new ones, so they must learn nothing from what they see.
    return TeamEnv(env)


def evaluate(agent: Agent, args: Args, video: Path | None = None) -> dict[str, Any]:
    """Plays episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes, agent_returns = [], []
    max_steps = np.clip(args.total_timesteps, 15_000, 100_000)  # for an env that never ends: about as many as training
    with seeded(1000), open_eval_env(args, agent.spaces, video) as env:
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1000 + episode)  # info[name] is an agent's info
            totals, steps, ended = np.zeros(len(agent.spaces)), 0, False
            while not ended and steps < max_steps:
                obs, reward, terminated, truncated, info = env.step(agent.predict(obs, args.eval_sampled))
                require_finite("in evaluation", observation=np.concatenate([[], *obs.values()]), reward=reward)
                totals += np.asarray(reward)
                steps += 1
                ended = np.logical_or(terminated, truncated).all()
            # Add any figure here. "eval_success", read from info, joins the result, and logs eval/episodic_success.
            episodes.append({"eval_return": totals.sum()})
            agent_returns.append(totals)
            if not ended:
                say(f"warning: the env has no time limit, so evaluation was cut at {steps:,} steps of one episode")
                break
    figures = {name: float(np.mean([episode[name] for episode in episodes])) for name in episodes[0]}
    return figures | {"agent_returns": dict(zip(agent.spaces, np.mean(agent_returns, axis=0).tolist(), strict=True))}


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


ENV_IDS = (
    "--env-id is a module with parallel_env (MPE: pip install mpe2), module:callable or a PettingZoo id. For one agent,"
    " use ppo_lr_schedule.py; for a Gymnasium env of several, the adapter in docs/envs.md"
)


def parallel_make(env_id: str, options: dict[str, Any]) -> Any:
    try:
        make = env_maker(env_id)
    except BadInput as error:
        raise BadInput(f"{error}. {ENV_IDS}") from error
    try:
        return make(**options)
    except TypeError as error:
        is_an_option = "unexpected keyword" in str(error) or "takes no arguments" in str(error)
        require(not is_an_option, f"check --env-kwargs: {error}")
        raise


def env_maker(env_id: str) -> Callable[..., Any]:
    if env_id == "TwoStepGame":
        return TwoStepGame
    if "/" in env_id:
        if env_id.startswith("mpe/"):
            import_env_module("mpe2")  # which registers its ids
        pettingzoo = import_env_module("pettingzoo")
        try:
            pettingzoo.spec("parallel", env_id)
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
            raise BadInput(f"check --env-id: {error}") from error
        return partial(pettingzoo.make, "parallel", env_id)
    module_name, _, name = env_id.partition(":")
    module, name = import_env_module(module_name), name or "parallel_env"
    require(hasattr(module, name), f"the module {module_name} has no {name}")
    return getattr(module, name)


def import_env_module(name: str) -> ModuleType:
    """Python looks beside the script. The current folder is added only if the env lies there: it may hold any code."""
    if os.getcwd() not in sys.path and PathFinder.find_spec(name.partition(".")[0], [os.getcwd()]):
        sys.path.append(os.getcwd())
    return import_or_refuse(name, "check --env-id, pip install that module, or run from its folder")


OLD_API = "the env has the old Gym API: reset(seed, options) must give (obs, info), and step five values"


class TeamEnv(gym.Env):
    """A parallel env as one env. Observations are flat, by name; rewards and flags are lists, in the names' order."""

    def __init__(self, env: Any) -> None:
        advice = "use its parallel_env, or wrap it in pettingzoo.utils.turn_based_aec_to_parallel"
        require(not hasattr(env, "agent_iter"), f"the env is turn-based (AEC): {advice}")
        require(hasattr(env, "possible_agents"), f"the env has no possible_agents. {ENV_IDS}")
        require(inspect.signature(env.reset).parameters, OLD_API)
        self.env, self.names = env, sorted(env.possible_agents, key=str)
        self.metadata, self.render_mode = getattr(env, "metadata", {}), "rgb_array"  # for --capture-video
        self.spaces = {
            str(name): describe_obs(env.observation_space(name)) | describe_actions(env.action_space(name))
            for name in self.names
        }
        self.flatteners = {name: Flattener(env.observation_space(name)) for name in self.names}
        self.obs: dict[Any, np.ndarray] = {}  # the latest
        self.live: set[Any] = set()  # the agents that act next
        self.is_new = True  # until its first step

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[Any, np.ndarray], dict[Any, Any]]:
        if seed is not None:  # an env may draw from the global generators
            seed_all(seed)
        outcome = self.env.reset(seed=seed)
        require(isinstance(outcome, tuple | list), OLD_API)
        obs, info = outcome
        if self.is_new:
            refuse_masks(obs, info)
        self.live = set(self.env.agents)
        return self.observe(obs, needed=self.live), info

    def step(self, actions: dict[Any, Any]) -> Any:
        acted = self.live
        outcome = self.env.step({name: actions[name] for name in self.names if name in acted})
        require(len(outcome) == 5, OLD_API)
        obs, rewards, terminations, truncations, info = outcome
        if self.is_new:
            refuse_masks(obs, info)
            self.is_new = False
        require(isinstance(rewards, dict), "the env's reward must be a dict by name: give each agent the team's reward")
        for name in rewards.keys() - acted:
            cure = "pay an agent in a step in which it acts, by a wrapper in make_env if need be"
            require(not np.any(rewards[name]), f"the reward for {name!r} would be lost, as no such agent acted: {cure}")

        stopped, timed_out = self.flagged(terminations), self.flagged(truncations)
        self.live = set(self.env.agents) - stopped - timed_out
        cut_off = (acted & timed_out) - stopped
        goes_on = self.live | cut_off  # any other agent has terminated, with a flag or without
        reward = [one_number(rewards.get(name, 0.0)) for name in self.names]
        terminated = [name not in goes_on for name in self.names]
        truncated = [name in cut_off for name in self.names]
        return self.observe(obs, needed=goes_on), reward, terminated, truncated, info

    def flagged(self, flags: dict[Any, Any]) -> set[Any]:  # RLlib's "__all__" ends the episode for everyone
        return set(self.names) if flags.get("__all__") else {name for name in flags if flags[name]}

    def observe(self, obs: dict[Any, Any], needed: set[Any]) -> dict[Any, np.ndarray]:
        if not obs.keys() >= needed:
            rule = "an agent needs one to act, and at a time limit to bootstrap from"
            raise BadInput(f"the env gave no observation for {sorted(needed - obs.keys())}: {rule}")
        self.obs = {name: flatten(obs[name]) for name, flatten in self.flatteners.items() if name in obs}
        return self.obs

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def refuse_masks(obs: dict[Any, Any], info: dict[Any, Any]) -> None:
    masked = any(isinstance(x, dict) and "action_mask" in x for x in (*obs.values(), *info.values()))
    require(not masked, "the env's action masks would be ignored: docs/recipes/team-masks.diff adds them")


class TeamEnvs:
    """N envs side by side. They never reset by themselves, so every step is a transition."""

    def __init__(self, args: Args) -> None:
        with make_env(args) as env:
            env.reset(seed=0)  # so that a fault shows before the run starts
            self.spaces, self.names = env.spaces, env.names
        self.obs_sizes = [space["obs_size"] for space in self.spaces.values()]
        self.blanks = {name: np.zeros(size, np.float32) for name, size in zip(self.names, self.obs_sizes, strict=True)}
        self.envs = [make_env(args) for _ in range(args.num_envs)]

    def reset(self, seed: int | None = None, only: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, Any]:
        """Resets all envs, or only some. Returns the observations, which agents act next [N, agents], and the infos."""
        infos = {}
        for n, env in enumerate(self.envs):
            if only is None or only[n]:
                _, infos[n] = env.reset(seed=None if seed is None else seed + n)
        acts = [[name in env.live for name in self.names] for env in self.envs]
        return self.joined_obs(), np.array(acts), infos

    def step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:  # for each agent, [N, ...]
        outcomes = []
        for n, env in enumerate(self.envs):
            outcomes.append(env.step({name: actions[i][n] for i, name in enumerate(self.names)}))
        _, reward, terminated, truncated, infos = zip(*outcomes, strict=True)
        return self.joined_obs(), np.array(reward), np.array(terminated), np.array(truncated), infos

    def joined_obs(self) -> np.ndarray:  # [N, all O], with zeros for the absent
        rows = [env.obs.get(name, blank) for env in self.envs for name, blank in self.blanks.items()]
        return np.concatenate(rows).reshape(len(self.envs), -1)

    def close(self) -> None:
        for env in self.envs:
            env.close()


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
    if isinstance(space, gym.spaces.Discrete) and isinstance(obs, int) and 0 <= obs - int(space.start) < int(space.n):
        one_hot = np.zeros(space.n, np.float32)  # as the last line would give, but several times sooner
        one_hot[obs - int(space.start)] = 1
        return one_hot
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
    fits = saved.keys() == found.keys() and all(saved[name].items() <= found[name].items() for name in saved)
    require(fits, f"the team does not fit the env: it has {saved}, and the env {found}")


# ---- This script's limits, and what its checkpoints hold ----

ALGORITHM = "ppo_central_critic"
TEST_REWARD = 7.99  # the bar of --as-test
STOP_MEASURE = "fair_return"  # the result that --stop-reward looks at

# Any other setting, a new one too, stays as the run began.
FREE_ON_RESUME = {"total_timesteps", "stop_iters", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only"}
FREE_ON_RESUME |= {"eval_sampled", "cuda", "compile", "threads", "run_dir", "resume", "checkpoint_seconds"}
FREE_ON_RESUME |= {"capture_video", "track", "wandb_project_name", "wandb_entity"}


def check_limits(args: Args) -> None:
    require_within(args, 0, 1, "gamma", "gae_lambda")
    require_within(args, 1e-12, 1e38, "clip_coef", "max_grad_norm", "target_kl")
    require_within(args, 0, 1e38, "learning_rate", "ent_coef", "vf_coef", "seed", "eval_episodes", "checkpoint_seconds")
    require_within(args, 1, 1e15, "total_timesteps", "stop_iters", "num_steps", "update_epochs", "eval_every")
    require_within(args, 1, 16_384, "hidden_sizes", "num_envs", "threads")
    require_within(args, 1, args.num_envs * args.num_steps, "num_minibatches")


def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    obs = {name: np.sin(np.arange(8 * space["obs_size"])).reshape(8, -1) for name, space in agent.spaces.items()}
    actions = agent.predict(obs)
    return np.concatenate([*actions.values(), *agent.values(obs, actions).values()], axis=None).tolist()


def update_old_checkpoint(saved: dict[str, Any]) -> None:
    """Release 0.2 stored the faded learning rates, without the factor that fade_rates would take off."""
    for part in saved["parts"].values():
        for group in part.get("param_groups", []):
            group["lr"] = group.get("initial_lr", group["lr"])
    _, result = saved["progress"]
    result["fair_return"] = result.get("train_return")  # by which it stopped


def copy_weights(run_dir: str, agent: Agent) -> None:  # for --init-from
    donor = load(run_dir)
    for name in ("normalize_obs", "normalize_returns", "activation", "share_parameters"):  # no shape shows these
        require(getattr(donor.args, name) == getattr(agent.args, name), f"--init-from needs the same {name}")
    for old, new in zip(donor.spaces.values(), agent.spaces.values(), strict=False):
        keys = new["obs_keys"]
        require(old.get("obs_keys", keys) == keys, f"--init-from does not fit the observation's keys {keys}")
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
