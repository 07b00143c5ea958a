"""The soft cap of bfloat16 logits as a table in shared memory, for a scan that must cap every one of them."""

from __future__ import annotations

import math

import jax.numpy as jnp

from pallas_kernels.block.layout import FULL_HEIGHT, Layout
from pallas_kernels.block.planning import Memory, Plan
from pallas_kernels.block.team import Team
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import F32, I32, Value
from pallas_kernels.spec.soft_cap import LINEAR_BELOW, LOWEST_BFLOAT16, SoftCap

_OCTAVE = 128  # The bfloat16 values between two powers of 2.
_ENTRIES = 16 * _OCTAVE  # They reach from `LINEAR_BELOW` times the cap to past `FLAT_ABOVE` times it.


def _place(size: Value) -> Value:
    """Among the bfloat16 values from 0 up."""
    return size.view(I32) >> 16


class CapTable(SoftCap):
    """Gives the bits of `SoftCap` for a third of its instructions. Making one is a block-wide step."""

    @staticmethod
    def memory(plan: Plan, layout: Layout) -> Memory:
        operands, options = plan.operands, plan.options
        can_look_up = operands.soft_cap is not None and operands.logits.dtype == jnp.bfloat16
        pays = layout.height == FULL_HEIGHT and (options.reports("raw") or options.reports("scaled"))
        return {"caps": Allocation(_ENTRIES, F32)} if can_look_up and pays else {}

    def __init__(self, team: Team, cap: Value) -> None:
        super().__init__(sl, cap)
        self._table = team.shared["caps"]
        self._first = _place(self.half) + int(math.log2(2 * LINEAR_BELOW)) * _OCTAVE - 1
        for entry in team.share_of(_ENTRIES):
            self._table.store(entry, super().limit(((self._first + entry) << 16).view(F32)))
        sl.sync()

    def with_bans(self, x: Value) -> Value:
        """No bfloat16 equals float16's lowest value."""
        return sl.where(x <= sl.where(self.applies, LOWEST_BFLOAT16, -math.inf, F32), -math.inf, x)

    def limit(self, size: Value) -> Value:
        return self._table.load(sl.minimum(sl.maximum(_place(size) - self._first, 0), _ENTRIES - 1))
