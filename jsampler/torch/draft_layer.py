"""Drafting from hidden states, through a 2-bit copy of the drafter's output layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from jsampler._call.types import Implementation, Method, Order
from jsampler.draft_layer import op, two_bits
from jsampler.draft_layer.op import DraftLayer
from jsampler.draft_layer.two_bits import TwoBits
from jsampler.output_layer import checks
from jsampler.results import DraftResult
from jsampler.torch._front_end import IN_TORCH
from jsampler.torch._layers import call_tensors, checked_tensors, current, held, runs_kernels
from jsampler.torch._runtime.plain_kernels import launch, with_count
from jsampler.torch._types import Bias, Ids, IntegerPerRow, Mask, Seed, Slots
from jsampler.torch.history import History
from jsampler.torch.params import DEFAULT_PARAMS, Params
from pallas_kernels.output_layer.estimate_logits import estimate_kernels
from pallas_kernels.output_layer.rescore import rescore_kernels


def prepare_draft_layer(
    weight: Annotated[Tensor, "V H"],
    *,
    bias: Annotated[Tensor, "V"] | None = None,
    examples: Annotated[Tensor, "n H"] | None = None,
    token_map: Annotated[Ids, "V"] | None = None,
) -> DraftLayer[Tensor]:
    """Prepares a drafter's layer `hidden @ weight.T + bias` for `draft_from_hidden`.

    >>> head = torch.nn.Linear(128, 64)
    >>> jt.prepare_draft_layer(head.weight, bias=head.bias).quantised.codes.nbytes
    2048

    Args:
      weight: the drafter's `[V, H]` in float32, bfloat16 or float16, and finite.
      bias: `[V]`, added to the logits.
      examples: a few hundred real hidden states `[n, H]`. Some models lose many of their drafts without them.
      token_map: `[V]`, the target's id of each of the drafter's tokens, if the two vocabularies differ.

    Returns:
      A layer that shares `weight` and `bias`, and adds a copy with two bits for each weight and 8 bytes for each token.
    """
    values, added, examples = checked_tensors(weight, bias, examples)
    token_rows = op.token_rows_of(IN_TORCH.beside(values), token_map, values)
    quantised = two_bits.quantise(torch, values, added, two_bits.tune(torch, values, examples))
    return DraftLayer(held(weight), held(bias), quantised, None if token_rows is None else token_rows.int())


@torch.inference_mode()  # In which alone a layer that was prepared in that mode may be written.
def refresh_draft_layer(
    layer: DraftLayer[Tensor], *, examples: Annotated[Tensor, "n H"] | None = None
) -> DraftLayer[Tensor]:
    """Brings a layer's 2-bit copy up to date with its weights, in place, so captured CUDA graphs stay valid.

    >>> layer = jt.prepare_draft_layer(weight := torch.eye(3))
    >>> weight *= -1
    >>> layer = jt.refresh_draft_layer(layer)
    >>> jt.draft_from_hidden(None, torch.tensor([[0.0, -50.0, 0.0]]), layer, step=0, candidates=1, low_bit=True).tokens
    tensor([1])

    Args:
      layer: a prepared layer whose weight or bias has new values, in the same shape and on the same device.
      examples: hidden states to tune it on. With None, it keeps its tuning, and does not wait for the device.

    Returns:
      The same layer.
    """
    op.require_layer(layer)
    examples = None if examples is None else current("examples", examples, layer.quantised.rows)
    checks.check_examples(torch, layer.weight, examples)
    for _ in refresh_in_steps(layer, examples):
        pass
    return layer


def refresh_in_steps(layer: DraftLayer[Tensor], examples: Tensor | None) -> Iterator[None]:
    """Each step is short, and none waits for the device."""
    _, weight, bias = call_tensors(layer.weight, layer)
    op.check_layer(layer)
    tuning = two_bits.retune(torch, weight, layer.quantised, examples)
    return two_bits.rewrite(torch, weight, bias, tuning, layer.quantised)


def draft_from_hidden(
    seed: Seed,
    hidden: Annotated[Tensor, "*B H"],
    layer: DraftLayer[Tensor],
    params: Params = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow | None = None,
    step: IntegerPerRow | None = None,
    candidates: int | None = None,
    low_bit: bool | None = None,
    method: Method = "token",
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    return_probs: bool = True,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> DraftResult[Tensor]:
    """Draws a draft among the tokens that the 2-bit copy ranks best, from their real logits.

    A copy that ranks badly loses drafts, and never changes the distribution of the verified output.

    >>> layer = jt.prepare_draft_layer(torch.eye(3))
    >>> drafted = jt.draft_from_hidden(None, torch.tensor([[0.0, 50.0, 1.0]]), layer, step=0, candidates=2)
    >>> drafted.tokens.tolist(), drafted.probs.ids.tolist()
    ([1], [[1, 2]])

    Args:
      hidden: the drafter's `[..., H]`, in float32, bfloat16 or float16.
      layer: from `prepare_draft_layer`.
      seed, params, position, step, method: as in `draft`.
      candidates, low_bit, vocab_size, history, bias, mask, order, slots, return_probs, truncate, noise_dtype,
        implementation: as in `jsampler.draft_from_hidden`.

    Returns:
      `.tokens`, `.status`, and `.probs` as `SparseProbs`, with `candidates` entries in a row, or else 512.
    """
    op.require_layer(layer)
    hidden, weight, added = call_tensors(hidden, layer)
    obstacle = None if weight.is_contiguous() else "the weight is not contiguous, so every call would copy it"
    given = dict(
        key=seed, step=step, params=params, position=position, history=history, bias=bias, mask=mask, slots=slots
    )
    passes = _Passes(runs_kernels(hidden, implementation))
    return op.draft_from_hidden(
        IN_TORCH, passes, hidden, layer._replace(weight=weight, bias=added), given,
        candidates=candidates, low_bit=low_bit, obstacle=obstacle, method=method, vocab_size=vocab_size, order=order,
        return_probs=return_probs, truncate=truncate, noise_dtype=noise_dtype, implementation=implementation,
    )  # fmt: skip


def _estimate(states: Tensor, codes: Tensor, rows: Tensor, columns: Tensor, kernels: bool) -> Tensor:
    if kernels:
        return launch(
            with_count(estimate_kernels), ("hidden",), hidden=states, codes=codes, rows=rows, columns=columns
        )[0]
    with torch.autocast(states.device.type, enabled=False):
        return two_bits.estimates(torch, states, TwoBits(codes, rows, columns))


def _rescore(states: Tensor, candidates: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor | None) -> Tensor:
    by_row = {"hidden": states, "candidates": candidates}
    return launch(rescore_kernels, by_row.keys(), **by_row, weight=weight, bias=bias, token_rows=rows)[0]


def _estimates_like(states: Tensor, codes: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return states.new_empty((states.shape[0], rows.shape[1]), dtype=torch.bfloat16)


def _rescored_like(states: Tensor, candidates: Tensor, weight: Tensor, bias: Any, rows: Tensor | None) -> Tensor:
    return states.new_empty((states.shape[0], (weight if rows is None else rows).shape[0]), dtype=torch.float32)


# An operator takes longer to call than these kernels take to run, so only `torch.compile` gets one.
_estimate_operator = torch.library.custom_op("jsampler::estimate_logits", _estimate, mutates_args=())
_estimate_operator.register_fake(_estimates_like)
_rescore_operator = torch.library.custom_op("jsampler::rescore_shortlist", _rescore, mutates_args=())
_rescore_operator.register_fake(_rescored_like)


class _Passes(NamedTuple):
    kernels: bool

    def estimate(self, states: Tensor, copy: TwoBits[Tensor]) -> Tensor:
        return (_estimate_operator if torch.compiler.is_compiling() else _estimate)(states, *copy, self.kernels)

    def rescore(self, states: Tensor, layer: DraftLayer[Tensor], candidates: Tensor) -> Tensor:
        if not self.kernels:
            return op.all_logits(states, layer)
        rescore = _rescore_operator if torch.compiler.is_compiling() else _rescore
        return rescore(states, candidates, layer.weight, layer.bias, layer.token_rows)
