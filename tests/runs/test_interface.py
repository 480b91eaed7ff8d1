"""Flags, errors, logs and video, alike in all four scripts."""

import dataclasses
import json
import os
import pty
import re
import subprocess
import termios
from pathlib import Path

import moviepy
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cql
import ddpg
import helpers
import ppo_central_critic
import ppo_lr_schedule
from helpers import ENVIRONMENT, PLUMBING, PPOS, ROOT, SCRIPTS, command, each, flags, probe, run, small, train, weights
from reference_rl.run_folders import scalars

BAD_FLAGS = [  # the scripts, their settings, and what the message must say
    (SCRIPTS, {"gamma": 1.5}, "--gamma must lie in [0, 1]"),
    (PLUMBING, {"gamma": "nan"}, "--gamma must"),
    (SCRIPTS, {"hidden_sizes": (8, 0)}, "--hidden-sizes must"),
    (SCRIPTS, {"hidden_sizes": (10**7, 10**7)}, "--hidden-sizes must lie in [1, 16384]"),
    ((ddpg, cql, ppo_lr_schedule), {"eval_episodes": 0, "stop_reward": 1}, "need an env and some --eval-episodes"),
    (PLUMBING, {"init_from": "nowhere"}, "nowhere/checkpoint.pt is missing"),
    (PLUMBING, {"run_dir": "x" * 300}, "cannot write to"),
    (PLUMBING, {"run_dir": "/dev/null/run"}, "cannot write to"),
    (PLUMBING, {"resume": "nowhere"}, "there is no run in nowhere"),
    (SCRIPTS, {"eval_only": True}, "needs --resume"),
    ((ddpg, cql), {"batch_size": 10**13}, "--batch-size"),
    ((cql,), {"critic_sizes": (10**7, 10**7)}, "--critic-sizes must lie in"),
    ((ddpg, *PPOS), {"num_envs": 10**11}, "--num-envs"),
    ((ddpg, ppo_lr_schedule), {"num_envs": 2000, "subprocess_envs": True}, "--num-envs must lie in [1, 1024]"),
    (SCRIPTS, {"env_id": "Nope-v0"}, "Nope"),
    (SCRIPTS, {"env_id": "nope:Nope"}, "No module named 'nope'"),
    ((ddpg, cql, ppo_lr_schedule), {"env_id": "highway-fast-v0"}, "module:Id"),
    (SCRIPTS, {"env_kwargs": "[1]"}, "JSON object"),
    (SCRIPTS, {"env_kwargs": "{g: 5}"}, "JSON object"),
    ((ddpg, cql), {"env_id": "CartPole-v1"}, "use PPO"),
    ((ddpg, cql), probe(ddpg, action="dict"), "wrap it in make_env"),
    *(((x,), probe(x, action="multibinary"), "MultiBinary") for x in SCRIPTS),
    ((ddpg, cql), {"tau": 0}, "--tau must"),
    ((cql,), {"action_units": "normalized"}, "describes a --dataset"),
    ((ddpg,), {"utd_ratio": 0}, "--utd-ratio"),
    ((ddpg,), {"num_critics": 0}, "--num-critics"),
    ((ppo_lr_schedule,), {"lr_const_factor": 0}, "--lr-const-factor must"),
    ((ppo_lr_schedule,), {"lr_const_factor": 1.1}, "--lr-const-factor must"),
    ((ppo_lr_schedule,), {"lr_exp_decay": 0}, "--lr-exp-decay"),
    ((ppo_lr_schedule,), {"num_minibatches": 41}, "--num-minibatches must lie in [1, 40]"),
]


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [pytest.param(x, *case, id=f"{x.__name__}-{case[1]}") for scripts, *case in BAD_FLAGS for x in scripts],
)
def test_bad_input_exits_2_and_leaves_nothing(script, settings, message, capsys):
    status, output = helpers.main(script, flags(small(script) | settings), capsys)
    error = output.err[output.err.index("error: ") :]
    assert status == 2 and message in error and len(error.splitlines()) == 1
    assert not os.listdir()


@pytest.mark.parametrize("words", ["--gamma high", "--gama 0.5", "--seed 1.5", "--preset other"])
def test_a_mistyped_flag_exits_2_and_is_named(words, capsys):
    status, output = helpers.main(ddpg, words.split(), capsys)
    assert status == 2 and words.split()[0] in output.err and not os.listdir()


