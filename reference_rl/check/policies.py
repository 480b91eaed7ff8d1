"""Checks of the policy that a copy learns."""

from pathlib import Path

from reference_rl.check.copies import Copy, DoesNotApply, Refused
from reference_rl.check.families import TEAM_PPO
from reference_rl.check.findings import Finding, between
from reference_rl.run_folders import scalars


def policy(copy: Copy) -> Finding:
    """The best return is 1, and a policy that ignores the observation gets 0."""
    result = copy.train(copy.probe("LateReward"), eval_episodes=100)
    return between("a return", result["eval_return"], 0.5)


def bounds(copy: Copy) -> Finding:
    """The bounds are [10, 20] and [-0.01, 0.03]. The probe itself fails on any action outside them."""
    target = copy.probe("Target", action="uneven", best=[12, 0.02], discrete=False)
    try:
        result = copy.train(target, 2 * copy.family.rounds * copy.patience, tuning={"target_entropy": -6.0})
    except Refused as refusal:
        if not copy.discrete:  # it has taken other Box actions, so it should take these
            raise
        raise DoesNotApply(f"the copy refuses this probe's Box actions: {refusal}") from None
    action = copy.load(result).predict(copy.first_obs(result))
    first, second = action["solo"] if copy.family is TEAM_PPO else action
    passed = abs(first - 12) <= 1.5 and abs(second - 0.02) <= 0.006
    return Finding(passed, "the action (12 ± 1.5, 0.02 ± 0.006)", f"({first:.1f}, {second:.3f})")


def ratio(copy: Copy) -> Finding:
    """At a rate of 0, the policy in the update is the one that played. So each ratio is 1, and the KL divergence 0."""
    result = copy.train(copy.probe("Walk"), rounds=2, learning_rate=0.0)
    _, divergences = scalars(Path(result["run_dir"]), "losses/approx_kl")
    if not len(divergences):
        raise DoesNotApply("the copy does not log losses/approx_kl")
    largest = abs(divergences).max()
    return Finding(largest < 1e-10, "a KL divergence below 1e-10, while nothing is learnt", f"{largest:.0e}")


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
    """A bonus that dwarfs the reward keeps all actions about as likely. A penalty leaves only one."""
    result = copy.train(copy.probe("Bandit"), rounds=10, ent_coef=10.0, eval_sampled=True, eval_episodes=500)
    return between("the good action's chance, under a large bonus,", result["eval_return"], 0.15, 0.65)
