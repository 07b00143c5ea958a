"""What a softmax needs to know of a whole row, from one read of it."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsampler.xla.ranking import LAST_ID, select
from pallas_kernels.spec.options import LEAST_EXPONENT

_STRIPS = 16


class Normaliser(NamedTuple):
    """Of a set of tokens, each with the exponent z = (logit - `top`) * `scale`. A field that is None costs nothing."""

    top: jax.Array  # The largest logit, or NaN if any is.
    scale: jax.Array
    mass: jax.Array  # The sum of exp(z). It means nothing if `top` is -inf or NaN.
    moment: jax.Array | None  # The sum of z * exp(z).
    first: jax.Array | None  # The lowest id that has `top`.

    @staticmethod
    def of_each(x: jax.Array, scale: jax.Array, ids: jax.Array | None, entropy: bool) -> Normaliser:
        """One for each token."""
        return Normaliser(
            x,
            jnp.broadcast_to(scale.astype(x.dtype), x.shape),
            jnp.ones_like(x),
            jnp.zeros_like(x) if entropy else None,
            None if ids is None else jnp.broadcast_to(ids, x.shape),
        )


def bounded(z: jax.Array) -> jax.Array:
    """An exponent with the same weight, which can be multiplied by that weight. NaN counts as -inf."""
    return jnp.where(z > LEAST_EXPONENT, z, LEAST_EXPONENT)


def _shift(x: jax.Array, top: jax.Array, scale: jax.Array) -> jax.Array:
    return bounded(jnp.where(x == top, 0, (x - top) * scale))


def _merge(a: Normaliser, b: Normaliser) -> Normaliser:
    ahead = a.top > b.top
    if a.first is not None and b.first is not None:
        ahead = ahead | ((a.top == b.top) & (a.first < b.first))
    high, low, scale = select(ahead, a, b), select(ahead, b, a), jnp.maximum(a.scale, b.scale)
    top = jnp.maximum(a.top, b.top)
    shift = _shift(low.top, top, scale)
    weight = jnp.exp(shift)
    moment = None if high.moment is None else high.moment + (low.moment + shift * low.mass) * weight
    return Normaliser(top, scale, high.mass + low.mass * weight, moment, high.first)


def merged(parts: Normaliser, axis: int) -> Normaliser:
    """The online softmax (Milakov and Gimelshein, 2018). A reducer sees only its operands, so `scale` is one."""
    identities = zip(parts, (-np.inf, 0, 0, 0, LAST_ID), strict=True)
    nothing = Normaliser(*[None if x is None else np.array(value, x.dtype) for x, value in identities])  # type: ignore[arg-type]
    return jax.lax.reduce(parts, nothing, _merge, (axis,))


def _in_two_passes(tokens: Normaliser) -> Normaliser:
    has_nan = jnp.isnan(tokens.top).any(-1, keepdims=True)  # On a CPU, the maximum of a large array skips it.
    top = jnp.where(has_nan, jnp.nan, tokens.top.max(-1, keepdims=True))
    z = _shift(tokens.top, top, tokens.scale)
    weights = tokens.mass * jnp.exp(z)
    moment = None if tokens.moment is None else (weights * z).sum(-1)
    first = None if tokens.first is None else jnp.where(tokens.top == top, tokens.first, LAST_ID).min(-1)
    scale = tokens.scale[..., 0] + jnp.zeros_like(top[..., 0])  # Inside `shard_map`, it gets the type of the others.
    return Normaliser(top[..., 0], scale, weights.sum(-1), moment, first)


def _in_one_pass(tokens: Normaliser) -> Normaliser:
    """XLA would pad a long row to cut it into strips, and then fuse less."""
    *rows, width = tokens.top.shape
    strips = math.gcd(width, _STRIPS)
    return merged(merged(jax.tree.map(lambda x: x.reshape(*rows, strips, width // strips), tokens), 3), 2)


def of_rows(tokens: Normaliser) -> Normaliser:
    # A CPU would merge one token at a time: slowly, and with the rounding of a long sum.
    return jax.lax.platform_dependent(cpu=lambda: _in_two_passes(tokens), default=lambda: _in_one_pass(tokens))
