"""The n-gram ban and DRY, in JAX and PyTorch, against their rules written out."""

import itertools
import types

import jax
import numpy as np
import pytest

import jsampler
from tests.cases import capture, thorough

VOCAB = 6


def repeats(text, breakers=()):
    """For each token, the longest ending of `text` that it once followed."""
    text, longest = [t for t in text if 0 <= t < VOCAB], np.full(VOCAB, -1)
    for place, token in enumerate(text):
        pairs = zip(reversed(text[:place]), reversed(text), strict=False)
        length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1] not in breakers, pairs))
        longest[token] = max(longest[token], length)
    return longest


def dry(text, multiplier, base, allowed, breakers):
    longest = repeats(text, breakers)
    loses = (longest >= allowed) & ~np.isin(np.arange(VOCAB), breakers)
    return np.where(loses, -np.minimum(multiplier * base ** (longest - allowed), np.finfo("f4").max), 0)


def texts(length, rows=48):
    """Periodic, nearly periodic, self-similar and random ones, some with padding anywhere."""
    rng, fibonacci, out = np.random.default_rng(length), [[0], [0, 1]], []
    while len(fibonacci[-1]) < length + rows:
        fibonacci.append(fibonacci[-1] + fibonacci[-2])
    for row in range(rows):
        unit = rng.integers(rng.choice([2, VOCAB]), size=rng.choice([1, 2, 3, 7, 30, 70, length]))
        unit = np.append(np.resize(unit, rng.integers(1, 90)), 5) if row % 3 == 1 else unit
        text = np.resize(unit if row % 8 else fibonacci[-1][row:], length)
        text[rng.integers(length, size=rng.integers(3))] = rng.choice([-1, 4, VOCAB])
        out.append(text)
    return np.stack(out)


@pytest.fixture(params=["jax", "torch", "cuda"])
def api(request):
    if request.param == "jax":
        return types.SimpleNamespace(**vars(jsampler), array=jax.numpy.asarray, host=np.asarray, jit=jax.jit)
    torch, jt = pytest.importorskip("torch"), pytest.importorskip("jsampler.torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")

    def in_a_graph(function):
        def run(*tensors):
            with capture(graph := torch.cuda.CUDAGraph()):
                result = function(*tensors)
            graph.replay()
            return result

        return run

    device = "cuda" if request.param == "cuda" else "cpu"
    return types.SimpleNamespace(
        **vars(jt), array=lambda x: torch.tensor(np.asarray(x), device=device), host=lambda x: x.numpy(force=True),
        jit=in_a_graph if device == "cuda" else lambda function: function,
    )  # fmt: skip


def allowed_by(api, bits):
    return np.asarray(jsampler.unpack_mask(api.host(bits), VOCAB))


@pytest.mark.parametrize("length", [100, *thorough(1, 9, 700)])
def test_dry_follows_its_rule(api, length):
    text, rng = texts(length), np.random.default_rng(0)
    numbers = rng.choice([0, 0.8, 0.8], 48), rng.choice([1, 1.0625, 1.0625, 1.75], 48), rng.choice([1, 2, 9], 48)
    breakers = rng.choice([-1, -1, -1, 4, 5], (48, 2))

    def bias(text, multiplier, base, allowed, breakers):
        return api.dry_bias(text, VOCAB, multiplier=multiplier, base=base, allowed_length=allowed, breakers=breakers)

    ours = api.host(api.jit(bias)(*map(api.array, (text, *numbers, breakers))))
    np.testing.assert_allclose(ours, [dry(*row) for row in zip(text, *numbers, breakers, strict=True)], rtol=1e-5)


def last(text, window):
    text = [t for t in text if 0 <= t < VOCAB]
    return text if window in (None, -1) else text[max(len(text) - window, 0) :]


def dry_with_sequences(text, sequences):
    """With a multiplier and an allowed length of 1 and a base of 2. The breaker that starts last bounds a repeat."""
    found = [(i, i + len(s)) for s in sequences for i in range(len(text)) if s and text[i : i + len(s)] == s]
    longest = np.minimum(repeats(text), len(text) - max(found, default=(0, 0))[1])
    return np.where((longest >= 1) & [[t] not in sequences for t in range(VOCAB)], -(2.0 ** (longest - 1)), 0)


