"""Applies a kept set in PyTorch's own operations, which a CUDA graph can capture."""

from __future__ import annotations

import torch
from torch import Tensor

from jsampler._arrays.rows import as_flags


def keep_only(logits: Tensor, kept: Tensor) -> Tensor:
    """`logits` with -inf for each token that is not in the packed set `kept`."""
    return torch.where(as_flags(kept, logits.shape[-1]), logits, -torch.inf)
