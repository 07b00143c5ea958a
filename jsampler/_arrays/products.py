"""Matrix products whose sums are in float32 at least, whatever the inputs' types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jsampler._arrays.libraries import array_namespace, dtype_name, is_tensor

_CHUNK = 2**24  # Elements that are widened at once.


def sum_type(left: Any, right: Any) -> Any:
    xp = array_namespace(left)
    return xp.float64 if "float64" in (dtype_name(left), dtype_name(right)) else xp.float32


def chunks(xp: Any, rows: Any, multiple: int = 1, dtype: Any = None) -> Iterator[Any]:
    """Copies of a few rows at a time, in float32 by default. All but the last have a `multiple` of rows."""
    count = max(1, _CHUNK // (rows.shape[1] * multiple)) * multiple
    return (xp.asarray(rows[first : first + count], dtype=dtype or xp.float32) for first in range(0, len(rows), count))


def linear(rows: Any, weight: Any, bias: Any = None) -> Any:
    """`rows @ weight.T + bias`, in the `sum_type`. Tensors must need no gradient, and their `rows` have two axes."""
    return _in_torch(rows, weight, bias) if is_tensor(rows) else _in_jax(rows, weight, bias)


def logits(hidden: Any, weight: Any, bias: Any) -> Any:
    """`linear`, with no gradient."""
    product = linear(hidden, weight, bias)
    return product if is_tensor(product) else jax.lax.stop_gradient(product)


def add_product(total: Any, left: Any, right: Any) -> Any:
    """`total + left @ right`, with a `total` of the `sum_type`. A tensor is added to in place."""
    if not is_tensor(total):
        return total + linear(left, right.T)
    if not _widens_as_it_multiplies(left, right):
        return total.add_(linear(left, right.T))
    import torch

    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@jax.jit
def _in_jax(rows: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        product = jnp.inner(rows, weight, precision="highest", preferred_element_type=sum_type(rows, weight))
        return product if bias is None else product + bias.astype(product.dtype)


def _widens_as_it_multiplies(left: Any, right: Any) -> bool:
    """Whether PyTorch's products take an `out_dtype` for these."""
    return left.is_cuda and left.dtype == right.dtype != sum_type(left, right)


def _in_torch(rows: Any, weight: Any, bias: Any) -> Any:
    import torch

    wide = sum_type(rows, weight)
    with torch.autocast(rows.device.type, enabled=False):
        if _widens_as_it_multiplies(rows, weight):
            product = torch.mm(rows, weight.T, out_dtype=wide)
        elif weight.dtype == wide:
            product = rows.to(wide) @ weight.T
        else:
            widened = rows.to(wide)
            product = torch.cat([widened @ part.T for part in chunks(torch, weight.detach(), dtype=wide)], 1)
    return product if bias is None else product.add_(bias)
