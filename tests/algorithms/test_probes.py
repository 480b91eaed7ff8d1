"""Problems with known answers that apply to several scripts: episode ends, spaces and non-finite values."""

import numpy as np
import pytest
import torch

import cql
import ddpg
import ppo_central_critic
import ppo_lr_schedule
import probe_envs
from helpers import ONLINE, PPOS, SCRIPTS, close, each, logged, predict, probe, saved_steps, train, value, weights

LEARN = {  # enough to solve a problem of one or two states
    ddpg: {"units": 15, "tau": 0.2, "critic_lr": 5e-3, "actor_lr": 3e-3},
    cql: {"units": 12, "tau": 0.2, "cql_weight": 0.0, "critic_lr": 1e-2, "actor_lr": 1e-2, "alpha_lr": 0.05},
    ppo_central_critic: {"units": 50, "anneal_lr": "linear", "num_minibatches": 1, "learning_rate": 1e-2},
    ppo_lr_schedule: {"units": 50, "anneal_lr": "linear", "num_minibatches": 1, "learning_rate": 1e-2},
}
LEARN[cql] |= {"center_rewards": False, "clip_targets": False}  # which would give a constant's value without learning

BRIEF = {ddpg: {"learning_starts": 70}, cql: {"updates_per_iter": 3}}


def learn(script, name, settings=None, **kwargs):
    return train(script, **{"gamma": 0.9} | LEARN[script] | probe(script, name, **kwargs) | (settings or {}))


@each(SCRIPTS)
@pytest.mark.parametrize(("end", "expected"), [("truncated", 10), ("both", 1)])
def test_only_a_termination_stops_bootstrapping(script, end, expected):
    units = (100 if script in PPOS else LEARN[script]["units"]) // (1 if end == "truncated" else 4)
    assert value(script, learn(script, "Probe", {"units": units}, end=end), [0.5]) == pytest.approx(expected, rel=0.05)


@each(ONLINE)
def test_a_time_limit_bootstraps_from_the_true_last_observation(script):
    close(value(script, learn(script, "LastObservation"), [1, 0, 0]), 0.9, 0.1)


@each(ONLINE)
def test_reported_steps_are_the_envs_step_calls(script):
    before = probe_envs.Probe.step_calls
    result = train(script, 3, **probe(script, length=3))
    assert probe_envs.Probe.step_calls - before - 3 == result["steps"] == 120  # less the one evaluation episode


@each(ONLINE)
def test_logged_episodes_are_whole(script):
    result = train(script, 3, **probe(script, length=3))
    assert set(logged(result, "charts/episodic_return")) == set(logged(result, "charts/episodic_length")) == {3}


@each(SCRIPTS)
def test_an_env_may_reuse_its_observation_array(script):
    fresh, reused = (train(script, **probe(script, "Walk", in_place=x))["run_dir"] for x in (False, True))
    assert torch.equal(weights(fresh), weights(reused))


def skip_the_policy(script, monkeypatch):  # which is most of the time of a long episode
    action = {"solo": np.zeros(1, np.float32)} if script is ppo_central_critic else np.zeros(1, np.float32)
    monkeypatch.setattr(script.Agent, "predict", lambda *_: action)
    monkeypatch.setattr(script, "fingerprint", lambda agent: [])


@each(SCRIPTS)
def test_evaluation_of_an_endless_env_is_one_capped_episode(script, capsys, monkeypatch):
    skip_the_policy(script, monkeypatch)
    assert train(script, 1, eval_episodes=10, **probe(script, end="never"))["eval_return"] == 15_000
    assert capsys.readouterr().err.count("cut at 15,000 steps") == 1


@each((ddpg, ppo_lr_schedule))
def test_a_long_episode_that_ends_by_itself_is_scored_whole(script, capsys, monkeypatch):
    skip_the_policy(script, monkeypatch)
    assert train(script, 1, **probe(script, length=12_000))["eval_return"] == 12_000
    assert "cut at" not in capsys.readouterr().err


@each(SCRIPTS)
def test_bounds_differ_by_dimension(script):
    offline = {"target_entropy": -8.0, "random_steps": 1000, "units": 20}
    settings = offline if script is cql else {"units": 40 if script is ddpg else 80}
    agent = script.load(learn(script, "Target", settings, action="uneven", best=[12, 0.02])["run_dir"])
    close((predict(script, agent, [0.5]) - [12, 0.02]) / [10, 0.04], 0, 0.08)


