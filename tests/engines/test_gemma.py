"""gemma's own sampler loop on its small test model, with the plug-in and without."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsampler import SamplingParams

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("lenient_jax")]

with warnings.catch_warnings(action="ignore"):
    gm = pytest.importorskip("gemma.gm", reason="gemma is not installed: .ci/engines runs these")
    from jsampler.engines.gemma import Sampling

PROMPTS = ["hello world", "My name is", "Hello there !"]


@pytest.fixture(scope="module")
def write(lenient_jax):
    model = gm.testing.DummyGemma()
    weights = model.init(jax.random.key(0), jnp.zeros((1, 4), jnp.int32))["params"]

    def tokens(prompts, sampling, rng=0, **options):
        sampler = gm.text.Sampler(
            model=model, params=weights, tokenizer=gm.testing.DummyTokenizer(), sampling=sampling, cache_length=32,
            max_out_length=8, pad_length=8, **options,
        )  # fmt: skip
        return np.asarray(sampler.sample(prompts, rng=rng, return_state=True).state.predicted_tokens)

    return tokens


def test_greedy_output_is_stock(write):
    forbidden = int(write(PROMPTS, gm.text.Greedy())[0, 0])
    expected = write(PROMPTS, gm.text.Greedy(), forbidden_tokens=[forbidden])
    found = write(PROMPTS, Sampling(SamplingParams(temperature=0)), forbidden_tokens=[forbidden])
    np.testing.assert_array_equal(found, expected)
    assert found[0, 0] != forbidden


def test_a_seed_gives_the_same_text_alone_and_in_a_batch(write):
    params = SamplingParams(temperature=50.0, top_k=8)
    batch = write([*PROMPTS, PROMPTS[1]], Sampling(params, seeds=[5, 6, 7, 8]))
    alone = Sampling(params, seeds=np.array([6]))
    np.testing.assert_array_equal(write(PROMPTS[1:2], alone)[0], batch[1])
    assert batch[1].tolist() != batch[3].tolist()
    assert batch[1].tolist() != write(PROMPTS[1:2], alone, rng=1)[0].tolist()


@pytest.mark.parametrize(
    ("stock", "params"),
    [
        (gm.text.RandomSampling(temperature=2.0), SamplingParams(temperature=2.0)),
        (gm.text.TopkSampling(temperature=2.0, k=5), SamplingParams(temperature=2.0, top_k=5)),
        (gm.text.TopPSampling(temperature=2.0, p=0.8), SamplingParams(temperature=2.0, top_p=0.8)),
    ],
)
def test_the_tokens_and_their_shares_are_stock(stock, params):
    logits = jnp.broadcast_to(jax.random.normal(jax.random.key(1), (16,)), (200, 100, 16))
    ours, theirs = (
        np.bincount(method.get_next_tokens(logits, jax.random.PRNGKey(2)).ravel(), minlength=16) / 20_000
        for method in (Sampling(params), stock)
    )
    np.testing.assert_array_equal(ours > 0, theirs > 0)
    np.testing.assert_allclose(ours, theirs, atol=0.015)


def test_a_flagged_row_warns_and_harms_no_other():
    draw = jax.jit(Sampling(SamplingParams()).get_next_tokens)
    logits = jax.random.normal(jax.random.key(1), (3, 100))
    clean = draw(logits, jax.random.key(0))
    with pytest.warns(RuntimeWarning, match="step: row 1 is NON_FINITE$"):
        tokens = draw(logits.at[1, 7].set(jnp.nan), jax.random.key(0))
        jax.effects_barrier()
    np.testing.assert_array_equal(tokens[::2], clean[::2])


def test_equal_settings_share_a_compilation():
    first, second = (Sampling(SamplingParams(top_k=np.array([3, 4])), seeds=[1, 2]) for _ in range(2))
    assert len({first, second, Sampling(first.params, seeds=[1, 3])}) == 2


def test_what_gemma_cannot_give_is_refused_by_name():
    for kind in ("repetition", "frequency", "presence", "compound"):
        with pytest.raises(ValueError, match=f"{kind}_penalty needs the tokens so far"):
            Sampling(SamplingParams(**{f"{kind}_penalty": 1.5}))
    with pytest.raises(ValueError, match="seeds must list an integer"):
        Sampling(SamplingParams(), seeds=[2**32])
    with pytest.raises(ValueError, match="2 seeds for a batch of shape"):
        Sampling(SamplingParams(), seeds=[1, 2]).get_next_tokens(jnp.zeros((3, 8)), jax.random.key(0))
