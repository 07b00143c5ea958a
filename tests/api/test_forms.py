"""Hypothesis varies containers and integer types, and makes axes equal. No form changes what a row gets."""

import contextlib
import importlib.util
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jsampler
from jsampler._jax import buckets
from tests.cases import assert_same, thorough

VOCAB = 40
TYPES = [f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)]
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
LIBRARIES = ["jax", pytest.param("torch", marks=needs_torch)]


class Forms:
    """Draws a form for each argument."""

    def __init__(self, data, library):
        self.draw, self.is_torch = data.draw, library == "torch"
        self.api = importlib.import_module("jsampler.torch") if self.is_torch else jsampler
        self.array = importlib.import_module("torch").tensor if self.is_torch else jax.device_put

    def rows(self, *counts, least=0):
        """Nested lists of ids. A count of None differs from row to row."""
        if not counts:
            return self.draw(st.integers(least, 3))
        count = self.draw(st.integers(0, 3)) if counts[0] is None else counts[0]
        return [self.rows(*counts[1:], least=least) for _ in range(count)]

    def typed(self, value):
        return np.array(value, self.draw(st.sampled_from(TYPES)))

    def any(self, value):
        """Nested lists of integers, with each level in any container and of any integer type."""
        form = self.draw(st.sampled_from(["list", "tuple", "numpy", "array"]))
        if form in ("numpy", "array"):
            with contextlib.suppress(ValueError):  # Unequal rows make no array.
                return self.typed(value) if form == "numpy" else self.array(self.typed(value))
        return value if isinstance(value, int) else (list if form == "list" else tuple)(map(self.any, value))


def allowed(mask):
    return np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), -1, VOCAB, "little").astype(bool)


def flags(ids):
    return np.isin(np.arange(VOCAB), ids)


@pytest.mark.thorough
@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=15)
@given(data=st.data(), batch=st.integers(3, 4), slots=st.integers(3, 4), by_slot=st.booleans())
def test_masks(library, data, batch, slots, by_slot):
    forms = Forms(data, library)
    mask = np.random.default_rng(batch).random((batch, slots, VOCAB) if by_slot else (batch, VOCAB)) < 0.8
    ids, text, words = forms.rows(batch, None), forms.rows(batch, None), forms.rows(batch, 2, None)
    drafts, lengths, least = forms.rows(batch, slots - 1), forms.rows(batch, slots), forms.rows(batch)

    narrowed = forms.api.allowed_ids_mask(forms.any(ids), VOCAB, mask=forms.array(mask))
    banned = forms.api.bad_words_mask(
        forms.any(text), forms.any(words), VOCAB, mask=narrowed, draft_tokens=forms.array(np.int32(drafts))
    )
    long = forms.api.min_length_mask(forms.any(lengths), forms.any(least), forms.any(text), VOCAB, mask=narrowed)
    for i, j in np.ndindex(batch, slots):
        own = (mask[i, j] if by_slot else mask[i]) & (flags(ids[i]) | (not ids[i]))
        seen = text[i] + drafts[i][:j]
        ends = [word[-1] for word in words[i] if word and [*seen, word[-1]][-len(word) :] == word]
        np.testing.assert_array_equal(allowed(banned)[i, j], own & ~flags(ends))
        left = own & ~flags(text[i] if lengths[i][j] < least[i] else [])
        np.testing.assert_array_equal(allowed(long)[i, j], left if left.any() else own)


@pytest.mark.parametrize("library", LIBRARIES)
@given(data=st.data(), batch=st.integers(3, 4))
def test_history(library, data, batch):
    forms = Forms(data, library)
    prompts, outputs, tokens = forms.rows(batch, None), forms.rows(batch, None), forms.rows(batch)
    rows, fresh = data.draw(st.permutations(range(batch + 1)))[:3], forms.rows(3, None)
    history = forms.api.History.from_tokens(forms.any(prompts), forms.any(outputs), VOCAB)
    history = history.append(forms.any([[token] for token in tokens])).reset(forms.any(rows), forms.any(fresh))
    for i in range(batch):
        prompt, output = (fresh[rows.index(i)], []) if i in rows else (prompts[i], [*outputs[i], tokens[i]])
        assert np.asarray(history.counts)[i].tolist() == [output.count(token) for token in range(VOCAB)]
        np.testing.assert_array_equal(allowed(history.seen)[i], flags(prompt + output))


