"""The products of an output layer with hidden states `[B, H]`: whole, bounded, or at the candidates alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jsampler._core import quantising
from jsampler.torch.launching import launch
from pallas_kernels.launches.bound_logits import bound_kernels
from pallas_kernels.launches.rescore import rescore_kernels
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.language import I32
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.screen import Quantised


def product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda and hidden.dtype == weight.dtype != torch.float32:
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            logits = torch.cat([hidden.float() @ part.T for part in quantising.chunks(torch, weight)], 1)
    return logits if bias is None else logits + bias


def _plan_bounds(specs: Mapping[str, ArraySpec]) -> list[Kernel]:
    return bound_kernels({**specs, "count": ArraySpec((), I32, by_value=True)})


def stamp_of(weight: Tensor) -> list[int]:
    """Where the weights are, and how often PyTorch has seen them change."""
    return [weight.data_ptr(), 0 if weight.is_inference() else weight._version]


def _bounds(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, quantised: list[Tensor], stamp: list[int], kernels: bool
) -> list[Tensor]:
    address, version = stamp_of(weight)
    if address == stamp[0] and version != stamp[1]:
        raise ValueError("the weights have changed in place: call prepare_output_layer again")
    layer = Quantised(*quantised)
    if kernels:
        return launch(_plan_bounds, ("hidden",), hidden=hidden, bias=bias, **layer._asdict())
    with torch.autocast(hidden.device.type, enabled=False):
        return [*quantising.bounds(torch, hidden, layer, bias)]


def _rescore(hidden: Tensor, weight: Tensor, bias: Tensor | None, candidates: Tensor, others: Tensor | None) -> Tensor:
    by_row = {"hidden": hidden, "candidates": candidates, "others": others}
    return launch(rescore_kernels, by_row.keys(), **by_row, weight=weight, bias=bias)[0]


def _like_logits(hidden: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]), dtype=torch.float32)


_bounds_operator = torch.library.custom_op("jsampler::bound_logits", _bounds, mutates_args=())
_bounds_operator.register_fake(lambda *arguments: [_like_logits(*arguments), _like_logits(*arguments)])
_rescore_operator = torch.library.custom_op("jsampler::rescore", _rescore, mutates_args=())
_rescore_operator.register_fake(_like_logits)


# An operator takes longer to call than these kernels take to run, so only `torch.compile` gets one.
def bounds(*arguments: Any) -> list[Tensor]:
    return (_bounds_operator if torch.compiler.is_compiling() else _bounds)(*arguments)


def rescore(*arguments: Any) -> Tensor:
    """Logits at the candidates, and the others given. Without those, the rest mean nothing."""
    return (_rescore_operator if torch.compiler.is_compiling() else _rescore)(*arguments)
