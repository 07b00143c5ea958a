"""Leaves, for each row of the drafter's logits, the four words with which `DraftSoftmax` turns a logit into Q."""

from __future__ import annotations

import functools
import math

from pallas_kernels.block.layout import Layout, choose_layout
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.team import Team
from pallas_kernels.load.drafts import num_drafts
from pallas_kernels.load.source import StoredLogits, stored_row
from pallas_kernels.select.queue import Queue
from pallas_kernels.select.row import Row
from pallas_kernels.select.scan import scan
from pallas_kernels.select.weights import Softmax, as_weight
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import GREEDY_BELOW, Options


def _weigh(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    operands, words = team.operands, [Var(0, F32) for _ in range(4)]
    assert operands.draft_logits is not None and operands.draft_temperature is not None
    with sl.when(draft_index < num_drafts(operands, request)):
        logits = StoredLogits(team, stored_row(operands, operands.draft_logits, request, draft_index), options.vocab)
        logits.prefetch_first_tiles()
        temperature = operands.draft_temperature.item(request)
        is_warm = temperature >= GREEDY_BELOW
        scale = 1 / sl.where(is_warm, temperature, 1)
        row = Row(Queue(team), logits, Softmax(scale), weighs=sl.constant(True, BOOL))
        scan([row])
        inverse_mass = sl.where(is_warm & (sl.absolute(row.top) < math.inf), 1 / as_weight(row.total), 0)
        sl.assign(words, [row.top, scale, inverse_mass, row.non_finite.astype(F32)])
    team.results.draft_softmax.at(request, draft_index).store_run(0, words, where=team.leader)


def plan_draft_softmax(plan: Plan) -> None:
    requests, rows, width = plan.operands.shape
    outputs = Results(draft_softmax=ArraySpec((requests, rows - 1, 4), F32))
    layout = choose_layout(plan.card, requests * (rows - 1), width, plan.options.vocab)
    memory = functools.partial(Layout.row_memory, selects=False)
    plan.launch("draft_softmax", _weigh, outputs, layout, memory, teams=rows - 1)
