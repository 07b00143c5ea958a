"""Differentiable logprobs, for trainers."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from torch import Tensor

from jsampler._core import kept as kept_sets
from jsampler._core import required
from jsampler._core.types import Implementation, LogprobsMode, Order
from jsampler.logprobs import Scores
from jsampler.results import KeptIds
from jsampler.torch import learned
from jsampler.torch.calling import run
from jsampler.torch.history import History
from jsampler.torch.inputs import gather_with, integers_on, torch_params
from jsampler.torch.kept_product import kept_product, sum_type
from jsampler.torch.launching import has_kernels
from jsampler.torch.params import DEFAULT_PARAMS, Params
from jsampler.torch.types import Bias, Mask
from jsampler.torch.wrappers import plain


def _members(kept: Any, rows: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Each member of the sets once, among -1, and which sets overflowed. Those have no members."""
    ids, count = integers_on(rows.device, "kept ids", kept[0]), integers_on(rows.device, "kept count", kept[1])
    kept_sets.check_shapes(tuple(ids.shape), tuple(count.shape), tuple(rows.shape[:-1]))
    overflowed, places = count > ids.shape[-1], torch.arange(ids.shape[-1], device=ids.device)
    is_member = (places < count.masked_fill(overflowed, 0)[..., None]) & (ids >= 0) & (ids < vocab)
    ids = torch.where(is_member, ids, -1).sort().values
    return torch.where((ids == ids.roll(1, -1)) & (places > 0), -1, ids), overflowed


def _as_bits(members: Tensor, width: int) -> Tensor:
    words = members.new_zeros((*members.shape[:-1], -(-width // 32)), dtype=torch.int32)
    return words.scatter_add(-1, members.clamp(min=0) // 32, (members >= 0).int() << (members % 32).int())


def _nan_in(rows: Tensor, scores: Scores) -> Scores:
    if isinstance(scores, tuple):
        return tuple(_nan_in(rows, x) for x in scores)
    return torch.where(rows if scores.ndim == rows.ndim else rows[..., None], torch.nan, scores)


def token_logprobs(
    logits: Annotated[Tensor, "*B V"],
    tokens: Annotated[Tensor, "*B, or *B n"],
    params: Params = DEFAULT_PARAMS,
    *,
    kept: Mask | KeptIds[Any] | None = None,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    logprobs_mode: LogprobsMode | None = None,
    return_entropy: bool = False,
    truncate: bool = True,
    implementation: Implementation = None,
) -> Scores:
    """The logprobs of `tokens` under the distribution that `sample` draws from.

    Gradients flow to the logits, and to a temperature or a bias that requires one.

    >>> token_logprobs(torch.zeros(1, 4), torch.tensor([3])).exp().tolist()
    [0.25]

    The other arguments are those of `jsampler.token_logprobs`.

    Args:
      logits: `[..., V]`.
      tokens: `[...]`, or `[..., n]` chosen ids.
      params: those of the rollout.
      kept: the rollout's kept set, which takes the place of min-p, top-k and top-p.
      logprobs_mode: that of the rollout. It is required with `params` and no `kept`; otherwise None stands for
        "processed_logprobs".

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, those and each row's entropy.
    """
    logprobs_mode = required.scoring_mode(logprobs_mode, params is not DEFAULT_PARAMS, kept)
    params, is_listed, overflowed = torch_params(params), kept_sets.is_listed(kept), None
    if not isinstance(bias, Tensor | None) and not torch.compiler.is_compiling():
        learned.refuse_in_lists(bias)
    inputs = gather_with(
        params, history, bias, logits=logits, tokens=tokens, mask=mask, kept=None if is_listed else kept
    )
    if is_listed and logits.ndim and logprobs_mode in ("processed_logprobs", "processed_logits"):
        members, overflowed = _members(kept, logits, logits.shape[-1])
        inputs.named["kept"] = _as_bits(members, logits.shape[-1])
    results = run(
        "token_logprobs", inputs, order=order, vocab_size=vocab_size, logprobs_mode=logprobs_mode,
        return_entropy=return_entropy, implementation=implementation,
        truncate=params.may_truncate() if truncate is True else truncate,
    )  # fmt: skip
    scores = (results.values, results.entropy) if return_entropy else results.values
    return scores if overflowed is None else _nan_in(overflowed, scores)


def kept_logprobs(
    hidden: Annotated[Tensor, "*B H"],
    weight: Annotated[Tensor, "V H"],
    tokens: Annotated[Tensor, "*B, or *B n"],
    kept: KeptIds[Any],
    params: Params = DEFAULT_PARAMS,
    *,
    return_entropy: bool = False,
    implementation: Implementation = None,
) -> Scores:
    """`token_logprobs(hidden @ weight.T, tokens, params, kept=kept)`, reading only the kept rows of `weight`.

    Gradients flow to `hidden` and `weight`, and to a temperature that requires one.

    >>> kept = KeptIds(ids=torch.tensor([[3, 1, -1]]), count=torch.tensor([2]))
    >>> kept_logprobs(torch.zeros(1, 8), torch.ones(4, 8), torch.tensor([3]), kept).exp().tolist()
    [0.5]

    Args:
      hidden: `[..., H]`.
      weight: the output layer, `[V, H]`.
      tokens: `[...]`, or `[..., n]` chosen ids.
      kept: what the rollout's `max_kept` returned.
      params: those of the rollout.
      return_entropy: whether to return each row's entropy too.
      implementation: as in `sample`.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, those and the entropy.
    """
    kept_sets.require_listed(kept)
    hidden, weight = plain("hidden", hidden), plain("weight", weight)
    for name, x in (("hidden", hidden), ("weight", weight)):
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype.itemsize < 2:
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} must be a tensor of float32 or bfloat16 or float16 or float64, got {found}")
    if weight.device != hidden.device:
        raise ValueError(f"weight is on {weight.device}, but hidden is on {hidden.device}")
    tokens = integers_on(hidden.device, "tokens", tokens)[..., None]
    kept_sets.check_layer(tuple(hidden.shape), tuple(weight.shape), tuple(tokens.shape[:-1]))
    members, overflowed = _members(kept, hidden, len(weight))
    kernels = (
        members.numel() > 0 and sum_type(hidden, weight) == torch.float32 and has_kernels(hidden.device, implementation)
    )
    logits = kept_product(hidden.reshape(-1, hidden.shape[-1]), weight, members.reshape(-1, members.shape[-1]), kernels)
    is_at = (tokens == (members if tokens.ndim == members.ndim else members[..., None, :])) & (tokens >= 0)
    places = torch.where(is_at.any(-1), is_at.byte().argmax(-1), -1)
    scores = token_logprobs(
        logits.view(members.shape),
        places,
        params,
        kept=members >= 0,
        return_entropy=return_entropy,
        implementation=implementation,
    )
    return _nan_in(overflowed, scores)
