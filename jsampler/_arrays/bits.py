"""Packed masks: token i is bit i % 32 of int32 word i // 32, as xgrammar and llguidance write them."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp


def pad_to(x: jax.Array, width: int, fill: Any = 0) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])], constant_values=fill)


def pack(flags: jax.Array) -> jax.Array:
    words = -(-flags.shape[-1] // 32)
    grouped = pad_to(flags, 32 * words).reshape(*flags.shape[:-1], words, 32).astype(jnp.int32)
    return jnp.sum(grouped << jax.lax.broadcasted_iota(jnp.int32, grouped.shape, flags.ndim), -1, dtype=jnp.int32)


def unpack(words: jax.Array, size: int) -> jax.Array:
    places = jax.lax.broadcasted_iota(words.dtype, (*words.shape, 32), words.ndim)
    return ((words[..., None] >> places) & 1 != 0).reshape(*words.shape[:-1], 32 * words.shape[-1])[..., :size]


def valid_ids(ids: jax.Array, size: int) -> jax.Array:
    """`ids` as int32, with -1 for each one outside [0, size)."""
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < size), ids.astype(jnp.int32), -1)


def clipped(numbers: jax.Array, most: int) -> jax.Array:
    """Integers of any width as int32 in [-1, most]."""
    numbers = numbers if numbers.dtype.itemsize >= 4 else numbers.astype(jnp.int32)
    return jnp.clip(numbers, -1 if numbers.dtype.kind == "i" else 0, most).astype(jnp.int32)


def scatter(base: jax.Array, ids: jax.Array, amounts: Any, how: Literal["add", "max"]) -> jax.Array:
    """Combines `base` with `amounts` at `ids` along the last axis. Ids outside it are skipped."""
    lines = [tuple(n if i == axis else 1 for i, n in enumerate(ids.shape)) for axis in range(ids.ndim - 1)]
    batch = tuple(jax.lax.broadcasted_iota(jnp.int32, line, axis) for axis, line in enumerate(lines))
    sharding, batched = jax.typeof(ids).sharding, None
    if any(sharding.spec):  # On explicit mesh axes, the indices and the result must be split like the ids.
        batch = tuple(index + jnp.zeros_like(ids, jnp.int32) for index in batch)
        batched = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[:-1], None))
        base = jax.sharding.reshard(base, batched)
    combine = getattr(base.at[(*batch, ids)], how)
    return combine(amounts, mode="drop", wrap_negative_indices=False, out_sharding=batched)


def scatter_add(base: jax.Array, ids: jax.Array, amounts: Any) -> jax.Array:
    return scatter(base, ids, amounts, "add")


def flags_at(ids: jax.Array, size: int) -> jax.Array:
    """Bool `[..., size]`, true at each valid id of `[..., n]`."""
    return scatter_add(jnp.zeros((*ids.shape[:-1], size), jnp.int32), valid_ids(ids, size), 1) > 0
