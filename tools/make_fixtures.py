"""Writes a tiny checkpoint of each script. Run it once for each new format; the folders of old formats never change.

PYTHONPATH=tests python tools/make_fixtures.py tests/fixtures/format-4
"""

import json
import shutil
import sys
from pathlib import Path

import helpers

for script in helpers.SCRIPTS:
    extra = {"prioritized": True, "buffer_size": 100} if script is helpers.ddpg else {}
    settings = {"hidden_sizes": (4,), "run_dir": f"runs/fixture-{script.__name__}", **extra}
    result = helpers.train(script, **settings, **helpers.probe(script, "Walk"))
    action = helpers.predict(script, script.load(result["run_dir"]), [0.3]).tolist()
    expected = {"obs": [0.3], "action": action, "value": float(helpers.value(script, result, [0.3]))}
    folder = Path(sys.argv[1], script.__name__)
    folder.mkdir(parents=True)
    shutil.copy(Path(result["run_dir"], "checkpoint.pt"), folder)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
