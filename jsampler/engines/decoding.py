"""What the plug-ins that run inside transformers' decoding loop share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jsampler.torch.params import seed_of

Seeds = int | Sequence[int] | np.ndarray | Tensor


def read_seeds(seed: Seeds) -> int | list[int]:
    """One checked seed or a list of them, each as the int64 with its bits."""
    values = seed.tolist() if isinstance(seed, np.ndarray | Tensor) else seed
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return [seed_of(one.item() if isinstance(one, Tensor) else one) for one in values]
    return seed_of(values)


def only(tokens: Tensor, scores: Tensor) -> Tensor:
    """Scores from which a decoding loop can pick nothing but `tokens`."""
    return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)
