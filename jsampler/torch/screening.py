"""The products of an output layer with hidden states `[B, H]`: whole, bounded, or at the candidates alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jsampler._ops.output_layer import quantising, steps
from jsampler._ops.output_layer.choice import Settings
from jsampler._ops.output_layer.quantising import Quantised
from jsampler.torch import calling, launching
from jsampler.torch.helpers import unpack_mask
from jsampler.torch.inputs import torch_params
from jsampler.torch.launching import launch
from jsampler.torch.params import Params
from jsampler.torch.wrappers import plain
from pallas_kernels.launches.bound_logits import bound_kernels
from pallas_kernels.launches.rescore import flag_kernels, rescore_kernels, warps_for
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.language import I32
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Operands, Results


def current(name: str, value: Any, beside: Tensor | None = None) -> Tensor:
    """The values that `value` has now, as a plain tensor without a gradient."""
    tensor = plain(name, value.detach() if type(value) is torch.nn.Parameter else value)  # Which is quicker.
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the layer was prepared on {beside.device}")
    return tensor.detach() if tensor.requires_grad else tensor


def stamp_of(weight: Tensor) -> list[int]:
    """Where the weights are, and how often PyTorch has seen them change."""
    return [weight.data_ptr(), 0 if weight.is_inference() else weight._version]


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda and hidden.dtype == weight.dtype != torch.float32:
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            logits = torch.cat([hidden.float() @ part.T for part in quantising.chunks(torch, weight)], 1)
    return logits if bias is None else logits + bias


def _plan_bounds(specs: Mapping[str, ArraySpec]) -> list[Kernel]:
    return bound_kernels({**specs, "count": ArraySpec((), I32, by_value=True)})


def _like_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]), dtype=torch.float32)


def _bounds(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, quantised: list[Tensor], stamp: list[int], kernels: bool
) -> list[Tensor]:
    address, version = stamp_of(weight)
    if address == stamp[0] and version != stamp[1]:  # Any one row may have changed, so every row must be read.
        if hidden.is_cuda and torch.cuda.is_current_stream_capturing():  # The graph would do so for ever.
            raise ValueError("the weights have changed in place: call refresh_output_layer before capturing a graph")
        return [_like_logits(hidden, weight).fill_(edge) for edge in (-math.inf, math.inf)]
    layer = Quantised(*quantised)
    if kernels:
        return launch(_plan_bounds, ("hidden",), hidden=hidden, bias=bias, **layer._asdict())
    with torch.autocast(hidden.device.type, enabled=False):
        return [*quantising.bounds(torch, hidden, layer, bias)]


def _rescore(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    bits: Tensor,
    others: Tensor | None,
    kernels: bool,
) -> list[Tensor]:
    if kernels:
        by_row = {"hidden": hidden, "candidates": bits, "others": others}
        return launch(rescore_kernels, by_row.keys(), **by_row, weight=weight, bias=bias, rows=rows)
    found = torch.cat([quantising.checksums(torch, part) for part in quantising.chunks(torch, weight)])
    wanted, edited = unpack_mask(bits, len(weight)), found != rows[:, 3]
    return [*steps.select_rescored(torch, _product(hidden, weight, bias), wanted, edited, others)]


def _rescored_like(hidden: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    *_, bits, others, _ = arguments
    changed = bits.new_empty((bits.shape[0], warps_for(bits.shape[1])))
    return [_like_logits(hidden, weight), *([changed] if others is None else [])]


# An operator takes longer to call than these kernels take to run, so only `torch.compile` gets one.
_bounds_operator = torch.library.custom_op("jsampler::bound_logits", _bounds, mutates_args=())
_bounds_operator.register_fake(lambda hidden, weight, *_: [_like_logits(hidden, weight) for _ in range(2)])
_rescore_operator = torch.library.custom_op("jsampler::rescore", _rescore, mutates_args=())
_rescore_operator.register_fake(_rescored_like)


def _require_attached(name: str, x: Tensor | None) -> None:
    if type(x) is Tensor and x._base is not None and x.untyped_storage() is not x._base.untyped_storage():
        raise ValueError(f"{name} is a view of a tensor whose .data was replaced: prepare the layer from a new view")


class Steps(steps.Steps):
    xp = torch

    def __init__(self, hidden: Tensor, layer: Any, params: Params, settings: Settings) -> None:
        self.is_compiling = torch.compiler.is_compiling()
        if not self.is_compiling:
            _require_attached("weight", layer.weight)
            _require_attached("bias", layer.bias)
        rows = layer.quantised.rows
        hidden, weight = current("hidden", hidden, rows), current("weight", layer.weight, rows)
        bias = None if layer.bias is None else current("bias", layer.bias, rows)
        super().__init__(hidden, weight, bias, layer.quantised, torch_params(params), settings)
        self.stamp = layer.stamp
        self.kernels = launching.has_kernels(hidden.device, settings.implementation)
        if settings.implementation == "pallas" and not self.kernels and not hidden.is_cuda:
            raise ValueError(f"implementation='pallas' cannot run: it needs a GPU, and hidden is on {hidden.device}")

    def has_kernels(self) -> bool:
        return self.kernels

    def drawback(self) -> str | None:
        if self.kernels and not self.weight.is_contiguous():
            return "the weight is not contiguous, so the screen would copy it at every call"
        return super().drawback()

    def run(self, function: str, inputs: Operands[Any], **static: Any) -> Results[Tensor]:
        return calling.run(function, inputs, **static)

    def product(self) -> Tensor:
        return self._batched(_product(self.states, self.weight, self.bias))

    def bounds(self) -> list[Tensor]:
        bounds = _bounds_operator if self.is_compiling else _bounds
        return bounds(self.states, self.weight, self.bias, [*self.quantised], self.stamp, self.kernels)

    def rescore(self, candidates: Tensor, others: Tensor | None = None) -> list[Tensor]:
        rescore = _rescore_operator if self.is_compiling else _rescore
        return rescore(self.states, self.weight, self.bias, self.quantised.rows, candidates, others, self.kernels)

    def flag(self, status: Tensor, changed: Tensor) -> Tensor:
        if self.is_compiling or not self.kernels:
            return steps.flag_stale(torch, status, changed)
        (flagged,) = launch(flag_kernels, ("status", "changed"), status=status.flatten(), changed=changed)
        return flagged.view_as(status)
