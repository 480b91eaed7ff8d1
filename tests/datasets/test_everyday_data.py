"""Logs as people and other libraries write them. Each holds the same 4 episodes of 5 steps, cut by a time limit."""

import gzip
import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import cql
from helpers import close, main, probe, train
from reference_rl.datasets import cells

STATES = np.random.default_rng(0).normal(size=(4, 6, 12)).round(3)
OBS, NEXT_OBS = STATES[:, :-1].reshape(20, 12), STATES[:, 1:].reshape(20, 12)
ACTION, REWARD, EPISODE = np.linspace(-1.9, 1.9, 20).round(1), np.arange(20.0), np.arange(20) // 5
LAST, NEVER = np.arange(20) % 5 == 4, np.zeros(20, bool)
CORE = {"observations": OBS, "actions": ACTION, "rewards": REWARD}
D4RL = CORE | {"terminals": NEVER, "timeouts": LAST}
RLLIB = {"obs": OBS, "actions": ACTION, "rewards": REWARD, "dones": LAST, "eps_id": EPISODE}
PLAIN = {"obs": OBS, "action": ACTION, "reward": REWARD, "done": LAST}
SHEET = pd.DataFrame({"episode": EPISODE, **{f"obs_{i}": x for i, x in enumerate(OBS.T)}, "action": ACTION})
SHEET = SHEET.assign(reward=REWARD, terminated=NEVER, truncated=LAST)
CSV = SHEET.to_csv(index=False)


def rows(columns):
    return [{name: x[i].tolist() for name, x in columns.items()} for i in range(20)]


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


def lines(name, objects):
    return write(name, "\n".join(map(json.dumps, objects)))


def npz(columns):
    np.savez("data.npz", **columns)
    return "data.npz"


def hdf5(columns):
    with h5py.File("data.h5", "w") as file:
        file.update(columns)
    return "data.h5"


def parquet(columns):
    pd.DataFrame(rows(columns)).to_parquet("data.parquet")
    return "data.parquet"


def mixed_parts():
    for part, name in enumerate(["1.json", "2.json.gz", "3.ndjson"]):
        lines(f"logs/{name}", rows(RLLIB)[7 * part : 7 * part + 7])
    return "logs"


def ids_that_restart():
    for part in range(2):
        sheet = SHEET[10 * part : 10 * part + 10].drop(columns="truncated").assign(episode=EPISODE[:10])
        write(f"logs/{part}.csv", sheet.to_csv(index=False))
    return "logs"


FORMS = {
    **{x: lambda x=x: npz(CORE | {"terminals": NEVER, x: LAST}) for x in ("truncations", "truncated", "truncateds")},
    "plain keys": lambda: npz(PLAIN),
    "terminations": lambda: npz(CORE | {"terminations": NEVER, "dones": LAST}),
    "upper case": lambda: npz({name.upper(): x for name, x in D4RL.items()}),
    "D4RL in Parquet": lambda: parquet(D4RL),
    "RLlib in HDF5": lambda: hdf5(RLLIB),
    "mixed parts": mixed_parts,
    "array of rows": lambda: write("data.json", json.dumps(rows(PLAIN), indent=2)),
    "object of columns": lambda: write("data.json", json.dumps({name: x.tolist() for name, x in PLAIN.items()})),
    "csv": lambda: write("data [1].csv", CSV),
    "semicolons and a title": lambda: write("data.csv", "Plant log\n\n" + CSV.replace(",", ";")),
    "tabs, gzipped": lambda: write("data.tsv.gz", CSV.replace(",", "\t")),
    "from a spreadsheet": lambda: write("data.csv", "\ufeff" + CSV.upper().replace("\n", "\r\n\r\n") + "," * 16),
    "sorted as text": lambda: write("data.csv", SHEET[sorted(SHEET)].to_csv()),
    "notes, a counter and constants": lambda: write(
        "data.csv", SHEET.assign(note="ok", seed=1, heat=OBS[:, 0]).to_csv()
    ),
    "decimal commas": lambda: write("data.csv", SHEET.to_csv(sep=";", decimal=",")),
    "a title from a spreadsheet": lambda: write("data.csv", "Plant log" + "," * 16 + "\n" + "," * 16 + "\n" + CSV),
    "mixed line ends": lambda: write("data.csv", CSV.replace("\n", "\r\n", 5)),
    "Y and N": lambda: write("data.csv", CSV.replace("True", "Y").replace("False", "N")),
    "flags only when set": lambda: write("data.csv", CSV.replace("False", "")),
    "flags as text": lambda: lines("data.jsonl", [x | {"done": str(x["done"]), "type": "step"} for x in rows(PLAIN)]),
    "numbers as text": lambda: write("data.jsonl", SHEET.astype(str).to_json(orient="records", lines=True)),
    "lists in cells": lambda: write("data.csv", pd.DataFrame(rows(PLAIN)).to_csv()),
    "arrays in cells": lambda: write("data.csv", pd.DataFrame(PLAIN | {"obs": list(OBS)}).to_csv()),
    **{
        f"pandas' {x}": lambda x=x: write("data.json", SHEET.to_json(orient=x))
        for x in ("columns", "index", "records", "split", "table")
    },
    "a gzipped twin": lambda: write("logs/data.csv", CSV) and write("logs/data.csv.gz", CSV) and "logs",
    "in a folder that names a column": lambda: write("reward=1/data.csv", CSV),
    "partitioned": lambda: SHEET.to_parquet("logs", partition_cols=["episode"]) or "logs",
    "ids that restart": ids_that_restart,
    "Stable-Baselines": lambda: npz(
        {"obs": OBS, "actions": ACTION, "rewards": REWARD, "episode_starts": np.roll(LAST, 1)}
    ),
}


