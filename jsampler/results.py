"""What the samplers return. A is `jax.Array`, or `Tensor` in `jsampler.torch`. A field not asked for is None."""

from __future__ import annotations

from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pallas_kernels.spec.operands import Results

A = TypeVar("A")


class Logprobs(NamedTuple, Generic[A]):
    """The logprobs that a sampler reports, in the mode that `logprobs_mode` names.

    >>> jsampler.sample(jax.random.key(0), jnp.array([0.0, 50.0]), num_logprobs=2).logprobs.token_ids.tolist()
    [1, 1, 0]

    Attributes:
      token_ids: the drawn token, and then the top N from the likeliest down.
      values: their logprobs.
      ranks: how many entries of the row are at least as large as the drawn token's.
    """

    token_ids: Annotated[A, "... N+1"]
    values: Annotated[A, "... N+1"]
    ranks: Annotated[A, "..."]


class KeptIds(NamedTuple, Generic[A]):
    """A kept set as ids, which `max_kept=N` asks for.

    >>> params = jsampler.SamplingParams(top_k=2)
    >>> kept = jsampler.sample(jax.random.key(0), jnp.array([1.0, 4.0, 2.0]), params, max_kept=3).kept
    >>> kept.ids.tolist(), int(kept.count)
    ([1, 2, -1], 2)

    Attributes:
      ids: from the likeliest down, padded with -1.
      count: the true size of the set. If it is over N, the set overflowed, and `ids` holds the first N. A trainer
        then replays it from the count.
    """

    ids: Annotated[A, "... N"]
    count: Annotated[A, "..."]  # type: ignore[assignment]


class SparseProbs(NamedTuple, Generic[A]):
    """A draft's distribution as a short list, which `rejection_sample` takes in place of whole rows.

    >>> probs = jsampler.draft(jax.random.key(0), jnp.array([-jnp.inf, 1.0, 1.0]), step=0, max_probs=3).probs
    >>> probs.ids.tolist(), probs.probs.tolist()
    ([1, 2, -1], [0.5, 0.5, 0.0])

    Attributes:
      ids: padded with -1. A draft lists them from the likeliest down, but a verification takes any order.
      probs: their probabilities. Every other token has 0.
    """

    ids: Annotated[A, "... N"]
    probs: Annotated[A, "... N"]


class SampleResult(NamedTuple, Generic[A]):
    """What `sample` returns.

    >>> result = jsampler.sample(jax.random.key(0), jnp.array([[0.0, 50.0]]))
    >>> result.tokens.tolist(), result.status.tolist(), result.logprobs
    ([1], [0], None)

    Attributes:
      tokens: one for each row.
      status: each row's `Status` flags.
      logprobs: if `num_logprobs` was given.
      kept: the kept set, as bits with `return_kept`, or as `KeptIds` with `max_kept`.
      entropy: with `return_entropy`, that of the distribution which `logprobs_mode` names, in nats.
    """

    tokens: Annotated[A, "*B"]
    status: Annotated[A, "*B"]
    logprobs: Logprobs[A] | None = None
    kept: Annotated[Any, "bits *B W, KeptIds or None"] = None
    entropy: Annotated[A, "*B"] | None = None


class DraftResult(NamedTuple, Generic[A]):
    """What `draft` and `draft_from_hidden` return.

    >>> jsampler.draft(jax.random.key(0), jnp.zeros((1, 2)), step=0).probs.tolist()
    [[0.5, 0.5]]

    Attributes:
      probs: the distribution that each token was drawn from, unless `return_probs` was False. It is `SparseProbs`
        with `max_probs`, and from `draft_from_hidden`.
      tokens, status, logprobs, kept: as in `SampleResult`.
    """

    tokens: Annotated[A, "*B"]
    probs: Annotated[Any, "*B V, SparseProbs or None"]
    status: Annotated[A, "*B"]
    logprobs: Logprobs[A] | None = None
    kept: Annotated[Any, "bits *B W, KeptIds or None"] = None


class RejectionResult(NamedTuple, Generic[A]):
    """What `rejection_sample` returns.

    >>> result = jsampler.rejection_sample(jax.random.key(0), 99 * jnp.eye(4)[None, :3], [[0, 3]])
    >>> result.tokens.tolist(), result.num_tokens.tolist()
    ([[0, 1, -1]], [2])

    Attributes:
      tokens: each request's accepted drafts and one more token, padded with -1.
      num_tokens: how many that is, from 1 to S + 1.
      status: each request's `Status` flags.
      logprobs, kept: as in `SampleResult`, for each of the S + 1 positions.
    """

    tokens: Annotated[A, "*B S+1"]
    num_tokens: Annotated[A, "*B"]
    status: Annotated[A, "*B"]
    logprobs: Logprobs[A] | None = None
    kept: Annotated[Any, "bits *B S+1 W, KeptIds or None"] = None


class TreeResult(NamedTuple, Generic[A]):
    """What `verify_tree` returns.

    >>> jsampler.verify_tree(jax.random.key(0), 99 * jnp.eye(3)[None, 1:], [[0, 1]], [-1, 0]).nodes.tolist()
    [[0, 1]]

    Attributes:
      tokens: those that each request emits, padded with -1.
      num_tokens: how many that is.
      status: each request's `Status` flags.
      nodes: where each token was drawn, padded with -1.
      logprobs, kept: as in `SampleResult`, for each entry of `tokens`.
    """

    tokens: Annotated[A, "*B T"]
    num_tokens: Annotated[A, "*B"]
    status: Annotated[A, "*B"]
    nodes: Annotated[A, "*B T"]
    logprobs: Logprobs[A] | None = None
    kept: Annotated[Any, "bits *B T W, KeptIds or None"] = None


class PaddedDrafts(NamedTuple, Generic[A]):
    """What `unflatten_drafts` returns.

    >>> jsampler.unflatten_drafts(jnp.zeros((5, 10)), [7, 8, 9], [1, 3], 2).num_drafts.tolist()
    [1, 2]

    Attributes:
      target_logits, draft_tokens, draft_probs, num_drafts: the arguments of `rejection_sample` with these names.
    """

    target_logits: Annotated[A, "B S+1 V"]
    draft_tokens: Annotated[A, "B S"]
    draft_probs: Annotated[Any, "B S V, SparseProbs or None"]
    num_drafts: Annotated[A, "B"]


def _extras(out: dict[str, Any]) -> tuple[Any, Any]:
    """The logprobs and the kept set. Results are read by name here, since an eager call would feel the attributes."""
    logprobs = Logprobs(out["logprob_ids"], out["logprob_values"], out["ranks"]) if "ranks" in out else None
    return logprobs, KeptIds(out["kept_ids"], out["kept_count"]) if "kept_ids" in out else out.get("kept")


def sample_result(results: Results[A]) -> SampleResult[A]:
    out = results.named
    return SampleResult(out["tokens"], out["status"], *_extras(out), out.get("entropy"))


def draft_result(results: Results[A]) -> DraftResult[A]:
    out = results.named
    probs = SparseProbs(out["q_ids"], out["q_probs"]) if "q_ids" in out else out.get("probs")
    return DraftResult(out["tokens"], probs, out["status"], *_extras(out))


def rejection_result(results: Results[A]) -> RejectionResult[A]:
    out = results.named
    return RejectionResult(out["tokens"], out["num_tokens"], out["status"], *_extras(out))


def tree_result(out: Results[A]) -> TreeResult[A]:
    return TreeResult(out.tokens, out.num_tokens, out.status, out.nodes, *_extras(out.named))
