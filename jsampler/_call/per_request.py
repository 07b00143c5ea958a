"""The arguments of the helpers that make masks and biases. What is given per request stays with its request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace, dtype_name
from jsampler._call import axes, limits
from jsampler._call.front_end import FrontEnd

Argument = tuple[Any, int]  # An array or None, and how many of its axes follow the batch.

_TINY_VOCAB = 256  # Only the logits of a vocabulary this small are padded to 32 times its size.


def check_bits(front: FrontEnd, mask: Any, vocab: int) -> None:
    words, shape = -(-vocab // 32), tuple(mask.shape)
    if dtype_name(mask) not in ("int32", "uint32"):
        raise TypeError(f"mask must be int32 bits, or bool where flags are taken; got {dtype_name(mask)}")
    if not shape or shape[-1] < words:
        raise ValueError(f"mask needs {words} words for vocab_size={vocab}, got {shape}")
    if shape[-1] >= vocab and shape[-1] > words and _may_be_flags(front.values(mask), words, vocab):
        raise TypeError(
            f"mask has an integer for each token, so it must be bool; got {dtype_name(mask)}{list(shape)}. "
            f"Pass mask != 0 or, if it does hold bits, mask[..., :{words}]."
        )


def _may_be_flags(values: np.ndarray | None, words: int, vocab: int) -> bool:
    """The kept set of widely padded logits is as wide as 0/1 flags, but it has no bit past the vocabulary."""
    if values is None:
        return True
    telling = values[..., words:] if vocab <= _TINY_VOCAB else values
    return bool(telling.any() and np.isin(values, (0, 1)).all())


def _checked_mask(front: FrontEnd, mask: Any, vocab: int) -> Any:
    mask = front.array("mask", mask)
    if dtype_name(mask) != "bool":
        check_bits(front, mask, vocab)
    elif mask.ndim == 0 or mask.shape[-1] < vocab:
        raise ValueError(f"mask must have shape [..., {vocab}], got {tuple(mask.shape)}")
    return mask


def id_rows(front: FrontEnd, name: str, value: Any) -> Argument:
    """One id, a list of them, or a list for each request."""
    ids = front.integers(name, value)
    return front.padded(ids if ids.ndim else ids.reshape(1)), 1


def text_and_drafts(front: FrontEnd, tokens: Any, draft_tokens: Any) -> dict[str, Argument]:
    """Arguments of `per_request`, for `with_drafts` to join."""
    text = front.integers("tokens", tokens)
    if text.ndim == 0:
        raise ValueError("tokens must have shape [..., n], got ()")
    arguments = {"tokens": (front.padded(text), 1)}
    if draft_tokens is not None:
        drafts = front.integers("draft_tokens", draft_tokens)
        if drafts.ndim < text.ndim:
            raise ValueError(f"draft_tokens must have shape {(*text.shape[:-1], 'S')}, got {tuple(drafts.shape)}")
        *batch, count = drafts.shape
        arguments["draft_tokens"] = front.reshaped(drafts, (*batch, 1, count)), 1
        arguments["draft_index"] = front.arange(count + 1)[(None,) * len(batch)], 0
    return arguments


def with_drafts(vocab: int, tokens: Any, draft_tokens: Any = None, draft_index: Any = None) -> Any:
    """The text that each draft position sees, with -1 for every id outside the vocabulary."""
    xp = array_namespace(tokens)
    if draft_tokens is not None:
        is_earlier = rows.arange(draft_tokens.shape[-1], draft_index) < draft_index[..., None]
        parts = [tokens, xp.where(is_earlier, draft_tokens, -1)]
        batch = xp.broadcast_shapes(*[x.shape[:-1] for x in parts])
        tokens = xp.concat([xp.broadcast_to(x, (*batch, x.shape[-1])) for x in parts], axis=-1)
    return xp.where((tokens >= 0) & (tokens < vocab), tokens, -1)


def per_request(
    front: FrontEnd, function: Callable[..., Any], vocab_size: int, *static: Any, mask: Any = None, **given: Argument
) -> Any:
    """`function(vocab_size, *static, **arrays)`, with the arrays' leading axes aligned. None is left out."""
    vocab = limits.static_integer("vocab_size", vocab_size, 1)
    if mask is not None:
        given["mask"] = _checked_mask(front, mask, vocab), 1
    leading = {name: tuple(x.shape[: x.ndim - rest]) for name, (x, rest) in given.items() if x is not None}
    batch, aligned = axes.by_request(**leading)
    arrays = {}
    for name, shape in zip(leading, aligned, strict=True):
        x, _ = given[name]
        arrays[name] = front.reshaped(x, (*shape, *x.shape[len(leading[name]) :]))
    return front.run(function, (vocab, *static), batch, **arrays)
