"""Qwen3-TTS's plug-in: `enable(model)`, then `model.generate_custom_voice(..., seed=7)` and its like."""

from __future__ import annotations

import contextvars
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import jsampler.torch as jt
from jsampler._call.types import Implementation
from jsampler.engines.decoding import Seeds, only, read_seeds
from jsampler.engines.flags import FlagReporter
from jsampler.engines.hooks import Engine

ENGINE = Engine("qwen-tts", tested="0.1.1")

# What a `generation_config` may hold that qwen-tts never sets, with the value that leaves it off.
_REFUSED = {
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "watermarking_config": None,
}

# Calls that overlap share the model, so a call's draws live in its own context.
_FRAMES: contextvars.ContextVar[Frames | None] = contextvars.ContextVar("frames", default=None)


def enable(model: Any, *, noise_dtype: torch.dtype = torch.float32, implementation: Implementation = None) -> None:
    """Makes the talker and the code predictor of `model` draw with `jsampler.torch.sample`.

    Its generating methods then take `seed`: an integer for every text, or a list with one for each. Without it, the
    seeds come from PyTorch's generator. A request with a `Status` flag gets a `RuntimeWarning`.

    Args:
      model: a `Qwen3TTSModel` or its `.model`.
      noise_dtype, implementation: as in `sample`.

    Returns:
      None. The model is changed in place.

    >>> enable(model)  # doctest: +SKIP
    >>> wavs, rate = model.generate_custom_voice(["Hello."], speaker="Ryan", seed=7)  # doctest: +SKIP
    """
    model = getattr(model, "model", model)
    ENGINE.require_attributes(
        model, "generate talker.generate talker.code_predictor.generate talker.config.num_code_groups"
    )
    model.generate = functools.partial(_generate, model, {"noise_dtype": noise_dtype, "implementation": implementation})
    # The model forwards no logits processor to its two parts.
    talker, predictor = model.talker, model.talker.code_predictor
    talker.generate = functools.partial(_run, talker, Frames.first_code)
    predictor.generate = functools.partial(_run, predictor, Frames.later_code)


class Frames:
    """One call's draws, as two logits processors. It counts frames for the predictor, whose ids restart at each."""

    def __init__(self, seeds: Tensor, codebooks: int, **options: Any) -> None:
        self._seeds, self._codebooks, self._options = seeds, codebooks, options
        self._flags = FlagReporter()
        self._statuses: list[Tensor] = []
        self._frame = 0

    def first_code(self, params: jt.SamplingParams, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._end_frame()
        self._frame = input_ids.shape[1]
        return self._draw(params, scores, codebook=0)

    def later_code(self, params: jt.SamplingParams, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self._draw(params, scores, codebook=1 + input_ids.shape[1])

    def end(self) -> None:
        self._end_frame()
        self._flags.flush()

    def _draw(self, params: jt.SamplingParams, scores: Tensor, codebook: int) -> Tensor:
        position = self._frame * self._codebooks + codebook
        result = jt.sample(self._seeds, scores, params, position=position, order="transformers", **self._options)
        self._statuses.append(result.status)
        return only(result.tokens, scores)

    def _end_frame(self) -> None:
        if self._statuses:
            self._flags.add(torch.stack(self._statuses).amax(0), f"of frame {self._frame}")
            self._statuses.clear()


def _generate(
    model: Any,
    options: dict[str, Any],
    input_ids: Any,
    *args: Any,
    seed: Seeds | None = None,
    **kwargs: Any,
) -> Any:
    talker = model.talker
    frames = Frames(_seeds(seed, len(input_ids)).to(talker.device), talker.config.num_code_groups, **options)
    token = _FRAMES.set(frames)
    try:
        return type(model).generate(model, input_ids, *args, **kwargs)
    finally:
        _FRAMES.reset(token)
        frames.end()


def _run(part: Any, draw: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """The stock loop of the talker or the predictor, made greedy, over scores in which one token is left."""
    frames = _FRAMES.get()
    if frames is None:  # The part was called by itself, and not by the model.
        return type(part).generate(part, *args, **kwargs)
    for name, off in _REFUSED.items():
        if getattr(part.generation_config, name) not in (None, off):
            raise ValueError(f"jsampler's Qwen3-TTS plug-in does not do the {name} of a generation_config")
    try:
        samples, settings = kwargs.pop("do_sample"), {n: kwargs.pop(n) for n in ("temperature", "top_k", "top_p")}
    except KeyError as error:
        raise ENGINE.moved(f"{type(part).__name__}.generate is no longer given {error}") from error
    params = jt.SamplingParams(**settings) if samples else jt.SamplingParams(temperature=0.0)
    processor = functools.partial(draw, frames, params)
    if hasattr(part, "rope_deltas"):  # The talker keeps the batch's padding there. A shallow copy shares all the rest.
        part = copy.copy(part)
    return type(part).generate(part, *args, do_sample=False, logits_processor=[processor], **kwargs)


def _seeds(seed: Seeds | None, requests: int) -> Tensor:
    if seed is None:
        return torch.randint(2**63 - 1, (requests,))
    seeds = read_seeds(seed)
    if not isinstance(seeds, list):
        seeds = [seeds] * requests
    if len(seeds) != requests:
        raise ValueError(f"seed must be one integer, or one for each of the {requests} texts, got {len(seeds)}")
    return torch.tensor(seeds)
