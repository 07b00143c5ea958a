"""Where a PyTorch sampler's noise comes from: the caller's seed and position, or PyTorch's generator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SEEDS = 2**63 - 1
_NO_POSITION = (
    "position is required beside a seed, since one seed and one position always give the same noise. Pass "
    "position=<the number of tokens generated so far>, or seed=None for fresh noise at every call. "
    "position=0 gives the tokens of version 0.1."
)
_UNCOUPLED = (
    'method="coupled" needs the same noise in draft and in rejection_sample, and seed=None or a generator gives '
    "each call its own. Pass both the same seed and position, or use another method."
)


def is_fresh(seed: Any) -> bool:
    """Whether the noise is to come from a PyTorch generator."""
    return type(seed) not in (int, Tensor) and (seed is None or isinstance(seed, torch.Generator))


def resolve(seed: Any, position: Any, like: Tensor) -> tuple[Any, Any]:
    """The seed and the position of a call, as an integer or a tensor each. Resolving them again changes nothing.

    For None or a generator, one seed is drawn on the device of `like`, and each row derives its key from it. The draw
    is an ordinary PyTorch operation, so it waits for nothing, and a CUDA graph repeats it at every replay.

    Args:
      seed: an integer, an int64 tensor, a `torch.Generator`, or None for the device's default generator.
      position: the caller's, or None if there is none.
      like: the call's logits or hidden states.
    """
    if not is_fresh(seed):
        if position is None:
            raise TypeError(_NO_POSITION)
        return seed, position
    device = like.device if isinstance(like, Tensor) else None  # The sampler names what is wrong with `like`.
    if seed is None:  # `torch.compile` fuses only the overload that has no generator.
        fresh = torch.randint(_SEEDS, (), device=device)
    else:
        fresh = torch.randint(_SEEDS, (), generator=seed, device=device)
    return fresh, 0 if position is None else position


def require_shared_noise(seed: Any, method: Any) -> None:
    """Refuses fresh noise for the method whose drafter and verifier draw alike."""
    if method == "coupled" and is_fresh(seed):
        raise ValueError(_UNCOUPLED)
