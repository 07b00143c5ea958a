"""Replaying a draw in a trainer, and agreement with transformers' logits processors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jsampler
from jsampler import SamplingParams
from jsampler._cli.logit_files import model_logits
from tests.cases import assert_most_compared, mixed_batch, thorough

KEY = np.array([0, 3], np.uint32)


def test_an_unchanged_policy_has_a_ratio_of_one(implementation):
    batch = mixed_batch(0, 16, 3072, dtype=jnp.bfloat16, extras=("history", "sparse", "bits"), faults=False)
    drawn = jsampler.sample(
        batch.keys, batch.logits, batch.params, position=batch.positions, num_logprobs=20, return_kept=True,
        logprobs_mode="processed_logprobs", implementation=implementation, **batch.options,
    )  # fmt: skip
    replayed = jsampler.token_logprobs(batch.logits, drawn.tokens, batch.params, kept=drawn.kept, **batch.options)
    np.testing.assert_allclose(replayed, drawn.logprobs.values[:, 0], atol=1e-5)


@jax.jit
def _values_and_gradient(logits, ids, params):
    values, pullback = jax.vjp(
        lambda x: jsampler.token_logprobs(x, ids, params, logprobs_mode="processed_logprobs"), logits
    )
    return values, pullback(jnp.ones_like(values))[0]


@given(seed=st.integers(0, 2**32))
def test_chosen_ids_and_their_gradients(seed):
    batch = mixed_batch(seed, 8, 100)
    ids = np.concatenate([np.nan_to_num(batch.logits).argsort(1)[:, -3:], np.tile([0, -1, 100], (8, 1))], 1)
    values, gradient = jax.device_get(_values_and_gradient(batch.logits, ids, batch.params))
    compared = 0
    for i in range(8):
        row = batch.row(i)
        if np.isnan(batch.logits[i]).any() or row.status & jsampler.Status.BAD_PARAMS:
            assert np.isnan(values[i]).all() and np.isnan(gradient[i]).all()
            continue
        assert np.isfinite(gradient[i]).all()
        if not row.close:
            inside = np.append(row.kept, False)[ids[i]]
            exact = row.log_weights[ids[i, inside]] - np.logaddexp.reduce(row.log_weights)
            np.testing.assert_allclose(values[i, inside], exact, rtol=1e-5, atol=1e-5)
            assert (values[i, ~inside] == -np.inf).all()
            exact = (np.bincount(ids[i, inside], minlength=100) - inside.sum() * row.probs) / row.temperature
            np.testing.assert_allclose(gradient[i], exact, atol=2e-4)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


def test_the_kept_set_replaces_truncation():
    params, kept = SamplingParams(top_k=2), jsampler.pack_mask(np.array([True, True, False]))
    moved, token = np.array([1.0, 0.0, 2.0], np.float32), np.int32(1)
    assert jsampler.token_logprobs(moved, token, params, logprobs_mode="processed_logprobs") == -np.inf
    np.testing.assert_allclose(jsampler.token_logprobs(moved, token, params, kept=kept), -np.log1p(np.e), rtol=1e-6)


@pytest.mark.parametrize("rule", [dict(top_k=50), dict(top_p=0.9), dict(min_p=0.02), dict(top_k=500, top_p=0.95)])
def test_real_logits_match_transformers(rule):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng, logits = np.random.default_rng(0), model_logits().logits.astype(np.float32)
    logits += rng.uniform(0, 0.03, logits.shape).astype(np.float32)  # The two break ties differently.
    prompts = logits.argsort(1)[:, -20::3].copy()
    warpers = {"top_k": transformers.TopKLogitsWarper, "top_p": transformers.TopPLogitsWarper}
    steps = [transformers.RepetitionPenaltyLogitsProcessor(1.2), transformers.TemperatureLogitsWarper(0.8)]
    steps += [warpers.get(name, transformers.MinPLogitsWarper)(value) for name, value in rule.items()]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor(prompts), torch.tensor(logits, dtype=torch.float64))
    history = jsampler.History.from_tokens(prompts, None, logits.shape[1])
    ours = jsampler.process_logits(logits, SamplingParams(0.8, repetition_penalty=1.2, **rule), history=history)
    np.testing.assert_allclose(ours, expected.numpy(), rtol=1e-6)


def test_a_nan_or_a_bad_parameter_makes_its_own_row_nan():
    batch, ids = mixed_batch(0, 8, 100, faults=False), np.zeros((8, 6), np.int64)
    logits, params = batch.logits.copy(), batch.params
    clean = _values_and_gradient(logits, ids, params)
    logits[1, 7], logits[2] = np.nan, np.nan
    params = params.replace(
        temperature=params.temperature.at[3].set(np.nan), repetition_penalty=params.repetition_penalty.at[4].set(2.0)
    )
    for ours, expected in zip(_values_and_gradient(logits, ids, params), clean, strict=True):
        np.testing.assert_array_equal(ours, expected.at[1:5].set(np.nan))


@pytest.mark.parametrize(
    "mode", ["scaled_logprobs", *thorough("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")]
)
def test_each_mode_can_be_replayed(mode):
    logits = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float32)
    logits[:, 39] = np.nan  # Padding, which is no fault.
    params = SamplingParams([0.0, 0.7], top_k=3)
    options = dict(bias={3: 2.0}, mask=np.arange(40) % 4 > 0, vocab_size=39, logprobs_mode=mode)
    drawn = jsampler.sample(KEY, logits, params, num_logprobs=4, return_kept=True, **options)
    replayed = jsampler.token_logprobs(logits, drawn.logprobs.token_ids, params, kept=drawn.kept, **options)
    np.testing.assert_allclose(replayed, drawn.logprobs.values, atol=1e-5, equal_nan=False)
