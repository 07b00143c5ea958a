"""The rank of a token that is known before its row is scanned."""

from __future__ import annotations

import numpy as np

from pallas_kernels.block.reductions import Sum
from pallas_kernels.block.team import Team
from pallas_kernels.select import ranking
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import I32, U32, Value, Var

_LARGEST_SUBNORMAL = np.nextafter(np.float32(sl.TINY), np.float32(0))


class Rivals:
    """Counts the values that reach the token's `level`. A sweep would read the row again for an unlikely token."""

    def __init__(self, level: Value) -> None:
        value = ranking.unsortable(level)
        self._least = sl.where(value == 0, -_LARGEST_SUBNORMAL, value)  # Subnormals rank as 0.
        self._count = Var(0, U32)

    def add(self, values: list[Value]) -> None:
        self._count.set(self._count + sl.count(x >= self._least for x in values))

    def total(self, team: Team) -> Value:
        return team.reduce(Sum(self._count))[0].view(I32)
