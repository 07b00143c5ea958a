"""Two ways to find a part's rough standings as its logits arrive, for a row with no filter."""

from __future__ import annotations

import math

from pallas_kernels.block.layout import RUN
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import GROUP_LANES, Tile, own_tiles
from pallas_kernels.load.request import Rules
from pallas_kernels.load.source import Source
from pallas_kernels.select import ranking
from pallas_kernels.select.partial_argmax import MARGIN, Course, Part, has_luck, rough_weights
from pallas_kernels.select.scan import clean
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U32, Value, Var
from pallas_kernels.spec import noise
from pallas_kernels.spec.noise import GROUP

_SERIES_BELOW = 2.0**-5
_LIFT = 4.0  # The largest logit scores at least -log(q) > -3, so this makes every bound that matters positive.
_SCORED = 2  # Of the tokens that a lane holds.
_PLACES = 31  # The low bits of a bound, which give way to the token's place in its lane.


def _exponential(bits: noise.Words) -> Value:
    """-log(1 - u), to one part in 10^5."""
    u = noise.uniform(sl, bits, F32)
    return sl.where(u < _SERIES_BELOW, u * (1 + u * (0.5 + u * (1 / 3))), sl.fast_log2(1 - u) * -math.log(2))


def _luck(q: Value) -> Value:
    return sl.fast_log2(q) * -math.log(2)


class Groups:
    """`noise.exponential`, roughly, for 32 groups. Each lane hashes its `own`."""

    def __init__(self, key: noise.Words, own: Value) -> None:
        bits = noise.group_bits(key, own)
        self._key, self._low_bits, self.least = key, bits[1], _exponential(bits) * (1 / GROUP)

    def values(self, owner: Value, token: Value) -> tuple[Value, Value]:
        """The least q of the token's group, which the lane `owner` hashed, and its own."""
        least, low_bits, token = sl.shuffle(self.least, owner), sl.shuffle(self._low_bits, owner), token.view(U32)
        excess = _exponential(noise.token_bits(self._key, token))
        return least, sl.where(noise.is_least((None, low_bits), token), least, least + excess)


def score_likeliest(groups: Groups, first: Value, step: int, given: list[Value], rules: Rules) -> Part:
    """A lane's tokens, each `step` from `first`. Those with the best bounds are scored, with no loop.

    The next bound stands in for the rest. It is far too high, but nearly always far below the row's winner too.
    """
    values = [sl.flush(sl.without_nan(x)) for x in given]
    part = Part.empty(sl.tree(sl.maximum, values), ~(sl.tree(sl.maximum_or_nan, given) < math.inf))
    weights, lucky, most = rough_weights(rules, part.top), has_luck(rules, part.top), _luck(groups.least)
    leading = [ranking.sortable(part.best)] * (_SCORED + 1)
    for place, x in enumerate(values):
        bound = weights.log(x) + sl.where(lucky, sl.shuffle(most, place), 0)
        entry = (ranking.sortable(bound) | _PLACES) ^ place
        for i, held in enumerate(leading):
            leading[i], entry = sl.maximum(held, entry), sl.minimum(held, entry)
    for entry in leading[:_SCORED]:
        group = (~entry & _PLACES).view(I32)
        least, q = groups.values(group, token := first + step * group)
        score = ranking.unsortable(entry | _PLACES) + sl.where(lucky, _luck(q) - _luck(least), 0)
        part = part.entered(score, token)
    return part._replace(second=sl.maximum(part.second, ranking.unsortable(leading[-1] | _PLACES)))


