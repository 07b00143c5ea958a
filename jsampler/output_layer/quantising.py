"""An output layer in int8, and the bounds that it gives. `xp` is `jax.numpy` or `torch`."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, TypeVar

from jsampler._arrays.products import chunks
from pallas_kernels.output_layer import checksum
from pallas_kernels.output_layer.constants import DEPTH_STEP, HUGE_NORM, LOW_PLANE, MOST, TINY_NORM

A = TypeVar("A")

_EXACT_DEPTH = 1024  # Float32 adds this many products of int8 values exactly.
_WIDEST_SCALE = 2.0**10


class Quantised(NamedTuple, Generic[A]):
    """What the screen adds to an output layer. Hp is the padded H."""

    weights: A  # int8 [V, Hp]: the rows less their mean, with the columns scaled.
    rows: A  # float32 [V, 4]: the step, the radius for each unit of a state's norm and of its step, and the checksum.
    columns: A  # float32 [2, Hp]: the inverse of each column's scale, and the scaled mean row.


def _wide(xp: Any, x: Any) -> Any:
    return xp.asarray(x, dtype=xp.float32)


def padded(xp: Any, x: Any) -> Any:
    """`x` with zeros after its columns, up to a multiple of `DEPTH_STEP`."""
    extra = -x.shape[1] % DEPTH_STEP
    return xp.concatenate([x, xp.tile(xp.zeros_like(x[:, :1]), (1, extra))], axis=1) if extra else x


def _norms(xp: Any, x: Any) -> Any:
    return xp.sqrt((x * x).sum(axis=-1))


def checksums(xp: Any, weight: Any) -> Any:
    """A float32 for each row, which depends on every bit of it."""
    runs = padded(xp, _wide(xp, weight)).view(xp.int32).reshape(len(weight), -1, checksum.RUN)
    starts = checksum.RUN * (xp.cumsum(xp.ones_like(runs[:1, :, 0]), 1, dtype=xp.int32) - 1)
    terms = checksum.term([runs[..., i] for i in range(checksum.RUN)], starts)
    return _wide(xp, checksum.shortened(terms.sum(axis=1, dtype=xp.int32)))


def mean_row(xp: Any, weight: Any) -> Any:
    """Any row would give true bounds, so a weight that is not finite counts as 0."""
    return sum((xp.where(xp.isfinite(part), part, 0) / len(weight)).sum(axis=0) for part in chunks(xp, weight))


def column_scales(xp: Any, weight: Any, mean: Any, examples: Any) -> Any:
    """Those that make a column of the weights as large as that of the states, which makes the radius least."""

    def mean_square(rows: Any, centre: Any) -> Any:
        return sum(xp.square(part - centre).sum(axis=0) for part in chunks(xp, rows)) / len(rows)

    ratio = (1 if examples is None else mean_square(examples, 0)) / mean_square(weight, mean)
    return xp.clip(xp.nan_to_num(ratio**0.25, nan=1.0), 1 / _WIDEST_SCALE, _WIDEST_SCALE)


def _quantise_rows(xp: Any, part: Any, mean: Any, scales: Any) -> tuple[Any, Any]:
    depth, centred = part.shape[1], xp.nan_to_num((part - mean) * scales)
    steps = xp.clip(xp.amax(xp.abs(centred), axis=1) / MOST, TINY_NORM**2, None)
    whole = xp.clip(xp.round(centred / steps[:, None]), -MOST, MOST)
    rounded, size = whole * steps[:, None], _norms(xp, part * scales) + _norms(xp, mean * scales)
    rounding = (depth + 32) * 2.0**-23
    by_norm = (_norms(xp, centred - rounded) + rounding * size) * (1 + 2 * rounding) + TINY_NORM
    by_step = _norms(xp, rounded) * (math.sqrt(depth) / 250)
    numbers = steps, xp.where(size < HUGE_NORM, by_norm, math.inf), by_step, checksums(xp, part)
    return padded(xp, xp.asarray(whole, dtype=xp.int8)), xp.stack(numbers, axis=1)


def _all_rows(xp: Any, weight: Any, mean: Any, scales: Any) -> list[Any]:
    parts = [_quantise_rows(xp, part, mean, scales) for part in chunks(xp, weight)]
    return [xp.concatenate(field) for field in zip(*parts, strict=True)]


def quantise(xp: Any, weight: Any, examples: Any) -> Quantised[Any]:
    mean = mean_row(xp, weight)
    scales = column_scales(xp, weight, mean, None if examples is None else examples.reshape(-1, weight.shape[1]))
    weights, rows = _all_rows(xp, weight, mean, scales)
    return Quantised(weights, rows, padded(xp, xp.stack([1 / scales, mean * scales])))


def requantise(xp: Any, weight: Any, old: Quantised[Any], *, in_place: bool) -> Quantised[Any]:
    """A copy of `weight` with the column scales of `old`. In place, it holds one chunk of rows at a time."""
    inverse = old.columns[0, : weight.shape[1]]
    mean, scales = mean_row(xp, weight), 1 / inverse
    columns = padded(xp, xp.stack([inverse, mean * scales]))
    if not in_place:
        weights, rows = _all_rows(xp, weight, mean, scales)
        return Quantised(weights, rows, columns)
    old.columns[:], first = columns, 0
    for part in chunks(xp, weight):
        span = slice(first, first + len(part))
        old.weights[span], old.rows[span] = _quantise_rows(xp, part, mean, scales)
        first = span.stop
    return old


def bounds(xp: Any, hidden: Any, layer: Quantised[Any], bias: Any) -> tuple[Any, Any]:
    """A lower and an upper bound `[B, V]` on each float32 logit. NaN bounds nothing. The kernels do the same."""
    state = padded(xp, _wide(xp, hidden)) * layer.columns[0]
    step = xp.clip(xp.amax(xp.abs(state), axis=1, keepdims=True), TINY_NORM, None) / MOST
    high = xp.round(state / step)
    planes = xp.stack([high, xp.round((state / step - high) * LOW_PLANE)])
    parts = [slice(first, first + _EXACT_DEPTH) for first in range(0, state.shape[1], _EXACT_DEPTH)]
    sums = sum(xp.asarray(planes[..., part] @ _wide(xp, layer.weights[:, part]).T, dtype=xp.int32) for part in parts)
    coarse, fine = _wide(xp, sums)

    norm = xp.clip(step * _norms(xp, state / step)[:, None], TINY_NORM, None)
    estimate = (coarse + fine / LOW_PLANE) * step * layer.rows[:, 0] + (state * layer.columns[1]).sum(axis=1)[:, None]
    radius = xp.where(norm < HUGE_NORM, norm, math.inf) * layer.rows[:, 1] + step * layer.rows[:, 2]
    added = 0 if bias is None else _wide(xp, bias)
    return (estimate - radius) + added, (estimate + radius) + added
