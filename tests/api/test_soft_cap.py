"""The one soft cap: its order, its bits and its accuracy. And what counts in it and in top-n-sigma's deviation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jsampler
from jsampler import SamplingParams, Status
from jsampler.sampling.op import SAMPLE
from jsampler.xla import plain
from pallas_kernels.spec import soft_cap
from pallas_kernels.spec.rounding import corrected_reciprocal
from tests import oracle
from tests.cases import assert_same, mixed_batch, thorough

KEY, F32 = np.array([0, 3], np.uint32), np.float32
CAPS = np.array([30, 50, 0.3, 1, 2 - 2**-23, 1e6, 1e-20, 3e37], F32)


def floats(least, greatest, step=1):
    return np.arange(F32(least).view("i4"), F32(greatest).view("i4") + 1, step, dtype="i4").view(F32)


def in_numpy(x, cap):
    """The same steps, each of which NumPy rounds correctly. For finite logits that are no bans."""
    with np.errstate(over="ignore"):
        y, expm1 = np.clip(np.abs(x) * (1 / cap), F32(2**-12), F32(10)), F32(0)
    for coefficient in soft_cap.COEFFICIENTS[::-1]:
        expm1 = y * (expm1 + F32(coefficient))
    for _ in range(3):
        expm1 = expm1 * (expm1 + 2)
    return np.copysign(np.minimum(np.abs(x), cap * (1 / (1 + 2 / expm1))), x)


def capped(logits, caps, implementation):
    """Each logit as the samplers see it."""
    options = dict(num_logprobs=-1, logprobs_mode="raw_logits", implementation=implementation)
    ids, values, _ = jax.device_get(jsampler.sample(KEY, logits, SamplingParams(soft_cap=caps), **options).logprobs)
    return np.take_along_axis(values[:, 1:], np.argsort(ids[:, 1:]), -1)


def test_every_back_end_gives_the_same_bits(implementation):
    rng = np.random.default_rng(0)
    ratios = np.concatenate([rng.uniform(-11, 11, 3000), np.geomspace(1e-9, 11, 1000)])
    logits = (ratios[None] * CAPS[:, None]).astype(F32)
    values, exact = capped(logits, CAPS, implementation), CAPS[:, None] * np.tanh(logits.astype("f8") / CAPS[:, None])
    np.testing.assert_array_equal(values, in_numpy(logits, CAPS[:, None]))
    np.testing.assert_allclose(values, exact, rtol=6e-7)


@pytest.mark.thorough
def test_the_table_gives_those_bits_for_every_bfloat16(kernels):
    """But for subnormal numbers, which a back end may take as 0."""
    every, caps = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16), np.append(CAPS, F32([0, 1e-35]))
    size = np.abs(every.astype(F32))
    logits = np.tile(np.where((size > 0) & (size < 2**-126), np.zeros_like(every), every), (len(caps), 1))
    np.testing.assert_array_equal(capped(logits, caps, kernels), capped(logits.astype(F32), caps, "xla"))


@pytest.mark.thorough
def test_every_ratio_rises_and_is_accurate():
    """Before and after this function, the cap only multiplies by numbers that all logits of a row share."""
    twice_tanh, last = jax.jit(lambda y: soft_cap.twice_tanh(jnp, y)), 0
    for y in np.array_split(floats(soft_cap.LINEAR_BELOW, soft_cap.FLAT_ABOVE), 32):
        values, exact = np.asarray(twice_tanh(y)) / 2, np.tanh(y.astype("f8"))
        assert (np.diff(values, prepend=F32(last)) >= 0).all()
        assert (np.abs(values - exact) <= 8 * np.spacing(exact.astype(F32))).all()
        last = values[-1]
    assert last == 1 and min(soft_cap.COEFFICIENTS) > 0


@pytest.mark.thorough
def test_a_gpu_gives_those_bits_for_many_floats(gpu):
    """Every float32 from 1 / 16 to 8 under one cap, and then a few logits under each of 66,000 caps."""
    logits = floats(2**-4, 8)[:-1].reshape(-1, 2**16)
    caps = np.ones(len(logits), F32)
    for implementation in (gpu, "xla"):
        np.testing.assert_array_equal(capped(logits, caps, implementation), in_numpy(logits, caps[:, None]))
    caps = np.append(floats(16, 32, 127), np.nextafter(F32(32), F32(0)))
    logits = np.tile(np.array([0.7, -9, 25, 60], F32), (len(caps), 1))
    for implementation in (gpu, "xla"):
        np.testing.assert_array_equal(capped(logits, caps, implementation), in_numpy(logits, caps[:, None]))


@pytest.mark.parametrize("step", [997, *thorough(1)])
def test_an_inexact_division_is_corrected(step):
    x = np.concatenate([floats(1, 2, step), floats(2**-126, 2**125, 100_003), floats(2 - 2**-20, 2 + 2**-19)])
    correct = jax.jit(lambda x, error: corrected_reciprocal(x, lambda x: ((1 / x).view("i4") + error).view("f4")))
    for error in (-32, -2, -1, 0, 1, 2, 32):
        np.testing.assert_array_equal(correct(x, np.int32(error)), 1 / x)


@pytest.mark.thorough
def test_a_constant_cap_gives_the_same_bits():
    """The compiler then knows every factor, and a bias follows the last product."""
    logits, bias = np.random.default_rng(0).normal(size=(2, 1, 5000)).astype(F32) * 40
    process = jax.jit(lambda x, bias: jsampler.process_logits(x, SamplingParams(soft_cap=30.0), bias=bias))
    np.testing.assert_array_equal(process(logits, bias), in_numpy(logits, F32(30)) + bias)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "extras"), [(jnp.bfloat16, ()), (jnp.float16, ()), (F32, ()), (jnp.bfloat16, ("history",))]
)
def test_capping_the_maxima_alone_changes_nothing(kernels, dtype, extras):
    """With a dense bias, the scan caps every token. In row 0, a ban is the greatest stored value of each group."""
    batch = mixed_batch(5, 24, 40_000, dtype=dtype, extras=("bits", *extras))
    batch.logits[1:, ::5] = jnp.finfo(dtype).min
    batch.logits[0] = np.resize([-65504, -7e4 if dtype == jnp.float32 else -np.inf], 40_000)
    params = batch.params.replace(soft_cap=np.resize([30, 0.3, 0, 4, 1e4], 24))
    options = dict(max_kept=8, num_logprobs=2, logprobs_mode="processed_logprobs", implementation=kernels)
    few, every = (
        jsampler.sample(batch.keys, batch.logits, params, bias=bias, **options, **batch.options)
        for bias in (None, np.zeros(40_000, F32))
    )
    jax.tree.map(np.testing.assert_array_equal, few, every)


def screened_and_not(hidden, layer, params, **options):
    return [jsampler.sample_from_hidden(KEY, hidden, layer, params, screen=x, **options) for x in (True, False)]


@pytest.mark.thorough
def test_the_screen_keeps_the_winner_in_saturation(implementation):
    rng = np.random.default_rng(0)
    weight, hidden = rng.integers(-40, 41, (512, 32)) / 32, rng.integers(-40, 41, (128, 32)) / 32  # Sums are exact.
    bias = rng.integers(195, 215, 512).astype(F32)
    layer, params = jsampler.prepare_output_layer(weight.astype(F32), bias=bias), SamplingParams(0.0, soft_cap=30.0)
    winners = in_numpy((hidden @ weight.T + bias[None]).astype(F32), F32(30)).argmax(-1)
    for result in screened_and_not(hidden.astype(F32), layer, params, implementation=implementation):
        np.testing.assert_array_equal(result.tokens, winners)


@pytest.mark.thorough
def test_the_screen_allows_for_a_ban_between_its_bounds(implementation):
    """Token 0 is at float16's lowest value in even rows, and just below it in odd ones. Token 1 is far below."""
    weight = np.zeros((40, 2), F32)
    weight[:2] = [[1, 0], [0, 1]]
    layer = jsampler.prepare_output_layer(weight, bias=np.array([-65504, -7e4] + [-np.inf] * 38, F32))
    hidden, params = np.array([[0, 50], [-0.01, 50]], F32), SamplingParams(0.0, soft_cap=1e5)
    for result in screened_and_not(hidden, layer, params, implementation=implementation):
        assert result.tokens.tolist() == [1, 0]