@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=10)
@given(data=st.data(), counts=st.lists(st.integers(0, 2), min_size=3, max_size=4), separate=st.booleans())
@pytest.mark.thorough
def test_unflatten_drafts(library, data, counts, separate):
    forms, ends, total = Forms(data, library), np.cumsum(counts).tolist(), sum(counts)
    logits, tokens = np.arange(total + len(counts), dtype=np.float32)[:, None], forms.rows(total)
    parts = np.split(logits, np.cumsum(np.add(counts, 1))[:-1])
    flat = np.concatenate([part[:-1] for part in parts]) if separate else logits
    bonus = forms.array(np.stack([part[-1] for part in parts])) if separate else None
    padded = forms.api.unflatten_drafts(forms.array(flat), forms.any(tokens), forms.any(ends), 2, bonus_logits=bonus)
    assert padded.num_drafts.tolist() == counts
    for i, (count, end) in enumerate(zip(counts, ends, strict=True)):
        assert padded.draft_tokens.tolist()[i] == tokens[end - count : end] + [-1] * (2 - count)
        assert padded.target_logits.tolist()[i][: count + 1] == parts[i].tolist()


@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=10)
@given(data=st.data())
@pytest.mark.thorough
def test_the_operands_of_every_sampler(library, data):
    """B = S + 1 = V = 4. Each operand arrives with its int32 values, whatever its form."""
    forms, arrived = Forms(data, library), []
    api, x = forms.api, forms.array(np.ones((4, 4), np.float32))
    key, target = 0 if forms.is_torch else np.zeros(2, np.uint32), forms.array(np.ones((4, 4, 4), np.float32))
    k, position, counts, ids, drafts = (forms.rows(*shape, least=1) for shape in ([4], [4], [4], [4, None], [4, 3]))

    def record(call, inputs):
        arrived.append(call.views.map(lambda _, v: np.asarray(inputs.named[v.source]).astype(v.dtype).reshape(v.shape)))
        return call.results.map(lambda _, spec: forms.array(np.zeros((*call.batch, *spec.shape), np.float32)))

    def call_all(form):
        tokens = (lambda value: forms.array(forms.typed(value))) if forms.is_torch else form
        options = dict(params=api.SamplingParams(form(k), form(k)), bias=(list(map(form, ids)), list(map(form, ids))))
        api.sample(key, x, position=form(position), **options)
        api.draft(key, x, position=form(position), step=form(counts), **options)
        api.rejection_sample(key, target, tokens(drafts), num_drafts=form(counts), position=form(position), **options)
        api.process_logits(x, **options)
        api.token_logprobs(x, tokens(drafts), logprobs_mode="processed_logprobs", **options)
        api.random_sample(key, x, position=form(position))
        api.sample_recovered(key, x, tokens(counts), position=form(position), step=form(k))
        api.topk_gumbel_sample(x, x, form(k), form(counts))

    if forms.is_torch:
        from jsampler.torch._runtime.tensors import describe

        backend = mock.patch("jsampler.torch._runtime.routes.run", lambda *args: record(describe(*args), args[1]))
    else:
        backend = mock.patch("jsampler._jax.execution._execute", lambda inputs, call, *_: record(call, inputs))
    with backend:
        call_all(forms.any), call_all(lambda value: value)
    assert len(arrived) == 16
    assert_same(arrived[:8], arrived[8:])


@pytest.mark.parametrize("length", thorough(3, 9))
def test_padding_on_a_device_gives_what_padding_on_the_host_gives(length):
    text = jax.device_put(np.arange(3 * length, dtype=np.int32).reshape(3, length))

    def run():
        mask = jsampler.allowed_ids_mask(text, VOCAB)
        history = jsampler.History.from_tokens(text, text, VOCAB).reset(jax.device_put(np.int32([2, 7, 1])), text)
        return history, jsampler.bad_words_mask(text, [[1, 2]], VOCAB, mask=mask, draft_tokens=text[:, :2])

    with mock.patch.object(buckets, "_on_accelerator", lambda x: isinstance(x, jax.Array)):
        on_device = run()
    assert_same(on_device, run())
