"""A warp's product of a hidden state with one row of an output layer."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.output_layer.checksum import RUN
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, Value, Var
from pallas_kernels.simt.memory import Pointer

Visit = Callable[[Value, list[Value]], None]  # Takes a run's first column, and its weights.

_RUNS_IN_FLIGHT = 8


def add_products(
    total: Var, weights: Pointer, state: Pointer, depth: int, lane: Value, visit: Visit = lambda *_: None
) -> None:
    """Adds the lane's share of the product to the float32 `total`. `visit` sees each run of weights that it reads."""
    runs = min(_RUNS_IN_FLIGHT, ceil_div(depth, 32 * RUN))
    for first in sl.loop(0, depth, 32 * RUN * runs):
        starts = [first + (lane + 32 * i) * RUN for i in range(runs)]
        left, right = ([row.load_run(start, RUN, stop=depth) for start in starts] for row in (weights, state))
        total.set(total + sl.total(list(map(operator.mul, itertools.chain(*left), itertools.chain(*right)))))
        for start, run in zip(starts, left, strict=True):
            visit(start, run)


def dot(weights: Pointer, state: Pointer, depth: int, lane: Value) -> Value:
    """Every lane gets the same bits."""
    total = Var(0, F32)
    add_products(total, weights, state, depth, lane)
    return sl.across_warp(operator.add, total.get())
