"""Arguments that are required wherever a default could give a wrong result. For both front ends."""

from __future__ import annotations

from typing import Any


def sampler_mode(logprobs_mode: Any, num_logprobs: Any, return_kept: Any, max_kept: Any) -> Any:
    """A sampler's `logprobs_mode`. None stands for raw logprobs, except beside a kept set."""
    if logprobs_mode is not None:
        return logprobs_mode
    if num_logprobs is not None and (max_kept is not None or return_kept):
        raise TypeError(
            "logprobs_mode is required when logprobs and a kept set are returned together. Pass "
            'logprobs_mode="processed_logprobs" for what token_logprobs(kept=...) and kept_logprobs compute, or '
            '"raw_logprobs" for the model\'s own logprobs, as in version 0.1.'
        )
    return "raw_logprobs"


def scoring_mode(logprobs_mode: Any, has_params: bool, kept: Any) -> Any:
    """The `logprobs_mode` of `token_logprobs`. None stands for processed logprobs, except with `params` alone."""
    if logprobs_mode is not None:
        return logprobs_mode
    if has_params and kept is None:
        raise TypeError(
            "logprobs_mode is required when token_logprobs has params and no kept set. Pass the rollout's mode: "
            '"raw_logprobs" is what sample reports by default, and "processed_logprobs" gives the result of '
            "version 0.1."
        )
    return "processed_logprobs"


def draft_step(step: Any) -> Any:
    """The `step` of `draft`."""
    if step is None:
        raise TypeError(
            "step is required, since drafts that share a step share their noise, which biases the output. "
            "Pass step=0 for the first draft of a round, step=1 for the second, and so on."
        )
    return step
