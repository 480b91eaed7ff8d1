"""RLlib packs an array as base64 of an LZ4 frame of a pickle. Nothing that the pickle names is ever called."""

import base64
import io
import pickle
import re
from typing import Any

import numpy as np

from ..errors import explained, extra, require, require_size


class Inert:
    """Stands in for what a pickle asks to call, and only keeps the arguments."""

    def __init__(self, *args: Any) -> None:
        self.args, self.state = args, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        allowed = module.split(".")[0] == "numpy" and name in ("dtype", "_frombuffer", "_reconstruct", "ndarray")
        require(allowed, f"refusing to unpickle {module}.{name}: only arrays of numbers are read")
        return Inert


def unpacked(value: Any) -> Any:
    """Any value that is not packed stays as it is."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [unpacked(row) for row in value]
    if not isinstance(value, str | bytes) or value[:4] not in ("BCJN", b"BCJN"):  # LZ4's first bytes
        return value
    with explained(Exception, "holds a packed array"):
        lz4, frame = extra("lz4.frame"), base64.b64decode(value)
        require_size(lz4.get_frame_info(frame)["content_size"] or 255 * len(frame))  # LZ4 packs at most 255 to 1
        return array_of(ArrayUnpickler(io.BytesIO(lz4.decompress(frame))).load())


def array_of(call: Any) -> np.ndarray:
    if call.state:  # _reconstruct, from older pickle protocols
        _, shape, dtype, is_fortran, raw = call.state
        call.args = raw, dtype, shape, "F" if is_fortran else "C"
    raw, dtype, shape, order, *axes = call.args  # NumPy 2.4 adds the order of the axes, for a transposed array
    require(re.fullmatch(r"[biuf]\d+", dtype.args[0]), f"refusing the dtype {dtype.args[0]}: only numbers are read")
    x = np.frombuffer(raw, dtype.state[1] + dtype.args[0]).astype(dtype.args[0])
    return x.reshape(shape).transpose(*axes) if order == "K" else x.reshape(shape, order=order)
