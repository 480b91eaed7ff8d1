"""The changes that researchers make to their copy of a script must not break it silently."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import cql
import ddpg
import helpers
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import (
    ONLINE,
    PLUMBING,
    PPOS,
    SCRIPTS,
    after_init,
    budget,
    checkpoint,
    close,
    each,
    edited,
    logged,
    probe,
    small,
    train,
    weights,
)


def learner_class(script):
    return central.Learner if script is central else script.Agent


def split_in_two(optimizer):
    """Moves the later half of the weights to a group of their own."""
    weights = optimizer.param_groups[0]["params"]
    weights[:], later = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    optimizer.add_param_group({"params": later})


@each(SCRIPTS)
def test_a_second_group_in_an_optimiser_learns_as_before(script, monkeypatch):
    annealing = {"anneal_lr_after": 50} if script is ddpg else {"anneal_lr": "linear"}

    def trained(folder):
        train(script, 2, run_dir=folder, **annealing, **probe(script, "Walk"))
        script.train(script.Args(resume=folder, **budget(script, 3)))
        return weights(folder)

    plain, name = trained("plain"), "optimizer" if script in PPOS else "critic_optimizer"
    after_init(monkeypatch, learner_class(script), lambda agent: split_in_two(getattr(agent, name)))
    assert torch.equal(trained("split"), plain)


@each((ddpg, cql, central, ppo))
def test_a_group_keeps_a_rate_of_its_own(script, monkeypatch):
    def add_twin(agent):
        agent.twin = torch.nn.Linear(1, 1)
        getattr(agent, name).add_param_group({"params": agent.twin.parameters(), "lr": 0.125})

    name = "optimizer" if script in PPOS else "critic_optimizer"
    after_init(monkeypatch, learner_class(script), add_twin)
    annealing = {"anneal_lr_after": 0, "critic_lr": 0.5} if script is ddpg else {"anneal_lr": "linear"}
    rate = {ddpg: {}, cql: {"critic_lr": 0.5}, ppo: {"learning_rate": 0.5}, central: {"learning_rate": 0.5}}[script]
    settings = {"stop_reward": -1e9, "eval_every": 40 if script is ddpg else 1} | annealing | rate
    parts = checkpoint(train(script, 3, **settings, **probe(script))["run_dir"])["parts"]
    first, second = next(x for key, x in parts.items() if key.endswith(f".{name}"))["param_groups"]
    close(second["lr"] / first["lr"], 0.25)


@each(SCRIPTS)
def test_a_buffer_that_the_update_adapts_survives_a_resume(script, monkeypatch):
    owner, seen = learner_class(script), []

    def update(agent, *args, plain=owner.update, **options):
        seen.append(agent.beta.add_(1).item())
        return plain(agent, *args, **options)

    after_init(monkeypatch, owner, lambda agent: setattr(agent, "beta", torch.nn.Buffer(torch.zeros(()))))
    monkeypatch.setattr(owner, "update", update)
    fewer = {ddpg: {"utd_ratio": 0.1}, cql: {"updates_per_iter": 4}}.get(script, {"update_epochs": 1})
    train(script, run_dir="run", **fewer, **probe(script))
    before = len(seen)
    script.train(script.Args(resume="run", **budget(script, 3)))
    assert seen == list(range(1, len(seen) + 1)) and len(seen) > before > 0


def train_copy(mine, script, units=2, **settings):
    return mine.train(mine.Args(**small(script, units, run_dir="run", **probe(script, "Walk") | settings)))


def with_layer(script, layer):
    """The edit that puts a layer after each hidden activation."""
    if script in PPOS:
        return "activation()])", f"activation(), {layer}])"
    return "layers.append(nn.ReLU(inplace=True))", f"layers.extend([nn.ReLU(), {layer}])"


@each(SCRIPTS)
def test_dropout_and_batch_norm_act_in_updates_only(script):
    mine = edited(script, with_layer(script, "nn.BatchNorm1d(after), nn.Dropout(0.5)"))
    result = train_copy(mine, script)
    agent = mine.load("run")
    norms = [x for x in agent.modules() if isinstance(x, torch.nn.BatchNorm1d)]
    assert not any(x.training for x in agent.modules()) and norms[0].num_batches_tracked > 0
    close(helpers.predict(script, agent, [0.5]), helpers.predict(script, agent, [[0.5], [-1]])[0])
    assert mine.train(mine.Args(resume="run", eval_only=True))["eval_return"] == result["eval_return"]


@each(ONLINE)
def test_info_is_in_the_loop_as_the_env_gave_it(script):
    own = 'info["solo"]' if script is central else "infos[1]"
    mine = edited(script, ("run.steps += args.num_envs", f'run.steps += args.num_envs; costs.append({own}["cost"])'))
    mine.costs = []
    train_copy(mine, script, 1, **probe(script, "Quirky", quirk="success"))
    assert mine.costs == [0.5, 0] * 10


@each(SCRIPTS)
def test_evaluation_reports_a_figure_from_info_by_one_edit(script):
    own = 'info["solo"]' if script is central else "info"
    mine = edited(script, ('episodes.append({"eval', f'episodes.append({{"eval_success": {own}["is_success"], "eval'))
    result = train_copy(mine, script, 1, **probe(script, "Quirky", quirk="success"))
    assert result["eval_success"] == 1 and logged(result, "eval/episodic_success").tolist() == [1]
    assert mine.train(mine.Args(resume="run", eval_episodes=0))["eval_success"] is None


NEW_FLAGS = """    reset_every: int = 0
    actor_lr_schedule: str = "cosine"
    total_cost_limit: float = 25.0
    notes: Path = Path("notes")
    milestones: list[int] = __import__("dataclasses").field(default_factory=lambda: [1, 2])
    horizon: float | None = None

    def __post_init__(self):
        self.horizon = self.horizon or 1 / (1 - self.gamma)
        self.doubled = 2 * self.horizon


