"""Verification of drafts straight from logits. Launches pass each other a few words a row, never a softmax.

1. Each row that may matter is judged, and leaves a record.
2. For the "block" method, each prefix's residual is summed.
3. Each request turns its records into tokens. With "block", that takes its coins and its recovery.
4. If logprobs or kept sets are wanted, the rows that emitted a token are read again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

from pallas_kernels.adjustments import Adjustments
from pallas_kernels.block_method import Block, sum_residual
from pallas_kernels.judging import CHANCE, RECORD, draft_token, judge_one, num_drafts, walk
from pallas_kernels.layout import Layout, choose_layout
from pallas_kernels.logits import RawLogits
from pallas_kernels.options import Options, Status
from pallas_kernels.request import exists
from pallas_kernels.sampling import Operands, RowTask, optional_outputs, row_kernel
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.language import F32, I32, U32, Value, Var
from pallas_kernels.simt.memory import Operand
from pallas_kernels.team import Team
from pallas_kernels.truncation import Truncation

MAX_DRAFTS = 31  # A warp decides a request, with a lane for each row.

# From this many logits on, skipping the rows after a rejection saves more than judging them side by side does.
WALK_FROM = 5 * 2**20


def _decide(team: Team, request: Value, options: Options) -> None:
    arrays, lane, slots = team.arrays, team.lane, team.arrays["logits"].shape[1]
    verdict, flags, ending, _ = arrays["records"].at(request, sl.minimum(lane, slots - 1)).load_run(CHANCE, 4)
    drafts, draft = num_drafts(arrays, request), draft_token(arrays, request, lane, options.vocab)
    asked = arrays["num_drafts"].item(request)
    status = sl.where(asked != drafts.astype(asked.dtype), int(Status.BAD_PARAMS), 0, I32)
    if options.method == "block":
        block = Block(team, request, options)
        accepted = block.accepted()
        last, deciding = Var(sl.shuffle(ending.view(I32), accepted)), sl.maximum(accepted, drafts - 1)
        if slots > 1:
            with sl.when(accepted < drafts):
                block.recover(accepted, last)
    else:
        accepted = deciding = sl.trailing_zeros(sl.ballot((verdict == 0) | (lane >= drafts)))
        last = Var(sl.shuffle(ending.view(I32), accepted))
    status = status | sl.warp_reduce("or", sl.where(lane <= deciding, flags, 0)).view(I32)
    token = sl.where(lane < accepted, draft, sl.where(lane == accepted, last, -1))
    arrays["tokens"].at(request).store(lane, token, where=(team.rank == 0) & (team.thread < slots))
    arrays["num_tokens"].at(request).store(0, accepted + 1, where=team.leader)
    arrays["status"].at(request).store(0, status, where=team.leader)


def _score(team: Team, request: Value, slot: Value, options: Options) -> None:
    arrays, token = team.arrays, team.arrays["tokens"].item(request, slot).astype(I32)
    with sl.when(token >= 0):
        raw = RawLogits(team, request, slot, options.vocab).started()
        task, truncation = RowTask(raw, request, slot, options, exact=options.return_kept), None
        task.scan()
        if task.exact:
            truncation = Truncation(task.row, task.rules)
            truncation.settle()
            if options.return_kept:
                task.write_rows(truncation)
        if task.mode:
            task.write_logprobs(token, truncation)
    with sl.when((token < 0) & (team.rank == 0)):
        for name, fill in (("logprob_ids", -1), ("logprob_values", -math.inf), ("ranks", 0), ("kept", 0)):
            if name in arrays:
                for i in sl.loop(team.thread, math.prod(arrays[name].shape[2:]), team.layout.threads):
                    arrays[name].at(request, slot).store(i, sl.constant(fill, arrays[name].operand.dtype))


def _decision_kernel(operands: Operands, options: Options) -> Kernel:
    requests, slots, width = operands["logits"].shape
    layout = choose_layout(requests, width, options.vocab, heavy=True)
    if options.method != "block":
        layout = Layout(1, 1, 1, 128)  # It only reads records.
    outputs = {
        "tokens": Operand((requests, slots), options.index_dtype),
        "num_tokens": Operand((requests,), options.index_dtype),
        "status": Operand((requests,), I32),
    }

    def body(thread: Thread) -> None:
        with sl.when(exists(thread.arrays, thread.task)):
            _decide(Team(thread, layout), thread.task, options)

    memory = {**layout.row_memory(selects=False), **Adjustments.memory(layout, operands)}
    return Kernel("decide", body, operands, outputs, memory, requests, layout.cluster, layout.threads)


def plan_rejection(operands: Operands, options: Options) -> list[Kernel]:
    """`rejection_sample`."""
    rows, plain = operands["logits"].shape[:2], dataclasses.replace(options, num_logprobs=None, return_kept=False)
    kernels: list[Kernel] = []

    def known() -> Operands:
        return {**operands, **{name: out for kernel in kernels for name, out in kernel.outputs.items()}}

    def add(
        name: str, work: Callable[..., None], outputs: Operands, options: Options, teams: int | None = None
    ) -> None:
        kernels.append(row_kernel(name, functools.partial(work, options=options), known(), outputs, options, teams))

    records = {"records": Operand((*rows, RECORD), U32)}
    if options.method != "block" and rows[1] > 1 and math.prod(operands["logits"].shape) >= WALK_FROM:
        add("walk", walk, records, plain, teams=1)
    else:
        add("judge", judge_one, records, plain)
    if options.method == "block":
        add("sum_residual", sum_residual, {"rests": Operand(rows, F32)}, plain)
    kernels.append(_decision_kernel(known(), plain))
    if outputs := optional_outputs(operands, options):
        add("score", _score, outputs, options)
    return kernels
