"""The statistics of observations. DDPG and the PPOs, which have the same text, keep running ones. CQL fits once."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cql
import ddpg
import ppo_lr_schedule as ppo
from helpers import close, each


def fitted(script, batches):  # [batches, B, size]
    normalizer = script.Normalizer(batches.shape[-1], True)
    if script is cql:
        normalizer.fit(batches.flatten(0, 1))
    else:
        for rows in batches:
            normalizer.observe(rows, weight=0.9)
    return normalizer


@each((ddpg, ppo))
@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=5))
def test_batches_are_pooled(script, batches):
    normalizer, everything = script.Normalizer(1, True), 1e6 + np.concatenate(batches)
    for batch in batches:
        normalizer.observe(1e6 + torch.tensor(batch)[:, None], weight=1.0)
    close([normalizer.mean.item(), normalizer.var.item()], [everything.mean(), everything.var()])


@each((ddpg, ppo, cql))
@pytest.mark.parametrize("last_bit", [0, 1])
def test_a_small_change_to_a_constant_feature_stays_small(script, last_bit):
    constants = np.float32([9.81, 0.3, -2.0, 101_325.0])
    jitter = last_bit * np.spacing(constants) * np.random.default_rng(0).integers(-1, 2, (20, 50, 4))
    normalizer = fitted(script, torch.tensor(np.float32(constants + jitter)))
    close(normalizer(torch.tensor(1.001 * constants)), [0.001, 0.0003, -0.001, 0.001], 1e-6)


@each((ddpg, ppo, cql))
@pytest.mark.parametrize(("center", "spread"), [(0, 1e-8), (1e-8, 1e-9), (1e6, 1)])
def test_a_feature_that_truly_varies_counts_in_any_unit(script, center, spread):
    rows = torch.tensor([[center - spread], [center + spread]])
    close(fitted(script, rows[None])(rows), [[-1], [1]])
