"""Holds the four lessons to the scripts: their worked updates, the names that they cite, and their exercises.

The exercises train for real, so they run only on request: pytest -m exercises
"""

import functools
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, tensor

import cql
import ddpg
import helpers
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import ROOT, SCRIPTS, each, result_of, run

BOX = {"obs_size": 1, "low": [-1.0], "high": [1.0], "dtype": "float32"}
TWO_ACTIONS = {"counts": 2, "start": 0, "dtype": "int64"}


def section(script, heading):
    page = (ROOT / f"docs/{script.__name__}.md").read_text()
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def assert_table_shows(script, *columns, rows=slice(None)):
    """The last two cells of each row in the worked update are these numbers, to the digits that they show."""
    text = section(script, "One update in small numbers")
    shown = re.findall(r"(?m)\| (-?[\d.]+) \| (-?[\d.]+) \|$", text)[rows]
    for cells, values in zip(shown, zip(*columns, strict=True), strict=True):
        for cell, value in zip(cells, values, strict=True):
            digits = max(len(cell.partition(".")[2]), 2)
            assert torch.as_tensor(value).item() == pytest.approx(float(cell), abs=0.6 * 10**-digits), cells


def linear(*weights):
    layer = nn.Linear(len(weights[0]), len(weights), bias=False)
    layer.weight.data = tensor(weights, dtype=torch.float32)
    return layer


# ---- One update in small numbers ----


def ddpg_column(terminated):
    plain = {"normalize_obs": False, "target_noise": 0.0, "batch_size": 1}
    args = ddpg.Args(gamma=0.9, tau=0.1, **plain)
    agent, buffer = ddpg.Agent(args, BOX), ddpg.ReplayBuffer(args, BOX, torch.device("cpu"))
    agent.actor, agent.target_actor = linear([0]), linear([0])
    critic, target = agent.critics[0].net, agent.target_critics[0].net = linear([1, 2]), linear([1, 2])
    agent.actor_optimizer, agent.critic_optimizer = (torch.optim.SGD([x.weight], 0.1) for x in (agent.actor, critic))
    ends = tensor([terminated]), tensor([not terminated])
    buffer.add(tensor([[1.0]]), tensor([[0.5]]), tensor([1.0]), tensor([[3.0]]), *ends)

    metrics, td_error = agent.update(buffer.sample()[1], update_actor=True)
    q, loss = metrics["losses/qf1_values"], metrics["losses/qf1_loss"]
    return q, q + td_error, loss, *critic.weight[0], agent.actor.weight, target.weight[0, 0]


def test_the_ddpg_lessons_update():
    assert_table_shows(ddpg, ddpg_column(False), ddpg_column(True))


def ppo_column(terminated):
    states, ends = torch.eye(3), tensor([[False], [True]])
    flags = {"terminated": ends & terminated, "truncated": ends & (not terminated)}
    rollout = ppo.Rollout(None, None, torch.ones(2, 1), None, **flags)
    value = tensor([[2], [1.5], [2]])
    advantage = ppo.gae(rollout, value[:2], value[1:], gamma=0.9, gae_lambda=0.5)[:, 0]

    agent = ppo.Agent(ppo.Args(clip_coef=0.2), {"obs_size": 3} | TWO_ACTIONS)
    agent.actor, agent.critic = linear(*np.log([[0.55, 0.7, 1], [0.45, 0.3, 1]]).tolist()), linear([2, 1.5, 2])
    old_log_prob = tensor([0.5, 0.5]).log().requires_grad_()
    first_actions, old_value = torch.zeros(2, 1, dtype=torch.long), value[:2, 0]
    metrics = agent.update(ppo.Batch(states[:2], first_actions, old_log_prob, advantage, old_value + advantage, None))
    slope = -old_log_prob.grad[1] / 1.4  # the ratio is exp(log_prob - old_log_prob)
    return advantage[1], advantage[0], metrics["policy_loss"], slope, metrics["value_loss"]


def test_the_ppo_lessons_update():
    assert_table_shows(ppo, ppo_column(False), ppo_column(True))


