"""The draw on one device when only the token is wanted, which seldom needs the kept set.

A row with a small k is drawn among its top candidates. Any other is raced first and checked afterwards. A winner that
the filter keeps is the winner of the kept set too. One that it drops rules out all the tokens after it, and the race is
run again on those before it. So top-p takes about 1 - log(p) guesses.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsampler.xla import race, ranking
from jsampler.xla.filters import Filters, keep_candidates, num_candidates
from jsampler.xla.processing import Rules
from jsampler.xla.ranking import Cut
from jsampler.xla.rows import Rows
from jsampler.xla.search import Digits
from jsampler.xla.shard import log_weights
from jsampler.xla.stepping import Packed
from pallas_kernels.spec.noise import Words
from pallas_kernels.spec.options import UNLIMITED

# After this many the cut is searched for, which bounds the time. Chance alone almost never needs so many.
MOST_GUESSES = 32

# What a row does next.
_NOTHING, _RACE, _CHECK, _SEARCH = range(4)


class _Draw(NamedTuple):
    step: jax.Array
    turn: jax.Array  # How many guesses have failed or, in a search, how many digits are known.
    token: jax.Array
    field: Cut  # The tokens that have not been ruled out.
    survivors: Cut  # As in `Filters`.
    k: jax.Array


def _draw_among_candidates(rows: Rows, keys: Words, p: jax.Array, late: Cut | None, size: int, draw: _Draw) -> _Draw:
    candidates, dtype = rows.shard.top_candidates(size), rows.shard.options.noise_dtype
    if size == 1:
        return draw._replace(token=candidates.ids[..., 0])
    whole_mass = rows.measure(Cut.whole(rows.top))[1][..., 0] if rows.shard.options.order.whole_mass else None
    kept, _ = keep_candidates(rows, Filters(draw.survivors, draw.k, p), candidates, whole_mass)
    kept = kept & late.keeps(*candidates) if late else kept
    z = jnp.where(kept, log_weights(candidates.values, rows.top, rows.scale, dtype), -jnp.inf)
    return draw._replace(token=race.race(z, race.exponentials_at(keys, candidates.ids, dtype), candidates.ids)[1])


def _race(rows: Rows, keys: Words, p: jax.Array, late: Cut | None, draw: _Draw) -> _Draw:
    racing = draw.step == _RACE
    # Nobody runs in the other rows, so that they add no rounds.
    above_all = np.array(np.iinfo(draw.field.level.dtype).max, draw.field.level.dtype)
    runners = draw.field._replace(level=jnp.where(racing, draw.field.level, above_all))
    _, winner = rows.shard.race(rows.top, runners.tighter(late) if late else runners, keys)
    step = jnp.where(racing & Filters(draw.survivors, draw.k, p).pending(), _CHECK, _NOTHING)
    return draw._replace(step=step.astype(jnp.int32), token=jnp.where(racing, winner, draw.token))


def _measure(rows: Rows, p: jax.Array, draw: _Draw) -> _Draw:
    """One pass, which checks the guesses and finds a digit of each search. Sharing it halves the code to compile."""
    digits, filters = Digits(rows), Filters(draw.survivors, draw.k, p)
    ahead = Cut.ahead_of(rows.shard.at(draw.token[..., None])[..., 0], draw.token)
    trial = ranking.select(draw.step == _SEARCH, digits.set(draw.field, draw.turn, jnp.int32(1)), ahead)
    count, full = (x[..., 0] for x in filters.measure(rows, draw.step >= _CHECK, trial))
    narrowed = draw._replace(turn=draw.turn + 1, field=ranking.select(full, trial, draw.field))
    zero = jnp.zeros_like(draw.turn)

    # Top-p is a share of what top-k keeps, so a row with both needs top-k's cut before any guess can pass.
    must_search = ((draw.k != UNLIMITED) & (p < 1)) | (full & (narrowed.turn >= MOST_GUESSES))
    new_search = draw._replace(step=zero + _SEARCH, turn=zero, field=digits.all_zero(draw.field))
    checked = ranking.select(must_search, new_search, narrowed._replace(step=jnp.where(full, _RACE, zero + _NOTHING)))

    found = (count == draw.k) | (narrowed.turn >= digits.count)
    cut = narrowed.field.tighter(draw.survivors)
    survivors = ranking.select(draw.k != UNLIMITED, cut, draw.survivors)
    searched = ranking.select(found, _Draw(zero + _RACE, zero, draw.token, cut, survivors, zero + UNLIMITED), narrowed)
    return ranking.select(draw.step == _CHECK, checked, ranking.select(draw.step == _SEARCH, searched, draw))


def draw_by_guessing(rows: Rows, rules: Rules, wanted: jax.Array | bool = True) -> jax.Array:
    """The tokens of `Truncation(rows, rules).draw(wanted)`, for rows that are not split."""
    options = rows.shard.options
    (survivors, k, p), late = Filters.start(rows.top, rules, options)
    keys = rows.shard.keys(options.purpose)
    size, zero = min(num_candidates(options), rows.width), jnp.zeros_like(k)
    first_step = jnp.where((k > size) & wanted, _RACE, zero + _NOTHING)
    draw = Packed.of(_Draw(first_step, zero, zero, survivors, survivors, k))
    draw = draw.step_if_any((k <= size) & wanted, functools.partial(_draw_among_candidates, rows, keys, p, late, size))
    if not options.truncate:
        return _race(rows, keys, p, late, draw.unpack()).token

    def guess(draw: Packed[_Draw]) -> Packed[_Draw]:
        draw = draw.step(functools.partial(_race, rows, keys, p, late))
        return draw.step_while_any(lambda draw: draw.step >= _CHECK, functools.partial(_measure, rows, p))

    return draw.repeat_while_any(lambda draw: draw.step == _RACE, guess).unpack().token
