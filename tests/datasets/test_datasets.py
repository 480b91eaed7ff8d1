"""The formats, and the rules for episodes and actions."""

import base64
import json
import math
import os
import pickle
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import lz4.frame
import minari
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import cql
import ddpg
import probe_envs  # noqa: F401 (it registers Probe-v0)
from helpers import SHARED_DATA, close, main, probe, train
from reference_rl import convert, datasets
from reference_rl.datasets import errors
from reference_rl.datasets.formats.packed_arrays import unpacked

OBS = np.float32([0, 1, 2, 10, 11, 12])[:, None]
ARRAYS = {  # a time limit on row 2, a termination on row 5
    "observations": OBS,
    "actions": np.linspace(-1, 1, 6, dtype=np.float32)[:, None],
    "rewards": np.arange(1.0, 7),
    "terminals": np.arange(6) == 5,
    "timeouts": np.arange(6) == 2,
    "next_observations": OBS + 1,
}
RLLIB_NAMES = ("obs", "actions", "rewards", "terminateds", "truncateds", "new_obs")
COLUMNS = {name: x.tolist() for name, x in zip(RLLIB_NAMES, ARRAYS.values(), strict=True)} | {
    "eps_id": [7] * 3 + [8] * 3
}
ROWS = [{name: column[i] for name, column in COLUMNS.items()} for i in range(6)]
BATCH = {"type": "SampleBatch", **COLUMNS}
SUMMARY = {"transitions": 6, "episodes": 2, "mean_return": 10.5}


def read(*paths, **settings):
    return cql.Dataset(cql.Args(dataset=paths, **settings))


def without(columns, *names):
    return {name: x for name, x in columns.items() if name not in names}


