"""Every --cuda path, on the stand-in of stand_in_gpu.py. The tests that take `gpu` also run on a real one, if any."""

import pytest
import torch

import cql
import ddpg
import devices
import helpers
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import ONLINE, SCRIPTS, budget, checkpoint, close, each, probe, train, weights
from stand_in_gpu import stand_in_gpu

OPTIONS = [
    (ddpg, {"prioritized": True, "noise": "ou", "learning_starts": 10}),
    (ddpg, {"num_critics": 2, "learning_starts": 10}),
    (cql, {"lagrange_target": 1.0, "bc_updates": 10}),
    (ppo, {"env_id": "probe_envs:Walk-v0", "target_kl": 0.1}),
    (ppo, {"env_id": "CartPole-v1", "env_kwargs": "{}"}),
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
    places, plain = [], script.Run.opened
    monkeypatch.setattr(
        script.Run, "opened", lambda run: places.append(next(run.agent.parameters()).is_cuda) or plain(run)
    )
    train(script, 1, run_dir="run", cuda=True, **probe(script, "Walk") | options)
    result = script.train(script.Args(resume="run", **budget(script, 2)))
    close(script.train(script.Args(resume="run", eval_only=True))["eval_return"], result["eval_return"], 1e-4)
    train(script, 1, init_from="run", cuda=True, **probe(script, "Walk") | options)
    assert places == [True] * 3 and result["steps"] >= 80
    assert not any(x.is_cuda for x in script.load("run").state_dict().values())


@each(SCRIPTS)
def test_an_agent_answers_alike_on_both_devices(script, gpu, monkeypatch):
    result = train(script, **probe(script, "Walk"))
    expected, agent = helpers.value(script, result, [[0.5], [-1]]), script.load(result["run_dir"]).to("cuda")
    monkeypatch.setattr(script, "load", lambda run_dir: agent)
    close(helpers.value(script, result, [[0.5], [-1]]), expected, 1e-4)


def test_cql_resumes_bit_for_bit(gpu):
    settings = {"cuda": True, "anneal_lr": "none", "updates_per_iter": 5, **probe(cql, "Walk")}
    unbroken = train(cql, 2, **settings)
    train(cql, 1, run_dir="run", **settings)
    cql.train(cql.Args(resume="run", stop_iters=2))
    assert torch.equal(weights("run"), weights(unbroken["run_dir"]))


@each(ONLINE)
def test_an_env_step_waits_for_the_gpu_at_most_twice(script):
    settings = {"cuda": True, "num_envs": 1, "total_timesteps": 1, **probe(script, length=100)}
    counts = []
    for steps in (20, 40):  # in one rollout, so that all else costs the same
        more = {"learning_starts": 10, "total_timesteps": steps} if script is ddpg else {"num_steps": steps}
        with stand_in_gpu() as gpu:
            train(script, **settings | more)
        counts.append(gpu.copies.total())
    assert 20 <= counts[1] - counts[0] <= 40


@each(SCRIPTS)
def test_an_update_copies_nothing_between_host_and_device(script, monkeypatch):
    def watched(*args, **options):
        before = gpu.copies.total()
        result = plain(*args, **options)
        copies.append(gpu.copies.total() - before)
        return result

    owner = central.Learner if script is central else script.Agent
    plain, copies = owner.update, []
    monkeypatch.setattr(owner, "update", watched)
    fewer = {ddpg: {"utd_ratio": 0.1}, cql: {"updates_per_iter": 3}}.get(script, {"update_epochs": 1})
    with stand_in_gpu() as gpu:
        train(script, 2, cuda=True, **fewer, **probe(script, "Walk"))
    assert set(copies) == {0}


def test_the_buffer_is_no_larger_than_the_budget():
    with stand_in_gpu() as gpu:
        train(ddpg, 1, cuda=True, run_dir="run", **probe(ddpg))
        assert gpu.largest == 40
        ddpg.train(ddpg.Args(resume="run", total_timesteps=50))
        ddpg.train(ddpg.Args(resume="run", total_timesteps=10))
    assert gpu.largest == len(checkpoint("run")["parts"]["buffer"]["filled"]["obs"]) == 50


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda scale, action: torch.ones(1) * action, "same device"),
        (lambda scale, action: torch.tensor(action.numpy()), "to numpy"),
    ],
)
def test_the_stand_in_catches_a_planted_fault(fault, message, monkeypatch):
    monkeypatch.setattr(ddpg.ActionScale, "forward", fault)
    train(ddpg, **probe(ddpg))  # the CPU does not notice
    with stand_in_gpu(), pytest.raises((RuntimeError, TypeError), match=message):
        train(ddpg, cuda=True, **probe(ddpg))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fault"), [("ddpg", False), ("ppo", False), ("ppo", True)])
def test_the_benchmark_tells_a_wrong_update_from_a_right_one(name, fault, monkeypatch):
    def train_tiny(case, plain=devices.train, **settings):
        if "resume" not in settings:
            settings |= {"hidden_sizes": (4,)} | ({"num_envs": 2} if name == "ppo" else {})
            settings |= {"gamma": 0.0} if fault and settings["run_dir"] == "gpu" else {}
        return plain(case, **settings | {"compile": False})  # the stand-in cannot be traced

    monkeypatch.setattr(devices, "train", train_tiny)
    with stand_in_gpu():
        from_cpu, from_plain, resumes = devices.check(devices.CASES[name])
    assert (from_cpu > devices.TOLERANCE) == fault and from_plain == 0 and resumes
