"""DRY's breakers: the forms in which they are given, and how far back they let a repeat reach."""

from __future__ import annotations

import math
from typing import Any

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace
from jsampler._call.description import Shape
from jsampler._call.front_end import FrontEnd
from jsampler._call.per_request import Argument


def _is_id(item: Any) -> bool:
    return isinstance(item, int) or getattr(item, "ndim", None) == 0


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", None) == 1


def as_argument(front: FrontEnd, given: Any, batch: Shape) -> dict[str, Argument]:
    """`breakers` `[..., m]` of one token each, or `breaker_sequences` `[..., m, L]`, for texts `[*batch, n]`."""
    is_one_set = isinstance(given, set | frozenset)
    given = list(given) if is_one_set else given
    is_list = isinstance(given, list | tuple)
    if is_list and not given:
        return {}
    is_mixed = is_list and any(map(_is_id, given)) and any(map(_is_sequence, given))
    ids = front.integers("breakers", [[item] if _is_id(item) else item for item in given] if is_mixed else given)
    if math.prod(ids.shape) == 0:
        return {}
    if ids.ndim < 2:
        return {"breakers": (front.padded(ids if ids.ndim else ids.reshape(1)), 1)}

    has_sets = is_list and any(item is None or isinstance(item, set | frozenset) for item in given)
    may_be_sequences = is_list and ids.ndim == 2 and not has_sets
    has_row_per_request = batch[:1] == ids.shape[:1]
    if may_be_sequences:
        is_clear = is_one_set or is_mixed or not has_row_per_request or len(given) == 1
    else:
        is_clear = has_row_per_request or has_sets or ids.ndim > len(batch) + 1
    if not is_clear:
        raise ValueError(
            f"breakers with shape {tuple(ids.shape)} could be sequences of ids, or each request's single ids, for "
            f"texts with the leading axes {batch}. For sequences that all requests share, add a first axis: "
            "[[[2, 7], [5]]]. For single ids, give a set for each request, [{2, 7}, {5}], or an array [B, m]."
        )
    if may_be_sequences or (ids.ndim > len(batch) + 1 and not (has_sets and ids.ndim == 2)):
        return {"breaker_sequences": (front.padded(ids, 2), 2)}
    return {"breakers": (front.padded(ids), 1)}


def of_one_token(text: Any, breakers: Any, vocab: int) -> tuple[Any, Any]:
    """How many tokens of a text, latest first, come after its latest breaker; and which ids are breakers."""
    xp = array_namespace(text)
    size = text.shape[-1]
    is_breaker = rows.flags_at(breakers, vocab)
    is_end = (text < 0) | rows.take(is_breaker, text)
    return xp.min(xp.where(is_end, rows.arange(size, text), size), axis=-1, keepdims=True), is_breaker


def of_sequences(text: Any, sequences: Any, vocab: int) -> tuple[Any, Any]:
    """The same for sequences. As in llama.cpp, the one that starts last counts, and the longest of those."""
    xp = array_namespace(text)
    size, longest = text.shape[-1], sequences.shape[-1]
    sequences = rows.latest_first(sequences, longest)
    lengths = xp.sum(sequences >= 0, axis=-1, dtype=text.dtype)

    index = rows.arange(size, text)
    ends_here = lengths[..., None] > 0  # [..., m, n] once the first offset is compared.
    for offset in range(longest):
        wanted = sequences[..., offset, None]
        ends_here = ends_here & ((wanted < 0) | (wanted == rows.take(text, index + offset)[..., None, :]))

    occurs = xp.any(ends_here, axis=-1)
    ends = xp.astype(xp.argmax(xp.astype(ends_here, xp.uint8), axis=-1), text.dtype)
    starts = xp.where(occurs, ends + lengths, size)
    starts_last = occurs & (starts == xp.min(starts, axis=-1, keepdims=True))
    reach = xp.min(xp.where(starts_last, ends, size), axis=-1, keepdims=True)
    return reach, rows.flags_at(xp.where(lengths == 1, sequences[..., 0], -1), vocab)
