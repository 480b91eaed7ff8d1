"""`check --env-id` must name what is wrong with an env as newcomers write it, and say nothing of a good one."""

import importlib
import re
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import helpers
from helpers import ROOT
from reference_rl.check import __main__ as check
from reference_rl.check import env_play, envs

TANK = """
import gymnasium as gym
import numpy as np
from gymnasium import spaces

class Tank(gym.Env):
    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return np.float32([self.level, 1])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(0, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.level += 0.01 * float(np.ravel(action)[0])
        self.time += 1
        reward = -abs(self.level)
        return self.observe(), reward, False, False, {}

gym.register("Tank-v0", Tank, max_episode_steps=20)
"""
ROBOTS = """
import numpy as np
from gymnasium import spaces

class Robots:
    def __init__(self):
        self.possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self):
        return {name: np.random.rand(1).astype(np.float32) for name in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {name: {} for name in self.agents}

    def step(self, actions):
        self.time += 1
        obs, rewards = self.observe(), {name: 1.0 for name in actions}
        terminated, truncated = dict.fromkeys(actions, False), dict.fromkeys(actions, self.time == 20)
        infos = {name: {} for name in actions}
        if self.time == 20:
            self.agents.clear()
        return obs, rewards, terminated, truncated, infos

def parallel_env(**kwargs):
    return Robots(**kwargs)
"""
OBS_SPACE, OBS, ACTIONS = "spaces.Box(-np.inf, np.inf, (2,))", "np.float32([self.level, 1])", "spaces.Box(-1, 1, (1,))"
NO_LIMIT = {", max_episode_steps=20": ""}


@pytest.fixture
def checked(capsys, monkeypatch):
    """Writes the source, with its changes, as mine.py. Returns the check's exit status, its lines, and its stderr."""
    monkeypatch.setattr(env_play, "STEPS", 100)
    monkeypatch.setattr(envs, "MOST_STEPS", 300)
    monkeypatch.setattr(env_play, "MOST_SECONDS", 600)
    registered = dict(gym.registry)

    def check_env(env_id, *words, source="", changes=None):
        for old, new in (changes or {}).items():
            assert old in source
            source = source.replace(old, new)
        Path("mine.py").write_text(source)
        importlib.invalidate_caches()
        status, output = helpers.main(check, ["--env-id", env_id, *words], capsys)
        return status, output.out.splitlines(), output.err

    yield check_env
    sys.modules.pop("mine", None)
    for env_id in gym.registry.keys() - registered:
        if env_id.startswith(("Tank", "Homing")):
            del gym.registry[env_id]
    gym.registry.update(registered)  # another test may have registered the same id


