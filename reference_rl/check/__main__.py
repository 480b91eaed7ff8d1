"""Tests a changed copy of one of the four scripts, on tiny problems whose right answers are known. Or tests an env.

    python -m reference_rl.check mine.py
    python -m reference_rl.check mine.py --skip time-limit -- --n-step 5
    python -m reference_rl.check --env-id my_env:Homing-v0
    python -m reference_rl.check --list

What follows `--` goes to every run. The exit status is 1 if a check fails, or if no script can use the env.
"""

import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tyro

from reference_rl.check.catalogue import CHECKS, Check
from reference_rl.check.copies import Copy, Crashed, DoesNotApply, Refused
from reference_rl.check.env_ids import BadId
from reference_rl.check.envs import check_env
from reference_rl.command_lines import refuse, split_at_dashes

OTHER_CAUSES = (
    "A correct copy can fail too: if it learns slowly or starts afresh in mid-run (try --patience 4), "
    "or if its change alters the right answer (use --skip)."
)


@dataclass
class Args:
    """Test a changed copy of one of the four scripts, or an env. Flags after -- go to every run of the copy."""

    script: tyro.conf.Positional[Path | None] = None  # your copy, under any name
    skip: tuple[str, ...] = ()  # the names of checks that do not apply to it
    only: tuple[str, ...] = ()  # run just these checks
    seed: int = 1  # of every run
    patience: int = 1  # train this many times as long, for a copy that learns slowly
    env_id: str | None = None  # in place of a copy: an env for one agent or several, named as for a script
    env_kwargs: str = "{}"  # with --env-id: a JSON object for the env's constructor
    list: bool = False  # only print each check's name, the scripts that it is for, and its right answer


def print_checks() -> None:
    for check in CHECKS:
        print(f"{check.name} ({', '.join(family.name for family in check.families)})\n    {check.right_answer}")


def chosen_checks(copy: Copy, only: tuple[str, ...]) -> list[Check]:
    checks = [check for check in CHECKS if copy.family in check.families]
    for name in only:
        if name not in [check.name for check in checks]:
            refuse(f"there is no check {name} for a copy of {copy.family.name}.py")
    return [check for check in checks if check.name in only or not only]


def outcome_of(check: Check, copy: Copy) -> tuple[str, str]:
    """The verdict, and the rest of its line."""
    try:
        finding = check.run(copy)
    except DoesNotApply as reason:
        return "skip", str(reason)
    except (Refused, Crashed) as error:
        return "FAIL", f"the script stopped: {error}"
    except Exception as error:  # in the user's code, most likely, so they need the traceback
        traceback.print_exc()
        return "FAIL", f"the script raised {type(error).__name__}: {error}"
    text = f"expected {finding.expected}; found {finding.found}"
    if finding.passed:
        return "pass", text
    return "FAIL", f"{text}. {finding.control or f'Possible causes: {check.usual_causes}'}"


def run_checks(script: Path, args: Args, flags: list[str], folder: Path) -> bool:
    """Prints a line for each check, and returns whether none failed."""
    copy = Copy(script, flags, args.seed, args.patience, folder)
    checks = chosen_checks(copy, args.only)
    copy.find_spaces()
    spaces = f"{'images' if copy.images else 'vectors'} and {'Discrete' if copy.discrete else 'Box'} actions"
    print(f"{script}: a copy of {copy.family.name}.py, checked with {spaces}", flush=True)

    verdicts: Counter[str] = Counter()
    for check in checks:
        verdict, text = ("skip", "as asked") if check.name in args.skip else outcome_of(check, copy)
        verdicts[verdict] += 1
        print(f"{verdict}  {check.name:<16}  {text}", flush=True)
    if verdicts["FAIL"]:
        print(OTHER_CAUSES)
    print(f"{verdicts['pass']} passed, {verdicts['FAIL']} failed, {verdicts['skip']} skipped")
    return not verdicts["FAIL"]


def check_copy(script: Path, args: Args, flags: list[str]) -> bool:
    if not script.is_file():
        refuse(f"there is no script {script}")
    if args.patience < 1:
        refuse("--patience must be at least 1")
    names = [check.name for check in CHECKS]
    for name in args.skip:
        if name not in names:
            refuse(f"there is no check {name}: the checks are {', '.join(names)}")

    sys.path.insert(0, str(script.resolve().parent))  # for the modules beside it, as when it runs by itself
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return run_checks(script, args, flags, Path(folder))
    except Crashed as crash:
        sys.exit(f"FAIL: {script} does not get through a short run: {crash}")


def main() -> None:
    own_words, flags = split_at_dashes(sys.argv[1:])
    args = tyro.cli(Args, args=own_words, prog="python -m reference_rl.check")
    if args.list:
        return print_checks()
    try:
        if args.script and (args.env_id, args.env_kwargs) == (None, "{}"):
            passed = check_copy(args.script, args, flags)
        elif args.env_id and not flags and args == Args(env_id=args.env_id, env_kwargs=args.env_kwargs):
            passed = check_env(args.env_id, args.env_kwargs)
        else:
            refuse("give either a copy of a script, with its flags, or --env-id, with no flag but --env-kwargs")
    except (Refused, BadId) as refusal:
        refuse(str(refusal))
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
