"""--compile gives the plain run's results, or stops with a sentence. Most tests trace the graphs, but skip the C++."""

import copy
import os
import shutil
import sys

import pytest
import torch
from torch import nn
from torch._dynamo import lookup_backend
from torch._dynamo.utils import counters

import cql
import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import ENVIRONMENT, budget, checkpoint, close, flags, probe, run, small, train, weights
from reference_rl.compiling import compile_methods

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TINY = {"hidden_sizes": (4,), "eval_episodes": 0}
SCHEDULED = {  # with every rate on the move
    ddpg: {"anneal_lr_after": 0, "prioritized": True, "utd_ratio": 0.2, "weight_decay": 0.01},
    cql: {"lagrange_target": 1.0, "updates_per_iter": 4, "actor_decay": 0.1},
    ppo: {"update_epochs": 1, "anneal_lr": "cosine"},
    central: {"update_epochs": 1, "anneal_lr": "linear"},
}


@pytest.fixture
def backend(monkeypatch):
    def choose(name):
        compiler = lookup_backend(name)
        monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: compiler(graph, inputs))

    counters.clear()
    return choose


def layout(run_dir):
    parts = checkpoint(run_dir)["parts"]
    return list(parts["agent"]), [x["param_groups"] for x in parts.values() if "param_groups" in x]


@pytest.mark.parametrize(("script", "graphs"), [(ddpg, 4), (cql, 2), (ppo, 2), (central, 2)])
def test_a_compiled_run_is_the_plain_one_and_resumes_as_one(script, graphs, backend):
    backend("aot_eager")
    settings = TINY | SCHEDULED[script] | ({} if script is central else probe(script, "Walk"))
    for folder in ("plain", "compiled"):
        train(script, 3, run_dir=folder, compile=folder == "compiled", **settings)
        script.train(script.Args(resume=folder, compile=False, **budget(script, 4)))
    close(weights("compiled"), weights("plain"), 1e-4)
    assert layout("compiled") == layout("plain") and 0 < counters["stats"]["unique_graphs"] <= graphs


@needs_compiler
def test_the_real_compiler_gives_the_plain_run():
    for folder in ("plain", "compiled"):
        train(ppo, 1, run_dir=folder, update_epochs=1, **TINY)
        ppo.train(ppo.Args(resume=folder, compile=folder == "compiled", total_timesteps=120))
    close(weights("compiled"), weights("plain"), 1e-4)


@needs_gpu
@pytest.mark.parametrize("script", SCHEDULED)
def test_cuda_graphs_give_the_plain_run(script):
    counters.clear()
    settings = TINY | SCHEDULED[script] | ({} if script is central else probe(script, "Walk"))
    for folder in ("plain", "compiled"):
        train(script, 3, run_dir=folder, cuda=True, compile=folder == "compiled", **settings)
        script.train(script.Args(resume=folder, **budget(script, 5)))
    close(weights("compiled"), weights("plain"), 1e-3)
    assert not counters["inductor"]["cudagraph_skips"]


@needs_compiler
def test_the_real_compiler_keeps_the_order_of_random_draws():
    class Drawing(nn.Module):
        def draw(self):
            first, second = torch.randint(9, (3,)), torch.randn(3)
            return second.exp().sum() * torch.rand(3) + first

    drawing, results = Drawing(), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(drawing.draw())
        compile_methods(drawing, "draw")
    close(*results, 1e-4)


def test_a_shared_critics_pieces_compile(backend):
    backend("aot_eager")
    settings = TINY | {"share_parameters": True, "num_envs": 21, "num_steps": 100, "num_minibatches": 1}
    for folder in ("plain", "compiled"):
        central.train(central.Args(run_dir=folder, compile=folder == "compiled", stop_iters=1, **settings))
    close(weights("compiled"), weights("plain"), 1e-4)


def test_another_budget_gives_the_same_graph(backend):
    codes = []
    backend(lambda graph, inputs: codes.append(graph.code) or graph)
    for rows in (600, 900):
        args, spaces = ddpg.Args(total_timesteps=rows), {"obs_size": 2, "low": [0.0]}
        buffer = ddpg.ReplayBuffer(args, spaces, torch.device("cpu"))
        buffer.size.fill_(1)
        compile_methods(buffer, "sample")
        buffer.sample()
    assert len(codes) == 2 and codes[0] == codes[1] and "600" not in codes[0]


