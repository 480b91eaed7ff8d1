"""Arrays that hold an episode at a time, as robomimic, ManiSkill and d3rlpy write them, or stacked along an axis."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from refusals import remedies

import cql
from reference_rl import datasets

RANDOM = np.random.default_rng(0)
STATES = np.float32(RANDOM.normal(size=(12, 1, 3)) + RANDOM.normal(0, 0.1, (12, 7, 3)).cumsum(axis=1))  # 6 steps each
ACTIONS, REWARDS = np.float32(RANDOM.uniform(-1, 1, (12, 6, 2))), np.float32(RANDOM.uniform(1, 2, (12, 6)))
STEP = np.tile(np.arange(6), (12, 1))


def read(path, columns=None):
    return datasets.read([path], json.dumps(columns or {}))


def assert_clean(arrays, terminals=STEP < 0, kept=STEP >= 0, features=slice(None)):
    obs, next_obs = STATES[:, :-1, features], STATES[:, 1:, features]
    right = obs, ACTIONS, REWARDS, next_obs, terminals, ~terminals & ~np.append(kept[:, 1:], STEP[:, :1] < 0, axis=1)
    for name, x in zip(cql.ARRAYS, right, strict=True):
        assert np.array_equal(arrays[name], x[kept]), name
    assert np.allclose(arrays["episode_returns"], REWARDS.sum(axis=1))


def write(path, pattern, shared=None, **arrays):
    with h5py.File(path, "w") as file:
        file.update(shared or {})
        for name, x in arrays.items():
            file.update({pattern.format(name=name.replace("__", "/"), index=i): own for i, own in enumerate(x)})
    return path


def robomimic(dones, **more):
    for group, states in (("obs", STATES[:, :-1]), ("next_obs", STATES[:, 1:])):
        more |= {f"{group}__object": states[..., :2], f"{group}__robot0_gripper": states[..., 2]}
    arrays = {"actions": ACTIONS, "rewards": REWARDS, "dones": dones.astype(int), "states": np.ones((12, 6, 9))}
    return write("demo.hdf5", "data/demo_{index}/{name}", {"mask/train": [b"demo_0"]}, **arrays, **more)


@pytest.mark.parametrize(("dones", "terminals"), [(STEP == 5, STEP < 0), (STEP > 3, STEP > 3)], ids=["ends", "success"])
def test_robomimic(dones, terminals):
    arrays = read(robomimic(dones))
    assert_clean(arrays, terminals)
    assert arrays["obs_keys"].tolist() == ["object", "robot0_gripper"]
    assert_clean(read("demo.hdf5", {"obs": ["obs/robot0_gripper", "obs/object"]}), terminals, features=[2, 0, 1])


def test_images_are_not_flattened_unasked():
    path = robomimic(STEP == 5, obs__image=np.ones((12, 6, 4, 4, 3), "u1"), next_obs__image=np.ones((12, 6, 4, 4, 3)))
    assert_clean(read(path, *remedies(lambda: read(path), "include images")))


@pytest.mark.parametrize("obs", [{"obs": STATES}, {"obs__agent__qpos": STATES[..., :2], "obs__extra": STATES[..., 2:]}])
def test_maniskill_goes_on_past_its_time_limit_and_its_success(obs):
    Path("demos").mkdir()
    Path("demos/trajectory.json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": []}))
    flags = {"terminated": STEP > 3, "truncated": STEP > 1, "success": STEP > 3, "env_states__actors__cube": STATES}
    write("demos/trajectory.h5", "traj_{index}/{name}", actions=ACTIONS, rewards=REWARDS, **obs, **flags)
    assert_clean(read("demos"), STEP > 3)


def test_a_group_may_lie_deeper_and_hold_several_episodes():
    arrays = {"obs": STATES[:, :-1], "actions": ACTIONS, "rewards": REWARDS, "truncated": STEP == 5}
    runs = {name: x.reshape(2, 36, -1) for name, x in (arrays | {"states__a": ACTIONS, "states__b": ACTIONS}).items()}
    found = read(write("runs.h5", "day1/run{index}/{name}", **runs))
    assert np.array_equal(found["next_observations"], STATES[:, 1:-1].reshape(-1, 3))


def test_demonstrations_without_rewards_are_refused():
    with pytest.raises(datasets.DatasetError, match="is the reward"):
        read(write("demo.h5", "traj_{index}/{name}", obs=STATES, actions=ACTIONS))


@pytest.mark.parametrize("is_tuple", [False, True])
def test_d3rlpy_2(is_tuple):
    shared = {"num_episodes": 12, "version": "2.1", "columns": ["observations", "actions", "rewards", "terminated"]}
    for index, obs in enumerate(STATES[:, :-1]):
        parts = {"_0": obs[:, :1], "_1": obs[:, 1:]} if is_tuple else {"": obs}
        shared |= {f"observations_{index}{part}": x for part, x in parts.items()}
    ends = np.arange(12) % 2 == 0
    arrays = read(
        write("dump.h5", "{name}_{index}", shared, actions=ACTIONS, rewards=REWARDS[..., None], terminated=ends)
    )
    terminals = (STEP == 5) & ends[:, None]
    arrays["next_observations"][arrays["terminals"]] = STATES[ends, -1]  # the dump lacks them, and none is needed
    assert_clean(arrays, terminals, kept=(STEP < 5) | terminals)


STACKED = {"observations": STATES[:, :-1], "actions": ACTIONS, "rewards": REWARDS}


@pytest.mark.parametrize(
    ("more", "kept"),
    [
        ({"next_observations": STATES[:, 1:], "terminals": STEP < 0, "timeouts": STEP == 5}, STEP >= 0),
        ({"observations": STATES, "rewards": REWARDS[..., None]}, STEP >= 0),
        ({}, STEP < 5),
    ],
)
def test_stacked_episodes(more, kept):
    np.savez("all.npz", **STACKED | more)
    assert_clean(read("all.npz"), kept=kept)


def test_next_observations_show_the_axes_of_episodes_that_are_all_alike():
    obs = np.float32(np.tile(np.arange(7), (12, 1))[..., None])
    np.savez("all.npz", **STACKED | {"observations": obs[:, :-1], "next_observations": obs[:, 1:]})
    assert read("all.npz")["observations"].ravel().tolist() == STEP.ravel().tolist()


def test_padded_episodes_need_a_mask():
    padded = {name: np.concatenate([x, 0 * x], axis=1) for name, x in STACKED.items()}
    np.savez("all.npz", **padded)
    with pytest.raises(datasets.DatasetError, match="padding"):
        read("all.npz")
    np.savez("all.npz", **padded, mask=padded["rewards"] > 0)
    assert_clean(read("all.npz"), kept=STEP < 5)


@pytest.mark.parametrize("obs", [STATES[:, :-1], STATES])
def test_arrays_with_the_steps_first_are_not_taken_for_episodes(obs):
    np.savez("all.npz", **{name: x.swapaxes(0, 1) for name, x in (STACKED | {"observations": obs}).items()})
    steps_first, _ = remedies(lambda: read("all.npz"), "steps first")
    assert_clean(read("all.npz", steps_first), kept=obs.shape[1] - 1 > STEP)
