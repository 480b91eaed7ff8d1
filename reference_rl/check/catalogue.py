"""All the checks, in the order in which they run. A later one often fails because an earlier one did."""

from collections.abc import Callable
from typing import NamedTuple

from reference_rl.check import critics, offline, policies, repeating, teams
from reference_rl.check.copies import Copy
from reference_rl.check.families import CQL, DDPG, FAMILIES, PPO, TEAM_PPO, Family
from reference_rl.check.findings import Finding


class Check(NamedTuple):
    run: Callable[[Copy], Finding]
    families: tuple[Family, ...]
    usual_causes: str  # of a failure; the check does not know that it is one of these

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


PPOS = (PPO, TEAM_PPO)
CHECKS = (
    Check(critics.constant, FAMILIES, "the critic's loss, its optimiser, or the unit in which it counts rewards"),
    Check(critics.termination, FAMILIES, "the target bootstraps after a termination"),
    Check(critics.discount, FAMILIES, "gamma is left out or applied twice, or rewards meet the wrong steps"),
    Check(critics.time_limit, FAMILIES, "a time limit counts as a termination, or a sum cut short has gamma**n"),
    Check(critics.last_observation, FAMILIES, "a target reads the next episode's observation or rewards"),
    Check(critics.gae, PPOS, "lambda is left out, or the sum of advantages runs on past an episode's end"),
    Check(critics.targets, (DDPG, CQL), "the target uses the online critic, or tau is the wrong way round"),
    Check(critics.pessimism, (DDPG, CQL), "the target does not take the minimum of the two critics"),
    Check(critics.priorities, (DDPG,), "the critic's loss leaves out the importance weights"),
    Check(offline.conservative, (CQL,), "the conservative term is missing, or has the wrong sign"),
    Check(offline.density, (CQL,), "the soft maximum leaves out its proposals' density, or takes the wrong state"),
    Check(offline.cloning, (CQL,), "the cloning term is missing, or has the wrong sign"),
    Check(policies.policy, FAMILIES, "the actor's loss has the wrong sign, or its gradient is cut off"),
    Check(policies.bounds, FAMILIES, "actions are scaled or clipped wrongly, or stored in other units"),
    Check(policies.ratio, PPOS, "the update sees other inputs than the old policy did, or runs Dropout"),
    Check(policies.clip, PPOS, "the clipped objective takes the wrong side, or the ratio is not to the old policy"),
    Check(policies.gradient_clip, PPOS, "the gradient is not clipped, or only after the optimiser's step"),
    Check(policies.entropy, PPOS, "the bonus is missing, or it or a policy's entropy has the wrong sign"),
    Check(teams.shifts, (TEAM_PPO,), "an agent's return does not end when it leaves, or takes in another's rewards"),
    Check(teams.absence, (TEAM_PPO,), "an agent is trained on steps in which it was absent"),
    Check(teams.central_critic, (TEAM_PPO,), "the critic does not see the other agents' observations"),
    Check(teams.critic_actions, (TEAM_PPO,), "the critic misses the others' actions, or sees its own agent's"),
    Check(repeating.seed, FAMILIES, "a generator that --seed does not set, such as default_rng(), or a set's order"),
    Check(repeating.predict, FAMILIES, "predict samples, moves statistics, or runs Dropout or BatchNorm in train mode"),
    Check(repeating.load, FAMILIES, "the policy uses something that is neither a parameter nor a buffer of the agent"),
    Check(repeating.resume, FAMILIES, "state that no checkpoint holds: a local of train, a global, or a generator"),
)
