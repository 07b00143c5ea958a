"""A kept set as ids is the set that the bits hold, in order."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams
from tests.cases import assert_same, mixed_batch, thorough, with_drafts

KEY = np.array([0, 3], np.uint32)


def assert_lists(kept, flags, logits):
    """`kept` lists `flags` by falling logit, then rising id."""
    ids, count = map(np.asarray, kept)
    np.testing.assert_array_equal(count, flags.sum(-1))
    for row in np.ndindex(count.shape):
        members = np.flatnonzero(flags[row])
        in_order = members[np.argsort(-logits[row][members], kind="stable")]
        np.testing.assert_array_equal(ids[row], np.append(in_order, [-1] * ids.shape[-1])[: ids.shape[-1]])


@pytest.mark.parametrize(
    ("function", "width", "most", "order"),
    [
        (jsampler.sample, 3072, 64, "vllm"),
        *thorough(
            (functools.partial(jsampler.draft, step=0), 20_001, 300, "vllm"),
            (jsampler.sample, 40_000, 7, "transformers"),
            (jsampler.sample, 3072, 130, "temperature_last"),
            (jsampler.sample, 3072, 1, "joint"),
            (functools.partial(jsampler.draft, step=0), 33, 64, "vllm"),
        ),
    ],
)
def test_the_ids_are_the_first_of_the_set(implementation, function, width, most, order):
    batch = mixed_batch(most, 16, width, dtype=jnp.bfloat16, vocab_size=width - 2, extras=("history", "bits"))
    arguments = batch.keys, batch.logits, batch.params
    options = dict(position=batch.positions, return_kept=True, order=order, **batch.options)
    listed = function(*arguments, max_kept=most, implementation=implementation, **options)
    as_bits = function(*arguments, implementation=implementation, **options)
    penalised = jsampler.process_logits(
        batch.logits, batch.params.replace(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0), **batch.options
    )
    assert_lists(listed.kept, np.asarray(jsampler.unpack_mask(as_bits.kept, width)), np.asarray(penalised))
    assert_same(listed._replace(kept=None), as_bits._replace(kept=None))


@pytest.mark.parametrize("method", ["token", *thorough("block", "coupled")])
def test_each_token_of_a_round_has_its_ids(implementation, method):
    batch = mixed_batch(1, 8, 1000, slots=(3,))
    drafts, q, counts = with_drafts(batch, 2)
    arguments = batch.keys, batch.logits, drafts, q, batch.params
    options = dict(num_drafts=counts, method=method, return_kept=True, implementation=implementation)
    listed, as_bits = (jsampler.rejection_sample(*arguments, max_kept=most, **options) for most in (20, None))
    assert_lists(listed.kept, np.asarray(jsampler.unpack_mask(as_bits.kept, 1000)), batch.logits)
    assert_same(listed._replace(kept=None), as_bits._replace(kept=None))


def test_an_overflow_shows_in_the_count():
    logits, params = np.tile(np.arange(6, dtype=np.float32), (2, 1)), SamplingParams(top_k=[2, 4])
    ids, count = jsampler.sample(KEY, logits, params, max_kept=3).kept
    assert (ids.tolist(), count.tolist()) == ([[5, 4, -1], [5, 4, 3]], [2, 4])


@pytest.mark.parametrize(("most", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError)])
def test_a_bad_max_kept_is_named(most, error):
    with pytest.raises(error, match="max_kept"):
        jsampler.sample(KEY, np.zeros(4, np.float32), max_kept=most)
