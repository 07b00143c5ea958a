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

from jsampler.engines.vllm.rejection import RejectionSampler  # noqa: E402
from jsampler.engines.vllm.sampler import Sampler  # noqa: E402
from jsampler.engines.vllm.screen import Screen  # noqa: E402
from jsampler.torch._runtime import direct  # noqa: E402

__all__ = ["Extension", "RejectionSampler", "Sampler"]


def _wants_screen(config: Any) -> bool:
    """From `--additional-config '{"jsampler": {"screen": true}}'`."""
    additional = config.additional_config
    settings = additional.get("jsampler", {}) if isinstance(additional, dict) else {}
    if not isinstance(settings, dict) or set(settings) - {"screen"} or type(settings.get("screen", False)) is not bool:
        raise ValueError(f'jsampler\'s additional config takes {{"screen": true}} or false, got {settings!r}')
    return settings.get("screen", False)


def _adopt(worker: Any, screens: bool) -> None:
    """A pooling model has no sampler, nor has a pipeline stage before the last."""
    runner = worker.model_runner
    if runner.sampler is None:
        return
    Sampler.adopt(runner.sampler).serving = False
    if runner.rejection_sampler is not None:
        RejectionSampler.adopt(runner.rejection_sampler, getattr(runner.speculator, "draft_logits", None))
    if screens:
        ENGINE.require_attributes(worker, "_maybe_get_memory_pool_context model_runner.on_target_weights_replaced")
        screen = Screen(runner, worker._maybe_get_memory_pool_context("weights"))
        runner.sample = screen.wrap(runner.sample)
        runner.on_target_weights_replaced = screen.follow(runner.on_target_weights_replaced)
        runner.model.load_weights = screen.follow(runner.model.load_weights)  # As RL frameworks update it.
        worker.wake_up = screen.follow(worker.wake_up)


class Extension:
    """A worker extension. vLLM takes only one, so a class of your own may inherit from this."""

    def init_worker_extension(self: Any) -> None:
        """vLLM calls this on each worker, before the model is loaded and the samplers are made."""
        runner = self.model_runner
        if not type(runner).__module__.endswith((".gpu.model_runner", ".cpu.model_runner")):
            raise ENGINE.moved(f"it needs model runner V2, and this engine runs {type(runner).__module__}")
        ENGINE.require_attributes(runner, "load_model profile_run sampler rejection_sampler speculator")
        screens, load_model, warm_up = _wants_screen(self.vllm_config), runner.load_model, self.compile_or_warm_up_model

        @functools.wraps(load_model)
        def load_and_adopt(*args: Any, **kwargs: Any) -> None:
            load_model(*args, **kwargs)
            _adopt(self, screens)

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
            **{name: sampler.counts[name] for name in ("fused_steps", "screened_steps", "handed_back_steps")},
            "flagged_rows": sampler.flags.flagged_rows,
            "late_kernels": len(direct.loaded) - self._jsampler_kernels,
        }
