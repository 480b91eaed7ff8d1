"""What passes between cql.py and the readers, and recorders' habits that would teach the wrong thing."""

import dataclasses
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from refusals import remedies

import cql
from helpers import ENVIRONMENT, ROOT, close, result_of, run, train
from reference_rl import convert


def episodes(count=20, length=8):
    """The observation climbs by 1 from about 0, and each episode ends at a time limit."""
    step, random = np.arange(count * length) % length, np.random.default_rng(0)
    obs = (step + random.random(count).repeat(length).astype("f2"))[:, None]
    arrays = {"observations": obs, "actions": random.uniform(-1, 1, len(obs)), "rewards": np.ones(len(obs))}
    return arrays | {"next_observations": obs + 1, "terminals": step < 0, "timeouts": step == length - 1}


def save(arrays, path="data.npz", without=()):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, **{name: x for name, x in arrays.items() if name not in without})
    return path


def read(path, **settings):
    return cql.Dataset(cql.Args(dataset=path, **settings))


def assert_only_true_steps(data, transitions):
    assert (data.summary["transitions"], data.summary["episodes"]) == (transitions, 20)
    close(data.columns["next_obs"], data.columns["obs"] + 1)


def with_reset_obs(arrays):
    return arrays | {"next_observations": np.roll(arrays["observations"], -1, axis=0)}


def with_reset_steps(arrays):
    after = np.flatnonzero(arrays["timeouts"])[:-1] + 1
    extra = {"observations": arrays["next_observations"][after - 1], "next_observations": arrays["observations"][after]}
    return {name: np.insert(x, after, extra.get(name, 0.5 * (name == "actions")), axis=0) for name, x in arrays.items()}


@pytest.mark.parametrize(("habit", "transitions"), [(with_reset_obs, 140), (with_reset_steps, 160)])
def test_a_reset_is_no_step(habit, transitions):
    assert_only_true_steps(read(save(habit(episodes()), without=["next_observations"])), 140)
    assert_only_true_steps(read(save(habit(episodes()))), transitions)


@pytest.mark.parametrize("columns", ["{}", '{"ignore": []}'])
def test_a_process_that_is_only_cut_into_episodes_keeps_its_last_steps(columns):
    obs = np.arange(160.0)
    assert_only_true_steps(
        read(save(episodes() | {"observations": obs, "next_observations": obs + 1}), columns=columns), 160
    )


@pytest.mark.parametrize("without", [[], ["next_observations"]])
def test_a_termination_that_stays_on_is_refused(without):
    path = save(episodes() | {"terminals": np.arange(160) % 8 > 4}, without=without)
    ignored, meant = remedies(lambda: read(path), "terminals stays on")
    assert read(path, columns=json.dumps(ignored)).summary["episodes"] == 20
    assert read(path, columns=json.dumps(meant)).summary["episodes"] == 60


def test_dones_are_read_alike_in_one_file_and_in_many():
    arrays = episodes()
    arrays["dones"] = arrays.pop("timeouts")
    del arrays["terminals"]
    for index in range(20):
        save({name: x[8 * index : 8 * index + 8] for name, x in arrays.items()}, f"each/{index}.npz")
    assert read("each").digest == read(save(arrays)).digest and not read("each").columns["terminated"].any()


@pytest.mark.parametrize("terminations", [[], [15, 55, 95, 159], [79, 159], [151]])
def test_unmarked_time_limits_need_the_limit(terminations):
    arrays = episodes() | {"terminals": np.isin(np.arange(160), terminations)}
    path = save(arrays, without=["timeouts", "next_observations"])
    with pytest.raises(cql.BadInput, match="--max-episode-steps"):
        read(path)
    assert read(path, max_episode_steps=8).summary["episodes"] == 20


def test_a_file_is_not_taken_for_its_namesake_in_a_zip():
    rows = [json.dumps({"obs": x, "action": 0.5, "reward": x, "terminated": True}) for x in (1, 2)]
    os.mkdir("logs")
    with zipfile.ZipFile("logs/day1.zip", "w") as archive:
        archive.writestr("log.jsonl", rows[0])
    Path("logs/log.jsonl").write_text(rows[1])
    assert read("logs").columns["reward"].tolist() == [1, 2]


def test_the_same_data_resumes_from_another_place_and_from_around_the_run():
    save(episodes(), "first/data.npz")
    os.chdir("first")
    args = cql.Args(dataset=".", stop_iters=1, updates_per_iter=1, run_dir="runs/a")
    before = dataclasses.asdict(args)
    cql.train(args)
    assert dataclasses.asdict(args) == before
    assert cql.train(cql.Args(resume="runs/a", stop_iters=2))["steps"] == 2
    os.chdir("..")
    os.rename("first", "second")
    assert cql.train(cql.Args(resume="second/runs/a", dataset=Path("second"), stop_iters=3))["steps"] == 3
    with pytest.raises(cql.BadInput, match="does not fit the dataset"):
        cql.train(cql.Args(resume="second/runs/a", dataset=save(episodes() | {"terminals": episodes()["timeouts"]})))


