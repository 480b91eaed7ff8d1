"""--compile for the four scripts: turns a method, with its backward passes and Adam steps, into one graph.

A compiled method does what the plain one does, but for rounding, or it stops with a sentence. Before each call, torch
checks that the Python state which the graph assumed still holds, and the graph reads its tensors afresh.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch._dynamo as dynamo
from torch import Tensor, fx, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.compiler import is_dynamo_compiling

OLDEST_TORCH = "2.11"
VARIANTS = 8  # the graphs that one module's method may need, such as with and without the actor's step
OPTIONS = {
    "fallback_random": True,  # the same random numbers as without compiling
    "loop_ordering_after_fusion": False,  # on a GPU, torch 2.11 fails in it
    "size_asserts": False,  # the shapes are checked once already, on the way in
    "cpp.use_decompose_tanh": True,  # tanh(x) = 2 / (1 + exp(-2x)) - 1, which is quicker
    "cpp.vec_isa_ok": True,  # spares seconds of trial builds; a compiler that lacks the CPU's instructions fails anyway
    "pattern_matcher": False,  # its patterns take seconds to load, and are for large models
}
SWAPS_DRAWS = torch.__version__ < "2.13"  # of random numbers, when it reorders a graph
DROPS_SCALAR_WRITES = torch.__version__ < "2.14.1"  # to a float64 scalar, silently, in a pass that can be switched off
LEAKS_NONE = torch.__version__ < "2.16"  # after a weight without a gradient, it reads every None from that weight
ADAMS = {torch.optim.Adam, torch.optim.AdamW}
BARE_LAYERS = {nn.Linear, nn.LayerNorm, nn.ReLU, nn.Tanh}  # most of an agent's modules; they hold no optimiser
NO_GRAPH = object()
serial_numbers = itertools.count()


def compile_methods(owner: Any, update: str, *others: str, error: type[Exception] = RuntimeError) -> None:
    """Compiles these methods of the owner, or else of its modules. Only the first may step optimisers.

    What cannot be compiled is raised as `error`.
    """
    if torch.__version__ < OLDEST_TORCH:
        raise error(f"--compile needs torch {OLDEST_TORCH} or later, not {torch.__version__}")
    on_cpu = all(x.is_cpu for x in (owner.parameters() if isinstance(owner, nn.Module) else columns_of(owner)))
    for name in (update, *others):
        holders = [owner] if hasattr(owner, name) else [x for x in owner.modules() if hasattr(x, name)]
        graph = one_graph(getattr(type(holders[0]), name), VARIANTS * len(holders), on_cpu)
        for holder in holders:
            setattr(holder, name, CompiledMethod(graph, holder, name, name == update, error))
    if isinstance(owner, nn.Module) and type(owner).train is nn.Module.train:
        vars(owner)["train"] = partial(set_mode, owner)


def one_graph(function: Callable[..., Any], variants: int, on_cpu: bool) -> Callable[..., Any]:
    """Compiles the function whole. What does not fit in one graph, or needs ever new ones, is an error."""
    config: Any = dynamo.config
    config.trace_autograd_ops = True  # lets the graph hold backward
    config.record_runtime_overhead = False  # marks for the profiler, which slow every call
    config.specialize_float = True  # a Python float is always a constant
    config.recompile_limit = max(config.recompile_limit, variants)
    if DROPS_SCALAR_WRITES:
        os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"
        if hasattr(dynamo.utils, "_is_tensorify_enabled"):  # it may remember the variable from an earlier torch.compile
            dynamo.utils._is_tensorify_enabled.cache_clear()

    def call(*inputs: Any, **options: Any) -> Any:
        return function(*inputs, **options) if is_dynamo_compiling() else NO_GRAPH

    # torch counts graphs by code object, so with a new one, those of earlier runs do not count.
    call.__code__ = call.__code__.replace(co_name=f"{function.__name__}_{next(serial_numbers)}")
    # Between the kernels runs no Python, but C++; or on a GPU, a CUDA graph, which launches them all at once.
    options: Any = OPTIONS | {"cpp_wrapper": on_cpu, "triton.cudagraphs": not on_cpu}
    if SWAPS_DRAWS:
        options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
        options |= {"post_grad_custom_post_pass": DrawsFirst()}
    compiled = torch.compile(call, fullgraph=True, backend=build, options=options)

    def run(*inputs: Any, **options: Any) -> Any:
        """Setting up torch's compiler takes longer than a small graph does. So first try the graphs that exist."""
        usual = set_eval_frame(False)  # a function now runs as a graph whose assumptions hold, or else as it is
        try:
            result = call(*inputs, **options)
        finally:
            set_eval_frame(usual)
        if result is not NO_GRAPH:
            return result
        try:
            result = compiled(*inputs, **options)
        finally:
            if LEAKS_NONE:
                dynamo.variables.ConstantVariable.create(None).source = None
        return function(*inputs, **options) if result is NO_GRAPH else result  # as under TORCH_COMPILE_DISABLE=1

    return run


