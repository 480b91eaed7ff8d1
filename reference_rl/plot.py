"""Draws any logged tag from any run folders: a panel for each env, with each variant's seeds and their mean.

    python -m reference_rl.plot runs sweeps/mine --tag losses/entropy --out entropy.png

Runs of the same script whose settings differ only in the seed make one variant.
"""

import math
import sys
import textwrap
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from reference_rl.command_lines import refuse
from reference_rl.intervals import margin_of_mean
from reference_rl.run_folders import Curve, Runs, env_of, is_run, scalars, settings_of, tags_of
from reference_rl.sweep.inputs import digest_of
from reference_rl.sweep.records import read_record

SEEDS_FOR_A_BAND = 5  # with fewer, the interval is wider than the seeds lie apart, and would only hide them
LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")  # one for each round of matplotlib's ten colours
# fmt: off
NO_PART_OF_A_VARIANT = {  # these do not change what is learnt
    "seed", "env_id", "run_dir", "resume", "cuda", "threads", "subprocess_envs", "checkpoint_seconds", "capture_video",
    "track", "wandb_project_name", "wandb_entity", "eval_every", "eval_episodes", "as_test", "compile",
}
# fmt: on


@dataclass
class Args:
    """Draw a logged tag from run folders."""

    folders: tyro.conf.Positional[tuple[Path, ...]]  # runs, or folders that hold runs at any depth
    tag: str = "eval/episodic_return"  # as TensorBoard names it
    out: Path = Path("curves.png")  # its suffix sets the format, such as .png, .pdf or .svg


class CannotDraw(Exception):
    """There is no figure, and the message says why."""


# ---- Which runs make a variant ----


def traits_of(run_dir: Path) -> dict[str, Any]:
    """The settings that make a run's variant, and short digests of its script and its inputs, where they are known."""
    traits = {name: value for name, value in settings_of(run_dir).items() if name not in NO_PART_OF_A_VARIANT}
    record = read_record(run_dir) if run_dir.name.startswith("seed-") else None
    if record:
        traits["script"] = record.script[:6]
        traits["extended_from"] = ", ".join(record.extended_from) or None
        if record.inputs not in (None, digest_of()):
            traits["inputs"] = str(record.inputs)[:6]
    else:
        digests = {digest_of(source)[:6] for source in run_dir.glob("source_step_*.py")}
        traits["script"] = "+".join(sorted(digests)) or "unknown"
    return traits


def label_of(own: dict[str, Any], on_same_env: list[dict[str, Any]]) -> str:
    """The run's name, and the traits that tell it from others of that name."""
    namesakes = [other for other in on_same_env if other["exp_name"] == own["exp_name"]]
    same_preset = [other for other in namesakes if other.get("preset") == own.get("preset")]
    words = [own["exp_name"]]
    for name, value in own.items():
        rivals = namesakes if name == "preset" else same_preset  # a preset's name stands for all that it sets
        if any(other.get(name) != value for other in rivals):
            words.append(f"{name.replace('_', '-')}={value}")
    return " ".join(words)


def grouped(run_dirs: list[Path]) -> dict[str, Runs]:
    """By env, then by variant."""
    traits_by_env: dict[str, dict[Path, dict[str, Any]]] = {}
    for run_dir in run_dirs:
        traits_by_env.setdefault(env_of(run_dir), {})[run_dir] = traits_of(run_dir)
    panels: dict[str, Runs] = {}
    for env, traits in traits_by_env.items():
        panels[env] = {}
        for run_dir, own in traits.items():
            panels[env].setdefault(label_of(own, list(traits.values())), []).append(run_dir)
    return panels


def one_for_each_seed(run_dirs: list[Path], tag: str) -> list[Path]:
    """A seed that was run again is no new sample. Its run that got furthest counts, and of equals, the latest."""

    def progress(run_dir: Path) -> tuple[int, float]:
        return scalars(run_dir, tag)[0].max(initial=-1), (run_dir / "args.json").stat().st_mtime

    by_seed: dict[str, list[Path]] = {}
    for run_dir in run_dirs:
        by_seed.setdefault(str(settings_of(run_dir)["seed"]), []).append(run_dir)
    chosen = []
    for seed, attempts in by_seed.items():
        chosen.append(max(attempts, key=progress) if len(attempts) > 1 else attempts[0])
        if len(attempts) > 1:
            print(f"seed {seed} was run {len(attempts)} times alike: drawing {chosen[-1]}", file=sys.stderr)
    return chosen


# ---- Drawing ----


def thinned(steps: np.ndarray, values: np.ndarray, points: int = 100) -> Curve:
    """A curve's finite points. A long one becomes the means of stretches with equal numbers of points."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if len(steps) <= 2 * points:
        return steps, values
    stretches = np.array_split(np.arange(len(steps)), points)
    return np.array([steps[rows].mean() for rows in stretches]), np.array([values[rows].mean() for rows in stretches])


def on_common_steps(curves: list[Curve]) -> Curve:
    """The steps [T] that all seeds cover, and each seed's values there [seeds, T]."""
    all_steps = [steps for steps, _ in curves]
    ends_first = min(all_steps, key=lambda steps: steps[-1])
    latest_start = max(steps[0] for steps in all_steps)
    common = ends_first[ends_first >= latest_start]
    return common, np.array([np.interp(common, steps, values) for steps, values in curves])


