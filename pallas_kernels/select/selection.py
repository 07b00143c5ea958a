"""Finds the rank at which tokens reach a count or a mass, for any k or p, by descending through histograms."""

from __future__ import annotations

import operator
from typing import NamedTuple

from pallas_kernels.block.layout import BINS, ceil_div
from pallas_kernels.block.reductions import Max
from pallas_kernels.select import ranking
from pallas_kernels.select.row import Row
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U32, U64, Value, Var
from pallas_kernels.spec.noise import GROUP

_PER_LOGIT = 32  # Bins, in the rounds that split by value. A power of two keeps their edges exact.
_LOW_WORD = 0xFFFFFFFF

# The first round splits the groups' maxima by value, to make the sweeps sparse. If ties fill the chosen bin, up to two
# more split it by key. Then the tokens are split by value, and by key at 10 bits a round. So there are at most eleven.
_GROUPS, _VALUES, _KEYS = 0, 3, 4


class _Crossing(NamedTuple):
    """The bin in which a running sum reaches its target (-1 if none), and the sums before and through it."""

    bin: Value
    before: Value
    through: Value


class _Histogram:
    """64-bit bins, as two words because shared memory only adds 32 bits atomically. Bin 0 ranks first."""

    def __init__(self, row: Row, by_mass: Value) -> None:
        self.row, self.team, self.by_mass, self.words = row, row.team, by_mass, row.team.shared["histogram"]
        self.team.fill(self.words, 0, 0, 2 * BINS)
        sl.sync()

    def add(self, bins: list[Value], values: list[Value], live: list[Value]) -> None:
        with sl.when(~self.by_mass):
            for index, counts in zip(bins, live, strict=True):
                self.words.increment(sl.where(counts, index, BINS))  # Counts leave the high words unused.
        with sl.when(self.by_mass):
            for index, x, counts in zip(bins, values, live, strict=True):
                low, high = sl.split(self.row.weights.mass_of(x))
                carries = self.words.atomic("add", index, low, where=counts) + low < low
                high = high + carries.astype(U32)
                self.words.atomic("add", index + BINS, high, where=counts & (high != 0))

    def _of_team(self, index: Value) -> Value:
        """A bin, summed over the team's blocks."""
        peers = range(self.team.layout.blocks)
        low, high = (
            [self.words.load(index + offset, peer=peer, where=live) for peer in peers]
            for offset, live in ((0, index < BINS), (BINS, (index < BINS) & self.by_mass))
        )
        return sl.total([sl.join(list(words), U64) for words in zip(low, high, strict=True)])

    def crossing(self, target: Value, *extra: Max) -> tuple[_Crossing, list[Value]]:
        """Also reduces `extra`, which saves it a barrier of its own."""
        team, layout = self.team, self.team.layout
        team.sync()
        share = ceil_div(BINS, layout.blocks * layout.threads)
        first = (team.rank * layout.threads + team.thread) * share
        amounts = [self._of_team(first + i) for i in range(share)]
        before = team.sum_before(sl.total(amounts))

        # One thread at most finds the crossing, so a maximum passes it to the others.
        found = [sl.constant(0, U32)] * 5
        for i, amount in enumerate(amounts):
            through = before + amount
            here = [(first + i + 1).view(U32), *sl.split(before), *sl.split(through)]
            crosses = (before < target) & (target <= through)
            found = [sl.where(crosses, new, old) for new, old in zip(here, found, strict=True)]
            before = through
        words = team.reduce(*map(Max, found), *extra)
        team.sync()  # No block may clear its bins, or exit, while a peer reads them.
        return _Crossing(words[0].view(I32) - 1, sl.join(words[1:3], U64), sl.join(words[3:5], U64)), words[5:]


def _highest_key(row: Row) -> Value:
    return ranking.floor_at(row.top) | _LOW_WORD


