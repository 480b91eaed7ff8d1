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
dimension, J all agents' public views. Lists hold an entry for each agent, in the order of their names.
"""

import json
import math
import os
import random
import re
import signal
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, fields
from datetime import datetime
from fractions import Fraction
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from time import perf_counter
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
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
    """Train several agents with PPO on a PettingZoo parallel env."""

    preset: Literal["quick", "paper", "mpe"] = "quick"  # a set of defaults; typed flags still win
    critic: Literal["central", "local"] = "central"  # local sees only the agent's observation: independent PPO
    critic_actions: bool = True  # a central critic sees the others' actions too, as in [5] and RLlib's example
    share_parameters: bool = False  # one policy and one critic for all agents, told which agent they serve [4]
    learning_rate: float = 1e-3  # Adam's learning rate
    anneal_lr: Literal["none", "linear"] = "none"  # bring the rate to 0 at the budget's end
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 trusts the critic after one step, 1 sums the real rewards
    clip_coef: float = 0.2  # how far the probability ratio may leave 1 and still gain
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss, which has no factor 1/2
    num_steps: int = 50  # steps of each env in a rollout
    update_epochs: int = 10  # passes over a rollout
    num_minibatches: int = 2  # updates in a pass
    target_kl: float | None = 0.02  # end an iteration's updates once the policy has moved this far
    max_grad_norm: float | None = 0.5  # the gradient is clipped to this norm [2]
    normalize_obs: bool = True  # standardise observations by running statistics [2]
    normalize_returns: bool = True  # the critic learns returns that are standardised likewise [3]
    norm_adv: bool = True  # standardise a rollout's advantages [3]
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of both networks
    activation: Literal["tanh", "relu", "linear"] = "tanh"  # of the hidden layers
    hidden_gain: float = 0.8  # the scale of their first weights; if small, the networks start nearly linear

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
    compile: bool = False  # compile the update, which pays in a longer run; needs the package and a C++ compiler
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
USUAL = dict(target_kl=None, hidden_gain=math.sqrt(2))
PRESETS: dict[str, dict] = {
    "quick": {},
    "paper": dict(USUAL, critic_actions=False, share_parameters=True, learning_rate=7e-4, num_envs=128, num_steps=25,
                  update_epochs=10, num_minibatches=1, max_grad_norm=10.0),  # [4] on simple_spread
    "mpe": dict(USUAL, hidden_sizes=(128, 128), activation="relu", learning_rate=1.5e-3, anneal_lr="linear", gamma=0.9,
                gae_lambda=0.8, num_steps=25, update_epochs=5, total_timesteps=1_000_000, eval_every=100),
}
# fmt: on


# ---- The algorithm ----


class Rollout(NamedTuple):  # what one agent went through
    obs: Tensor  # [T, N, O]
    action: Tensor  # [T, N, A]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, O]; at a time limit, its true last observation, and zeros once it has terminated
    terminated: Tensor  # [T, N]
    truncated: Tensor  # [T, N]
    acted: Tensor  # [T, N]; False where the agent was absent, so that there is no transition
    acts_next: Tensor  # [T, N]; whether it acts in the next step, or would but for the episode's time limit


class Batch(NamedTuple):
    obs: Tensor  # [B, O], as from own_view
    step: Tensor  # [B], its row in the views
    start: Tensor  # [B], the column at which its agent's own view starts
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

    def __init__(self, args: Args, space: dict, identity_size: int, team_size: int) -> None:
        super().__init__()
        self.args = args
        self.normalize = Normalizer(space["obs_size"], args.normalize_obs)
        self.return_stats = Normalizer(1, args.normalize_returns)
        self.return_stats.var.zero_()  # Deviation: V is 0 until a return is seen; any other guess assumes a unit
        self.policy = make_policy(space)
        size = space["obs_size"] + identity_size
        self.others_size = {"central": team_size - view_size(space), "local": 0}[args.critic]
        self.actor = mlp(size, self.policy.size, args, gain=0.01)  # at first, no action is preferred [3]
        self.critic = mlp(size + self.others_size, 1, args, gain=1.0)
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)

    def public_view(self, obs: Tensor, env_action: Tensor, present: Tensor) -> Tensor:  # [B, O], [B, ...], [B]
        """What the other agents' critics see of this agent: 1, its observation and its action; or zeros if absent."""
        action = self.policy.features(env_action) * self.args.critic_actions
        return present[:, None] * torch.cat([present[:, None], self.normalize(obs), action], dim=1)

    def critic_input(self, obs: Tensor, views: Tensor, start: Tensor) -> Tensor:  # [B, O], [B, J], [B]
        """x_i = (o_i, and o_j and a_j for each other agent j): the team's views, with the agent's own cut out.

        Its own action a_i must stay out. A baseline that does not depend on it leaves the policy gradient unbiased;
        one that saw it would learn Q, and cancel the very advantage that the policy learns from.
        """
        own_size = views.shape[1] - self.others_size
        left = views[:, : self.others_size]  # of the views A B C, this is A B
        right = views[:, own_size:]  # and this B C
        is_before_own = torch.arange(self.others_size, device=obs.device) < start[:, None]
        return torch.cat([obs, torch.where(is_before_own, left, right)], dim=1)  # for B, that gives A C

    def learn(self, batch: Batch, views: Tensor) -> dict[str, Tensor]:
        """Trains for several epochs. Returns the mean metrics."""
        args = self.args
        self.return_stats.observe(batch.returns[:, None])
        advantage = standardized(batch.advantage) if args.norm_adv else batch.advantage
        batch = batch._replace(advantage=advantage, returns=self.return_stats(batch.returns, limit=math.inf))
        history = []
        self.train()
        for rows in minibatches(len(advantage), args, advantage.device):
            history.append(self.update(Batch(*(column.index_select(0, rows) for column in batch)), views))
            if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
                break
        self.eval()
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
        value_loss = nn.functional.mse_loss(critic_output(self, batch, views), batch.returns)
        self.optimizer.zero_grad()
        (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy).backward()
        if args.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters(), args.max_grad_norm)
        self.optimizer.step()
        return {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/approx_kl": (log_ratio.expm1() - log_ratio).mean().detach(),  # KL(pi_old, pi) ~ mean(r - 1 - log r)
            "losses/clipfrac": (ratio != clipped).float().mean(),
        }


