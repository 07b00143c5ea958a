"""A settled kept set, as its first ids by rank and its size."""

from __future__ import annotations

from pallas_kernels.select.logprobs import for_each_top
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, I32, Value, Var


def write_kept_ids(truncation: Truncation, most: int, request: Value, draft_index: Value) -> None:
    row, team = truncation.row, truncation.row.team
    ids, count = team.results.kept_ids.at(request, draft_index), Var(truncation.num_short.get())

    def write(place: Value, key: Value) -> None:
        ids.store(place, row.ranking.token(key))

    with sl.when(truncation.short & (team.rank == 0)):  # The set is sorted already.
        for place in team.share_of(sl.minimum(count, most)):
            write(place, truncation.candidates.keys.load(place))
    with sl.when(~truncation.short):
        floor = truncation.floor.get()
        count.set(row.measure(floor, floor, sl.constant(True, BOOL))[0])
        for_each_top(row, most, write, at_most=count.get())
    with sl.when(team.rank == 0):
        for place in team.share_of(most, first=count.get()):
            ids.store(place, sl.constant(-1, I32))
    team.results.kept_count.at(request, draft_index).store(0, count.get(), where=team.leader)
