"""The passes over one shard's logits, in XLA. They return a few numbers a row, with global ids."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsampler.xla import groups, race, ranking, selection
from jsampler.xla.group_race import race_groups
from jsampler.xla.paths import path_lengths
from jsampler.xla.processing import is_adjusted, processed_logits
from jsampler.xla.race import Winner
from jsampler.xla.ranking import Cut
from jsampler.xla.reductions import count_and_sum
from jsampler.xla.scan import scan
from pallas_kernels.spec.noise import GROUP, Purpose, Words
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import Options

# A race by groups takes many small kernels. It does not pay on narrow rows, or on an accelerator with a few tokens.
_NARROW_ROW, _FEW_TOKENS = 2**13, 2**20


class Candidates(NamedTuple):
    """The first few tokens by rank."""

    values: jax.Array
    ids: jax.Array


class Summary(NamedTuple):
    top: jax.Array  # The largest logit.
    mass: jax.Array  # The sum of the weights, in which `top` weighs 1.
    non_finite: jax.Array
    top_candidates: Candidates


def log_weights(x: jax.Array, top: jax.Array, scale: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """For tokens `[B, T, n]`. The maximum is subtracted first, or a low temperature would round ties apart."""
    x, top = x.astype(jnp.promote_types(x.dtype, dtype)), top[..., None]
    scale = scale[..., None]
    return jnp.where(x == -jnp.inf, -jnp.inf, jnp.where((x == top) | (scale == 0), 0, (x - top) * scale))


def skip_unless(wanted: jax.Array, compute: Callable[[], Any]) -> Any:
    """`compute()` if any row wants it, and zeros otherwise."""
    traced = jax.jit(compute)
    like = jax.eval_shape(traced)
    return jax.lax.cond(wanted.any(), traced, lambda: jax.tree.map(jnp.zeros_like, like))


class Shard:
    """`operands` are local, and hold the request's `scale` and checked penalties."""

    def __init__(self, operands: Operands[jax.Array], options: Options) -> None:
        self.operands, self.options = operands, options
        self.shape = operands.main.shape
        self.first_id = operands.first_id[0] if operands.first_id is not None else None
        self.offset = 0 if self.first_id is None else self.first_id
        self._padded = operands.real is not None
        if operands.has(Operands.logits):
            self.scale, self.unchecked = operands.scale[:, None], processed_logits(operands)
            self.values = ranking.canonical(self.unchecked)
            # A loop or a branch cannot fuse with what made its input, so each pass widens the logits for itself.
            stored = self.unchecked if is_adjusted(operands) else operands.logits
            self._groups = groups.Groups(jax.lax.stop_gradient(stored), -jnp.inf)
            self._scale = jax.lax.stop_gradient(self.scale)
            maxima, top, non_finite = scan(lambda: self._read(self._groups.count, GROUP)[0])
            self._maxima, self.top = self._unflatten(maxima), ranking.canonical(top).reshape(self.shape[:2])
            self.non_finite = non_finite.reshape(self.shape[:2])

    @property
    def ids(self) -> jax.Array:
        return jnp.arange(self.shape[-1], dtype=jnp.int32) + self.offset

    def _widen(self, stored: jax.Array, ids: jax.Array) -> jax.Array:
        x = stored.astype(self.values.dtype)
        return jnp.where(ids < self.options.vocab, x, -jnp.inf) if self._padded else x

    def _read(self, *row_shape: int) -> tuple[jax.Array, jax.Array]:
        """`unchecked` and its ids, padded to `[B * T, *row_shape]`. Both are computed where they are used."""
        stored = self._groups.all(*row_shape)
        columns = jax.lax.broadcasted_iota(jnp.int32, (stored.shape[0], math.prod(row_shape)), 1)
        ids = columns.reshape(stored.shape) + self.offset
        return self._widen(stored, ids), ids

    def _read_row(self) -> jax.Array:
        x, _ = self._read(self._groups.count * GROUP)
        return ranking.canonical(x[:, : self.shape[-1]].reshape(self.shape))

    def _flatten(self, by_row: jax.Array) -> jax.Array:
        return jnp.broadcast_to(by_row, self.shape[:2]).reshape(-1, 1)

    def _unflatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.shape[:2], x.shape[-1])

    def _open(self, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits and the ids `[B, T, 32 n]` of groups `[B, T, n]`."""
        stored, columns = self._groups.open(chosen)
        ids = columns + self.offset
        return ranking.canonical(self._widen(stored, ids)), ids

    def at(self, ids: jax.Array) -> jax.Array:
        """The logits of tokens `[B, T, n]`, and -inf for those that are not in this shard."""
        columns = jnp.clip(ids - self.offset, 0, self.shape[-1] - 1)
        x = ranking.canonical(self._widen(self._groups.at(columns), ids))
        return jnp.where(columns + self.offset == ids, x, -jnp.inf)

    def keeps(self, cut: Cut) -> jax.Array:
        return cut.keeps(self.values, self.ids)

    def keys(self, purpose: Purpose, step: jax.Array | None = None) -> Words:
        step = path_lengths(self.operands) if step is None else step
        return race.draw_keys(self.operands, self.shape[0], purpose, step)

    def top_candidates(self, size: int) -> Candidates:
        if self._groups.count <= 2 * size:
            values, places = selection.top_k(self._read_row(), size)
            return Candidates(values, places + self.offset)
        # As in `selection.top_k`, with the groups as blocks.
        _, best_groups = selection.top_k(ranking.canonical(self._maxima), size)
        values, ids = self._open(jnp.sort(best_groups))
        values, places = selection.top_k(values, size)
        return Candidates(values, groups.take(ids, places))

    def summary(self, size: int, wants_candidates: jax.Array) -> Summary:
        wanted = wants_candidates | (self.top == jnp.inf)
        values, ids = skip_unless(wanted, lambda: self.top_candidates(size))
        candidates = Candidates(jnp.where(wanted[..., None], values, -jnp.inf), ids)
        _, mass = self.measure(self.top, [Cut.whole(self.top)])
        return Summary(self.top, mass[..., 0], self.non_finite, candidates)

    def measure(self, top: jax.Array, cuts: Sequence[Cut]) -> tuple[jax.Array, jax.Array]:
        """The counts and the masses `[B, T, n]` of n `cuts`."""
        # Long strips suit a GPU's reduction. It would store its terms if it had to reshape them, even to drop T = 1.
        x, ids = self._read(GROUP, self._groups.count)
        x = ranking.canonical(x)
        top, scale, cuts = jax.tree.map(self._flatten, (top, self._scale, cuts))
        counts, masses = count_and_sum([cut.keeps(x, ids) for cut in cuts], jnp.exp(log_weights(x, top, scale)))
        return self._unflatten(counts), self._unflatten(masses)

    def count(self, cuts: Sequence[Cut]) -> jax.Array:
        """The counts of `measure`, with no weight computed."""
        x, ids = self._read(GROUP, self._groups.count)
        flags = [cut.keeps(ranking.canonical(x), ids) for cut in jax.tree.map(self._flatten, cuts)]
        return self._unflatten(count_and_sum(flags, jnp.zeros_like(x))[0])

    def _race_cheaply(self, every_token: Callable[[], Winner], by_groups: Callable[[], Winner]) -> Winner:
        if self.shape[-1] <= _NARROW_ROW:
            return every_token()
        if jax.export.is_symbolic_dim(tokens := math.prod(self.shape)) or tokens > _FEW_TOKENS:
            return by_groups()
        return jax.lax.platform_dependent(cpu=by_groups, default=every_token)

    def _all_noise(self, keys: Words | None) -> jax.Array:
        if keys is None:
            assert self.operands.uniform is not None
            return race.from_uniform(self.operands.uniform)
        return race.exponentials(keys, self.first_id, self.shape[-1], self.options.noise_dtype)

    def race(self, top: jax.Array, cut: Cut, keys: Words | None) -> Winner:
        """Among the tokens of `cut`, with the noise of `keys` or else the caller's."""
        dtype = self.options.noise_dtype

        def weigh(x: jax.Array, ids: jax.Array) -> jax.Array:
            return jnp.where(cut.keeps(x, ids), log_weights(x, top, self._scale, dtype), -jnp.inf)

        def weigh_groups(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
            x, ids = self._open(chosen)
            return weigh(x, ids), ids

        def every_token() -> Winner:
            return race.race(weigh(self._read_row(), self.ids), self._all_noise(keys), self.ids)

        def by_groups(keys: Words) -> Winner:
            # No token of a group ranks higher than its maximum would at the group's first id.
            first_ids = GROUP * jax.lax.broadcasted_iota(jnp.int32, self._maxima.shape, 2) + self.offset
            maxima = weigh(ranking.canonical(self._maxima), first_ids)
            return race_groups(maxima, weigh_groups, keys, self.first_id, dtype)

        if keys is None:  # The caller's noise has no bound.
            return every_token()
        return self._race_cheaply(every_token, functools.partial(by_groups, keys))

    def race_weights(self, weights: jax.Array, purpose: Purpose, step: jax.Array) -> Winner:
        """The race on `weights` `[B, 1, V]`, with the noise of `step` `[B, 1]`."""
        dtype, keys, by_group = self.options.noise_dtype, self.keys(purpose, step), groups.Groups(weights, 0)

        def weigh(x: jax.Array) -> jax.Array:
            return jnp.log(ranking.canonical(x).astype(jnp.promote_types(x.dtype, dtype)))

        def weigh_groups(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
            x, columns = by_group.open(chosen)
            return weigh(x), columns + self.offset

        return self._race_cheaply(
            lambda: race.race(weigh(weights), self._all_noise(keys), self.ids),
            lambda: race_groups(weigh(by_group.maxima()), weigh_groups, keys, self.first_id, dtype),
        )
