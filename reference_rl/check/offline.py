"""Checks of what keeps an offline learner near its data."""

from typing import Any

import numpy as np

from reference_rl.check import probes
from reference_rl.check.copies import Copy
from reference_rl.check.findings import Finding, between, near

ROWS = 600


def in_the_copys_form(copy: Copy, actions: Any) -> np.ndarray:
    """Actions from -1 to 1, as rows. A Discrete copy gets the choice whose third of that range they lie in."""
    rows = np.reshape(actions, (-1, 1))
    return np.digitize(rows, (-1 / 3, 1 / 3)) if copy.discrete else rows


def train_on(copy: Copy, actions: np.ndarray, tuning: dict[str, Any], **needed: Any) -> tuple[Any, Any]:
    """Trains on episodes of one step, which take these actions and earn 1. Returns the agent, and their observation."""
    obs = np.tile(np.ravel(probes.adapted("Probe", images=copy.images).reset()[0]), (len(actions), 1))
    ends = np.ones(len(actions), bool)
    path = copy.folder / f"data-{next(copy.run_numbers)}.npz"
    np.savez(
        path,
        observations=obs,
        actions=in_the_copys_form(copy, actions),
        rewards=np.ones(len(actions)),
        next_observations=np.zeros_like(obs),
        terminals=ends,
        timeouts=~ends,
    )
    result = copy.train(copy.probe("Probe"), tuning=tuning, dataset=(path,), **needed)
    return copy.load(result), copy.first_obs(result)


def conservative(copy: Copy) -> Finding:
    """All the data's actions lie near 0. Only the conservative term makes Q lower far from them."""
    near_zero = np.random.default_rng(copy.seed).uniform(-0.2, 0.2, ROWS)
    agent, obs = train_on(copy, near_zero, {"cql_weight": 1.0})
    left, on_data, right = agent.q_values(obs, in_the_copys_form(copy, [-0.8, 0, 0.8]))
    return between("a fall in Q away from the data", on_data - max(left, right), 0.6)


def density(copy: Copy) -> Finding:
    """A term that dwarfs the TD error makes exp(Q / T) follow the data's density: here, a step of log 5 = 1.6 in Q.

    Where the policy's proposals all miss the thin side, the step is log(5 / 3) = 0.5. Without their densities, it is 0.
    """
    actions = np.concatenate([np.linspace(-1, 1, ROWS), np.linspace(-1, 0, 2 * ROWS)])
    tuning = {"scale_rewards": False, "cql_rows": 64, "cql_actions": 4, "lagrange_target": None}
    agent, obs = train_on(copy, actions, tuning, cql_weight=50.0, cql_temperature=1.0)
    dense, thin = (agent.q_values(obs, in_the_copys_form(copy, side * np.linspace(0.4, 0.9))) for side in (-1, 1))
    return between("a step in Q, up to where the data is dense,", dense.mean() - thin.mean(), 0.25, 2.5)


def cloning(copy: Copy) -> Finding:
    """All actions earn the same, so only the cloning term draws the policy to those of the data."""
    agent, obs = train_on(copy, np.full(ROWS, 0.5), {}, bc_weight=1.0)
    expected = in_the_copys_form(copy, 0.5).item()
    return near("the data's action,", np.ravel(agent.predict(obs))[0], expected, 0.15)
