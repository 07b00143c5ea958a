"""Masks for allowed ids, bad words and a minimum length. Each returns packed bits and can narrow a `mask` of yours."""

from __future__ import annotations

from typing import Annotated

from torch import Tensor

from jsampler._call.types import Flags, Integers
from jsampler.masks import op
from jsampler.torch._front_end import InTorch
from jsampler.torch._types import Device, Ids, IntegerPerRow, Mask


def pack_mask(mask: Annotated[Tensor | Flags, "*B V"], *, device: Device = None) -> Annotated[Tensor, "*B W"]:
    """Packs flags into bits: token i is bit `i % 32` of word `i // 32`.

    >>> jt.pack_mask([True, False, True]).tolist()
    [5]

    Args:
      mask: bool `[..., V]`.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 `[..., ceil(V / 32)]`.
    """
    return op.pack_mask(InTorch.on(device, mask), mask)


def unpack_mask(
    mask: Annotated[Tensor | Integers, "*B W"], vocab_size: int, *, device: Device = None
) -> Annotated[Tensor, "*B V"]:
    """Unpacks bits, such as `.kept`, into flags.

    >>> jt.unpack_mask(jt.pack_mask([True, False, True]), 2).tolist()
    [True, False]

    Args:
      mask: int32 `[..., ceil(V / 32)]`. Any further words are ignored.
      vocab_size: V.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Bool `[..., V]`.
    """
    return op.unpack_mask(InTorch.on(device, mask), mask, vocab_size)


def allowed_ids_mask(
    ids: Annotated[Ids, "*B n"], vocab_size: int, *, mask: Mask | None = None, device: Device = None
) -> Annotated[Tensor, "*B W"]:
    """Allows only `ids`. A row with no ids is left free.

    >>> jt.unpack_mask(jt.allowed_ids_mask([[0, 2], []], 3), 3).tolist()
    [[True, False, True], [True, True, True]]

    Args:
      ids: `[n]`, `[B, n]` padded with -1, or a list for each row.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    return op.allowed_ids_mask(InTorch.on(device, ids, mask), ids, vocab_size, mask)


def bad_words_mask(
    tokens: Annotated[Ids, "*B n"],
    bad_words: Annotated[Ids, "words length, or *B words length"],
    vocab_size: int,
    *,
    mask: Mask | None = None,
    draft_tokens: Annotated[Ids, "*B S"] | None = None,
    device: Device = None,
) -> Annotated[Tensor, "*B W, or *B S+1 W"]:
    """Bans each token that would complete a bad word.

    >>> jt.unpack_mask(jt.bad_words_mask([0, 1], [[1, 2], [2, 0]], 3), 3).tolist()
    [True, True, False]

    Args:
      tokens: `[B, n]`, the text so far, or its end. Padding with -1 may be anywhere.
      bad_words: `[W, L]` or `[B, W, L]` ids padded with -1, or such nested lists. A word with an id past the
        vocabulary bans nothing.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      draft_tokens: `[B, S]`. The result is then `[B, S + 1, ...]`, and position j sees the drafts before it.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    front = InTorch.on(device, tokens, bad_words, mask, draft_tokens)
    return op.bad_words_mask(front, tokens, bad_words, vocab_size, mask, draft_tokens)


def min_length_mask(
    length: IntegerPerRow,
    min_length: IntegerPerRow,
    stop_ids: Annotated[Ids, "*B n"],
    vocab_size: int,
    *,
    mask: Mask | None = None,
    device: Device = None,
) -> Annotated[Tensor, "*B W"]:
    """Bans the stop tokens in rows that are too short, unless `mask` allows nothing else.

    >>> jt.unpack_mask(jt.min_length_mask([1, 5], 5, [0], 2), 2).tolist()
    [[False, True], [True, True]]

    Args:
      length: of each row's output so far. For drafts, `[B, S + 1]`; the other arguments may stay per request.
      min_length: the length from which a row may stop.
      stop_ids: `[n]`, or `[B, n]` padded with -1.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    front = InTorch.on(device, length, min_length, stop_ids, mask)
    return op.min_length_mask(front, length, min_length, stop_ids, vocab_size, mask)
