"""Checks the numbers and options that a caller gives as host values."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_kernels.spec.operands import PENALTIES, Operands
from pallas_kernels.spec.record import Kind

INT32_MAX = 2**31 - 1

# Columns of the table, by name. An eager call looks them up for each of its numbers.
RANGES = {name: entry.legal for name, entry in Operands.TABLE.items() if entry.legal}
INTEGERS = frozenset(name for name in RANGES if Operands.TABLE[name].is_integer)
COUNTERS = frozenset(name for name in RANGES if Operands.TABLE[name].kind is Kind.COUNTERS)
NEUTRAL_PENALTIES = {entry.name: entry.neutral for entry in PENALTIES if entry.neutral is not None}


def is_host(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | range | np.ndarray | np.generic)


def _unboxed(item: Any) -> Any:
    """A tensor may be on a GPU, and NumPy makes a float of a uint64 beside an int, so both become Python numbers."""
    if isinstance(item, list | tuple):
        return item if set(map(type, item)) <= {int, float} else [_unboxed(part) for part in item]
    return item.tolist() if hasattr(item, "data_ptr") or getattr(item, "dtype", None) == "uint64" else item


def rectangular(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(_unboxed(value) if isinstance(value, list | tuple) else value)
    except ValueError:
        raise ValueError(f"{name} must have rows of one length, got {reprlib.repr(value)}") from None


def out_of_range(name: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {RANGES[name].in_words}, got {value}")


def penalty_without_history(name: str, value: Any) -> ValueError:
    return ValueError(f"{name}={value} needs a history: pass history=History.from_tokens(...)")


def checked(name: str, value: Any) -> np.ndarray:
    """A host value, checked, as float32 or int32, or a position as uint32. A huge k is clipped."""
    if name in ("top_k", "topk") and type(value) is int:
        value = max(min(value, INT32_MAX), -INT32_MAX)
    array = rectangular(name, value)
    if array.size and array.dtype.kind not in ("iu" if name in INTEGERS else "iufV"):
        kind = "an integer" if name in INTEGERS else "a number"
        raise TypeError(f"{name} must be {kind} or an array of them, got {value!r}")
    least, greatest, _ = RANGES[name]
    wide = array.astype(np.float64)
    illegal = ~((wide >= least) & (wide <= greatest))
    if illegal.any():
        raise out_of_range(name, array[illegal][0])
    if name == "position":
        return array.astype(np.uint32)
    return np.clip(wide, -INT32_MAX, INT32_MAX).astype(np.int32) if name in INTEGERS else array.astype(np.float32)


def static_integer(name: str, value: Any, least: int, greatest: float = np.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer (it is static under jit), got {value!r}")
    if not least <= value <= greatest:
        raise ValueError(f"{name} must be in [{least}, {greatest}], got {value}")
    return int(value)


def static_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False (it is static under jit), got {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def noise_type(name: str, dtype: Any) -> np.dtype:
    text = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if text not in ("float32", "float64"):
        raise TypeError(f"{name} must be float32 or float64, got {dtype!r}")
    return np.dtype(text)
