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
    right_answer: str
    usual_causes: str  # of a failure; the check does not know that it is one of these

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")


PPOS = (PPO, TEAM_PPO)
CHECKS = (
    Check(
        critics.constant,
        FAMILIES,
        "With a constant reward of 3 and a gamma of 0, the learnt value is 3.",
        "the critic's loss, its optimiser, or the unit in which it counts rewards",
    ),
    Check(
        critics.termination,
        FAMILIES,
        "The target does not bootstrap after a termination, even if the time limit is reached in the same step.",
        "the target bootstraps after a termination",
    ),
    Check(
        critics.discount,
        FAMILIES,
        "With successive rewards of 1, 2 and 4 and a gamma of 0.5, the value of the first state is 3.",
        "gamma is left out or applied twice, or rewards meet the wrong steps",
    ),
    Check(
        critics.time_limit,
        FAMILIES,
        "With a reward of 1 per step and a gamma of 0.8, the value is 5, although a time limit cuts each episode.",
        "a time limit counts as a termination, or a sum cut short has gamma**n",
    ),
    Check(
        critics.last_observation,
        FAMILIES,
        "A truncated episode bootstraps from its own last observation, not from the next episode's first.",
        "a target reads the next episode's observation or rewards",
    ),
    Check(
        critics.gae,
        PPOS,
        "The first rollout's targets discount rewards by gamma times lambda, and stop at an episode's end.",
        "lambda is left out, or the sum of advantages runs on past an episode's end",
    ),
    Check(
        critics.targets,
        (DDPG, CQL),
        "With a tau near 0, the target networks do not move, so Q stays near the one-step reward.",
        "the target uses the online critic, or tau is the wrong way round",
    ),
    Check(
        critics.pessimism,
        (DDPG, CQL),
        "When the rewards are zero-mean noise, taking the minimum of two critics pushes Q below 0.",
        "the target does not take the minimum of the two critics",
    ),
    Check(
        critics.priorities,
        (DDPG,),
        "With full importance weights, prioritised replay does not bias Q away from the mean reward.",
        "the critic's loss leaves out the importance weights",
    ),
    Check(
        offline.conservative,
        (CQL,),
        "Q is lower away from the data's actions.",
        "the conservative term is missing, or has the wrong sign",
    ),
    Check(
        offline.density,
        (CQL,),
        "Q is higher where the data's actions are denser.",
        "the soft maximum leaves out its proposals' density, or takes the wrong state",
    ),
    Check(
        offline.cloning,
        (CQL,),
        "When all actions earn the same reward, the cloning term moves the policy to the data's action.",
        "the cloning term is missing, or has the wrong sign",
    ),
    Check(
        policies.policy,
        FAMILIES,
        "The policy learns to choose its action from the observation, when the reward comes one step later.",
        "the actor's loss has the wrong sign, or its gradient is cut off",
    ),
    Check(
        policies.bounds,
        FAMILIES,
        "The policy finds the best action within asymmetric action bounds, and never acts outside them.",
        "actions are scaled or clipped wrongly, or stored in other units",
    ),
    Check(
        policies.ratio,
        PPOS,
        "At a learning rate of 0, the probability ratio is 1, for Discrete and Box actions.",
        "the update sees other inputs than the old policy did, or runs Dropout",
    ),
    Check(
        policies.clip,
        PPOS,
        "Many epochs on one rollout move the policy only a little.",
        "the clipped objective takes the wrong side, or the ratio is not to the old policy",
    ),
    Check(
        policies.gradient_clip,
        PPOS,
        "With a tiny --max-grad-norm, the policy does not move.",
        "the gradient is not clipped, or only after the optimiser's step",
    ),
    Check(
        policies.entropy,
        PPOS,
        "A large entropy bonus keeps a Discrete policy random, and widens a Box policy.",
        "the bonus is missing, or it or a policy's entropy has the wrong sign",
    ),
    Check(
        teams.shifts,
        (TEAM_PPO,),
        "Agents that leave the episode at different times each learn the value of their own rewards.",
        "an agent's return does not end when it leaves, or takes in another's rewards",
    ),
    Check(
        teams.absence,
        (TEAM_PPO,),
        "An agent does not learn from steps in which it was absent.",
        "an agent is trained on steps in which it was absent",
    ),
    Check(
        teams.central_critic,
        (TEAM_PPO,),
        "An agent's critic uses information that only another agent observes.",
        "the critic does not see the other agents' observations",
    ),
    Check(
        teams.critic_actions,
        (TEAM_PPO,),
        "A critic sees the other agents' actions, and not its own agent's.",
        "the critic misses the others' actions, or sees its own agent's",
    ),
    Check(
        repeating.seed,
        FAMILIES,
        "The same seed gives the same weights in another process, and another seed gives other weights.",
        "a generator that --seed does not set, such as default_rng(), or a set's order",
    ),
    Check(
        repeating.predict,
        FAMILIES,
        "predict returns the same action for the same observation, and leaves the agent unchanged.",
        "predict samples, moves statistics, or runs Dropout or BatchNorm in train mode",
    ),
    Check(
        repeating.load,
        FAMILIES,
        "A loaded agent gets the return that the trained one got.",
        "the policy uses something that is neither a parameter nor a buffer of the agent",
    ),
    Check(
        repeating.resume,
        FAMILIES,
        "A run that is stopped halfway and resumed in another process ends with an unbroken run's weights.",
        "state that no checkpoint holds: a local of train, a global, or a generator",
    ),
)
