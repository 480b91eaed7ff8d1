import sys

import numpy as np
import pytest
import torch
import tyro
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import ddpg
from helpers import COMPANION, checkpoint, close, flags, logged, probe, train


def test_td_target():
    close(ddpg.td_target(tensor([1.0, 2]), tensor([0.9, 0]), tensor([10.0, 10])), [10, 2])


def test_critic_loss():
    close(ddpg.critic_loss(tensor([2.0, -4]), tensor([1.0, 0.5])), (4 + 8) / 2)


def test_expectile_weight():
    close(ddpg.expectile_weight(tensor([3.0, -0.1]), tensor(0.2)), [0.4, 1.6])


def test_actor_loss():
    close(ddpg.actor_loss(tensor([1.0, 5])), -3)


def test_saturation_loss():
    close(ddpg.saturation_loss(tensor([[2.0, -4.5], [3.5, 0]])), (4 + 1) / 4)


def test_importance_weight():
    close(ddpg.importance_weight(tensor([1.0, 4, 16]), beta=0.5), [1, 0.5, 0.25])


def test_next_noise():
    close(ddpg.next_noise(tensor([2.0]), tensor([0.5]), "ou"), [2.2])
    close(ddpg.next_noise(tensor([2.0]), tensor([0.5]), "gaussian"), [0.5])


def test_anneal():
    close([ddpg.anneal(0.4, 0.1, progress) for progress in (0, 0.5, 1, 7)], [0.4, 0.25, 0.1, 0.1])


def test_rate_factor():
    close([ddpg.rate_factor(step, 100, 300) for step in (0, 100, 200, 300, 301)], [1, 1, 0.25, 0, 0])
    assert ddpg.rate_factor(200, None, 300) == ddpg.rate_factor(101, 100, 100) == 1  # several envs overshoot a budget


def test_the_rates_fall_to_zero_over_a_long_run():
    result = train(ddpg, 10, anneal_lr_after=200, critic_lr=0.1)
    close(logged(result, "charts/learning_rate"), [0.1, 0.1, 0.025, 0])
    parts = checkpoint(result["run_dir"])["parts"]
    assert [parts[f".{name}_optimizer"]["param_groups"][0]["lr"] for name in ("actor", "critic")] == [0, 0]


@pytest.mark.parametrize(("anneal_noise", "scales"), [(True, [0.2, 0.2, 0.05, 0]), (False, [0.2] * 4)])
def test_the_noise_falls_with_the_rates(anneal_noise, scales):
    result = train(ddpg, 10, anneal_lr_after=200, anneal_noise=anneal_noise, exploration_noise=0.2, final_noise=0.2)
    close(logged(result, "charts/noise_scale"), scales)


def test_a_dimension_with_equal_bounds_is_the_middle_action():
    close(ddpg.ActionScale([0.0, 0.3], [4.0, 0.3], "float32").inverse(np.array([3, 0.3])), [[0.5, 0]])


def filled_buffer(steps, **settings):
    """steps[t][n] is env n's (reward, terminated, truncated). The observation is 10 t + n."""
    count = len(steps[0])
    buffer = ddpg.ReplayBuffer(ddpg.Args(num_envs=count, batch_size=256, **settings), 1, 1, torch.device("cpu"))
    for t, row in enumerate(steps):
        reward, terminated, truncated = map(tensor, zip(*row, strict=True))
        obs = (10.0 * t + torch.arange(count))[:, None]
        buffer.add(obs, obs, reward.float(), obs + 10, terminated, truncated)
    return buffer


