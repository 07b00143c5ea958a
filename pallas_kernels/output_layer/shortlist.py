"""From estimates of a row's logits to its *shortlist*: the best tokens under the request's mask, bias and penalties."""

from __future__ import annotations

import dataclasses
import math

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.team import Team
from pallas_kernels.load.logits import RawLogits
from pallas_kernels.load.request import Rules
from pallas_kernels.output_layer.constants import CANDIDATES_PER_K, FEWEST_CANDIDATES, MOST_CANDIDATES
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.rows.results import write_rows
from pallas_kernels.rows.task import RowTask
from pallas_kernels.select import ranking
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, Value
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options


def _scanned(team: Team, request: Value, index: Value, options: Options) -> RowTask:
    raw = RawLogits(team, request, index, options.vocab).started()
    rules = Rules.read(team.operands, request, options)
    by_top_k = sl.clamped(sl.minimum(rules.k, MOST_CANDIDATES) * CANDIDATES_PER_K, FEWEST_CANDIDATES, MOST_CANDIDATES)
    count = by_top_k if options.candidates is None else sl.constant(options.candidates, I32)
    no_top_p, no_min_p = sl.constant(1, F32), sl.constant(-math.inf, F32)
    rules = dataclasses.replace(rules, k=count, p=no_top_p, log_min_p=no_min_p, truncates=False)
    task = RowTask(raw, options, exact=False, rules=rules)
    task.scan()
    return task


def _scan_alone(team: Team, request: Value, index: Value, options: Options) -> None:
    _scanned(team, request, index, options)


def _shortlist(team: Team, request: Value, index: Value, options: Options) -> None:
    task = _scanned(team, request, index, options)
    truncation = Truncation(task.row, task.rules)
    truncation.settle()
    if (slots := team.operands.slots) is not None:  # A padding row has no token.
        truncation.floor.set(sl.where(slots.item(request) < 0, ranking.NOTHING, truncation.floor))
    write_rows(task, truncation)


def plan_shortlist(plan: Plan) -> None:
    *rows, width = plan.operands.shape
    outputs = Results(kept=ArraySpec((*rows, ceil_div(width, GROUP)), I32))
    launch_on_rows(plan, "shortlist", _shortlist, outputs, scan_alone=_scan_alone)
