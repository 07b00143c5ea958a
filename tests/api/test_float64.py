"""float64 noise takes effect on every path that draws, in every implementation.

Each row is a race that is closer than float32 can judge. So float64 must match the oracle in all of them, and
float32 cannot.
"""

import jax
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams
from tests import oracle

ROWS, WIDTH = 48, 200
WORDS = np.stack([np.zeros(ROWS), np.arange(ROWS)], 1).astype(np.uint32)
OUTSIDE = np.full(ROWS, -1)


def close_race(purpose, as_weights=False):
    """Rows in which tokens 0 and 1 all but tie, and the winners."""
    q = np.stack([oracle.noise(key, 2, purpose=purpose) for key in WORDS])
    weights = q / q.max(1, keepdims=True)
    if as_weights:
        weights = (0.5 - (0.5 - weights / 4).astype(np.float32)).astype(np.float32)  # Exact as 0.5 - Q.
        return np.pad(weights, [(0, 0), (0, WIDTH - 2)]), (weights / q).argmax(1)
    logits = np.log(weights).astype(np.float32)
    return np.pad(logits, [(0, 0), (0, WIDTH - 2)], constant_values=-60), (logits - np.log(q)).argmax(1)


def paths(**options):
    (logits, winners), (drafts, drafted) = close_race(oracle.SAMPLE), close_race(oracle.DRAFT)
    (probs, raced), (residual, recovered) = close_race(oracle.SAMPLE, True), close_race(oracle.RECOVER, True)
    for params in (SamplingParams(), SamplingParams(top_k=2), SamplingParams(top_k=150), SamplingParams(min_p=1e-9)):
        yield f"sample {params}", jsampler.sample(WORDS, logits, params, **options).tokens, winners
    yield "draft", jsampler.draft(WORDS, drafts, step=0, **options).tokens, drafted
    yield "random_sample", jsampler.random_sample(WORDS, probs, **options), raced
    yield "sample_recovered", jsampler.sample_recovered(WORDS, residual, OUTSIDE, **options), recovered

    def verify(target, tokens, q, count, method="token"):
        target, more = np.stack([target, target], 1), dict(num_drafts=count, method=method, **options)
        return jsampler.rejection_sample(WORDS, target, tokens[:, None], q[:, None], **more)

    halves = np.tile(np.where(np.arange(WIDTH) < 2, np.float32(0), -np.inf), (ROWS, 1))
    yield "bonus", verify(logits, OUTSIDE, probs, 0).tokens[:, 0], winners
    yield "coupled", verify(logits, OUTSIDE, probs, 1, "coupled").tokens[:, 0], winners
    yield "recover", verify(halves, OUTSIDE, 0.5 - residual, 1).tokens[:, 0], recovered
    coins = np.array([oracle._uniform(*oracle.stream(key, 0, oracle.ACCEPT)) for key in WORDS])
    q = np.tile((0.5 / coins).astype(np.float32)[:, None], WIDTH)
    yield "accept", verify(halves, 0 * OUTSIDE, q, 1).num_tokens, None

    u = np.tile([0.5, 0.5 + 1e-12], (ROWS, 1)).astype(options["noise_dtype"])
    tokens = jsampler.topk_gumbel_sample(np.zeros((ROWS, 2), np.float32), u, implementation=options["implementation"])
    yield "topk_gumbel_sample", tokens[:, 0], np.ones(ROWS)


def test_float64_takes_effect_everywhere(implementation):
    with jax.enable_x64(True):
        narrow, wide = (
            list(paths(noise_dtype=dtype, implementation=implementation)) for dtype in ("float32", "float64")
        )
    for (name, in_float32, _), (_, in_float64, exact) in zip(narrow, wide, strict=True):
        assert not np.array_equal(in_float32, in_float64), name
        assert exact is None or np.array_equal(in_float64, exact), name


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **options: jsampler.sample(WORDS, x, **options),
        lambda x, **options: jsampler.draft(WORDS, x, step=0, **options),
        lambda x, **options: jsampler.random_sample(WORDS, x, **options),
        lambda x, **options: jsampler.sample_recovered(WORDS, x, OUTSIDE, **options),
        lambda x, **options: jsampler.rejection_sample(WORDS, np.stack([x, x], 1), OUTSIDE[:, None], **options),
        lambda x, noise_dtype: jsampler.exponential_noise(WORDS, x.shape, dtype=noise_dtype),
        lambda x, noise_dtype: jsampler.topk_gumbel_sample(x, x.astype(noise_dtype)),
    ],
)
def test_float64_without_x64_names_the_setting(call):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call(np.ones((ROWS, 4), np.float32), noise_dtype=np.float64)


def test_float64_logits_are_not_narrowed():
    logits = 1 + 1e-12 * np.arange(100.0)
    with jax.enable_x64(True):
        kept = jsampler.process_logits(logits, SamplingParams(top_k=70)) > -np.inf
        with pytest.raises(ValueError, match="logits is float64"):
            jsampler.sample(WORDS[0], logits, implementation="interpret")
    np.testing.assert_array_equal(kept, np.arange(100) >= 30)
