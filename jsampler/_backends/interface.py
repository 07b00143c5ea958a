"""What a back end provides. XLA, Mosaic and the interpreter run JAX arrays; NVRTC and DLPack run tensors."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp

from jsampler._call.description import Call, Shape, Spec
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Entry

A = TypeVar("A")
Runner = Callable[[Operands[A]], Results[A]]


class Backend(abc.ABC, Generic[A]):
    """One way to run a call on arrays of type A. It is hashable, and must read every operand of the call."""

    name: str  # The `implementation` that asks for it.

    def obstacle(self, call: Call) -> str | None:
        """Why it cannot serve `call`, if it cannot."""
        return None

    @abc.abstractmethod
    def build(self, call: Call, like: Operands[A]) -> Runner[A]:
        """What takes operands that are laid out as `like` is, and gives exactly `call.results`."""


def flatten(operands: Operands[jax.Array], batch: Shape) -> Operands[jax.Array]:
    """Merges the batch axes into one, of length 1 where all rows share the operand."""

    def merge(entry: Entry, x: jax.Array) -> jax.Array:
        if not operands.has_batch(entry):
            return x
        rest = x.shape[len(batch) :]
        if math.prod(x.shape[: len(batch)]) == 1:
            return x.reshape(1, *rest)
        return jnp.broadcast_to(x, (*batch, *rest)).reshape(math.prod(batch), *rest)

    return operands.map(merge)


class JaxBackend(Backend[jax.Array]):
    """It is given one device's part of a call, so the batch and the width are those of the operands."""

    @abc.abstractmethod
    def run(self, call: Call, operands: Operands[jax.Array]) -> Results[jax.Array]:
        """Here the batch is one axis. The results may have any shapes of the right sizes, and more may be given."""

    def build(self, call: Call, like: Operands[jax.Array]) -> Runner[jax.Array]:
        batch, width = like.by_row.shape[: len(call.batch)], like.main.shape[-1]

        def runner(operands: Operands[jax.Array]) -> Results[jax.Array]:
            results = self.run(call, flatten(operands, batch))

            def shaped(entry: Entry, spec: Spec) -> jax.Array:
                rest = (*spec.shape[:-1], width) if entry.is_by_token(spec.dtype) else spec.shape
                return results.named[entry.name].astype(spec.dtype).reshape((*batch, *rest))

            return call.results.map(shaped)

        return runner