class Stream:
    """A lane's tokens of all its warp's tiles. Only those whose group's luck may beat the block's best are scored.

    The block's array `bar` holds that score as a logit, so that warps with different maxima can share it.
    """

    def __init__(self, team: Team, source: Source, key: noise.Words, rules: Rules) -> None:
        self.team, self.source, self.key, self.rules = team, source, key, rules
        self._saw_non_finite = Var(0, U32)
        self._fields = [Var(x) for x in Part.empty(sl.constant(-math.inf, F32), self._saw_non_finite != 0)[:-1]]
        self._temperature = 1 / rules.scale

    @property
    def part(self) -> Part:
        top, best, second, token = (field.get() for field in self._fields)
        return Part(top, best, second, token, self._saw_non_finite != 0)

    def _assign(self, part: Part) -> None:
        for field, value in zip(self._fields, part[:-1], strict=True):
            field.set(value)

    @property
    def course(self) -> tuple[Value, Course]:
        """The part's first token, and where the rest are."""
        team, layout = self.team, self.team.layout
        offset = team.lane // RUN % layout.height * (32 * RUN) + team.lane % RUN
        step = layout.warps * layout.blocks * layout.tile
        return Tile(team, team.warp).starts[0], Course(offset, step, layout.span)

    def _needed(self) -> Value:
        """Tells the block of this warp's best score, and returns the lifted bound that a token needs to be scored."""
        team, part, weights = self.team, self.part, rough_weights(self.rules, self.part.top)
        best = ranking.warp_max(part.best)
        rounded_down = ranking.sortable(sl.fma(best, self._temperature, part.top)) - 1
        bar = team.shared["bar"].atomic("max", 0, rounded_down, where=team.lane == 0)
        others = (ranking.unsortable(sl.shuffle(bar, 0)) - part.top) * weights.scale  # NaN while there is no bar.
        # With no luck, a later token must do better than tie.
        slack = sl.where(has_luck(self.rules, part.top), -MARGIN, 1, F32)
        return sl.maximum(sl.maximum(best, others) + slack + _LIFT, 0)

    def _race(self, tile: Tile) -> None:
        lane, height = self.team.lane, len(tile.starts)
        groups = Groups(self.key, tile.row_index * (self.team.layout.tile // GROUP) + lane)
        runs, maxima, top = clean(self.source.read_tile(tile), self._saw_non_finite)
        top = sl.maximum(self.part.top, sl.flush(ranking.warp_max(top)))
        self._assign(self.part.under(top, self.rules))
        lucky, scale = has_luck(self.rules, top), rough_weights(self.rules, top).scale

        def group_of(run: Value | int) -> Value:
            return (32 * run + lane) // GROUP_LANES

        def bound(x: Value, most: Value) -> Value:
            return sl.minimum(sl.fma(sl.flush(x) - top, scale, most), most)

        of_group = sl.where(lucky, _luck(groups.least), 0) + _LIFT
        mosts, needed = [sl.shuffle(of_group, group_of(run)) for run in range(height)], Var(self._needed())
        may_lead = sl.tree(sl.maximum, list(map(bound, maxima, mosts))) >= needed
        with sl.when(sl.ballot(may_lead & (top > -math.inf)) != 0):
            # Each lane scores its tokens from the highest bound down, so that the bar rises early.
            bounds = [bound(x, most) for run, most in zip(runs, mosts, strict=True) for x in run]
            entries = [x.view(I32) & ~_PLACES | _PLACES - place for place, x in enumerate(bounds)]
            entry, again = Var(sl.tree(sl.maximum, entries)), Var(True, BOOL)
            for _ in sl.repeat_while(again.get):
                place = ~entry & _PLACES
                token = tile.starts[0] + place // RUN * (32 * RUN) + place % RUN
                least, q = groups.values(group_of(place // RUN), token)
                score = (entry & ~_PLACES).view(F32) - _LIFT + sl.where(lucky, _luck(q) - _luck(least), 0)
                self._assign(self.part.entered(sl.where(entry.view(F32) >= needed, score, -math.inf), token))
                entry.set(sl.tree(sl.maximum, [sl.where(x < entry, x, -1) for x in entries]))
                needed.set(self._needed())
                again.set(sl.ballot(entry.view(F32) >= needed) != 0)

    def run(self) -> None:
        self.team.shared["bar"].store(0, 0, where=self.team.thread == 0)
        sl.sync()
        for tile in own_tiles(self.team):
            self.source.anticipate(tile)
            self._race(tile)
