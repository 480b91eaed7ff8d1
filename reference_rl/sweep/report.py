"""A sweep's summary and its tables, from finished run folders."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from reference_rl.intervals import margin_of_mean
from reference_rl.run_folders import Runs, env_of, result_of, scalars, settings_of
from reference_rl.sweep.records import read_record

Row = dict[str, Any]  # a setting's label, env and count of seeds, and for each figure, a list with every seed's value

OWN_STARTS = "own starts"  # whether a seed was evaluated on other episodes than the other seeds
OFFLINE_FIGURES = {"q_data": "Q on the data", "q_policy": "Q on the policy", "action_distance": "action distance"}


def figures_of(run_dir: Path) -> dict[str, Any]:
    result = result_of(run_dir)
    _, training_returns = scalars(run_dir, "charts/episodic_return")
    window = max(10, len(training_returns) // 50)  # the last 2%: in a long run, ten episodes are too few
    figures = {"steps": result["steps"]}
    if result["eval_return"] is None:
        figures |= {name: result.get(key) for key, name in OFFLINE_FIGURES.items()}
    else:
        record = read_record(run_dir)
        fresh_return = record.fresh_return if record else None
        figures["episodes"] = settings_of(run_dir).get("eval_episodes")
        figures["greedy return"] = result["eval_return"] if fresh_return is None else fresh_return
        figures[OWN_STARTS] = fresh_return is not None
    return figures | {
        "training return": float(training_returns[-window:].mean()) if len(training_returns) else None,
        "explained variance": result.get("explained_variance"),
        "reached goal": result.get("reached_stop_reward"),
        "train seconds": result["train_seconds"],
    }


def summarize(runs: Runs, seeds: int) -> list[Row]:
    """`runs` are those that have a result, out of so many seeds."""
    rows = []
    for label, run_dirs in runs.items():
        row: Row = {"setting": label, "env": env_of(run_dirs[0]), "seeds": len(run_dirs)}
        if len(run_dirs) < seeds:
            row["failed seeds"] = seeds - len(run_dirs)
        by_seed = [figures_of(run_dir) for run_dir in run_dirs]
        for name in by_seed[0]:
            values = [figures.get(name) for figures in by_seed]
            if None not in values:
                row[name] = values
        rows.append(row)
    return rows


def variant_of(label: str) -> str:
    """A setting's label without its env."""
    return re.sub(r"(^| )env-id=\S+", "", label).strip() or "defaults"


def table(rows: list[Row]) -> str:
    """Each setting beside the first on its env. The score is the greedy return, or without one the training return."""
    score = "greedy return" if all("greedy return" in row for row in rows) else "training return"
    envs = list(dict.fromkeys(row["env"] for row in rows))
    lines = []
    for env in envs:
        on_env = [row for row in rows if row["env"] == env]
        first = on_env[0]
        for row in on_env:
            line = {name: cell(name, value) for name, value in row.items() if name not in ("env", OWN_STARTS)}
            if row is not first and score in row and score in first:
                line[f"{score} minus the first row's"] = difference(row[score], first[score])
            lines.append(line)

    paragraphs = [markdown(lines), note_on_intervals(rows)]
    if len(envs) > 1 and all(score in row for row in rows):
        paragraphs.append(across_envs(rows, score))
    return "\n\n".join(paragraphs)


def note_on_intervals(rows: list[Row]) -> str:
    note = "± and brackets are 95% confidence intervals over the seeds."
    shared = [row["setting"] for row in rows if not all(row.get(OWN_STARTS, []))]
    if shared:
        note += f" They leave out the luck of the evaluation episodes in {', '.join(shared)}, whose seeds share them:"
        return f"{note} to evaluate a seed on episodes of its own, the sweep needs its checkpoint, and make_env."
    if any(OWN_STARTS in row for row in rows):
        return f"{note} Each seed is evaluated on episodes of its own, so the intervals cover their luck too."
    return note