class _Search:
    """The answer lies from `low` to `high`. The keys above that range fall `remaining` short of the target."""

    def __init__(self, row: Row, floor: Value, target: Value, by_mass: Value, slack: Value) -> None:
        self.row, self.layout, self.target, self.by_mass, self.slack = row, row.team.layout, target, by_mass, slack
        self._top_bin = sl.floor(row.top * _PER_LOGIT)
        self.low, self.high, self.remaining = Var(floor), Var(_highest_key(row)), Var(target)
        by_groups = (by_mass | (target < self.layout.span // GROUP)) & (not self.layout.resident)
        bins_are_exact = sl.absolute(self._top_bin) < 2**23
        self.stage = Var(sl.where(bins_are_exact, sl.where(by_groups, _GROUPS, _VALUES, I32), _KEYS))
        self.done = Var(False, BOOL)

    def _value_bin(self, x: Value) -> Value:
        below_top = self._top_bin - sl.floor(sl.flush(x) * _PER_LOGIT)
        return sl.minimum(below_top, BINS - 1).astype(I32)

    def _edge(self, value_bin: Value) -> Value:
        return ranking.floor_at((self._top_bin - value_bin.astype(F32)) * (1 / _PER_LOGIT))

    def _count(self, histogram: _Histogram, of_groups: Value, by_key: Value, shift: Value) -> tuple[Var, Var]:
        """Puts the range's tokens, or maxima, in their bins. Returns the highest and lowest levels among them."""
        highest, lowest = Var(0, U32), Var(_LOW_WORD, U32)

        def bin_of(key: Value, x: Value) -> Value:
            return sl.where(by_key, ((self.high - key) >> shift).astype(I32), self._value_bin(x))

        def visit(keys: list[Value], values: list[Value]) -> None:
            live = [(key >= self.low) & (key <= self.high) for key in keys]
            with sl.when(sl.tree(operator.or_, live)):
                histogram.add(list(map(bin_of, keys, values)), values, live)
                for key, counts in zip(keys, live, strict=True):
                    highest.set(sl.where(counts, sl.maximum(highest, ranking.level_of(key)), highest))
                    lowest.set(sl.where(counts, sl.minimum(lowest, ranking.level_of(key)), lowest))

        if not self.layout.resident:
            with sl.when(of_groups):
                for key, x in self.row.maxima():
                    visit([key], [x])
        with sl.when(~of_groups):
            self.row.sweep(self.low.get(), visit, self.high.get())
        return highest, lowest

    def _narrow(self, index: Value, by_key: Value, shift: Value, most: Value, least_complement: Value) -> Value:
        """Moves the range to bin `index`, and returns whether there is one."""
        low, high, found = self.low, self.high, index >= 0
        bin_high = high - (index.astype(U64) << shift)
        bin_low = sl.where(by_key, bin_high - sl.minimum((1 << shift) - 1, bin_high - low), self._edge(index))
        has_edge = found & (by_key | (index < BINS - 1))  # The last bin of values has no end.
        low.set(sl.where(has_edge, sl.maximum(low, bin_low), low))
        bin_high = sl.where(by_key, bin_high, self._edge(index - 1) - 1)
        # Narrowing to the levels that were met takes a run of ties straight to its ids.
        high.set(sl.minimum(bin_high, most.astype(U64) << 32 | _LOW_WORD))
        low.set(sl.where(found, sl.maximum(low, (~least_complement).astype(U64) << 32), low))
        return found

    def _advance(self, crossing: _Crossing, found: Value, of_groups: Value) -> None:
        """Ends the search, or its rounds on the maxima, once the range holds little more than it must."""
        few_groups = self.layout.threads * self.layout.blocks  # They take about as long to open as a round takes.
        lightest = sl.where(self.by_mass, self.row.weights.mass_of(ranking.value_of(self.low)), 1)
        allowed = sl.where(of_groups, lightest * few_groups, lightest + self.slack.astype(U64))
        settled = ~found | (self.low >= self.high) | (crossing.through < self.remaining + allowed)
        to_tokens = of_groups & (settled | (self.stage == _VALUES - 1))
        self.high.set(sl.where(to_tokens, _highest_key(self.row), self.high))
        self.remaining.set(sl.where(to_tokens, self.target, self.remaining - crossing.before))
        self.stage.set(sl.where(to_tokens, _VALUES, self.stage + 1))
        self.done.set(settled & ~of_groups)

    def split_once(self) -> None:
        histogram = _Histogram(self.row, self.by_mass)
        by_key = (self.stage != _GROUPS) & (self.stage != _VALUES)
        of_groups = (self.stage < _VALUES) & (not self.layout.resident)
        bits_past_a_bin = 64 - (BINS - 1).bit_length() - sl.leading_zeros(self.high - self.low).astype(I32)
        shift = sl.maximum(bits_past_a_bin, 0).astype(U64)
        highest, lowest = self._count(histogram, of_groups, by_key, shift)
        crossing, levels = histogram.crossing(self.remaining.get(), Max(highest), Max(~lowest))
        found = self._narrow(crossing.bin, by_key, shift, *levels)
        self._advance(crossing, found, of_groups)


def select(row: Row, floor: Value, target: Value, by_mass: Value, slack: Value) -> Value:
    """The floor, no lower than `floor`, of the fewest tokens whose count or mass reaches `target`.

    A count may overshoot by `slack`.
    """
    search = _Search(row, floor, target, by_mass, slack)
    for _ in sl.repeat_while(lambda: ~search.done):
        search.split_once()
    return search.low.get()
