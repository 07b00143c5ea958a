"""Drafting from a 2-bit output layer: the same tokens everywhere, and an exact output whatever the layer ranks."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams, Status
from jsampler.draft_layer import _Passes, op, two_bits
from pallas_kernels.block.card import CARDS, named_card
from tests.api.test_sparse_drafts import densified
from tests.cases import FALSE_ALARM, assert_same, chi_square, mixed_batch, thorough

KEY = jax.random.key(0)
draft = functools.partial(jsampler.draft_from_hidden, step=1, low_bit=True)


def model(vocab, depth, rows, dtype=np.float32, seed=0):
    """Short binary fractions, so that a logit is exact in any order of summation. The states share a large mean."""
    rng = np.random.default_rng(seed)
    weight = np.round(rng.normal(size=(vocab, depth)) * 8) / 64
    hidden = np.round(rng.normal(size=(rows, depth)) * 8) / 4 + 8 * (np.arange(depth) < 2)
    return weight.astype(dtype), (rng.integers(-8, 8, vocab) / 8).astype(dtype), hidden.astype(dtype)


@pytest.mark.parametrize(("vocab", "depth", "rows"), [(201, 70, 3), *thorough((640, 512, 16), (130, 2176, 43))])
def test_the_kernels_estimate_the_same_bits(kernels, vocab, depth, rows):
    weight, bias, hidden = model(vocab, depth, rows, jnp.bfloat16)
    copy = jsampler.prepare_draft_layer(weight, bias=bias, examples=hidden).quantised
    hidden = np.concatenate([hidden[:-1], 0 * hidden[:1]])
    expected = _Passes("xla", False).estimate(hidden, copy)
    np.testing.assert_array_equal(_Passes(kernels, False).estimate(hidden, copy), expected)
    logits = hidden[0].astype(np.float32) @ weight.astype(np.float32).T + bias.astype(np.float32)
    assert np.corrcoef(logits, np.asarray(expected[0], np.float32))[0, 1] > 0.92


CASES = {
    "default": (1500, (), {}),
    "options": (1500, ("history", "sparse", "bits", "soft_cap"), dict(candidates=40, method="coupled")),
    "mapped": (1500, ("dense", "bool"), dict(candidates=150, method="block")),
    "wide": (20480, ("history",), {}),
}


@pytest.mark.parametrize(
    ("case", "card"),
    [("options", "h100"), *thorough(("default", "h100"), ("mapped", "h100"), ("wide", "h100"), ("wide", "small"))],
)
def test_a_draft_is_the_draw_among_its_shortlist(implementation, case, card):
    (vocab, extras, options), rows = CASES[case], 10
    weight, bias, hidden = model(vocab, 96, rows)
    batch, token_map = mixed_batch(4, rows, vocab, extras=extras, faults=False), np.arange(vocab)
    if case == "mapped":
        token_map = np.random.default_rng(0).permutation(vocab - 40)[:500]
    mapped = dict(token_map=token_map) if case == "mapped" else {}
    layer = jsampler.prepare_draft_layer(weight[token_map], bias=bias[token_map], examples=hidden, **mapped)
    arguments = dict(params=batch.params, position=batch.positions, **batch.options)
    with named_card(CARDS[card] if card == "small" else named_card.value):
        drafted = draft(batch.keys, hidden, layer, implementation=implementation, **arguments, **options)

    def spread(logits):
        whole = np.full((rows, vocab), -np.inf, np.float32)
        whole[:, token_map] = logits
        return whole

    k = np.array([1 if r.temperature == 0 or r.top_p == 0 else r.top_k % vocab for r in batch.requests])
    k = np.where([r.top_k < 0 and r.temperature and r.top_p for r in batch.requests], 0, k)
    count = options.get("candidates") or np.where(k == 0, 512, (5 * k).clip(64, 512))
    ranking = arguments | {"params": batch.params.replace(temperature=1.0, top_k=count, top_p=1.0, min_p=0.0)}
    estimates = np.asarray(_Passes("xla", False).estimate(hidden, layer.quantised), np.float32)
    arguments["mask"] = jsampler.sample(KEY, spread(estimates), return_kept=True, **ranking).kept
    logits, most = spread((hidden @ weight.T + bias)[:, token_map]), options.get("candidates", 512)
    method = options.get("method", "token")
    assert_same(drafted, jsampler.draft(batch.keys, logits, step=1, max_probs=most, method=method, **arguments))


@pytest.mark.thorough
def test_slots_float64_noise_jit_and_a_nan_state(implementation):
    weight, _, hidden = model(700, 40, 6)
    hidden[2, 5], slots = np.nan, np.array([[3, 0, 1], [-1, 3, 2]])
    layer, keys = jsampler.prepare_draft_layer(weight), jsampler.seed_keys(np.arange(4))
    params = SamplingParams([0.7, 1, 0, 1.2], [20, 0, 0, 3])
    with jax.enable_x64(True):
        run = functools.partial(draft, noise_dtype=jnp.float64, implementation=implementation)
        drafted = jax.jit(run)(keys, hidden.reshape(2, 3, 40), layer, params, slots=slots)
        assert drafted.status.tolist() == [[0, 0, Status.NON_FINITE | Status.EMPTY], [0, 0, 0]]
        assert drafted.probs.ids[0, 2, :2].tolist() == [0, -1] and drafted.probs.probs[0, 2, 0] == 1
        for at in ((0, 0), (0, 1), (1, 1), (1, 2)):
            own = SamplingParams(params.temperature[slots[at]], params.top_k[slots[at]])
            alone = run(keys[slots[at]], hidden.reshape(2, 3, 40)[at], layer, own)
            assert_same(jax.tree.map(lambda x: x[at], drafted), alone)  # noqa: B023


@pytest.mark.parametrize("method", thorough("token", "block", "coupled"))
def test_the_output_is_exact_even_with_a_bad_layer(compiled, method):
    """Two tokens of a Markov target, whose state is its last token. The bad copy ranks the worst tokens first."""
    vocab, requests = 8, 30_000
    weight, _, states = model(vocab, 16, vocab, seed=1)
    target = jnp.asarray(states @ weight.T + np.random.default_rng(0).normal(size=(vocab, vocab)) / 2, jnp.float32)
    good = jsampler.prepare_draft_layer(weight, examples=states)
    bad = jsampler.prepare_draft_layer(-weight)._replace(weight=good.weight)
    params, options = SamplingParams(1.5, 6), dict(method=method, implementation=compiled)

    @jax.jit
    def speculate(layer, planted):
        last, position, texts = jnp.zeros(requests, jnp.int32), 0, []
        for _ in range(2):
            path, probs = [last], []
            for step in range(2):
                hidden = jnp.asarray(states)[path[-1]]
                drafted = draft(KEY, hidden, layer, params, position=position, step=step, candidates=4, **options)
                path, probs = [*path, drafted.tokens], [*probs, drafted.probs]
            path, q = jnp.stack(path, 1), jax.tree.map(lambda *x: jnp.stack(x, 1), *probs)
            q, logits = (
                q._replace(probs=q.probs * (1 - planted)),
                target[path] * (1 + planted * float(method == "coupled")),
            )
            out = jsampler.rejection_sample(KEY, logits, path[:, 1:], q, params, position=position, **options)
            last, position, texts = out.tokens[jnp.arange(requests), out.num_tokens - 1], out.num_tokens, [*texts, out]
        first, second = texts
        pair = first.tokens[:, 0] * vocab + jnp.where(first.num_tokens > 1, first.tokens[:, 1], second.tokens[:, 0])
        return jnp.bincount(pair, length=vocab**2), first.num_tokens.mean()

    step = np.asarray(jax.nn.softmax(jsampler.process_logits(target, params)), np.float64)
    exact = step[0][:, None] * step
    runs = jax.device_get([speculate(good, 0.0), speculate(bad, 0.0), speculate(good, 0.25)])
    (counts, rate), (bad_counts, bad_rate), (planted_counts, _) = runs
    assert min(chi_square(counts, exact), chi_square(bad_counts, exact)) > FALSE_ALARM
    assert bad_rate < rate - 0.3
    assert chi_square(planted_counts, exact) < FALSE_ALARM


@pytest.mark.thorough
def test_tuning_and_refreshing_find_the_best_tokens():
    weight, _, hidden = model(3000, 128, 64)
    hidden[:, :2] *= 8
    layer = jsampler.prepare_draft_layer(weight)

    def found(layer):
        drafted = draft(KEY, hidden, layer, SamplingParams(0.0), candidates=8)
        return (drafted.tokens == (hidden @ np.asarray(layer.weight).T).argmax(1)).mean()

    tuned = jsampler.refresh_draft_layer(layer, examples=hidden)
    stale = tuned._replace(weight=tuned.weight[::-1])
    assert found(stale) < 0.1 and found(layer) < 0.9 < 0.97 < found(tuned)
    assert found(pickle.loads(pickle.dumps(jax.jit(jsampler.refresh_draft_layer)(stale)))) > 0.97


@pytest.mark.thorough
def test_the_plain_product_serves_where_the_pass_cannot_pay(monkeypatch):
    weight, _, hidden = model(200, 2 * op.COLUMNS_A_ROW, 3)
    layer = jsampler.prepare_draft_layer(-weight)._replace(weight=jnp.asarray(weight))

    def is_plain(rows, params=SamplingParams(2.0)):  # noqa: B008
        drafted = jsampler.draft_from_hidden(KEY, hidden[:rows], layer, params, step=0, candidates=9)
        plain = jsampler.draft(KEY, hidden[:rows] @ weight.T, params, step=0, max_probs=9)
        return np.allclose(densified(drafted.probs, 200), densified(plain.probs, 200))

    assert is_plain(2) and is_plain(0)
    monkeypatch.setattr(op, "FEWEST_WEIGHTS", weight.size)
    assert not is_plain(2) and is_plain(len(hidden)) and is_plain(2, SamplingParams(top_n_sigma=1.0))


def test_the_copy_takes_a_quarter_of_a_byte():
    weight = jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        copy = jax.eval_shape(lambda x: two_bits.quantise(jnp, x, None, two_bits.tune(jnp, x, None)), weight)
    assert sum(x.size * x.dtype.itemsize for x in copy) / weight.size == pytest.approx(0.253, abs=0.001)


def test_bad_arguments_are_named():
    weight, bias, hidden = model(201, 70, 3, jnp.bfloat16)
    with pytest.raises(ValueError, match="weight must be finite, but row 7 is not"):
        jsampler.prepare_draft_layer(np.where(np.arange(201)[:, None] == 7, np.nan, weight).astype(weight.dtype))
    with pytest.raises(ValueError, match="more than once"):
        jsampler.prepare_draft_layer(weight, token_map=[0] * 201)
    layer = jsampler.prepare_draft_layer(weight, bias=bias, examples=hidden)
    with pytest.raises(TypeError, match="step is required"):
        jsampler.draft_from_hidden(KEY, hidden, layer)
    with pytest.raises(TypeError, match="must come from prepare_draft_layer"):
        draft(KEY, hidden, weight)
    with pytest.raises(ValueError, match=r"hidden must have shape \[..., 70\]"):
        draft(KEY, hidden[:, 1:], layer)
    with pytest.raises(ValueError, match="weight has changed its shape"):
        draft(KEY, hidden, layer._replace(weight=weight[1:], bias=None))
    with pytest.raises(ValueError, match="low_bit=True cannot run: top_n_sigma"):
        draft(KEY, hidden, layer, SamplingParams(top_n_sigma=1.0))
