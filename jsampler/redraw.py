"""CosyVoice's repetition-aware sampling, which frees a speech model that is stuck on one code."""

from __future__ import annotations

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jsampler._calls.by_request import IN_JAX
from jsampler._calls.execution import execute
from jsampler._calls.inputs import gather_with
from jsampler._core.types import AxisName, Bias, Floats, Ids, Implementation, IntegerPerRow, Key, Mask, Order, Slots
from jsampler._ops import redraw
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import SampleResult
from jsampler.sampling import process_logits, sample


def sample_with_redraw(
    key: Key,
    logits: Annotated[Floats, "*B V"],
    recent: Annotated[Ids, "*B n"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    repeats: IntegerPerRow = 1,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> SampleResult[jax.Array]:
    """`sample`, but a token that is frequent in `recent` is drawn again, with no filter and new noise.

    >>> sample_with_redraw(jax.random.key(0), jnp.array([[0.0, 50.0]]), [[1]]).tokens.tolist()
    [1]

    Args:
      key: one key, or one per row.
      logits: `[..., V]`.
      recent: `[B, n]`, the window of each row's latest tokens, padded with -1.
      params: of the first draw. The second keeps all but the filters.
      repeats: how often a token must be in `recent` to be drawn again. 0 turns a row's redraw off.
      position, vocab_size, history, bias, mask, order, slots, truncate, noise_dtype, implementation,
      batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      The final `tokens`, and the `status` of the first draw.
    """
    arrays: dict[str, Any] = {"position": position, "history": history, "bias": bias, "mask": mask, "slots": slots}
    static: dict[str, Any] = {
        "vocab_size": vocab_size,
        "order": order,
        "noise_dtype": noise_dtype,
        "implementation": implementation,
        "batch_axis_name": batch_axis_name,
        "vocab_axis_name": vocab_axis_name,
    }
    first = sample(key, logits, params, truncate=truncate, **arrays, **static)
    inputs = gather_with(params.replace(**redraw.NO_FILTERS), key=key, logits=logits, **arrays)
    second = execute("redraw", inputs, truncate=False, **static).tokens
    tokens = redraw.final_tokens(IN_JAX, first.tokens, first.status, second, recent, repeats)
    return SampleResult(tokens, first.status)


def redraw_logits(
    logits: Annotated[Floats, "*B V"],
    recent: Annotated[Ids, "*B n"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    repeats: IntegerPerRow = 1,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    vocab_axis_name: AxisName = None,
) -> Annotated[jax.Array, "*B V"]:
    """The logprobs of what `sample_with_redraw` draws, to verify drafts against or to train on.

    >>> jnp.exp(redraw_logits(jnp.zeros(2), [0])).round(2).tolist()
    [0.25, 0.75]

    Args:
      logits: `[..., V]`.
      recent: `[B, n]`, the window of each row's latest tokens, padded with -1.
      params: of the first draw. The second keeps all but the filters.
      repeats: how often a token must be in `recent` to be drawn again. 0 turns a row's redraw off.
      vocab_size, history, bias, mask, order, vocab_axis_name: as in `process_logits`.

    Returns:
      `[B, V]`, with -inf for a token that cannot be drawn.
    """
    options: dict[str, Any] = {
        "vocab_size": vocab_size,
        "history": history,
        "bias": bias,
        "mask": mask,
        "order": order,
        "vocab_axis_name": vocab_axis_name,
    }
    first = process_logits(logits, params, **options)
    second = process_logits(logits, params.replace(**redraw.NO_FILTERS), **options)
    return redraw.final_logprobs(IN_JAX, first, second, recent, repeats)
