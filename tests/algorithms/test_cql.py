import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import tensor

import cql
from helpers import SHARED_DATA, close, logged, train, weights

SPACES = {"obs_size": 1, "low": [-1.0] * 3, "high": [1.0] * 3, "dtype": "float32"}
PLANT = {"obs_size": 2, "low": [-1.0], "high": [1.0]}
QUICK = {"tau": 0.2, "critic_lr": 1e-2, "actor_lr": 1e-2, "alpha_lr": 1e-2, "gamma": 0.9}


def bandit(actions, name="data.npz", **columns):
    """One-step episodes from a constant observation, paying 1."""
    ones = np.ones(len(actions))
    np.savez(name, **{"observations": 0 * ones, "actions": actions, "rewards": ones, "terminals": ones} | columns)
    return name


def random_batch():
    never = torch.zeros(2, 8, dtype=torch.bool)
    return cql.Batch(torch.randn(8, 1), torch.rand(8, 3), torch.ones(2, 8), torch.randn(2, 8, 1), never, never)


def test_soft_maximum_of_a_constant_is_the_constant_plus_the_log_volume():
    agent = cql.Agent(cql.Args(cql_actions=4000, cql_temperature=2.0, hidden_sizes=(2,)), SPACES)
    for twin in agent.critic.twins:
        twin[-1].weight.data.zero_()
        twin[-1].bias.data.fill_(5)
    policy = torch.zeros(8, 3), torch.full((8, 3), -0.2)
    close(agent.soft_maximum(torch.zeros(8, 1), (policy, policy)), 5 + 2 * 3 * math.log(2), 0.2)


def test_tanh_gaussian():
    log_normal = -0.5 - math.log(2) - math.log(2 * math.pi) / 2
    action, log_prob = cql.tanh_gaussian(tensor([[-1.0], [48]]), torch.full((2, 1), math.log(2)), torch.ones(2, 1))
    close(action, [[math.tanh(1)], [1]])
    close(log_prob, [log_normal - math.log(1 - math.tanh(1) ** 2), log_normal + 100 - math.log(4)], 1e-4)


def test_the_lagrange_multiplier_falls_and_then_rises_to_its_cap():
    agent = cql.Agent(cql.Args(alpha_lr=1.0), SPACES)
    for target, expected in ((1e6, 1e-6), (-1e6, 1e6)):
        agent.args.lagrange_target = target
        history = [agent.update(random_batch(), only_clone=False) for _ in range(60)]
        assert history[-1]["losses/cql_multiplier"].item() == pytest.approx(expected, rel=1e-4)
        assert all(x.isfinite() for metrics in history for x in metrics.values())


def test_critic_sizes_leave_the_actor_alone():
    agent = cql.Agent(cql.Args(hidden_sizes=(5, 7), critic_sizes=(2,), layer_norm=False), SPACES)
    for net, widths in ((agent.actor.net, [5, 7, 6]), *((twin, [2, 1]) for twin in agent.target_critic.twins)):
        assert [layer.out_features for layer in net[::2]] == widths


def test_decay_shrinks_the_actor_alone_by_rate_times_decay():
    def updated(decay):
        torch.manual_seed(0)
        agent = cql.Agent(cql.Args(actor_lr=0.01, actor_decay=decay), SPACES)
        before = {name: x.clone() for name, x in agent.state_dict().items()}
        agent.update(random_batch(), only_clone=False)
        return before, agent.state_dict()

    (before, plain), (_, decayed) = updated(0.0), updated(20.0)
    for name, x in before.items():
        close(plain[name] - decayed[name], 0.2 * x * name.startswith("actor."))


def test_q_values_is_the_smaller_twin():
    agent = cql.Agent(cql.Args(), SPACES)
    for twin, level in zip(agent.critic.twins, (7, 4), strict=True):
        twin[-1].weight.data.zero_()
        twin[-1].bias.data.fill_(level)
    close(agent.q_values(np.zeros((2, 1)), np.zeros((2, 3))), [4, 4])


