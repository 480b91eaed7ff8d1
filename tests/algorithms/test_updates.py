"""Each script's whole update, on networks with one hidden unit, against values worked out by hand.

Adam's first step moves a weight by the learning rate, against its gradient, and keeps a tenth of that gradient.
"""

import math

import numpy as np
import pytest
import torch
from torch import tensor

import cql
import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import PPOS, close, each

BOX = {"obs_size": 1, "low": [-1.0], "high": [1.0], "dtype": "float32"}
TWO = {"obs_size": 1, "counts": 2, "start": 0, "dtype": "int64"}


def flat(*modules):
    return torch.cat([x.detach().flatten() for module in modules for x in module.parameters()]).numpy()


def assign(module, values):
    torch.nn.utils.vector_to_parameters(tensor(values, dtype=torch.float32), module.parameters())


def gradient(optimizer, *modules):
    average = torch.cat([optimizer.state[x]["exp_avg"].flatten() for m in modules for x in m.parameters()])
    return average.numpy() / (1 - optimizer.defaults["betas"][0])


@pytest.fixture
def noise_of_one(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)


def tiny_ddpg(**settings):
    rates = {"actor_lr": 0.01, "critic_lr": 0.1, "tau": 0.25, "target_noise": 0.2}
    agent = ddpg.Agent(ddpg.Args(hidden_sizes=(1,), layer_norm=False, **rates | settings), BOX)
    agent.reward_unit.fill_(2)
    assign(agent.actor, [1, 1, 3, -3])  # z = 3 (s + 1) - 3
    assign(agent.critics[0], [1, 1, 1, 2, 0])  # Q = 2 (s + a + 1)
    assign(agent.target_actor, [1, 1, 0, math.atanh(0.3)])  # a' = 0.3, and 0.5 with its noise
    assign(agent.target_critics[0], [1, 2, 1, 2.5, -3.5])  # Q' = 2.5 (s + 2 a + 1) - 3.5
    obs, action, next_obs = tensor([[0.0], [1]]), tensor([[0.5], [-1]]), tensor([[1.0], [3]])
    return agent, ddpg.Batch(obs, action, tensor([4.0, -2]), next_obs, tensor([0.5, 0.25]), tensor([1, 0.5]))


def test_ddpg_update(noise_of_one):
    agent, batch = tiny_ddpg()
    old_targets = flat(agent.target_actor, agent.target_critics)
    metrics, td_error = agent.update(batch, update_actor=True)

    # At s', Q' = (4, 9). So y = (4 / 2 + 4 / 2, -2 / 2 + 9 / 4) = (4, 1.25), against Q = (3, 2).
    close(td_error, [1, -0.75])
    close([metrics["losses/qf1_loss"], metrics["losses/qf1_values"]], [4 * (1 + 0.5 * 0.75**2) / 2, 2 * 2.5])
    # dL/dQ = -w * error = (-1, 0.375), and the hidden unit is (1.5, 1).
    close(gradient(agent.critic_optimizer, agent.critics), [0.75, -1.75, -1.25, -1.125, -0.625])
    close(flat(agent.critics), [0.9, 1.1, 1.1, 2.1, 0.1])

    # The actor meets the new critic, Q = 2.1 (0.9 s + 1.1 a + 1.1) + 0.1, with z = (0, 3) and dQ/da = 2.31.
    close(metrics["losses/actor_loss"], -2 * (2.41 + 4.3 + 2.31 * math.tanh(3)) / 2)
    first, second = -2.31 / 2, -2.31 / 2 * (1 - math.tanh(3) ** 2) + (3 - 2.5)  # dL/dz; the second is saturated
    expected = [3 * second, 3 * (first + second), first + 2 * second, first + second]
    close(gradient(agent.actor_optimizer, agent.actor), expected)
    close(flat(agent.actor), [0.99, 1.01, 3.01, -2.99])

    close(flat(agent.target_actor, agent.target_critics), 0.75 * old_targets + 0.25 * flat(agent.actor, agent.critics))
    assert all(x.grad is None for x in [*agent.target_actor.parameters(), *agent.target_critics.parameters()])


