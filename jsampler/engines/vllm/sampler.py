"""vLLM's `Sampler`, with one fused call in place of its processors, its filters, its draw and its logprobs."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import sampler as stock
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput

import jsampler.torch as jt
from jsampler.engines import route
from jsampler.engines.flags import FlagReporter
from jsampler.engines.kept import keep_only
from jsampler.engines.vllm import triton_kernels
from jsampler.engines.vllm.calls import LISTED, Calls, Layout, Needs, Settings
from jsampler.engines.vllm.outputs import Listing, sampling_masks
from jsampler.engines.vllm.slots import Slots
from jsampler.results import Logprobs

logger = init_logger("vllm.jsampler")  # vLLM prints only the loggers below its own.

_MOST_SCREENED_K = 256
_LEAST_SCREENED_MIN_P = 0.001
_SECONDS_BETWEEN_REPORTS = 0.05


def check_stock(found: object, expected: type) -> None:
    if type(found) is not expected:
        raise ValueError(
            f"jsampler replaces vLLM's own {expected.__name__}, but this engine has a {type(found).__name__}: "
            "watermarking, and models that bring a sampler, do not work with it"
        )


def _example(rows: int, logits: Callable[[int], Tensor]) -> dict[str, Any]:
    like = logits(rows)
    slots = torch.zeros(rows, dtype=torch.int32, device=like.device)
    return {"logits": like, "slots": slots, "position": slots}


class Sampler(stock.Sampler):
    """Attributes:
    counts: of steps by the way that they took.
    companions: the other users of this sampler's state, whose `builds(layout)` run beside its own.
    serving: False while vLLM warms up, on made-up requests.
    """

    @classmethod
    def adopt(cls, sampler: Any) -> Sampler:
        """Turns vLLM's sampler into this class, in place, because the runner has handed its state to others."""
        check_stock(sampler, stock.Sampler)
        requests = sampler.req_states
        implementation, sampler.route = route.choose(requests.device)
        has_processors = len(sampler.logits_processors) > 3 or sampler.thinking_budget_state.enabled
        shows_processed = sampler.logprobs_mode.startswith("processed")
        sampler.__class__ = cls
        sampler.settings = Settings(
            implementation=implementation,
            noise_dtype=torch.float64 if sampler.use_fp64_gumbel else torch.float32,
            logprobs_mode=sampler.logprobs_mode,
            returns_masks=sampler.return_sampling_mask,
            hands_back=has_processors or shows_processed or sampler.trace_replay_state is not None,
            most_requests=requests.max_num_reqs,
            device=requests.device,
        )
        sampler.slots, sampler.flags = Slots(sampler), FlagReporter(logger.warning)
        sampler.flags.interval = _SECONDS_BETWEEN_REPORTS
        sampler.counts, sampler.companions, sampler.serving = collections.Counter(), [], True
        sampler.calls, sampler._needs = {}, np.zeros(requests.max_num_reqs, np.uint8)
        sampler._processor_applies = np.zeros(requests.max_num_reqs, bool)
        for processor in sampler.logits_processors[3:]:
            sampler._watch(processor)
        return sampler

    def _watch(self, processor: Any) -> None:
        """A custom processor says whether it changes a request's logits only once, as the request arrives."""
        add_request = processor.add_request

        def add_and_note(slot: int, params: Any) -> bool:
            applies = add_request(slot, params)
            self._processor_applies[slot] |= applies
            return applies

        processor.add_request = add_and_note

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        self._processor_applies[req_idx] = False
        super().add_request(req_idx, sampling_params)
        params = sampling_params
        wants_logprobs = params.logprobs is not None or bool(params.logprob_token_ids)
        is_short = 0 < params.top_k <= _MOST_SCREENED_K or params.min_p >= _LEAST_SCREENED_MIN_P
        is_unfiltered = params.top_k <= 0 and params.top_p == 1 and params.min_p == 0
        has_grammar = params.structured_outputs is not None
        self._needs[req_idx] = (
            Needs.ADJUSTMENTS * self.slots.add(req_idx, has_grammar)
            | Needs.LOGPROBS * wants_logprobs
            | Needs.VLLM * self._hands_back(req_idx, params, wants_logprobs)
            | Needs.ALL_LOGITS * (not (is_short or is_unfiltered) or has_grammar)
        )

    def _hands_back(self, slot: int, params: Any, wants_logprobs: bool) -> bool:
        thinking = self.thinking_budget_state
        if self._processor_applies[slot] or (thinking.enabled and thinking.use_thinking_budget[slot]):
            return True
        if self.trace_replay_state is not None and params.trace_decode_token_ids is not None:
            return True
        # A kernel lists only its top tokens. And vLLM gives a greedy row the logprobs of all, where jsampler keeps one.
        is_unlisted = bool(params.logprob_token_ids) or not 0 <= (params.logprobs or 0) <= LISTED
        return self.settings.shows_processed and wants_logprobs and (is_unlisted or params.temperature == 0)

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.slots.upload()

    def needs(self, batch: Any) -> int:
        """The `Needs` of all its requests."""
        return int(np.bitwise_or.reduce(self._needs[batch.idx_mapping_np]))

    def prepare(self, layout: Layout) -> None:
        """Builds every kernel that logits of this layout can need. vLLM's first trial step gets here."""
        calls = Calls("sample", _example, layout, self.slots, self.settings)
        built = jt.precompile([build for other in self.companions for build in other.builds(layout)] + calls.builds())
        self.calls[layout] = calls
        kernels = f"{built.kernels} kernels, of which {built.compiled} were compiled"
        prepared = kernels if self.settings.implementation == "pallas" else "its programs"
        logger.info("jsampler's route: %s, with %s noise.", self.route, self.settings.noise_dtype)
        logger.info("jsampler prepared %s, in %.1f s.", prepared, built.seconds)

    def __call__(self, logits: Tensor, input_batch: Any) -> SamplerOutput:
        if (layout := Layout.of(logits)) not in self.calls:
            self.prepare(layout)
        calls, needs = self.calls[layout], self.needs(input_batch)
        if self.settings.hands_back and not self.serving:
            # vLLM measures its peak memory and builds its own kernels on these steps, so they take both ways.
            self._fused(calls, needs, logits, input_batch)
            needs |= Needs.VLLM
        step = self._handed_back if needs & Needs.VLLM else self._fused
        output, status = step(calls, needs, logits, input_batch)
        return self.report(
            output, status, logits, input_batch, "handed_back_steps" if needs & Needs.VLLM else "fused_steps"
        )

    def begin(self, batch: Any) -> tuple[dict[str, Any], Tensor, Tensor]:
        """The slots and the positions of a step without drafts, and then vLLM's `num_sampled` and `num_rejected`."""
        arrays = torch.empty((4, batch.num_reqs), dtype=torch.int32, device=self.settings.device).unbind()
        triton_kernels.begin_draw[(batch.num_reqs,)](
            batch.idx_mapping, batch.logits_indices, batch.positions, batch.seq_lens, self.req_states.prefill_len.gpu,
            *arrays, num_warps=1,
        )  # fmt: skip
        slots, position, num_sampled, num_rejected = arrays
        return {"slots": slots, "position": position}, num_sampled, num_rejected

    def _fused(self, calls: Calls, needs: int, logits: Tensor, batch: Any) -> tuple[SamplerOutput, Tensor]:
        step, num_sampled, num_rejected = self.begin(batch)
        step["logits"] = logits
        if needs & Needs.ADJUSTMENTS:
            step["mask"] = self.slots.masks(step, logits, logits.shape[1])
        out, logprobs = calls.fused(needs, step), None
        if needs & Needs.LOGPROBS:
            listed = Logprobs(out.logprob_ids, out.logprob_values, out.ranks)
            logprobs = self.listing(batch).from_kernel(listed, logits)
        masks = self.masks_of(out.kept, logits, num_sampled, batch)
        return SamplerOutput(out.tokens.view(-1, 1), logprobs, None, num_sampled, num_rejected, masks), out.status

    def _handed_back(self, calls: Calls, needs: int, logits: Tensor, batch: Any) -> tuple[SamplerOutput, Tensor]:
        step, num_sampled, num_rejected = self.begin(batch)
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping, idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np, expanded_local_pos=batch.expanded_local_pos,
            input_ids=batch.input_ids[batch.logits_indices], pos=batch.positions[batch.logits_indices],
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )  # fmt: skip
        step["logits"] = self.run_processors(logits, context)
        out, logprobs = calls.after_vllm(step), None
        if self.trace_replay_state is not None:
            self.trace_replay_state.apply_trace(out.tokens, batch.idx_mapping)
        if needs & Needs.LOGPROBS:
            scores = logits if out.kept is None else self.processed(step["logits"], out.kept, context)
            logprobs = self.listing(batch).from_scores(scores, out.tokens)
        masks = self.masks_of(out.kept, logits, num_sampled, batch)
        return SamplerOutput(out.tokens.view(-1, 1), logprobs, None, num_sampled, num_rejected, masks), out.status

    def run_processors(self, logits: Tensor, context: Any) -> Tensor:
        """vLLM's penalties, bias and bans lie before its custom processors, so they run there whenever those do."""
        logits = torch.empty(logits.shape, dtype=torch.float32, device=logits.device).copy_(logits)
        processed = logits
        for processor in self.logits_processors:
            processed = processor.apply(processed, context)
        self.thinking_budget_state.apply(processed, context)
        return logits if processed is logits else logits.copy_(processed)  # A processor's own may have any layout.

    def processed(self, logits: Tensor, kept: Tensor, context: Any) -> Tensor:
        """The processed logits of the set that was drawn from. vLLM's own could drop a drawn token at a tie."""
        temperature = self.slots.temperature[context.expanded_idx_mapping, None]
        return torch.where(temperature == 0, logits, keep_only(logits / temperature, kept))

    def listing(self, batch: Any) -> Listing:
        return Listing(self, self.get_logprobs_dims(batch.idx_mapping_np), batch.expanded_idx_mapping)

    def masks_of(self, kept: Tensor | None, logits: Tensor, num_sampled: Tensor, batch: Any) -> Any:
        """vLLM's sampling masks, if the engine returns them."""
        if kept is None or not self.return_sampling_mask:
            return None
        top_k = int(self.sampling_states.top_k.np[batch.idx_mapping_np].max())
        width = logits.shape[1]
        return sampling_masks(kept, width, num_sampled, top_k if top_k < self.req_states.vocab_size else width)

    def report(self, output: SamplerOutput, status: Tensor, logits: Tensor, batch: Any, way: str) -> SamplerOutput:
        """Counts the step, and logs its flagged requests. Where vLLM counts NaNs, any flag counts as one."""
        if self.serving:
            self.counts[way] += 1
            self.flags.add(status, "of a step", batch.req_ids)
        if self.compute_nans:
            nans, first_rows = get_num_nans(logits), batch.cu_num_logits[:-1].long()
            nans[first_rows] = nans[first_rows].clamp(min=(status != 0).to(nans.dtype))
            output.num_nans = nans
        return output
