"""The methods that `enable` puts on a model. They keep a call's state in its own context, never on the model.

Before each decoding loop, `generate` builds the logits processors and then the stopping criteria. The draw joins the
processors only at that second step, which loops that sample for themselves, such as Janus's for images, never take.
"""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation import GenerationMode

from jsampler._call.types import Implementation
from jsampler.engines.decoding import Seeds, read_seeds
from jsampler.engines.flags import FlagReporter
from jsampler.engines.transformers import warpers
from jsampler.engines.transformers.draws import Draws


@dataclasses.dataclass
class _Prepared:
    """The logits processors of the next loop."""

    steps: LogitsProcessorList
    callers: Sequence[Any]
    prompts: int


@dataclasses.dataclass
class _Call:
    """One call of `generate`. It may run several loops, as Whisper does for its segments."""

    model: Any
    seed: int | list[int] | None
    noise_dtype: torch.dtype
    implementation: Implementation
    flags: FlagReporter = dataclasses.field(default_factory=FlagReporter)
    prepared: _Prepared | None = None
    loops: int = 0

    def leave_to_stock(self, what: str) -> None:
        if self.seed is not None:
            raise ValueError(f"{what} draws from PyTorch's generator: drop seed, and call transformers.set_seed")


_CALL: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


def _call_of(model: Any) -> _Call | None:
    call = _CALL.get()
    return call if call is not None and call.model is model else None


def _warn_unused(what: str) -> None:
    warnings.warn(f"{what} has a sampler of its own, and does not use jsampler", stacklevel=3)


def generate(
    model: Any,
    noise_dtype: torch.dtype,
    implementation: Implementation,
    /,
    *args: Any,
    seed: Seeds | None = None,
    **kwargs: Any,
) -> Any:
    """The model's own `generate`, with all its arguments, and `seed`."""
    call = _Call(model, None if seed is None else read_seeds(seed), noise_dtype, implementation)
    is_custom = kwargs.get("custom_generate") is not None
    if is_custom:
        call.leave_to_stock("custom_generate")
    token = _CALL.set(None if is_custom else call)
    try:
        output = type(model).generate(model, *args, **kwargs)
    finally:
        _CALL.reset(token)
    call.flags.flush()
    if not call.loops:
        what = "custom_generate" if is_custom else f"this call of {type(model).__name__}.generate"
        call.leave_to_stock(what)
        _warn_unused(what)
    return output


def _get_logits_processor(model: Any, *args: Any, **kwargs: Any) -> LogitsProcessorList:
    steps = type(model)._get_logits_processor(model, *args, **kwargs)
    call = _call_of(model)
    inputs = kwargs.get("encoder_input_ids")  # The prompts, in a model without an encoder too.
    if call is not None and inputs is not None:
        call.prepared = _Prepared(steps, kwargs.get("logits_processor") or (), len(inputs))
    return steps


def _get_stopping_criteria(model: Any, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
    criteria = type(model)._get_stopping_criteria(model, generation_config, *args, **kwargs)
    call = _call_of(model)
    if call is None or call.prepared is None:
        return criteria
    prepared, call.prepared = call.prepared, None
    loop = call.loops
    call.loops += 1
    if not generation_config.do_sample:
        return criteria
    if generation_config.get_generation_mode() not in (GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION):
        call.leave_to_stock("sampling in beam search, or in another search,")
        return criteria
    if getattr(generation_config, "assistant_ensemble_weight", None) is not None:
        call.leave_to_stock("assistant_ensemble_weight")
        return criteria

    sequences = prepared.prompts * (generation_config.num_return_sequences or 1)
    if isinstance(call.seed, list) and len(call.seed) not in (prepared.prompts, sequences):
        raise ValueError(f"seed must be one integer, or one for each of the {sequences} texts, got {len(call.seed)}")
    draws = Draws(
        warpers.pop_fused(prepared.steps, prepared.callers),
        call.seed,
        loop=loop,
        flags=call.flags,
        keeps_scores=bool(generation_config.output_scores and generation_config.return_dict_in_generate),
        noise_dtype=call.noise_dtype,
        implementation=call.implementation,
    )
    prepared.steps.append(draws)
    generation_config.do_sample = False  # This is the loop's own copy. The loop then takes the one token that is left.
    return type(criteria)([draws.end_step, *criteria])


def _get_candidate_generator(
    model: Any, *, generation_config: GenerationConfig, logits_processor: LogitsProcessorList, **kwargs: Any
) -> Any:
    """A draft is accepted if it equals the model's own draw, so an assistant drafts with the same noise."""
    if logits_processor and isinstance(draws := logits_processor[-1], Draws):
        logits_processor = LogitsProcessorList(logits_processor[:-1])
        # Prompt lookup runs the processors on made-up scores, only to find the banned tokens.
        if generation_config.prompt_lookup_num_tokens is None:
            logits_processor.append(draws.draft)
        draws.start = kwargs["input_ids"].shape[1]
        generation_config = copy.copy(generation_config)
        for name, off in warpers.OFF.items():
            setattr(generation_config, name, off)
    return type(model)._get_candidate_generator(
        model, generation_config=generation_config, logits_processor=logits_processor, **kwargs
    )


def _init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    _warn_unused("continuous batching (generate_batch)")
    return type(model).init_continuous_batching(model, *args, **kwargs)


HOOKS: dict[str, Callable[..., Any]] = {
    "_get_logits_processor": _get_logits_processor,
    "_get_stopping_criteria": _get_stopping_criteria,
    "_get_candidate_generator": _get_candidate_generator,
    "init_continuous_batching": _init_continuous_batching,
}
