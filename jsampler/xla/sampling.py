"""`sample` and its relatives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla.filters import num_candidates, within_sigmas
from jsampler.xla.guessing import draw_by_guessing
from jsampler.xla.logprobs import entropy, logprobs
from jsampler.xla.processing import Rules, as_flags, with_safe_penalties
from jsampler.xla.ranking import Cut
from jsampler.xla.rows import Rows
from jsampler.xla.shard import Shard
from jsampler.xla.split import Split
from jsampler.xla.truncation import Truncation
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import UNLIMITED, Options, Status
from pallas_kernels.spec.record import Entry

MakeShard = Callable[[Operands[jax.Array], Options], Shard]


class Problem:
    """A call's rules and this device's shard of its processed logits. XLA drops whatever no result depends on."""

    def __init__(self, operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard) -> None:
        self.options, self.split, self.make_shard = options, split, make_shard
        self.rules, self.local = Rules.read(operands, options), split.localise(operands, options.vocab)
        self.shard = make_shard(with_safe_penalties(self.local).replace(scale=self.rules.scale[:, 0]), options)
        self._truncation: Truncation | None = None
        self.unfiltered, self._by_sigma = self.shard, None
        if self.rules.n_sigma is not None:  # It comes before the other filters, so to them it is a mask.
            given, self._by_sigma = self.shard.operands, within_sigmas(self.shard, split, self.rules.n_sigma)
            mask = self.shard.keeps(self._by_sigma) | jnp.isnan(self.shard.unchecked)  # A NaN must still be flagged.
            mask = mask if given.mask is None else mask & as_flags(given.mask, mask.shape[-1])
            self.shard = make_shard(given.replace(mask=mask), options)

    @functools.cached_property
    def rows(self) -> Rows:
        rules, options = self.rules, self.options
        listed = 0 if options.reports("raw") else options.num_logprobs
        reported = max(count or 0 for count in (listed, options.max_kept, options.max_probs))
        wants_candidates = (rules.k != UNLIMITED) | (rules.p < 1) | (rules.min_p > 0) | (reported > 0)
        rows = Rows(self.shard, self.split, max(num_candidates(options), reported), wants_candidates)
        if options.order.unscaled:
            rows.for_top_p = self._unscaled_rows(self.shard.operands, 0)
        return rows

    def truncate(self) -> Truncation:
        self._truncation = self._truncation or Truncation(self.rows, self.rules)
        return self._truncation

    def draw(self, wanted: jax.Array | bool = True) -> jax.Array:
        """The tokens of the `wanted` rows."""
        shows_kept_set = self.options.shows_kept_set or self.options.reports("processed")
        # A guess would cost two collectives, and the caller's own noise may make every guess wrong.
        if shows_kept_set or self.split.axes or self.local.uniform is not None:
            return self.truncate().draw(wanted)
        return draw_by_guessing(self.rows, self.rules, wanted)

    def status(self) -> jax.Array:
        flags = (
            (self.rows.non_finite, Status.NON_FINITE),
            (self.rows.top == -jnp.inf, Status.EMPTY),
            (self.rules.bad, Status.BAD_PARAMS),
        )
        return functools.reduce(operator.or_, [jnp.where(holds, jnp.int32(flag), 0) for holds, flag in flags])

    def _unscaled_rows(self, operands: Operands[jax.Array], count: int) -> Rows:
        shard = self.make_shard(operands.replace(scale=jnp.ones(1, jnp.float32)), self.options)
        return Rows(shard, self.split, max(count, 1), jnp.array(count > 0))

    @functools.cached_property
    def reported_rows(self) -> Rows:
        """The logits that `logprobs_mode` speaks of, before any filter."""
        count = self.options.num_logprobs or 0
        if self.options.reports("raw"):
            return self._unscaled_rows(self.local.raw, count)
        return (
            self.rows if self._by_sigma is None else Rows(self.unfiltered, self.split, max(count, 1), jnp.array(True))
        )

    def _reports(self, tokens: jax.Array) -> Results[jax.Array]:
        """The logprobs and the entropy, where they are wanted."""
        options, rows, results = self.options, self.reported_rows, Results[jax.Array]()
        truncation = self.truncate() if options.reports("processed") else None
        cut = truncation.cut if truncation else Cut.whole(rows.top)
        cut = cut.tighter(self._by_sigma) if truncation and self._by_sigma else cut
        if options.num_logprobs is not None:
            results = logprobs(rows, cut, truncation, tokens, options)
        return results.replace(entropy=entropy(rows, cut) if options.return_entropy else None)

    def extras(self, tokens: jax.Array) -> Results[jax.Array]:
        """The results that are optional."""
        options = self.options
        results = self._reports(tokens) if options.reports("") else Results[jax.Array]()
        if options.return_kept:
            results = results.replace(kept=self.split.whole_bits(self.shard.keeps(self.truncate().cut)))
        if options.max_kept is not None:
            results = results.replace(**self.truncate().kept_ids(options.max_kept).named)
        if options.return_probs:
            results = results.replace(probs=self.truncate().probs())
        if options.max_probs and options.lists_probs:
            results = results.replace(**self.truncate().sparse_probs(options.max_probs).named)
        return results


def unless_absent(results: Results[jax.Array], tokens: jax.Array, floats: jax.Array | float) -> Results[jax.Array]:
    """Where a token is negative, the row gets `floats`, and each integer's neutral value."""

    def replace(entry: Entry, x: jax.Array) -> jax.Array:
        fill = jnp.broadcast_to(jnp.asarray(floats if x.dtype.kind == "f" else entry.neutral, x.dtype), tokens.shape)
        is_real, fill = (jnp.expand_dims(by_row, range(2, x.ndim)) for by_row in (tokens >= 0, fill))
        return jnp.where(is_real, x, fill)

    return results.map(replace)


def sample(operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard) -> Results[jax.Array]:
    problem = Problem(operands, options, split, make_shard)
    tokens = problem.draw()
    return problem.extras(tokens).replace(tokens=tokens, status=problem.status())


def top_logprobs(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    problem, tokens = Problem(operands, options, split, make_shard), bits.valid_ids(operands.scored, options.vocab)
    listed, rows = problem.extras(tokens), problem.reported_rows
    is_bad = rows.non_finite | problem.rules.bad
    listed = listed.replace(logprob_values=jnp.where(is_bad[..., None], jnp.nan, listed.logprob_values))
    return unless_absent(listed, tokens, jnp.where(operands.scored < 0, 0, jnp.nan))


def process_logits(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    problem = Problem(operands, options, split, make_shard)
    kept = problem.shard.keeps(problem.truncate().cut)
    scaled = jnp.where(kept, problem.shard.unchecked, 0) / problem.rules.temperature[..., None]
    return Results(logits=jnp.where(kept, scaled, -jnp.inf))
