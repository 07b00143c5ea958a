"""What a row writes: its token and status, and any logprobs, entropy, probabilities and kept set."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from pallas_kernels.block.layout import (
    RUN,
    ceil_div,
)
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Runs, Tile, own_tiles
from pallas_kernels.load.request import unless_padding
from pallas_kernels.rows.task import RowTask
from pallas_kernels.select import ranking
from pallas_kernels.select.entropy import entropy
from pallas_kernels.select.kept_ids import write_kept_ids, write_sparse_probs
from pallas_kernels.select.logprobs import write_logprobs
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, U64, Value
from pallas_kernels.simt.memory import ArraySpec, Pointer
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.operands import Results


def write_draw(team: Team, request: Value, draft_index: Value, token: Value, status: Value) -> None:
    team.results.tokens.at(request, draft_index).store(0, token, where=team.leader)
    status = unless_padding(team.operands, request, status)
    team.results.status.at(request, draft_index).store(0, status, where=team.leader)


def write_bits(words: Pointer, start: Value, flags: list[Value], width: int) -> None:
    """The 8 lanes of a group merge their runs into one word, which the first writes."""
    word = functools.reduce(operator.or_, [flag.astype(U32) << i for i, flag in enumerate(flags)])
    word = word << (start % GROUP).view(U32)
    for distance in (1, 2, 4):
        word = word | sl.shuffle_xor(word, distance)
    writes = (start % GROUP == 0) & (start < width)
    words.store(start // GROUP, word, where=writes)


def write_extras(task: RowTask, token: Value, truncation: Truncation | None, is_bad: Value | None = None) -> None:
    """The results that the options ask for. An `exact` task needs its settled `truncation`."""
    options = task.options
    if truncation and (options.return_kept or options.return_probs):
        write_rows(task, truncation)
    if truncation and options.max_kept is not None:
        write_kept_ids(truncation, options.max_kept, *task.place)
    if truncation and options.max_probs and options.lists_probs:
        write_sparse_probs(truncation, options.max_probs, *task.place)
    kept = truncation.floor.get() if truncation and options.reports("processed") else None
    if options.return_entropy:
        task.team.results.entropy.at(*task.place).store(0, entropy(task.rows[-1], kept), where=task.team.leader)
    if options.num_logprobs is not None:
        floor = sl.constant(ranking.FINITE, U64) if kept is None else kept
        write_logprobs(task.rows[-1], token, floor, options, task.place, is_bad)


def write_rows(task: RowTask, truncation: Truncation) -> None:
    """Writes the probabilities and the kept bits. A tile that the filters dropped whole is not read again."""
    row, results, width = task.row, task.team.results, task.team.layout.width
    floor = truncation.floor.get()
    reaches, inverse = row.reaches(floor), truncation.inverse_mass()

    def write(tile: Tile, runs: Runs) -> None:
        for start, values in zip(tile.starts, runs, strict=True):
            stays = [key >= floor for key in row.keys(start, values)]
            if results.probs:
                pairs = zip(stays, values, strict=True)
                probs = [sl.where(keep, row.weights.of(x) * inverse, 0) for keep, x in pairs]
                results.probs.at(*task.place).store_run(start, probs, stop=width)
            if results.kept:
                write_bits(results.kept.at(*task.place), start, stays, width)

    for tile in own_tiles(task.team):
        opens = sl.ballot(reaches(tile.group)) != 0
        with sl.when(opens):
            write(tile, [[sl.without_nan(x) for x in run] for run in row.source.read_tile(tile)])
        with sl.when(~opens):
            write(tile, [[sl.constant(-math.inf, F32)] * RUN] * len(tile.starts))


def _unsorted(plan: Plan) -> Results[ArraySpec]:
    """Untouched bfloat16 logits are told apart by half of a level, which halves the passes of a radix sort."""
    operands = plan.operands
    narrow = operands.logits.dtype == "bfloat16" and plan.options.reports("raw") and operands.soft_cap is None
    keys = ArraySpec(operands.shape, np.dtype(np.uint16) if narrow else U32, scratch=True)
    return Results(sort_keys=keys, unsorted_values=ArraySpec(operands.shape, F32))


def extra_outputs(plan: Plan) -> Results[ArraySpec]:
    """Those of `write_extras`."""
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
    if options.max_probs and options.lists_probs:
        listed = (*rows, options.max_probs)
        outputs = outputs.replace(q_ids=ArraySpec(listed, options.index_dtype), q_probs=ArraySpec(listed, F32))
    return outputs.replace(
        entropy=ArraySpec(tuple(rows), F32) if options.return_entropy else None,
        kept=ArraySpec((*rows, ceil_div(width, GROUP)), I32) if options.return_kept else None,
        probs=ArraySpec((*rows, width), F32) if options.return_probs else None,
    )
