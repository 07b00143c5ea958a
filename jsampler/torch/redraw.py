"""CosyVoice's repetition-aware sampling, which frees a speech model that is stuck on one code."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from torch import Tensor

from jsampler._core.types import Implementation, Order
from jsampler._ops import redraw
from jsampler.results import SampleResult
from jsampler.torch import seeds
from jsampler.torch.by_request import InTorch
from jsampler.torch.calling import run
from jsampler.torch.functions import process_logits, sample
from jsampler.torch.history import History
from jsampler.torch.inputs import gather_with, torch_params
from jsampler.torch.params import DEFAULT_PARAMS, Params
from jsampler.torch.types import Bias, Ids, IntegerPerRow, Mask, Seed, Slots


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

    >>> sample_with_redraw(None, torch.tensor([[0.0, 50.0]]), [[1]]).tokens.tolist()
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
    seed, position = seeds.resolve(seed, position, logits)
    arrays: dict[str, Any] = {"position": position, "history": history, "bias": bias, "mask": mask, "slots": slots}
    static: dict[str, Any] = {"vocab_size": vocab_size, "noise_dtype": noise_dtype, "implementation": implementation}
    first = sample(seed, logits, params, order=order, truncate=truncate, **arrays, **static)
    inputs = gather_with(torch_params(params).replace(**redraw.NO_FILTERS), logits=logits, key=seed, **arrays)
    second = run("redraw", inputs, truncate=False, **static).tokens
    tokens = redraw.final_tokens(InTorch(second.device), first.tokens, first.status, second, recent, repeats)
    return SampleResult(tokens, first.status)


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

    >>> redraw_logits(torch.zeros(2), [0]).exp().round(decimals=2).tolist()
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
    options: dict[str, Any] = {"vocab_size": vocab_size, "history": history, "bias": bias, "mask": mask, "order": order}
    first = process_logits(logits, params, **options)
    second = process_logits(logits, params.replace(**redraw.NO_FILTERS), **options)
    return redraw.final_logprobs(InTorch(first.device), first, second, recent, repeats)