def pack(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def write_lines(lines, name="data.json"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def write_npz(arrays=ARRAYS, name="data.npz"):
    np.savez(name, **arrays)
    return name


def write_hdf5(arrays=ARRAYS):
    with h5py.File("data.hdf5", "w") as file:
        file.update(arrays)
        file["infos/extra"] = [1]
    return "data.hdf5"


def write_zip(name="data.zip"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.json", json.dumps(BATCH))
        archive.writestr("__MACOSX/._data.json", b"\0\5")
    return name


def write_parquet(rows=ROWS, name="data.parquet"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    return name


def write_minari(storage="hdf5", nested=False):
    box, episodes = gym.spaces.Box(-20, 20, (1,)), []
    for rows in (slice(0, 3), slice(3, 6)):
        obs = np.append(OBS[rows], OBS[rows][-1:] + 1, axis=0)
        flags = {"terminations": ARRAYS["terminals"][rows], "truncations": ARRAYS["timeouts"][rows]}
        rest = {"actions": ARRAYS["actions"][rows], "rewards": ARRAYS["rewards"][rows], **flags}
        episodes.append(EpisodeBuffer(observations={"x": obs} if nested else obs, **rest))
    folder = Path.cwd() / "minari" / "toy-v0" / "data"
    folder.parent.mkdir(parents=True)
    spaces = gym.spaces.Dict(x=box) if nested else box, gym.spaces.Box(-1, 1, (1,))
    minari.dataset.minari_storage.MinariStorage.new(folder, *spaces, data_format=storage).update_episodes(episodes)
    return "minari/toy-v0"


def awkward_json():
    Path("mes données").mkdir()
    text = "\ufeff\r\n" + "\r\n \r\n".join(map(json.dumps, ROWS)) + "\r\n\r\n"
    Path("mes données/a [1].JSONL").write_bytes(text.encode())
    return "mes données/a [1].JSONL"


def zip_beside_its_content():
    write_lines([BATCH], "folder/data.json")
    write_zip("folder/data.zip")
    return "folder"


def parquet_shards():
    write_parquet(ROWS[:4], "shards/deep/1.parquet")
    write_parquet([row | {"obs": pack(np.float32(row["obs"]))} for row in ROWS[4:]], "shards/deep/2.parquet")
    return "shards"


WRITERS = {
    "npz": write_npz,
    "hdf5": write_hdf5,
    "d3rlpy 1": lambda: write_hdf5(without(ARRAYS, "timeouts") | {"episode_terminals": np.arange(6) % 3 == 2}),
    "batch": lambda: write_lines([BATCH]),
    "multi-agent": lambda: write_lines([{"type": "MultiAgentBatch", "policy_batches": {"default_policy": COLUMNS}}]),
    "rows": lambda: write_lines(ROWS),
    "no ids": lambda: write_lines([without(BATCH, "eps_id")]),
    "interleaved": lambda: write_lines([ROWS[i] | {"eps_id": 2**60 + i // 3} for i in (0, 3, 1, 4, 5, 2)]),
    "new id only": lambda: write_lines([without(x, "truncateds") | {"eps_id": f"{x['eps_id']}f"} for x in ROWS]),
    "packed": lambda: write_lines([BATCH | {"obs": pack(OBS), "eps_id": pack(np.array(COLUMNS["eps_id"]))}]),
    "packed, old": lambda: write_lines([BATCH | {"obs": pack(OBS.astype(">f8"), protocol=3)}]),
    "glob": lambda: write_lines(ROWS[:2], "a1.json") and write_lines(ROWS[2:], "a2.json") and "a?.json",
    "numbered": lambda: write_lines(ROWS[:2], "logs/9.json") and write_lines(ROWS[2:], "logs/10.json") and "logs",
    "agents": lambda: write_lines([ROWS[i] | {"eps_id": 7, "agent_index": i // 3} for i in (0, 3, 1, 4, 2, 5)]),
    "awkward": awkward_json,
    "zip": write_zip,
    "zip and content": zip_beside_its_content,
    "parquet": write_parquet,
    "parquet shards": parquet_shards,
    "minari hdf5": write_minari,
    "minari arrow": lambda: write_minari("arrow") + "/data",
    "minari nested": lambda: write_minari(nested=True),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_columns(kind):
    data = read(WRITERS[kind]())
    assert data.summary == SUMMARY
    for role, name in (("obs", "observations"), ("action", "actions"), ("next_obs", "next_observations")):
        close(data.columns[role], ARRAYS[name])
    assert data.columns["terminated"].tolist() == [False] * 5 + [True]
    assert data.columns["continues"].tolist() == [True, True, False] * 2


@pytest.mark.parametrize("kind", WRITERS)
def test_a_lone_copy_reads_whatever_convert_wrote(kind, monkeypatch):
    path = WRITERS[kind]()
    expected = read(path).digest
    assert convert.convert(convert.Args((path,), Path("out/six.npz"))) == SUMMARY
    assert read("out/six.npz").digest == expected and read("out/six.npz").summary == SUMMARY
    monkeypatch.setattr(cql, "READERS", None)
    assert read("out/six.npz").digest == expected


def test_a_transposed_array_is_unpacked_as_it_was():
    array = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    assert np.array_equal(unpacked(pack(array)), array)


def test_several_paths():
    assert read(write_npz(), write_lines([BATCH], "more.json"), write_zip()).summary == SUMMARY | {
        "transitions": 18,
        "episodes": 6,
    }
    assert read(write_parquet(ROWS[:4], "1.parquet"), write_parquet(ROWS[4:], "2.parquet")).summary == SUMMARY


def test_a_folder_gives_all_its_datasets_but_the_hidden():
    write_minari()
    write_npz(name="minari/logs.npz")
    write_lines([BATCH], "minari/.ipynb_checkpoints/copy.json")
    Path("minari/namespace_metadata.json").write_text("{}")
    assert read("minari").summary == SUMMARY | {"transitions": 12, "episodes": 4}


def test_unmarked_time_limits_are_cut_in_each_of_several_files():
    batch = without(BATCH, "eps_id", "truncateds", "new_obs") | {"terminateds": [False] * 6}
    write_lines([batch], "logs/1.json")
    write_lines([batch], "logs/2.json")
    assert read("logs", max_episode_steps=3).summary == SUMMARY | {"transitions": 8, "episodes": 4}


def test_a_minari_id_and_the_env_that_it_names(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path(write_minari()).parent.resolve()))
    path = Path("minari/toy-v0/data/metadata.json")
    about = json.loads(path.read_text())
    for env_id, expected in (("Probe-v0", "Probe-v0"), ("antigravity:Env-v0", None)):
        path.write_text(json.dumps(about | {"env_spec": json.dumps({"id": env_id, "entry_point": "antigravity:x"})}))
        assert read("toy-v0").args.env_id == expected
    path.write_text(json.dumps(without(json.loads(path.read_text()), "action_space")))
    with pytest.raises(cql.BadInput, match="gives no spaces"):
        read("toy-v0")
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize("key", ["env_spec", "eval_env_spec"])
def test_a_minari_dataset_is_scored_on_its_own_env_or_not_at_all(key):
    path = Path(write_minari(), "data/metadata.json")
    about = json.loads(path.read_text()) | {"env_spec": json.dumps({"id": "Probe-v0"})}
    spec = {"id": "Probe-v0", "max_episode_steps": 50, "kwargs": {"reward": 2.0, "end": "never"}}
    for wrappers, expected in (([], 100), ([{"name": "ClipReward"}], None)):
        path.write_text(json.dumps(about | {key: json.dumps(spec | {"additional_wrappers": wrappers})}))
        assert train(cql, 1, dataset="minari", updates_per_iter=1)["eval_return"] == expected


@pytest.mark.parametrize(("num_envs", "buffer_size"), [(1, 1000), (3, 1000), (3, 50)])
def test_a_ddpg_runs_replay_is_a_dataset(num_envs, buffer_size):
    settings = {"env_kwargs": '{"g": 3.0}', "max_episode_steps": 7, "learning_starts": 1000, "total_timesteps": 120}
    data = read(train(ddpg, num_envs=num_envs, buffer_size=buffer_size, **settings)["run_dir"])
    assert (data.args.env_id, data.args.env_kwargs, data.args.max_episode_steps) == ("Pendulum-v1", '{"g": 3.0}', 7)
    steps = np.arange(120 // num_envs)[-math.ceil(buffer_size / num_envs) :]  # those of each env that the ring holds
    assert data.columns["continues"].tolist() == ((steps % 7 != 6) & (steps != steps[-1])).tolist() * num_envs
    env = gym.make("Pendulum-v1", g=3.0).unwrapped
    for obs, action, reward, next_obs in zip(*list(data.columns.values())[:4], strict=True):
        env.state = np.array([np.arctan2(obs[1].item(), obs[0].item()), obs[2].item()])
        close(np.hstack(env.step(2 * action.numpy())[:2]), [*next_obs, reward], 1e-4)


def test_without_next_observations_the_last_row_before_a_time_limit_is_dropped():
    data = read(write_npz(without(ARRAYS, "next_observations")), n_step=3)
    assert data.summary == SUMMARY | {"transitions": 5}
    batch = data.sample()
    bootstrapped = batch.next_obs[-1][~batch.terminated[-1]]
    assert set(batch.obs[:, 0].tolist()) == {0, 1, 10, 11, 12} and set(bootstrapped[:, 0].tolist()) == {2}


def test_n_step_returns_do_not_pass_a_gap_in_the_rows():
    data = read(write_npz({name: x[[0, 2, 3, 4, 5]] for name, x in ARRAYS.items()}))
    assert data.columns["continues"].tolist() == [False, False, True, True, False]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=20), st.booleans(), st.integers(1, 5))
def test_episode_rules_match_a_plain_walk(flags, marked, limit):
    terminated, truncated = np.array(flags).T
    obs = np.arange(1.0, len(flags) + 1)
    arrays = {"observations": obs, "actions": obs, "rewards": np.ones_like(obs), "terminals": terminated}
    path = write_npz(arrays | ({"timeouts": truncated} if marked else {}))
    steps, lengths, length = [], [], 0
    for row in range(len(obs)):
        length += 1
        ends = terminated[row] or row == len(obs) - 1 or (truncated[row] if marked else length == limit)
        if terminated[row] or not ends:
            steps.append((obs[row], obs[row] + (not ends), terminated[row]))
        lengths, length = ([*lengths, length], 0) if ends else (lengths, length)
    try:
        found = datasets.read([path], '{"terminated": "terminals"}', describe_task=lambda _: {"time_limit": limit})
    except datasets.DatasetError as error:
        assert not steps and "nothing to learn" in str(error)
        return
    obs, next_obs, terminals = found["observations"][:, 0], found["next_observations"][:, 0], found["terminals"]
    assert list(zip(obs, next_obs, terminals, strict=True)) == steps
    assert found["timeouts"].tolist() == (~terminals & (next_obs != np.append(obs[1:], 0))).tolist()
    assert found["episode_returns"].tolist() == lengths


def episodes_with_dones(lengths, last_obs="right"):
    rows = []
    for episode, length in enumerate(lengths, start=1):
        for t in range(length):
            obs, done = 100 * episode + t, t == length - 1
            new_obs = {"right": obs + 1, "zeros": 0, "reset": 100 * episode + 100}[last_obs] if done else obs + 1
            rows.append({"obs": [obs], "new_obs": [new_obs], "actions": [0.5], "rewards": 1, "dones": done})
    return write_lines(rows)


@pytest.mark.parametrize(
    ("lengths", "limit", "terminations"),
    [([4, 4, 2], None, 1), ([4, 3, 2], None, 3), ([4, 3, 2], 4, 2), ([4, 2, 2], None, 3), ([1, 1, 1], None, 3)],
)
def test_dones_are_read_by_episode_length(lengths, limit, terminations, capsys):
    assert read(episodes_with_dones(lengths), max_episode_steps=limit).columns["terminated"].sum() == terminations
    assert f"{3 - terminations} of 3 dones are time limits" in capsys.readouterr().err


@pytest.mark.parametrize(("last_obs", "transitions"), [("right", 12), ("zeros", 9), ("reset", 9)])
def test_a_false_observation_at_a_time_limit_is_dropped(last_obs, transitions):
    summary = read(episodes_with_dones([4, 4, 4], last_obs)).summary
    assert summary == {"transitions": transitions, "episodes": 3, "mean_return": 4}


@pytest.mark.parametrize(
    ("largest", "bound", "units", "expected", "said"),
    [
        (0.9, 2, "auto", 0.9, "normalized units (a guess"),
        (1.8, 2, "auto", 0.9, "env units (a guess"),
        (3.0, 2, "auto", 1.0, "100.0% clipped"),
        (0.2, 0.4, "auto", 0.5, "env units (a guess"),
        (0.9, 2, "env", 0.45, "in env units, for the bounds [-2] to [2]; 0.0%"),
        (1.8, 2, "normalized", 1.0, "in normalized units, for the bounds [-2] to [2]; 100.0%"),
    ],
)
def test_action_units(largest, bound, units, expected, said, capsys):
    path = write_lines([BATCH | {"actions": [[largest]] * 6}])
    close(read(path, action_units=units, action_low=(-bound,), action_high=(bound,)).columns["action"], expected)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("more", "expected"), [({}, 0.25), ({"eps_id": 7}, 0.5), ({"type": "SampleBatch"}, 0.5)])
def test_only_rllibs_own_files_are_taken_as_normalised(more, expected):
    line = {"obs": [[0], [1]], "actions": [[0.5], [0.5]], "rewards": [1, 1], "dones": [False, True]}
    path = write_lines([line | ({"eps_id": [7, 7]} if "eps_id" in more else more)])
    close(read(path, action_low=(-2,), action_high=(2,)).columns["action"], expected)


def test_any_glob_is_made_absolute():
    for folder, arrays in (("exp1", ARRAYS | {"rewards": np.zeros(6)}), ("exp[1]", ARRAYS)):
        os.mkdir(folder)
        write_npz(arrays, f"{folder}/part-1.npz")
    os.chdir("exp[1]")
    args = cql.Args(dataset="part-?.npz")
    data = cql.Dataset(args)
    os.chdir("..")
    assert data.summary == cql.Dataset(data.args).summary == SUMMARY and args.dataset == "part-?.npz"


def test_inspecting_random_play_uses_the_envs_bounds():
    assert read(inspect=True, random_steps=10).spaces["high"] == [2]


def test_half_a_last_line_is_left_out(capsys):
    Path("data.json").write_text(json.dumps(BATCH) + "\n" + json.dumps(BATCH)[:50])
    status, output = main(cql, ["--dataset", "data.json", "--inspect"], capsys)
    assert status == 0 and json.loads(output.out) == SUMMARY and "half a line, line 2" in output.err
    assert os.listdir() == ["data.json"]


@pytest.mark.parametrize("line", [BATCH | {"type": "SampleBatch"}, {"obs": 0, "action": 0.5, "reward": 1, "done": 1}])
def test_a_whole_last_line_that_is_mistyped_is_refused(line):
    Path("data.json").write_text(json.dumps(line) + "\n" + json.dumps(line)[:-1] + ",}\n")
    with pytest.raises(cql.BadInput, match="line 2 is not JSON"):
        read("data.json")


def test_a_spreadsheets_negative_number_is_not_read_as_a_positive_one():
    Path("data.csv").write_text('obs,action,reward,terminated\n"(1.5,)",0.5,1,0\n"(2.5,)",-0.5,(2),1\n')
    with pytest.raises(cql.BadInput, match=r"line 3: column reward holds '\(2\)', which is not a plain"):
        read("data.csv")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def write_text(name, text):
    Path(name).write_text(text)
    return name


def declared_but_empty():
    with h5py.File(write_hdf5(without(ARRAYS, "observations")), "a") as file:
        file.create_dataset("observations", (10**9, 1000), "f4", chunks=(10, 10))
    return "data.hdf5"


BAD = {
    "no such file": lambda: "data.nothing",
    "no dataset here": lambda: write_text("data.xml", "<a/>"),
    "is empty": lambda: write_text("data.json", ""),
    "not a zip file": lambda: write_text("data.npz", ""),
    "is the reward: name it in --columns": lambda: write_npz(without(ARRAYS, "rewards")),
    "line 2: column actions has no number": lambda: write_lines([ROWS[0], without(ROWS[1], "actions")]),
    "line 2: column obs has 2 numbers": lambda: write_lines([ROWS[0], ROWS[1] | {"obs": [1, 2]}]),
    "line 2: column new_obs has no number": lambda: write_lines([ROWS[0], without(ROWS[1], "new_obs")]),
    "line 2: column rewards has no number": lambda: write_lines([ROWS[0], ROWS[1] | {"rewards": "high"}]),
    "first line is not JSON": lambda: write_text("data.json", "{\n" + json.dumps(BATCH)),
    "several policies": lambda: write_lines([{"policy_batches": {"a": COLUMNS, "b": COLUMNS}}]),
    "column actions has 5 rows": lambda: write_hdf5(ARRAYS | {"actions": OBS[:5]}),
    "line 2, row 0: column new_obs has no number": lambda: write_lines([BATCH, without(BATCH, "new_obs")]),
    "row 1: column rewards has no number in 50% of the rows": lambda: write_lines([BATCH | {"rewards": [1, None] * 3}]),
    "actions are discrete": lambda: write_hdf5(ARRAYS | {"discrete_action": True}),
    "has 6 rows, the rewards 5": lambda: write_hdf5(ARRAYS | {"rewards": np.ones(5)}),
    "row 1: column obs has 2 numbers": lambda: write_parquet([ROWS[0] | {"obs": x} for x in ([1], [1, 2])]),
    "line 3: column obs_0 has no number": lambda: write_text("data.csv", "obs_0,action,reward,done\n1,.5,1,0\n,.5,1,1"),
    "have sizes (2, 1), but the env": lambda: write_npz(
        without(ARRAYS, "next_observations") | {"observations": np.ones((6, 2))}
    ),
    "the sizes {'obs': 2, 'next_obs': 1": lambda: write_npz(ARRAYS | {"observations": np.ones((6, 2))}),
    "only copies": lambda: write_npz(ARRAYS | {"next_observations": OBS}),
    "column actions, row 3: far outside": lambda: write_npz(ARRAYS | {"actions": OBS}),
    "output_write_episodes=False": lambda: write_parquet([{"item": b"x"}]),
    "refusing to unpickle": lambda: write_lines([BATCH | {"obs": pack(Trap())}]),
    "refusing the dtype O": lambda: write_lines([BATCH | {"obs": pack(OBS.astype(object))}]),
    "allow_pickle=False": lambda: write_npz(ARRAYS | {"rewards": np.array([Trap()] * 6)}),
    "too large": declared_but_empty,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_the_cause(cause):
    path = BAD[cause]()
    with pytest.raises(cql.BadInput) as error:
        read(path, **probe(cql))
    assert path in str(error.value) and cause in str(error.value)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("kind", ["npz", "hdf5", "zip", "packed", "batch", "parquet", "minari hdf5"])
def test_the_size_limit_holds_for_every_format(kind, monkeypatch):
    monkeypatch.setattr(errors, "MAX_UNPACKED_BYTES", 50)
    with pytest.raises(cql.BadInput, match="too large"):
        read(WRITERS[kind]())


@pytest.mark.parametrize("kind", ["npz", "hdf5", "zip", "packed", "rows", "parquet"])
@given(st.floats(0, 1, exclude_max=True), st.none() | st.integers(0, 255))
def test_a_damaged_file_reads_or_is_refused(kind, share, byte):
    path = Path(WRITERS[kind]())
    whole = path.read_bytes()
    at = int(share * len(whole))
    path.write_bytes(whole[:at] if byte is None else whole[:at] + bytes([byte]) + whole[at + 1 :])
    try:
        assert read(path).columns["obs"].isfinite().all()
    except cql.BadInput as error:
        assert path.name in str(error)


@pytest.mark.parametrize(("kind", "module"), [("hdf5", "h5py"), ("packed", "lz4.frame"), ("parquet", "pyarrow")])
def test_a_missing_extra_gives_the_pip_command(kind, module, monkeypatch):
    path = WRITERS[kind]()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(cql.BadInput, match=f"pip install {module.split('.')[0]}"):
        read(path)


needs_samples = pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the sample datasets")


@needs_samples
@pytest.mark.parametrize(
    ("path", "transitions", "episodes", "mean_return"),
    [
        ("rllib/enormous.zip", 16_231, 82, -142.95),
        ("rllib/pendulum_medium_sac_50eps.zip", 10_000, 50, -524.30),
        ("rllib/small.json", 40, 1, -306.37),
        ("rllib/enormous_parquet", 492, 4, -125.63),
        ("rllib/ray261_ppo.json", 600, 3, -1369.48),
        ("rllib/ray261_columns.parquet", 600, 3, -1280.75),
        ("d3rlpy/pendulum_random_v1.1.0.h5", 99_000, 500, -1223.62),
        ("d3rlpy/d3rlpy_v2_pendulum.h5", 2_388, 12, -1288.41),
        ("d4rl/d4rl_v0_pendulum.hdf5", 2_388, 12, -1288.41),
        ("d4rl/hopper_medium-v2.hdf5", 911, 2, 1438.96),
        ("d4rl/hopper_medium.hdf5", 524, 2, 860.01),
        ("d4rl/hopper_medium_replay-v1.hdf5", 49, 2, 24.12),
        ("d4rl/halfcheetah_medium.hdf5", 1_897, 2, 3986.30),
        ("d4rl_10k/halfcheetah-medium-v2.npz", 8_991, 9, 4865.76),
        ("d4rl_10k/hopper-expert-v2.npz", 9_803, 10, 3550.13),
        ("d4rl_10k/hopper-medium-expert-v2.npz", 11_186, 16, 2421.86),
        ("d4rl_10k/hopper-medium-replay-v2.npz", 8_491, 50, 444.90),
        ("d4rl_10k/walker2d-medium-v2.npz", 8_761, 11, 2605.67),
        ("minari/pendulum/random-hdf5-v0", 2_400, 12, -1288.41),
        ("minari/pendulum/random-arrow-v0", 2_400, 12, -1288.41),
    ],
)
def test_real_files(path, transitions, episodes, mean_return):
    summary = read(SHARED_DATA / path, inspect=True, env_id="Pendulum-v1" if "v0_pendulum" in path else None).summary
    close(list(summary.values()), [transitions, episodes, mean_return], 0.006)


@needs_samples
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("rllib/ray261_episodes.parquet", "output_write_episodes=False"),
        ("rllib/cartpole_small.json", "discrete"),
        ("rllib/large_first_line.json", "far outside"),
    ],
)
def test_real_files_that_are_refused(path, cause):
    with pytest.raises(cql.BadInput, match=cause):
        read(SHARED_DATA / path, env_id="Pendulum-v1")
