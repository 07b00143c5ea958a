"""Inputs as engines and trainers pass them: containers, integer types, keys, equal axes and changing lengths."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import History, SamplingParams, Status, sample
from tests.cases import assert_same, thorough

VOCAB = 40
KEY, X = np.array([0, 3], np.uint32), np.random.default_rng(0).normal(size=(2, VOCAB)).astype(np.float32)


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that JAX lowers."""
    events = []

    def listen(event, _, **kwargs):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(kwargs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_positions_keep_their_value(compiled):
    draw = functools.partial(sample, KEY, X, implementation=compiled)
    positions = [2**31, 2**32 - 1]
    noise = jsampler.exponential_noise(KEY, X.shape, position=positions)
    for position in (positions, np.array(positions), jnp.array(positions, jnp.uint32)):
        result = draw(position=position)
        assert result.tokens.tolist() == np.argmax(X - np.log(noise), 1).tolist() and not result.status.any()


@pytest.mark.parametrize(
    ("dtype", "bad"), [("int32", -1), *thorough(("int8", -1), ("int64", 2**32 + 5), ("uint64", 2**63 + 5))]
)
def test_a_device_position_out_of_range_is_flagged(implementation, dtype, bad):
    with jax.enable_x64(dtype.endswith("64")):
        options = {"position": jnp.array([bad, 5], dtype), "implementation": implementation}
        noise = jsampler.exponential_noise(KEY, X.shape, position=options["position"])
        assert np.isnan(noise).all(1).tolist() == [True, False]
        result = sample(KEY, X, **options)
        assert result.status.tolist() == [Status.BAD_PARAMS, 0]
        assert result.tokens.tolist() == [X[0].argmax(), np.argmax(X[1] - np.log(noise[1]))]
        assert jsampler.random_sample(KEY, np.exp(X), **options).tolist() == [-1, result.tokens[1]]


@pytest.mark.thorough
def test_a_bad_counter_flags_drafts_and_their_verification(implementation):
    bad, options = jnp.array([-1, 5]), {"implementation": implementation}
    for counters in ({"position": bad}, {"step": bad}, {"step": jnp.array([2**24, 5])}):
        assert jsampler.draft(KEY, X, **{"step": 0} | counters, **options).status.tolist() == [Status.BAD_PARAMS, 0]
    for method in ("token", "block", "coupled"):
        verified = jsampler.rejection_sample(
            KEY, np.stack([X, X], 1), [[0], [0]], None, position=bad, method=method, **options
        )
        assert verified.status.tolist() == [Status.BAD_PARAMS, 0]
    recovered = jsampler.sample_recovered(KEY, np.exp(X), [0, 0], position=bad, **options)
    assert recovered[0] == -1 < recovered[1]


def test_bias_as_requests_send_it():
    def biased(bias):
        return np.asarray(jsampler.process_logits(np.zeros_like(X), bias=bias))[:, :6].tolist()

    expected = [[0, 0, 0, 2, 0, -1], [0] * 6]
    assert biased([{3: 2.0, 5: -1}, {}]) == biased(({"3": 2.0, "5": -1, "77": 1}, None)) == expected
    assert biased(([[3, 5], []], [[2.0, -1.0], []])) == expected
    assert biased(([np.array([3, 5], np.uint8), range(0)], [jnp.array([2.0, -1.0]), ()])) == expected
    assert biased({3: 2.0, 5: jnp.float32(-1)}) == [expected[0]] * 2
    traced = jax.jit(lambda bias: jsampler.process_logits(np.zeros_like(X), bias=bias))
    assert np.asarray(traced(([[3, 5], []], [[2, -1.0], []])))[:, :6].tolist() == expected


def test_lists_of_scalar_arrays():
    expected = jsampler.allowed_ids_mask([[1, 2], [3]], VOCAB)
    ragged = [[jnp.int32(1), np.array(2, np.uint64)], [jnp.uint8(3), -1, -(2**70)]]
    assert_same(jsampler.allowed_ids_mask(ragged, VOCAB), expected)
    assert_same(jax.jit(lambda ids: jsampler.allowed_ids_mask(ids, VOCAB))([[1, 2], [3]]), expected)
    assert_same(jsampler.allowed_ids_mask([{1, 2}, None], VOCAB), jsampler.allowed_ids_mask([[1, 2], []], VOCAB))
    assert SamplingParams(top_k=[jnp.int8(1), 300]).top_k.tolist() == [1, 300]
    assert jax.random.key_data(jsampler.seed_keys([jnp.int32(7), 2**32])).tolist() == [[0, 7], [1, 0]]


@pytest.mark.parametrize("impl", ["rbg", *thorough("unsafe_rbg")])
def test_a_row_depends_on_its_own_rbg_key_alone(impl):
    noise = functools.partial(jsampler.exponential_noise, shape=X.shape)
    with jax.default_prng_impl(impl):
        raw = np.stack([jax.random.PRNGKey(seed) for seed in range(3)])
        first, second = (np.asarray(noise(jax.random.wrap_key_data(raw[rows]))) for rows in ([0, 1], [2, 0]))
        tokens = sample(raw[:2], X).tokens
    assert (first[0] == second[1]).all() and len(np.unique([*first, second[0]])) == 3 * VOCAB
    assert tokens.tolist() == np.argmax(X - np.log(first), 1).tolist()


def exported_matches(function, *arguments):
    (batch,) = jax.export.symbolic_shape("b")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), arguments)
    assert_same(jax.export.export(jax.jit(function))(*shapes).call(*arguments), jax.jit(function)(*arguments))


