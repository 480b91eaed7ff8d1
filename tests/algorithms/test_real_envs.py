"""The habits of users' envs and wrappers: each gives the right result, or stops the run."""

import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import ONLINE, SCRIPTS, budget, checkpoint, each, logged, probe, saved_steps, small, train, weights
from probe_envs import MISFITS


def quirky(script, quirk):
    return probe(script, "Quirky", quirk=quirk)


@each(SCRIPTS)
def test_harmless_quirks_change_nothing(script, capsys):
    brief = {"updates_per_iter": 3} if script is cql else {}
    plain = weights(train(script, 1, **brief, **probe(script, "Walk"))["run_dir"])
    for quirk in ("array reward", "array flags", "varying info", "integer box", "prints", "autograd", "seeds torch"):
        status, output = helpers.main(script, helpers.flags(small(script, 1, **brief, **quirky(script, quirk))), capsys)
        assert status == 0 and torch.equal(weights(json.loads(output.out)["run_dir"]), plain), quirk


@each(SCRIPTS)
@pytest.mark.parametrize("quirk", ["wrong size", "vector reward", "old step", "reset without info"])
def test_a_broken_env_is_never_learnt_from(script, quirk):
    with pytest.raises((ValueError, RuntimeError)):  # the library's own error, or BadInput
        train(script, 1, run_dir="run", **quirky(script, quirk))
    assert saved_steps("run") < 0


@each(SCRIPTS)
def test_an_observation_whose_changes_float32_would_lose_is_refused(script):
    with pytest.raises(script.BadInput, match="subtract an offset"):
        train(script, 5, **quirky(script, "far from zero"))


@each((ddpg, central))
def test_a_large_observation_that_moves_far_is_taken(script):
    assert train(script, 5, **quirky(script, "large and lively"))["steps"] == 200


@each((ddpg, cql, ppo))
@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_a_wrapper_with_running_statistics_is_refused(script, wrapper, monkeypatch):
    plain = gym.make
    monkeypatch.setattr(gym, "make", lambda name, **x: gym.wrappers.ClipReward(wrapper(plain(name, **x)), -1, 1))
    with pytest.raises(script.BadInput, match="the agent scales both"):
        train(script)


def test_training_sees_an_edit_that_is_no_wrapper(monkeypatch):
    def fragile(name, plain=gym.make):
        env = plain(name)
        env.unwrapped.theta_threshold_radians = 0
        return env

    monkeypatch.setattr(gym, "make", fragile)
    assert set(logged(train(ppo), "charts/episodic_length")) == {1}


def noted(kind, path="log.txt"):
    """What a Quirky env has written down since the last call: its first observations, or the actions that it got."""
    lines = Path(path).read_text().splitlines()
    Path(path).unlink()
    return sorted(x for x in lines if x.startswith(kind))


@pytest.mark.parametrize(("script", "workers"), [*((x, False) for x in ONLINE), (ddpg, True), (ppo, True)])
def test_envs_that_use_the_global_generators_draw_apart_also_after_a_resume(script, workers):
    settings = {"eval_episodes": 0, **probe(script, "Quirky", quirk="global generators", log="log.txt")}
    settings |= {"subprocess_envs": True} if workers else {}
    train(script, 1, run_dir="run", **settings)
    first = noted("first")
    train(script, 1, **settings)
    assert noted("first") == first and len(set(first)) == len(first) >= 10
    for go_on in ({"resume": "run", **budget(script, 2)}, small(script, 1, seed=2, **settings)):
        script.train(script.Args(**go_on))
        assert not set(first) & set(noted("first"))


@each(ONLINE)
def test_an_env_that_seeds_torch_does_not_freeze_exploration(script):
    settings = {"eval_episodes": 0, **probe(script, "Quirky", quirk="seeds torch", log="log.txt")}
    for seed in (1, 2):
        train(script, 1, seed=seed, **settings)
    inside = [x for x in noted("action") if abs(float(x.split()[1])) < 1]
    assert len(set(inside)) == len(inside) > 60


@each(helpers.PPOS)
@pytest.mark.parametrize("quirk", MISFITS)
def test_an_observation_outside_its_discrete_space_is_never_learnt_from(script, quirk):
    with pytest.raises((ValueError, RuntimeError)):
        train(script, run_dir="run", **quirky(script, quirk))
    assert saved_steps("run") < 0


