"""Runs the docs: every Python block, every command that is not marked as long, and every diff."""

import importlib.util
import json
import re
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic
import ppo_lr_schedule
from helpers import ROOT, SCRIPTS, SHARED_DATA, close, each, logged, probe, run, small, train, train_companion

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BY_FILE = {f"{script.__name__}.py": script for script in SCRIPTS}
BUDGETS = {  # a flag given twice takes its last value
    ddpg: "--total-timesteps 80 --no-as-test",
    cql: "--stop-iters 1 --updates-per-iter 2 --random-steps 300 --no-as-test",
    ppo_central_critic: "--stop-iters 1 --no-as-test",
    ppo_lr_schedule: "--stop-iters 1 --no-as-test",
}


def blocks(page, language=r"\w+"):
    return re.findall(rf"(?ms)^```({language})\n(.*?)^```", Path(page).read_text())


def write_d3rlpy_dump():
    with h5py.File("dump.h5", "w") as file:
        file["num_episodes"] = 2
        for i in range(2):
            columns = {"observations": np.ones((3, 2)), "actions": np.ones((3, 1)), "rewards": np.ones((3, 1))}
            file.update({f"{name}_{i}": x for name, x in (columns | {"terminated": bool(i)}).items()})


def run_line(line, is_long, capsys):
    words = shlex.split(line, comments=True)
    if is_long:  # its flags must still exist
        if words[1:2] == ["benchmarks/sweep.py"]:
            words = ["python", words[2], *(words[words.index("--") + 1 :] if "--" in words else [])]
        if words[1:2] and words[1] in BY_FILE:
            assert helpers.main(BY_FILE[words[1]], [*words[2:], "--gamma", "2"], capsys)[1].err.count("--gamma must be")
    elif words[1].startswith("minimal/"):  # test_minimal.py runs these
        assert len(words) == 2 and (ROOT / words[1]).exists()
    else:
        script = BY_FILE[words[1]]
        status, output = helpers.main(script, [*words[2:], *BUDGETS[script].split(), "--eval-episodes", "1"], capsys)
        assert status == 0 and json.loads(output.out.splitlines()[-1]), output.err


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, capsys):
    write_d3rlpy_dump()
    names = {}
    for language, text in blocks(page, "sh|python"):
        if module := re.match(r"# (\w+\.py)\n", text):
            Path(module[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(text, names)
        else:
            for line in text.splitlines():
                run_line(line, "# long" in line or text.startswith("# long"), capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_cited_tests_exist(page):
    text, tests = page.read_text(), "".join(x.read_text() for x in (ROOT / "tests").glob("test_*.py"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.sub("[.:]", "", target.read_text()) if anchor else ""  # an anchor drops these marks
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", headings), anchor
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text))


@each(SCRIPTS)
def test_the_readme_counts_lines_rightly(script):
    lines = [Path(x.__file__).read_text().count("\n") for x in (helpers.COMPANION[script], script)]
    assert re.search(
        rf"minimal/{script.__name__}.py.*\| {lines[0]} \| {lines[1]:,} \|", (ROOT / "README.md").read_text()
    )


@pytest.mark.parametrize("real", [False, True])
def test_the_d3rlpy_recipe(real):
    if real and not SHARED_DATA.exists():
        pytest.skip("needs the sample datasets")
    shutil.copy(SHARED_DATA / "d3rlpy/d3rlpy_v2_pendulum.h5", "dump.h5") if real else write_d3rlpy_dump()
    exec(next(text for _, text in blocks(ROOT / "docs/cql.md", "python") if "dump.h5" in text), {})
    summary = cql.train(cql.Args(dataset="dump.npz", inspect=True))
    close(list(summary.values()), [2388, 12, -1288.41] if real else [5, 2, 3], 0.006)


@pytest.mark.slow
@each(SCRIPTS)
def test_an_exported_policy_acts_as_the_agent_does(script):
    agent = script.load(train(script, **probe(script, "Offset"))["run_dir"])
    recipe = next(text for _, text in blocks(ROOT / "docs/running.md", "python") if "torch.export" in text)
    call = "policy(obs)"
    if script is ppo_central_critic:
        recipe = recipe.replace("(example,)", "({'solo': example},)").replace("(batch,)", "({'solo': batch},)")
        call = "policy({'solo': obs})['solo']"
    exec(recipe, {"agent": agent, "obs": np.zeros((5, 1), np.float32)})
    policy = torch.export.load("policy.pt2").module()
    actions = eval(call, {"policy": policy, "obs": torch.tensor([[999.0], [1001.0]])})
    close(actions, helpers.predict(script, agent, [[999], [1001]]))


def changed(name):
    """A copy of the file that one of the docs' diffs is for, with that diff applied."""
    pages = "".join(page.read_text() for page in PAGES)
    diff = re.search(rf"(?ms)`git apply {name}\.diff`.*?^```diff\n(.*?)^```", pages)[1]
    path = Path(re.match(r"--- a/(\S+)", diff)[1])
    path.parent.mkdir(exist_ok=True)
    shutil.copy(ROOT / path, path)
    run(["git", "apply"], input=diff)
    return helpers.module_at(path)


def test_td3():
    settings = {"gamma": 0.5, "tau": 0.4, "critic_lr": 1e-2, **probe(ddpg, end="truncated")}
    agent, zeros = train_companion(ddpg, 6, changed("td3"), **settings), torch.zeros(4, 1)
    close([critic(zeros, zeros).mean().item() for critic in (agent.critic, agent.twin)], 2, 0.1)
    agent.target_twin.net[-1].bias.data -= 100  # the smaller twin must set the target, and stay there
    half = torch.full((4,), 0.5)
    for _ in range(10):
        q = agent.update((zeros + 0.5, zeros, torch.ones(4), zeros + 0.5, half, half > 0), update_actor=False)
    assert q < 1.5 and agent.target_twin(zeros, zeros).mean() < -97


def test_sac():
    settings = {"actor_lr": 3e-2, "critic_lr": 1e-2, **probe(ddpg, "Target", action="box", best=0.5)}
    agent = train_companion(ddpg, 15, changed("sac"), **settings)
    close(agent.act(torch.tensor([0.5])), 0.5, 0.1)
    close(-agent.sample(torch.zeros(2000, 1))[1].mean(), -1, 0.5)  # the entropy's target


def write_chain():
    """Episodes that pay 1, 10 and 100, of which the last is halved by a negative action."""
    obs, actions = np.tile([0.0, 1, 2], 100), np.random.default_rng(0).choice([-0.5, 0.5], 300)
    rewards = 10**obs / np.where((obs == 2) & (actions < 0), 2, 1)
    np.savez(
        "data.npz", observations=obs, actions=actions, rewards=rewards, next_observations=obs + 1, terminals=obs == 2
    )
    return {"dataset": "data.npz", "gamma": 0.5, **probe(cql)}


def test_cal_ql():
    # Q starts far below the returns. They then stand in for it in the soft maximum, which widens the gap by their mean.
    for module in (None, changed("calql")):
        train_companion(cql, 3, module, critic_lr=0.0, cql_temperature=0.01, **write_chain())
    plain, floored = (logged({"run_dir": x}, "losses/cql_gap")[-1] for x in sorted(Path("runs").iterdir()))
    assert floored > plain + 0.3


def test_iql():
    agent = train_companion(cql, 10, changed("iql"), tau=0.2, actor_lr=1e-2, critic_lr=1e-2, **write_chain())
    last = agent.normalize(torch.tensor([[2.0]]))
    close(100 * agent.value(last), 0.7 * 100 + 0.3 * 50, 3)  # the expectile of two outcomes, each as likely
    close(agent.actor(last)[0].tanh(), 0.5, 0.1)


@pytest.mark.parametrize("where", ["obs", "info"])
def test_action_masks(where, capsys):
    settings = {"env_id": "probe_envs:Masked", "env_kwargs": json.dumps({"where": where}), "eval_episodes": 10}
    masked = changed("full-masks")  # the envs assert that each action is legal, in evaluation too
    frozen = masked.train(masked.Args(**small(ppo_central_critic, learning_rate=0.0, **settings)))
    close(logged(frozen, "losses/approx_kl"), 0, 1e-9)
    assert 0.69 < logged(frozen, "losses/entropy").max() <= np.log(2) + 1e-6
    assert masked.train(masked.Args(**small(ppo_central_critic, 6, **settings)))["eval_return"] == 2
    train_companion(ppo_central_critic, 6, changed("team-masks"), **settings)
    assert capsys.readouterr().out.endswith("return 2.00\n")
    train_companion(
        ppo_lr_schedule, 6, changed("masks"), **settings | probe(ppo_lr_schedule, "MaskedAlone", where=where)
    )
    assert capsys.readouterr().out.endswith("return 1.00\n")


@pytest.mark.parametrize(("rate", "change"), [(1e-6, 1.5), (0.3, 1 / 1.5)])
def test_kl_adaptive_rate(rate, change):
    train_companion(ppo_lr_schedule, 2, changed("adaptive"), learning_rate=rate, lr_const_iters=0, lr_exp_decay=0.9)
    close(logged({"run_dir": next(Path("runs").iterdir())}, "charts/learning_rate") / rate, [1, 0.9 * change])
