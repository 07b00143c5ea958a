"""The logits of listed tokens alone, from hidden states and the rows of the output layer that the list names."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jsampler._arrays.products import sum_type
from jsampler._backends.interface import Backend
from jsampler._call import host
from jsampler._call.description import Spec
from jsampler._call.host import standard_promotion
from jsampler._call.types import Array, Implementation
from jsampler._jax import sharding
from jsampler._jax.launching import Arrays, either, launch
from jsampler.logprobs import whole_rows, xla_product
from jsampler.logprobs.op import Overflow
from jsampler.sampling.backend import backend_for
from pallas_kernels.output_layer.kept_product import logits_kernels, sum_planner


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
    targets, states, by_target = jax.lax.sort((ids, jnp.arange(ids.size, dtype=jnp.int32) // most, amounts))
    edges = jnp.searchsorted(targets, jnp.arange(len(weight) + 1, dtype=jnp.int32), method="scan_unrolled")
    by_hidden = sums(hidden, weight, ids, amounts, jnp.arange(0, ids.size + 1, most, dtype=jnp.int32))
    return by_hidden, sums(weight, _flat(hidden), states, by_target, edges)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(backend: Backend[Any], *arrays: jax.Array) -> jax.Array:
    return either(backend, _logits, lambda *given: (xla_product.product(*given),), *arrays)[0]


_product.defvjp(
    lambda backend, *arrays: (_product(backend, *arrays), arrays),
    lambda backend, arrays, cotangent: (*either(backend, _gradients, xla_product.gradients, *arrays, cotangent), None),
)


def kept_products(
    implementation: Implementation,
    hidden: Array,
    weight: Array,
    bias: Array | None,
    ids: Array,
    overflow: Overflow | None,
) -> tuple[jax.Array, Any]:
    """The `op.Products` of a layer, summed in float32 or wider."""
    if any(map(sharding.is_split, (hidden, weight, ids))):  # The compiler can split XLA's form, but not the kernels.
        if implementation in ("pallas", "interpret"):
            raise ValueError(f"implementation={implementation!r} cannot run: the kernels need shard_map on a mesh")
        implementation = implementation or "xla"
    logits, traced = Spec(ids.shape, sum_type(hidden, weight)), host.is_traced((hidden, weight, ids))
    backend = backend_for(logits, implementation if ids.size else "xla", hidden if traced else weight, traced)
    return _on_backend(backend, implementation, hidden, weight, bias, ids, overflow)


@functools.partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def _on_backend(backend: Backend[Any], implementation: Implementation, *arrays: Any) -> tuple[jax.Array, Any]:
    def products(hidden: jax.Array, weight: jax.Array, bias: Any, ids: jax.Array, overflow: Any) -> tuple[Any, Any]:
        scores = None
        if overflow is not None:
            scores, weight = whole_rows.scores(implementation, hidden, weight, bias, overflow)
        logits = _product(backend, hidden, weight, ids)
        logits = logits if bias is None else logits + bias.astype(logits.dtype)[ids]
        return jnp.where(ids >= 0, logits, -jnp.inf), scores

    # Inside `shard_map`, a gradient must vary over the same axes as its argument.
    varying = frozenset().union(*[jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)])
    arrays = jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(varying - jax.typeof(x).manual_axis_type.varying), to="varying"), arrays
    )
    layout = jax.typeof(arrays[0]).sharding
    if not layout.mesh.explicit_axes:
        return products(*arrays)
    by_token = jax.NamedSharding(layout.mesh, jax.P(*layout.spec[:-1], None))
    # The compiler knows how to split a gather and a scatter.
    return jax.sharding.auto_axes(products, axes=layout.mesh.explicit_axes, out_sharding=by_token)(*arrays)
