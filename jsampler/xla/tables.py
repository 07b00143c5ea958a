"""An engine's tables, gathered into rows: the entries of its slots, and its flat rows of logits."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler._call.limits import INT32_MAX
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import Options
from pallas_kernels.spec.record import Entry


def _bad_index(operands: Operands[jax.Array], options: Options) -> jax.Array:
    """`[B]`: whether a request has a slot, or a row that it needs, outside its table."""
    bad = jnp.zeros(1, bool)
    if operands.slots is not None:
        bad |= bits.clipped(operands.slots, INT32_MAX) >= options.num_slots
    for rows, count, bonus in operands.flat_rows():
        needed = jnp.arange(rows.shape[1], dtype=jnp.int32) - bonus < operands.num_drafts[:, None]
        needed = needed.at[:, :bonus].set(True)
        bad |= (needed & ((rows < 0) | (bits.clipped(rows, INT32_MAX) >= count[:, None]))).any(-1)
    return bad


def gathered(operands: Operands[jax.Array], options: Options) -> Operands[jax.Array]:
    """The operands of the same call with no table. A bad index reads the nearest entry, and sets `bad_index`."""
    if not any(map(operands.is_table, Operands.TABLE.values())):
        return operands

    def pick(entry: Entry, x: jax.Array) -> jax.Array:
        if not operands.is_table(entry) or (entry.picked_by == "slots" and entry.broadcasts and len(x) == 1):
            return x
        last = flat[1][0] - 1 if (flat := operands.flat_index(entry)) else len(x) - 1  # Flat rows may be padded.
        return x[jnp.clip(bits.clipped(operands.named[entry.picked_by], INT32_MAX), 0, last)]

    rows = operands.map(pick)
    if rows.slot_keys is not None:
        rows = rows.replace(slot_keys=None, row_keys=rows.slot_keys)
    indices = dict.fromkeys(("slots", "target_rows", "draft_rows", "num_target_rows", "num_draft_rows"))
    return rows.replace(**indices, bad_index=_bad_index(operands, options))
