"""A value that is computed one way, and differentiated another."""

from __future__ import annotations

import jax


@jax.custom_jvp
def known(value: jax.Array, formula: jax.Array) -> jax.Array:
    """`value`, with every derivative of `formula`, which equals it. XLA never computes `formula` itself."""
    return value


@known.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return known(*primals), tangents[1]
