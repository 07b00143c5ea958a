"""The tensors of a prepared layer, which holds the caller's own weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jsampler.output_layer import checks
from jsampler.torch._runtime.plain_kernels import has_kernels
from jsampler.torch._runtime.wrappers import dense


def held(x: Any) -> Any:
    """A parameter or a view of one is kept as it is, so that `.data = ...` is seen. A copy loses its graph."""
    return x.detach() if x is not None and x._base is None and x.grad_fn is not None else x


def current(name: str, value: Any, beside: Tensor | None = None) -> Tensor:
    """The values that `value` has now, as a plain tensor without a gradient."""
    tensor = dense(name, value.detach() if type(value) is torch.nn.Parameter else value)  # Which is quicker.
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the layer was prepared on {beside.device}")
    return tensor.detach() if tensor.requires_grad else tensor


def checked_tensors(weight: Any, bias: Any, examples: Any) -> tuple[Tensor, Any, Any]:
    """The `current` arguments of a function that prepares a layer."""
    weight = current("weight", weight)
    bias, examples = (
        None if x is None else current(name, x, weight) for name, x in (("bias", bias), ("examples", examples))
    )
    checks.check_new_layer(torch, weight, bias, examples)
    return weight, bias, examples


def _require_attached(name: str, x: Tensor | None) -> None:
    if type(x) is Tensor and x._base is not None and x.untyped_storage() is not x._base.untyped_storage():
        raise ValueError(f"{name} is a view of a tensor whose .data was replaced: prepare the layer from a new view")


def call_tensors(hidden: Any, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `current` hidden states, weight and bias of a call."""
    if not torch.compiler.is_compiling():
        _require_attached("weight", layer.weight)
        _require_attached("bias", layer.bias)
    rows = layer.quantised.rows
    bias = None if layer.bias is None else current("bias", layer.bias, rows)
    return current("hidden", hidden, rows), current("weight", layer.weight, rows), bias


def runs_kernels(hidden: Tensor, implementation: str | None) -> bool:
    kernels = has_kernels(hidden.device, implementation)
    if implementation == "pallas" and not kernels and not hidden.is_cuda:
        raise ValueError(f"implementation='pallas' cannot run: it needs a GPU, and hidden is on {hidden.device}")
    return kernels
