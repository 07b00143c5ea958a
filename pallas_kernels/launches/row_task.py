"""What every kernel on logits shares: how a row is planned, set up and scanned, and its optional results."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

import numpy as np

from pallas_kernels.block.layout import (
    RUN,
    SMALL_K,
    Layout,
    Stage,
    ceil_div,
    choose_layout,
    has_room,
    in_one_turn,
    scan_layout,
)
from pallas_kernels.block.planning import Memory, Plan, Work
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Runs, Tile, own_tiles
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Rules, unless_padding
from pallas_kernels.select import order, summary
from pallas_kernels.select.kept_ids import write_kept_ids
from pallas_kernels.select.logprobs import write_logprobs
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.queue import Queue
from pallas_kernels.select.row import Row
from pallas_kernels.select.scan import PerTile, scan
from pallas_kernels.select.spread import Spread
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.select.weights import Softmax
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U32, U64, Value
from pallas_kernels.simt.memory import ArraySpec, Pointer
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import UNLIMITED, Options, Status


def status_of(non_finite: Value, top: Value, rules: Rules) -> Value:
    conditions = {Status.NON_FINITE: non_finite, Status.EMPTY: top == -math.inf, Status.BAD_PARAMS: rules.bad}
    return functools.reduce(operator.or_, [sl.where(holds, int(flag), 0, I32) for flag, holds in conditions.items()])


def write_draw(team: Team, request: Value, draft_index: Value, token: Value, status: Value) -> None:
    team.results.tokens.at(request, draft_index).store(0, token, where=team.leader)
    status = unless_padding(team.operands, request, status)
    team.results.status.at(request, draft_index).store(0, status, where=team.leader)


class RowTask:
    """One row of logits, from the first load to its logprobs. `exact` says that its kept set will be needed."""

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
        queue, self.source = Queue(team), ProcessedLogits(raw, rules.penalties)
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
            raw_weighs = sl.constant(True, BOOL) if options.reports("raw_logprobs") else None
            self.rows.append(Row(queue, raw, Softmax(sl.constant(1, F32)), raw_weighs, name="raw"))
        elif rules.n_sigma is None and not team.layout.resident:  # The scan then caps little but the maxima.
            self.row.scanned = self.source.before_cap() or self.row.scanned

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

    def write_extras(self, token: Value, truncation: Truncation | None) -> None:
        """The results that the options ask for. An `exact` task needs its settled `truncation`."""
        options = self.options
        if truncation and (options.return_kept or options.return_probs):
            self._write_rows(truncation)
        if truncation and options.max_kept is not None:
            write_kept_ids(truncation, options.max_kept, *self.place)
        if options.num_logprobs is not None:
            truncates = truncation and options.reports("processed")
            kept = truncation.floor.get() if truncation and truncates else sl.constant(order.FINITE, U64)
            write_logprobs(self.rows[-1], token, kept, options, *self.place)

    def _write_rows(self, truncation: Truncation) -> None:
        """Writes the probabilities and the kept bits. A tile that the filters dropped whole is not read again."""
        row, results, width = self.row, self.team.results, self.team.layout.width
        floor = truncation.floor.get()
        reaches, inverse = row.reaches(floor), truncation.inverse_mass()

        def write(tile: Tile, runs: Runs) -> None:
            for start, values in zip(tile.starts, runs, strict=True):
                stays = [key >= floor for key in row.keys(start, values)]
                if results.probs:
                    pairs = zip(stays, values, strict=True)
                    probs = [sl.where(keep, row.weights.of(x) * inverse, 0) for keep, x in pairs]
                    results.probs.at(*self.place).store_run(start, probs, stop=width)
                if results.kept:
                    write_bits(results.kept.at(*self.place), start, stays, width)

        for tile in own_tiles(self.team):
            opens = sl.ballot(reaches(tile.group)) != 0
            with sl.when(opens):
                write(tile, [[sl.without_nan(x) for x in run] for run in row.source.read_tile(tile)])
            with sl.when(~opens):
                write(tile, [[sl.constant(-math.inf, F32)] * RUN] * len(tile.starts))


def write_bits(words: Pointer, start: Value, flags: list[Value], width: int) -> None:
    """The 8 lanes of a group merge their runs into one word, which the first writes."""
    word = functools.reduce(operator.or_, [flag.astype(U32) << i for i, flag in enumerate(flags)])
    word = word << (start % GROUP).view(U32)
    for distance in (1, 2, 4):
        word = word | sl.shuffle_xor(word, distance)
    writes = (start % GROUP == 0) & (start < width)
    words.store(start // GROUP, word, where=writes)


def _unsorted(plan: Plan) -> Results[ArraySpec]:
    """Untouched bfloat16 logits are told apart by half of a level, which halves the passes of a radix sort."""
    operands = plan.operands
    narrow = operands.logits.dtype == "bfloat16" and plan.options.reports("raw") and operands.soft_cap is None
    keys = ArraySpec(operands.shape, np.dtype(np.uint16) if narrow else U32, scratch=True)
    return Results(sort_keys=keys, unsorted_values=ArraySpec(operands.shape, F32))


def extra_outputs(plan: Plan) -> Results[ArraySpec]:
    """Those of `RowTask.write_extras`."""
    (*rows, width), options = plan.operands.shape, plan.options
    outputs: Results[ArraySpec] = Results()
    if options.num_logprobs is not None:
        listed = (*rows, options.num_logprobs + 1)
        outputs = Results(
            **(_unsorted(plan).named if options.lists_by_sorting else {}),
            logprob_ids=ArraySpec(listed, options.index_dtype, scratch=options.lists_by_sorting),
            logprob_values=ArraySpec(listed, F32, scratch=options.lists_by_sorting),
            ranks=ArraySpec(tuple(rows), options.index_dtype),
        )
    if options.max_kept is not None:
        outputs = outputs.replace(
            kept_ids=ArraySpec((*rows, options.max_kept), options.index_dtype),
            kept_count=ArraySpec(tuple(rows), options.index_dtype),
        )
    return outputs.replace(
        kept=ArraySpec((*rows, ceil_div(width, GROUP)), I32) if options.return_kept else None,
        probs=ArraySpec((*rows, width), F32) if options.return_probs else None,
    )


def _is_heavy(plan: Plan, is_sequential: bool) -> bool:
    """Whether the kernel may take more registers than leave room for a second block."""
    operands, options, logits = plan.operands, plan.options, plan.operands.logits
    aligned = math.gcd(logits.alignment, logits.shape[-1] * logits.dtype.itemsize) >= 16
    has_dense_bias = operands.bias is not None or operands.row_bias is not None
    if options.reports("raw") or not aligned or has_dense_bias or Adjustments.wanted(operands):
        return True
    has_more_steps = operands.soft_cap is not None or operands.top_n_sigma is not None
    if has_more_steps and not has_room(plan.card, math.prod(operands.shape[:2])):
        return True
    # Even the plainest sequential verification has few registers to spare.
    return is_sequential and (operands.mask is not None or options.method != "token" or options.noise_dtype != F32)


def launch_on_rows(
    plan: Plan,
    name: str,
    work: Work,
    outputs: Results[ArraySpec],
    *,
    is_sequential: bool = False,
    scan_alone: Work | None = None,
    reads_draft: bool = False,
) -> None:
    """Gives a team to each row of the logits or, if `work` `is_sequential`, to each request.

    `scan_alone` is `work` up to the end of its scan, which a card without clusters may launch first. A team that
    `reads_draft` rows beside the logits has twice the traffic, and gains from a larger cluster.
    """
    (requests, rows, width), options = plan.operands.shape, plan.options
    teams, heavy = 1 if is_sequential else rows, _is_heavy(plan, is_sequential)
    scanned = ("row", "raw") if options.reports("raw") else ("row",)

    def memory(layout: Layout) -> Memory:
        return layout.row_memory(scanned) | Adjustments.memory(layout, plan.operands)

    launch = functools.partial(plan.launch, memory_for=memory, teams=teams, heavy=heavy)
    layout = choose_layout(
        plan.card,
        requests * teams,
        width,
        options.vocab,
        rereads=options.return_probs,
        heavy=heavy,
        is_sequential=is_sequential,
    )
    if layout.blocks == teams == 1 and plan.operands.logits.dtype == F32 and not (heavy or is_sequential):
        # With a block for every multiprocessor, their own loads keep the memory busy, and a prefetch only slows them.
        layout = dataclasses.replace(layout, ahead=0) if requests > plan.card.multiprocessors else layout
    if reads_draft and not heavy:
        layout = in_one_turn(plan.card, requests * teams, layout)
    hands_over = plan.operands.top_n_sigma is None  # A summary holds no deviation.
    if scan_alone and hands_over and (first := scan_layout(plan.card, requests * teams, layout)):
        handover = ArraySpec((requests, rows, summary.size(layout, len(scanned))), U32, scratch=True)
        launch(f"{name}_scan", scan_alone, Results(summary=handover), first)
        layout = dataclasses.replace(layout, stage=Stage.AFTER_SCAN)
    launch(name, work, outputs, layout)
