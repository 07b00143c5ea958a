"""A call with no filter scores its tokens roughly, and must still draw what the general kernel draws."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from pallas_kernels.block import tuning
from pallas_kernels.block.card import CARDS
from pallas_kernels.launches import unfiltered
from pallas_kernels.select import partial_argmax, rough_race
from tests import oracle
from tests.cases import mixed_batch, thorough
from tests.kernels.every_kernel import planned

KEY, WIDTH = np.array([0, 3], np.uint32), 16_384


@pytest.fixture(params=["held", "parts", "stream"])
def draw(request, kernels, monkeypatch):
    """Gives the tokens, once they and the status have proved to be those of the general kernel."""
    monkeypatch.setattr(unfiltered, "_WAYS", [getattr(unfiltered, f"_plan_{request.param}")])
    monkeypatch.setattr(tuning, "IN_PARTS_UP_TO", 10**9)
    monkeypatch.setattr(unfiltered, "has_room", lambda *_: True)
    jax.clear_caches()

    def checked(*arguments, **options):
        sample = functools.partial(jsampler.sample, *arguments, **options, truncate=False, implementation=kernels)
        rough, general = sample(), sample(num_logprobs=0)
        np.testing.assert_array_equal(rough.tokens, general.tokens)
        np.testing.assert_array_equal(rough.status, general.status)
        return rough.tokens.tolist()

    yield checked
    jax.clear_caches()


def test_only_a_call_that_needs_no_summary_of_its_rows_takes_these_kernels():
    calls = {"lone row": ["race_parts", "reduce_parts"], "no filter, held": ["race_held"], "256 rows": ["sample"]}
    calls |= {"no filter": ["race_stream"], "no filter in clusters": ["race_stream"]}
    assert {call: [kernel.name for kernel in planned(call, CARDS["h100"])] for call in calls} == calls


@pytest.mark.parametrize(
    ("width", "rows", "extras", "margin"),
    [(16_500, 10, ("bits",), None), *thorough((40_001, 24, ("dense", "soft_cap"), None), (20_000, 16, ("bool",), 3.0))],
)
def test_a_mixed_batch(draw, monkeypatch, width, rows, extras, margin):
    for module in (rough_race, partial_argmax) if margin else ():  # Nearly every draw is then raced again.
        monkeypatch.setattr(module, "MARGIN", margin)
    batch = mixed_batch(width, rows, width, dtype=jnp.bfloat16, vocab_size=width - 3, extras=extras)
    batch.logits[0, [width - 4, 9000]], batch.logits[1], batch.logits[2, 5] = np.inf, -np.inf, np.nan
    params = batch.params.replace(top_k=[0] * rows, top_p=[1] * rows, min_p=[0] * rows)
    assert len(set(draw(batch.keys, batch.logits, params, position=batch.positions, **batch.options))) > rows / 2


def test_a_near_tie_is_settled_exactly(draw):
    """The scores differ by less than the rough ones can tell: in one run, one lane, one warp and two."""
    gumbel, rivals, steps = -np.log(oracle.noise(KEY, WIDTH)), (7, 133, 2053, 8197, 70, 9000), np.arange(-2, 3) * 1e-6
    logits = np.full((len(rivals), len(steps), WIDTH), -np.inf, np.float32)
    for rows, rival in zip(logits, rivals, strict=True):
        rows[:, 5], rows[:, rival] = 0, gumbel[5] - gumbel[rival] + steps
    tokens = np.array(draw(np.tile(KEY, (*logits.shape[:2], 1)), logits))
    assert (tokens[:, 0] == 5).all() and tokens[:, -1].tolist() == list(rivals)


def test_a_winner_behind_better_bounds_in_its_lane(draw):
    """Eight tokens share a lane, which may score only two of them. Their rivals are in another lane and warp."""
    logits = np.where(np.arange(WIDTH) % 2048 == 0, 0, -np.inf).astype(np.float32)
    logits[[1, 33]] = 0.5
    assert len(set(draw(KEY, np.tile(logits, (64, 1))))) == 10


@pytest.mark.thorough
def test_unscored_tokens_in_ordinary_rows(draw, monkeypatch):
    """With one token scored in a lane, a winner is often known by its bound alone."""
    monkeypatch.setattr(rough_race, "_SCORED", 1)
    logits = np.random.default_rng(0).normal(size=(150, 4 * WIDTH)).astype(np.float32)
    assert len(set(draw(KEY, logits))) > 100


@pytest.mark.thorough
def test_a_greedy_row_takes_the_first_of_its_largest_logits(draw):
    logits = np.full((5, WIDTH), -1, np.float32)
    logits[0, [9000, 1100, 1230]] = 3
    logits[1, [40, 3000, 12_000]] = -0.0, 1e-40, 0
    logits[2, [100, 15_000]] = 1, np.nextafter(np.float32(1), 2)
    logits[3, :-1] = -np.inf
    assert draw(KEY, logits, jsampler.SamplingParams(0.0)) == [1100, 40, 15_000, WIDTH - 1, 0]


@pytest.mark.thorough
@pytest.mark.parametrize("temperature", [1e-5, 1, 1e30, 3e38])
def test_extreme_logits_and_temperatures(draw, temperature):
    normal, ramp = np.random.default_rng(0).normal(size=WIDTH), np.linspace(-1, 1, WIDTH)
    rows = (
        normal + 1e7,
        normal * 1e30,
        normal * 1e-5,
        ramp * 3e38,
        ramp * -3e38,
        ramp * 30,
        np.where(ramp > 0, normal, -3e38),
    )
    logits = np.array(rows, np.float32)
    for position in range(3):
        assert len(set(draw(KEY, logits, jsampler.SamplingParams(temperature), position=position))) > 1


@pytest.mark.parametrize(
    ("rows", "vocab"), [(1, 151_936), (1, 32_000), (8, 49_152), (32, 49_152), (256, 50_257), (2560, 32_000)]
)
def test_many_draws_on_a_gpu(gpu, rows, vocab):
    """Enough of them for several to be too close to call."""
    logits = jax.random.normal(jax.random.key(0), (rows, vocab)) * jnp.resize(jnp.array([3.0, 1, 0]), (rows, 1))

    def tokens(**options):
        sample = functools.partial(jsampler.sample, KEY, logits, implementation=gpu, **options)
        return jax.lax.map(lambda position: sample(position=position).tokens, jnp.arange(min(5000, 30_000 // rows)))

    np.testing.assert_array_equal(tokens(), tokens(num_logprobs=0))
