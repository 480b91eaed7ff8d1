"""Checks of the policy that a copy learns."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reference_rl.check.copies import Copy, DoesNotApply, Refused
from reference_rl.check.families import TEAM_PPO
from reference_rl.check.findings import Finding, between, both
from reference_rl.run_folders import scalars


def policy(copy: Copy) -> Finding:
    """The best return is 1, and a policy that ignores the observation gets 0."""
    result = copy.train(copy.probe("LateReward"), eval_episodes=100)
    return between("a return", result["eval_return"], 0.5)


def own_action(copy: Copy, action: Any) -> Any:
    return action["solo"] if copy.family is TEAM_PPO else action


def with_both_policies(copy: Copy, check: Callable[[bool], Finding]) -> Finding:
    """PPO has a distribution for Discrete actions and one for a Box, each with its own log-probability and entropy."""
    finding = check(copy.discrete)
    if copy.discrete:
        with suppress(Refused):  # the copy has dropped its policy for a Box
            finding = both(finding, check(False))
    return finding


def bounds(copy: Copy) -> Finding:
    """The bounds are [10, 20] and [-0.01, 0.03]. The probe itself fails on any action outside them."""

    def learnt_action(space: str, best: list[float]) -> np.ndarray:
        target = copy.probe("Target", action=space, best=best, discrete=False)
        result = copy.train(target, 2 * copy.family.rounds * copy.patience, tuning={"target_entropy": -6.0})
        return own_action(copy, copy.load(result).predict(copy.first_obs(result)))

    try:
        first, second = learnt_action("uneven", [12, 0.02])
    except Refused as refusal:
        if not copy.discrete:  # it has taken other Box actions, so it should take these
            raise
        raise DoesNotApply(f"the copy refuses this probe's Box actions: {refusal}") from None
    passed = abs(first - 12) <= 1.5 and abs(second - 0.02) <= 0.006
    finding = Finding(passed, "the action (12 ± 1.5, 0.02 ± 0.006)", f"({first:.1f}, {second:.3f})")
    if passed:
        return finding

    first, second = learnt_action("pair", [-0.6, 0.5])  # the same task and margins, with nothing to scale
    if abs(first + 0.6) <= 0.3 and abs(second - 0.5) <= 0.3:
        return finding
    evidence = f"It also misses within bounds of ±1, with ({first:.2f}, {second:.2f}) for (-0.6, 0.5)"
    return finding._replace(control=f"{evidence}, so the continuous policy fails even where nothing is scaled")


def ratio(copy: Copy) -> Finding:
    """At a rate of 0, the policy in the update is the one that played. So each ratio is 1, and the KL divergence 0."""

    def divergence(discrete: bool) -> Finding:
        result = copy.train(copy.probe("Walk", discrete=discrete), rounds=2, learning_rate=0.0)
        _, divergences = scalars(Path(result["run_dir"]), "losses/approx_kl")
        if not len(divergences):
            raise DoesNotApply("the copy does not log losses/approx_kl")
        largest = abs(divergences).max()
        expected = f"a KL divergence below 1e-10 from {'Discrete' if discrete else 'Box'} actions at a rate of 0"
        return Finding(largest < 1e-10, expected, f"{largest:.0e}")

    return with_both_policies(copy, divergence)


def clip(copy: Copy) -> Finding:
    """However many epochs train on one rollout, the clip keeps the good action's chance near its first, 1/3."""
    result = copy.train(
        copy.probe("Bandit"),
        rounds=1,
        tuning={"learning_rate": 5e-4, "normalize_obs": False, "ent_coef": 0.0},  # new statistics move the policy too
        update_epochs=150,
        clip_coef=0.1,
        eval_sampled=True,
        eval_episodes=500,
    )
    return between("the good action's chance, after one rollout,", result["eval_return"], 0.2, 0.75)


def gradient_clip(copy: Copy) -> Finding:
    """Gradients that are clipped to far below Adam's epsilon leave the good action's chance at its first, 1/3."""
    result = copy.train(copy.probe("Bandit"), rounds=10, max_grad_norm=1e-12, eval_sampled=True, eval_episodes=500)
    return between("the good action's chance, with gradients clipped away,", result["eval_return"], 0.15, 0.55)


def entropy(copy: Copy) -> Finding:
    return with_both_policies(copy, lambda discrete: discrete_entropy(copy) if discrete else box_entropy(copy))


def discrete_entropy(copy: Copy) -> Finding:
    """A bonus that dwarfs the reward keeps all actions about as likely. A penalty leaves only one."""
    result = copy.train(copy.probe("Bandit"), rounds=10, ent_coef=10.0, eval_sampled=True, eval_episodes=500)
    return between("the good action's chance, under a large bonus,", result["eval_return"], 0.15, 0.65)


def box_entropy(copy: Copy) -> Finding:
    """The reward draws the policy together, and a bonus spreads it. The ratio holds for any kind of distribution."""

    def spread(ent_coef: float) -> float:
        target = copy.probe("Target", action="box", best=[0], discrete=False)
        result = copy.train(target, 10 * copy.patience, ent_coef=ent_coef)
        agent, obs = copy.load(result), copy.first_obs(result)
        with torch.random.fork_rng([]):
            torch.manual_seed(copy.seed)
            return float(np.std([own_action(copy, agent.predict(obs, sample=True)) for _ in range(300)]))

    return between("that a bonus widens Box actions by a factor", spread(10.0) / spread(0.0), 1.15)
