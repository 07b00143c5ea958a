"""Mask, bias and penalties, and each request's parameters made safe."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._arrays import bits
from jsampler.xla.derivatives import known
from jsampler.xla.paths import latest_drafts, path_lengths, with_drafts_counted
from pallas_kernels.spec.operands import PENALTIES, Operands
from pallas_kernels.spec.options import GREEDY_BELOW, UNLIMITED, Options
from pallas_kernels.spec.record import Entry, Kind
from pallas_kernels.spec.soft_cap import SoftCap

_FLOAT32 = np.finfo(np.float32)


def _is_legal(entry: Entry, x: jax.Array, has_history: bool) -> jax.Array:
    assert entry.legal is not None
    if entry.neutral is not None and not has_history:
        return x == entry.neutral
    if entry.kind is Kind.COUNTERS:  # The limit must fit the type.
        return (x >= 0) & (x <= np.array(min(entry.legal.greatest, np.iinfo(x.dtype).max), x.dtype))
    return (x >= entry.legal.least) & (x <= entry.legal.greatest)


def out_of_range(operands: Operands[jax.Array]) -> jax.Array:
    """`[B, 1]`: whether a request has a real number, a counter or an index that is not allowed."""
    bad = jnp.zeros((1, 1), bool) if operands.bad_index is None else operands.bad_index[:, None]
    for entry, x in operands.items():
        if entry.legal and entry.kind in (Kind.REALS, Kind.COUNTERS):
            bad = bad | ~_is_legal(entry, x[:, None], operands.has(Operands.counts))
    return bad


class Rules(NamedTuple):
    """Arrays `[B, 1]`. A row with a bad parameter is greedy, and a greedy row has k = 1 and is not scaled."""

    temperature: jax.Array
    scale: jax.Array
    k: jax.Array
    p: jax.Array
    min_p: jax.Array
    greedy: jax.Array
    bad: jax.Array
    n_sigma: jax.Array | None = None

    @staticmethod
    def read(operands: Operands[jax.Array], options: Options) -> Rules:
        bad, one = out_of_range(operands), jnp.ones((1, 1), jnp.float32)
        if operands.inv_temperature is not None:
            scale = jnp.where(bad, 1, operands.inv_temperature[:, None])
            return Rules(one, scale, jnp.where(bad, 1, _top_k(operands.topk, options.vocab)), one, 0 * one, bad, bad)

        temperature, p, min_p = (x[:, None] for x in (operands.temperature, operands.top_p, operands.min_p))
        k = _top_k(operands.top_k, options.vocab)
        n_sigma = None if operands.top_n_sigma is None else operands.top_n_sigma[:, None]
        if not options.truncate:
            bad = bad | (k != UNLIMITED) | (p < 1) | (min_p > 0) | (n_sigma is not None and n_sigma > 0)
        greedy = bad | (temperature < GREEDY_BELOW)
        temperature, p = jnp.where(greedy, 1, temperature), jnp.where(greedy, 1, p)
        k = jnp.where(greedy | (p == 0), 1, k)
        n_sigma = None if n_sigma is None or not options.truncate else jnp.where(bad, 0, n_sigma)
        return Rules(temperature, 1 / temperature, k, p, jnp.where(bad, 0, min_p), greedy, bad, n_sigma)


def _top_k(given: jax.Array, vocab: int) -> jax.Array:
    k = jnp.clip(given[:, None], 0, vocab).astype(jnp.int32)
    return jnp.where((k == 0) | (k == vocab), UNLIMITED, k)


def with_safe_penalties(operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """A bad penalty is switched off, as is any in a call without a history."""
    if not operands.has(Operands.repetition_penalty):
        return operands
    safe = {
        entry.name: jnp.where(_is_legal(entry, x, operands.has(Operands.counts)), x, np.float32(entry.neutral))
        for entry, x in zip(PENALTIES, operands.penalties, strict=False)
    }
    return operands.replace(**safe)


def as_flags(mask: jax.Array, width: int) -> jax.Array:
    return mask if mask.dtype == bool else bits.pad_to(bits.unpack(mask, width), width)


def _history(operands: Operands[jax.Array], stored: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which tokens were seen, and their counts in the output, at each row, once the drafts on its path are emitted."""
    _, rows, width = operands.logits.shape
    counts = jnp.broadcast_to(stored[:, None], (stored.shape[0], rows, width))
    if operands.seen is not None:
        seen = as_flags(operands.seen, width)[:, None]
        if rows == 1:
            return seen, counts
        counts = with_drafts_counted(operands, counts)
        return seen | (counts > 0), counts

    assert operands.recent is not None
    recent, window = operands.recent[:, None], operands.recent.shape[-1]
    if rows == 1:
        return bits.flags_at(recent, width), counts
    index = jnp.arange(window, dtype=jnp.int32)[None, None]
    pushed_out = index < path_lengths(operands)[..., None]
    was_counted = index >= window - operands.num_output[:, None, None]
    drafts = latest_drafts(operands, min(window, rows - 1))
    counts = bits.scatter_add(counts, drafts, 1)
    counts = bits.scatter_add(counts, jnp.where(pushed_out & was_counted, recent, -1), -1)
    text = jnp.concatenate([jnp.where(pushed_out, -1, recent), drafts], -1)
    return bits.flags_at(text, width), counts


