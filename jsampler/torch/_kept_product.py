"""The logits of listed tokens alone, from hidden states and the rows of the output layer that the list names.

Both passes are operators, which `torch.compile` keeps whole. Without `kernels` they take PyTorch's own operations.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from jsampler._arrays.products import sum_type
from jsampler.torch._runtime.plain_kernels import launch
from jsampler.torch._runtime.tensors import numpy_dtype
from pallas_kernels.output_layer.kept_product import logits_kernels, sum_planner

_MOST_GATHERED = 2**27  # Elements of the weights that one step holds, unless one token's rows are more.


@torch.library.custom_op("jsampler::kept_product", mutates_args=())
def kept_product(hidden: Tensor, weight: Tensor, ids: Tensor, kernels: bool) -> Tensor:
    """`hidden @ weight.T` at `ids` `[T, N]`, summed in float32 or wider, and -inf where an id is -1."""
    if kernels:
        (logits,) = launch(logits_kernels, ("ids", "hidden"), ids=ids.int(), hidden=hidden, weight=weight)
    else:
        wide, tokens = sum_type(hidden, weight), max(1, _MOST_GATHERED // (ids.shape[1] * weight.shape[1]))
        steps = zip(hidden.split(tokens), ids.clamp(min=0).split(tokens), strict=True)
        logits = torch.cat([(weight[some] * states[:, None].to(wide)).sum(-1) for states, some in steps])
    return logits.masked_fill_(ids < 0, -torch.inf)


@kept_product.register_fake
def _(hidden: Tensor, weight: Tensor, ids: Tensor, kernels: bool) -> Tensor:
    return hidden.new_empty(ids.shape, dtype=sum_type(hidden, weight))


def _by_bags(table: Tensor, sources: Tensor, amounts: Tensor, edges: Tensor) -> Tensor:
    amounts, sources = amounts.masked_fill(sources < 0, 0), sources.clamp(min=0)
    if table.dtype.itemsize == 2:  # An amount must have the table's type, so it comes as two.
        high = amounts.to(table.dtype)
        amounts = torch.stack([high, amounts - high], 1).flatten()
        sources, edges = sources.repeat_interleave(2), 2 * edges
    # The first bag must start at 0, so what lies before it goes round into an extra last bag.
    places = (torch.arange(len(sources), device=edges.device) + edges[0]) % len(sources)
    amounts = amounts[places].to(table.dtype)
    return embedding_bag(sources[places], table, edges - edges[0], mode="sum", per_sample_weights=amounts)[:-1]


@torch.library.custom_op("jsampler::sum_rows", mutates_args=())
def _sum_rows(
    table: Tensor, sources: Tensor, amounts: Tensor, edges: Tensor, dtype: torch.dtype, kernels: bool
) -> Tensor:
    """The sums of `amounts * table[sources]` from each of `edges` to the next. A negative source adds nothing."""
    if not kernels:
        return _by_bags(table.detach().to(torch.promote_types(table.dtype, dtype)), sources, amounts, edges).to(dtype)
    edges = edges.int()
    arrays = {"starts": edges[:-1], "stops": edges[1:], "table": table, "sources": sources.int(), "amounts": amounts}
    return launch(sum_planner(numpy_dtype(dtype)), arrays.keys(), **arrays)[0]


@_sum_rows.register_fake
def _(table: Tensor, sources: Tensor, amounts: Tensor, edges: Tensor, dtype: torch.dtype, kernels: bool) -> Tensor:
    return table.new_empty((len(edges) - 1, table.shape[1]), dtype=dtype)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.kernels = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
    """A state's terms lie together already, and sorting them by id does the same for a row of the weights."""
    hidden, weight, ids = ctx.saved_tensors
    most, ids, amounts, by_hidden, by_weight = ids.shape[1], ids.flatten(), cotangent.flatten(), None, None
    if ctx.needs_input_grad[0]:
        edges = torch.arange(len(hidden) + 1, device=ids.device) * most
        by_hidden = _sum_rows(weight, ids, amounts, edges, hidden.dtype, ctx.kernels)
    if ctx.needs_input_grad[1]:
        targets, places = ids.sort(stable=True)
        edges = torch.searchsorted(targets, torch.arange(len(weight) + 1, device=ids.device))
        by_weight = _sum_rows(hidden, places // most, amounts[places], edges, weight.dtype, ctx.kernels)
    return by_hidden, by_weight, None, None


kept_product.register_autograd(_backward, setup_context=_remember)
