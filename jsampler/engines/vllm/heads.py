"""What the screen and the drafter need to know of a model's output layer, which vLLM calls its head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def obstacle(head: Any) -> str | None:
    """Why `head.weight` is not the whole layer in plain floats, if it is not."""
    is_quantised = not type(getattr(head, "quant_method", None)).__name__.startswith("Unquantized")
    if is_quantised or head.weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return "the model has no lm_head of plain floats"
    return "the output layer is split over ranks" if head.tp_size > 1 else None


def large_states(weight: Tensor) -> Tensor:
    """Two hidden states whose logits are large enough to show a cap."""
    generator = torch.Generator(weight.device).manual_seed(0)
    hidden = torch.randn(2, weight.shape[1], generator=generator, device=weight.device)
    return (hidden * 50 / weight[:1024].float().norm(dim=1).mean().clamp(min=0.01)).to(weight.dtype)


def agree(logits: Tensor, expected: Tensor) -> bool:
    """To within the rounding of a narrow float."""
    tolerance = 0.01 * expected.nan_to_num(neginf=0).abs().max().item()
    return logits.shape == expected.shape and torch.allclose(logits.float(), expected.float(), 0, tolerance)