@each(SCRIPTS)
@pytest.mark.parametrize("action", ["infinite", "huge"])
def test_unbounded_actions(script, action):
    if script in PPOS:
        assert weights(train(script, **probe(script, action=action))["run_dir"]).isnan().sum() == 0
    else:
        with pytest.raises(script.BadInput, match=r"must be a bounded Box of floats, not Box\("):
            train(script, **probe(script, action=action))


@each(PPOS)
def test_clipping_for_the_env_leaves_the_ratio_at_one(script):
    result = train(script, 3, learning_rate=0.0, **probe(script, action="narrow", obs="float64"))
    close(logged(result, "losses/approx_kl"), [0, 0, 0], 1e-9)
    close(logged(result, "losses/clipfrac"), [0, 0, 0], 0)


@each(PPOS)
def test_a_rollout_keeps_actions_as_they_were_sampled(script, monkeypatch):
    seen, plain = [], script.gae
    monkeypatch.setattr(script, "gae", lambda rollout, *rest: seen.append(rollout) or plain(rollout, *rest))
    train(script, 1, num_envs=40, num_steps=100, update_epochs=1, **probe(script, action="narrow"))
    close((seen[0].action.abs() > 1).float().mean(), 0.099, 0.02)  # a normal of deviation exp(-0.5), beyond the bounds


@each(PPOS)
@pytest.mark.parametrize(("action", "best"), [("discrete", -1), ("multidiscrete", [6, 1])])
def test_discrete_actions_keep_their_start(script, action, best):
    assert learn(script, "Target", {"units": 10}, action=action, best=best)["eval_return"] == 1


@each(SCRIPTS)
@pytest.mark.parametrize(
    ("obs", "action"),
    [
        ("float64", "float64"),
        ("integer", "matrix"),
        ("discrete", "scalar"),
        ("tuple", "box"),
        ("dict", "matrix"),
        ("boolean", "box"),
    ],
)
def test_spaces_of_all_shapes(script, obs, action):
    result = train(
        script, **BRIEF.get(script, {}), **probe(script, obs=obs, action=action, length=3)
    )  # the env checks each action
    size = probe_envs.spaces.flatdim(probe_envs.SPACES[obs])
    agent, shape = script.load(result["run_dir"]), probe_envs.SPACES[action].shape
    assert predict(script, agent, np.zeros((4, size))).shape == (4, *shape)
    assert predict(script, agent, np.zeros(size)).shape == shape
    assert np.shape(value(script, result, np.zeros(size))) == ()
    assert value(script, result, np.zeros((4, size))).shape == (4,)


@each(PPOS)
@pytest.mark.parametrize(
    "settings", [{"num_minibatches": 40}, {"total_timesteps": 5}, {"num_envs": 1, "num_steps": 1, "num_minibatches": 1}]
)
@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_degenerate_batches_leave_finite_weights(script, settings, reward):
    result = train(script, 1, **settings, **probe(script, reward=reward))
    assert result["steps"] == 40
    assert weights(result["run_dir"]).isfinite().all()


@each(SCRIPTS)
def test_a_nan_observation_stops_an_evaluation(script):
    settings = probe(script, fault="observation", after=250, length=3)  # only an evaluation's env lives that long
    with pytest.raises(script.RunFailed, match="non-finite evaluation"):
        train(script, 1, eval_episodes=100, **settings)


@each((ddpg, cql))
def test_one_observation_may_meet_many_actions(script):
    agent, actions = script.load(train(script, **probe(script))["run_dir"]), np.float32([[-1], [0], [1]])
    close(agent.q_values([0.5], actions), agent.q_values([[0.5]] * 3, actions))


def test_a_nan_stops_the_recording_of_random_play():
    with pytest.raises(cql.BadInput, match="rewards is NaN or infinite in row 50"):
        train(cql, **probe(cql, fault="reward", after=50))


@each(SCRIPTS)
def test_a_diverging_loss_stops_the_run(script):
    rate = {"learning_rate": 1e38} if script in PPOS else {"critic_lr": 1e38}
    with pytest.raises(script.RunFailed, match="non-finite"):
        train(script, 5, run_dir="run", checkpoint_seconds=0.0, **rate, **probe(script, "Walk"))
    assert saved_steps("run") < 0 or weights("run").isfinite().all()


@each(SCRIPTS)
def test_a_saved_agent_keeps_its_scaling(script):
    agent = script.load(learn(script, "Offset", {"units": 8})["run_dir"])
    first = predict(script, agent, [[999], [1001]])
    assert first[0] < -0.3 and first[1] > 0.3
    for _ in range(10):
        predict(script, agent, [5.0])
    assert np.array_equal(predict(script, agent, [[999], [1001]]), first)
