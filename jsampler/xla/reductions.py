"""Reductions that take one pass and one kernel.

XLA on a CPU splits a long reduction of one array into a tree of kernels, and first writes out its terms. A reduction of
several arrays at once is left whole, and computes its terms as it goes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._arrays import bits

Reduction = tuple[Callable[[Any, Any], jax.Array], Any]  # An operation and its identity.

SUM: Reduction = jax.lax.add, 0
MAX: Reduction = jax.lax.max, -np.inf
ANY: Reduction = jax.lax.bitwise_or, False

_VECTOR = 8  # The longest sum that a CPU's compiler unrolls, and so vectorises.


def grouped(x: jax.Array, size: int, fill: Any) -> jax.Array:
    """`[..., n]` as `[..., groups, size]`, with `fill` after the end."""
    return bits.pad_to(x, -(-x.shape[-1] // size) * size, fill).reshape(*x.shape[:-1], -1, size)


def reduce_together(*jobs: tuple[Reduction, jax.Array]) -> tuple[jax.Array, ...]:
    """Reduces arrays of one shape along the last axis. A CPU adds in sequence, so a long float sum is rough."""
    operations, arrays = [operation for (operation, _), _ in jobs], tuple(x for _, x in jobs)
    identities = tuple(np.array(identity, x.dtype) for (_, identity), x in jobs)

    def combine(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(operation(a, b) for operation, a, b in zip(operations, left, right, strict=True))

    return jax.lax.reduce(arrays, identities, combine, (arrays[0].ndim - 1,))


def any_at_all(flags: jax.Array) -> jax.Array:
    """`flags.any()`, over axes so short that no tree is made of them."""
    if jax.export.is_symbolic_dim(flags.size):
        return flags.any()
    shape = [32] * (max(flags.size - 1, 1).bit_length() // 5) + [-1]
    return grouped(flags.ravel(), math.prod(shape[:-1]), False).reshape(shape[::-1]).any()


def _sums(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return reduce_together(*[(SUM, x) for x in arrays])


def count_and_sum(flags: Sequence[jax.Array], weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many of each of n `flags` `[..., 32, m]` are set, and the sum of their `weights`, both `[..., n]`."""

    def on_a_cpu() -> tuple[jax.Array, ...]:
        terms = [x.astype(jnp.int32) for x in flags] + [jnp.where(x, weights, 0) for x in flags]
        parts = _sums([x.reshape(*x.shape[:-2], -1, _VECTOR) for x in terms])
        return *_sums(parts[: len(flags)]), *(x.sum(-1) for x in parts[len(flags) :])

    def elsewhere() -> tuple[jax.Array, ...]:
        # A count rides along as an imaginary part. XLA on a GPU would store whole rows of flags that two sums read.
        weight_and_one = jax.lax.complex(weights, jnp.ones_like(weights))
        parts = jax.lax.optimization_barrier([jnp.where(x, weight_and_one, 0).sum(-1) for x in flags])
        return _sums([x.imag.astype(jnp.int32) for x in parts] + [x.real for x in parts])

    sums = jax.lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)
    return jnp.stack(sums[: len(flags)], -1), jnp.stack(sums[len(flags) :], -1)


def sums_before(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry along a short last axis, the sum of those before it and the sum of all."""
    terms = jnp.broadcast_to(x[..., None, :], (*x.shape, x.shape[-1]))
    earlier = np.tri(x.shape[-1], k=-1, dtype=bool)
    before, total = _sums([jnp.where(earlier, terms, 0), terms])
    return before, total
