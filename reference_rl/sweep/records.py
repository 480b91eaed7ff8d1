"""Beside each run's folder lies a record of what made it. It decides whether a later sweep may count the run."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from reference_rl.command_lines import values_by_flag
from reference_rl.whole_files import replacing

BUDGETS = {  # the flags that set a run's length, and their names in args.json
    "total-timesteps": "total_timesteps",
    "stop-timesteps": "total_timesteps",
    "stop-iters": "stop_iters",
}
LIMITS = BUDGETS | {"stop-reward": "stop_reward"}
UNFINISHED = " (unfinished)"


@dataclass
class Record:
    script: str  # its digest
    flags: list[str]
    inputs: str | None = None  # the digest of the user's modules and data; the records of version 0.2 have none
    result: str | None = None  # the digest of result.json, once these flags have led to one
    extended_from: list[str] = field(default_factory=list)  # the smaller budgets under which the run has trained
    fresh_return: float | None = field(default=None, compare=False)  # the final agent's, on this seed's own starts


def record_path(run_dir: Path) -> Path:
    return run_dir.parent / f"{run_dir.name}.json"


def read_record(run_dir: Path) -> Record | None:
    path = record_path(run_dir)
    return Record(**json.loads(path.read_bytes())) if path.exists() else None


def write_record(run_dir: Path, record: Record) -> None:
    with replacing(record_path(run_dir)) as file:
        file.write(json.dumps(asdict(record)).encode())


def has_started(run_dir: Path) -> bool:
    """Whether the folder holds any work. A run that was killed before its first checkpoint starts afresh."""
    return (run_dir / "checkpoint.pt").exists() or (run_dir / "result.json").exists()


def other_origin(record: Record | None, wanted: Record) -> str | None:
    """How a run's code or data differ from the wanted ones, if they do."""
    if record is None:
        return "was not started by a sweep"
    if record.script != wanted.script:
        return "ran with another version of the script"
    if record.inputs not in (None, wanted.inputs):
        return "ran with other data, or with another version of one of your modules"
    return None


def cannot_resume(run_dir: Path, record: Record, wanted: Record) -> str | None:
    """Why a resume would not give the wanted run, if so. The script itself refuses other values of most flags."""
    if not (run_dir / "checkpoint.pt").exists():
        return f"ran with {' '.join(record.flags)}, and has no checkpoint to go on from"
    flags = values_by_flag(wanted.flags)
    for name in values_by_flag(record.flags):
        if name not in flags:
            return f"ran with --{name}, which a resume would keep"
    for flag, typed, limit in limits_of(run_dir, wanted.flags, LIMITS):
        if typed < limit:
            return f"may have gone past --{flag} {flags[flag][0]}"
    return None


def earlier_budgets(run_dir: Path, flags: list[str]) -> list[str]:
    """The smaller budgets under which the run will have trained, once it has gone on with these flags."""
    record = read_record(run_dir) if has_started(run_dir) else None
    if record is None:
        return []
    raised = [f"--{flag} {limit:.0f}" for flag, typed, limit in limits_of(run_dir, flags, BUDGETS) if typed > limit]
    if not raised:
        return record.extended_from
    latest = " ".join(raised) + ("" if (run_dir / "result.json").exists() else UNFINISHED)
    return list(dict.fromkeys([*record.extended_from, latest]))


def limits_of(run_dir: Path, words: list[str], names: dict[str, str]) -> Iterator[tuple[str, float, float]]:
    """Each of these flags that was typed, with its value, and the value that the run has had so far."""
    path, flags = run_dir / "args.json", values_by_flag(words)
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    for flag, name in names.items():
        if flags.get(flag) and name in settings:
            with suppress(ValueError):  # a slip, which the script will name
                yield flag, as_limit(flags[flag][0]), as_limit(settings[name])


def as_limit(value: str | float | None) -> float:
    return math.inf if value in (None, "None") else float(str(value))
