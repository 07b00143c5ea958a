"""Masks for allowed ids, bad words and a minimum length: the checks of each, and then its rule."""

from __future__ import annotations

from typing import Any

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace, dtype_name
from jsampler._call import limits
from jsampler._call.front_end import FrontEnd
from jsampler._call.per_request import check_bits, id_rows, per_request, text_and_drafts, with_drafts


def narrowed(mask: Any, allowed: Any) -> Any:
    """The flags `allowed`, less those that a user's `mask` bans."""
    return allowed if mask is None else allowed & rows.as_flags(mask, allowed.shape[-1])


def pack_mask(front: FrontEnd, mask: Any) -> Any:
    mask = front.array("mask", mask)
    if dtype_name(mask) != "bool" or mask.ndim == 0:
        raise TypeError(f"mask must be bool [..., V], got {dtype_name(mask)}{list(mask.shape)}")
    return front.run(rows.pack, (), mask.shape[:-1], flags=mask)


def unpack_mask(front: FrontEnd, mask: Any, vocab_size: int) -> Any:
    mask = front.array("mask", mask)
    vocab = limits.static_integer("vocab_size", vocab_size, 1)
    check_bits(front, mask, vocab)
    return front.run(_unpack, (vocab,), mask.shape[:-1], mask=mask)


def _unpack(vocab: int, mask: Any) -> Any:
    return rows.as_flags(mask, vocab)


def allowed_ids_mask(front: FrontEnd, ids: Any, vocab_size: int, mask: Any) -> Any:
    return per_request(front, _allowed_ids, vocab_size, mask=mask, ids=id_rows(front, "ids", ids))


def _allowed_ids(vocab: int, ids: Any, mask: Any = None) -> Any:
    is_free = array_namespace(ids).all(ids < 0, axis=-1, keepdims=True)
    return rows.pack(narrowed(mask, rows.flags_at(ids, vocab) | is_free))


def bad_words_mask(front: FrontEnd, tokens: Any, bad_words: Any, vocab_size: int, mask: Any, draft_tokens: Any) -> Any:
    text = front.integers("tokens", tokens)
    words = front.integers("bad_words", bad_words)
    words = words.reshape(0, 1) if words.shape == (0,) else words
    if text.ndim == 0 or words.ndim not in (2, text.ndim + 1):
        shapes = f"{tuple(text.shape)} and {tuple(words.shape)}"
        raise ValueError(f"need tokens [B, n] and bad_words [W, L] or [B, W, L], got {shapes}")
    given = text_and_drafts(front, text, draft_tokens)
    return per_request(front, _bad_words, vocab_size, mask=mask, bad_words=(front.padded(words, 2), 2), **given)


def _bad_words(vocab: int, bad_words: Any, mask: Any = None, **text: Any) -> Any:
    xp = array_namespace(bad_words)
    length = max(bad_words.shape[-1], 1)
    words = rows.latest_first(bad_words, length)
    last, before = words[..., 0], words[..., 1:]
    ending = rows.latest_first(with_drafts(vocab, **text), length)[..., None, :-1]
    is_due = xp.all((before < 0) | (before == ending), axis=-1)
    return rows.pack(narrowed(mask, ~rows.flags_at(xp.where(is_due, last, -1), vocab)))


def min_length_mask(front: FrontEnd, length: Any, min_length: Any, stop_ids: Any, vocab_size: int, mask: Any) -> Any:
    return per_request(
        front,
        _min_length,
        vocab_size,
        mask=mask,
        length=(front.integers("length", length), 0),
        min_length=(front.integers("min_length", min_length), 0),
        stop_ids=id_rows(front, "stop_ids", stop_ids),
    )


def _min_length(vocab: int, length: Any, min_length: Any, stop_ids: Any, mask: Any = None) -> Any:
    xp = array_namespace(stop_ids)
    is_long_enough = (length >= min_length)[..., None]
    left = narrowed(mask, is_long_enough | ~rows.flags_at(stop_ids, vocab))
    must_stop = ~xp.any(left, axis=-1, keepdims=True)
    return rows.pack(left | narrowed(mask, xp.broadcast_to(must_stop, left.shape)))
