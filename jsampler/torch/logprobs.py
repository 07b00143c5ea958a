"""Differentiable logprobs, for trainers."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from torch import Tensor

from jsampler._call.types import Implementation, LogprobsMode, Order
from jsampler.logprobs import op
from jsampler.logprobs.op import IdLists, Overflow, Scores
from jsampler.results import KeptIds
from jsampler.torch import _learned, _whole_rows
from jsampler.torch._front_end import IN_TORCH, InTorch
from jsampler.torch._kept_product import kept_product, sum_type
from jsampler.torch._runtime.plain_kernels import has_kernels
from jsampler.torch._runtime.wrappers import dense
from jsampler.torch._types import Bias, Mask
from jsampler.torch.history import History
from jsampler.torch.params import DEFAULT_PARAMS, Params


def token_logprobs(
    logits: Annotated[Tensor, "*B V"],
    tokens: Annotated[Tensor, "*B, or *B n"],
    params: Params = DEFAULT_PARAMS,
    *,
    kept: Mask | KeptIds[Any] | IdLists | None = None,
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

    >>> jt.token_logprobs(torch.zeros(1, 4), torch.tensor([3])).exp().tolist()
    [0.25]

    Args:
      logits: `[..., V]`.
      tokens: `[...]`, or `[..., n]` chosen ids. A row with only negative ones is padding, and has the logprob 0.
      params: those of the rollout.
      kept: the rollout's kept set, which takes the place of min-p, top-k and top-p.
      logprobs_mode: that of the rollout. It is required with `params` and no `kept`; otherwise None stands for
        "processed_logprobs".
      vocab_size, history, bias, mask, order, return_entropy, truncate, implementation: as in
        `jsampler.token_logprobs`.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, those and each row's entropy.
    """
    if bias is not None and not isinstance(bias, Tensor) and not torch.compiler.is_compiling():
        _learned.refuse_in_lists(bias)
    has_params = params is not DEFAULT_PARAMS
    given = dict(logits=logits, tokens=tokens, params=params, kept=kept, history=history, bias=bias, mask=mask)
    return op.token_logprobs(
        IN_TORCH, given, has_params, implementation, vocab_size=vocab_size, order=order, logprobs_mode=logprobs_mode,
        return_entropy=return_entropy, truncate=truncate, implementation=implementation,
    )  # fmt: skip


def kept_logprobs(
    hidden: Annotated[Tensor, "*B H"],
    weight: Annotated[Tensor, "V H"],
    tokens: Annotated[Tensor, "*B, or *B n"],
    kept: KeptIds[Any] | IdLists,
    params: Params = DEFAULT_PARAMS,
    *,
    bias: Annotated[Tensor, "V"] | None = None,
    return_entropy: bool = False,
    implementation: Implementation = None,
) -> Scores:
    """`token_logprobs(hidden @ weight.T + bias, tokens, params, kept=kept)`, reading only the kept rows of `weight`.

    It computes every logit only where a set overflowed. Gradients flow to `hidden`, `weight` and `bias`, and to a
    temperature that requires one.

    >>> kept = jt.KeptIds(ids=torch.tensor([[3, 1, -1]]), count=torch.tensor([2]))
    >>> jt.kept_logprobs(torch.zeros(1, 8), torch.ones(4, 8), torch.tensor([3]), kept).exp().tolist()
    [0.5]

    Args:
      hidden: `[..., H]`.
      weight: the output layer, `[V, H]`.
      tokens: `[...]`, or `[..., n]` chosen ids. A row with only negative ones is padding, and has the logprob 0.
      kept: what the rollout's `max_kept` returned, or lists of ids.
      params: those of the rollout.
      bias: the layer's own, `[V]`.
      return_entropy: whether to return each row's entropy too.
      implementation: as in `sample`.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, those and the entropy.
    """
    hidden, weight = dense("hidden", hidden), dense("weight", weight)
    bias = None if bias is None else dense("bias", bias)
    layer = dict(hidden=hidden, weight=weight, bias=bias)
    for name, x in layer.items():
        if x is not None and x.device != hidden.device:
            raise ValueError(f"{name} is on {x.device}, but hidden is on {hidden.device}")

    def products(ids: Tensor, overflow: Overflow | None) -> tuple[Tensor, Any]:
        fits = ids.numel() > 0 and sum_type(hidden, weight) == torch.float32
        kernels = fits and has_kernels(hidden.device, implementation)
        states = hidden.reshape(-1, hidden.shape[-1])
        logits = kept_product(states, weight, ids.reshape(-1, ids.shape[-1]), kernels).view(ids.shape)
        if bias is not None:
            logits = logits + bias.to(logits.dtype)[ids].masked_fill(ids < 0, 0)
        return logits, overflow and _whole_rows.scores(states, weight, bias, overflow, implementation)

    front, given = InTorch(hidden.device), dict(tokens=tokens, kept=kept, params=params)
    return op.kept_logprobs(front, products, layer, given, return_entropy=return_entropy, implementation=implementation)