class Learner(nn.Module):
    """What researchers' copies do, in miniature."""

    def __init__(self, make_optimizer=torch.optim.Adam, also=None, device="cpu"):
        super().__init__()
        self.make_optimizer, self.also, self.device = make_optimizer, also, device
        self.count, self.turn = 0, False
        self.total = nn.Buffer(torch.zeros((), dtype=torch.float64, device=device))
        self.renew()

    def renew(self):
        self.net = nn.Linear(2, 1, device=self.device)
        self.optimizer = self.make_optimizer(self.net.parameters(), 0.05)

    def update(self):
        self.optimizer.zero_grad()
        (self.net(torch.ones(2, device=self.device)) - 1).square().sum().backward()
        self.optimizer.step()
        if self.also:
            self.also(self)


def outcome(compiled, meanwhile=None, **options):
    torch.manual_seed(0)
    learner = Learner(**options)
    renew_the_submodule(learner)
    if compiled:
        compile_methods(learner, "update", error=ddpg.BadInput)
    for step in range(24):
        if meanwhile and step % 2 == 1 and step < 21:  # more often than torch would compile anew
            meanwhile(learner)
        learner.update()
    steps = [state["step"].item() for state in learner.optimizer.state.values()]
    return [*torch.cat([x.flatten() for x in learner.state_dict().values()]).tolist(), *steps]


def two_groups(weights, lr):
    first, second = weights
    groups = [{"params": [first], "weight_decay": 0.3}, {"params": [second], "lr": 0.2, "amsgrad": True}]
    return torch.optim.AdamW(groups, lr, betas=(0.8, 0.5))


def with_a_hook(weights, lr):
    optimizer = torch.optim.Adam(weights, lr)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


def new_adam(self):
    self.optimizer = torch.optim.Adam(self.net.parameters(), 0.05)


def move_the_rate_and_momentum(self):
    group = self.optimizer.param_groups[0]
    group.update(lr=0.8 * group["lr"], betas=(0.9 * group["betas"][0], 0.999))


def renew_the_submodule(self):
    self.inner = Learner(device=self.device)


def keep_a_tensor(self):
    self.latest = 2 * self.net.bias.detach()


def use_the_kept_tensors(self):
    self.kept = [*getattr(self, "kept", []), self.latest, self.net.bias.grad]
    self.total += sum(self.kept).sum()


def flip_a_flag(self):
    self.turn = not self.turn
    if self.turn:
        self.total.add_(1)


def count_in_python(self):
    self.count += 1
    self.total.add_(self.count)


def branch_on_a_weight(self):
    if self.net.bias.sum() > 0:
        self.total.add_(1)


CHANGES = {
    "several groups": {"make_optimizer": two_groups},
    "a loss to maximise": {"make_optimizer": lambda *x: torch.optim.Adam(*x, maximize=True, weight_decay=0.1)},
    "a new Adam": {"meanwhile": new_adam},
    "a new network": {"meanwhile": Learner.renew},
    "a cleared state": {"meanwhile": lambda self: self.optimizer.state.clear()},
    "a loaded state": {"meanwhile": lambda x: x.optimizer.load_state_dict(copy.deepcopy(x.optimizer.state_dict()))},
    "a scheduler": {"meanwhile": move_the_rate_and_momentum},
    "an Adam in a submodule": {"also": lambda self: self.inner.update()},
    "a new submodule": {"also": lambda x: x.inner.update(), "meanwhile": renew_the_submodule},
    "a tensor that is kept": {"also": keep_a_tensor, "meanwhile": use_the_kept_tensors},
    "a flag that flips": {"also": flip_a_flag},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_researchers_change_gives_the_plain_result(change, backend):
    backend("aot_eager")
    close(outcome(True, **CHANGES[change]), outcome(False, **CHANGES[change]), 1e-4)


@needs_gpu
@pytest.mark.parametrize("change", CHANGES)
def test_a_researchers_change_gives_the_plain_result_in_cuda_graphs(change):
    close(outcome(True, device="cuda", **CHANGES[change]), outcome(False, device="cuda", **CHANGES[change]), 1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"also": count_in_python}, "keeps changing.*nn.Buffer"),
        ({"also": branch_on_a_weight}, r"at .*test_compile.py:\d+: Data-dependent"),
        ({"make_optimizer": torch.optim.SGD}, "must be an Adam"),
        ({"make_optimizer": with_a_hook}, "without hooks"),
    ],
)
def test_what_cannot_be_compiled_stops_with_a_sentence(options, cause, backend):
    backend("eager")
    with pytest.raises(ddpg.BadInput, match=f"^--compile cannot compile update.*{cause}.*drop --compile$"):
        outcome(True, **options)


