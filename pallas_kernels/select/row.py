"""A row that has been scanned once, which left the maximum of each group of 32 tokens in shared memory.

Every later step *sweeps* only the groups whose maximum can matter, which for most rows is a few dozen.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

from pallas_kernels.block.layout import RUN, ceil_div
from pallas_kernels.block.reductions import Max, Sum
from pallas_kernels.block.tiles import GROUP_LANES, clear_padding, first_token, groups_through, local_group
from pallas_kernels.load.source import Source
from pallas_kernels.select import ranking
from pallas_kernels.select.queue import Queue
from pallas_kernels.select.rivals import Rivals
from pallas_kernels.select.spread import Spread
from pallas_kernels.select.weights import Softmax, mass_from
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, I32, U32, U64, Value, Var
from pallas_kernels.spec.noise import GROUP

Visit = Callable[[list[Value], list[Value]], None]  # Takes the keys and the values of some tokens.


class Row:
    """`scan.scan` fills in the attributes.

    Attributes:
      levels: that of each group's maximum.
      masses: each tile's largest value, and its weight relative to that.
      non_finite: whether the row holds a NaN or +inf.
      total: the whole row's mass, if the scan weighed it, or a guess at it.
      scan_scale: the scale of `total`, if that may not be the row's own.
      best: a key no greater than that of this thread's best token. A cluster's blocks share theirs in `bests`.
      spread: if it is set before the scan, that sums it too.
      rivals: likewise, the scan counts these.
      has_moment: likewise, a scan that weighs also finds the row's `moment`, as a mass. See `sum_and_moment`.
      scanned: what the scan reads, and the rising function that turns that into the row's values.
      held: a resident row's runs, with their first ids.
    """

    non_finite: Value
    total: Value
    moment: Value
    best: Value

    def __init__(
        self,
        queue: Queue,
        source: Source,
        weights: Softmax,
        weighs: Value | None,
        *,
        guesses: Value | bool = False,
        name: str = "row",
        depth: int | None = None,
    ) -> None:
        """The scan sums the weights if it `weighs`, or else estimates the sum if it `guesses`. None rules out both.

        `depth` is how many runs a thread has in flight in a sweep, if not as many as suit the source.
        """
        team = self.team = queue.team
        self.queue, self.source, self.weights, self.weighs = queue, source, weights, weighs
        self.sums = sl.constant(False, BOOL) if weighs is None else weighs | guesses
        self.ranking = ranking.Ranking(team.layout.span)
        self._depth = depth or source.depth
        self.levels, self.masses, self.bests = (team.shared[f"{name}_{x}"] for x in ("levels", "masses", "bests"))
        self.scan_scale: Value | None = None
        self.spread: Spread | None = None
        self.rivals: Rivals | None = None
        self.has_moment = False
        self.scanned: tuple[Source, Callable[[Value], Value]] = source, lambda x: x
        self.saw_non_finite = Var(0, U32)
        self.held: list[tuple[Value, list[Value]]] = []
        clear_padding(team, self.levels)

    @property
    def top(self) -> Value:
        return self.weights.top

    def with_depth(self, depth: int) -> Row:
        row = copy.copy(self)
        row._depth = depth
        return row

    @contextlib.contextmanager
    def at_scale(self, scale: Value | None) -> Iterator[None]:
        """The code written in this block weighs tokens at `scale`. None changes nothing."""
        own = self.weights.scale
        self.weights.scale = own if scale is None else scale
        yield
        self.weights.scale = own

    def weighed(self, floor: Value) -> Value:
        """Whether the scan has already found the mass of `floor`."""
        found = (floor == ranking.FINITE) & (False if self.weighs is None else self.weighs)
        return found if self.scan_scale is None else found & (self.scan_scale == self.weights.scale)

    def keys(self, start: Value, values: Sequence[Value]) -> list[Value]:
        return [self.ranking.key(ranking.level(x), start + i) for i, x in enumerate(values)]

    def reaches(self, floor: Value) -> Callable[[Value], Value]:
        """A test of whether a group may hold a token of `floor`. Past the floor's id, a tie with it is not enough."""
        level = ranking.level_of(floor)
        ties_until = groups_through(self.team, self.ranking.token(floor))
        strictly = sl.maximum(level + 1, level)
        return lambda group: self.levels.load(group) >= sl.where(group < ties_until, level, strictly)

    def _between(self, floor: Value, highest: Value) -> Callable[[Value], Value]:
        """`reaches`, for keys up to `highest`. Within one level those are a range of ids."""
        reaches = self.reaches(floor)
        tied = ranking.level_of(floor) == ranking.level_of(highest)
        first, stop = (groups_through(self.team, self.ranking.token(key)) for key in (highest, floor))
        first = sl.where(tied, first - 1, 0)
        stop = sl.where(tied, stop, self.team.layout.groups)
        return lambda group: reaches(group) & (group >= first) & (group < stop)

    def sweep(self, floor: Value, visit: Visit, highest: Value | None = None) -> None:
        """Visits every run that may hold a key from `floor` to `highest`. A barrier must follow."""
        if self.held:
            keys = [key for start, run in self.held for key in self.keys(start, run)]
            visit(keys, [x for _, run in self.held for x in run])
            return
        team = self.team
        count = self.queue.fill(self.reaches(floor) if highest is None else self._between(floor, highest))
        at_once = team.layout.threads // GROUP_LANES
        depth = min(self._depth, ceil_div(team.layout.groups, at_once))
        for first in sl.loop(team.thread // GROUP_LANES, count, at_once * depth):
            in_flight = []
            for place in (first + i * at_once for i in range(depth)):
                # Past the end of the queue, reading the first group again is cheaper than a branch.
                group = team.shared["queue"].load(sl.where(place < count, place, first))
                start = first_token(team, group) + team.lane % GROUP_LANES * RUN
                in_flight.append((place < count, start, self.source.read(start, RUN)))
            for live, start, finish in in_flight:
                with sl.when(live):
                    values = [sl.without_nan(x) for x in finish()]
                    visit(self.keys(start, values), values)

    def measure(self, floor: Value, pivot: Value, whole: Value) -> tuple[Value, Value, Value]:
        """The count and the mass of `pivot`, and the mass of the lower `floor` (with `whole`, of the row instead)."""
        count, pivot_mass, floor_mass = Var(0, U32), Var(0, U64), Var(0, U64)

        def visit(keys: list[Value], values: list[Value]) -> None:
            weights = [self.weights.of(x) for x in values]
            count.set(count + sl.count(key >= pivot for key in keys))
            pivot_mass.set(pivot_mass + mass_from(pivot, keys, weights))
            with sl.when(~whole):
                floor_mass.set(floor_mass + mass_from(floor, keys, weights))

        self.sweep(sl.where(whole, pivot, floor), visit)
        number, of_pivot, of_floor = self.team.reduce(Sum(count), Sum(pivot_mass), Sum(floor_mass))
        return number.view(I32), of_pivot, sl.where(whole, self.total, of_floor)

    def maxima(self) -> Iterator[tuple[Value, Value]]:
        """This thread's share of the groups' maxima, each with a key no greater than its own."""
        team = self.team
        for group in sl.loop(team.thread, team.layout.groups, team.layout.threads):
            level = self.levels.load(group)
            last_token = first_token(team, group) + (GROUP - 1)
            yield self.ranking.key(level, last_token), ranking.unsortable(level)

    def measure_maxima(self, floor: Value) -> tuple[Value, Value]:
        """Lower bounds on the count and the mass of `floor` that open no group."""
        count, mass = Var(0, U32), Var(0, U64)
        for key, x in self.maxima():
            count.set(count + (key >= floor).astype(U32))
            mass.set(mass + mass_from(floor, [key], [self.weights.of(x)]))
        number, total = self.team.reduce(Sum(count), Sum(mass))
        return number.view(I32), total

    def level_at(self, token: Value) -> Callable[[], Value]:
        """Starts finding the level of one token, which is 0 if its id is outside the row. The team must finish it."""
        team = self.team
        inside = token.view(U32) < team.layout.span
        pending = self.source.read(sl.where(inside, token, 0), 1)

        def finish() -> Value:
            level = sl.where(inside, ranking.level(sl.without_nan(pending()[0])), 0)
            if self.source.reads_any_block or not team.layout.clustered:
                return level
            _, is_own = local_group(team, token)
            return team.reduce(Max(sl.where(is_own, level, 0)))[0]

        return finish
