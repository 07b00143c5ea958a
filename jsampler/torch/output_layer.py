"""Drawing tokens from hidden states, without computing most of their logits."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from jsampler import _stored
from jsampler._arrays import products
from jsampler._arrays.rows import as_flags
from jsampler._call.types import Implementation, LogprobsMode, Order
from jsampler.implementation import Choice
from jsampler.output_layer import checks, quantising, steps
from jsampler.output_layer.choice import Settings
from jsampler.output_layer.quantising import Quantised
from jsampler.results import SampleResult
from jsampler.torch._front_end import IN_TORCH
from jsampler.torch._layers import call_tensors, checked_tensors, current, held, runs_kernels
from jsampler.torch._runtime.plain_kernels import launch, with_count
from jsampler.torch._types import Bias, IntegerPerRow, Mask, Seed, Slots
from jsampler.torch.history import History
from jsampler.torch.params import DEFAULT_PARAMS, Params
from pallas_kernels.output_layer.bound_logits import bound_kernels
from pallas_kernels.output_layer.rescore import flag_kernels, rescore_kernels, warps_for


class OutputLayer(NamedTuple):
    """What `prepare_output_layer` returns.

    >>> jt.prepare_output_layer(torch.eye(3)).bias is None
    True

    Attributes:
      weight, bias: the caller's own.
      quantised: the int8 copy that the screen reads.
      stamp: the address and the version that the weight had when it was quantised.
    """

    weight: Annotated[Tensor, "V H"]
    bias: Annotated[Tensor, "V"] | None
    quantised: Quantised[Tensor]
    stamp: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        """The stamp would mean nothing beside a copy of the weight."""
        return OutputLayer, (self.weight, self.bias, self.quantised, [0, 0])


def prepare_output_layer(
    weight: Annotated[Tensor, "V H"],
    *,
    bias: Annotated[Tensor, "V"] | None = None,
    examples: Annotated[Tensor, "n H"] | None = None,
) -> OutputLayer:
    """Prepares the layer `hidden @ weight.T + bias` for `sample_from_hidden`.

    >>> head = torch.nn.Linear(4, 10)
    >>> jt.prepare_output_layer(head.weight, bias=head.bias).weight is head.weight
    True

    Args:
      weight: `[V, H]` in float32, bfloat16 or float16, and finite. Pass the parameter itself, and not its `.data`.
      bias: `[V]`, added to the logits.
      examples: some real hidden states `[n, H]`. They tune the speed, and never change a token.

    Returns:
      A layer that holds `weight` and `bias` themselves, and adds an int8 copy of the weights.
    """
    values, _, examples = checked_tensors(weight, bias, examples)
    return OutputLayer(held(weight), held(bias), quantising.quantise(torch, values, examples), _stamp_of(values))


@torch.inference_mode()  # In which alone a layer that was prepared in that mode may be written.
def refresh_output_layer(layer: OutputLayer) -> OutputLayer:
    """Brings a layer's int8 copy up to date with its weights, in place, so captured CUDA graphs stay valid.

    It keeps the tuning, and does not wait for the device.

    >>> layer = jt.prepare_output_layer(weight := torch.eye(3))
    >>> weight *= -1
    >>> layer = jt.refresh_output_layer(layer)
    >>> jt.sample_from_hidden(None, torch.tensor([[0.0, -50.0, 0.0]]), layer, screen=True).tokens.tolist()
    [1]

    Args:
      layer: a prepared layer whose weight has new values, in the same shape and on the same device.

    Returns:
      The same layer.
    """
    weight = current("weight", _checked(layer).weight, layer.quantised.rows)
    checks.check_layer(weight, layer.bias)
    checks.check_copy(weight, layer.quantised)
    quantising.requantise(torch, weight, layer.quantised, in_place=True)
    layer.stamp[:] = _stamp_of(weight)
    return layer


_stored.upgrade_layers(OutputLayer, Quantised, refresh_output_layer)


def _checked(layer: OutputLayer) -> OutputLayer:
    if not isinstance(layer, OutputLayer):
        raise TypeError(f"layer must come from jsampler.torch.prepare_output_layer, got {type(layer).__name__}")
    return layer


def sample_from_hidden(
    seed: Seed,
    hidden: Annotated[Tensor, "*B H"],
    layer: OutputLayer,
    params: Params = DEFAULT_PARAMS,
    *,
    screen: bool | None = None,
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
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> SampleResult[Tensor]:
    """`sample(seed, hidden @ weight.T + bias, params, ...)`, with the product summed in float32.

    >>> layer = jt.prepare_output_layer(torch.eye(3))
    >>> jt.sample_from_hidden(7, torch.tensor([[0.0, 50.0, 0.0]]), layer, position=0).tokens.tolist()
    [1]

    Args:
      seed: an integer or an int64 tensor, beside a `position`; or None or a generator, for fresh noise.
      hidden: `[..., H]` in float32, bfloat16 or float16.
      layer: from `prepare_output_layer`.
      params: scalars, or values per row.
      screen: with True, an int8 pass rules out the tokens that cannot change the result, and only the others are
        computed exactly. False computes every logit. None takes whichever `choose_screen` names.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_entropy, truncate, noise_dtype, implementation: as in `sample`.

    Returns:
      What `sample` returns. A screened row that meets weights newer than the int8 copy has `Status.STALE`, and its
      token may be wrong: call `refresh_output_layer`.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation,
        return_entropy,
    )  # fmt: skip
    call = Steps(hidden, _checked(layer), params, settings)
    inputs = call.gather(key=seed, position=position, history=history, bias=bias, mask=mask, slots=slots)
    return call.sample(inputs, screen)


