"""A bias with a row for each draft position, or for each node of a tree."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jsampler
from jsampler import SamplingParams
from tests import oracle
from tests.cases import assert_same, mixed_batch, thorough, with_drafts

KEY, GREEDY = np.array([0, 3], np.uint32), SamplingParams(temperature=0)


def biased(seed, rows=8, width=130, **options):
    """A batch, its drafts, and a bias of short binary fractions with some bans."""
    batch = mixed_batch(seed, rows, width, slots=(4,), extras=("history", "bits", "soft_cap"), **options)
    rng = np.random.default_rng(seed)
    bias = rng.integers(-8, 9, batch.logits.shape) / 4
    bias[rng.random(bias.shape) < 0.05] = -np.inf
    return batch, with_drafts(batch, seed)[:2], bias.astype(np.float32)


@pytest.mark.parametrize("method", ["token", *thorough("block", "coupled")])
def test_drafts_against_the_oracle(implementation, method):
    batch, (drafts, q), bias = biased(1, vocab_size=125)
    result = jsampler.rejection_sample(
        batch.keys, batch.logits, drafts, q, batch.params, method=method, position=batch.positions, bias=bias,
        implementation=implementation, **batch.options,
    )  # fmt: skip
    compared = 0
    for i, request in enumerate(batch.requests):
        arguments = batch.logits[i], drafts[i].tolist(), q[i], request, method, batch.masks[i], bias[i]
        tokens, status, rows = oracle.verify(batch.words[i], int(batch.positions[i]), *arguments)
        if not any(row.close for row in rows):
            assert (result.tokens[i].tolist()[: result.num_tokens[i]], result.status[i]) == (tokens, status)
            compared += 1
    assert compared >= 6


@pytest.mark.thorough
def test_a_tree_against_the_oracle(implementation):
    batch, _, bias = biased(2, faults=False)
    parents, tokens = [-1, 0, 0, 2], np.full((8, 4), -1)
    expected = []
    for i, request in enumerate(batch.requests):
        path = []
        for node, child in ((0, 2), (2, 3), (3, 0)):
            at_node = dataclasses.replace(request, output=(*request.output, *path), bias=bias[i, node])
            row = oracle.Row(batch.logits[i, node], at_node, batch.masks[i, node])
            path.append(row.draw(batch.words[i], int(batch.positions[i]) + len(path)))
            tokens[i, child] = path[-1]
            if not row.kept.any():
                break
        expected.append(path + [-1] * (4 - len(path)))
    result = jsampler.verify_tree(
        batch.keys, batch.logits, tokens, parents, batch.params, position=batch.positions, bias=bias,
        implementation=implementation, **batch.options,
    )  # fmt: skip
    assert result.tokens.tolist() == expected


@pytest.mark.thorough
def test_it_is_by_row_beside_slots_and_flat_rows(implementation):
    wanted = np.array([[1, 2, 3], [6, 5, 4]])
    result = jsampler.rejection_sample(
        KEY, np.zeros((5, 8), np.float32), wanted[:, :2], params=SamplingParams([0.0] * 7), slots=[6, 0],
        target_rows=[[4, 0, 0], [1, 3, 2]], bias=np.eye(8, dtype=np.float32)[wanted], implementation=implementation,
    )  # fmt: skip
    assert result.tokens.tolist() == wanted.tolist()


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(1, 3, 8), (2, 1, 8), (1, 1, 8)])
def test_an_axis_of_one_is_shared(implementation, shape):
    bias = np.random.default_rng(0).normal(size=shape).astype(jnp.bfloat16)
    wanted = np.broadcast_to(bias.argmax(-1), (2, 3))
    logits = np.zeros((2, 3, 8), np.float32)
    result = jsampler.rejection_sample(
        KEY, logits, wanted[:, :2], None, GREEDY, bias=bias, implementation=implementation
    )
    assert result.tokens.tolist() == wanted.tolist()


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_a_split_call_changes_nothing(implementation):
    batch, (drafts, q), bias = biased(3, width=256)
    mesh = jax.make_mesh((2, 2), ("b", "v"), devices=jax.devices("cpu"))
    split = jax.device_put(batch.logits, NamedSharding(mesh, P("b", None, "v")))
    options = dict(bias=bias, implementation=implementation, **batch.options)
    results = [
        jsampler.rejection_sample(batch.keys, x, drafts, q, batch.params, **options) for x in (split, batch.logits)
    ]
    assert_same(*results)


def test_a_wrong_shape_is_named():
    logits, drafts = np.zeros((2, 3, 8), np.float32), np.zeros((2, 2), np.int32)
    for shape in ((2, 2, 8), (3, 3, 8), (2, 3, 7), (1, 2, 3, 8)):
        with pytest.raises(ValueError, match=r"bias must have shape \(2, 3, 8\)"):
            jsampler.rejection_sample(KEY, logits, drafts, bias=np.zeros(shape, np.float32))
    with pytest.raises(ValueError, match=r"bias must have shape \(2, 8\)"):
        jsampler.sample(KEY, logits[:, 0], bias=logits)
