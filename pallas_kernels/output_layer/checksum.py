"""The checksum of a row of an output layer, on 32-bit integers that wrap: a kernel's, JAX's or PyTorch's.

It is a sum of terms, one for each run of weights, so the runs may be added in any order. Stored layers hold it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

RUN = 8  # Weights in a term.
_MULTIPLIER = 0x2C9277B5  # Odd, so that multiplying by it loses nothing.


def _rotated(x: Any, places: int) -> Any:
    """The mask serves PyTorch, which shifts only signed integers."""
    return x << places | (x >> 32 - places) & (2**places - 1)


def term(bits: Sequence[Any], start: Any) -> Any:
    """From the float32 bits of the run that begins at column `start`. Zeros give 0, so padding adds nothing."""
    # For bfloat16, a pair is the very word that was loaded.
    mixed, *pairs = (_rotated(even, 16) ^ odd for even, odd in zip(bits[::2], bits[1::2], strict=True))
    for pair in pairs:
        mixed = _rotated(mixed, 13) * _MULTIPLIER + pair
    mixed = _rotated(mixed, 13)
    # The square keeps equal changes to several runs from cancelling, and the last factor tells their places apart.
    return mixed * (2 * mixed + _MULTIPLIER) * (start + 1)


def shortened(total: Any) -> Any:
    """The top 23 bits of the sum of a row's terms, which a float32 holds exactly."""
    return (total >> 9) & (2**23 - 1)
