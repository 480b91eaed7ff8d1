"""Plants classic faults in a copy of each script, one at a time, and checks that the quick tests catch every one.

    python tools/plant_faults.py [ddpg cql ppo_lr_schedule ppo_central_critic]

The tests that caught one must then pass on the script as it is. Tests that compare one file with another
do not take part, since both could be wrong together.
"""

import contextlib
import importlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SLOW_IMPORTS = ("torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro", "hypothesis", "reference_rl.datasets")
TARGETS = {  # a fault: the text to find, and what takes its place
    "tau the wrong way round": ("slow.lerp_(fast, tau)", "slow.lerp_(fast, 1 - tau)"),
}
PPO = {
    "GAE across a reset": ("~(rollout.terminated | rollout.truncated)", "~rollout.terminated"),
    "a time limit as a termination": (
        "next_value * ~rollout.terminated",
        "next_value * ~(rollout.terminated | rollout.truncated)",
    ),
    "GAE without lambda": ("carry = gamma * gae_lambda", "carry = gamma"),
    "max for min in the clip": ("-torch.min(ratio", "-torch.max(ratio"),
    "the ratio upside down": ("log_prob - batch.log_prob", "batch.log_prob - log_prob"),
    "entropy as a penalty": ("loss - args.ent_coef", "loss + args.ent_coef"),
    "no clip on the gradient": ("self.parameters(), args.max_grad_norm)", "self.parameters(), math.inf)"),
    "the clipped action stored": (
        "mean + self.log_std.exp() * torch.randn_like(mean)",
        "(mean + self.log_std.exp() * torch.randn_like(mean)).clamp(-1, 1)",
    ),
}
RESET_FIRST = """if (terminated | truncated).any():
            env_obs, _ = envs.reset(options={"reset_mask": terminated | truncated})
        """
FAULTS = {
    "ddpg": TARGETS
    | {
        "n-step returns across an episode's end": ('["continues"].take(last)', '["continues"].take(last) | True'),
        "one discount for n steps": ("torch.where(goes_on, args.gamma * discount, discount)", "discount"),
        "bootstrapping past a termination": ('discount * ~data["terminated"].take(last)', "discount"),
        "the reward left in the env's unit": ("batch.reward / unit", "batch.reward"),
        "no target critic": ("for critic in self.target_critics]", "for critic in self.critics]"),
        "no target actor": ("self.target_actor(next_obs)", "self.actor(next_obs)"),
        "a lost detach": ("with torch.no_grad():\n            smoothing", "if True:\n            smoothing"),
        "max for min": ("next_q.amin(", "next_q.amax("),
        "an actor that minimises Q": ("= -self.critics[0]", "= self.critics[0]"),
        "importance weights left out": ("(batch.weight * (y - q).square())", "(y - q).square()"),
        "a time limit as a termination": ("[rows] = terminated", "[rows] = terminated | truncated"),
        "the next episode's observation stored": ("buffer.add(", RESET_FIRST + "buffer.add("),
        "the unclipped action stored": (" + noise).clamp(-1, 1)", " + noise)"),
    },
    "cql": TARGETS
    | {
        "returns across an episode's end": ("args.peng_lambda * batch.continues[k]", "args.peng_lambda"),
        "bootstrapping past a termination": ("args.gamma * ~batch.terminated[k]", "args.gamma"),
        "the reward left in the env's unit": ("batch.terminated) / self.reward_unit", "batch.terminated)"),
        "no target critics": ("self.target_critic(next_obs, next_action)", "self.critic(next_obs, next_action)"),
        "the actor cut off from Q": ("= self.critic(obs, action).amin(", "= self.critic(obs, action.detach()).amin("),
        "max for min in the target": ("next_action).amin(", "next_action).amax("),
        "max for min in the actor's loss": ("= self.critic(obs, action).amin(", "= self.critic(obs, action).amax("),
        "the density left out of the soft maximum": ("temperature - log_density\n", "temperature\n"),
        "proposals scored at the next observation": ("soft_maximum(obs[rows]", "soft_maximum(next_obs[0, rows]"),
        "Q on the data not pushed up": ("- q[:, rows])", "- q[:, rows].detach())"),
        "no correction for the tanh": ("log_normal - log_slope", "log_normal"),
        "alpha moved the wrong way": ("(self.target_entropy - entropy)", "(entropy - self.target_entropy)"),
        "cloning that shuns the data": ("score + bc_weight", "score - bc_weight"),
        "a time limit as a termination": (
            '"terminated": terminated != 0,',
            '"terminated": (terminated != 0) | (truncated != 0),',
        ),
    },
    "ppo_lr_schedule": PPO
    | {
        "the scheduler stepped for each minibatch": (
            "schedule.step()\n        iteration",
            "[schedule.step() for _ in range(args.num_minibatches)]\n        iteration",
        ),
        "the next episode's observation stored": (
            'obs, _ = envs.reset(options={"reset_mask": ended})',
            'obs[:], _ = envs.reset(options={"reset_mask": ended})',
        ),
        "advantages as the critic's target": ("returns = value + advantage", "returns = advantage"),
        "statistics moved before the epochs": (
            "obs = self.normalize(raw_obs)",
            "self.normalize.observe(raw_obs)\n        obs = self.normalize(raw_obs)",
        ),
        "the value clipped in the new units": ("value=critic_output,", "value=self.return_stats(value, math.inf),"),
    },
    "ppo_central_critic": PPO
    | {
        "a critic that sees its own agent's action": ("< start[:, None]", ">= 0 * start[:, None]"),
        "a critic that sees no actions": ("* self.args.critic_actions", "* 0"),
        "sampled next actions where played ones exist": (
            "next_value[:-1], value[1:])",
            "next_value[:-1], next_value[:-1])",
        ),
        "the next episode's value at a time limit": ("next_value[:-1], value[1:])", "value[1:], value[1:])"),
        "absent agents trained on": (
            "rows = as_rows(rollout)",
            "rollout = rollout._replace(acted=rollout.acted | True)\n        rows = as_rows(rollout)",
        ),
    },
}


