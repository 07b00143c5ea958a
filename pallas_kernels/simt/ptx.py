"""The operations that both compilers are given as inline PTX, so that they build the same instructions."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence

import numpy as np

from pallas_kernels.simt.kernel import SPILL, Kernel
from pallas_kernels.simt.language import F32, I32, I64, U32
from pallas_kernels.simt.machine import Raw, Space

# A compiler would round, fold or slow these if it chose the instructions.
_FLOAT32 = {
    "div": "div.rn.f32 $0, $1, $2;",
    "sqrt": "sqrt.rn.f32 $0, $1;",
    "min": "min.f32 $0, $1, $2;",
    "max": "max.f32 $0, $1, $2;",
    "max_nan": "max.NaN.f32 $0, $1, $2;",
    "fma": "fma.rn.f32 $0, $1, $2, $3;",
    "unfused_mul": "mul.rn.f32 $0, $1, $2;",
    "exp2": "ex2.approx.ftz.f32 $0, $1;",
    "log2": "lg2.approx.ftz.f32 $0, $1;",
    # What `ptxas` makes of `rcp.rn`, less its branch for subnormal numbers, infinities and zero.
    "reciprocal": "{ .reg .f32 rough, excess; rcp.approx.ftz.f32 rough, $1;"
    " fma.rn.f32 excess, rough, $1, 0fBF800000; neg.f32 excess, excess; fma.rn.f32 $0, rough, excess, rough; }",
    "flush": "add.rn.ftz.f32 $0, $1, 0f00000000;",
    "pack_bfloat16": "cvt.rn.bf16x2.f32 $0, $2, $1;",
    "pack_float16": "cvt.rn.f16x2.f32 $0, $2, $1;",
    "round": "cvt.rni.u64.f32 $0, $1;",
}
VOLATILE = {
    "opaque": "mov.b32 $0, $1;",
    "shuffle": "shfl.sync.idx.b32 $0, $1, $2, 31, -1;",
    "shuffle_xor": "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
    "ballot": "vote.sync.ballot.b32 $0, $1, -1;",
    "warp_add": "redux.sync.add.u32 $0, $1, -1;",
    "warp_max": "redux.sync.max.u32 $0, $1, -1;",
    "warp_or": "redux.sync.or.b32 $0, $1, -1;",
}
# The default fences of a cluster wait for global memory too, which takes about 0.5 us. These need PTX 8.6.
_RELEASE = "fence.release.sync_restrict::shared::cta.cluster;"
_ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster;"
_CLUSTER_BARRIER = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


class PtxEmitter(abc.ABC):
    """Most of a `Machine`. A subclass adds values, variables, control flow and the way to write inline PTX.

    Attributes:
      thread, task: the thread's index in its block, and the cluster's in the grid.
      barrier_id: the hardware barrier that the block uses.
    """

    thread: Raw
    task: Raw
    barrier_id: Raw

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @abc.abstractmethod
    def asm(self, text: str, results: Sequence[np.dtype], operands: Sequence[Raw], volatile: bool = True) -> list[Raw]:
        """`$n` is a result, or after those an operand.

        A `volatile` instruction keeps its place among the others, and must not be copied into branches, where the
        lanes of a warp would run it apart.
        """

    @abc.abstractmethod
    def native(self, operation: str, result: np.dtype, source: np.dtype, operands: Sequence[Raw]) -> Raw:
        """`apply`, for the operations that the compiler may optimise."""

    @abc.abstractmethod
    def constant(self, number: np.generic) -> Raw: ...

    @abc.abstractmethod
    def address(self, name: str) -> Raw: ...

    @abc.abstractmethod
    def shared_base(self) -> Raw: ...

    def integer(self, number: int) -> Raw:
        return self.constant(np.int32(number))

    def identity(self) -> tuple[Raw, Raw, Raw]:
        rank = self.integer(0)
        if self.kernel.cluster > 1:
            (rank,) = self.asm("mov.u32 $0, %cluster_ctarank;", [I32], [], volatile=False)
        return self.thread, rank, self.task

    def block_memory(self, space: Space, block: Callable[[], Raw]) -> Raw:
        if space == "shared":
            return self.shared_base()
        offset = self.native("mul", I64, I64, [block(), self.constant(np.int64(self.kernel.size(space)))])
        return self.native("add", I64, I64, [self.address(SPILL), offset])

    def apply(self, operation: str, result: np.dtype, source: np.dtype, operands: Sequence[Raw]) -> Raw:
        if source == F32 and operation in _FLOAT32:
            return self.asm(_FLOAT32[operation], [result], operands, volatile=False)[0]
        if operation in VOLATILE:
            return self.asm(VOLATILE[operation], [result], operands)[0]
        if operation == "sync_count":
            text = f"bar.red.popc.u32 $0, $1, {self.kernel.threads}, $2;"
            return self.asm(text, [I32], [self.barrier_id, *operands])[0]
        return self.native(operation, result, source, operands)

    def multiply_int8(self, operands: Sequence[Raw]) -> list[Raw]:
        matrices = ", ".join(_registers(*part) for part in ((0, 4), (4, 4), (8, 2), (10, 4)))
        return self.asm(f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {matrices};", [I32] * 4, operands)

    def barrier(self, cluster: bool) -> None:
        if cluster and self.kernel.cluster > 1:
            self.asm(_RELEASE + _CLUSTER_BARRIER, [], [])
        else:
            self.asm(f"bar.sync $0, {self.kernel.threads};", [], [self.barrier_id])

    def scheduling_barrier(self) -> None:
        # An event for the profiler, with an empty mask. It does nothing, but `ptxas` moves no code across one.
        self.asm("pmevent.mask 0;", [], [])

    def _guarded(self, text: str, outputs: int, operands: list[Raw], where: Raw, fill: int = 0) -> list[Raw]:
        """Emits one instruction, predicated on `where`. If it is skipped, it leaves `fill` in its output words."""
        if where is not None:
            presets = "".join(f"mov.b32 ${i}, {fill}; " for i in range(outputs))
            text, operands = f"{presets}@${outputs + len(operands)} {text}", [*operands, where]
        return self.asm(text, [U32] * outputs, operands)

    def _load(self, space: str, address: Raw, width: int, where: Raw, fill: int) -> list[Raw]:
        count = -(-width // 4)
        text = f"ld.{space}.{_ACCESS[width]} {_registers(0, count)}, [${count}];"
        return self._guarded(text, count, [address], where, fill)

    def _store(self, space: str, address: Raw, width: int, words: list[Raw], where: Raw) -> None:
        text = f"st.{space}.{_ACCESS[width]} [$0], {_registers(1, len(words))};"
        self._guarded(text, 0, [address, *words], where)

    def _in_peer(self, address: Raw, peer: Raw) -> Raw:
        return self.asm("mapa.shared::cluster.u32 $0, $1, $2;", [I32], [address, peer], volatile=False)[0]

    def load_global(self, name: str, address: Raw, width: int, where: Raw, fill: int) -> list[Raw]:
        spec = {**self.kernel.outputs, **self.kernel.inputs}[name]
        space = "global" if spec.in_place else "global.nc" + ".L1::no_allocate.L2::128B" * spec.streamed
        return self._load(space, address, width, where, fill)

    def store_global(self, name: str, address: Raw, width: int, words: list[Raw], where: Raw) -> None:
        # Wide stores are whole rows, which should not push the logits out of the cache.
        self._store("global.cs" if width == 16 else "global", address, width, words, where)

    def prefetch(self, name: str, address: Raw, size: Raw, where: Raw) -> None:
        self._guarded("cp.async.bulk.prefetch.L2.global [$0], $1;", 0, [address, size], where)

    def load_block(self, space: Space, address: Raw, width: int, peer: Raw, where: Raw) -> list[Raw]:
        if peer is None or self.kernel.cluster == 1:
            return self._load(space, address, width, where, 0)
        return self._load("shared::cluster", self._in_peer(address, peer), width, where, 0)

    def store_block(self, space: Space, address: Raw, words: list[Raw], where: Raw) -> None:
        self._store(space, address, 4 * len(words), words, where)

    def atomic(self, space: Space, operation: str, address: Raw, word: Raw, where: Raw) -> Raw:
        kind = "u32" if operation in ("add", "max") else "b32"
        return self._guarded(f"atom.{space}.{operation}.{kind} $0, [$1], $2;", 1, [address, word], where)[0]

    def increment(self, space: Space, address: Raw) -> None:
        self.asm(f"red.{space}.add.u32 [$0], 1;", [], [address])

    def _is_first_thread(self) -> Raw:
        return self.native("eq", np.dtype(bool), I32, [self.thread, self.integer(0)])

    def open_mailbox(self, counters: Sequence[Raw]) -> None:
        for counter in counters:
            self._guarded("mbarrier.init.shared.b64 [$0], 1;", 0, [counter], self._is_first_thread())
        self.asm("fence.mbarrier_init.release.cluster;" + _CLUSTER_BARRIER, [], [])

    def send(self, address: Raw, value: Raw, counter: Raw, peer: Raw, where: Raw) -> None:
        text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [$0], $1, [$2];"
        self._guarded(text, 0, [self._in_peer(address, peer), value, self._in_peer(counter, peer)], where)

    def receive(self, counter: Raw, size: Raw, phase: Raw) -> None:
        self._guarded("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", 0, [counter, size], self._is_first_thread())
        self.barrier(False)
        test = "mbarrier.try_wait.parity.relaxed.cluster.shared.b64 done, [$0], $1;"
        self.asm(f"{{ .reg .pred done; again: {test} @!done bra again; }} {_ACQUIRE}", [], [counter, phase])
