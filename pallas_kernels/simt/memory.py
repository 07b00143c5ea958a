"""Typed access to global and shared memory, in terms of the 32-bit words that a machine moves."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, I64, U32, Value, Var
from pallas_kernels.simt.machine import Raw, Space, current


@final
@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """A row-major array that a kernel reads or writes.

    Attributes:
      shape, dtype: the array's.
      alignment: the base address, and a `strided` operand's strides, are multiples of this many bytes.
      strided: each axis but the last has the stride, in elements, that `stride_names` names.
      folded: the first axis is really two. Its index i takes i % period steps of its stride, and i // period jumps.
      by_value: a scalar whose bits take the place of its address. Only a direct launch can pass one.
      scratch: an output for a later launch, parts of which may be left unwritten.
      streamed: an input that is read once, and should not push others out of the first-level cache.
      in_place: an input that the kernel also writes. Only a direct launch can pass one.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    alignment: int = 16
    strided: bool = False
    by_value: bool = False
    scratch: bool = False
    in_place: bool = False
    folded: bool = False
    streamed: bool = False

    def stride_names(self, name: str) -> list[str]:
        """The arguments, passed by value, that follow the array `name`."""
        strides = [f"{name}_stride{axis}" for axis in range(len(self.shape) - 1) if self.strided]
        return strides + [f"{name}_period", f"{name}_jump"] * self.folded


def _raw(value: Value | None) -> Raw:
    return None if value is None else value.raw


def _unpack(word: Value, place: int, dtype: np.dtype) -> Value:
    """Element `place` of a word of narrow elements, as a float32 or, from bytes, a uint32."""
    if dtype.itemsize == 1:
        return (word >> 8 * place) & 0xFF
    if dtype == np.float16:
        return sl.apply("from_half", F32, word >> 16 * place)
    return (word & 0xFFFF0000 if place else word << 16).view(F32)


def _pack(values: Sequence[Value], dtype: np.dtype) -> list[Value]:
    """The words of `values` as elements of `dtype`. Float32 is rounded to a narrow float, and uint32 must fit."""
    if dtype.itemsize >= 4:
        return [word for value in values for word in sl.split(value.astype(dtype))]
    pairs = zip(values[::2], values[1::2] or values, strict=True)
    if dtype == np.uint16:
        return [low | high << 16 for low, high in pairs]
    return [sl.apply(f"pack_{dtype.name}", U32, low, high) for low, high in pairs]


class Displaced(Value):
    """The index `base + offset`, for a `base` that is not negative. Accesses with one base share one address."""

    def __init__(self, base: Value, offset: int) -> None:
        super().__init__((base + offset).raw, base.dtype)
        self.base, self.offset = base, offset


