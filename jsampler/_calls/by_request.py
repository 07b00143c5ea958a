"""Runs the helpers' shared logic in JAX: jitted, and in an eager call padded to a few shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jsampler._core import buckets, host
from jsampler._core.types import Array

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


class InJax:
    """The `FrontEnd` for JAX. Host values stay in NumPy until the call."""

    integers = staticmethod(host.integers)
    array = staticmethod(host.array)
    reshaped = staticmethod(buckets.reshaped)

    def arange(self, size: int) -> Array:
        return np.arange(size, dtype=np.int32)

    def padded(self, ids: Array, axes: int = 1) -> Array:
        return buckets.ids(ids, axes)

    def values(self, x: Array) -> np.ndarray | None:
        is_readable = not host.is_traced(x) and getattr(x, "is_fully_addressable", True)
        return np.asarray(x) if is_readable else None

    def run(self, function: Callable[..., Any], static: tuple[Any, ...], batch: tuple[int, ...], **arrays: Any) -> Any:
        return buckets.by_rows(functools.partial(_jitted, function, static, tuple(arrays)), batch, *arrays.values())


IN_JAX = InJax()
