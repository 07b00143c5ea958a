"""Scores the hidden states whose kept sets overflowed, from all their logits, a few rows at a time.

Both passes are operators, which `torch.compile` keeps whole, so they can ask the device which rows those are.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jsampler._arrays.products import add_product, linear, sum_type
from jsampler.logprobs import op
from jsampler.logprobs.op import TOKEN_LOGPROBS, Overflow
from jsampler.torch._front_end import IN_TORCH
from jsampler.torch._runtime import routes
from jsampler.torch.params import SamplingParams
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import GREEDY_BELOW

_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor sizes, Tensor tokens, Tensor temperature, Tensor? soft_cap, "
    "str? implementation"
)


class _Step(NamedTuple):
    rows: Tensor
    states: Tensor
    inputs: Operands[Tensor]
    options: dict[str, Any]
    results: Results[Tensor]


def _steps(hidden: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Iterator[_Step]:
    """A CUDA graph cannot ask which rows overflowed, so it takes them all."""
    overflow, implementation = Overflow(*arguments[:-1]), arguments[-1]
    is_captured = hidden.is_cuda and torch.cuda.is_current_stream_capturing()
    indices = torch.arange(len(hidden), device=hidden.device) if is_captured else overflow.sizes.nonzero()[:, 0]
    for rows in indices.split(max(1, op.MOST_LOGITS // len(weight))) if len(indices) else ():
        some = Overflow(*(None if x is None else x[rows] for x in overflow))
        states = hidden[rows].masked_fill(some.sizes[:, None] == 0, 0)
        given, options = op.whole_rows(linear(states, weight, bias), some, SamplingParams)
        options["implementation"] = implementation
        inputs = op.operands(IN_TORCH, given, implementation, options)
        yield _Step(rows, states, inputs, options, routes.run(TOKEN_LOGPROBS, inputs, options))


def _no_scores(hidden: Tensor, weight: Tensor, bias: Any, sizes: Tensor, tokens: Tensor, *_: Any) -> list[Tensor]:
    return [hidden.new_zeros(x.shape, dtype=sum_type(hidden, weight)) for x in (tokens, sizes)]


@torch.library.custom_op("jsampler::whole_rows", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def _scores(*arguments: Any) -> list[Tensor]:
    values, entropy = _no_scores(*arguments)
    for step in _steps(*arguments):
        values[step.rows], entropy[step.rows] = step.results.values, step.results.entropy
    return [values, entropy]


def _no_gradients(by_values: Tensor, by_entropy: Tensor, hidden: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    """Of the hidden states, the weights, the bias and the temperature."""
    shapes = hidden.shape, weight.shape, weight.shape[:1], hidden.shape[:1]
    return [by_values.new_zeros(shape) for shape in shapes]


@torch.library.custom_op(
    "jsampler::whole_rows_gradients",
    mutates_args=(),
    schema=f"(Tensor by_values, Tensor by_entropy, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(by_values: Tensor, by_entropy: Tensor, *arguments: Any) -> list[Tensor]:
    by_hidden, by_weight, by_bias, by_temperature = _no_gradients(by_values, by_entropy, *arguments)
    weight = arguments[1]
    for rows, states, inputs, options, results in _steps(*arguments):
        seeds = dict(normaliser=results.normaliser, cotangent=by_values[rows], entropy_cotangent=by_entropy[rows])
        by_logits = routes.run(TOKEN_LOGPROBS, inputs.replace(**seeds), options).gradient
        by_hidden[rows] = sum(linear(part, weight.T) for part in op.in_parts(by_logits, weight))
        parts = op.in_parts(by_logits, states)
        add_product(by_weight, torch.cat(parts).T, states.repeat(len(parts), 1))
        by_bias += by_logits.sum(0)
        # The scores depend on logits / temperature alone, and on the temperature not at all in a greedy row.
        moment = (by_logits * inputs.logits.nan_to_num(0, 0, 0)).sum(1)
        by_temperature[rows] = (-moment / inputs.temperature).where(inputs.temperature >= GREEDY_BELOW, 0)
    return [by_hidden, by_weight, by_bias, by_temperature]


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.implementation = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, temperature = _gradients(*cotangents, *ctx.saved_tensors, ctx.implementation)
    return hidden, weight, bias if ctx.needs_input_grad[2] else None, None, None, temperature, None, None


_scores.register_fake(_no_scores)
_gradients.register_fake(_no_gradients)
_scores.register_autograd(_backward, setup_context=_remember)


def scores(
    states: Tensor, weight: Tensor, bias: Tensor | None, overflow: Overflow, implementation: str | None
) -> tuple[Tensor, Tensor]:
    """The logprobs `[..., n]` and the entropy `[..., 1]` of the rows that overflowed. `states` are `[T, H]`."""
    batch = overflow.sizes.shape
    flat = [None if x is None else x.reshape(len(states), *x.shape[len(batch) :]) for x in overflow]
    values, entropy = _scores(states, weight, bias, *flat, implementation)
    return values.view(overflow.tokens.shape), entropy.view(*batch, 1)
