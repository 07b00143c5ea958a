"""Logprobs, entropy and their gradients, against the dense forms in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jsampler
from jsampler import KeptIds, SamplingParams
from jsampler.logprobs import op, xla_product
from tests.cases import assert_most_compared, mixed_batch, thorough
from tests.dense import Dense, assert_as_dense, rollout

close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5, equal_nan=False)


@pytest.fixture(params=["two passes", "online"])
def both_ways(request, monkeypatch):
    """A CPU also runs the code of the accelerators."""
    if request.param == "online":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
    jax.clear_caches()
    yield
    jax.clear_caches()


def scores_and_gradients(function, *arrays, weights):
    @jax.jit
    def run(*arrays):
        scores, pullback = jax.vjp(function, *arrays)
        return *scores, *pullback(weights)

    return [np.asarray(x, np.float64) for x in run(*arrays)]


def cotangents(tokens, rows):
    rng = np.random.default_rng(1)
    return rng.normal(size=tokens.shape).astype(np.float32), rng.normal(size=rows).astype(np.float32)


@pytest.mark.parametrize(("chosen", "filters"), [(2, False), *thorough((2, True), (11, False))])
def test_values_entropy_and_gradient(both_ways, chosen, filters):
    batch = mixed_batch(3, 24, 300, extras=("dense", "bits"), faults=False)
    batch.logits[0, [7, 9]] = np.inf
    for request in batch.requests * (not filters):
        request.top_k, request.top_p, request.min_p = 0, 1.0, 0.0
    rows = [batch.row(i) for i in range(24)]
    tokens = np.stack([np.append(np.argsort(-row.log_weights)[: chosen - 1], 0) for row in rows])
    options, weights = dict(return_entropy=True, truncate=filters, **batch.options), cotangents(tokens, 24)
    ours = scores_and_gradients(
        lambda x: jsampler.token_logprobs(x, tokens, batch.params, logprobs_mode="processed_logprobs", **options),
        batch.logits,
        weights=weights,
    )
    dense = Dense(np.stack([row.log_weights for row in rows]), np.array([row.temperature for row in rows]), tokens)
    clear = np.array([not row.close for row in rows])
    assert_most_compared(clear.sum(), len(rows))
    for actual, expected in zip(ours, (dense.logprobs, dense.entropy, dense.gradient(*weights)), strict=True):
        close(actual[clear], expected[clear], atol=2e-4)


@pytest.mark.parametrize(("dtype", "temperature"), [(np.float16, 2e-5), *thorough((np.float32, 1.0))])
def test_the_entropy_is_finite_at_the_extremes(both_ways, dtype, temperature):
    most = np.finfo(dtype).max
    logits = np.array([[most, -most, most, -np.inf], [-most, -most, -most, -np.inf], [-np.inf] * 4], dtype)

    def entropy(x):
        return jsampler.token_logprobs(
            x, [0, 0, 0], SamplingParams(temperature), return_entropy=True, logprobs_mode="processed_logprobs"
        )[1]

    close(entropy(logits), np.log([2, 3, 1]))
    assert (jax.grad(lambda x: entropy(x).sum())(logits) == 0).all()


@pytest.mark.parametrize("shards", [1, *thorough(8)])
def test_a_nan_spoils_its_own_row_alone(both_ways, shards):
    logits = np.zeros((3, 2**16), np.float32)
    logits[1, 69] = np.nan
    logits = jax.device_put(logits, NamedSharding(jax.make_mesh((shards,), ("v",)), P(None, "v")))
    kept = np.arange(2**16) < 2
    for scores in jsampler.token_logprobs(logits, [0, 0, 0], kept=kept, return_entropy=True):
        np.testing.assert_allclose(np.abs(scores), [np.log(2), np.nan, np.log(2)], rtol=1e-6)


@pytest.mark.thorough
def test_every_derivative_is_that_of_log_softmax():
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=6).astype(np.float32), np.float32(0.7), rng.normal(size=6).astype(np.float32)

    def ours(x, temperature, bias):
        return sum(
            jsampler.token_logprobs(
                x, 2, SamplingParams(temperature), bias=bias, return_entropy=True, logprobs_mode="processed_logprobs"
            )
        )

    def plain(x, temperature, bias):
        logprobs = jax.nn.log_softmax((x + bias) / temperature)
        return logprobs[2] - (jnp.exp(logprobs) * logprobs).sum()

    for derive in (jax.jacfwd, jax.jacrev, jax.hessian):
        jax.tree.map(close, *[jax.jit(derive(f, (0, 1, 2)))(*arguments) for f in (ours, plain)])


def test_ids_replay_as_bits_do_even_if_they_overflowed():
    case = rollout()
    assert case.overflowed.any() and not case.overflowed.all()
    weights = cotangents(case.tokens, case.tokens.shape)

    def run(kept):
        score = functools.partial(jsampler.token_logprobs, tokens=case.tokens, params=case.params, kept=kept)
        return scores_and_gradients(functools.partial(score, return_entropy=True), case.logits, weights=weights)

    for listed, as_bits in zip(run(case.kept), run(case.bits), strict=True):
        close(listed, as_bits, atol=1e-6)


@pytest.mark.parametrize(
    "kept",
    [
        KeptIds(np.array([[31, 2, 0, 0]], np.uint16), np.array([2], np.uint8)),  # Padded with 0 by a collator.
        KeptIds([[2, 31, 31, 2**40]], [4]),
        (np.array([[31, 2]]), np.array([2])),
    ],
)
def test_ids_as_they_are_stored(kept):
    close(
        jsampler.token_logprobs(np.zeros((1, 40), np.float32), [[31, 2, 0]], kept=kept), [[-np.log(2)] * 2 + [-np.inf]]
    )
    ours = jsampler.kept_logprobs(np.zeros((1, 3), np.float32), np.ones((40, 3), np.float32), [[31, 2, 0]], kept)
    close(ours, [[-np.log(2)] * 2 + [-np.inf]])


def from_hidden(case, hidden, weight, **options):
    return jsampler.kept_logprobs(hidden, weight, case.tokens, case.kept, case.params, return_entropy=True, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), *thorough((jnp.bfloat16, 2**-8))])
def test_kept_logprobs_equal_the_dense_product(monkeypatch, implementation, dtype, tolerance):
    case = rollout(dtype)
    monkeypatch.setattr(xla_product, "_MOST_GATHERED", 5 * case.hidden.size)
    monkeypatch.setattr(op, "MOST_LOGITS", 3 * len(case.weight))
    weights = cotangents(case.tokens, case.tokens.shape)
    score = functools.partial(from_hidden, case, implementation=implementation)
    ours = scores_and_gradients(score, case.hidden, case.weight, weights=weights)
    assert_as_dense(ours, case.expected(*weights), tolerance, 2e-5)


def test_a_popular_token_loses_none_of_its_gradient(compiled):
    hidden, weight = np.ones((4096, 2), jnp.bfloat16), np.zeros((3, 2), jnp.bfloat16)
    kept = KeptIds(np.tile([0, 1], (4096, 1)), np.full(4096, 2))
    score = functools.partial(jsampler.kept_logprobs, tokens=np.zeros(4096, int), kept=kept, implementation=compiled)
    gradient = jax.grad(lambda w: score(hidden, w).sum())(weight)
    assert gradient.tolist() == [[2048] * 2, [-2048] * 2, [0] * 2]


@pytest.mark.thorough
@pytest.mark.parametrize(("depth", "types"), [(1033, ("bfloat16", "float16")), (2304, ("float32", "bfloat16"))])
def test_the_kernels_give_what_xla_does_at_any_depth_and_under_transforms(kernels, depth, types):
    """Each set has more members than a warp has lanes, and so has each token's list of states."""
    rng = np.random.default_rng(0)
    hidden, weight = (rng.normal(size=(2, 20, depth)) / depth**0.5).astype(types[0]), rng.normal(size=(45, depth))
    kept = KeptIds(rng.random((2, 20, 44)).argsort(-1)[..., :41], rng.integers(38, 43, (2, 20)))

    def run(implementation):
        def loss(hidden, weight, kept):
            return jnp.nansum(
                jsampler.kept_logprobs(hidden, weight, kept.ids[:, 0], kept, implementation=implementation)
            )

        first = jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None, 0))(hidden, weight.astype(types[1]), kept)
        second = jax.grad(
            lambda h: jax.grad(loss)(h, weight.astype(types[1]), jax.tree.map(lambda x: x[0], kept)).sum()
        )
        return [np.asarray(x, "f4") for x in jax.tree.leaves((first, second(hidden[0])))]

    # The listed sets' part of the weights' gradient is rounded to 16 bits, and the overflowed sets' may cancel it.
    for ours, expected, share in zip(run(kernels), run("xla"), (1e-4, 1e-4, 2**-8, 1e-4), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2**-7, atol=share * abs(expected).max())


