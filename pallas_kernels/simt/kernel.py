"""The description of one launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pallas_kernels.simt.language import I32, I64, Value
from pallas_kernels.simt.machine import Machine, Space, current
from pallas_kernels.simt.memory import Array, ArraySpec, BlockArray

PORTABLE_CLUSTER = 8  # Blocks. CUDA allows this many on every card with clusters.
SPILL = "spill"  # The name of the scratch array that holds every block's spilled arrays.


class Allocation(NamedTuple):
    """An array that each block has for itself."""

    length: int
    dtype: np.dtype
    space: Space = "shared"

    @property
    def size(self) -> int:
        """In bytes, rounded up so that the next array can be read 16 bytes at a time."""
        return -(-self.length * self.dtype.itemsize // 16) * 16


def bytes_in(memory: Mapping[str, Allocation], space: Space = "shared") -> int:
    return sum(allocation.size for allocation in memory.values() if allocation.space == space)


@dataclasses.dataclass(frozen=True)
class Thread:
    """What a body is given: who it is, and its memory by name."""

    index: Value  # Within the block.
    rank: Value  # The block's, within the cluster.
    task: Value  # The cluster's, within the grid.
    arrays: Mapping[str, Array]
    shared: Mapping[str, BlockArray]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`body` run by `tasks` clusters of `cluster` blocks of `threads` threads.

    It counts on `occupancy` blocks, 1 or 2, sharing a multiprocessor and its registers.
    """

    name: str
    body: Callable[[Thread], None]
    inputs: Mapping[str, ArraySpec]
    outputs: Mapping[str, ArraySpec]
    memory: Mapping[str, Allocation]
    tasks: int
    cluster: int
    threads: int
    occupancy: int = 1

    @property
    def entry_point(self) -> str:
        return f"jsampler_{self.name}"

    def size(self, space: Space = "shared") -> int:
        """The bytes of one block's arrays in `space`."""
        return bytes_in(self.memory, space)

    @property
    def written(self) -> dict[str, ArraySpec]:
        """What a launch must allocate: the outputs, then the spilled arrays if there are any."""
        words = self.cluster * self.size("global") // 4
        return {**self.outputs, **({SPILL: ArraySpec((self.tasks, words), I32, scratch=True)} if words else {})}

    def execute(self, machine: Machine) -> None:
        token = current.set(machine)
        try:
            self.body(self._thread(machine))
        finally:
            current.reset(token)

    def _thread(self, machine: Machine) -> Thread:
        specs = {**self.inputs, **self.outputs}
        arrays = {name: Array(name, spec, Value(machine.address(name), I64)) for name, spec in specs.items()}
        for name, spec in specs.items():
            arrays[name].strides = [arrays[stride].item() for stride in spec.stride_names(name)]

        def block() -> Value:
            _, rank, task = (Value(raw, I32) for raw in machine.identity())
            return (task * self.cluster + rank).astype(I64).raw

        shared: dict[str, BlockArray] = {}
        for space in dict.fromkeys(allocation.space for allocation in self.memory.values()):
            base, offset = Value(machine.block_memory(space, block), I32 if space == "shared" else I64), 0
            for name, allocation in self.memory.items():
                if allocation.space == space:
                    shared[name] = BlockArray(space, base + offset, allocation.dtype)
                    offset += allocation.size
        index, rank, task = (Value(raw, I32) for raw in machine.identity())
        return Thread(index, rank, task, arrays, shared)


Planner = Callable[[Mapping[str, ArraySpec]], list[Kernel]]  # From plain arrays, by name, to launches on them.
