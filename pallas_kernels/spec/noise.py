"""The noise, defined once for XLA and for the kernels: `xp` is `jax.numpy` or `simt.language`.

Tokens form groups of 32 consecutive ids, and a group's values are drawn top-down. The least of 32 Exp(1) values is
Exp(1)/32 at a uniform place, and the others are that plus a fresh Exp(1). So they are exactly i.i.d. Exp(1), and
one hash bounds a whole group, which lets the kernels skip nearly all of them.
"""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from jax.extend.random import threefry2x32_p

from pallas_kernels.simt.language import Value

GROUP = 32
MAX_POSITION, MAX_STEP = 2**32 - 1, 2**24 - 1

Words = tuple[Any, Any]  # Two uint32 values: a key, or 64 random bits with the high word first.


class Purpose(enum.IntEnum):
    """Independent streams of one key and position."""

    SAMPLE = 1
    DRAFT = 2
    ACCEPT = 3
    RECOVER = 4
    REDRAW = 5


def threefry(key: Words, first: Any, second: Any) -> Words:
    """Threefry-2x32 with 20 rounds (Salmon et al., SC 2011), the block function of JAX's default generator."""
    if not all(isinstance(word, Value | np.ndarray | np.generic) for word in (*key, first, second)):
        # JAX's own primitive keeps the rounds in a loop on a CPU, where unrolled ones can stall the compiler.
        zero = (key[0] ^ key[1] ^ first ^ second) & np.uint32(0)
        return tuple(threefry2x32_p.bind(*(zero + word for word in (*key, first, second))))
    schedule = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a, b = key[0] + first, key[1] + second
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << np.uint32(bits)) | (b >> np.uint32(32 - bits))) ^ a
        a, b = a + schedule[block % 3], b + (schedule[(block + 1) % 3] + np.uint32(block))
    return a, b


def row_key(key: Words, row: Any) -> Words:
    """The key that a row derives from the batch's one key. It equals `jax.random.fold_in(key, row)`."""
    return threefry(key, np.uint32(0), row.astype(np.uint32))


def counter(position: Any, purpose: Purpose, step: Any) -> Words:
    """What tells one draw from a key's others.

    A sample at a later step is the sample of a later position. For every other purpose the two are separate inputs,
    or a round would share noise with the one before it.
    """
    position, step, label = position.astype(np.uint32), step.astype(np.uint32), np.uint32(purpose << 24)
    if purpose == Purpose.SAMPLE:
        return label, position + step
    return (step & np.uint32(MAX_STEP)) | label, position


def stream(key: Words, position: Any, purpose: Purpose, step: Any) -> Words:
    """The key of one draw."""
    return threefry(key, *counter(position, purpose, step))


def group_bits(key: Words, group: Any) -> Words:
    return threefry(key, group.astype(np.uint32), np.uint32(0))


def token_bits(key: Words, ids: Any) -> Words:
    return threefry(key, ids, np.uint32(1))


def is_least(group: Words, ids: Any) -> Any:
    """Whether tokens have the least value of their groups, whose `group_bits` are `group`."""
    return (group[1] ^ ids) % np.uint32(GROUP) == 0


def uniform(xp: Any, bits: Words, dtype: Any) -> Any:
    """A value in (0, 1) from the leading 59 bits. Floats are densest near 0, so small values keep all of them."""
    number = np.dtype(dtype).type
    low = (bits[1] & np.uint32(2**32 - GROUP)) | np.uint32(GROUP // 2)
    value = bits[0].astype(dtype) * number(2.0**-32) + low.astype(dtype) * number(2.0**-64)
    return xp.minimum(value, number(1) - np.finfo(dtype).epsneg)


def exponential(xp: Any, key: Words, ids: Any, dtype: Any, group: Words | None = None) -> Any:
    """The Exp(1) values of tokens `ids`. `group` is their `group_bits`, if the caller has them."""
    ids = ids.astype(np.uint32)
    group = group or group_bits(key, ids // np.uint32(GROUP))
    least = -xp.log1p(-uniform(xp, group, dtype)) * (1 / GROUP)
    excess = -xp.log1p(-uniform(xp, token_bits(key, ids), dtype))
    return xp.where(is_least(group, ids), least, least + excess)


def coin(xp: Any, key: Words, dtype: Any) -> Any:
    """The uniform value that decides an acceptance."""
    return uniform(xp, key, dtype)
