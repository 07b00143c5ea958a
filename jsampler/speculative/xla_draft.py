"""Q, the distribution that drafts were drawn from, in each form that a verification takes. Rows are `[B, S]`."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla import ranking
from jsampler.xla.logprobs import pick
from jsampler.xla.shard import log_weights
from jsampler.xla.split import Split
from jsampler.xla.weights import positive, widened
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import GREEDY_BELOW


class Q(NamedTuple):
    """This shard's part. Without `ids`, `probs` are whole rows."""

    probs: jax.Array
    ids: jax.Array | None = None

    def at(self, tokens: jax.Array) -> jax.Array:
        """The probability of one token in each row."""
        if self.ids is None:
            return pick(self.probs, tokens[..., None])[..., 0]
        return jnp.where(self.ids == tokens[..., None], self.probs, 0).sum(-1)

    def taken_from(self, p: jax.Array) -> jax.Array:
        """The residual max(P - Q, 0)."""
        if self.ids is None:
            return positive(p - self.probs)
        return positive(bits.scatter_add(p, self.ids, -self.probs.astype(p.dtype)))


def _on_draft(local: Operands[jax.Array]) -> Q:
    assert local.draft_tokens is not None
    ids = local.draft_tokens[..., None]
    return Q((ids >= 0).astype(jnp.float32), ids)


def _softmax(local: Operands[jax.Array], split: Split, stored: jax.Array) -> Q:
    """With temperature 0 or no finite top, it is all on the draft."""
    assert local.draft_temperature is not None
    x, temperature = ranking.canonical(stored), local.draft_temperature[:, None]
    top, is_warm = split.gather(x.max(-1)).max(0), temperature >= GREEDY_BELOW
    weights = jnp.exp(log_weights(x, top, 1 / jnp.where(is_warm, temperature, 1)))
    softmax = weights / split.total(weights.sum(-1, keepdims=True))
    is_draft = _on_draft(local).ids == jnp.arange(x.shape[-1], dtype=jnp.int32)
    return Q(jnp.where((is_warm & jnp.isfinite(top))[..., None], softmax, is_draft))


def drafted_from(local: Operands[jax.Array], split: Split) -> tuple[Q, jax.Array]:
    """Q, and which of this shard's rows of it hold a NaN or +inf."""
    if local.draft_logits is not None:
        stored = widened(local, local.draft_logits, -jnp.inf)
        q = _softmax(local, split, stored)
    elif local.draft_probs is not None:
        stored = widened(local, local.draft_probs)
        q = Q(positive(stored))
    elif local.q_ids is not None:
        stored = jnp.where(local.q_ids >= 0, widened(local.replace(real=None), local.q_probs), 0)
        q = Q(positive(stored), local.q_ids)
    else:
        q = _on_draft(local)
        stored = q.probs
    return q, ~(stored < jnp.inf).all(-1)
