"""Whole rows, of which this device may hold only a shard."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jsampler.xla import groups
from jsampler.xla.ranking import Cut
from jsampler.xla.shard import Candidates, Shard, Summary, log_weights
from jsampler.xla.split import Split


class Rows:
    """The shards' summaries of rows `[B, T]`, merged. `top_candidates` holds -inf unless the row `wants_candidates`."""

    def __init__(self, shard: Shard, split: Split, num_candidates: int, wants_candidates: jax.Array) -> None:
        self.shard, self.split, self.scale = shard, split, jax.lax.stop_gradient(shard.scale)
        self.width = shard.shape[-1] * split.count
        self._num_candidates, self._wants_candidates = num_candidates, wants_candidates
        known = self._summary if split.axes else shard  # One device needs the summary only for some calls.
        self.top, self.non_finite = known.top, known.non_finite
        self.for_top_p = self  # The same rows, at the temperature that top-p sees.

    @functools.cached_property
    def _summary(self) -> Summary:
        own = self.shard.summary(min(self._num_candidates, self.shard.shape[-1]), self._wants_candidates)
        if not self.split.axes:
            return own
        parts = self.split.gather(own)
        top = parts.top.max(0)
        mass = (parts.mass * jnp.exp(log_weights(parts.top[..., None], top, self.scale))[..., 0]).sum(0)
        # Shards are in id order and top_k is stable, so ties stay in order.
        values, ids = (jnp.concatenate(list(x), -1) for x in parts.top_candidates)
        values, places = jax.lax.top_k(values, min(self._num_candidates, self.width))
        return Summary(top, mass, parts.non_finite.any(0), Candidates(values, groups.take(ids, places)))

    @property
    def mass(self) -> jax.Array:
        return self._summary.mass

    @property
    def top_candidates(self) -> Candidates:
        return self._summary.top_candidates

    def measure(self, *cuts: Cut) -> tuple[jax.Array, jax.Array]:
        """The counts and the masses `[B, T, n]` of n cuts."""
        return self.split.total(self.shard.measure(self.top, cuts))