def test_export_with_a_symbolic_batch():
    exported_matches(lambda x: sample(KEY, x, SamplingParams(0.9, 5, 0.9)), X)
    with pytest.raises(ValueError, match="the kernels need a batch of known size"):
        exported_matches(lambda x: sample(KEY, x, implementation="interpret"), X)


@pytest.mark.thorough
def test_export_of_every_function_with_a_symbolic_batch():
    def everything(keys, x, ids):
        history = History.from_tokens(ids, ids, VOCAB, window=4).append(ids[:, 0]).reset(ids[:, 0] > 1, ids)
        mask = jsampler.bad_words_mask(ids, [[2, 3]], VOCAB, mask=jsampler.pack_mask(x < 1), draft_tokens=ids[:, :1])
        options = dict(params=SamplingParams(0.9, 5, repetition_penalty=1.2), history=history, bias=(ids, x[:, :2]))
        drafted = jsampler.draft(
            keys, x, num_logprobs=2, return_kept=True, step=0, logprobs_mode="raw_logprobs", **options
        )
        target, probs = jnp.stack([x, x], 1), drafted.probs[:, None]
        return (
            jsampler.rejection_sample(keys, target, ids[:, :1], probs, mask=mask, method="block", **options),
            jsampler.token_logprobs(x, drafted.tokens, kept=drafted.kept, **options),
            jsampler.sample_recovered(keys, drafted.probs, drafted.tokens),
            jsampler.exponential_noise(keys, x.shape),
        )

    exported_matches(everything, np.stack([KEY, KEY + 1]), X, np.array([[1, 2], [3, 4]], np.int32))


@pytest.mark.parametrize("given", [np.ndarray.tolist, jax.device_put])
def test_new_lengths_and_batch_sizes_compile_nothing_within_a_bucket(given):
    if given is jax.device_put and jax.default_backend() != "cpu":
        pytest.skip("an accelerator compiles a small padding for each batch size")
    state = History.from_tokens([[1]] * 4, None, VOCAB)

    def step(batch, length):
        text, flat = given(np.ones((batch, length), np.int32)), np.ones(batch + length, np.int32)
        mask = jsampler.bad_words_mask(text, [[1, 1]] * length, VOCAB, mask=jsampler.allowed_ids_mask(text, VOCAB))
        assert not np.any(np.asarray(jsampler.min_length_mask([0] * batch, 1, text, VOCAB, mask=mask)))
        assert np.asarray(History.from_tokens(text, text, VOCAB).counts)[:, 1].tolist() == [length] * batch
        later = state.append(given(np.ones((4, length), np.int32))).reset(given(np.arange(1, batch + 1)), text)
        assert np.asarray(later.counts)[:, 1].tolist() == [length, 0, 0, 0]
        logits, ends = given(np.ones((len(flat) + batch, 2), np.float32)), given(np.arange(1, batch + 1))
        assert jsampler.unflatten_drafts(logits, given(flat), ends, 1).draft_tokens.tolist() == [[1]] * batch

    with compilations() as events:
        jax.jit(lambda: 0)()
        assert len(events) == 1
        step(3, 14), step(4, 14)
        events.clear()
        for length in range(15, 25):
            step(3 + length % 2, length)
    assert events == []