def test_a_batch_follows_each_episode_to_its_end():
    obs = np.tile([0.0, 1, 2], 2)
    bandit(obs / 2, observations=obs, rewards=10**obs, terminals=obs == 2)
    batch = cql.Dataset(cql.Args(dataset="data.npz", n_step=3)).sample()
    steps = np.minimum(batch.obs[:, 0].numpy() + np.arange(3)[:, None], 2)  # [K, B]
    close(batch.reward, 10**steps)
    assert batch.terminated.tolist() == (~batch.continues).tolist() == (steps == 2).tolist()


def test_a_return_that_a_time_limit_cuts_short_still_bootstraps():
    zeros = np.zeros(20)
    data = bandit(np.linspace(-1, 1, 20), terminals=zeros, timeouts=np.arange(20) % 2, next_observations=zeros)
    close(train(cql, 8, dataset=data, n_step=5, peng_lambda=1.0, cql_weight=0.0, **QUICK)["q_data"], 10, 0.5)


def test_the_penalty_lowers_q_away_from_the_data():
    """A rare action pays 1 more. The reward resists the term there; where nothing does, any weight ends alike."""
    rare = np.arange(500) < 25
    data, gaps = bandit(np.random.default_rng(0).normal(0.8 * rare, 0.05), rewards=1.0 * rare), []
    for weight in (0.0, 0.2, 5.0):
        term = {"cql_weight": weight, "cql_temperature": 1.0}
        result = train(cql, 5, dataset=data, action_low=(-1,), action_high=(1,), **term, **QUICK)
        q = cql.load(result["run_dir"]).q_values(np.zeros((3, 1)), np.array([[0], [-0.8], [0.8]]))
        gaps.append(q[0] - q[1:].max())
        assert result["eval_return"] is None
    assert gaps[0] == pytest.approx(-1, abs=0.25) and gaps[0] + 0.2 < gaps[1] < gaps[2] - 0.5


@pytest.mark.parametrize(
    "settings", [{"bc_weight": 0.0}, {"cql_weight": 0.0, "bc_weight": 1.0}, {"bc_updates": 10**6}], ids=str
)
def test_the_policy_stays_near_the_data_in_the_envs_units(settings):
    data = bandit(np.append(np.random.default_rng(0).normal(70, 2, 500), [0, 100, 100.00001]))
    result = train(cql, 8, dataset=data, action_low=(0,), action_high=(100,), **settings, **QUICK)
    close(cql.load(result["run_dir"]).predict(np.zeros(1)), [70], 4)


def test_shapes_and_types_of_columns_change_nothing():
    actions, ends = np.linspace(-1, 1, 20), np.arange(20) % 2
    variants = [{"terminals": ends.astype(kind)} for kind in (bool, int, float)]
    variants.append({"terminals": ends[:, None], "rewards": np.ones((20, 1))})
    first, *others = (
        weights(train(cql, 1, updates_per_iter=5, dataset=bandit(actions, **x))["run_dir"]) for x in variants
    )
    assert first.isfinite().all() and all(torch.equal(first, other) for other in others)


def test_a_sound_critic_is_reported_and_not_called_diverged():
    result = train(cql, dataset=bandit(np.linspace(-1, 1, 20)))
    close(logged(result, "losses/q_policy")[-1], result["q_policy"], 1e-3)
    assert result["diverged"] is False


def test_predict_takes_names_in_any_case_and_order():
    agent = cql.Agent(cql.Args(obs_names=("Temp", "flow"), action_names=("Power",)), SPACES | PLANT)
    table = {"FLOW": [2.0, 3.0], " temp": [-1.0, 0.5], "shift": [7, 8]}
    rows = np.array([[-1.0, 2.0], [0.5, 3.0]])
    close(agent.predict(table), agent.predict(rows), 0)
    close(agent.q_values(table, {"power": [0.1, 0.2]}), agent.q_values(rows, [[0.1], [0.2]]), 0)
    with pytest.raises(cql.BadInput, match="need the columns"):
        agent.predict({"temp": [1.0]})