class Pointer:
    """An address in global memory that is a multiple of `alignment` bytes."""

    def __init__(self, name: str, address: Value, dtype: np.dtype, alignment: int) -> None:
        self.name, self.address, self.dtype, self.alignment = name, address, dtype, alignment

    def _at(self, index: Any) -> Value:
        return self.address + sl.constant(index, I32).view(U32).astype(I64) * self.dtype.itemsize

    def view(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.name, self.address, dtype, self.alignment)

    def _accesses(self, start: Any, count: int, stop: Any, where: Value | None) -> list[tuple[Any, int, Any]]:
        size = self.dtype.itemsize
        width = max(size, min(count * size, self.alignment))
        base, first = (start.base, start.offset) if isinstance(start, Displaced) else (start, 0)
        accesses, address = [], self._at(base)
        for offset in range(first, first + count, width // size):
            live = where
            if stop is not None:
                live = base < stop - offset if where is None else where & (base < stop - offset)
            accesses.append(((address + offset * size if offset else address).raw, width, _raw(live)))
        return accesses

    def load_run(
        self, start: Any, count: int, *, stop: Any = None, where: Value | None = None, fill: float = 0
    ) -> list[Value]:
        """`count` elements from `start`, a multiple of `count`. Accesses that begin at `stop` or later give `fill`."""
        size, values = self.dtype.itemsize, []
        pattern = np.full(8 // size, fill, self.dtype).view(np.uint32)[0]
        for address, width, live in self._accesses(start, count, stop, where):
            words = [Value(w, U32) for w in current.get().load_global(self.name, address, width, live, pattern)]
            if size >= 4:
                values += [sl.join(words[i : i + size // 4], self.dtype) for i in range(0, len(words), size // 4)]
            else:
                values += [_unpack(words[i // 4], i % 4 // size, self.dtype) for i in range(0, width, size)]
        return values

    def load(self, index: Any = 0, *, where: Value | None = None, fill: float = 0) -> Value:
        return self.load_run(index, 1, where=where, fill=fill)[0]

    def store_run(self, start: Any, values: Sequence[Value], *, stop: Any = None, where: Value | None = None) -> None:
        for i, (address, width, live) in enumerate(self._accesses(start, len(values), stop, where)):
            count = width // self.dtype.itemsize
            words = _pack(values[i * count : (i + 1) * count], self.dtype)
            current.get().store_global(self.name, address, width, [word.raw for word in words], live)

    def store(self, index: Any, value: Value, *, where: Value | None = None) -> None:
        self.store_run(index, [value], where=where)

    def prefetch(self, start: Value, stop: Value, where: Value) -> None:
        """Starts moving the elements from `start` to `stop` into L2, or rather the whole 16-byte units among them."""
        first = (self._at(start) + 15) & ~15
        size = ((self._at(stop) & ~15) - first).astype(I32)
        current.get().prefetch(self.name, first.raw, size.raw, (where & (size > 0)).raw)


@final
class Array:
    """An operand, as the kernel's body sees it."""

    def __init__(self, name: str, spec: ArraySpec, address: Value) -> None:
        self.name, self.spec, self.shape, self.address = name, spec, spec.shape, address
        self.strides: list[Value] = []
        self.first_index: Callable[[], Value] | None = None  # Takes the place of whichever one is asked for.
        self.used = False

    def at(self, *indices: Value) -> Pointer:
        """The subarray at the leading `indices`. An axis of length 1 broadcasts."""
        self.used, size = True, self.spec.dtype.itemsize
        address, alignment = self.address, self.spec.alignment
        if self.first_index:
            indices = (self.first_index(), *indices[1:])
        strides = self.strides
        if self.spec.folded:
            *strides, period, jump = strides
            outer, inner = indices[0] // period.astype(I32), indices[0] % period.astype(I32)
            address, indices = address + outer.astype(I64) * jump * size, (inner, *indices[1:])
        for axis, index in enumerate(indices):
            if axis < len(strides):
                address = address + index.astype(I64) * strides[axis] * size
            else:
                stride = math.prod(self.shape[axis + 1 :]) * size
                address = address + index.astype(I64) * stride if self.shape[axis] > 1 else address
                alignment = math.gcd(alignment, stride)  # Of a lone row too, or an access could straddle its end.
        return Pointer(self.name, address, self.spec.dtype, alignment)

    def item(self, *indices: Value) -> Value:
        """One element. Surplus indices are dropped, so a scalar serves for every row."""
        self.used = True
        if self.spec.by_value:
            return sl.join(sl.split(self.address), self.spec.dtype)
        return self.at(*indices[: len(self.shape)]).load()


class BlockArray:
    """An array of 32- or 64-bit elements that belongs to the block. A barrier orders it, in either space.

    `peer` is a block of the same cluster, and needs shared memory.
    """

    def __init__(self, space: Space, address: Value, dtype: np.dtype) -> None:
        self.space, self.address, self.dtype = space, address, dtype

    def _at(self, index: Any) -> Raw:
        offset = sl.constant(index, I32) * self.dtype.itemsize
        return (self.address + offset.astype(self.address.dtype)).raw

    def load(self, index: Any, *, peer: Any = None, where: Value | None = None) -> Value:
        """The element, or zero bits where `where` is false."""
        peer = None if peer is None else sl.constant(peer, I32).raw
        words = current.get().load_block(self.space, self._at(index), self.dtype.itemsize, peer, _raw(where))
        return sl.join([Value(word, U32) for word in words], self.dtype)

    def load_run(self, start: Any, count: int) -> list[Value]:
        """`count` elements, 16 bytes at a time. The run must start and end on such a boundary."""
        size, load = self.dtype.itemsize // 4, current.get().load_block
        addresses = [self._at(start + i) for i in range(0, count, 4 // size)]
        words = [Value(word, U32) for address in addresses for word in load(self.space, address, 16, None, None)]
        return [sl.join(words[i : i + size], self.dtype) for i in range(0, len(words), size)]

    def store(self, index: Any, value: Any, *, where: Value | None = None) -> None:
        words = [word.raw for word in sl.split(sl.constant(value, self.dtype))]
        current.get().store_block(self.space, self._at(index), words, _raw(where))

    def atomic(self, operation: str, index: Any, value: Any, *, where: Value | None = None) -> Value:
        """Applies "add", "or", "exch" or the unsigned "max" to a 32-bit integer, and returns its old value."""
        word = sl.constant(value, self.dtype).raw
        return Value(current.get().atomic(self.space, operation, self._at(index), word, _raw(where)), self.dtype)

    def increment(self, index: Value) -> None:
        """Adds 1 atomically. Unlike `atomic`, lanes that hit one address are not serialised.

        A condition would cost a branch, so lanes that have nothing to count should hit a spare element.
        """
        current.get().increment(self.space, self._at(index))


class Mailbox:
    """Writes to the shared memory of a cluster's blocks, in rounds. Every thread must make it and call `receive`.

    A block counts the bytes that reach it, so nothing waits for a memory fence. In each round every warp must send to
    every block, so none gets two rounds ahead. `receive` is a block barrier too, but reading a peer's memory still
    takes a cluster barrier before and after. `counters` is two 64-bit words.
    """

    def __init__(self, counters: BlockArray) -> None:
        self._counters, self._round = counters, Var(0, I32)
        current.get().open_mailbox([counters._at(side) for side in (0, 1)])

    @property
    def side(self) -> Value:
        """0 and 1 in turn. A peer may be one round ahead, so what is sent every round needs two places."""
        return self._round & 1

    def send(self, target: BlockArray, index: Value, value: Value, peer: Value, where: Value) -> None:
        """Stores a 64-bit `value`."""
        counter = self._counters._at(self.side)
        current.get().send(target._at(index), sl.constant(value, sl.U64).raw, counter, peer.raw, where.raw)

    def receive(self, count: Any) -> None:
        """Ends the round, in which exactly `count` values were sent to each block."""
        size, phase = sl.constant(count, I32) * 8, (self._round >> 1) & 1
        current.get().receive(self._counters._at(self.side), size.raw, phase.raw)
        self._round.set(self._round + 1)