class Agent(nn.Module):
    """The whole team."""

    def __init__(self, args: Args, spaces: dict) -> None:
        super().__init__()
        self.args = args
        self.spaces = spaces  # by name: each agent's observation size and actions
        self.names = list(spaces)
        own = list(spaces.values())
        *starts, team_size = accumulate(map(view_size, own), initial=0)  # of the public views, side by side
        self.starts = nn.Buffer(torch.tensor(starts), persistent=False)
        identity_size = len(own) if args.share_parameters else 0
        self.identity = nn.Buffer(torch.eye(len(own), identity_size), persistent=False)
        if args.share_parameters:
            require(all(space == own[0] for space in own), "--share-parameters needs equal spaces: drop it, or pad")
            self.learner_of = [Learner(args, own[0], identity_size, team_size)] * len(own)
        else:
            self.learner_of = [Learner(args, space, identity_size, team_size) for space in own]
        self.learners: Any = nn.ModuleList(dict.fromkeys(self.learner_of))  # each once

    def own_view(self, i: int, obs: Tensor) -> Tensor:  # standardised, and with shared parameters, whose it is
        return torch.cat([self.learner_of[i].normalize(obs), self.identity[i].expand(obs.shape[0], -1)], dim=1)

    def choose(self, i: int, obs: Tensor, sample: bool = True) -> tuple[Tensor, Tensor]:
        """Agent i's actions, as the policy gives them and in the env's units."""
        learner = self.learner_of[i]
        output = learner.actor(self.own_view(i, obs))
        action = learner.policy.sample(output) if sample else learner.policy.greedy(output)
        return action, learner.policy.to_env_units(action)

    @torch.no_grad()
    def act(self, obs: list[Tensor]) -> tuple:  # choose for each agent: all the actions, and all in the env's units
        return tuple(zip(*(self.choose(i, own) for i, own in enumerate(obs)), strict=True))

    def value(self, i: int, obs: Tensor, views: Tensor) -> Tensor:  # V_i(x_i) in the env's units: -> [B]
        learner = self.learner_of[i]
        critic_input = learner.critic_input(self.own_view(i, obs), views, self.starts[i, None])
        return learner.return_stats.inverse(learner.critic(critic_input).squeeze(-1))

    def learn(self, rollouts: list[Rollout], lr_factor: float) -> tuple[dict, dict[str, float]]:
        """Gives each agent advantages from its own critic and its own rewards, and trains the learners on them.

        Returns the mean metrics, and each agent's explained variance.
        """
        views, next_views = self.team_views(rollouts)
        batches = {i: self.batch(i, own, views, next_views) for i, own in enumerate(rollouts) if own.acted.any()}
        explained = {self.names[i]: explained_variance(batch) for i, batch in batches.items()}
        history = []
        for learner in self.learners:  # a shared one gets the rows of all the agents
            own_batches = [batch for i, batch in batches.items() if self.learner_of[i] is learner]
            if own_batches:
                history.append(learner.learn(Batch(*map(torch.cat, zip(*own_batches, strict=True))), views))
        # Only now, as new statistics change the policy. Deviation: and they move less as the rate falls.
        for i in batches:
            self.learner_of[i].normalize.observe(rollouts[i].obs[rollouts[i].acted], weight=lr_factor)
        return mean_metrics(history), explained

    @torch.no_grad()
    def team_views(self, rollouts: list[Rollout]) -> tuple[Tensor, Tensor]:
        """All agents' public views side by side, [T * N, J]: at each step, and after it with sampled actions."""
        views, next_views = [], []
        for i, own in enumerate(map(as_rows, rollouts)):
            learner = self.learner_of[i]
            _, next_action = self.choose(i, own.next_obs)
            views.append(learner.public_view(own.obs, learner.policy.to_env_units(own.action), own.acted))
            next_views.append(learner.public_view(own.next_obs, next_action, own.acts_next))
        return torch.cat(views, dim=1), torch.cat(next_views, dim=1)

    @torch.no_grad()
    def batch(self, i: int, rollout: Rollout, views: Tensor, next_views: Tensor) -> Batch:
        learner = self.learner_of[i]
        rows = as_rows(rollout)
        value = self.value(i, rows.obs, views).view_as(rollout.reward)  # [T, N]
        # V(s_t+1) needs the others' next actions. Within an episode they were played, and the next row has that value.
        # At a time limit and at the rollout's end none were, so their policies' samples stand in, as in [5], Eq. 6.
        next_value = self.value(i, rows.next_obs, next_views).view_as(rollout.reward)
        next_value[:-1] = torch.where(rollout.truncated[:-1], next_value[:-1], value[1:])
        rollout = rollout._replace(reward=learner.return_stats.clip_outliers(rows.reward).view_as(value))
        advantage = gae(rollout, value, next_value, self.args.gamma, self.args.gae_lambda)[rollout.acted]  # [B]
        (step,) = torch.where(rows.acted)
        obs, action, start = self.own_view(i, rows.obs[step]), rows.action[step], self.starts[i].expand_as(step)
        log_prob, _ = learner.policy.log_prob_and_entropy(learner.actor(obs), action)
        return Batch(obs, step, start, action, log_prob, advantage, value[rollout.acted] + advantage)

    def forward(self, obs: dict, sample: bool = False) -> dict:  # by name: raw observations -> in the env's units
        return {name: self.choose(self.index(name), own, sample)[1] for name, own in obs.items()}

    @torch.no_grad()
    def predict(self, obs: dict, sample: bool = False) -> dict:  # forward in numpy: each [B, O], or one [O]
        return as_arrays(self(self.as_batches(obs), sample), obs)

    @torch.no_grad()
    def values(self, obs: dict, actions: dict) -> dict:
        """V [B] by name, for actions in the env's units. Agents that are left out count as absent."""
        batches = self.as_batches(obs)
        present = self.starts.new_ones(max(map(len, batches.values())))
        views = [present.new_zeros(len(present), view_size(space)) for space in self.spaces.values()]
        for name, own in batches.items():
            i = self.index(name)
            action = torch.tensor(np.array(actions[name]), device=own.device)
            views[i] = self.learner_of[i].public_view(own, action, present)
        values = {name: self.value(self.index(name), own, torch.cat(views, dim=1)) for name, own in batches.items()}
        return as_arrays(values, obs)

    def index(self, name: Any) -> int:
        return self.names.index(str(name))

    def as_batches(self, obs: dict) -> dict:
        return {name: self.learner_of[self.index(name)].normalize.as_batch(own) for name, own in obs.items()}


