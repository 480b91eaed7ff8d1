"""The chain of learning-rate schedulers in ppo_lr_schedule.py."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import ppo_lr_schedule as ppo
from helpers import add_link, close, logged, probe, train

HALVING = {"learning_rate": 1e-3, "lr_const_factor": 0.1, "lr_const_iters": 3, "lr_exp_decay": 0.5}
HALVING_RATES = [1e-4, 5e-5, 2.5e-5, 1.25e-4, 6.25e-5]
FLAT = {"lr_const_iters": 0, "lr_exp_decay": 1.0}


@pytest.mark.parametrize(("epochs", "minibatches"), [(1, 1), (3, 4)])
def test_the_schedule_steps_once_an_iteration(epochs, minibatches):
    result = train(ppo, 5, **HALVING, update_epochs=epochs, num_minibatches=minibatches, as_test=True)
    close(logged(result, "charts/learning_rate"), HALVING_RATES, 1e-10)


def test_the_first_iteration_trains_at_the_scheduled_rate():
    scheduled, plain = train(ppo, 1, **HALVING), train(ppo, 1, learning_rate=1e-4, **FLAT)
    first, second = (ppo.load(x["run_dir"]).parameters() for x in (scheduled, plain))
    close(*(torch.nn.utils.parameters_to_vector(x).detach() for x in (first, second)), 1e-7)
    close(logged(scheduled, "charts/learning_rate"), [1e-4], 1e-10)


@pytest.mark.parametrize("first", [2, 3, 4])
def test_a_resumed_run_continues_the_rates(first):
    result = ppo.train(ppo.Args(resume=train(ppo, first, **HALVING)["run_dir"], total_timesteps=200))
    close(logged(result, "charts/learning_rate"), HALVING_RATES, 1e-10)


def test_annealing_follows_a_budget_that_has_grown():
    first = train(ppo, 2, learning_rate=1e-3, anneal_lr="linear", **FLAT)
    result = ppo.train(ppo.Args(resume=first["run_dir"], total_timesteps=200))
    close(logged(result, "charts/learning_rate"), [1e-3, 5e-4, 6e-4, 4e-4, 2e-4], 1e-10)


def chain_rates(args, iterations):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], args.learning_rate), []
    schedule = ppo.make_schedulers(optimizer, args, iterations)
    for _ in range(iterations):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return rates


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr_const_factor": 0.1}, [1, 1, 1, 1]),
        ({"lr_warmup_iters": 3}, [0.25, 0.5, 0.75, 1]),
        ({"anneal_lr": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"anneal_lr": "cosine"}, [1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]),
    ],
)
def test_each_link(settings, expected):
    close(chain_rates(ppo.Args(learning_rate=1.0, **FLAT, **settings), 4), expected, 1e-7)


@given(
    st.builds(
        ppo.Args,
        lr_const_factor=st.floats(0.01, 1),
        lr_const_iters=st.integers(0, 12),
        lr_exp_decay=st.floats(0.1, 1),
        lr_warmup_iters=st.integers(0, 12),
        anneal_lr=st.sampled_from(["none", "linear", "cosine"]),
    ),
    st.integers(1, 40),
)
def test_the_chain_matches_its_closed_form(args, iterations):
    expected = [ppo.scheduled_rate(args, k, iterations) for k in range(iterations)]
    np.testing.assert_allclose(chain_rates(args, iterations), expected, rtol=1e-9, atol=1e-30)


def test_as_test_notices_a_chain_that_left_its_closed_form(monkeypatch):
    add_link(monkeypatch, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.7))
    with pytest.raises(ppo.RunFailed, match="iteration 1"):
        train(ppo, 3, as_test=True)


def test_a_huge_budget_starts_at_once():
    assert train(ppo, 10**12, stop_reward=0, eval_every=1)["steps"] < 80


def test_a_further_link_multiplies_the_chain_and_resumes(monkeypatch):
    add_link(monkeypatch, lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.1))
    train(ppo, 3, run_dir="run", update_epochs=1, **HALVING, **probe(ppo))
    result = ppo.train(ppo.Args(resume="run", total_timesteps=200))
    expected = np.multiply([1, 1, 0.1, 0.1, 0.01], HALVING_RATES)
    np.testing.assert_allclose(logged(result, "charts/learning_rate"), expected, rtol=1e-6)


def test_a_scheduler_that_sets_the_rate_works_alone_and_resumes(monkeypatch):
    def make_schedulers(optimizer, args, iterations):
        return lr_scheduler.LambdaLR(optimizer, lambda k: (k + 1) / 10)

    monkeypatch.setattr(ppo, "make_schedulers", make_schedulers)
    train(ppo, 3, run_dir="run", update_epochs=1, learning_rate=1e-3, **probe(ppo))
    result = ppo.train(ppo.Args(resume="run", total_timesteps=200))
    close(logged(result, "charts/learning_rate"), [1e-4, 2e-4, 3e-4, 4e-4, 5e-4], 1e-10)


@pytest.mark.parametrize(("steps", "num_envs"), [(25_000, 16), (150_000, 16), (150_000, 1), (10**6, 16), (10**9, 1)])
def test_the_default_chain_leaves_a_rate_for_any_budget(steps, num_envs):
    args = ppo.Args(total_timesteps=steps, num_envs=num_envs)
    _, iterations = ppo.plan_iterations(args)
    expected = max(0.2, 0.99**iterations)
    close(ppo.scheduled_rate(args, iterations, iterations) / args.learning_rate, expected)
