"""The logprobs that a sampler reports."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler.xla.ranking import Cut
from jsampler.xla.rows import Rows
from jsampler.xla.shard import log_weights
from jsampler.xla.truncation import Truncation
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options


def pick(x: jax.Array, ids: jax.Array) -> jax.Array:
    """`x` at `ids` along the last axis, and 0 where an id is outside it."""
    return jnp.take_along_axis(x, ids, -1, mode="fill", fill_value=0, wrap_negative_indices=False)


def logprobs(
    rows: Rows, truncation: Truncation | None, tokens: jax.Array, options: Options, by_sigma: Cut | None
) -> Results[jax.Array]:
    """`rows` are the logits that the mode speaks of, raw or processed. `truncation` is given if it sees the filters."""
    candidates, count = rows.top_candidates, options.num_logprobs
    drawn = rows.split.gather(rows.shard.at(tokens[..., None])).max(0)
    x = jnp.concatenate([drawn, candidates.values[..., :count]], -1)
    ids = jnp.concatenate([tokens[..., None], candidates.ids[..., :count]], -1)
    cut = truncation.cut if truncation else Cut.whole(rows.top)
    cut = cut.tighter(by_sigma) if truncation and by_sigma else cut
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
