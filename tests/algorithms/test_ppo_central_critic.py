import json

import numpy as np
import pytest
import torch
from pettingzoo.test import parallel_api_test

import ppo_central_critic as ppo
from helpers import close, logged, train, weights
from probe_envs import Coin, Solo

ZERO = np.zeros(1, np.float32)


def learn(name, units=30, **settings):
    common = {"gamma": 0.9, "anneal_lr": "linear", "num_minibatches": 1, "learning_rate": 1e-2}
    return train(ppo, units, env_id=f"probe_envs:{name}", **common | settings)


@pytest.mark.parametrize(
    ("branch", "pair", "team"),
    [(0, (0, 0), 7), (0, (0, 1), 7), (0, (1, 1), 7), (1, (0, 0), 0), (1, (0, 1), 1), (1, (1, 0), 1), (1, (1, 1), 8)],
)
def test_the_games_payoffs(branch, pair, team):
    game = ppo.TwoStepGame()
    assert game.reset()[0] == {"agent_0": 0, "agent_1": 3}
    obs, reward, terminated, *_ = game.step({"agent_0": branch, "agent_1": 1 - branch})
    assert list(obs.values()) == [1 + branch, 4 + branch] and not any([*reward.values(), *terminated.values()])
    _, reward, terminated, truncated, _ = game.step(dict(zip(game.agents, pair, strict=True)))
    assert list(reward.values()) == [team / 2] * 2 and all(terminated.values()) and not any(truncated.values())


def test_the_game_is_a_parallel_env():
    parallel_api_test(ppo.TwoStepGame(), num_cycles=10)


def test_a_critics_input_has_every_view_but_the_agents_own():
    learner = ppo.Learner(ppo.Args(), {"obs_size": 1, "counts": 1, "start": 0, "dtype": "int64"}, 0, team_size=9)
    a, b, c = [1.0] * 3, [2.0] * 3, [3.0] * 3
    views = torch.tensor(a + b + c).expand(3, -1)
    inputs = learner.critic_input(torch.full((3, 1), 9.0), views, start=torch.tensor([0, 3, 6]))
    assert inputs.tolist() == [[9, *b, *c], [9, *a, *c], [9, *a, *b]]


def test_a_shared_critic_never_takes_all_of_a_large_teams_rows_at_once(monkeypatch):
    """Both their number and their width grow with the team, so memory would grow with its square."""

    def critic_input(learner, obs, *rest, plain=ppo.Learner.critic_input):
        rows.append(len(obs))
        return plain(learner, obs, *rest)

    rows = []
    monkeypatch.setattr(ppo.Learner, "critic_input", critic_input)
    monkeypatch.setattr(Coin, "possible_agents", tuple(map(str, range(30))))
    settings = {"num_envs": 10, "num_steps": 30, "update_epochs": 1, "eval_episodes": 0}
    learn("Coin", 1, share_parameters=True, **settings)
    assert 300 <= max(rows) < 30 * 300 / 2


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("critic", [{}, {"critic": "local"}, {"critic_actions": False}])
def test_a_value_ignores_the_agents_own_action(shared, critic):
    agent = ppo.load(train(ppo, share_parameters=shared, **critic)["run_dir"])
    obs = {"agent_0": np.eye(6)[2], "agent_1": np.eye(6)[5]}
    base, moved = (agent.values(obs, {"agent_0": action, "agent_1": 0}) for action in (0, 1))
    assert base["agent_0"] == moved["agent_0"]
    assert (base["agent_1"] != moved["agent_1"]) == (not critic)


@pytest.mark.parametrize("shared", [False, True])
def test_agents_leave_early_and_join_late(shared):
    result = learn("Shifts", 60, share_parameters=shared)
    assert result["agent_returns"] == {"a": 2, "b": 5, "c": 2} and result["train_return"] == 9
    assert set(logged(result, "agents/c/episodic_return")) == {2}
    agent = ppo.load(result["run_dir"])
    values = agent.values(dict.fromkeys("ab", np.eye(6)[0]), dict.fromkeys("ab", 0))
    close([values["a"], values["b"]], [1.9, 4.095], 0.1)
    counts = [learner.normalize.count.item() for learner in agent.learners]
    # A row counts as much as its iteration's rate, and those are 61 / 120 on average.
    close(np.array(counts) / (61 / 120), [4320] if shared else [960, 2400, 960])  # absent agents stay out


def test_an_agent_that_is_absent_for_a_whole_rollout():
    result = learn("Shifts", total_timesteps=2, num_envs=1, num_steps=2)
    assert list(result["agent_explained_variances"]) == ["a", "b"] and result["train_return"] is None


