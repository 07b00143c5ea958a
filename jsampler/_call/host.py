"""Python and NumPy values as arrays. Lists of ids may be ragged, and narrowing never wraps a bad id onto a good one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._arrays import bits
from jsampler._call import limits
from jsampler._call.types import Array
from pallas_kernels.spec.record import Entry, Kind


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """The caller's strictness is about their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def require_x64(name: str) -> None:
    if not jax.enable_x64.value:
        raise ValueError(f"{name} is float64, which needs jax_enable_x64: jax.config.update('jax_enable_x64', True)")


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def array(name: str, value: Any) -> Array:
    """`value` as an array, with the dtype that JAX would give it. Host values stay on the host."""
    if isinstance(value, jax.Array):
        return value
    if is_traced(value):
        with standard_promotion():
            return jnp.asarray(value)
    values = limits.rectangular(name, value)
    return values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)


def _padded(value: Any) -> Array:
    if hasattr(value, "data_ptr"):  # A tensor, which may be on a GPU.
        value = value.tolist()
    if isinstance(value, jax.core.Tracer):
        return value
    if type(value) is int:
        return np.asarray(max(-1, min(value, limits.INT32_MAX)), np.int32)
    value = list(value) if isinstance(value, set | frozenset) else value
    nested = isinstance(value, list | tuple)
    if not nested or all(map(np.isscalar, value)):
        flat = np.asarray(value)
        if not nested or not flat.size or flat.dtype.kind in "iu":  # NumPy makes floats of some mixed integers.
            return flat if flat.size else flat.astype(np.int32)
    items = [_padded([] if item is None else item) for item in value]
    rank = max(item.ndim for item in items)
    items = [item if item.size else item.reshape(item.shape + (0,) * (rank - item.ndim)) for item in items]
    if any(item.ndim != rank for item in items):
        raise ValueError("it mixes numbers and lists")
    shape, xp = tuple(map(max, zip(*(item.shape for item in items), strict=True))), jnp if is_traced(items) else np

    def filled(item: Array) -> Array:
        item = narrowed(item) if item.dtype.kind in "iu" else item
        edges = [(0, size - n) for n, size in zip(item.shape, shape, strict=True)]
        return item if item.shape == shape else xp.pad(item, edges, constant_values=-1)

    with standard_promotion():
        return xp.stack([filled(item) for item in items])


def narrowed(ids: Array) -> Array:
    """Integers as int32. Negative ones become -1, and those that do not fit become the largest int32."""
    if isinstance(ids, jax.Array):
        return bits.clipped(ids, limits.INT32_MAX)
    wide = ids.astype(np.int64 if ids.dtype.kind == "i" else np.uint64)
    return np.asarray(np.clip(wide, -1 if ids.dtype.kind == "i" else 0, limits.INT32_MAX), np.int32)


def integers(name: str, value: Any, *, or_bools: bool = False) -> Array:
    """Ids, indices or lengths. Host values become `narrowed` NumPy arrays, with ragged lists padded with -1.

    A row may be a set, or None for an empty one.
    """
    if not isinstance(value, jax.Array):
        try:
            value = _padded(value)
        except ValueError as error:
            raise ValueError(f"{name} must be an array or nested lists, but {error}") from None
    if value.dtype.kind not in "iu" + "b" * or_bools:
        raise TypeError(f"{name} must be integers{' or bools' * or_bools}, got {value.dtype}")
    return narrowed(value) if isinstance(value, np.ndarray) and value.dtype != bool else value


def number(name: str, value: Any) -> Any:
    """`value` with the dtype that `name` always has. Host values are checked; device values are not read."""
    if isinstance(value, list | tuple) and any(isinstance(item, jax.Array) for item in jax.tree.leaves(value)):
        with standard_promotion():
            return jnp.stack([number(name, item) for item in value])
    if limits.is_host(value):
        return limits.checked(name, value)
    if hasattr(value, "data_ptr"):  # A PyTorch tensor, for `jsampler.torch`.
        return value
    kinds = (jnp.integer,) if name in limits.INTEGERS else (jnp.integer, jnp.floating)
    if not isinstance(value, jax.Array) or not any(jnp.issubdtype(value.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} must be {'an integer' if len(kinds) == 1 else 'a number'} or an array, got {value!r}")
    if name in limits.COUNTERS and value.dtype.itemsize >= 4:
        return jax.lax.convert_element_type(value, value.dtype)  # Only a weak type is dropped.
    if name in limits.INTEGERS and jnp.iinfo(value.dtype).max > limits.INT32_MAX:
        value = bits.clipped(value, limits.INT32_MAX)
    return jax.lax.convert_element_type(value, jnp.int32 if name in limits.INTEGERS else jnp.float32)


def operand(entry: Entry, value: Any, name: str = "") -> Array:
    """A JAX array, or a NumPy array with the dtype that JAX would give it."""
    name = name or entry.argument
    value = number(entry.name, value) if entry.legal else value
    if isinstance(value, jax.Array):
        return value
    if not limits.is_host(value):
        hint = " (for tensors, use jsampler.torch)" if hasattr(value, "data_ptr") else ""
        raise TypeError(f"{name} must be an array, got {type(value).__name__}{hint}")
    if is_traced(value):
        return array(name, value)
    values = limits.rectangular(name, value)
    if values.dtype.kind not in "biufcV":
        raise TypeError(f"{name} must hold numbers, got {values.dtype}")
    if entry.kind is Kind.WIDE_FLOATS and values.dtype == np.float64:
        require_x64(name)
    if entry.kind is Kind.IDS:
        return integers(name, values)
    if values.dtype.kind not in "iu":
        return array(name, values)
    return values.astype(np.float32) if entry.kind is Kind.REALS else values
