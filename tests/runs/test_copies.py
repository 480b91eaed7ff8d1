"""Nothing is shared between the scripts, so this holds their copies together."""

import ast
import difflib
import itertools
import re
import tomllib
from pathlib import Path

import pytest

from helpers import ROOT, SCRIPTS, each

MARK = "# ---- Settings, devices and seeds"
PPOS = "ppo_central_critic ppo_lr_schedule"
COPIES = {
    "ddpg cql ppo_central_critic ppo_lr_schedule": "WithPresets Normalizer.observe Normalizer.forward "
    "Normalizer.as_batch fade_rates import_env_module one_number describe_obs Flattener filmed open_eval_env",
    "ddpg cql ppo_lr_schedule": "gym_make refuse_old_api checked_first_step FlatEnv flattened require_fit",
    "ddpg ppo_central_critic ppo_lr_schedule": "main",
    "ddpg cql": "ActionScale fingerprint",
    "ddpg ppo_lr_schedule": "open_envs make_nth_env keep_info_apart",
    PPOS: "gae clip_gradient minibatches standardized explained_variance hidden_layers linear mean_metrics "
    "plan_iterations warn_if_greedy_is_stuck describe_actions Categorical.logits "
    + " ".join(
        f"{head}.{method}"
        for head in ("Categorical", "Gaussian")
        for method in ("__init__", "greedy", "sample", "log_prob_and_entropy", "to_env_units")
    ),
}


def source(script):
    return (ROOT / f"{script}.py").read_text()


def definition(script, name):
    node = ast.parse(source(script))
    for part in name.split("."):
        node = next(x for x in node.body if getattr(x, "name", None) == part)
    return "\n".join(source(script).splitlines()[node.lineno - 1 - len(node.decorator_list) : node.end_lineno])


def assert_same(texts):
    for (name_a, a), (name_b, b) in itertools.pairwise(texts.items()):
        difference = "\n".join(difflib.unified_diff(a.splitlines(), b.splitlines(), name_a, name_b, lineterm=""))
        if difference:
            pytest.fail(difference, pytrace=False)


def test_the_plumbing_is_the_same():
    assert_same({x.__name__: source(x.__name__).split(MARK)[1].split("def main(")[0] for x in SCRIPTS})


def test_the_common_flags_are_the_same():
    texts = {x.__name__: re.search(r"(?s)    eval_episodes:.*?\n\n", source(x.__name__))[0] for x in SCRIPTS}
    assert_same({name: text.replace(f'"{name}"', "") for name, text in texts.items()})


@pytest.mark.parametrize(("scripts", "name"), [(x, name) for x, names in COPIES.items() for name in names.split()])
def test_copied_parts_are_the_same(scripts, name):
    assert_same({script: definition(script, name) for script in scripts.split()})


@each(SCRIPTS)
def test_the_inline_dependencies_are_the_requirements(script):
    block = re.search(r"(?s)# /// script\n(.*?)# ///", Path(script.__file__).read_text())[1]
    inline = tomllib.loads(re.sub(r"(?m)^# ", "", block))
    assert inline["dependencies"] == (ROOT / "requirements.txt").read_text().split()
