"""The first few values of a row by rank, found without sorting the row. Ties go to the earlier place."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler.xla import race
from jsampler.xla.groups import Groups, take

_BLOCK = 8  # How many values share a maximum, at each level of `_top_k_by_blocks`.


def _lax_top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    values, places = jax.lax.top_k(x.reshape(-1, x.shape[-1]), count)  # XLA has a fast top-k for two axes only.
    return values.reshape(*x.shape[:-1], count), places.reshape(*x.shape[:-1], count)


def _top_k_by_blocks(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The first `count` values lie in the `count` blocks with the best maxima, since those come before any other."""
    if x.shape[-1] <= 2 * _BLOCK * count:
        return _lax_top_k(x, count)
    blocks = Groups(x, -jnp.inf, _BLOCK)
    _, best_blocks = _top_k_by_blocks(blocks.maxima(), count)
    values, columns = blocks.open(jnp.sort(best_blocks))  # In rising order, so that ties still go to the earlier place.
    values, places = _lax_top_k(values, count)
    return values, take(columns, places)


def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The first `count` values by rank, and their places."""
    if count == 1:
        value, place = race.winner(x, jnp.arange(x.shape[-1], dtype=jnp.int32))
        return value[..., None], place[..., None]
    # A CPU's top-k keeps a heap, in one pass. Other devices may sort all that they are given.
    return jax.lax.platform_dependent(cpu=lambda: _lax_top_k(x, count), default=lambda: _top_k_by_blocks(x, count))
