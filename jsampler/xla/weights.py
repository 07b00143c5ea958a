"""The draw from probabilities, or from what is left of them beside a draft's."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler.xla import ranking
from jsampler.xla.processing import out_of_range
from jsampler.xla.sampling import MakeShard
from jsampler.xla.shard import Shard
from jsampler.xla.split import Split
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options


def widened(local: Operands[jax.Array], stored: jax.Array, padding: float = 0) -> jax.Array:
    """Stored probabilities or logits, in float32 at least."""
    x = stored.astype(jnp.promote_types(stored.dtype, jnp.float32))
    return jnp.where(local.real, x, padding) if local.real is not None else x


def positive(x: jax.Array) -> jax.Array:
    return jnp.maximum(ranking.canonical(x), 0)


def draft_distribution(local: Operands[jax.Array], width: int) -> jax.Array:
    if local.draft_probs is not None:
        return positive(widened(local, local.draft_probs))
    assert local.draft_tokens is not None
    return (local.draft_tokens[..., None] == jnp.arange(width, dtype=jnp.int32)).astype(jnp.float32)


def recover(shard: Shard, split: Split, p: jax.Array, q: jax.Array, step: jax.Array) -> jax.Array:
    residual = positive(p - q)
    weights = jnp.where(split.total((residual > 0).any(-1, keepdims=True)), residual, p)
    return split.best(shard.race_weights(weights, Purpose.RECOVER, step))


def sample_weights(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    local, step = split.localise(operands, options.vocab), jnp.zeros((1, 1), jnp.int32)
    shard, p = make_shard(local, options), positive(widened(local, local.probs))
    if local.draft_tokens is None:
        tokens = split.best(shard.race_weights(p, Purpose.SAMPLE, step))
    else:
        tokens = recover(shard, split, p, draft_distribution(local, p.shape[-1]), step)
    return Results(tokens=jnp.where(out_of_range(operands), -1, tokens))
