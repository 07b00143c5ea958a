"""The kernels that callers launch. Each file has the work of one, and a function that adds it to a `Plan`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pallas_kernels.block.card import Card
from pallas_kernels.block.planning import Plan
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Operands, require_all_read
from pallas_kernels.spec.options import Options


def plan(planner: Callable[[Plan], None], operands: Operands[ArraySpec], options: Options, card: Card) -> list[Kernel]:
    """The launches that `planner` adds. Building the last raises if none of them has read an operand."""
    planned, unread = Plan(operands, options, card), set(operands.named)
    planner(planned)

    def watched(kernel: Kernel) -> Kernel:
        def body(thread: Thread) -> None:
            kernel.body(thread)
            unread.difference_update(name for name, array in thread.arrays.items() if array.used)
            if kernel is planned.kernels[-1]:
                require_all_read(f"the kernels of {planner.__name__}", unread)

        return dataclasses.replace(kernel, body=body)

    return [watched(kernel) for kernel in planned.kernels]