def assert_clean(data, transitions=16):
    summary, columns = {"transitions": transitions, "episodes": 4, "mean_return": 47.5}, data.columns
    assert data.summary == summary and not columns["terminated"].any()
    rows = ~LAST | (transitions == 20)
    close(columns["obs"], OBS[rows])
    close(columns["action"][:, 0], ACTION[rows] / 2)
    close(columns["next_obs"], NEXT_OBS[rows])


def read(path, **settings):
    return cql.Dataset(cql.Args(dataset=path, **{"action_low": (-2,), "action_high": (2,)} | settings))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_data(form):
    assert_clean(read(FORMS[form]()))


def test_the_imitation_librarys_layout():
    arrays = {"obs": STATES.reshape(24, 12), "acts": ACTION, "rews": REWARD, "indices": [5, 10, 15]}
    assert_clean(read(npz(arrays | {"terminal": [True] * 4, "infos": np.array([{}] * 20)})), transitions=20)


def test_a_users_own_names(capsys):
    sheet = pd.DataFrame(
        {"batch": EPISODE, "flow": OBS[:, 1], "temp": OBS[:, 0], "valve": 5 * EPISODE, "profit": REWARD}
    )
    words = ["--dataset", write("plant.csv", sheet.to_csv(index=False)), "--inspect"]
    status, output = main(cql, words, capsys)
    assert (
        status == 2 and "['batch', 'flow', 'temp', 'valve', 'profit'] is the reward: name it in --columns" in output.err
    )
    columns = json.dumps({"obs": ["temp", "flow"], "action": ["valve"], "reward": "profit", "episode": "batch"})
    status, output = main(cql, [*words, "--columns", columns], capsys)
    assert status == 2 and "--action-low" in output.err  # whole numbers may be discrete
    data = read("plant.csv", columns=columns, action_low=(0,), action_high=(100,))
    assert data.summary == {"transitions": 16, "episodes": 4, "mean_return": 47.5}
    close(data.columns["obs"], OBS[~LAST, :2])
    close(data.columns["action"][:, 0], EPISODE[~LAST] / 10 - 1)


def test_data_in_a_folder_is_not_skipped_but_a_readme_is():
    write("logs/README.md", "")
    assert_clean(read(mixed_parts(), action_units="env"))
    write("logs/more.xls", "")
    with pytest.raises(cql.BadInput, match="more.xls may hold data.*--dataset"):
        read("logs")


@pytest.mark.parametrize("more", [{}, {"next_observations": NEXT_OBS}])
def test_actions_that_may_be_normalised_need_their_units(more):
    path = npz(D4RL | {"actions": ACTION / 2} | more)
    with pytest.raises(cql.BadInput, match="--action-units"):
        read(path)
    assert_clean(read(path, action_units="normalized"), 20 if more else 16)
    close(read(path, action_units="env").columns["action"][0], -0.475)


def test_several_rewards_are_refused():
    with pytest.raises(cql.BadInput, match="several rewards"):
        read(write("data.csv", SHEET.rename(columns={"reward": "reward_0"}).assign(reward_1=0).to_csv()))


def test_running_out_of_memory_is_not_called_damage(monkeypatch):
    monkeypatch.setattr(cells, "numbers", lambda *_: np.empty(2**50))
    for columns in (D4RL | {"next_observations": NEXT_OBS}, PLAIN):
        with pytest.raises(cql.BadInput, match="Unable to allocate"):
            read(npz(columns))


def test_a_run_without_an_env_is_scored_on_one_later(capsys):
    data = npz({"obs": OBS[:, :1], "action": ACTION / 2, "reward": REWARD, "done": LAST})
    result = train(cql, 1, dataset=data, run_dir="run")
    agent, before = cql.load("run"), Path("run/checkpoint.pt").read_bytes()
    close(result["action_distance"], abs(agent.predict(OBS[:, :1])[:, 0] - ACTION / 2)[~LAST].mean() / 0.95)
    scored = cql.train(cql.Args(resume="run", eval_only=True, **probe(cql, "Target", action="scalar", best=1)))
    close(scored["eval_return"], -(((agent.predict([0.5])[0] - 1) / 2) ** 2))
    for misfit in ({"obs": "pair"}, {"action": "pair"}, {"action": "narrow"}):
        with pytest.raises(cql.BadInput, match="does not fit the env"):
            cql.train(cql.Args(resume="run", eval_only=True, **probe(cql, **misfit)))
    assert Path("run/checkpoint.pt").read_bytes() == before
