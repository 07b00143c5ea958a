"""Drawing tokens from hidden states, without computing most of their logits. `steps.py` has the method."""

from __future__ import annotations

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jsampler import _stored
from jsampler._arrays import bits, products
from jsampler._backends.interface import Backend
from jsampler._call import host
from jsampler._call.description import Spec
from jsampler._call.types import (
    AxisName,
    Bias,
    Floats,
    Implementation,
    IntegerPerRow,
    Key,
    LogprobsMode,
    Mask,
    Order,
    Slots,
)
from jsampler._jax import sharding
from jsampler._jax.front_end import IN_JAX
from jsampler._jax.launching import Arrays, either, launch
from jsampler.history import History
from jsampler.implementation import Choice
from jsampler.output_layer import checks, quantising, steps
from jsampler.output_layer.choice import Settings
from jsampler.output_layer.quantising import Quantised
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import SampleResult
from jsampler.sampling.backend import backend_for
from pallas_kernels.output_layer.bound_logits import bound_kernels
from pallas_kernels.output_layer.rescore import rescore_kernels
from pallas_kernels.spec.operands import Operands


class OutputLayer(NamedTuple):
    """What `prepare_output_layer` returns. It is a pytree.

    >>> jsampler.prepare_output_layer(jnp.eye(3)).bias is None
    True

    Attributes:
      weight, bias: the caller's own.
      quantised: the int8 copy that the screen reads.
    """

    weight: Annotated[jax.Array, "V H"]
    bias: Annotated[jax.Array, "V"] | None
    quantised: Quantised[jax.Array]


def prepare_output_layer(
    weight: Annotated[Floats, "V H"],
    *,
    bias: Annotated[Floats, "V"] | None = None,
    examples: Annotated[Floats, "n H"] | None = None,
) -> OutputLayer:
    """Prepares the layer `hidden @ weight.T + bias` for `sample_from_hidden`. Call it outside `jit`.

    >>> jsampler.prepare_output_layer(jnp.eye(3)).weight.shape
    (3, 3)

    Args:
      weight: `[V, H]` in float32, bfloat16 or float16, finite, and on one device.
      bias: `[V]`, added to the logits.
      examples: some real hidden states `[n, H]`. They tune the speed, and never change a token.

    Returns:
      A pytree that shares `weight` and `bias`, and adds an int8 copy of the weights.
    """
    wide, added, states = checked_arrays("prepare_output_layer", weight, bias, examples)
    with host.standard_promotion():
        return OutputLayer(wide, added, quantising.quantise(jnp, wide, states))


@host.standard_promotion()
def checked_arrays(caller: str, weight: Floats, bias: Floats | None, examples: Floats | None) -> list[Any]:
    """The arguments of a function that prepares a layer."""
    if host.is_traced((weight, bias, examples)):
        raise TypeError(f"{caller} checks its weights, so call it outside jit")
    given = {"weight": weight, "bias": bias, "examples": examples}
    arrays: list[Any] = [
        x if x is None else jnp.asarray(host.operand(Operands.logits, x, name)) for name, x in given.items()
    ]
    if not arrays[0].is_fully_replicated:
        raise ValueError("weight is split over devices: compute the logits, and call sample")
    checks.check_new_layer(jnp, *arrays)
    return arrays


def refresh_output_layer(layer: OutputLayer) -> OutputLayer:
    """Brings a layer's int8 copy up to date with its weights. It keeps the tuning, and works under `jit`.

    >>> layer = jsampler.prepare_output_layer(jnp.eye(3))
    >>> layer = jsampler.refresh_output_layer(layer._replace(weight=-layer.weight))
    >>> hidden = jnp.array([[0.0, -50.0, 0.0]])
    >>> jsampler.sample_from_hidden(jax.random.key(0), hidden, layer, screen=True).tokens.tolist()
    [1]

    Args:
      layer: a prepared layer whose weight has been replaced by one of the same shape.

    Returns:
      A new layer, with the same `weight` and `bias`.
    """
    _require_layer(layer)
    checks.check_layer(layer.weight, layer.bias)
    checks.check_copy(layer.weight, layer.quantised)
    # Otherwise XLA may skip the rounding of weights that were narrowed in the same program.
    weight = jax.lax.optimization_barrier(layer.weight) if host.is_traced(layer) else layer.weight
    with host.standard_promotion():
        return layer._replace(quantised=quantising.requantise(jnp, weight, layer.quantised, in_place=False))


_stored.upgrade_layers(OutputLayer, Quantised, refresh_output_layer)


def sample_from_hidden(
    key: Key,
    hidden: Annotated[Floats, "*B H"],
    layer: OutputLayer,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    screen: bool | None = None,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> SampleResult[jax.Array]:
    """`sample(key, hidden @ weight.T + bias, params, ...)`, with the product summed in float32.

    >>> layer = jsampler.prepare_output_layer(jnp.eye(3))
    >>> jsampler.sample_from_hidden(jax.random.key(0), jnp.array([[0.0, 50.0, 0.0]]), layer).tokens.tolist()
    [1]

    Args:
      key: one key, or one per row.
      hidden: `[..., H]` in float32, bfloat16 or float16.
      layer: from `prepare_output_layer`.
      params: scalars, or values per row.
      screen: with True, an int8 pass rules out the tokens that cannot change the result, and only the others are
        computed exactly. False computes every logit. None takes whichever `choose_screen` names.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_entropy, truncate, noise_dtype, implementation, batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      What `sample` returns. A screened row that meets weights newer than the int8 copy has `Status.STALE`, and its
      token may be wrong: call `refresh_output_layer`.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation,
        return_entropy,
    )  # fmt: skip
    call = _Steps(hidden, layer, params, settings, batch_axis_name, vocab_axis_name)
    inputs = call.gather(key=key, position=position, history=history, bias=bias, mask=mask, slots=slots)
    return call.sample(inputs, screen)


def screen_candidates(
    key: Key,
    hidden: Annotated[Floats, "*B H"],
    layer: OutputLayer,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> Annotated[jax.Array, "*B W"]:
    """The tokens that the screen leaves, whose exact logits `sample_from_hidden` computes.

    >>> layer = jsampler.prepare_output_layer(jnp.eye(3))
    >>> jsampler.screen_candidates(jax.random.key(0), jnp.array([[0.0, 50.0, 0.0]]), layer).tolist()
    [[2]]

    Args:
      key, hidden, layer, params: as in `sample_from_hidden`.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_entropy, truncate, noise_dtype, implementation, batch_axis_name, vocab_axis_name: likewise.

    Returns:
      Int32 bits `[..., ceil(V / 32)]`. A row that `sample_from_hidden` would flag as stale has every allowed token.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation,
        return_entropy,
    )  # fmt: skip
    call = _Steps(hidden, layer, params, settings, batch_axis_name, vocab_axis_name)
    return call.candidates(call.gather(key=key, position=position, history=history, bias=bias, mask=mask, slots=slots))


