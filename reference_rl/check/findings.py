"""What a check reports."""

import math
from typing import NamedTuple


class Finding(NamedTuple):
    passed: bool
    expected: str
    found: str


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
