"""The samplers. Each is its namesake in `jsampler`, with `seed` standing for `seed_keys(seed)`.

A seed is an integer, from which each row derives its own key, or an int64 tensor with one per row. It needs a
`position`. With None or a `torch.Generator` in its place, every call has fresh noise.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from jsampler import results
from jsampler._core import limits, required, speculation
from jsampler._core.types import Implementation, LogprobsMode, Method, Order
from jsampler.results import DraftResult, RejectionResult, SampleResult, TreeResult
from jsampler.torch import seeds
from jsampler.torch.calling import run
from jsampler.torch.history import History
from jsampler.torch.inputs import gather, gather_with, torch_params
from jsampler.torch.params import DEFAULT_PARAMS, Params, number
from jsampler.torch.types import Bias, FloatPerRow, Ids, IntegerPerRow, Mask, Seed, Slots, StopIds


def sample(
    seed: Seed,
    logits: Annotated[Tensor, "*B V"],
    params: Params = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow | None = None,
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
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> SampleResult[Tensor]:
    """Draws a token from each row, after the mask, bias, penalties, temperature and filters.

    >>> logits = torch.tensor([[1.0, 40.0, 2.0]])
    >>> sample(None, logits).tokens.tolist(), sample(7, logits, position=0).tokens.tolist()
    ([1], [1])

    The other arguments are those of `jsampler.sample`.

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      logits: `[..., V]`.
      params: numbers, or tensors with a value per row.
      position: a scalar or `[B]`, which a seed requires. Each position has noise of its own.
      logprobs_mode: None stands for "raw_logprobs", but a call that returns logprobs and a kept set must name it.

    Returns:
      Int64 `.tokens` and int32 `.status`, both `[...]`, with `.logprobs` and `.kept` if they were asked for.
    """
    logprobs_mode = required.sampler_mode(logprobs_mode, num_logprobs, return_kept, max_kept)
    seed, position = seeds.resolve(seed, position, logits)
    params = torch_params(params)
    inputs = gather_with(params, history, bias, logits=logits, mask=mask, key=seed, position=position, slots=slots)
    return results.sample_result(run(
        "sample", inputs, vocab_size=vocab_size, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, noise_dtype=noise_dtype, implementation=implementation,
        max_kept=max_kept, order=order, truncate=params.may_truncate() if truncate is True else truncate,
    ))  # fmt: skip


def process_logits(
    logits: Annotated[Tensor, "*B V"],
    params: Params = DEFAULT_PARAMS,
    *,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
) -> Annotated[Tensor, "*B V"]:
    """See `jsampler.process_logits`. The result is detached."""
    inputs = gather_with(torch_params(params), history, bias, logits=logits, mask=mask)
    return run("process_logits", inputs, order=order, vocab_size=vocab_size).logits


def random_sample(
    seed: Seed,
    probs: Annotated[Tensor, "*B V"],
    *,
    position: IntegerPerRow | None = None,
    vocab_size: int | None = None,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B"]:
    """Draws a token from each row of probabilities, which need not sum to 1.

    >>> random_sample(None, torch.tensor([[0.0, 0.0, 0.3]])).tolist()
    [2]

    The other arguments are those of `jsampler.random_sample`.

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      probs: `[..., V]`. NaN and negative values count as 0.
      position: a scalar or `[B]`, which a seed requires. Each position has noise of its own.

    Returns:
      Int64 tokens `[...]`.
    """
    seed, position = seeds.resolve(seed, position, probs)
    inputs = gather(probs=probs, key=seed, position=position)
    return run(
        "random_sample", inputs, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation
    ).tokens


def topk_gumbel_sample(
    logits: Annotated[Tensor, "*B V"],
    noise: Annotated[Tensor, "*B V"],
    topk: IntegerPerRow = 50,
    inv_temperature: FloatPerRow = 1.0,
    *,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B 1"]:
    """Int64 tokens `[B, 1]`. See `jsampler.topk_gumbel_sample`."""
    inputs = gather(logits=logits, uniform=noise, topk=topk, inv_temperature=inv_temperature)
    return run("topk_gumbel_sample", inputs, implementation=implementation).tokens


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
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> DraftResult[Tensor]:
    """Draws a draft token, and returns with it the distribution that it was really drawn from.

    >>> drafted = draft(None, torch.tensor([[0.0, -torch.inf]]), step=0)
    >>> drafted.tokens.tolist(), drafted.probs.tolist()
    ([0], [[1.0, 0.0]])

    The other arguments are those of `jsampler.draft`.

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      logits: the drafter's, `[..., V]`.
      position: that of the round's first new token, which a seed requires.
      step: which draft of the round this is, from 0. It is required.
      method: the one that `rejection_sample` will be given. "coupled" needs a seed.

    Returns:
      What `sample` returns, and `.probs` `[..., V]` for `rejection_sample`.
    """
    step = required.draft_step(step)
    logprobs_mode = required.sampler_mode(logprobs_mode, num_logprobs, return_kept, max_kept)
    seeds.require_shared_noise(seed, method)
    seed, position = seeds.resolve(seed, position, logits)
    params = torch_params(params)
    inputs = gather_with(
        params, history, bias, logits=logits, mask=mask, key=seed, position=position, step=step, slots=slots
    )
    return results.draft_result(run(
        "draft", inputs, method=method, vocab_size=vocab_size, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, return_probs=return_probs, noise_dtype=noise_dtype, implementation=implementation,
        max_kept=max_kept, order=order, truncate=params.may_truncate() if truncate is True else truncate,
    ))  # fmt: skip


def sample_recovered(
    seed: Seed,
    target_probs: Annotated[Tensor, "*B V"],
    draft_tokens: Annotated[Tensor, "*B"],
    draft_probs: Annotated[Tensor, "*B V"] | None = None,
    *,
    position: IntegerPerRow | None = None,
    step: IntegerPerRow = 0,
    vocab_size: int | None = None,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B"]:
    """Draws the token that replaces a rejected draft, from `max(P - Q, 0)`.

    >>> sample_recovered(None, torch.tensor([[0.0, 0.9, 0.1]]), torch.tensor([1])).tolist()
    [2]

    The other arguments are those of `jsampler.sample_recovered`.

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      target_probs: P, `[..., V]`.
      draft_tokens: `[...]`.
      draft_probs: Q, `[..., V]`, or None if it is all on the draft.
      position: a scalar or `[B]`, which a seed requires. Each position has noise of its own.

    Returns:
      Int64 tokens `[...]`.
    """
    seed, position = seeds.resolve(seed, position, target_probs)
    inputs = gather(
        probs=target_probs, draft_tokens=draft_tokens, draft_probs=draft_probs, key=seed, position=position, step=step
    )
    return run(
        "sample_recovered", inputs, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation
    ).tokens


def rejection_sample(
    seed: Seed,
    target_logits: Annotated[Tensor, "*B S+1 V"],
    draft_tokens: Annotated[Tensor, "*B S"],
    draft_probs: Annotated[Tensor, "*B S V"] | None = None,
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
    >>> rejection_sample(None, target_logits, torch.tensor([[0, 3]])).tokens.tolist()
    [[0, 1, -1]]

    The other arguments are those of `jsampler.rejection_sample`.

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      target_logits: `[B, S + 1, V]`. Row j is the target's prediction after j drafts.
      draft_tokens: `[B, S]`.
      draft_probs: `[B, S, V]` from `draft`, or None if the drafter is deterministic.
      method: "token", "block" or "coupled". "coupled" needs the seed that `draft` had.
      position: that of the round's first new token, which a seed requires.
      draft_logits: in place of `draft_probs`, for drafts that were drawn with a temperature and nothing else.
      draft_temperature: that temperature, which `draft_logits` requires.

    Returns:
      `.tokens` `[B, S + 1]` padded with -1, `.num_tokens` and `.status`, with `.logprobs` and `.kept` if asked for.
    """
    logprobs_mode = required.sampler_mode(logprobs_mode, num_logprobs, return_kept, max_kept)
    seeds.require_shared_noise(seed, method)
    seed, position = seeds.resolve(seed, position, target_logits)
    params = torch_params(params)
    inputs = gather_with(
        params, history, bias, logits=target_logits, draft_tokens=draft_tokens, draft_probs=draft_probs, mask=mask,
        key=seed, position=position, slots=slots, stop_ids=stop_ids, draft_logits=draft_logits,
        draft_temperature=speculation.temperature(draft_temperature, draft_logits), target_rows=target_rows,
        draft_rows=draft_rows,
    )  # fmt: skip
    most = speculation.most_drafts(inputs)
    inputs.named["num_drafts"] = most if num_drafts is None else number("num_drafts", num_drafts)
    inputs.named.update(speculation.row_counts(inputs))
    asked = inputs.num_drafts
    if asked > most if type(asked) is int else isinstance(asked, np.ndarray) and (asked > most).any():
        raise limits.out_of_range("num_drafts", f"{asked} for {most} drafts")
    return results.rejection_result(run(
        "rejection_sample", inputs, method=method, vocab_size=vocab_size, num_logprobs=num_logprobs,
        logprobs_mode=logprobs_mode, return_kept=return_kept, noise_dtype=noise_dtype, implementation=implementation,
        max_kept=max_kept, order=order, truncate=params.may_truncate() if truncate is True else truncate,
    ))  # fmt: skip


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
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> TreeResult[Tensor]:
    """Emits what plain `sample` would, for as long as the tree has the next token.

    >>> target_logits = 99 * torch.eye(4)[None, [2, 0, 3]]
    >>> verify_tree(None, target_logits, torch.tensor([[0, 1, 2]]), [-1, 0, 0]).tokens.tolist()
    [[2, 3, -1]]

    The other arguments are those of `jsampler.verify_tree`.

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      target_logits: `[B, T, V]`, the target's prediction after each of T nodes. Node 0 is the root.
      draft_tokens: `[B, T]`, each node's token. The root's is ignored.
      parents: `[B, T]`, or `[T]` for all requests. A parent precedes its node, and -1 marks padding.
      position: that of the round's first new token, which a seed requires.

    Returns:
      `.tokens` and the `.nodes` that they were drawn at, both `[B, T]` padded with -1; `.num_tokens` and `.status`.
    """
    seed, position = seeds.resolve(seed, position, target_logits)
    params = torch_params(params)
    inputs = gather_with(
        params, history, bias, logits=target_logits, node_tokens=draft_tokens, parents=parents, mask=mask, key=seed,
        position=position, slots=slots, stop_ids=stop_ids,
    )  # fmt: skip
    return results.tree_result(run(
        "verify_tree", inputs, vocab_size=vocab_size, order=order, noise_dtype=noise_dtype,
        implementation=implementation, truncate=params.may_truncate() if truncate is True else truncate,
    ))  # fmt: skip
