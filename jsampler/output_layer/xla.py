"""From bounds on a row's logits to the tokens that can change what `sample` returns."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla import race, ranking
from jsampler.xla.filters import Filters
from jsampler.xla.processing import processed_logits, unadjusted_logits
from jsampler.xla.ranking import LAST_ID, Cut
from jsampler.xla.sampling import MakeShard, Problem
from jsampler.xla.shard import log_weights
from jsampler.xla.split import Split
from jsampler.xla.truncation import Truncation
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import UNLIMITED, Options
from pallas_kernels.spec.soft_cap import as_lower_bound, as_upper_bound


def screen(operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard) -> Results[jax.Array]:
    if operands.soft_cap is not None:
        operands = operands.replace(
            logits=as_lower_bound(jnp, operands.logits), upper=as_upper_bound(jnp, operands.upper)
        )
    lower = Problem(operands, options, split, make_shard)
    rules, shard, top, shown = lower.rules, lower.shard, lower.rows.top, options.shown or 0
    of_upper = lower.unfiltered.operands.replace(logits=operands.upper)
    unchecked = processed_logits(of_upper)
    upper, one, keys = ranking.canonical(unchecked), jnp.ones_like(rules.p), shard.keys(options.purpose)

    first_k = rules._replace(k=jnp.maximum(rules.k, shown), p=one, min_p=0 * one)
    least = Truncation(lower.rows, first_k).cut._replace(last=jnp.full_like(top, LAST_ID, jnp.int32))
    stays = least.keeps(upper, shard.ids) | (first_k.k == UNLIMITED)[..., None]
    if not shown:
        before_top_k, _ = Filters.start(top, rules, options)
        stays &= before_top_k.survivors.keeps(upper, shard.ids)
    if options.shown is None:  # Without a filter only the winner matters, and its score is at least this one's.
        has_filter = (rules.k != UNLIMITED) | (rules.p < 1) | (rules.min_p > 0)
        score, _ = shard.race(top, Cut.whole(top), keys)
        noise_bound = race.noise_bound(keys, jnp.arange(-(-shard.shape[-1] // GROUP), dtype=jnp.int32)[None, None])
        best_case = log_weights(upper, top, rules.scale) + jnp.repeat(noise_bound, GROUP, -1)[..., : shard.shape[-1]]
        stays &= (best_case >= score[..., None]) | has_filter[..., None]
    needs_all = ~jnp.isfinite(top) | ((rules.p < 1) & options.order.whole_mass)
    if rules.n_sigma is not None:
        needs_all |= rules.n_sigma > 0
    stays = ((stays | needs_all[..., None]) & (upper > -jnp.inf)) | jnp.isnan(unchecked)
    if rules.n_sigma is not None:  # A token that a bias bans still counts in the deviation.
        stays |= (rules.n_sigma > 0)[..., None] & (unadjusted_logits(of_upper) != -jnp.inf)
    return Results(kept=bits.pack(stays))
