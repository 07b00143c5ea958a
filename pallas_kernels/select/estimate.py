"""A floor with just over k tokens above it, from the threads' best tokens alone. No group is opened."""

from __future__ import annotations

import itertools

from pallas_kernels.block.reductions import Max
from pallas_kernels.block.team import Team
from pallas_kernels.select import ranking
from pallas_kernels.select.row import Row
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, U64, Value, Var

_SURPLUS = 40  # Ranking this many tokens beyond k is quicker than a round of bisection.
_ROUNDS_BY_VALUE = 10

# A token's bin is the leading bits of its distance below the top, plus 2: 32 bins an octave, the first 1/16 wide.
_BINS, _SHIFT, _FIRST = 256, 18, 0x40000000


def _bin_of(distance: Value) -> Value:
    leading_bits = ((distance + 2).view(U32) - _FIRST) >> _SHIFT
    return sl.minimum(leading_bits, _BINS - 1).view(I32)


def _distance_to(bin_index: Value) -> Value:
    return ((bin_index << _SHIFT) + _FIRST).view(F32) - 2


def _crossing(team: Team, index: Value, live: Value, k: Value) -> tuple[Value, Value]:
    """The bin by which k threads are counted, or `_BINS` if there are fewer, and the count through it."""
    tally, share = team.shared["histogram"], _BINS // 32
    team.fill(tally, 0, 0, team.layout.threads * (_BINS // team.layout.threads + 1))  # A bin more, in whole rounds.
    sl.sync()
    tally.increment(sl.where(live, index, _BINS))
    sl.sync()

    # Each warp scans all the bins for itself, a few to a lane.
    running = list(itertools.accumulate(count.view(I32) for count in tally.load_run(team.lane * share, share)))
    before_lane = team.warp_prefix(running[-1]) - running[-1]
    running = [before_lane + total for total in running]
    crossing = sl.warp_reduce("add", sl.count(total < k for total in running)).view(I32)
    first_enough = sl.tree(sl.minimum, [sl.where(total < k, running[-1], total) for total in running])
    return crossing, sl.shuffle(first_enough, sl.minimum(crossing // share, 31))


def _bisect(team: Team, best: Value, in_bin: Value, k: Value, through: Value) -> Value:
    """A floor inside an overfull bin. Halving the range of logits is quickest, and halving that of keys splits ties."""
    # The least key is the complement of the greatest complement.
    extremes = [Max(*sl.split(sl.where(in_bin, key, 0))[::-1]) for key in (best, ~best)]
    words = team.reduce(*extremes, whole=False)
    high = Var(sl.join([words[1], words[0]], U64))
    low = Var(~sl.join([words[3], words[2]], U64))
    rounds, count = Var(0, I32), Var(through)
    for _ in sl.repeat_while(lambda: (count > k + _SURPLUS) & (low < high)):
        by_value = ranking.floor_at((ranking.value_of(low) + ranking.value_of(high)) * 0.5)
        value_splits = (rounds < _ROUNDS_BY_VALUE) & (low < by_value) & (by_value < high)
        pivot = sl.where(value_splits, by_value, high - ((high - low) >> 1))
        reached = sl.sync_count(best >= pivot)
        low.set(sl.where(reached >= k, pivot, low))
        high.set(sl.where(reached >= k, high, pivot - 1))
        count.set(sl.where(reached >= k, reached, count))
        rounds.set(rounds + 1)
    return low.get()


def estimate_floor(row: Row, floor: Value, k: Value) -> Value:
    """Raises `floor` as far as is sure to leave k tokens."""
    team, best = row.team, row.best
    if team.layout.clustered:
        team.sync()
        best = sl.tree(sl.maximum, [row.bests.load(team.thread, peer=peer) for peer in range(team.layout.blocks)])
    index = _bin_of(row.top - ranking.value_of(best))
    crossing, count = _crossing(team, index, best >= floor, k)
    # Rounding never reverses an order, so every value up to that bin is at least its rounded edge.
    edge = row.top - _distance_to(crossing + 1)
    has_edge = crossing < _BINS - 1  # The last bin has no end.
    raised = Var(sl.where(has_edge, sl.maximum(floor, ranking.floor_at(edge)), floor))
    with sl.when((count > k + _SURPLUS) | (crossing == _BINS - 1)):
        in_bin = (best >= floor) & (index == crossing)
        raised.set(_bisect(team, best, in_bin, k, count))
    return raised.get()
