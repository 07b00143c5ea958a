"""Drawing from hidden states gives what `sample` gives on the exact logits, whatever the layer."""

import functools
import importlib
import inspect
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams, Status
from jsampler.output_layer import _Steps, quantising
from jsampler.output_layer.choice import Settings
from tests.cases import assert_same, mixed_batch, thorough

KEY = np.array([0, 3], np.uint32)
CHECKSUMS = [6777982, 7180622]  # Worked out in Python's own integers. Stored layers depend on them.
RELEASED = pathlib.Path(__file__).with_name("output_layers")  # As commit 7d5667b stored them, fresh and stale.


def ordinary(rng, vocab, depth, rows):
    """With what real layers have: a large mean row, and columns of very different sizes."""
    sizes = np.exp(rng.normal(size=depth))
    weight = (rng.normal(size=(vocab, depth)) + rng.normal(size=depth)) / sizes
    return weight, rng.normal(size=(rows, depth)) * sizes * 3 / depth**0.5


def aligned(rng, vocab, depth, rows):
    """Each state lies along one row's rounding error, or against it, which is where Cauchy-Schwarz is exact."""
    weight = rng.normal(size=(vocab, depth)).astype(np.float32)
    small = jax.device_get(jsampler.prepare_output_layer(weight).quantised)
    inverse, mean = small.columns[:, :depth]
    errors = weight / inverse - mean - small.weights[:, :depth] * small.rows[:, :1]
    return weight, errors[:rows] / inverse * 100 * rng.choice([-1, 1], (rows, 1))


def lookalikes(rng, vocab, depth, rows):
    """Two kinds of row, within each of which int8 sees no difference."""
    weight = rng.choice([-1, 1], (vocab, 1)) * rng.normal(size=depth) + 2e-3 * rng.normal(size=(vocab, depth))
    return weight, rng.normal(size=(rows, depth)) * 5


def cancelling(rng, vocab, depth, rows):
    """The float32 sums round by more than the int8 weights do."""
    return 1e4 + rng.normal(size=(vocab, depth)) / 50, np.resize([1, -1], depth) * (1 + rng.random((rows, depth)) / 99)


def extreme(rng, vocab, depth, rows):
    """Rows and states from underflow to overflow."""
    weight = rng.normal(size=(vocab, depth)) * 10.0 ** rng.choice([-42, -25, -8, 0], (vocab, 1))
    weight[:2] = np.array([[1e30], [-1e30]]) * rng.normal(size=depth)
    return weight, rng.normal(size=(rows, depth)) * 10.0 ** np.resize([-44, -30, -12, 0, 9, 15, 36], (rows, 1))


def faint(rng, vocab, depth, rows):
    return rng.normal(size=(vocab, depth)) * 1e-24, extreme(rng, vocab, depth, rows)[1]


def make(kind, vocab, depth, rows, dtype=np.float32, bias=False):
    rng = np.random.default_rng(vocab)
    weight, hidden = (x.astype(dtype) for x in kind(rng, vocab, depth, rows))
    added = rng.normal(size=vocab).astype(dtype) if bias else None
    return jsampler.prepare_output_layer(weight, bias=added, examples=hidden if kind is ordinary else None), hidden


def steps(layer, hidden, implementation):
    return _Steps(
        hidden, layer, SamplingParams(), Settings(None, "vllm", None, None, False, None, True, "f4", implementation)
    )


def summed_logits(layer, hidden, implementation):
    """As the rescoring sums them. No row of these layers has changed, and none may seem to have."""
    everything = jsampler.pack_mask(np.ones((len(hidden), len(layer.weight)), bool))
    logits, changed = steps(layer, hidden, implementation).rescore(everything)
    assert not np.asarray(changed).any()
    return np.asarray(logits)


def escapes(layer, hidden, implementation):
    """How many logits lie outside their bounds, in float64 or as float32 sums give them."""
    lower, upper = map(np.asarray, steps(layer, hidden, implementation).bounds())
    summed = summed_logits(layer, hidden, implementation)
    exact = hidden.astype("f8") @ np.asarray(layer.weight).astype("f8").T
    exact += 0 if layer.bias is None else np.asarray(layer.bias).astype("f8")
    return sum(((x < lower) | (x > upper) | (np.isnan(x) & (upper < np.inf))).sum() for x in (exact, summed))


