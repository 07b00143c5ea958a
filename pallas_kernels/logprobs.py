"""The logprobs of a scanned row: those of one token and of the top N, and that token's rank."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

from pallas_kernels import order
from pallas_kernels.head import Head, estimate_floor
from pallas_kernels.layout import CANDIDATES, HEAD
from pallas_kernels.options import Options
from pallas_kernels.row import UNIT, Row
from pallas_kernels.selection import select
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U64, Value, Var

_FEW = 20


def for_each_top(row: Row, count: int, visit: Callable[[Value, Value], None]) -> None:
    """Calls `visit(place, key)` in one thread for each of the first `count` tokens, -inf ones included."""
    if count <= _FEW:
        row = copy.copy(row)
        row.depth = 1  # Few groups are opened, and less code compiles sooner.
    team, head, ceiling = row.team, Head(row), Var(order.NOTHING, U64)
    everything = sl.constant(order.EVERYTHING, U64)
    for first in sl.loop(0, count, HEAD):
        # A chunk that others follow must end exactly, since it is their ceiling.
        k = sl.minimum(first + HEAD, count)
        floor = Var(estimate_floor(row, everything, k) if count <= HEAD else everything)
        selects, fits = Var(count > HEAD, BOOL), Var(False, BOOL)
        slack = sl.constant(CANDIDATES - count if count <= HEAD else 0, I32)
        for _ in sl.repeat_while(lambda: ~fits):  # noqa: B023
            with sl.when(selects):
                floor.set(select(row, floor.get(), k.astype(U64), sl.constant(False, BOOL), slack))
            fits.set(head.gather(floor.get(), ceiling.get() if count > HEAD else None))
            selects.set(True)
        with sl.when((team.rank == 0) & (first + team.thread < k)):
            visit(first + team.thread, head.keys.load(team.thread))
        ceiling.set(floor)


def write_logprobs(row: Row, token: Value, kept: Value, options: Options, request: Value, slot: Value) -> None:
    """`row` is the one that the mode speaks of, and `kept` the floor below which its values are -inf."""
    team, arrays = row.team, row.team.arrays
    ids, values = arrays["logprob_ids"].at(request, slot), arrays["logprob_values"].at(request, slot)
    drawn = row.order.key(row.level_at(token)(), token)
    peers = sl.where(drawn >= kept, sl.maximum(kept, order.floor_at(order.value_of(drawn))), order.NOTHING)
    normalises = options.logprobs_mode.endswith("logprobs")
    rank, _, mass = row.measure(kept, peers, row.weighed(kept) if normalises else sl.constant(True, BOOL))
    log_total = sl.where(row.top < math.inf, sl.log(mass.astype(F32) * (1 / UNIT)), 0)

    def value(key: Value) -> Value:
        x = order.value_of(key)
        result = sl.where(x == row.top, 0, (x - row.top) * row.scale) - log_total if normalises else x * row.scale
        return sl.where(key >= kept, result, -math.inf)

    def write(place: Value, key: Value) -> None:
        ids.store(place + 1, row.order.token(key))
        values.store(place + 1, value(key))

    with sl.when(team.leader):
        write(sl.constant(-1, I32), drawn)
        arrays["ranks"].at(request, slot).store(0, sl.where(drawn >= kept, rank, options.vocab))
    if options.num_logprobs:
        for_each_top(row, options.num_logprobs, write)