def build(module: fx.GraphModule, inputs: Any, options: dict[str, Any]) -> Any:
    """torch's default compiler, after two operations are written out, so that it can fuse their parts with others."""
    graph: Any = module.graph
    as_proxy: Any = fx.proxy.GraphAppendingTracer(graph).proxy
    for function, written_out in {nn.functional.linear: linear, torch._foreach_norm: norms}.items():
        for node in graph.find_nodes(op="call_function", target=function):
            with graph.inserting_before(node):
                result = written_out(*fx.map_arg(node.args, as_proxy), **fx.map_arg(node.kwargs, as_proxy))
            node.replace_all_uses_with(result.node)
            graph.erase_node(node)
    module.recompile()
    built = torch._inductor.compile(module, inputs, options)
    return partial(with_own_outputs, built) if options["triton.cudagraphs"] else built


def with_own_outputs(cuda_graph: Any, *inputs: Any) -> list:
    """The next CUDA graph writes over this one's outputs, so each is copied. An input that comes back stays itself."""
    torch.compiler.cudagraph_mark_step_begin()
    given = {x.data_ptr() for x in inputs if isinstance(x, Tensor)}
    return [x.clone() if isinstance(x, Tensor) and x.data_ptr() not in given else x for x in cuda_graph(*inputs)]


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = input @ weight.t()
    return product if bias is None else product + bias.type_as(product)


def norms(tensors: Any, ord: float = 2, dtype: Any = None) -> Any:  # for clip_grad_norm_
    return torch.stack([torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]).unbind()


class DrawsFirst(CustomGraphPass):
    """Moves the random draws, with what they need, to a graph's start. There, no fused kernel pulls one forward."""

    def __call__(self, graph: fx.Graph) -> None:
        placed = graph.find_nodes(op="placeholder")

        def place(node: fx.Node) -> None:
            if node not in placed:
                for needed in node.all_input_nodes:
                    place(needed)
                placed[-1].append(node)
                placed.append(node)

        for node in list(graph.nodes):
            if placed and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                place(node)

    def uuid(self) -> str:  # for torch's cache
        return "draws first"


class CompiledMethod:
    def __init__(self, graph: Any, holder: Any, name: str, steps_optimizers: bool, error: type[Exception]) -> None:
        self.graph, self.holder, self.name, self.error = graph, holder, name, error
        self.steps_optimizers = steps_optimizers
        self.is_new = True

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if is_dynamo_compiling():  # another compiled method calls this one, which becomes part of its graph
            return getattr(type(self.holder), self.name)(self.holder, *inputs, **options)
        try:
            with stand_ins(self.holder) if self.steps_optimizers else nullcontext():
                if self.is_new:
                    self.is_new = False
                    mark_lasting_tensors(self.holder, *inputs)
                return self.graph(self.holder, *inputs, **options)
        except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as failure:
            raise self.error(explanation(failure, self.name)) from failure


def explanation(failure: Exception, name: str) -> str:
    text = str(failure)
    if re.search(r"C\+\+ compile", text):
        complaint = re.search(r"error: (?!\s*$).*", text.partition("Output:")[2])
        detail = f" ({complaint[0]})" if complaint else ""
        return f"--compile needs a recent C++ compiler and Python's headers, such as g++ and python3-dev{detail}"
    if isinstance(failure, dynamo.exc.FailOnRecompileLimitHit) or "recompile" in text.partition("\n")[0].lower():
        cause = "it reads a Python value that keeps changing, so keep that in an nn.Buffer"
    elif re.search(r"zero_grad\(|torch[/\\]optim[/\\]", text):
        cause = "an optimiser must be an Adam or AdamW without hooks, and an attribute of one of the agent's modules"
    else:
        inner = getattr(failure, "inner_exception", failure)
        cause = str(inner).strip().partition("\n")[0] or f"{type(inner).__name__} in torch's compiler"
    places = re.findall(r'File "(.*)", line (\d+)', text.partition("from user code:")[2])
    own = [f" at {path}:{line}" for path, line in places if path != __file__ and not path.startswith(torch.__path__[0])]
    return f"--compile cannot compile {name}{own[-1] if own else ''}: {cause}. Change that, or drop --compile"


def mark_lasting_tensors(*things: Any) -> None:
    """Tells torch of the tensors outside the modules: those of a replay buffer or a dataset, and the Adams' states."""
    stores = [x for x in things if hasattr(x, "__dict__") and not isinstance(x, nn.Module | Tensor)]
    lasting = [x for store in stores for x in (*vars(store).values(), *columns_of(store))]
    lasting += [x for adam in TraceableAdam.known for state in adam.state.values() for x in state.values()]
    for x in lasting:
        if isinstance(x, Tensor) and x.is_cuda:  # or a CUDA graph would work on a copy, made anew for every call
            dynamo.mark_static_address(x, guard=False)
    for store in stores:
        for column in columns_of(store):  # so that another budget or dataset reuses the code
            dynamo.maybe_mark_dynamic(column, 0)