def test_ddpg_update_without_target_noise_or_its_actor():
    agent, batch = tiny_ddpg(target_noise=0.0)
    _, td_error = agent.update(batch, update_actor=False)
    close(td_error, [2 + 3 / 2 - 3, -1 + 8 / 4 - 2])  # Q'(s', 0.3) = (3, 8)
    close(flat(agent.actor), [1, 1, 3, -3])


def test_td3_update(noise_of_one):
    agent, batch = tiny_ddpg(num_critics=2, target_noise=0.6)  # the noise is clipped to 0.5, so a' = 0.8
    assign(agent.critics[1], [0, -1, 2, 1, 0])  # Q2 = 2 - a, which would send the actor the other way
    assign(agent.target_critics[1], [0, 0, 1, 6, 0])  # Q2' = 6, and Q1' = (5.5, 10.5)
    _, td_error = agent.update(batch, update_actor=True)
    close(td_error, [4.75 - 3, 0.5 - 2])  # y = (2 + 5.5 / 2, -1 + 6 / 4)
    close(gradient(agent.critic_optimizer, agent.critics[1])[-1], -(4.75 - 1.5 + 0.5 * (0.5 - 3)) / 2)
    close(flat(agent.actor)[-1], -2.99)


def test_cql_update(noise_of_one, monkeypatch):
    settings = {"cql_weight": 3.0, "cql_temperature": 2.0, "cql_rows": 1, "cql_actions": 1, "lagrange_target": -1.0}
    rates = {"actor_lr": 0.01, "critic_lr": 0.1, "alpha_lr": 0.05, "tau": 0.25, "gamma": 0.5}
    agent = cql.Agent(cql.Args(preset="paper", hidden_sizes=(1,), **settings, **rates), BOX)
    agent.reward_unit.fill_(2)
    agent.log_alpha.data.fill_(math.log(0.5))
    agent.log_multiplier.data.fill_(math.log(2))
    assign(agent.actor, [1, 1, 1, 0, -1.5, math.log(0.5)])  # the mean is s - 0.5, and the deviation 0.5: a = tanh(s)
    assign(agent.critic, [1, 1, 2, 1, 0] + [2, -1, 2, 1, 0.2])  # Q1 = s + a + 2, and Q2 = 2 s - a + 2.2
    assign(agent.target_critic, [0, 1, 1, 1, 3] + [2, 0, 1, 1, 1])  # Q1' = a + 4, and Q2' = 2 s + 2
    old_targets = flat(agent.target_critic)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, low, high: x.fill_(0.75 * low + 0.25 * high))
    obs, action = np.array([0.0, 1]), np.array([0.5, -1])
    columns = (
        tensor(x, dtype=torch.float32) for x in (obs[:, None], action[:, None], [[4, -4.5]], obs[None, :, None] + 1)
    )
    never = torch.zeros(1, 2, dtype=torch.bool)
    metrics = agent.update(cql.Batch(*columns, never, never), only_clone=False)

    # The smaller target is Q2' = 4 at s' = 1, and Q1' = tanh(2) + 4 at s' = 2.
    y = np.array([4 / 2 + 4 / 2, -4.5 / 2 + (math.tanh(2) + 4) / 2])
    log_pi = -0.5 - math.log(0.5) - math.log(2 * math.pi) / 2 - np.log(1 - np.tanh(obs) ** 2)  # at s = 0 and 1
    proposed, density = np.array([-0.5, 0, math.tanh(1)]), np.array([0.5, *np.exp(log_pi)])  # all scored at s = 0
    loss, gaps, gradients = 0, [], []
    for on_obs, on_action, offset in ((1, 1, 0), (2, -1, 0.2)):
        hidden, hidden_proposed = on_obs * obs + on_action * action + 2, on_action * proposed + 2
        terms = np.exp((hidden_proposed + offset) / 2) / density
        gaps.append(2 * math.log(terms.mean()) - (hidden[0] + offset))
        loss += 3 * 2 * gaps[-1] + np.mean((hidden + offset - y) ** 2)
        down, error = 6 * terms / terms.sum(), hidden + offset - y - [6, 0]  # dL/dQ, on the proposals and on the data
        total = down.sum() + error.sum()
        gradients += [error @ obs, down @ proposed + error @ action, total, down @ hidden_proposed + error @ hidden]
        gradients += [total]
    close([metrics["losses/qf_loss"], metrics["losses/cql_gap"]], [loss, np.mean(gaps)])
    close(gradient(agent.critic_optimizer, agent.critic), gradients)
    close(flat(agent.critic), [0.9, 1.1, 1.9, 1.1, -0.1] + [1.9, -0.9, 1.9, 0.9, 0.1])

    # The actor meets the new critics. The smaller is Q2 = 0.9 (1.9 s - 0.9 a + 1.9) + 0.1, at both a = tanh(s).
    q = 0.9 * (1.9 * obs - 0.9 * np.tanh(obs) + 1.9) + 0.1
    close(metrics["losses/actor_loss"], np.mean(0.5 * log_pi - q))
    on_mean = (0.5 * 2 * np.tanh(obs) + 0.81 * (1 - np.tanh(obs) ** 2)) / 2  # d log pi / du = 2 tanh(u)
    on_log_std = 0.5 * on_mean - 0.5 / 2  # du / d log_std = 0.5, and log pi has -log_std
    expected = [on_mean @ obs, on_mean.sum(), on_mean @ (obs + 1), on_log_std @ (obs + 1)]
    close(gradient(agent.actor_optimizer, agent.actor), [*expected, on_mean.sum(), on_log_std.sum()])
    close(flat(agent.actor), [0.99, 0.99, 0.99, -0.01, -1.51, math.log(0.5) + 0.01])

    # The entropy, 0.29, is above its target, so alpha falls. The gap is above its target, so the multiplier rises.
    close([agent.log_alpha.item(), agent.log_multiplier.item()], [math.log(0.5) - 0.05, math.log(2) + 0.05])
    close(flat(agent.target_critic), 0.75 * old_targets + 0.25 * flat(agent.critic))


