"""Speculative decoding: drafting and verification. P is the target's distribution, and Q the drafter's."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from torch import Tensor

from jsampler._call.types import Implementation, LogprobsMode, Method, Order
from jsampler.results import DraftResult, PaddedDrafts, RejectionResult, SparseProbs, TreeResult
from jsampler.speculative import flat_drafts, op
from jsampler.torch._front_end import IN_TORCH, InTorch
from jsampler.torch._types import Bias, Device, FloatPerRow, Ids, IntegerPerRow, Mask, Seed, Slots, StopIds
from jsampler.torch.history import History
from jsampler.torch.params import DEFAULT_PARAMS, Params


def draft(
    seed: Seed,
    logits: Annotated[Tensor, "*B V"],
    params: Params = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow | None = None,
    step: IntegerPerRow | None = None,
    method: Method = "token",
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    return_probs: bool = True,
    max_probs: int | None = None,
    token_map: Annotated[Ids, "V"] | None = None,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> DraftResult[Tensor]:
    """Draws a draft token, and returns with it the distribution that it was really drawn from.

    >>> drafted = jt.draft(None, torch.tensor([[0.0, -torch.inf]]), step=0)
    >>> drafted.tokens.tolist(), drafted.probs.tolist()
    ([0], [[1.0, 0.0]])

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      logits: the drafter's, `[..., V]`.
      position: that of the round's first new token, which a seed requires.
      step: which draft of the round this is, from 0. It is required.
      method: the one that `rejection_sample` will be given. "coupled" needs a seed.
      params, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_probs, max_probs, token_map, truncate, noise_dtype, implementation: as in `jsampler.draft`.

    Returns:
      What `sample` returns, and `.probs` for `rejection_sample`: `[..., V]`, or `SparseProbs` with `max_probs`.
    """
    given = dict(
        key=seed, logits=logits, step=step, params=params, position=position, history=history, bias=bias, mask=mask,
        slots=slots, token_map=token_map,
    )  # fmt: skip
    return op.draft(
        IN_TORCH, given, method=method, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs,
        logprobs_mode=logprobs_mode, return_kept=return_kept, max_kept=max_kept, return_probs=return_probs,
        max_probs=max_probs, truncate=truncate, noise_dtype=noise_dtype, implementation=implementation,
    )  # fmt: skip


def sample_recovered(
    seed: Seed,
    target_probs: Annotated[Tensor, "*B V"],
    draft_tokens: Annotated[Tensor, "*B"],
    draft_probs: Annotated[Tensor, "*B V"] | SparseProbs[Any] | None = None,
    *,
    position: IntegerPerRow | None = None,
    step: IntegerPerRow = 0,
    vocab_size: int | None = None,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B"]:
    """Draws the token that replaces a rejected draft, from `max(P - Q, 0)`.

    >>> jt.sample_recovered(None, torch.tensor([[0.0, 0.9, 0.1]]), torch.tensor([1])).tolist()
    [2]

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      target_probs: P, `[..., V]`.
      draft_tokens: `[...]`.
      draft_probs: Q, as `[..., V]` or `SparseProbs`, or None if it is all on the draft.
      step: the rejected draft's place in its round.
      position: a scalar or `[B]`, which a seed requires. Each position has noise of its own.
      vocab_size, noise_dtype, implementation: as in `jsampler.sample_recovered`.

    Returns:
      Int64 tokens `[...]`.
    """
    given = dict(
        key=seed, probs=target_probs, draft_tokens=draft_tokens, draft_probs=draft_probs, position=position, step=step
    )
    return op.sample_recovered(
        IN_TORCH, given, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation
    )


def rejection_sample(
    seed: Seed,
    target_logits: Annotated[Tensor, "*B S+1 V"],
    draft_tokens: Annotated[Tensor, "*B S"],
    draft_probs: Annotated[Tensor, "*B S V"] | SparseProbs[Any] | None = None,
    params: Params = DEFAULT_PARAMS,
    *,
    num_drafts: IntegerPerRow | None = None,
    method: Method = "token",
    position: IntegerPerRow | None = None,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    stop_ids: StopIds | None = None,
    draft_logits: Annotated[Tensor, "*B S V"] | None = None,
    draft_temperature: FloatPerRow | None = None,
    target_rows: Annotated[Ids, "*B S+1"] | None = None,
    draft_rows: Annotated[Ids, "*B S"] | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> RejectionResult[Tensor]:
    """Emits each request's accepted drafts and one more token, so that the output follows the target exactly.

    >>> target_logits = 99 * torch.eye(4)[None, :3]
    >>> jt.rejection_sample(None, target_logits, torch.tensor([[0, 3]])).tokens.tolist()
    [[0, 1, -1]]

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      target_logits: `[B, S + 1, V]`. Row j is the target's prediction after j drafts.
      draft_tokens: `[B, S]`.
      draft_probs: from `draft`, as `[B, S, V]` or as `SparseProbs` of `[B, S, N]`; or None if the drafter is
        deterministic.
      method: "token", "block" or "coupled". "coupled" needs the seed that `draft` had.
      position: that of the round's first new token, which a seed requires.
      draft_logits: in place of `draft_probs`, for drafts that were drawn with a temperature and nothing else.
      draft_temperature: that temperature, which `draft_logits` requires.
      params, num_drafts, vocab_size, history, bias, mask, order, slots, stop_ids, target_rows, draft_rows,
        num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation: as in
        `jsampler.rejection_sample`.

    Returns:
      `.tokens` `[B, S + 1]` padded with -1, `.num_tokens` and `.status`, with `.logprobs` and `.kept` if asked for.
    """
    given = dict(
        key=seed, logits=target_logits, draft_tokens=draft_tokens, draft_probs=draft_probs, num_drafts=num_drafts,
        params=params, position=position, history=history, bias=bias, mask=mask, slots=slots, stop_ids=stop_ids,
        draft_logits=draft_logits, draft_temperature=draft_temperature, target_rows=target_rows, draft_rows=draft_rows,
    )  # fmt: skip
    return op.rejection_sample(
        IN_TORCH, given, method=method, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs,
        logprobs_mode=logprobs_mode, return_kept=return_kept, max_kept=max_kept, truncate=truncate,
        noise_dtype=noise_dtype, implementation=implementation,
    )  # fmt: skip


def verify_tree(
    seed: Seed,
    target_logits: Annotated[Tensor, "*B T V"],
    draft_tokens: Annotated[Tensor, "*B T"],
    parents: Annotated[Ids, "T, or *B T"],
    params: Params = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow | None = None,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    stop_ids: StopIds | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> TreeResult[Tensor]:
    """Emits what plain `sample` would, for as long as the tree has the next token.

    >>> target_logits = 99 * torch.eye(4)[None, [2, 0, 3]]
    >>> jt.verify_tree(None, target_logits, torch.tensor([[0, 1, 2]]), [-1, 0, 0]).tokens.tolist()
    [[2, 3, -1]]

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      target_logits: `[B, T, V]`, the target's prediction after each of T nodes. Node 0 is the root.
      draft_tokens: `[B, T]`, each node's token. The root's is ignored.
      parents: `[B, T]`, or `[T]` for all requests. A parent precedes its node, and -1 marks padding.
      position: that of the round's first new token, which a seed requires.
      params, vocab_size, history, bias, mask, order, slots, stop_ids, num_logprobs, logprobs_mode, return_kept,
        max_kept, truncate, noise_dtype, implementation: as in `jsampler.verify_tree`.

    Returns:
      `.tokens` and the `.nodes` that they were drawn at, both `[B, T]` padded with -1; `.num_tokens` and `.status`;
      and `.logprobs` and `.kept` for each of the tokens, if they were asked for.
    """
    given = dict(
        key=seed, logits=target_logits, node_tokens=draft_tokens, parents=parents, params=params, position=position,
        history=history, bias=bias, mask=mask, slots=slots, stop_ids=stop_ids,
    )  # fmt: skip
    return op.verify_tree(
        IN_TORCH, given, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, max_kept=max_kept, truncate=truncate, noise_dtype=noise_dtype,
        implementation=implementation,
    )  # fmt: skip


def unflatten_drafts(
    target_logits: Annotated[Tensor, "N+B V"],
    draft_tokens: Annotated[Ids, "N"],
    cu_num_drafts: Annotated[Ids, "B"],
    max_drafts: int,
    *,
    draft_probs: Annotated[Tensor, "N V"] | SparseProbs[Any] | None = None,
    bonus_logits: Annotated[Tensor, "B V"] | None = None,
    device: Device = None,
) -> PaddedDrafts[Tensor]:
    """Converts an engine's flat layout into the arguments of `rejection_sample`. It copies the rows.

    >>> jt.unflatten_drafts(torch.zeros(5, 10), [7, 8, 9], [1, 3], 2).draft_tokens.tolist()
    [[7, -1], [8, 9]]

    Args:
      target_logits: `[N + B, V]`, each request's draft rows and then its bonus row; `[N, V]` with `bonus_logits`.
      draft_tokens: `[N]`, all the requests' drafts.
      cu_num_drafts: `[B]`, the running total of the draft counts, with no leading 0.
      max_drafts: S, at least the largest count.
      draft_probs: `[N, V]`, or `SparseProbs` with N rows.
      bonus_logits: `[B, V]`.
      device: where the result goes, if no argument is a tensor.

    Returns:
      The logits, tokens and probabilities, padded to S drafts, and each request's count.
    """
    front = InTorch.on(device, target_logits, draft_tokens, cu_num_drafts, draft_probs, bonus_logits)
    return flat_drafts.unflatten_drafts(
        front, target_logits, draft_tokens, cu_num_drafts, max_drafts, draft_probs, bonus_logits
    )
