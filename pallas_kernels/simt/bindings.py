"""Calls into `cuda.bindings`, whose functions return a status before their results."""

from __future__ import annotations

from typing import Any


def checked_call(library: Any, function: str, *arguments: Any) -> Any:
    """The first result of a function of the driver or of NVRTC, if it has any."""
    status, *results = getattr(library, function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return next(iter(results), None)
