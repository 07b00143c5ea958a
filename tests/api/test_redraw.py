"""The repetition-aware redraw, against the oracle and against its own distribution."""

import dataclasses

import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams
from tests import oracle
from tests.api.test_inputs import compilations
from tests.cases import FALSE_ALARM, assert_most_compared, chi_square, mixed_batch

KEY = np.array([0, 3], np.uint32)


def stuck_batch():
    """Each window holds the row's first draw up to three times."""
    batch, rng = mixed_batch(4, 32, 300, extras=("history", "bits")), np.random.default_rng(0)
    first = np.array([batch.row(i).draw(batch.words[i], int(batch.positions[i])) for i in range(32)])
    return batch, first, np.where(rng.random((32, 3)) < 0.6, first[:, None], -1), rng.integers(4, size=32)


def test_a_frequent_token_is_drawn_again_without_filters(implementation):
    batch, first, recent, repeats = stuck_batch()
    result = jsampler.sample_with_redraw(
        batch.keys, batch.logits, recent, batch.params, repeats=repeats, position=batch.positions,
        implementation=implementation, **batch.options,
    )  # fmt: skip
    compared = 0
    for i, request in enumerate(batch.requests):
        row, expected = batch.row(i), first[i]
        if 0 < repeats[i] <= (recent[i] == first[i]).sum() and not row.greedy:
            free = oracle.Row(batch.logits[i], dataclasses.replace(request, top_k=0, top_p=1, min_p=0), batch.masks[i])
            expected = free.draw(batch.words[i], int(batch.positions[i]), oracle.REDRAW)
        if not row.close:
            assert (result.tokens[i], result.status[i]) == (expected, row.status)
            compared += 1
    assert_most_compared(compared, len(batch.logits))
    assert (result.tokens != first).sum() > 3


@pytest.mark.thorough
def test_draws_and_verified_drafts_follow_redraw_logits(compiled):
    rows, probs, params = 40_000, np.array([0.4, 0.3, 0.2, 0.1]), SamplingParams(top_k=2)
    logits, recent = np.tile(np.log(probs, dtype="f4"), (rows, 1)), np.tile([0, 3], (rows, 1))
    exact = np.array([0, 3 / 7, 0, 0]) + 4 / 7 * probs
    target = jsampler.redraw_logits(logits, recent, params)
    np.testing.assert_allclose(np.exp(target[0]), exact, rtol=1e-6)
    drawn = jsampler.sample_with_redraw(KEY, logits, recent, params, implementation=compiled).tokens
    verified = jsampler.rejection_sample(KEY, np.stack([target] * 2, 1), recent[:, :1], implementation=compiled).tokens
    for tokens in (drawn, verified[:, 0]):
        assert chi_square(np.bincount(tokens, minlength=4), exact) > FALSE_ALARM


@pytest.mark.parametrize(
    ("message", "options"),
    [(r"recent must have shape \(2, n\)", dict(recent=[0, 1])), ("repeats must have shape", dict(repeats=[1] * 3)),
     ("unexpected keyword argument .num_logprobs", dict(num_logprobs=1))],
)  # fmt: skip
def test_a_bad_call_is_named(message, options):
    with pytest.raises((TypeError, ValueError), match=message):
        jsampler.sample_with_redraw(KEY, np.zeros((2, 4), "f4"), **{"recent": [[0], []], **options})


def test_repeats_that_fit_two_leading_axes_are_refused():
    with pytest.raises(ValueError, match=r"repeats with shape \(2,\) fits more than one"):
        jsampler.redraw_logits(np.zeros((2, 2, 4), "f4"), np.zeros((2, 2, 1), int), repeats=[0, 1])


def test_a_growing_window_compiles_nothing_within_a_bucket():
    logits = np.zeros((2, 4), "f4")

    def step(length):
        recent = [[0] * length, [1]]
        jsampler.sample_with_redraw(KEY, logits, recent, position=length)
        np.testing.assert_allclose(np.exp(np.asarray(jsampler.redraw_logits(logits, recent))[0, 0]), 1 / 16, 1e-6)

    step(9)
    with compilations() as events:
        for length in range(10, 33):
            step(length)
    assert events == []


@pytest.mark.thorough
def test_pytorch_needs_a_position_beside_a_seed_and_is_fresh_without_one():
    torch, jt = pytest.importorskip("torch"), pytest.importorskip("jsampler.torch")
    logits, recent, params = torch.zeros(8, 300), torch.zeros(8, 1, dtype=torch.int64), jt.SamplingParams(top_k=1)
    for draw in (
        lambda seed: jt.sample_with_redraw(seed, logits, recent, params).tokens,  # Every row is drawn again.
        lambda seed: jt.exponential_noise(seed, (8,)),
    ):
        with pytest.raises(TypeError, match="position is required"):
            draw(7)
        assert not torch.equal(draw(None), draw(None))
        assert torch.equal(draw(torch.Generator().manual_seed(1)), draw(torch.Generator().manual_seed(1)))
