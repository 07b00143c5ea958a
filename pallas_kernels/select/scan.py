"""The one pass over a whole row. It finds each group's maximum, the row's largest value, and perhaps its mass."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from pallas_kernels.block.layout import RUN, Stage
from pallas_kernels.block.reductions import Max, warp_sum
from pallas_kernels.block.tiles import Runs, Tile, first_token, own_tiles
from pallas_kernels.select import ranking, summary
from pallas_kernels.select.row import Row
from pallas_kernels.select.weights import as_mass
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, U64, Value, Var
from pallas_kernels.simt.memory import Pointer
from pallas_kernels.spec.noise import GROUP

PerTile = Callable[[Tile], None]

_TILES_A_TURN = 5 * 32  # Whose masses a warp adds up in one turn of a loop.


def clean(runs: Runs, saw_non_finite: Var) -> tuple[Runs, list[Value], Value]:
    """The runs with -inf for NaN, their maxima, and the greatest of those. Finite runs skip the cleaning."""
    tokens = [[Var(x) for x in run] for run in runs]
    maxima = [Var(sl.tree(sl.maximum_or_nan, run)) for run in runs]
    best = Var(sl.tree(sl.maximum_or_nan, maxima))
    with sl.when(~(best < math.inf)):
        saw_non_finite.set(1)
        for run, most in zip(tokens, maxima, strict=True):
            for x in run:
                x.set(sl.without_nan(x))
            most.set(sl.tree(sl.maximum, run))
        best.set(sl.tree(sl.maximum, maxima))
    return [[x.get() for x in run] for run in tokens], [most.get() for most in maxima], best.get()


def _group_maximum(lane: Value, maxima: list[Value]) -> Value:
    """Reduces each run's maximum over the 8 lanes of its group, leaving run `lane % height` in each lane.

    At each step a lane hands half of its runs to its partner, so 8 runs take 7 shuffles and not 24.
    """
    for distance in (1, 2, 4):
        if len(maxima) == 1:
            maxima = [sl.maximum(maxima[0], sl.shuffle_xor(maxima[0], distance))]
            continue
        upper = lane & distance != 0
        pairs = zip(maxima[0::2], maxima[1::2], strict=True)
        maxima = []
        for even, odd in pairs:
            kept, handed = sl.where(upper, odd, even), sl.where(upper, even, odd)
            maxima.append(sl.maximum(kept, sl.shuffle_xor(handed, distance)))
    return maxima[0]


class _Apart:
    """A lane's running maximum, sum and moment of the tokens that a source sets apart from a tile."""

    def __init__(self, row: Row) -> None:
        self.row, self.used, self.top, self._total = row, False, Var(-math.inf, F32), Var(0, F32)
        self._moment = Var(0, F32) if row.has_moment else None

    def add(self, values: list[Value]) -> None:
        row = self.row
        self.used = True
        top_before = self.top.get()
        (values,), _, best = clean([values], row.saw_non_finite)
        self.top.set(sl.maximum(top_before, best))
        if row.rivals:
            row.rivals.add(values)
        if row.weighs is not None:
            with sl.when(row.weighs):
                if self._moment is not None:
                    _, added = row.weights.sum_and_moment(values, self.top)
                    self._moment.set(self.moment(top_before, self.top) + added)
                rescaled = self._total * row.weights.sum([top_before], self.top)
                self._total.set(rescaled + row.weights.sum(values, self.top))

    def total(self, top: Value) -> Value:
        return self._total * self.row.weights.sum([self.top], top)

    def moment(self, own_top: Value, top: Value) -> Value:
        """Relative to `top`, where the sums so far are relative to `own_top`."""
        weight, moment = self.row.weights.sum_and_moment([own_top], top)
        return self._moment * weight + self._total * moment


