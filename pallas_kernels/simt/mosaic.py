"""The GPU back end: emits a body as Mosaic GPU code inside a Pallas kernel."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, memref, scf

from pallas_kernels import compat
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.language import BOOL, F32, F64, I32, I64, U32, Value

_WARPGROUP = 128
_HALF_BARRIERS = 8  # The first of two named barriers, clear of those that Mosaic uses.

# Operations with one MLIR counterpart, for (float, signed, unsigned or bool) operands.
_BY_KIND: dict[str, tuple[Any, Any, Any]] = {
    "add": (arith.addf, arith.addi, arith.addi),
    "sub": (arith.subf, arith.subi, arith.subi),
    "mul": (arith.mulf, arith.muli, arith.muli),
    "div": (arith.divf, None, None),
    "min": (arith.minnumf, arith.minsi, arith.minui),
    "max": (arith.maxnumf, arith.maxsi, arith.maxui),
    "shr": (None, arith.shrsi, arith.shrui),
}
_FOR_ANY_KIND = {
    "and": arith.andi, "or": arith.ori, "xor": arith.xori, "shl": arith.shli, "select": arith.select,
    "quotient": arith.divui, "remainder": arith.remui, "popcount": math.ctpop, "clz": math.ctlz,
    "log": math.log, "log1p": math.log1p, "floor": math.floor, "abs": math.absf,
}  # fmt: skip
_COMPARISONS = {
    "lt": ("OLT", "slt", "ult"), "le": ("OLE", "sle", "ule"), "eq": ("OEQ", "eq", "eq"), "ne": ("UNE", "ne", "ne"),
}  # fmt: skip

# Written out because LLVM would round, fold or slow these otherwise.
_FLOAT32_PTX = {
    "div": "div.rn.f32 $0, $1, $2;",
    "min": "min.f32 $0, $1, $2;",
    "max": "max.f32 $0, $1, $2;",
    "max_nan": "max.NaN.f32 $0, $1, $2;",
    "fma": "fma.rn.f32 $0, $1, $2, $3;",
    "exp2": "ex2.approx.ftz.f32 $0, $1;",
    "log2": "lg2.approx.ftz.f32 $0, $1;",
    "flush": "add.rn.ftz.f32 $0, $1, 0f00000000;",
    "round": "cvt.rni.u64.f32 $0, $1;",
}
_ORDERED_PTX = {
    "opaque": "mov.b32 $0, $1;",
    "shuffle": "shfl.sync.idx.b32 $0, $1, $2, 31, -1;",
    "shuffle_xor": "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
    "ballot": "vote.sync.ballot.b32 $0, $1, -1;",
    "warp_add": "redux.sync.add.u32 $0, $1, -1;",
    "warp_max": "redux.sync.max.u32 $0, $1, -1;",
    "warp_or": "redux.sync.or.b32 $0, $1, -1;",
}
# The default fences of a cluster wait for global memory too, which takes about 0.5 us.
_RELEASE = "fence.release.sync_restrict::shared::cta.cluster;"
_ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster;"
_CLUSTER_BARRIER = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


class _Emitter:
    def __init__(self, kernel: Kernel, task: Any, refs: Mapping[str, Any], scratch: Any) -> None:
        self._kernel, self._task, self._refs, self._scratch = kernel, task, refs, scratch
        integer = ir.IntegerType.get_signless
        self._types = {np.dtype(f"{kind}{size}"): integer(8 * size) for kind in "iu" for size in (4, 8)}
        self._types.update({BOOL: integer(1), F32: ir.F32Type.get(), F64: ir.F64Type.get()})
        self._letters = {self._types[dtype]: c for dtype, c in zip((BOOL, I32, I64, F32, F64), "brlfd", strict=True)}
        self._one = arith.constant(self._types[I32], 1)
        self._entry = ir.InsertionPoint(arith.constant(self._types[I32], 0).owner)
        self._constants: dict[tuple[np.dtype, bytes], Any] = {}
        self._sites = itertools.count()
        self._thread, self._half, self._barrier = mgpu.utils.thread_idx(), self._int(0), self._int(0)
        if kernel.paired:
            half = arith.divui(self._thread, self._int(kernel.threads))
            # The shuffle shows the assembler that a warp is in one half.
            (self._half,) = self._asm(_ORDERED_PTX["shuffle"], [I32], [half, self._int(0)])
            self._thread = arith.remui(self._thread, self._int(kernel.threads))
            self._task = arith.addi(arith.muli(task, self._int(2)), self._half)
            self._barrier = arith.addi(self._half, self._int(_HALF_BARRIERS))

    def _int(self, number: int) -> Any:
        return self.constant(np.int32(number))

    def _distinguish(self, op: Any) -> None:
        """Keeps MLIR from merging the block of `op` with one that looks alike.

        Merging leaves variables in memory and can give a loop two entries, after which a warp does not reconverge.
        """
        op.attributes["site"] = ir.IntegerAttr.get(self._types[I32], next(self._sites))

    def run(self) -> None:
        if not self._kernel.paired:
            return self._kernel.execute(self)
        with self.branch(arith.cmpi(arith.CmpIPredicate.slt, self._task, self._int(self._kernel.tasks))):
            self._kernel.execute(self)

    def _asm(self, text: str, results: Sequence[np.dtype], operands: Sequence[Any], ordered: bool = True) -> list[Any]:
        types = [self._types[dtype] for dtype in results]
        constraints = [f"=&{self._letters[t]}" for t in types] + [self._letters[x.type] for x in operands]
        packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
        op = llvm.InlineAsmOp(
            packed, operands, text, ",".join(constraints), has_side_effects=ordered, convergent=ordered
        )
        if ordered:
            self._distinguish(op)
        return (
            [llvm.extractvalue(t, op.result, [i]) for i, t in enumerate(types)] if len(types) > 1 else list(op.results)
        )

    def identity(self) -> tuple[Any, Any, Any]:
        rank = self._int(0)
        if self._kernel.cluster > 1:
            (rank,) = self._asm("mov.u32 $0, %cluster_ctarank;", [I32], [], ordered=False)
        return self._thread, rank, self._task

    def address(self, name: str) -> Any:
        ref, wide = self._refs[name], self._types[I64]
        size = {**self._kernel.inputs, **self._kernel.outputs}[name].dtype.itemsize
        base = arith.index_cast(wide, memref.extract_aligned_pointer_as_index(ref))
        offset = arith.muli(
            arith.index_cast(wide, memref.extract_strided_metadata(ref)[1]), self.constant(np.int64(size))
        )
        # Mosaic promises LLVM that operands are 256-byte aligned. Views and by-value operands are not.
        return arith.addi(self._asm("mov.b64 $0, $1;", [I64], [base], ordered=False)[0], offset)

    def shared_base(self) -> Any:
        base = llvm.ptrtoint(self._types[I32], mgpu.utils.memref_ptr(self._scratch))
        return arith.addi(base, arith.muli(self._half, self._int(self._kernel.shared_offsets()[1])))

    def constant(self, number: np.generic) -> Any:
        key = (number.dtype, number.tobytes())
        if key not in self._constants:
            signed = number.view(f"i{number.itemsize}") if number.dtype.kind in "ub" else number
            self._constants[key] = arith.constant(self._types[number.dtype], signed.item(), ip=self._entry)
        return self._constants[key]

    def apply(self, name: str, dtype: np.dtype, operands: Sequence[Value]) -> Any:
        source, raws = operands[0].dtype, [operand.raw for operand in operands]
        kind = {"f": 0, "i": 1}.get(source.kind, 2)
        if source == F32 and name in _FLOAT32_PTX:
            return self._asm(_FLOAT32_PTX[name], [dtype], raws, ordered=False)[0]
        if name in _BY_KIND:
            return _BY_KIND[name][kind](*raws)
        if name in _FOR_ANY_KIND:
            return _FOR_ANY_KIND[name](*raws)
        if name in _COMPARISONS:
            compare, predicates = (arith.cmpi, arith.CmpIPredicate) if kind else (arith.cmpf, arith.CmpFPredicate)
            return compare(getattr(predicates, _COMPARISONS[name][kind]), *raws)
        if name in _ORDERED_PTX:
            return self._asm(_ORDERED_PTX[name], [dtype], raws)[0]
        if name == "sync_count":
            return self._asm(f"bar.red.popc.u32 $0, $1, {self._kernel.threads}, $2;", [I32], [self._barrier, *raws])[0]
        if name == "from_half":
            half = arith.bitcast(ir.F16Type.get(), arith.trunci(ir.IntegerType.get_signless(16), raws[0]))
            return arith.extf(self._types[F32], half)
        if self._types[dtype] == self._types[source]:
            return raws[0]
        return (arith.bitcast if name == "bitcast" else _conversion(source, dtype))(self._types[dtype], raws[0])

    def variable(self, dtype: np.dtype) -> tuple[Any, Any]:
        return llvm.alloca(llvm.PointerType.get(), self._one, self._types[dtype], ip=self._entry), self._types[dtype]

    def read(self, cell: tuple[Any, Any]) -> Any:
        return llvm.load(cell[1], cell[0])

    def write(self, cell: tuple[Any, Any], raw: Any) -> None:
        self._distinguish(llvm.StoreOp(raw, cell[0]))

    @contextlib.contextmanager
    def branch(self, condition: Any) -> Iterator[None]:
        with ir.InsertionPoint(scf.IfOp(condition).then_block):
            yield
            scf.yield_([])

    def repeat(self, condition: Callable[[], Any]) -> Iterator[None]:
        op = scf.WhileOp([], [])
        with ir.InsertionPoint(op.before.blocks.append()):
            scf.condition(condition(), [])
        with ir.InsertionPoint(op.after.blocks.append()):
            yield
            scf.yield_([])

    def barrier(self, cluster: bool) -> None:
        if cluster and self._kernel.cluster > 1:
            self._asm(_RELEASE + _CLUSTER_BARRIER, [], [])
        else:
            self._asm(f"bar.sync $0, {self._kernel.threads};", [], [self._barrier])

    def _first_thread(self) -> Any:
        return arith.cmpi(arith.CmpIPredicate.eq, self._thread, self._int(0))

    def open_mailbox(self, counters: Sequence[Any]) -> None:
        for counter in counters:
            self._guarded("mbarrier.init.shared.b64 [$0], 1;", 0, [counter], self._first_thread())
        self._asm("fence.mbarrier_init.release.cluster;" + _CLUSTER_BARRIER, [], [])

    def send(self, address: Any, value: Any, counter: Any, peer: Any, where: Any) -> None:
        text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [$0], $1, [$2];"
        self._guarded(text, 0, [self._locate(address, peer)[1], value, self._locate(counter, peer)[1]], where)

    def receive(self, counter: Any, size: Any, phase: Any) -> None:
        self._guarded("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", 0, [counter, size], self._first_thread())
        self.barrier(False)
        test = "mbarrier.try_wait.parity.relaxed.cluster.shared.b64 done, [$0], $1;"
        self._asm(f"{{ .reg .pred done; again: {test} @!done bra again; }} {_ACQUIRE}", [], [counter, phase])

    def _guarded(self, text: str, outputs: int, operands: list[Any], where: Any, fill: int = 0) -> list[Any]:
        """Emits one instruction, predicated on `where`; skipped, it leaves `fill` in its output words."""
        if where is not None:
            presets = "".join(f"mov.b32 ${i}, {fill}; " for i in range(outputs))
            text, operands = f"{presets}@${outputs + len(operands)} {text}", [*operands, where]
        return self._asm(text, [U32] * outputs, operands)

    def _load(self, space: str, address: Any, width: int, where: Any, fill: int) -> list[Any]:
        count = -(-width // 4)
        text = f"ld.{space}.{_ACCESS[width]} {_registers(0, count)}, [${count}];"
        return self._guarded(text, count, [address], where, fill)

    def _store(self, space: str, address: Any, words: list[Any], where: Any) -> None:
        text = f"st.{space}.{_ACCESS[4 * len(words)]} [$0], {_registers(1, len(words))};"
        self._guarded(text, 0, [address, *words], where)

    def _locate(self, address: Any, peer: Any) -> tuple[str, Any]:
        if peer is None or self._kernel.cluster == 1:
            return "shared", address
        return "shared::cluster", self._asm("mapa.shared::cluster.u32 $0, $1, $2;", [I32], [address, peer], False)[0]

    def load_global(self, name: str, address: Any, width: int, where: Any, fill: int) -> list[Any]:
        return self._load("global.nc", address, width, where, fill)

    def store_global(self, name: str, address: Any, words: list[Any], where: Any) -> None:
        # Wide stores are whole rows, which should not push the logits out of the cache.
        self._store("global.cs" if len(words) == 4 else "global", address, words, where)

    def prefetch(self, name: str, address: Any, size: Any, where: Any) -> None:
        self._guarded("cp.async.bulk.prefetch.L2.global [$0], $1;", 0, [address, size], where)

    def load_shared(self, address: Any, width: int, peer: Any, where: Any) -> list[Any]:
        return self._load(*self._locate(address, peer), width, where, 0)

    def store_shared(self, address: Any, words: list[Any], where: Any) -> None:
        self._store("shared", address, words, where)

    def atomic(self, operation: str, address: Any, word: Any, where: Any) -> Any:
        kind = "u32" if operation == "add" else "b32"
        return self._guarded(f"atom.shared.{operation}.{kind} $0, [$1], $2;", 1, [address, word], where)[0]

    def increment(self, address: Any) -> None:
        self._asm("red.shared.add.u32 [$0], 1;", [], [address])


def _conversion(source: np.dtype, target: np.dtype) -> Any:
    wider, signed = source == BOOL or target.itemsize > source.itemsize, source.kind == "i"
    if source.kind == "f":
        return {"f": arith.extf if wider else arith.truncf, "i": arith.fptosi, "u": arith.fptoui}[target.kind]
    if target.kind == "f":
        return arith.sitofp if signed else arith.uitofp
    return (arith.extsi if signed else arith.extui) if wider else arith.trunci


def launch(kernel: Kernel, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Runs `kernel` as a Pallas Mosaic GPU kernel."""
    plgpu = compat.pallas_mosaic_gpu()
    name, names = f"jsampler_{kernel.name}", [*kernel.inputs, *kernel.outputs]
    ref_types = [compat.input_ref_type()] * len(kernel.inputs) + [plgpu.RefType()] * (len(kernel.outputs) + 1)

    def body(*refs: Any) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()), *ref_types))
        def emit(_: Any, task: Any, *memrefs: Any) -> None:
            compat.pin_module_name(name)
            with ir.Location.unknown():
                by_name = dict(zip(names, memrefs[:-1], strict=True))
                _Emitter(kernel, task.registers.item(), by_name, memrefs[-1]).run()

        emit(jax.lax.axis_index("task"), *refs)

    halves = 2 if kernel.paired else 1
    clusters = {"cluster": (kernel.cluster,), "cluster_names": ("rank",)} if kernel.cluster > 1 else {}
    return plgpu.kernel(
        body,
        out_type=kernel.result_types(),
        scratch_types=[plgpu.SMEM((halves * kernel.shared_offsets()[1] // 4,), np.int32)],
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        grid=(-(-kernel.tasks // halves),),
        grid_names=("task",),
        num_threads=halves * kernel.threads // _WARPGROUP,
        thread_name="warpgroup",
        kernel_name=name,
        **clusters,
    )(*arrays)
