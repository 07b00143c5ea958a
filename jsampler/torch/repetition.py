"""Rules against repetition: a ban on n-grams, the DRY penalty, and CosyVoice's redraw for a stuck speech model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from jsampler._call.types import Implementation, Order
from jsampler.repetition import redraw, rules
from jsampler.results import SampleResult
from jsampler.torch._front_end import IN_TORCH, InTorch
from jsampler.torch._types import Bias, Device, FloatPerRow, Ids, IntegerPerRow, Mask, Seed, Slots
from jsampler.torch.history import History
from jsampler.torch.params import DEFAULT_PARAMS, Params


def no_repeat_ngram_mask(
    tokens: Annotated[Ids, "*B n"],
    ngram_size: IntegerPerRow,
    vocab_size: int,
    *,
    mask: Mask | None = None,
    draft_tokens: Annotated[Ids, "*B S"] | None = None,
    window: IntegerPerRow | Sequence[int | None] | None = None,
    exempt_ids: Annotated[Ids, "m, or *B m"] | None = None,
    device: Device = None,
) -> Annotated[Tensor, "*B W, or *B S+1 W"]:
    """Bans each token that would complete an n-gram that the text already holds.

    >>> bin(jt.no_repeat_ngram_mask([0, 1, 0], 2, 4)[0])
    '0b1101'

    Args:
      tokens: `[B, n]`, the text so far. Padding with -1 may be anywhere.
      ngram_size: a scalar, or one for each request. A size of 0 bans nothing.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      draft_tokens: `[B, S]`. The result is then `[B, S + 1, ...]`, and position j sees the drafts before it.
      window: how many of the latest tokens, drafts included, the rule sees. None or -1 is all of them.
      exempt_ids: `[m]` or `[B, m]`, ids that this rule never bans. `mask` still may.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    front = InTorch.on(device, tokens, ngram_size, mask, draft_tokens, window, exempt_ids)
    return rules.no_repeat_ngram_mask(front, tokens, ngram_size, vocab_size, mask, draft_tokens, window, exempt_ids)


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
    device: Device = None,
) -> Annotated[Tensor, "*B V, or *B S+1 V"]:
    """The DRY penalty of llama.cpp, as a value for `bias=`.

    If the last L tokens, all after the latest breaker, were followed by t earlier in the text, and L is at least
    `allowed_length`, then t loses `multiplier * base ** (L - allowed_length)`, for the longest such L.

    >>> jt.dry_bias([0, 1, 2, 0, 1], 4, multiplier=0.5).tolist()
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
      device: where the result goes, if no argument is a tensor.

    Returns:
      Float32 `[B, V]`. A row is NaN if one of its numbers is on the device and out of range.
    """
    front = InTorch.on(device, tokens, multiplier, base, allowed_length, breakers, draft_tokens, window)
    numbers = {"multiplier": multiplier, "base": base, "allowed_length": allowed_length, "window": window}
    return rules.dry_bias(front, tokens, vocab_size, breakers, draft_tokens, **numbers)


def sample_with_redraw(
    seed: Seed,
    logits: Annotated[Tensor, "*B V"],
    recent: Annotated[Ids, "*B n"],
    params: Params = DEFAULT_PARAMS,
    *,
    repeats: IntegerPerRow = 1,
    position: IntegerPerRow | None = None,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> SampleResult[Tensor]:
    """`sample`, but a token that is frequent in `recent` is drawn again, with no filter and new noise.

    >>> jt.sample_with_redraw(None, torch.tensor([[0.0, 50.0]]), [[1]]).tokens.tolist()
    [1]

    Args:
      seed: as in `sample`.
      logits: `[..., V]`.
      recent: `[B, n]`, the window of each row's latest tokens, padded with -1.
      params: of the first draw. The second keeps all but the filters.
      repeats: how often a token must be in `recent` to be drawn again. 0 turns a row's redraw off.
      position, vocab_size, history, bias, mask, order, slots, truncate, noise_dtype, implementation: as in `sample`.

    Returns:
      The final `tokens`, and the `status` of the first draw.
    """
    given = dict(
        key=seed, logits=logits, params=params, position=position, history=history, bias=bias, mask=mask, slots=slots
    )
    return redraw.sample_with_redraw(
        IN_TORCH, given, recent=recent, repeats=repeats, vocab_size=vocab_size, order=order, truncate=truncate,
        noise_dtype=noise_dtype, implementation=implementation,
    )  # fmt: skip


def redraw_logits(
    logits: Annotated[Tensor, "*B V"],
    recent: Annotated[Ids, "*B n"],
    params: Params = DEFAULT_PARAMS,
    *,
    repeats: IntegerPerRow = 1,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
) -> Annotated[Tensor, "*B V"]:
    """The logprobs of what `sample_with_redraw` draws, to verify drafts against.

    >>> jt.redraw_logits(torch.zeros(2), [0]).exp().round(decimals=2).tolist()
    [0.25, 0.75]

    Args:
      logits: `[..., V]`.
      recent: `[B, n]`, the window of each row's latest tokens, padded with -1.
      params: of the first draw. The second keeps all but the filters.
      repeats: how often a token must be in `recent` to be drawn again. 0 turns a row's redraw off.
      vocab_size, history, bias, mask, order: as in `process_logits`.

    Returns:
      `[B, V]`, with -inf for a token that cannot be drawn.
    """
    given = dict(logits=logits, params=params, history=history, bias=bias, mask=mask)
    return redraw.redraw_logits(IN_TORCH, given, recent=recent, repeats=repeats, vocab_size=vocab_size, order=order)
