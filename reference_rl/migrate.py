"""Brings runs that an older release stored to today's format.

    python -m reference_rl.migrate [--accept-dataset] RUN_DIR...

The old checkpoint stays beside the new one, as checkpoint.format-N.pt. It is safe to run twice, and to interrupt.
With --accept-dataset, a CQL run goes on with a dataset that has changed, or that is now read differently.
"""

import filecmp
import json
import re
import shutil
import sqlite3
import sys
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import filelock
import torch

from .whole_files import replacing

FORMAT = 4
Checkpoint = dict[str, Any]
PPO_FLAGS = {"normalize_obs": True, "normalize_returns": True, "eval_sampled": False}
ADDED: dict[str, dict[str, Any]] = {  # flags that a run may lack, at the values under which it behaves as it began
    "ddpg": {"anneal_lr_after": None, "anneal_noise": False, "scale_rewards": False, "target_noise": 0.0}
    | {"num_critics": 1, "normalize_obs": True},
    "cql": {"scale_rewards": False, "momentum": 0.9, "columns": "{}"}
    | {"peng_lambda": 1.0, "bc_weight": 0.0, "normalize_obs": True},
    "ppo_lr_schedule": {"clip_vloss": False, "floor_adv_std": True, **PPO_FLAGS},
    "ppo_central_critic": {"critic_actions": True, **PPO_FLAGS},
}
RETIRED = {"calibration_rate": 0.0, "caution": 1, "recency": 1, "pessimistic": False, "all_spellings": True}  # when off
RETIRED |= {"floor_adv_std": False}
FROM_THE_SPACES = r"(to_env_units|policy)\.(low|high|center|radius|start|padding)$|^identity$"

# The flags of format 4. A run that has any other is a changed copy's.
COMMON_FLAGS = (
    "preset gamma hidden_sizes normalize_obs env_id env_kwargs stop_reward as_test eval_every "
    "eval_episodes seed cuda threads exp_name run_dir resume eval_only init_from "
    "checkpoint_seconds capture_video track wandb_project_name wandb_entity "
)
FLAGS = {
    "ddpg": "tau actor_lr critic_lr weight_decay batch_size buffer_size utd_ratio train_every "
    "learning_starts noise exploration_noise final_noise noise_anneal_steps anneal_lr_after "
    "anneal_noise n_step num_critics target_noise policy_frequency saturation_weight "
    "scale_rewards layer_norm prioritized priority_alpha priority_beta num_envs subprocess_envs "
    "frame_skip max_episode_steps total_timesteps",
    "cql": "cql_weight cql_temperature cql_actions cql_rows lagrange_target bc_updates bc_weight "
    "relative_bc n_step peng_lambda tau actor_lr critic_lr alpha_lr momentum actor_decay "
    "anneal_lr target_entropy critic_sizes layer_norm scale_rewards batch_size updates_per_iter "
    "dataset columns action_units action_low action_high random_steps inspect max_episode_steps "
    "stop_iters",
    "ppo_lr_schedule": "learning_rate lr_const_factor lr_const_iters lr_exp_decay lr_warmup_iters anneal_lr "
    "gae_lambda clip_coef ent_coef vf_coef clip_vloss num_steps update_epochs num_minibatches "
    "target_kl max_grad_norm normalize_returns norm_adv activation share_layers num_envs "
    "subprocess_envs native_envs total_timesteps stop_iters eval_sampled",
    "ppo_central_critic": "critic critic_actions share_parameters learning_rate anneal_lr gae_lambda clip_coef "
    "ent_coef vf_coef num_steps update_epochs num_minibatches target_kl max_grad_norm normalize_returns "
    "norm_adv activation num_envs total_timesteps stop_iters eval_sampled",
}
# Likewise, the words in the names of its weights.
WEIGHTS = {"actor", "critic", "critics", "target_actor", "target_critic", "target_critics", "net", "twins", "learners"}
WEIGHTS |= {"weight", "bias", "policy", "log_std", "log_alpha", "log_multiplier", "reward_unit"}
WEIGHTS |= {"normalize", "return_stats", "count", "mean", "var", "std"}


class CannotMigrate(Exception):
    """The folder is left as it was."""