@pytest.mark.parametrize(
    ("kind", "vocab", "depth", "rows", "dtype"),
    [
        (aligned, 130, 200, 9, np.float32),
        (extreme, 70, 31, 7, np.float32),
        *thorough(
            (ordinary, 300, 2200, 3, jnp.bfloat16),
            (ordinary, 33, 1, 1, np.float16),
            (ordinary, 64, 128, 41, np.float16),
            (aligned, 70, 512, 11, np.float32),
            (cancelling, 100, 512, 4, np.float32),
            (lookalikes, 100, 64, 4, np.float32),
            (faint, 40, 64, 7, np.float32),
        ),
    ],
)
def test_the_bounds_hold(implementation, kind, vocab, depth, rows, dtype):
    assert escapes(*make(kind, vocab, depth, rows, dtype, bias=kind is ordinary), implementation) == 0


def test_a_bound_that_is_a_tenth_tighter_fails(implementation):
    layer, hidden = make(aligned, 130, 200, 9)
    tight = layer.quantised._replace(rows=layer.quantised.rows * np.array([[1, 0.9, 0.9, 1]], "f4"))
    assert escapes(layer._replace(quantised=tight), hidden, implementation) >= 9


@pytest.mark.parametrize(
    ("kind", "vocab", "extras", "options"),
    [
        (ordinary, 1500, ("history", "sparse", "bits"), {}),
        *thorough(
            (ordinary, 9001, ("dense", "bool"), dict(order="transformers")),
            (ordinary, 1500, (), dict(order="joint", max_kept=20)),
            (ordinary, 1500, ("bits",), dict(num_logprobs=7, logprobs_mode="processed_logprobs", return_kept=True)),
            (ordinary, 600, ("history",), dict(order="temperature_last", noise_dtype=np.float64)),
            (ordinary, 600, (), dict(truncate=False)),
            (aligned, 600, (), {}),
            (lookalikes, 600, (), {}),
            (extreme, 200, (), {}),
        ),
    ],
)
def test_the_result_is_that_of_sample(implementation, kind, vocab, extras, options):
    batch = mixed_batch(vocab, 32, vocab, vocab_size=vocab - 3, extras=extras)
    layer, hidden = make(kind, vocab, 40, 32, bias=True)
    hidden[0, 3], hidden[1] = np.nan, 0
    options = dict(position=batch.positions, implementation=implementation, **batch.options, **options)
    with jax.enable_x64("noise_dtype" in options):
        logits = summed_logits(layer, hidden, implementation)
        ours = jsampler.sample_from_hidden(batch.keys, hidden, layer, batch.params, screen=True, **options)
        assert_same(ours, jsampler.sample(batch.keys, logits, batch.params, **options))
    assert ours.status[0] & Status.NON_FINITE
    if kind is ordinary:
        np.testing.assert_allclose(logits, hidden @ np.asarray(layer.weight).T + np.asarray(layer.bias), atol=1e-4)


@pytest.mark.thorough
def test_few_tokens_are_left_unless_a_row_needs_them_all(implementation):
    layer, hidden = make(ordinary, 20_000, 64, 7)
    params = SamplingParams(
        [0, 0.8, 1, 1, 1, 1, 1], [0, 0, 50, 50, 300, 0, 0], [1, 1, 1, 0.9, 1, 0.9, 0.9], [0, 0, 0, 0, 0, 0.05, 0]
    )
    slots = np.array([0, 1, 2, 3, 4, 5, 6, -1])
    left = jsampler.screen_candidates(KEY, hidden[slots], layer, params, slots=slots, implementation=implementation)
    counts = np.bitwise_count(np.asarray(left).view("u4")).sum(-1)
    assert (counts >= [1, 1, 50, 50, 300, 1, 20_000, 0]).all() and (
        counts <= [9, 300, 160, 160, 600, 300, 20_000, 0]
    ).all()


