"""`token_logprobs` in XLA, with its gradient."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from jsampler.logprobs import normaliser
from jsampler.logprobs.normaliser import Normaliser, bounded
from jsampler.xla import ranking
from jsampler.xla.derivatives import known
from jsampler.xla.logprobs import pick
from jsampler.xla.processing import as_flags, processed_logits
from jsampler.xla.sampling import MakeShard, Problem
from jsampler.xla.shard import log_weights
from jsampler.xla.split import Split
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options

_FEW_CHOSEN = 8  # The gradient of a gather is a scatter into float32 rows. That of a comparison fuses.


class _Sums(NamedTuple):
    """The sums over a row that its logprobs are made of."""

    chosen: jax.Array  # The exponent of each chosen token or, in a mode that reports logits, its logit.
    mass: jax.Array
    moment: jax.Array | None
    fault: jax.Array  # NaN in a bad row and 0 in the others, as a value and as a gradient. It stands in for a status.


class _Softmax:
    """The distribution that a `logprobs_mode` speaks of. One read gives its sums, and one more their gradient."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.options, mode = problem, problem.options, problem.options.logprobs_mode
        filters = mode.startswith("processed") and problem.local.kept is None
        self.operands = (problem.shard if filters else problem.unfiltered).operands
        self.scale, self.tokens = problem.rules.scale, problem.local.tokens
        if mode.startswith("raw"):
            self.operands, self.scale = self.operands.raw, jnp.ones_like(self.scale)
        self.cut = problem.truncate().cut if filters and self.options.truncate else None
        self.finds_first = filters and self.cut is None  # Even so, a greedy row keeps one token, as does one with +inf.

    def _read(self, use: int) -> tuple[jax.Array, jax.Array]:
        """The logits, and the same with -inf for each dropped one that is not NaN.

        XLA would store whole rows of any flags that two passes share. So each `use` gets its own, through a barrier.
        """
        flags = self.operands.only(Operands.mask, Operands.real, Operands.kept, Operands.seen).named
        flags, cut, _ = jax.lax.optimization_barrier((flags, self.cut, use))
        operands = self.operands.replace(**flags)
        x = processed_logits(operands)
        if operands.kept is not None:
            return x, jnp.where(as_flags(operands.kept, x.shape[-1]) | jnp.isnan(x), x, -jnp.inf)
        if cut is not None:
            kept = cut.keeps(ranking.flushed(jax.lax.stop_gradient(x)), self.problem.shard.ids)
            return x, jnp.where(kept | jnp.isnan(x), x, -jnp.inf)
        return x, x

    def _is_single(self, row: Normaliser) -> jax.Array:
        return self.problem.rules.greedy | (row.top == jnp.inf)

    def is_certain(self, row: Normaliser) -> jax.Array:
        """Whether a row keeps one token or none, whatever its sums say."""
        return (row.top == -jnp.inf) | (self._is_single(row) & self.finds_first)

    def _in_play(self, row: Normaliser, ids: jax.Array) -> jax.Array | bool:
        return row.first is None or ~self._is_single(row)[..., None] | (ids == row.first[..., None])

    def measure(self) -> tuple[Normaliser, jax.Array]:
        """Each row's normaliser, and the logits of its chosen tokens, with -inf for those that it drops."""
        shard = self.problem.shard
        x, again, scale = jax.lax.stop_gradient((self._read(0)[1], self._read(1)[1], self.scale[..., None]))
        x, ids = (ranking.flushed(x), shard.ids) if self.finds_first else (x, None)
        row = normaliser.of_rows(Normaliser.of_each(x, scale, ids, self.options.return_entropy))
        chosen = jnp.where(self.tokens >= 0, pick(again, self.tokens), -jnp.inf)
        parts, (chosen, ids) = self.problem.split.gather((row, (chosen, self.tokens + shard.offset)))
        row = normaliser.merged(parts, 0) if self.problem.split.axes else row
        chosen = jnp.where(self._in_play(row, ids), chosen, -jnp.inf).max(0)
        is_certain = self.is_certain(row)
        moment = None if row.moment is None else jnp.where(is_certain, 0, row.moment)
        return row._replace(mass=jnp.where(is_certain, 1, row.mass), moment=moment), chosen

    def reported(self, x: jax.Array, top: jax.Array) -> jax.Array:
        """What the mode reports of logits `x`, before any mass is divided out."""
        if self.options.logprobs_mode.endswith("logprobs"):
            return log_weights(x, top, self.scale)
        return x / self.problem.rules.temperature[..., None] if self.options.logprobs_mode.startswith("p") else x

    def formulas(self, row: Normaliser, bad: jax.Array) -> _Sums:
        """This shard's sums, written for their derivatives."""
        x, remaining = self._read(2)
        kept = (remaining > -jnp.inf) & self._in_play(row, self.problem.shard.ids)
        # Whatever is dropped or infinite is replaced before any arithmetic, so that no NaN reaches a gradient.
        live = kept & jnp.isfinite(row.top)[..., None]
        z = (jnp.where(live, x, 0) - jnp.where(live, row.top[..., None], 0)) * self.scale[..., None]
        weights = jnp.where(live, jnp.exp(bounded(z)), 0)
        each = z if self.options.logprobs_mode.endswith("logprobs") else self.reported(jnp.where(kept, x, 0), row.top)
        return _Sums(
            _choose(each, self.tokens),
            weights.sum(-1),
            None if row.moment is None else (weights * bounded(z)).sum(-1),
            jnp.where(bad[..., None], self.operands.logits, 0).sum(-1, x.dtype) * jnp.where(bad, jnp.nan, 0),
        )


