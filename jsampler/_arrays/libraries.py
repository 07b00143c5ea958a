"""Tells JAX's arrays from PyTorch's. `torch.compile` warns of the caches in array-api-compat's own functions for it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp


def is_tensor(x: Any) -> bool:
    return hasattr(x, "data_ptr")


def array_namespace(x: Any) -> Any:
    """The array API's functions for `x`."""
    if not is_tensor(x):
        return jnp
    import array_api_compat.torch

    return array_api_compat.torch


def device(x: Any) -> Any:
    """The `device=` for a new array beside `x`. JAX places one by itself."""
    return x.device if is_tensor(x) else None


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")
