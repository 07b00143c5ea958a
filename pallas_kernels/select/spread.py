"""The deviation of a row's logits for top-n-sigma, summed during its scan."""

from __future__ import annotations

import functools
import math

from pallas_kernels.block.reductions import FloatSum, Max
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Tile
from pallas_kernels.load.source import Source
from pallas_kernels.select import ranking
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, F64, Value, Var
from pallas_kernels.spec.soft_cap import LOWEST_FLOAT16, counts_in_deviation

_NEAR = -0.4 * LOWEST_FLOAT16  # A value that is within twice this of 0, or above, is no ban.


def _about_lower(sums: list[Value], shift: Value) -> list[Value]:
    """A count, a sum of distances and a sum of their squares, once each distance grows by `shift`."""
    count, first, second = sums
    return [count, first + count * shift, second + (2 * first + count * shift) * shift]


def _moments(distances: list[Value]) -> tuple[Value, Value]:
    return sl.total(distances), functools.reduce(lambda total, d: sl.fma(d, d, total), distances, sl.constant(0, F32))


def _of_those_that_count(values: list[Value]) -> tuple[Value, ...]:
    """The largest of them, their number, and their moments about that."""
    counted = [sl.where(counts_in_deviation(sl, x), x, -math.inf) for x in values]
    largest = sl.tree(sl.maximum, counted)
    moments = _moments([sl.where(x > -math.inf, x - largest, 0) for x in counted])
    return largest, sl.count((x > -math.inf for x in counted), F32), *moments


class Spread:
    """Distances are taken from a nearby logit, so an offset that all share costs no accuracy.

    A few values are summed in float32 about their largest, and these sums in float64 about the thread's first such.

    Attributes:
      source: the logits before bias and penalties, if the row has any. Otherwise the scan passes its own to `add`.
    """

    def __init__(self, wanted: Value, source: Source | None) -> None:
        self._wanted, self.source = wanted, source
        self._pivot, self._sums = Var(0, F32), [Var(0, F64) for _ in range(3)]

    def read(self, tile: Tile) -> None:
        if self.source:
            values = [x for run in self.source.read_tile(tile) for x in run]
            self.add(values, sl.tree(sl.maximum, values))

    def add(self, values: list[Value], largest: Value) -> None:
        with sl.when(self._wanted & (largest > -math.inf)):
            centre = Var(largest)
            own = [Var(len(values), F32), *map(Var, _moments([x - largest for x in values]))]
            all_count = (largest > -_NEAR) & (own[2] < _NEAR**2)
            with sl.when(~all_count):  # Few runs need a test of each token.
                sl.assign([centre, *own], _of_those_that_count(values))
            with sl.when(own[0] > 0):
                self._pivot.set(sl.where(self._sums[0] == 0, centre, self._pivot))
                shift = centre.astype(F64) - self._pivot.astype(F64)
                for total, part in zip(self._sums, _about_lower([x.astype(F64) for x in own], shift), strict=True):
                    total.set(total + part)

    def _greatest_pivot(self, team: Team) -> Value:
        pivot = sl.where(self._sums[0] > 0, self._pivot, -math.inf)
        return ranking.unsortable(team.reduce(Max(ranking.sortable(pivot)))[0])

    def deviation(self, team: Team, top: Value) -> Value:
        """The population form. It is NaN if no token counts, and NaN or inf if the squares overflow."""
        centre = self._greatest_pivot(team) if self.source else top  # A bias may put `top` far from all the logits.
        own = _about_lower([total.get() for total in self._sums], self._pivot.astype(F64) - centre.astype(F64))
        count, first, second = team.reduce(*map(FloatSum, own))
        share = 1 / count
        variance = ((second - first * first * share) * share).astype(F32)
        return sl.sqrt(sl.where(variance < 0, 0, variance))
