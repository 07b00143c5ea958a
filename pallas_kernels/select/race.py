"""The exponential race in a kernel: the token with the largest log-weight minus log(q) wins."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from pallas_kernels.block.reductions import Max, RunningMax
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import first_token
from pallas_kernels.load.probabilities import Residual
from pallas_kernels.load.source import Source
from pallas_kernels.select import ranking
from pallas_kernels.select.noise_sources import CallerNoise, KeyedNoise
from pallas_kernels.select.queue import Queue
from pallas_kernels.select.row import Row
from pallas_kernels.select.scan import scan
from pallas_kernels.select.top_candidates import TopCandidates
from pallas_kernels.select.weights import Proportional
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U32, U64, Value, Var

# The winning score is log(mass) - log(Exp(1)), so it is more than this far below log(mass) once in 150 draws.
_SHORTFALL = math.log(5)
_STEP_DOWN, _STEPS_DOWN = 1.5, 4  # How far and how often the threshold falls, before it drops to the best score.


def _pick(values: list[Value], index: Value) -> Value:
    """`values[index]`, a bit of the index at a time."""
    for bit in range((len(values) - 1).bit_length()):
        odd = index & 1 << bit != 0
        pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
        values = [sl.where(odd, pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs]
    return values[0]


class Race:
    """After a run, `key` is the winner's key in every thread, or 0 if nobody ran."""

    def __init__(self, row: Row, source: KeyedNoise | CallerNoise) -> None:
        self.row, self.team, self.noise = row, row.team, source
        # Equal scores go to the lower id, so the words compare as (score, ~id, level).
        self._best = RunningMax(source.dtype.itemsize // 4 + 2)

    @property
    def key(self) -> Value:
        return sl.join([self._best.words[-2].get(), self._best.words[-1].get()], U64)

    @property
    def token(self) -> Value:
        return sl.where(self.key == 0, 0, self.row.ranking.token(self.key))

    @property
    def score(self) -> Value:
        bits = sl.join([word.get() for word in self._best.words[-3::-1]], np.dtype(f"u{self.noise.dtype.itemsize}"))
        return sl.where(self.key == 0, -math.inf, ranking.unsortable(bits, self.noise.dtype))

    def _weigher(self, token: Value) -> Callable[[Value], Value]:
        """What turns the value of `token` into its log-weight, which must not exceed the row's own."""
        return lambda x: self.row.weights.log(x, self.noise.dtype)

    def _enter(self, token: Value, key: Value, runs: Value) -> None:
        weigh = self._weigher(token)  # First, so that its loads overlap the noise.
        log_noise = sl.log(self.noise.exponential(token))
        score = weigh(ranking.value_of(key)) - log_noise
        runs = runs & (score > -math.inf)
        words = (*sl.split(ranking.sortable(score))[::-1], *sl.split(key))
        entry = [sl.where(runs, word, 0) for word in words]
        self._best.include(entry)

    def among(self, candidates: TopCandidates, count: Value) -> None:
        """Races the first `count` candidates. Every block does so for itself."""
        team = self.team
        with sl.when(team.warp * 32 < count):
            key = candidates.keys.load(team.thread, where=team.thread < count)
            token = sl.where(key == 0, 0, self.row.ranking.token(key))
            self._enter(token, key, team.thread < count)
        sl.assign(self._best.words, team.reduce(Max(*self._best.words), whole=False))

    def needed(self, group: Value, score_threshold: Value) -> Value:
        """The value with which a token of `group` may reach the threshold. The NaN of inf - inf rules out none."""
        return self.row.weights.value_for(score_threshold - self.noise.bound(group))

    def _open(self, count: Value, floor: Value, score_threshold: Value) -> None:
        """Scores the tokens of the `count` queued groups whose own bound reaches the threshold.

        A warp reads several groups at once, a token a lane. Few tokens qualify, so one pass of the noise serves
        tokens of different groups.
        """
        team, row, layout = self.team, self.row, self.team.layout
        at_once = min(4 * row.source.depth, 8 if layout.clustered else 16, layout.groups // layout.warps + 1)
        for first in sl.loop(team.warp, count, at_once * layout.warps):
            place = first + team.lane * layout.warps  # Lane i looks after the warp's group i.
            live = (team.lane < at_once) & (place < count)
            group = team.shared["queue"].load(place, where=live)
            start = first_token(team, group)
            needed = sl.maximum(self.needed(group, score_threshold), ranking.value_of(floor))
            needed = sl.where(live, needed, math.nan)  # Nothing is at least NaN.

            in_flight = [row.source.read(sl.shuffle(start, i) + team.lane, 1) for i in range(at_once)]
            values = [sl.flush(finish()[0]) for finish in in_flight]
            qualifies = [x >= sl.shuffle(needed, i) for i, x in enumerate(values)]
            self._enter_each(start, values, qualifies, floor)

    def _enter_each(self, start: Value, values: list[Value], qualifies: list[Value], floor: Value) -> None:
        """Enters the lane's `values` that qualify. Lane i holds the `start` of the group of value i."""
        flags = [sl.where(flag, 1 << i, 0, U32) for i, flag in enumerate(qualifies)]
        remaining = Var(sl.tree(operator.or_, flags))
        for _ in sl.repeat_while(lambda: sl.ballot(remaining != 0) != 0):
            turn = sl.trailing_zeros(remaining)
            token = sl.shuffle(start, turn % 32) + self.team.lane
            key = self.row.ranking.key(ranking.sortable(_pick(values, turn)), token)
            self._enter(token, key, (remaining != 0) & (key >= floor))
            remaining.set(remaining & (remaining - 1))

    def above(self, floor: Value, log_mass: Value) -> None:
        """Races the tokens of `floor`. `log_mass` is a guess at the log of their weight, and affects the time alone.

        Only tokens whose bound reaches a threshold are scored. If the best of them clears it, that is the winner.
        Otherwise the threshold falls towards its score by steps: a token can score so far below its group's
        bound that every group would contend.
        """
        team = self.team
        row = self.row
        reaches = self.row.reaches(floor)
        score_threshold = Var(sl.without_nan(log_mass - _SHORTFALL))
        rounds, done = Var(0, I32), Var(False, BOOL)

        def contends(group: Value) -> Value:
            kept = reaches(group)
            falls_short = ranking.unsortable(row.levels.load(group)) < self.needed(group, score_threshold)
            return kept & ~falls_short

        sl.assign(self._best.words, [0] * len(self._best.words))
        for _ in sl.repeat_while(lambda: ~done):
            self._open(row.queue.fill(contends), floor, score_threshold.get())
            sl.assign(self._best.words, team.reduce(Max(*self._best.words)))
            score = self.score.astype(F32)
            done.set(score >= score_threshold)
            score_threshold.set(sl.where(rounds < _STEPS_DOWN, sl.maximum(score_threshold - _STEP_DOWN, score), score))
            rounds.set(rounds + 1)


def race_weights(team: Team, source: Source, noise: KeyedNoise, finish: Callable[[Race], None]) -> None:
    """Scans and races a row of weights, and calls `finish`. An empty residual is raced again as its target."""
    queue, again = Queue(team), Var(True, BOOL)
    for _ in sl.repeat_while(again.get):
        row = Row(queue, source, Proportional(sl.constant(1, F32)), weighs=sl.constant(True, BOOL))
        scan([row], noise.bound_tile)
        race = Race(row, noise)
        race.above(sl.constant(ranking.POSITIVE, U64), row.weights.log_mass(row.total))
        again.set(False)
        if isinstance(source, Residual):
            again.set(source.subtracts & (race.key == 0))
            source.subtracts.set(False)
        with sl.when(~again):
            finish(race)