def assert_one_finding(outcome, finding):
    status, lines, errors = outcome
    assert len(lines) == 2 and re.match(finding, lines[0]) and not errors, (lines, errors)
    assert status == finding.startswith("error") and ("cannot use" in lines[1]) == status


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"self, seed=None, options=None": "self"}, "error: reset takes no seed, as in the old Gym API"),
        ({", options=None": ""}, "error: reset takes no options.* options=None"),
        ({"self.observe(), {}": "self.observe()"}, r"error: reset returns array.* return \(obs, info\)"),
        ({"False, False, {}": "False, {}"}, "error: step returns four values"),
        ({"False, {}": "False, None"}, "error: step's info is None"),
        ({"return self.observe(), reward": "self.observe(), reward"}, "error: step returns None"),
        ({"reward, False": "reward, [False, False]"}, r"error: terminated is \[False, False\]"),
        ({"(2,)": "(3,)"}, r"error: the observation has the shape \(2,\), but its space has \(3,\)"),
        ({OBS: "[np.ones(2), 1]"}, "error: the observation is .* np.hstack"),
        ({OBS_SPACE: "spaces.Discrete(5)", OBS: "self.time"}, "error: the observation is 5, which is outside"),
        ({OBS_SPACE: "spaces.Dict(x=spaces.Discrete(2))", OBS: "{'X': 1}"}, r"error: .*\['x'\] is missing"),
        ({OBS_SPACE: "spaces.Sequence(spaces.Discrete(2))"}, "error: .* Sequence, which cannot be flattened: pad"),
        ({OBS_SPACE: "spaces.Dict(mission=spaces.Space())"}, r"error: .*\['mission'\].*FilterObservation"),
        ({"level, 1]": "level, 1 if self.time < 9 else np.nan]"}, "error: entry 1 of the observation is nan"),
        ({OBS: "np.array([1e40, 1])"}, r"error: entry 0 of the observation is 1e\+40"),
        ({OBS: "np.array([1, 5_400_000 + self.level / 3])"}, "error: entry 1 .* around 5,400,000.* offset"),
        ({"-abs(self.level)": "np.array([self.level, 1])"}, "error: the reward is array.* one number"),
        ({"-abs(self.level)": "-np.inf"}, "error: the reward is -inf"),
        ({ACTIONS: "spaces.MultiBinary(3)"}, r"error: .* no script takes: use MultiDiscrete\(\[2\] \* 3\)"),
        ({ACTIONS: "spaces.Box(0, 9, (1,), int)"}, "error: .* no script takes: use a Box of floats"),
        ({ACTIONS: "spaces.Tuple([spaces.Discrete(2)] * 2)"}, "error: .* the adapter in docs/envs.md"),
        ({", Tank,": ", lambda: gym.wrappers.NormalizeReward(Tank()),"}, "error: .* Normalize wrapper"),
        ({ACTIONS: "spaces.Box(-np.inf, np.inf, (1,))"}, "warning: the actions lack a bound.* scale of exploration"),
        ({ACTIONS: "spaces.Box(-3.4e38, 3.4e38, (1,))"}, "warning: the actions lack a bound"),
        ({ACTIONS: "spaces.Box(-500, 500, (1,))"}, "warning: the actions range from -500 to 500.* exploration"),
        ({"(2,)": "(8, 8, 3)", OBS: "np.zeros((8, 8, 3), np.float32)"}, "warning: .* image .*recipe pixels"),
        ({"    def step": "    def action_masks(self): ...\n    def step"}, "warning: no script calls .*action_masks"),
        (NO_LIMIT, "warning: no episode ended within 300 steps: .*max_episode_steps"),
        (NO_LIMIT | {"reward, False": "reward, self.time == 30"}, "warning: .* after exactly 30 steps: .* truncated"),
        ({"reward, False": "reward, self.time == 20"}, "warning: .* after exactly 20 steps"),
        (NO_LIMIT | {"reward, False": "reward, self.np_random.random() < 0.05"}, "warning: no time limit"),
        ({"super().reset(seed=seed)": ""}, r"warning: the same seed .* super\(\).reset\(seed=seed\)"),
        ({OBS: "np.array([self.level, 1])"}, "warning: the scripts do not mind.* check_env .* observation space"),
    ],
)
def test_a_fault_of_one_agents_env_gets_one_sentence(changes, finding, checked):
    assert_one_finding(checked("mine:Tank-v0", source=TANK, changes=changes), finding)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"options=None": "**kwargs"},
        {OBS: "np.float32([1, 5_400_000 + 1000 * self.level])"},
        {ACTIONS: "spaces.Box(0, 100, (1,))"},
        {"-abs(self.level)": "np.array([self.level])", "False, False": "np.False_, np.False_"},
        NO_LIMIT | {"False, {}": "self.time == 250, {}"},
        NO_LIMIT | {"reward, False": "reward, self.time == 30", "level, 1]": "level, self.time]"},
    ],
    ids=["plain", "kwargs", "large and lively", "percent", "numpy's values", "own limit", "horizon in the observation"],
)
def test_a_good_env_gets_no_finding(changes, checked):
    status, lines, errors = checked("mine:Tank-v0", source=TANK, changes=changes)
    assert (status, len(lines), errors) == (0, 1, ""), lines
    assert lines[0].endswith("ddpg.py, cql.py and ppo_lr_schedule.py can use this env")


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"self, seed=None, options=None": "self"}, "error: reset takes no seed"),
        ({"return self.observe(), {name: {} for name in self.agents}": "return self.observe()"}, "error: reset ret"),
        ({"terminated, truncated, infos": "terminated, infos"}, "error: step returns four values"),
        ({'self.possible_agents = ["a", "b"]': "pass"}, "error: the env has no possible_agents"),
        ({"    def action_space": "    action_space = {}\n    def other"}, "error: action_space is no method"),
        ({"spaces.Discrete(2)": "2"}, "error: a's spaces must be valid spaces"),
        ({"list(self.possible_agents)": "self.possible_agents"}, r"error: no agent is there after reset: .*list\("),
        ({"list(self.possible_agents)": "['a', 'c']"}, "error: the agent 'c' is not in possible_agents"),
        ({"{name: 1.0 for name in actions}": "1.0"}, "error: the rewards are 1.0: return a dict"),
        ({"{name: 1.0 for name in actions}": "{'team': 1.0}"}, "error: the reward for 'team' would be lost"),
        ({"name: 1.0": "name: [1, 2]"}, r"error: a's reward is \[1, 2\]"),
        ({"return obs,": "return obs if self.agents else {},"}, "error: 'a' gets no observation.* time limit"),
        ({"rand(1)": "rand(2)"}, r"error: a's observation has the shape \(2,\)"),
        ({"spaces.Discrete(2)": "spaces.Box(-900, 900, (1,))"}, "warning: a's actions range from -900 to 900"),
        ({"== 20": "< 0"}, "warning: no episode ended within 300 steps: .* truncated"),
        ({"terminated, truncated, infos": "truncated, terminated, infos"}, "warning: .* after exactly 20 steps"),
        ({"np.random.rand": "np.random.default_rng().random"}, "warning: the same seed"),
        (
            {"class Robots:": "import pettingzoo\nclass Robots(pettingzoo.ParallelEnv):"},
            "warning: .* parallel_api_test objects: observation_space should return the exact same",
        ),
    ],
)
def test_a_fault_of_a_teams_env_gets_one_sentence(changes, finding, checked):
    assert_one_finding(checked("mine", source=ROBOTS, changes=changes), finding)