@pytest.mark.parametrize("shape", [(), *thorough(((2, 3),), ((0,),))])
def test_any_batch_under_jit(shape):
    layer, hidden = make(ordinary, 100, 16, int(np.prod(shape)) or 1, jnp.bfloat16)
    hidden = np.resize(hidden, (*shape, 16))
    logits = hidden.astype("f4") @ np.asarray(layer.weight).astype("f4").T
    for screen in (None, True):
        ours = jax.jit(functools.partial(jsampler.sample_from_hidden, screen=screen))(KEY, hidden, layer)
        assert_same(ours, jsampler.sample(KEY, logits))


def test_the_layer_shares_the_weights_and_adds_a_byte_for_each():
    weight = jnp.ones((300, 1024), jnp.bfloat16)
    layer = jsampler.prepare_output_layer(weight)
    assert layer.weight is weight and sum(x.nbytes for x in layer.quantised) == 300 * (1024 + 16) + 8 * 1024


@pytest.mark.parametrize(
    ("rows", "vocab", "params", "options", "reason"),
    [
        (8, 2**17, SamplingParams(0.9, 50, 0.9), {}, "every row needs few"),
        (8, 2**17, SamplingParams(0.9), {}, "every row needs few"),
        (8, 2**17, SamplingParams(top_p=0.9, min_p=[0.1] * 8), {}, "every row needs few"),
        (8, 2**17, SamplingParams(top_p=0.9), {}, "need many"),
        (8, 2**17, SamplingParams(0.9, 50, 0.9), dict(order="joint"), "need many"),
        (8, 2**17, SamplingParams(0.9), dict(max_kept=3), "need many"),
        (8, 2**17, SamplingParams(0.9, 50), dict(num_logprobs=0), "needs every logit"),
        (8, 2**17, SamplingParams(), dict(implementation="xla"), "only in the GPU kernels"),
        (33, 2**17, SamplingParams(), {}, "1 to 16 rows"),
        (8, 2**10, SamplingParams(), {}, "the layer has fewer"),
    ],
)
def test_the_choice_is_explained(rows, vocab, params, options, reason):
    layer = jsampler.OutputLayer(np.broadcast_to(np.float32(0), (vocab, 1024)), None, None)
    choice = jsampler.choose_screen(
        np.zeros((rows, 1024), "f4"), layer, params, **{"implementation": "interpret"} | options
    )
    assert reason in choice.reason and choice.implementation == ("screen" if "few " in reason + " " else "product")


WEIGHT = np.ones((5, 3), np.float32)


def draw(hidden=WEIGHT, **options):
    return jsampler.sample_from_hidden(KEY, hidden, jsampler.prepare_output_layer(WEIGHT), **options)


def changed(**fields):
    return jsampler.prepare_output_layer(WEIGHT)._replace(**fields)


BAD_CALLS = {
    "weight must be finite, but row 2 is not": lambda: jsampler.prepare_output_layer([[0.0], [1.0], [np.inf]]),
    "examples must be finite": lambda: jsampler.prepare_output_layer(WEIGHT, examples=WEIGHT * np.nan),
    r"examples must have shape \[n, 3\]": lambda: jsampler.prepare_output_layer(WEIGHT, examples=WEIGHT.T),
    r"bias must have shape \(5,\)": lambda: jsampler.prepare_output_layer(WEIGHT, bias=WEIGHT[0]),
    "bias must be finite or -inf": lambda: jsampler.prepare_output_layer(WEIGHT, bias=[np.nan] * 5),
    "weight must be float32": lambda: jsampler.prepare_output_layer(WEIGHT.astype(np.int8)),
    "outside jit": lambda: jax.jit(jsampler.prepare_output_layer)(WEIGHT),
    r"hidden must have shape \[\.\.\., 3\] for a weight of shape \(5, 3\)": lambda: draw(WEIGHT.T),
    "layer must come from prepare_output_layer": lambda: jsampler.sample_from_hidden(KEY, WEIGHT, WEIGHT),
    "the screen cannot run: logprobs_mode='raw_logprobs'": lambda: draw(screen=True, num_logprobs=1),
    "unexpected keyword argument 'top_k'": lambda: draw(screen=True, top_k=1),
    "unexpected keyword argument 'maks'": lambda: jsampler.screen_candidates(KEY, WEIGHT, None, maks=None),
    "unexpected keyword argument 'oder'": lambda: jsampler.choose_screen(WEIGHT, None, oder="joint"),
    "implementation must be one of": lambda: jsampler.choose_screen(
        WEIGHT, changed(), implementation="palas", num_logprobs=1
    ),
    r"changed its shape to \(4, 3\)": lambda: jsampler.screen_candidates(KEY, WEIGHT, changed(weight=WEIGHT[1:])),
    r"changed its shape to \(3, 5\)": lambda: jsampler.refresh_output_layer(changed(weight=WEIGHT.T)),
    r"bias must have shape \(5,\), got \(3,\)": lambda: jsampler.choose_screen(WEIGHT, changed(bias=WEIGHT[0])),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [ordinary, extreme])
