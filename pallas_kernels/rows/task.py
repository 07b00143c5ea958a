"""Sets up a row of logits with its request's rules, and scans it."""

from __future__ import annotations

import functools
import math
import operator

from pallas_kernels.block.layout import (
    SMALL_K,
    Stage,
)
from pallas_kernels.block.tiles import Tile
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Rules
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.queue import Queue
from pallas_kernels.select.row import Row
from pallas_kernels.select.scan import PerTile, scan
from pallas_kernels.select.spread import Spread
from pallas_kernels.select.weights import Softmax
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, Value
from pallas_kernels.spec.options import UNLIMITED, Options, Status


def status_of(non_finite: Value, top: Value, rules: Rules) -> Value:
    conditions = {Status.NON_FINITE: non_finite, Status.EMPTY: top == -math.inf, Status.BAD_PARAMS: rules.bad}
    return functools.reduce(operator.or_, [sl.where(holds, int(flag), 0, I32) for flag, holds in conditions.items()])


class RowTask:
    """One row of logits, from the first load to its status. `exact` says that its kept set will be needed."""

    def __init__(
        self, raw: RawLogits, options: Options, *, exact: bool, rules: Rules | None = None, depth: int | None = None
    ) -> None:
        team = self.team = raw.team
        self.options, self.place = options, (raw.request, raw.draft_index)
        rules = self.rules = rules or Rules.read(team.operands, raw.request, options)
        self.exact = exact or options.reports("processed")
        # The whole row's mass is of use only if top-k will not shrink it.
        weighs = ((rules.k == UNLIMITED) & ((rules.p < 1) | self.exact)) | options.reports("scaled")
        if options.order.whole_mass:
            weighs = weighs | (rules.p < 1)
        queue = Queue(team)
        self.source = ProcessedLogits(raw, rules.penalties)
        self.row = Row(
            queue,
            self.source,
            Softmax(rules.scale),
            None if team.operands.uniform else weighs,
            guesses=rules.k > SMALL_K,
            depth=depth,
        )
        if options.order.unscaled and not options.reports("scaled"):
            self.row.scan_scale = sl.where((rules.k == UNLIMITED) & (rules.p < 1), 1, rules.scale)
        elif options.order.unscaled:
            self.row.scan_scale = rules.scale
        if rules.n_sigma is not None:
            self.row.spread = Spread(rules.n_sigma > 0, self.source.unadjusted())
        self.rows = [self.row]
        if options.reports("raw"):
            raw_weighs = sl.constant(True, BOOL) if options.reports("raw_logprobs") or options.return_entropy else None
            self.rows.append(Row(queue, raw, Softmax(sl.constant(1, F32)), raw_weighs, name="raw"))
        elif rules.n_sigma is None and not team.layout.resident:  # The scan then caps little but the maxima.
            self.row.scanned = self.source.before_cap() or self.row.scanned
        self.rows[-1].has_moment = options.return_entropy

    def scan(self, after: PerTile | None = None, before: PerTile | None = None) -> None:
        is_whole = self.team.layout.stage is Stage.WHOLE
        with self.row.at_scale(self.row.scan_scale):
            scan(self.rows, after, before, None if is_whole else self.team.results.summary.at(*self.place))

    def scan_and_bound(self, noise: KeyedNoise) -> None:
        """Also bounds the noise, unless a small k leaves only the top candidates to race."""

        def bound(tile: Tile) -> None:
            with sl.when(self.rules.k > SMALL_K):
                noise.bound_tile(tile)

        if self.team.layout.stage is Stage.AFTER_SCAN:
            sl.sync()  # Other threads have just cleared the padding, which this writes too.
            with sl.when(self.rules.k > SMALL_K):
                noise.bound_all()
        self.scan(bound)

    def status(self) -> Value:
        return status_of(self.row.non_finite, self.row.top, self.rules)