@pytest.mark.thorough
def test_kept_logprobs_hold_little_at_65536_tokens():
    tokens, depth, vocab = 65_536, 4096, 151_936
    shapes = [(tokens, depth), (vocab, depth), (tokens,), (tokens, 64), (tokens,)]
    arrays = map(jax.ShapeDtypeStruct, shapes, [jnp.bfloat16] * 2 + [jnp.int32] * 3)
    gradient = jax.grad(lambda h, w, t, *kept: jsampler.kept_logprobs(h, w, t, KeptIds(*kept)).sum(), (0, 1))
    held = jax.jit(gradient).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
    # A CPU's products take float32 copies of the weights. The last term is the logits alone, in bfloat16.
    assert held < 4 * depth * (3 * vocab + 4 * tokens) < 2 * tokens * vocab


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Explicit, *thorough(AxisType.Auto, "shard_map")])
def test_a_split_batch_and_vocabulary_change_nothing(kind):
    case = rollout()
    weights = cotangents(case.tokens, case.tokens.shape)
    mesh = jax.make_mesh((2, 4), ("b", "v"), (AxisType.Auto if kind == "shard_map" else kind,) * 2)
    specs = P("b", None, "v"), P("b"), P() if kind == "shard_map" else P("v"), P("b"), P("b"), P("b")

    def both(logits, hidden, weight, tokens, kept, temperature, **axis):
        options = dict(kept=kept, params=SamplingParams(temperature), return_entropy=True)
        dense = jsampler.token_logprobs(logits, tokens, **options, **axis)
        return jax.tree.map(jnp.add, dense, jsampler.kept_logprobs(hidden, weight, tokens, **options))

    def run(function, *arrays):
        def total(*arrays):
            scores = function(*arrays)
            return sum(jnp.sum(x * w) for x, w in zip(scores, weights, strict=True)), scores

        return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*arrays)

    arrays = case.logits, case.hidden, case.weight, case.tokens, case.kept, case.params.temperature
    expected, split = run(both, *arrays), functools.partial(both, vocab_axis_name="v")
    if kind == "shard_map":
        split = jax.shard_map(split, mesh=mesh, in_specs=specs, out_specs=P("b"))
    with jax.set_mesh(mesh):
        actual = run(split, *[jax.device_put(x, NamedSharding(mesh, p)) for x, p in zip(arrays, specs, strict=True)])
    jax.tree.map(close, actual, expected)