def planted(script, fault):
    source, (old, new) = (ROOT / f"{script}.py").read_text(), FAULTS[script][fault]
    assert source.count(old) == 1, f"{script}.py no longer has exactly one place for: {fault}"
    return source.replace(old, new)


def first_failure(script, source, selection):
    """Runs the selected tests with this source as the script. Returns the first to fail, if any."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        Path(folder, f"{script}.py").write_text(source)
        sys.path.insert(0, folder)
        importlib.import_module(script)  # before pytest puts the project first on the path
        options = ["-qx", "--tb=no", "--assert=plain", "-o", "addopts=", "-p", "no:cacheprovider"]
        status = pytest.main([*selection, *options, f"--basetemp={folder}/runs"])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output.getvalue()
    return re.search(r"(?m)^FAILED (.*?)( - .*)?$", output.getvalue())[1] if status else None


def quick_tests(script):
    names = ["updates", script, *(["schedules"] if script == "ppo_lr_schedule" else []), "probes"]
    others = " or ".join(name for name in FAULTS if name != script)
    return [*(f"tests/algorithms/test_{name}.py" for name in names), "-m", "not slow", "-k", f"not ({others})"]


def main():
    sources = {script: {fault: planted(script, fault) for fault in FAULTS[script]} for script in sys.argv[1:] or FAULTS}
    os.chdir(ROOT)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in SLOW_IMPORTS:  # each job is forked from here
        importlib.import_module(name)
    wrong = 0
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for script, faulty in sources.items():
            catchers = set()
            for fault, source in faulty.items():
                test = pool.apply(first_failure, (script, source, quick_tests(script)))
                print(f"{script}, {fault}: {f'{test} fails' if test else 'NOT CAUGHT'}", flush=True)
                wrong += not test
                catchers |= {test} - {None}
            original = (ROOT / f"{script}.py").read_text()
            test = pool.apply(first_failure, (script, original, sorted(catchers) or quick_tests(script)))
            print(f"{script}, no fault: {f'{test} FAILS' if test else 'those tests pass'}", flush=True)
            wrong += bool(test)
    sys.exit(f"{wrong} outcomes are wrong" if wrong else 0)


if __name__ == "__main__":
    main()