@each(SCRIPTS)
def test_tiny_observations_are_learnt_from_as_any_others(script):
    faster = {
        ddpg: {"actor_lr": 1e-2, "critic_lr": 1e-2},
        central: {"learning_rate": 1e-2},
        cql: {"cql_weight": 0.0, "conservatism": 0.1, "actor_lr": 1e-2, "critic_lr": 1e-2},
    }
    settings = {"gamma": 0.0, "eval_episodes": 4, **faster.get(script, {})}
    assert train(script, 6, **settings, **probe(script, "Units", unit=1e-9))["eval_return"] > 3.5  # of 5; chance is 0


@pytest.mark.slow
@each((ppo, central))
def test_the_defaults_learn_with_many_actions(script):
    result = script.train(script.Args(total_timesteps=60_000, eval_episodes=50, **probe(script, "Aim")))
    assert result["eval_return"] > 0.2


@each(ONLINE)
def test_the_policy_stops_changing_when_learning_does(script):
    annealing = {
        ddpg: {"anneal_lr_after": 0, "utd_ratio": 0.05},
        central: {"anneal_lr": "linear"},
        ppo: {"lr_exp_decay": 0.3},
    }[script]
    means = []

    def note(steps, _):
        mean = next(x for name, x in checkpoint("run", "best.pt")["parts"]["agent"].items() if "normalize.mean" in name)
        means.append(mean.item())

    settings = small(script, 20, run_dir="run", eval_every=40 if script is ddpg else 1, **probe(script, "Drift"))
    script.train(script.Args(**settings | annealing), note)
    assert 0 <= means[-1] - means[-2] < 1.5  # the observations move by 20, and their plain mean by 10


@each(SCRIPTS)
def test_the_order_of_a_dicts_keys_is_kept(script):
    agent = script.load(train(script, 1, run_dir="run", **probe(script, obs="ba"))["run_dir"])
    assert agent.spaces.get("solo", agent.spaces)["obs_keys"] == ["b", "a"]
    with pytest.raises(script.BadInput, match="does not fit"):
        script.train(script.Args(resume="run", eval_only=True, **probe(script, obs="ab")))
    with pytest.raises(script.BadInput, match=r"--init-from needs the same features: it has \['b', 'a'\]"):
        train(script, 1, init_from="run", **probe(script, obs="ab"))
    with pytest.raises(script.BadInput, match="gymnasium.spaces.flatten"):
        helpers.predict(script, agent, np.zeros((4, 1)))  # one feature would be broadcast over both


@each(helpers.PPOS)
def test_a_policy_that_must_stay_mixed_can_be_sampled(script):
    result = train(script, 1, run_dir="run", learning_rate=1e-4, **probe(script, "Corridor"))
    assert result["eval_return"] == -100
    sampled = script.train(script.Args(resume="run", eval_only=True, eval_sampled=True, eval_episodes=50))
    assert -20 < sampled["eval_return"] < -8  # a fair coin gets -12


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_rllibs_all_key_ends_the_episode(end):
    result = train(central, env_id="probe_envs:Relay", env_kwargs={"end": end})
    assert result["train_return"] == result["eval_return"] == 10


@each(ONLINE)
def test_an_env_that_opens_only_once(script, capsys):
    settings = {"num_envs": 1, **quirky(script, "only one")}
    assert train(script, eval_episodes=0, **settings)["eval_return"] is None
    with pytest.raises(AssertionError, match="licence"):
        train(script, run_dir="run", **settings)
    assert saved_steps("run") == 80
    status, output = helpers.main(script, ["--resume", "run", "--eval-episodes", "0"], capsys)
    assert status == 0 and json.loads(output.out)["steps"] == 80


@each(ONLINE)
@pytest.mark.parametrize("fault", ["raise", "exit", "reward", "observation"])
def test_a_fault_in_the_env_loses_nothing(script, fault, capsys):
    error, message = {"raise": (ValueError, "own bug"), "exit": (SystemExit, "3")}.get(fault, (script.RunFailed, fault))
    with pytest.raises(error, match=message):
        train(script, 5, run_dir="run", **probe(script, fault=fault, after=50, length=3, end="truncated"))
    steps = saved_steps("run")
    assert 100 <= steps <= 120 and f"at step {steps}" in capsys.readouterr().err  # a team may play its rollout out
    assert weights("run").isfinite().all()
    assert script.train(script.Args(resume="run", **budget(script, 4)))["steps"] == 160


