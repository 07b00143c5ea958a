"""The ways that only some calls take: a lone row, a tiny p, a cap on the maxima alone, and repeated bias ids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from pallas_kernels.launches import lone_row
from tests import oracle
from tests.cases import assert_same, mixed_batch, thorough

KEY = np.array([0, 3], np.uint32)


@pytest.mark.parametrize(
    ("width", "rows", "extras", "margin"),
    [(16_500, 8, ("bits",), None), *thorough((70_001, 40, ("dense", "soft_cap"), None), (20_000, 16, (), 3.0))],
)
def test_a_lone_row_draws_what_it_draws_in_a_batch(kernels, monkeypatch, width, rows, extras, margin):
    if margin:  # Nearly every draw is then raced again.
        monkeypatch.setattr(lone_row, "_MARGIN", margin)
        jax.clear_caches()
    batch = mixed_batch(width, rows, width, dtype=jnp.bfloat16, vocab_size=width - 3, extras=extras)
    batch.logits[0, [width - 4, 9000]], batch.logits[1], batch.logits[2, 5] = np.inf, -np.inf, np.nan
    arrays = {name: x for name, x in batch.options.items() if name != "vocab_size"} | {"position": batch.positions}
    arguments = batch.keys, batch.logits, batch.params.replace(top_k=[0] * rows, top_p=[1] * rows, min_p=[0] * rows)
    options = dict(vocab_size=width - 3, truncate=False, implementation=kernels)
    together = jsampler.sample(*arguments, **arrays, **options)
    for i in range(rows):
        own, own_arrays, expected = jax.tree.map(lambda x: x[i], (arguments, arrays, together))  # noqa: B023
        assert_same(jsampler.sample(*own, **own_arrays, **options), expected)


def test_a_lone_row_settles_a_near_tie_exactly(kernels):
    """Two tokens' scores differ by less than the rough ones can tell, in one part or in two."""
    luck, steps = -np.log(oracle.noise(KEY, 16_384)), np.arange(-2, 3) * 1e-6
    for rival in (7, 9000):
        logits = np.full((len(steps), 16_384), -np.inf, np.float32)
        logits[:, 5], logits[:, rival] = 0, luck[5] - luck[rival] + steps
        together = jsampler.sample(np.tile(KEY, (len(steps), 1)), logits, implementation=kernels).tokens.tolist()
        assert [jsampler.sample(KEY, row, implementation=kernels).tokens for row in logits] == together
        assert set(together) == {5, rival}


@pytest.mark.parametrize("order", ["vllm", *thorough("transformers", "joint", "temperature_last")])
def test_a_tiny_p_keeps_what_it_should(kernels, order):
    batch = mixed_batch(7, 12, 12_000)
    batch.logits[:3] = 0
    params = batch.params.replace(top_k=0, top_p=np.resize([1.13e-4, 0.0104, 0.0107], 12))
    params = params.replace(min_p=np.resize([0, 0, 0, 0, 0.3], 12))
    for options in ({}, {"max_kept": 200}):
        assert_same(
            *(
                jsampler.sample(KEY, batch.logits, params, order=order, implementation=x, **options)
                for x in (kernels, "xla")
            )
        )


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_capping_the_maxima_alone_changes_nothing(kernels, dtype):
    """In float32 the scan caps every token."""
    batch = mixed_batch(5, 24, 9000, dtype=dtype, extras=("bits",))
    params = batch.params.replace(soft_cap=np.resize([30, 0.3, 0, 4, 1e4], 24))
    options = dict(max_kept=8, num_logprobs=2, logprobs_mode="processed_logprobs", implementation=kernels)
    narrow, wide = (
        jsampler.sample(batch.keys, x, params, **options, **batch.options)
        for x in (batch.logits, batch.logits.astype("f4"))
    )
    jax.tree.map(np.testing.assert_array_equal, narrow, wide)


@pytest.mark.parametrize(("width", "entries"), [(300, 200), *thorough((40_000, 4096))])
def test_repeated_bias_ids_add_up(kernels, width, entries):
    """On one id, on one group, on many groups among padding, and with sums that cancel or are not finite."""
    rng = np.random.default_rng(0)
    pools = [width - 1], range(32, 64), [*range(0, min(width, entries // 3), 2), -1, width], [5, 6], [5, 6, 40]
    ids = np.stack([rng.choice(pool, entries) for pool in pools])
    amounts, logits = rng.integers(-64, 65, ids.shape) / 64, rng.normal(size=(len(ids), width)).astype("f4")
    ids[3:, :4], amounts[3, :2], amounts[4, :4] = [5, 5, 6, 6], [1e9, -1e9], [-np.inf, 1, np.inf, -np.inf]
    dense = np.zeros((len(ids), width + 1))
    with np.errstate(invalid="ignore"):
        np.add.at(dense, (np.arange(len(ids))[:, None], ids), amounts)
    options = dict(num_logprobs=20, logprobs_mode="processed_logits", implementation=kernels)
    sparse, whole = (
        jsampler.sample(KEY, logits, bias=x, **options) for x in ((ids, amounts), dense[:, :-1].astype("f4"))
    )
    jax.tree.map(np.testing.assert_array_equal, sparse, whole)
