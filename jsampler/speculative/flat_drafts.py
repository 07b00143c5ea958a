"""Converts an engine's flat layout of drafts into rows that are padded to one length."""

from __future__ import annotations

from typing import Any

import numpy as np

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace, device
from jsampler._call import host, limits
from jsampler._call.front_end import FrontEnd
from jsampler.results import PaddedDrafts, SparseProbs


def _check_shapes(logits: Any, tokens: Any, ends: Any, probs: Any, ids: Any, bonus: Any) -> None:
    if tokens.ndim != 1 or ends.ndim != 1:
        shapes = f"{tuple(tokens.shape)} and {tuple(ends.shape)}"
        raise ValueError(f"draft_tokens and cu_num_drafts must have one axis, got {shapes}")
    total, batch = tokens.shape[0], ends.shape[0]
    for name, x, count in (
        ("target_logits", logits, total + batch * (bonus is None)),
        ("draft_probs", probs, total),
        ("draft_probs.ids", ids, total),
        ("bonus_logits", bonus, batch),
    ):
        if x is not None and (x.ndim != 2 or x.shape[0] != count):
            raise ValueError(
                f"{name} must have shape [{count}, V] for {total} drafts and {batch} requests, got {tuple(x.shape)}"
            )
    if bonus is not None and bonus.shape[1] != logits.shape[1]:
        raise ValueError(f"bonus_logits must have the {logits.shape[1]} columns of target_logits, got {bonus.shape[1]}")


def unflatten_drafts(
    front: FrontEnd,
    target_logits: Any,
    draft_tokens: Any,
    cu_num_drafts: Any,
    max_drafts: int,
    draft_probs: Any,
    bonus_logits: Any,
) -> PaddedDrafts[Any]:
    max_drafts = limits.static_integer("max_drafts", max_drafts, 0)
    ids, draft_probs = draft_probs if isinstance(draft_probs, SparseProbs) else (None, draft_probs)
    arrays = {
        "logits": front.array("target_logits", target_logits),
        "tokens": front.integers("draft_tokens", draft_tokens),
        "ends": front.integers("cu_num_drafts", cu_num_drafts),
        "probs": None if draft_probs is None else front.array("draft_probs", draft_probs),
        "ids": None if ids is None else front.integers("draft_probs.ids", ids),
        "bonus": None if bonus_logits is None else front.array("bonus_logits", bonus_logits),
    }
    _check_shapes(**arrays)
    if limits.is_host(cu_num_drafts) and not host.is_traced(cu_num_drafts):
        total = len(arrays["tokens"])
        steps = np.diff(host.integers("cu_num_drafts", cu_num_drafts), prepend=0)
        if np.any((steps < 0) | (steps > max_drafts)) or steps.sum() > total:
            raise ValueError(f"cu_num_drafts must rise by 0 to {max_drafts} up to {total}, got {cu_num_drafts}")
    return PaddedDrafts(*front.run(_unflatten, (max_drafts,), arrays["ends"].shape, **arrays))


def _rows_or(fill: Any, flat: Any, index: Any, is_real: Any) -> Any:
    """`flat[index]` where `is_real`, and `fill` elsewhere. No index reads outside `flat`."""
    xp = array_namespace(flat)
    if flat.shape[0] == 0:
        flat = xp.zeros((1, *flat.shape[1:]), dtype=flat.dtype, device=device(flat))
    is_real = is_real & (index >= 0) & (index < flat.shape[0])
    taken = flat[index.clip(0, flat.shape[0] - 1)]
    return xp.where(is_real[..., None] if flat.ndim == 2 else is_real, taken, fill)


def _unflatten(max_drafts: int, logits: Any, tokens: Any, ends: Any, probs: Any, ids: Any, bonus: Any) -> Any:
    """Each array may have unused rows at its end."""
    xp = array_namespace(ends)
    starts = xp.concat([xp.zeros_like(ends[:1]), ends[:-1]])
    counts = ends - starts
    draft_index = rows.arange(max_drafts + 1, ends)
    index = starts[:, None] + draft_index
    is_draft = draft_index < counts[:, None]

    if bonus is None:
        earlier_bonus_rows = rows.arange(ends.shape[0], ends)[:, None]
        target_rows = xp.where(is_draft, index, ends[:, None]) + earlier_bonus_rows
        logits = logits[target_rows.clip(0, logits.shape[0] - 1)]
    else:
        logits = _rows_or(bonus[:, None], logits, index, is_draft)
    index, is_draft = index[:, :-1], is_draft[:, :-1]
    tokens = xp.where((tokens >= 0) & (tokens < limits.INT32_MAX), tokens, -1)
    probs = None if probs is None else _rows_or(0, probs, index, is_draft)
    probs = probs if ids is None else SparseProbs(_rows_or(-1, ids, index, is_draft), probs)
    return logits, _rows_or(-1, tokens, index, is_draft), probs, counts
