"""The deviation of a row's finite logits, summed during its scan."""

from __future__ import annotations

import functools
import math

from pallas_kernels.block.reductions import FloatSum
from pallas_kernels.block.team import Team
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, F64, Value, Var


def _about_lower(sums: list[Value], shift: Value) -> list[Value]:
    """A count, a sum of distances and a sum of their squares, once each distance grows by `shift`."""
    count, first, second = sums
    return [count, first + count * shift, second + (2 * first + count * shift) * shift]


def _moments(distances: list[Value]) -> tuple[Value, Value]:
    return sl.total(distances), functools.reduce(lambda total, d: sl.fma(d, d, total), distances, sl.constant(0, F32))


class Spread:
    """Distances are taken from a nearby logit, so an offset that all share costs no accuracy.

    A few values are summed in float32 about their largest, and these sums in float64 about the thread's first such.
    """

    def __init__(self, wanted: Value) -> None:
        self._wanted, self._pivot, self._sums = wanted, Var(0, F32), [Var(0, F64) for _ in range(3)]

    def add(self, values: list[Value], largest: Value) -> None:
        with sl.when(self._wanted & (largest > -math.inf)):
            self._pivot.set(sl.where(self._sums[0] == 0, largest, self._pivot))
            own = [Var(len(values), F32), *map(Var, _moments([x - largest for x in values]))]
            with sl.when(own[1] == -math.inf):  # Only a run with a token at -inf needs a test of each.
                finite = _moments([sl.where(x > -math.inf, x - largest, 0) for x in values])
                for total, part in zip(own, (sl.count((x > -math.inf for x in values), F32), *finite), strict=True):
                    total.set(part)
            shift = largest.astype(F64) - self._pivot.astype(F64)
            for total, part in zip(self._sums, _about_lower([x.astype(F64) for x in own], shift), strict=True):
                total.set(total + part)

    def deviation(self, team: Team, top: Value) -> Value:
        """The population form. It is NaN or inf if the squares overflow."""
        own = _about_lower([total.get() for total in self._sums], self._pivot.astype(F64) - top.astype(F64))
        count, first, second = team.reduce(*map(FloatSum, own))
        share = 1 / count
        variance = ((second - first * first * share) * share).astype(F32)
        return sl.sqrt(sl.where(variance < 0, 0, variance))
