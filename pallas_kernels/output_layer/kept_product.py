"""The logits of listed tokens from hidden states, and the weighted sums of rows that are their two gradients."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.output_layer.dot import dot
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Planner, Thread
from pallas_kernels.simt.language import F32, Var
from pallas_kernels.simt.memory import ArraySpec

_THREADS, _RUN, _TERMS_IN_FLIGHT = 128, 8, 4


def _kept_logits(thread: Thread) -> None:
    arrays, token, lane = thread.arrays, thread.task, thread.index % 32
    for place in sl.loop(thread.index // 32, arrays["ids"].shape[1], _THREADS // 32):
        member, logit = arrays["ids"].item(token, place), Var(0, F32)
        with sl.when(member >= 0):
            logit.set(dot(arrays["weight"].at(member), arrays["hidden"].at(token), arrays["weight"].shape[1], lane))
        arrays["logits"].at(token).store(place, logit, where=lane == 0)


def logits_kernels(arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    """From `hidden`, `weight` and `ids` below V to `logits`, which are 0 where an id is negative."""
    logits = ArraySpec(arrays["ids"].shape, F32)
    return [Kernel("kept_logits", _kept_logits, dict(arrays), {"logits": logits}, {}, logits.shape[0], 1, _THREADS)]


def _sum_rows(thread: Thread, blocks: int) -> None:
    """A thread makes a run of one sum, term after term. So no sum is atomic, and none is stored in float32."""
    arrays, row, lane = thread.arrays, thread.task // blocks, thread.index % 32
    depth = arrays["table"].shape[1]
    column = (thread.task % blocks * _THREADS + thread.index) * _RUN
    stop = arrays["stops"].item(row)
    sums = [Var(0, F32) for _ in range(_RUN)]
    for first in sl.loop(arrays["starts"].item(row), stop, 32):
        sources = arrays["sources"].at().load(first + lane, where=first + lane < stop, fill=-1)
        amounts = sl.where(sources >= 0, arrays["amounts"].at().load(first + lane, where=first + lane < stop), 0)
        for turn in sl.loop(0, sl.minimum(stop - first, 32), _TERMS_IN_FLIGHT):
            in_flight = []
            for i in range(_TERMS_IN_FLIGHT):
                source = sl.shuffle(sources, turn + i)
                run = arrays["table"].at(source).load_run(column, _RUN, stop=depth, where=source >= 0)
                in_flight.append((sl.shuffle(amounts, turn + i), run))
            for amount, run in in_flight:
                for total, x in zip(sums, run, strict=True):
                    total.set(sl.fma(amount, x, total))
    arrays["sums"].at(row).store_run(column, sums, stop=depth)


@functools.cache
def sum_planner(dtype: np.dtype) -> Planner:
    """Row r of `sums` adds up `amounts[i] * table[sources[i]]` for i from `starts[r]` to `stops[r]`, as `dtype`.

    A negative source adds nothing.
    """
    return functools.partial(_sum_kernels, dtype)


def _sum_kernels(dtype: np.dtype, arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    sums = ArraySpec((*arrays["starts"].shape, arrays["table"].shape[1]), dtype)
    blocks = ceil_div(sums.shape[1], _THREADS * _RUN)
    body = functools.partial(_sum_rows, blocks=blocks)
    return [Kernel("sum_rows", body, dict(arrays), {"sums": sums}, {}, sums.shape[0] * blocks, 1, _THREADS)]
