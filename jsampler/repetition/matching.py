"""Finds where the end of a text has occurred before, exactly, in time and memory about linear in its length."""

from __future__ import annotations

import math
from typing import Any

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace

GROWTH = 8  # Of the length up to which matches are known, in each round.


def backwards(tokens: Any, window: Any, longest_window: int | None) -> Any:
    """The last `window` tokens, latest first, and then at least one negative entry, each unlike any other."""
    size = tokens.shape[-1] if longest_window is None else min(tokens.shape[-1], longest_window)
    text = rows.latest_first(tokens, size + 1)
    index = rows.arange(size + 1, text)
    is_seen = text >= 0
    if window is not None:
        is_seen = is_seen & ((index < window[..., None]) | (window[..., None] < 0))
    return array_namespace(text).where(is_seen, text, -1 - index)


def _extended(text: Any, lengths: Any, known: int) -> Any:
    """From matches that are exact below `known` to ones that are exact below `GROWTH * known`.

    Let p be the period of the first `known` entries. A match that long goes on until either side breaks the period,
    and may go further only if both break it together. Such matches lie over `known / 2` apart, so few are compared.
    """
    xp = array_namespace(text)
    size = text.shape[-1]
    index = rows.arange(size, text)
    period = xp.min(xp.where((index > 0) & (index + lengths >= known), index, known), axis=-1, keepdims=True)
    breaks = xp.where((text != rows.take(text, index + period)) | (index + period >= size), index, size)
    periodic = rows.suffix_min(breaks) + period - index
    is_open = lengths >= known
    may_go_on = is_open & (periodic == periodic[..., :1])
    lengths = xp.where(is_open, xp.minimum(periodic, periodic[..., :1]), lengths)

    block_size = known // 2 + 1
    blocks = xp.broadcast_to(index // block_size, text.shape)
    starts = rows.scatter_max(-(-size // block_size), blocks, xp.where(may_go_on, index, -1))
    span = min(GROWTH * known, size)
    offsets = rows.arange(span, text)
    places = starts[..., None] + offsets
    found = rows.take(text, places.reshape(*text.shape[:-1], math.prod(places.shape[-2:]))).reshape(places.shape)
    compared = xp.min(xp.where(found == text[..., None, :span], span, offsets), axis=-1)
    return xp.where(may_go_on, rows.take(compared, blocks), lengths)


def longest_repeats(text: Any, vocab: int, up_to: int | None = None) -> Any:
    """For each token t, the largest L for which the last L tokens were once followed by t, or -1.

    `text` comes from `backwards`. An L of `up_to` or more may be understated, but not below that.
    """
    xp = array_namespace(text)
    size = text.shape[-1] - 1
    lengths = xp.astype(text == text[..., :1], text.dtype)  # Of each place's match with the start.
    known = 1
    while known < (size if up_to is None else min(size, up_to)):
        lengths = _extended(text, lengths, known)
        known *= GROWTH
    following = text[..., :-1]
    return rows.scatter_max(vocab, xp.where(following < 0, vocab, following), lengths[..., 1:])
