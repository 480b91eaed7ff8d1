"""Writes small datasets, each with the checkpoint of a released cql.py that trained on it.

python tools/make_dataset_fixtures.py CHECKOUT_OF_THE_RELEASE

A case that has its folder stays as its own release wrote it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

FOLDER = Path(__file__).resolve().parent.parent / "tests/fixtures/format-4/cql-datasets"
RANDOM, ROW = np.random.default_rng(0), np.arange(12)
OBS = RANDOM.normal(size=(13, 2)).round(2)
CORE = {"observations": OBS[:-1], "actions": RANDOM.uniform(-1.9, 1.9, 12).round(2), "rewards": 1 + ROW / 8}
FLAGS = {"terminals": ROW == 3, "timeouts": ROW == 7}
RLLIB = {"obs": OBS[:-1], "new_obs": OBS[1:], "actions": CORE["actions"] / 2, "rewards": ROW / 8, "eps_id": ROW // 4}
LOG = pd.DataFrame({"temp": OBS[:-1, 0], "flow": OBS[:-1, 1], "power": CORE["actions"], "reward": CORE["rewards"]})
TIMES = pd.Timestamp("2026-01-01") + pd.to_timedelta(ROW + 5 * (ROW > 5), "h")
BOUNDS = {"action_low": (-2.0,), "action_high": (2.0,)}
NAMED = {"columns": json.dumps({"obs": ["temp", "flow"], "action": "power"})}


def write_hdf5():
    with h5py.File("data.hdf5", "w") as file:
        file.update(CORE | FLAGS)


def write_rllib(name="data.json"):
    Path(name).write_text(json.dumps({"type": "SampleBatch"} | {key: x.tolist() for key, x in RLLIB.items()}))


def write_resets():
    obs = np.column_stack([ROW % 6 + ROW / 100, ROW * 0.0])
    arrays = {"observations": obs, "next_observations": np.roll(obs, -1, axis=0), "timeouts": ROW % 6 == 5}
    np.savez("data.npz", **CORE | arrays, terminals=ROW < 0)


def write_two_formats():
    write_hdf5()
    write_rllib()


def csv_with(**columns):
    return lambda: LOG.assign(**columns).to_csv("data.csv", index=False)


CASES = {
    "six-arrays": (lambda: np.savez("data.npz", **CORE, **FLAGS, next_observations=OBS[1:]), {}),
    "no-next-obs": (lambda: np.savez("data.npz", **CORE, **FLAGS), BOUNDS),
    "hdf5": (write_hdf5, {}),
    "rllib": (write_rllib, BOUNDS),
    "parquet": (lambda: pd.DataFrame({key: list(x) for key, x in RLLIB.items()}).to_parquet("data.parquet"), {}),
    "two-formats": (write_two_formats, BOUNDS),
    "resets": (write_resets, BOUNDS),
    "unmarked": (lambda: np.savez("data.npz", **CORE, terminals=ROW < 0), {}),
    "unclear-units": (lambda: np.savez("data.npz", **CORE | FLAGS | {"actions": np.linspace(-1, 1, 12)}), BOUNDS),
    "outage": (lambda: LOG.assign(timestamp=TIMES).to_csv("data.csv", index=False), NAMED),
    "backwards": (
        lambda: LOG.assign(timestamp=TIMES.strftime("%d.%m.%Y %H:%M"))[::-1].to_csv("data.csv", index=False),
        NAMED,
    ),
    # Release 0.3 guessed how to read these.
    "error-code": (csv_with(timestamp=TIMES, temp=np.where(ROW == 3, -9999, OBS[:-1, 0])), NAMED),
    "weekends": (csv_with(timestamp=pd.bdate_range("2026-01-01", periods=12)), NAMED),
    "two-plants": (csv_with(timestamp=TIMES[ROW // 2], temp=100.5 * (ROW % 2), flow=ROW % 2, unit=ROW % 2 + 1), NAMED),
    "everyday-word": (csv_with(timestamp=TIMES, valid=ROW != 3), NAMED),
}

if __name__ == "__main__":
    sys.path.insert(0, os.path.abspath(sys.argv[1]))
    import cql

    for case, (write, settings) in CASES.items():
        if (FOLDER / case).exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            write()
            files = sorted(os.listdir())
            small = {"hidden_sizes": (2,), "layer_norm": False, "stop_iters": 1, "updates_per_iter": 1}
            cql.train(cql.Args(dataset=files, run_dir="run", **small, **settings))
            (FOLDER / case).mkdir(parents=True, exist_ok=True)
            for file in (*files, "run/checkpoint.pt"):
                shutil.copy(file, FOLDER / case)
            os.chdir(FOLDER)
