"""Speculative decoding: drafting and verification. P is the target's distribution, and Q the drafter's."""

from __future__ import annotations

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jsampler._call.types import (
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
from jsampler._jax.front_end import IN_JAX
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import DraftResult, PaddedDrafts, RejectionResult, SparseProbs, TreeResult
from jsampler.speculative import flat_drafts, op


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
    max_probs: int | None = None,
    token_map: Annotated[Integers, "V"] | None = None,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> DraftResult[jax.Array]:
    """Draws a draft token, and returns with it the distribution that it was really drawn from.

    >>> drafted = jsampler.draft(jax.random.key(0), jnp.array([[0.0, -jnp.inf]]), step=0)
    >>> drafted.tokens.tolist(), drafted.probs.tolist()
    ([0], [[1.0, 0.0]])

    Args:
      logits: the drafter's, `[..., V]`.
      position: that of the round's first new token; the same for all the round's drafts.
      step: which draft of the round this is, from 0. It is required. Append the earlier ones to `history` yourself.
      method: the one that `rejection_sample` will be given, since "coupled" drafts use other noise.
      return_probs: False skips writing `.probs`, which "coupled" does not need.
      max_probs: if given, the draft is drawn from this many of the likeliest tokens that the filters keep.
      token_map: the target's id of each of the drafter's tokens. All other arguments and results are then in the
        target's ids, and `vocab_size` is the target's.
      key, params, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept,
        truncate, noise_dtype, implementation, batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      What `sample` returns, and `.probs` for `rejection_sample`: `[..., V]`, or `SparseProbs` with `max_probs`.
    """
    given = dict(
        key=key, logits=logits, step=step, params=params, position=position, history=history, bias=bias, mask=mask,
        slots=slots, token_map=token_map,
    )  # fmt: skip
    return op.draft(
        IN_JAX, given, method=method, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs,
        logprobs_mode=logprobs_mode, return_kept=return_kept, max_kept=max_kept, return_probs=return_probs,
        max_probs=max_probs, truncate=truncate, noise_dtype=noise_dtype, implementation=implementation,
        batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def sample_recovered(
    key: Key,
    target_probs: Annotated[Floats, "*B V"],
    draft_tokens: Annotated[Integers, "*B"],
    draft_probs: Annotated[Floats, "*B V"] | SparseProbs[Any] | None = None,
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

    >>> jsampler.sample_recovered(jax.random.key(0), jnp.array([[0.0, 0.9, 0.1]]), jnp.array([1])).tolist()
    [2]

    Args:
      target_probs: P, `[..., V]`.
      draft_tokens: `[...]`.
      draft_probs: Q, as `[..., V]` or `SparseProbs`, or None if it is all on the draft.
      step: the rejected draft's place in its round.
      key, position, vocab_size, noise_dtype, implementation, batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      Int32 tokens `[...]`.
    """
    given = dict(
        key=key, probs=target_probs, draft_tokens=draft_tokens, draft_probs=draft_probs, position=position, step=step
    )
    return op.sample_recovered(
        IN_JAX, given, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation,
        batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def rejection_sample(
    key: Key,
    target_logits: Annotated[Floats, "*B S+1 V"],
    draft_tokens: Annotated[Integers, "*B S"],
    draft_probs: Annotated[Floats, "*B S V"] | SparseProbs[Any] | None = None,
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
    >>> jsampler.rejection_sample(jax.random.key(0), target_logits, [[0, 3]]).tokens.tolist()
    [[0, 1, -1]]

    Args:
      target_logits: `[B, S + 1, V]`. Row j is the target's prediction after j drafts.
      draft_tokens: `[B, S]`.
      draft_probs: from `draft`, as `[B, S, V]` or as `SparseProbs` of `[B, S, N]`; or None if the drafter is
        deterministic. "coupled" does not read it.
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
      key, params, vocab_size, bias, order, slots, num_logprobs, logprobs_mode, return_kept, max_kept, truncate,
        noise_dtype, implementation, batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      `.tokens` `[B, S + 1]` padded with -1, `.num_tokens` and `.status`, with `.logprobs` and `.kept` if asked for.
    """
    given = dict(
        key=key, logits=target_logits, draft_tokens=draft_tokens, draft_probs=draft_probs, num_drafts=num_drafts,
        params=params, position=position, history=history, bias=bias, mask=mask, slots=slots, stop_ids=stop_ids,
        draft_logits=draft_logits, draft_temperature=draft_temperature, target_rows=target_rows, draft_rows=draft_rows,
    )  # fmt: skip
    return op.rejection_sample(
        IN_JAX, given, method=method, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs,
        logprobs_mode=logprobs_mode, return_kept=return_kept, max_kept=max_kept, truncate=truncate,
        noise_dtype=noise_dtype, implementation=implementation, batch_axis_name=batch_axis_name,
        vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def verify_tree(
    key: Key,
    target_logits: Annotated[Floats, "*B T V"],
    draft_tokens: Annotated[Integers, "*B T"],
    parents: Annotated[Integers, "T, or *B T"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    stop_ids: StopIds | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    truncate: bool = True,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> TreeResult[jax.Array]:
    """Emits what plain `sample` would, for as long as the tree has the next token. Any tree gives the same text.

    At a node of depth d it draws at `position + d`, with the path so far in the history. It emits that token, and
    moves to the first child that holds it, or stops.

    >>> logits = 9 * jnp.eye(4)[jnp.array([[2, 0, 3]])]
    >>> greedy = jsampler.SamplingParams(temperature=0)
    >>> result = jsampler.verify_tree(jax.random.key(0), logits, [[0, 1, 2]], [-1, 0, 0], greedy)
    >>> result.tokens.tolist(), result.nodes.tolist()
    ([[2, 3, -1]], [[0, 2, -1]])

    Args:
      target_logits: `[B, T, V]`, the target's prediction after each of T nodes. Node 0 is the root.
      draft_tokens: `[B, T]`, each node's token. The root's is ignored.
      parents: `[B, T]`, or `[T]` for all requests. A parent precedes its node, and -1 marks padding.
      stop_ids: `[n]` or `[B, n]`, padded with -1. The output ends with its first stop token.
      key, params, position, vocab_size, history, bias, mask, order, slots, num_logprobs, logprobs_mode, return_kept,
        max_kept, truncate, noise_dtype, implementation, batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      `.tokens` and the `.nodes` that they were drawn at, both `[B, T]` padded with -1; `.num_tokens` and `.status`;
      and `.logprobs` and `.kept` for each of the tokens, if they were asked for.
    """
    given = dict(
        key=key, logits=target_logits, node_tokens=draft_tokens, parents=parents, params=params, position=position,
        history=history, bias=bias, mask=mask, slots=slots, stop_ids=stop_ids,
    )  # fmt: skip
    return op.verify_tree(
        IN_JAX, given, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, max_kept=max_kept, truncate=truncate, noise_dtype=noise_dtype,
        implementation=implementation, batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def unflatten_drafts(
    target_logits: Annotated[Floats, "N+B V"],
    draft_tokens: Annotated[Integers, "N"],
    cu_num_drafts: Annotated[Integers, "B"],
    max_drafts: int,
    *,
    draft_probs: Annotated[Floats, "N V"] | SparseProbs[Any] | None = None,
    bonus_logits: Annotated[Floats, "B V"] | None = None,
) -> PaddedDrafts[jax.Array]:
    """Converts an engine's flat layout into the arguments of `rejection_sample`. It copies the rows.

    >>> jsampler.unflatten_drafts(jnp.zeros((5, 10)), [7, 8, 9], [1, 3], 2).draft_tokens.tolist()
    [[7, -1], [8, 9]]

    Args:
      target_logits: `[N + B, V]`, each request's draft rows and then its bonus row; `[N, V]` with `bonus_logits`.
      draft_tokens: `[N]`, all the requests' drafts.
      cu_num_drafts: `[B]`, the running total of the draft counts, with no leading 0.
      max_drafts: S, at least the largest count.
      draft_probs: `[N, V]`, or `SparseProbs` with N rows.
      bonus_logits: `[B, V]`.

    Returns:
      The logits, tokens and probabilities, padded to S drafts, and each request's count.
    """
    return flat_drafts.unflatten_drafts(
        IN_JAX, target_logits, draft_tokens, cu_num_drafts, max_drafts, draft_probs, bonus_logits
    )
