"""A warp's product of a hidden state with one row of an output layer."""

from __future__ import annotations

import operator

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, Value, Var
from pallas_kernels.simt.memory import Pointer

_RUN, _RUNS_IN_FLIGHT = 8, 8


def dot(weights: Pointer, state: Pointer, depth: int, lane: Value) -> Value:
    """Summed in float32. Every lane gets the same bits."""
    runs, total = min(_RUNS_IN_FLIGHT, ceil_div(depth, 32 * _RUN)), Var(0, F32)
    for first in sl.loop(0, depth, 32 * _RUN * runs):
        starts = [first + (lane + 32 * i) * _RUN for i in range(runs)]
        left, right = (
            [x for start in starts for x in row.load_run(start, _RUN, stop=depth)] for row in (weights, state)
        )
        total.set(total + sl.total(list(map(operator.mul, left, right))))
    return sl.across_warp(operator.add, total.get())