def is_adjusted(operands: Operands[jax.Array]) -> bool:
    """Whether `processed_logits` does more than widen the logits and hide the padding."""
    steps = (operands.soft_cap, operands.bias, operands.row_bias, operands.bias_ids, operands.counts, operands.mask)
    return any(x is not None for x in steps)


def _capped(x: jax.Array, cap: jax.Array) -> jax.Array:
    """`SoftCap`, with the derivatives of its formula. Float64 logits, which only XLA takes, get the formula itself."""
    soft_cap = SoftCap(jnp, jax.lax.stop_gradient(cap))
    x = soft_cap.with_bans(x)
    applies = soft_cap.applies & jnp.isfinite(x)
    cap = jnp.where(applies, cap, 1).astype(x.dtype)
    formula = jnp.where(applies, cap * jnp.tanh(jnp.where(applies, x, 0) / cap), x)
    return formula if x.dtype == jnp.float64 else known(soft_cap.squashed(jax.lax.stop_gradient(x)), formula)


def unadjusted_logits(operands: Operands[jax.Array]) -> jax.Array:
    """`processed_logits` with the soft cap and the mask alone, of which top-n-sigma takes its deviation."""
    return processed_logits(operands.only(Operands.logits, Operands.soft_cap, Operands.mask, Operands.real))


def processed_logits(operands: Operands[jax.Array]) -> jax.Array:
    """The `[B, T, V]` logits that the filters see, NaN included. `operands` hold safe penalties."""
    x = operands.logits.astype(jnp.promote_types(operands.logits.dtype, jnp.float32))
    width = x.shape[-1]
    if operands.soft_cap is not None:
        x = _capped(x, operands.soft_cap[:, None, None])
    if operands.bias is not None:
        x = x + operands.bias[:, None].astype(x.dtype)
    if operands.row_bias is not None:
        x = x + operands.row_bias.astype(x.dtype)
    if operands.bias_ids is not None:
        ids, values = jnp.broadcast_arrays(operands.bias_ids, operands.bias_values.astype(x.dtype))
        x = x + bits.scatter_add(jnp.zeros((ids.shape[0], width), x.dtype), ids, values)[:, None]
    if operands.counts is not None:
        seen, counts = _history(operands, operands.counts)
        repetition, frequency, presence, *compound = (x[:, None, None] for x in operands.penalties)
        if compound:
            repetition = jnp.clip(repetition * compound[0] ** counts.astype(x.dtype), _FLOAT32.tiny, _FLOAT32.max)
        x = jnp.where(seen, jnp.where(x > 0, x / repetition, x * repetition), x)
        x = x - counts.astype(x.dtype) * frequency - jnp.where(counts > 0, presence, 0)
    for allowed in (operands.mask, operands.real):  # Last, so that a masked NaN or +inf leaves no trace.
        if allowed is not None:
            x = jnp.where(as_flags(allowed, width), x, -jnp.inf)
    return x