@pytest.mark.parametrize(
    ("peng_lambda", "terminated", "continues", "y"),
    [
        (1.0, [0, 0, 1], [1, 1, 0], 1 + 10 / 2 + 100 / 4),
        (1.0, [0, 0, 0], [1, 1, 1], 1 + 10 / 2 + 100 / 4 + 24 / 8),
        (1.0, [0, 0, 0], [1, 0, 0], 1 + 10 / 2 + 16 / 4),  # a time limit after two steps
        (0.0, [0, 0, 1], [1, 1, 0], 1 + 8 / 2),
        (0.25, [0, 0, 1], [1, 1, 0], 1 + (0.75 * 8 + 0.25 * (10 + (0.75 * 16 + 0.25 * 100) / 2)) / 2),
    ],
)
def test_pengs_target(peng_lambda, terminated, continues, y):
    settings = {"n_step": 3, "peng_lambda": peng_lambda, "gamma": 0.5, "cql_weight": 0.0, "layer_norm": False}
    agent = cql.Agent(cql.Args(hidden_sizes=(1,), **settings), BOX)
    assign(agent.critic, [0] * 10)
    assign(agent.target_critic, [1, 0, 0, 8, 0] * 2)  # Q' = (8, 16, 24) after the three steps
    reward, next_obs, zero = tensor([[1.0], [10], [100]]), tensor([1.0, 2, 3]).view(3, 1, 1), torch.zeros(1, 1)
    batch = cql.Batch(zero, zero, reward, next_obs, *(tensor(x).bool()[:, None] for x in (terminated, continues)))
    close((agent.update(batch, only_clone=False)["losses/qf_loss"] / 2).sqrt(), y)


