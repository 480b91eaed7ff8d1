"""One absurd observation or reward must do no lasting harm, while what is rare but true must go on counting."""

from types import SimpleNamespace

import pytest
import torch
from torch import tensor

import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import PPOS, close, each

BOX = {"obs_size": 1, "low": [-1.0], "high": [1.0], "dtype": "float32"}
SIGNS = tensor([1.0, -1]).repeat(5_000)  # their mean is 0, and their spread 1


def observed(script, values):
    normalizer = script.Normalizer(1, True)
    for rows in values[:, None].split(10 if script is ddpg else 1_000):
        normalizer.observe(rows, weight=1.0)
    return normalizer


@each((ddpg, ppo))
@pytest.mark.parametrize("steps", [[500], [5_000], [5_000, 5_001, 5_002]], ids=str)
@pytest.mark.parametrize(("center", "glitch"), [(0, 1e5), (0, -1e38), (101_325, 0)])
def test_a_glitch_counts_as_a_hundred_spreads(script, steps, center, glitch):
    normalizer = observed(script, (center + SIGNS).index_fill(0, tensor(steps), glitch))
    close(normalizer.mean, center, 0.07)
    assert 1 < normalizer.std < 4  # each adds 100**2 / 10,000 to the variance; PPO measures a spread of 2 here


@each((ddpg, ppo))
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("every", [50, 4_000])
def test_a_rare_feature_stands_out_in_any_unit(script, unit, every):
    values = torch.zeros(10_000)
    values[every::every] = unit
    off, on = observed(script, values)(tensor([[0], [unit]]))
    close(off, 0, 0.15)
    assert on > 7


@each((ddpg, ppo))
def test_large_values_that_recur_come_to_count_whole(script):
    values = SIGNS.clone()
    values[1_000::20] = 1e5
    close(observed(script, values).std / values.std(), 1, 0.2)  # the first few were clipped


def ddpg_after(*stretches, **settings):
    agent = ddpg.Agent(ddpg.Args(hidden_sizes=(1,), **settings), BOX)
    for rewards in stretches:
        agent.observe(torch.zeros(len(rewards), 1), rewards, weight=tensor(1.0))
    return agent


def replayed(agent, *rewards):
    """The rewards as the update gets them."""
    batch = ddpg.Batch(None, None, tensor(rewards), None, None, None)
    agent.update = lambda batch, update_actor: (batch.reward, None)
    return agent.replay(SimpleNamespace(sample=lambda: (None, batch)), update_actor=True).tolist()


@pytest.mark.parametrize("glitch", [1e5, -1e6, 1e300])
def test_ddpg_leaves_out_a_glitch_of_the_reward(glitch):
    agent = ddpg_after(SIGNS, tensor([glitch], dtype=torch.float64))
    close(agent.reward_unit, 2)
    assert replayed(agent, 1.0, glitch) == [1, 0]


def test_ddpg_takes_back_a_huge_reward_that_recurs():
    assert replayed(ddpg_after(SIGNS, *[tensor([-1e5])] * 4), 1.0, -1e5) == [1, -1e5]


@pytest.mark.parametrize(("cost", "goal"), [(0, 1), (0, 1e9), (0.01, 100)])
def test_ddpg_counts_a_late_first_reward_at_once_and_for_good(cost, goal):
    costs = torch.full((100_000,), -float(cost))
    agent = ddpg_after(costs[:100], tensor([goal]))
    assert agent.reward_unit == pytest.approx(goal / 5)
    assert replayed(ddpg_after(costs[:100], tensor([goal]), costs), float(goal)) == [goal]


def test_ddpg_without_scaling_takes_rewards_as_they_are():
    assert replayed(ddpg_after(SIGNS, tensor([1e6]), scale_rewards=False), 1e6) == [1e6]


def first_returns(script, rewards, **settings):
    """The critic's targets from a first rollout of one-step episodes, in the env's units."""
    args = script.Args(update_epochs=1, num_minibatches=1, hidden_sizes=(1,), **settings)
    obs, ended = torch.zeros(1, len(rewards), 1), torch.ones(1, len(rewards), dtype=torch.bool)
    steps = obs, obs, rewards[None], obs, ended, ~ended
    agent = script.Agent(args, {"solo": BOX} if script is central else BOX)
    learner, batches = agent.learners[0] if script is central else agent, []
    learner.update = lambda batch, *_: (
        batches.append(batch) or {"approx_kl": tensor(0.0), "losses/approx_kl": tensor(0.0)}
    )
    agent.learn([central.Rollout(*steps, ended, ~ended)] if script is central else ppo.Rollout(*steps), lr_factor=1)
    return learner.return_stats.inverse(batches[0].returns)


@each(PPOS)
def test_ppo_clips_a_glitch_of_the_reward(script):
    rewards = torch.cat([SIGNS[:100], tensor([-1e6])])  # the median is -1, from which the others lie up to 2 away
    close(first_returns(script, rewards).unique(), [-201, -1, 1], 1e-4)


@each(PPOS)
def test_ppo_counts_a_lone_reward(script):
    close(first_returns(script, torch.cat([torch.zeros(1_000), tensor([100.0])])).unique(), [0, 100], 1e-4)


@each(PPOS)
def test_ppo_without_scaling_takes_rewards_as_they_are(script):
    rewards = torch.cat([SIGNS[:100], tensor([-1e6])])
    assert first_returns(script, rewards, normalize_returns=False).min() < -999_000
