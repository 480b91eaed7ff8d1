import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from reference_rl.plants import PLANTS, record
from reference_rl.plants.__main__ import main

ROOT = Path(__file__).parents[2]


def short_log(name, seed=0, rows=200):
    plant = PLANTS[name]()
    plant.rows = rows
    return record(plant, seed)


def rewards_with_offset(name, offset):
    plant = PLANTS[name]()
    plant.reset(seed=0)
    return np.array([plant.step(np.array(plant.control()) + offset)[1] for _ in range(plant.episode_steps)])


@pytest.mark.parametrize("name", PLANTS)
def test_a_log_fits_its_env_and_depends_on_the_seed_alone(name):
    env, log = gym.make(f"reference_rl.plants:{name}-v0"), short_log(name)
    assert all(env.observation_space.contains(obs) for obs in log["observations"])
    assert all(env.action_space.contains(action) for action in log["actions"].astype(np.float32))
    goes_on = ~log["terminals"][:-1]
    assert np.array_equal(log["next_observations"][:-1][goes_on], log["observations"][1:][goes_on])
    assert np.flatnonzero(log["timeouts"]).tolist() == [199]
    assert np.array_equal(log["rewards"], short_log(name)["rewards"])
    assert not np.array_equal(log["observations"], short_log(name, seed=1)["observations"])


@pytest.mark.parametrize("name", PLANTS)
def test_asking_the_controller_leaves_the_disturbances_alone(name):
    """Otherwise the controller and an agent would be scored on different episodes."""
    asked, replayed = PLANTS[name](), PLANTS[name]()
    for _ in range(20):
        action = np.array(asked.control())
        assert np.array_equal(asked.step(action)[0], replayed.step(action)[0])


@pytest.mark.parametrize(
    ("name", "offset"), [("kiln", -15), ("irrigation", -10), ("digester", -0.2), ("membrane", 0.4), ("chlorine", -0.4)]
)
def test_a_slow_plant_punishes_what_pays_at_first(name, offset):
    gain = rewards_with_offset(name, offset) - rewards_with_offset(name, 0)
    assert gain[:3].sum() > 0
    assert gain.sum() < 0


def test_the_command_writes_a_log_or_lists_the_plants(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PLANTS["tank"], "rows", 50)
    monkeypatch.setattr(sys, "argv", ["plants", "tank"])
    main()
    with np.load("tank.npz") as log:
        assert log["observations"].shape == (50, 5)
    monkeypatch.setattr(sys, "argv", ["plants", "tnak"])
    with pytest.raises(SystemExit, match="tank,zone"):
        main()


def test_the_id_in_a_stored_run_still_names_its_plant():
    code = "import gymnasium; print(gymnasium.make('benchmarks.plants:tank-v0').spec.max_episode_steps)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "288"
