"""Runs a user's copy of a script, through its public interface alone."""

import dataclasses
import importlib.util
import inspect
import io
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from reference_rl.check import probes
from reference_rl.check.families import FAMILIES, TEAM_PPO
from reference_rl.command_lines import error_in, values_by_flag

QUICK_NETWORKS = {"hidden_sizes": (32, 32), "critic_sizes": None, "compile": False}
UNDISTURBED = {  # whatever the copy's defaults are, a run starts afresh, ends at its budget, and stays on this CPU
    "resume": None,
    "init_from": None,
    "eval_only": False,
    "stop_reward": None,
    "as_test": False,
    "max_episode_steps": None,
    "eval_sampled": False,
    "capture_video": False,
    "track": False,
    "cuda": False,
}


class Refused(Exception):
    """The script ended with exit status 2, for bad input."""


class Crashed(Exception):
    """The script ended with another status than 0 or 2."""


class DoesNotApply(Exception):
    """A check makes no sense for this copy."""


class FirstStep(BaseException):
    """Ends an evaluation at its first step. Like KeyboardInterrupt, it passes a script's `except Exception`."""


class Copy:
    def __init__(self, script: Path, flags: list[str], seed: int, patience: int, folder: Path) -> None:
        self.flags, self.seed, self.patience, self.folder = flags, seed, patience, folder
        self.script = folder / script.name  # a snapshot, so that the user may go on editing
        self.script.write_bytes(script.read_bytes())
        self.code = compile(self.script.read_bytes(), script, "exec")  # a traceback names the user's file
        self.run_numbers = itertools.count()

        module = self.fresh_module()
        for name in ("Args", "train", "load", "main", "ALGORITHM"):
            if not hasattr(module, name):
                raise Refused(f"{script} has no {name}: give a copy of one of the four scripts")
        self.fields = {field.name for field in dataclasses.fields(module.Args)}
        families = {family.name: family for family in FAMILIES}
        if module.ALGORITHM not in families:
            raise Refused(f"ALGORITHM in {script} must name the script that it comes from: {', '.join(families)}")
        self.family = families[module.ALGORITHM]
        self.discrete, self.images = self.family.prefers_discrete, False  # the probes' spaces

        own = {"run_dir", "stop_timesteps", *self.fixed_settings(self.probe("Probe"), rounds=1)}
        for flag in values_by_flag(flags):
            if flag.removeprefix("no-").replace("-", "_") in own:
                raise Refused(f"the check sets --{flag} itself: leave it out after --")

    def fresh_module(self) -> ModuleType:
        """Each run gets its own, so that none inherits the globals of another."""
        module = ModuleType("checked_copy")
        module.__file__ = str(self.script)
        module.__spec__ = importlib.util.spec_from_file_location(module.__name__, self.script)
        sys.modules[module.__name__] = module  # dataclasses look there
        with quiet():
            exec(self.code, vars(module))
        return module

    def find_spaces(self) -> None:
        """Settles on the first kinds of observation and action that the copy does not refuse."""
        refusals = []
        for images, discrete in itertools.product((False, True), (self.discrete, not self.discrete)):
            self.images, self.discrete = images, discrete
            try:
                self.train(self.probe("Steer"), rounds=4)
                return
            except Refused as refusal:
                refusals.append(str(refusal))
        reasons = "; ".join(dict.fromkeys(refusals))
        raise Refused(f"the copy refuses every probe (vectors or images, Box or Discrete actions): {reasons}")

    # ---- Settings ----

    def probe(self, name: str, **kwargs: Any) -> dict[str, Any]:
        """The settings that name a single-agent probe, in spaces that the copy takes."""
        kwargs = {"probe": name, "discrete": self.discrete, "images": self.images} | kwargs
        if self.family is TEAM_PPO:
            return self.team_probe("Solo", name="AdaptedProbe", **kwargs)
        return {"env_id": "reference_rl.check.probes:AdaptedProbe-v0", "env_kwargs": json.dumps(kwargs)}

    def team_probe(self, kind: str, **kwargs: Any) -> dict[str, Any]:
        if kind != "Solo" and (self.images or not self.discrete):
            raise DoesNotApply("the copy refuses this probe's spaces: vectors, and Discrete actions")
        return {"env_id": f"reference_rl.check.probes:{kind}", "env_kwargs": json.dumps(kwargs)}

    def fixed_settings(self, settings: dict[str, Any], rounds: int) -> dict[str, Any]:
        family = self.family
        budget = {
            family.budget_flag: rounds * family.budget_per_round,
            "eval_every": rounds * family.eval_every_per_round,  # once, at the end
        }
        return UNDISTURBED | family.fixed | budget | {"seed": self.seed, "gamma": 0.8, "eval_episodes": 1} | settings

    def as_words(self, settings: dict[str, Any]) -> list[str]:
        """As flags, without those that the copy has dropped."""
        words = []
        for name, value in settings.items():
            flag = name.replace("_", "-")
            if name not in self.fields:
                continue
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif isinstance(value, tuple):
                words += [f"--{flag}", *map(str, value)]
            else:
                words += [f"--{flag}", str(value)]
        return words

    def new_run_dir(self) -> str:
        return str(self.folder / f"run-{next(self.run_numbers)}")

    def command(
        self, env: dict[str, Any], rounds: int | None = None, tuning: dict[str, Any] | None = None, **needed: Any
    ) -> list[str]:
        """The flags of a new run. The last use of a flag counts: so the user's win over tuning, and not over needs."""
        missing = sorted(needed.keys() - self.fields)
        if missing:
            raise DoesNotApply(f"the copy has no --{missing[0].replace('_', '-')}")
        first = QUICK_NETWORKS | self.family.tuning | (tuning or {})
        last = self.fixed_settings(env | needed, rounds or self.family.rounds * self.patience)
        return [*self.as_words(first), *self.flags, *self.as_words(last), "--run-dir", self.new_run_dir()]

    # ---- Runs ----

    def train(
        self, env: dict[str, Any], rounds: int | None = None, tuning: dict[str, Any] | None = None, **needed: Any
    ) -> dict[str, Any]:
        """Returns the run's result. Without `rounds`, it is long enough to learn a probe."""
        return self.run_here(self.command(env, rounds, tuning, **needed), self.fresh_module())

    def run_here(self, words: list[str], module: ModuleType) -> dict[str, Any]:
        """The command line, in this process, which has already paid for importing torch."""
        status: Any = 0
        with quiet() as (stdout, stderr), mock.patch.object(sys, "argv", [str(self.script), *words]):
            try:
                module.main()
            except SystemExit as stop:
                status = stop.code or 0
        if status in (129, 130, 143):  # the script has caught a signal that was meant for the check
            sys.exit(status)
        return result_in(status, stdout.getvalue(), stderr.getvalue())

    def run_apart(self, words: list[str]) -> dict[str, Any]:
        """The command line in a new process, which shares no state with this one, and hashes texts otherwise."""
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random", "PYTHONIOENCODING": "utf-8"}
        command = [sys.executable, str(self.script), *words]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, encoding="utf-8", errors="replace"
        )
        return result_in(done.returncode, done.stdout, done.stderr)

    def evaluate(self, result: dict[str, Any]) -> dict[str, Any]:
        return self.run_here(["--resume", result["run_dir"], "--eval-only"], self.fresh_module())

    def load(self, result: dict[str, Any]) -> Any:
        with quiet():
            return self.fresh_module().load(result["run_dir"])

    def first_obs(self, result: dict[str, Any]) -> Any:
        """An episode's first observation, in the form that the agent takes: a copy may add to it, as it does a mask.

        So an evaluation is watched up to the probe's first step. The last call of `predict` has chosen that action.
        """
        module = self.fresh_module()
        with quiet():
            agent_class = type(module.load(result["run_dir"]))
        watcher = mock.patch.object(agent_class, "predict", autospec=True, side_effect=agent_class.predict)
        with watcher as predict, ExitStack() as patches, suppress(FirstStep):
            for _, env_class in inspect.getmembers(probes, inspect.isclass):
                if "step" in vars(env_class):
                    patches.enter_context(mock.patch.object(env_class, "step", side_effect=FirstStep))
            self.run_here(["--resume", result["run_dir"], "--eval-only"], module)
        if not predict.called:
            raise Crashed("its evaluation never calls the agent's predict")
        return predict.call_args.args[1]  # after self


class Output(io.StringIO):
    encoding = "utf-8"  # or tyro draws no box around its message, and error_in looks for one


@contextmanager
def quiet() -> Iterator[tuple[Output, Output]]:
    with redirect_stdout(Output()) as stdout, redirect_stderr(Output()) as stderr:
        yield stdout, stderr


def result_in(status: Any, stdout: str, stderr: str) -> dict[str, Any]:
    if status == 2:
        raise Refused(error_in(stdout + stderr))
    if status != 0:
        raise Crashed(f"exit status {status}: {error_in(stdout + stderr)}")
    return json.loads(stdout.splitlines()[-1])
