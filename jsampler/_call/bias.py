"""The forms of a sparse bias, as one pair. This is plain Python, so that `jit` and `torch.compile` can trace it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax


def sparse_pair(bias: Any) -> tuple[Any, Any] | None:
    """(ids, values) with rows of one length, or None if `bias` is not sparse.

    Lists are padded to a power of two, so that requests with other numbers of entries share a program.
    """
    if _holds_dicts(bias):
        bias = _from_dicts(bias)
    if not isinstance(bias, tuple):
        return None
    if len(bias) != 2:
        raise ValueError(f"bias must be an array, dicts or a pair (ids, values), got a tuple of {len(bias)}")
    if not all(isinstance(part, list | tuple) for part in bias):
        return bias
    ids, values = _listed(bias[0]), _listed(bias[1])
    id_counts, value_counts = _lengths(ids), _lengths(values)
    if id_counts != value_counts and len({*id_counts, *value_counts}) > 1:
        raise ValueError(f"bias values must match bias ids, but the rows have {value_counts} and {id_counts} entries")
    width = 8
    while width < max(id_counts):
        width *= 2
    return _filled(ids, width, -1), _filled(values, width, 0.0)


def _holds_dicts(bias: Any) -> bool:
    if isinstance(bias, list | tuple) and len(bias) and not isinstance(bias[0], int | float):
        return all(row is None or _holds_dicts(row) for row in bias)
    return isinstance(bias, Mapping)


def _from_dicts(bias: Any) -> tuple[list[Any], list[Any]]:
    if bias is None:
        return [], []
    if isinstance(bias, Mapping):  # JSON has only strings for keys.
        return [int(key) if isinstance(key, str) and key.isdecimal() else key for key in bias], list(bias.values())
    rows = [_from_dicts(row) for row in bias]
    return [ids for ids, _ in rows], [values for _, values in rows]


def _listed(value: Any) -> Any:
    """Nested lists, down to numbers or scalar arrays."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | range) or (isinstance(value, jax.core.Tracer) and value.ndim):
        return [_listed(item) for item in value]  # type: ignore[union-attr]
    return value.tolist() if getattr(value, "ndim", 0) else value


def _is_row(items: list[Any]) -> bool:
    return not items or not all(isinstance(item, list) for item in items)


def _lengths(items: list[Any]) -> list[int]:
    return [len(items)] if _is_row(items) else [length for item in items for length in _lengths(item)]


def _filled(items: list[Any], width: int, fill: float) -> list[Any]:
    return items + [fill] * (width - len(items)) if _is_row(items) else [_filled(item, width, fill) for item in items]
