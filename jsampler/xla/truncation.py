"""The exact kept set of each row, for the calls that need it: its probabilities, and the draw among it."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla import groups, race, ranking
from jsampler.xla.filters import Filters, keep_candidates, num_candidates
from jsampler.xla.processing import Rules
from jsampler.xla.ranking import Cut
from jsampler.xla.rows import Rows
from jsampler.xla.search import apply_next_filter
from jsampler.xla.shard import Candidates, log_weights, skip_unless
from jsampler.xla.stepping import Packed
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import UNLIMITED


class Truncation:
    """`cut` is the kept set of each row. In a `short` row it lies among the top candidates."""

    def __init__(self, rows: Rows, rules: Rules) -> None:
        self.rows, self.rules = rows, jax.lax.stop_gradient(rules)
        options = rows.shard.options
        self._candidates = candidates = Candidates(*(x[..., : num_candidates(options)] for x in rows.top_candidates))
        filters, late = Filters.start(rows.top, self.rules, options)
        self.whole = ~filters.pending() & (self.rules.min_p == 0)

        # The row's mass is the survivors' only if neither top-k nor min-p has dropped a token by then.
        all_survive = (filters.k == UNLIMITED) & ((self.rules.min_p == 0) | options.order.min_p_last)
        whole_mass = jnp.where(all_survive | options.order.whole_mass, rows.for_top_p.mass, jnp.inf)
        self._kept_candidates, settled = keep_candidates(rows, filters, candidates, whole_mass)
        if late:
            self._kept_candidates &= late.keeps(*candidates)
        self.short = settled & ~self.whole
        end = jnp.maximum(self._kept_candidates.sum(-1, jnp.int32, keepdims=True) - 1, 0)
        last = Cut(ranking.level(groups.take(candidates.values, end))[..., 0], groups.take(candidates.ids, end)[..., 0])
        done = Filters(filters.survivors.tighter(last), jnp.full_like(filters.k, UNLIMITED), jnp.ones_like(filters.p))
        filters = ranking.select(self.short, done, filters)

        if options.truncate:
            apply = functools.partial(apply_next_filter, rows)
            filters = Packed.of(filters).step_while_any(Filters.pending, apply).unpack()
        self.cut = filters.survivors.tighter(late) if late else filters.survivors
        if options.max_probs is not None:
            self._keep_first(options.max_probs)

    def _keep_first(self, most: int) -> None:
        """The rows must have `most` candidates, or all their tokens. Every row is then short."""
        self._candidates = values, ids = Candidates(*(x[..., :most] for x in self.rows.top_candidates))
        self.cut = self.cut.tighter(Cut(ranking.level(values[..., -1]), ids[..., -1]))
        self._kept_candidates = self.cut.keeps(values, ids)
        self.short, self.whole = jnp.ones_like(self.short), jnp.zeros_like(self.whole)

    def sparse_probs(self, most: int) -> Results[jax.Array]:
        """An empty row gives token 0, so that is where its probability lies."""
        values, ids = self._candidates
        stands_in = ~self._kept_candidates & (jnp.arange(ids.shape[-1]) == 0)
        return Results(
            q_ids=bits.pad_to(jnp.where(self._kept_candidates, ids, jnp.where(stands_in, 0, -1)), most, -1),
            q_probs=bits.pad_to(jnp.where(stands_in, 1, self.probs_of(values, ids)), most),
        )

    @functools.cached_property
    def mass(self) -> jax.Array:
        """Of the kept set."""
        rows = self.rows
        weights = jnp.exp(log_weights(self._candidates.values, rows.top, rows.scale))
        mass = jnp.where(self.short, jnp.where(self._kept_candidates, weights, 0).sum(-1), rows.mass)
        if not rows.shard.options.truncate:
            return mass
        searched = ~self.short & ~self.whole
        return jnp.where(searched, skip_unless(searched, lambda: rows.measure(self.cut)[1][..., 0]), mass)

    def kept_ids(self, most: int) -> Results[jax.Array]:
        """The rows must have `most` candidates, or all their tokens."""
        values, ids = (x[..., :most] for x in self.rows.top_candidates)
        counted = skip_unless(~self.short, lambda: self.rows.measure(self.cut)[0][..., 0])
        return Results(
            kept_ids=bits.pad_to(jnp.where(self.cut.keeps(values, ids), ids, -1), most, -1),
            kept_count=jnp.where(self.short, self._kept_candidates.sum(-1, jnp.int32), counted),
        )

    def probs_of(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """The probabilities of tokens `[B, T, n]` with logits `x`; all zero in an empty row."""
        weights = jnp.exp(log_weights(x, self.rows.top, self.rows.scale))
        return jnp.where(self.cut.keeps(x, ids), weights / self.mass[..., None], 0)

    def probs(self) -> jax.Array:
        """This shard's part of the distribution."""
        return self.probs_of(self.rows.shard.values, self.rows.shard.ids)

    def draw(self, wanted: jax.Array | bool = True) -> jax.Array:
        rows, shard, (values, ids) = self.rows, self.rows.shard, self._candidates
        dtype = shard.options.noise_dtype
        if shard.operands.uniform is not None:
            mine = jnp.take_along_axis(
                shard.operands.uniform, ids - shard.offset, -1, "fill", 0, wrap_negative_indices=False
            )
            keys, q = None, race.from_uniform(rows.split.total(mine))
        else:
            keys = shard.keys(shard.options.purpose)
            q = race.exponentials_at(keys, ids, dtype)
        z = jnp.where(self._kept_candidates, log_weights(values, rows.top, rows.scale, dtype), -jnp.inf)
        wide = skip_unless(~self.short & wanted, lambda: rows.split.best(shard.race(rows.top, self.cut, keys)))
        return jnp.where(self.short, race.race(z, q, ids)[1], wide)
