"""The logprobs and the entropy that a sampler reports."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler.xla.ranking import Cut
from jsampler.xla.reductions import grouped
from jsampler.xla.rows import Rows
from jsampler.xla.shard import log_weights
from jsampler.xla.truncation import Truncation
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import LEAST_EXPONENT, Options

_PART = 256


def pick(x: jax.Array, ids: jax.Array) -> jax.Array:
    """`x` at `ids` along the last axis, and 0 where an id is outside it."""
    return jnp.take_along_axis(x, ids, -1, mode="fill", fill_value=0, wrap_negative_indices=False)


def _long_sum(x: jax.Array) -> jax.Array:
    """In two steps that XLA cannot merge, since one running float32 sum of a whole row would drift."""
    return jax.lax.optimization_barrier(grouped(x, _PART, 0).sum(-1)).sum(-1)


def entropy(rows: Rows, cut: Cut) -> jax.Array:
    """Of the softmax over `cut`. It is 0 if the largest logit is not finite."""
    z = jnp.maximum(log_weights(rows.shard.values, rows.top, rows.scale), LEAST_EXPONENT)
    weights = jnp.where(rows.shard.keeps(cut), jnp.exp(z), 0)
    mass, moment = rows.split.total((_long_sum(weights), _long_sum(weights * z)))
    return jnp.where(jnp.isfinite(rows.top), jnp.log(mass) - moment / mass, 0)


def logprobs(
    rows: Rows, cut: Cut, truncation: Truncation | None, tokens: jax.Array, options: Options
) -> Results[jax.Array]:
    """`rows` and `cut` are what the mode speaks of, raw or processed. `truncation` is given if it sees the filters."""
    candidates, count = rows.top_candidates, options.num_logprobs
    drawn = rows.split.gather(rows.shard.at(tokens[..., None])).max(0)
    x = jnp.concatenate([drawn, candidates.values[..., :count]], -1)
    ids = jnp.concatenate([tokens[..., None], candidates.ids[..., :count]], -1)
    kept = cut.keeps(x, ids)
    if options.logprobs_mode.endswith("logprobs"):
        mass = truncation.mass if truncation else rows.mass
        values = log_weights(x, rows.top, rows.scale) - jnp.where(jnp.isfinite(rows.top), jnp.log(mass), 0)[..., None]
    else:
        values = x / truncation.rules.temperature[..., None] if truncation else x
    ranks = rows.measure(cut.tighter(Cut.at_least(drawn[..., 0])))[0][..., 0]
    return Results(
        logprob_ids=ids,
        logprob_values=jnp.where(kept, values, -jnp.inf),
        ranks=jnp.where(kept[..., 0], ranks, options.vocab),
    )
