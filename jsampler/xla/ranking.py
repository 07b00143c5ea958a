"""A row's *ranking*: by falling logit, then rising id. Every filter keeps a prefix of it, which a `Cut` names."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

LAST_ID = 2**31 - 1


def flushed(x: jax.Array) -> jax.Array:
    """Subnormals and -0.0 become 0.0, as some hardware would make them anyway."""
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x)


def canonical(x: jax.Array) -> jax.Array:
    """`flushed`, with -inf for NaN."""
    return jnp.where(jnp.isnan(x), -jnp.inf, flushed(x))


def level(x: jax.Array) -> jax.Array:
    """An unsigned integer that grows with the canonical float `x`."""
    raw = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    sign = raw.dtype.type(1 << (8 * x.dtype.itemsize - 1))
    return jnp.where(raw >= sign, ~raw, raw | sign)


def select(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


class Cut(NamedTuple):
    """The tokens above `level`, and those at it whose id is at most `last`."""

    level: jax.Array
    last: jax.Array

    @staticmethod
    def at_least(x: jax.Array) -> Cut:
        """The tokens whose logit is at least `x`, and above -inf."""
        least = canonical(jnp.maximum(x, jnp.finfo(x.dtype).min))
        return Cut(level(least), jnp.full_like(x, LAST_ID, jnp.int32))

    @staticmethod
    def whole(top: jax.Array) -> Cut:
        """Every token above -inf, for rows whose largest logit is `top`."""
        return Cut.at_least(jnp.full_like(top, -jnp.inf))

    @staticmethod
    def ahead_of(x: jax.Array, ids: jax.Array) -> Cut:
        """The tokens that come before token `ids`, whose logit is `x`."""
        return Cut(level(x), ids - 1)

    def keeps(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """Whether tokens `[..., n]` with canonical logits `x` are in the cuts `[...]`."""
        least, last = self.level[..., None], self.last[..., None]
        return (level(x) > least) | ((level(x) == least) & (ids <= last))

    def tighter(self, other: Cut) -> Cut:
        inside = (self.level > other.level) | ((self.level == other.level) & (self.last <= other.last))
        return select(inside, self, other)
