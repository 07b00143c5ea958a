"""Pads the arrays of an eager call to a few sizes, since JAX compiles, and keeps, a program for each shape.

Padding on a device would itself compile for each shape, so it is done in NumPy wherever that is cheap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jsampler._call import host
from jsampler._call.types import Array

T = TypeVar("T")

_SHORT = 8


def _rows(count: int) -> int:
    """The next power of two."""
    return count if count < 2 else 1 << (count - 1).bit_length()


def length(count: int) -> int:
    """8, 32, 128 and so on. Ids cost little beside a row of the vocabulary, so the steps can be large."""
    return max(_SHORT, 2 << 2 * ((count - 1).bit_length() // 2))


def _on_accelerator(x: Array) -> bool:
    return isinstance(x, jax.Array) and next(iter(x.devices())).platform != "cpu"


def can_pad(*arrays: Array | None) -> bool:
    """A traced array compiles with its caller, and more rows might not divide among the devices of a sharded one."""
    on_device = [x for x in arrays if isinstance(x, jax.Array)]
    return not host.is_traced(on_device) and all(len(x.sharding.device_set) == 1 for x in on_device)


def _put_like(values: np.ndarray, x: Array) -> Array:
    return jax.device_put(values, x.sharding if x.committed else None) if isinstance(x, jax.Array) else values


def ids(x: Array, axes: int = 1) -> Array:
    """Ids whose last `axes` are padded with -1. A device's ids pass through the host, unless they are short."""
    if isinstance(x, jax.core.Tracer):
        return x
    shape = (*x.shape[:-axes], *map(length, x.shape[-axes:]))
    if isinstance(x, jax.Array):
        whole = x.is_fully_addressable and x.sharding.shard_shape(x.shape)[-axes:] == x.shape[-axes:]
        if not whole or (_on_accelerator(x) and (shape == x.shape or max(x.shape[-axes:]) <= _SHORT)):
            return x
    padded = np.full(shape, -1, np.int32)
    padded[tuple(map(slice, x.shape))] = host.narrowed(np.asarray(x))
    return _put_like(padded, x)


def stop_ids(value: Any) -> Array:
    """One id, a set or a list of them, or one of those for each row."""
    given = host.integers("stop_ids", value)
    return ids(given if given.ndim else given[None])


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """`x.reshape(shape)`, which on a CPU compiles nothing."""
    if x.shape == shape:
        return x
    return _put_like(np.asarray(x).reshape(shape), x) if can_pad(x) and not _on_accelerator(x) else x.reshape(shape)


def _resized(x: Array, leading: tuple[int, ...]) -> Array:
    """`x` with its first axes cut, or padded with zeros, to `leading`."""
    if x.shape[: len(leading)] == leading:
        return x
    shape = (*leading, *x.shape[len(leading) :])
    if isinstance(x, jax.core.Tracer) or _on_accelerator(x):
        edges = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
        return jax.lax.pad(x, np.zeros((), x.dtype), edges)
    out, common = np.zeros(shape, x.dtype), tuple(map(slice, map(min, x.shape, leading)))
    out[common] = np.asarray(x)[common]
    return _put_like(out, x)


def padded_rows(x: Array, axes: int = 1) -> Array:
    """`x` with its first `axes` padded with zeros."""
    return _resized(x, tuple(map(_rows, x.shape[:axes])))


def by_rows(function: Callable[..., T], batch: tuple[int, ...], *arrays: Array | None) -> T:
    """`function(*arrays)`, for a function that treats each row by itself, with the rows padded for the call.

    `batch` are the first axes of every result. The arrays start with them too, or with 1 in place of any.
    """
    if not can_pad(*arrays):
        return function(*arrays)
    results = function(*[None if x is None else padded_rows(x, len(batch)) for x in arrays])
    return jax.tree.map(lambda x: _resized(x, batch), results)
