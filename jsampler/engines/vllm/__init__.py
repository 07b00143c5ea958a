"""vLLM's plug-in: `vllm serve MODEL --worker-extension-cls jsampler.engines.vllm.Extension`."""

from __future__ import annotations

import functools
from typing import Any

from jsampler.engines.hooks import Engine

ENGINE = Engine("vllm", tested="0.36.0")
ENGINE.refuse_newer()

_GPU = "vllm.v1.worker.gpu"
_VERIFIER = f"{_GPU}.spec_decode.rejection_sampler:RejectionSampler"
ENGINE.require(f"{_GPU}.sample.sampler:Sampler.__call__", "self logits input_batch")
ENGINE.require(f"{_GPU}.sample.sampler:Sampler.add_request", "self req_idx sampling_params")
ENGINE.require(f"{_VERIFIER}.__call__", "self logits input_batch draft_logits")
ENGINE.require(
    f"{_VERIFIER}._verify",
    "self logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np expanded_idx_mapping "
    "expanded_local_pos seq_lens_upper_bound_np",
)
ENGINE.require(
    f"{_VERIFIER}._get_logprobs_tensors",
    "self sampled num_sampled logits cu_num_logits cu_num_logits_np expanded_idx_mapping logprobs_dims",
)
ENGINE.require(f"{_GPU}.sample.prompt_logprob:compute_topk_scores")
ENGINE.require(
    f"{_GPU}.spec_decode.speculator:DraftModelSpeculator.sample_draft",
    "self hidden_states sample_src_positions idx_mapping temperature seeds draft_step draft_logits spec_step_idx "
    "num_steps",
)

from jsampler.engines.vllm import drafter  # noqa: E402
from jsampler.engines.vllm.prompts import PromptLogprobsWorker  # noqa: E402
from jsampler.engines.vllm.rejection import RejectionSampler  # noqa: E402
from jsampler.engines.vllm.sampler import Sampler  # noqa: E402
from jsampler.engines.vllm.screen import Screen  # noqa: E402
from jsampler.torch._runtime import direct  # noqa: E402

__all__ = ["Extension", "RejectionSampler", "Sampler"]

_DEFAULTS = {"screen": False, "drafts": True}
_COUNTS = "fused_steps", "screened_steps", "handed_back_steps", "prompt_tokens_scored", "draft_layer_tunings"


def _settings(config: Any) -> dict[str, bool]:
    """From `--additional-config '{"jsampler": {"screen": true}}'`."""
    additional = config.additional_config
    given = additional.get("jsampler", {}) if isinstance(additional, dict) else {}
    if not isinstance(given, dict) or any(name not in _DEFAULTS or type(x) is not bool for name, x in given.items()):
        raise ValueError(f'jsampler\'s additional config takes "screen" and "drafts", true or false; got {given!r}')
    return _DEFAULTS | given


def _follow_weights(worker: Any, copy: Screen | drafter.Drafter) -> None:
    """Marks a low-bit `copy` of an output layer as stale whenever weights are replaced, as RL frameworks do."""
    ENGINE.require_attributes(worker, "finish_weight_update wake_up model_runner.on_target_weights_replaced")
    runner = worker.model_runner

    def follow(owner: Any, name: str) -> None:
        replaces_weights = getattr(owner, name)

        @functools.wraps(replaces_weights)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            copy.is_stale = True
            return replaces_weights(*args, **kwargs)

        setattr(owner, name, wrapper)

    follow(runner, "on_target_weights_replaced")
    follow(worker, "finish_weight_update")
    follow(worker, "wake_up")
    follow(runner.model, "load_weights")
    if (draft_model := runner.get_draft_model()) is not None:
        follow(draft_model, "load_weights")


def _adopt(worker: Any, settings: dict[str, bool]) -> None:
    """A pooling model has no sampler, nor has a pipeline stage before the last."""
    runner = worker.model_runner
    if runner.sampler is None:
        return
    sampler = Sampler.adopt(runner.sampler)
    sampler.serving = False
    PromptLogprobsWorker.adopt(runner.prompt_logprobs_worker, sampler, runner.max_num_tokens)
    if runner.rejection_sampler is not None:
        RejectionSampler.adopt(runner.rejection_sampler, getattr(runner.speculator, "draft_logits", None))
    weights_pool = functools.partial(worker._maybe_get_memory_pool_context, "weights")
    if settings["screen"]:
        screen = Screen(runner, weights_pool())
        runner.sample = screen.wrap(runner.sample)
        _follow_weights(worker, screen)
    if (
        settings["drafts"]
        and runner.get_draft_model() is not None
        and (ours := drafter.take_over(runner, weights_pool()))
    ):
        _follow_weights(worker, ours)


class Extension:
    """A worker extension. vLLM takes only one, so a class of your own may inherit from this."""

    def init_worker_extension(self: Any) -> None:
        """vLLM calls this on each worker, before the model is loaded and the samplers are made."""
        runner = self.model_runner
        if not type(runner).__module__.endswith((".gpu.model_runner", ".cpu.model_runner")):
            raise ENGINE.moved(f"it needs model runner V2, and this engine runs {type(runner).__module__}")
        ENGINE.require_attributes(runner, "load_model profile_run sampler rejection_sampler speculator")
        ENGINE.require_attributes(self, "_maybe_get_memory_pool_context model_runner.prompt_logprobs_worker")
        settings, load_model, warm_up = _settings(self.vllm_config), runner.load_model, self.compile_or_warm_up_model

        @functools.wraps(load_model)
        def load_and_adopt(*args: Any, **kwargs: Any) -> None:
            load_model(*args, **kwargs)
            _adopt(self, settings)

        @functools.wraps(warm_up)
        def warm_up_and_serve() -> Any:
            if runner.sampler is not None and not runner.sampler.calls:  # vLLM on a CPU may make no trial step.
                runner.profile_run()
            times = warm_up()
            if runner.sampler is not None:
                runner.sampler.serving, self._jsampler_kernels = True, len(direct.loaded)
            return times

        runner.load_model, self.compile_or_warm_up_model = load_and_adopt, warm_up_and_serve

    def jsampler_stats(self: Any) -> dict[str, int]:
        """This worker's counts since it became ready, for `collective_rpc`. One that does not sample has none."""
        if (sampler := self.model_runner.sampler) is None:
            return {}
        sampler.flags.flush()
        return {
            **{name: sampler.counts[name] for name in _COUNTS},
            "flagged_rows": sampler.flags.flagged_rows,
            "late_kernels": len(direct.loaded) - self._jsampler_kernels,
        }
