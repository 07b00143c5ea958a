"""The filters, and how they settle a row on its top candidates."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jsampler.xla.processing import Rules, unadjusted_logits
from jsampler.xla.ranking import Cut, select
from jsampler.xla.reductions import any_at_all, sums_before
from jsampler.xla.rows import Rows
from jsampler.xla.shard import Candidates, Shard, log_weights
from jsampler.xla.split import Split
from pallas_kernels.spec.options import UNLIMITED, Options
from pallas_kernels.spec.soft_cap import counts_in_deviation


def num_candidates(options: Options) -> int:
    """Without the filters, only greedy rows have a use for candidates."""
    return 64 if options.truncate else 1


def _within(top: jax.Array, reach: jax.Array) -> Cut:
    """From `top + reach` up. That is rounded up, since at a low temperature one step of a float matters."""
    least = jax.lax.optimization_barrier(jnp.where(reach > -jnp.inf, top + reach, -jnp.inf))
    return Cut.at_least(jnp.where(least - top < reach, jnp.nextafter(least, jnp.inf), least))


def _min_p_cut(top: jax.Array, rules: Rules, options: Options) -> Cut:
    return _within(top, jnp.log(rules.min_p.astype(top.dtype)) * (1 if options.order.unscaled else rules.temperature))


def within_sigmas(shard: Shard, split: Split, n_sigma: jax.Array) -> Cut:
    """Distances are taken from the largest logit that counts, so an offset that all share costs no accuracy."""
    x, n_sigma = jax.lax.stop_gradient((unadjusted_logits(shard.operands), n_sigma))
    counted = counts_in_deviation(jnp, x)
    tops, centres = split.gather((shard.top, jnp.where(counted, x, -jnp.inf).max(-1)))
    top, below = tops.max(0), jnp.where(counted, x - centres.max(0)[..., None], 0)
    count, total = split.total((counted.sum(-1, jnp.int32), below.sum(-1)))
    squares = split.total(jnp.where(counted, jnp.square(below - (total / count)[..., None]), 0).sum(-1))
    return _within(top, jnp.where(n_sigma > 0, -n_sigma * jnp.sqrt(squares / count), -jnp.inf))


class Filters(NamedTuple):
    """For each row, the `survivors` of the filters applied so far, and the k and p that are still to come."""

    survivors: Cut
    k: jax.Array
    p: jax.Array

    @staticmethod
    def start(top: jax.Array, rules: Rules, options: Options) -> tuple[Filters, Cut | None]:
        """Min-p is applied, unless it must wait for the row's top-p. In such an order its cut is returned too."""
        k, p = jnp.where(jnp.isfinite(top), rules.k, 1), jnp.where(jnp.isfinite(top), rules.p, 1)
        if not options.truncate:
            return Filters(Cut.whole(top), k, p), None
        cut = _min_p_cut(top, rules, options)
        if options.order.min_p_last:
            return Filters(select(p < 1, Cut.whole(top), cut), k, p), cut
        return Filters(cut, k, p), None

    def basis(self, rows: Rows) -> Cut:
        """The tokens of whose mass top-p takes its share."""
        return Cut.whole(rows.top) if rows.shard.options.order.whole_mass else self.survivors

    def measure(
        self, rows: Rows, wanted: jax.Array, *trials: Cut, basis_mass: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """For `wanted` rows, the counts `[B, T, n]` of n prefixes, and whether the next filter keeps none after each.

        A CPU pays for every sum, so it weighs only for top-p, and takes any `basis_mass` `[B, T, 1]` as given. A GPU
        pays for every read and branch instead.
        """
        k, p = self.k[..., None], self.p[..., None]

        def verdict(counts: jax.Array, masses: jax.Array, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
            return counts, jnp.where(k == UNLIMITED, (masses >= p * whole) & (counts > 0), counts >= k)

        @jax.jit  # Traced once for both platforms.
        def weigh_with_basis() -> tuple[jax.Array, jax.Array]:
            counts, masses = rows.for_top_p.measure(self.basis(rows), *trials)
            return verdict(counts[..., 1:], masses[..., 1:], masses[..., :1])

        def weigh() -> tuple[jax.Array, jax.Array]:
            return weigh_with_basis() if basis_mass is None else verdict(*rows.for_top_p.measure(*trials), basis_mass)

        def count() -> tuple[jax.Array, jax.Array]:
            counts = rows.shard.count(trials)
            return counts, counts >= k

        if rows.split.axes:
            return weigh_with_basis()
        return jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(any_at_all(wanted & (self.k == UNLIMITED)), weigh, count), default=weigh_with_basis
        )

    def pending(self) -> jax.Array:
        return (self.k != UNLIMITED) | (self.p < 1)


def keep_candidates(
    rows: Rows, filters: Filters, candidates: Candidates, whole_mass: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Which candidates the filters keep, and whether that is the row's whole kept set.

    It is if the candidates hold every survivor of min-p and top-k. Given the survivors' `whole_mass`, it is also if
    they hold the nucleus. An order in which top-p takes the whole row's mass needs that as `whole_mass`.
    """
    size = candidates.ids.shape[-1]
    place = jnp.arange(size, dtype=jnp.int32)
    survives = filters.survivors.keeps(candidates.values, candidates.ids) & (place < filters.k[..., None])
    settled = (filters.k <= size) | ~survives[..., -1] | (size == rows.width)
    if size == 1:
        return survives, settled

    weights = jnp.where(survives, jnp.exp(log_weights(candidates.values, rows.top, rows.for_top_p.scale)), 0)
    before, total = sums_before(weights)
    is_own_mass = settled[..., None] & (not rows.shard.options.order.whole_mass)
    mass = total if whole_mass is None else jnp.where(is_own_mass, total, whole_mass[..., None])
    p = filters.p[..., None]
    kept = survives & ((before < p * mass) | (p == 1) | (place == 0))
    holds_nucleus = (total >= p * mass)[..., 0] & (filters.p < 1)
    return kept, settled if whole_mass is None else settled | holds_nucleus
