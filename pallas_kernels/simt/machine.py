"""The operations that a back end gives a kernel's body."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol

import numpy as np

Raw = Any  # A value in the machine's own form. As a `where`, None means in every thread.

# Where an array of the block lives. One that does not fit shared memory is spilled to the block's part of a scratch
# array in global memory.
Space = Literal["shared", "global"]


class Machine(Protocol):
    """Memory moves as 32-bit words, and addresses and widths are in bytes."""

    def identity(self) -> tuple[Raw, Raw, Raw]:
        """The thread's index in its block, the block's in its cluster, and the cluster's in the grid."""

    def address(self, name: str) -> Raw:
        """An operand's, as an int64."""

    def block_memory(self, space: Space, block: Callable[[], Raw]) -> Raw:
        """Where the block's arrays start: an int32 in shared memory, or an int64. `block()` is its number."""

    def constant(self, number: np.generic) -> Raw: ...

    def apply(self, operation: str, result: np.dtype, source: np.dtype, operands: Sequence[Raw]) -> Raw:
        """Arithmetic, conversions and warp operations. `source` is the dtype of the first operand."""

    def multiply_int8(self, operands: Sequence[Raw]) -> list[Raw]: ...

    def variable(self, dtype: np.dtype) -> Any: ...

    def read(self, variable: Any) -> Raw: ...

    def write(self, variable: Any, raw: Raw) -> None: ...

    def branch(self, condition: Raw) -> contextlib.AbstractContextManager[None]: ...

    def repeat(self, condition: Callable[[], Raw]) -> Iterator[None]: ...

    def barrier(self, cluster: bool) -> None: ...

    def scheduling_barrier(self) -> None: ...

    def load_global(self, name: str, address: Raw, width: int, where: Raw, fill: int) -> list[Raw]: ...

    def store_global(self, name: str, address: Raw, width: int, words: list[Raw], where: Raw) -> None: ...

    def prefetch(self, name: str, address: Raw, size: Raw, where: Raw) -> None: ...

    def load_block(self, space: Space, address: Raw, width: int, peer: Raw, where: Raw) -> list[Raw]: ...

    def store_block(self, space: Space, address: Raw, words: list[Raw], where: Raw) -> None: ...

    def atomic(self, space: Space, operation: str, address: Raw, word: Raw, where: Raw) -> Raw: ...

    def increment(self, space: Space, address: Raw) -> None: ...

    def open_mailbox(self, counters: Sequence[Raw]) -> None: ...

    def send(self, address: Raw, value: Raw, counter: Raw, peer: Raw, where: Raw) -> None: ...

    def receive(self, counter: Raw, size: Raw, phase: Raw) -> None: ...


current: contextvars.ContextVar[Machine] = contextvars.ContextVar("the machine that is running a body")
