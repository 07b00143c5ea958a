"""Every implementation against the NumPy oracle, on mixed batches with ties, infinities and bad values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jsampler
from tests import oracle
from tests.cases import assert_most_compared, mixed_batch, thorough, with_drafts

seeds = st.integers(0, 2**32)

# A shape compiles once; Hypothesis then varies every value in it.
SAMPLE_CASES = {
    "one token": (dict(rows=8, width=1), {}),
    "tiny": (dict(rows=16, width=7, extras=("bool",)), dict(num_logprobs=7, logprobs_mode="processed_logits")),
    "short": (dict(rows=24, width=1536), {}),
    "short kept": (
        dict(rows=16, width=3072, dtype=jnp.bfloat16, extras=("history", "sparse", "bits")),
        dict(num_logprobs=20, logprobs_mode="processed_logprobs", return_kept=True),
    ),
    "odd": (
        dict(rows=12, width=1001, vocab_size=970, dtype=jnp.float16, extras=("history", "dense", "bool"), window=5),
        dict(num_logprobs=300, logprobs_mode="scaled_logprobs"),
    ),
    "wide": (dict(rows=8, width=50257, dtype=jnp.bfloat16), {}),
    "sorted": (
        dict(rows=6, width=9003, vocab_size=9001, extras=("history", "bits")),
        dict(num_logprobs=9001, logprobs_mode="processed_logprobs"),
    ),
    "wide kept": (dict(rows=6, width=32000), dict(return_kept=True, num_logprobs=0, logprobs_mode="raw_logits")),
    "wide padded": (
        dict(rows=6, width=20480, vocab_size=20001, extras=("history", "sparse", "bits")), dict(num_logprobs=5),
    ),
}  # fmt: skip


def names(cases, *, quick):
    return [*quick, *thorough(*(name for name in cases if name not in quick))]


def check_extras(result, at, row, token, options):
    if options.get("return_kept"):
        kept = np.unpackbits(result.kept[at].view(np.uint8), count=row.width, bitorder="little")
        np.testing.assert_array_equal(kept, row.kept)
    if (count := options.get("num_logprobs")) is not None:
        ids, values, rank = row.logprobs(token, count, options.get("logprobs_mode", "raw_logprobs"))
        np.testing.assert_array_equal(result.logprobs.token_ids[at], ids)
        np.testing.assert_allclose(result.logprobs.values[at], values, rtol=2e-5, atol=2e-5)
        assert result.logprobs.ranks[at] == rank


@pytest.mark.parametrize("case", names(SAMPLE_CASES, quick=["one token", "tiny", "short kept", "wide padded"]))
@settings(max_examples=8)
@given(seed=seeds)
def test_sample(implementation, case, seed):
    shape, options = SAMPLE_CASES[case]
    batch = mixed_batch(seed, **shape)
    result = jsampler.sample(
        batch.keys, batch.logits, batch.params, position=batch.positions, implementation=implementation,
        **batch.options, **options,
    )  # fmt: skip
    result = jax.device_get(result)
    compared = 0
    for i in range(len(batch.logits)):
        row = batch.row(i)
        assert result.status[i] == row.status, batch.requests[i]
        if not row.close:
            token = row.draw(batch.words[i], int(batch.positions[i]))
            assert result.tokens[i] == token, batch.requests[i]
            check_extras(result, i, row, token, options)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize("extras", [("history", "sparse", "bits"), ("history", "dense", "bool")])
@given(seed=seeds)
def test_process_logits(extras, seed):
    batch = mixed_batch(seed, 12, 700, vocab_size=690, extras=extras, window=6 if "dense" in extras else None)
    processed = jsampler.process_logits(batch.logits, batch.params, **batch.options)
    compared = 0
    for i in range(12):
        if not (row := batch.row(i)).close:
            np.testing.assert_allclose(processed[i], row.processed, rtol=1e-6)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize(("width", "method"), [(1001, "token"), *thorough((20480, "coupled"))])
@settings(max_examples=6)
@given(seed=seeds, step=st.integers(0, 5))
def test_draft(implementation, width, method, seed, step):
    batch = mixed_batch(seed, 8, width, vocab_size=width - 40, extras=("history", "bits"))
    result = jsampler.draft(
        batch.keys, batch.logits, batch.params, position=batch.positions, step=step, method=method,
        implementation=implementation, **batch.options,
    )  # fmt: skip
    result = jax.device_get(result)
    compared = 0
    for i, position in enumerate(batch.positions.tolist()):
        if not (row := batch.row(i)).close:
            when = (position + step,) if method == "coupled" else (position, oracle.DRAFT, step)
            assert (result.tokens[i], result.status[i]) == (row.draw(batch.words[i], *when), row.status)
            np.testing.assert_allclose(result.probs[i], row.probs, rtol=3e-5, atol=1e-30)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


REJECTION_CASES = {
    "plain": (dict(rows=12, width=300, slots=(5,)), True, {}),
    "everything": (
        dict(rows=10, width=77, vocab_size=70, slots=(4,), extras=("history", "sparse", "bits"), window=4), True,
        dict(num_logprobs=3, logprobs_mode="processed_logprobs", return_kept=True),
    ),
    "wide n-gram": (
        dict(rows=3, width=20001, slots=(3,), dtype=jnp.bfloat16, extras=("history", "dense", "bool")), False,
        dict(num_logprobs=2),
    ),
}  # fmt: skip


@pytest.mark.parametrize("method", ["token", "block", "coupled"])
@pytest.mark.parametrize("case", names(REJECTION_CASES, quick=["everything"]))
@settings(max_examples=5)
@given(seed=seeds)
def test_rejection_sample(implementation, case, method, seed):
    shape, has_probs, options = REJECTION_CASES[case]
    batch = mixed_batch(seed, **shape)
    drafts, probs, counts = with_drafts(batch, seed, probs=has_probs)
    result = jsampler.rejection_sample(
        batch.keys, batch.logits, drafts, probs, batch.params, num_drafts=counts, method=method,
        position=batch.positions, implementation=implementation, **batch.options, **options,
    )  # fmt: skip
    result = jax.device_get(result)
    compared = 0
    for i, count in enumerate(counts):
        tokens, status, rows = oracle.verify(
            batch.words[i], int(batch.positions[i]), batch.logits[i], drafts[i, :count].tolist(),
            None if probs is None else probs[i], batch.requests[i], method,
            None if batch.masks is None else batch.masks[i],
        )  # fmt: skip
        if any(row.close for row in rows):
            continue
        compared += 1
        assert result.tokens[i].tolist() == tokens + [-1] * (drafts.shape[1] + 1 - len(tokens)), batch.requests[i]
        assert (result.num_tokens[i], result.status[i]) == (len(tokens), status)
        for j, token in enumerate(tokens):
            check_extras(result, (i, j), rows[j], token, options)
        if result.logprobs is not None:
            assert (result.logprobs.token_ids[i, len(tokens) :] == -1).all()
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize(("width", "has_probs"), [(45, True), (45, False), (20001, True)])
@settings(max_examples=6)
@given(seed=seeds)
def test_races_on_probabilities(implementation, width, has_probs, seed):
    rng, batch = np.random.default_rng(seed), mixed_batch(seed, 8, width)
    p, q = (rng.dirichlet(np.full(width, 0.2), 8).astype(np.float32) for _ in range(2))
    drafts = p.argmax(1)
    p[0], p[1], p[2, ::2], p[3, ::3], q[4, ::2], p[5] = q[0], 0, np.nan, -1, np.nan, np.arange(width) == drafts[5]
    p[6, [9, 40]] = np.inf
    shared = dict(position=batch.positions, implementation=implementation)
    raced = jsampler.random_sample(batch.keys, p, **shared)
    recovered = jsampler.sample_recovered(batch.keys, p, drafts, q if has_probs else None, step=3, **shared)
    for i, position in enumerate(batch.positions.tolist()):
        taken = q[i] if has_probs else (np.arange(width) == drafts[i]) * 1.0
        assert raced[i] == oracle.race(p[i], batch.words[i], position)
        assert recovered[i] == oracle.recover(p[i].astype(np.float64), taken, batch.words[i], position, 3)


@pytest.mark.parametrize("width", [3, 1000, 2048, 20001])
@settings(max_examples=6)
@given(seed=seeds, topk=st.sampled_from([1, 2, 50, 128, 129, 900, 10**12]), scale=st.sampled_from([0, 0.5, 1.1, 20]))
def test_topk_gumbel_sample(implementation, width, seed, topk, scale):
    rng, logits = np.random.default_rng(seed), mixed_batch(seed, 6, width).logits
    u = rng.random((6, width), np.float32)
    u[0, ::2], u[1, ::5] = 0, 1
    u[2] = np.argsort(np.argsort(-logits[2], stable=True)) / width  # Each token beats all those before it.
    tokens = jsampler.topk_gumbel_sample(logits, u, topk, scale, implementation=implementation)
    gumbel = -np.log(-np.log(np.clip(u.astype(np.float64), oracle.TINY, 1 - 2.0**-24)))
    for i in range(6):
        row = oracle.Row(logits[i], oracle.Request(top_k=topk))
        assert tokens[i, 0] == np.argmax(np.where(row.kept, np.where(row.kept, row.z, 0) * scale + gumbel[i], -np.inf))