def test_n_step_returns_in_a_buffer_that_wraps():
    chain = [(1, False, False), (10, False, False), (100, True, False)]
    _, batch = filled_buffer([[step, step] for step in chain * 3], buffer_size=10, gamma=0.5, n_step=3).sample(1)
    close(batch.reward, np.array([31, 60, 100])[batch.obs[:, 0].long() // 10 % 3])
    assert batch.obs.min() == 40 and not batch.discount.any()


@pytest.mark.parametrize(("steps", "newest"), [(1, [0]), (250, [247, 248, 249]), (302, [0, 1, 298, 299])])
def test_the_newest_hundredth_is_fresh(steps, newest):
    buffer = filled_buffer([[(0, False, False)]] * steps, buffer_size=300)
    assert buffer.is_fresh(torch.arange(len(buffer))).nonzero().flatten().tolist() == newest


def test_recent_age():
    assert ddpg.recent_age(tensor([0, 10, 40, 79]), 80, 3).tolist() == [0, 0, 10, 77]


@pytest.mark.parametrize(("first", "share"), [((0, False, True), 1 / 2), ((0, True, False), 1 / 8)])
def test_recency_favours_new_rows_until_a_fall(first, share):
    buffer = filled_buffer([[first]] + [[(0, False, False)]] * 99, buffer_size=80, recency=3)  # the first row is gone
    resumed = ddpg.ReplayBuffer(buffer.args, 1, 1, torch.device("cpu"))
    resumed.load_state_dict(buffer.state_dict())
    for replayed in (buffer, resumed):
        steps = torch.cat([replayed.sample(1)[1].obs for _ in range(20)]) / 10
        close((steps >= 90).float().mean(), share, 0.03)


@pytest.mark.parametrize(("end", "expected"), [("terminated", 0.2), ("truncated", 0.5)])
def test_only_a_termination_is_a_fall(end, expected):
    close(logged(train(ddpg, 3, caution=4, calibration_rate=0.0, **probe(ddpg, end=end)), "charts/expectile"), expected)


STEP = st.tuples(st.integers(-5, 5), st.booleans(), st.booleans())


@given(st.lists(st.tuples(STEP, STEP), min_size=1, max_size=12), st.integers(1, 20), st.integers(1, 5))
def test_samples_match_a_plain_walk_through_the_episode(steps, size, n_step):
    _, batch = filled_buffer(steps, buffer_size=size, gamma=0.5, n_step=n_step).sample(1)
    for obs, _, reward, next_obs, discount, _ in set(zip(*(x.flatten().tolist() for x in batch), strict=True)):
        (start, env), total = divmod(int(obs), 10), 0
        for k, row in enumerate(steps[start : start + n_step], start=1):
            total += 0.5 ** (k - 1) * row[env][0]
            if any(row[env][1:]):
                break
        assert (reward, next_obs, discount) == (total, obs + 10 * k, 0 if row[env][1] else 0.5**k)


def test_extreme_priorities_never_draw_an_empty_row():
    buffer = filled_buffer([[(0, False, False)]] * 100, buffer_size=500, prioritized=True, priority_alpha=1.0)
    buffer.set_priorities(torch.arange(100), torch.logspace(-8, 8, 100))
    for _ in range(10):
        rows = buffer.tree.sample(100_000)
        weight = ddpg.importance_weight(buffer.tree.levels[0][rows], 1.0)
        assert rows.max() < 100 and weight.min() > 0 and weight.max() <= 1


def test_rows_are_drawn_in_proportion_to_their_priorities():
    torch.manual_seed(0)
    tree, rows = ddpg.SumTree(5000), tensor([0, 31, 32, 4999])
    tree.set(rows, tensor([1.0, 2, 3, 4]))
    close(tree.sample(50_000).bincount()[rows] / 50_000, [0.1, 0.2, 0.3, 0.4], 0.01)


@pytest.mark.parametrize(("beta", "expected"), [(1.0, 1.0), (0.0, 2.5)])
def test_importance_weights_undo_the_bias_of_priorities(beta, expected):
    settings = {"prioritized": True, "priority_alpha": 1.0, "priority_beta": (beta, beta), "batch_size": 256}
    result = train(ddpg, 100, learning_starts=3000, policy_frequency=10**6, **settings, **probe(ddpg, "Lottery"))
    close(logged(result, "losses/qf1_values")[-5:].mean(), expected, 0.35)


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


LONG_RUN = "n_step", "learning_starts", "caution", "recency"


def stopped_at_once(**settings):
    return ddpg.train(ddpg.Args(eval_episodes=1, **settings), on_evaluation=lambda *_: True)["run_dir"]


def settings_of(run_dir):
    return [checkpoint(run_dir)["args"][name] for name in LONG_RUN]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"total_timesteps": 249_999}, [3, 2_000, 1, 1]),
        ({"total_timesteps": 250_000}, [1, 25_000, 4, 3]),
        ({"total_timesteps": 250_000, "n_step": 3, "caution": 1}, [3, 25_000, 1, 3]),
        ({"total_timesteps": 250_000, "learning_starts": 2_000, "recency": 1}, [1, 2_000, 4, 1]),
    ],
)
def test_a_long_run_has_its_own_defaults_and_keeps_what_is_given(settings, expected, monkeypatch):
    assert settings_of(stopped_at_once(eval_every=5, **settings)) == expected

    monkeypatch.setattr(sys, "argv", ["ddpg.py", *flags(settings)])
    typed = ddpg.suited_to_budget(ddpg.parse(ddpg.Args()))
    assert [getattr(typed, name) for name in LONG_RUN] == expected

    companion = COMPANION[ddpg]
    monkeypatch.setattr(companion, "ReplayBuffer", lambda args, *_: sys.exit([getattr(args, x) for x in LONG_RUN]))
    with pytest.raises(SystemExit) as stop:
        companion.train(tyro.cli(companion.Args))
    assert stop.value.code == expected


@pytest.mark.parametrize(
    ("first", "then", "expected"), [(100, 10**6, [3, 2_000, 1, 1]), (10**6, 100, [1, 25_000, 4, 3])]
)
def test_a_resume_keeps_the_defaults_of_the_first_budget(first, then, expected):
    run_dir = stopped_at_once(total_timesteps=first, eval_every=5)
    assert settings_of(stopped_at_once(resume=run_dir, total_timesteps=then)) == expected
    assert checkpoint(run_dir)["args"]["total_timesteps"] == then


def test_frame_skip_sums_rewards_within_the_time_limit():
    result = train(ddpg, frame_skip=3, max_episode_steps=12, **probe(ddpg, end="never"))
    assert result["eval_return"] == 12
    assert set(logged(result, "charts/episodic_length")) == {4}


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=5))
def test_the_normalizer_pools_its_batches(batches):
    normalizer, everything = ddpg.Normalizer(1), 1e6 + np.concatenate(batches)
    for batch in batches:
        normalizer.observe(1e6 + tensor(batch)[:, None])
    close([normalizer.mean.item(), normalizer.var.item()], [everything.mean(), everything.var()])


@pytest.mark.slow
def test_the_defaults_learn_the_swing_up():
    assert ddpg.train(ddpg.Args(stop_reward=-200, total_timesteps=8000))["reached_stop_reward"]
