"""Draws the pictures in docs/images from the sweeps that benchmarks/README.md lists.

python benchmarks/figures.py sweeps
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from process import ROOT

sys.path.insert(0, str(ROOT))
import ddpg
from reference_rl.plot import draw_curves
from reference_rl.run_folders import Runs

GREEDY, TRAINING = "eval/episodic_return", "charts/episodic_return"


def runs_of(sweep: Path, label: str | None = None, setting: str = "*") -> Runs:
    folders = [x for x in sorted(sweep.glob(setting)) if x.is_dir()]
    if not folders:
        sys.exit(f"error: there are no runs in {sweep}: benchmarks/README.md has the command")
    return {label or x.name: sorted(path.parent for path in x.glob("*/checkpoint.pt")) for x in folders}


def panels(figure: Figure, *titles: str) -> list[Any]:
    figure.set_size_inches(min(4.6 * len(titles), 13), 3.4)
    return [figure.add_subplot(1, len(titles), index + 1, title=title) for index, title in enumerate(titles)]


def curves(figure: Figure, sweeps: Path) -> None:
    shown = (
        ("ddpg.py", runs_of(sweeps / "pendulum", "Pendulum-v1"), GREEDY),
        ("ppo_lr_schedule.py", runs_of(sweeps / "cartpole", "CartPole-v1"), GREEDY),
        ("ppo_central_critic.py", runs_of(sweeps / "game", "two-step game"), TRAINING),
        ("cql.py on Pendulum", runs_of(sweeps / "cql-random", "random play"), GREEDY),
    )
    for axes, (_, runs, tag) in zip(panels(figure, *(title for title, *_ in shown)), shown, strict=True):
        draw_curves(axes, runs, tag)
        axes.set_ylabel("greedy return" if tag == GREEDY else "training return")
    axes.set_xlabel("updates")


def q_over_states(figure: Figure, sweeps: Path) -> None:
    agent = ddpg.load(sweeps / "pendulum/defaults/seed-1")
    angle, speed = np.meshgrid(np.linspace(-np.pi, np.pi, 151), np.linspace(-8, 8, 151))
    obs = np.stack([np.cos(angle), np.sin(angle), speed], axis=-1).reshape(-1, 3)
    action = agent.predict(obs)
    maps = (agent.q_values(obs, action), "viridis"), (action, "coolwarm")
    for axes, (values, colors) in zip(panels(figure, "Q(s, μ(s))", "torque μ(s)"), maps, strict=True):
        figure.colorbar(axes.pcolormesh(angle, speed, values.reshape(angle.shape), cmap=colors))
        axes.set(xlabel="angle (0 is upright)", ylabel="angular speed")


def conservative_term(figure: Figure, sweeps: Path) -> None:
    values, returns = panels(figure, "what the critic expects", "what the policy gets")
    for axes, tag, label in ((values, "losses/q_policy", "Q on the policy"), (returns, GREEDY, "greedy return")):
        draw_curves(axes, runs_of(sweeps / "cql-term"), tag)
        axes.set(xlabel="updates", ylabel=label)


def critics(figure: Figure, sweeps: Path) -> None:
    returns, explained = panels(figure, "speaker-listener: the team's return", "what the critics predict")
    draw_curves(returns, runs_of(sweeps / "speaker"), TRAINING)
    draw_curves(explained, runs_of(sweeps / "speaker"), "losses/explained_variance")
    returns.set(ylabel="training return", ylim=(-45, -10))
    explained.set(ylabel="explained variance", ylim=(-0.3, 1.05))


def schedules(figure: Figure, sweeps: Path) -> None:
    rates, returns = panels(figure, "the schedule", "Acrobot-v1")
    draw_curves(rates, runs_of(sweeps / "decay"), "charts/learning_rate")
    draw_curves(returns, runs_of(sweeps / "decay"), TRAINING)
    rates.set(yscale="log", ylim=(1e-7, 1e-2))


PICTURES = {
    "curves": curves,
    "ddpg": q_over_states,
    "cql": conservative_term,
    "ppo_central_critic": critics,
    "ppo_lr_schedule": schedules,
}


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PICTURES):
        sys.exit(f"usage: figures.py SWEEPS_FOLDER [{' '.join(PICTURES)}]")
    for name in sys.argv[2:] or PICTURES:
        figure = Figure(layout="constrained")
        PICTURES[name](figure, Path(sys.argv[1]))
        figure.savefig(ROOT / "docs" / "images" / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