class Reach(gym.Env):
    observation_space = gym.spaces.Dict(target=gym.spaces.Box(0, 9, (2,)), noise=gym.spaces.Box(0, 9, (1,)))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        return {"target": np.float32([1, 2]), "noise": np.float32([3])}, {}

    def step(self, action):
        return self.reset()[0], 1.0, np.array([True]), np.array([False]), {}


gym.register("Reach-v0", Reach, disable_env_checker=True)


def test_random_play_takes_flags_in_arrays():
    assert cql.Dataset(cql.Args(env_id="Reach-v0", random_steps=5)).summary["episodes"] == 5


def test_a_dicts_features_are_matched_by_key():
    os.mkdir("toy")
    space = gym.spaces.Dict(dict(Reach.observation_space))  # this sorts the keys
    obs = {"target": np.float32([[1, 2], [1, 2]]), "noise": np.float32([[3], [3]])}
    episode = EpisodeBuffer(
        observations=obs, actions=np.ones((1, 1)), rewards=[1], terminations=[True], truncations=[False]
    )
    storage = minari.dataset.minari_storage.MinariStorage.new(Path("toy/data").resolve(), space, Reach.action_space)
    storage.update_episodes([episode])
    assert read("toy").columns["obs"].tolist() == [[3, 1, 2]]
    assert read("toy", env_id="Reach-v0").columns["obs"].tolist() == [[1, 2, 3]]
    convert.convert(convert.Args(("toy",), Path("data.npz")))
    assert read("data.npz", env_id="Reach-v0").columns["obs"].tolist() == [[1, 2, 3]]
    convert.convert(convert.Args(("data.npz",), Path("again.npz"), env_id="Reach-v0"))
    assert read("again.npz").columns["obs"].tolist() == [[1, 2, 3]] and read("again.npz").args.env_id == "Reach-v0"


@pytest.mark.parametrize(("largest", "expected"), [(0.5, 0.5), (1.5, None)])
def test_a_converted_file_remembers_that_rllib_normalises(largest, expected):
    batch = {"type": "SampleBatch", "obs": [[1.0]], "actions": [[largest]], "rewards": [1], "terminateds": [True]}
    Path("data.json").write_text(json.dumps(batch))
    convert.convert(convert.Args(("data.json",), Path("data.npz")))
    if expected:
        close(read("data.npz", action_low=(-2,), action_high=(2,)).columns["action"], expected)
    else:
        with pytest.raises(cql.BadInput, match="--action-units"):
            read("data.npz", action_low=(-2,), action_high=(2,))


def test_convert_does_not_write_over_its_source():
    with pytest.raises(ValueError, match="among the sources"):
        convert.convert(convert.Args((".",), Path(save(episodes()))))


def test_convert_writes_over_its_own_output_and_no_other_file():
    source, other = save(episodes()), Path(save(episodes(3), "other.npz"))
    before = other.read_bytes()
    with pytest.raises(ValueError, match="other.npz exists, and convert did not write it"):
        convert.convert(convert.Args((source,), other))
    assert other.read_bytes() == before
    for _ in range(2):
        assert convert.convert(convert.Args((source,), Path("six.npz")))["transitions"] == 160


def test_a_converted_copy_beside_its_sources_is_read_once():
    save(episodes(), "logs/a.npz")
    save(episodes(5), "logs/b.npz")
    convert.convert(convert.Args(("logs",), Path("logs/all.npz")))
    save(episodes(1), "logs/later.npz")
    os.rename("logs", "moved")
    assert read("moved").summary["episodes"] == 26 and read("moved/all.npz").summary["episodes"] == 25
    os.remove("moved/a.npz")
    with pytest.raises(cql.BadInput, match="all.npz.*converted from some of the other files"):
        read("moved")


def test_a_run_on_a_converted_file_and_on_its_source_are_the_same_run():
    source = save(episodes(), without=["next_observations"])
    convert.convert(convert.Args((source,), Path("six.npz")))
    first = train(cql, 1, dataset=source)
    assert cql.train(cql.Args(resume=first["run_dir"], dataset="six.npz", stop_iters=2))["steps"] == 80


@pytest.mark.slow
def test_convert_needs_no_script_and_a_lone_copy_needs_no_package():
    save(episodes(), without=["next_observations"])
    shutil.copytree(ROOT / "reference_rl", "package/reference_rl")
    Path("package/torch.py").write_text("raise ImportError")
    words = [sys.executable, "-m", "reference_rl.convert", "data.npz", "--out", "six.npz"]
    summary = result_of(run(words, env=ENVIRONMENT | {"PYTHONPATH": "package"}))
    shutil.copy(ROOT / "cql.py", "mine.py")
    assert result_of(run([sys.executable, "mine.py", "--dataset", "six.npz", "--inspect"])) == summary
    assert summary == {"transitions": 140, "episodes": 20, "mean_return": 8}
