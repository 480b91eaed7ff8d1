"""Applies each diff of docs/recipes to a copy of its script, and shows that the result learns what it should."""

import dataclasses
import json
import re
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic
import ppo_lr_schedule
import remake_recipes
from helpers import ROOT, checkpoint, close, logged, probe, run, same
from recipe_copies import DIFFS, STEADY, changed, env_of, small_args
from reference_rl import recipe


def trained(module, script, units, **settings):
    result = module.train(small_args(module, script, units, **settings))
    return result, module.load(result["run_dir"])


# ---- Every recipe ----


@pytest.mark.parametrize("name", DIFFS)
def test_a_recipe_is_tested_and_explained(name):
    assert f'changed("{name}")' in Path(__file__).read_text()
    assert f"(recipes/{name}.diff)" in (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize("name", DIFFS)
def test_git_patch_and_the_package_give_the_same_tidy_script(name, capsys):
    script, diff = recipe.script_of(DIFFS[name]), ROOT / f"docs/recipes/{name}.diff"
    assert helpers.main(recipe, [name], capsys)[0] == 0, "after a change to a script, run tools/remake_recipes.py"
    shutil.copy(ROOT / script, script)
    shutil.copy(ROOT / script, "mine.py")
    run(["git", "apply", diff])
    run(["patch", "--fuzz=0", "mine.py", diff])
    assert Path(script).read_text() == Path("mine.py").read_text() == Path(f"{name}.py").read_text()
    for words in (["check"], ["format", "--diff"]):
        run([sys.executable, "-m", "ruff", *words, "--config", ROOT / "pyproject.toml", "mine.py"])


@pytest.mark.parametrize("name", DIFFS)
def test_a_recipe_describes_itself_and_reads_all_its_flags(name):
    module = changed(name)
    source, original = Path(module.__file__).read_text(), sys.modules[module.ALGORITHM]
    assert module.Args.__doc__ != original.Args.__doc__
    assert f"python {name}.py" in module.__doc__ and f"python {module.ALGORITHM}.py" not in module.__doc__
    assert set(re.findall(r"(?m)^\[\d+\]", module.__doc__)) <= set(re.findall(r"[ (](\[\d+\])", source))
    for field in dataclasses.fields(module.Args):
        assert re.search(rf"args\.{field.name}\b", source), field.name
    for preset in module.PRESETS:
        module.Args(preset=preset)  # which fails on a setting that has gone


FEW_UPDATES = {ddpg: {"eval_every": 80, "utd_ratio": 0.1}, cql: {"updates_per_iter": 3}}


@pytest.mark.parametrize("name", DIFFS)
def test_a_recipe_resumes_loads_and_evaluates(name, capsys):
    module = changed(name)
    script = sys.modules[module.ALGORITHM]
    settings = STEADY.get(name, probe(script, length=5)) | {"eval_every": 2} | FEW_UPDATES.get(script, {})
    whole, _ = trained(module, script, 4, **settings)
    half = module.train(small_args(module, script, 4, **settings), on_evaluation=lambda steps, _: steps > 0)
    assert half["steps"] < whole["steps"]
    module.train(module.Args(resume=half["run_dir"]))
    assert same(checkpoint(half["run_dir"])["parts"], checkpoint(whole["run_dir"])["parts"])
    status, output = helpers.main(module, ["--resume", half["run_dir"], "--eval-only"], capsys)
    assert status == 0 and json.loads(output.out)["eval_return"] == whole["eval_return"]


# ---- The tools ----


def test_the_command_lists_and_prints_and_never_overwrites(capsys):
    assert "sac          for ddpg.py" in helpers.main(recipe, [], capsys)[1].out
    assert helpers.main(recipe, ["sac", "--diff"], capsys)[1].out == (ROOT / "docs/recipes/sac.diff").read_text()
    Path("mine.py").write_text("my work")
    for words, cause in (
        (["sac", "--out", "mine.py"], "mine.py exists"),
        (["sac", "--out", "no/folder.py"], "folder.py"),
        (["sack"], "the recipes are adaptive, "),
    ):
        status, output = helpers.main(recipe, words, capsys)
        assert status == 2 and cause in output.err and output.err.count("\n") == 1
    assert [path.read_text() for path in Path().iterdir()] == ["my work"]


def test_a_recipe_follows_its_script_or_shows_the_conflict():
    old = "top\na\nb\nc\nd\na\nb\nc\nend\n"
    diff = remake_recipes.make_diff("script.py", old, old.replace("b\nc\nend", "B\nc\nend"))
    assert recipe.apply_diff(diff, "new\n" + old) == "new\ntop\na\nb\nc\nd\na\nB\nc\nend\n"
    with pytest.raises(ValueError, match="script.py has changed"):
        recipe.apply_diff(diff, old.replace("end", "END"))
    assert remake_recipes.merged(diff, [old.replace("end", "END"), old]) == "top\na\nb\nc\nd\na\nB\nc\nEND\n"
    conflict = remake_recipes.merged(diff, [old.replace("b", "x"), old])
    assert not remake_recipes.store("clash", conflict) and "<<<<<<< recipe" in Path("clash.py").read_text()


# ---- For ddpg.py ----


def test_sac():
    settings = {"actor_lr": 3e-2, "critic_lr": 1e-2, **probe(ddpg, "Target", action="box", best=0.5)}
    sac = changed("sac")
    assert {sac.Args(preset=name).n_step for name in ("quick", *sac.PRESETS)} == {1}  # its target holds one entropy
    _, agent = trained(sac, ddpg, 15, **settings)
    close(agent.predict([0.5]), 0.5, 0.1)
    action, log_prob = agent.sample(torch.zeros(2000, 1))
    close(-log_prob.mean(), -1, 0.5)  # the entropy's target
    mean, log_std = agent.actor(torch.zeros(1, 1)).detach()[0]
    normal = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    close(log_prob, squashed.log_prob(action.detach()[:, 0]), 1e-3)


def test_crossq_learns_a_policy_and_its_value():
    settings = {"critic_sizes": None, "actor_lr": 3e-3, "critic_lr": 5e-3, "anneal_lr_after": 400, "gamma": 0.5}
    settings |= {"batch_size": 64, "policy_frequency": 1, "renorm_after": 500}
    result, agent = trained(changed("crossq"), ddpg, 20, **settings, **probe(ddpg, "Scaled", unit=1))
    obs = np.float32([[-0.8], [0.8]])
    close(agent.predict(obs), [[-1], [1]], 0.2)
    close(agent.q_values(obs, agent.predict(obs)), 1.8 + 1.5, 0.4)  # each later step pays 1.5, and they count 1 in all
    for network in (agent.actor, agent.critics[0].net):  # its statistics move once an update: in its own step
        assert network[0].num_batches_tracked == result["updates"] == 760


def test_batch_renorm_turns_from_the_batch_to_the_running_statistics():
    layer, x = changed("crossq").BatchRenorm(1, warmup=1), torch.tensor([[1.0], [5.0]], requires_grad=True)
    close(layer(x), [[-1], [1]], 1e-3)
    running = layer.eval()(x).detach()
    output = layer.train()(x)
    close(output, running)
    close(torch.autograd.grad(output.sum(), x)[0], 0)  # the gradient still runs through the batch's mean


def test_only_hindsight_learns_to_reach_a_small_goal():
    her = changed("her")
    settings = {"hidden_sizes": (32, 32), "batch_size": 64, "actor_lr": 3e-3, "critic_lr": 1e-2, "tau": 0.1}
    settings |= {"gamma": 0.8, "anneal_lr_after": 0, "eval_episodes": 40, **env_of("Reach")}
    assert trained(her, ddpg, 30, hindsight_goals=0, **settings)[0]["eval_success"] < 0.2
    result, _ = trained(her, ddpg, 30, **settings)
    assert result["eval_success"] > 0.7
    assert logged(result, "eval/episodic_success")[-1] > 0.7 > logged(result, "charts/episodic_success")[:10].mean()


@pytest.mark.parametrize("subprocess_envs", [False, True])
def test_hindsight_stores_later_goals_by_name_as_the_env_judges_them(subprocess_envs):
    settings = {"achieved_key": "z", "desired_key": "a", "learning_starts": 100, "subprocess_envs": subprocess_envs}
    result, _ = trained(changed("her"), ddpg, 1, **settings, **env_of("Counter"))
    rows = checkpoint(result["run_dir"])["parts"]["buffer"]["filled"]
    (goal, _, time), (next_goal, last_action, next_time) = rows["obs"].T, rows["next_obs"].T
    assert len(goal) == 5 * 40 and torch.equal(goal, next_goal) and torch.equal(time + 1, next_time)
    close(last_action, 5 + 5 * rows["action"][:, 0])
    is_new = goal != 9
    pairs = {(int(t), int(g)) for t, g in zip(time[is_new], goal[is_new], strict=True)}
    assert is_new.sum() == 4 * 40 and pairs == {(t, g) for t in range(4) for g in range(t + 1, 5)}
    assert torch.equal(rows["terminated"], goal == next_time)
    close(rows["reward"], 10 * (goal == next_time) - next_time)


def test_hindsight_refuses_what_it_cannot_relabel():
    her = changed("her")
    for settings, cause in (
        (probe(ddpg), "--achieved-key"),
        (env_of("Reach") | {"desired_key": "goal"}, "--desired-key"),
        (env_of("Reach") | {"frame_skip": 2}, "--frame-skip"),
        (env_of("Reach") | {"buffer_size": 10}, "--buffer-size"),
    ):
        with pytest.raises(her.BadInput, match=cause):
            trained(her, ddpg, 1, **settings)


# ---- For cql.py ----


def write_chain():
    """Episodes that pay 1, 10 and 100, of which the last is halved by a negative action."""
    obs, actions = np.tile([0.0, 1, 2], 100), np.random.default_rng(0).choice([-0.5, 0.5], 300)
    rewards = 10**obs / np.where((obs == 2) & (actions < 0), 2, 1)
    columns = {"observations": obs, "actions": actions, "rewards": rewards, "next_observations": obs + 1}
    np.savez("data.npz", terminals=obs == 2, **columns)
    return {"dataset": "data.npz", "gamma": 0.5, **probe(cql)}


def test_cal_ql():
    calql, settings = changed("calql"), write_chain() | {"critic_lr": 0.0, "cql_temperature": 0.01}
    columns = calql.Dataset(calql.Args(**settings)).columns
    last = columns["reward"][2].item()
    close(columns["return_to_go"][:3], [1 + 10 / 2 + last / 4, 10 + last / 2, last])
    # Q stands still. Where it is below the return, that stands in for it in the soft maximum, and widens the gap.
    settings |= {"batch_size": 1000, "cql_rows": 1000, "updates_per_iter": 1}
    (plain, _), (floored, agent) = (trained(x, cql, 1, **settings) for x in (cql, calql))
    q = agent.q_offset + agent.reward_unit * agent.critic(agent.normalize(columns["obs"]), columns["action"]).detach()
    shortfall = float((columns["return_to_go"] - q).relu().mean() / agent.reward_unit)
    plain_gap, gap = (logged(result, "losses/cql_gap")[-1] for result in (plain, floored))
    assert max(shortfall - 0.03, plain_gap + 0.05) < gap < shortfall + plain_gap + 0.03
    target = probe(cql, "Target", action="box", best=0.5)
    _, agent = trained(calql, cql, 10, actor_lr=1e-2, conservatism=0.1, **target)
    close(agent.predict([0.5]), 0.5, 0.2)


def test_iql():
    _, agent = trained(changed("iql"), cql, 10, tau=0.2, actor_lr=1e-2, critic_lr=1e-2, **write_chain())
    last = agent.normalize(torch.tensor([[2.0]]))
    value = agent.q_offset + agent.reward_unit * agent.value(last)
    close(value, 0.7 * 100 + 0.3 * 50, 3)  # the expectile of two outcomes, each as likely
    close(agent.predict([2.0]), 0.5, 0.1)


def test_discrete_cql_beats_its_cartpole_log():
    env, random, rows = gym.make("CartPole-v1"), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(5_000):  # a controller that is overruled by chance in four steps of five
        action = int(obs[2] + obs[3] > 0) if random.random() < 0.2 else random.integers(2)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    np.savez("log.npz", **dict(zip(cql.ARRAYS, zip(*rows, strict=True), strict=True)))
    discrete, settings = changed("discrete"), {"dataset": "log.npz", "env_id": "CartPole-v1"}
    assert discrete.train(discrete.Args(inspect=True, **settings))["mean_return"] < 50
    result = discrete.train(discrete.Args(stop_iters=1, eval_episodes=5, **settings))
    assert result["eval_return"] > 150
    agent, falling_right = discrete.load(result["run_dir"]), [0, 0, 0.1, 1]
    assert agent.predict(falling_right) == 1 == agent.q_values(falling_right, [0, 1]).argmax()


def test_discrete_cql_counts_from_the_first_action_and_refuses_others():
    discrete = changed("discrete")
    _, agent = trained(discrete, cql, 4, cql_weight=0.0, **probe(cql, "Target", action="discrete", best=-1))
    assert agent.predict([0.5]) == -1
    close(agent.q_values([0.5], [-1, 0, 1]), [1, 0, 0], 0.1)
    for action in (2, 0.5):
        with pytest.raises(discrete.BadInput, match="one whole number from -1 to 1"):
            agent.q_values([0.5], action)


@pytest.mark.parametrize("is_lone", [False, True])
def test_discrete_cql_takes_its_actions_from_the_data_or_the_flags(is_lone):
    discrete = changed("discrete")
    discrete.READERS = None if is_lone else discrete.READERS
    obs, actions, ends = np.arange(4.0), np.array([3, 5, 4, 5]), np.ones(4, bool)
    np.savez("log.npz", **dict(zip(cql.ARRAYS, (obs, actions, obs, obs + 0.5, ends, ~ends), strict=True)))

    def choices(**bounds):
        return discrete.Dataset(discrete.Args(dataset=("log.npz",), **bounds)).columns["action"][:, 0].tolist()

    assert choices() == [0, 2, 1, 2]
    assert choices(action_low=(1,), action_high=(9,)) == [2, 4, 3, 4]
    with pytest.raises(discrete.BadInput, match="from 0 to 4"):
        choices(action_low=(0,), action_high=(4,))


def test_wsrl_warms_up_with_the_frozen_policy_and_then_leaves_the_data_behind():
    obs, actions = np.full(200, 0.5), np.random.default_rng(0).normal(-0.3, 0.1, 200)  # the best action is 0.5
    rewards, ends = -np.square((actions - 0.5) / 2), np.ones(200, bool)
    np.savez("log.npz", **dict(zip(cql.ARRAYS, (obs, actions, rewards, obs, ends, ~ends), strict=True)))
    env = probe(cql, "Target", action="box", best=0.5)
    offline, before = trained(cql, cql, 5, dataset="log.npz", bc_weight=1.0, **env)
    Path("log.npz").unlink()
    assert before.predict([0.5]) < 0

    wsrl = changed("wsrl")
    settings = {"preset": "online", "init_from": offline["run_dir"], "warmup_steps": 80, "utd_ratio": 2, **env}
    warm, _ = trained(wsrl, cql, 2, **settings)
    assert same(checkpoint(warm["run_dir"])["parts"]["agent"], checkpoint(offline["run_dir"])["parts"]["agent"])
    close(checkpoint(warm["run_dir"])["parts"]["replay"]["action"].mean(), before.predict([0.5])[0], 0.1)
    _, after = trained(wsrl, cql, 10, actor_lr=3e-3, critic_lr=1e-2, **settings)
    close(after.predict([0.5]), 0.5, 0.2)


def test_wsrl_resumes_with_its_play_and_refuses_a_run_that_does_not_fit():
    wsrl, env = changed("wsrl"), probe(cql, length=5, end="truncated")
    offline, _ = trained(cql, cql, 1, **env)
    settings = {"preset": "online", "init_from": offline["run_dir"], "warmup_steps": 30, "utd_ratio": 1, **env}
    for change, cause in (
        ({"gamma": 0.5}, "--gamma 0.99"),
        (probe(cql, action="narrow"), "action bounds"),
        ({"init_from": None}, "--init-from"),
        ({"dataset": "log.npz"}, "drop --dataset"),
    ):
        with pytest.raises(wsrl.BadInput, match=cause):
            trained(wsrl, cql, 1, **settings | change)
    whole, _ = trained(wsrl, cql, 2, anneal_lr="none", **settings)
    half, _ = trained(wsrl, cql, 1, anneal_lr="none", **settings)
    shutil.rmtree(offline["run_dir"])
    wsrl.train(wsrl.Args(resume=half["run_dir"], stop_iters=2))
    parts = checkpoint(half["run_dir"])["parts"]
    assert same(parts, checkpoint(whole["run_dir"])["parts"])
    assert parts["replay"]["continues"].tolist() == 16 * [True, True, True, True, False]
    assert not parts["replay"]["terminated"].any()


# ---- For the PPOs ----


@pytest.mark.parametrize("where", ["obs", "info"])
def test_action_masks(where):
    team = {"env_id": "probe_envs:Masked", "env_kwargs": json.dumps({"where": where}), "share_parameters": True}
    alone = probe(ppo_lr_schedule, "MaskedAlone", where=where)
    for masked, script, settings, best in (
        (changed("team-masks"), ppo_central_critic, team, 2),
        (changed("masks"), ppo_lr_schedule, alone, 1),
    ):  # the envs assert that each action is legal, in evaluation too
        frozen, _ = trained(masked, script, 2, learning_rate=0.0, **settings)
        close(logged(frozen, "losses/approx_kl"), 0, 1e-9)
        assert 0.69 < logged(frozen, "losses/entropy").max() <= np.log(2) + 1e-6
        assert trained(masked, script, 6, eval_episodes=10, **settings)[0]["eval_return"] == best


@pytest.mark.parametrize("name", ["masks", "team-masks"])
def test_masks_refuse_other_actions(name):
    masked = changed(name)
    script = sys.modules[masked.ALGORITHM]
    for action in ("box", "multidiscrete"):
        with pytest.raises(masked.BadInput, match="a mask needs Discrete actions"):
            trained(masked, script, 1, **probe(script, action=action))


@pytest.mark.parametrize(("rate", "max_lr", "change"), [(1e-6, 1e-2, 1.5), (1e-6, 1e-6, 1), (0.3, 1e-2, 1 / 1.5)])
def test_the_kl_adaptive_rate_joins_the_chain_and_survives_a_resume(rate, max_lr, change):
    adaptive, chain = changed("adaptive"), {"lr_const_iters": 0, "lr_exp_decay": 0.9}
    result, _ = trained(adaptive, ppo_lr_schedule, 1, learning_rate=rate, max_lr=max_lr, **chain)
    adaptive.train(adaptive.Args(resume=result["run_dir"], total_timesteps=80, as_test=True))
    close(logged(result, "charts/learning_rate") / rate, [1, 0.9 * change])


def test_the_kl_adaptive_rate_rescues_a_rate_that_is_far_too_low():
    settings = {"learning_rate": 1e-5, **probe(ppo_lr_schedule, "Target", action="box", best=0.5)}
    plain, adapted = (trained(x, ppo_lr_schedule, 25, **settings)[0] for x in (ppo_lr_schedule, changed("adaptive")))
    assert plain["eval_return"] < 4 * adapted["eval_return"] <= 0


def test_only_the_recurrent_ppo_solves_a_memory_task():
    settings = {"num_envs": 8, "num_steps": 10, "eval_episodes": 100, **probe(ppo_lr_schedule, "Recall")}
    recurrent = changed("recurrent")  # 10 steps cut episodes in two, so the state must cross from rollout to rollout
    assert trained(ppo_lr_schedule, ppo_lr_schedule, 60, **settings)[0]["eval_return"] < 0.65
    assert trained(recurrent, ppo_lr_schedule, 60, **settings)[0]["eval_return"] == 1
    frozen, _ = trained(recurrent, ppo_lr_schedule, 6, learning_rate=0.0, **settings)
    close(logged(frozen, "losses/approx_kl"), 0, 1e-9)


def test_ppo_from_pixels():
    settings = {"num_envs": 8, "num_steps": 16, "eval_episodes": 100, **probe(ppo_lr_schedule, "Stripe")}
    assert trained(changed("pixels"), ppo_lr_schedule, 160, **settings)[0]["eval_return"] > 0.95


def test_pixels_refuses_vectors():
    pixels = changed("pixels")
    with pytest.raises(pixels.BadInput, match="must be images"):
        trained(pixels, ppo_lr_schedule, 1, **probe(ppo_lr_schedule))


def test_the_lagrangian_finds_the_best_action_within_the_limit_and_its_price():
    lagrangian = changed("lagrangian")
    settings = {"num_envs": 8, "num_steps": 16, "eval_episodes": 100, "gamma": 1.0, **env_of("Throttle")}
    free, agent = trained(lagrangian, ppo_lr_schedule, 80, cost_limit=10.0, **settings)
    assert free["eval_cost"] > 0.8 and agent.multiplier == 0
    bound, agent = trained(lagrangian, ppo_lr_schedule, 320, cost_limit=0.4, **settings)
    close(bound["eval_cost"], 0.4, 0.15)
    close(agent.multiplier, 1 - 0.4, 0.2)  # the reward's slope there
    close(agent.cost_value(agent.normalize.as_batch([0, 0])), 0.4, 0.15)


def test_the_lagrangian_counts_no_return_that_breaks_the_limit():
    lagrangian, settings = changed("lagrangian"), {"stop_reward": -10.0, "eval_every": 1, **env_of("Throttle")}
    for limit, is_kept in ((-5.0, False), (5.0, True)):
        result, _ = trained(lagrangian, ppo_lr_schedule, 2, cost_limit=limit, **settings)
        assert result["reached_stop_reward"] == Path(result["run_dir"], "best.pt").exists() == is_kept
