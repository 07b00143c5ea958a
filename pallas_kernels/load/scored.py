"""A row as a trainer scores it: read from start to end by one block, with the kept set of its rollout applied."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.block.team import Team
from pallas_kernels.load.additions import bits_at, token_at
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Rules
from pallas_kernels.load.source import Pending
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, Value
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.options import LEAST_EXPONENT, Options

_RUN, _IN_FLIGHT = 8, 4  # Tokens in a thread's run, and the runs that it loads at once.


class ScoredRow:
    def __init__(self, team: Team, request: Value, options: Options) -> None:
        first, kept = sl.constant(0, I32), team.operands.kept
        self.team = team
        self.vocab = options.vocab
        self.rules = Rules.read(team.operands, request, options)
        self.scale = sl.constant(1, F32) if options.logprobs_mode.startswith("raw") else self.rules.scale
        self._logits = ProcessedLogits(RawLogits(team, request, first, options.vocab), None)
        self._kept = kept and kept.at(request, first)
        self._tokens = team.operands.tokens.at(request, first)

    def read(self, start: Value, count: int) -> Pending:
        """A dropped token is -inf, unless it is NaN."""
        logits, kept = self._logits.read(start, count), self._kept
        if kept is None:
            return logits
        if kept.dtype.itemsize == 1:
            flags = [byte != 0 for byte in kept.load_run(start, count, stop=self.vocab)]
        else:
            flags = bits_at(kept.load(start // GROUP, where=start < self.vocab).view(U32), start, count)
        return lambda: [sl.where(x == x, sl.where(k, x, -math.inf), x) for k, x in zip(flags, logits(), strict=True)]

    def sweep(self, width: int) -> Iterator[list[tuple[Value, list[Value]]]]:
        """A loop over this thread's share of `width` columns. Each turn has a few runs, with their first ids."""
        stride = self.team.layout.threads * _RUN
        runs = min(_IN_FLIGHT, ceil_div(width, stride))
        for first in sl.loop(self.team.thread * _RUN, width, runs * stride):
            starts = [first + i * stride for i in range(runs)]
            in_flight = [self.read(start, _RUN) for start in starts]
            yield [(start, finish()) for start, finish in zip(starts, in_flight, strict=True)]

    def chosen(self, place: Value) -> tuple[Value, Value]:
        """The id and the logit of a token that is to be scored. Padding gets the first id past the vocabulary."""
        token, is_real = token_at(self._tokens, place, self.vocab)
        token = sl.where(is_real, token, self.vocab)
        return token, self.read(token, 1)()[0]

    def exponent(self, x: Value, top: Value) -> Value:
        """In base 2. It is finite, so it can be multiplied by its weight; NaN counts as -inf."""
        return sl.maximum((x - top) * (self.scale * sl.LOG2_E), LEAST_EXPONENT)