def learn(args: Args, envs: list["TeamEnv"], agent: Agent, run: "Run") -> None:
    """[1], Algorithm 1, for a team. The agents are in eval mode, except during their updates."""
    device = agent.starts.device
    rollout_size = args.num_envs * args.num_steps
    iteration = run.result.setdefault("iterations", 0)  # a checkpoint holds run.result, but not these local variables
    run.result.setdefault("train_return", None)
    run.steps = iteration * rollout_size  # a rollout that an error broke off is played again, whole
    team_returns = defaultdict(list)  # by env, of its episodes since the last fair_return

    for n, env in enumerate(envs):
        env.reset(seed=mixed_seed(args.seed, run.steps, n))
    while not run.is_over():
        # Play: each agent samples from its own observation.
        steps, returns, lengths = [], [], []
        for _ in range(args.num_steps):
            seed_torch(args.seed, run.steps)  # or an env that seeds torch would make the samples repeat
            team_obs = [np.array(own) for own in zip(*(env.obs for env in envs), strict=True)]  # each [N, O]
            require_finite(observation=np.hstack(team_obs))
            actions, env_actions = agent.act([torch.as_tensor(own, device=device) for own in team_obs])
            outcomes = []
            arrays = [own.cpu().numpy() for own in env_actions]
            for env, *team_action in zip(envs, *arrays, strict=True):
                obs = env.obs
                acted = env.acts
                next_obs, reward, terminated, truncated, info = env.step(team_action)  # info[name] is an agent's
                acts_next = env.acts if env.live else truncated
                outcomes.append((obs, reward, next_obs, terminated, truncated, acted, acts_next))
                if not env.live:  # the step above got the episode's true last observation
                    returns.append(env.returns)
                    lengths.append(env.length)
                    team_returns[env].append(sum(env.returns))
                    env.reset()
            steps.append([step_of(i, action, outcomes) for i, action in enumerate(actions)])
            run.steps += args.num_envs

        # Learn.
        seed_torch(args.seed, run.steps, iteration)
        lr_factor = {"none": 1.0, "linear": 1 - iteration * rollout_size / run.budget}[args.anneal_lr]
        scale_rates(lr_factor, agent.learners)
        metrics, explained = agent.learn([rollout_of(own, device) for own in zip(*steps, strict=True)], lr_factor)
        require_finite(loss=float(sum(metrics.values())))
        iteration += 1

        # Report.
        run.result |= {"iterations": iteration, "agent_explained_variances": explained}
        run.result["explained_variance"] = metrics["losses/explained_variance"] = fmean(explained.values())
        metrics |= by_agent("explained_variance", explained)
        if returns:
            agent_returns = mean_by_name(agent.names, returns)
            run.result["train_return"] = metrics["charts/episodic_return"] = sum(agent_returns.values())
            metrics |= by_agent("episodic_return", agent_returns) | {"charts/episodic_length": fmean(lengths)}
        # The first episodes to end are the quickest, and no fair sample. So wait for every env, and weigh them alike.
        if len(team_returns) == args.num_envs:
            run.result["fair_return"] = fmean(map(fmean, team_returns.values()))
            team_returns.clear()
        metrics["charts/learning_rate"] = lr_factor * args.learning_rate
        run.log(metrics | {"charts/SPS": run.steps / run.train_seconds()})
        if iteration % args.eval_every == 0:
            run.evaluate()
        run.save_if_due()