class _Scanner:
    """One thread's part in the scan of one row."""

    def __init__(self, row: Row) -> None:
        self.row, self.team = row, row.team
        self._best, self._best_token = Var(-math.inf, F32), Var(row.team.layout.span - 1, I32)

    def note_best(self, value: Value, last: Value) -> None:
        """This thread has met `value`, at an id of at most `last`."""
        self._best_token.set(sl.where(value > self._best, last, self._best_token))
        self._best.set(sl.maximum(self._best, value))

    def read(self, tile: Tile) -> None:
        row, team, apart = self.row, self.team, _Apart(self.row)
        source, finish = row.scanned
        if row.spread:
            row.spread.read(tile)
        runs, maxima, best = clean(source.read_tile(tile, apart.add), row.saw_non_finite)
        if team.layout.resident:
            row.held = list(zip(tile.starts, runs, strict=True))
        if row.spread and not row.spread.source:
            row.spread.add([x for run in runs for x in run], best)
        if row.rivals:
            row.rivals.add([finish(x) for run in runs for x in run])
        of_group, best = finish(_group_maximum(team.lane, maxima)), finish(best)
        last = tile.starts[-1] + (RUN - 1)
        if apart.used:
            last = sl.where(apart.top > best, first_token(team, tile.group) + (GROUP - 1), last)
            best = sl.maximum(best, apart.top)
            of_group = sl.maximum(of_group, apart.top)
        self.note_best(best, last)
        row.levels.store(tile.group, ranking.level(of_group), where=tile.owner)
        if row.weighs is not None:
            with sl.when(row.sums):
                self._weigh(tile, [x for run in runs for x in run], best, apart, row.weighs)

    def _weigh(self, tile: Tile, tokens: list[Value], best: Value, apart: _Apart, exactly: Value) -> None:
        weights, finish = self.row.weights, self.row.scanned[1]
        top, total = ranking.warp_max(best), Var(0, F32)
        moment = Var(0, F32) if self.row.has_moment else None
        with sl.when(~exactly):
            # In a guess, the lesser of two tokens stands for all but the best, so a peak is seldom counted many times.
            typical = weights.sum([finish(sl.minimum(*tokens[:2]))], top)
            total.set(weights.sum([best], top) + (len(tokens) - 1) * typical)
        with sl.when(exactly):
            if moment is None:
                total.set(weights.sum([*map(finish, tokens)], top))
            else:
                sl.assign([total, moment], weights.sum_and_moment([*map(finish, tokens)], top))
                moment.set(moment + apart.moment(apart.top, top) if apart.used else moment)
            if apart.used:
                total.set(total + apart.total(top))
        total.set(sl.across_warp(operator.add, total.get()))
        # Every block gets every tile's sum, so the total needs no exchange of its own.
        top_and_total = sl.join([top.view(U32), sl.maximum(total, 0).view(U32)], U64)
        self.team.post(self.row.masses, tile.row_index, top_and_total)
        if moment is not None:
            of_tile = sl.maximum(sl.across_warp(operator.add, moment.get()), 0)
            self.team.post(self.team.shared["moments"], tile.row_index, of_tile.view(U32).astype(U64))

    def posted(self) -> Value:
        """How many sums the team has posted."""
        tiles = self.team.layout.tiles * self.team.layout.blocks
        return sl.where(self.row.sums, tiles * (1 + self.row.has_moment), 0, I32)

    def close(self) -> Max:
        """Ends this thread's part of the scan, and returns its share of the row's maximum."""
        row, team, level = self.row, self.team, ranking.level(self._best)
        row.best = row.ranking.key(level, self._best_token)
        if team.layout.clustered:
            # Real rows have most of their best tokens in the first tiles, so each block starts one warp further on.
            row.bests.store((team.thread + 32 * team.rank) % team.layout.threads, row.best)
        return Max(level)

    def conclude(self, top_level: Value) -> None:
        """Takes the row's maximum. Each warp adds up the tiles' masses for itself."""
        row, tiles = self.row, self.team.layout.tiles * self.team.layout.blocks
        row.weights.top = ranking.unsortable(top_level)
        total = Var(0, U64)
        if row.weighs is not None:
            with sl.when(row.sums):
                for first in sl.loop(self.team.lane, tiles, _TILES_A_TURN):
                    for tile in (first + i for i in range(0, min(tiles, _TILES_A_TURN), 32)):
                        words = sl.split(row.masses.load(tile, where=tile < tiles))
                        top, weight = (word.view(F32) for word in words)
                        total.set(total + as_mass(weight * row.weights.of(top)))
                total.set(warp_sum(total.get()))
        row.total = total.get()
        if row.has_moment:
            row.moment = self._moment_of(tiles)

    def _moment_of(self, tiles: int) -> Value:
        row, moment = self.row, Var(0, U64)
        for tile in sl.loop(self.team.lane, sl.where(row.sums, tiles, 0, I32), 32):
            top, weight = (word.view(F32) for word in sl.split(row.masses.load(tile)))
            own = self.team.shared["moments"].load(tile).astype(U32).view(F32)
            moment.set(moment + as_mass(sl.fma(weight, row.weights.surprise(top), own) * row.weights.of(top)))
        return warp_sum(moment.get())


def scan(
    rows: Sequence[Row], after: PerTile | None = None, before: PerTile | None = None, handover: Pointer | None = None
) -> None:
    """Streams `rows` together, calling `before` and `after` on each tile. By default `before` fetches the next one.

    A row that takes two launches passes through `handover`.
    """
    team, scanners = rows[0].team, [_Scanner(row) for row in rows]
    if handover and team.layout.stage is Stage.AFTER_SCAN:
        summary.load(handover, rows, [scanner.note_best for scanner in scanners])
    else:
        for tile in own_tiles(team):
            (before or rows[0].source.anticipate)(tile)
            for scanner in scanners:
                scanner.read(tile)
            if after:
                after(tile)
            if handover:
                summary.save_tile(handover, rows, tile)
        if handover:
            return
    tops = [scanner.close() for scanner in scanners]
    posted = sum(scanner.posted() for scanner in scanners)
    non_finite, *levels = team.reduce(Max(rows[0].saw_non_finite), *tops, posted=posted)
    rows[0].non_finite = non_finite != 0
    for scanner, level in zip(scanners, levels, strict=True):
        scanner.conclude(level)
