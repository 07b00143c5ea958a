"""Two ways to find a part's rough argmax as its logits arrive, for a row with no filter."""

from __future__ import annotations

import math

from pallas_kernels.block.layout import RUN
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import GROUP_LANES, Tile, own_tiles
from pallas_kernels.load.request import Rules
from pallas_kernels.load.source import Source
from pallas_kernels.select import ranking
from pallas_kernels.select.partial_argmax import MARGIN, PartialArgmax, PartLayout, rough_weights, uses_noise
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
    is_small = u < _SERIES_BELOW
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return sl.where(is_small, series, sl.fast_log2(1 - u) * -math.log(2))


def _gumbel(q: Value) -> Value:
    """-log(q), which a token adds to its log-weight."""
    return sl.fast_log2(q) * -math.log(2)


class GroupNoise:
    """`noise.exponential`, roughly, for 32 groups. Each lane hashes its `own`, and holds that group's `least` q."""

    def __init__(self, key: noise.Words, own: Value) -> None:
        bits = noise.group_bits(key, own)
        self._key, self._low_bits = key, bits[1]
        self.least = _exponential(bits) * (1 / GROUP)

    def values(self, owner: Value, token: Value) -> tuple[Value, Value]:
        """The least q of the token's group, which the lane `owner` hashed, and its own."""
        least = sl.shuffle(self.least, owner)
        low_bits = sl.shuffle(self._low_bits, owner)
        token = token.view(U32)
        excess = _exponential(noise.token_bits(self._key, token))
        return least, sl.where(noise.is_least((None, low_bits), token), least, least + excess)


def _score(bound: Value, least: Value, q: Value, is_noisy: Value) -> Value:
    """From a token's `bound`, which takes its noise to be its group's `least` and not its own `q`."""
    return bound + sl.where(is_noisy, _gumbel(q) - _gumbel(least), 0)


def _insert(descending: list[Value], entry: Value) -> None:
    """The least of them all drops out."""
    for i, held in enumerate(descending):
        descending[i] = sl.maximum(held, entry)
        entry = sl.minimum(held, entry)


def score_likeliest(groups: GroupNoise, first: Value, step: int, given: list[Value], rules: Rules) -> PartialArgmax:
    """A lane's tokens, each `step` from `first`. Those with the best bounds are scored, with no loop.

    The next bound stands in for the rest. It is far too high, but nearly always far below the row's winner too.
    """
    values = [sl.flush(sl.without_nan(x)) for x in given]
    top = sl.tree(sl.maximum, values)
    non_finite = ~(sl.tree(sl.maximum_or_nan, given) < math.inf)
    part = PartialArgmax.empty(top, non_finite)
    weights = rough_weights(rules, top)
    is_noisy = uses_noise(rules, top)
    noise_bound = _gumbel(groups.least)

    leading = [ranking.sortable(part.best)] * (_SCORED + 1)
    for place, x in enumerate(values):
        bound = weights.log(x) + sl.where(is_noisy, sl.shuffle(noise_bound, place), 0)
        _insert(leading, (ranking.sortable(bound) | _PLACES) ^ place)

    for entry in leading[:_SCORED]:
        place_in_lane = (~entry & _PLACES).view(I32)
        token = first + step * place_in_lane
        least, q = groups.values(place_in_lane, token)
        bound = ranking.unsortable(entry | _PLACES)
        part = part.with_token(_score(bound, least, q, is_noisy), token)
    bound_of_rest = ranking.unsortable(leading[-1] | _PLACES)
    return part._replace(second=sl.maximum(part.second, bound_of_rest))


def _group_in_tile(lane: Value, run: Value | int) -> Value:
    return (32 * run + lane) // GROUP_LANES


