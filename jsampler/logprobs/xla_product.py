"""The logits of listed tokens from hidden states, and their gradients, by a gather and a scatter."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler._arrays.products import sum_type
from jsampler._call.host import standard_promotion

_Pair = tuple[jax.Array, jax.Array]
_MOST_GATHERED = 2**27  # Elements of the weights that one step holds, unless one row for each token is more.


def _steps(x: jax.Array, depth: int, fill: float) -> jax.Array:
    """`[..., N]` as `[steps, ..., places]`. The batch axes stay whole, so that they may be sharded."""
    places = max(1, min(x.shape[-1], _MOST_GATHERED // max(1, math.prod(x.shape[:-1]) * depth)))
    steps = -(-x.shape[-1] // places)
    return jnp.moveaxis(bits.pad_to(x, steps * places, fill).reshape(*x.shape[:-1], steps, places), -2, 0)


def _rows(weight: jax.Array, ids: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return weight.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(dtype)


@standard_promotion()
def product(hidden: jax.Array, weight: jax.Array, ids: jax.Array) -> jax.Array:
    wide = sum_type(hidden, weight)
    # A product and a sum fuse with the gather. A `dot` would store the rows first, and may round them to TF32.
    parts = jax.lax.map(
        lambda some: (_rows(weight, some, wide) * hidden[..., None, :].astype(wide)).sum(-1),
        _steps(ids, hidden.shape[-1], -1),
    )
    return jnp.moveaxis(parts, 0, -2).reshape(*ids.shape[:-1], len(parts) * parts.shape[-1])[..., : ids.shape[-1]]


@standard_promotion()
def gradients(hidden: jax.Array, weight: jax.Array, ids: jax.Array, cotangent: jax.Array) -> _Pair:
    """Autodiff would add a popular token's many terms in the type of the weights, in which most would round away."""
    wide, depth = sum_type(hidden, weight), hidden.shape[-1]

    def step(sums: _Pair, part: _Pair) -> tuple[_Pair, None]:
        (by_hidden, by_weight), some, amounts = sums, part[0], part[1][..., None]
        terms = amounts * hidden[..., None, :].astype(wide)
        by_weight = by_weight.at[some].add(terms, mode="drop", wrap_negative_indices=False)
        return (by_hidden + (amounts * _rows(weight, some, wide)).sum(-2), by_weight), None

    zeros = jnp.zeros_like(hidden, wide), jnp.zeros_like(weight, wide)
    (by_hidden, by_weight), _ = jax.lax.scan(step, zeros, (_steps(ids, depth, -1), _steps(cotangent, depth, 0)))
    return by_hidden.astype(hidden.dtype), by_weight.astype(weight.dtype)