@pytest.mark.parametrize(("script", "preset"), [(x, name) for x in SCRIPTS for name in x.PRESETS if name != "quick"])
def test_a_preset_swaps_the_defaults_and_typed_flags_win(script, preset, capsys):
    settings = small(script, 1, preset=preset, **probe(script))
    name = next(x for x in script.PRESETS[preset] if x not in settings)
    settings[name] = getattr(script.Args, name)  # the default, typed over the preset's value
    status, output = helpers.main(script, flags(settings), capsys)
    folder = json.loads(output.out)["run_dir"]
    used, expected = json.loads(Path(folder, "args.json").read_text()), script.PRESETS[preset] | settings
    assert status == 0 and {name: used[name] for name in expected} == json.loads(json.dumps(expected))
    assert torch.equal(weights(folder), weights(script.train(script.Args(**settings))["run_dir"]))
    assert helpers.main(script, ["--resume", folder, "--preset", preset], capsys)[0] == 0


@each(SCRIPTS)
def test_a_preset_that_is_put_in_afterwards_is_refused_with_the_call(script):
    assert dataclasses.replace(script.Args(preset="paper"), seed=2) == script.Args(preset="paper", seed=2)
    args = script.Args(**small(script, eval_every=script.Args.eval_every))  # most settings must be the defaults
    with pytest.raises(script.BadInput, match=r"Args\(preset="):
        script.train(dataclasses.replace(args, preset="paper"))


def test_one_matching_value_does_not_pass_for_the_preset():
    with pytest.raises(ddpg.BadInput, match="preset is not applied"):
        ddpg.train(dataclasses.replace(ddpg.Args(total_timesteps=1_000_000), preset="td3"))


@pytest.mark.parametrize(
    ("script", "name"),
    [(ddpg, "noise"), (ddpg, "preset"), (cql, "anneal_lr"), (ppo_central_critic, "critic")]
    + [(script, name) for script in PPOS for name in ("anneal_lr", "activation")],
)
def test_from_python_an_unknown_choice_is_not_taken_for_another(script, name):
    with pytest.raises(KeyError, match="other"):
        train(script, **{name: "other"})


@each(SCRIPTS)
def test_the_speed_is_logged_once_in_a_report(script):
    steps, _ = scalars(Path(train(script, 5, **probe(script))["run_dir"]), "charts/SPS")
    assert steps.tolist() == ([40, 80, 120, 160, 200] if script in PPOS else [100, 200])


@each(SCRIPTS)
def test_the_users_own_exception_is_not_caught(script, capsys):
    with pytest.raises(ValueError, match="the user's own bug"):
        helpers.main(script, flags(small(script, **probe(script, fault="raise"))), capsys)


@each(SCRIPTS)
def test_as_test_and_stop_reward(script, capsys):
    settings = small(script, 3, eval_every=40 if script is ddpg else 1, as_test=True)
    status, output = helpers.main(script, flags(settings | {"stop_reward": -1e9}), capsys)
    assert status == 0 and json.loads(output.out)["steps"] < 80
    status, output = helpers.main(script, flags(settings), capsys)  # the script's own bar
    assert status == 1 and json.loads(output.out)["reached_stop_reward"] is False


@each(SCRIPTS)
def test_help_explains_each_flag(script, capsys):
    source = Path(script.__file__).read_text()
    status, output = helpers.main(script, ["--help"], capsys)
    shown = re.sub(r"[^a-z]", "", re.sub(r"\x1b\[\d*m", "", output.out))
    for field in dataclasses.fields(script.Args):
        comment = re.search(rf"^    {field.name}: .*  # (.*)", source, re.MULTILINE)[1]
        assert status == 0 and re.sub(r"[^a-z]", "", comment)[:15] in shown, field.name


OTHER_VALUES = {
    **{"noise": "ou", "anneal_lr": "linear", "activation": "relu", "critic": "local", "hidden_sizes": (8,)},
    **{"priority_beta": (0.0, 0.1), "target_kl": 1e-9, "lagrange_target": 1.0, "target_entropy": 5.0, "stop_iters": 1},
    **{"buffer_size": 10, "noise_anneal_steps": 10, "train_every": 30, "lr_const_iters": 1, "alpha_lr": 0.01},
    **{"clip_coef": 1e-4, "max_grad_norm": 1e-3, "total_timesteps": 160, "anneal_lr_after": 50},
    **{"lr_exp_decay": 0.5, "max_episode_steps": 3, "critic_sizes": (8,), "min_log_std": 1.0},
}
TESTED_ELSEWHERE = (  # they change something other than the weights, or need another env
    "env_id env_kwargs subprocess_envs stop_reward as_test eval_every eval_episodes cuda threads exp_name run_dir "
    "resume eval_only checkpoint_seconds capture_video track wandb_project_name wandb_entity dataset action_low "
    "action_high action_units inspect init_from columns preset eval_sampled compile obs_names action_names "
    "clip_targets"
)


