"""SGLang's plug-in: `sglang serve --sampling-backend jsampler`, or `jsampler-fp64` for float64 noise."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

from jsampler.engines.hooks import Engine

ENGINE = Engine("sglang", tested="1.0.1")
_MODULE = "sglang.srt.layers.sampler"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"


def register() -> None:
    """SGLang calls this entry point in each of its processes. It adds two choices to a flag, and nothing else."""
    ENGINE.require(f"{_MODULE}:register_sampler_backend", "backend factory")
    add = pkgutil.resolve_name(f"{_MODULE}:register_sampler_backend")
    add("jsampler", functools.partial(_create, "float32"))
    add("jsampler-fp64", functools.partial(_create, "float64"))


def _create(noise: str) -> Any:
    """The hooks are checked here, because SGLang only logs what an entry point raises."""
    ENGINE.refuse_newer()
    ENGINE.require(
        f"{_MODULE}:Sampler.forward",
        "self logits_output sampling_info return_logprob top_logprobs_nums token_ids_logprobs positions logprob_logits",
    )
    ENGINE.require(f"{_MODULE}:Sampler._sync_token_ids_across_tp", "self batch_next_token_ids sampling_info")
    ENGINE.require(
        f"{_MODULE}:Sampler._build_sampling_mask_output",
        "self batch_next_token_ids sampling_mask_capture support_capture_indices",
    )
    ENGINE.require(f"{_MODULE}:_SamplingMaskCapture", "weights token_ids selected_weight batch_rows")
    ENGINE.require(f"{_MODULE}:SGLANG_RETURN_ORIGINAL_LOGPROB")

    import torch

    from jsampler.engines.sglang.sampler import Sampler

    _hook_warm_up()
    return Sampler(getattr(torch, noise))


@functools.cache
def _hook_warm_up() -> None:
    """A runner makes its sampler first. It knows its largest batch only later, when it builds its sampling pipeline."""
    ENGINE.require(f"{_RUNNER}.init_sampling_pipeline", "self")
    runner_class = pkgutil.resolve_name(_RUNNER)
    build_pipeline = runner_class.init_sampling_pipeline

    from jsampler.engines.sglang.sampler import Sampler

    @functools.wraps(build_pipeline)
    def build_and_warm_up(runner: Any) -> None:
        build_pipeline(runner)
        ENGINE.require_attributes(runner, "sampler is_draft_worker max_running_requests model_config.vocab_size")
        if isinstance(runner.sampler, Sampler) and not runner.is_draft_worker:
            runner.sampler.warm_up(runner.max_running_requests, runner.model_config.vocab_size)

    runner_class.init_sampling_pipeline = build_and_warm_up
