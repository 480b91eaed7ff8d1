"""Checks of the values that a copy learns. Each margin lies between the right answer and the usual mistakes'."""

from typing import Any

import numpy as np

from reference_rl.check.copies import Copy, DoesNotApply
from reference_rl.check.families import CQL, DDPG, PPO, TEAM_PPO
from reference_rl.check.findings import Finding, between, both, near


def first_value(copy: Copy, result: dict[str, Any]) -> float:
    """What the trained critic expects at the start of an episode: V, or Q of the policy's action."""
    agent, obs = copy.load(result), copy.first_obs(result)
    if copy.family is PPO:
        return float(agent.values(obs))
    if copy.family is TEAM_PPO:
        return float(agent.values(obs, agent.predict(obs))["solo"])
    return float(agent.q_values(obs, agent.predict(obs)))


def constant(copy: Copy) -> Finding:
    # Random play tries all actions alike, so CQL's term must push Q up by as much as it pushes it down.
    result = copy.train(copy.probe("Probe", reward=3), tuning={"cql_weight": 1.0}, gamma=0.0)
    return near("a value of", first_value(copy, result), 3, 0.5)


def termination(copy: Copy) -> Finding:
    result = copy.train(copy.probe("Probe", end="both"), gamma=0.8)
    return near("a value of", first_value(copy, result), 1, 0.3)


def discount(copy: Copy) -> Finding:
    result = copy.train(copy.probe("Chain"), gamma=0.5)
    return near("a value of", first_value(copy, result), 3, 0.4)


def time_limit(copy: Copy) -> Finding:
    result = copy.train(copy.probe("Probe", length=2, end="truncated"), gamma=0.8)
    return near("a value of", first_value(copy, result), 1 / (1 - 0.8), 0.75)


def last_observation(copy: Copy) -> Finding:
    sums = {"n_step": 3, "peng_lambda": 1.0}  # a sum over several steps must stop at the cut too
    result = copy.train(copy.probe("LastObservation"), tuning=sums, gamma=0.8)
    return near("a value of", first_value(copy, result), 0.8, 0.2)


def gae(copy: Copy) -> Finding:
    """V starts at 0, so many epochs on the first rollout teach it the rewards' sum, discounted by gamma * lambda."""

    def first_target(probe: dict[str, Any], gae_lambda: float) -> float:
        tuning = {"normalize_obs": False, "clip_vloss": False, "target_kl": None}
        result = copy.train(probe, 1, tuning, update_epochs=50, gamma=0.8, gae_lambda=gae_lambda)
        return first_value(copy, result)

    in_a_chain = first_target(copy.probe("Chain"), gae_lambda=0.5)
    at_a_cut = first_target(copy.probe("Probe", end="truncated"), gae_lambda=1.0)
    return both(near("first targets of", in_a_chain, 1 + 0.4 * 2 + 0.4**2 * 4, 0.8), near("of", at_a_cut, 1, 0.8))


def targets(copy: Copy) -> Finding:
    """Targets that stand still add their first guess, near 0, to the reward of 1. Any that move lead to 20."""
    result = copy.train(copy.probe("Probe", end="truncated"), gamma=0.95, tau=1e-6)
    return between("a value, while the targets stand still,", first_value(copy, result), -2, 4)


def pessimism(copy: Copy) -> Finding:
    """Rewards are noise, so Q is truly 0. Two critics fit it differently, and their minimum drags the targets down."""
    if copy.images:
        raise DoesNotApply("the copy refuses this probe's vectors")
    twins = {"num_critics": 2} if copy.family is not CQL else {}
    result = copy.train(copy.probe("Noise"), tuning={"n_step": 1}, gamma=0.95, **twins)
    agent = copy.load(result)
    obs = np.random.default_rng(copy.seed).uniform(-1, 1, (500, *np.shape(copy.first_obs(result))))
    return between("a mean value", agent.q_values(obs, agent.predict(obs)).mean(), high=0)


def priorities(copy: Copy) -> Finding:
    """Drawn by their errors, the rare wins pull Q from 1 to 2.5. Full importance weights undo that."""
    replay = {"prioritized": True, "priority_alpha": 1.0, "priority_beta": (1.0, 1.0)}
    draws = 2000  # before learning starts, so that their mean is near 1
    rounds = draws // DDPG.budget_per_round + DDPG.rounds * copy.patience
    result = copy.train(copy.probe("Lottery"), rounds, {"anneal_lr_after": draws}, learning_starts=draws, **replay)
    return near("a value of", first_value(copy, result), 1, 0.6)