@pytest.mark.thorough
def test_the_screen_counts_what_a_bias_bans(implementation):
    logits = np.concatenate([np.linspace(0, 1, 32), np.full(31, -9), [-500]]).astype(F32)
    layer, mask = jsampler.prepare_output_layer(np.zeros((64, 2), F32), bias=logits), np.arange(64) < 63
    options = dict(bias=np.where(logits == -9, -np.inf, 0).astype(F32), mask=mask, max_kept=1)
    params, hidden = SamplingParams(top_n_sigma=0.1), np.ones((2, 2), F32)
    for result in screened_and_not(hidden, layer, params, implementation=implementation, **options):
        assert result.kept.count.tolist() == [(logits >= 1 - 0.1 * logits[:63].std()).sum()] * 2


def with_bans(width, dtype):
    """Four rows with bans of each type that `dtype` holds, and the same with -inf."""
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(4, width)) * 3).astype(dtype)
    places = rng.random(logits.shape) < np.array([[0.001], [0.05], [0.5], [0.99]])
    places[:, 1], places[:, 2] = True, False
    lowest = oracle.LOWEST if dtype == F32 else [jnp.finfo(dtype).min]
    return [np.where(places, x, logits).astype(dtype) for x in (rng.choice(lowest, logits.shape), -np.inf)]


