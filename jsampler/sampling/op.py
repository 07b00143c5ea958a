"""The operations that draw from logits or from probabilities."""

from __future__ import annotations

from typing import Any

from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler.results import SampleResult, sample_result
from jsampler.xla import sampling, weights
from pallas_kernels.launches.sample import plan_sample
from pallas_kernels.launches.weights import plan_weights

SAMPLE = Operation("sample", ("tokens", "status"), sampling.sample, plan_sample)
PROCESS_LOGITS = Operation("process_logits", ("logits",), sampling.process_logits, differentiable=True)
RANDOM_SAMPLE = Operation("random_sample", ("tokens",), weights.sample_weights, plan_weights)
TOPK_GUMBEL_SAMPLE = Operation("topk_gumbel_sample", ("tokens",), sampling.sample, plan_sample, keeps_row_axis=True)


def sample(front: FrontEnd, given: Arguments, **options: Any) -> SampleResult[Any]:
    return sample_result(front.call(SAMPLE, given, options))


def process_logits(front: FrontEnd, given: Arguments, **options: Any) -> Any:
    return front.call(PROCESS_LOGITS, given, options).logits


def random_sample(front: FrontEnd, given: Arguments, **options: Any) -> Any:
    return front.call(RANDOM_SAMPLE, given, options).tokens


def topk_gumbel_sample(front: FrontEnd, given: Arguments, **options: Any) -> Any:
    return front.call(TOPK_GUMBEL_SAMPLE, given, options).tokens