@pytest.mark.slow
@each(SCRIPTS)
def test_every_training_flag_changes_the_weights(script):
    extra = {ddpg: {"prioritized": True, "actor_lr": 0.1, "anneal_lr_after": 70}, cql: {"anneal_lr": "none"}}.get(
        script, {}
    )
    extra |= {cql: {"updates_per_iter": 4}, ddpg: {"learning_starts": 60}}.get(script, {})
    base = vars(script.Args(**small(script, eval_episodes=0, **extra)))
    plain = weights(train(script, **base)["run_dir"])
    for name in sorted(base.keys() - set(TESTED_ELSEWHERE.split())):
        old = base[name]
        if name in OTHER_VALUES:
            new = OTHER_VALUES[name]
        else:
            new = not old if isinstance(old, bool) else old + 2 if isinstance(old, int) else old / 2 or 0.1
        assert not torch.equal(plain, weights(train(script, **base | {name: new})["run_dir"])), name


@each((ddpg, ppo_lr_schedule))
def test_subprocess_envs_give_the_same_weights(script):
    runs = [train(script, subprocess_envs=x, **probe(script, "Walk"))["run_dir"] for x in (False, True)]
    assert torch.equal(*map(weights, runs))


@each(SCRIPTS)
def test_evaluation_plays_episodes_from_seed_1000(script):
    result = train(script, eval_episodes=3, **probe(script, "Offset"))
    agent, sides = script.load(result["run_dir"]), [np.random.default_rng(1000 + i).choice([-1, 1]) for i in range(3)]
    helpers.close(result["eval_return"], np.mean([x * helpers.predict(script, agent, [1000 + x])[0] for x in sides]))


@each(SCRIPTS)
def test_tensorboard_finds_exactly_the_documented_tags(script):
    events = EventAccumulator(train(script, 5, **probe(script, length=3))["run_dir"]).Reload()
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("running.md", f"{script.__name__}.md"))
    documented = set(re.findall(r"`((?:charts|losses|eval|agents)/[\w/]+)`", pages.replace("<name>", "solo")))
    if script is ppo_central_critic:  # its page refers to the other for the losses
        documented |= set(re.findall(r"`(losses/\w+)`", (ROOT / "docs/ppo_lr_schedule.md").read_text()))
    if script is cql:  # it plays no training episodes
        documented -= {"charts/episodic_return", "charts/episodic_length"}
    assert set(events.Tags()["scalars"]) == documented


@pytest.mark.slow
@each(PLUMBING)
def test_video_and_tracking_work_and_leave_the_weights_alone(script):
    settings = {"env_kwargs": '{"max_episode_steps": 6}'}
    if script is ppo_central_critic:
        settings = {"env_id": "mpe2.simple_spread_v4", "env_kwargs": '{"max_cycles": 6}'}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": os.getcwd()}
    environment = {name: x for name, x in ENVIRONMENT.items() if "DISPLAY" not in name} | offline
    mirrored = {"capture_video": True, "track": True, "wandb_project_name": "my-project", "wandb_entity": "my-team"}
    run(command(script, **small(script, 3, run_dir="run", **settings, **mirrored)), env=environment)
    assert torch.equal(weights("run"), weights(train(script, 3, **settings)["run_dir"]))
    (video,), (log,) = Path("run/videos").glob("step-120/*.mp4"), Path("wandb").glob("offline-*/*.wandb")
    with moviepy.VideoFileClip(video) as clip:
        frames = list(clip.iter_frames())
    assert len(frames) >= 5 and frames[0].std() > 5 and not np.array_equal(frames[0], frames[-1])
    assert all(word in log.read_bytes() for word in (b"eval/episodic_return", b"my-project", b"my-team"))


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(command(ddpg, **small(ddpg)), stderr=theirs, check=True, timeout=120)
    assert "100%" in os.read(ours, 100_000).decode()
