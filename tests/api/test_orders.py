"""Each engine's order of the filters, against the oracle and against transformers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jsampler
from tests import oracle
from tests.api.test_oracle import check_extras
from tests.cases import assert_most_compared, mixed_batch, thorough, with_drafts

ORDERS = ["transformers", "joint", "temperature_last"]

CASES = {
    "token": (dict(rows=24, width=1536), {}),
    "kept": (dict(rows=24, width=1001), dict(num_logprobs=3, logprobs_mode="processed_logprobs", return_kept=True)),
    "scaled": (dict(rows=16, width=1001, extras=("history",)), dict(num_logprobs=3, logprobs_mode="scaled_logprobs")),
    "wide": (dict(rows=8, width=50257, dtype=jnp.bfloat16), {}),
    "wide kept": (dict(rows=8, width=32000), dict(return_kept=True, num_logprobs=1, logprobs_mode="processed_logits")),
}
QUICK = [("token", "joint"), ("kept", "temperature_last")]


def batch_in(order, seed, **shape):
    """Half the rows have top-p and min-p together, since orders differ little without them."""
    batch, rng = mixed_batch(seed, **shape), np.random.default_rng(seed)
    for i, request in enumerate(batch.requests):
        request.order = order
        if i % 2:
            request.top_p, request.min_p = np.float32([rng.choice([0.1137, 0.5311, 0.9013]), rng.choice([0.02, 0.4])])
    return batch


@pytest.mark.parametrize(
    ("order", "kept"),
    [("vllm", [0, 1]), ("transformers", [0, 1, 2]), ("joint", [0, 1, 2, 3]), ("temperature_last", [0, 1, 2, 3, 4])],
)
def test_the_same_parameters_keep_other_tokens(order, kept):
    weights = np.array([100, 70, 20, 18, 16, *[14] * 5, *[12] * 30], np.float32)
    params = jsampler.SamplingParams(temperature=0.5, top_k=10, top_p=0.6, min_p=0.17)
    processed = jsampler.process_logits(np.log(weights) / 2, params, order=order)
    assert np.flatnonzero(np.isfinite(processed)).tolist() == kept


@pytest.mark.parametrize(
    ("case", "order"), [*QUICK, *thorough(*sorted(set(itertools.product(CASES, ORDERS)) - {*QUICK}))]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_sample(implementation, case, order, seed):
    shape, options = CASES[case]
    batch = batch_in(order, seed, **shape)
    result = jsampler.sample(
        batch.keys, batch.logits, batch.params, position=batch.positions, order=order, implementation=implementation,
        **batch.options, **options,
    )  # fmt: skip
    result = jax.device_get(result)
    compared = 0
    for i, position in enumerate(batch.positions.tolist()):
        if not (row := batch.row(i)).close:
            token = row.draw(batch.words[i], position)
            assert (result.tokens[i], result.status[i]) == (token, row.status), batch.requests[i]
            check_extras(result, i, row, token, options)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize(
    ("order", "method"), thorough(("temperature_last", "token"), ("joint", "block"), ("transformers", "coupled"))
)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_rejection_sample(implementation, order, method, seed):
    batch = batch_in(order, seed, rows=12, width=700, slots=(3,))
    drafts, probs, counts = with_drafts(batch, seed)
    result = jsampler.rejection_sample(
        batch.keys, batch.logits, drafts, probs, batch.params, num_drafts=counts, method=method, order=order,
        position=batch.positions, implementation=implementation,
    )  # fmt: skip
    compared = 0
    for i, count in enumerate(counts):
        arguments = batch.logits[i], drafts[i, :count].tolist(), probs[i], batch.requests[i], method
        tokens, status, rows = oracle.verify(batch.words[i], int(batch.positions[i]), *arguments)
        if not any(row.close for row in rows):
            assert (result.tokens[i, : result.num_tokens[i]].tolist(), result.status[i]) == (tokens, status)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize("order", thorough(*ORDERS))
def test_token_logprobs_are_those_of_the_draw(order):
    batch = batch_in(order, 3, rows=24, width=1001, faults=False)
    options = dict(order=order, logprobs_mode="processed_logprobs")
    drawn = jsampler.sample(batch.keys, batch.logits, batch.params, num_logprobs=0, **options)
    logprobs = jsampler.token_logprobs(batch.logits, drawn.tokens, batch.params, **options)
    np.testing.assert_allclose(logprobs, drawn.logprobs.values[:, 0], atol=2e-5)


@pytest.mark.parametrize(("k", "p", "min_p"), [(40, 0.9, 0.05), (500, 0.8, 0.01), (2000, 0.95, 0.002)])
def test_the_transformers_order_keeps_what_its_warpers_keep(k, p, min_p):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    logits = np.random.default_rng(0).normal(size=(16, 2000)).astype(np.float32) * 2
    config = transformers.GenerationConfig(do_sample=True, temperature=0.8, top_k=k, top_p=p, min_p=min_p, num_beams=1)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=8))
    warpers = model._get_logits_processor(config, 1, device="cpu")  # So the order is transformers' own.
    expected = warpers(torch.zeros(16, 1, dtype=torch.int64), torch.tensor(logits)).numpy()
    params = jsampler.SamplingParams(0.8, k, p, min_p)
    np.testing.assert_allclose(jsampler.process_logits(logits, params, order="transformers"), expected, rtol=1e-6)
    assert (np.isfinite(jsampler.process_logits(logits, params)) != np.isfinite(expected)).any()


def test_an_unknown_order_is_named():
    with pytest.raises(ValueError, match="order must be one of 'vllm', 'transformers'"):
        jsampler.sample(jax.random.key(0), np.zeros(4), order="sglang")
