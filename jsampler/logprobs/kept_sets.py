"""Kept sets as ids, in the forms that trainers hold them, and the bits that a set of ids stands for."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jsampler._arrays import rows, updates
from jsampler._arrays.libraries import array_namespace
from jsampler._call import host, limits
from jsampler._call.description import Shape
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler.results import KeptIds
from jsampler.sampling.op import SAMPLE
from pallas_kernels.spec.operands import Operands

_AMBIGUOUS = (
    "kept is a list whose rows could be ids, or the words of a bitmask. Pass a bitmask as one array, and ids as "
    "KeptIds(ids, count)."
)


def is_pair(kept: Any) -> bool:
    """Whether `kept` is `KeptIds`. Two arrays of different ranks can be nothing else, so they count as one too."""
    if not isinstance(kept, tuple | list) or len(kept) != 2:
        return False
    ranks = [getattr(x, "ndim", None) for x in kept]
    return hasattr(kept, "ids") or (None not in ranks and ranks[0] != ranks[1])


def has_ids(kept: Any, vocab: int, width: int) -> bool:
    """Whether `kept` lists ids, or else is flags or bits. The logits have `vocab` tokens in `width` columns."""
    if is_pair(kept) or not isinstance(kept, tuple | list):
        return is_pair(kept)
    if host.is_traced(kept):
        return False
    try:
        values = np.sort(jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, kept))
    except (TypeError, ValueError):  # Ragged rows, or None among them.
        return True
    if values.dtype.kind not in "iu" or not -(-vocab // 32) <= values.shape[-1] <= -(-width // 32):
        return values.dtype != bool
    has_repeats = ((np.diff(values) == 0) & (values[..., 1:] >= 0)).any()
    could_be_ids = not has_repeats and values.min() >= -1 and 0 <= values.max() < vocab
    if could_be_ids and getattr(jax.tree.leaves(kept)[0], "itemsize", 0) == 4:  # Only such arrays can be bits.
        raise ValueError(_AMBIGUOUS)
    return bool(could_be_ids)


def _from_lists(lists: Any, batch: Shape) -> KeptIds[np.ndarray]:
    """None stands for every token. A sequence may be shorter than the batch is long, and then ends in empty sets."""
    count, sets = np.zeros(batch, np.int32), {}

    def visit(item: Any, index: Shape) -> None:
        where = "kept" + "".join(f"[{i}]" for i in index)
        if item is None:
            count[index] = limits.INT32_MAX
        elif len(index) == len(batch):
            if (ids := host.integers(where, item)).ndim != 1:
                raise ValueError(f"{where} must be a list of ids or None, since the batch has shape {batch}")
            sets[index], count[index] = ids, len(ids)
        else:
            most = batch[len(index)]
            if not hasattr(item, "__len__") or len(item) > most or (not index and len(item) < most):
                raise ValueError(f"{where} must be a list of {most} entries, since the batch has shape {batch}")
            for i, inner in enumerate(item):
                visit(inner, (*index, i))

    visit(lists, ())
    longest = max(map(len, sets.values()), default=0)
    ids = np.full((*batch, 1 << max(longest - 1, 0).bit_length()), -1, np.int32)  # Few widths, so few compilations.
    for index, some in sets.items():
        ids[index][: len(some)] = some
    return KeptIds(ids, count)


def members(front: FrontEnd, kept: Any, batch: Shape, vocab: int) -> tuple[Any, Any]:
    """Each member of the sets once, among -1; and the size of each set that overflowed, or else 0.

    A set that overflowed has no members here.
    """
    pair = kept if is_pair(kept) else _from_lists(kept, batch)
    ids, count = front.integers("kept ids", pair[0]), front.integers("kept count", pair[1])
    if tuple(count.shape) != batch or tuple(ids.shape[:-1]) != batch or ids.ndim == len(batch) or ids.shape[-1] == 0:
        wanted, found = ", ".join(map(str, (*batch, "N"))), f"{tuple(ids.shape)} and {tuple(count.shape)}"
        raise ValueError(f"kept must have ids of shape ({wanted}) and a count of shape {batch}, got {found}")
    return front.run(_distinct, (vocab,), (), ids=ids, count=count)


def _distinct(vocab: int, ids: Any, count: Any) -> tuple[Any, Any]:
    xp = array_namespace(ids)
    overflowed = (count > ids.shape[-1]) | (count >= vocab)
    is_member = (rows.arange(ids.shape[-1], ids) < count[..., None]) & ~overflowed[..., None]
    ids = xp.sort(xp.where(is_member, rows.valid_ids(ids, vocab), -1), axis=-1)
    previous = xp.concat([xp.full_like(ids[..., :1], -1), ids[..., :-1]], axis=-1)
    return xp.where(ids == previous, -1, ids), xp.where(overflowed, count.clip(0, vocab), 0)


def may_overflow(front: FrontEnd, sizes: Any) -> bool:
    """False if the host can see that no set overflowed."""
    seen = front.values(sizes)
    return seen is None or bool(seen.any())


def as_bits(front: FrontEnd, kept: Any, inputs: Operands[Any], tokens: Any, width: int, options: Arguments) -> Any:
    """The sets of a call of `token_logprobs`. One that overflowed is the row's top tokens and its first scored one.

    `sample` finds those, with the call's own `options` and operands, and with a top-k of the set's size.
    """
    ids, sizes = members(front, kept, tuple(inputs.logits.shape[:-1]), width)
    if not getattr(sizes, "is_cuda", False) and not may_overflow(front, sizes):  # PyTorch's stream is not waited for.
        return front.run(_packed, (width,), (), ids=ids)
    filters = dict(temperature=1.0, top_k=sizes.clip(1), top_p=1.0, min_p=0.0)
    ranking = inputs.replace(tokens=None, top_n_sigma=None).named
    ranking |= front.converted({"key": front.any_key, "position": 0, **filters})
    top = front.execute(SAMPLE, Operands.of(ranking), {**options, "return_kept": True}).kept
    return front.run(_with_top, (width,), (), ids=ids, sizes=sizes, tokens=tokens, mask=top)


def _packed(width: int, ids: Any) -> Any:
    word, bit = rows.word_and_bit(ids)
    return updates.add_at(updates.zeros((*ids.shape[:-1], -(-width // 32)), ids), word, bit)


def _with_top(width: int, ids: Any, sizes: Any, tokens: Any, mask: Any) -> Any:
    xp, overflowed = array_namespace(ids), sizes[..., None] > 0
    scored = tokens[..., None] if tokens.ndim < ids.ndim else tokens[..., :1]
    ids = xp.concat([ids, xp.where(overflowed, rows.valid_ids(scored, width), -1)], axis=-1)
    return _packed(width, ids) | xp.where(overflowed, mask, 0)
