"""Drafters with a vocabulary of their own. Their logits are moved to the target's ids before anything else."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace
from jsampler._call import limits
from jsampler._call.front_end import Arguments, FrontEnd
from pallas_kernels.spec.operands import Operands

_LARGEST_ID = 2**28 - 1


def checked(front: FrontEnd, token_map: Any, length: int) -> Any:
    """`token_map` as an array for a drafter of `length` tokens."""
    ids = front.integers("token_map", token_map)
    if tuple(ids.shape) != (length,):
        raise ValueError(
            f"token_map must have shape ({length},), an id for each drafter's token; got {tuple(ids.shape)}"
        )
    return ids


def least_vocab(ids: np.ndarray) -> int:
    """The smallest vocabulary that holds the map's `ids`, which this checks."""
    if (is_bad := (ids < 0) | (ids > _LARGEST_ID)).any():
        raise ValueError(f"token_map must hold the target's ids, but token_map[{is_bad.argmax()}] is not one")
    values, counts = np.unique(ids, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"token_map has the id {values[counts.argmax()]} more than once. If it holds offsets, as EAGLE-3's d2t "
            "does, add arange(len(d2t)) to it."
        )
    return int(values[-1]) + 1


def target_vocab(inputs: Operands[Any], vocab_size: int | None, least: int | None) -> int:
    """The target's V: as it was given, or as an operand shows it, or else the `least` that the map needs."""
    mask, vocab = inputs.mask, least
    if vocab_size is not None:
        vocab = limits.static_integer("vocab_size", vocab_size, 1, _LARGEST_ID + 1)
    elif shown := [x for x in (inputs.counts, inputs.bias, mask) if x is not None and x.ndim]:
        is_bits = shown[0] is mask and "bool" not in str(mask.dtype)
        vocab = shown[0].shape[-1] * (32 if is_bits else 1)
    if vocab is None:
        raise TypeError("vocab_size is required beside a token_map that is traced or captured: pass the target's")
    if least is not None and vocab < least:
        raise ValueError(f"token_map has the id {least - 1}, but the target's vocabulary has {vocab} tokens")
    return vocab


def inverted(vocab: int, token_map: Any) -> Any:
    """For each of the target's ids, the drafter's token that maps to it, or -1."""
    places = array_namespace(token_map).where((token_map >= 0) & (token_map < vocab), token_map, vocab)
    return rows.scatter_max(vocab, places, rows.arange(token_map.shape[0], token_map))


def spread(logits: Any, token_rows: Any) -> Any:
    """The drafter's logits at the target's ids, and -inf at the others. `token_rows` is the `inverted` map."""
    is_mapped = (token_rows >= 0)[(None,) * (logits.ndim - 1)]
    return array_namespace(logits).where(is_mapped, logits[..., token_rows], -math.inf)


def _mapped(vocab: int, logits: Any, token_map: Any) -> Any:
    return spread(logits, inverted(vocab, token_map))


def apply(front: FrontEnd, token_map: Any, inputs: Operands[Any], options: Arguments) -> None:
    """Replaces the logits of `inputs`. A GPU is waited for only if nothing else gives the target's V."""
    logits, vocab_size = inputs.logits, options["vocab_size"]
    if options.get("vocab_axis_name") is not None:
        raise ValueError("token_map needs the drafter's whole vocabulary, so it cannot go with vocab_axis_name")
    if not logits.ndim:  # The usual checks name that.
        return
    front = front.beside(logits)
    ids = checked(front, token_map, logits.shape[-1])
    is_known = vocab_size is not None or any(x is not None for x in (inputs.counts, inputs.bias, inputs.mask))
    seen = None if is_known and getattr(ids, "is_cuda", False) else front.values(ids)
    vocab = target_vocab(inputs, vocab_size, None if seen is None else least_vocab(seen))
    inputs.named["logits"] = front.run(_mapped, (vocab,), (), logits=logits, token_map=ids)