# fmt: off
"""


@each(PLUMBING)
def test_new_flags_behave_as_in_any_dataclass_and_are_fixed_on_a_resume(script, capsys):
    mine = edited(script, ("\n\n# fmt: off\n", NEW_FLAGS))
    assert mine.Args().milestones == [1, 2] and mine.Args().notes == Path("notes")
    assert helpers.main(mine, helpers.flags(small(script, 1, gamma=0.5, run_dir="run")), capsys)[0] == 0
    assert (mine.load("run").args.horizon, mine.load("run").args.doubled) == (2, 4)
    assert helpers.main(mine, ["--resume", "run", "--total-timesteps", "80"], capsys)[0] == 0
    status, output = helpers.main(mine, ["--resume", "run", "--total-cost-limit", "5"], capsys)
    assert status == 2 and "--total-cost-limit cannot change" in output.err


def test_a_further_optimiser_and_its_scheduler_survive_a_resume(monkeypatch):
    def add_state(agent):
        agent.log_alpha = torch.nn.Parameter(torch.zeros(1))
        agent.alpha_optimizer = torch.optim.Adam([agent.log_alpha], lr=0.5)
        agent.alpha_scheduler = torch.optim.lr_scheduler.StepLR(agent.alpha_optimizer, 3, 0.5)
        agent.actor[0] = torch.nn.utils.spectral_norm(agent.actor[0])

    def learn(agent, *args, plain=ppo.Agent.learn, **options):
        agent.log_alpha.grad = torch.ones(1)
        agent.alpha_optimizer.step()
        agent.alpha_scheduler.step()
        return plain(agent, *args, **options)

    after_init(monkeypatch, ppo.Agent, add_state)
    monkeypatch.setattr(ppo.Agent, "learn", learn)
    train(ppo, 2, run_dir="run")
    ppo.train(ppo.Args(resume="run", total_timesteps=160))
    assert checkpoint("run")["parts"][".alpha_optimizer"]["state"][0]["step"] == 4
    close(ppo.load("run").log_alpha, [-0.5 - 0.5 - 0.5 - 0.25])


def test_a_checkpoint_that_could_not_be_opened_is_never_written(monkeypatch):
    monkeypatch.setattr(ddpg.ReplayBuffer, "state_dict", lambda buffer: {"rows": np.zeros(2)})
    with pytest.raises(ddpg.BadInput, match="cannot hold.*numpy"):
        train(ddpg, run_dir="run")
    assert not list(Path("run").glob("*.pt"))


@each(SCRIPTS)
def test_a_metric_may_be_nan(script):
    mine = edited(script, ('"charts/SPS":', '"losses/cost": math.nan, "charts/SPS":'))
    assert np.isnan(logged(train_copy(mine, script), "losses/cost")).all()


def test_a_teams_own_metric_stays_out_of_its_explained_variance():
    mine = edited(central, ("run.log(metrics | ", 'run.log(metrics | {"agents/solo/attention": 9.0} | '))
    assert (
        train_copy(mine, central)["explained_variance"]
        == train(central, **probe(central, "Walk"))["explained_variance"]
    )


@each(SCRIPTS)
def test_the_folder_holds_its_source_and_a_script_that_would_act_otherwise_refuses_it(script):
    mine = edited(
        script, ('"tanh": nn.Tanh', '"tanh": nn.ReLU') if script in PPOS else ("ReLU(inplace=True)", "Tanh()")
    )
    train_copy(mine, script)
    assert Path("run/source_step_0.py").read_text() == Path("mine.py").read_text()
    for open_it in (lambda: script.load("run"), lambda: script.train(script.Args(resume="run"))):
        with pytest.raises(script.BadInput, match="would act otherwise.*source_step_N.py"):
            open_it()
    kept = helpers.module_at(Path("run/source_step_0.py").resolve())
    assert kept.train(kept.Args(resume="run", **budget(script, 3)))["steps"] == 120


def test_a_resume_by_another_version_keeps_both_sources():
    train(ddpg, run_dir="run")
    mine = edited(ddpg, ("import copy\n", "import copy  # a remark\n"))
    mine.train(mine.Args(resume="run", total_timesteps=120))
    sources = [Path(f"run/source_step_{steps}.py").read_text() for steps in (0, 80)]
    assert sources == [Path(ddpg.__file__).read_text(), Path("mine.py").read_text()]


def test_on_a_terminal_stdout_is_left_to_a_debugger(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr(ddpg, "train", lambda args: print("(Pdb)") or {})
    assert helpers.main(ddpg, [], capsys)[1].out == "(Pdb)\n" + json.dumps({}) + "\n"
