"""Makes the diffs of docs/recipes anew. Run it from the checkout, with PYTHONPATH=. unless the project is installed.

    python tools/remake_recipes.py           after a script has changed: carries every recipe over, by a three-way merge
    python tools/remake_recipes.py sac.py    makes sac.diff from this copy, which must come from today's script

A merge that conflicts leaves NAME.py in the current folder. Resolve the marked conflicts, and give that file as above.
"""

import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from reference_rl.recipe import RECIPES, SCRIPTS, apply_diff, read_recipes, script_of


def git(*words):
    return subprocess.run(["git", *words], cwd=SCRIPTS, capture_output=True, encoding="utf-8").stdout


def git_on_texts(words, *texts):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(number)) for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8")
        return git(*words, *paths)


def make_diff(script, original, changed):
    """With as few lines of context as leave no doubt where each hunk belongs. The fewer, the longer it applies."""
    for context in range(1, 10):
        output = git_on_texts(["diff", "--no-index", "--no-color", "--patience", f"-U{context}"], original, changed)
        diff = f"--- a/{script}\n+++ b/{script}" + output[output.index("\n@@") :]
        with suppress(ValueError):
            if apply_diff(diff, original) == changed:
                return diff
    sys.exit(f"a change to {script} lies among lines that stand twice in it")


def versions(script):  # newest first
    yield (SCRIPTS / script).read_text(encoding="utf-8")
    for commit in git("log", "--format=%H", "--full-history", "--", script).split():
        yield git("show", f"{commit}:{script}")


def merged(diff, sources):
    """The recipe on the first source. It is applied to the newest that it fits, and the later changes are merged in."""
    current = None
    for base in sources:
        current = current or base
        with suppress(ValueError):
            words = ["merge-file", "--stdout", "-L", "recipe", "-L", "old script", "-L", "script"]
            return git_on_texts(words, apply_diff(diff, base), base, current)
    sys.exit(f"a recipe fits no version of {script_of(diff)}")


def store(name, changed):
    """Returns whether it could."""
    if "\n<<<<<<< " in changed:
        if not Path(f"{name}.py").exists():  # or it may hold work on the conflicts that is half done
            Path(f"{name}.py").write_text(changed, encoding="utf-8")
        print(f"{name}: resolve the conflicts in {name}.py, and give that file")
        return False
    script = re.search(r'\nALGORITHM = "(\w+)"', changed)[1] + ".py"
    diff = make_diff(script, (SCRIPTS / script).read_text(encoding="utf-8"), changed)
    (RECIPES / f"{name}.diff").write_text(diff, encoding="utf-8")
    return True


if __name__ == "__main__":
    copies = {Path(file).stem: Path(file).read_text(encoding="utf-8") for file in sys.argv[1:]}
    copies = copies or {name: merged(diff, versions(script_of(diff))) for name, diff in read_recipes().items()}
    stored = [store(name, changed) for name, changed in copies.items()]
    sys.exit(0 if all(stored) else 1)
