"""SGLang's `Sampler`, with jsampler's truncation and draw. SGLang has applied its penalties and masks by then."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.layers import sampler as stock
from torch import Tensor

import jsampler.torch as jt
from jsampler.engines import route
from jsampler.engines.flags import FlagReporter
from jsampler.engines.kept import keep_only
from jsampler.engines.sglang import ENGINE
from jsampler.results import SampleResult

_logger = logging.getLogger(__name__)
_STRIDE = 0x9E3779B97F4A7C15  # Odd, so no step's seed recurs, and far from the seeds that people choose.
_STEPS_OF_A_RANK = 2**40
_RANKS_OF_A_REPLICA = 2**12
_GREEDY = jt.SamplingParams(temperature=0.0)


class Sampler(stock.Sampler):
    def __init__(self, noise_dtype: torch.dtype) -> None:
        super().__init__()
        ENGINE.require_attributes(self, "rl_on_policy_target output_logprob_processor.compute_logprobs")
        if self.rl_on_policy_target is not None:
            raise ValueError("--rl-on-policy-target rounds the logits to bfloat16 first, which jsampler does not do")
        self.noise_dtype = noise_dtype
        self.flags = FlagReporter(_logger.warning)
        self.device = torch.device(runtime_context.get_device().device)
        self.implementation, self._route = route.choose(self.device)
        self._steps = 0

    def warm_up(self, max_batch: int, vocab_size: int) -> None:
        """Compiles every call that `forward` can make."""
        batches: list[int] = []
        jt.warm_up(batches.append, max_batch)
        logits = torch.linspace(0, 50, vocab_size, dtype=torch.float32, device=self.device).repeat(max_batch, 1)
        done = jt.precompile(call for batch in batches for call in self._every_call(logits[:batch]))
        _logger.info(
            "jsampler samples with %s. It prepared %d kernels in %.1f s, for batches of up to %d.",
            self._route, done.kernels, done.seconds, max_batch,
        )  # fmt: skip
        if runtime_context.get_spec().speculative_algorithm is not None:
            _logger.warning("SGLang verifies drafts by itself, so jsampler draws only the first token of a request.")

    def _every_call(self, logits: Tensor) -> Iterator[Callable[[], Any]]:
        ones = logits.new_ones(len(logits))
        positions = ones.long()
        scaled = jt.SamplingParams(temperature=ones)
        filtered = jt.SamplingParams(temperature=ones, top_k=ones.int(), top_p=ones, min_p=ones)
        yield functools.partial(self._draw, 0, logits, _GREEDY, positions, False)
        for seed in (0, positions):
            for params, return_kept in ((scaled, False), (filtered, False), (filtered, True)):
                yield functools.partial(self._draw, seed, logits, params, positions, return_kept)

    def _draw(
        self, seed: int | Tensor, logits: Tensor, params: jt.SamplingParams, positions: Tensor, return_kept: bool
    ) -> SampleResult[Tensor]:
        return jt.sample(
            0 if params is _GREEDY else seed,
            logits,
            params,
            position=positions.long(),
            order="joint",
            return_kept=return_kept,
            noise_dtype=self.noise_dtype,
            implementation=self.implementation,
        )

    def forward(
        self, logits_output: Any, sampling_info: Any, return_logprob: bool, top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int]], positions: Tensor, *, logprob_logits: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        logits, info = logits_output.next_token_logits, sampling_info
        mask_rows = info.sampling_mask_batch_indices
        result = self._draw(self._seed(info), logits, _params(info), positions, mask_rows is not None)
        self.flags.add(result.status, "of a step")
        tokens = result.tokens.to(torch.int32)
        if return_logprob:
            scores = logits if logprob_logits is None else logprob_logits
            if not (info.facts.all_greedy or stock.SGLANG_RETURN_ORIGINAL_LOGPROB):
                scores = scores / info.temperatures
            self.output_logprob_processor.compute_logprobs(
                scores.log_softmax(-1), top_logprobs_nums, token_ids_logprobs, tokens
            ).write_output_to(logits_output)
        self._sync_token_ids_across_tp(tokens, info)
        if result.kept is not None:
            kept = keep_only(logits[mask_rows] / info.temperatures[mask_rows], result.kept[mask_rows])
            logits_output.sampling_mask_output = self._build_sampling_mask_output(
                tokens,
                stock._SamplingMaskCapture(kept.softmax(-1), None, None, mask_rows),
                info.sampling_support_logprobs_capture_indices,
            )
        return tokens

    def _seed(self, info: Any) -> int | Tensor:
        """Tensor-parallel ranks never compare their draws. They share a seed and count the same steps, so they agree.

        Data-parallel ranks have that seed too, but serve other requests, so each counts in a range of its own.
        """
        if info.sampling_seeds is not None:
            return info.sampling_seeds
        self._steps += 1
        parallel = runtime_context.get_parallel()
        rank = (parallel.dp_rank or 0) * _RANKS_OF_A_REPLICA + parallel.attn_dp_rank
        return (torch.initial_seed() + (rank * _STEPS_OF_A_RANK + self._steps) * _STRIDE) % 2**64


def _params(info: Any) -> jt.SamplingParams:
    """One of three kinds, since each is compiled at start-up: greedy, temperature alone, or every filter."""
    temperature = info.temperatures[:, 0]
    if info.sampling_mask_batch_indices is None:
        if info.facts.all_greedy:
            return _GREEDY
        if not info.facts.truncates:
            return jt.SamplingParams(temperature=temperature)
    return jt.SamplingParams(temperature=temperature, top_k=info.top_ks, top_p=info.top_ps, min_p=info.min_ps)
