"""The logprobs and the kept set of a row whose token is known: `top_logprobs`, and what a verification reports."""

from __future__ import annotations

import math

from pallas_kernels.block.planning import Plan
from pallas_kernels.block.team import Team
from pallas_kernels.load.additions import token_at
from pallas_kernels.load.logits import RawLogits
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.rows.results import extra_outputs, write_extras
from pallas_kernels.rows.task import RowTask
from pallas_kernels.select.rivals import Rivals
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, Value
from pallas_kernels.spec.options import Options


def _scanned(raw: RawLogits, token: Value, options: Options) -> tuple[RowTask, Truncation | None]:
    task = RowTask(raw, options, exact=options.shows_kept_set)
    if task.exact:
        task.scan()
        truncation = Truncation(task.row, task.rules)
        truncation.settle()
        return task, truncation
    (reported,) = task.rows = task.rows[-1:]  # Nothing is drawn, so raw logprobs need no processed row.
    reported.rivals = Rivals(reported.level_at(token)())
    task.scan()
    return task, None


def _fill(team: Team, request: Value, index: Value, floats: Value) -> None:
    """The results of a row that is not read: `floats`, and each integer's neutral value."""
    with sl.when(team.rank == 0):
        for entry, array in team.results.items():
            if entry.neutral is not None:
                dtype = array.spec.dtype
                for i in team.share_of(math.prod(array.shape[2:])):
                    array.at(request, index).store(i, floats if dtype == F32 else sl.constant(entry.neutral, dtype))


def _score_emitted(team: Team, request: Value, index: Value, options: Options) -> None:
    token = team.results.tokens.item(request, index).astype(I32)
    row = team.results.nodes.item(request, index).astype(I32) if team.operands.parents else index
    with sl.when(token >= 0):
        task, truncation = _scanned(RawLogits(team, request, row, options.vocab).started(), token, options)
        task.place = request, index
        write_extras(task, token, truncation)
    with sl.when(token < 0):
        _fill(team, request, index, sl.constant(-math.inf, F32))


def plan_emitted(plan: Plan) -> None:
    """If logprobs or kept sets are wanted, reads again the rows at which a verification emitted its tokens."""
    if (outputs := extra_outputs(plan)).named:
        launch_on_rows(plan, "score", _score_emitted, outputs)


def _score_given(team: Team, request: Value, index: Value, options: Options) -> None:
    raw = RawLogits(team, request, index, options.vocab).started()
    token, is_token = token_at(team.operands.scored.at(request), index, options.vocab)
    with sl.when(is_token):
        task, truncation = _scanned(raw, token, options)
        write_extras(task, token, truncation, is_bad=task.rows[0].non_finite | task.rules.bad)
    with sl.when(~is_token):
        _fill(team, request, index, sl.where(token < 0, 0, math.nan, F32))


def plan_top_logprobs(plan: Plan) -> None:
    launch_on_rows(plan, "top_logprobs", _score_given, extra_outputs(plan))