@pytest.mark.parametrize(
    ("only_clone", "relative", "share_of_q", "share_of_cloning"),
    [(False, False, 1, 0.25), (False, True, 1, 0.25 * 7), (True, False, 0, 1), (True, True, 0, 1)],
)
def test_cloning_in_the_actors_loss(only_clone, relative, share_of_q, share_of_cloning, noise_of_one):
    settings = {"n_step": 1, "bc_weight": 0.25, "critic_lr": 0.0, "cql_temperature": 1.0, "layer_norm": False}
    agent = cql.Agent(cql.Args(hidden_sizes=(1,), relative_bc=relative, **settings), BOX)
    assign(agent.critic, [0, 0, 0, 0, -7] * 2)
    assign(agent.actor, [0, 0, 0, 0, -1, 0])  # u ~ N(-1, 1), so the sample is 0, and the data's is 2 deviations away
    zero, never = torch.zeros(1, 1), torch.zeros(1, 1, dtype=torch.bool)
    loss = agent.update(cql.Batch(zero, zero + math.tanh(1), zero, zero[None], never, never), only_clone)
    log_prob = -0.5 - math.log(2 * math.pi) / 2
    close(loss["losses/actor_loss"], log_prob + share_of_q * 7 + share_of_cloning * 2**2 / 2)


@pytest.mark.parametrize(("beta", "weights"), [(0.0, [1, 1]), (0.5, [0.5, 2]), (1.0, [0.25, 4])])
def test_cloning_weights_each_dimension_by_its_variance(beta, weights):
    mean, log_std = torch.zeros(1, 2, requires_grad=True), tensor([[0.5, 2]]).log().requires_grad_()
    action = tensor([[math.tanh(0.5), -1]])  # the second is clipped, so the draws are 0.5 / 0.5 and -1 / 2
    cql.log_likelihood(mean, log_std, action, math.tanh(1), beta).backward()
    close(mean.grad[0], [weights[0] * 1 / 0.5, weights[1] * -0.5 / 2])  # draw / std
    close(log_std.grad[0], [0, weights[1] * (0.25 - 1)])  # draw**2 - 1: the weight itself has no gradient


@pytest.mark.parametrize(
    ("only_clone", "loss"), [(False, 0.25 * 2 * (0.5**2 / 2 + math.log(2))), (True, 0.5 + math.log(2))]
)
def test_only_the_cloning_beside_q_is_weighted_and_clipped(only_clone, loss, noise_of_one):
    settings = {"bc_weight": 0.25, "bc_beta": 0.5, "bc_limit": math.tanh(1), "cql_temperature": 1e-9, "critic_lr": 0.0}
    agent = cql.Agent(cql.Args(hidden_sizes=(1,), n_step=1, layer_norm=False, **settings), BOX)
    assign(agent.critic, [0] * 10)
    assign(agent.actor, [0, 0, 0, 0, 0, math.log(2)])  # u ~ N(0, 2**2)
    zero, never = torch.zeros(1, 1), torch.zeros(1, 1, dtype=torch.bool)
    metrics = agent.update(cql.Batch(zero, zero + math.tanh(2), zero, zero[None], never, never), only_clone)
    close(metrics["losses/actor_loss"], loss)


def tiny_ppo(script, **settings):
    """The logits are (0, s * log 3), and V = 1 + 2 s."""
    args = script.Args(hidden_sizes=(1,), activation="linear", learning_rate=0.1, target_kl=None, **settings)
    learner = ppo.Agent(args, TWO) if script is ppo else central.Agent(args, {"solo": TWO}).learners[0]
    assign(learner, [1, 0] + [0, math.log(3), 0, 0] + [1, 0] + [1, 0])
    learner.return_stats.observe(tensor([[-1.0], [3]]))
    return learner


