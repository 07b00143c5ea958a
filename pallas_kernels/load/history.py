"""The penalties of a history, as it stands after some of a round's drafts."""

from __future__ import annotations

import operator
from collections.abc import Callable

from pallas_kernels.block.layout import Layout
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import first_token, local_group
from pallas_kernels.load.additions import Additions, bit_of, bits_at, token_at
from pallas_kernels.load.paths import draft_on_path, path_length
from pallas_kernels.load.request import Penalties
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import F32, I32, U32, Value, Var
from pallas_kernels.simt.memory import Array, ArraySpec, Pointer
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.operands import Operands


def _power(base: Value, count: Value) -> Value:
    """By squaring, which is exact wherever the power is."""
    power, square, remaining = Var(1, F32), Var(base), Var(count.astype(I32))
    for _ in sl.repeat_while(lambda: remaining > 0):
        power.set(sl.where(remaining & 1 == 1, power * square, power))
        square.set(square * square)
        remaining.set(remaining >> 1)
    return power.get()


class History:
    """A bit in `seen` for each token met so far, and the `changes` that drafts make to the stored counts.

    Tokens that the packed mask `allowed` bans may go without their penalties, which saves reading their counts.
    """

    def __init__(
        self, team: Team, request: Value, draft_index: Value, vocab: int, penalties: Penalties, allowed: Pointer | None
    ) -> None:
        operands = team.operands
        assert operands.counts is not None
        self.team, self.vocab, self.penalties = team, vocab, penalties
        self._request = request
        self._num_drafts = path_length(operands, request, draft_index)
        self.counts, self.seen = operands.counts.at(request), team.shared["seen"]
        self._load_seen(operands.seen and operands.seen.at(request), allowed)
        self._inverse = 1 / penalties.repetition
        self.changes = Additions(team, "changes") if operands.shape[1] > 1 else None
        if operands.recent and not self.changes:  # Making `changes` ends with a barrier too.
            sl.sync()
        oldest_draft = self._read_window(operands.recent) if operands.recent else 0
        if self.changes:
            for i in team.share_of(self._num_drafts, oldest_draft):
                token, live = token_at(*draft_on_path(operands, request, draft_index, self._num_drafts, i), vocab)
                self._mark(token, live)
                self.changes.insert(2 * i, token, sl.constant(1, F32), live)

    @staticmethod
    def memory(layout: Layout, operands: Operands[ArraySpec]) -> dict[str, Allocation]:
        drafts = operands.shape[1] - 1
        changes = Additions.memory(layout.groups, "changes", 2 * drafts) if drafts else {}
        return {"seen": Allocation(layout.groups, U32), **changes}

    def _mark(self, token: Value, live: Value) -> None:
        group, is_own = local_group(self.team, token)
        self.seen.atomic("or", group, bit_of(token), where=live & is_own)

    def _load_seen(self, stored: Pointer | None, allowed: Pointer | None) -> None:
        """All the loads start before the first store, so that they wait for memory once."""
        team, layout = self.team, self.team.layout

        def word_of(group: Value) -> Value | int:
            if stored is None:
                return 0
            first = first_token(team, group)
            rows = [stored] if allowed is None else [stored, allowed]
            words = [row.load(first // GROUP, where=first < self.vocab).view(U32) for row in rows]
            return sl.tree(operator.and_, words)

        groups = [team.thread + first for first in range(0, layout.groups, layout.threads)]
        for group, word in zip(groups, [*map(word_of, groups)], strict=True):
            self.seen.store(group, word, where=group < layout.groups)

    def _read_window(self, array: Array) -> Value:
        """Each draft pushes the oldest token out of the window. Returns the first draft that is still inside it."""
        team, recent, window = self.team, array.at(self._request), array.shape[1]
        oldest_draft = sl.maximum(self._num_drafts - window, 0)
        for i in team.share_of(window, self._num_drafts):
            self._mark(*token_at(recent, i, self.vocab))
        if self.changes:
            first_output = window - team.operands.num_output.item(self._request)
            for i in team.share_of(sl.minimum(self._num_drafts, window)):
                token, live = token_at(recent, i, self.vocab)
                self.changes.insert(2 * i + 1, token, sl.constant(-1, F32), live & (i >= first_output))
        return oldest_draft

    def read(self, start: Value, group: Value, count: int) -> Callable[[list[Value]], list[Value]]:
        """Starts loading the counts of `count` tokens, if any of them was seen. The result penalises their values."""
        word = self.seen.load(group)
        any_seen = (word >> (start % GROUP).view(U32)) & (1 << count) - 1 != 0
        stored = self.counts.load_run(start, count, stop=self.vocab, where=any_seen)

        def apply(values: list[Value]) -> list[Value]:
            counts = [n.astype(F32) for n in stored]
            if self.changes:
                counts = self.changes.add_to(start, group, counts)
            return [self._penalise(*token) for token in zip(values, bits_at(word, start, count), counts, strict=True)]

        return apply

    def _penalise(self, x: Value, seen: Value, count: Value) -> Value:
        (repetition, frequency, presence, compound), inverse = self.penalties, self._inverse
        if compound is not None:
            repetition = sl.minimum(sl.maximum(repetition * _power(compound, count), sl.TINY), sl.LARGEST)
            inverse = 1 / repetition
        # One Newton step rounds the quotient as a division would. The maximum keeps +inf from becoming NaN.
        rough = x * inverse
        remainder = sl.maximum(sl.fma(rough, -repetition, x), -sl.LARGEST)
        quotient = sl.fma(remainder, inverse, rough)
        repeated = sl.where(x > 0, quotient, x * repetition)
        penalised = repeated - count * frequency - sl.where(count > 0, presence, 0)
        return sl.where(seen, penalised, x)
