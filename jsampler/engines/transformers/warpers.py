"""Turns the warpers that end a list of logits processors into `SamplingParams`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import transformers

import jsampler.torch as jt
from pallas_kernels.spec.options import GREEDY_BELOW

# In the order in which transformers applies them. A warper's attribute has the name of the parameter.
_FUSED = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}

# The settings that an assistant gets as processors, with the values that keep it from applying them a second time.
OFF = {
    "temperature": 1.0,
    "top_k": 50,  # transformers' default, which it expects beside `do_sample=False`.
    "top_p": 1.0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "watermarking_config": None,
}


def pop_fused(steps: list[Any], callers: Sequence[Any]) -> jt.SamplingParams:
    """Takes off the end of `steps` the warpers that `sample` can do, so that every step keeps its place in the order.

    The steps in `callers` stay, since their owner may change them between tokens.
    """
    fused = {}
    for name, kind in reversed(_FUSED.items()):
        if not steps or type(steps[-1]) is not kind or steps[-1] in callers:
            continue
        value = getattr(steps[-1], name)
        if name == "temperature" and value < GREEDY_BELOW:  # transformers still divides by it.
            break
        fused[name] = value
        steps.pop()
    return jt.SamplingParams(**fused)