def test_a_first_exact_round_leaves_fewer_tokens_and_changes_none(implementation, monkeypatch, kind):
    (layer, hidden), batch = make(kind, 1100, 3072, 16, bias=True), mixed_batch(3, 16, 1100, extras=("history", "bits"))
    arguments, options = (KEY, hidden, layer, batch.params), dict(implementation=implementation, **batch.options)

    def run():
        left = jsampler.unpack_mask(jsampler.screen_candidates(*arguments, **options), 1100).sum()
        return left, jsampler.sample_from_hidden(*arguments, screen=True, **options)

    tight, ours = run()
    monkeypatch.setattr("jsampler.output_layer.choice._DEEP", 4096)
    loose, expected = run()
    assert_same(ours, expected)
    assert tight < loose or kind is extreme


@pytest.mark.thorough
def test_the_entropy_is_that_of_sample(implementation):
    layer, hidden = make(ordinary, 700, 32, 3)
    params, key = SamplingParams(1.5, top_k=[5, 0, 0], min_p=[0, 0.1, 0]), jax.random.key(0)
    for mode, screen in (("processed_logprobs", True), (None, None)):
        options = dict(return_entropy=True, logprobs_mode=mode, implementation=implementation)
        ours = jsampler.sample_from_hidden(key, hidden, layer, params, screen=screen, **options)
        expected = jsampler.sample(key, hidden @ np.asarray(layer.weight).T, params, **options)
        np.testing.assert_allclose(ours.entropy, expected.entropy, atol=1e-4)
    with pytest.raises(ValueError, match="needs every logit"):
        jsampler.sample_from_hidden(key, hidden, layer, params, screen=True, return_entropy=True)


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_every_call_takes_the_keywords_of_sample(library):
    def keywords(function):
        named = [x for x in inspect.signature(function).parameters.values() if x.name not in ("screen", "group")]
        return {x.name: (x.default, x.annotation) for x in named if x.kind is x.KEYWORD_ONLY}

    pytest.importorskip(library)
    module = jsampler if library == "jax" else importlib.import_module("jsampler.torch")
    for function in (module.sample_from_hidden, module.screen_candidates, module.choose_screen):
        assert keywords(function) == keywords(module.sample), function


def exact_tokens(hidden, layer, params=jsampler.params.DEFAULT_PARAMS, **options):
    logits = hidden.astype("f8") @ np.asarray(layer.weight).astype("f8").T
    logits += 0 if layer.bias is None else np.asarray(layer.bias).astype("f8")
    return jsampler.sample(KEY, logits.astype("f4"), params, **options).tokens


def one_step_in_each_row(weight):
    """The smallest update of a whole layer: the last bit of one weight in each row."""
    bits = np.array(weight).view(f"u{weight.dtype.itemsize}")
    bits[np.arange(len(bits)), np.arange(len(bits)) % bits.shape[1]] ^= 1
    return bits.view(weight.dtype)


