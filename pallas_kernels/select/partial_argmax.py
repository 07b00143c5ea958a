"""The standings of a race whose parts are run apart, before any of them knows the row's largest logit.

A score is rounded relative to that logit, so a part's scores are only *rough*. The best of them is the winner if it
leads by a margin. Otherwise the parts in contention are raced again exactly, so the token is always that of `Race`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pallas_kernels.block.reductions import Max, Words
from pallas_kernels.block.team import Team
from pallas_kernels.load.request import Rules
from pallas_kernels.load.source import Source
from pallas_kernels.select import ranking
from pallas_kernels.select.weights import Softmax
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, Value, Var
from pallas_kernels.spec import noise

MARGIN = 1e-3  # A rough score is within a third of this of the exact one.
_LEAST_SCALE = 1e-30  # Below it, a difference of logits that overflows may still have a weight.
_NO_TOKEN, _MINUS_INFINITY = 2**31 - 1, 0xFF800000


def rough_weights(rules: Rules, top: Value) -> Softmax:
    """Only the largest logits of a greedy row have a weight."""
    weights = Softmax(sl.where(rules.greedy, math.inf, rules.scale))
    weights.top = top
    return weights


def has_luck(rules: Rules, top: Value) -> Value:
    """Without it, the first token at `top` wins."""
    return ~rules.greedy & (top < math.inf)


class Part(NamedTuple):
    """Some tokens' largest logit, their two best scores relative to it, and the first token with the best.

    `second` may be only an upper bound, and so exceed `best`.
    """

    top: Value
    best: Value
    second: Value
    token: Value
    non_finite: Value

    @staticmethod
    def empty(top: Value, non_finite: Value) -> Part:
        nothing = sl.constant(-math.inf, F32)
        return Part(top, nothing, nothing, sl.constant(_NO_TOKEN, I32), non_finite)

    def words(self) -> Words:
        """Those of an empty part are zeros."""
        last = (self.token ^ _NO_TOKEN).view(U32) | self.non_finite.astype(U32) << 31
        return [*(x.view(U32) ^ _MINUS_INFINITY for x in self[:3]), last]

    @staticmethod
    def of(words: Words) -> Part:
        top, best, second = ((word ^ _MINUS_INFINITY).view(F32) for word in words[:3])
        return Part(top, best, second, ~words[3].view(I32) & _NO_TOKEN, words[3] > _NO_TOKEN)

    def under(self, top: Value, rules: Rules) -> Part:
        """Relative to a `top` that is no lower than its own."""
        shift = rough_weights(rules, top).log(self.top)
        return self._replace(top=top, best=self.best + shift, second=self.second + shift)

    def entered(self, score: Value, token: Value) -> Part:
        """With one more token, which loses a tie."""
        second, token = (
            sl.maximum(self.second, sl.minimum(self.best, score)),
            sl.where(score > self.best, token, self.token),
        )
        return self._replace(best=sl.maximum(self.best, score), second=second, token=token)


class Standings(Max):
    """The reduction that joins parts."""

    def __init__(self, parts: Sequence[Part], rules: Rules) -> None:
        self._rules = rules
        self.words = functools.reduce(self.merge, [part.words() for part in parts])

    def merge(self, a: Words, b: Words) -> Words:
        top = sl.maximum(Part.of(a).top, Part.of(b).top)
        one, other = (Part.of(words).under(top, self._rules) for words in (a, b))
        joined = one.entered(other.best, other.token)
        return joined._replace(
            second=sl.maximum(joined.second, other.second),
            token=sl.where(one.best == other.best, sl.minimum(one.token, other.token), joined.token),
            non_finite=one.non_finite | other.non_finite,
        ).words()

    def across_warp(self, words: Words) -> Words:
        own = Part.of(words).under(ranking.warp_max(Part.of(words).top), self._rules)
        best = ranking.warp_max(own.best)
        leads = own.best == best
        leaders = sl.ballot(leads)
        token = ~sl.warp_reduce("max", sl.where(leads, ~own.token.view(U32), 0)).view(I32)
        second = ranking.warp_max(sl.maximum(own.second, sl.where(leads, -math.inf, own.best)))
        second = sl.where(leaders & (leaders - 1) != 0, sl.maximum(best, second), second)
        return Part(own.top, best, second, token, sl.ballot(own.non_finite) != 0).words()


class Course(NamedTuple):
    """Where a part's tokens lie: a warp reads 32 at `offset` from its first, and more each `step` within `length`."""

    offset: Value
    step: int
    length: int


def _race_exactly(
    team: Team, source: Source, key: noise.Words, weights: Softmax, course: Course, spans: list[tuple[Value, Value]]
) -> Value:
    """Among the tokens of each thread's `spans`, each a first token and a length. The arithmetic is that of `Race`."""
    best = [Var(0, U32), Var(0, U32)]
    for turn in sl.loop(0, len(spans)):
        first, length = (
            sl.total([sl.where(turn == i, x, 0) for i, x in enumerate(xs)]) for xs in zip(*spans, strict=True)
        )
        lanes = Var(sl.ballot(length > 0))
        for _ in sl.repeat_while(lambda: lanes != 0):  # noqa: B023
            start, span = (sl.shuffle(x, sl.trailing_zeros(lanes)) for x in (first, length))
            lanes.set(lanes & (lanes - 1))
            for base in sl.loop(start, start + span, course.step):
                token = base + course.offset
                x = sl.flush(sl.without_nan(source.read(token, 1)()[0]))
                score = weights.log(x) - sl.log(noise.exponential(sl, key, token, F32))
                level = sl.where(x > -math.inf, ranking.sortable(score), 0)  # A scale that rounds to 0 hides a -inf.
                entry = Max().merge([level, ~token.view(U32)], [word.get() for word in best])
                for word, value in zip(best, entry, strict=True):
                    word.set(value)
    return (~team.reduce(Max(*best))[1]).view(I32)


def judge(
    team: Team,
    source: Source,
    key: Callable[[], noise.Words],
    rules: Rules,
    course: Course,
    parts: list[tuple[Value, Part]],
) -> Part:
    """Joins each thread's `parts`, which come with their first tokens. The result has the winner, or 0 if none ran."""
    row = Part.of(team.reduce(Standings([part for _, part in parts], rules)))
    token = Var(sl.where(row.top > -math.inf, row.token, 0))
    enough = sl.where(rules.scale < _LEAST_SCALE, -math.inf, row.best - MARGIN)
    with sl.when((row.second >= enough) & has_luck(rules, row.top) & (row.top > -math.inf)):
        spans = []
        for first, part in ((first, part.under(row.top, rules)) for first, part in parts):
            whole = part.second >= enough
            length = sl.where(whole, course.length, (part.best >= enough).astype(I32))
            spans.append((sl.where(whole, first, part.token), length))
        token.set(_race_exactly(team, source, key(), rough_weights(rules, row.top), course, spans))
    return row._replace(token=token.get())
