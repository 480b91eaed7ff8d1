"""What a check reports."""

import math
import textwrap
from typing import Any, NamedTuple


class Finding(NamedTuple):
    passed: bool
    expected: str
    found: str
    control: str = ""  # what a second run shows, if that rules out the usual causes


def near(what: str, found: float, expected: float, margin: float) -> Finding:
    return Finding(abs(found - expected) <= margin, f"{what} {expected:.3g} ± {margin:g}", f"{found:.2f}")


def between(what: str, found: float, low: float = -math.inf, high: float = math.inf) -> Finding:
    limits = f"from {low:g} to {high:g}"
    if high == math.inf:
        limits = f"above {low:g}"
    if low == -math.inf:
        limits = f"below {high:g}"
    return Finding(low <= found <= high, f"{what} {limits}", f"{found:.2f}")


def both(first: Finding, second: Finding) -> Finding:
    expected = f"{first.expected}, and {second.expected}"
    return Finding(first.passed and second.passed, expected, f"{first.found} and {second.found}")


class Problem(NamedTuple):  # of an env
    kind: str
    text: str  # one sentence, with the remedy
    is_fatal: bool = False


class Unusable(Exception):
    """A fatal problem of an env, behind which the check cannot look."""


def one_line(value: Any) -> str:
    return " ".join(str(value).split())


def shown(value: Any) -> str:
    """A user's value, short enough to stand in a sentence."""
    return textwrap.shorten(repr(value), 80, placeholder=" ...")
