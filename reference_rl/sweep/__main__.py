"""Runs scripts over seeds and a grid of flags, then prints a table and draws the learning curves.

    python -m reference_rl.sweep original.py mine.py --out sweeps/mine --seeds 1 2 3 -- --total-timesteps 30_000
    python -m reference_rl.sweep ddpg.py --out sweeps/presets --grid preset=quick,paper

What follows `--` goes to every run. Run the same command again to finish a sweep: it skips finished runs and resumes
broken ones, and a larger budget takes finished ones further.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from reference_rl import plot
from reference_rl.command_lines import refuse, split_at_dashes
from reference_rl.run_folders import Runs, env_of
from reference_rl.sweep import report
from reference_rl.sweep.plan import grid_settings, make_jobs
from reference_rl.sweep.workers import run_locally, run_on_ray


@dataclass
class Args:
    """Run scripts over seeds and a grid of flags. Flags after -- go to every run."""

    scripts: tyro.conf.Positional[tuple[Path, ...]]  # any of the four, or your copies; the first is the baseline
    out: Path  # the sweep's folder; with Ray, one that all nodes see at this path
    seeds: tuple[int, ...] = (1, 2, 3)  # each setting runs once with each
    grid: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FLAG=A,B")] = ()  # true and false switch a flag on and off
    workers: int | None = None  # runs at a time on this machine; one for each core if not given
    ray_address: str | None = None  # run on this Ray cluster instead
    curve: str = "eval/episodic_return"  # the tag to draw


def parse_args(words: list[str]) -> Args:
    args = tyro.cli(Args, args=words, prog="python -m reference_rl.sweep")
    if not args.scripts or not args.seeds:
        refuse("give at least one script and one seed")
    for script in args.scripts:
        if not script.is_file():
            refuse(f"there is no script {script}")
    if args.workers is not None and args.workers < 1:
        refuse("--workers must be at least 1")
    if sum(word.partition("=")[0] == "--grid" for word in words) > 1:  # only the last would count
        refuse("give --grid once, with all its axes: --grid tau=0.1,0.2 gamma=0.9,0.99")
    if len({axis.partition("=")[0].replace("_", "-") for axis in args.grid}) < len(args.grid):
        refuse("--grid names a flag twice: give all its values at once, as in tau=0.1,0.2")
    return args


def show_results(runs: Runs, args: Args) -> None:
    rows = report.summarize(runs, len(set(args.seeds)))
    (args.out / "summary.json").write_text(json.dumps(rows, indent=2))
    try:
        print(report.table(rows))
    except ModuleNotFoundError:
        print("warning: the table needs pip install scipy; then run the same command again", file=sys.stderr)

    panels: dict[str, Runs] = {}
    for label, run_dirs in runs.items():
        panels.setdefault(env_of(run_dirs[0]), {})[report.variant_of(label)] = run_dirs
    try:
        plot.draw(panels, args.curve, args.out / "curves.png")
    except plot.CannotDraw as error:
        print(f"warning: {error}", file=sys.stderr)


def main() -> None:
    own_words, common_flags = split_at_dashes(sys.argv[1:])
    args = parse_args(own_words)
    settings = grid_settings(list(dict.fromkeys(args.scripts)), args.grid, common_flags)
    try:
        jobs_by_label = make_jobs(settings, list(dict.fromkeys(args.seeds)), args.out.resolve())
    except SyntaxError as error:
        refuse(f"{error.filename}, line {error.lineno}: {error.msg}")
    except OSError as error:
        refuse(f"cannot set up the sweep in {args.out}: {error}")

    jobs = [job for own_jobs in jobs_by_label.values() for job in own_jobs]
    errors = run_on_ray(jobs, args.ray_address) if args.ray_address else run_locally(jobs, args.workers)
    failures = {job.run_dir: error for job, error in zip(jobs, errors, strict=True) if error}

    finished = {}
    for label, own_jobs in jobs_by_label.items():
        run_dirs = [job.run_dir for job in own_jobs if job.run_dir not in failures]
        if run_dirs:
            finished[label] = run_dirs
    for name in ("summary.json", "curves.png"):  # an earlier sweep's must not pass for this one's
        (args.out / name).unlink(missing_ok=True)
    if finished:
        show_results(finished, args)
        if history := jobs[0].record.extended_from:
            print(f"\nThe runs were extended from {', then '.join(history)}, so fresh runs may differ.")
    for run_dir, cause in failures.items():
        print(f"failed: {run_dir}: {cause}", file=sys.stderr)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
