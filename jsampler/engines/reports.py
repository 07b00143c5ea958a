"""Words a step's `Status` flags, for the plug-ins of engines that have no place for them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from jsampler.params import Status


def describe(flags: np.ndarray, where: str, requests: Sequence[str] = ()) -> str:
    """`requests` names the rows, where the engine has names for them."""
    flags = np.ravel(flags)
    names = [f"request {name}" for name in requests] or [f"row {row}" for row in range(len(flags))]
    rows = ", ".join(f"{names[row]} is {Status(int(flags[row])).name}" for row in flags.nonzero()[0])
    return f"jsampler flagged the logits {where}: {rows}"


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