def test_unlike_agents_all_learn_in_any_order():
    assert min(learn("Unlike")["agent_returns"].values()) > 0.9
    first, second = (learn("Unlike", 2, env_kwargs=json.dumps({"order": order})) for order in ("abc", "cab"))
    assert torch.equal(weights(first["run_dir"]), weights(second["run_dir"]))


@pytest.mark.parametrize("shared", [False, True])
def test_agents_that_see_the_same_learn_to_differ(shared):
    assert learn("Differ", share_parameters=shared)["eval_return"] == 1


@pytest.mark.parametrize("shared", [False, True])
def test_each_critic_learns_its_agents_own_reward(shared):
    agent = ppo.load(learn("Team", share_parameters=shared)["run_dir"])
    close(list(agent.values(dict.fromkeys("ab", ZERO), dict.fromkeys("ab", 0)).values()), [1, -1], 0.05)


@pytest.mark.parametrize(("critic", "expected"), [("central", 1), ("local", 0)])
def test_only_the_central_critic_explains_a_coin_that_another_agent_sees(critic, expected):
    close(learn("Coin", critic=critic)["agent_explained_variances"]["a"], expected, 0.05)


BOTH = {"agent_0": 0, "agent_1": 3}


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ((BOTH, {"team": 1.0}, {}, {}, {}), "reward for 'team' would be lost"),
        ((BOTH, {"agent_0": 1.0}, {"agent_0": True}, {}, {}), "reward for 'agent_0' would be lost"),  # once it has left
    ],
)
def test_a_step_that_would_lose_a_reward_is_refused(outcome, message, monkeypatch):
    monkeypatch.setattr(ppo.TwoStepGame, "step", lambda game, actions: outcome)
    with pytest.raises(ppo.BadInput, match=message):
        train(ppo)


@pytest.mark.parametrize("truncations", [{}, {"agent_1": True}], ids=["it goes on", "at its time limit"])
def test_zeros_never_stand_in_for_an_observation_that_is_needed(truncations, monkeypatch):
    monkeypatch.setattr(ppo.TwoStepGame, "step", lambda game, actions: ({"agent_0": 0}, {}, {}, truncations, {}))
    with pytest.raises(KeyError, match="agent_1"):
        train(ppo)


def test_the_quickest_episodes_alone_do_not_reach_the_goal():
    result = learn("Search", 1, total_timesteps=2400, num_envs=40, num_steps=5, update_epochs=1, stop_reward=-8.0)
    assert logged(result, "charts/episodic_return")[0] > -8 and not result["reached_stop_reward"]


def test_the_fair_return_counts_each_env_alike(monkeypatch):
    """One env wins 1 in each step, and the other loses 20 in four."""
    envs = iter([Solo("Probe", reward=1.0), Solo("Probe", reward=-5.0, length=4)] * 2)
    monkeypatch.setattr(ppo, "make_env", lambda args: ppo.TeamEnv(next(envs)))
    settings = {"num_steps": 2, "num_minibatches": 1, "eval_episodes": 0}
    assert "fair_return" not in train(ppo, total_timesteps=4, **settings)
    result = train(ppo, total_timesteps=8, **settings)
    assert (result["fair_return"], result["train_return"]) == ((1 - 20) / 2, (1 + 1 - 20) / 3)


def test_the_stop_reward_looks_at_sampled_training_episodes():
    result = learn("Differ", stop_reward=0.999, learning_rate=0.0, eval_every=1, units=3, seed=2)
    assert not result["reached_stop_reward"] and 0.2 < result["train_return"] < 0.8
    assert learn("Differ", stop_reward=0.2)["iterations"] == 1


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"env_id": "CartPole-v1"}, "check --env-id"),
        ({"env_id": "probe_envs:Foraging-v0"}, "check --env-id"),
        ({"env_id": "probe_envs:Masked", "env_kwargs": '{"where": "obs"}'}, "action masks.*docs"),
        ({"env_id": "probe_envs:Masked", "env_kwargs": '{"where": "info"}'}, "action masks.*docs"),
        ({"env_id": "probe_envs:Unlike", "share_parameters": True}, "equal spaces: drop it"),
    ],
)
def test_refusals(settings, advice, tmp_path):
    with pytest.raises(ppo.BadInput, match=advice):
        train(ppo, run_dir="run", **settings)
    assert not list(tmp_path.glob("run/*.pt"))


@pytest.mark.slow
def test_the_defaults_find_the_cooperative_optimum():
    result = ppo.train(ppo.Args(as_test=True, total_timesteps=100_000))
    assert result["train_return"] >= 7.99 and result["agent_returns"] == {"agent_0": 4, "agent_1": 4}
