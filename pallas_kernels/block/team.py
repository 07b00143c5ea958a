"""The *team*: all the threads, of one block or a cluster, that share a row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pallas_kernels.block.layout import EXCHANGE_PAIRS, Layout
from pallas_kernels.block.reductions import Max, Sum, Words, combine
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Thread
from pallas_kernels.simt.language import I32, U32, U64, Value, Var
from pallas_kernels.simt.memory import Array, BlockArray, Mailbox
from pallas_kernels.spec.operands import Operands, Results


class Team:
    """Every thread must take part in each method. `results` also holds those of the call's earlier launches."""

    def __init__(self, thread: Thread, layout: Layout, operands: Operands[Array], results: Results[Array]) -> None:
        self.layout, self.operands, self.results, self.shared = layout, operands, results, thread.shared
        self._thread, self.rank = thread.index, thread.rank
        self._warp = sl.shuffle(thread.index // 32, 0)  # The shuffle shows the assembler that a warp branches as one.
        self._mailbox = Mailbox(self.shared["mailbox"]) if layout.clustered else None
        self._base = Var(0, I32)  # Exchanges alternate between two buffers, so one barrier each is enough.

    # Mosaic has no way to cap registers, and two blocks share a multiprocessor only at 128 or fewer. Indices that
    # look new at each use keep the addresses of rare steps from being computed early and held throughout.
    @property
    def thread(self) -> Value:
        return sl.opaque(self._thread)

    @property
    def lane(self) -> Value:
        return self.thread % 32

    @property
    def warp(self) -> Value:
        return sl.opaque(self._warp)

    @property
    def leader(self) -> Value:
        return (self.thread == 0) & (self.rank == 0)

    def sync(self) -> None:
        sl.sync(cluster=True)

    def fill(self, array: BlockArray, value: int, start: int, stop: int) -> None:
        """Sets a range of a block's array. A barrier must follow."""
        for first in range(start, stop, self.layout.threads):
            thread = self.thread
            array.store(
                first + thread, value, where=thread < stop - first if stop - first < self.layout.threads else None
            )

    def share_of(self, count: int | Value, first: int | Value = 0) -> Iterator[Value]:
        """A loop in which the block's threads take the indices from `first` to `count` in turn."""
        return sl.loop(self.thread + first, count, self.layout.threads)

    def post(self, target: BlockArray, index: Value, value: Value) -> None:
        """A warp stores a uint64 in every block. The next `reduce` delivers it, and must be told of it."""
        if self._mailbox:
            self._mailbox.send(target, index, value, self.lane, self.lane < self.layout.blocks)
        else:
            target.store(index, value, where=self.lane == 0)

    def _exchange(self, words: Words, whole: bool, posted: Any = 0, before: bool = False) -> list[Words]:
        """Every warp's `words`, a warp to a lane, in as many lists as that takes.

        The warps are the team's if `whole`, and else the block's. With `before`, this warp and later ones give zeros.
        """
        padded = [*words, sl.constant(0, U32)]
        pairs = [sl.join(padded[i : i + 2], U64) for i in range(0, len(words), 2)]
        assert len(pairs) <= EXCHANGE_PAIRS
        if whole and self._mailbox:
            memory, senders = self.shared["exchange"], self.layout.blocks * self.layout.warps
            base, own = self._mailbox.side * (EXCHANGE_PAIRS * senders), self.rank * self.layout.warps + self.warp
            for i, pair in enumerate(pairs):
                self.post(memory, base + i * senders + own, pair)
            self._mailbox.receive(posted + len(pairs) * senders)
        else:
            memory, senders = self.shared["block_exchange"], self.layout.warps
            base, own = self._base.get(), self.warp
            self._base.set(EXCHANGE_PAIRS * senders - base)
            for i, pair in enumerate(pairs):
                memory.store(base + i * senders + own, pair, where=self.lane == 0)
            sl.sync()
        shares = []
        for sender in (self.lane + first for first in range(0, senders, 32)):
            live = sender < (own if before else senders)
            loaded = [memory.load(base + i * senders + sender, where=live) for i in range(len(pairs))]
            shares.append([word for pair in loaded for word in sl.split(pair)][: len(words)])
        return shares

    def reduce(self, *items: Max | Sum, posted: Any = 0, whole: bool = True) -> list[Value]:
        """The results of all `items`, concatenated, in every thread, for the price of one barrier.

        `posted` is how many values the team has posted since the last one. Unless `whole`, each block reduces its own.
        """
        of_warp = [word for item in items for word in item.across_warp(item.words)]
        shares = self._exchange(of_warp, whole, posted)
        results = []
        for item in items:
            results += combine(item, [share[: len(item.words)] for share in shares])
            shares = [share[len(item.words) :] for share in shares]
        return results

    def warp_prefix(self, value: Value) -> Value:
        """The sum of `value` over this lane and the ones below it."""
        for distance in (1, 2, 4, 8, 16):
            has_neighbour = self.lane >= distance
            value = value + sl.where(has_neighbour, sl.shuffle(value, self.lane - distance), 0)
        return value

    def sum_before(self, value: Value) -> Value:
        """The sum of `value` over the threads before this one, block by block."""
        through = self.warp_prefix(value)
        of_warp = sl.split(sl.shuffle(through, 31))
        (earlier_warps,) = combine(Sum(value), self._exchange(of_warp, True, before=True))
        return earlier_warps + through - value