def _choose(x: jax.Array, tokens: jax.Array) -> jax.Array:
    if not 0 < tokens.shape[-1] <= _FEW_CHOSEN:
        return pick(x, tokens)
    columns = jax.lax.broadcasted_iota(jnp.int32, x.shape, 2)
    return jnp.stack([jnp.where(columns == ids[..., None], x, 0).sum(-1) for ids in jnp.unstack(tokens, axis=-1)], -1)


def token_logprobs(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    if operands.cotangent is None:
        return _score(Problem(operands, options, split, make_shard))

    def scores(logits: jax.Array) -> tuple[jax.Array, ...]:
        results = _score(Problem(operands.replace(logits=logits), options, split, make_shard))
        return (results.values, results.entropy) if options.return_entropy else (results.values,)

    outputs, pullback = jax.vjp(scores, operands.logits)
    cotangents = zip((operands.cotangent, operands.entropy_cotangent), outputs, strict=False)
    return Results(gradient=pullback(tuple(c.astype(x.dtype) for c, x in cotangents if c is not None))[0])


@jax.custom_jvp
def _without_derivative(sums: _Sums) -> _Sums:
    return sums


@_without_derivative.defjvp
def _(*_: object) -> NoReturn:
    raise NotImplementedError(
        "token_logprobs has no derivative over a vocabulary that is split by pmap, by vmap or by a shard_map with "
        "check_vma=False, where a gradient can be too large by the number of shards. Use shard_map with check_vma=True."
    )


def _over_shards(sums: _Sums, split: Split) -> _Sums:
    """Where JAX does not track what varies, it takes each shard's copy of the total for one more term of the loss."""
    if split.processes:  # The values are known, and a process differentiates only its own term.
        return sums
    is_tracked = set(split.axes) <= jax.typeof(jax.lax.axis_index(split.axes)).manual_axis_type.varying
    return jax.lax.psum(sums if is_tracked else _without_derivative(sums), split.axes)


def _score(problem: Problem) -> Results[jax.Array]:
    softmax, options, split = _Softmax(problem), problem.options, problem.split
    row, chosen = softmax.measure()
    bad = jnp.isnan(row.top) | problem.rules.bad
    reported = jax.lax.stop_gradient(softmax.reported(chosen, row.top))
    values = _Sums(reported, row.mass, row.moment, jnp.where(bad, jnp.nan, jnp.zeros_like(row.mass)))
    # The backward pass starts again from the logits, so nothing as large as they are waits for it.
    formulas = jax.checkpoint(softmax.formulas, prevent_cse=False)(row, bad)
    sums = jax.tree.map(known, values, _over_shards(formulas, split) if split.axes else formulas)

    log_mass, mean = jnp.log(sums.mass), (0 if row.moment is None else row.moment) / row.mass
    gate = jnp.where(softmax.is_certain(row) | (row.top == jnp.inf), 0, 1) + values.fault
    logprobs = sums.chosen - log_mass[..., None] if options.logprobs_mode.endswith("logprobs") else sums.chosen
    return Results(
        values=jnp.where(chosen > -jnp.inf, logprobs, -jnp.inf) + sums.fault[..., None],
        entropy=None if sums.moment is None else log_mass - sums.moment / sums.mass + sums.fault,
        normaliser=jnp.stack([row.top, 1 / row.mass, mean, gate], -1),
    )