@each(PPOS)
@pytest.mark.parametrize("copies", [1, 2_100])  # of the batch; a team's critic takes a large one in pieces
def test_ppo_update(script, copies):
    learner = tiny_ppo(script, vf_coef=0.25, ent_coef=0.1, max_grad_norm=0.5)
    obs, action = tensor([[1.0], [0]]), tensor([[1], [0]])
    rest = tensor([0.5, 0.4]).log(), tensor([2.0, -1]), (tensor([7.0, 0]) - 1) / 2  # the returns, standardised
    if script is ppo:
        columns, views = (obs, action, *rest, torch.zeros(2)), []
    else:
        columns, views = (obs, torch.arange(2), torch.zeros(2), action, *rest), [torch.zeros(2, 4)]
    metrics = learner.update(script.Batch(*(x.repeat_interleave(copies, dim=0) for x in columns)), *views)

    # pi = (0.75, 0.5), so the ratios are (1.5, 1.25). The first is clipped; the second, whose advantage is -1, is not.
    entropy = (math.log(4) - 0.75 * math.log(3) + math.log(2)) / 2
    names = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")
    expected = [-(1.2 * 2 - 1.25) / 2, ((3 - 7) ** 2 + 1) / 4 / 2, entropy, (0.75 - math.log(1.5 * 1.25)) / 2, 1]
    close([metrics[name if script is ppo else f"losses/{name}"] for name in names], expected)
    # dL / d logit of action 1: from the entropy in row 0, and from the ratio in row 1. Action 0's is its negative.
    first, second, log3 = 0.1 / 2 * 0.75 * 0.25 * math.log(3), -1.25 * 0.5 / 2, math.log(3)
    values = 0.25 * (3 - 7) / 2, 0.25 * (1 - 0) / 2  # dL / d standardised V
    actor_body, actor_head = [log3 * first, log3 * (first + second)], [-first, first, -first - second, first + second]
    critic = [values[0], sum(values)]
    whole = np.array(actor_body + actor_head + critic + critic)
    close(gradient(learner.optimizer, learner), 0.5 * whole / np.linalg.norm(whole))  # the norm, 1.04, is clipped
    close(flat(learner), [0.9, 0.1] + [0.1, log3 - 0.1, -0.1, 0.1] + [1.1, 0.1] + [1.1, 0.1], 1e-3)


def test_ppo_value_clipping():
    """V is 1, and its targets 3. It has come from 0.9 within the clip, from 0 beyond it, and from 2 the wrong way."""
    agent, ones = tiny_ppo(ppo, clip_vloss=True, vf_coef=1.0, max_grad_norm=None), torch.ones(3)
    batch = ppo.Batch(ones[:, None], ones[:, None].long(), 0 * ones, 0 * ones, 3 * ones, tensor([0.9, 0, 2]))
    close(agent.update(batch)["value_loss"], (2**2 + 2.8**2 + 2**2) / 3)
    close(agent.critic[-1].bias.grad, [2 * (-2 + 0 - 2) / 3])


def test_the_value_is_clipped_around_the_critics_own_last_output(monkeypatch):
    """The rollout's returns move the statistics. Put in the new units, V's old values would lie beyond the clip."""
    agent = tiny_ppo(ppo, clip_vloss=True, vf_coef=1.0, max_grad_norm=None, norm_adv=False)
    seen = batches_of([agent], monkeypatch)
    agent.learn(five_steps(ppo), lr_factor=1.0)
    ((batch, _),) = seen
    close(batch.value, [0, 1, 0, 0, 1])
    ppo.Agent.update(agent, batch)
    close(agent.critic[-1].bias.grad, [2 * (batch.value - batch.returns).mean()])  # every row has its whole gradient


def five_steps(script):
    """A step, a time limit, a termination, a step, and the rollout's end."""
    obs, next_obs = tensor([0.0, 1, 0, 0, 1]).view(5, 1, 1), tensor([1.0, 2, 3, 1, 4]).view(5, 1, 1)
    step, acted = torch.arange(5).view(5, 1), [torch.ones(5, 1, dtype=torch.bool)] * (0 if script is ppo else 2)
    return script.Rollout(obs, torch.ones(5, 1, 1).long(), step + 1.0, next_obs, step == 2, step == 1, *acted)


def batches_of(learners, monkeypatch):
    """What each learner's update would get, in the rollout's order, and how many observations it has seen by then."""
    seen = []
    for script in PPOS:
        monkeypatch.setattr(script, "minibatches", lambda size, args, device: [torch.arange(size)])
    for learner in learners:
        learner.update = lambda *batch, x=learner: seen.append((*batch, x.normalize.count.item())) or {}
    return seen


