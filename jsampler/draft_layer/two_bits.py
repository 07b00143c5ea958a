"""An output layer in two bits a weight, and the estimates of its logits. `xp` is `jax.numpy` or `torch`.

A logit is split as `(h - c) . (w - m) + c . (w - m) + h . m`, for the states' centre c and the mean row m. The last
term is the same for every token, so it is left out. The second is stored exactly, and only the first is estimated.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from jsampler._arrays.libraries import array_namespace
from jsampler._arrays.products import chunks
from jsampler.output_layer.quantising import column_scales, mean_row, padded
from pallas_kernels.output_layer.constants import (
    DEPTH_STEP,
    EXPONENT_BITS,
    GREATEST_POWER,
    INVERSE_POWER,
    LEAST_POWER,
    MOST,
    PANEL,
)

A = TypeVar("A")

_STEP = 0.996  # In standard deviations. Four evenly spaced levels fit normal values best with it (Max, 1960).
_SAMPLED_ROWS = 4096  # Of the weights, from which their mean and their columns' sizes are taken.

# A panel's codes by token and column have these axes. The tokens' are (line, tile, row), and the columns' are
# (step, half, quad, word, register, byte). They are stored in the order `_STORED`, with the last two in one byte.
_AXES = (8, 4, 2, -1, 2, 4, 2, 2, 4)
_STORED = (0, 4, 2, 1, 6, 5, 7, 9, 8, 3)


class TwoBits(NamedTuple, Generic[A]):
    """What a draft layer adds to the weights. Hp is the padded H."""

    codes: A  # uint8 [ceil(V / 64), 16 Hp]: four to a byte. The code c stands for c - 1.5 steps.
    rows: A  # float32 [2, V]: each token's step, and the exact part of its logit.
    columns: A  # float32 [2, Hp]: the states' centre, and the scale of each of their columns.


class Tuning(NamedTuple):
    mean: Any  # Of the weights' rows.
    centre: Any  # Of the states.
    scales: Any  # For each column of the states. That of the weights is divided by it.

    def columns(self, xp: Any) -> Any:
        return padded(xp, xp.stack([self.centre, self.scales]))


def _sample(weight: Any) -> Any:
    return weight[:: max(1, len(weight) // _SAMPLED_ROWS)]


def tune(xp: Any, weight: Any, examples: Any) -> Tuning:
    """A little of the centre stays in the examples, or a single one would leave nothing to measure."""
    sample = _sample(weight)
    mean = mean_row(xp, sample)
    if examples is None:
        return Tuning(mean, xp.zeros_like(mean), xp.ones_like(mean))
    examples = examples.reshape(-1, weight.shape[1])
    centre = mean_row(xp, examples)
    centred = xp.asarray(examples, dtype=xp.float32) - centre * (len(examples) / (len(examples) + 1))
    return Tuning(mean, centre, 1 / column_scales(xp, sample, mean, centred))


def retune(xp: Any, weight: Any, old: TwoBits[Any], examples: Any) -> Tuning:
    """Without new `examples`, the states' part of the tuning is that of `old`."""
    if examples is not None:
        return tune(xp, weight, examples)
    return Tuning(mean_row(xp, _sample(weight)), *old.columns[:, : weight.shape[1]])


def _packed(xp: Any, codes: Any) -> Any:
    """From uint8 `[tokens, Hp]`."""
    if missing := -len(codes) % PANEL:
        codes = xp.concatenate([codes, xp.tile(codes[:1], (missing, 1))])
    panels = len(codes) // PANEL
    stored = array_namespace(codes).permute_dims(codes.reshape(panels, *_AXES), _STORED)
    planes = [stored[..., register, row] << 4 * register + 2 * row for register in (0, 1) for row in (0, 1)]
    return (planes[0] | planes[1] | planes[2] | planes[3]).reshape(panels, -1)


def _unpacked(xp: Any, packed: Any) -> Any:
    """The inverse of `_packed`, with the tokens that fill the last panel."""
    planes = xp.stack([(packed >> shift) & 3 for shift in (0, 2, 4, 6)], axis=-1)
    stored = planes.reshape([(len(packed), *_AXES)[axis] for axis in _STORED])
    by_token = array_namespace(packed).permute_dims(stored, tuple(map(_STORED.index, range(len(_STORED)))))
    return by_token.reshape(len(packed) * PANEL, -1)


