"""Drawing tokens from hidden states, without computing most of their logits."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from jsampler._core.types import Implementation, LogprobsMode, Order
from jsampler._ops.output_layer import checks, migration, quantising
from jsampler._ops.output_layer.choice import Settings
from jsampler._ops.output_layer.quantising import Quantised
from jsampler.implementation import Choice
from jsampler.results import SampleResult, sample_result
from jsampler.torch import seeds
from jsampler.torch.history import History
from jsampler.torch.inputs import gather_with
from jsampler.torch.params import DEFAULT_PARAMS, Params
from jsampler.torch.screening import Steps, current, stamp_of
from jsampler.torch.types import Bias, IntegerPerRow, Mask, Seed, Slots


class OutputLayer(NamedTuple):
    """The caller's own `weight` and `bias`, and what the screen adds to them."""

    weight: Annotated[Tensor, "V H"]
    bias: Annotated[Tensor, "V"] | None
    quantised: Quantised[Tensor]
    stamp: list[int]  # The address and the version that the weight had when it was quantised.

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
    >>> prepare_output_layer(head.weight, bias=head.bias).weight is head.weight
    True

    Args:
      weight: `[V, H]` in float32, bfloat16 or float16, and finite. Pass the parameter itself, and not its `.data`.
      bias: `[V]`, added to the logits.
      examples: some real hidden states `[n, H]`. They tune the speed, and never change a token.

    Returns:
      A layer that holds `weight` and `bias` themselves, and adds an int8 copy of the weights.
    """
    values = current("weight", weight)
    added = None if bias is None else current("bias", bias, values)
    examples = None if examples is None else current("examples", examples, values)
    checks.check_new_layer(torch, values, added, examples)
    quantised = quantising.quantise(torch, values, examples)
    return OutputLayer(_held(weight), None if bias is None else _held(bias), quantised, stamp_of(values))


def _held(x: Tensor) -> Tensor:
    """A parameter or a view of one is kept as it is, so that `.data = ...` is seen. A copy loses its graph."""
    return x.detach() if x._base is None and x.grad_fn is not None else x


@torch.inference_mode()  # In which alone a layer that was prepared in that mode may be written.
def refresh_output_layer(layer: OutputLayer) -> OutputLayer:
    """Brings a layer's int8 copy up to date with its weights, in place, so captured CUDA graphs stay valid.

    It keeps the tuning, and does not wait for the device.

    >>> layer = prepare_output_layer(weight := torch.eye(3))
    >>> weight *= -1
    >>> layer = refresh_output_layer(layer)
    >>> sample_from_hidden(None, torch.tensor([[0.0, -50.0, 0.0]]), layer, screen=True).tokens.tolist()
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
    layer.stamp[:] = stamp_of(weight)
    return layer


migration.upgrade_pickles(OutputLayer, refresh_output_layer)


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
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> SampleResult[Tensor]:
    """`sample(seed, hidden @ weight.T + bias, params, ...)`, with the product summed in float32.

    >>> layer = prepare_output_layer(torch.eye(3))
    >>> sample_from_hidden(7, torch.tensor([[0.0, 50.0, 0.0]]), layer, position=0).tokens.tolist()
    [1]

    Args:
      seed: an integer or an int64 tensor, beside a `position`; or None or a generator, for fresh noise.
      hidden: `[..., H]` in float32, bfloat16 or float16.
      layer: from `prepare_output_layer`.
      params: scalars, or values per row.
      screen: with True, an int8 pass rules out the tokens that cannot change the result, and only the others are
        computed exactly. False computes every logit. None takes whichever `choose_screen` names.
      position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        truncate, noise_dtype, implementation: as in `sample`.

    Returns:
      What `sample` returns. A screened row that meets weights newer than the int8 copy has `Status.STALE`, and its
      token may be wrong: call `refresh_output_layer`.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation
    )
    call = Steps(hidden, _checked(layer), params, settings)
    seed, position = seeds.resolve(seed, position, hidden)
    inputs = gather_with(call.params, history, bias, key=seed, position=position, mask=mask, slots=slots)
    return sample_result(call.sample(inputs, screen))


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
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B W"]:
    """The tokens that the screen leaves, whose exact logits `sample_from_hidden` computes.

    >>> layer = prepare_output_layer(torch.eye(3))
    >>> screen_candidates(7, torch.tensor([[0.0, 50.0, 0.0]]), layer, position=0).tolist()
    [[2]]

    Args:
      seed, hidden, layer, params: as in `sample_from_hidden`, like every keyword. Without a filter the tokens depend
        on the noise, so they serve a later draw only if it has the same seed and position.

    Returns:
      Int32 bits `[..., ceil(V / 32)]`. A row that `sample_from_hidden` would flag as stale has every allowed token.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation
    )
    call = Steps(hidden, _checked(layer), params, settings)
    seed, position = seeds.resolve(seed, position, hidden)
    return call.candidates(gather_with(call.params, history, bias, key=seed, position=position, mask=mask, slots=slots))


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
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Choice:
    """What `sample_from_hidden` does when `screen` is None.

    >>> choose_screen(torch.ones(1, 3), prepare_output_layer(torch.eye(3))).implementation
    'product'

    Args:
      hidden, layer, params: as in `sample_from_hidden`. It takes all that call's keywords, so that one set serves
        both, though the choice is the same for any position, history, bias, mask and slots.

    Returns:
      A `Choice` of "screen" or "product", with the reason.
    """
    settings = Settings(
        vocab_size, order, num_logprobs, logprobs_mode, return_kept, max_kept, truncate, noise_dtype, implementation
    )
    return Choice(*Steps(hidden, _checked(layer), params, settings).choose())
