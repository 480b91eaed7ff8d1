"""Writes a plant's log into the current folder."""

import sys
from typing import Any

import numpy as np

from reference_rl.plants import PLANTS, record


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in PLANTS:
        sys.exit(f"usage: python -m reference_rl.plants {{{','.join(PLANTS)}}}")
    log: dict[str, Any] = record(PLANTS[sys.argv[1]]())
    np.savez(f"{sys.argv[1]}.npz", **log)


if __name__ == "__main__":
    main()
