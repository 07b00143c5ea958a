"""Min-p, top-k and top-p on a scanned row, and the draw among what they keep.

A small k is settled on the sorted top candidates. Any other filter is either settled exactly by `select`, or, when
only a token is wanted, by *race, then check*: a winner that the filter keeps is also the winner of the kept set, and
one that it drops rules out every token after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from pallas_kernels.block.layout import CANDIDATES, SMALL_K
from pallas_kernels.load.request import Rules
from pallas_kernels.select import ranking
from pallas_kernels.select.estimate import estimate_floor
from pallas_kernels.select.race import Race
from pallas_kernels.select.row import Row
from pallas_kernels.select.selection import select
from pallas_kernels.select.top_candidates import TopCandidates
from pallas_kernels.select.weights import UNIT, nucleus_target
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, LOG2_E, U64, Value, Var
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.options import UNLIMITED

# Failed checks before `select` takes over, which bounds the rounds on any input.
_GUESSES_AT_K, _GUESSES_AT_P = 1, 5
_NEARLY_K = 0.8
_DEEP = 4096  # A token with less than one part in this many of the mass, per block, may have many groups before it.


def _floor_within(top: Value, reach: Value) -> Value:
    """From `top + reach` up. That is rounded up, since at a low temperature one step of a float matters."""
    least = top + reach
    floor = ranking.floor_at(least)
    rounded_down = least - top < reach
    floor = floor + rounded_down.astype(U64) * (1 << 32)
    return sl.where(least > -math.inf, floor, ranking.FINITE)


class Truncation:
    """After `settle`, `floor` is the kept set and `mass` its mass.

    A `short` row has a small k, and keeps the first `num_short` of its sorted `candidates`. With `most`, `settle`
    ends by cutting the set to that many tokens.
    """

    def __init__(self, row: Row, rules: Rules, most: int | None = None) -> None:
        self.row, self.candidates, self.rules, self._most = row, TopCandidates(row), rules, most
        finite = sl.absolute(row.top) < math.inf
        # The filters that `floor` does not hold yet.
        self._k = Var(sl.where(finite, rules.k, 1))
        self._p = Var(sl.where(finite, rules.p, 1))
        self.num_short = Var(0, I32)
        least = _floor_within(row.top, rules.log_min_p)
        self._late_min_p = least if rules.order.min_p_last else None  # It waits only in a row that has top-p.
        self._top_p_scale = sl.constant(1, F32) if rules.order.unscaled else None
        self.floor = Var(sl.where(self._p < 1, ranking.FINITE, least) if rules.order.min_p_last else least)
        self.mass = Var(0, U64)
        self._whole = row.total  # The mass of all that the first filter sees.
        if row.spread and rules.n_sigma is not None:
            self._keep_within(-rules.n_sigma * row.spread.deviation(row.team, row.top), finite & (rules.n_sigma > 0))
        # What a short row's top-p is a share of, unless that is its own mass.
        self._shared_mass: Value | int = self._whole if rules.order.whole_mass else 0
        if rules.truncates and not row.team.layout.resident:
            self._shorten_tiny_nucleus()
        self.short = self._k <= SMALL_K
        self._likely_mass = Var(self._whole)  # Of `floor`.
        self._done, self._selects = Var(False, BOOL), Var(False, BOOL)
        with sl.when(self.short):
            self.floor.set(estimate_floor(row, self.floor.get(), self._k.get()))

    def _keep_within(self, reach: Value, applies: Value) -> None:
        """Top-n-sigma, which comes before the others in every order."""
        floor = _floor_within(self.row.top, sl.where(applies, reach, -math.inf))
        self.floor.set(sl.maximum(self.floor, floor))
        if self.rules.order.whole_mass:
            whole = self._whole = Var(self.row.total)
            with sl.when(applies & (self._p < 1)):
                whole.set(self.row.measure(floor, sl.constant(ranking.NOTHING, U64), sl.constant(False, BOOL))[2])

    def _shorten_tiny_nucleus(self) -> None:
        """The first n of V tokens hold at least n / V of the mass, so a tiny p is also a small k."""
        most = self._p * self.row.team.layout.width + 2
        with self.row.at_scale(self._top_p_scale):
            is_tiny = (self._k == UNLIMITED) & (most <= SMALL_K) & self.row.weighed(self.floor)
        self._k.set(sl.where(is_tiny, most.astype(I32), self._k))
        self._shared_mass = sl.where(is_tiny, self._whole, self._shared_mass)

    def _final_floor(self) -> Value:
        """`floor`, with min-p applied if that is still to come."""
        return self.floor.get() if self._late_min_p is None else sl.maximum(self.floor, self._late_min_p)

    def _select(self) -> None:
        """Moves top-k into the floor or, if that is done, top-p."""
        by_mass = self._k == UNLIMITED
        target = sl.where(by_mass, nucleus_target(self._p, self.mass), self._k.astype(U64))
        slack = sl.where(self.short, CANDIDATES - self._k, 0)
        with self.row.at_scale(self._top_p_scale):
            self.floor.set(select(self.row, self.floor.get(), target, by_mass, slack))
        most_mass = sl.where(by_mass, target, target * int(UNIT))  # No token weighs more than 1.
        self._likely_mass.set(sl.minimum(self._likely_mass, most_mass))
        self._k.set(sl.where(self.short, self._k, UNLIMITED))
        self._p.set(sl.where(by_mass, 1, self._p))

    def _cut_candidates(self, weigh: bool) -> None:
        fits = self.candidates.gather(self.floor.get())
        self._done.set(fits)
        self._selects.set(True)
        with sl.when(fits):
            self.num_short.set(sl.minimum(self.candidates.count, self._k))
            with sl.when((self._p < 1) | weigh):
                count, p = self.num_short.get(), self._p.get()
                with self.row.at_scale(self._top_p_scale):
                    kept, mass = self.candidates.nucleus(count, p, self._shared_mass, self._late_min_p)
                is_cut = self._most is not None and self._most < SMALL_K
                kept = sl.minimum(kept, self._most) if is_cut else kept
                self.num_short.set(kept)
                if weigh and (self.rules.order.unscaled or is_cut):
                    _, mass = self.candidates.nucleus(kept, sl.constant(1, F32))
                if weigh:
                    last = self.candidates.keys.load(kept - 1, where=kept > 0)
                    self.floor.set(sl.where(kept > 0, last, ranking.NOTHING))
                    self.mass.set(mass)

    def _steps(self, weigh: bool) -> Iterator[None]:
        """The loop of both methods, whose body is the step for a row that is not short. Each piece is emitted once."""
        for _ in sl.repeat_while(lambda: ~self._done):
            with sl.when(self._selects):
                self._select()
            with sl.when(self.short):
                self._cut_candidates(weigh)
            with sl.when(~self.short):
                yield

    def _pending(self) -> Value:
        return (self._k != UNLIMITED) | (self._p < 1)

    def settle(self, *, weigh: bool = True) -> None:
        """Applies every filter. Without `weigh`, the result serves `draw_settled` alone."""
        self._selects.set(~self.short & (self._k != UNLIMITED))
        last_k = None if self._most is None else Var(self._most, I32)
        for _ in self._steps(weigh):
            if self.rules.order.min_p_last:
                self.floor.set(sl.where(self._p < 1, self.floor, self._final_floor()))
            if last_k is not None:
                with sl.when(~self._pending()):  # The cut is one more top-k, after the others.
                    self._k.set(last_k)
                    last_k.set(UNLIMITED)
            unscaled = self.rules.order.unscaled
            with self.row.at_scale(sl.where(self._p < 1, 1, self.rules.scale) if unscaled else None):
                self._weigh_floor(weigh)
            self._done.set(~self._pending())
            self._selects.set(True)

    def _weigh_floor(self, weigh: bool) -> None:
        """Sets `mass` to what top-p is a share of or, once that is done and with `weigh`, to the kept set's."""
        floor, nobody = self.floor.get(), sl.constant(ranking.NOTHING, U64)
        self.mass.set(self._whole)
        unknown = ~self.row.weighed(floor)
        with sl.when(unknown & ((self._p == 1) & weigh if self.rules.order.whole_mass else (self._p < 1) | weigh)):
            self.mass.set(self.row.measure(floor, nobody, sl.constant(False, BOOL))[2])

    def inverse_mass(self) -> Value:
        """What turns a kept token's weight into its probability."""
        return UNIT / self.mass.astype(F32)

    def draw_settled(self, race: Race, share: Value | float = 1.0) -> None:
        """`share` is a guess at how much of the mass is in the race."""
        with sl.when(self.short):
            race.among(self.candidates, self.num_short)
        with sl.when(~self.short):
            race.above(self.floor.get(), self.row.weights.log_mass(self.mass.astype(F32) * share))

    def _check_by_maxima(self, key: Value, before: Var) -> tuple[Value, Value]:
        """Whether the groups' maxima alone rule `key` out, and whether they make it likely that top-k does.

        If it is out, `before` is a lower bound on the mass before it.
        """
        row, layout = self.row, self.row.team.layout
        out, unlikely = Var(False, BOOL), Var(False, BOOL)
        by_mass, groups = self._p < 1, layout.width // GROUP
        mass = row.weights.mass_of(ranking.value_of(key))
        # A token with k others before it is lighter than 1 / k of the row.
        past_k = (self._k <= 4 * groups) & (mass * self._k.astype(U64) < row.total)
        deep_in_p = by_mass & (mass * (_DEEP * layout.blocks) < self.mass)
        with sl.when(past_k | deep_in_p):
            count, at_least = row.measure_maxima(key + 1)
            before.set(at_least)
            out.set(sl.where(by_mass, at_least >= nucleus_target(self._p, self.mass), count >= self._k))
            # n tokens at random places miss a share exp(-n / groups) of the groups.
            missed = sl.fast_exp2(self._k.astype(F32) * (-_NEARLY_K * LOG2_E / groups))
            unlikely.set(~by_mass & (count.astype(F32) >= groups * (1 - missed)))
        return out.get(), unlikely.get()

    def _check(self, key: Value) -> None:
        """Ends the draw if the pending filter keeps `key`, and otherwise rules it out with every token after it.

        A count that is likely to fail is left out, since `select` follows in any case.
        """
        row, ahead = self.row, key + 1  # The floor of the tokens that come before `key`.
        by_mass, before = self._p < 1, Var(0, U64)
        known = by_mass & (self.mass != 0)
        out = unlikely = sl.constant(False, BOOL)
        if not row.team.layout.resident:
            out, unlikely = self._check_by_maxima(key, before)
        with sl.when(~out & ~unlikely):
            count, exactly, survivors = row.measure(self.floor.get(), ahead, known | ~by_mass)
            before.set(exactly)
            self.mass.set(sl.where(known, self.mass, survivors))
            self._done.set(sl.where(by_mass, before < nucleus_target(self._p, self.mass), count < self._k))
        self.floor.set(sl.where(out | ~unlikely, ahead, self.floor))
        self._likely_mass.set(before)

    def draw(self, race: Race) -> None:
        """Finds the token without settling more than it must."""
        self._selects.set(~self.short & (self._k != UNLIMITED) & (self._p < 1))
        # What top-p is a share of, or 0 until that is known.
        if self.rules.order.whole_mass:
            self.mass.set(self._whole)
        else:
            with self.row.at_scale(self._top_p_scale):
                self.mass.set(sl.where(self.row.weighed(self.floor) & ~self._selects, self.row.total, 0))
        guesses = Var(0, I32)
        for _ in self._steps(weigh=False):
            race.above(self._final_floor(), self.row.weights.log_mass(self._likely_mass))
            self._done.set(~self._pending())
            if self.rules.truncates:
                with sl.when(self._pending()), self.row.at_scale(self._top_p_scale):
                    self._check(race.key)
                    guesses.set(guesses + 1)
                    self._selects.set(guesses >= sl.where(self._p < 1, _GUESSES_AT_P, _GUESSES_AT_K, I32))
        with sl.when(self.short):
            race.among(self.candidates, self.num_short)
