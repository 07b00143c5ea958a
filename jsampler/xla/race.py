"""The exponential race, which every sampler in XLA goes through, and the noise of `pallas_kernels.noise` for it."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler.xla.ranking import LAST_ID
from pallas_kernels.spec import noise
from pallas_kernels.spec.noise import GROUP, Words
from pallas_kernels.spec.operands import Operands

Winner = tuple[jax.Array, jax.Array]  # The best score, and the token that has it.

_MARGIN = 1e-3  # Of a bound. It exceeds the rounding of the bound and of any score that could win.


@jax.jit
def _threefry(key: Words, first: Any, second: Any) -> Words:
    """`noise.threefry` as straight-line code, which XLA fuses with its neighbours.

    JAX's primitive is a loop on a CPU, which takes twice as long to compile and ten times as long to run.
    """
    *schedule, a, b = jnp.broadcast_arrays(key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA), first, second)
    return _rounds(a + schedule[0], b + schedule[1], schedule)


def _rounds(a: jax.Array, b: jax.Array, schedule: list[jax.Array]) -> Words:
    add, xor = jax.lax.add, jax.lax.bitwise_xor  # These trace several times as fast as the operators.
    hidden_zero = jax.lax.optimization_barrier(np.uint32(0))
    for block in range(1, 6):
        for distance in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = add(a, b)
            b = xor(a, _rotate(b, distance))
        a = add(a, schedule[block % 3])
        if block in (2, 4):
            # This changes no value. LLVM's vectoriser takes time exponential in the length of a chain of adds and xors.
            a = jax.lax.max(a, hidden_zero)
        b = add(b, add(schedule[(block + 1) % 3], np.uint32(block)))
    return a, b


def _rotate(x: jax.Array, distance: int) -> jax.Array:
    wrapped = jax.lax.shift_right_logical(x, np.uint32(32 - distance))
    return jax.lax.bitwise_or(jax.lax.shift_left(x, np.uint32(distance)), wrapped)


def _hash(keys: Words, numbers: jax.Array, kind: int) -> Words:
    """The bits of groups (`kind` 0) or of tokens (1). `numbers` is `[B, T, ...]`."""
    high, low = (jnp.expand_dims(word, tuple(range(2, numbers.ndim))) for word in keys)
    return _threefry((high, low), numbers.astype(jnp.uint32), np.uint32(kind))


def draw_keys(operands: Operands[jax.Array], rows: int, purpose: noise.Purpose, step: jax.Array) -> Words:
    """The keys `[B, T]` of the draws at `step` `[B, T]`, counted from the call's own step."""
    if operands.key is not None:
        row = jnp.arange(rows, dtype=jnp.uint32)[:, None]
        key = _threefry((operands.key[0], operands.key[1]), np.uint32(0), row)
    else:
        key = (operands.row_keys[:, :1], operands.row_keys[:, 1:])
    if operands.step is not None:
        step = step + operands.step[:, None].astype(jnp.int32)
    keys = _threefry(key, *noise.counter(operands.position[:, None], purpose, step))
    return jax.lax.optimization_barrier(keys)  # Or XLA may repeat this hash for every token.


def exponentials_at(keys: Words, ids: jax.Array, dtype: Any) -> jax.Array:
    """The noise of tokens `[B, T, ...]`."""
    ids = ids.astype(jnp.uint32)
    group_bits = _hash(keys, jax.lax.div(ids, np.uint32(GROUP)), 0)
    least = -jnp.log1p(-noise.uniform(jnp, group_bits, dtype)) * (1 / GROUP)
    excess = -jnp.log1p(-noise.uniform(jnp, _hash(keys, ids, 1), dtype))
    return jnp.where((group_bits[1] ^ ids) % GROUP == 0, least, least + excess)


def exponentials(keys: Words, first_id: jax.Array | None, width: int, dtype: Any) -> jax.Array:
    """The noise of `width` consecutive ids."""
    ids = jnp.arange(width, dtype=jnp.int32)[None, None]
    return exponentials_at(keys, ids if first_id is None else ids + first_id, dtype)


def noise_bound(keys: Words, groups: jax.Array) -> jax.Array:
    """A float32 value that -log(q) stays below for every token of `groups` `[B, T, n]`."""
    # q >= -log(1 - u) / 32 >= u / 32 for the group's uniform u, which is at least its high word / 2^32, and 2^-60.
    high_word = jnp.maximum(_hash(keys, groups, 0)[0].astype(jnp.float32), 2.0**-28)
    return (math.log(GROUP * 2.0**32) + _MARGIN) - jnp.log(high_word)


def from_uniform(u: jax.Array) -> jax.Array:
    info = np.finfo(u.dtype)
    return -jnp.log(jnp.minimum(jnp.fmax(u, info.tiny), 1 - info.epsneg))


def better(a: Winner, b: Winner) -> Winner:
    """The higher score, or of equal ones the lower id."""
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])


def winner(scores: jax.Array, ids: jax.Array, axis: int = -1) -> Winner:
    """The best score and the lowest id that has it; id 0 if nobody ran."""
    entries = scores, ids + jnp.zeros_like(scores, jnp.int32)
    nobody = np.array(-np.inf, scores.dtype), np.int32(LAST_ID)
    best, token = jax.lax.reduce(entries, nobody, better, (axis % scores.ndim,))
    return best, jnp.where(best > -jnp.inf, token, 0)


def race(log_weights: jax.Array, q: jax.Array, ids: jax.Array) -> Winner:
    # Fused into the reduction, the hashes would share one GPU block a row, and would not be vectorised on a CPU.
    return winner(jax.lax.optimization_barrier(log_weights - jnp.log(q)), ids)
