"""The checks on an output layer that has a low-bit copy."""

from __future__ import annotations

from typing import Any

from jsampler._arrays.products import chunks
from jsampler._call.hidden import check_weights, require_floats
from jsampler.output_layer.quantising import Quantised
from pallas_kernels.output_layer.constants import DEPTH_STEP, MAX_DEPTH


def _require_finite(xp: Any, name: str, rows: Any) -> None:
    finite = xp.concatenate([xp.isfinite(part).all(axis=1) for part in chunks(xp, rows)])
    if not finite.all():
        raise ValueError(f"{name} must be finite, but row {finite.tolist().index(False)} is not")


def check_layer(weight: Any, bias: Any) -> None:
    """Shapes and dtypes alone. Every call checks them, since the caller may have replaced either array."""
    check_weights(weight, bias)
    if weight.shape[1] > MAX_DEPTH:
        raise ValueError(f"weight must have shape [V, H] with H <= {MAX_DEPTH}, got {tuple(weight.shape)}")


def check_new_layer(xp: Any, weight: Any, bias: Any, examples: Any) -> None:
    """This reads the values too."""
    check_layer(weight, bias)
    _require_finite(xp, "weight", weight)
    if bias is not None and not (bias < float("inf")).all():
        raise ValueError("bias must be finite or -inf, but it holds a NaN or +inf")
    check_examples(xp, weight, examples)


def check_examples(xp: Any, weight: Any, examples: Any) -> None:
    if examples is not None:
        require_floats("examples", examples)
        depth = weight.shape[1]
        if tuple(examples.shape[-1:]) != (depth,) or 0 in examples.shape:
            raise ValueError(f"examples must have shape [n, {depth}] with n >= 1, got {tuple(examples.shape)}")
        _require_finite(xp, "examples", examples.reshape(-1, depth))


def check_copy(weight: Any, quantised: Quantised[Any]) -> None:
    vocab, padded = quantised.weights.shape
    if weight.shape[0] != vocab or not 0 <= padded - weight.shape[1] < DEPTH_STEP:
        raise ValueError(f"weight has changed its shape to {tuple(weight.shape)}: call prepare_output_layer again")