def train(args: Args, on_evaluation: Callable | None = None) -> dict:
    """Sets up a run, and learns. on_evaluation(steps, eval_return) may end it by returning True."""
    require_within(args, 0, 1, "gamma", "gae_lambda")
    require_within(args, 1e-12, 1e15, "clip_coef", "max_grad_norm", "target_kl", "total_timesteps", "stop_iters")
    require_within(args, 0, 1e15, "ent_coef", "vf_coef")
    require_within(args, 1, 16_384, "hidden_sizes", "num_envs")
    if args.eval_only:
        return score_saved_agent(args)
    rollout_size = args.num_envs * args.num_steps
    iterations = math.ceil(args.total_timesteps / rollout_size)  # the budget is rounded up to whole rollouts
    budget = rollout_size * min(iterations, args.stop_iters or iterations)
    with reproducible(args.seed, args.threads), ExitStack() as stack:
        envs = [stack.enter_context(make_env(args)) for _ in range(args.num_envs)]
        seed_torch(args.seed)  # again, as an env's constructor may have seeded torch
        agent = Agent(args, envs[0].spaces).to(pick_device(args)).eval()
        if args.compile:
            import_module("reference_rl.compiling").compile_methods(agent, "update", "act", error=BadInput)
        with Run(args, agent, budget, on_evaluation).opened() as run:
            learn(args, envs, agent, run)
    return run.summary()


