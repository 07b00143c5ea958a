"""The argmax of a row's scores, found in parts before any of them knows the row's largest logit.

A score is rounded relative to that logit, so a part's scores are only *rough*. The best of them is the winner if it
leads by a margin. Otherwise the parts in contention are raced again exactly, so the token is always that of `Race`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pallas_kernels.block.reductions import Max, RunningMax, Words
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
_NO_TOKEN = 2**31 - 1
_MINUS_INFINITY = 0xFF800000  # Its bits.


def rough_weights(rules: Rules, top: Value) -> Softmax:
    """Only the largest logits of a greedy row have a weight."""
    weights = Softmax(sl.where(rules.greedy, math.inf, rules.scale))
    weights.top = top
    return weights


def uses_noise(rules: Rules, top: Value) -> Value:
    """In a row that does not, the first token at `top` wins."""
    return ~rules.greedy & (top < math.inf)


class PartialArgmax(NamedTuple):
    """Some tokens' largest logit, their two best scores relative to it, and the first token with the best.

    `second` may be only an upper bound, and so exceed `best`.
    """

    top: Value
    best: Value
    second: Value
    token: Value
    non_finite: Value

    @staticmethod
    def empty(top: Value, non_finite: Value) -> PartialArgmax:
        nothing = sl.constant(-math.inf, F32)
        return PartialArgmax(top, nothing, nothing, sl.constant(_NO_TOKEN, I32), non_finite)

    def pack(self) -> Words:
        """Four words, which are zeros for an empty part."""
        token_and_flag = (self.token ^ _NO_TOKEN).view(U32) | self.non_finite.astype(U32) << 31
        floats = [x.view(U32) ^ _MINUS_INFINITY for x in (self.top, self.best, self.second)]
        return [*floats, token_and_flag]

    @staticmethod
    def unpack(words: Words) -> PartialArgmax:
        *floats, token_and_flag = words
        top, best, second = ((word ^ _MINUS_INFINITY).view(F32) for word in floats)
        token = ~token_and_flag.view(I32) & _NO_TOKEN
        return PartialArgmax(top, best, second, token, non_finite=token_and_flag > _NO_TOKEN)

    def relative_to(self, top: Value, rules: Rules) -> PartialArgmax:
        """`top` must be no lower than its own."""
        shift = rough_weights(rules, top).log(self.top)
        return self._replace(top=top, best=self.best + shift, second=self.second + shift)

    def with_token(self, score: Value, token: Value) -> PartialArgmax:
        """The new token loses a tie."""
        second = sl.maximum(self.second, sl.minimum(self.best, score))
        token = sl.where(score > self.best, token, self.token)
        return self._replace(best=sl.maximum(self.best, score), second=second, token=token)


PlacedPart = tuple[Value, PartialArgmax]  # A part's first token, and its result.


class ArgmaxReduction(Max):
    """Joins the results of parts."""

    def __init__(self, parts: Sequence[PartialArgmax], rules: Rules) -> None:
        self._rules = rules
        self.words = functools.reduce(self.merge, [part.pack() for part in parts])

    def merge(self, a: Words, b: Words) -> Words:
        top = sl.maximum(PartialArgmax.unpack(a).top, PartialArgmax.unpack(b).top)
        one, other = (PartialArgmax.unpack(words).relative_to(top, self._rules) for words in (a, b))
        joined = one.with_token(other.best, other.token)
        second = sl.maximum(joined.second, other.second)
        is_tied = one.best == other.best
        token = sl.where(is_tied, sl.minimum(one.token, other.token), joined.token)
        return joined._replace(second=second, token=token, non_finite=one.non_finite | other.non_finite).pack()

    def across_warp(self, words: Words) -> Words:
        own = PartialArgmax.unpack(words)
        top = ranking.warp_max(own.top)
        own = own.relative_to(top, self._rules)
        best = ranking.warp_max(own.best)
        leads = own.best == best
        leaders = sl.ballot(leads)
        # The least id is the complement of the greatest complement.
        token = ~sl.warp_reduce("max", sl.where(leads, ~own.token.view(U32), 0)).view(I32)
        own_second = sl.maximum(own.second, sl.where(leads, -math.inf, own.best))
        second = ranking.warp_max(own_second)
        several_lead = leaders & (leaders - 1) != 0
        second = sl.where(several_lead, sl.maximum(best, second), second)
        non_finite = sl.ballot(own.non_finite) != 0
        return PartialArgmax(top, best, second, token, non_finite).pack()


class PartLayout(NamedTuple):
    """Where a part's tokens lie: a warp reads 32 at `offset` from its first, and more each `step` within `length`."""

    offset: Value
    step: int
    length: int


Span = tuple[Value, Value]  # A first token and a length.


def _contenders(first: Value, part: PartialArgmax, threshold: Value, layout: PartLayout) -> Span:
    """The whole part if two of its tokens may reach `threshold`. Otherwise its best token, or none."""
    has_several = part.second >= threshold
    length = sl.where(has_several, layout.length, (part.best >= threshold).astype(I32))
    return sl.where(has_several, first, part.token), length


def _pick(values: Sequence[Value], index: Value) -> Value:
    return sl.total([sl.where(index == i, x, 0) for i, x in enumerate(values)])


def _race_exactly(
    team: Team, source: Source, key: noise.Words, weights: Softmax, layout: PartLayout, spans: list[Span]
) -> Value:
    """The winner among the tokens of each thread's `spans`. A warp reads its lanes' spans one after another."""
    best = RunningMax(2)  # Of (score, ~id).

    def enter(token: Value) -> None:
        x = sl.flush(sl.without_nan(source.read(token, 1)()[0]))
        score = weights.log(x) - sl.log(noise.exponential(sl, key, token, F32))  # As in `Race`, to the bit.
        level = sl.where(x > -math.inf, ranking.sortable(score), 0)  # A scale that rounds to 0 hides a -inf.
        best.include([level, ~token.view(U32)])

    for turn in sl.loop(0, len(spans)):
        own_first, own_length = (_pick(values, turn) for values in zip(*spans, strict=True))
        waiting = Var(sl.ballot(own_length > 0))
        for _ in sl.repeat_while(lambda: waiting != 0):  # noqa: B023
            first = sl.shuffle(own_first, sl.trailing_zeros(waiting))
            length = sl.shuffle(own_length, sl.trailing_zeros(waiting))
            waiting.set(waiting & (waiting - 1))
            for start in sl.loop(first, first + length, layout.step):
                enter(start + layout.offset)
    _, complement = team.reduce(Max(*best.words))
    return (~complement).view(I32)


def reduce_parts(
    team: Team,
    source: Source,
    key: Callable[[], noise.Words],
    rules: Rules,
    layout: PartLayout,
    parts: list[PlacedPart],
) -> PartialArgmax:
    """Joins the `parts` of all threads. The result's token is the exact winner, or 0 if none ran."""
    row = PartialArgmax.unpack(team.reduce(ArgmaxReduction([part for _, part in parts], rules)))
    token = Var(sl.where(row.top > -math.inf, row.token, 0))
    threshold = sl.where(rules.scale < _LEAST_SCALE, -math.inf, row.best - MARGIN)
    is_close = row.second >= threshold
    with sl.when(is_close & uses_noise(rules, row.top) & (row.top > -math.inf)):
        spans = [_contenders(first, part.relative_to(row.top, rules), threshold, layout) for first, part in parts]
        token.set(_race_exactly(team, source, key(), rough_weights(rules, row.top), layout, spans))
    return row._replace(token=token.get())