def markdown(lines: list[dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for line in lines for name in line))
    grid = [names, ["---"] * len(names)]
    for line in lines:
        grid.append([line.get(name, "").replace("|", r"\|") for name in names])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in grid)


def digits_for(number: float) -> int:
    if abs(number) >= 1000:
        return 0
    return 1 if abs(number) >= 100 else 2


def cell(name: str, value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    if name == "reached goal":
        return f"{sum(value)} of {len(value)}"
    mean, is_count = float(np.mean(value)), name in ("steps", "episodes")
    digits = 0 if is_count else digits_for(mean)
    if len(value) == 1 or (is_count and len(set(value)) == 1):
        return f"{mean:,.{digits}f}"
    return f"{mean:,.{digits}f} ± {margin_of_mean(value):,.{digits}f}"


def difference(values: list[float], baseline: list[float]) -> str:
    gain = float(np.mean(values) - np.mean(baseline))
    if min(len(values), len(baseline)) == 1:
        return f"{gain:+,.{digits_for(gain)}f}, from one seed"
    margin = float(margin_of_mean(values, baseline))
    return with_verdict(gain, gain - margin, gain + margin, digits_for(max(abs(gain), margin)))


def with_verdict(gain: float, low: float, high: float, digits: int) -> str:
    text = f"{gain:+,.{digits}f} ({low:+,.{digits}f} to {high:+,.{digits}f})"
    return f"{text}, within the noise" if low <= 0 <= high else text


def scaled_scores(rows: list[Row], score: str) -> dict[str, list[np.ndarray]]:
    """Each variant's seeds on each env, where the env's worst run is 0 and its best 1. It needs two seeds on each."""
    envs = list(dict.fromkeys(row["env"] for row in rows))
    variants: dict[str, list[np.ndarray]] = {}
    for env in envs:
        on_env = [row for row in rows if row["env"] == env]
        all_scores = np.concatenate([row[score] for row in on_env])
        for row in on_env:
            if len(row[score]) > 1:
                scaled = (np.array(row[score]) - all_scores.min()) / (np.ptp(all_scores) or 1)
                variants.setdefault(variant_of(row["setting"]), []).append(scaled)
    return {name: by_env for name, by_env in variants.items() if len(by_env) == len(envs)}


def across_envs(rows: list[Row], score: str) -> str:
    """The interquartile mean, with a stratified bootstrap (Agarwal et al. 2021, https://arxiv.org/abs/2108.13264)."""
    from scipy import stats

    variants = scaled_scores(rows, score)
    if not variants:
        return "The mean over the envs needs a variant with two or more seeds on each."
    first = next(iter(variants.values()))

    def interquartile_mean(*by_env: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(by_env, axis=axis), 0.25, axis=axis)

    def gain(*samples: np.ndarray, axis: int = -1) -> np.ndarray:  # a variant's envs, then the first's
        own, baseline = samples[: len(first)], samples[len(first) :]
        return interquartile_mean(*own, axis=axis) - interquartile_mean(*baseline, axis=axis)

    def with_interval(statistic: Any, samples: list[np.ndarray]) -> tuple[float, float, float]:
        """SciPy resamples each sample on its own, and each is one env's seeds: that is the stratification."""
        low, high = stats.bootstrap(samples, statistic, method="percentile", rng=0).confidence_interval
        return float(statistic(*samples)), float(low), float(high)

    lines = []
    for name, by_env in variants.items():
        mean, low, high = with_interval(interquartile_mean, by_env)
        line = {"over all envs": name, "interquartile mean": f"{mean:.2f} ({low:.2f} to {high:.2f})"}
        if by_env is not first:
            line["minus the first row's"] = with_verdict(*with_interval(gain, by_env + first), digits=2)
        lines.append(line)
    note = "On each env, the worst run scores 0 and the best 1. With few seeds, the bootstrap's interval is too narrow."
    return f"{markdown(lines)}\n\n{note}"
