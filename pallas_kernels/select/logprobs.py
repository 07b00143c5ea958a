"""The logprobs of a scanned row: those of one token and of the top N, and that token's rank."""

from __future__ import annotations

import math
from collections.abc import Callable

from pallas_kernels.block.layout import CANDIDATES, SMALL_K
from pallas_kernels.block.tiles import own_tiles
from pallas_kernels.select import ranking
from pallas_kernels.select.estimate import estimate_floor
from pallas_kernels.select.row import Row
from pallas_kernels.select.selection import select
from pallas_kernels.select.top_candidates import TopCandidates
from pallas_kernels.select.weights import as_weight
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, I32, U64, Value, Var
from pallas_kernels.spec.options import Options

_FEW = 20


def for_each_top(row: Row, count: int, visit: Callable[[Value, Value], None], at_most: Value | None = None) -> None:
    """Calls `visit(place, key)` in one thread for each of the first `count` tokens, -inf ones included.

    `at_most` lowers the count. They are sorted a chunk at a time. A chunk that others follow must end exactly,
    since it is their ceiling.
    """
    if count <= _FEW:
        row = row.with_depth(1)  # Few groups are opened, and less code compiles sooner.
    team = row.team
    candidates = TopCandidates(row)
    one_chunk = count <= SMALL_K
    ceiling = Var(ranking.NOTHING, U64)
    everything = sl.constant(ranking.EVERYTHING, U64)
    wanted = count if at_most is None else sl.minimum(at_most, count)
    for first in sl.loop(0, wanted, SMALL_K):
        k = sl.minimum(first + SMALL_K, wanted)
        floor = Var(estimate_floor(row, everything, k) if one_chunk else everything)
        selects, fits = Var(not one_chunk, BOOL), Var(False, BOOL)
        slack = sl.constant(CANDIDATES - count if one_chunk else 0, I32)
        for _ in sl.repeat_while(lambda: ~fits):  # noqa: B023
            with sl.when(selects):
                floor.set(select(row, floor.get(), k.astype(U64), sl.constant(False, BOOL), slack))
            fits.set(candidates.gather(floor.get(), None if one_chunk else ceiling.get()))
            selects.set(True)
        with sl.when((team.rank == 0) & (first + team.thread < k)):
            visit(first + team.thread, candidates.keys.load(team.thread))
        ceiling.set(floor)


def write_logprobs(
    row: Row, token: Value, kept: Value, options: Options, place: tuple[Value, Value], is_bad: Value | None = None
) -> None:
    """`row` is the one that the mode speaks of, and `kept` the floor below which its values are -inf.

    A row that `is_bad` has NaN for all of them.
    """
    team, results, scale = row.team, row.team.results, row.weights.scale
    ids = results.logprob_ids.at(*place)
    values = results.logprob_values.at(*place)
    normalises = options.logprobs_mode.endswith("logprobs")

    drawn = row.ranking.key(row.level_at(token)(), token)
    is_kept = drawn >= kept
    at_least_drawn = sl.maximum(kept, ranking.floor_at(ranking.value_of(drawn)))
    ranked = sl.where(is_kept, at_least_drawn, ranking.NOTHING)
    needs_no_mass = row.weighed(kept) if normalises else sl.constant(True, BOOL)
    if row.rivals:  # Only a row that no filter touches has them.
        rank, mass = row.rivals.total(team), row.total
    else:
        rank, _, mass = row.measure(kept, ranked, needs_no_mass)
    log_total = sl.where(row.top < math.inf, sl.log(as_weight(mass)), 0)

    def value(key: Value) -> Value:
        x = ranking.value_of(key)
        result = sl.where(x == row.top, 0, (x - row.top) * scale) - log_total if normalises else x * scale
        result = sl.where(key >= kept, result, -math.inf)
        return result if is_bad is None else sl.where(is_bad, math.nan, result)

    def write(index: Value, key: Value) -> None:
        ids.store(index + 1, row.ranking.token(key))
        values.store(index + 1, value(key))

    with sl.when(team.leader):
        write(sl.constant(-1, I32), drawn)
        results.ranks.at(*place).store(0, sl.where(drawn >= kept, rank, options.vocab))
    if options.lists_by_sorting:
        keys, unsorted = (array.at(*place) for array in (results.sort_keys, results.unsorted_values))
        for tile in own_tiles(team):
            for start, run in zip(tile.starts, row.source.read_tile(tile), strict=True):
                of_run = row.keys(start, list(map(sl.without_nan, run)))
                rising = [~ranking.level_of(key) >> (32 - 8 * keys.dtype.itemsize) for key in of_run]
                keys.store_run(start, rising, stop=team.layout.width)
                unsorted.store_run(start, list(map(value, of_run)), stop=team.layout.width)
    elif options.num_logprobs:
        for_each_top(row, options.num_logprobs, write)
