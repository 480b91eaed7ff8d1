"""What CQL makes of the rewards' unit and level, and of a critic that leaves the returns that they allow."""

import json
import sys

import numpy as np
import pytest

import cql

ROWS = 1_000
OBS = np.random.default_rng(0).uniform(-1, 1, (ROWS, 1))
ACTIONS = np.random.default_rng(1).uniform(-1, 1, (ROWS, 1))
REWARDS = -np.square(ACTIONS - OBS / 2)[:, 0]
NEVER = np.zeros(ROWS, dtype=bool)
SMALL = {"hidden_sizes": (16, 16), "batch_size": 64, "cql_rows": 16, "action_low": (-1,), "action_high": (1,)}


def write_log(rewards, terminals=NEVER, obs=OBS, actions=ACTIONS):
    steps = {"observations": obs, "actions": actions, "rewards": rewards, "next_observations": np.roll(obs, -1, axis=0)}
    np.savez("log.npz", **steps, terminals=terminals, timeouts=np.arange(ROWS) == ROWS - 1)
    return ("log.npz",)


def train(dataset, updates, **settings):
    result = cql.train(cql.Args(dataset=dataset, stop_iters=1, updates_per_iter=updates, **SMALL | settings))
    return result, cql.load(result["run_dir"])


@pytest.mark.parametrize(
    ("factor", "constant", "terminals"),
    [(1e-6, 0, NEVER), (1, 20, NEVER), (1e4, -1e5, NEVER), (1e3, 0, np.arange(ROWS) % 10 == 9)],
    ids=["unit", "constant", "both", "unit with terminations"],
)
def test_the_same_task_gives_the_same_policy(factor, constant, terminals):
    _, plain = train(write_log(REWARDS, terminals), 20)
    _, changed = train(write_log(factor * REWARDS + constant, terminals), 20)
    np.testing.assert_allclose(changed.predict(OBS), plain.predict(OBS), atol=2e-3)
    q = (changed.q_values(OBS, ACTIONS) - constant / (1 - 0.99)) / factor
    np.testing.assert_allclose(q, plain.q_values(OBS, ACTIONS), atol=0.02)


@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_a_constant_still_counts_where_episodes_terminate(reward):
    """A positive action ends the episode. That is bad if each step pays, and good if each step costs.

    The conservative term is off, since it lowers Q by design.
    """
    log = write_log(np.full(ROWS, reward), ACTIONS[:, 0] > 0, obs=np.zeros((ROWS, 1)))
    settings = {"gamma": 0.5, "n_step": 1, "conservatism": 0.3, "critic_lr": 0.01, "cql_weight": 0.0}
    _, agent = train(log, 300, columns='{"terminated": "terminals"}', **settings)
    q_going_on, q_ending = agent.q_values(np.zeros(1), np.array([[-0.6], [0.6]]))
    assert q_ending == pytest.approx(reward, abs=0.15)
    assert q_going_on == pytest.approx(2 if reward > 0 else -1.5, abs=0.2)
    assert agent.predict(np.zeros(1))[0] * reward < 0


def test_a_tiny_cost_does_not_hide_a_rare_goal():
    goal = np.arange(ROWS) % 125 == 124  # under 1% of the rows
    obs = goal[:, None].astype(float)
    _, agent = train(write_log(goal - 1e-4 * ACTIONS[:, 0] ** 2, goal, obs), 300, critic_lr=0.01)
    assert agent.q_values(obs[goal], ACTIONS[goal]).mean() == pytest.approx(1, abs=0.15)


def test_a_tiny_cost_does_not_set_the_unit_of_uncentred_rewards():
    goal = np.arange(ROWS) % 125 == 124
    _, agent = train(write_log(goal - 1e-4, goal), 1, center_rewards=False)
    assert float(agent.reward_unit) == pytest.approx(goal.std(), rel=1e-3)


@pytest.mark.parametrize("reward", [0.0, 18.3])
def test_equal_rewards_have_their_true_value(reward):
    result, _ = train(write_log(np.full(ROWS, reward)), 40)
    assert result["q_data"] == pytest.approx(100 * reward, rel=0.01, abs=0.3)
    assert not result["diverged"]


def test_less_conservatism_moves_further_from_the_data():
    """The data's actions lie around 0, and a larger one pays more."""
    actions = np.random.default_rng(2).normal(0, 0.2, (ROWS, 1))
    log = write_log(actions[:, 0], ~NEVER, actions=actions)
    bold, careful, clone = (
        train(log, 150, actor_lr=0.01, critic_lr=0.01, **settings)[1].predict(OBS).mean()
        for settings in ({"conservatism": 0.1}, {"conservatism": 1.0}, {"preset": "clone", "cql_rows": 1})
    )
    assert bold - 0.05 > careful > clone + 0.05
    assert clone == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("clip_targets", [True, False])
def test_clipping_keeps_the_term_from_dragging_q_below_all_returns(clip_targets):
    """The data has one action, and the policy is held wide. So every target is a Q that the term has pushed down."""
    log = write_log(1.0 * (OBS[:, 0] > 0.9), actions=np.zeros((ROWS, 1)))
    dragging = {"cql_weight": 1.0, "cql_temperature": 0.5, "actor_lr": 0.0, "critic_lr": 0.02, "tau": 1.0, "n_step": 1}
    result, _ = train(log, 150, clip_targets=clip_targets, **dragging)
    assert (result["q_data"] > -1) == clip_targets, result  # no return is below 0


def test_a_low_q_off_the_data_is_no_divergence(monkeypatch):
    """On a log without noise, the conservative term rightly puts any other action below all possible returns."""
    plain = cql.TwinCritic.forward
    monkeypatch.setattr(cql.TwinCritic, "forward", lambda *x: plain(*x) - 1e4 * (x[2][..., 0] != 0))
    result, _ = train(write_log(REWARDS, actions=np.zeros((ROWS, 1))), 1)
    assert result["q_policy"] < 100 * REWARDS.min() < result["q_data"]
    assert result["diverged"] is False


@pytest.mark.parametrize("error", [-1e4, 1e4])
def test_a_diverged_critic_shows_in_the_result_and_the_exit_status(error, monkeypatch, capsys):
    plain = cql.TwinCritic.forward
    monkeypatch.setattr(cql.TwinCritic, "forward", lambda *inputs: plain(*inputs) + error)
    flags = ["--dataset", *write_log(REWARDS), "--action-low", "-1", "--action-high", "1", "--updates-per-iter", "1"]
    monkeypatch.setattr(sys, "argv", ["cql.py", *flags, "--stop-iters", "1", "--run-dir", "run"])
    with pytest.raises(SystemExit) as stopped:
        cql.main()
    printed = capsys.readouterr()
    assert stopped.value.code == 1
    assert json.loads(printed.out)["diverged"] is True
    assert "diverged" in printed.err.splitlines()[-1]
    assert cql.load("run").predict(OBS).shape == ACTIONS.shape  # the run is kept, to be looked into
