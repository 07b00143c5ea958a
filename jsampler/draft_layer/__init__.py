"""Drafting from hidden states, through a 2-bit copy of the drafter's output layer. `op.py` has the method."""

from __future__ import annotations

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jsampler._backends.interface import Backend
from jsampler._call import host
from jsampler._call.description import Spec
from jsampler._call.types import Bias, Floats, Implementation, IntegerPerRow, Integers, Key, Mask, Method, Order, Slots
from jsampler._jax import sharding
from jsampler._jax.front_end import IN_JAX
from jsampler._jax.launching import Arrays, either, launch
from jsampler.draft_layer import op, two_bits
from jsampler.draft_layer.op import DraftLayer
from jsampler.draft_layer.two_bits import TwoBits
from jsampler.history import History
from jsampler.output_layer import checked_arrays, checks
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import DraftResult
from jsampler.sampling.backend import backend_for
from pallas_kernels.output_layer.estimate_logits import estimate_kernels
from pallas_kernels.output_layer.rescore import rescore_kernels
from pallas_kernels.spec.operands import Operands


def prepare_draft_layer(
    weight: Annotated[Floats, "V H"],
    *,
    bias: Annotated[Floats, "V"] | None = None,
    examples: Annotated[Floats, "n H"] | None = None,
    token_map: Annotated[Integers, "V"] | None = None,
) -> DraftLayer[jax.Array]:
    """Prepares a drafter's layer `hidden @ weight.T + bias` for `draft_from_hidden`. Call it outside `jit`.

    >>> jsampler.prepare_draft_layer(jnp.ones((64, 128))).quantised.codes.nbytes
    2048

    Args:
      weight: the drafter's `[V, H]` in float32, bfloat16 or float16, and finite.
      bias: `[V]`, added to the logits.
      examples: a few hundred real hidden states `[n, H]`. Some models lose many of their drafts without them.
      token_map: `[V]`, the target's id of each of the drafter's tokens, if the two vocabularies differ.

    Returns:
      A layer that shares `weight` and `bias`, and adds a copy with two bits for each weight and 8 bytes for each token.
    """
    wide, added, states = checked_arrays("prepare_draft_layer", weight, bias, examples)
    token_rows = op.token_rows_of(IN_JAX, token_map, wide)
    with host.standard_promotion():
        return DraftLayer(
            wide, added, two_bits.quantise(jnp, wide, added, two_bits.tune(jnp, wide, states)), token_rows
        )


def refresh_draft_layer(
    layer: DraftLayer[jax.Array], *, examples: Annotated[Floats, "n H"] | None = None
) -> DraftLayer[jax.Array]:
    """Brings a layer's 2-bit copy up to date with its weights. Without `examples`, it works under `jit`.

    >>> layer = jsampler.prepare_draft_layer(jnp.eye(3))
    >>> layer = jsampler.refresh_draft_layer(layer._replace(weight=-layer.weight))
    >>> hidden = jnp.array([[0.0, -50.0, 0.0]])
    >>> jsampler.draft_from_hidden(jax.random.key(0), hidden, layer, step=0, candidates=1, low_bit=True).tokens.tolist()
    [1]

    Args:
      layer: a prepared layer whose weight or bias has been replaced by one of the same shape.
      examples: hidden states to tune it on. With None, it keeps its tuning.

    Returns:
      A new layer, with the same `weight` and `bias`.
    """
    op.require_layer(layer)
    op.check_layer(layer)
    states = None if examples is None else jnp.asarray(host.operand(Operands.logits, examples, "examples"))
    with host.standard_promotion():
        checks.check_examples(jnp, layer.weight, states)
        tuning = two_bits.retune(jnp, layer.weight, layer.quantised, states)
        return layer._replace(quantised=two_bits.quantise(jnp, layer.weight, layer.bias, tuning))


