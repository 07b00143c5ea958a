"""The kernels against XLA, token for token, over shapes and layouts; and what they lower to."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from benchmarks import cases
from jsampler import SamplingParams
from pallas_kernels.block.card import CARDS, named_card
from pallas_kernels.block.layout import Layout, max_vocab
from pallas_kernels.launches import plan, rejection_sample
from pallas_kernels.launches.rejection_sample import MAX_DRAFTS
from pallas_kernels.load.adjustments import MAX_SPARSE_BIAS
from pallas_kernels.rows import planning
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import Options
from tests.cases import assert_same, mixed_batch, thorough, with_drafts

pytestmark = pytest.mark.kernels

KEY = np.array([0, 5], np.uint32)
CARD = named_card.value or CARDS["h100"]
MAX_VOCAB = max_vocab(CARD)
needs_clusters = pytest.mark.skipif(CARD.largest_cluster < 16, reason="the named card has no large clusters")


@pytest.mark.thorough
@pytest.mark.parametrize("vocab", [64, *thorough(128, 256, 512, 1024, 1536), 2048])
def test_short_rows(kernels, vocab):
    """Every k and temperature meets every vocabulary, and the batch sizes are spread over the vocabularies."""
    rng = np.random.default_rng(vocab)
    logits, uniform = rng.normal(size=(64, vocab)).astype(jnp.bfloat16), rng.random((64, vocab), np.float32)
    batches = sorted({batch for batch, width, _ in cases.SPEECH_SHAPES if width == vocab} | {3 if vocab == 128 else 8})
    for k in (1, 4, 16, 32, 50, 64):
        for batch, temperature in zip(batches * 3, (0.5, 0.9, 2.0, 1.0), strict=False):
            expected = jsampler.topk_gumbel_sample(logits, uniform, k, 1 / temperature, implementation="xla")
            tokens = jsampler.topk_gumbel_sample(
                logits[:batch], uniform[:batch], k, 1 / temperature, implementation=kernels
            )
            np.testing.assert_array_equal(tokens, np.asarray(expected)[:batch])
        params = SamplingParams(np.resize([0.5, 0.9, 2.0], 64), k)
        assert_same(*(jsampler.sample(KEY, logits, params, implementation=name) for name in (kernels, "xla")))


@needs_clusters
@pytest.mark.parametrize(("cluster", "threads"), [(3, 256), *thorough((1, 512), (16, 384))])
def test_the_layout_never_changes_a_bit(kernels, monkeypatch, cluster, threads):
    batch = mixed_batch(cluster, 3, 40_000, extras=("history", "sparse"))
    options = dict(num_logprobs=2, logprobs_mode="processed_logprobs", implementation=kernels, **batch.options)
    usual = jsampler.draft(batch.keys, batch.logits, batch.params, step=0, **options)
    monkeypatch.setattr(planning, "choose_layout", lambda *_, **__: Layout(40_000, 8, cluster, threads, 1))
    jax.clear_caches()
    jax.tree.map(
        np.testing.assert_array_equal, jsampler.draft(batch.keys, batch.logits, batch.params, step=0, **options), usual
    )
    jax.clear_caches()


@pytest.mark.parametrize(
    ("batch", "vocab", "dtype"),
    [
        (300, 32_000, jnp.float16), (40, 50_257, jnp.float32), (70, 128_256, jnp.bfloat16),
        (256, cases.WIDE, jnp.float32), (20, cases.WIDE, jnp.bfloat16), (140, 262_144, jnp.bfloat16),
    ],
)  # fmt: skip
def test_wide_rows(gpu, batch, vocab, dtype):
    logits = cases.rotation(cases.host_rows("mixed", vocab), batch, dtype)[0]
    params = cases.row_params(cases.FILTERS, batch)
    for position in range(8):
        assert_same(*(jsampler.sample(KEY, logits, params, position=position, implementation=x) for x in (gpu, "xla")))


def test_the_widest_row(gpu):
    rows = np.tile(cases.host_rows("mixed", 2**15)[:12], MAX_VOCAB // 2**15)
    sample = functools.partial(jsampler.sample, KEY, jnp.asarray(rows), cases.row_params(cases.FILTERS, 12))
    for position in range(4):
        assert_same(*(sample(position=position, implementation=x) for x in (gpu, "xla")))


@pytest.mark.thorough
@pytest.mark.parametrize("cluster", [1, pytest.param(3, marks=needs_clusters)])
def test_a_cut_inside_a_long_run_of_ties(kernels, monkeypatch, cluster):
    """So many groups share the level of the cut that their maxima are split by id before any group is opened."""
    vocab, filters = 70_001, (cases.Filter(200), cases.Filter(300, 0.5), cases.Filter(p=0.001), cases.Filter(9000, 0.9))
    logits = np.concatenate([cases.host_rows(kind, vocab)[:4] for kind in ("flat", "tied")]).clip(max=2)
    logits[::2, 5::1000] = 2.5
    monkeypatch.setattr(planning, "choose_layout", lambda *_, **__: Layout(vocab, 8, cluster, 256))
    jax.clear_caches()
    for return_kept in (False, True):
        sample = functools.partial(jsampler.sample, KEY, logits, cases.row_params(filters, 8), return_kept=return_kept)
        assert_same(*(sample(implementation=x) for x in (kernels, "xla")))
    jax.clear_caches()


@pytest.mark.thorough
def test_the_bounds_of_the_race_lose_no_winner(kernels):
    """The mass is misjudged both ways, a step of a float is many nats, and subnormals tie with 0 at the cut."""
    logits = np.random.default_rng(0).normal(size=(6, 9000)).astype(np.float32)
    logits[0, :2], logits[1, ::4] = 9, -np.inf
    logits[2] += 3e6
    logits[3] *= 1e37
    logits[4:] = np.where(logits[4:] > -1, -1e-40, -0.5)
    params = SamplingParams([1, 1, 0.1, 3e37, 1, 1], [0, 0, 0, 0, 300, 0], [1, 1, 1, 1, 1, 0.1])
    for position in range(12):
        sample = functools.partial(jsampler.sample, KEY, logits, params, position=position)
        assert_same(*(sample(implementation=x) for x in (kernels, "xla")))


@needs_clusters
@pytest.mark.parametrize("method", thorough("token", "block", "coupled"))
def test_verifying_a_lone_request_in_clusters_of_16(kernels, method):
    batch = mixed_batch(4, 1, 140_000, slots=(3,), faults=False)
    arguments = batch.keys, batch.logits, *with_drafts(batch, 1)[:2]
    for params in (SamplingParams(), SamplingParams(0.9, 50, 0.9), SamplingParams(top_p=0.9)):
        verify = functools.partial(jsampler.rejection_sample, *arguments, jax.device_put(params), method=method)
        assert_same(verify(implementation=kernels), verify(implementation="xla"))


def test_a_long_history_in_a_wide_row(kernels):
    """Groups with many penalised tokens, and rows whose best tokens are all penalised."""
    batch, rng = mixed_batch(4, 8, 9000, extras=("history", "sparse", "bits")), np.random.default_rng(0)
    best = np.argsort(-np.nan_to_num(batch.logits), 1)[:, :400]
    history = jsampler.History.from_tokens(rng.integers(700, size=(8, 900)), np.tile(best, 2)[:, :600], 9000)
    options = dict(batch.options, history=history, num_logprobs=3, logprobs_mode="scaled_logprobs", return_kept=True)
    assert_same(
        *(jsampler.sample(KEY, batch.logits, batch.params, implementation=x, **options) for x in (kernels, "xla"))
    )


@pytest.mark.parametrize(("method", "extras"), [("token", ()), ("coupled", ("history",))])
def test_verifying_in_sequence_equals_verifying_side_by_side(kernels, monkeypatch, method, extras):
    batch = mixed_batch(7, 6, 9000, slots=(3,), extras=extras)
    drafts, probs, counts = with_drafts(batch, 7)
    options = dict(batch.options, num_drafts=counts, method=method, position=batch.positions)
    verify = functools.partial(jsampler.rejection_sample, batch.keys, batch.logits, drafts, probs, batch.params)
    monkeypatch.setattr(rejection_sample, "_sequence_pays", lambda *_: True)
    in_sequence = verify(implementation=kernels, **options)
    assert len(set(in_sequence.num_tokens.tolist())) == 3
    assert_same(in_sequence, verify(implementation="xla", **options))


@pytest.mark.parametrize(("batch", "vocab", "slots"), [(141, 32_000, 3), (32, cases.WIDE, 5)])
def test_verifying_a_large_batch(gpu, batch, vocab, slots):
    logits = cases.rotation(cases.host_rows("mixed", vocab), batch * slots)[0].reshape(batch, slots, vocab)
    params, shifted = (
        cases.row_params(cases.FILTERS, batch),
        logits[:, :-1] + jnp.sin(np.arange(vocab, dtype="f4"))[None, None],
    )
    draft = jsampler.draft(
        KEY, shifted, jax.tree.map(lambda x: x[:, None] if x.ndim else x, params), implementation=gpu, step=0
    )
    for position in range(4):
        verify = functools.partial(jsampler.rejection_sample, KEY, logits, draft.tokens, draft.probs, params)
        assert_same(*(verify(position=position, implementation=x) for x in (gpu, "xla")))


@pytest.mark.parametrize("batch", [32, 141])
def test_a_long_history_in_a_large_batch(gpu, batch):
    """Lanes of a warp loop unequally often over their penalised tokens, and must meet again for the next tile."""
    logits = cases.rotation(cases.host_rows("zipf", cases.WIDE), batch, jnp.bfloat16)[0]
    text = np.random.default_rng(0).integers(cases.WIDE, size=(batch, 5000))
    options = dict(history=jsampler.History.from_tokens(text[:, :200], text[:, 200:], cases.WIDE), num_logprobs=5)
    options["mask"] = np.random.default_rng(1).integers(-(2**31), 2**31, (batch, cases.WIDE // 32), np.int32)
    params = cases.row_params(cases.FILTERS, batch).replace(repetition_penalty=2.0, frequency_penalty=0.25)
    assert_same(*(jsampler.sample(KEY, logits, params, implementation=x, **options) for x in (gpu, "xla")))


def test_every_option_in_a_large_odd_batch(gpu):
    batch = mixed_batch(3, 141, 20_001, extras=("history", "sparse", "bits"))
    sample = functools.partial(jsampler.sample, KEY, batch.logits, batch.params, num_logprobs=5, **batch.options)
    assert_same(*(sample(implementation=x) for x in (gpu, "xla")))


def test_more_than_2_to_the_31_logits(gpu):
    rows, vocab = 2**13 + 8, 2**18
    peaks = jnp.arange(rows, dtype=jnp.int32) * 31
    logits = jax.jit(lambda: jnp.where(jnp.arange(vocab)[None] == peaks[:, None], jnp.bfloat16(60), 0))()
    np.testing.assert_array_equal(jsampler.sample(KEY, logits, implementation=gpu).tokens, peaks)


def test_a_thousand_repeats_on_a_top_p_boundary_are_identical(gpu):
    logits = cases.host_rows("zipf", cases.WIDE)[:8]
    through = np.cumsum(np.sort(jax.nn.softmax(logits))[:, ::-1].astype(np.float64), 1)
    params = SamplingParams(top_p=through[np.arange(8), [1, 5, 40, 100, 1000, 5000, 50_000, 100_000]])
    options = dict(num_logprobs=1, logprobs_mode="processed_logprobs", return_kept=True, implementation=gpu)
    run = jax.jit(
        lambda x: (jsampler.sample(KEY, x, params, implementation=gpu), jsampler.sample(KEY, x, params, **options))
    )
    first = jax.device_get(run(logits := jnp.asarray(logits)))
    for _ in range(1000):
        assert jax.tree.all(jax.tree.map(np.array_equal, run(logits), first))


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_the_largest_calls_fit_shared_memory(card):
    widths = [width for width in (64, 4096, 131_072, 150 * 1024, 2**18, 300 * 1024, 2**20) if width < max_vocab(card)]
    for vocab, batch, short in itertools.product((*widths, max_vocab(card)), (1, 8, 32, 64, 132, 4096), (False, True)):
        shapes = {"logits": (MAX_DRAFTS + 1, vocab), "draft_tokens": (MAX_DRAFTS,), "counts": (vocab,)}
        shapes["bias_ids"] = (MAX_SPARSE_BIAS,)
        operands = Operands(**{name: ArraySpec((batch, *shape), np.dtype("i4")) for name, shape in shapes.items()})
        options = Options(64 if short else vocab, method="block", num_logprobs=5)
        for kernel in plan(rejection_sample.plan_rejection, operands, options, card):
            assert card.fits(kernel.size(), kernel.occupancy), (vocab, batch, kernel.name)
            assert kernel.cluster <= card.largest_cluster


def _calls(vocab, dtype):
    array, pallas = jax.ShapeDtypeStruct, dict(implementation="pallas")
    key, x, u = jax.eval_shape(jax.random.key, 0), array((4, vocab), dtype), array((4, vocab), jnp.float32)
    ids, target, probs = array((4, 2), jnp.int32), array((4, 3, vocab), dtype), array((4, 2, vocab), jnp.float32)
    history = jax.eval_shape(lambda ids: jsampler.History.from_tokens(ids, None, vocab, window=8), ids)
    extras = dict(history=history, bias=(ids, array((4, 2), jnp.float32)), params=SamplingParams(top_k=[1] * 4))
    yield 1, functools.partial(jsampler.sample, **pallas), (key, x), {}
    yield 1, functools.partial(jsampler.topk_gumbel_sample, **pallas), (x, u), {}
    yield (
        1,
        functools.partial(
            jsampler.draft, step=0, num_logprobs=200, return_kept=True, logprobs_mode="raw_logprobs", **pallas
        ),
        (key, x),
        extras,
    )
    yield 1, functools.partial(jsampler.random_sample, **pallas), (key, x), {}
    yield 1, functools.partial(jsampler.sample_recovered, **pallas), (key, u, array((4,), jnp.int32), u), {}
    for launches, options in (
        (2, dict(method="token")),
        (2, dict(method="coupled")),
        (4, dict(method="block", num_logprobs=1)),
    ):
        mask = {"mask": array(target.shape, bool)}
        yield (
            launches,
            functools.partial(jsampler.rejection_sample, **options, **pallas),
            (key, target, ids, probs),
            extras | mask,
        )


@pytest.mark.parametrize(("vocab", "dtype", "x64"), [(2048, jnp.float16, False), (50_257, jnp.bfloat16, True)])
def test_a_call_lowers_to_kernels_and_nothing_else(with_mosaic, vocab, dtype, x64):
    with jax.enable_x64(x64), named_card(CARDS["h100"]):
        for launches, function, args, kwargs in _calls(vocab, dtype):
            if x64 and function.func is not jsampler.topk_gumbel_sample:
                function = functools.partial(function, noise_dtype=jnp.float64)
            text = jax.jit(function).trace(*args, **kwargs).lower(lowering_platforms=("cuda",)).as_text()
            assert text.count("@mosaic_gpu_v2") == launches
            no_work = {"constant", "reshape", "mesh", "optimization_barrier"}
            assert set(re.findall(r"stablehlo\.(\w+)", text)) - no_work == {"custom_call"}


def test_a_lowered_call_does_not_depend_on_what_was_lowered_before(with_mosaic):
    """Or the compilation caches would miss whenever a server met its shapes in another order."""

    def lowered():
        jax.clear_caches()
        traced = jax.jit(functools.partial(jsampler.random_sample, implementation="pallas")).trace(
            KEY, np.ones(9, "f4")
        )
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert len({lowered(), lowered()}) == 1


@needs_clusters
def test_a_jitted_call_runs_one_kernel_and_needs_no_temporary(gpu, with_mosaic):
    from benchmarks.timing import kernel_times

    logits, params = jnp.zeros((32, cases.WIDE), jnp.bfloat16), cases.row_params(cases.FILTERS, 32)
    history = jsampler.History.from_tokens(np.ones((32, 2), np.int32), None, cases.WIDE)
    arguments = jax.random.key(0), logits, params, history
    run = jax.jit(lambda key, x, params, history: jsampler.sample(key, x, params, history=history, num_logprobs=5))
    assert run.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < cases.WIDE
    (name,) = kernel_times(lambda _: run(*arguments), 2)
    assert "jsampler_sample" in name


def test_the_kernels_run_with_jit_disabled(kernels):
    with jax.disable_jit():
        tokens = jsampler.sample(KEY, np.eye(3, dtype=np.float32) * 99, implementation=kernels).tokens
    assert tokens.tolist() == [0, 1, 2]


def test_a_jitted_call_on_cpu_arrays_runs_beside_a_gpu(gpu):
    logits = jax.device_put(np.eye(3, dtype=np.float32) * 99, jax.devices("cpu")[0])
    assert jax.jit(jsampler.sample)(KEY, logits).tokens.tolist() == [0, 1, 2]


@pytest.mark.parametrize("width", [5, 122])
def test_a_lone_row_is_neither_read_nor_written_past_its_end(kernels, width):
    arguments, mask = (np.array([0, 3], np.uint32), np.arange(width, dtype=np.float32)), np.ones(width, bool)
    assert_same(*(jsampler.draft(*arguments, mask=mask, implementation=name, step=0) for name in (kernels, "xla")))


def test_slices_that_xla_would_pass_in_place(gpu):
    """It does so if their size is a multiple of 256 bytes, wherever they start."""
    logits, warmth = np.random.default_rng(0).normal(size=(65, 100)).astype("f4"), np.linspace(0, 2, 65, dtype="f4")

    def run(implementation, logits, warmth):
        params = jsampler.SamplingParams(warmth[1:])
        tokens = jsampler.sample(jax.random.key(0), logits[1:], params, implementation=implementation).tokens
        return jax.lax.dynamic_update_slice(logits[:, 0].astype(tokens.dtype), tokens, [1])

    np.testing.assert_array_equal(*(jax.jit(run, static_argnums=0)(x, logits, warmth) for x in (gpu, "xla")))