def choose_screen(
    hidden: Annotated[Floats, "*B H"],
    layer: OutputLayer,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> Choice:
    """What `sample_from_hidden` does when `screen` is None.

    >>> jsampler.choose_screen(jnp.ones((1, 3)), jsampler.prepare_output_layer(jnp.eye(3))).implementation
    'product'

    Args:
      hidden, layer, params: as in `sample_from_hidden`. It takes all that call's keywords, so that one set serves
        both, though the choice is the same for any position, history, bias, mask and slots.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_entropy, truncate, noise_dtype, implementation, batch_axis_name, vocab_axis_name: likewise.

    Returns:
      A `Choice` of "screen" or "product", with the reason.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation,
        return_entropy,
    )  # fmt: skip
    return Choice(*_Steps(hidden, layer, params, settings, batch_axis_name, vocab_axis_name).choose())


def _require_layer(layer: OutputLayer) -> None:
    if not isinstance(layer, OutputLayer):
        raise TypeError(f"layer must come from prepare_output_layer, got {type(layer).__name__}")


@functools.partial(jax.jit, static_argnums=0)
@host.standard_promotion()
def _bounds(backend: Backend[Any], hidden: jax.Array, layer: Quantised[jax.Array], bias: jax.Array | None) -> Arrays:
    def by_kernels(kernels: Any, hidden: jax.Array, layer: Quantised[jax.Array], bias: jax.Array | None) -> Arrays:
        count = jnp.full(1, len(hidden), jnp.int32)
        return launch(kernels, bound_kernels, hidden=hidden, count=count, bias=bias, **layer._asdict())

    twin = functools.partial(quantising.bounds, jnp)
    return either(backend, by_kernels, twin, *jax.lax.stop_gradient((hidden, layer, bias)))


@functools.partial(jax.jit, static_argnums=0)
@host.standard_promotion()
def _rescore(backend: Backend[Any], *arrays: jax.Array | None) -> Arrays:
    def by_kernels(kernels: Any, *arrays: jax.Array) -> Arrays:
        names = "hidden", "weight", "bias", "rows", "candidates", "others"
        return launch(kernels, rescore_kernels, **dict(zip(names, arrays, strict=True)))

    def twin(hidden: jax.Array, weight: jax.Array, bias: Any, rows: Any, candidates: jax.Array, others: Any) -> Arrays:
        wanted, edited = bits.unpack(candidates, len(weight)), quantising.checksums(jnp, weight) != rows[:, 3]
        return steps.select_rescored(jnp, products.logits(hidden, weight, bias), wanted, edited, others)

    return either(backend, by_kernels, twin, *jax.lax.stop_gradient(arrays))


_flag = jax.jit(functools.partial(steps.flag_stale, jnp))


class _Steps(steps.Steps):
    xp, front = jnp, IN_JAX

    def __init__(
        self,
        hidden: Floats,
        layer: OutputLayer,
        params: SamplingParams,
        settings: Settings,
        batch_axis_name: AxisName = None,
        vocab_axis_name: AxisName = None,
    ) -> None:
        _require_layer(layer)
        self.hidden = host.operand(Operands.logits, hidden, "hidden")
        self.is_named = batch_axis_name is not None or vocab_axis_name is not None
        super().__init__(self.hidden, layer.weight, layer.bias, layer.quantised, params, settings)
        self.options |= {"batch_axis_name": batch_axis_name, "vocab_axis_name": vocab_axis_name}

    @functools.cached_property
    def backend(self) -> Backend[Any]:
        logits = Spec((*self.batch, len(self.weight)), np.dtype("f4"))
        traced = host.is_traced((self.hidden, self.weight, self.bias, self.quantised))
        return backend_for(logits, self.settings.implementation, self.hidden if traced else self.weight, traced)

    def obstacle(self) -> str | None:
        is_split = self.is_named or sharding.is_split(self.hidden) or sharding.is_split(self.weight)
        return super().obstacle() or ("the screen runs on one device" if is_split else None)

    def has_kernels(self) -> bool:
        return self.backend.name != "xla"

    def product(self) -> jax.Array:
        return products.logits(self.hidden, self.weight, self.bias)

    def bounds(self) -> Arrays:
        return _bounds(self.backend, self.states, self.quantised, self.bias)

    def rescore(self, candidates: jax.Array, others: jax.Array | None = None) -> Arrays:
        return _rescore(self.backend, self.states, self.weight, self.bias, self.quantised.rows, candidates, others)

    def flag(self, status: jax.Array, changed: jax.Array) -> jax.Array:
        return _flag(status, changed)
