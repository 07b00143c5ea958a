"""Checks the shapes and dtypes of hidden states, and of the output layer that turns them into logits."""

from __future__ import annotations

from typing import Any

from jsampler._arrays.libraries import dtype_name

FLOATS = ("float32", "bfloat16", "float16")


def require_floats(name: str, x: Any, allowed: tuple[str, ...] = FLOATS) -> None:
    if x is not None and dtype_name(x) not in allowed:
        raise TypeError(f"{name} must be {' or '.join(allowed)}, got {x.dtype}")


def check_weights(weight: Any, bias: Any, allowed: tuple[str, ...] = FLOATS) -> None:
    require_floats("weight", weight, allowed)
    require_floats("bias", bias, allowed)
    shape = tuple(weight.shape)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"weight must have shape [V, H] with neither of them 0, got {shape}")
    if bias is not None and tuple(bias.shape) != shape[:1]:
        raise ValueError(f"bias must have shape {shape[:1]}, got {tuple(bias.shape)}")


def check_states(hidden: Any, weight: Any, allowed: tuple[str, ...] = FLOATS) -> None:
    require_floats("hidden", hidden, allowed)
    if tuple(hidden.shape[-1:]) != (weight.shape[1],):
        wanted = f"[..., {weight.shape[1]}] for a weight of shape {tuple(weight.shape)}"
        raise ValueError(f"hidden must have shape {wanted}, got {tuple(hidden.shape)}")
