"""Chooses the layout of a kernel on rows of logits, and whether its scan is a launch of its own."""

from __future__ import annotations

import dataclasses
import functools
import math

from pallas_kernels.block.layout import (
    Layout,
    Stage,
    choose_layout,
    has_room,
    in_one_turn,
    scan_layout,
)
from pallas_kernels.block.planning import Memory, Plan, Work
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.cap_table import CapTable
from pallas_kernels.load.probabilities import ListedProbabilities
from pallas_kernels.select import summary
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import F32, U32, U64
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results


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


def without_needless_prefetch(plan: Plan, layout: Layout) -> Layout:
    """With a block for every multiprocessor, float32 loads keep the memory busy, and a prefetch only slows them."""
    fills_card = plan.operands.shape[0] > plan.card.multiprocessors
    return dataclasses.replace(layout, ahead=0) if fills_card and plan.operands.logits.dtype == F32 else layout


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
    teams = 1 if is_sequential else rows
    heavy = _is_heavy(plan, is_sequential)
    scanned = ("row", "raw") if options.reports("raw") else ("row",)

    def memory(layout: Layout) -> Memory:
        tables = Adjustments.memory(layout, plan.operands) | ListedProbabilities.memory(plan.operands)
        moments = {"moments": Allocation(layout.tiles * layout.blocks, U64)} if options.return_entropy else {}
        return layout.row_memory(scanned) | tables | moments | CapTable.memory(plan, layout)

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
    if layout.blocks == teams == 1 and not (heavy or is_sequential):
        layout = without_needless_prefetch(plan, layout)
    if reads_draft and not heavy:
        layout = in_one_turn(plan.card, requests * teams, layout)
    hands_over = plan.operands.top_n_sigma is None and not options.return_entropy  # A summary lacks their sums.
    if scan_alone and hands_over and (first := scan_layout(plan.card, requests * teams, layout)):
        handover = ArraySpec((requests, rows, summary.size(layout, len(scanned))), U32, scratch=True)
        launch(f"{name}_scan", scan_alone, Results(summary=handover), first)
        layout = dataclasses.replace(layout, stage=Stage.AFTER_SCAN)
    launch(name, work, outputs, layout)
