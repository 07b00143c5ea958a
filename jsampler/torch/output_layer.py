"""Drawing tokens from hidden states, without computing most of their logits."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from jsampler._core import limits, quantising, screening
from jsampler.implementation import Choice
from jsampler.results import SampleResult
from jsampler.torch import screening as products
from jsampler.torch.calling import run
from jsampler.torch.functions import sample
from jsampler.torch.inputs import gather_with, torch_params
from jsampler.torch.launching import has_kernels
from jsampler.torch.params import DEFAULT_PARAMS, Params
from jsampler.torch.types import Seed
from jsampler.torch.wrappers import plain
from pallas_kernels.spec.screen import Quantised


class OutputLayer(NamedTuple):
    """The caller's own `weight` and `bias`, and what the screen adds to them."""

    weight: Annotated[Tensor, "V H"]
    bias: Annotated[Tensor, "V"] | None
    quantised: Quantised[Tensor]
    stamp: list[int]  # By which a change of the weights is noticed.


def _tensor(name: str, value: Any, beside: Tensor | None = None) -> Tensor:
    value = plain(name, value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}, but weight is on {beside.device}")
    return value.detach()


def prepare_output_layer(
    weight: Annotated[Tensor, "V H"],
    *,
    bias: Annotated[Tensor, "V"] | None = None,
    examples: Annotated[Tensor, "n H"] | None = None,
) -> OutputLayer:
    """See `jsampler.prepare_output_layer`."""
    weight = _tensor("weight", weight).contiguous()
    bias = None if bias is None else _tensor("bias", bias, weight)
    examples = None if examples is None else _tensor("examples", examples, weight)
    screening.check_layer(weight, bias, examples)
    quantised = quantising.quantise(torch, weight, None if examples is None else examples.reshape(-1, weight.shape[1]))
    return OutputLayer(weight, bias, quantised, products.stamp_of(weight))


def _states(hidden: Tensor, layer: OutputLayer) -> Tensor:
    """As `[B, H]`."""
    if not isinstance(layer, OutputLayer):
        raise TypeError(f"layer must come from jsampler.torch.prepare_output_layer, got {type(layer).__name__}")
    hidden = _tensor("hidden", hidden, layer.weight)
    screening.check_hidden(hidden, layer.weight)
    return hidden.reshape(-1, hidden.shape[-1])


def choose_screen(
    hidden: Annotated[Tensor, "*B H"], layer: OutputLayer, params: Params = DEFAULT_PARAMS, **options: Any
) -> Choice:
    """See `jsampler.choose_screen`."""
    states, reason = _states(hidden, layer), screening.obstacle(options)
    if reason is None and not has_kernels(states.device, options.get("implementation")):
        reason = "the screen pays only in the GPU kernels"
    reason = reason or screening.drawback(len(states), layer.weight, torch_params(params), options)
    return Choice("product", reason) if reason else Choice("screen", "every row needs few of its logits")


def screen_candidates(
    seed: Seed, hidden: Annotated[Tensor, "*B H"], layer: OutputLayer, params: Params = DEFAULT_PARAMS, **options: Any
) -> Annotated[Tensor, "*B W"]:
    """See `jsampler.screen_candidates`."""
    states, params = _states(hidden, layer), torch_params(params)
    if reason := screening.obstacle(options):
        raise ValueError(f"the screen cannot run: {reason}")
    kernels = len(states) > 0 and has_kernels(states.device, options.get("implementation"))
    lower, upper = products.bounds(states, layer.weight, layer.bias, [*layer.quantised], layer.stamp, kernels)
    shape, static = (*hidden.shape[:-1], len(layer.weight)), screening.screen_options(params, options)

    def screen(lower: Tensor, upper: Tensor) -> Tensor:
        inputs = gather_with(
            params, options.get("history"), options.get("bias"), logits=lower.view(shape), upper=upper.view(shape),
            key=seed, position=options.get("position", 0), mask=options.get("mask"), slots=options.get("slots"),
        )  # fmt: skip
        return run("screen", inputs, **static).named["kept"]

    if kernels and screening.tightens(len(states), states.shape[1], static):
        lower = products.rescore(states, layer.weight, layer.bias, screen(lower, lower).view(len(states), -1), lower)
    return screen(lower, upper)


def sample_from_hidden(
    seed: Seed,
    hidden: Annotated[Tensor, "*B H"],
    layer: OutputLayer,
    params: Params = DEFAULT_PARAMS,
    *,
    screen: bool | None = None,
    **options: Any,
) -> SampleResult[Tensor]:
    """See `jsampler.sample_from_hidden`."""
    states = _states(hidden, layer)
    if screen is None:
        screen = choose_screen(hidden, layer, params, **options).implementation == "screen"
    if limits.static_flag("screen", screen):
        options["mask"] = screen_candidates(seed, hidden, layer, params, **options)
    if screen and len(states) and has_kernels(states.device, options.get("implementation")):
        logits = products.rescore(states, layer.weight, layer.bias, options["mask"].view(len(states), -1), None)
    else:
        logits = products.product(states, layer.weight, layer.bias)
    return sample(seed, logits.view(*hidden.shape[:-1], len(layer.weight)), params, **options)
