"""Drawing tokens from hidden states, without computing most of their logits."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._backends.interface import Backend
from jsampler._calls import screening as products
from jsampler._calls import sharding
from jsampler._calls.execution import backend_for, execute
from jsampler._calls.inputs import gather_with
from jsampler._core import host, limits, quantising, screening
from jsampler._core.call import Spec
from jsampler._core.types import Array, Floats, Key
from jsampler.implementation import Choice
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import SampleResult
from jsampler.sampling import sample
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.screen import Quantised


class OutputLayer(NamedTuple):
    """A pytree of the caller's own `weight` and `bias`, and what the screen adds to them."""

    weight: Annotated[jax.Array, "V H"]
    bias: Annotated[jax.Array, "V"] | None
    quantised: Quantised[jax.Array]


def prepare_output_layer(
    weight: Annotated[Floats, "V H"],
    *,
    bias: Annotated[Floats, "V"] | None = None,
    examples: Annotated[Floats, "n H"] | None = None,
) -> OutputLayer:
    """The layer `hidden @ weight.T + bias`, for `sample_from_hidden`. Call it outside `jit`, and again for new weights.

    `examples` are some real hidden states. They tune the speed, and never change a token.
    """
    if host.is_traced((weight, bias, examples)):
        raise TypeError("prepare_output_layer checks its weights, so call it outside jit")
    given = {"weight": weight, "bias": bias, "examples": examples}
    arrays = [x if x is None else jnp.asarray(host.operand(Operands.logits, x, name)) for name, x in given.items()]
    wide, added, states = arrays
    assert wide is not None
    with host.standard_promotion():
        screening.check_layer(*arrays)
        if not wide.is_fully_replicated:
            raise ValueError("weight is split over devices: compute the logits, and call sample")
        states = None if states is None else states.reshape(-1, wide.shape[1])
        return OutputLayer(wide, added, quantising.quantise(jnp, wide, states))


def _states(hidden: Floats, layer: OutputLayer, params: SamplingParams) -> Array:
    if not isinstance(layer, OutputLayer):
        raise TypeError(f"layer must come from prepare_output_layer, got {type(layer).__name__}")
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be a SamplingParams, got {params!r}")
    states = host.operand(Operands.logits, hidden, "hidden")
    screening.check_hidden(states, layer.weight)
    return states


def _backend(hidden: Array, layer: OutputLayer, options: dict[str, Any]) -> Backend[Any]:
    logits, traced = Spec((*hidden.shape[:-1], len(layer.weight)), np.dtype("f4")), host.is_traced((hidden, layer))
    return backend_for(logits, options.get("implementation"), hidden if traced else layer.weight, traced)


def _obstacle(hidden: Array, layer: OutputLayer, options: dict[str, Any]) -> str | None:
    is_split = sharding.is_split(hidden) or sharding.is_split(layer.weight)
    return screening.obstacle(options) or ("the screen runs on one device" if is_split else None)


def choose_screen(
    hidden: Annotated[Floats, "*B H"], layer: OutputLayer, params: SamplingParams = DEFAULT_PARAMS, **options: Any
) -> Choice:
    """Whether `sample_from_hidden` takes the "screen" or the "product" when `screen` is None, and why."""
    states = _states(hidden, layer, params)
    reason = _obstacle(states, layer, options)
    if reason is None and _backend(states, layer, options).name == "xla":
        reason = "the screen pays only in the GPU kernels"
    reason = reason or screening.drawback(math.prod(states.shape[:-1]), layer.weight, params, options)
    return Choice("product", reason) if reason else Choice("screen", "every row needs few of its logits")


def screen_candidates(
    key: Key,
    hidden: Annotated[Floats, "*B H"],
    layer: OutputLayer,
    params: SamplingParams = DEFAULT_PARAMS,
    **options: Any,
) -> Annotated[jax.Array, "*B W"]:
    """As bits, the tokens whose exact logits `sample_from_hidden` computes when it screens."""
    states = _states(hidden, layer, params)
    if reason := _obstacle(states, layer, options):
        raise ValueError(f"the screen cannot run: {reason}")
    flat, shape = states.reshape(-1, states.shape[-1]), (*states.shape[:-1], len(layer.weight))
    backend = _backend(states, layer, options)
    edges = products.bounds(backend, flat, layer.quantised, layer.bias) if states.size else [np.zeros(shape, "f4")] * 2
    (lower, upper), static = edges, screening.screen_options(params, options)

    def screen(lower: Array, upper: Array) -> jax.Array:
        inputs = gather_with(
            params, options.get("history"), options.get("bias"), key=key, logits=lower.reshape(shape),
            upper=upper.reshape(shape), position=options.get("position", 0), mask=options.get("mask"),
            slots=options.get("slots"),
        )  # fmt: skip
        return execute("screen", inputs, **static).named["kept"]

    if screening.tightens(len(flat), flat.shape[1], static):
        best = screen(lower, lower).reshape(len(flat), -1)
        lower = products.rescore(backend, flat, layer.weight, layer.bias, best, lower)
    return screen(lower, upper)


def sample_from_hidden(
    key: Key,
    hidden: Annotated[Floats, "*B H"],
    layer: OutputLayer,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    screen: bool | None = None,
    **options: Any,
) -> SampleResult[jax.Array]:
    """`sample(key, hidden @ weight.T + bias, params, **options)`, with the product summed in float32.

    With `screen=True`, an int8 pass rules out the tokens that cannot change the result, and only the others are
    computed exactly. False computes every logit. None takes whichever `choose_screen` names.

    >>> layer = prepare_output_layer(jnp.eye(3))
    >>> sample_from_hidden(jax.random.key(0), jnp.array([[0.0, 50.0, 0.0]]), layer).tokens.tolist()
    [1]
    """
    states = _states(hidden, layer, params)
    if screen is None:
        screen = choose_screen(states, layer, params, **options).implementation == "screen"
    if not limits.static_flag("screen", screen) or not states.size:
        return sample(key, products.product(states, layer.weight, layer.bias), params, **options)
    candidates, flat = screen_candidates(key, states, layer, params, **options), states.reshape(-1, states.shape[-1])
    backend = _backend(states, layer, options)
    logits = products.rescore(backend, flat, layer.weight, layer.bias, candidates.reshape(len(flat), -1))
    return sample(key, logits.reshape(*states.shape[:-1], -1), params, **{**options, "mask": candidates})
