"""How the readers refuse, and how they say what they did."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

MAX_UNPACKED_BYTES = 16 * 2**30  # for one source; a million D4RL rows take well under 1 GiB
DISCRETE = "its actions are discrete: docs/recipes/discrete.diff is CQL for those"


class DatasetError(ValueError):
    """A source that cannot be read, or not in one way only. The message names the cause and the remedy."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise DatasetError(message)


def require_size(unpacked_bytes: int) -> None:
    require(unpacked_bytes <= MAX_UNPACKED_BYTES, f"it is too large, at over {MAX_UNPACKED_BYTES:,} bytes: split it")


@contextmanager
def explained(errors: Any, context: str) -> Iterator:
    try:
        yield
    except errors as error:
        raise DatasetError(f"{context}: {error}") from error


def extra(module: str) -> Any:
    """Imports a module of the datasets extra. The six arrays need none, and pandas takes a while."""
    with explained(ImportError, f"this data needs pip install {module.split('.')[0]}, or the datasets extra"):
        return import_module(module)


def say(message: str) -> None:
    with suppress(OSError):  # a closed pipe is no reason to stop
        print(message, file=sys.stderr)