@pytest.mark.parametrize(("width", "dtype"), [(300, F32), *thorough((20_001, F32), (9000, jnp.bfloat16), (9000, "f2"))])
def test_the_lowest_value_is_a_ban(implementation, width, dtype):
    params = SamplingParams(9.0, soft_cap=[30.0, 0, 2, 0], top_n_sigma=[0, 1.0, 1, 2])
    options = dict(return_kept=True, implementation=implementation)
    lowest, infinite = (jsampler.sample(KEY, x, params, **options) for x in with_bans(width, dtype))
    assert_same(lowest, infinite)
    assert not jsampler.unpack_mask(lowest.kept, width)[:, 1].any()


@pytest.mark.thorough
def test_a_row_of_bans_is_empty_only_under_a_cap(implementation):
    logits, params = np.full((3, 40), -65504, F32), SamplingParams(soft_cap=[30.0, 0, 0], top_n_sigma=[0, 0, 1.0])
    result = jsampler.sample(KEY, logits, params, max_kept=1, implementation=implementation)
    assert (result.status.tolist(), result.kept.count.tolist()) == ([Status.EMPTY, 0, 0], [0, 40, 40])


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_bans_in_a_split_vocabulary(implementation):
    (lowest, infinite), mesh = with_bans(512, F32), jax.make_mesh((4,), ("v",), devices=jax.devices("cpu"))
    params = SamplingParams(9.0, soft_cap=[30.0, 0, 2, 0], top_n_sigma=[0, 1.0, 1, 2])
    split = jax.device_put(lowest, NamedSharding(mesh, P(None, "v")))
    options = dict(bias={2: -1e9}, return_kept=True, implementation=implementation)
    assert_same(*(jsampler.sample(KEY, x, params, **options) for x in (split, infinite)))


@pytest.mark.thorough
def test_a_ban_has_no_logprob_and_no_gradient():
    lowest, infinite = with_bans(50, F32)
    tokens, banned = np.full(4, 2), np.isinf(infinite)

    def ours(x, cap):
        return jsampler.token_logprobs(x, tokens, SamplingParams(soft_cap=cap), logprobs_mode="raw_logprobs").sum()

    def formula(x, cap):
        return jax.nn.log_softmax(cap * jnp.tanh(jnp.where(banned, 0, x) / cap), where=~banned)[:, 2].sum()

    results = [jax.value_and_grad(f, (0, 1))(lowest, F32(4)) for f in (ours, formula)]
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), *results)


@pytest.mark.thorough
@pytest.mark.parametrize("width", [300, 49_152])
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_a_bias_does_not_count_in_the_deviation(implementation, width, form):
    logits = np.random.default_rng(0).normal(size=(4, width)).astype(F32)
    ids, amounts = logits.argsort()[:, -1:], np.array([[-1e30], [-np.inf], [0.5], [1e30]], F32)
    dense = np.zeros_like(logits)
    np.put_along_axis(dense, ids, amounts, -1)
    options = dict(bias=dense if form == "dense" else (ids, amounts), return_kept=True, implementation=implementation)
    kept = jsampler.sample(KEY, logits, SamplingParams(top_n_sigma=1.0), **options).kept
    processed = logits.astype("f8") + dense
    expected = processed >= processed.max(-1, keepdims=True) - logits.std(-1, keepdims=True)
    np.testing.assert_array_equal(jsampler.unpack_mask(kept, width), expected)


@pytest.mark.thorough
def test_float64_logits_keep_their_precision():
    logits = np.array([0.1, 40, -65504, np.finfo("f8").min])
    with jax.enable_x64(True):
        processed = jsampler.process_logits(logits, SamplingParams(soft_cap=30.0))
    np.testing.assert_allclose(processed, [*30 * np.tanh(logits[:2] / 30), -np.inf, -np.inf], rtol=1e-14)


@pytest.mark.thorough
def test_the_plain_definition_agrees(monkeypatch):
    batch, traced = mixed_batch(7, 32, 301, extras=("soft_cap", "top_n_sigma", "history", "dense", "bool")), []
    batch.logits[:, ::9] = -65504

    def with_plain_tokens(operands, options, *rest, fast=SAMPLE.xla):
        traced.append(True)
        return fast(operands, options, *rest).replace(tokens=plain.sample(operands, options).tokens)

    monkeypatch.setitem(vars(SAMPLE), "xla", with_plain_tokens)
    tokens = jsampler.sample(batch.keys, batch.logits, batch.params, implementation="xla", **batch.options).tokens
    clear = [i for i in range(32) if not batch.row(i).close]
    assert traced and len(clear) >= 28
    assert [int(tokens[i]) for i in clear] == [batch.row(i).draw(batch.words[i]) for i in clear]
