"""Sends a call straight to its route, or through the operator if a tracer or autograd must see it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jsampler.torch import dispatch, learned
from jsampler.torch.ops import call_operator, transformed_logprobs
from jsampler.torch.tensors import argument
from jsampler.torch.wrappers import in_transform, is_fake, plain
from pallas_kernels.spec.operands import Operands, Results

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, int, float})


def run(function: str, inputs: Operands[Any], **static: Any) -> Results[Tensor]:
    traced = torch.compiler.is_compiling()
    if traced or not _ORDINARY.issuperset(map(type, inputs.named.values())):
        for name, x in list(inputs.named.items()):
            if isinstance(x, np.ndarray):
                inputs.named[name] = torch.as_tensor(x, device=inputs.main.device)
            elif isinstance(x, Tensor) and type(x) is not Tensor:
                inputs.named[name], traced = plain(argument(name, inputs), x), traced or is_fake(x)
    if function == "token_logprobs":
        inputs = learned.through_logits(inputs, static)
    if function == "token_logprobs" and not traced and in_transform():
        return transformed_logprobs(inputs, static)
    if traced or in_transform() or (function == "token_logprobs" and inputs.logits.requires_grad):
        return call_operator(function, inputs, static)
    return dispatch.run(function, inputs, static)
