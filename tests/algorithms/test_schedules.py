"""The chain of learning-rate schedulers in ppo_lr_schedule.py."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import ppo_lr_schedule as ppo
from helpers import checkpoint, close, logged, probe, train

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
    optimizer, schedule, rates = (
        torch.optim.SGD([torch.zeros(1)], args.learning_rate),
        ppo.Schedule(args, iterations),
        [],
    )
    for _ in range(iterations):
        schedule.apply(optimizer)
        rates.append(optimizer.param_groups[0]["lr"])
        schedule.step(None)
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
    add_link(monkeypatch, LINKS["ExponentialLR"])
    with pytest.raises(ppo.RunFailed, match="iteration 1"):
        train(ppo, 3, as_test=True)


@pytest.mark.parametrize(("decay", "warned"), [(0.3, True), (0.99, False)])
def test_a_vanishing_rate_gets_a_warning(decay, warned, capsys):
    train(ppo, 20, lr_exp_decay=decay, update_epochs=1)
    assert ("thousandth" in capsys.readouterr().err) == warned


def test_a_huge_budget_starts_at_once():
    assert train(ppo, 10**12, stop_reward=0, eval_every=1)["steps"] < 80


LINKS = {
    "LambdaLR": lambda x: lr_scheduler.LambdaLR(x, lambda k: k / 4),  # from 0, as warm-ups often are
    "MultiplicativeLR": lambda x: lr_scheduler.MultiplicativeLR(x, lambda k: 0.8),
    "StepLR": lambda x: lr_scheduler.StepLR(x, 2),
    "MultiStepLR": lambda x: lr_scheduler.MultiStepLR(x, [1, 4]),
    "ConstantLR": lambda x: lr_scheduler.ConstantLR(x, 0.5, 4),
    "LinearLR": lambda x: lr_scheduler.LinearLR(x),
    "ExponentialLR": lambda x: lr_scheduler.ExponentialLR(x, 0.7),
    "PolynomialLR": lambda x: lr_scheduler.PolynomialLR(x, 5, 2),
    "CosineAnnealingLR": lambda x: lr_scheduler.CosineAnnealingLR(x, 4, eta_min=1e-4),
    "CosineAnnealingWarmRestarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 2),
    "CyclicLR": lambda x: lr_scheduler.CyclicLR(x, 1e-4, 2e-3, step_size_up=2),
    "OneCycleLR": lambda x: lr_scheduler.OneCycleLR(x, 2e-3, total_steps=5, pct_start=0.5),
    "ReduceLROnPlateau": lambda x: lr_scheduler.ReduceLROnPlateau(x, "max", factor=0.5, patience=1),
    "SequentialLR": lambda x: lr_scheduler.SequentialLR(x, [LINKS["LinearLR"](x), LINKS["ExponentialLR"](x)], [2]),
    "ChainedScheduler": lambda x: lr_scheduler.ChainedScheduler([LINKS["StepLR"](x), LINKS["ExponentialLR"](x)]),
}


def add_link(monkeypatch, link):
    plain = ppo.make_schedulers
    monkeypatch.setattr(ppo, "make_schedulers", lambda new, *rest: [*plain(new, *rest), link(new())])


def test_the_links_here_are_all_of_torchs():
    assert set(lr_scheduler.__all__) - set(LINKS) == {"LRScheduler"}


@pytest.mark.parametrize("name", LINKS)
def test_any_scheduler_joins_the_chain_and_resumes(name, monkeypatch):
    optimizer = torch.optim.Adam([torch.zeros(1)], 1e-3)
    scheduler, alone, betas = LINKS[name](optimizer), [], []
    for _ in range(5):
        alone.append(optimizer.param_groups[0]["lr"])
        betas.append(optimizer.param_groups[0]["betas"])
        optimizer.step()
        scheduler.step(*[1.0] if name == "ReduceLROnPlateau" else [])  # the probe's return
    assert len(set(alone)) > 1

    add_link(monkeypatch, LINKS[name])
    train(ppo, 3, run_dir="run", update_epochs=1, **HALVING, **probe(ppo))
    result = ppo.train(ppo.Args(resume="run", total_timesteps=200))
    expected = np.multiply(alone, HALVING_RATES) / 1e-3
    np.testing.assert_allclose(logged(result, "charts/learning_rate"), expected, rtol=1e-6, atol=1e-30)
    assert checkpoint("run")["parts"][".optimizer"]["param_groups"][0]["betas"] == betas[-1]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_is_a_return_that_stops_rising(mode, monkeypatch):
    add_link(monkeypatch, lambda x: lr_scheduler.ReduceLROnPlateau(x, mode, factor=0.5, patience=0))
    schedule, optimizer = ppo.Schedule(ppo.Args(**FLAT), 9), torch.optim.Adam([torch.zeros(1)])
    schedule.replay(4, [1.0, None, 2.0, 3.0])
    assert schedule.apply(optimizer) == 1
    schedule.step(2.0)
    assert schedule.apply(optimizer) == 0.5


def test_a_link_that_cannot_work_is_refused_by_name(monkeypatch, tmp_path):
    add_link(monkeypatch, LINKS["OneCycleLR"])
    with pytest.raises(ppo.BadInput, match="OneCycleLR must last 6 iterations"):
        train(ppo, 6)
    shared = torch.optim.Adam([torch.zeros(1)])
    monkeypatch.setattr(ppo, "make_schedulers", lambda *_: [LINKS[x](shared) for x in ("LambdaLR", "StepLR")])
    with pytest.raises(ppo.BadInput, match="LambdaLR shares an optimiser"):
        train(ppo)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("steps", "num_envs"), [(25_000, 32), (150_000, 32), (150_000, 1), (10**6, 32), (10**9, 1)])
def test_the_default_chain_leaves_a_rate_for_any_budget(steps, num_envs):
    args = ppo.Args(total_timesteps=steps, num_envs=num_envs)
    _, iterations = ppo.plan_iterations(args)
    expected = max(0.2, 0.99**iterations)
    close(ppo.scheduled_rate(args, iterations, iterations) / args.learning_rate, expected)
