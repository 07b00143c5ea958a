"""Steps of a block that rounds one hidden state to int8. A thread takes runs of four columns."""

from __future__ import annotations

import operator
from collections.abc import Callable

from pallas_kernels.output_layer.constants import MOST
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation, Thread
from pallas_kernels.simt.language import F32, I32, U32, Value
from pallas_kernels.simt.memory import Pointer

THREADS = 512
EXCHANGE = Allocation(THREADS // 32, F32)  # For one `across_block`.


def own_runs(thread: Thread, padded: int) -> list[Value]:
    """Their first columns."""
    return [thread.index * 4 + first for first in range(0, padded, 4 * THREADS)]


def load_runs(row: Pointer, starts: list[Value], stop: int) -> list[Value]:
    return [x for start in starts for x in row.load_run(start, 4, stop=stop)]


def across_block(thread: Thread, name: str, combine: Callable[[Value, Value], Value], x: Value) -> Value:
    warps, exchange = THREADS // 32, thread.shared[name]
    exchange.store(thread.index // 32, sl.across_warp(combine, x), where=thread.index % 32 == 0)
    sl.sync()
    return sl.tree(combine, exchange.load_run(0, warps))


def nearest_int8(x: Value) -> Value:
    """As a float. NaN gives some int8 too."""
    return sl.floor(sl.minimum(sl.maximum(x, -MOST), MOST) + 0.5)


def as_word(four: list[Value]) -> Value:
    return sl.tree(operator.or_, [(x.astype(I32).view(U32) & 0xFF) << 8 * i for i, x in enumerate(four)])
