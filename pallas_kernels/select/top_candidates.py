"""A row's first few tokens by rank, gathered and sorted in every block."""

from __future__ import annotations

import itertools

from pallas_kernels.block.layout import CANDIDATES, SMALL_K
from pallas_kernels.block.reductions import warp_sum
from pallas_kernels.select import ranking
from pallas_kernels.select.row import Row
from pallas_kernels.select.weights import as_mass, nucleus_target
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import I32, U32, Value, Var

_SHARERS = 4  # Lanes that rank one candidate.


class TopCandidates:
    """The sorted keys of the tokens between two floors."""

    def __init__(self, row: Row) -> None:
        self.row, self.team, self.keys = row, row.team, row.team.shared["sorted"]
        self.count = Var(0, I32)

    def gather(self, floor: Value, ceiling: Value | None = None) -> Value:
        """Collects the tokens of `floor` but not of `ceiling`, and returns whether they were few enough to sort."""
        team, shared = self.team, self.team.shared
        clustered = team.layout.clustered
        found = shared["found" if clustered else "candidates"]
        shared["counters"].store(1, 0, where=team.thread == 0)
        team.fill(shared["candidates"], 0, 0, CANDIDATES)
        if team.layout.resident:  # Any other sweep starts with a barrier.
            sl.sync()

        def visit(keys: list[Value], _: list[Value]) -> None:
            wanted = [key >= floor if ceiling is None else (key >= floor) & (key < ceiling) for key in keys]
            count = sl.count(wanted, I32)
            with sl.when(count > 0):
                place = shared["counters"].atomic("add", 1, count)
                for key, hit in zip(keys, wanted, strict=True):
                    found.store(place, key, where=hit & (place < CANDIDATES))
                    place = place + hit.astype(I32)

        self.row.sweep(floor, visit)
        team.sync()
        if clustered:
            self._merge_blocks()
        else:
            self.count.set(shared["counters"].load(1))
        fits = self.count <= CANDIDATES
        with sl.when(fits):
            self._sort()
        sl.sync()
        return fits

    def _merge_blocks(self) -> None:
        """Every block copies what each block found, a warp to a peer."""
        team, shared, layout = self.team, self.team.shared, self.team.layout
        counts = shared["counters"].load(1, peer=team.lane, where=team.lane < layout.blocks).view(U32)
        self.count.set(warp_sum(counts).view(I32))
        for peer in sl.loop(team.warp, sl.where(self.count <= CANDIDATES, layout.blocks, 0, I32), layout.warps):
            first = warp_sum(sl.where(team.lane < peer, counts, 0)).view(I32)
            for i in sl.loop(team.lane, sl.shuffle(counts, peer).view(I32), 32):
                shared["candidates"].store(first + i, shared["found"].load(i, peer=peer))
        team.sync()

    def _sort(self) -> None:
        """Keys are distinct, so a candidate's place is the number of greater ones. That needs no barrier."""
        team, candidates, count = self.team, self.team.shared["candidates"], self.count.get()
        for first in sl.loop(team.warp * (32 // _SHARERS), count, team.layout.threads // _SHARERS):
            index = first + team.lane // _SHARERS
            key, greater = candidates.load(index), Var(0, I32)
            for base in sl.loop(team.lane % _SHARERS * 2, count, 8 * _SHARERS):  # Zeros follow the last candidate.
                pairs = [candidates.load_run(base + i, 2) for i in range(0, 8 * _SHARERS, 2 * _SHARERS)]
                greater.set(greater + sl.count((other > key for pair in pairs for other in pair), I32))
            place = greater + sl.shuffle_xor(greater, 1)
            place = place + sl.shuffle_xor(place, 2)
            self.keys.store(place, key, where=(index < count) & (team.lane % _SHARERS == 0))

    def nucleus(
        self, count: Value, p: Value, whole: Value | int = 0, floor: Value | None = None
    ) -> tuple[Value, Value]:
        """How many of the first `count` tokens top-p keeps, and their mass. Each warp works it out for itself.

        `p` is a share of `whole` or, if that is 0, of their own mass. Tokens below `floor` weigh, but are dropped.
        """
        share = SMALL_K // 32
        places = [self.team.lane * share + i for i in range(share)]
        weights = [self.row.weights.of(ranking.value_of(self.keys.load(i, where=i < count))) for i in places]
        masses = [as_mass(sl.where(i < count, weight, 0)) for i, weight in zip(places, weights, strict=True)]

        running = list(itertools.accumulate(masses))
        through_lane = self.team.warp_prefix(running[-1])
        own = sl.shuffle(through_lane, 31)
        has_top_p = p < 1
        total = sl.where(whole == 0, own, whole) if isinstance(whole, Value) else own
        target = sl.where(has_top_p, nucleus_target(p, total), 2**64 - 1)
        befores = [through_lane - running[-1] + through - mass for through, mass in zip(running, masses, strict=True)]
        stays = [(i < count) & (before < target) for i, before in zip(places, befores, strict=True)]
        if floor is not None:
            stays = [keep & (self.keys.load(i, where=keep) >= floor) for i, keep in zip(places, stays, strict=True)]

        kept = sl.warp_reduce("add", sl.count(stays))
        kept_mass = sl.total([sl.where(keep, mass, 0) for keep, mass in zip(stays, masses, strict=True)])
        return kept.view(I32), warp_sum(kept_mass)
