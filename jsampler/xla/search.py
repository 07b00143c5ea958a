"""The cut of a filter that reaches past the top candidates, found a digit at a time with no sort."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsampler.xla.filters import Filters
from jsampler.xla.ranking import Cut
from jsampler.xla.rows import Rows
from jsampler.xla.stepping import Packed
from pallas_kernels.spec.options import UNLIMITED


class Digits:
    """A cut read as a number: first its level, then its last id counted down. A larger digit gives a shorter prefix."""

    def __init__(self, rows: Rows) -> None:
        self.bits = 4 if rows.split.axes else 1  # Between devices, rounds cost more than comparisons.
        self._of_level = 8 * rows.top.dtype.itemsize // self.bits
        self._of_id = -(-(rows.width - 1).bit_length() // self.bits)
        self.count = self._of_level + self._of_id

    def all_zero(self, like: Cut) -> Cut:
        """The whole row."""
        return Cut(jnp.zeros_like(like.level), jnp.full_like(like.last, min(2 ** (self.bits * self._of_id), 2**31) - 1))

    def set(self, cut: Cut, place: jax.Array, digit: jax.Array | np.int32) -> Cut:
        """`cut` with `digit` at `place`, which counts from the left and must still hold 0."""
        in_level = place < self._of_level
        shift = self.bits * (jnp.where(in_level, self._of_level, self.count) - 1 - place)
        rise = jnp.where(in_level, digit, 0).astype(cut.level.dtype) << shift.astype(cut.level.dtype)
        return Cut(cut.level | rise, cut.last - jnp.where(in_level, 0, digit << shift))


class _Search(NamedTuple):
    place: jax.Array
    cut: Cut  # The digits found so far. It is never shorter than the answer.
    most: jax.Array  # The count of `cut`.
    fewest: jax.Array  # The count of the longest prefix that is known to be too short.
    active: jax.Array


def apply_next_filter(rows: Rows, filters: Filters) -> Filters:
    """Moves top-k into the survivors or, in a row without it, top-p. Each digit takes one pass over the rows."""
    digits = Digits(rows)
    basis_mass = None if rows.split.axes else rows.for_top_p.measure(filters.basis(rows))[1]

    def find_digit(search: _Search) -> _Search:
        trials = [digits.set(search.cut, search.place, np.int32(digit)) for digit in range(1, 2**digits.bits)]
        counts, full = filters.measure(rows, search.active, *trials, basis_mass=basis_mass)
        digit = jnp.where(search.active, full.sum(-1, jnp.int32), 0)
        most = jnp.where(full, counts, search.most[..., None]).min(-1)
        fewest = jnp.where(full, search.fewest[..., None], counts).max(-1)
        found = (most - fewest <= 1) | (most == filters.k) | (search.place == digits.count - 1)
        cut = digits.set(search.cut, search.place, digit)
        return _Search(search.place + 1, cut, most, fewest, search.active & ~found)

    zero = jnp.zeros_like(filters.survivors.last)
    start = _Search(zero, digits.all_zero(filters.survivors), zero + rows.width, zero, filters.pending())
    cut = Packed.of(start).step_while_any(lambda search: search.active, find_digit).unpack().cut
    p = jnp.where(filters.k == UNLIMITED, 1, filters.p)
    return Filters(filters.survivors.tighter(cut), jnp.full_like(filters.k, UNLIMITED), p)
