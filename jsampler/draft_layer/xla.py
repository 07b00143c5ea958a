"""From estimates of a row's logits to its *shortlist*: the best tokens under the request's mask, bias and penalties."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla.sampling import MakeShard, Problem
from jsampler.xla.split import Split
from pallas_kernels.output_layer.constants import CANDIDATES_PER_K, FEWEST_CANDIDATES, MOST_CANDIDATES
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options


def shortlist(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    problem = Problem(operands, options, split, make_shard)
    shard, k = problem.shard, jnp.minimum(problem.rules.k, MOST_CANDIDATES)
    count = options.candidates or jnp.clip(k * CANDIDATES_PER_K, FEWEST_CANDIDATES, MOST_CANDIDATES)
    count = jnp.where(shard.top == jnp.inf, 1, count)[..., None]
    values, ids = shard.top_candidates(min(options.candidates or MOST_CANDIDATES, shard.shape[-1]))
    is_listed = (jnp.arange(ids.shape[-1]) < count) & (values > -jnp.inf)
    return Results(kept=bits.pack(bits.flags_at(jnp.where(is_listed, ids, -1), shard.shape[-1])))
