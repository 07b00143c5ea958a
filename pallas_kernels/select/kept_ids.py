"""A settled kept set, as a list of its first tokens by rank."""

from __future__ import annotations

from collections.abc import Callable

from pallas_kernels.select import ranking
from pallas_kernels.select.logprobs import for_each_top
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, Value, Var


def _list(
    truncation: Truncation, most: int, write: Callable[[Value, Value], None], pad: Callable[[Value], None]
) -> Value:
    """Calls `write(place, key)` for the first `most` tokens, and `pad(place)` after them. Returns the set's size."""
    row, team = truncation.row, truncation.row.team
    count = Var(truncation.num_short.get())
    with sl.when(truncation.short & (team.rank == 0)):  # The set is sorted already.
        for place in team.share_of(sl.minimum(count, most)):
            write(place, truncation.candidates.keys.load(place))
    with sl.when(~truncation.short):
        floor = truncation.floor.get()
        count.set(row.measure(floor, floor, sl.constant(True, BOOL))[0])
        for_each_top(row, most, write, at_most=count.get())
    with sl.when(team.rank == 0):
        for place in team.share_of(most, first=count.get()):
            pad(place)
    return count.get()


def write_kept_ids(truncation: Truncation, most: int, request: Value, draft_index: Value) -> None:
    row, team = truncation.row, truncation.row.team
    ids = team.results.kept_ids.at(request, draft_index)
    count = _list(
        truncation,
        most,
        write=lambda place, key: ids.store(place, row.ranking.token(key)),
        pad=lambda place: ids.store(place, sl.constant(-1, I32)),
    )
    team.results.kept_count.at(request, draft_index).store(0, count, where=team.leader)


def write_sparse_probs(truncation: Truncation, most: int, request: Value, draft_index: Value) -> None:
    """An empty row gives token 0, so that is where its probability lies."""
    row, results = truncation.row, truncation.row.team.results
    ids, probs = results.q_ids.at(request, draft_index), results.q_probs.at(request, draft_index)
    inverse_mass = truncation.inverse_mass()

    def write(place: Value, key: Value) -> None:
        ids.store(place, row.ranking.token(key))
        probs.store(place, row.weights.of(ranking.value_of(key)) * inverse_mass)

    def pad(place: Value) -> None:
        ids.store(place, sl.where(place == 0, 0, -1, I32))
        probs.store(place, (place == 0).astype(F32))

    _list(truncation, most, write, pad)
