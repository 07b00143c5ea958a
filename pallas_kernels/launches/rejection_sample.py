"""`rejection_sample`, straight from logits. Launches pass each other a few words a row, never a softmax.

1. If the drafter's logits stand for Q, each of their rows is weighed.
2. Each row that may matter is verified, and leaves a verdict.
3. For the "block" method, the residual of each prefix that may be the last is summed and raced.
4. Each request turns its verdicts into tokens. A team that verified its rows in sequence does so in the same launch.
5. If logprobs or kept sets are wanted, the rows that emitted a token are read again.
"""

from __future__ import annotations

import math

from pallas_kernels.block import tuning
from pallas_kernels.block.card import Card
from pallas_kernels.block.layout import Layout, choose_layout, has_room, in_one_turn
from pallas_kernels.block.planning import Memory, Plan
from pallas_kernels.block.team import Team
from pallas_kernels.launches.draft_softmax import plan_draft_softmax
from pallas_kernels.launches.score import plan_emitted
from pallas_kernels.launches.verify import CHANCE, VERDICT_WORDS, scan_alone, verify, verify_in_sequence
from pallas_kernels.launches.verify_block import Block, race_residual
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.drafts import draft_token, is_stop, num_drafts
from pallas_kernels.load.probabilities import ListedProbabilities
from pallas_kernels.load.request import unless_padding
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, Value
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options, Status

MAX_DRAFTS = 31  # A warp decides a request, with a lane for each row.


def _write_round(team: Team, request: Value, options: Options, passed: Value, flags: Value, ending: Value) -> None:
    """Lane j holds the verdict of row j."""
    operands, results, lane, rows = team.operands, team.results, team.lane, team.operands.shape[1]
    drafts = num_drafts(operands, request)
    draft = draft_token(operands, request, lane, options.vocab)
    asked = operands.num_drafts.item(request)
    status = sl.where(asked != drafts.astype(asked.dtype), int(Status.BAD_PARAMS), 0, I32)

    # Only the rows up to `deciding` have a say in the output, and so in the status.
    if options.method == "block" and rows > 1:
        accepted, last = Block(team, request, options).outcome(ending.view(I32))
        deciding = sl.maximum(accepted, drafts - 1)
    else:
        accepted = deciding = sl.trailing_zeros(sl.ballot((passed == 0) | (lane >= drafts)))
        last = sl.shuffle(ending.view(I32), accepted)

    token = sl.where(lane < accepted, draft, sl.where(lane == accepted, last, -1))
    if operands.stop_ids:
        first_stop = sl.trailing_zeros(sl.ballot(is_stop(operands, request, token)))
        accepted, deciding = sl.minimum(accepted, first_stop), sl.minimum(deciding, first_stop)
        token = sl.where(lane <= first_stop, token, -1)
    status = status | sl.warp_reduce("or", sl.where(lane <= deciding, flags, 0)).view(I32)
    results.tokens.at(request).store(lane, token, where=team.thread < rows)
    results.num_tokens.at(request).store(0, accepted + 1, where=team.leader)
    results.status.at(request).store(0, unless_padding(operands, request, status), where=team.leader)


def _decide(team: Team, request: Value, _: Value, options: Options) -> None:
    verdict = team.results.verdicts.at(request, sl.minimum(team.lane, team.operands.shape[1] - 1))
    _write_round(team, request, options, *verdict.load_run(CHANCE, 4)[:3])


def _verify_and_decide(team: Team, request: Value, _: Value, options: Options) -> None:
    verdict = verify_in_sequence(team, request, options)
    with sl.when(team.rank == 0):
        _write_round(team, request, options, *verdict)


def _plan_residuals(plan: Plan) -> None:
    """About one of a request's teams has work to do."""
    requests, rows, width = plan.operands.shape
    heavy = not has_room(plan.card, requests * (rows - 1))
    layout = choose_layout(plan.card, requests, width, plan.options.vocab, heavy=heavy)
    layout = in_one_turn(plan.card, requests * (rows - 1), layout)

    def memory(layout: Layout) -> Memory:
        tables = Adjustments.memory(layout, plan.operands) | ListedProbabilities.memory(plan.operands)
        return layout.row_memory(selects=False) | tables

    outputs = Results(residuals=ArraySpec((requests, rows - 1, 2), F32))
    plan.launch("race_residual", race_residual, outputs, layout, memory, teams=rows - 1, heavy=heavy)


def _round_outputs(plan: Plan) -> Results[ArraySpec]:
    (requests, rows, _), index_dtype = plan.operands.shape, plan.options.index_dtype
    return Results(
        tokens=ArraySpec((requests, rows), index_dtype),
        num_tokens=ArraySpec((requests,), index_dtype),
        status=ArraySpec((requests,), I32),
    )


def _sequence_pays(shape: tuple[int, ...], card: Card) -> bool:
    """Whether skipping the rows after a rejection saves more than verifying them side by side does."""
    requests, rows, _ = shape
    can_fill_card = card.largest_cluster > 1 or 2 * requests > card.multiprocessors
    return rows > 1 and can_fill_card and math.prod(shape) >= tuning.SEQUENTIAL_FROM * card.multiprocessors


def plan_rejection(plan: Plan) -> None:
    shape, by_block = plan.operands.shape, plan.options.method == "block"
    plain = plan.for_tokens_alone()
    if plan.operands.draft_logits:
        plan_draft_softmax(plain)
    if not by_block and _sequence_pays(shape, plan.card):
        launch_on_rows(plain, "verify_sequential", _verify_and_decide, _round_outputs(plan), is_sequential=True)
    else:
        verdicts = Results(verdicts=ArraySpec((*shape[:2], VERDICT_WORDS), U32))
        launch_on_rows(plain, "verify", verify, verdicts, scan_alone=scan_alone, reads_draft=True)
        if by_block and shape[1] > 1:
            _plan_residuals(plain)
        plain.launch("decide", _decide, _round_outputs(plan), Layout(1, 1, 1, 128), lambda _: {})
    plan_emitted(plan)