def upgraded(old: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """A checkpoint of formats 1 to 3 in today's, and what its owner should know."""
    algorithm, parts = old["algorithm"], old["parts"]
    args = {"preset": "quick", "init_from": None} | ADDED[algorithm] | old["args"] | {"resume": None, "run_dir": None}
    retired = [f"--{x.replace('_', '-')} {args[x]}" for x, off in RETIRED.items() if args.get(x, off) != off]
    notes = [f"a resume will train without the retired {', '.join(retired)}"] if retired else []
    args = {name: x for name, x in args.items() if name not in RETIRED}
    agent = {name: x for name, x in parts["agent"].items() if not re.search(FROM_THE_SPACES, name)}
    for name in (name for name in agent if name.endswith(".std")):
        # The old deviation held an epsilon. In the variance it shrinks as data comes, so no input jumps at a resume.
        agent[name.removesuffix("std") + "var"] = agent[name].square()
    progress = old["progress"][0], old["progress"][-1]
    new = {"format_version": FORMAT, "algorithm": algorithm, "args": args, "spaces": old["spaces"], "numbers": {}}
    new |= {"parts": parts | {"agent": agent}, "progress": progress}
    for group in (x for name, part in parts.items() if name.endswith("optimizer") for x in part["param_groups"]):
        group.pop("initial_lr", None)
    return new, notes + UPGRADES[algorithm](new)


def rename(state: dict[str, Any], pattern: str, replacement: str) -> None:
    for name in list(state):
        state[re.sub(pattern, replacement, name)] = state.pop(name)


def set_first_rate(optimizer: dict[str, Any], rate: float) -> None:
    for group in optimizer["param_groups"]:  # its "lr" may have been annealed
        group["initial_lr"] = float(rate)


def upgrade_ddpg(saved: Checkpoint) -> list[str]:
    parts, agent = saved["parts"], saved["parts"]["agent"]
    agent.pop("expectile", None)
    agent["reward_unit"] = agent.get("reward_unit", torch.ones(())).double()
    rename(agent, r"critic\.", "critics.0.")
    for network in ("actor", "critic"):
        set_first_rate(parts[f".{network}_optimizer"], saved["args"][f"{network}_lr"])
    old = parts["buffer"]
    size = len(old["filled"]["reward"])
    priority = old["tree"][0][:size].clone() if saved["args"]["prioritized"] else torch.ones(size)
    filled = old["filled"] | {"priority": priority}
    parts["buffer"] = {"filled": filled, "added": old["added"], "max_priority": old["max_priority"]}
    return []


def upgrade_cql(saved: Checkpoint) -> list[str]:
    args, parts, agent, notes = saved["args"], saved["parts"], saved["parts"]["agent"], []
    for network, rate in (("actor", "actor_lr"), ("critic", "critic_lr"), ("dual", "alpha_lr")):
        set_first_rate(parts[f".{network}_optimizer"], args[rate])
    # Without --scale-rewards, the critics' output was multiplied by the largest reward. That is a unit of reward too,
    # but for the weights of the losses, so it goes into the last layers.
    unit, _ = agent.pop("critic.unit"), agent.pop("target_critic.unit")
    agent.setdefault("reward_unit", torch.ones(()))
    names = [name for name in agent if name.startswith("critic.")]
    last_layer = names[-1].split(".")[-2]
    for index, name in ((index, name) for index, name in enumerate(names) if name.split(".")[-2] == last_layer):
        agent[name], agent[f"target_{name}"] = agent[name] * unit, agent[f"target_{name}"] * unit
        if moments := parts[".critic_optimizer"]["state"].get(index):
            moments["exp_avg"], moments["exp_avg_sq"] = moments["exp_avg"] / unit, moments["exp_avg_sq"] / unit**2
    if unit != 1:
        notes.append(f"the critics' factor of {unit:.4g} is now in their last layers, which learn at the plain rate")
    if args["dataset"]:
        notes += accept_dataset(saved)
    return notes


def accept_dataset(saved: Checkpoint) -> list[str]:
    """A resume refuses data that reads differently, and today's readers take more of a file than the old ones did."""
    saved["parts"]["dataset"] = {"digest": None}
    return ["the next resume will take its dataset as it reads then, even if it has changed or is read differently"]


def upgrade_ppo(saved: Checkpoint) -> list[str]:
    """Each network's head joins its hidden layers, which changes the order of the weights in the optimiser too."""
    parts, agent, head = saved["parts"], saved["parts"]["agent"], 2 * len(saved["args"]["hidden_sizes"])
    for key in [key for key in parts if key.endswith("optimizer")]:
        owner = key.removesuffix("optimizer").lstrip(".")
        names = [x for x in agent if re.match(rf"{re.escape(owner)}(policy|actor|critic)", x)]
        names = [x for x in names if not (saved["args"].get("share_layers") and "critic_body" in x)]
        order = sorted(range(len(names)), key=lambda i: ("policy" not in names[i], "critic" in names[i]))
        state = parts[key]["state"]
        parts[key]["state"] = {new: state[old] for new, old in enumerate(order) if old in state}
        set_first_rate(parts[key], saved["args"]["learning_rate"])
    rename(agent, "_body", "")
    rename(agent, "_head", f".{head}")
    for state in (agent, parts):
        rename(state, "^networks", "learners")
    return []


UPGRADES: dict[str, Callable[[Checkpoint], list[str]]] = {
    "ddpg": upgrade_ddpg,
    "cql": upgrade_cql,
    "ppo_lr_schedule": upgrade_ppo,
    "ppo_central_critic": upgrade_ppo,
}


def foreign_names(saved: Checkpoint) -> list[str]:
    flags = saved["args"].keys() - {*COMMON_FLAGS.split(), *FLAGS[saved["algorithm"]].split()}
    words = {word for name in saved["parts"]["agent"] for word in name.split(".") if not word.isdigit()}
    return sorted(flags | (words - WEIGHTS))


def read(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("a wrong checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format_version"] > FORMAT or saved["algorithm"] not in UPGRADES:
            raise CannotMigrate("it comes from a newer release, or from another script")
    except CannotMigrate:
        raise
    except Exception as error:
        raise CannotMigrate(f"{path.name} is cut off, damaged or no checkpoint ({error})") from error
    return saved


def migrate(run_dir: str | Path, take_dataset: bool = False) -> list[str]:
    """Returns what its owner should know."""
    folder, path = Path(run_dir), Path(run_dir, "checkpoint.pt")
    if not path.is_file():
        raise CannotMigrate("there is no checkpoint.pt: give the folder of a run")
    with ExitStack() as stack:
        try:  # today's scripts lock the file in the first way, and older ones in the second
            stack.enter_context(filelock.FileLock(folder / "lock", timeout=0))
            if sys.platform == "linux":  # elsewhere the two ways exclude each other
                stack.enter_context(closing(sqlite3.connect(folder / "lock", timeout=0))).execute("BEGIN EXCLUSIVE")
        except (filelock.Timeout, sqlite3.OperationalError) as error:
            raise CannotMigrate(f"another process is using it ({error})") from error
        old = read(path)
        if (version := old["format_version"]) == FORMAT:
            if take_dataset and old["args"].get("dataset"):
                notes = accept_dataset(old)
                with replacing(path) as file:
                    torch.save(old, file)
                return notes
            return ["it has today's format already"]
        try:
            new, notes = upgraded(old)
            if foreign := foreign_names(new):
                raise KeyError(f"it has {foreign}")
        except (KeyError, RuntimeError) as error:
            raise CannotMigrate(
                f"it comes from a changed copy of the script, which still opens it ({error})"
            ) from error

        backup = folder / f"checkpoint.format-{version}.pt"
        while backup.exists() and not filecmp.cmp(backup, path, shallow=False):  # of an earlier state of this run
            backup = backup.with_suffix(".later.pt")
        with path.open("rb") as original, replacing(backup) as file:
            shutil.copyfileobj(original, file)
        with replacing(folder / "args.json") as file:
            file.write(json.dumps(new["args"], indent=2).encode())
        with replacing(path) as file:
            torch.save(new, file)
        return [f"migrated from format {version}; the old checkpoint is {backup.name}", *notes]


def main() -> None:
    run_dirs = [word for word in sys.argv[1:] if word != "--accept-dataset"]
    if not run_dirs or run_dirs[0] in ("-h", "--help"):
        print(__doc__)
        sys.exit(0 if run_dirs else 2)
    status = 0
    for run_dir in run_dirs:
        try:
            print("\n".join(f"{run_dir}: {note}" for note in migrate(run_dir, "--accept-dataset" in sys.argv)))
        except (CannotMigrate, OSError, RuntimeError) as error:
            print(f"error: {run_dir}: {' '.join(str(error).split())}", file=sys.stderr)
            status = 2
    sys.exit(status)


if __name__ == "__main__":
    main()
