import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import ddpg
from helpers import checkpoint, close, logged, probe, train


def test_the_rates_fall_to_zero_over_a_long_run():
    result = train(ddpg, 10, anneal_lr_after=200, critic_lr=0.1, utd_ratio=0.1)
    close(logged(result, "charts/learning_rate"), [0.1, 0.1, 0.025, 0])
    parts = checkpoint(result["run_dir"])["parts"]
    close([parts[f".{name}_optimizer"]["param_groups"][0]["lr"] for name in ("actor", "critic")], 0, 1e-30)


@pytest.mark.parametrize(("anneal_noise", "scales"), [(True, [0.2, 0.2, 0.05, 0]), (False, [0.2] * 4)])
def test_the_noise_falls_with_the_rates(anneal_noise, scales):
    noise = {"anneal_noise": anneal_noise, "exploration_noise": 0.2, "final_noise": 0.2}
    result = train(ddpg, 10, anneal_lr_after=200, utd_ratio=0.1, **noise)
    close(logged(result, "charts/noise_scale"), scales)


def test_a_dimension_with_equal_bounds_is_the_middle_action():
    close(
        ddpg.ActionScale({"low": [0.0, 0.3], "high": [4.0, 0.3], "dtype": "float64"}).inverse(np.array([3, 0.3])),
        [[0.5, 0]],
    )


def filled_buffer(steps, **settings):
    """steps[t][n] is env n's (reward, terminated, truncated). The observation is 10 t + n."""
    count = len(steps[0])
    args = ddpg.Args(**{"num_envs": count, "batch_size": 256} | settings)
    buffer = ddpg.ReplayBuffer(args, {"obs_size": 1, "low": [-1.0]}, torch.device("cpu"))
    for t, row in enumerate(steps):
        reward, terminated, truncated = map(tensor, zip(*row, strict=True))
        obs = (10.0 * t + torch.arange(count))[:, None]
        buffer.add(obs, obs, reward.float(), obs + 10, terminated, truncated)
    return buffer


