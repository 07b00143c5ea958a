"""vLLM's `RejectionSampler`, with jsampler's verification."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils import triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as stock

from jsampler.engines.vllm import triton_kernels
from jsampler.engines.vllm.calls import Calls, Layout, Needs
from jsampler.engines.vllm.outputs import Listing
from jsampler.engines.vllm.sampler import check_stock, logger
from jsampler.results import Logprobs, SparseProbs


class RejectionSampler(stock.RejectionSampler):
    """Verifies by the "standard" and "block" methods. The lossy ones, "synthetic" and "fly", stay with vLLM."""

    @classmethod
    def adopt(cls, verifier: Any, draft_logits: Any) -> RejectionSampler:
        """As `Sampler.adopt`, which must come first. `draft_logits` is the speculator's cache, if it has one."""
        check_stock(verifier, stock.RejectionSampler)
        verifier.__class__ = cls
        verifier._draft_logits, verifier._sparse, verifier._calls = draft_logits, None, {}
        verifier.sampler.companions.append(verifier)
        return verifier

    @property
    def is_lossy(self) -> bool:
        return self.synthetic_conditional_rates is not None or bool(self.fly_window_size)

    def take_sparse(self, q: SparseProbs[Tensor]) -> None:
        """From now on, Q is `[slots, S, N]` of our own drafter, and the speculator keeps no logits."""
        self._draft_logits, self._sparse = None, q

    def _obstacle(self, width: int) -> str | None:
        cache = self._draft_logits
        if self.is_lossy:
            return "its method is lossy"
        if cache is not None and cache.row_mapping is not None:
            return "the draft logits are split over ranks"
        if cache is not None and cache.values.shape[-1] != width:
            return "the draft logits are of another vocabulary"
        return None

    def builds(self, layout: Layout) -> list[Callable[[], None]]:
        if obstacle := self._obstacle(layout.width):
            logger.info("jsampler leaves verification to vLLM: %s.", obstacle)
            return []
        method = "block" if self.use_block_verification else "token"
        sampler = self.sampler
        self._calls[layout] = Calls(
            "rejection_sample", self._example, layout, sampler.slots, sampler.settings, method=method
        )
        return self._calls[layout].builds()

    def _example(self, rows: int, logits: Callable[[int], Tensor]) -> dict[str, Any]:
        return self._with_logits(self._allocate(rows, torch.zeros), logits(2))

    def _allocate(self, requests: int, make: Callable[..., Tensor]) -> dict[str, Any]:
        """The arrays that `begin_verification` writes, in its order."""
        drafts = self.num_speculative_steps
        new = functools.partial(make, dtype=torch.int32, device=self.sampler.settings.device)
        return {
            "slots": new(requests),
            "position": new(requests),
            "draft_tokens": new(requests, drafts),
            "num_drafts": new(requests),
            "target_rows": new(requests, drafts + 1),
            "draft_rows": new(requests, drafts),
        }

    def _begin(
        self, idx_mapping: Tensor, cu_num_logits: Tensor, indices: Tensor, input_ids: Tensor, positions: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        """A step's operands by request, and for each flat row of logits its place among the B (S + 1) padded ones."""
        requests, drafts = idx_mapping.shape[0], self.num_speculative_steps
        cache = self._sparse.ids if self._sparse else self._draft_logits and self._draft_logits.values
        step = self._allocate(requests, torch.empty)
        padded_rows = torch.zeros_like(indices)
        triton_kernels.begin_verification[(requests,)](
            idx_mapping, cu_num_logits, indices, input_ids, positions, self.sampler.req_states.prefill_len.gpu,
            *step.values(), padded_rows, drafts, 0 if cache is None else cache.shape[1],
            triton.next_power_of_2(drafts + 1), num_warps=1,
        )  # fmt: skip
        return step, padded_rows

    def _with_logits(self, step: dict[str, Any], logits: Tensor) -> dict[str, Any]:
        if self.sampler.settings.implementation == "pallas":
            step.update(logits=logits, num_target_rows=logits.shape[0])
        else:  # XLA would gather the rows too, but would compile for each number of them.
            step["logits"] = logits[step.pop("target_rows")]
        if self._sparse:
            ids, probs = (x.flatten(0, 1) for x in self._sparse)
            step.update(q_ids=ids, q_probs=probs, num_draft_rows=ids.shape[0])
        elif self._draft_logits is None:
            del step["draft_rows"]
        else:
            flat = self._draft_logits.values.flatten(0, 1)
            temperature = self.sampler.slots.draft_temperature
            step.update(draft_logits=flat, num_draft_rows=flat.shape[0], draft_temperature=temperature)
        return step

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> SamplerOutput:
        sampler = self.sampler
        assert draft_logits is self._draft_logits, "the speculator has replaced its cache of draft logits"
        if (layout := Layout.of(logits)) not in sampler.calls:
            sampler.prepare(layout)
        self._current: Calls | None = self._calls.get(layout)
        if self._current is None:
            sampler.counts["handed_back_steps"] += sampler.serving
            return super().__call__(logits, input_batch, draft_logits)
        needs = sampler.needs(input_batch)
        if sampler.settings.hands_back and not sampler.serving:  # As in `Sampler`.
            self._fused(self._current, needs, logits, input_batch)
            needs |= Needs.VLLM
        if not needs & Needs.VLLM:
            return sampler.report(
                *self._fused(self._current, needs, logits, input_batch), logits, input_batch, "fused_steps"
            )
        self._statuses: list[Tensor] = []  # vLLM verifies a large batch in chunks, to bound its float32 copy.
        output = super().__call__(logits, input_batch, draft_logits)
        return sampler.report(output, torch.cat(self._statuses), logits, input_batch, "handed_back_steps")

    def _fused(self, calls: Calls, needs: int, logits: Tensor, batch: Any) -> tuple[SamplerOutput, Tensor]:
        sampler = self.sampler
        step, padded_rows = self._begin(
            batch.idx_mapping, batch.cu_num_logits, batch.logits_indices, batch.input_ids, batch.positions
        )
        if needs & Needs.ADJUSTMENTS:
            step["mask"] = sampler.slots.masks(step, logits, logits.shape[1])
        out, logprobs = calls.fused(needs, self._with_logits(step, logits)), None
        if needs & Needs.LOGPROBS:
            listed = Logprobs(*(x.flatten(0, 1)[padded_rows] for x in (out.logprob_ids, out.logprob_values, out.ranks)))
            logprobs = sampler.listing(batch).from_kernel(listed, logits)
            logprobs = self._by_request(logprobs, batch.cu_num_logits, batch.cu_num_logits_np)
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            out.num_tokens.int(), batch.seq_lens, batch.cu_num_logits, batch.idx_mapping,
            sampler.req_states.prefill_len.gpu,
        )  # fmt: skip
        masks = sampler.masks_of(out.kept, logits, num_sampled, batch)
        return SamplerOutput(out.tokens, logprobs, None, num_sampled, num_rejected, masks), out.status

    def _by_request(self, logprobs: LogprobsTensors, starts: Tensor, host_starts: np.ndarray) -> LogprobsTensors:
        """Adds each request's first row. Under adaptive verification, only the device knows it."""
        if self.enable_adaptive_verification:
            return logprobs._replace(cu_num_generated_tokens_tensor=starts.clone())
        return logprobs._replace(cu_num_generated_tokens=host_starts.tolist())

    def _verify(
        self, logits: Tensor, draft_logits: Any, draft_sampled: Tensor, pos: Tensor, cu_num_logits: Tensor,
        idx_mapping: Tensor, idx_mapping_np: np.ndarray, expanded_idx_mapping: Tensor, expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """One chunk of a step that was handed back."""
        if self._current is None:
            return super()._verify(
                logits, draft_logits, draft_sampled, pos, cu_num_logits, idx_mapping, idx_mapping_np,
                expanded_idx_mapping, expanded_local_pos, seq_lens_upper_bound_np,
            )  # fmt: skip
        context = LogitsContext(
            expanded_idx_mapping=expanded_idx_mapping, idx_mapping=idx_mapping, idx_mapping_np=idx_mapping_np,
            expanded_local_pos=expanded_local_pos, input_ids=draft_sampled, pos=pos,
            seq_lens_upper_bound_np=seq_lens_upper_bound_np,
        )  # fmt: skip
        logits = self.sampler.run_processors(logits, context)
        rows = torch.arange(logits.shape[0], device=logits.device)
        step, padded_rows = self._begin(idx_mapping, cu_num_logits, rows, draft_sampled, pos)
        out = self._current.after_vllm(self._with_logits(step, logits))
        self._statuses.append(out.status)
        counts = out.num_tokens.int()
        if (trace := self.sampler.trace_replay_state) is not None:
            trace.apply_trace_to_verified(out.tokens, counts, draft_sampled, cu_num_logits, idx_mapping)
        if out.kept is not None:
            logits = self.sampler.processed(logits, out.kept.flatten(0, 1)[padded_rows], context)
        self._padded_rows = padded_rows
        return logits, out.tokens, counts

    def _get_logprobs_tensors(
        self, sampled: Tensor, num_sampled: Tensor, logits: Tensor, cu_num_logits: Tensor, cu_num_logits_np: np.ndarray,
        expanded_idx_mapping: Tensor, logprobs_dims: tuple[int, int] | None,
    ) -> LogprobsTensors | None:  # fmt: skip
        """Those of the chunk that `_verify` has just verified."""
        if self._current is None or logprobs_dims is None:
            return super()._get_logprobs_tensors(
                sampled, num_sampled, logits, cu_num_logits, cu_num_logits_np, expanded_idx_mapping, logprobs_dims
            )
        tokens = sampled.flatten()[self._padded_rows].clamp(min=0)
        logprobs = Listing(self.sampler, logprobs_dims, expanded_idx_mapping).from_scores(logits, tokens)
        return self._by_request(logprobs, cu_num_logits, cu_num_logits_np)