def columns_of(store: Any) -> Iterator[Tensor]:
    for value in vars(store).values():
        if isinstance(value, dict):
            yield from (x for x in value.values() if isinstance(x, Tensor) and x.dim())


def set_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    """As Module.train, which spends most of its time in looking for parameters and buffers named `training`."""
    vars(module)["training"] = mode
    waiting: list[Any] = list(module._modules.values())  # children() takes five times as long
    for child in waiting:
        if getattr(type(child), "train", None) is nn.Module.train:
            vars(child)["training"] = mode
            waiting += child._modules.values()
        elif child is not None:
            child.train(mode)
    return module


@contextmanager
def stand_ins(holder: Any) -> Iterator[None]:
    """Only while a graph runs, each Adam gives way to a stand-in. So schedulers and checkpoints see the Adam.

    They are looked for in every call, since a script may replace an optimiser or a network at any time.
    """
    places, waiting = [], [holder]
    for module in waiting:
        if type(module) not in BARE_LAYERS:
            attributes = getattr(module, "__dict__", {})
            places += [(attributes, name, x) for name, x in attributes.items() if type(x) in ADAMS]
            waiting += attributes.get("_modules", {}).values()
    try:
        for attributes, name, optimizer in places:
            if not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks):
                attributes[name] = TraceableAdam.of(optimizer)
        yield
    finally:
        for attributes, name, optimizer in places:
            if isinstance(attributes.get(name), TraceableAdam):
                attributes[name] = optimizer


class TraceableAdam:
    """Takes Adam's step on an optimiser's own state. The optimiser's own methods would each break the graph."""

    known: WeakKeyDictionary = WeakKeyDictionary()

    def __init__(self) -> None:
        self.groups: list[dict[str, Any]] = []
        self.states: list[list[dict[str, Tensor]]] = []  # by group and weight
        self.scheduled: list[Tensor] = []  # by group, [lr, *betas]: as Python numbers, each value would need a graph
        self.last_scheduled: list[list[float]] = []

    @classmethod
    def of(cls, optimizer: Any) -> "TraceableAdam":
        if optimizer not in cls.known:
            cls.known[optimizer] = cls()
        stand_in = cls.known[optimizer]
        stand_in.groups = groups = optimizer.param_groups
        stand_in.states = [[state_of(x, group, optimizer) for x in group["params"]] for group in groups]
        scheduled = [[float(x) for x in (group["lr"], *group["betas"])] for group in groups]
        if scheduled != stand_in.last_scheduled:
            device = groups[0]["params"][0].device
            stand_in.scheduled = [torch.tensor(x, dtype=torch.float64).to(device, non_blocking=True) for x in scheduled]
            stand_in.last_scheduled = scheduled
        return stand_in

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.groups:
            for x in group["params"]:
                x.grad = None if set_to_none or x.grad is None else torch.zeros_like(x)

    @torch.no_grad()
    def step(self) -> None:
        for group, states, scheduled in zip(self.groups, self.states, self.scheduled, strict=True):
            pairs = [(x, state) for x, state in zip(group["params"], states, strict=True) if x.grad is not None]
            if pairs:
                adam_step(pairs, group, scheduled)


def state_of(x: Tensor, group: dict[str, Any], optimizer: Any) -> dict[str, Tensor]:
    state = optimizer.state[x]
    if not state:
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
        state.update({name: torch.zeros_like(x) for name in moments}, step=torch.zeros((), device=x.device))
    return state


def adam_step(pairs: list[tuple[Any, dict[str, Tensor]]], group: dict[str, Any], scheduled: Tensor) -> None:
    """As torch's functional Adam, whose compiled form takes the powers of the betas anew for every weight's element."""
    lr, beta1, beta2 = scheduled.unbind()
    decay = group["weight_decay"]
    steps = torch.stack([state["step"].add_(1).to(scheduled) for _, state in pairs])
    step_size, correction = torch.stack([lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()]).float()
    for i, (x, state) in enumerate(pairs):
        grad = -x.grad if group["maximize"] else x.grad
        if decay and group["decoupled_weight_decay"]:
            x.mul_(1 - lr * decay)
        elif decay:
            grad = grad + decay * x
        mean = state["exp_avg"].add_((1 - beta1) * (grad - state["exp_avg"]))
        square = state["exp_avg_sq"].mul_(beta2).add_((1 - beta2) * grad * grad)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        x.sub_(step_size[i] * mean / (square.sqrt() * correction[i] + group["eps"]))
