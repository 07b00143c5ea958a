"""Operations along the last axis. The array API lacks the first few, so those are spelt for each library."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler._arrays.libraries import array_namespace, device, is_tensor


def take(x: Any, places: Any) -> Any:
    """`x` at `places`, with broadcasting. A place past either end reads the entry at that end."""
    places = places.clip(0, x.shape[-1] - 1)[(None,) * (x.ndim - places.ndim)]
    if is_tensor(x):
        batch = array_namespace(x).broadcast_shapes(x.shape[:-1], places.shape[:-1])
        return x.expand(*batch, -1).gather(-1, places.expand(*batch, -1))
    return jnp.take_along_axis(x, places, -1, mode="promise_in_bounds")


def softmax(x: Any) -> Any:
    return x.softmax(-1) if is_tensor(x) else jax.nn.softmax(x)


def suffix_min(x: Any) -> Any:
    """The least entry from each place on."""
    if is_tensor(x):
        return x.flip(-1).cummin(-1).values.flip(-1)
    return jax.lax.cummin(x, x.ndim - 1, reverse=True)


def sorted_pairs(first: Any, second: Any) -> tuple[Any, Any]:
    """Pairs of int32 values of at least -1, sorted by the `first` and then by the `second`."""
    if not is_tensor(first):
        first, second = jax.lax.sort((first, second), num_keys=2)
        return first, second
    pairs = ((first << 32) + second + 1).sort().values
    return pairs >> 32, (pairs & (2**32 - 1)) - 1


def scatter_max(size: int, places: Any, values: Any) -> Any:
    """The largest of the `values` at each place in [0, size), or -1. Values at the place `size` are dropped."""
    if is_tensor(values):
        start = values.new_full((*values.shape[:-1], size + 1), -1)
        return start.scatter_reduce(-1, places, values, "amax")[..., :size]
    return bits.scatter(jnp.full((*values.shape[:-1], size), -1, values.dtype), places, values, "max")


def counts(ids: Any, size: int) -> Any:
    """Int32 `[..., size]`: how often each id in [0, size) occurs."""
    if is_tensor(ids):
        is_valid = (ids >= 0) & (ids < size)
        ones = is_valid.int()
        return ones.new_zeros((*ids.shape[:-1], size)).scatter_add(-1, ids * is_valid, ones)
    return bits.scatter_add(jnp.zeros((*ids.shape[:-1], size), jnp.int32), bits.valid_ids(ids, size), 1)


def flags_at(ids: Any, size: int) -> Any:
    """Bool `[..., size]`: whether each id in [0, size) occurs."""
    if not is_tensor(ids):
        return bits.flags_at(ids, size)
    is_valid = (ids >= 0) & (ids < size)
    return is_valid.new_zeros((*ids.shape[:-1], size + 1)).scatter(-1, ids.where(is_valid, size), True)[..., :size]


def pack(flags: Any) -> Any:
    """Bools as int32 words of bits. PyTorch does not fuse the steps, so it works on bytes to save memory."""
    if not is_tensor(flags):
        return bits.pack(flags)
    xp = array_namespace(flags)
    padding = flags.new_zeros((*flags.shape[:-1], -flags.shape[-1] % 32))
    padded = xp.concat([flags, padding], axis=-1)
    by_byte = padded.unflatten(-1, (padded.shape[-1] // 8, 8)) * _bits_of_a_byte(flags)
    return by_byte.sum(-1, dtype=xp.uint8).contiguous().view(xp.int32)


def as_flags(mask: Any, size: int) -> Any:
    """The first `size` flags of a mask of bools or of bits."""
    xp = array_namespace(mask)
    if mask.dtype == xp.bool:
        return mask[..., :size]
    if not is_tensor(mask):
        return bits.unpack(mask, size)
    as_bytes = mask.reshape(-1).contiguous().view(xp.uint8).reshape(*mask.shape[:-1], 4 * mask.shape[-1], 1)
    return (as_bytes & _bits_of_a_byte(mask)).flatten(-2)[..., :size] != 0


def _bits_of_a_byte(like: Any) -> Any:
    xp = array_namespace(like)
    return 1 << xp.arange(8, dtype=xp.uint8, device=device(like))


def arange(size: int, like: Any) -> Any:
    """0 to `size - 1`, with the type and the device of the integers `like`."""
    return array_namespace(like).arange(size, dtype=like.dtype, device=device(like))


def valid_ids(ids: Any, size: int) -> Any:
    """`ids` in the library's type for indices, with -1 for each one outside [0, size)."""
    if not is_tensor(ids):
        return bits.valid_ids(ids, size)
    ids = ids.long()
    return ids.where((ids >= 0) & (ids < size), -1)


def word_and_bit(ids: Any) -> tuple[Any, Any]:
    """Where each id lies in a packed mask. The word of -1 is -1."""
    xp = array_namespace(ids)
    return ids >> 5, xp.astype(xp.ones_like(ids) << (ids & 31), xp.int32)


def latest_first(ids: Any, size: int) -> Any:
    """The last `size` ids that are not negative, from the last one backwards, and then -1."""
    is_id = ids >= 0
    later = is_id.sum(axis=-1, keepdims=True) - is_id.cumsum(axis=-1)
    return scatter_max(size, array_namespace(ids).where(is_id & (later < size), later, size), ids)
