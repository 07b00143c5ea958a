"""Logprobs and kept sets, in the forms that vLLM takes. Nothing here is compiled for a count of logprobs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils import triton
from vllm.v1.outputs import LogprobsTensors, SamplingMaskLists
from vllm.v1.worker.gpu.sample.output import MAX_COMPACT_SUPPORT, SamplingMaskTensors

from jsampler.engines.vllm import triton_kernels
from jsampler.results import Logprobs


class Listing:
    """What a step's requests ask of its logprobs: the top `count`, or in their place up to `named` ids of their own.

    `slots` has the slot of each row of logits.
    """

    def __init__(self, sampler: Any, dims: tuple[int, int], slots: Tensor) -> None:
        self._count, self._named = dims
        self._names, self._slots = sampler.logprob_token_ids_state, slots
        self._normalises = sampler.logprobs_mode.endswith("logprobs")

    def from_kernel(self, listed: Logprobs[Tensor], logits: Tensor) -> LogprobsTensors:
        """Raw logprobs that the kernel has not listed are the `logits`, less what it took from the top one."""
        ids, values, ranks = listed
        if self._count >= ids.shape[1]:
            ids = ids.clamp(min=0)  # A row that emitted no token has -1.
            shift = logits.gather(1, ids[:, 1:2]) - values[:, 1:2]
            return self._list(logits, shift, ids[:, :1], self._top(logits), ranks)
        shape = (ids.shape[0], max(self._count, self._named) + 1)
        out, named = LogprobsTensors(ids.new_empty(shape), values.new_empty(shape), ranks), self._names.token_ids.gpu
        triton_kernels.list_logprobs[shape[:1]](
            ids, values, ids.stride(0), self._count, logits, logits.stride(0), logits.shape[1], self._slots, named,
            self._names.num_token_ids.gpu, out.logprob_token_ids, out.logprobs, shape[1], named.shape[1], num_warps=1,
        )  # fmt: skip
        return out

    def from_scores(self, scores: Tensor, tokens: Tensor) -> LogprobsTensors:
        """For a step that was handed back. `scores` are the logits that the mode speaks of."""
        tokens = tokens.view(-1, 1)
        shift = scores.float().logsumexp(1, keepdim=True) if self._normalises else 0.0
        return self._list(scores, shift, tokens, self._top(scores), (scores >= scores.gather(1, tokens)).sum(1))

    def _top(self, scores: Tensor) -> Tensor:
        return scores.topk(min(self._count, scores.shape[1])).indices

    def _list(self, scores: Tensor, shift: Any, tokens: Tensor, top: Tensor, ranks: Tensor) -> LogprobsTensors:
        if not self._named:
            ids = torch.cat([tokens, top], 1)
            return LogprobsTensors(ids, scores.gather(1, ids).float() - shift, ranks)
        columns = max(top.shape[1], self._named)
        named = self._names.token_ids.gpu[self._slots, : self._named]
        num_named = self._names.num_token_ids.gpu[self._slots, None]
        named, top = (torch.nn.functional.pad(ids, (0, columns - ids.shape[1])) for ids in (named, top))
        ids = torch.cat([tokens, torch.where(num_named > 0, named, top)], 1)
        is_padding = torch.arange(columns + 1, device=ids.device) > torch.where(num_named > 0, num_named, self._count)
        is_padding |= ids >= scores.shape[1]
        values = scores.gather(1, ids.masked_fill(is_padding, 0)).float() - shift
        return LogprobsTensors(ids, values.masked_fill_(is_padding, -torch.inf), ranks)


class _ShortMasks(SamplingMaskTensors):
    """Sampling masks whose lists hold every kept token, so that no bits travel and no loop runs over the rows."""

    def to_cpu_nonblocking(self) -> _ShortMasks:
        ids, counts = (x.to("cpu", non_blocking=True) for x in (self.token_ids, self.counts))
        return self._replace(token_ids=ids, counts=counts)

    def tolists(self, num_sampled_tokens: np.ndarray | None = None) -> SamplingMaskLists:
        ids, counts, starts = self.token_ids.cpu().numpy(), self.counts.cpu().numpy(), None
        kept = ids[np.arange(ids.shape[1]) < counts[:, None]]
        if self.rows_per_request > 1:
            assert num_sampled_tokens is not None
            counts = counts[(np.arange(self.rows_per_request) < num_sampled_tokens[:, None]).ravel()]
            starts = [0, *np.cumsum(num_sampled_tokens).tolist()]
        return SamplingMaskLists(kept, np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), starts)


def sampling_masks(kept: Tensor, width: int, num_sampled: Tensor, top_k: int) -> SamplingMaskTensors:
    """From the bits `[B, W]` or `[B, S + 1, W]` of sets that hold at most `top_k` tokens."""
    *leading, num_words = kept.shape
    bits, most = kept.view(-1, num_words), min(top_k, MAX_COMPACT_SUPPORT)
    ids, counts = kept.new_empty((bits.shape[0], most)), kept.new_empty(bits.shape[0])
    triton_kernels.list_kept[tuple(leading)](
        kept, num_words, num_sampled, ids, most, counts, triton.next_power_of_2(num_words), num_warps=8
    )
    rows_per_request = bits.shape[0] // leading[0]
    if top_k <= most:
        return _ShortMasks(ids, bits, counts, width, rows_per_request)
    return SamplingMaskTensors(ids, bits.view(torch.uint8), counts, width, rows_per_request)
