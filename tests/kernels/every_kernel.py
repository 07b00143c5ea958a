"""A call for each kind of kernel, and for each way of spreading rows over a card."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

import jsampler
from jsampler._jax.front_end import IN_JAX
from jsampler.draft_layer.two_bits import TwoBits
from jsampler.logprobs.op import TOKEN_LOGPROBS
from jsampler.output_layer.quantising import Quantised
from pallas_kernels.block.card import named_card
from pallas_kernels.simt import mosaic

WIDE = 151_936
KEY, TOP_P = Shape((2,), jnp.uint32), jsampler.SamplingParams(top_p=0.9)
SAMPLE = functools.partial(jsampler.sample, params=TOP_P)  # With no filter in sight, none would be compiled.


def _history(rows, vocab, window=None):
    return jax.eval_shape(lambda x: jsampler.History.from_tokens(x, None, vocab, window=window), Shape((rows, 2), "i4"))


def _sample(rows, vocab, dtype, function=SAMPLE):
    return function, (KEY, Shape((rows, vocab), dtype)), {}


def _every_option(rows, vocab):
    function = functools.partial(
        jsampler.draft,
        step=0,
        params=TOP_P,
        num_logprobs=5,
        return_kept=True,
        noise_dtype=jnp.float64,
        logprobs_mode="raw_logprobs",
    )
    arrays = {"history": _history(rows, vocab, 64), "bias": (Shape((rows, 300), "i4"), Shape((rows, 300), "f4"))}
    return function, (KEY, Shape((rows, vocab), jnp.float16)), {**arrays, "mask": Shape((rows, vocab // 32), "i4")}


def _verify(rows, vocab=WIDE, arrays=(), **options):
    shapes = Shape((rows, 5, vocab), "f4"), Shape((rows, 4), "i4"), Shape((rows, 4, vocab), "f4")
    return functools.partial(jsampler.rejection_sample, params=TOP_P, **options), (KEY, *shapes), dict(arrays)


def _flat_verify(rows):
    function = functools.partial(
        jsampler.rejection_sample, params=TOP_P, draft_temperature=1.0, order="temperature_last"
    )
    flat, by_draft = Shape((5 * rows, WIDE), jnp.bfloat16), Shape((rows, 4), "i4")
    tables = {"draft_logits": flat, "target_rows": Shape((rows, 5), "i4"), "draft_rows": by_draft}
    return function, (KEY, flat, by_draft), {**tables, "slots": Shape((rows,), "i4"), "stop_ids": Shape((300, 8), "i4")}


def _tree(rows):
    function, by_node = functools.partial(jsampler.verify_tree, params=TOP_P, order="joint"), Shape((rows, 64), "i4")
    return (
        function,
        (KEY, Shape((rows, 64, WIDE), jnp.bfloat16), by_node, by_node),
        {"history": _history(rows, WIDE, 64)},
    )


def _by_slot(rows, order):
    function = functools.partial(jsampler.sample, params=jsampler.SamplingParams(top_p=[0.9] * 300), order=order)
    return function, (Shape((300, 2), jnp.uint32), Shape((rows, WIDE), jnp.bfloat16)), {"slots": Shape((rows,), "i4")}


def _sharded(key, logits, **options):
    return jax.vmap(functools.partial(SAMPLE, key, vocab_axis_name="v", **options), axis_name="v")(logits)


def _scoring(dtype, backward):
    """As PyTorch's calls reach the kernels."""
    rows, by_row = 256, Shape((256,), "f4")
    arrays = {
        "logits": Shape((rows, WIDE), dtype),
        "tokens": Shape((rows,), "i4"),
        "kept": Shape((rows, WIDE // 32), "i4"),
    }
    arrays |= (
        {"cotangent": by_row, "entropy_cotangent": by_row, "normaliser": Shape((rows, 4), "f4")} if backward else {}
    )

    def score(implementation, **arrays):
        options = dict(return_entropy=True, logprobs_mode="processed_logprobs", implementation=implementation)
        return IN_JAX.call(TOKEN_LOGPROBS, dict(params=jsampler.SamplingParams(), **arrays), options)

    return score, (), arrays


def _from_hidden(rows, depth):
    small = Quantised(Shape((WIDE, depth), "i1"), Shape((WIDE, 4), "f4"), Shape((2, depth), "f4"))
    layer = jsampler.OutputLayer(Shape((WIDE, depth), jnp.bfloat16), Shape((WIDE,), jnp.bfloat16), small)
    function = functools.partial(jsampler.sample_from_hidden, params=jsampler.SamplingParams(top_k=50), screen=True)
    return function, (KEY, Shape((rows, depth), jnp.bfloat16), layer), {}


def _draft_layer(rows, depth=4096):
    copy = TwoBits(Shape((WIDE // 64, 16 * depth), "u1"), Shape((2, WIDE), "f4"), Shape((2, depth), "f4"))
    layer = jsampler.DraftLayer(Shape((WIDE, depth), jnp.bfloat16), None, copy)
    function = functools.partial(jsampler.draft_from_hidden, params=TOP_P, step=0, low_bit=True)
    return function, (KEY, Shape((rows, depth), jnp.bfloat16), layer), {}


def _sparse_verify(rows):
    function, arguments, _ = _verify(rows)
    return (
        function,
        (*arguments[:3], jsampler.SparseProbs(Shape((rows, 4, 512), "i4"), Shape((rows, 4, 512), "f4"))),
        {},
    )


def _top_logprobs(rows):
    function = functools.partial(jsampler.top_logprobs, num_logprobs=20)
    return function, (Shape((rows, WIDE), jnp.bfloat16), Shape((rows,), "i4")), {}


def _entropy(rows):
    options = dict(num_logprobs=1, return_entropy=True, logprobs_mode="scaled_logprobs")
    function = functools.partial(jsampler.sample, params=jsampler.SamplingParams(soft_cap=30.0), **options)
    return _sample(rows, 2**18, jnp.bfloat16, function)


def _kept_gradients():
    def gradients(implementation, hidden, weight, kept):
        score = functools.partial(jsampler.kept_logprobs, tokens=kept.count, kept=kept, implementation=implementation)
        return jax.grad(lambda *layer: score(*layer).sum(), (0, 1))(hidden, weight)

    layer = {"hidden": Shape((256, 4096), jnp.bfloat16), "weight": Shape((WIDE, 4096), jnp.bfloat16)}
    return gradients, (), {**layer, "kept": jsampler.KeptIds(Shape((256, 64), "i4"), Shape((256,), "i4"))}


def _more_samplers(rows, penalised):
    params = jsampler.SamplingParams(
        top_p=0.9, top_n_sigma=1.0, soft_cap=30.0, compound_penalty=1.1 if penalised else None
    )
    function, arguments, _ = _sample(rows, WIDE, jnp.bfloat16, functools.partial(jsampler.sample, params=params))
    return function, arguments, {"history": _history(rows, WIDE)} if penalised else {}


CALLS = {
    "one row": lambda: _sample(1, WIDE, jnp.bfloat16),
    "lone row": lambda: _sample(1, WIDE, jnp.bfloat16, jsampler.sample),
    "no filter": lambda: _sample(256, WIDE, jnp.float32, jsampler.sample),
    "no filter in clusters": lambda: _sample(32, 49_152, jnp.bfloat16, jsampler.sample),
    "no filter, held": lambda: _sample(8, 65_536, jnp.bfloat16, jsampler.sample),
    "32 rows": lambda: _sample(32, WIDE, jnp.float32),
    "256 rows": lambda: _sample(256, WIDE, jnp.bfloat16),
    "every option": lambda: _every_option(32, 2**18),
    "short rows": lambda: (jsampler.topk_gumbel_sample, (Shape((8, 2048), "f4"),) * 2, {}),
    "weights": lambda: _sample(256, WIDE, jnp.float32, jsampler.random_sample),
    "verify one": lambda: _verify(1, method="coupled"),
    "verify 32": lambda: _verify(32),
    "verify 256": lambda: _verify(256, 32_000),
    "verify blocks": lambda: _verify(8, 2**18, {"history": _history(8, 2**18)}, method="block", num_logprobs=5),
    "shards": lambda: (_sharded, (KEY, Shape((8, 32, WIDE // 8), jnp.bfloat16)), {}),
    "slots": lambda: _by_slot(256, "temperature_last"),
    "flat rows": lambda: _flat_verify(256),
    "tree": lambda: _tree(8),
    "logprobs": lambda: _scoring(jnp.bfloat16, False),
    "gradient": lambda: _scoring(jnp.bfloat16, True),
    "float16 gradient": lambda: _scoring(jnp.float16, True),
    "kept gradients": _kept_gradients,
    "output layer": lambda: _from_hidden(32, 8192),
    "draft layer": lambda: _draft_layer(128),
    "sparse Q": lambda: _sparse_verify(32),
    "top logprobs": lambda: _top_logprobs(1024),
    "entropy": lambda: _entropy(256),
    "cap and sigma": lambda: _more_samplers(256, False),
    "compound penalty": lambda: _more_samplers(32, True),
    "long lists": lambda: _sample(
        32, WIDE, jnp.bfloat16, functools.partial(SAMPLE, num_logprobs=-1, max_kept=300, logprobs_mode="raw_logprobs")
    ),
}


def planned(name, card):
    """The distinct kernels that the call `name` launches on `card`."""
    kernels, (function, args, kwargs) = {}, CALLS[name]()

    def record(kernel, _):
        kernels.setdefault(kernel.name, kernel)
        return [jnp.zeros(spec.shape, spec.dtype) for spec in kernel.outputs.values()]

    jax.clear_caches()
    with named_card(card), jax.enable_x64(name == "every option"), mock.patch.object(mosaic, "launch", record):
        jax.eval_shape(functools.partial(function, implementation="pallas"), *args, **kwargs)
    jax.clear_caches()
    return list(kernels.values())
