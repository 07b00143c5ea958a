"""The front end for JAX. Array code is jitted, and in an eager call padded to a few shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._call import checking, host
from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler._call.types import Array
from jsampler._jax import buckets, execution, sharding
from jsampler._jax.inputs import operand
from jsampler.params import SamplingParams
from pallas_kernels.spec.operands import Operands, Results

_NOT_IDS = ("mask", "logits", "probs", "bonus")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@host.standard_promotion()
def _jitted(function: Callable[..., Any], static: tuple[Any, ...], names: tuple[str, ...], *arrays: Any) -> Any:
    """Ids and lengths of any integer type arrive as int32."""
    named = dict(zip(names, arrays, strict=True))
    for name, x in named.items():
        if x is not None and x.dtype.kind in "iu" and name not in _NOT_IDS:
            named[name] = host.narrowed(x)
    return function(*static, **named)


class InJax(FrontEnd):
    """Host values stay in NumPy until the call."""

    package, any_key = "jsampler", np.zeros(2, np.uint32)
    integers = staticmethod(host.integers)
    array = staticmethod(host.array)
    reshaped = staticmethod(buckets.reshaped)

    def parameters(self, params: Any) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, got {params!r}")
        return params

    def converted(self, given: Arguments) -> dict[str, Array]:
        inputs = Operands.of(given)
        return {
            entry.name: operand(entry, value, checking.argument(entry, inputs))
            for entry, value in inputs.items()
            if value is not None or not entry.optional
        }

    def execute(self, operation: Operation, inputs: Operands[Array], options: Arguments) -> Results[jax.Array]:
        return execution.execute(operation, inputs, **options)

    def vocab_shards(self, inputs: Operands[Array], options: Arguments) -> int:
        return sharding.locate(inputs, None, options.get("vocab_axis_name")).local_shards

    def padded(self, ids: Array, axes: int = 1) -> Array:
        return buckets.ids(ids, axes)

    def arange(self, size: int) -> Array:
        return np.arange(size, dtype=np.int32)

    def values(self, x: Array) -> np.ndarray | None:
        is_readable = not host.is_traced(x) and getattr(x, "is_fully_addressable", True)
        return np.asarray(x) if is_readable else None

    def run(self, function: Callable[..., Any], static: tuple[Any, ...], batch: tuple[int, ...], **arrays: Any) -> Any:
        return buckets.by_rows(functools.partial(_jitted, function, static, tuple(arrays)), batch, *arrays.values())

    def in_chunks(self, function: Callable[[Arguments], Any], size: int, rows: Arguments) -> Any:
        """The last chunk overlaps the one before it, so that nothing is padded."""
        count, rows = len(next(iter(rows.values()))), jax.tree.map(jnp.asarray, rows)
        if count <= size:
            return function(rows)

        def chunk(first: Any) -> Any:
            return function(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), rows))

        def add_chunk(i: jax.Array, results: Any) -> Any:
            first = jnp.minimum(i * size, count - size)
            return jax.tree.map(
                lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, first, 0), results, chunk(first)
            )

        empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), jax.eval_shape(chunk, 0))
        return jax.lax.fori_loop(0, -(-count // size), add_chunk, empty)


IN_JAX = InJax()