@each(helpers.PPOS)
def test_a_rollout_that_broke_off_is_played_again_whole(script, monkeypatch):
    with pytest.raises(ValueError, match="own bug"):
        train(script, 4, run_dir="run", **probe(script, fault="raise", after=59))  # one step short of a rollout
    shapes, plain = [], script.gae
    monkeypatch.setattr(script, "gae", lambda x, *rest: shapes.append(x.reward.shape) or plain(x, *rest))
    assert script.train(script.Args(resume="run"))["iterations"] == 4 and shapes == [(20, 2)] * 2


@each(ONLINE)
def test_a_crash_at_step_0_leaves_the_folder_free(script):
    with pytest.raises(ValueError, match="the user's own bug"):
        train(script, run_dir="run", **probe(script, fault="raise"))
    assert train(script, run_dir="run", **probe(script))["steps"] == 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGINT, True)]
)
def test_a_second_signal_saves_and_ends_a_run_whose_env_hangs(number, workers):
    settings = small(ddpg, run_dir="run", **probe(ddpg, fault="hang", after=10))
    with helpers.started(ddpg, subprocess_envs=workers, **settings) as process:
        helpers.wait_for(Path("hanging").exists)
        os.killpg(process.pid, number)
        process.join(0.5)
        assert process.is_alive()
        os.killpg(process.pid, number)
        assert helpers.exit_status(process) == 128 + number
    assert saved_steps("run") == 20


def test_a_pettingzoo_id_runs():
    settings = {"env_id": "mpe/simple_spread-v4", "env_kwargs": '{"max_cycles": 3}'}
    assert len(train(central, 1, **settings)["agent_returns"]) == 3
    with pytest.raises(central.BadInput, match="check --env-id.*nope"):
        train(central, env_id="sisl/nope-v0")


def test_a_turn_based_env_is_learnt_through_pettingzoos_converter():
    assert train(central, 10, env_id="turn_based_env")["agent_returns"] == {"a": 1, "b": 1}


@each(SCRIPTS)
def test_the_unit_of_reward_does_not_matter(script):
    def outcome(unit):
        result = train(script, 3, **probe(script, "Scaled", unit=unit))
        action = helpers.predict(script, script.load(result["run_dir"]), [0.5])[0]
        return action, helpers.value(script, result, [0.5]) / unit, result["eval_return"] / unit

    plain = outcome(1)
    for unit in (2**-10, 2**10):  # powers of two, so that rounding is alike too
        np.testing.assert_allclose(outcome(unit), plain, rtol=1e-4)


@each(SCRIPTS)
def test_a_run_starts_from_anothers_weights(script):
    first = train(script, **probe(script, "Walk"))
    frozen = {"actor_lr": 0.0, "critic_lr": 0.0} if script in (ddpg, cql) else {"learning_rate": 0.0}
    second = train(script, 1, init_from=first["run_dir"], seed=2, **frozen, **probe(script, action="narrow"))
    old, new = (checkpoint(x["run_dir"])["parts"] for x in (first, second))
    for name, x in new["agent"].items():
        assert ("actor" not in name and "critic" not in name) or "target" in name or torch.equal(x, old["agent"][name])
        assert not name.endswith("normalize.count") or x == old["agent"][name] + 40
    optimizer = next(name for name in new if "optimizer" in name and new[name]["state"]) if script is not ddpg else None
    assert second["steps"] == 40 and (
        not optimizer or new[optimizer]["state"][0]["step"] == old[optimizer]["state"][0]["step"] / 2
    )
    assert 0 <= helpers.predict(script, script.load(second["run_dir"]), [0.5]) <= 0.1  # the new env's bounds
    assert script.train(script.Args(resume=second["run_dir"], **budget(script, 2)))["steps"] == 80
    with pytest.raises(RuntimeError, match="size mismatch"):
        train(script, init_from=first["run_dir"], run_dir="misfit", **probe(script, obs="pair"))
    assert not Path("misfit").exists()


PPO_CONVENTIONS = {"normalize_obs": False, "normalize_returns": False, "activation": "relu"}
OTHER_CONVENTIONS = {  # none of which a weight's shape shows
    ddpg: {"normalize_obs": False},
    cql: {"normalize_obs": False, "center_rewards": False, "conservatism": 2.0},
    ppo: PPO_CONVENTIONS | {"share_layers": True},
    central: PPO_CONVENTIONS | {"share_parameters": True},
}


@each(SCRIPTS)
def test_weights_are_not_taken_into_a_network_that_reads_them_differently(script):
    old = train(script, 1, **probe(script))["run_dir"]
    for name, other in OTHER_CONVENTIONS[script].items():
        with pytest.raises(script.BadInput, match=f"--init-from needs the same {name}"):
            train(script, 1, init_from=old, **{name: other}, **probe(script))
