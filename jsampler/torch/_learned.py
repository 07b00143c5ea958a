"""The gradient of `token_logprobs` in a temperature or a bias that is being learned.

The operator differentiates the logits alone. So the logits get a term whose value is 0 and whose derivative moves the
scaled logits just as the parameter does, and autograd carries their gradient on through it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from jsampler._call import limits
from jsampler._call.description import Operation
from jsampler.torch._runtime.tensors import argument, describe
from jsampler.torch._runtime.wrappers import is_differentiated
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import GREEDY_BELOW

_SUPPORTED = ("temperature", "bias", "bias_values")
_UNSUPPORTED = ("soft_cap", *limits.NEUTRAL_PENALTIES)


def _refuse_unsupported(learned: list[str], inputs: Operands[Any]) -> None:
    for name in learned:
        if name in _UNSUPPORTED:
            beside = ""
        elif inputs.soft_cap is not None:
            beside = " beside a soft_cap"
        elif name == "temperature" and inputs.counts is not None:
            beside = " beside a history"
        else:
            continue
        raise NotImplementedError(
            f"{argument(name, inputs)} requires a gradient, which PyTorch's logprobs cannot give{beside}. "
            "Apply that step to the logits yourself, or detach it."
        )


def refuse_in_lists(bias: Any) -> None:
    """The values of a sparse bias that are in lists or dicts pass through the host, which drops their gradient."""
    values = bias[1] if isinstance(bias, tuple) and len(bias) == 2 else bias
    if not isinstance(values, Tensor) and any(map(is_differentiated, tree_leaves(values))):
        raise TypeError("bias values that require a gradient must be one tensor: pass bias=(ids, torch.stack(values))")


def _dense_bias(inputs: Operands[Any], logits: Tensor) -> Tensor | None:
    width = logits.shape[-1]
    if inputs.bias is not None:
        return torch.nn.functional.pad(inputs.bias.to(logits), (0, width - inputs.bias.shape[-1]))
    if inputs.bias_ids is None:
        return None
    ids, values = torch.broadcast_tensors(inputs.bias_ids.long(), inputs.bias_values.to(logits))
    is_token = (ids >= 0) & (ids < width)
    zeros = values.new_zeros((*ids.shape[:-1], width))
    return zeros.scatter_add(-1, torch.where(is_token, ids, 0), torch.where(is_token, values, 0))


def _finite(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x, 0)


def through_logits(operation: Operation, inputs: Operands[Any], static: Mapping[str, Any]) -> Operands[Any]:
    """`inputs`, with logits of the same values whose gradient also reaches a learned temperature or bias."""
    is_raw = static["logprobs_mode"] in ("raw_logprobs", "raw_logits")
    effective = ("soft_cap",) if is_raw else (*_SUPPORTED, *_UNSUPPORTED)
    learned = [name for name in effective if name in inputs.named and is_differentiated(inputs.named[name])]
    if not learned:
        return inputs
    _refuse_unsupported(learned, inputs)
    if not torch.compiler.is_compiling():
        describe(operation, inputs, static)  # Names a wrong shape before the arithmetic can trip on it.
    logits = inputs.logits.to(torch.promote_types(inputs.logits.dtype, torch.float32))
    bias = _dense_bias(inputs, logits)
    moved = logits
    if "temperature" in learned:
        temperature = inputs.temperature.to(logits)[..., None]
        temperature = torch.where(temperature.isfinite() & (temperature >= GREEDY_BELOW), temperature, 1)
        biased = logits if bias is None else logits + bias
        moved = torch.addcmul(moved, _finite(biased.detach()), temperature.detach() / temperature - 1)
    if bias is not None and learned != ["temperature"]:
        moved = moved + (_finite(bias) - _finite(bias.detach()))
    return Operands.of({**inputs.named, "logits": moved})
