"""The products of an output layer with hidden states `[B, H]`: whole, bounded, or at the candidates alone."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jsampler._backends.interface import Backend
from jsampler._calls.launching import Arrays, either, launch
from jsampler._core import bits, quantising
from jsampler._core.host import standard_promotion
from pallas_kernels.launches.bound_logits import bound_kernels
from pallas_kernels.launches.rescore import rescore_kernels
from pallas_kernels.spec.screen import Quantised


@jax.jit
@standard_promotion()
def product(hidden: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Here `hidden` may have any batch."""
    logits = jnp.inner(hidden, weight, precision="highest", preferred_element_type=jnp.float32)
    return jax.lax.stop_gradient(logits if bias is None else logits + bias)


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def bounds(backend: Backend[Any], hidden: jax.Array, layer: Quantised[jax.Array], bias: jax.Array | None) -> Arrays:
    def by_kernels(kernels: Any, hidden: jax.Array, layer: Quantised[jax.Array], bias: jax.Array | None) -> Arrays:
        count = jnp.full(1, len(hidden), jnp.int32)
        return launch(kernels, bound_kernels, hidden=hidden, count=count, bias=bias, **layer._asdict())

    twin = functools.partial(quantising.bounds, jnp)
    return either(backend, by_kernels, twin, *jax.lax.stop_gradient((hidden, layer, bias)))


@functools.partial(jax.jit, static_argnums=0)
def rescore(
    backend: Backend[Any],
    hidden: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    candidates: jax.Array,
    others: jax.Array | None = None,
) -> jax.Array:
    """Logits at the `candidates`, and `others` elsewhere. Without those, the rest mean nothing."""

    def by_kernels(kernels: Any, *arrays: jax.Array) -> Arrays:
        names = "hidden", "weight", "bias", "candidates", "others"
        return launch(kernels, rescore_kernels, **dict(zip(names, arrays, strict=True)))

    def twin(hidden: jax.Array, weight: jax.Array, bias: Any, candidates: jax.Array, others: Any) -> Arrays:
        logits = product(hidden, weight, bias)
        return (logits if others is None else jnp.where(bits.unpack(candidates, len(weight)), logits, others),)

    return either(backend, by_kernels, twin, *jax.lax.stop_gradient((hidden, weight, bias, candidates, others)))[0]
