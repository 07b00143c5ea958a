"""Matrix products whose sums are in float32 at least, whatever the inputs' types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jsampler._arrays.libraries import is_tensor

_CHUNK = 2**24  # Elements that are widened at once.


def chunks(xp: Any, rows: Any, multiple: int = 1) -> Iterator[Any]:
    """Float32 copies of a few rows at a time. All but the last have a `multiple` of rows."""
    count = max(1, _CHUNK // (rows.shape[1] * multiple)) * multiple
    return (xp.asarray(rows[first : first + count], dtype=xp.float32) for first in range(0, len(rows), count))


def logits(hidden: Any, weight: Any, bias: Any) -> Any:
    """`hidden @ weight.T + bias` in float32, with no gradient. Tensors must be detached, and `hidden` `[B, H]`."""
    return _in_torch(hidden, weight, bias) if is_tensor(hidden) else _in_jax(hidden, weight, bias)


@jax.jit
def _in_jax(hidden: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        product = jnp.inner(hidden, weight, precision="highest", preferred_element_type=jnp.float32)
        return jax.lax.stop_gradient(product if bias is None else product + bias)


def _in_torch(hidden: Any, weight: Any, bias: Any) -> Any:
    import torch

    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda and hidden.dtype == weight.dtype != torch.float32:
            product = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            product = torch.cat([hidden.float() @ part.T for part in chunks(torch, weight)], 1)
    return product if bias is None else product.add_(bias)
