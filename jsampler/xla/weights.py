"""The draw from probabilities."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler.xla import ranking
from jsampler.xla.processing import out_of_range
from jsampler.xla.sampling import MakeShard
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


def sample_weights(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    local, step = split.localise(operands, options.vocab), jnp.zeros((1, 1), jnp.int32)
    shard, p = make_shard(local, options), positive(widened(local, local.probs))
    tokens = split.best(shard.race_weights(p, Purpose.SAMPLE, step))
    return Results(tokens=jnp.where(out_of_range(operands), -1, tokens))
