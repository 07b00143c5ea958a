"""The back end for JAX: emits a body as Mosaic GPU code inside a Pallas kernel."""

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

from pallas_kernels.simt import jax_versions
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.language import BOOL, F32, F64, I32, I64
from pallas_kernels.simt.machine import Raw
from pallas_kernels.simt.ptx import VOLATILE, PtxEmitter

_WARPGROUP = 128
_ALIGNMENT = 256  # The bytes that Mosaic asks of every operand.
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


def halves(kernel: Kernel) -> int:
    """How many of the kernel's blocks make one of Mosaic's.

    Mosaic derives its register cap from the block size alone. So to be sure that two blocks fit a multiprocessor, they
    run as the halves of one, which a body cannot tell. A cluster's blocks cannot be paired, and nothing caps them.
    """
    return kernel.occupancy if kernel.cluster == 1 else 1


class _Emitter(PtxEmitter):
    def __init__(self, kernel: Kernel, task: Raw, refs: Mapping[str, Any], scratch: Any) -> None:
        super().__init__(kernel)
        self._refs, self._scratch = refs, scratch
        integer = ir.IntegerType.get_signless
        self._types = {np.dtype(f"{kind}{size}"): integer(8 * size) for kind in "iu" for size in (4, 8)}
        self._types.update({BOOL: integer(1), F32: ir.F32Type.get(), F64: ir.F64Type.get()})
        self._letters = {self._types[dtype]: c for dtype, c in zip((BOOL, I32, I64, F32, F64), "brlfd", strict=True)}
        self._one = arith.constant(self._types[I32], 1)
        self._entry = ir.InsertionPoint(arith.constant(self._types[I32], 0).owner)
        self._constants: dict[tuple[np.dtype, bytes], Raw] = {}
        self._sites = itertools.count()
        self.thread, self.task = mgpu.utils.thread_idx(), task
        self._half = self.barrier_id = self.integer(0)
        if halves(kernel) == 2:
            half = arith.divui(self.thread, self.integer(kernel.threads))
            # The shuffle shows the assembler that a warp is in one half.
            (self._half,) = self.asm(VOLATILE["shuffle"], [I32], [half, self.integer(0)])
            self.thread = arith.remui(self.thread, self.integer(kernel.threads))
            self.task = arith.addi(arith.muli(task, self.integer(2)), self._half)
            self.barrier_id = arith.addi(self._half, self.integer(_HALF_BARRIERS))

    def run(self) -> None:
        if halves(self.kernel) == 1:
            return self.kernel.execute(self)
        with self.branch(arith.cmpi(arith.CmpIPredicate.slt, self.task, self.integer(self.kernel.tasks))):
            self.kernel.execute(self)

    def _distinguish(self, op: Any) -> None:
        """Keeps MLIR from merging the block of `op` with one that looks alike.

        Merging leaves variables in memory and can give a loop two entries, after which a warp does not reconverge.
        """
        op.attributes["site"] = ir.IntegerAttr.get(self._types[I32], next(self._sites))

    def asm(self, text: str, results: Sequence[np.dtype], operands: Sequence[Raw], volatile: bool = True) -> list[Raw]:
        types = [self._types[dtype] for dtype in results]
        constraints = [f"=&{self._letters[t]}" for t in types] + [self._letters[x.type] for x in operands]
        packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
        emit = jax_versions.convergent_asm if volatile else llvm.InlineAsmOp
        op = emit(packed, operands, text, ",".join(constraints))
        if volatile:
            self._distinguish(op)
        if len(types) > 1:
            return [llvm.extractvalue(t, op.result, [i]) for i, t in enumerate(types)]
        return list(op.results)

    def address(self, name: str) -> Raw:
        ref, wide = self._refs[name], self._types[I64]
        size = {**self.kernel.inputs, **self.kernel.written}[name].dtype.itemsize
        base = arith.index_cast(wide, memref.extract_aligned_pointer_as_index(ref))
        offset = arith.index_cast(wide, memref.extract_strided_metadata(ref)[1])
        offset = arith.muli(offset, self.constant(np.int64(size)))
        # Mosaic promises LLVM that operands are 256-byte aligned, which views are not.
        return arith.addi(self.asm("mov.b64 $0, $1;", [I64], [base], volatile=False)[0], offset)

    def shared_base(self) -> Raw:
        base = llvm.ptrtoint(self._types[I32], mgpu.utils.memref_ptr(self._scratch))
        return arith.addi(base, arith.muli(self._half, self.integer(self.kernel.size())))

    def constant(self, number: np.generic) -> Raw:
        key = (number.dtype, number.tobytes())
        if key not in self._constants:
            signed = number.view(f"i{number.itemsize}") if number.dtype.kind in "ub" else number
            self._constants[key] = arith.constant(self._types[number.dtype], signed.item(), ip=self._entry)
        return self._constants[key]

    def native(self, operation: str, result: np.dtype, source: np.dtype, operands: Sequence[Raw]) -> Raw:
        kind = {"f": 0, "i": 1}.get(source.kind, 2)
        if operation in _BY_KIND:
            return _BY_KIND[operation][kind](*operands)
        if operation in _FOR_ANY_KIND:
            return _FOR_ANY_KIND[operation](*operands)
        if operation in _COMPARISONS:
            compare, predicates = (arith.cmpi, arith.CmpIPredicate) if kind else (arith.cmpf, arith.CmpFPredicate)
            return compare(getattr(predicates, _COMPARISONS[operation][kind]), *operands)
        if operation == "from_half":
            half = arith.bitcast(ir.F16Type.get(), arith.trunci(ir.IntegerType.get_signless(16), operands[0]))
            return arith.extf(self._types[F32], half)
        if self._types[result] == self._types[source]:
            return operands[0]
        convert = arith.bitcast if operation == "bitcast" else _conversion(source, result)
        return convert(self._types[result], operands[0])

    def variable(self, dtype: np.dtype) -> tuple[Any, Any]:
        return llvm.alloca(llvm.PointerType.get(), self._one, self._types[dtype], ip=self._entry), self._types[dtype]

    def read(self, variable: tuple[Any, Any]) -> Raw:
        return llvm.load(variable[1], variable[0])

    def write(self, variable: tuple[Any, Any], raw: Raw) -> None:
        self._distinguish(llvm.StoreOp(raw, variable[0]))

    @contextlib.contextmanager
    def branch(self, condition: Raw) -> Iterator[None]:
        with ir.InsertionPoint(scf.IfOp(condition).then_block):
            yield
            scf.yield_([])

    def repeat(self, condition: Callable[[], Raw]) -> Iterator[None]:
        op = scf.WhileOp([], [])
        with ir.InsertionPoint(op.before.blocks.append()):
            scf.condition(condition(), [])
        with ir.InsertionPoint(op.after.blocks.append()):
            yield
            scf.yield_([])


