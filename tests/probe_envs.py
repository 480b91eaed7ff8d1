"""The package's probes, and further envs that only the tests need. `--env-id probe_envs:Name-v0` reaches them all."""

import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from reference_rl.check import probes
from reference_rl.check.probes import SPACES, UNIT, LastObservation, Lottery, Probe, Target, Team, Walk

Coin, Shifts = probes.Coin, probes.Shifts
SPACES |= {
    "float64": spaces.Box(-1, 1, (2,), np.float64),
    "integer": spaces.Box(0, 9, (2,), np.int64),
    "boolean": spaces.Box(0, 1, (2,), bool),
    "discrete": spaces.Discrete(3, start=-1),
    "multidiscrete": spaces.MultiDiscrete([2, 4], start=[5, -1]),
    "multibinary": spaces.MultiBinary(2),
    "tuple": spaces.Tuple([spaces.Discrete(2), UNIT]),
    "dict": spaces.Dict(a=UNIT, b=spaces.Dict(c=spaces.Discrete(3), d=spaces.Box(0, 1, (2, 2)))),
    "sequence": spaces.Sequence(UNIT),
    "mission": spaces.Dict(image=UNIT, mission=spaces.Space()),  # as MiniGrid's
    "ab": spaces.Dict([("a", UNIT), ("b", UNIT)]),
    "ba": spaces.Dict([("b", UNIT), ("a", UNIT)]),
    "matrix": spaces.Box(-1, 1, (2, 3), np.float32),
    "scalar": spaces.Box(-1, 1, (), np.float32),
    "narrow": spaces.Box(0, 0.1, (1,), np.float32),
    "infinite": spaces.Box(-np.inf, np.inf, (1,), np.float32),
    "huge": spaces.Box(-3.4e38, 3.4e38, (1,), np.float32),
}
MISFITS = {  # a quirk: the space, and an observation outside it
    "vector for discrete": (spaces.Discrete(4), np.eye(4, dtype=int)[2]),
    "negative for discrete": (spaces.Discrete(4), -1),
    "large for discrete": (spaces.Discrete(4), 4),
    "large for multidiscrete": (spaces.MultiDiscrete([2, 2]), np.array([2, 0])),
}