def test_dry_with_windows_and_breakers_of_several_tokens(api):
    text, rng = texts(30), np.random.default_rng(1)
    windows, sequences = rng.choice([-1, -1, 0, 5, 12, 29, 99], 48), np.full((48, 3, 3), -1)
    for row, breaker in np.ndindex(48, 3):  # Most are pieces of their text, and some lie inside others.
        start, length = rng.integers(10, 28), rng.choice([0, 1, 2, 2, 3, 3])
        sequences[row, breaker, :length] = (text[row, start : start + length] + (breaker == 0)) % VOCAB

    def bias(text, sequences, windows):
        return api.dry_bias(text, VOCAB, multiplier=1.0, base=2.0, allowed_length=1, breakers=sequences, window=windows)

    ours = api.host(api.jit(bias)(*map(api.array, (text, sequences, windows))))
    rows = zip(text, windows, sequences, strict=True)
    expected = [dry_with_sequences(last(t, w), [s[s >= 0].tolist() for s in own]) for t, w, own in rows]
    np.testing.assert_allclose(ours, expected, rtol=1e-6)
    assert np.any(expected, 1).sum() > 10


@pytest.mark.thorough
def test_the_forms_of_breakers(api):
    text = [1, 2, 3, 4, 1, 2, 3]  # 4 would repeat three tokens.

    def losses(breakers, requests):
        bias = api.dry_bias([text] * requests, VOCAB, multiplier=1, base=2, allowed_length=1, breakers=breakers)
        return (-api.host(bias)[:, 4]).tolist()

    for requests in (1, 2):
        assert losses([2, 5], requests) == losses({2, 5}, requests) == losses([[1, 2]], requests) == [1] * requests
        assert losses([[2, 5]], requests) == losses([[], []], requests) == [4] * requests
        for shared in ([0, [2, 5]], [[[0], [2, 5]]], {(0,), (2, 5)}, [[0], [2, 5], [5]]):
            assert losses(shared, requests) == [4] * requests
    for by_request in (
        [{2, 5}, None],
        api.array([[2, 5], [-1, -1]]),
        [[[1, 2]], [[2, 5]]],
    ):
        assert losses(by_request, 2) == [1, 4]
    for ambiguous in ([[2, 5], [0]], api.array([[2, 5]])):
        with pytest.raises(ValueError, match=r"could be sequences of ids, or each request's single ids"):
            losses(ambiguous, 2)


@pytest.mark.parametrize("windows", [[4, None, 9], *thorough(0, 1, 8, 9)], ids=str)
def test_the_window_slides_over_the_drafts_and_exempt_ids_stay(api, windows):
    text, drafts, exempt = (
        [[0, 1, 2, 0], [3, 4, 5, 3, 5, 4], [1, 1, 2, 1]],
        [[1, 0], [3, -1], [2, 1]],
        [[], [4], [2, 5]],
    )
    mask = np.arange(VOCAB) != 5
    bits = api.no_repeat_ngram_mask(text, 2, VOCAB, mask=mask, draft_tokens=drafts, window=windows, exempt_ids=exempt)
    for i, j in np.ndindex(3, 3):
        seen = last(text[i] + drafts[i][:j], windows[i] if isinstance(windows, list) else windows)
        banned = {second for first, second in itertools.pairwise(seen) if first == seen[-1]} - set(exempt[i])
        assert set(np.flatnonzero(~allowed_by(api, bits)[i, j])) == banned | {5}


@pytest.mark.parametrize("size", [3, *thorough(0, 1, 2, 9, 10, 70)])
def test_the_ban_follows_its_rule(api, size):
    text = texts(120)
    ours = api.jit(lambda text: api.no_repeat_ngram_mask(text, size, VOCAB))(api.array(text))
    np.testing.assert_array_equal(allowed_by(api, ours), [(repeats(row) < size - 1) | (size == 0) for row in text])


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1, 2, 4, 40])
def test_the_ban_is_that_of_transformers(api, size):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    text = texts(30) % VOCAB
    scores = transformers.NoRepeatNGramLogitsProcessor(size)(torch.tensor(text), torch.zeros(48, VOCAB))
    np.testing.assert_array_equal(allowed_by(api, api.no_repeat_ngram_mask(api.array(text), size, VOCAB)), scores == 0)


@pytest.mark.thorough
def test_each_slot_sees_its_own_request_and_the_drafts_before_it(api):
    text, drafts, sizes = [[0, 1, 2], [3, 3, 4, 3], []], np.array([[0, 1], [3, -1], [2, 2]]), [2, 3, 2]
    mask = np.arange(VOCAB) != np.array([[5], [0], [1]])
    bits = api.no_repeat_ngram_mask(text, api.array(sizes), VOCAB, mask=api.array(mask), draft_tokens=api.array(drafts))
    bias = api.host(api.dry_bias(text, VOCAB, multiplier=[1, 2, 3], allowed_length=1, draft_tokens=api.array(drafts)))
    for i, slot in np.ndindex(3, 3):
        seen = [*text[i], *drafts[i, :slot]]
        np.testing.assert_array_equal(allowed_by(api, bits)[i, slot], mask[i] & (repeats(seen) < sizes[i] - 1))
        np.testing.assert_allclose(bias[i, slot], dry(seen, i + 1, 1.75, 1, ()), rtol=1e-6)


