"""Measures reference_rl.check: that the originals and the recipes pass, and how many planted faults it finds.

    python tools/measure_check.py seeds 1 2 3 4 5 6 7 8 9 10
    python tools/measure_check.py faults [ddpg cql ppo_lr_schedule ppo_central_critic]
    python tools/measure_check.py recipes [sac her ...]

Run it with the project installed. A seed takes about two minutes of one core, and a fault up to half a minute.
"""

import importlib
import multiprocessing
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from plant_faults import FAULTS, ROOT, planted
from reference_rl.check.__main__ import chosen_checks, outcome_of
from reference_rl.check.copies import Copy
from reference_rl.recipe import read_recipes


def first_failure(job):
    script, fault, seed = job
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as runs:
        path = Path(folder, "mine.py")
        path.write_text(planted(script, fault) if fault else (ROOT / f"{script}.py").read_text())
        copy = Copy(path, [], seed, 1, Path(runs))  # an original takes the spaces that its family prefers
        for check in chosen_checks(copy, only=()):
            verdict, text = outcome_of(check, copy)
            if verdict != "pass":
                return f"{verdict} {check.name}: {text.partition('. Possible')[0]}"
    return None


def check_recipe(name):
    """Runs the command that docs/recipes.md gives for it, and prints all lines but the passes."""
    row = re.search(rf"(?m)^\| `{name}` \| `(--[^`]*)` \|", (ROOT / "docs/recipes.md").read_text())
    words = row[1].split() if row else []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "reference_rl.recipe", name], cwd=folder, check=True, capture_output=True)
        command = [sys.executable, "-m", "reference_rl.check", f"{name}.py", *words]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    print(re.sub(r"(?m)^pass .*\n", "", done.stdout), flush=True)
    return done.returncode == 0


def main():
    match sys.argv[1:]:
        case ["seeds", *seeds]:
            jobs = [(script, None, int(seed)) for seed in seeds for script in FAULTS]
        case ["faults", *scripts]:
            jobs = [(script, fault, 1) for script in scripts or FAULTS for fault in FAULTS[script]]
        case ["recipes", *names]:
            passed = [check_recipe(name) for name in names or read_recipes()]
            print(f"{sum(passed)} of {len(passed)} recipes pass")
            return
        case _:
            sys.exit(__doc__)
    importlib.import_module("torch._dynamo")  # slow, and each job is forked from here
    failures = 0
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for (script, fault, seed), failure in zip(jobs, pool.imap(first_failure, jobs), strict=True):
            failures += bool(failure)
            print(f"{script}, {fault or f'seed {seed}'}: {failure or 'all checks pass'}", flush=True)
    print(f"{failures} of {len(jobs)} fail a check")


if __name__ == "__main__":
    main()
