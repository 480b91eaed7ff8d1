"""A stand-in for a GPU: tensors over CPU memory that say they are on cuda, and keep CUDA's rules.

They compute, refuse to mix with CPU tensors or to become numpy arrays, draw from a generator of their own, and count
the copies that wait for the device, in each direction. It cannot show speed, memory, or a missing kernel.
"""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda")
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__"}
DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "uniform_", "normal_", "exponential_"}
DRAWS |= {"multinomial"}


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # StandIn sees every call
    device, is_cuda, is_cpu = CUDA, True, False

    def __reduce_ex__(self, protocol):  # a checkpoint must not name this class
        with torch._C.DisableTorchFunction():
            return self.detach().as_subclass(torch.Tensor).__reduce_ex__(protocol)


class GpuParameter(GpuTensor, torch.nn.Parameter):
    pass


def on_gpu(result):
    for x in tree_leaves(result):
        if type(x) is torch.Tensor:
            x.__class__ = GpuTensor
    return result


def is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.copies, self.generator, self.largest = Counter(), torch.Generator(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there = [x for x in tensors if isinstance(x, GpuTensor)]
        here = [x for x in tensors if not isinstance(x, GpuTensor) and x.dim()]  # CUDA takes a CPU scalar as a number
        if function in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE  # set by "with device:"
        to_gpu = bool(there) if kwargs.get("device") is None or name == "_parse_to" else is_gpu(kwargs["device"])
        if there and name in ("nonzero", "where") and len(args) == 1:  # the host must learn the result's size
            self.copies["from"] += 1
        if to_gpu and "device" in kwargs:
            kwargs["device"] = "cpu"
            self.copies["to"] += name in ("tensor", "as_tensor") and not there

        if there and name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if there and name in READS:
            self.copies["from"] += 1
        elif name == "__set__" and there and isinstance(args[0], torch.nn.Parameter):  # how Module.to moves a weight
            args[0].__class__ = GpuParameter
        elif there and here and name != "_has_compatible_shallow_copy_type":
            may_cross = name == "copy_" or (name in ("__getitem__", "__setitem__") and isinstance(args[0], GpuTensor))
            if not may_cross:
                raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda and cpu")
            self.copies["to" if isinstance(args[0], GpuTensor) else "from"] += 1
            to_gpu = isinstance(args[0], GpuTensor)

        with self.own_generator(to_gpu and name in DRAWS):
            result = function(*args, **kwargs)
        if to_gpu and name == "empty":
            self.largest = max(self.largest, result.numel())
        return on_gpu(result) if to_gpu else result

    def move(self, name, tensor, *args, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (name, None, 0, 0)
        was_on_gpu = isinstance(tensor, GpuTensor)
        goes_to_gpu = was_on_gpu if device is None else is_gpu(device)
        self.copies["to" if goes_to_gpu else "from"] += was_on_gpu != goes_to_gpu and not (non_blocking and goes_to_gpu)
        result = tensor.to(dtype or tensor.dtype, copy=was_on_gpu != goes_to_gpu)
        return on_gpu(result) if goes_to_gpu else result

    @contextmanager
    def own_generator(self, active):
        if not active:
            yield
            return
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


@contextmanager
def stand_in_gpu():
    group = torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype

    def group_by_reported_device(lists, **options):  # torch asks C++, which knows where the memory really is
        return {(lists[0][0].device, dtype): x for (_, dtype), x in group(lists, **options).items()}

    with pytest.MonkeyPatch.context() as patch, StandIn() as gpu:
        patch.setattr(torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", group_by_reported_device)
        patch.setattr(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", group_by_reported_device)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(torch.cuda, "manual_seed", gpu.generator.manual_seed)
        patch.setattr(torch.cuda, "get_rng_state", lambda device: gpu.generator.get_state())
        patch.setattr(torch.cuda, "set_rng_state", lambda state, device: gpu.generator.set_state(state))
        yield gpu