@pytest.mark.thorough
def test_only_a_few_numbers_cross_between_shards():
    mesh = jax.make_mesh((8,), ("v",))
    logits = jax.ShapeDtypeStruct((4, 4096), jnp.float32, sharding=NamedSharding(mesh, P(None, "v")))
    gradient = jax.grad(lambda x: sum(jsampler.token_logprobs(x, [1, 2, 3, 4000], return_entropy=True)).sum())
    with jax.set_mesh(mesh):
        text = jax.jit(gradient).lower(logits).compile().as_text()
    assert text.count(" all-gather(") == 1 and " all-reduce(" not in text and "4096]" not in text.partition("\n")[2]


HIDDEN, WEIGHT, KEPT = np.zeros((2, 3), "f4"), np.zeros((5, 3), "f4"), KeptIds(np.zeros((2, 4), int), np.ones(2, int))
BAD_CALLS = {
    r"\[\.\.\., 5\] for a weight of shape \(3, 5\), got \(2, 3\)": (HIDDEN, WEIGHT.T, [0, 0], KEPT),
    r"tokens must have shape \(2,\)": (HIDDEN, WEIGHT, [0, 0, 0], KEPT),
    "kept must be KeptIds": (HIDDEN, WEIGHT, [0, 0], KEPT.ids),
    r"ids of shape \(2, N\)": (HIDDEN, WEIGHT, [0, 0], KeptIds(KEPT.ids.T, KEPT.count)),
    "kept ids must be integers": (HIDDEN, WEIGHT, [0, 0], KeptIds(KEPT.ids * 1.0, KEPT.count)),
    "weight must be float32": (HIDDEN, WEIGHT.astype(np.int8), [0, 0], KEPT),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jsampler.kept_logprobs(*BAD_CALLS[message])
