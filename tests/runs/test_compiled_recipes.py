"""Each recipe's compiled run is its plain run, but for rounding. The graphs are traced, and the C++ is skipped."""

import sys
from functools import partialmethod

import pytest
import torch

from helpers import checkpoint, close, probe
from recipe_copies import DIFFS, STEADY, changed, small_args

pytestmark = pytest.mark.slow
FEW_UPDATES = {"ddpg": {"utd_ratio": 0.1}, "cql": {"updates_per_iter": 2}}


def weights(result):
    return torch.cat([x.flatten().double() for x in checkpoint(result["run_dir"])["parts"]["agent"].values()])


@pytest.mark.parametrize("name", DIFFS)
def test_a_compiled_recipe_gives_its_plain_run(name, monkeypatch):
    compiler = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: compiler(graph, inputs))
    if name == "crossq":  # before batch norm, a bias has no gradient but rounding, which Adam would scale up
        monkeypatch.setattr(torch.optim.Adam, "__init__", partialmethod(torch.optim.Adam.__init__, eps=1e-3))
    module = changed(name)
    script = sys.modules[module.ALGORITHM]
    settings = STEADY.get(name, probe(script, "Walk")) | FEW_UPDATES.get(module.ALGORITHM, {"update_epochs": 1})
    settings |= {"hidden_sizes": (8,), "eval_episodes": 0}
    plain, compiled = (module.train(small_args(module, script, 3, compile=x, **settings)) for x in (False, True))
    close(weights(compiled), weights(plain), 1e-4)
