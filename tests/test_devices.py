"""Every --cuda path, on the stand-in of stand_in_gpu.py. The tests that take `gpu` also run on a real one, if any."""

import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import ONLINE, SCRIPTS, both_tiers, budget, checkpoint, close, each, probe, train, train_companion, weights
from stand_in_gpu import stand_in_gpu

OPTIONS = [
    (ddpg, {"prioritized": True, "noise": "ou"}),
    (ddpg, {"caution": 4, "recency": 3, "learning_starts": 10}),
    (cql, {"lagrange_target": 1.0, "bc_updates": 10}),
    (ppo, {"env_id": "probe_envs:Walk-v0", "target_kl": 0.1}),
    (ppo, {"env_id": "CartPole-v1", "env_kwargs": "{}", "native_envs": True}),
    (central, {"env_id": "probe_envs:Unlike", "env_kwargs": "{}"}),
    (central, {"env_id": "probe_envs:Shifts", "env_kwargs": "{}", "share_parameters": True}),
]


@pytest.fixture(params=["stand-in", "real"])
def gpu(request):
    if request.param == "stand-in":
        with stand_in_gpu():
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("needs a GPU")


@pytest.mark.parametrize(("script", "options"), OPTIONS)
def test_train_resume_evaluate_and_load(script, options, gpu, monkeypatch):
    places, plain = [], script.Run.finish
    monkeypatch.setattr(
        script.Run, "finish", lambda run: places.append(next(run.agent.parameters()).is_cuda) or plain(run)
    )
    train(script, 1, run_dir="run", cuda=True, **probe(script, "Walk") | options)
    result = script.train(script.Args(resume="run", **budget(script, 2)))
    assert script.train(script.Args(resume="run", eval_only=True))["eval_return"] == result["eval_return"]
    train(script, 1, init_from="run", cuda=True, **probe(script, "Walk") | options)
    assert places == [True] * 3 and result["steps"] >= 80
    assert not any(x.is_cuda for x in script.load("run").state_dict().values())


@each(SCRIPTS)
def test_an_agent_answers_alike_on_both_devices(script, gpu, monkeypatch):
    result = train(script, **probe(script, "Walk"))
    expected, agent = helpers.value(script, result, [[0.5], [-1]]), script.load(result["run_dir"]).to("cuda")
    monkeypatch.setattr(script, "load", lambda run_dir: agent)
    close(helpers.value(script, result, [[0.5], [-1]]), expected, 1e-4)


@pytest.mark.parametrize(("script", "settings"), [*((x, probe(x, "Walk")) for x in SCRIPTS), (ppo, {}), (central, {})])
def test_a_companion_ends_with_its_full_scripts_weights(script, settings, gpu):
    agent = train_companion(script, cuda=True, **settings)
    assert all(x.is_cuda for x in agent.state_dict().values())
    full = script.load(train(script, **both_tiers(script, cuda=True, **settings))["run_dir"])
    for name, weight in full.named_parameters():
        close(agent.get_parameter(name).cpu(), weight.detach())


@pytest.mark.slow
def test_cql_resumes_bit_for_bit_and_a_stay_on_the_cpu_keeps_the_gpus_random_state(gpu):
    settings = {"cuda": True, "anneal_lr": "none", **probe(cql, "Walk")}
    unbroken = train(cql, 2, **settings)
    train(cql, 1, run_dir="run", **settings)
    state = checkpoint("run")["random_state"][-1]
    stay = helpers.run(helpers.command(cql, resume="run"), env=helpers.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU" in stay.stderr and torch.equal(checkpoint("run")["random_state"][-1], state)
    cql.train(cql.Args(resume="run", stop_iters=2))
    assert torch.equal(weights("run"), weights(unbroken["run_dir"]))


@each(ONLINE)
@pytest.mark.parametrize("tier", ["full", "minimal"])
def test_an_env_step_makes_one_copy_each_way(script, tier):
    settings = {"cuda": True, "num_envs": 1, **probe(script, length=100)}
    settings |= {"learning_starts": 10} if script is ddpg else {"num_steps": 40}
    counts = []
    for units in (1, 2):
        with stand_in_gpu() as gpu:
            (train if tier == "full" else train_companion)(script, units, **settings)
        counts.append(np.array([gpu.copies["to"], gpu.copies["from"]]))
    extra = counts[1] - counts[0] - 40  # beyond one for each of the 40 further steps: the logs, or a whole rollout
    assert (extra >= 0).all() and (extra <= (0 if (script, tier) == (ddpg, "full") else 6, 2)).all()


def test_the_buffer_is_no_larger_than_the_budget():
    with stand_in_gpu() as gpu:
        train(ddpg, 1, cuda=True, run_dir="run", **probe(ddpg))
        assert gpu.largest == 40
        ddpg.train(ddpg.Args(resume="run", total_timesteps=50))
        ddpg.train(ddpg.Args(resume="run", total_timesteps=10))
    assert gpu.largest == len(checkpoint("run")["parts"]["buffer"]["filled"]["obs"]) == 50


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("critic_loss", lambda error, weight: (torch.ones(len(error)) * error).mean(), "same device"),
        ("as_numpy", lambda batch, single: batch.numpy()[0], "to numpy"),
    ],
)
def test_the_stand_in_catches_a_planted_fault(name, fault, message, monkeypatch):
    monkeypatch.setattr(ddpg, name, fault)
    train(ddpg, **probe(ddpg))  # the CPU does not notice
    with stand_in_gpu(), pytest.raises((RuntimeError, TypeError), match=message):
        train(ddpg, cuda=True, **probe(ddpg))