def screen_candidates(
    seed: Seed,
    hidden: Annotated[Tensor, "*B H"],
    layer: OutputLayer,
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
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B W"]:
    """The tokens that the screen leaves, whose exact logits `sample_from_hidden` computes.

    >>> layer = jt.prepare_output_layer(torch.eye(3))
    >>> jt.screen_candidates(7, torch.tensor([[0.0, 50.0, 0.0]]), layer, position=0).tolist()
    [[2]]

    Args:
      seed, hidden, layer, params: as in `sample_from_hidden`. Without a filter the tokens depend
        on the noise, so they serve a later draw only if it has the same seed and position.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_entropy, truncate, noise_dtype, implementation: as in `sample_from_hidden`.

    Returns:
      Int32 bits `[..., ceil(V / 32)]`. A row that `sample_from_hidden` would flag as stale has every allowed token.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation,
        return_entropy,
    )  # fmt: skip
    call = Steps(hidden, _checked(layer), params, settings)
    return call.candidates(call.gather(key=seed, position=position, history=history, bias=bias, mask=mask, slots=slots))


def choose_screen(
    hidden: Annotated[Tensor, "*B H"],
    layer: OutputLayer,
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
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Choice:
    """What `sample_from_hidden` does when `screen` is None.

    >>> jt.choose_screen(torch.ones(1, 3), jt.prepare_output_layer(torch.eye(3))).implementation
    'product'

    Args:
      hidden, layer, params: as in `sample_from_hidden`. It takes all that call's keywords, so that one set serves
        both, though the choice is the same for any position, history, bias, mask and slots.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        return_entropy, truncate, noise_dtype, implementation: as in `sample_from_hidden`.

    Returns:
      A `Choice` of "screen" or "product", with the reason.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation,
        return_entropy,
    )  # fmt: skip
    return Choice(*Steps(hidden, _checked(layer), params, settings).choose())


def _stamp_of(weight: Tensor) -> list[int]:
    """Where the weights are, and how often PyTorch has seen them change."""
    return [weight.data_ptr(), 0 if weight.is_inference() else weight._version]


def _like_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]), dtype=torch.float32)


def _bounds(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, quantised: list[Tensor], stamp: list[int], kernels: bool
) -> list[Tensor]:
    address, version = _stamp_of(weight)
    if address == stamp[0] and version != stamp[1]:  # Any one row may have changed, so every row must be read.
        if hidden.is_cuda and torch.cuda.is_current_stream_capturing():  # The graph would do so for ever.
            raise ValueError("the weights have changed in place: call refresh_output_layer before capturing a graph")
        return [_like_logits(hidden, weight).fill_(edge) for edge in (-math.inf, math.inf)]
    layer = Quantised(*quantised)
    if kernels:
        return launch(with_count(bound_kernels), ("hidden",), hidden=hidden, bias=bias, **layer._asdict())
    with torch.autocast(hidden.device.type, enabled=False):
        return [*quantising.bounds(torch, hidden, layer, bias)]


def _rescore(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    bits: Tensor,
    others: Tensor | None,
    kernels: bool,
) -> list[Tensor]:
    if kernels:
        by_row = {"hidden": hidden, "candidates": bits, "others": others}
        return launch(rescore_kernels, by_row.keys(), **by_row, weight=weight, bias=bias, rows=rows)
    found = torch.cat([quantising.checksums(torch, part) for part in products.chunks(torch, weight)])
    wanted, edited = as_flags(bits, len(weight)), found != rows[:, 3]
    return [*steps.select_rescored(torch, products.logits(hidden, weight, bias), wanted, edited, others)]


def _rescored_like(hidden: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    *_, bits, others, _ = arguments
    changed = bits.new_empty((bits.shape[0], warps_for(bits.shape[1])))
    return [_like_logits(hidden, weight), *([changed] if others is None else [])]


# An operator takes longer to call than these kernels take to run, so only `torch.compile` gets one.
_bounds_operator = torch.library.custom_op("jsampler::bound_logits", _bounds, mutates_args=())
_bounds_operator.register_fake(lambda hidden, weight, *_: [_like_logits(hidden, weight) for _ in range(2)])
_rescore_operator = torch.library.custom_op("jsampler::rescore", _rescore, mutates_args=())
_rescore_operator.register_fake(_rescored_like)


class Steps(steps.Steps):
    xp, front = torch, IN_TORCH

    def __init__(self, hidden: Tensor, layer: Any, params: Params, settings: Settings) -> None:
        self.is_compiling = torch.compiler.is_compiling()
        super().__init__(*call_tensors(hidden, layer), layer.quantised, params, settings)
        self.stamp = layer.stamp
        self.kernels = runs_kernels(self.states, settings.implementation)

    def has_kernels(self) -> bool:
        return self.kernels

    def drawback(self) -> str | None:
        if self.kernels and not self.weight.is_contiguous():
            return "the weight is not contiguous, so the screen would copy it at every call"
        return super().drawback()

    def product(self) -> Tensor:
        return self._batched(products.logits(self.states, self.weight, self.bias))

    def bounds(self) -> list[Tensor]:
        bounds = _bounds_operator if self.is_compiling else _bounds
        return bounds(self.states, self.weight, self.bias, [*self.quantised], self.stamp, self.kernels)

    def rescore(self, candidates: Tensor, others: Tensor | None = None) -> list[Tensor]:
        rescore = _rescore_operator if self.is_compiling else _rescore
        return rescore(self.states, self.weight, self.bias, self.quantised.rows, candidates, others, self.kernels)

    def flag(self, status: Tensor, changed: Tensor) -> Tensor:
        if self.is_compiling or not self.kernels:
            return steps.flag_stale(torch, status, changed)
        (flagged,) = launch(flag_kernels, ("status", "changed"), status=status.flatten(), changed=changed)
        return flagged.view_as(status)