@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize(
    ("env_id", "finding"),
    [("probe_envs:MaskedAlone-v0", "warning: .*recipe masks"), ("probe_envs:Masked", "error: .*recipe team-masks")],
)
def test_masks_are_found_and_obeyed(env_id, finding, where, checked):  # these envs raise on an illegal action
    assert_one_finding(checked(env_id, "--env-kwargs", f'{{"where": "{where}"}}'), finding)


def test_a_turn_based_env_is_named(checked):
    assert_one_finding(checked("turn_based_env:TakingTurns"), "error: the env is turn-based")
    assert checked("turn_based_env")[0] == 0  # with the remedy


def test_an_env_of_the_old_gym_package_is_named(checked):
    pytest.importorskip("gym")
    status, lines, _ = checked("mine:Tank-v0", source=TANK, changes={"gymnasium as gym": "gym"})
    assert status == 1 and lines[0].startswith("error: Tank-v0 is registered with the old gym package")


@pytest.mark.parametrize("changes", [{"-abs(self.level)": "1 / (5 - self.time)"}, {"import numpy": "import nowhere"}])
def test_an_envs_own_exception_keeps_its_traceback(changes, checked):
    status, lines, errors = checked("mine:Tank-v0", source=TANK, changes=changes)
    assert status == 1 and re.search("raised (ZeroDivision|ModuleNotFound)Error", lines[0]) and 'mine.py"' in errors


@pytest.mark.parametrize(
    ("words", "scripts"),
    [
        (["CartPole-v1"], "ppo_lr_schedule.py"),
        (["Acrobot"], "ppo_lr_schedule.py"),
        (["Blackjack-v1"], "ppo_lr_schedule.py"),
        (["Pendulum-v1", "--env-kwargs", '{"g": 5}'], "ddpg.py, cql.py and ppo_lr_schedule.py"),
        (["mpe/simple_spread-v4"], "ppo_central_critic.py"),
        (["mpe2.simple_tag_v4"], "ppo_central_critic.py"),
        (["ppo_central_critic:TwoStepGame"], "ppo_central_critic.py"),
        (["probe_envs:Shifts"], "ppo_central_critic.py"),
        (["probe_envs:Relay"], "ppo_central_critic.py"),
    ],
)
def test_a_standard_env_gets_one_line(words, scripts, checked):
    assert checked(*words) == (0, [f"after 100 random steps: {scripts} can use this env"], "")


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("my_env", ["mine:Homing-v0"]),
        ("my_team", ["mine:Doorway"]),
        ("gym_team", ["mine:GymTeam", "--env-kwargs", '{"id": "probe_envs:Foraging-v0"}']),
    ],
)
def test_the_manuals_envs_get_no_finding(module, words, checked):
    source = re.search(rf"(?s)# {module}\.py\n(.*?)```", (ROOT / "docs/envs.md").read_text())[1]
    status, lines, errors = checked(*words, source=source)
    assert (status, len(lines), errors) == (0, 1, ""), lines


@pytest.mark.parametrize(
    ("words", "changes", "cause"),
    [
        (["Pendulm-v1"], {}, "Did you mean: `Pendulum`"),
        (["nowhere:Tank-v0"], {}, "no module here or installed"),
        (["mine.py:Tank-v0"], {}, "without .py"),
        ([":"], {}, "no module's name"),
        (["mine"], {}, "try --env-id mine:Tank-v0"),
        (["mine:Tank-v1"], {}, "try --env-id mine:Tank-v0"),
        (["mine:Tank"], {"gym.register": "#"}, 'add gym.register("Tank-v0", Tank'),
        (["mpe/nothing-v1"], {}, "neither Gymnasium nor PettingZoo"),
        (["TwoStepGame"], {}, "ppo_central_critic:TwoStepGame"),
        (["mine:Tank-v0", "--env-kwargs", "{size: 5}"], {}, "must be JSON"),
        (["mine:Tank-v0", "--env-kwargs", "[5]"], {}, "must be a JSON object"),
        (["mine:Tank-v0", "--env-kwargs", '{"size": 5}'], {}, "unexpected keyword argument 'size'"),
        (["mine:Tank-v0", "mine.py"], {}, "give either"),
        (["mine:Tank-v0", "--seed", "2"], {}, "give either"),
    ],
)
def test_bad_input_is_refused(words, changes, cause, checked):
    status, lines, errors = checked(*words, source=TANK, changes=changes)
    assert (status, lines) == (2, []) and cause in errors and len(errors.splitlines()) == 1, errors
