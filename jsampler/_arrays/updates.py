"""Updates of an array. Each returns the new values, which in PyTorch are the same tensor, changed in place.

A negative index is skipped. None of them waits for the device.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jsampler._arrays import bits, rows
from jsampler._arrays.libraries import array_namespace, is_tensor

_SKIP_PADDING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def zeros(shape: tuple[int, ...], like: Any) -> Any:
    """An int32 array that can be updated with the values of `like`, also under `torch.func.vmap`."""
    return like.new_zeros(shape, dtype=array_namespace(like).int32) if is_tensor(like) else jnp.zeros(shape, jnp.int32)


def overwrite(target: Any, new: Any) -> Any:
    return target.copy_(new) if is_tensor(target) else new


def add_at(target: Any, ids: Any, amounts: Any) -> Any:
    """Adds `amounts` at `ids` along the last axis."""
    if not is_tensor(target):
        return bits.scatter_add(target, ids, amounts)
    return target.scatter_add_(-1, ids.clamp(min=0), ((ids >= 0) * amounts).to(target.dtype))


def add_in_rows(target: Any, row_ids: Any, ids: Any, amounts: Any) -> Any:
    """`target[row_ids, ids] += amounts`. Beside a negative row, the ids are negative too."""
    if not is_tensor(target):
        return target.at[row_ids, ids].add(amounts, **_SKIP_PADDING)
    amounts = ((ids >= 0) * amounts).to(target.dtype)
    return target.index_put_((row_ids.clamp(min=0), ids.clamp(min=0)), amounts, accumulate=True)


def put_rows(target: Any, row_ids: Any, new: Any) -> Any:
    """`target[row_ids] = new`. In PyTorch, a row that is skipped repeats the first real write, or writes row 0 back."""
    if not is_tensor(target):
        return target.at[row_ids].set(new, **_SKIP_PADDING)
    if len(row_ids) and len(target):
        is_real = row_ids >= 0
        source = rows.arange(len(row_ids), row_ids).where(is_real, is_real.int().argmax())
        target[row_ids[source].clamp(min=0)] = new[source].to(target.dtype).where(is_real.any(), target[:1])
    return target
