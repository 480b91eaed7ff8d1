"""The probes' former place. It goes once tests/probe_envs.py imports reference_rl.check.probes."""

from reference_rl.check.probes import *  # noqa: F403
