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
    """See `jsampler.sample`."""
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
    """See `jsampler.random_sample`."""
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
    """See `jsampler.draft`."""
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
    """See `jsampler.sample_recovered`."""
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
    """See `jsampler.rejection_sample`."""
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
    """See `jsampler.verify_tree`."""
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