@pytest.mark.parametrize("code", [-9999, -999.9, 0])
def test_a_number_that_stands_for_no_reading_is_refused(code):
    data = bandit(np.linspace(-1, 1, 20), observations=np.append(np.linspace(1, 2, 19), code))
    result = train(cql, 1, updates_per_iter=2, dataset=data, columns=f'{{"missing": [{code}]}}')
    agent = cql.load(result["run_dir"])
    assert np.isfinite(agent.q_values([1.5], agent.predict([1.5])))
    with pytest.raises(cql.BadInput, match="no reading"):
        agent.predict([[1.5], [code]])
    for obs, action in ((code, 0.5), (1.5, code)):
        with pytest.raises(cql.BadInput, match="no reading"):
            agent.q_values([obs], [action])


@pytest.mark.parametrize(("settings", "aim"), [({}, -30), ({"target_entropy": None}, -3), ({"target_entropy": -2}, -2)])
def test_the_entropys_target_is_by_dimension_unless_it_is_a_number(settings, aim):
    assert cql.Agent(cql.Args(**settings), SPACES).target_entropy == aim


def test_cloning_reports_no_q():
    result = train(cql, dataset=bandit(np.linspace(-1, 1, 20)), preset="clone", cql_rows=1)
    assert (result["q_data"], result["q_policy"], result["diverged"]) == (None, None, False)
    close(result["action_distance"], 0.53, 0.05)
    agent = cql.load(result["run_dir"])
    with pytest.raises(cql.BadInput, match="learns no Q"):
        agent.q_values([0.0], [0.0])
    metrics = cql.Agent(agent.args, SPACES).update(random_batch(), only_clone=True)
    assert metrics.keys() == {"losses/actor_loss", "losses/entropy", "losses/alpha"}


def test_the_rate_falls_to_zero_over_the_budget():
    close(logged(train(cql, 5, critic_lr=0.2), "charts/learning_rate"), [0.101, 0.001])


def test_a_resume_refuses_changed_data():
    result = train(cql, dataset=bandit(np.linspace(-1, 1, 20)))
    bandit(np.linspace(-1, 1, 20), rewards=np.arange(20))
    with pytest.raises(cql.BadInput, match="does not fit the dataset"):
        cql.train(cql.Args(resume=result["run_dir"], stop_iters=3))


def test_a_resume_keeps_the_random_play_even_if_the_env_would_not_repeat_it(monkeypatch):
    unbroken, first = (train(cql, units, anneal_lr="none", updates_per_iter=4, eval_episodes=0) for units in (3, 2))
    plain = cql.record_random_play
    monkeypatch.setattr(cql, "record_random_play", lambda args: plain(dataclasses.replace(args, seed=5)))
    cql.train(cql.Args(resume=first["run_dir"], stop_iters=3))
    assert torch.equal(weights(first["run_dir"]), weights(unbroken["run_dir"]))


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 1e-3),
        ({"stop_iters": 100}, 1e-3),
        ({"stop_iters": 2}, 5e-3),
        ({"stop_iters": 1, "updates_per_iter": 10}, 1e-2),
        ({"stop_iters": 2, "anneal_lr": "none"}, 1e-3),  # so that an extended run equals an unbroken one
        ({"stop_iters": 2, "alpha_lr": 0.0}, 0),
    ],
)
def test_alpha_can_fall_as_far_in_a_short_run_as_in_the_default_one(settings, rate):
    assert cql.Agent(cql.Args(**settings), SPACES).dual_optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_a_goal_needs_an_env():
    with pytest.raises(cql.BadInput, match="need an env"):
        train(cql, dataset=bandit(np.linspace(-1, 1, 20)), as_test=True)


@pytest.mark.slow
def test_the_defaults_learn_the_swing_up_from_random_play(capsys):
    assert cql.train(cql.Args(as_test=True))["reached_stop_reward"]
    assert "random play" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the sample datasets")
def test_the_defaults_learn_the_swing_up_from_an_expert():
    args = cql.Args(dataset=SHARED_DATA / "rllib/enormous.zip", env_id="Pendulum-v1", stop_iters=5, as_test=True)
    assert cql.train(args)["reached_stop_reward"]
