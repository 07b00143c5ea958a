"""A split vocabulary: the one collective that its shards use, and each shard's view of the operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jsampler._arrays import bits
from jsampler.xla import packing, race
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.record import Axis, Entry, Kind


class Processes(NamedTuple):
    """Takes the place of a mesh axis where each shard has a program of its own, and the host connects them."""

    rank: int
    size: int
    all_gather: Callable[[np.ndarray], np.ndarray]  # From this rank's int32 `[n]` to `[size, n]`.


@dataclasses.dataclass(frozen=True)
class Split:
    """`axes` are those of a mesh, or one `Processes`."""

    axes: tuple[Any, ...] = ()

    @property
    def processes(self) -> Processes | None:
        return self.axes[0] if self.axes and isinstance(self.axes[0], Processes) else None

    @property
    def count(self) -> int:
        return self.processes.size if self.processes else math.prod(map(jax.lax.axis_size, self.axes))

    def first_id(self, width: int) -> jax.Array | None:
        if self.processes:
            return jnp.int32(self.processes.rank * width)
        return jax.lax.axis_index(self.axes) * width if self.axes else None

    def gather(self, tree: Any) -> Any:
        """Every shard's `tree`, stacked on a new first axis, in one collective."""
        if not self.axes:
            return jax.tree.map(lambda x: x[None], tree)
        if self.processes:  # Every rank must make its collectives in one order, which XLA might otherwise choose.
            words = packing.pack(tree)
            stacked = jax.ShapeDtypeStruct((self.count, *words.shape), words.dtype)
            return packing.unpack(io_callback(self.processes.all_gather, stacked, words, ordered=True), tree)
        # Only `shard_map` tracks what varies, and it must learn that the result does not.
        to = "invarying" if self.axes[0] in jax.sharding.get_abstract_mesh().manual_axes else "varying"
        return packing.unpack(jax.lax.all_gather(packing.pack(tree), self.axes, to=to), tree)

    def total(self, tree: Any) -> Any:
        """The sum over the shards, always added in the same order. For bools it is `any`."""
        return jax.tree.map(lambda x: x.any(0) if x.dtype == bool else x.sum(0, x.dtype), self.gather(tree))

    def best(self, winners: tuple[jax.Array, jax.Array]) -> jax.Array:
        """The token that wins among every shard's (score, token)."""
        scores, tokens = self.gather(winners)
        return race.winner(scores, tokens, axis=0)[1]

    def whole_bits(self, flags: jax.Array) -> jax.Array:
        """Every shard's `flags` as one row of bits."""
        if not self.axes:
            return bits.pack(flags)
        parts = bits.unpack(self.gather(bits.pack(flags)), flags.shape[-1])
        return bits.pack(jnp.concatenate(list(parts), -1))

    def localise(self, operands: Operands[jax.Array], vocab: int) -> Operands[jax.Array]:
        """The operands as if this shard were the whole vocabulary. If there is padding, `real` marks what is not."""
        width = operands.main.shape[-1]
        first, whole = self.first_id(width), width * self.count

        def local(entry: Entry, x: jax.Array) -> jax.Array:
            if entry.kind is Kind.IDS:
                ids = bits.valid_ids(x, vocab)
                return ids if first is None else bits.valid_ids(jnp.where(ids < 0, -1, ids - first), width)
            if entry.last_axis(x.dtype) is Axis.WORDS and first is not None:
                return _slice_bits(x, first, width, whole)
            if entry.is_by_token(x.dtype) and x.shape[-1] != width:
                x = bits.pad_to(x, whole)
                return x if first is None else jax.lax.dynamic_slice_in_dim(x, first, width, -1)
            return x

        ids = jnp.arange(width, dtype=jnp.int32) + (0 if first is None else first)
        return operands.map(local).replace(
            first_id=None if first is None else first[None], real=(ids < vocab)[None, None] if vocab < whole else None
        )


def _slice_bits(words: jax.Array, first: jax.Array, size: int, whole: int) -> jax.Array:
    """Bits `first` to `first + size` of a packed row, which need not start on a word."""
    count, shift = -(-size // 32), (first % 32).astype(jnp.uint32)
    padded = bits.pad_to(words.astype(jnp.uint32), -(-whole // 32) + 2)
    window = jax.lax.dynamic_slice_in_dim(padded, first // 32, count + 1, -1)
    return ((window[..., :-1] >> shift) | (window[..., 1:] << 1 << (31 - shift))).astype(jnp.int32)
