"""The logprobs of given tokens: differentiable ones for trainers, and top ones for evaluation and serving."""

from __future__ import annotations

from typing import Annotated, Any

import torch
from torch import Tensor

from jsampler._arrays.products import sum_type
from jsampler._call.types import Implementation, LogprobsMode, Order
from jsampler.logprobs import op, top
from jsampler.logprobs.op import IdLists, Overflow, Scores
from jsampler.results import KeptIds, Logprobs
from jsampler.torch import _learned, _whole_rows
from jsampler.torch._distributed.front_end import over_ranks
from jsampler.torch._front_end import IN_TORCH, InTorch
from jsampler.torch._kept_product import kept_product
from jsampler.torch._runtime.plain_kernels import has_kernels
from jsampler.torch._runtime.wrappers import dense
from jsampler.torch._types import Bias, Group, Ids, Mask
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
    group: Group = None,
) -> Scores:
    """The logprobs of `tokens` under the distribution that `sample` draws from.

    Gradients flow to the logits, and to a temperature or a bias that requires one.

    >>> jt.token_logprobs(torch.zeros(1, 4), torch.tensor([3])).exp().tolist()
    [0.25]

    Args:
      logits: `[..., V]`. A `DTensor` may be split on any of its axes.
      tokens: `[...]`, or `[..., n]` chosen ids. A row with only negative ones is padding, and has the logprob 0.
      params: those of the rollout.
      kept: the rollout's kept set, which takes the place of min-p, top-k and top-p.
      logprobs_mode: that of the rollout. It is required with `params` and no `kept`; otherwise None stands for
        "processed_logprobs".
      group: as in `sample`. Every rank must compute the same loss, and each gets the gradient of its own share.
      vocab_size, history, bias, mask, order, return_entropy, truncate, implementation: as in
        `jsampler.token_logprobs`.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, those and each row's entropy.
    """
    if bias is not None and not isinstance(bias, Tensor) and not torch.compiler.is_compiling():
        _learned.refuse_in_lists(bias)
    has_params = params is not DEFAULT_PARAMS
    given = dict(logits=logits, tokens=tokens, params=params, kept=kept, history=history, bias=bias, mask=mask)
    return over_ranks(op.token_logprobs, logits, group)(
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
    layer = _layer(hidden, weight, bias)
    hidden, weight, bias = layer.values()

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


def top_logprobs(
    logits: Annotated[Tensor, "*B V"],
    tokens: Annotated[Ids, "*B"],
    num_logprobs: int,
    params: Params = DEFAULT_PARAMS,
    *,
    logprobs_mode: LogprobsMode = "raw_logprobs",
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    truncate: bool = True,
    implementation: Implementation = None,
    group: Group = None,
) -> Logprobs[Tensor]:
    """What `sample(num_logprobs=...).logprobs` would be, had `tokens` been drawn. It has no gradient.

    >>> scores = jt.top_logprobs(torch.tensor([[1.0, 4.0, 2.0]]), torch.tensor([0]), 2)
    >>> scores.token_ids.tolist(), scores.ranks.tolist()
    ([[0, 1, 2]], [3])

    Args:
      logits: `[..., V]`. A `DTensor` may be split on any of its axes.
      tokens: `[...]`. A negative one marks padding, whose row has the ids -1, the values 0 and the rank 0.
      num_logprobs: how many of each row's top tokens to list; with -1, all of them.
      params: numbers, or tensors with a value per row. The "raw" modes use only their `soft_cap`.
      logprobs_mode, vocab_size, history, bias, mask, order, truncate, implementation, group: as in `sample`.

    Returns:
      `Logprobs`. A row with a NaN or +inf logit, a bad parameter or a token past the vocabulary has NaN for its values.
    """
    given = dict(logits=logits, scored=tokens, params=params, history=history, bias=bias, mask=mask)
    return over_ranks(top.top_logprobs, logits, group)(
        IN_TORCH, given, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode, vocab_size=vocab_size, order=order,
        truncate=truncate, implementation=implementation,
    )  # fmt: skip


def top_logprobs_from_hidden(
    hidden: Annotated[Tensor, "*B H"],
    weight: Annotated[Tensor, "V H"],
    tokens: Annotated[Ids, "*B"],
    num_logprobs: int,
    params: Params = DEFAULT_PARAMS,
    *,
    bias: Annotated[Tensor, "V"] | None = None,
    logprobs_mode: LogprobsMode = "raw_logprobs",
    vocab_size: int | None = None,
    order: Order = "vllm",
    truncate: bool = True,
    implementation: Implementation = None,
) -> Logprobs[Tensor]:
    """`top_logprobs(hidden @ weight.T + bias, ...)`, holding at most 256 MiB of float32 logits at a time.

    >>> jt.top_logprobs_from_hidden(torch.tensor([[1.0, 4.0, 2.0]]), torch.eye(3), [0], 2).token_ids.tolist()
    [[0, 1, 2]]

    Args:
      hidden: `[..., H]` in float32, bfloat16 or float16.
      weight: the output layer, `[V, H]`.
      bias: the layer's own, `[V]`.
      tokens, num_logprobs, params, logprobs_mode, vocab_size, order, truncate, implementation: as in `top_logprobs`.

    Returns:
      What `top_logprobs` returns.
    """
    layer = {name: x if x is None else x.detach() for name, x in _layer(hidden, weight, bias).items()}
    return top.from_hidden(
        InTorch(hidden.device), layer, tokens, params, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        vocab_size=vocab_size, order=order, truncate=truncate, implementation=implementation,
    )  # fmt: skip


def _layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Any]:
    hidden, weight = dense("hidden", hidden), dense("weight", weight)
    layer = dict(hidden=hidden, weight=weight, bias=None if bias is None else dense("bias", bias))
    for name, x in layer.items():
        if x is not None and x.device != hidden.device:
            raise ValueError(f"{name} is on {x.device}, but hidden is on {hidden.device}")
    return layer
