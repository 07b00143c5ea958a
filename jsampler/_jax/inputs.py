"""Turns one argument, on the host or in JAX, into an operand."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._call import host
from jsampler._call.types import Array
from jsampler._jax import buckets
from pallas_kernels.spec.noise import threefry
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.record import Entry, Kind


@jax.jit
def _from_four_words(words: jax.Array) -> jax.Array:
    """A hash, since the two halves of an `rbg` key are often equal."""
    return jnp.stack(threefry((words[..., 0], words[..., 1]), words[..., 2], words[..., 3]), -1)


def key_words(key: Any) -> Any:
    """The uint32 `[..., 2]` behind typed or raw Threefry keys, or derived from each `rbg` or `unsafe_rbg` key."""
    dtype = getattr(key, "dtype", None)
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if jax.random.key_impl(key) not in ("threefry2x32", "rbg", "unsafe_rbg"):
            raise TypeError(f"key must be a threefry2x32, rbg or unsafe_rbg key; got a {dtype}")
        key = jax.random.key_data(key)
    elif not isinstance(key, jax.Array | np.ndarray) or dtype != np.uint32 or key.shape[-1:] not in ((2,), (4,)):
        found = repr(key) if dtype is None else f"{dtype}{list(key.shape)}"
        raise TypeError(f"key must come from jax.random.key or seed_keys, or be uint32[..., 2 or 4]; got {found}")
    return key if key.shape[-1] == 2 else _from_four_words(key)


def operand(entry: Entry, value: Any, name: str) -> Array:
    """`name` is the one by which the caller knows it."""
    if entry is Operands.stop_ids and not isinstance(value, jax.Array):
        return buckets.stop_ids(value)
    if entry.kind is Kind.INDICES or entry is Operands.bias_ids:
        return host.integers(name, value)
    return key_words(value) if entry.kind is Kind.KEYS else host.operand(entry, value, name)
