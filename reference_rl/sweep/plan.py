"""From scripts, a grid and seeds to jobs: their flags, their folders, and a snapshot of each script."""

import hashlib
import itertools
import json
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from reference_rl.command_lines import refuse, values_by_flag
from reference_rl.sweep.inputs import digest_of, input_files
from reference_rl.sweep.jobs import Job
from reference_rl.sweep.records import UNFINISHED, Record, earlier_budgets, has_started, other_origin, read_record

SET_BY_THE_SWEEP = {"seed", "run-dir", "resume"}
LONGEST_NAME = 255  # of a folder, in bytes


@dataclass
class Setting:
    """One script at one point of the grid. Its runs differ only in their seeds."""

    label: str
    script: Path
    flags: list[str]


def grid_settings(scripts: list[Path], grid: tuple[str, ...], common_flags: list[str]) -> list[Setting]:
    stems_differ = len({script.stem for script in scripts}) == len(scripts)
    axes = [parse_axis(axis) for axis in grid]
    settings = []
    for script in scripts:
        for point in itertools.product(*(axis.items() for axis in axes)):
            words, flags = [], list(common_flags)
            if len(scripts) > 1:
                words.append(script.stem if stems_differ else str(script))
            for label, own_flags in point:
                words.append(label)
                flags += own_flags
            settings.append(Setting(" ".join(words) or "defaults", script.resolve(), flags))

    if any(SET_BY_THE_SWEEP & values_by_flag(setting.flags).keys() for setting in settings):
        refuse("the sweep sets --seed, --run-dir and --resume itself: use --seeds and --out")
    if len({folder_name(setting.label).casefold() for setting in settings}) < len(settings):
        refuse("two settings would share a folder: make their names differ in a letter or a digit")
    return settings


def parse_axis(axis: str) -> dict[str, list[str]]:
    """The flags for each value of an axis such as 'hidden-sizes=64 64,256 256', by the value's label."""
    name, _, text = axis.partition("=")
    name = name.lstrip("-").replace("_", "-")
    values = json_objects_in(text) if text.startswith("{") else [value.strip() for value in text.split(",")]
    if not name or not all(values):
        refuse(f"--grid needs FLAG=A,B, not {axis}")
    return {f"{name}={value}": flags_for(name, value) for value in values}


def json_objects_in(text: str) -> list[str]:
    """Splits at the commas between the objects, and not at those within them."""
    objects = []
    while text:
        try:
            _, end = json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError as error:
            refuse(f"--grid has a value that is no JSON object: {text} ({error})")
        objects.append(text[:end])
        text = text[end:].lstrip(", ")
    return objects


def flags_for(name: str, value: str) -> list[str]:
    if value.lower() == "true":
        return [f"--{name}"]
    if value.lower() == "false":
        return [f"--no-{name}"]
    if value.startswith("{") or os.path.exists(value):  # then a space belongs to the value
        return [f"--{name}", value]
    return [f"--{name}", *value.split()]


def folder_name(label: str) -> str:
    name = re.sub(r"[^\w.=+-]", "_", label)
    if len(name.encode()) > LONGEST_NAME:
        return f"{name[:50]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    return name


def make_jobs(settings: list[Setting], seeds: list[int], out: Path) -> dict[str, list[Job]]:
    """Each setting's jobs, by its label. Writes the snapshots, unless a folder holds runs of other code or data."""
    sources = {setting.script: setting.script.read_bytes() for setting in settings}
    digest_once = cache(digest_of)  # settings share their data, which may be large
    jobs: dict[str, list[Job]] = {}
    snapshots = {}
    for setting in settings:
        folder = out / folder_name(setting.label)
        script_digest = hashlib.sha256(sources[setting.script]).hexdigest()
        snapshot = folder / f"source-{script_digest[:8]}" / setting.script.name  # the name is the runs' --exp-name
        snapshots[snapshot] = sources[setting.script]
        inputs = input_files(setting.script, values_by_flag(setting.flags), out)
        jobs[setting.label] = []
        for seed in seeds:
            run_dir, flags = folder / f"seed-{seed}", [*setting.flags, "--seed", str(seed)]
            record = Record(script_digest, flags, digest_once(*inputs), extended_from=earlier_budgets(run_dir, flags))
            job = Job(run_dir, record, snapshot, inputs, setting.script.parent, Path.cwd())
            jobs[setting.label].append(job)
        refuse_other_origins(folder, record)
    refuse_unlike_histories([job for own_jobs in jobs.values() for job in own_jobs])

    for snapshot, source in snapshots.items():
        if not snapshot.exists() or snapshot.read_bytes() != source:
            snapshot.parent.mkdir(parents=True, exist_ok=True)
            snapshot.write_bytes(source)
    return jobs


def refuse_other_origins(folder: Path, wanted: Record) -> None:
    """Seeds that this sweep does not ask for count too, since a folder stands for one setting."""
    for run_dir in filter(has_started, sorted(folder.glob("seed-*/"))):
        difference = other_origin(read_record(run_dir), wanted)
        if difference:
            refuse(f"{run_dir} {difference}: give another --out, or delete {folder}")


def refuse_unlike_histories(jobs: list[Job]) -> None:
    """Schedules run over the budget. So a run whose budget was raised differs from one that had it from the start."""
    extended = max(jobs, key=lambda job: len(job.record.extended_from))
    history = extended.record.extended_from
    stopped_anywhere = any(budget.endswith(UNFINISHED) for budget in history)  # no two runs at the same step
    for job in jobs:
        if job is not extended and (job.record.extended_from != history or stopped_anywhere):
            problem = f"{extended.run_dir} began with {history[0]}, so it cannot be compared with {job.run_dir}"
            refuse(f"{problem}: give another --out, or delete {extended.run_dir.parent}")
