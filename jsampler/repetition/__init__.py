"""Rules against repetition: a ban on n-grams, the DRY penalty, and CosyVoice's redraw for a stuck speech model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jsampler._call.types import (
    AxisName,
    Bias,
    FloatPerRow,
    Floats,
    Ids,
    Implementation,
    IntegerPerRow,
    Key,
    Mask,
    Order,
    Slots,
)
from jsampler._jax.front_end import IN_JAX
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.repetition import redraw, rules
from jsampler.results import SampleResult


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

    >>> bin(jsampler.no_repeat_ngram_mask([0, 1, 0], 2, 4)[0])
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

    >>> jsampler.dry_bias([0, 1, 2, 0, 1], 4, multiplier=0.5).tolist()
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


def sample_with_redraw(
    key: Key,
    logits: Annotated[Floats, "*B V"],
    recent: Annotated[Ids, "*B n"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    repeats: IntegerPerRow = 1,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> SampleResult[jax.Array]:
    """`sample`, but a token that is frequent in `recent` is drawn again, with no filter and new noise.

    >>> jsampler.sample_with_redraw(jax.random.key(0), jnp.array([[0.0, 50.0]]), [[1]]).tokens.tolist()
    [1]

    Args:
      key: one key, or one per row.
      logits: `[..., V]`.
      recent: `[B, n]`, the window of each row's latest tokens, padded with -1.
      params: of the first draw. The second keeps all but the filters.
      repeats: how often a token must be in `recent` to be drawn again. 0 turns a row's redraw off.
      position, vocab_size, history, bias, mask, order, slots, truncate, noise_dtype, implementation,
      batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      The final `tokens`, and the `status` of the first draw.
    """
    given = dict(
        key=key, logits=logits, params=params, position=position, history=history, bias=bias, mask=mask, slots=slots
    )
    return redraw.sample_with_redraw(
        IN_JAX, given, recent=recent, repeats=repeats, vocab_size=vocab_size, order=order, truncate=truncate,
        noise_dtype=noise_dtype, implementation=implementation, batch_axis_name=batch_axis_name,
        vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def redraw_logits(
    logits: Annotated[Floats, "*B V"],
    recent: Annotated[Ids, "*B n"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    repeats: IntegerPerRow = 1,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    vocab_axis_name: AxisName = None,
) -> Annotated[jax.Array, "*B V"]:
    """The logprobs of what `sample_with_redraw` draws, to verify drafts against or to train on.

    >>> jnp.exp(jsampler.redraw_logits(jnp.zeros(2), [0])).round(2).tolist()
    [0.25, 0.75]

    Args:
      logits: `[..., V]`.
      recent: `[B, n]`, the window of each row's latest tokens, padded with -1.
      params: of the first draw. The second keeps all but the filters.
      repeats: how often a token must be in `recent` to be drawn again. 0 turns a row's redraw off.
      vocab_size, history, bias, mask, order, vocab_axis_name: as in `process_logits`.

    Returns:
      `[B, V]`, with -inf for a token that cannot be drawn.
    """
    given = dict(logits=logits, params=params, history=history, bias=bias, mask=mask)
    return redraw.redraw_logits(
        IN_JAX, given, recent=recent, repeats=repeats, vocab_size=vocab_size, order=order,
        vocab_axis_name=vocab_axis_name,
    )  # fmt: skip
