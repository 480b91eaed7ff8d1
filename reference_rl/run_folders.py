"""Reads what a run leaves in its folder."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

Runs = dict[str, list[Path]]  # the run folders of each label, one for each seed
Curve = tuple[np.ndarray, np.ndarray]  # steps and values


def scalars(run_dir: Path, tag: str) -> Curve:
    """A tag's steps and values, as TensorBoard shows them. Both are empty if the run never logged it."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()  # 0 keeps every point
    points = events.Scalars(tag) if tag in events.Tags()["scalars"] else []
    return np.array([point.step for point in points]), np.array([point.value for point in points])


def tags_of(run_dir: Path) -> list[str]:
    return EventAccumulator(str(run_dir)).Reload().Tags()["scalars"]


def settings_of(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "args.json").read_bytes())


def is_run(folder: Path) -> bool:
    """Other programs write files called args.json too."""
    try:
        settings = settings_of(folder)
    except (OSError, ValueError):
        return False
    return isinstance(settings, dict) and isinstance(settings.get("exp_name"), str) and "seed" in settings


def result_of(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "result.json").read_bytes())


def env_of(run_dir: Path) -> str:
    return settings_of(run_dir).get("env_id") or "no env"
