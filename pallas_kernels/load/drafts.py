"""A request's drafts, and the distributions Q that they were drawn from."""

from __future__ import annotations

import math

from pallas_kernels.block.team import Team
from pallas_kernels.load.probabilities import ListedProbabilities, Probabilities
from pallas_kernels.load.source import Pending, Source, StoredLogits, stored_row
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, LOG2_E, Value, Var
from pallas_kernels.simt.memory import Array, Pointer
from pallas_kernels.spec.operands import Operands


def num_drafts(operands: Operands[Array], request: Value) -> Value:
    return sl.clamped(operands.num_drafts.item(request), 0, operands.shape[1] - 1)


def draft_token(operands: Operands[Array], request: Value, draft_index: Value, vocab: int) -> Value:
    """-1 if there is no such draft, or its id is outside the vocabulary."""
    if operands.draft_tokens is None:
        return sl.constant(-1, I32)
    stored = operands.draft_tokens.at(request).load(draft_index, where=draft_index < operands.draft_tokens.shape[1])
    token = sl.clamped(stored, -1, vocab)
    is_real = (draft_index < num_drafts(operands, request)) & (token < vocab)
    return sl.where(is_real, token, -1)


def is_stop(operands: Operands[Array], request: Value, token: Value) -> Value:
    found = Var(False, BOOL)
    if (stop_ids := operands.stop_ids) is not None:
        for i in sl.loop(0, stop_ids.shape[1]):
            stop = stop_ids.at(request).load(i)
            found.set(found | ((stop == token.astype(stop.dtype)) & (token >= 0)))
    return found.get()


class DraftSoftmax(StoredLogits):
    """Q from the drafter's logits, with the `draft_softmax` words that an earlier launch left for them.

    Where there is no softmax, at temperature 0 or with no finite top, Q is all on the draft.
    """

    def __init__(self, team: Team, pointer: Pointer, vocab: int, request: Value, draft_index: Value) -> None:
        super().__init__(team, pointer, vocab)
        words = team.results.draft_softmax.at(request, draft_index).load_run(0, 4)
        self._top, self._scale, self._inverse_mass, self.non_finite = words
        self._draft = draft_token(team.operands, request, draft_index, vocab)

    def read(self, start: Value, count: int) -> Pending:
        pending = super().read(start, count)

        def probability(token: Value, x: Value) -> Value:
            weight = sl.where(x > -math.inf, sl.fast_exp2((x - self._top) * self._scale * LOG2_E), 0)
            return sl.where(self._inverse_mass > 0, weight * self._inverse_mass, (token == self._draft).astype(F32))

        return lambda: [probability(start + i, x) for i, x in enumerate(pending())]


def draft_row(team: Team, request: Value, draft_index: Value, vocab: int) -> Source | None:
    """Q, if it was given. A request's last row has no draft, and gets the Q before it."""
    operands = team.operands
    if (rows := operands.q) is None:
        return None
    draft_index = sl.minimum(draft_index, operands.shape[1] - 2)
    if operands.q_ids:
        return ListedProbabilities(team, request, draft_index, vocab)
    pointer = stored_row(operands, rows, request, draft_index)
    if operands.draft_logits:
        return DraftSoftmax(team, pointer, vocab, request, draft_index)
    return Probabilities(team, pointer, vocab)
