"""The back ends that run the kernels on JAX arrays."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jsampler._backends.cuda_only import require_cuda
from jsampler._backends.interface import Backend, JaxBackend, Runner
from jsampler._backends.kernel_shard import KernelShard
from jsampler._backends.xla import Xla
from jsampler._call.description import Call
from pallas_kernels import launches
from pallas_kernels.block.card import Card
from pallas_kernels.block.layout import max_vocab
from pallas_kernels.launches.rejection_sample import MAX_DRAFTS
from pallas_kernels.launches.verify_tree import MAX_NODES
from pallas_kernels.load.adjustments import MAX_SPARSE_BIAS
from pallas_kernels.load.probabilities import MAX_LISTED
from pallas_kernels.simt import in_jax, interpreter
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.spec.operands import Operands, Results

_MAX_ROWS = 2**26  # Keeps the blocks of a launch below 2^31.


@dataclasses.dataclass(frozen=True)
class Kernels(Backend[Any]):
    """The limits of the kernels on a `card`, whatever compiles them."""

    card: Card
    name = "pallas"

    def obstacle(self, call: Call) -> str | None:
        operation = call.operation
        if operation.planner is None:
            return f"{operation.name} has no kernel"
        if jax.export.is_symbolic_dim(call.rows):
            return "the kernels need a batch of known size"
        for entry, view in call.views.items():
            if view.dtype == "float64" and entry is not Operands.uniform:
                return f"the kernels read float32, bfloat16 or float16, and {entry.name} is float64"
        if operation.kernel_obstacle and (reason := operation.kernel_obstacle(call)):
            return reason
        rows, width, sparse_bias = call.views.by_row.rest[0], call.views.main.rest[-1], call.views.bias_ids
        sizes = {
            "tokens in a row": (width // call.shards, max_vocab(self.card)),
            **({"nodes": (rows, MAX_NODES)} if call.views.parents else {"drafts": (rows - 1, MAX_DRAFTS)}),
            "rows": (call.rows * rows, _MAX_ROWS),
            "sparse bias entries in a row": (sparse_bias.rest[-1] if sparse_bias else 0, MAX_SPARSE_BIAS),
            "entries in a row of SparseProbs": (call.views.q_ids.rest[-1] if call.views.q_ids else 0, MAX_LISTED),
        }
        for what, (size, limit) in sizes.items():
            if size > limit:
                return f"the kernels take at most {limit} {what}, and this call has {size}"
        return None


def _with_sorted_logprobs(out: Results[jax.Array]) -> Results[jax.Array]:
    """A row that emitted no token has the id -1 in every place. XLA fuses a pad, but not two concatenations."""
    drawn, count = out.logprob_ids[..., :1], out.logprob_ids.shape[-1] - 1
    by_rank = jnp.argsort(out.sort_keys, stable=True, dtype=jnp.int32)[..., :count].astype(drawn.dtype)
    by_rank = jnp.pad(by_rank, [(0, 0), (0, 0), (1, 0)])
    is_first = jax.lax.broadcasted_iota(jnp.int32, by_rank.shape, 2) == 0
    values = jnp.take_along_axis(
        out.unsorted_values, by_rank, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return out.replace(
        logprob_ids=jnp.where(is_first | (drawn < 0), drawn, by_rank),
        logprob_values=jnp.where(is_first, out.logprob_values[..., :1], values),
    )


class _JaxKernels(Kernels, JaxBackend):
    @abc.abstractmethod
    def launch(self, kernel: Kernel, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]: ...

    def run(self, call: Call, operands: Operands[jax.Array]) -> Results[jax.Array]:
        if call.vocab_axes:  # XLA merges what the kernels find in each shard.
            return Xla(functools.partial(KernelShard, launch=self.launch, card=self.card)).run(call, operands)
        planner = call.operation.planner
        assert planner is not None  # `obstacle` saw to that.
        kernels = launches.plan(planner, jax.tree.map(in_jax.describe, operands), call.options, self.card)
        results = Results.of(in_jax.run(kernels, operands.named, self.launch))
        return _with_sorted_logprobs(results) if call.options.lists_by_sorting else results


class Interpreter(_JaxKernels):
    name = "interpret"

    def launch(self, kernel: Kernel, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return interpreter.launch(kernel, arrays)


class Mosaic(_JaxKernels):
    def launch(self, kernel: Kernel, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        from pallas_kernels.simt import mosaic  # Importing Pallas takes a while.

        return mosaic.launch(kernel, [require_cuda(arrays[0]), *arrays[1:]])


class MosaicOrXla(Kernels):
    """For a traced call, which may yet be lowered for a platform other than CUDA."""

    def build(self, call: Call, like: Operands[jax.Array]) -> Runner[jax.Array]:
        cuda, default = Mosaic(self.card).build(call, like), Xla().build(call, like)
        return lambda operands: jax.lax.platform_dependent(operands, cuda=cuda, default=default)