class Offset(Probe):
    """The observation is 1000 +- 1, and the action must have that sign."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 2000, (1,), np.float32)

    def observe(self):
        return np.float32([1000 + self.side])

    def pay(self, action):
        return float(action[0] * self.side)


class Aim(Probe):
    """38 actions must hit 38 goals that are in sight. Doing nothing earns 0 a step, and the best policy 1."""

    def __init__(self):
        super().__init__()
        self.observation_space = self.action_space = spaces.Box(-1, 1, (38,), np.float32)

    def observe(self):
        self.goal = self.np_random.uniform(-0.5, 0.5, 38).astype(np.float32)
        return self.goal

    def pay(self, action):
        return float(1 - 12 * np.mean((action - self.goal) ** 2))


class Scaled(Walk):
    def __init__(self, unit):
        super().__init__()
        self.unit = unit

    def pay(self, action):
        return self.unit * (1 + super().pay(action))


class Quirky(Walk):
    """A walk with one of the habits of real envs."""

    open_copies = 0

    def __init__(self, quirk=None, log=None):
        super().__init__()
        self.quirk, self.log = quirk, log
        if quirk == "only one":
            assert not Quirky.open_copies, "the licence is in use"
            Quirky.open_copies += 1
        if quirk == "seeds torch":
            torch.manual_seed(7)
        if quirk in MISFITS:
            self.observation_space = MISFITS[quirk][0]
        if quirk == "integer box":
            self.observation_space = spaces.Dict(x=spaces.Box(-1, 1, (1,), np.int64))

    def close(self):
        Quirky.open_copies -= self.quirk == "only one"

    def observe(self):
        if self.quirk == "global generators":
            return np.float32([(np.random.rand() + random.random() + torch.rand(()).item()) / 3])
        if self.quirk == "wrong size":
            return np.zeros(2, np.float32)
        if self.quirk == "far from zero":
            return 5_400_000 + 0.2 * super().observe().astype(float)
        if self.quirk == "large and lively":
            return 5_400_000 + 1000 * super().observe().astype(float)
        if self.quirk in MISFITS:
            return MISFITS[self.quirk][1]
        return {"x": super().observe()} if self.quirk == "integer box" else super().observe()

    def reset(self, seed=None, options=None):
        if self.quirk == "seeds torch":
            torch.manual_seed(7)
        obs, info = super().reset(seed=seed)
        if self.log:
            with open(self.log, "a") as file:
                print("first", *obs, file=file)
        return obs if self.quirk == "reset without info" else (obs, info)

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        if self.log:
            with open(self.log, "a") as file:
                print("action", *action, file=file)
        if self.quirk == "autograd":
            x = torch.tensor(obs, requires_grad=True)
            assert torch.autograd.grad(x.square().sum(), x)[0] == 2 * x
        if self.quirk == "prints":
            print(".", end="")
        if self.quirk == "success":
            info = {"is_success": self.time == 5, "cost": 0.5 if self.lifetime % 2 else 0}
        if self.quirk == "varying info":
            info = {"status": [1, "fine", np.zeros(3)][self.np_random.spawn(1)[0].integers(3)]}
        if self.quirk == "old step":
            return obs, reward, truncated, info
        if self.quirk == "own slip":
            _, _, _, _, _ = obs, reward, truncated, info
        if self.quirk == "vector reward":
            reward = np.float32([2, -1])
        if self.quirk == "array flags":
            terminated, truncated = np.array([terminated]), np.array([truncated])
        return obs, np.array([reward]) if self.quirk == "array reward" else reward, terminated, truncated, info


class OldReset(Walk):
    def reset(self):
        return self.observe()


class Units(Walk):
    """A walk whose observations come in another unit."""

    def __init__(self, unit):
        super().__init__()
        self.unit = unit

    def observe(self):
        return super().observe() * np.float32(self.unit)

    def step(self, action):
        reward = float(action[0] * np.sign(self.position[0]))
        obs, _, *rest = super().step(action)
        return obs, reward, *rest


class Drift(Probe):
    """Its observations keep growing, so statistics of them never settle."""

    def observe(self):
        return np.float32([self.lifetime])


class Corridor(gym.Env):
    """Three cells that look alike, of which the second swaps left and right. Only a mixed policy gets through."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.cell = self.time = 0
        return 0, {}

    def step(self, action):
        self.cell, self.time = max(self.cell + (1 if (action == 1) != (self.cell == 1) else -1), 0), self.time + 1
        return 0, -1.0, self.cell == 3, self.time == 100, {}


class Recall(gym.Env):
    """Shows a side in its first step only, and pays 1 for naming it in the fourth. Without memory, that is chance."""

    observation_space, action_space = spaces.Box(-1, 1, (2,), np.float32), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.side = 0, self.np_random.integers(2)
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0, self.time / 4]), float(self.time == 4 and action == self.side), self.time == 4, False, {}


class Stripe(gym.Env):
    """Pays 1 for saying whether a short stripe, anywhere in a picture, stands or lies."""

    observation_space, action_space = spaces.Box(0, 255, (12, 16, 3), np.uint8), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.stands, row, column = self.np_random.integers([2, 8, 12])
        self.image = np.zeros((12, 16, 3), np.uint8)
        self.image[row : row + 1 + 3 * self.stands, column : column + 4 - 3 * self.stands] = 255
        return self.image, {}

    def step(self, action):
        return self.image.copy(), float(action == self.stands), True, False, {}


gym.register("Aim-v0", Aim, disable_env_checker=True)
for kind in (Probe, LastObservation, Target, Offset, Walk, Lottery, Scaled, Quirky, OldReset, Units, Drift, Corridor):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)
gym.register("Recall-v0", Recall)
gym.register("Stripe-v0", Stripe)
gym.register("MaskedAlone-v0", "probe_envs:MaskedAlone", disable_env_checker=True)
gym.register("Limited-v0", Quirky, max_episode_steps=5)  # with gymnasium's own wrappers
gym.register("ns/Probe-v0", Probe, disable_env_checker=True)