def test_an_earlier_compile_in_the_process_loses_no_write_to_a_scalar():
    program = """
import torch
from reference_rl.compiling import compile_methods
torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(2))
torch._inductor.compile = lambda graph, inputs, options: torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
class Counter(torch.nn.Module):
    def update(self):
        self.total.add_(2)
counter = Counter()
counter.total = torch.nn.Buffer(torch.zeros((), dtype=torch.float64))
compile_methods(counter, "update")
counter.update()
print(counter.total.item())
"""
    environment = {name: x for name, x in ENVIRONMENT.items() if name != "TENSORIFY_PYTHON_SCALARS"}
    assert run([sys.executable, "-c", program], env=environment).stdout == "2.0\n"


def test_a_weight_without_a_gradient_leaves_later_graphs_alone(backend):
    def with_a_spare(weights, lr):
        return torch.optim.Adam([*weights, nn.Parameter(torch.ones(1))], lr)

    backend("eager")
    outcome(True, make_optimizer=with_a_spare)
    assert torch.compile(lambda x: (x + 1, None), backend="eager")(torch.zeros(())) == (1, None)


def test_one_compiled_method_may_call_another(backend):
    class Counting(Learner):
        def count_up(self):
            self.total.add_(1)

    backend("eager")
    learner = Counting(also=lambda self: self.count_up())
    compile_methods(learner, "update", "count_up")
    for method in (learner.update, learner.count_up) * 3:
        method()
    assert learner.total == 6


def test_with_torchs_compiler_switched_off_the_plain_method_runs():
    with torch.compiler.set_stance("force_eager"):
        close(outcome(True), outcome(False), 1e-4)


def test_a_graph_that_exists_runs_without_the_compiler(backend, monkeypatch):
    def compile(*inputs, plain=torch.compile, **options):
        compiled = plain(*inputs, **options)
        return lambda *inputs: entered.append(1) or compiled(*inputs)

    entered = []
    backend("eager")
    monkeypatch.setattr(torch, "compile", compile)
    outcome(True)
    assert len(entered) == counters["stats"]["unique_graphs"] == 1


def test_the_modes_still_switch():
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    learner = Learner()
    learner.layers = nn.Sequential(nn.Dropout(), Frozen())
    compile_methods(learner, "update")
    assert [x.training for x in learner.train().layers] == [True, False]
    assert not any(x.training for x in learner.eval().modules())


@pytest.mark.parametrize(("on_cpu", "device"), [(True, "cpu"), (False, "meta")])
def test_the_weights_device_decides_on_the_cpp_wrapper(on_cpu, device, monkeypatch):
    asked = {}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # as after any Adam step, where there is a GPU
    monkeypatch.setattr(torch, "compile", lambda function, options, **_: asked.update(options))
    compile_methods(Learner().to(device), "update")
    assert (asked["cpp_wrapper"], asked["triton.cudagraphs"]) == (on_cpu, not on_cpu)


def test_an_old_torch_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(ddpg.BadInput, match="--compile needs torch 2.11"):
        train(ddpg, compile=True)
    assert not os.listdir()


@needs_compiler
def test_a_compiler_that_cannot_build_is_refused_and_leaves_the_folder_free(tmp_path):
    compiler = tmp_path / "g++"
    failure = "echo 'fatal error: Python.h: No such file' >&2; exit 1"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *.cpp*|*.h*) {failure};; esac\nexec {shutil.which("g++")} "$@"\n')
    compiler.chmod(0o755)
    environment = ENVIRONMENT | {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    settings = small(ppo, 1, run_dir="run", **TINY)
    done = run([sys.executable, ppo.__file__, *flags(settings), "--compile"], 2, env=environment)
    assert "needs a recent C++ compiler" in done.stderr.splitlines()[-1] and "Python.h" in done.stderr.splitlines()[-1]
    assert ppo.train(ppo.Args(**settings))["steps"] == 40
