"""Runs the docs: every Python block, and every command that is no exercise and has no <!-- not run --> before it."""

import importlib.util
import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic
import ppo_lr_schedule
from helpers import ROOT, SCRIPTS, close, each, probe, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SIDE_PAGES = [ROOT / "benchmarks/README.md", ROOT / "tests/README.md"]
BY_FILE = {f"{script.__name__}.py": script for script in SCRIPTS}
BUDGETS = {  # a flag given twice takes its last value
    ddpg: "--total-timesteps 80 --no-as-test",
    cql: "--stop-iters 1 --updates-per-iter 2 --random-steps 300 --no-as-test",
    ppo_central_critic: "--stop-iters 1 --no-as-test",
    ppo_lr_schedule: "--stop-iters 1 --no-as-test",
}


def blocks(page, language=r"\w+"):
    return re.findall(rf"(?ms)^```({language})\n(.*?)^```", Path(page).read_text())


def blocks_not_run(page):
    text = page.read_text()
    marked = re.findall(r"(?ms)^<!-- not run -->\n```sh\n(.*?)^```", text)
    exercises = text.partition("\n## Exercises\n")[2].split("\n## ")[0]  # test_lessons.py runs them
    return marked + re.findall(r"(?ms)^```sh\n(.*?)^```", exercises)


def assert_flags_exist(line, capsys):
    words = shlex.split(line.split("&& ")[-1], comments=True)
    if words[1:3] == ["-m", "reference_rl.sweep"]:
        words = ["python", words[3], *(words[words.index("--") + 1 :] if "--" in words else [])]
    if words[:1] == ["python"] and words[1] in BY_FILE:
        assert "--gamma must" in helpers.main(BY_FILE[words[1]], [*words[2:], "--gamma", "2"], capsys)[1].err, line


def run_briefly(line, capsys):
    words = shlex.split(line, comments=True)
    script = BY_FILE[words[1]]
    status, output = helpers.main(script, [*words[2:], *BUDGETS[script].split(), "--eval-episodes", "1"], capsys)
    assert status == 0 and json.loads(output.out.splitlines()[-1]), output.err


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, capsys):
    names = {}
    for language, text in blocks(page, "sh|python"):
        if module := re.match(r"# (\w+\.py)\n", text):
            Path(module[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(text, names)
        else:
            for line in text.splitlines():
                (assert_flags_exist if text in blocks_not_run(page) else run_briefly)(line, capsys)


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text().split()) for page in PAGES}
    assert sum(words.values()) <= 18_000 and words["results.md"] <= 2_000, words


@pytest.mark.parametrize("page", PAGES + SIDE_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_cited_tests_exist(page):
    text, tests = page.read_text(), "".join(x.read_text() for x in (ROOT / "tests").rglob("test_*.py"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.sub("[.:]", "", target.read_text()) if anchor else ""  # an anchor drops these marks
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", headings), anchor
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text))


@each(SCRIPTS)
def test_the_readme_counts_lines_rightly(script):
    lines = Path(script.__file__).read_text().splitlines()
    shown = re.search(rf"{script.__name__}.py.*\| (\d+) of ([\d,]+) \|", (ROOT / "README.md").read_text())
    counts = [int(number.replace(",", "")) for number in shown.groups()]
    assert counts == pytest.approx([lines.index("# ---- Its parts ----"), len(lines)], rel=0.05)


def test_the_adapter_for_a_gymnasium_env_of_several_agents():
    page = blocks(ROOT / "docs/envs.md", "python")
    Path("gym_team.py").write_text(next(text for _, text in page if text.startswith("# gym_team.py")))
    result = train(ppo_central_critic, 5, env_id="gym_team:GymTeam", env_kwargs={"id": "probe_envs:Foraging-v0"})
    assert result["agent_returns"] == {"0": 1, "1": 2}


@pytest.mark.slow
@each(SCRIPTS)
def test_an_exported_policy_acts_as_the_agent_does(script):
    settings = probe(script, "Offset") | ({"share_parameters": True} if script is ppo_central_critic else {})
    agent, obs = script.load(train(script, **settings)["run_dir"]), np.float32([[999], [1001]])
    recipe = "".join(text for _, text in blocks(ROOT / "docs/running.md", "python") if ".export" in text)
    if script is ppo_central_critic:
        recipe = recipe.replace("(example,)", "({'solo': example},)").replace("(batch,)", "({'solo': batch},)")
    exec(recipe, names := {"agent": agent, "obs": np.zeros((5, 1), np.float32)})
    policy, expected = names["policy"], helpers.predict(script, agent, obs)
    rows = torch.from_numpy(obs)
    close(policy({"solo": rows})["solo"] if script is ppo_central_critic else policy(rows), expected)
    session = onnxruntime.InferenceSession("policy.onnx")
    close(session.run(None, {session.get_inputs()[0].name: obs})[0], expected)