def test_a_central_critics_agent_learns_only_from_steps_in_which_it_acted(monkeypatch):
    agent = central.Agent(central.Args(gamma=0.5, gae_lambda=1.0, target_kl=None), {"solo": TWO})
    seen = batches_of(agent.learners, monkeypatch)
    agent.learn([five_steps(central)._replace(acted=torch.arange(5).view(5, 1) < 3)], lr_factor=1.0)
    close(agent.learners[0].return_stats.inverse(seen[0][0].returns), [1 + 0.5 * 2, 2, 3])  # V is 0 at first


@each(PPOS)
def test_a_rollout_becomes_a_batch(script, monkeypatch):
    agent = learner = tiny_ppo(script, gamma=0.5, gae_lambda=0.5)
    if script is central:
        agent = central.Agent(learner.args, {"solo": TWO})
        agent.learners[0].load_state_dict(learner.state_dict())
        learner = agent.learners[0]
    seen = batches_of([learner], monkeypatch)
    agent.learn(five_steps(ppo) if script is ppo else [five_steps(central)], lr_factor=1.0)
    ((batch, *_, count),) = seen
    # V = (1, 3, 1, 1, 3) and V' = (3, 5, none, 3, 9), so the TD errors are (1.5, 1.5, 2, 4.5, 6.5).
    advantage = np.array([1.5 + 1.5 / 4, 1.5, 2, 4.5 + 6.5 / 4, 6.5])
    returns = advantage + [1, 3, 1, 1, 3]
    so_far = [-1, 3, *returns]
    close(batch.returns, (returns - np.mean(so_far)) / np.std(so_far))
    close(batch.advantage, (advantage - 3.6) / np.std(advantage))
    close(batch.log_prob.exp(), [0.5, 0.75, 0.5, 0.5, 0.75])
    assert count == 0 and learner.normalize.count == 5  # observations count only after the epochs


def test_ppo_can_standardise_nothing(monkeypatch):
    off = {"normalize_obs": False, "normalize_returns": False, "norm_adv": False}
    agent = tiny_ppo(ppo, **off, gamma=0.5, gae_lambda=0.5)  # so V = s
    agent.normalize.observe(tensor([[5.0], [9]]))
    seen = batches_of([agent], monkeypatch)
    agent.learn(five_steps(ppo), lr_factor=1.0)
    advantage = np.array([1.5 + 2 / 4, 2, 3, 4.5 + 6 / 4, 6])
    close(seen[0][0].advantage, advantage)
    close(seen[0][0].returns, advantage + [0, 1, 0, 0, 1])
    close(seen[0][0].obs[:, 0], [0, 1, 0, 0, 1])


def test_the_central_critic_reads_the_others_and_its_own_reward(monkeypatch):
    settings = {"hidden_sizes": (1,), "activation": "linear", "gamma": 0.5, "gae_lambda": 0.0}
    team = central.Agent(central.Args(normalize_returns=False, target_kl=None, **settings), {"a": TWO, "b": TWO})
    for learner in team.learners:  # V = own obs + 2 * other's obs + 4 if the other picks action 1
        assign(learner.critic, [1, 0, 2, 0, 4, 0] + [1, 0])
        assign(learner.actor[-1], [0, 0, 50, 0])  # a sampled action is always 0
    a = five_steps(central)  # which plays action 1
    b = a._replace(obs=0 * a.obs, next_obs=0 * a.obs, action=0 * a.action, reward=-a.reward)
    seen = batches_of(team.learners, monkeypatch)
    team.learn([a, b], lr_factor=1.0)
    (of_a, views, _), (of_b, _, _) = seen
    close(team.learners[0].critic_input(of_a.obs, views, of_a.start)[1], [1, 1, 0, 1, 0])
    close(team.learners[1].critic_input(of_b.obs, views, of_b.start)[1], [0, 1, 1, 0, 1])
    close(of_a.returns, [1 + 1 / 2, 2 + 2 / 2, 3, 4 + 1 / 2, 5 + 4 / 2])
    # b's next value holds a's next action: the played one within an episode, and a sampled one where it is cut.
    close(of_b.returns, [-1 + 6 / 2, -2 + 4 / 2, -3, -4 + 6 / 2, -5 + 8 / 2])
