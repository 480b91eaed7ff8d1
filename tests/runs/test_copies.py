"""Each script keeps its size and uses public names. Nothing is shared, so this holds their copies together too."""

import ast
import difflib
import itertools
import re
import tomllib
from pathlib import Path

import pytest

from helpers import ROOT, SCRIPTS, each

CAPS = {"ddpg": 5_900, "ppo_lr_schedule": 5_900, "cql": 6_700, "ppo_central_critic": 7_100}  # never raised
MARK = "\n# ---- Runs"
PPOS = "ppo_central_critic ppo_lr_schedule"
COPIES = {
    f"ddpg cql {PPOS}": "WithPresets Normalizer.as_batch flatten",
    f"ddpg {PPOS}": "Normalizer.__init__ to_float32 make_eval_env",
    "ddpg cql ppo_lr_schedule": "require_fit",
    "ddpg cql": "ActionScale scale_rates soft_update describe_actions",
    "ddpg ppo_lr_schedule": "FlatEnv open_envs make_nth_env keep_infos_apart",
    "cql ppo_central_critic": "describe_obs",
    PPOS: "gae minibatches standardized linear describe_actions Normalizer Categorical.logits "
    + " ".join(
        f"{head}.{method}"
        for head in ("Categorical", "Gaussian")
        for method in ("__init__", "greedy", "sample", "log_prob_and_entropy", "to_env_units")
    ),
}
NOT_TORCHS = {"_add_info", "_replace"}  # a hook of gymnasium's vector envs, and a NamedTuple's method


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


def private_names(text):
    """The attributes, imported modules and names in strings that begin with one underscore."""
    words = set()
    for node in ast.walk(ast.parse(text)):
        for field in ("attr", "module", "name", "value"):
            if isinstance(word := getattr(node, field, None), str) and re.fullmatch(r"[\w.]+", word):
                words.update(word.split("."))
    return {word for word in words if re.match("_[A-Za-z]", word)}


@pytest.mark.parametrize(("script", "cap"), CAPS.items())
def test_a_script_stays_under_its_cap(script, cap):
    """In syntax nodes, which cramming does not lower. What comes in is paid for by what goes."""
    assert sum(isinstance(node, ast.expr | ast.stmt) for node in ast.walk(ast.parse(source(script)))) <= cap


@pytest.mark.parametrize("script", CAPS)
def test_a_script_uses_no_private_name_of_torchs(script):
    assert private_names(source(script)) <= NOT_TORCHS


def test_a_private_name_is_found_in_any_spelling():
    text = "import torch._a; from torch._b import _c; torch._d.e(); import_module('torch._f'); getattr(torch, '_g')"
    assert private_names(text) == {"_a", "_b", "_c", "_d", "_f", "_g"}


def test_the_section_on_runs_is_the_same():
    assert_same({script: source(script).split(MARK)[1] for script in CAPS})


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
