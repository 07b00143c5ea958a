"""The noise: its golden vectors, what it may depend on, and its statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from benchmarks.noise_kernel import draw_noise
from benchmarks.suites import noise_quality, precision
from jsampler import exponential_noise, seed_keys
from pallas_kernels.spec import noise
from tests import oracle
from tests.cases import FALSE_ALARM, thorough

_TAILS = [*((path, "float32") for path in precision.PATHS), ("sample", "float64")]


def test_threefry_known_answer():
    """From the Random123 distribution (D. E. Shaw Research)."""
    key, counter, expected = (0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)
    assert oracle.threefry(key, *counter) == expected
    assert noise.threefry(tuple(map(jnp.uint32, key)), *map(jnp.uint32, counter)) == tuple(map(np.uint32, expected))


# These values are part of the interface: a seed keeps its tokens in every release.
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-6), ("float64", 1e-13)])
def test_golden_noise(implementation, dtype, rtol):
    with jax.enable_x64(dtype == "float64"):
        first = draw_noise(seed_keys([1]), 0, 4, dtype, implementation)[0]
        last = draw_noise(seed_keys([0xDEADBEEFCAFEF00D]), np.uint32(2**32 - 1), 151936, dtype, implementation)[0]
    np.testing.assert_allclose(
        first, [1.1398391419093183, 2.984610561890711, 1.6112380756079563, 0.9683625117171373], rtol
    )
    expected = [0.4622946815822865, 0.013693666217168254, 2.6538771032789854]
    np.testing.assert_allclose(np.asarray(last)[[31, 32, 151935]], expected, rtol)


@pytest.mark.parametrize(
    ("purpose", "words"),
    [("DRAFT", (0x73911FF5, 0x09A389E5)), ("ACCEPT", (0xAAF99AA2, 0xBB7425B8)), ("RECOVER", (0xDCD8E360, 0x3A431B5C))],
)
def test_golden_streams(purpose, words):
    key = noise.stream((jnp.uint32(0), jnp.uint32(1)), jnp.int32(7), noise.Purpose[purpose], jnp.int32(3))
    assert tuple(map(int, key)) == words


@pytest.mark.parametrize("x64", [False, True])
def test_golden_tokens(implementation, x64):
    logits, params = (
        np.tile(3 * np.sin(np.arange(4000, dtype=np.float32)), (4, 1)),
        jsampler.SamplingParams(0.9, 50, 0.9),
    )
    with jax.enable_x64(x64), jax.default_prng_impl("rbg"):
        tokens = jsampler.sample(seed_keys(42), logits, params, position=5, implementation=implementation).tokens
    assert (tokens.tolist(), tokens.dtype) == ([3495, 3118, 2452, 2207], jnp.int32)


def test_a_row_derives_its_key_by_its_flattened_index():
    key = jax.random.key(3)
    q = exponential_noise(key, (2, 3, 70), position=9)
    np.testing.assert_array_equal(q[1, 1], exponential_noise(jax.random.fold_in(key, 4), (70,), position=9))
    np.testing.assert_array_equal(
        q.reshape(6, 70)[:5, :33], exponential_noise(jax.random.key_data(key), (5, 33), position=9)
    )


def test_sample_races_with_exponential_noise(implementation):
    key, logits = jax.random.key(1), np.random.default_rng(0).normal(size=(2, 3, 70)).astype(np.float32)
    params, position = jsampler.SamplingParams(0.7, 30, 0.9), np.arange(3)
    scores = jsampler.process_logits(logits, params) - jnp.log(exponential_noise(key, logits.shape, position=position))
    tokens = jsampler.sample(key, logits, params, position=position, implementation=implementation).tokens
    np.testing.assert_array_equal(tokens, scores.argmax(-1))


def test_seed_keys_keep_all_64_bits():
    expected = [[0, 5], [1, 5], [2**32 - 1, 2**32 - 1], [2**31, 0]]
    assert jax.random.key_data(seed_keys([5, 2**32 + 5, -1, 2**63])).tolist() == expected
    assert jax.random.key_data(seed_keys(np.array([5, 2**32 + 5, -1, -(2**63)]))).tolist() == expected
    for seeds, error in ((2**64, ValueError), (1.5, TypeError), (np.ones(2), TypeError), ("7", TypeError)):
        with pytest.raises(error, match="seeds"):
            seed_keys(seeds)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(seed_keys)(1)


@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_the_extreme_bits_give_neither_zero_nor_infinity(word):
    assert 0 < noise.uniform(jnp, (jnp.uint32(word), jnp.uint32(word)), np.float32) < 1


def _draw(keys, position, width):
    return draw_noise(keys, position, width, "float32", "xla")


def test_uniformity_lower_tail_and_independence():
    rows = noise_quality.examine(_draw, 4e6)
    assert min(row["p-value"] for row in rows) > FALSE_ALARM, rows


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flawed", "test"),
    [
        (lambda *args: _draw(*args) * 1.02, "uniformity"),
        (lambda *args: jnp.maximum(_draw(*args), 2.0**-12), "below 2^-12"),
        (lambda keys, position, width: _draw(keys, position // 2, width), "positions: joint"),
    ],
)
def test_those_tests_catch_a_planted_flaw(flawed, test):
    assert {row["test"]: row for row in noise_quality.examine(flawed, 4e6)}[test]["p-value"] < FALSE_ALARM


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_draws_come_at_their_true_rate(compiled, dtype):
    with jax.enable_x64(dtype == "float64"):
        row = precision.small_draws(precision.SMALL, compiled, dtype)
    assert row["inside"] and row["zeros"] == 0, row


@pytest.mark.parametrize(("path", "dtype"), [_TAILS[0], *thorough(*_TAILS[1:])])
def test_the_tail_wins_at_its_true_rate(compiled, path, dtype):
    with jax.enable_x64(dtype == "float64"):
        row = precision.tail_hits(precision.SMALL, compiled, dtype, path)
    assert row["inside"], row


@pytest.mark.parametrize(
    ("function", "position", "token", "wins_by"),
    [("sample", 2838200, 1767, 20.25), ("draft", 2973126, 3757, 26.70), ("sample_recovered", 948019, 1661, 21.55)],
)
def test_a_token_below_float32_epsilon_wins_exactly_when_it_should(implementation, function, position, token, wins_by):
    """A search found these draws, in which `token`'s Gumbel value beats token 0's by just over `wins_by`."""
    logits = np.full((2, 4096), -40, np.float32)
    logits[:, 0], logits[:, token] = 0, [-wins_by, -wins_by - 0.01]
    arguments = (np.exp(logits), np.array([5, 5])) if function == "sample_recovered" else (logits,)
    step = {"step": 0} if function == "draft" else {}
    result = getattr(jsampler, function)(
        seed_keys([1, 1]), *arguments, position=position, **step, implementation=implementation
    )
    assert getattr(result, "tokens", result).tolist() == [token, 0]