def _conversion(source: np.dtype, target: np.dtype) -> Any:
    wider, signed = source == BOOL or target.itemsize > source.itemsize, source.kind == "i"
    if source.kind == "f":
        return {"f": arith.extf if wider else arith.truncf, "i": arith.fptosi, "u": arith.fptoui}[target.kind]
    if target.kind == "f":
        return arith.sitofp if signed else arith.uitofp
    return (arith.extsi if signed else arith.extui) if wider else arith.trunci


def _aligned(x: jax.Array) -> jax.Array:
    """XLA can hand a kernel a slice of a larger array in place, at an address that Mosaic then refuses.

    A barrier has the slice copied. Whole rows of a matrix are large and aligned, so those stay where they are.
    """
    is_rows = x.ndim > 1 and x.size > x.shape[-1] and x.shape[-1] * x.dtype.itemsize % _ALIGNMENT == 0
    return x if is_rows else jax.lax.optimization_barrier(x)


def launch(kernel: Kernel, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Runs `kernel` as a Pallas Mosaic GPU kernel, and returns its outputs."""
    plgpu = jax_versions.pallas_mosaic_gpu()
    names = [*kernel.inputs, *kernel.written]
    ref_types = [jax_versions.input_ref_type()] * len(kernel.inputs) + [plgpu.RefType()] * (len(kernel.written) + 1)

    def body(*refs: Any) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()), *ref_types))
        def emit(_: Any, task: Any, *memrefs: Any) -> None:
            jax_versions.pin_module_name(kernel.entry_point)
            jax_versions.drop_hopper_prologue()
            with ir.Location.unknown():
                by_name = dict(zip(names, memrefs[:-1], strict=True))
                _Emitter(kernel, task.registers.item(), by_name, memrefs[-1]).run()

        emit(jax.lax.axis_index("task"), *refs)

    assert kernel.threads % _WARPGROUP == 0, "Mosaic launches whole warpgroups, and a barrier would wait for the rest"
    clusters = {"cluster": (kernel.cluster,), "cluster_names": ("rank",)} if kernel.cluster > 1 else {}
    written = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in kernel.written.values()],
        scratch_types=[plgpu.SMEM((max(halves(kernel) * kernel.size() // 4, 4),), np.int32)],
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        grid=(-(-kernel.tasks // halves(kernel)),),
        grid_names=("task",),
        num_threads=halves(kernel) * kernel.threads // _WARPGROUP,
        thread_name="warpgroup",
        kernel_name=kernel.entry_point,
        **clusters,
    )(*map(_aligned, arrays))
    return [*map(_aligned, written[: len(kernel.outputs)])]
