"""Installs the project outside the checkout. The venv borrows this one's packages, so nothing large is fetched."""

import ast
import json
import shutil
import site
import sys
from pathlib import Path

import pytest

from helpers import ENVIRONMENT, ROOT, SCRIPTS, each, flags, run, small

CLEAN = ENVIRONMENT | {"PYTHONPATH": ""}


@pytest.mark.slow
def test_the_scripts_install_from_git_as_commands_and_modules(tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    for path in [
        *ROOT.glob("*.py"),
        *(ROOT / x for x in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")),
    ]:
        shutil.copy(path, copy)
    shutil.copytree(ROOT / "reference_rl", copy / "reference_rl")
    shutil.copytree(ROOT / "docs/recipes", copy / "docs/recipes")
    run([sys.executable, "-m", "venv", "--without-pip", "venv"])
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run(["git", *words.split()], cwd=copy)
    run([sys.executable, "-m", "pip", "--python", "venv", "install", "--no-deps", f"git+{copy.as_uri()}"], env=CLEAN)
    shutil.rmtree(copy)
    (packages,) = Path("venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    (metadata,) = packages.glob("reference_rl-*/METADATA")
    assert all(f"Requires-Dist: {x}\n" in metadata.read_text() for x in (ROOT / "requirements.txt").read_text().split())
    for name in (script.__name__ for script in SCRIPTS):
        assert (packages / f"{name}.py").exists() and f"from {name} import main" in Path("venv/bin", name).read_text()
    assert json.loads(run(["venv/bin/ddpg", *flags(small(SCRIPTS[0], 1))], env=CLEAN).stdout)["steps"] == 40

    Path("log.csv").write_text("obs,action,reward,terminated\n0,0.5,1,0\n1,-0.5,2,1\n")
    assert json.loads(run(["venv/bin/cql", "--dataset", "log.csv", "--inspect"], env=CLEAN).stdout)["mean_return"] == 3
    shutil.copytree(ROOT / "tests/fixtures/format-1/ddpg", "old")
    assert "migrated from format 1" in run(["venv/bin/python", "-m", "reference_rl.migrate", "old"], env=CLEAN).stdout
    installed = {path.relative_to(packages) for path in (packages / "reference_rl").rglob("*.py")}
    assert installed == {path.relative_to(ROOT) for path in (ROOT / "reference_rl").rglob("*.py")}
    assert "reference_rl.sweep" in run(["venv/bin/python", "-m", "reference_rl.sweep", "--help"], env=CLEAN).stdout
    run(["venv/bin/python", "-m", "reference_rl.recipe", "sac"], env=CLEAN)
    assert "Train SAC" in Path("sac.py").read_text()


@each(SCRIPTS)
def test_a_script_imports_only_its_requirements(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    modules = [x.module for x in nodes if isinstance(x, ast.ImportFrom)]
    modules += [name.name for x in nodes if isinstance(x, ast.Import) for name in x.names]
    required = {x.split(">=")[0] for x in (ROOT / "requirements.txt").read_text().split()}
    assert {x.split(".")[0] for x in modules} <= required | sys.stdlib_module_names
