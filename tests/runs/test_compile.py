"""--compile gives the plain run's results, or fails loudly. Most tests trace the graphs, but skip the C++."""

from functools import partial

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.utils import counters
from torch._inductor.cpp_builder import cpp_compiler_search
from torch.optim.lr_scheduler import OneCycleLR

import cql
import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import SCRIPTS, budget, checkpoint, close, each, probe, train, weights
from test_changed_copies import after_init
from test_schedules import add_link

pytestmark = pytest.mark.slow
TINY = {"hidden_sizes": (4,), "eval_episodes": 0}
SCHEDULED = {  # with every rate on the move
    ddpg: {"anneal_lr_after": 0, "prioritized": True, "utd_ratio": 0.2, "weight_decay": 0.01},
    cql: {"lagrange_target": 1.0, "updates_per_iter": 4, "actor_decay": 0.1},
    ppo: {"update_epochs": 1, "anneal_lr": "cosine"},
    central: {"update_epochs": 1, "anneal_lr": "linear"},
}


@pytest.fixture
def backend(monkeypatch):
    def choose(name, plain=torch.compile):
        monkeypatch.setattr(torch, "compile", lambda function, options, **rest: plain(function, backend=name, **rest))

    counters.clear()
    return choose


def layout(run_dir):
    saved = checkpoint(run_dir)
    groups = [x["param_groups"] for x in saved["parts"].values() if "param_groups" in x]
    return list(saved["parts"]["agent"]), sorted(saved["numbers"]), groups


@pytest.mark.parametrize(("script", "graphs"), [(ddpg, 4), (cql, 3), (ppo, 2), (central, 2)])
def test_a_compiled_run_is_the_plain_one_and_resumes_as_one(script, graphs, backend, monkeypatch):
    backend("aot_eager")
    add_link(monkeypatch, lambda x: OneCycleLR(x, 1e-2, total_steps=9))  # in ppo_lr_schedule, it moves the momentum
    settings = TINY | SCHEDULED[script] | ({} if script is central else probe(script, "Walk"))
    for folder in ("plain", "compiled"):
        train(script, 3, run_dir=folder, compile=folder == "compiled", **settings)
        script.train(script.Args(resume=folder, compile=False, **budget(script, 4)))
    close(weights("compiled"), weights("plain"), 1e-4)
    assert layout("compiled") == layout("plain") and counters["stats"]["unique_graphs"] == graphs


def test_the_real_compiler_gives_the_plain_run():
    try:
        ppo.require_compiler()
    except ppo.BadInput as error:
        pytest.skip(str(error))
    for folder in ("plain", "compiled"):
        train(ppo, 1, run_dir=folder, update_epochs=1, **TINY)
        ppo.train(ppo.Args(resume=folder, compile=folder == "compiled", total_timesteps=120))
    close(weights("compiled"), weights("plain"), 1e-4)


def count_in_python(self):
    self.count += 1
    self.total.add_(self.count)


def count_in_a_float64_scalar(self):
    self.total.add_(2)


def branch_on_a_counter(self):
    self.turn = not self.turn
    if self.turn:
        self.total.add_(1)


def branch_on_a_loss(self):
    if self.extra.sum() > 0:
        self.total.add_(1)


def step_another(name):
    def step(self):
        getattr(self, name).zero_grad()
        self.extra.square().sum().backward()
        getattr(self, name).step()
        self.total.add_(self.extra.grad.sum())

    return step


@pytest.mark.parametrize(
    ("change", "works"),
    [
        (count_in_python, False),
        (count_in_a_float64_scalar, True),
        (branch_on_a_counter, True),
        (branch_on_a_loss, False),
        (step_another("adam"), True),
        (step_another("sgd"), False),
    ],
)
def test_a_researchers_change_works_or_fails_loudly(change, works, backend, monkeypatch):
    def add_state(agent):
        agent.count, agent.turn = 0, False
        agent.total = torch.nn.Buffer(torch.zeros((), dtype=torch.float64))
        agent.extra = torch.nn.Parameter(torch.ones(2))
        agent.adam, agent.sgd = torch.optim.Adam([agent.extra], 0.01), torch.optim.SGD([agent.extra], 0.01)

    def total(compiled):
        agent = ppo.Agent(ppo.Args(**TINY), {"obs_size": 1, "counts": 2, "start": 0, "dtype": "int64"})
        if compiled:
            ppo.compile_updates("update", agent)
        for _ in range(12):
            agent.update()
        return agent.total.item()

    backend("aot_eager")
    after_init(monkeypatch, ppo.Agent, add_state)
    monkeypatch.setattr(ppo.Agent, "update", change)
    if works:
        close(total(compiled=True), total(compiled=False), 1e-3)
    else:
        with pytest.raises((TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)):
            total(compiled=True)


def test_a_weight_without_a_gradient_leaves_later_graphs_alone(backend):
    backend("eager")
    train(cql, 1, compile=True, updates_per_iter=1, **TINY)  # without --lagrange-target, its multiplier has none
    assert ddpg.one_graph(lambda x: (x + 1, None))(torch.zeros(())) == (1, None)


def test_a_rate_of_zero_moves_nothing(backend):
    backend("aot_eager")
    settings = {"learning_rate": 0.0, "vf_coef": 0.0, "update_epochs": 1, **TINY}  # the critic's gradient is 0 too
    close(*(weights(train(ppo, 1, compile=x, **settings)["run_dir"]) for x in (True, False)))


@each(SCRIPTS)
@pytest.mark.parametrize("lack", ["C\\+\\+ compiler", "torch 2.13"])
def test_what_is_missing_is_named_before_any_work(script, lack, monkeypatch, tmp_path):
    if "torch" in lack:
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    else:
        monkeypatch.setattr("torch._inductor.cpp_builder.get_cpp_compiler", partial(cpp_compiler_search, ("nothing",)))
    with pytest.raises(script.BadInput, match=f"--compile needs (a )?{lack}"):
        train(script, compile=True)
    assert not list(tmp_path.iterdir())