def test_n_step_returns_in_a_buffer_that_wraps():
    chain = [(1, False, False), (10, False, False), (100, True, False)]
    _, batch = filled_buffer([[step, step] for step in chain * 3], buffer_size=10, gamma=0.5, n_step=3).sample()
    close(batch.reward, np.array([31, 60, 100])[batch.obs[:, 0].long() // 10 % 3])
    assert batch.obs.min() == 40 and not batch.discount.any()


STEP = st.tuples(st.integers(-5, 5), st.booleans(), st.booleans())


@given(st.lists(st.tuples(STEP, STEP), min_size=1, max_size=12), st.integers(1, 20), st.integers(1, 5))
def test_samples_match_a_plain_walk_through_the_episode(steps, size, n_step):
    _, batch = filled_buffer(steps, buffer_size=size, gamma=0.5, n_step=n_step).sample()
    for obs, _, reward, next_obs, discount, _ in set(zip(*(x.flatten().tolist() for x in batch), strict=True)):
        (start, env), total = divmod(int(obs), 10), 0
        for k, row in enumerate(steps[start : start + n_step], start=1):
            total += 0.5 ** (k - 1) * row[env][0]
            if any(row[env][1:]):
                break
        assert (reward, next_obs, discount) == (total, obs + 10 * k, 0 if row[env][1] else 0.5**k)


def test_extreme_priorities_never_draw_an_empty_row():
    settings = {"buffer_size": 500, "prioritized": True, "priority_alpha": 1.0, "batch_size": 20_000}
    buffer = filled_buffer([[(0, False, False)]] * 100, **settings)
    buffer.set_priorities(torch.arange(100), torch.logspace(-8, 8, 100))
    for _ in range(3):
        rows, batch = buffer.sample()
        assert rows.max() < 100 and batch.weight.min() > 0 and batch.weight.max() <= 1


def test_rows_are_drawn_in_proportion_to_their_priorities():
    torch.manual_seed(0)
    settings = {"prioritized": True, "priority_alpha": 0.5, "priority_beta": (0.5, 0.5), "batch_size": 50_000}
    buffer = filled_buffer([[(0, False, False)] * 100] * 6, buffer_size=600, **settings)
    chosen = tensor([0, 255, 256, 599])
    buffer.set_priorities(torch.arange(600), torch.zeros(600).index_put((chosen,), 1e6 * tensor([1.0, -4, 9, 16])))
    rows, batch = buffer.sample()
    close(rows.bincount()[chosen] / 50_000, [0.1, 0.2, 0.3, 0.4], 0.01)
    close(batch.weight[rows == 599][0] / batch.weight[rows == 0][0], 0.5)


@pytest.mark.parametrize(("beta", "expected"), [(1.0, 1.0), (0.0, 2.5)])
def test_importance_weights_undo_the_bias_of_priorities(beta, expected):
    settings = {"prioritized": True, "priority_alpha": 1.0, "priority_beta": (beta, beta), "batch_size": 256}
    settings |= {"learning_starts": 2000, "anneal_lr_after": 2000, "num_envs": 20, "policy_frequency": 10**6}
    result = train(ddpg, 65, **settings, **probe(ddpg, "Lottery"))
    close(logged(result, "losses/qf1_values")[-1], expected, 0.35)


@pytest.mark.parametrize(("noise", "memory"), [("gaussian", 0), ("ou", 0.85)])
def test_noise_is_independent_across_envs_and_dimensions(noise, memory):
    settings = {"noise": noise, "exploration_noise": 0.1, "final_noise": 0.1, "learning_starts": 0, "utd_ratio": 1e-9}
    result = train(ddpg, 200, num_envs=4, **settings, **probe(ddpg, action="pair", length=2000))
    actions = checkpoint(result["run_dir"])["parts"]["buffer"]["filled"]["action"].view(-1, 8).numpy()
    close(np.corrcoef(actions.T), np.eye(8), 0.2)
    close(np.corrcoef(actions[1:, 0], actions[:-1, 0])[0, 1], memory, 0.1)


@pytest.mark.parametrize(("ratio", "num_envs", "every"), [(0.25, 1, 1), (0.25, 8, 1), (1.5, 4, 50)])
def test_updates_follow_the_ratio(ratio, num_envs, every):
    assert train(ddpg, 3, utd_ratio=ratio, num_envs=num_envs, train_every=every)["updates"] == ratio * 80


def test_the_stored_action_is_the_one_that_the_env_got():
    result = train(ddpg, exploration_noise=5.0, learning_starts=0, utd_ratio=1e-9, **probe(ddpg))
    assert checkpoint(result["run_dir"])["parts"]["buffer"]["filled"]["action"].abs().max() == 1


def test_no_return_crosses_a_resume():
    train(ddpg, 1, run_dir="run", **probe(ddpg, length=100))
    ddpg.train(ddpg.Args(resume="run", total_timesteps=80))
    assert (~checkpoint("run")["parts"]["buffer"]["filled"]["continues"]).nonzero().ravel().tolist() == [38, 39, 78, 79]


def test_frame_skip_sums_rewards_within_the_time_limit():
    result = train(ddpg, frame_skip=3, max_episode_steps=12, **probe(ddpg, end="never"))
    assert result["eval_return"] == 12
    assert set(logged(result, "charts/episodic_length")) == {4}


def test_with_init_from_the_first_steps_follow_the_loaded_policy():
    donor = train(ddpg, 5, actor_lr=1e-2, critic_lr=1e-2, **probe(ddpg, "Target", action="box", best=0.5))["run_dir"]
    train(ddpg, 1, run_dir="run", init_from=donor, exploration_noise=0.0, final_noise=0.0, **probe(ddpg))
    close(checkpoint("run")["parts"]["buffer"]["filled"]["action"], ddpg.load(donor).predict([0.5])[0])


def test_a_first_reward_after_many_zeros_is_five_units():
    agent = ddpg.Agent(ddpg.Args(), {"obs_size": 1, "low": [-1.0], "high": [1.0], "dtype": "float32"})
    agent.observe(torch.zeros(10_000, 1), torch.zeros(10_000), weight=tensor(1.0))
    agent.observe(torch.zeros(1, 1), tensor([-3.0]), weight=tensor(1.0))
    close(agent.reward_unit, 3 / 5)


def test_the_replay_needs_memory_only_for_the_budget():
    assert train(ddpg, 1, buffer_size=10**14)["steps"] == 40


@pytest.mark.slow
def test_the_defaults_learn_the_swing_up():
    assert ddpg.train(ddpg.Args(stop_reward=-200, total_timesteps=8000))["reached_stop_reward"]
