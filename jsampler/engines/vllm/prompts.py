"""vLLM's prompt logprobs, from one read of the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample import prompt_logprob as stock

import jsampler.torch as jt
from jsampler.engines.vllm.calls import LISTED, Layout
from jsampler.engines.vllm.outputs import Listing
from jsampler.engines.vllm.sampler import Sampler, check_stock
from jsampler.results import Logprobs
from jsampler.torch._runtime.warming import Prepared

_STOCK_SCORES = stock.compute_topk_scores


class PromptLogprobsWorker(stock.PromptLogprobsWorker):
    """vLLM still cuts the prompts into chunks. In every mode, it scores a prompt on the model's own logits."""

    @classmethod
    def adopt(cls, worker: Any, sampler: Sampler, most_tokens: int) -> PromptLogprobsWorker:
        """As `Sampler.adopt`. A step has at most `most_tokens`."""
        check_stock(worker, stock.PromptLogprobsWorker)
        worker.__class__ = cls
        worker._sampler, worker._most_rows, worker._calls = sampler, min(most_tokens, stock.CHUNK_SIZE), {}
        worker._params = jt.SamplingParams().operands(has_history=False)
        sampler.companions.append(worker)
        return worker

    def builds(self, layout: Layout) -> list[Callable[[], None]]:
        def example(rows: int) -> dict[str, Any]:
            tokens = torch.zeros(rows, dtype=torch.int64, device=self.device)
            return {"logits": layout.zeros(rows, self.device), "scored": tokens, **self._params}

        static = {
            "num_logprobs": min(LISTED, layout.width),
            "logprobs_mode": self.logprobs_mode.replace("processed", "raw"),
            "truncate": False,
            "implementation": self._sampler.settings.implementation,
        }
        self._calls[layout] = Prepared("top_logprobs", static, example, self._most_rows)
        return self._calls[layout].builds()

    def _scores(self, logits: Tensor, count: int, tokens: Tensor, logits_mode: bool) -> LogprobsTensors:
        """Takes the place of `compute_topk_scores`. The calls were built for the mode."""
        if (layout := Layout.of(logits)) not in self._calls:
            self._sampler.prepare(layout)
        tokens = tokens.clamp(0, layout.width - 1)  # A placeholder for an image may lie outside the vocabulary.
        out = self._calls[layout](len(tokens), {"logits": logits, "scored": tokens, **self._params})
        self._sampler.counts["prompt_tokens_scored"] += len(tokens) * self._sampler.serving
        if count > LISTED:
            listed = Logprobs(out.logprob_ids, out.logprob_values, out.ranks)
            return Listing(self._sampler, (count, 0), tokens).from_kernel(listed, logits)
        return LogprobsTensors(out.logprob_ids[:, : count + 1], out.logprob_values[:, : count + 1], out.ranks)

    def compute_prompt_logprobs(self, *arguments: Any, **keywords: Any) -> Any:
        stock.compute_topk_scores = self._scores  # vLLM calls it from a function, and not from this class.
        try:
            return super().compute_prompt_logprobs(*arguments, **keywords)
        finally:
            stock.compute_topk_scores = _STOCK_SCORES