def band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [seeds, T] -> [T], [T]
    """The mean's 95% interval, cut to the seeds' range: beyond that may lie returns that the env cannot give."""
    mean, margin = values.mean(axis=0), margin_of_mean(values)
    return np.maximum(mean - margin, values.min(axis=0)), np.minimum(mean + margin, values.max(axis=0))


def draw_variant(axes: Any, curves: list[Curve], index: int) -> Any:
    """Returns the mean's line."""
    style = {"color": f"C{index}", "linestyle": LINE_STYLES[index // 10 % len(LINE_STYLES)]}
    for steps, values in curves:
        axes.plot(steps, values, **style, linewidth=0.8, alpha=0.55, marker="." if len(steps) < 3 else "")
    steps, values = on_common_steps(curves)
    if len(curves) >= SEEDS_FOR_A_BAND:
        axes.fill_between(steps, *band(values), color=style["color"], alpha=0.15, linewidth=0)
    (line,) = axes.plot(steps, values.mean(axis=0), **style, linewidth=2.2, marker="o" if len(steps) < 3 else "")
    return line


def extent_of(curves: list[Curve]) -> str:
    """What stands behind a mean. The last episodes of equal runs end a few steps apart, which is no cut."""
    seeds = "1 seed" if len(curves) == 1 else f"{len(curves)} seeds"
    ends = [steps[-1] for steps, _ in curves]
    if min(ends) < 0.95 * max(ends):
        return f"{seeds}; the mean ends with the shortest, at step {min(ends):,.0f}"
    return seeds


def draw_curves(axes: Any, runs: Runs, tag: str, variants: list[str] | None = None) -> None:
    """One panel. A variant's place among `variants` sets its colour, so that it is the same in all panels."""
    lines = {}
    for label, run_dirs in runs.items():
        curves = [thinned(*scalars(run_dir, tag)) for run_dir in run_dirs]
        curves = [(steps, values) for steps, values in curves if len(steps)]
        if curves:
            lines[f"{label} ({extent_of(curves)})"] = draw_variant(axes, curves, (variants or list(runs)).index(label))
    axes.set_xlabel("steps")
    axes.set_ylabel(tag, parse_math=False)
    axes.grid(alpha=0.3)
    axes.locator_params(axis="x", nbins=4)
    if lines:
        # The labels go in afterwards: a legend would drop one that starts with _, and read $...$ as maths.
        legend = axes.legend(list(lines.values()), ["label"] * len(lines), fontsize="small")
        for text, label in zip(legend.get_texts(), lines, strict=True):
            text.set(text=textwrap.fill(label, 60), parse_math=False)


def draw(panels: dict[str, Runs], tag: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure

        import_module("scipy")  # for the bands
    except ImportError:
        raise CannotDraw("the curves need pip install matplotlib scipy; then run the same command again") from None
    columns, rows = min(len(panels), 3), math.ceil(len(panels) / 3)
    figure = Figure(figsize=(1 + 5.5 * columns, 4.2 * rows), layout="constrained")
    variants = list(dict.fromkeys(label for runs in panels.values() for label in runs))
    for place, (env, runs) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_title(env, parse_math=False)
        draw_curves(axes, runs, tag, variants)

    if not any(axes.lines for axes in figure.axes):
        run_dir = runs[next(iter(runs))][0]
        raise CannotDraw(f"no run logged {tag}; {run_dir} has {', '.join(tags_of(run_dir)) or 'no tags'}")
    caption = "thin lines: seeds; thick lines: their mean"
    if any(axes.collections for axes in figure.axes):
        caption += "; bands: its 95% confidence interval over the seeds, within their range"
    figure.supxlabel(caption, fontsize="x-small")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise CannotDraw(f"cannot write {path}: {error}") from None
    print(f"curves: {path}", file=sys.stderr)


def main() -> None:
    args = tyro.cli(Args, prog="python -m reference_rl.plot")
    if not args.folders:
        refuse("give at least one folder")
    run_dirs = []
    for folder in args.folders:
        found = sorted(path.parent.resolve() for path in folder.rglob("args.json") if is_run(path.parent))
        if not found:
            refuse(f"there is no run in {folder}")
        run_dirs += found
    panels = grouped(list(dict.fromkeys(run_dirs)))
    for runs in panels.values():
        for label in runs:
            runs[label] = one_for_each_seed(runs[label], args.tag)
    try:
        draw(panels, args.tag, args.out)
    except CannotDraw as error:
        refuse(str(error))


if __name__ == "__main__":
    main()