# ---- Its parts ----


def view_size(space: dict) -> int:  # the width of an agent's public_view
    return 1 + space["obs_size"] + make_policy(space).size


def critic_output(learner: Learner, batch: Batch, views: Tensor) -> Tensor:  # -> [B]
    """All at once, a shared critic's inputs would grow with the square of the team. So a large batch goes in pieces."""
    if len(batch.obs) <= 4096:
        return learner.critic(learner.critic_input(batch.obs, views.index_select(0, batch.step), batch.start))[:, 0]
    pieces = map(Batch, *(column.split(4096) for column in batch))
    # checkpoint keeps no input for the backward pass, but builds it again.
    return torch.cat([checkpoint(critic_output, learner, piece, views, use_reentrant=False) for piece in pieces])


def step_of(i: int, action: Tensor, outcomes: list) -> tuple:
    """Agent i's part of what the N envs gave in one step. As arrays, it costs the garbage collector no time."""
    obs, reward, next_obs, *flags = (np.array([x[i] for x in column]) for column in zip(*outcomes, strict=True))
    require_finite(observation=next_obs, reward=reward)
    return obs, action, reward.astype(np.float32), next_obs, *flags


def rollout_of(steps: Any, device: torch.device) -> Rollout:  # an agent's T steps
    return Rollout(*(torch.stack(list(map(torch.as_tensor, column))).to(device) for column in zip(*steps, strict=True)))


def as_rows(rollout: Rollout) -> Rollout:  # [T, N, ...] -> [T * N, ...]
    return Rollout(*(column.flatten(0, 1) for column in rollout))


def as_arrays(answers: dict, obs: dict) -> dict:  # by name; one observation [O] gets one answer
    return {name: x.cpu().numpy()[0] if np.ndim(obs[name]) == 1 else x.cpu().numpy() for name, x in answers.items()}


