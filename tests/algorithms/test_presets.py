"""The long runs in docs/results.md were made with release 0.3.0. Their figures stand while these tests pass.

Each preset must have that release's settings, and reach its weights in a short run. If one fails, measure the preset's
figures again, or remove them. To write the expected values, with RELEASE a checkout of the release:

    PYTHONPATH=RELEASE python tests/algorithms/test_presets.py > tests/fixtures/presets.json
"""

import dataclasses
import importlib
import json
import tempfile
from pathlib import Path

import pytest
import torch

DDPG = {"learning_starts": 80, "total_timesteps": 112, "anneal_lr_after": 88, "train_every": 8, "max_episode_steps": 9}
SHORT_RUNS = {  # each passes through episodes' ends, and down its schedule
    "ddpg long": DDPG,
    "ddpg td3": DDPG,
    "ppo_lr_schedule mujoco": {
        "env_id": "Pendulum-v1",
        "env_kwargs": '{"max_episode_steps": 9}',
        "num_steps": 16,
        "update_epochs": 2,
        "stop_iters": 2,
    },
    "ppo_lr_schedule paper": {"env_id": "Pendulum-v1", "num_steps": 128, "update_epochs": 1, "stop_iters": 2},
    "ppo_lr_schedule cleanrl": {"stop_iters": 2},
    "ppo_lr_schedule rllib": {"num_steps": 16, "stop_iters": 2},
    "ppo_central_critic mpe": {"share_parameters": True, "stop_iters": 2},
    "cql locomotion": {"random_steps": 500, "updates_per_iter": 10, "stop_iters": 1},
}
NO_PART_OF_LEARNING = {"native_envs", "eval_every", "eval_episodes", "checkpoint_seconds"}


def settings(name):
    module, preset = name.split()
    args = dataclasses.asdict(importlib.import_module(module).Args(preset=preset))
    return json.loads(json.dumps({key: value for key, value in args.items() if key not in NO_PART_OF_LEARNING}))


def projected_weights(name):
    """One number for each tensor: its product with a fixed vector, which any change of its entries moves."""
    module, preset = name.split()
    script = importlib.import_module(module)
    with tempfile.TemporaryDirectory() as run_dir:
        script.train(script.Args(preset=preset, run_dir=run_dir, eval_episodes=0, **SHORT_RUNS[name]))
        tensors = [x.detach().flatten() for _, x in sorted(script.load(run_dir).named_parameters())]
    return [round(float(x @ torch.arange(1.0, len(x) + 1).sin()), 4) for x in tensors]


def released(name):
    return json.loads((Path(__file__).parents[1] / "fixtures/presets.json").read_text())[name]


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_a_preset_has_its_released_settings(name):
    expected = released(name)["settings"]
    assert {key: settings(name)[key] for key in expected} == expected


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_a_preset_makes_its_released_updates(name):
    assert projected_weights(name) == pytest.approx(released(name)["weights"], abs=3e-3)


if __name__ == "__main__":
    authors_code = {"normalize_obs": True, "norm_adv": True, "anneal_lr": "linear"}  # flags in the measured runs
    importlib.import_module("ppo_lr_schedule").PRESETS["paper"] |= authors_code
    print(json.dumps({name: {"settings": settings(name), "weights": projected_weights(name)} for name in SHORT_RUNS}))