class StreamingRace:
    """A lane's tokens of all its warp's tiles. Only those whose bound may beat the block's best score are scored.

    The block's array `threshold` holds that score as a logit, so that warps with different maxima can share it.
    """

    def __init__(self, team: Team, source: Source, key: noise.Words, rules: Rules) -> None:
        self.team, self.source, self.key, self.rules = team, source, key, rules
        self._saw_non_finite = Var(0, U32)
        empty = PartialArgmax.empty(sl.constant(-math.inf, F32), self._saw_non_finite != 0)
        self._fields = [Var(x) for x in empty[:-1]]
        self._temperature = 1 / rules.scale

    @property
    def part(self) -> PartialArgmax:
        top, best, second, token = (field.get() for field in self._fields)
        return PartialArgmax(top, best, second, token, self._saw_non_finite != 0)

    def _assign(self, part: PartialArgmax) -> None:
        sl.assign(self._fields, part[:-1])

    def placement(self) -> tuple[Value, PartLayout]:
        """The part's first token, and where the rest are."""
        team, layout = self.team, self.team.layout
        offset = team.lane // RUN % layout.height * (32 * RUN) + team.lane % RUN
        step = layout.warps * layout.blocks * layout.tile
        return Tile(team, team.warp).starts[0], PartLayout(offset, step, layout.span)

    def _share_threshold(self) -> Value:
        """Tells the block of this warp's best score, and returns the lifted bound that a token needs to be scored."""
        team, part = self.team, self.part
        scale = rough_weights(self.rules, self.part.top).scale
        warp_best = ranking.warp_max(part.best)
        as_logit = sl.fma(warp_best, self._temperature, part.top)
        rounded_down = ranking.sortable(as_logit) - 1
        earlier = team.shared["threshold"].atomic("max", 0, rounded_down, where=team.lane == 0)
        block_best = (ranking.unsortable(sl.shuffle(earlier, 0)) - part.top) * scale  # NaN until a warp has told it.
        # Without noise, a later token must do better than tie.
        slack = sl.where(uses_noise(self.rules, part.top), -MARGIN, 1, F32)
        return sl.maximum(sl.maximum(warp_best, block_best) + slack + _LIFT, 0)

    def _score_contenders(
        self, tile: Tile, lane: Value, groups: GroupNoise, bounds: list[Value], threshold: Var, is_noisy: Value
    ) -> None:
        """Each lane scores its tokens from the highest bound down, so that the threshold rises early."""
        entries = [(bound.view(I32) & ~_PLACES) | (_PLACES - place) for place, bound in enumerate(bounds)]
        entry = Var(sl.tree(sl.maximum, entries))
        again = Var(True, BOOL)
        for _ in sl.repeat_while(again.get):
            place = ~entry & _PLACES
            token = tile.starts[0] + place // RUN * (32 * RUN) + place % RUN
            least, q = groups.values(_group_in_tile(lane, place // RUN), token)
            bound = (entry & ~_PLACES).view(F32) - _LIFT
            score = _score(bound, least, q, is_noisy)
            part = self.part
            contends = entry.view(F32) >= threshold
            self._assign(part.with_token(sl.where(contends, score, -math.inf), token))

            unscored = [sl.where(x < entry, x, -1) for x in entries]
            entry.set(sl.tree(sl.maximum, unscored))
            threshold.set(self._share_threshold())
            again.set(sl.ballot(entry.view(F32) >= threshold) != 0)

    def _race(self, tile: Tile) -> None:
        lane = self.team.lane
        groups = GroupNoise(self.key, tile.row_index * (self.team.layout.tile // GROUP) + lane)
        runs, maxima, lane_top = clean(self.source.read_tile(tile), self._saw_non_finite)
        top = sl.maximum(self.part.top, sl.flush(ranking.warp_max(lane_top)))
        self._assign(self.part.relative_to(top, self.rules))
        is_noisy = uses_noise(self.rules, top)
        scale = rough_weights(self.rules, top).scale

        def lifted_bound(x: Value, noise_bound: Value) -> Value:
            return sl.minimum(sl.fma(sl.flush(x) - top, scale, noise_bound), noise_bound)

        of_own_group = sl.where(is_noisy, _gumbel(groups.least), 0) + _LIFT
        noise_bounds = [sl.shuffle(of_own_group, _group_in_tile(lane, run)) for run in range(len(runs))]
        threshold = Var(self._share_threshold())
        may_lead = sl.tree(sl.maximum, list(map(lifted_bound, maxima, noise_bounds))) >= threshold
        with sl.when(sl.ballot(may_lead & (top > -math.inf)) != 0):
            bounds = [lifted_bound(x, of_run) for run, of_run in zip(runs, noise_bounds, strict=True) for x in run]
            self._score_contenders(tile, lane, groups, bounds, threshold, is_noisy)

    def run(self) -> None:
        self.team.shared["threshold"].store(0, 0, where=self.team.thread == 0)
        sl.sync()
        for tile in own_tiles(self.team):
            self.source.anticipate(tile)
            self._race(tile)
