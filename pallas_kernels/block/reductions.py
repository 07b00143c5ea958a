"""The reductions that a team can make. Each works on 32-bit words, since a warp reduces those in one instruction."""

from __future__ import annotations

import functools
import operator

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import U32, U64, Value, Var

Words = list[Value]


class Max:
    """The lexicographic maximum of a tuple of uint32. All zeros stands for nothing."""

    def __init__(self, *words: Value) -> None:
        self.words = list(words)

    def merge(self, a: Words, b: Words) -> Words:
        ahead = a[-1] > b[-1]
        for x, y in zip(a[-2::-1], b[-2::-1], strict=True):
            ahead = (x > y) | ((x == y) & ahead)
        return [sl.where(ahead, x, y) for x, y in zip(a, b, strict=True)]

    def across_warp(self, words: Words) -> Words:
        """A lane stays in the running only while it ties with the best."""
        best, tied = [], None
        for word in words:
            best.append(sl.warp_reduce("max", word if tied is None else sl.where(tied, word, 0)))
            tied = word == best[-1] if tied is None else tied & (word == best[-1])
        return best

    def result(self, words: Words) -> Words:
        return words


class RunningMax:
    """A thread's `Max` of the tuples that it has met so far."""

    def __init__(self, length: int) -> None:
        self.words = [Var(0, U32) for _ in range(length)]

    def include(self, words: Words) -> None:
        sl.assign(self.words, Max().merge(words, [word.get() for word in self.words]))


class Sum:
    """The sum of a uint32 or uint64. Integers make it independent of the order of addition."""

    def __init__(self, value: Value) -> None:
        self.words, self.dtype = sl.split(value), value.dtype

    def merge(self, a: Words, b: Words) -> Words:
        return sl.split(sl.join(a, self.dtype) + sl.join(b, self.dtype))

    def across_warp(self, words: Words) -> Words:
        if len(words) == 1:
            return [sl.warp_reduce("add", words[0])]
        # The low word is summed in halves, so that no carry is lost.
        limbs = ((0, words[0] & 0xFFFF), (16, words[0] >> 16), (32, words[1]))
        sums = (sl.warp_reduce("add", limb).astype(U64) << shift for shift, limb in limbs)
        return sl.split(functools.reduce(operator.add, sums))

    def result(self, words: Words) -> Words:
        return [sl.join(words, self.dtype)]


class FloatSum(Sum):
    """The sum of a float64. The order of addition depends on the layout, and shows only in its last bits."""

    def across_warp(self, words: Words) -> Words:
        for distance in (1, 2, 4, 8, 16):
            words = self.merge(words, [sl.shuffle_xor(word, distance) for word in words])
        return words


def combine(item: Max | Sum, shares: list[Words]) -> Words:
    """Reduces the `shares` of all a warp's lanes."""
    return item.result(item.across_warp(functools.reduce(item.merge, shares)))


def warp_sum(value: Value) -> Value:
    return combine(Sum(value), [sl.split(value)])[0]
