"""Stored runs name their env as benchmarks.plants:tank-v0. This import registers those ids."""

from reference_rl.plants.__main__ import main

if __name__ == "__main__":
    main()
