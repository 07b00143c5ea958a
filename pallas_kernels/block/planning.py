"""Fits a call's kernels to a card."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from pallas_kernels.block.card import Card
from pallas_kernels.block.layout import Layout, Stage, usable_multiprocessors
from pallas_kernels.block.team import Team
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation, Kernel, Thread, bytes_in
from pallas_kernels.simt.language import I64, Value
from pallas_kernels.simt.memory import Array, ArraySpec
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options

Memory = dict[str, Allocation]
Work = Callable[[Team, Value, Value, Options], None]  # Takes the request, and which of its teams this is.

_STRIDE = ArraySpec((), I64, by_value=True)

# The arrays that grow with the row or the bias, which leave shared memory in this sequence: least used first.
_SPILLABLE = (
    "raw_levels", "changes_first", "queue", "bias_amounts", "bias_ids", "bias_next", "noise_bounds", "bias_first",
    "seen", "row_levels",
)  # fmt: skip


def _spill(memory: Memory, card: Card) -> Memory:
    """Moves arrays to global memory until the rest fit."""
    memory = dict(memory)
    for name in _SPILLABLE:
        if name in memory and not card.fits(bytes_in(memory)):
            memory[name] = memory[name]._replace(space="global")
    return memory


def _inputs(arrays: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    inputs: dict[str, ArraySpec] = {}
    for name, spec in arrays.items():
        inputs |= {name: spec, **dict.fromkeys(spec.stride_names(name), _STRIDE)}
    return inputs


def _redirect_to_slot(operands: Operands[Array], request: Value, num_slots: int) -> None:
    """From here on, a table that is asked for the request's entry gives that of its slot, or the nearest."""
    assert operands.slots is not None
    slot = operands.slots.item(request)  # It is clamped at each use, so that the first prefetch does not wait for it.
    for entry, array in operands.items():
        if entry.picked_by == "slots":
            array.first_index = lambda: sl.clamped(slot, 0, num_slots - 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Collects the launches of one call. Each is given the operands, and the results of those before it."""

    operands: Operands[ArraySpec]
    options: Options
    card: Card
    kernels: list[Kernel] = dataclasses.field(default_factory=list)

    def for_tokens_alone(self) -> Plan:
        """The same list of kernels, for launches that report no logprobs and no kept set."""
        options = dataclasses.replace(self.options, num_logprobs=None, return_kept=False, max_kept=None)
        return dataclasses.replace(self, options=options)

    def _earlier_results(self, stage: Stage) -> dict[str, ArraySpec]:
        written = (output for kernel in self.kernels for output in kernel.outputs.items())
        return {name: spec for name, spec in written if stage is Stage.AFTER_SCAN or not spec.scratch}

    def launch(
        self,
        name: str,
        work: Work,
        outputs: Results[ArraySpec],
        layout: Layout,
        memory_for: Callable[[Layout], Memory],
        *,
        teams: int = 1,
        heavy: bool = False,
    ) -> None:
        """Adds a kernel in which `teams` teams do `work` for each request. A `heavy` one may need many registers."""
        blocks = self.operands.shape[0] * teams * layout.blocks
        outnumber_multiprocessors = blocks > usable_multiprocessors(self.card, layout.clustered)
        needs_two = outnumber_multiprocessors and layout.threads == 256 and not layout.resident
        if needs_two and not self.card.fits(bytes_in(memory_for(layout)), blocks=2):
            needs_two = False
            layout = layout if layout.clustered else dataclasses.replace(layout, threads=512)
        earlier = self._earlier_results(layout.stage)

        def body(thread: Thread) -> None:
            task, rank = thread.task, thread.rank
            if layout.stage is Stage.SCAN:  # These blocks form no cluster, so they work out their own ranks.
                task, rank = task // layout.blocks, task % layout.blocks
            request, index = task // teams, task % teams
            operands = self.operands.map(lambda entry, _: thread.arrays[entry.name])
            if operands.slots:
                _redirect_to_slot(operands, request, self.options.num_slots)
            results = Results(**{name: thread.arrays[name] for name in (*earlier, *outputs.named)})
            work(Team(dataclasses.replace(thread, rank=rank), layout, operands, results), request, index, self.options)

        kernel = Kernel(
            name,
            body,
            _inputs({**self.operands.named, **earlier}),
            outputs.named,
            _spill(memory_for(layout), self.card),
            tasks=blocks // layout.cluster,
            cluster=layout.cluster,
            threads=layout.threads,
            occupancy=2 if needs_two and not (heavy and layout.clustered) else 1,
        )
        self.kernels.append(kernel)
