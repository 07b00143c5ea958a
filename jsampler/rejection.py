"""Verification and recovery for speculative decoding. P is the target's distribution, and Q the drafter's."""

from __future__ import annotations

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jsampler._calls.execution import execute
from jsampler._calls.inputs import gather, gather_with
from jsampler._core import bits, buckets, host, limits, required, speculation
from jsampler._core.types import (
    AxisName,
    Bias,
    FloatPerRow,
    Floats,
    Implementation,
    IntegerPerRow,
    Integers,
    Key,
    LogprobsMode,
    Mask,
    Method,
    Order,
    Slots,
    StopIds,
)
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import PaddedDrafts, RejectionResult, rejection_result
from pallas_kernels.spec.operands import Operands


def sample_recovered(
    key: Key,
    target_probs: Annotated[Floats, "*B V"],
    draft_tokens: Annotated[Integers, "*B"],
    draft_probs: Annotated[Floats, "*B V"] | None = None,
    *,
    position: IntegerPerRow = 0,
    step: IntegerPerRow = 0,
    vocab_size: int | None = None,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> Annotated[jax.Array, "*B"]:
    """The token that replaces a rejected draft: the race on `max(P - Q, 0)`, or on P if that is empty.

    Without `draft_probs`, Q is all on the draft token. `step` is the rejected draft's place in its round.

    >>> sample_recovered(jax.random.key(0), jnp.array([[0.0, 0.9, 0.1]]), jnp.array([1])).tolist()
    [2]
    """
    inputs = gather(
        key=key, probs=target_probs, draft_tokens=draft_tokens, draft_probs=draft_probs, position=position, step=step
    )
    return execute(
        "sample_recovered", inputs, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation,
        batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
    ).tokens  # fmt: skip


def rejection_sample(
    key: Key,
    target_logits: Annotated[Floats, "*B S+1 V"],
    draft_tokens: Annotated[Integers, "*B S"],
    draft_probs: Annotated[Floats, "*B S V"] | None = None,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    num_drafts: IntegerPerRow | None = None,
    method: Method = "token",
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    stop_ids: StopIds | None = None,
    draft_logits: Annotated[Floats, "*B S V"] | None = None,
    draft_temperature: FloatPerRow | None = None,
    target_rows: Annotated[Integers, "*B S+1"] | None = None,
    draft_rows: Annotated[Integers, "*B S"] | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> RejectionResult[jax.Array]:
    """Emits each request's accepted drafts and one more token, so that the output follows the target exactly.

    >>> target_logits = 99 * jnp.eye(4)[None, :3]
    >>> rejection_sample(jax.random.key(0), target_logits, [[0, 3]]).tokens.tolist()
    [[0, 1, -1]]

    The arguments are those of `sample`, and:

    Args:
      target_logits: `[B, S + 1, V]`. Row j is the target's prediction after j drafts.
      draft_tokens: `[B, S]`.
      draft_probs: `[B, S, V]` from `draft`, or None if the drafter is deterministic. "coupled" does not read it.
      num_drafts: how many of each request's S drafts are real. None means all. It must not depend on the drafts'
        values. A draft that `mask` forbids can stay, or be replaced by -1.
      method: "token" (Leviathan et al., arXiv 2211.17192), "block" (Sun et al., arXiv 2403.10444) or "coupled"
        (Daliri et al., arXiv 2408.07978).
      position: that of the round's first new token.
      history: as it stood before the round. Row j sees the drafts before it as well.
      mask: `[B, S + 1, ...]`.
      stop_ids: `[n]` or `[B, n]`, padded with -1. The output ends with its first stop token.
      draft_logits: in place of `draft_probs`. Q is their softmax at `draft_temperature`, with no filter, so drafts
        that were filtered, masked or penalised need `draft_probs`.
      draft_temperature: a scalar, or one per request, which `draft_logits` requires. At 0, Q is all on the draft.
      target_rows: `[B, S + 1]`, the rows of a flat `target_logits` `[R, V]` that each request reads, in place.
      draft_rows: `[B, S]`, likewise for a flat `draft_probs` or `draft_logits`.

    Returns:
      `.tokens` `[B, S + 1]` padded with -1, `.num_tokens` and `.status`, with `.logprobs` and `.kept` if asked for.
    """
    logprobs_mode = required.sampler_mode(logprobs_mode, num_logprobs, return_kept, max_kept)
    logits = host.operand(Operands.logits, target_logits, "target_logits")
    inputs = gather_with(
        params, history, bias, key=key, logits=logits, draft_tokens=draft_tokens, draft_probs=draft_probs,
        position=position, mask=mask, slots=slots, stop_ids=stop_ids, draft_logits=draft_logits,
        draft_temperature=speculation.temperature(draft_temperature, draft_logits), target_rows=target_rows,
        draft_rows=draft_rows,
    )  # fmt: skip
    most = speculation.most_drafts(inputs)
    counts = gather(num_drafts=most if num_drafts is None else num_drafts, **speculation.row_counts(inputs))
    inputs = inputs.replace(**counts.named)
    if limits.is_host(inputs.num_drafts) and np.any(inputs.num_drafts > most):
        raise limits.out_of_range("num_drafts", f"{inputs.num_drafts.max()} for {most} drafts")
    return rejection_result(execute(
        "rejection_sample", inputs, method=method, vocab_size=vocab_size, num_logprobs=num_logprobs,
        logprobs_mode=logprobs_mode, return_kept=return_kept, noise_dtype=noise_dtype, implementation=implementation,
        batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
        max_kept=max_kept, order=order, truncate=params.may_truncate() if truncate is True else truncate,
    ))  # fmt: skip


def _check_flat_layout(logits: Any, tokens: Any, ends: Any, probs: Any, bonus: Any) -> None:
    if len(tokens.shape) != 1 or len(ends.shape) != 1:
        raise ValueError(f"draft_tokens and cu_num_drafts must have one axis, got {tokens.shape} and {ends.shape}")
    total, batch = tokens.shape[0], ends.shape[0]
    rows = (("target_logits", logits, total + batch * (bonus is None)), ("draft_probs", probs, total))
    for name, x, count in (*rows, ("bonus_logits", bonus, batch)):
        if x is not None and (len(x.shape) != 2 or x.shape[0] != count):
            raise ValueError(
                f"{name} must have shape [{count}, V] for {total} drafts and {batch} requests, got {tuple(x.shape)}"
            )


def unflatten_drafts(
    target_logits: Annotated[Floats, "N+B V"],
    draft_tokens: Annotated[Integers, "N"],
    cu_num_drafts: Annotated[Integers, "B"],
    max_drafts: int,
    *,
    draft_probs: Annotated[Floats, "N V"] | None = None,
    bonus_logits: Annotated[Floats, "B V"] | None = None,
) -> PaddedDrafts[jax.Array]:
    """Converts an engine's flat layout into the arguments of `rejection_sample`. It copies the rows.

    Args:
      target_logits: `[N + B, V]`, each request's draft rows and then its bonus row; `[N, V]` with `bonus_logits`.
      draft_tokens: `[N]`, all the requests' drafts.
      cu_num_drafts: `[B]`, the running total of the draft counts, with no leading 0.
      max_drafts: S, at least the largest count.
      draft_probs: `[N, V]`.
      bonus_logits: `[B, V]`.
    """
    max_drafts = limits.static_integer("max_drafts", max_drafts, 0)
    ends, tokens = host.integers("cu_num_drafts", cu_num_drafts), host.integers("draft_tokens", draft_tokens)
    logits = host.array("target_logits", target_logits)
    probs = None if draft_probs is None else host.array("draft_probs", draft_probs)
    bonus = None if bonus_logits is None else host.array("bonus_logits", bonus_logits)
    _check_flat_layout(logits, tokens, ends, probs, bonus)
    if isinstance(ends, np.ndarray):
        steps = np.diff(ends, prepend=0)
        if np.any((steps < 0) | (steps > max_drafts)) or steps.sum() > len(tokens):
            raise ValueError(f"cu_num_drafts must rise by 0 to {max_drafts} up to {len(tokens)}, got {cu_num_drafts}")
    return buckets.by_rows(functools.partial(_unflatten, max_drafts), ends.shape, logits, tokens, ends, probs, bonus)


@functools.partial(jax.jit, static_argnums=0)
def _unflatten(
    max_drafts: int, logits: jax.Array, tokens: jax.Array, ends: jax.Array, probs: jax.Array | None,
    bonus: jax.Array | None,
) -> PaddedDrafts:  # fmt: skip
    """Each array may have unused rows at its end."""
    batch, ends = ends.shape[0], bits.clipped(ends, limits.INT32_MAX)
    counts = jnp.diff(ends, prepend=jnp.zeros(1, jnp.int32))
    draft_index, request = (
        jnp.arange(max_drafts + 1, dtype=jnp.int32)[None],
        jnp.arange(batch, dtype=jnp.int32)[:, None],
    )
    index, real = (ends - counts)[:, None] + draft_index, draft_index < counts[:, None]

    def drafts(flat: jax.Array, fill: int) -> jax.Array:
        if flat.shape[0] == 0:
            return jnp.full((batch, max_drafts, *flat.shape[1:]), fill, flat.dtype)
        return jnp.take(flat, jnp.where(real, index, flat.shape[0])[:, :-1], 0, mode="fill", fill_value=fill)

    if bonus is None:
        rows = logits[jnp.where(real, index, ends[:, None]) + request]
    else:
        rows = jnp.concatenate([logits, bonus])[jnp.where(real, index, logits.shape[0] + request)]
    tokens = drafts(bits.valid_ids(tokens, limits.INT32_MAX), -1)
    return PaddedDrafts(rows, tokens, None if probs is None else drafts(probs, 0), counts)
