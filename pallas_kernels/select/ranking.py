"""Tokens rank by falling logit, and then by rising id. Here a token that ranks earlier has a larger 64-bit *key*.

A key's high word is the *level* of the logit, which grows with it, and its low word falls with the id. A *floor*
is any 64-bit number, and stands for the tokens whose keys are at least that.
"""

from __future__ import annotations

from typing import Any

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, U64, Value

NOTHING = 2**64 - 1  # A floor above every token.
FINITE = 0x00800000 << 32  # The floor just above -inf.
EVERYTHING = 0x007FFFFF << 32  # The floor that takes in -inf too.
POSITIVE = 0x80800000 << 32  # The floor of the least normal float32.


def sortable(x: Value) -> Value:
    """An unsigned integer that grows with the float `x`."""
    signed, unsigned = (f"{kind}{x.dtype.itemsize}" for kind in "iu")
    sign = 8 * x.dtype.itemsize - 1
    return x.view(unsigned) ^ ((x.view(signed) >> sign).view(unsigned) | 1 << sign)


def unsortable(bits: Value, dtype: Any = F32) -> Value:
    sign = 8 * bits.dtype.itemsize - 1
    return sl.where(bits >> sign == 1, bits ^ 1 << sign, ~bits).view(dtype)


def warp_max(x: Value) -> Value:
    return unsortable(sl.warp_reduce("max", sortable(x)))


def level(x: Value) -> Value:
    return sortable(sl.flush(x))


def level_of(key: Value) -> Value:
    return (key >> 32).astype(U32)


def value_of(key: Value) -> Value:
    return unsortable(level_of(key))


def floor_at(x: Value) -> Value:
    """The floor of the tokens whose value is at least `x`."""
    return level(x).astype(U64) << 32


class Ranking:
    """Keys for ids below `size`. Ids sit at the top of the low word, so that a search wastes no steps on it."""

    def __init__(self, size: int) -> None:
        self._shift = 32 - max(size - 1, 1).bit_length()

    def key(self, token_level: Value, token: Value) -> Value:
        return sl.join([~(token.view(U32) << self._shift), token_level], U64)

    def token(self, key: Value) -> Value:
        """The id in a key; for a floor, the last id that it admits at its own level."""
        return (~key.astype(U32) >> self._shift).view(I32)
