"""Times `top_logprobs`, and a diffusion model's step, beside vLLM's kernels for them, in CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from absl import app

import jsampler.torch as jt
from benchmarks import cases, reporting, timing
from benchmarks.timing import Call

_CALLS = 4
Case = tuple[str, Call, Call]  # Its name, our call and vLLM's.


def _prompt_logprobs() -> Iterator[Case]:
    """The tokens are random, so most have a middling rank."""
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

    logits = (4 * torch.randn(1024, cases.WIDE, device="cuda")).bfloat16()
    tokens = torch.randint(cases.WIDE, (1024,), device="cuda")
    ours, theirs = jt.top_logprobs(logits, tokens, 20), compute_topk_scores(logits, 20, tokens)
    torch.testing.assert_close(ours.values, theirs.logprobs, atol=1e-4, rtol=0)
    yield (
        "top 20 of 1,024 rows",
        lambda _: jt.top_logprobs(logits, tokens, 20),
        lambda _: compute_topk_scores(logits, 20, tokens),
    )


def _diffusion() -> Iterator[Case]:
    """vLLM's kernel has no cap, so it is given float32 logits that are capped already, as in its engine."""
    from vllm.model_executor.models.diffusion_gemma_sampler import sample_row_stats

    logits, temperature = (
        (4 * torch.randn(256, 262_144, device="cuda")).bfloat16(),
        torch.full((1,), 0.8, device="cuda"),
    )
    for cap in (30.0, None):
        capped = logits.float() if cap is None else cap * (logits.float() / cap).tanh()

        def ours(i: int, cap: float | None = cap) -> Any:
            options: Any = dict(num_logprobs=1, return_entropy=True, logprobs_mode="scaled_logprobs")
            return jt.sample(0, logits, jt.SamplingParams(0.8, soft_cap=cap), position=i, **options)

        def theirs(i: int, capped: torch.Tensor = capped) -> Any:
            return sample_row_stats(capped, temperature, len(capped), i, None)

        torch.testing.assert_close(ours(0).entropy, theirs(0)[2], atol=1e-3, rtol=0)
        yield f"token, argmax and entropy of 256 x 262,144, soft_cap={cap}", ours, theirs


def _rows() -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for name, *calls in (case for some in (_prompt_logprobs, _diffusion) for case in some()):
        ours, theirs = (timing.graph_time(call, _CALLS) for call in calls)
        yield {"case": name, "jsampler, us": ours, "vLLM, us": theirs, "ratio": theirs / ours}


def main(_: list[str]) -> None:
    if not torch.cuda.is_available():
        raise app.UsageError("PyTorch finds no GPU")
    reporting.report(reporting.collect(_rows()))