@pytest.mark.parametrize(
    ("dtype", "depth"), [(jnp.bfloat16, 21), *thorough((np.float16, 2100), (np.float32, 3072), (jnp.bfloat16, 4096))]
)
def test_a_stale_layer_is_flagged_until_it_is_refreshed(implementation, dtype, depth):
    (layer, hidden), params = make(ordinary, 100, depth, 6, dtype, bias=True), SamplingParams(top_k=3)
    options = dict(mask=np.arange(100) % 7 > 0, implementation=implementation)
    hidden[0, 0] = np.nan
    draw = jax.jit(lambda layer: jsampler.sample_from_hidden(KEY, hidden, layer, params, screen=True, **options))
    usual = np.array([Status.NON_FINITE | Status.EMPTY, 0, 0, 0, 0, 0])
    for weight in (one_step_in_each_row(layer.weight), np.asarray(layer.weight)[::-1]):
        stale = layer._replace(weight=jnp.asarray(weight))
        np.testing.assert_array_equal(draw(stale).status, usual | Status.STALE)
    left = jsampler.screen_candidates(KEY, hidden, stale, params, **options)
    assert (np.asarray(jsampler.unpack_mask(left, 100)) == options["mask"]).all()
    for fresh in (jsampler.refresh_output_layer(stale), layer._replace(bias=-9 * layer.bias)):
        np.testing.assert_array_equal(draw(fresh).status, usual)
        np.testing.assert_array_equal(draw(fresh).tokens, exact_tokens(hidden, fresh, params, mask=options["mask"]))


@pytest.mark.thorough
@pytest.mark.parametrize("two_rounds", [False, True])
def test_one_changed_token_flags_the_rows_that_need_it(implementation, monkeypatch, two_rounds):
    """In a first exact round, its new logit would raise the floor above every bound, and leave no token to check."""
    monkeypatch.setattr("jsampler.output_layer.choice.tightens", lambda *_: two_rounds)
    weight, hidden = np.tile(np.eye(4, dtype="f4"), (5000, 1)) / 2, 9 * np.eye(4, dtype="f4")
    weight[[5, 10, 19_999, 12_340]] *= 2
    layer = jsampler.prepare_output_layer(weight.copy())
    weight[19_999] *= 9
    drawn = jsampler.sample_from_hidden(
        KEY, hidden, layer._replace(weight=weight), SamplingParams(top_k=1), screen=True, implementation=implementation
    )
    assert drawn.status.tolist() == [0, 0, 0, Status.STALE] and drawn.tokens.tolist() == [12_340, 5, 10, 19_999]


@pytest.mark.thorough
def test_a_refresh_under_jit_takes_weights_that_are_not_finite(implementation):
    layer, hidden = make(ordinary, 100, 16, 3, jnp.bfloat16)
    wide = (np.asarray(layer.weight, "f4") * 1.001)[::-1].copy()
    wide[7, 2] = np.nan
    layer = jax.jit(lambda x: jsampler.refresh_output_layer(layer._replace(weight=x.astype(jnp.bfloat16))))(wide)
    drawn = jsampler.sample_from_hidden(KEY, hidden, layer, screen=True, implementation=implementation)
    assert drawn.status.tolist() == [Status.NON_FINITE] * 3 and (drawn.tokens == exact_tokens(hidden, layer)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_the_checksum_sees_changes_that_a_plain_sum_would_not(dtype):
    """A sound checksum of 23 bits fails this for fewer than 1 seed in 500."""
    weight = np.random.default_rng(0).normal(size=(2000, 64)).astype(dtype)
    signs = np.resize(np.array([1, -1], dtype), 64)
    edits = [-weight, weight * signs, weight * -signs, weight + weight, np.roll(weight, 1, 1), np.roll(weight, 8, 1)]
    for edited in (*edits, one_step_in_each_row(weight)):
        assert (quantising.checksums(jnp, edited) != quantising.checksums(jnp, weight)).all()


def test_a_stored_checksum_keeps_its_value():
    assert quantising.checksums(jnp, np.arange(24, dtype="f4").reshape(2, 12) / 7).tolist() == CHECKSUMS


@pytest.mark.thorough
def test_a_pickle_of_the_release_opens_and_works():
    stored = pickle.loads((RELEASED / "jax.pickle").read_bytes())
    hidden, layer, stale = stored["hidden"], stored["layer"], stored["changed"]
    assert type(layer) is jsampler.OutputLayer and (stale.weight == -layer.weight).all()
    for opened, tokens in ((layer, stored["tokens"]), (stale, exact_tokens(hidden, stale).tolist())):
        drawn = jsampler.sample_from_hidden(KEY, hidden, opened, screen=True)
        assert drawn.tokens.tolist() == tokens and not drawn.status.any()
    today = pickle.loads(pickle.dumps(layer._replace(weight=stale.weight)))
    assert (jsampler.sample_from_hidden(KEY, hidden, today, screen=True).status == Status.STALE).all()
