"""Checks of a team's critics."""

from reference_rl.check.copies import Copy
from reference_rl.check.findings import Finding, both, near


def shifts(copy: Copy) -> Finding:
    result = copy.train(copy.team_probe("Shifts"), gamma=0.8)
    agent, obs = copy.load(result), copy.first_obs(result)
    values = agent.values(obs, agent.predict(obs))
    two_steps, five_steps = 1 + 0.8, sum(0.8**step for step in range(5))
    return both(near("a's value", values["a"], two_steps, 0.3), near("b's", values["b"], five_steps, 0.4))


def absence(copy: Copy) -> Finding:
    """a earns 1 and leaves. The four steps without it look the same, and would pull its value down to 0.2."""
    result = copy.train(copy.team_probe("Leaver"), gamma=0.8)
    agent, obs = copy.load(result), copy.first_obs(result)
    return near("a's value", agent.values(obs, agent.predict(obs))["a"], 1, 0.3)


def central_critic(copy: Copy) -> Finding:
    """A critic that cannot see b's coin expects 0."""
    result = copy.train(copy.team_probe("Coin"))
    agent, obs = copy.load(result), copy.first_obs(result)
    return near("the size of a's value", abs(agent.values(obs, agent.predict(obs))["a"]), 1, 0.4)


def critic_actions(copy: Copy) -> Finding:
    """A baseline may see the others' actions. With its own agent's, it would cancel that action's advantage."""
    result = copy.train(copy.team_probe("Favour"), tuning={"ent_coef": 1.0})  # so that b goes on trying both
    agent, obs = copy.load(result), copy.first_obs(result)

    def value(a: int, b: int) -> float:
        return float(agent.values(obs, {"a": a, "b": b})["a"])

    by_other = near("that b's action moves a's value by", value(0, 1) - value(0, 0), 1, 0.4)
    by_own = value(1, 0) - value(0, 0)
    return both(by_other, Finding(by_own == 0, "a's own by 0", f"{by_own:.2g}"))
