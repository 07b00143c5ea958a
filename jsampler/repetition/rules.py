"""The n-gram ban and DRY: the checks of each, and then its rule."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace
from jsampler._call import host, limits
from jsampler._call.front_end import FrontEnd
from jsampler._call.per_request import Argument, id_rows, per_request, text_and_drafts, with_drafts
from jsampler.masks.op import narrowed
from jsampler.repetition import breakers as breaking
from jsampler.repetition import matching

_LEAST = {"ngram_size": 0, "window": -1, "allowed_length": 1, "multiplier": 0, "base": 1}
_REALS = ("multiplier", "base")
_LARGEST = float(np.finfo(np.float32).max)


def _is_legal(name: str, value: Any) -> Any:
    """For a number, or for each of an array of them."""
    is_enough = value >= _LEAST[name]
    return is_enough & (value <= _LARGEST) if name in _REALS else is_enough


def _checked(name: str, value: Any) -> Any:
    """A host value as a number or a NumPy array. A device's values are not read."""
    is_real = name in _REALS
    if (type(value) is int or (type(value) is float and is_real)) and _is_legal(name, value):
        return float(value) if is_real else value
    if not limits.is_host(value) or host.is_traced(value):
        return value
    if name == "window" and isinstance(value, list | tuple):
        value = [-1 if item is None else item for item in value]
    values = limits.rectangular(name, value)
    if values.size and values.dtype.kind not in "iu" + "f" * is_real:
        raise TypeError(f"{name} must be {'a number' if is_real else 'an integer'} or an array of them, got {value!r}")
    if not _is_legal(name, values.astype(np.float64)).all():
        raise ValueError(f"{name} must be finite and at least {_LEAST[name]}, got {value!r}")
    return values.astype(np.float32) if is_real else values


def _per_row(front: FrontEnd, **numbers: Any) -> dict[str, Argument]:
    return {
        name: ((front.array if name in _REALS else front.integers)(name, value), 0)
        for name, value in numbers.items()
        if not (name == "window" and value is None)
    }


def _bound(lengths: Any, less: int = 0) -> int | None:
    """A power of the search's growth that is at least each of `lengths - less`, if the host knows one."""
    if isinstance(lengths, np.ndarray):
        lengths = -1 if (lengths < 0).any() else int(lengths.max(initial=0))
    if type(lengths) is not int or lengths < 0:
        return None
    bound = 1
    while bound < lengths - less:
        bound *= matching.GROWTH
    return bound


def no_repeat_ngram_mask(
    front: FrontEnd,
    tokens: Any,
    ngram_size: Any,
    vocab_size: int,
    mask: Any,
    draft_tokens: Any,
    window: Any,
    exempt_ids: Any,
) -> Any:
    ngram_size, window = _checked("ngram_size", ngram_size), _checked("window", window)
    given = _per_row(front, ngram_size=ngram_size, window=window) | text_and_drafts(front, tokens, draft_tokens)
    if exempt_ids is not None:
        given["exempt_ids"] = id_rows(front, "exempt_ids", exempt_ids)
    return per_request(front, _no_repeat_ngram, vocab_size, _bound(ngram_size, 1), _bound(window), mask=mask, **given)


def _no_repeat_ngram(
    vocab: int,
    longest_prefix: int | None,
    longest_window: int | None,
    ngram_size: Any,
    window: Any = None,
    exempt_ids: Any = None,
    mask: Any = None,
    **text: Any,
) -> Any:
    seen = matching.backwards(with_drafts(vocab, **text), window, longest_window)
    size = ngram_size[..., None]
    allowed = (size <= 0) | (matching.longest_repeats(seen, vocab, longest_prefix) < size - 1)
    if exempt_ids is not None:
        allowed = allowed | rows.flags_at(exempt_ids, vocab)
    return rows.pack(narrowed(mask, allowed))


def dry_bias(front: FrontEnd, tokens: Any, vocab_size: int, breakers: Any, draft_tokens: Any, **numbers: Any) -> Any:
    numbers = {name: _checked(name, value) for name, value in numbers.items()}
    given = _per_row(front, **numbers) | text_and_drafts(front, tokens, draft_tokens)
    text, _ = given["tokens"]
    given |= breaking.as_argument(front, breakers, tuple(text.shape[:-1]))
    return per_request(front, _dry, vocab_size, _bound(numbers["window"]), **given)


def _dry(
    vocab: int,
    longest_window: int | None,
    multiplier: Any,
    base: Any,
    allowed_length: Any,
    window: Any = None,
    breakers: Any = None,
    breaker_sequences: Any = None,
    **text: Any,
) -> Any:
    xp = array_namespace(allowed_length)
    seen = matching.backwards(with_drafts(vocab, **text), window, longest_window)
    lengths = matching.longest_repeats(seen, vocab)
    for given, find in ((breakers, breaking.of_one_token), (breaker_sequences, breaking.of_sequences)):
        if given is not None:
            reach, is_breaker = find(seen, given, vocab)
            lengths = xp.where(is_breaker, -1, xp.minimum(lengths, reach))

    multiplier = xp.astype(multiplier, xp.float32)[..., None]
    base = xp.astype(base, xp.float32)[..., None]
    allowed_length = allowed_length[..., None]
    excess = lengths - allowed_length
    losses = (multiplier * base ** xp.astype(excess, xp.float32)).clip(max=_LARGEST)
    bias = xp.where((excess >= 0) & (multiplier > 0), -losses, 0)
    is_good = _is_legal("multiplier", multiplier) & _is_legal("base", base)
    return xp.where(is_good & _is_legal("allowed_length", allowed_length), bias, math.nan)