class Solo(probes.Solo):
    """Passes on whatever a quirky env gives, so that the script meets it."""

    def __init__(self, name, **kwargs):
        self.env = globals()[name](**kwargs)

    def reset(self, seed=None, options=None):
        self.agents, outcome = ["solo"], self.env.reset(seed=seed)
        return tuple({"solo": x} for x in outcome) if isinstance(outcome, tuple) else {"solo": outcome}

    def step(self, actions):
        outcome = self.env.step(actions["solo"])
        self.agents = [] if outcome[2] or outcome[3] else ["solo"]
        return tuple({"solo": x} for x in outcome)


class OldTeam(Team):
    def reset(self):
        return {x: self.observe(x) for x in self.possible_agents}


class Differ(Team):
    def pay(self, agent, actions):
        return 0.5 * (actions["a"] != actions["b"])


class Unlike(Team):
    def __init__(self, order="abc"):
        super().__init__()
        self.possible_agents = list(order)

    def observation_space(self, agent):
        return spaces.Box(-1, 1, ({"a": 2, "b": 5, "c": 3}[agent],), np.float32)

    def action_space(self, agent):
        return {"a": spaces.Discrete(2), "b": spaces.Discrete(5), "c": SPACES["pair"]}[agent]

    def pay(self, agent, actions):
        if agent == "c":
            return 1 - float(np.square(actions["c"] - [0.5, -0.5]).sum())
        return float(actions[agent] == {"a": 1, "b": 3}[agent])


class Masked(Team):
    """1,500 actions, of which a coin makes 2 legal."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def mask(self):
        return np.isin(np.arange(1500), [700, 1400] if self.coin > 0 else [3, 1499]).astype(np.int8)

    def observation_space(self, agent):
        return spaces.Dict(action_mask=spaces.MultiBinary(1500), observation=UNIT) if self.where == "obs" else UNIT

    def action_space(self, agent):
        return spaces.Discrete(1500)

    def observe(self, agent):
        return {"action_mask": self.mask(), "observation": np.float32([0])} if self.where == "obs" else np.float32([0])

    def info(self, agent):
        return {"action_mask": self.mask()} if self.where == "info" else {}

    def pay(self, agent, actions):
        assert self.mask()[actions[agent]], "an illegal action"
        return float(actions[agent] > 1000)


class MaskedAlone(gym.Env):
    def __init__(self, where):
        self.team = Masked(where)
        self.observation_space, self.action_space = self.team.observation_space("a"), self.team.action_space("a")

    def reset(self, seed=None, options=None):
        return tuple(x["a"] for x in self.team.reset(seed))

    def step(self, action):
        return tuple(x["a"] for x in self.team.step({"a": action, "b": action}))


class Relay(Team):
    """Pays each agent 1 a step. As RLlib allows, only the key __all__ ends the episode, after five."""

    def __init__(self, end="terminated"):
        super().__init__()
        self.end = end

    def reset(self, seed=None, options=None):
        self.time = 0
        return super().reset(seed)

    def step(self, actions):
        self.time += 1
        terminated, truncated = ({"__all__": self.time == 5 and self.end == x} for x in ("terminated", "truncated"))
        return {x: self.observe(x) for x in actions}, dict.fromkeys(actions, 1.0), terminated, truncated, {}


class Search(Team):
    """Each step costs the team 1, and ends the episode with a chance of 1 in 20, whatever is done."""

    def step(self, actions):
        found = self.random.random() < 0.05
        self.agents = [] if found else self.agents
        return {x: self.observe(x) for x in actions}, *(dict.fromkeys(actions, x) for x in (-0.5, found, False)), {}


class Foraging(gym.Env):
    """Two agents in one Gymnasium env, as lbforaging and rware have them. Agent i is paid i + 1 for action i."""

    observation_space, action_space = spaces.Tuple([UNIT] * 2), spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        return (np.zeros(1, np.float32),) * 2, {}

    def step(self, action):
        return self.reset()[0], [(i + 1.0) * (x == i) for i, x in enumerate(action)], True, False, {}


gym.register("Foraging-v0", Foraging)
