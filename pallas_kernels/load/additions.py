"""Amounts to add to a few tokens of a row, in a table that can be looked up by group."""

from __future__ import annotations

from collections.abc import Callable

from pallas_kernels.block.layout import Layout
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import first_token, local_group
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import F32, F64, I32, U32, Value, Var
from pallas_kernels.simt.memory import Pointer
from pallas_kernels.spec.noise import GROUP

_PARTS = ("first", "next", "ids", "amounts")
LONG_LIST = 64  # Entries, beyond which merging those of one id is quicker than walking past them.


def bit_of(token: Value) -> Value:
    """The token's bit in its group's word."""
    return 1 << (token % GROUP).view(U32)


def bits_at(word: Value, start: Value, count: int) -> list[Value]:
    """The flags of `count` tokens from `start`, out of their group's word."""
    bits = word >> (start % GROUP).view(U32)
    return [bits & 1 << i != 0 for i in range(count)]


def token_at(ids: Pointer, index: Value, vocab: int) -> tuple[Value, Value]:
    """An id, and whether it is a token and not padding."""
    token = sl.clamped(ids.load(index), -1, vocab)
    return token, (token >= 0) & (token < vocab)


class Additions:
    """(id, amount) entries, in a linked list for each of the block's groups. Amounts of one id add up.

    With a number of `lists`, the caller says which list holds which tokens.
    """

    def __init__(self, team: Team, name: str, lists: int | None = None) -> None:
        self.team = team
        self.first, self.next, self.ids, self.amounts = (team.shared[f"{name}_{part}"] for part in _PARTS)
        team.fill(self.first, -1, 0, lists or team.layout.groups)
        sl.sync()

    @staticmethod
    def memory(lists: int, name: str, entries: int) -> dict[str, Allocation]:
        sizes = ((lists, I32), (entries, I32), (entries, I32), (entries, F32))
        return {f"{name}_{part}": Allocation(*size) for part, size in zip(_PARTS, sizes, strict=True)}

    @staticmethod
    def merging_memory(layout: Layout, entries: int) -> dict[str, Allocation]:
        """The first of `long_groups` counts the others."""
        return {"long_groups": Allocation(1 + entries // LONG_LIST, I32), "long_sums": Allocation(layout.threads, F64)}

    def insert(self, entry: Value, token: Value, amount: Value, live: Value) -> None:
        group, is_own = local_group(self.team, token)
        self.link(group, entry, token, amount, live & is_own)

    def link(self, group: Value, entry: Value, token: Value, amount: Value, live: Value) -> None:
        with sl.when(live):
            self.next.store(entry, self.first.atomic("exch", group, entry))
            self.ids.store(entry, token)
            self.amounts.store(entry, amount)

    def _after(self, group: Value, hops: Value | int) -> Value:
        """The entry that far down a group's list, or -1."""
        entry, left = Var(self.first.load(group)), Var(hops, I32)
        for _ in sl.repeat_while(lambda: (entry >= 0) & (left > 0)):
            entry.set(self.next.load(entry))
            left.set(left - 1)
        return entry.get()

    def merge_repeats(self, count: int, read: Callable[[Value], tuple[Value, Value]]) -> None:
        """Cuts each long list to an entry for each id. `read` gives the id and the amount of entry i of `count`.

        Repeated ids can make a list as long as the table. A barrier must follow.
        """
        team, long_groups, sums = self.team, self.team.shared["long_groups"], self.team.shared["long_sums"]
        team.fill(long_groups, 0, 0, 1)
        sl.sync()
        for group in team.share_of(team.layout.groups):
            with sl.when(self._after(group, LONG_LIST) >= 0):
                long_groups.store(1 + long_groups.atomic("add", 0, 1), group)
        sl.sync()
        for i in sl.loop(0, long_groups.load(0)):
            group = long_groups.load(1 + i)
            start, entry = first_token(team, group), self._after(group, team.lane)
            sums.store(team.thread, self._sum_by_lane(start, count, read))
            sl.sync()
            total = sl.total([sums.load(32 * warp + team.lane) for warp in range(team.layout.warps)]).astype(F32)
            self.first.store(group, -1, where=team.thread == 0)
            sl.sync()
            self.insert(entry, start + team.lane, total, (team.warp == 0) & (total != 0))

    def _sum_by_lane(self, start: Value, count: int, read: Callable[[Value], tuple[Value, Value]]) -> Value:
        """Over the warp's share of the entries, the amounts of the id `start + lane`."""
        team, total = self.team, Var(0, F64)
        for first in sl.loop(team.warp * 32, count, team.layout.threads):
            token, amount = read(sl.minimum(first + team.lane, count - 1))
            lanes = Var(sl.ballot(((token - start).view(U32) < GROUP) & (first + team.lane < count)))
            for _ in sl.repeat_while(lambda: lanes != 0):  # noqa: B023
                lane = sl.trailing_zeros(lanes)
                is_own = sl.shuffle(token, lane) == start + team.lane
                total.set(total + sl.where(is_own, sl.shuffle(amount, lane), 0).astype(F64))
                lanes.set(lanes & (lanes - 1))
        return total.get()

    def listed(self, group: Value) -> Value:
        """A bit for each token of `group` that has an entry."""
        entry, word = Var(self.first.load(group)), Var(0, U32)
        for _ in sl.repeat_while(lambda: entry >= 0):
            word.set(word | bit_of(self.ids.load(entry)))
            entry.set(self.next.load(entry))
        return word.get()

    def add_to(self, start: Value, group: Value, values: list[Value]) -> list[Value]:
        """`values` are those of consecutive tokens of `group`, from `start`."""
        entry, results = Var(self.first.load(group)), [Var(x) for x in values]
        with sl.when(entry >= 0):
            sums = [Var(0, F64) for _ in values]  # Wide, so that the order of a list does not show.
            for _ in sl.repeat_while(lambda: entry >= 0):
                place = self.ids.load(entry) - start
                amount = self.amounts.load(entry).astype(F64)
                for i, total in enumerate(sums):
                    total.set(sl.where(place == i, total + amount, total))
                entry.set(self.next.load(entry))
            for result, total in zip(results, sums, strict=True):
                result.set(result + total.astype(F32))
        return [result.get() for result in results]
