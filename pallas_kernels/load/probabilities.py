"""Rows of probabilities, and what is left of a target's once the draft's are taken away."""

from __future__ import annotations

import math
from typing import Self

from pallas_kernels.block.layout import RUN
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Tile
from pallas_kernels.load.additions import Additions, token_at
from pallas_kernels.load.source import Pending, Source, StoredRow, end_at, stored_row
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import BOOL, F32, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Operands

MAX_LISTED = 2048  # Entries in a row of `SparseProbs`.
_LISTS = 1024  # Of its hash table.


class Probabilities(StoredRow):
    """NaN and negative ones count as 0."""

    def _stored(self, start: Value, count: int) -> list[Value]:
        return end_at(self.vocab, start, self.pointer.load_run(start, count, stop=self.vocab), 0)

    def read(self, start: Value, count: int) -> Pending:
        stored = self._stored(start, count)
        return lambda: [sl.maximum(x, 0) for x in stored]

    def started(self) -> Self:
        self.prefetch_first_tiles()
        return self

    def non_finite(self, tile: Tile) -> Value:
        """Whether this lane's part of `tile` holds a NaN or +inf."""
        stored = [x for start in tile.starts for x in self._stored(start, RUN)]
        return ~(sl.tree(sl.maximum_or_nan, stored) < math.inf)


class ListedProbabilities(Source):
    """A row of `SparseProbs`, in a hash table that each block builds for itself. Making one is a block-wide step.

    Attributes:
      non_finite: whether this thread met a NaN or +inf.
    """

    depth = 4

    def __init__(self, team: Team, request: Value, draft_index: Value, vocab: int) -> None:
        operands = team.operands
        assert operands.q_ids is not None
        ids, probs = (stored_row(operands, x, request, draft_index) for x in (operands.q_ids, operands.q_probs))
        count = operands.q_ids.shape[-1]
        entries = [team.thread + first for first in range(0, count, team.layout.threads)]
        places = [sl.minimum(entry, count - 1) for entry in entries]
        loaded = [(*token_at(ids, place, vocab), probs.load(place)) for place in places]  # All in flight at once.
        self._table = Additions(team, "listed", _LISTS)
        self.non_finite = Var(False, BOOL)
        for entry, (token, is_token, probability) in zip(entries, loaded, strict=True):
            self.non_finite.set(self.non_finite | (is_token & ~(probability < math.inf)))
            counts = is_token & (probability > 0) & (entry < count)
            self._table.link(self._list_of(token), entry, token, probability, counts)
        sl.sync()

    @staticmethod
    def memory(operands: Operands[ArraySpec]) -> dict[str, Allocation]:
        return Additions.memory(_LISTS, "listed", operands.q_ids.shape[-1]) if operands.q_ids else {}

    @staticmethod
    def _list_of(token: Value) -> Value:
        """The tokens of a run share one."""
        return (token // RUN) & (_LISTS - 1)

    def read(self, start: Value, count: int) -> Pending:
        return lambda: self._table.add_to(start, self._list_of(start), [sl.constant(0, F32)] * count)


class Residual(Source):
    """max(P - Q, 0), or P once `subtracts` is false. Without `draft`, Q is all on `draft_token`."""

    depth = 2

    def __init__(
        self, target: Source, draft: Source | None, draft_token: Value, subtracts: Value | bool = True
    ) -> None:
        self.target, self.draft, self.draft_token = target, draft, draft_token
        self.subtracts = Var(subtracts, BOOL)

    def anticipate(self, tile: Tile) -> None:
        for source in filter(None, (self.target, self.draft)):
            source.anticipate(tile)

    def read(self, start: Value, count: int) -> Pending:
        target = self.target.read(start, count)
        draft = self.draft and self.draft.read(start, count)

        def finish() -> list[Value]:
            taken = draft() if draft else [(start + i == self.draft_token).astype(F32) for i in range(count)]
            return [sl.maximum(sl.where(self.subtracts, p - q, p), 0) for p, q in zip(target(), taken, strict=True)]

        return finish
