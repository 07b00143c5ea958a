"""The places of a row's first few set flags, with no sort and no scatter."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla.reductions import SUM, reduce_together, sums_before

_FEW_WORDS = 512  # Up to here, one kernel of quadratic work beats the several of a cumulative sum.


def _nth_set_bit(word: jax.Array, n: jax.Array) -> jax.Array:
    """By bisection: the bit lies above any low part of the word that has at most `n` bits set."""
    place = jnp.zeros_like(n)
    for stride in (16, 8, 4, 2, 1):
        low_part = word & ((1 << (place + stride)) - 1)
        place = jnp.where(jax.lax.population_count(low_part) <= n, place + stride, place)
    return place


def first_set(flags: jax.Array, count: int) -> jax.Array:
    """The places `[..., count]` of the first set `flags`, in rising order. The last place of the row pads them."""
    words = bits.pack(flags)
    ones = jax.lax.population_count(words)
    if words.shape[-1] <= _FEW_WORDS:
        before, total = sums_before(ones)
    else:
        before, total = jnp.cumsum(ones, -1, jnp.int32) - ones, ones.sum(-1, jnp.int32, keepdims=True)

    # Every entry looks at every word. At most one holds its flag, so a sum picks that one out.
    pairs = (*words.shape[:-1], count, words.shape[-1])
    entry, word_index = (jax.lax.broadcasted_iota(jnp.int32, pairs, len(pairs) + axis) for axis in (-2, -1))
    nth = entry - before[..., None, :]
    holds = (nth >= 0) & (nth < ones[..., None, :])
    word, address = reduce_together(
        (SUM, jnp.where(holds, words[..., None, :], 0)), (SUM, jnp.where(holds, 32 * word_index + nth, 0))
    )
    place = (address & ~31) + _nth_set_bit(word, address & 31)
    place = jnp.where(jnp.arange(count, dtype=jnp.int32) < total[..., :1], place, flags.shape[-1] - 1)
    return jax.lax.optimization_barrier(place)  # Or a CPU repeats the bisection in every kernel that reads it.
