"""--compile for the four scripts: turns a method, with its backward passes and Adam steps, into one graph."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.optim.adam import adam


def compile_methods(owner: Any, *names: str, error: type[Exception] = RuntimeError) -> None:
    """Compiles the methods of these names, in the owner and in any of its modules."""
    require_compiler(error)
    modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else [owner]
    for name in names:
        owners = [module for module in modules if hasattr(module, name)]
        owners = [module for module in owners if type(module) is type(owners[0])]
        graph = one_graph(getattr(type(owners[0]), name), variants=8 * len(owners))
        for module in owners:
            setattr(module, name, partial(call_with_stand_ins, graph, module, {}))


def one_graph(function: Callable[..., Any], variants: int = 8) -> Callable[..., Any]:
    """Compiles the function whole. What does not fit in one graph, or needs ever new ones, is an error."""
    torch._dynamo.config.trace_autograd_ops = True  # lets the graph hold backward
    torch._dynamo.config.record_runtime_overhead = False  # marks for the profiler, which slow every call
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"  # or torch 2.13 silently drops writes to a float64 scalar
    torch._dynamo.config.specialize_float = True  # which the line above needs: a Python float is always a constant
    options: Any = {
        "fallback_random": True,  # the same random numbers as without compiling
        "size_asserts": False,  # the shapes are checked once already, on the way in
        "cpp_wrapper": not torch.cuda.is_initialized(),  # on the CPU, the code between the kernels becomes C++ too
        "cpp.use_decompose_tanh": True,  # tanh(x) = 2 / (1 + exp(-2x)) - 1, which is quicker
    }
    limits: Any = {"recompile_limit": variants, "isolate_recompiles": True}  # an earlier run's graphs do not count
    return torch.compile(function, fullgraph=True, options=options, **limits)


def call_with_stand_ins(graph: Any, owner: Any, stand_ins: dict[str, Any], *inputs: Any, **options: Any) -> Any:
    """Only while the graph runs, each Adam gives way to its stand-in. So schedulers and checkpoints see the Adam."""
    for name, value in vars(owner).items():
        if name not in stand_ins and type(value) in (torch.optim.Adam, torch.optim.AdamW):
            stand_ins[name] = TraceableAdam(value)
    for name, stand_in in stand_ins.items():
        stand_in.read_settings()
        vars(owner)[name] = stand_in
    try:
        return graph(owner, *inputs, **options)
    finally:
        for name, stand_in in stand_ins.items():
            vars(owner)[name] = stand_in.optimizer
        # Once it has traced a weight without a gradient, torch 2.13 would read every later None from that weight.
        torch._dynamo.variables.ConstantVariable.create(None).source = None


class TraceableAdam:
    """Steps an Adam's own state by torch's functional Adam. The optimiser's methods would each break the graph."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.weights = []  # each with its moments, and the index of its group
        for index, group in enumerate(optimizer.param_groups):
            for x in group["params"]:
                fresh = {"step": x.new_zeros(()), "exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
                optimizer.state[x] = optimizer.state[x] or fresh
                self.weights.append((x, optimizer.state[x], index))

    def read_settings(self) -> None:
        """What a schedule moves goes in as a tensor, since each new Python number would need a new graph."""
        self.settings = []
        for group in self.optimizer.param_groups:
            as_tensor = group["params"][0].new_tensor
            fixed = {x: group[x] for x in ("eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")}
            lr = max(group["lr"], 1e-30)  # this form of Adam divides by the rate
            beta1, beta2 = group["betas"]
            self.settings.append(dict(fixed, lr=as_tensor(lr), beta1=as_tensor(beta1), beta2=beta2))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for x, _, _ in self.weights:
            x.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for x, state, group_index in self.weights:
            if x.grad is not None:
                mean, square, step = state["exp_avg"], state["exp_avg_sq"], state["step"]
                settings = self.settings[group_index]
                adam([x], [x.grad], [mean], [square], [], [step], foreach=False, capturable=True, **settings)


def require_compiler(error: type[Exception]) -> None:
    if torch.__version__ < "2.13":
        raise error(f"--compile needs torch 2.13 or later, not {torch.__version__}")
    try:
        import_module("torch._inductor.cpp_builder").get_cpp_compiler()
    except RuntimeError as cause:
        raise error("--compile needs a C++ compiler: install g++, or name another in the variable CXX") from cause
