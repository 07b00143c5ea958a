"""Drafting for speculative decoding."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jsampler._calls.execution import execute
from jsampler._calls.inputs import gather_with
from jsampler._core import required
from jsampler._core.types import (
    AxisName,
    Bias,
    Floats,
    Implementation,
    IntegerPerRow,
    Key,
    LogprobsMode,
    Mask,
    Method,
    Order,
    Slots,
)
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import DraftResult, draft_result


def draft(
    key: Key,
    logits: Annotated[Floats, "*B V"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow = 0,
    step: IntegerPerRow | None = None,
    method: Method = "token",
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    return_probs: bool = True,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> DraftResult[jax.Array]:
    """Draws a draft token, and returns with it the distribution that it was really drawn from.

    >>> drafted = draft(jax.random.key(0), jnp.array([[0.0, -jnp.inf]]), step=0)
    >>> drafted.tokens.tolist(), drafted.probs.tolist()
    ([0], [[1.0, 0.0]])

    The arguments are those of `sample`, and:

    Args:
      position: that of the round's first new token; the same for all the round's drafts.
      step: which draft of the round this is, from 0. It is required. Append the earlier ones to `history` yourself.
      method: the one that `rejection_sample` will be given, since "coupled" drafts use other noise.
      return_probs: False skips writing `.probs`, which "coupled" does not need.

    Returns:
      What `sample` returns, and `.probs` `[..., V]` for `rejection_sample`.
    """
    step = required.draft_step(step)
    logprobs_mode = required.sampler_mode(logprobs_mode, num_logprobs, return_kept, max_kept)
    inputs = gather_with(
        params, history, bias, key=key, logits=logits, position=position, step=step, mask=mask, slots=slots
    )
    return draft_result(execute(
        "draft", inputs, method=method, vocab_size=vocab_size, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, return_probs=return_probs, noise_dtype=noise_dtype, implementation=implementation,
        batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
        max_kept=max_kept, order=order, truncate=params.may_truncate() if truncate is True else truncate,
    ))  # fmt: skip