@pytest.mark.thorough
def test_verified_drafts_get_the_penalty_after_the_soft_cap(api):
    """The draft 1 would repeat 0, 1. Under the cap, its lead of 60 is 0.1, which the penalty of 1 undoes."""
    text, drafts, logits = [[0, 1, 2]] * 2, np.array([[0, 1], [3, 1]]), np.zeros((2, 3, VOCAB), "f4")
    logits[0, 0, 0] = logits[1, 0, 3] = logits[:, 1:, 1] = 120
    logits[:, 1:, 4] = 60
    losses = [[dry([*text[i], *drafts[i, :j]], 1.0, 1.75, 1, ()) for j in range(3)] for i in range(2)]
    after, before = 20 * np.tanh(logits / 20) + losses, 20 * np.tanh((logits + losses) / 20)
    assert after.argmax(-1)[0, :2].tolist() == [0, 4] and before.argmax(-1)[0, :2].tolist() == [0, 1]

    bias = api.dry_bias(text, VOCAB, multiplier=1.0, allowed_length=1, draft_tokens=api.array(drafts))
    key = jax.random.key(0) if isinstance(bias, jax.Array) else 0
    params = api.SamplingParams(temperature=0.0, soft_cap=20.0)
    result = api.rejection_sample(key, api.array(logits), api.array(drafts), None, params, position=0, bias=bias)
    assert api.host(result.tokens).tolist() == [[0, 4, -1], after.argmax(-1)[1].tolist()]


@pytest.mark.thorough
def test_a_long_run_of_one_token(api):
    text = api.array(np.ones((1, 32_768), np.int32))
    assert api.host(api.dry_bias(text, 3, multiplier=1.0)).tolist() == [[0, -np.finfo("f4").max, 0]]
    sizes = api.array([32_768, 32_769])
    assert api.host(api.no_repeat_ngram_mask(text, sizes, 3)).tolist() == [[0b101], [0b111]]


@pytest.mark.thorough
def test_the_memory_is_linear():
    def held(length):
        bias = jax.jit(lambda text: jsampler.dry_bias(text, 100, multiplier=1.0))
        return bias.lower(np.zeros(length, np.int32)).compile().memory_analysis().temp_size_in_bytes

    assert held(32_768) < 16 * held(4096)


def test_a_bad_number_is_named_or_spoils_its_own_row(api):
    for name, value in (("multiplier", -1.0), ("base", 0.5), ("base", np.inf), ("allowed_length", 0), ("window", -2)):
        with pytest.raises(ValueError, match=f"{name} must be finite and at least"):
            api.dry_bias([[1]], VOCAB, **{"multiplier": 1.0, name: value})
    with pytest.raises(TypeError, match="ngram_size must be"):
        api.no_repeat_ngram_mask([[1]], 2.0, VOCAB)
    bias = api.host(api.dry_bias(api.array([[1], [1]]), VOCAB, multiplier=api.array([np.nan, 1.0])))
    assert np.isnan(bias[0]).all() and not bias[1].any()


def test_every_helper_refuses_a_mask_with_an_integer_for_each_token(api):
    helpers = [
        lambda mask, vocab: api.unpack_mask(mask, vocab),
        lambda mask, vocab: api.allowed_ids_mask([1], vocab, mask=mask),
        lambda mask, vocab: api.bad_words_mask([1], [[1, 2]], vocab, mask=mask),
        lambda mask, vocab: api.min_length_mask(0, 1, [1], vocab, mask=mask),
        lambda mask, vocab: api.no_repeat_ngram_mask([1], 2, vocab, mask=mask),
    ]
    for helper, (vocab, allowed) in itertools.product(helpers, [(6, 4), (40, 39), (1000, 10)]):
        mask = api.array((np.arange(vocab) < allowed).astype(np.int32))
        with pytest.raises(TypeError, match="mask has an integer for each token"):
            helper(mask, vocab)
        if isinstance(mask, jax.Array):
            with pytest.raises(TypeError, match="mask has an integer for each token"):
                jax.jit(helper, static_argnums=1)(mask, vocab)
