from types import SimpleNamespace

import pytest
import torch
from torch import tensor

import ppo_lr_schedule as ppo
from helpers import ROOT, close


def test_gae():
    # Env 0 runs on, env 1 terminates at step 1, and env 2 is cut off there. Every delta is 1 + 0.5 * 4 - 2 = 1, but for
    # the termination's, 1 - 2 = -1. Each step back carries gamma * lambda = 1/4.
    terminated, truncated = torch.zeros(2, 3, 3, dtype=torch.bool)
    terminated[1, 1] = truncated[1, 2] = True
    rollout = SimpleNamespace(reward=torch.ones(3, 3), terminated=terminated, truncated=truncated)
    advantage = ppo.gae(rollout, torch.full((3, 3), 2.0), torch.full((3, 3), 4.0), 0.5, 0.5)
    close(advantage.T, [[1.3125, 1.25, 1], [0.75, -1, 1], [1.25, 1, 1]])


def test_no_gain_beyond_the_clip_but_always_a_way_back():
    agent = ppo.Agent(ppo.Args(), {"obs_size": 1, "counts": 2, "start": 0, "dtype": "int64"})
    old_log_prob = (0.5 / tensor([1.5, 0.5, 1.5, 0.5])).log().requires_grad_()  # so these are the ratios
    zeros = torch.zeros(4, 1)
    advantage = tensor([1.0, 1, -2, -2])
    metrics = agent.update(ppo.Batch(zeros, zeros.long(), old_log_prob, advantage, zeros[:, 0], zeros[:, 0]))
    close(metrics["policy_loss"], -(1.2 + 0.5 - 3 - 1.6) / 4)
    close(old_log_prob.grad, [0, 0.5 / 4, -3 / 4, 0])


@pytest.mark.parametrize(("unit", "expected"), [(1, [-1, 1]), (1e-12, [-1, 1]), (0, [0, 0])])
def test_advantages_are_standardised(unit, expected):
    close(ppo.standardized(unit * tensor([3.0, 7])), expected)


def test_explained_variance():
    close(ppo.explained_variance(tensor([1.0, 3]), tensor([0.0, 4])), 0.75)
    close(ppo.explained_variance(tensor([1.0, 3]), tensor([2.0, 2])), 0)


def test_the_distributions_match_torch():
    torch.manual_seed(0)
    output, action = torch.randn(7, 6), tensor([[1, 2]] * 7)
    head = ppo.Categorical({"counts": [2, 3], "start": [0, 0], "dtype": "int64"})
    parts = [torch.distributions.Categorical(logits=x) for x in (output[:, :2], output[:, 3:])]
    log_prob, entropy = head.log_prob_and_entropy(output, action)
    close(log_prob, parts[0].log_prob(action[:, 0]) + parts[1].log_prob(action[:, 1]))
    close(entropy, (parts[0].entropy() + parts[1].entropy()).mean())
    draws = head.sample(output[:1].repeat(40_000, 1))
    for column, part in zip(draws.T, parts, strict=True):
        close(column.bincount() / 40_000, part.probs[0], 0.01)

    head = ppo.Gaussian({"low": [-1.0] * 6, "high": [1.0] * 6, "dtype": "float32"})
    normal = torch.distributions.Normal(output, head.log_std.detach().exp())
    log_prob, entropy = head.log_prob_and_entropy(output, 2 * output)
    close(log_prob, normal.log_prob(2 * output).sum(1), 1e-4)
    close(entropy, normal.entropy().sum(1).mean())


def test_the_paper_preset_has_the_settings_of_the_authors_code():
    expected = {"learning_rate": 3e-4, "anneal_lr": "linear", "lr_const_iters": 0, "lr_exp_decay": 1, "gamma": 0.99}
    expected |= {"num_envs": 1, "num_steps": 2048, "update_epochs": 10, "num_minibatches": 32, "gae_lambda": 0.95}
    expected |= {"normalize_obs": True, "norm_adv": True, "normalize_returns": False}
    expected |= {"target_kl": None, "max_grad_norm": None, "hidden_gain": 2**0.5}
    assert expected.items() <= vars(ppo.Args(preset="paper")).items()


def test_a_stored_run_keeps_the_defaults_of_its_release():
    args = ppo.Args(resume=ROOT / "tests/fixtures/format-4/release-0.3.0/ppo_lr_schedule")
    assert (args.learning_rate, args.gamma, args.target_kl, args.hidden_gain) == (5e-3, 0.99, None, 2**0.5)


@pytest.mark.slow
def test_the_defaults_balance_the_pole():
    assert ppo.train(ppo.Args(stop_reward=475, total_timesteps=50_000))["reached_stop_reward"]
