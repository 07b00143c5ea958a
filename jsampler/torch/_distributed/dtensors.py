"""Logits in a `DTensor`: this rank's part of a call, and the whole results from those of the parts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jsampler._call.description import Call
from pallas_kernels.spec import noise
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Axis

_ONE_VALUE = (), (Axis.ROWS,)  # The axes of an operand that has one value for each row.


def is_split(x: Any) -> bool:
    return hasattr(x, "placements") and not all(placement.is_replicate() for placement in x.placements)


def _row_seeds(inputs: Operands[Any], batch: tuple[int, ...], device: torch.device) -> Tensor:
    """The seeds that the rows of the whole batch derive from its one."""
    high, low = np.divmod(np.array([int(inputs.named["key"])], np.int64).view(np.uint64), np.uint64(2**32))
    high, low = noise.row_key((high.astype(np.uint32), low.astype(np.uint32)), np.arange(math.prod(batch)))
    seeds = (high.astype(np.uint64) << np.uint64(32) | low).view(np.int64)
    return torch.as_tensor(seeds.reshape(batch), device=device)


class Layout:
    """How logits lie on a mesh. PyTorch cuts an axis into equal parts, of which the last may be short or empty.

    Attributes:
      groups: those of the mesh's dimensions that split anything.
      vocab_group: the one that splits the vocabulary, if any does.
    """

    def __init__(self, logits: Any) -> None:
        self._logits, self._mesh, last = logits, logits.device_mesh, logits.ndim - 1
        split = {dim: placement for dim, placement in enumerate(logits.placements) if not placement.is_replicate()}
        if any(type(placement).__name__ != "Shard" for placement in split.values()):
            raise TypeError(f"logits is a DTensor placed as {logits.placements}: redistribute it to Shard or Replicate")
        vocab_dims = [dim for dim, placement in split.items() if placement.dim % logits.ndim == last]
        if len(vocab_dims) > 1:
            raise TypeError(f"logits is a DTensor placed as {logits.placements}: only one may split its last axis")
        self._batch_axes = {
            dim: placement.dim % logits.ndim for dim, placement in split.items() if dim not in vocab_dims
        }
        self.groups = [self._mesh.get_group(dim) for dim in split]
        self.vocab_group = self._mesh.get_group(vocab_dims[0]) if vocab_dims else None

    def _own_rows(self, x: Tensor) -> Tensor:
        """This rank's rows of `x`, whose first axes are those of the whole batch."""
        for dim, axis in self._batch_axes.items():
            size = -(-x.shape[axis] // self._mesh.size(dim))
            first = size * self._mesh.get_local_rank(dim)
            x = x[(slice(None),) * axis + (slice(first, first + size),)]
        return x

    def part_of(self, call: Call, inputs: Operands[Any]) -> Operands[Any]:
        """This rank's part of the whole `call`. Its share of the vocabulary is padded to the length of the others."""
        local, batch = self._logits.to_local(), call.batch
        share = -(-self._logits.shape[-1] // (self.vocab_group.size() if self.vocab_group else 1))
        if local.shape[-1] < share:
            local = torch.nn.functional.pad(local, (0, share - local.shape[-1]))
        part = {**inputs.named, "logits": local}
        if not self._batch_axes:
            return Operands.of(part)
        for entry, view in call.views.items():
            x = part[view.source]
            if entry is not Operands.logits and view.batch is not None and isinstance(x, Tensor) and x.ndim:
                has_last_axis = x.ndim > len(batch) if entry is Operands.tokens else entry.axes not in _ONE_VALUE
                last = x.shape[-1:] if has_last_axis else ()
                part[view.source] = self._own_rows(x.reshape(*view.batch, *last).expand(*batch, *last))
        if call.views.key is not None:
            if inputs.slots is not None:
                raise ValueError("with slots, logits that are split by rows need a seed for each slot")
            part["key"] = self._own_rows(_row_seeds(inputs, batch, local.device))
        return Operands.of(part)

    def whole(self, call: Call, results: Results[Tensor]) -> Results[Tensor]:
        """The results of `call`, from every rank's rows. Bits lose the words that only padding filled."""
        specs = [(entry.name, spec) for entry, spec in call.results.items() if results.has(entry)]
        return Results.of(
            {name: self._gathered(results.named[name], (*call.batch, *spec.shape)) for name, spec in specs}
        )

    def _gathered(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        x = x[..., : shape[-1]] if x.ndim == self._logits.ndim else x
        if not self._batch_axes:
            return x
        axes = map(self._batch_axes.get, range(self._mesh.ndim))
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        like = torch.empty(shape, device="meta")
        return DTensor.from_local(
            x.contiguous(), self._mesh, placements, shape=like.shape, stride=like.stride()
        ).full_tensor()