def scale_rates(factor: float, learners: Any) -> None:
    for learner in learners:
        for group in learner.optimizer.param_groups:
            group["lr"] = factor * group.setdefault("initial_lr", group["lr"])


def minibatches(size: int, args: Args, device: torch.device) -> Iterator[Tensor]:  # the rows of each, over all epochs
    for _ in range(args.update_epochs):
        yield from torch.randperm(size, device=device).tensor_split(min(args.num_minibatches, size))


def standardized(advantage: Tensor) -> Tensor:  # [B]
    std = advantage.std(correction=0)
    return (advantage - advantage.mean()) / std.where(std > 0, 1)  # no epsilon, which would depend on the reward's unit


def mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {tag: torch.stack([metrics[tag] for metrics in history]).mean() for tag in history[0]}


def explained_variance(batch: Batch) -> float:
    """1 - Var(R - V) / Var(R): 1 for a perfect critic, 0 for a constant one, and 0 where the returns do not vary."""
    total = batch.returns.var(correction=0)
    return float(1 - batch.advantage.var(correction=0) / total) if total > 0 else 0.0


def mean_by_name(names: list[str], returns: list) -> dict[str, float]:  # over episodes, each [agents]
    return dict(zip(names, np.mean(returns, axis=0).tolist(), strict=True))


def by_agent(tag: str, figures: dict) -> dict:
    return {f"agents/{name}/{tag}": x for name, x in figures.items()}


def mlp(in_size: int, out_size: int, args: Args, gain: float) -> nn.Sequential:  # gain is that of the last layer
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU, "linear": nn.Identity}[args.activation]
    layers = nn.Sequential()
    for before, after in pairwise((in_size, *args.hidden_sizes)):
        layers.extend([linear(before, after, gain=args.hidden_gain), activation()])
    return layers.append(linear(args.hidden_sizes[-1], out_size, gain))


