"""The checks on an output layer and on hidden states."""

from __future__ import annotations

from typing import Any

from jsampler._arrays.products import chunks
from jsampler.output_layer.quantising import Quantised
from pallas_kernels.output_layer.constants import DEPTH_STEP, MAX_DEPTH

_FLOATS = ("float32", "bfloat16", "float16")


def _require_floats(name: str, x: Any) -> None:
    if x is not None and str(x.dtype).removeprefix("torch.") not in _FLOATS:
        raise TypeError(f"{name} must be {' or '.join(_FLOATS)}, got {x.dtype}")


def _require_finite(xp: Any, name: str, rows: Any) -> None:
    finite = xp.concatenate([xp.isfinite(part).all(axis=1) for part in chunks(xp, rows)])
    if not finite.all():
        raise ValueError(f"{name} must be finite, but row {finite.tolist().index(False)} is not")


def check_layer(weight: Any, bias: Any) -> None:
    """Shapes and dtypes alone. Every call checks them, since the caller may have replaced either array."""
    _require_floats("weight", weight)
    _require_floats("bias", bias)
    shape = tuple(weight.shape)
    if len(shape) != 2 or 0 in shape or shape[1] > MAX_DEPTH:
        raise ValueError(f"weight must have shape [V, H] with 1 <= H <= {MAX_DEPTH}, got {shape}")
    if bias is not None and tuple(bias.shape) != shape[:1]:
        raise ValueError(f"bias must have shape ({shape[0]},), got {tuple(bias.shape)}")


def check_new_layer(xp: Any, weight: Any, bias: Any, examples: Any) -> None:
    """This reads the values too."""
    check_layer(weight, bias)
    _require_finite(xp, "weight", weight)
    if bias is not None and not (bias < float("inf")).all():
        raise ValueError("bias must be finite or -inf, but it holds a NaN or +inf")
    check_examples(xp, weight, examples)


def check_examples(xp: Any, weight: Any, examples: Any) -> None:
    if examples is not None:
        _require_floats("examples", examples)
        depth = weight.shape[1]
        if tuple(examples.shape[-1:]) != (depth,) or 0 in examples.shape:
            raise ValueError(f"examples must have shape [n, {depth}] with n >= 1, got {tuple(examples.shape)}")
        _require_finite(xp, "examples", examples.reshape(-1, depth))


def check_copy(weight: Any, quantised: Quantised[Any]) -> None:
    vocab, padded = quantised.weights.shape
    if weight.shape[0] != vocab or not 0 <= padded - weight.shape[1] < DEPTH_STEP:
        raise ValueError(f"weight has changed its shape to {tuple(weight.shape)}: call prepare_output_layer again")


def check_hidden(hidden: Any, weight: Any) -> None:
    _require_floats("hidden", hidden)
    if tuple(hidden.shape[-1:]) != (weight.shape[1],):
        wanted = f"[..., {weight.shape[1]}] for a weight of shape {tuple(weight.shape)}"
        raise ValueError(f"hidden must have shape {wanted}, got {tuple(hidden.shape)}")