def _quantise_rows(xp: Any, part: Any, tuning: Tuning) -> tuple[Any, Any]:
    """A step has the few digits of a bfloat16, so its product with a sum is exact, and fusing that changes nothing."""
    centred = xp.nan_to_num(part - tuning.mean, nan=0.0, posinf=0.0, neginf=0.0)
    offsets, scaled = (centred * tuning.centre).sum(axis=1), centred / tuning.scales
    steps = xp.clip(xp.sqrt((scaled * scaled).mean(axis=1)) * _STEP, 2.0**-60, 2.0**60)
    steps = (steps.view(xp.int32) & -(2**16)).view(xp.float32)
    codes = xp.asarray(xp.clip(xp.floor(scaled / steps[:, None]) + 2, 0, 3), dtype=xp.uint8)
    return _packed(xp, padded(xp, codes)), xp.stack([steps, offsets])


def _parts(xp: Any, weight: Any, bias: Any, tuning: Tuning) -> Iterator[tuple[slice, Any, Any]]:
    """Some tokens, with their codes and their columns of `TwoBits.rows`."""
    first = 0
    for part in chunks(xp, weight, PANEL):
        tokens = slice(first, first + len(part))
        codes, (steps, offsets) = _quantise_rows(xp, part, tuning)
        yield tokens, codes, xp.stack([steps, offsets if bias is None else offsets + bias[tokens]])
        first = tokens.stop


def quantise(xp: Any, weight: Any, bias: Any, tuning: Tuning) -> TwoBits[Any]:
    _, codes, rows = zip(*_parts(xp, weight, bias, tuning), strict=True)
    return TwoBits(xp.concatenate(codes), xp.concatenate(rows, axis=1), tuning.columns(xp))


def rewrite(xp: Any, weight: Any, bias: Any, tuning: Tuning, old: TwoBits[Any]) -> Iterator[None]:
    """Overwrites `old`, and pauses after each few tokens. Its estimates are poor until the last has been written."""
    old.columns[:] = tuning.columns(xp)
    for tokens, codes, rows in _parts(xp, weight, bias, tuning):
        old.codes[tokens.start // PANEL :][: len(codes)], old.rows[:, tokens] = codes, rows
        yield


def check_copy(weight: Any, copy: TwoBits[Any]) -> None:
    if weight.shape[0] != copy.rows.shape[1] or not 0 <= copy.columns.shape[1] - weight.shape[1] < DEPTH_STEP:
        raise ValueError(f"weight has changed its shape to {tuple(weight.shape)}: call prepare_draft_layer again")


def estimates(xp: Any, hidden: Any, copy: TwoBits[Any]) -> Any:
    """Bfloat16 `[B, V]`, with the same bits as the kernels give: every step is exact, or rounded once."""
    centre, scales = copy.columns
    state = xp.nan_to_num((padded(xp, xp.asarray(hidden, dtype=xp.float32)) - centre) * scales)
    largest = xp.amax(xp.abs(state), axis=1, keepdims=True)
    power = xp.clip(largest.view(xp.int32) & EXPONENT_BITS, LEAST_POWER, GREATEST_POWER)
    inverse_step = ((INVERSE_POWER // 2 - power) + INVERSE_POWER // 2).view(xp.float32)
    whole = xp.floor(xp.clip(state * inverse_step, -MOST, MOST) + 0.5)

    at_once = max(1, 2**22 // copy.codes.shape[1])
    parts = (_unpacked(xp, copy.codes[first : first + at_once]) for first in range(0, len(copy.codes), at_once))
    sums = xp.concatenate([whole @ (2 * xp.asarray(part, dtype=xp.float32) - 3).T for part in parts], axis=1)
    steps, offsets = copy.rows
    logits = sums[:, : len(steps)] * (power.view(xp.float32) / 128) * steps + offsets
    return xp.asarray(logits, dtype=xp.bfloat16)