def second_agents_advantages(critic, state, actions, reward, terminated):
    """In one step of the game's risky branch, in a batch of envs, with a perfect critic for random play."""
    args = central.Args(critic=critic, gamma=1.0, normalize_obs=False, normalize_returns=False)
    team = central.Agent(args, dict.fromkeys("ab", {"obs_size": 1} | TWO_ACTIONS))
    team.learners[0].actor = linear([-99], [99])  # in the next state, agent 0 draws action 1
    if critic == "local":
        team.learners[1].critic = linear([1.25])
    else:  # it sees its state, and of agent 0: that it is there, its state and its action, one-hot
        team.learners[1].critic = nn.Sequential(
            linear([1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [1, -1, 0, 0, 1]), nn.ReLU(), linear([-1, 1.25, 2])
        )
    obs, yes = torch.full((1, len(actions), 1), float(state)), torch.ones(1, len(actions), dtype=torch.bool)
    ends = yes & terminated, yes & (not terminated)
    rollouts = [
        central.Rollout(obs, own[None, :, None], reward[None], torch.ones_like(obs), *ends, yes, ends[1])
        for own in actions.T
    ]
    with torch.no_grad():
        return team.batch(1, rollouts[1], *team.team_views(rollouts)).advantage


def test_the_central_critic_lessons_update():
    game, actions = central.TwoStepGame, tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    reward = tensor(game.TEAM_REWARD[game.B]).flatten() / 2
    columns = []
    for critic in ("local", "central"):
        advantage = second_agents_advantages(critic, 1, actions, reward, terminated=True)
        columns.append([*advantage, advantage[1::2].mean() - advantage[::2].mean(), advantage.var(correction=0)])
    assert_table_shows(central, *columns, rows=slice(-1))

    first_step = functools.partial(second_agents_advantages, "central", 0, tensor([[1, 0]]), tensor([0.0]))
    assert_table_shows(central, first_step(terminated=False), first_step(terminated=True), rows=slice(-1, None))


def cql_column(terminated):
    plain = {"normalize_obs": False, "n_step": 1, "cql_actions": 100_000}
    agent = cql.Agent(cql.Args(gamma=0.9, cql_weight=1.0, cql_temperature=1.0, **plain), BOX)
    agent.actor.net = linear([0], [0])
    agent.critic.twins = nn.ModuleList([linear([1, 2]), linear([1, 2])])
    agent.target_critic.twins = nn.ModuleList([linear([1, 0]), linear([1, 0])])
    agent.critic_optimizer = torch.optim.SGD(agent.critic.parameters(), 0.1)
    step = tensor([[1.0]]), tensor([[0.0]]), tensor([[1.0]]), tensor([[[3.0]]]), tensor([[terminated]])
    with cql.reproducible(0):
        metrics = agent.update(cql.Batch(*step, continues=tensor([[False]])), only_clone=False)
    return metrics["losses/cql_gap"], metrics["losses/qf_loss"] / 2, *agent.critic.twins[0].weight[0]


def test_the_cql_lessons_update():
    assert_table_shows(cql, cql_column(False), cql_column(True))


# ---- Names and output ----


@each(SCRIPTS)
def test_the_pseudocode_and_the_notation_name_what_the_script_has(script):
    source = Path(script.__file__).read_text()
    names = re.findall(r"`([A-Za-z_.]+)`", section(script, "The problem") + section(script, "Pseudocode"))
    for name in names:
        owner, _, member = name.rpartition(".")
        scope = source.split(f"\nclass {owner}")[1].split("\n\n\n")[0] if owner else source
        assert re.search(rf"def {member}\(|\b{member}(, \w+)* = |\b{member}: ", scope), name
    assert len(names) > 8


def test_the_ppo_lessons_added_scheduler_multiplies_the_chain():
    added, anchor = re.search(r"```diff\n\+(.*\n) (.*\n)```", section(ppo, "The schedule")).groups()
    Path("mine.py").write_text(Path(ppo.__file__).read_text().replace(anchor, added + anchor))
    mine, optimizer = helpers.module_at(Path("mine.py").resolve()), torch.optim.SGD([torch.zeros(1)], 1.0)
    mine.wind_forward(mine.make_schedulers(optimizer, mine.Args(lr_exp_decay=0.99), 100), 60)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * 0.99**60)


@each(SCRIPTS)
def test_the_printed_result_has_the_scripts_fields(script, capsys):
    command, printed = re.findall(r"(?ms)^```(?:sh|text)\n(.*?)^```", section(script, "Run it"))
    words = [*shlex.split(command)[2:], *helpers.flags(helpers.small(script, 2))]
    result = json.loads(helpers.main(script, words, capsys)[1].out)
    assert json.loads(printed.splitlines()[-1]).keys() == result.keys()


# ---- Exercises ----

ANSWERS = {  # for each exercise: the range in which its answer's explanation holds
    ddpg: [(1.1, 1.7), (-1900, -900), (-1900, -900)],
    ppo: [(0.85, 1), (4, 6), (0, 400)],
    central: [(-0.2, 0.2), (7.9, 8), (7, 7.9)],
    cql: [(-1500, -1000), (-250, -100), (0, 5000)],
}
EXERCISES = [pytest.param(x, number, id=f"{x.__name__}-{number}") for x in SCRIPTS for number in (1, 2, 3)]


def exercise(script, number):
    """The changed script, the commands, and the answer's text."""
    text = section(script, "Exercises").split("\n### ")[number]
    diff, commands = re.findall(r"(?ms)^```\w+\n(.*?)^```", text)
    old, new = (f"\n{line[1:]}\n" for line in diff.splitlines())
    source = Path(script.__file__).read_text()
    assert source.count(old) == 1
    words = [shlex.split(line, comments=True) for line in commands.splitlines()]
    return source.replace(old, new), [x for x in words if x], text.partition("<details>")[2]


@pytest.mark.parametrize(("script", "number"), EXERCISES)
def test_an_exercise_fits_its_script_and_its_answer_is_in_range(script, number):
    changed, _, answer = exercise(script, number)
    compile(changed, "mine.py", "exec")
    low, high = ANSWERS[script][number - 1]
    assert low <= float(re.search(r"\*\*(.*?)\*\*", answer)[1].replace(",", "")) <= high


@pytest.mark.exercises
@pytest.mark.parametrize(("script", "number"), EXERCISES)
def test_an_exercise_gives_its_answer(script, number):
    changed, commands, answer = exercise(script, number)
    Path("mine.py").write_text(changed)
    for words in commands:
        is_check = "reference_rl.check" in words
        done = run([sys.executable, *words[1:]], status=int(is_check))
    if is_check:
        found = float(re.search(r"found (-?\d+\.\d+)", done.stdout)[1])
    else:
        found = result_of(done)[re.search(r"`(\w+)` is \*\*", answer)[1]]
    print(f"{script.__name__}, exercise {number}: {found}")
    low, high = ANSWERS[script][number - 1]
    assert low <= found <= high
