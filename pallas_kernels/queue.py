"""Gathers the groups that pass a test, so that a block's threads can share them out evenly."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import I32, U32, Value, Var, tree
from pallas_kernels.team import Team


class Queue:
    """The groups that a block is about to open. A barrier must separate two uses."""

    def __init__(self, team: Team) -> None:
        self.team, self._taken = team, Var(0, I32)
        team.shared["counters"].store(team.thread, 0, where=team.thread < 2)

    def own_groups(self) -> Iterator[tuple[int, Value]]:
        share = self.team.layout.groups_per_thread
        return ((i, self.team.thread * share + i) for i in range(share))

    def fill(self, wanted: Callable[[Value], Value]) -> Value:
        """Queues the groups for which `wanted` holds, in no fixed order, and returns their number."""
        team, counters = self.team, self.team.shared["counters"]
        bits = Var(tree(operator.or_, [sl.where(wanted(group), 1 << i, 0, U32) for i, group in self.own_groups()]))
        slot = Var(counters.atomic("add", 0, sl.population(bits).view(I32), where=bits != 0) - self._taken)
        for _ in sl.repeat_while(lambda: bits != 0):
            team.shared["queue"].store(slot, team.thread * team.layout.groups_per_thread + sl.trailing_zeros(bits))
            slot.set(slot + 1)
            bits.set(bits & (bits - 1))
        sl.sync()
        count = counters.load(0) - self._taken
        self._taken.set(self._taken + count)
        return count
