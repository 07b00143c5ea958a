"""Rules against repeating a run of tokens: a ban on n-grams, and the DRY penalty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import jax

from jsampler._calls.by_request import IN_JAX
from jsampler._core.types import FloatPerRow, Ids, IntegerPerRow, Mask
from jsampler._ops.repetition import rules


def no_repeat_ngram_mask(
    tokens: Annotated[Ids, "*B n"],
    ngram_size: IntegerPerRow,
    vocab_size: int,
    *,
    mask: Mask | None = None,
    draft_tokens: Annotated[Ids, "*B S"] | None = None,
    window: IntegerPerRow | Sequence[int | None] | None = None,
    exempt_ids: Annotated[Ids, "m, or *B m"] | None = None,
) -> Annotated[jax.Array, "*B W, or *B S+1 W"]:
    """Bans each token that would complete an n-gram that the text already holds.

    >>> bin(no_repeat_ngram_mask([0, 1, 0], 2, 4)[0])
    '0b1101'

    Args:
      tokens: `[B, n]`, the text so far. Padding with -1 may be anywhere.
      ngram_size: a scalar, or one for each request. A size of 0 bans nothing.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      draft_tokens: `[B, S]`. The result is then `[B, S + 1, ...]`, and position j sees the drafts before it.
      window: how many of the latest tokens, drafts included, the rule sees. None or -1 is all of them.
      exempt_ids: `[m]` or `[B, m]`, ids that this rule never bans. `mask` still may.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    return rules.no_repeat_ngram_mask(IN_JAX, tokens, ngram_size, vocab_size, mask, draft_tokens, window, exempt_ids)


def dry_bias(
    tokens: Annotated[Ids, "*B n"],
    vocab_size: int,
    *,
    multiplier: FloatPerRow,
    base: FloatPerRow = 1.75,
    allowed_length: IntegerPerRow = 2,
    breakers: Annotated[Ids, "m, *B m, or *B m length"] = (),
    draft_tokens: Annotated[Ids, "*B S"] | None = None,
    window: IntegerPerRow | Sequence[int | None] | None = None,
) -> Annotated[jax.Array, "*B V, or *B S+1 V"]:
    """The DRY penalty of llama.cpp, as a value for `bias=`.

    If the last L tokens, all after the latest breaker, were followed by t earlier in the text, and L is at least
    `allowed_length`, then t loses `multiplier * base ** (L - allowed_length)`, for the longest such L.

    >>> dry_bias([0, 1, 2, 0, 1], 4, multiplier=0.5).tolist()
    [0.0, 0.0, -0.5, 0.0]

    Args:
      tokens: `[B, n]`, the text so far. Padding with -1 may be anywhere.
      vocab_size: V.
      multiplier: the loss for a repeat of `allowed_length` tokens. 0 turns a row off.
      base: the factor for each further token, at least 1.
      allowed_length: the shortest repeat that is penalised.
      breakers: ids `[2, 7]`, or sequences of ids `[[2, 7], [5]]`. By request, an array `[B, m]` or a list of sets for
        ids, and `[B, m, L]` for sequences. A breaker of one token loses nothing itself.
      draft_tokens: `[B, S]`. The result is then `[B, S + 1, ...]`, and position j sees the drafts before it.
      window: how many of the latest tokens, drafts included, the rule sees. None or -1 is all of them.

    Returns:
      Float32 `[B, V]`. A row is NaN if one of its numbers is on the device and out of range.
    """
    numbers = {"multiplier": multiplier, "base": base, "allowed_length": allowed_length, "window": window}
    return rules.dry_bias(IN_JAX, tokens, vocab_size, breakers, draft_tokens, **numbers)
