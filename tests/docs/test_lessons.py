"""Holds the four lessons to the scripts: their worked updates, the names that they cite, and their exercises.

The exercises train for real, so they run only on request: pytest -m exercises
"""

import re
import shlex
import shutil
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
from reference_rl.check import __main__ as check

BOX = {"obs_size": 1, "low": [-1.0], "high": [1.0], "dtype": "float32"}
TWO_ACTIONS = {"counts": 2, "start": 0, "dtype": "int64"}


def section(script, heading):
    page = (ROOT / f"docs/{script.__name__}.md").read_text()
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def assert_table_shows(script, *columns):
    """The last two cells of each row in the worked update are these numbers, to the digits that they show."""
    text = section(script, "One update in small numbers")
    shown = re.findall(r"(?m)\| (-?[\d.]+) \| (-?[\d.]+) \|$", text)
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


def second_agents_advantages(critic, actions, reward):
    """In one step of the game's risky branch, in a batch of envs, with a perfect critic for random play."""
    args = central.Args(critic=critic, gamma=1.0, normalize_obs=False, normalize_returns=False)
    team = central.Agent(args, dict.fromkeys("ab", {"obs_size": 1} | TWO_ACTIONS))
    if critic == "local":
        team.learners[1].critic = linear([1.25])
    else:  # it sees its state, and of agent 0: that it is there, its state and its action, one-hot
        team.learners[1].critic = nn.Sequential(
            linear([1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [1, -1, 0, 0, 1]), nn.ReLU(), linear([-1, 1.25, 2])
        )
    obs, yes = torch.ones(1, len(actions), 1), torch.ones(1, len(actions), dtype=torch.bool)
    rollouts = [central.Rollout(obs, own[None, :, None], reward[None], obs, yes, ~yes, yes, ~yes) for own in actions.T]
    with torch.no_grad():
        return team.batch(1, rollouts[1], *team.team_views(rollouts)).advantage


def test_the_central_critic_lessons_update():
    game, actions = central.TwoStepGame, tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    reward = tensor(game.TEAM_REWARD[game.B]).flatten() / 2
    columns = []
    for critic in ("local", "central"):
        advantage = second_agents_advantages(critic, actions, reward)
        columns.append([*advantage, advantage[1::2].mean() - advantage[::2].mean(), advantage.var(correction=0)])
    assert_table_shows(central, *columns)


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


@each(SCRIPTS)
def test_a_lesson_says_to_read_all_that_its_pseudocode_cites(script):
    introduction = (ROOT / f"docs/{script.__name__}.md").read_text().split("\n## ")[0]
    algorithm = Path(script.__file__).read_text().split("# ---- Its parts")[0]
    for name in re.findall(r"`([A-Za-z_.]+)`", section(script, "Pseudocode")):
        outermost = name.partition(".")[0]
        assert re.search(rf"(?m)^(def|class) {outermost}\b", algorithm) or f"`{outermost}" in introduction, name


# ---- The exercise in which the student writes the update ----

BLANKS = {
    ddpg: ["y", "critic_loss", "actor_loss"],
    ppo: ["delta", "carry", "policy_loss", "value_loss"],
    central: ["is_before_own", "policy_loss", "value_loss"],
    cql: ["gap", "critic_loss", "actor_loss", "y"],
}
MISTAKES = {  # those that the answer names: the right text, the wrong one, and the check that fails
    ddpg: [
        ("batch.discount * next_q", "args.gamma * next_q", "termination"),
        ("= -self.critics[0]", "= self.critics[0]", "policy"),
    ],
    ppo: [
        ("next_value * ~rollout.terminated", "next_value", "termination"),
        ("~(rollout.terminated | rollout.truncated)", "~rollout.terminated", "gae"),
    ],
    central: [("< start[:, None]", ">= start[:, None]", "critic-actions")],
    cql: [
        (
            "self.soft_maximum(obs[rows], policies) - q[:, rows]",
            "q[:, rows] - self.soft_maximum(obs[rows], policies)",
            "conservative",
        ),
        ("~batch.terminated[k] * later", "later", "termination"),
        ("alpha * log_prob - score", "alpha * log_prob + score", "policy"),
    ],
}


def exercise_text(script, number):
    return section(script, "Exercises").split("\n### ")[number]


def commands_in(text):
    (block,) = re.findall(r"(?ms)^```sh\n(.*?)^```", text)
    return [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]


def blanked_lines(script):
    """Each line that the exercise's sed changes, as it is in the script and in the student's copy."""
    (*sed, _, _), _ = commands_in(exercise_text(script, 1))  # without > mine.py
    shutil.copy(script.__file__, ".")
    pairs = zip(Path(script.__file__).read_text().splitlines(), run(sed).stdout.splitlines(), strict=True)
    return {whole: blank.strip() for whole, blank in pairs if whole != blank}


@each(BLANKS)
def test_the_first_exercise_blanks_whole_statements(script):
    lines = blanked_lines(script)
    assert list(lines.values()) == [f"{name} = ..." for name in BLANKS[script]]
    for line in lines:
        compile(line.strip(), "mine.py", "exec")
    for right, _, name in MISTAKES[script]:
        assert any(right in line for line in lines) and f"`{name}`" in exercise_text(script, 1)


@pytest.mark.exercises
@pytest.mark.parametrize(("script", "right", "wrong", "name"), [(x, *row) for x in MISTAKES for row in MISTAKES[x]])
def test_the_check_finds_the_mistakes_that_an_answer_names(script, right, wrong, name, capsys):
    helpers.edited(script, (right, wrong))
    status, output = helpers.main(check, ["mine.py", "--only", name], capsys)
    assert status == 1 and re.search(f"FAIL  {name} +expected", output.out), output.out


# ---- The other exercises ----

ANSWERS = {  # by the exercise's number: the range in which its answer's explanation holds
    ddpg: {2: (1.1, 1.7), 3: (-1900, -900)},
    ppo: {2: (0.001635, 0.001645), 3: (0.85, 1)},
    central: {2: (-0.2, 0.2)},
    cql: {2: (-250, -100)},
}
EXERCISES = [pytest.param(x, number, id=f"{x.__name__}-{number}") for x in SCRIPTS for number in ANSWERS[x]]


def exercise(script, number):
    """The script with the exercise's diff applied, the commands, and the answer's text."""
    text, source = exercise_text(script, number), Path(script.__file__).read_text()
    for diff in re.findall(r"(?ms)^```diff\n(.*?)^```", text):
        old, new = ("".join(f"{x[1:]}\n" for x in diff.splitlines() if x[0] != sign) for sign in "+-")
        assert source.count(f"\n{old}") == 1
        source = source.replace(f"\n{old}", f"\n{new}")
    return source, commands_in(text), text.partition("<details>")[2]


@pytest.mark.parametrize(("script", "number"), EXERCISES)
def test_an_exercise_fits_its_script_and_its_answer_is_in_range(script, number):
    changed, _, answer = exercise(script, number)
    compile(changed, "mine.py", "exec")
    low, high = ANSWERS[script][number]
    assert low <= float(re.search(r"\*\*(.*?)\*\*", answer)[1].replace(",", "")) <= high


@pytest.mark.exercises
@pytest.mark.parametrize(("script", "number"), EXERCISES)
def test_an_exercise_gives_its_answer(script, number):
    changed, commands, answer = exercise(script, number)
    Path("mine.py").write_text(changed)
    shutil.copy(script.__file__, ".")
    for words in commands:
        is_check = "reference_rl.check" in words
        done = run([sys.executable, *words[1:]], status=int(is_check))
    if is_check:
        found = float(re.search(r"found (-?\d+\.\d+)", done.stdout)[1])
    elif tag := re.search(r"the last `(\w+/\w+)`", answer):
        found = helpers.logged(result_of(done), tag[1])[-1]
    else:
        found = result_of(done)[re.search(r"`(\w+)` is \*\*", answer)[1]]
    print(f"{script.__name__}, exercise {number}: {found}")
    low, high = ANSWERS[script][number]
    assert low <= found <= high


@pytest.mark.exercises
def test_without_the_conservative_term_q_runs_away_and_the_return_falls():
    record, with_term, without = commands_in(section(cql, "What the conservative term is for"))
    assert with_term[:-1] == without[:-1] and without[-2:] == ["--cql-weight", "0"]
    shutil.copy(cql.__file__, ".")
    run([sys.executable, *record[1:]])
    held, free = (result_of(run([sys.executable, *x[1:]], status=int(x is without))) for x in (with_term, without))
    assert held["q_policy"] == pytest.approx(75, abs=3) and held["eval_return"] == pytest.approx(749, abs=15)
    assert free["q_policy"] > 150 and free["eval_return"] < 0
