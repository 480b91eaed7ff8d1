"""The running statistics, of which each script has a copy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import SCRIPTS, close, each


@each(SCRIPTS)
@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=5))
def test_batches_are_pooled(script, batches):
    normalizer, everything = script.Normalizer(1, True), 1e6 + np.concatenate(batches)
    for batch in batches:
        normalizer.observe(1e6 + torch.tensor(batch)[:, None])
    close([normalizer.mean.item(), normalizer.var.item()], [everything.mean(), everything.var()])


@each(SCRIPTS)
@pytest.mark.parametrize("last_bit", [0, 1])
def test_a_small_change_to_a_constant_feature_stays_small(script, last_bit):
    constants, normalizer = np.float32([9.81, 0.3, -2.0, 101_325.0]), script.Normalizer(4, True)
    jitter = last_bit * np.spacing(constants) * np.random.default_rng(0).integers(-1, 2, (20, 50, 4))
    for rows in np.float32(constants + jitter):
        normalizer.observe(torch.tensor(rows), weight=0.9)
    close(normalizer(torch.tensor(1.001 * constants)), [0.001, 0.0003, -0.001, 0.001], 1e-6)


@each(SCRIPTS)
@pytest.mark.parametrize(("center", "spread"), [(0, 1e-8), (1e-8, 1e-9), (1e6, 1)])
def test_a_feature_that_truly_varies_counts_in_any_unit(script, center, spread):
    rows, normalizer = torch.tensor([[center - spread], [center + spread]]), script.Normalizer(1, True)
    normalizer.observe(rows)
    close(normalizer(rows), [[-1], [1]])
