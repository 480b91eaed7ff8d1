"""Writes a tiny checkpoint of each script, stopped halfway down an annealed rate. Once written, it never changes.

PYTHONPATH=RELEASE:RELEASE/tests python tools/make_fixtures.py tests/fixtures/format-4/release-0.3.0

RELEASE is a checkout of the release whose runs are to be kept.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import helpers
from helpers import ddpg, ppo_lr_schedule


def write(name, script, obs, **settings):
    with tempfile.TemporaryDirectory() as run_dir:
        args = script.Args(**helpers.small(script, 4, hidden_sizes=(4,), run_dir=run_dir, **settings))
        result = script.train(args, on_evaluation=lambda steps, _: steps >= 2 * helpers.UNIT)
        action = helpers.predict(script, script.load(run_dir), obs).tolist()
        expected = {"obs": obs, "action": action, "value": float(helpers.value(script, result, obs))}
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True)
        shutil.copy(Path(run_dir, "checkpoint.pt"), folder)
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")


ANNEALED = {"anneal_lr": "linear", "eval_every": 1}
ANNEALED_DDPG = {"anneal_lr_after": 0, "eval_every": helpers.UNIT, "prioritized": True}
for script in helpers.SCRIPTS:
    annealed = ANNEALED_DDPG if script is ddpg else ANNEALED
    write(script.__name__, script, [0.3], **annealed, **helpers.probe(script, "Walk"))
if hasattr(ppo_lr_schedule.Args, "native_envs"):  # a flag up to release 0.3.0
    write("native-envs", ppo_lr_schedule, [0.3] * 4, native_envs=True, **ANNEALED)
