"""Changes to single tokens: a sparse bias, and the penalties of a history."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pallas_kernels.block.layout import Layout
from pallas_kernels.block.team import Team
from pallas_kernels.load.additions import LONG_LIST, Additions, token_at
from pallas_kernels.load.history import History
from pallas_kernels.load.request import Penalties
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import U32, Value
from pallas_kernels.simt.memory import Array, ArraySpec, Pointer
from pallas_kernels.spec.operands import Operands

MAX_SPARSE_BIAS = 4096


def _read_bias(team: Team, ids: Array, request: Value, vocab: int) -> Additions:
    def read(i: Value) -> tuple[Value, Value]:
        token, live = token_at(ids.at(request), i, vocab)
        return sl.where(live, token, -1), team.operands.bias_values.at(request).load(i)

    bias, count = Additions(team, "bias"), ids.shape[1]
    for i in team.share_of(count):
        token, amount = read(i)
        bias.insert(i, token, amount, token >= 0)
    if count > LONG_LIST:
        bias.merge_repeats(count, read)
    return bias


class Adjustments:
    """Whichever of the two the call has. Making one is a block-wide step."""

    def __init__(
        self,
        team: Team,
        request: Value,
        draft_index: Value,
        vocab: int,
        penalties: Penalties | None,
        allowed: Pointer | None,
    ) -> None:
        counts, bias_ids = team.operands.counts, team.operands.bias_ids
        self._history = History(team, request, draft_index, vocab, penalties, allowed) if counts and penalties else None
        self._bias = _read_bias(team, bias_ids, request, vocab) if bias_ids else None
        sl.sync()

    @staticmethod
    def wanted(operands: Operands[Any]) -> bool:
        return operands.counts is not None or operands.bias_ids is not None

    @staticmethod
    def memory(layout: Layout, operands: Operands[ArraySpec]) -> dict[str, Allocation]:
        entries = operands.bias_ids.shape[1] if operands.bias_ids else 0
        bias = Additions.memory(layout.groups, "bias", entries) if operands.bias_ids else {}
        bias |= Additions.merging_memory(layout, entries) if entries > LONG_LIST else {}
        return bias | (History.memory(layout, operands) if operands.counts else {})

    def touched(self, group: Value) -> Value:
        """A bit for each token of `group` that may change."""
        word = self._history.seen.load(group) if self._history else sl.constant(0, U32)
        return word | self._bias.listed(group) if self._bias else word

    def read(self, start: Value, group: Value, count: int) -> Callable[[list[Value]], list[Value]]:
        """Starts loading what `count` tokens of `group` need. The result adjusts their values."""
        penalise = self._history and self._history.read(start, group, count)

        def apply(values: list[Value]) -> list[Value]:
            values = self._bias.add_to(start, group, values) if self._bias else values
            return penalise(values) if penalise else values

        return apply
