"""Plants classic faults in a copy of each script, one at a time, and checks that the quick tests catch every one.

    python tests/plant_faults.py [ddpg cql ppo_lr_schedule ppo_central_critic]

Tests that compare one file with another do not take part, since both could be wrong together.
"""

import contextlib
import importlib
import io
import multiprocessing
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
REPLAY = {  # a fault: the text to find, and what takes its place
    "n-step returns across an episode's end": ("goes_on = continues[rows]", "goes_on = continues[rows] | True"),
    "one discount for n steps": ("torch.where(goes_on, gamma * discount, discount)", "discount"),
    "bootstrapping past a termination": ("discount * ~terminated[rows], rows", "discount, rows"),
    "tau the wrong way round": ("self.online_weights, args.tau)", "self.online_weights, 1 - args.tau)"),
    "the reward left in the env's unit": ("batch.reward / ", "batch.reward + 0 * "),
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
    "entropy as a penalty": ("value_loss - bonus", "value_loss + bonus"),
    "no clip on the gradient": ("(args.max_grad_norm / (norm", "(math.inf / (norm"),
    "the clipped action stored": (
        "mean + self.log_std.exp() * torch.randn_like(mean)",
        "(mean + self.log_std.exp() * torch.randn_like(mean)).clamp(-1, 1)",
    ),
}
FAULTS = {
    "ddpg": REPLAY
    | {
        "no target critic": ("self.target_critic(next_obs, next_action)", "self.critic(next_obs, next_action)"),
        "no target actor": ("self.target_actor(next_obs)", "self.actor(next_obs)"),
        "a lost detach": ("with torch.no_grad():\n            next_action", "if True:\n            next_action"),
        "max for min": ("next_q.minimum(", "next_q.maximum("),
        "a critic that leans high": ("torch.where(td_error > 0,", "torch.where(td_error < 0,"),
        "replay that favours old rows": ("** (recency - 1)", "** (1 / recency - 1)"),
        "a time limit as a fall": ("| terminated.any()", "| (terminated | truncated).any()"),
        "an actor that minimises Q": ("-policy_q.mean()", "policy_q.mean()"),
        "importance weights left out": ("(weight * td_error.square())", "td_error.square()"),
        "a time limit as a termination": ("next_obs, terminated, False", "next_obs, terminated | truncated, False"),
        "the next episode's observation stored": ('np.stack(info["final_obs"][ended])', "obs[ended]"),
        "the unclipped action stored": ("+ noise).clamp(-1, 1)", "+ noise)"),
    },
    "cql": REPLAY
    | {
        "no target critics": ("self.target_critic(next_obs, next_action)", "self.critic(next_obs, next_action)"),
        "the actor cut off from Q": ("self.critic(obs, action).amin(", "self.critic(obs, action.detach()).amin("),
        "max for min in the target": ("next_q.amin(", "next_q.amax("),
        "max for min in the actor's loss": ("self.critic(obs, action).amin(", "self.critic(obs, action).amax("),
        "the density left out of the soft maximum": ("temperature - log_density\n", "temperature\n"),
        "proposals scored at the next observation": (
            "self.critic(obs[rows], proposed)",
            "self.critic(next_obs[rows], proposed)",
        ),
        "Q on the data not pushed up": ("- q[:, rows])", "- q[:, rows].detach())"),
        "no correction for the tanh": ("log_normal - 2 * (", "log_normal - 0 * ("),
        "alpha moved the wrong way": ("self.target_entropy + log_prob", "-self.target_entropy - log_prob"),
        "a time limit as a termination": ("return next_obs, terminated, continues", "return next_obs, ends, continues"),
    },
    "ppo_lr_schedule": PPO
    | {
        "the scheduler stepped for each minibatch": (
            "schedulers.step()  #",
            "[schedulers.step() for _ in range(args.num_minibatches)]  #",
        ),
        "the next episode's observation stored": ('np.stack(info["final_obs"][ended])', "obs[ended]"),
        "advantages as the critic's target": ("returns = value + advantage", "returns = advantage"),
        "statistics moved before the epochs": (
            "metrics = run_epochs(",
            "self.normalize.observe(obs)\n        metrics = run_epochs(",
        ),
        "reset steps counted as transitions": ("self.resetting = ended", "pass"),
    },
    "ppo_central_critic": PPO
    | {
        "a critic that sees its own agent's action": (
            "*public_views[:agent], *public_views[agent + 1 :]",
            "*public_views[1:]",
        ),
        "a critic that sees no actions": ("self.policy.features(env_action)]", "0 * self.policy.features(env_action)]"),
        "sampled next actions where played ones exist": (
            "next_value[:-1], value[1:])",
            "next_value[:-1], next_value[:-1])",
        ),
        "the next episode's value at a time limit": ("next_value[:-1], value[1:])", "value[1:], value[1:])"),
        "absent agents trained on": ("column[steps.acted] for", "column for"),
    },
}


def planted(script, fault):
    source, (old, new) = (ROOT / f"{script}.py").read_text(), FAULTS[script][fault]
    assert source.count(old) == 1, f"{script}.py no longer has exactly one place for: {fault}"
    return source.replace(old, new)


def failing_test(job):
    """The first quick test to fail in a copy of the project that has the fault, if any."""
    script, fault = job
    with tempfile.TemporaryDirectory() as copy, contextlib.redirect_stdout(io.StringIO()) as output:
        shutil.copytree(ROOT, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "runs", "sweeps", "__*"))
        if fault:
            Path(copy, f"{script}.py").write_text(planted(script, fault))
        files = [f"{copy}/tests/test_{name}.py" for name in ("updates", script, "probes")]
        others = " or ".join(name for name in FAULTS if name != script)
        status = pytest.main(
            [*files, "-n0", "-qx", "-m", "not slow", "-k", f"not ({others})", f"--basetemp={copy}/tmp"]
        )
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output.getvalue()
    return re.search(r"FAILED \S*?::(\w+)", output.getvalue())[1] if status else None


def main():
    importlib.import_module("torch._dynamo")  # slow, and each job is forked from here
    jobs, wrong = [(script, fault) for script in sys.argv[1:] or FAULTS for fault in (None, *FAULTS[script])], 0
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for (script, fault), test in zip(jobs, pool.imap(failing_test, jobs), strict=True):
            wrong += bool(fault) != bool(test)  # with no fault, every test must pass
            print(f"{script}, {fault or 'no fault'}: {f'{test} fails' if test else 'all tests pass'}", flush=True)
    sys.exit(f"{wrong} of {len(jobs)} outcomes are wrong" if wrong else 0)


if __name__ == "__main__":
    main()
