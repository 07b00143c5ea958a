"""`top_logprobs` and the entropy of a draw, against the float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jsampler
from jsampler import SamplingParams
from jsampler.logprobs import op
from tests.api.test_oracle import names
from tests.cases import assert_most_compared, assert_same, mixed_batch, thorough

CASES = {
    "raw": (dict(rows=12, width=9003, vocab_size=9001, dtype=jnp.bfloat16), "raw_logprobs"),
    "processed": (dict(rows=24, width=1001, extras=("history", "sparse", "bits")), "processed_logprobs"),
    "scaled": (dict(rows=10, width=20480, extras=("history", "sparse", "bits", "soft_cap")), "scaled_logprobs"),
    "capped": (dict(rows=10, width=20480, dtype=jnp.bfloat16, extras=("soft_cap",)), "scaled_logprobs"),
    "wide processed": (dict(rows=12, width=32000, extras=("top_n_sigma",)), "processed_logits"),
    "raw logits": (dict(rows=12, width=300, extras=("dense", "bool", "soft_cap")), "raw_logits"),
}


def entropy_of(row, mode):
    x = {"raw": row.raw, "sca": row.x / row.temperature, "pro": row.processed}[mode[:3]]
    return scipy.special.entr(scipy.special.softmax(x)).sum() if np.isfinite(x.max()) else 0


@pytest.mark.parametrize("case", names(CASES, quick=["processed"]))
def test_the_entropy_is_that_of_the_modes_distribution(implementation, case):
    shape, mode = CASES[case]
    for seed in range(3):
        batch = mixed_batch(seed, **shape)
        result = jsampler.sample(
            batch.keys, batch.logits, batch.params, position=batch.positions, return_entropy=True, logprobs_mode=mode,
            implementation=implementation, **batch.options,
        )  # fmt: skip
        rows = {i: row for i in range(len(batch.logits)) if not (row := batch.row(i)).close}
        assert_most_compared(len(rows), len(batch.logits))
        for i, row in rows.items():
            assert result.tokens[i] == row.draw(batch.words[i], int(batch.positions[i]))
            np.testing.assert_allclose(result.entropy[i], entropy_of(row, mode), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("case", names(CASES, quick=["raw"]))
def test_top_logprobs(implementation, case):
    (shape, mode), compared = CASES[case], 0
    for seed in range(3):
        batch, rng = mixed_batch(seed, **shape), np.random.default_rng(seed)
        rows = [batch.row(i) for i in range(len(batch.logits))]
        tokens = [int(rng.choice([row.order[0], row.order[3], rng.integers(row.size)])) for row in rows]
        scores = jax.device_get(
            jsampler.top_logprobs(
                batch.logits,
                tokens,
                7,
                batch.params,
                logprobs_mode=mode,
                implementation=implementation,
                **batch.options,
            )
        )
        for i, row in enumerate(rows):
            stored = batch.logits[i, : row.size].astype(np.float32)
            is_finite = (stored < np.inf).all() if mode.startswith("raw") else not row.status & 1
            if not is_finite or row.status & 4:
                assert np.isnan(scores.values[i]).all()
            elif not row.close:
                ids, values, rank = row.logprobs(tokens[i], 7, mode)
                np.testing.assert_allclose(scores.values[i], values, rtol=2e-5, atol=2e-5)
                if "soft_cap" not in shape.get("extras", ()):  # In float32, the cap makes ties of its own.
                    assert (scores.token_ids[i].tolist(), scores.ranks[i]) == (ids.tolist(), rank)
                compared += 1
    assert_most_compared(compared, 3 * shape["rows"])


@pytest.mark.parametrize("count", [3, *thorough(-1)])
def test_it_is_what_sample_reports_and_padding_is_zero(implementation, count):
    logits = np.round(np.random.default_rng(0).normal(size=(2, 3, 1100)), 1).astype(np.float32)
    logits[0, 0, :3] = 1e-40, -0.0, -1e-40
    options = dict(params=SamplingParams(0.7, soft_cap=2.0), implementation=implementation)
    drawn = jsampler.sample(jax.random.key(0), logits, num_logprobs=count, **options)
    assert_same(jsampler.top_logprobs(logits, drawn.tokens, count, **options), drawn.logprobs)

    scores = jax.device_get(jsampler.top_logprobs(logits, [[0, -100, 1100], [-1, 5, 5]], count, **options))
    assert scores.ranks[0].tolist() == [(logits[0, 0] >= -1e-39).sum(), 0, 0]
    assert (scores.token_ids[0, 1:] == -1).all() and (scores.values[0, 1] == 0).all()
    assert np.isnan(scores.values[0, 2]).all() and np.isfinite(scores.values[1]).all()


@pytest.mark.thorough
def test_from_hidden_in_chunks(implementation, monkeypatch):
    monkeypatch.setattr(op, "MOST_LOGITS", 4 * 300)
    rng = np.random.default_rng(0)
    hidden, weight, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 7, 16), (300, 16), 300))
    tokens = rng.integers(-1, 300, (2, 7))
    params = SamplingParams(temperature=[[0.7], [1.3]], top_k=rng.integers(40, size=(2, 7)))
    options = dict(logprobs_mode="processed_logprobs", implementation=implementation)
    from_hidden = functools.partial(jsampler.top_logprobs_from_hidden, num_logprobs=4, **options)
    expected = jsampler.top_logprobs(hidden @ weight.T + bias, tokens, 4, params, **options)
    assert_same(from_hidden(hidden, weight, tokens, params=params, bias=bias), expected)
    assert_same(jax.jit(from_hidden)(hidden, weight, tokens, params=params, bias=bias), expected)


@pytest.mark.thorough
def test_memory_from_hidden_does_not_grow_with_the_tokens():
    def planned(count):
        shapes = (count, 64), (2**17, 64)
        arrays = *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes), jnp.zeros(count, jnp.int32)
        score = functools.partial(jsampler.top_logprobs_from_hidden, num_logprobs=5, implementation="xla")
        return jax.jit(score).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    assert planned(2**16) < 1.05 * planned(2**11) < 2**31


def test_bad_arguments_are_named():
    logits = np.zeros((2, 5), np.float32)
    with pytest.raises(ValueError, match=r"tokens must have shape \(2,\)"):
        jsampler.top_logprobs(logits, [[0], [1]], 2)
    with pytest.raises(TypeError, match="num_logprobs must be a Python integer"):
        jsampler.top_logprobs(logits, [0, 1], None)
    with pytest.raises(ValueError, match=r"hidden must have shape .* for a weight of shape"):
        jsampler.top_logprobs_from_hidden(logits, logits.T, [0, 1], 2)
    with pytest.raises(ValueError, match="needs a history"):
        jsampler.top_logprobs_from_hidden(logits, logits, [0, 1], 2, SamplingParams(presence_penalty=1.0))
