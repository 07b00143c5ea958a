"""The logits of listed tokens alone, from hidden states and the rows of the output layer that the list names."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jsampler._backends.interface import Backend
from jsampler._calls.launching import Arrays, either, launch
from jsampler._core.host import standard_promotion
from jsampler.xla import kept_product as in_xla
from pallas_kernels.launches.kept_product import logits_kernels, sum_planner


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _logits(kernels: Any, hidden: jax.Array, weight: jax.Array, ids: jax.Array) -> Arrays:
    return (launch(kernels, logits_kernels, ids=_flat(ids), hidden=_flat(hidden), weight=weight)[0].reshape(ids.shape),)


@standard_promotion()
def _gradients(kernels: Any, hidden: jax.Array, weight: jax.Array, ids: jax.Array, cotangent: jax.Array) -> Arrays:
    """A state's terms lie together already, and sorting them by id does the same for a row of the weights."""

    def sums(like: jax.Array, table: jax.Array, sources: jax.Array, amounts: jax.Array, edges: jax.Array) -> jax.Array:
        arrays = {"starts": edges[:-1], "stops": edges[1:], "table": table, "sources": sources, "amounts": amounts}
        return launch(kernels, sum_planner(like.dtype), **arrays)[0].reshape(like.shape)

    most, ids, amounts = ids.shape[-1], ids.ravel(), cotangent.ravel()
    targets, states, in_order = jax.lax.sort((ids, jnp.arange(ids.size, dtype=jnp.int32) // most, amounts))
    edges = jnp.searchsorted(targets, jnp.arange(len(weight) + 1, dtype=jnp.int32), method="scan_unrolled")
    by_hidden = sums(hidden, weight, ids, amounts, jnp.arange(0, ids.size + 1, most, dtype=jnp.int32))
    return by_hidden, sums(weight, _flat(hidden), states, in_order, edges)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(backend: Backend[Any], *arrays: jax.Array) -> jax.Array:
    return either(backend, _logits, lambda *given: (in_xla.product(*given),), *arrays)[0]


_product.defvjp(
    lambda backend, *arrays: (_product(backend, *arrays), arrays),
    lambda backend, arrays, cotangent: (*either(backend, _gradients, in_xla.gradients, *arrays, cotangent), None),
)


def kept_product(backend: Backend[Any], hidden: jax.Array, weight: jax.Array, ids: jax.Array) -> jax.Array:
    """`hidden @ weight.T` at `ids` `[..., N]`, summed in float32 or wider, and -inf where an id is -1."""
    # Inside `shard_map`, a gradient must vary over the same axes as its argument.
    varying = [jax.typeof(x).manual_axis_type.varying for x in (hidden, weight, ids)]
    arrays = [
        jax.lax.pcast(x, tuple(frozenset().union(*varying) - own), to="varying")
        for x, own in zip((hidden, weight, ids), varying, strict=True)
    ]
    sharding, product = jax.typeof(hidden).sharding, functools.partial(_product, backend)
    if sharding.mesh.explicit_axes:  # The compiler knows how to split a gather and a scatter.
        by_token = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[:-1], None))
        product = jax.sharding.auto_axes(product, axes=sharding.mesh.explicit_axes, out_sharding=by_token)
    return jnp.where(ids >= 0, product(*arrays), -jnp.inf)
