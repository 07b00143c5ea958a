"""A bias with a row for each draft position, on every route."""

import numpy as np
import pytest

from tests.api.test_position_bias import biased
from tests.torch.test_routes import both


@pytest.mark.thorough
def test_drafts_and_trees(device):
    batch, (drafts, q), bias = biased(4, rows=5)
    options = dict(position=batch.positions.astype(np.int64), bias=bias, **batch.options)
    both("rejection_sample", device, batch.seeds, batch.logits, drafts, q, batch.params, **options)
    nodes, parents = np.pad(drafts, [(0, 0), (1, 0)]), np.arange(-1, 3)
    both("verify_tree", device, batch.seeds, batch.logits, nodes, parents, batch.params, **options)