def linear(in_size: int, out_size: int, gain: float) -> nn.Linear:  # with orthogonal weights [2]
    layer = nn.Linear(in_size, out_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_policy(space: dict) -> "Categorical | Gaussian":
    return Categorical(space) if "counts" in space else Gaussian(space)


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

    def features(self, env_action: Tensor) -> Tensor:  # -> [B, A * K], one-hot
        choice = env_action.reshape(-1, len(self.padding)) - self.start.flatten()
        return nn.functional.one_hot(choice.long(), self.padding.shape[1]).flatten(1).float()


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

    def features(self, env_action: Tensor) -> Tensor:  # -> [B, A], as the env got it, but in the policy's units
        return ((env_action.reshape(-1, self.size) - self.center.flatten()) / self.radius.flatten()).float()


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


class TwoStepGame:
    """The two-step game of QMIX (https://arxiv.org/abs/1803.11485), with PettingZoo's parallel interface.

    Agent 0's first action picks a branch. A pays 7 whatever is done. B pays 8, but only if both agents then pick 1.
    """

    START, A, B = range(3)
    TEAM_REWARD = (((0, 0), (0, 0)), ((7, 7), (7, 7)), ((0, 1), (1, 8)))  # by state, then by each agent's action
    OBSERVATIONS: gym.Space = gym.spaces.Discrete(6)
    ACTIONS: gym.Space = gym.spaces.Discrete(2)

    def __init__(self) -> None:
        self.possible_agents = ["agent_0", "agent_1"]
        self.metadata = {"name": "TwoStepGame"}  # for PettingZoo's wrappers
        self.unwrapped = self

    def observation_space(self, name: str) -> gym.Space:
        return self.OBSERVATIONS

    def action_space(self, name: str) -> gym.Space:
        return self.ACTIONS

    def reset(self, seed: int | None = None, options: Any = None) -> tuple:
        self.agents = list(self.possible_agents)
        self.position = self.START
        return self.observe(), {name: {} for name in self.agents}

    def step(self, actions: dict) -> tuple:
        rewards = dict.fromkeys(actions, self.TEAM_REWARD[self.position][actions["agent_0"]][actions["agent_1"]] / 2)
        terminated = self.position != self.START
        if terminated:
            self.agents = []
        else:
            self.position = self.B if actions["agent_0"] else self.A
        terminations = dict.fromkeys(actions, terminated)
        return self.observe(), rewards, terminations, dict.fromkeys(actions, False), {name: {} for name in actions}

    def observe(self) -> dict:
        return {"agent_0": self.position, "agent_1": self.position + 3}


def make_env(args: Args, **options: Any) -> "TeamEnv":
    try:
        make = env_maker(args.env_id)
        options = json.loads(args.env_kwargs) | options
    except Exception as error:
        raise BadInput(f"check --env-id and --env-kwargs (a JSON object): {error}") from error
    env = make(**options)
    # Your wrappers go here. Training and evaluation each get new ones, so they must learn nothing from what they see.
    return TeamEnv(env)


def env_maker(env_id: str) -> Callable:
    if env_id == "TwoStepGame":
        return TwoStepGame
    if env_id.startswith("mpe/"):
        import_module("mpe2")  # which registers its ids
    if "/" in env_id:
        return import_module("pettingzoo").spec("parallel", env_id).make
    if os.getcwd() not in sys.path:  # the module may be a file in the current folder
        sys.path.append(os.getcwd())
    return resolve_name(env_id if ":" in env_id else f"{env_id}:parallel_env")


class TeamEnv(gym.Env):
    """A parallel env as one env. Its flat observations, actions, rewards and flags are lists in the names' order."""

    render_mode = "rgb_array"  # for --capture-video

    def __init__(self, env: Any) -> None:
        self.env = env
        self.names = sorted(env.possible_agents, key=str)
        self.obs_spaces = {name: env.observation_space(name) for name in self.names}
        self.first_rows: dict = defaultdict(list)
        self.spaces = {
            str(name): describe_obs(space) | describe_actions(env.action_space(name))
            for name, space in self.obs_spaces.items()
        }
        self.blanks = [np.zeros(space["obs_size"], np.float32) for space in self.spaces.values()]  # for the absent

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:  # an env may draw from the global generators
            seed_all(seed)
        obs, info = self.env.reset(seed=seed)
        for entry in (*obs.values(), *info.values()):
            if isinstance(entry, dict) and "action_mask" in entry:
                raise BadInput("the env's action masks would be ignored: docs/recipes/team-masks.diff adds them")
        self.live = set(self.env.agents)  # the agents that act next; none once the episode has ended
        self.returns = np.zeros(len(self.names))  # of this episode
        self.length = 0
        return self.observe(obs, self.live), info

    def step(self, actions: Any) -> Any:
        acted = self.live
        by_name = {name: actions[i] for i, name in enumerate(self.names) if name in acted}
        obs, rewards, terminations, truncations, info = self.env.step(by_name)
        for name in rewards.keys() - acted:
            require(not rewards[name], f"the reward for {name!r} would be lost: pay an agent only when it acts")

        stopped = self.flagged(terminations)
        timed_out = self.flagged(truncations)
        self.live = set(self.env.agents) - stopped - timed_out
        cut_off = (acted & timed_out) - stopped
        goes_on = self.live | cut_off  # any other agent has terminated, with a flag or without
        reward = [np.asarray(rewards.get(name, 0), float).item() for name in self.names]
        terminated = [name not in goes_on for name in self.names]
        truncated = [name in cut_off for name in self.names]
        self.returns += reward
        self.length += 1
        return self.observe(obs, goes_on), reward, terminated, truncated, info

    def flagged(self, flags: dict) -> set:  # RLlib's "__all__" ends the episode for everyone
        return set(self.names) if flags.get("__all__") else {name for name in flags if flags[name]}

    def observe(self, obs: dict, present: set) -> list:
        self.acts = [name in self.live for name in self.names]
        self.obs = self.blanks.copy()
        for i, (name, space) in enumerate(self.obs_spaces.items()):
            if name in present:
                self.obs[i] = to_float32(flatten(space, obs[name]), self.first_rows[name])
        return self.obs

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def describe_obs(space: gym.Space) -> dict:
    keys = re.findall(r"'([^']*)': ", str(space))  # of any Dict in it, in the features' order
    return {"obs_size": int(gym.spaces.flatdim(space)), "obs_keys": keys}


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


def evaluate(agent: Agent, args: Args, video: Any = None) -> dict:
    """Plays episodes on an env of its own, and returns their mean figures. Episode i has the seed 1000 + i."""
    episodes, agent_returns = [], []
    max_steps = np.clip(args.total_timesteps, 15_000, 100_000)  # for an env that never ends
    with reproducible(1000, args.threads), make_eval_env(args, agent.spaces, video) as env:
        team = env.unwrapped  # the TeamEnv
        for episode in range(args.eval_episodes):
            obs, info = env.reset(seed=1000 + episode)  # info[name] is an agent's info
            while team.live and team.length < max_steps:
                actions = agent.predict(dict(zip(agent.names, obs, strict=True)), args.eval_sampled)
                obs, _, _, _, info = env.step(list(actions.values()))
                require_finite(evaluation=np.hstack([team.returns, *obs]))
            episodes.append({"eval_return": sum(team.returns)})  # add any figure here, such as "eval_success"
            agent_returns.append(team.returns)
            if team.live:
                say(f"warning: the env has no time limit, so evaluation was cut at {max_steps:,} steps of one episode")
                break
    figures = {name: fmean(episode[name] for episode in episodes) for name in episodes[0]}
    return figures | {"agent_returns": mean_by_name(agent.names, agent_returns)}


def make_eval_env(args: Args, spaces: dict, video: Any) -> Any:
    env = make_env(args, render_mode="rgb_array") if video else make_env(args)
    require_fit(spaces, env.spaces)
    return gym.wrappers.RecordVideo(env, video, lambda episode: episode == 0, video_length=3000) if video else env


def require_fit(saved: dict, found: dict) -> None:
    fits = list(saved) == list(found) and all(saved[name].items() <= found[name].items() for name in saved)
    require(fits, f"the team does not fit the env: it has {saved}, and the env {found}")


# ---- What the runs need to know about this script ----

ALGORITHM = "ppo_central_critic"
TEST_REWARD = 7.99  # the bar of --as-test
STOP_MEASURE = "fair_return"  # the result that --stop-reward looks at
# Any other setting, a new one too, stays as the run began.
FREE_ON_RESUME = {
    "total_timesteps", "stop_iters", "stop_reward", "as_test", "eval_every", "eval_episodes", "eval_only",
    "eval_sampled", "cuda", "compile", "threads", "run_dir", "resume", "checkpoint_seconds", "capture_video", "track",
    "wandb_project_name", "wandb_entity",
}  # fmt: skip


def fingerprint(agent: Agent) -> list[float]:
    """The agent's answers to a few fixed observations. A script that gives other answers must not open its run."""
    obs = {name: np.sin(np.arange(8 * space["obs_size"])).reshape(8, -1) for name, space in agent.spaces.items()}
    actions = agent.predict(obs)
    return np.concatenate([*actions.values(), *agent.values(obs, actions).values()], axis=None).tolist()


def conventions(agent: Agent) -> dict:
    """What the weights take for granted, and their shapes do not show. None is unknown."""
    names = "normalize_obs", "normalize_returns", "activation", "share_parameters"
    features = [key for space in agent.spaces.values() for key in space.get("obs_keys", [])]
    return {name: getattr(agent.args, name) for name in names} | {"features": features or None}


def upgrade_checkpoint(saved: dict) -> None:
    saved["args"].setdefault("hidden_gain", math.sqrt(2))  # as it was before the flag
    _, result = saved["progress"]
    if "fingerprint" not in saved:  # release 0.2 stopped by train_return
        result["fair_return"] = result.get("train_return")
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