def draft_from_hidden(
    key: Key,
    hidden: Annotated[Floats, "*B H"],
    layer: DraftLayer[jax.Array],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow = 0,
    step: IntegerPerRow | None = None,
    candidates: int | None = None,
    low_bit: bool | None = None,
    method: Method = "token",
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    return_probs: bool = True,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
) -> DraftResult[jax.Array]:
    """Draws a draft among the tokens that the 2-bit copy ranks best, from their real logits.

    A copy that ranks badly loses drafts, and never changes the distribution of the verified output.

    >>> layer, hidden = jsampler.prepare_draft_layer(jnp.eye(3)), jnp.array([[0.0, 50.0, 1.0]])
    >>> drafted = jsampler.draft_from_hidden(jax.random.key(0), hidden, layer, step=0, candidates=2)
    >>> drafted.tokens.tolist(), drafted.probs.ids.tolist()
    ([1], [[1, 2]])

    Args:
      hidden: the drafter's `[..., H]`, in float32, bfloat16 or float16.
      layer: from `prepare_draft_layer`.
      candidates: how many tokens get their real logits. With None, a row has five times its top-k, from 64 to 512.
      low_bit: False computes every logit, and draws from the likeliest `candidates`. None does so for a small layer or
        a large batch, where the 2-bit pass cannot pay, and for `top_n_sigma`.
      vocab_size: as in `sample`; with a `token_map`, the target's.
      key, params, position, step, method, history, bias, mask, order, slots, return_probs, truncate, noise_dtype,
        implementation: as in `draft`.

    Returns:
      `.tokens`, `.status`, and `.probs` as `SparseProbs`, with `candidates` entries in a row, or else 512.
    """
    op.require_layer(layer)
    hidden = host.operand(Operands.logits, hidden, "hidden")
    is_split = sharding.is_split(hidden) or sharding.is_split(layer.weight)
    given = dict(
        key=key, step=step, params=params, position=position, history=history, bias=bias, mask=mask, slots=slots
    )
    return op.draft_from_hidden(
        IN_JAX, _Passes(implementation, host.is_traced((hidden, layer))), hidden, layer, given, candidates=candidates,
        low_bit=low_bit, obstacle="the 2-bit pass runs on one device" if is_split else None, method=method,
        vocab_size=vocab_size, order=order, return_probs=return_probs, truncate=truncate, noise_dtype=noise_dtype,
        implementation=implementation,
    )  # fmt: skip


@functools.partial(jax.jit, static_argnums=0)
@host.standard_promotion()
def _estimate(backend: Backend[Any], states: jax.Array, copy: TwoBits[jax.Array]) -> Arrays:
    def by_kernels(kernels: Any, states: jax.Array, copy: TwoBits[jax.Array]) -> Arrays:
        count = jnp.full(1, len(states), jnp.int32)
        return launch(kernels, estimate_kernels, hidden=states, count=count, **copy._asdict())

    return either(
        backend, by_kernels, lambda *given: (two_bits.estimates(jnp, *given),), *jax.lax.stop_gradient((states, copy))
    )


@functools.partial(jax.jit, static_argnums=0)
@host.standard_promotion()
def _rescore(backend: Backend[Any], *arguments: Any) -> Arrays:
    def by_kernels(kernels: Any, states: jax.Array, layer: DraftLayer[jax.Array], candidates: jax.Array) -> Arrays:
        arrays = {"weight": layer.weight, "bias": layer.bias, "token_rows": layer.token_rows}
        return launch(kernels, rescore_kernels, hidden=states, candidates=candidates, **arrays)

    def twin(states: jax.Array, layer: DraftLayer[jax.Array], _: jax.Array) -> Arrays:
        return (op.all_logits(states, layer),)

    return either(backend, by_kernels, twin, *jax.lax.stop_gradient(arguments))


class _Passes(NamedTuple):
    implementation: Implementation
    traced: bool

    def _backend(self, states: jax.Array, copy: TwoBits[jax.Array]) -> Backend[Any]:
        logits = Spec((len(states), copy.rows.shape[1]), np.dtype("f4"))
        return backend_for(logits, self.implementation, states if self.traced else copy.rows, self.traced)

    def estimate(self, states: jax.Array, copy: TwoBits[jax.Array]) -> jax.Array:
        return _estimate(self._backend(states, copy), states, copy)[0]

    def rescore(self, states: jax.Array, layer: DraftLayer[jax.Array], candidates: jax.Array) -> jax.Array:
        return _rescore(self._backend(states, layer.quantised), states, layer, candidates)[0]
