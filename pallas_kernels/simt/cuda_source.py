"""Emits a body as CUDA C++, one statement for each operation."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.language import BOOL, F32, F64, I32, I64, U32, U64
from pallas_kernels.simt.ptx import PtxEmitter

# Integers are held unsigned, since only those may overflow in C++. They are cast where the sign matters.
_TYPES = {BOOL: "bool", I32: "u32", U32: "u32", I64: "u64", U64: "u64", F32: "float", F64: "double"}
_SIGNED = {I32: "int", I64: "long long"}
_CONSTRAINTS = {"bool": "r", "u32": "r", "u64": "l", "float": "f", "double": "d"}

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "remainder": "%", "and": "&", "or": "|",
    "xor": "^", "shl": "<<", "eq": "==", "ne": "!=",
}  # fmt: skip
_SIGNED_OPERATORS = {"lt": "<", "le": "<=", "shr": ">>"}
_FUNCTIONS = {"log": "log", "log1p": "log1p", "floor": "floor", "abs": "fabs", "min": "fmin", "max": "fmax"}
_BIT_COUNTS = {"popcount": "__popc", "clz": "__clz"}
_TO_BITS = {F32: "__float_as_uint", F64: "__double_as_longlong"}
_FROM_BITS = {F32: "__uint_as_float", F64: "__longlong_as_double"}

_TEMPLATE = """\
typedef unsigned u32;
typedef unsigned long long u64;
struct Arguments {{ u64 words[{arguments}]; }};
extern __shared__ __align__(16) char shared_memory[];
extern "C" __global__ void __launch_bounds__({threads}, {blocks}) {cluster} {name}(const Arguments arguments) {{
{body}
}}
"""


class _Term(NamedTuple):
    text: str
    ctype: str


def _with_sign(term: _Term, dtype: np.dtype) -> str:
    return f"({_SIGNED[dtype]}){term.text}" if dtype in _SIGNED else term.text


def _expression(operation: str, result: np.dtype, source: np.dtype, operands: Sequence[_Term]) -> str:
    texts = [term.text for term in operands]
    if operation in _OPERATORS:
        return f" {_OPERATORS[operation]} ".join(texts)
    if operation == "select":
        return "{} ? {} : {}".format(*texts)
    signed = [_with_sign(term, source) for term in operands]
    if operation in _SIGNED_OPERATORS:
        return f" {_SIGNED_OPERATORS[operation]} ".join(signed)
    if operation in _BIT_COUNTS:
        return f"{_BIT_COUNTS[operation]}{'ll' * (source.itemsize == 8)}({texts[0]})"
    if operation in _FUNCTIONS:
        function = _FUNCTIONS[operation] + "f" * (source == F32) if source.kind == "f" else operation
        return f"{function}({', '.join(signed)})"
    if operation == "bitcast":
        return f"{_TO_BITS.get(source) or _FROM_BITS.get(result, '')}({texts[0]})"
    if operation == "convert":
        return f"({_SIGNED.get(result) or _TYPES[result]}){signed[0]}"
    raise ValueError(f"no such operation: {operation}")


class _Emitter(PtxEmitter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.declarations: list[str] = []  # Of variables, which may outlive the branch that made them.
        self.statements: list[str] = []
        self._names = (f"v{number}" for number in itertools.count())
        self._arguments = [*kernel.inputs, *kernel.written]
        self.thread, self.barrier_id = _Term("threadIdx.x", "u32"), self.integer(0)
        self.task = self._define("u32", f"blockIdx.x / {kernel.cluster}")

    def _define(self, ctype: str, expression: str) -> _Term:
        term = _Term(next(self._names), ctype)
        self.statements.append(f"const {ctype} {term.text} = {expression};")
        return term

    def asm(
        self, text: str, results: Sequence[np.dtype], operands: Sequence[_Term], volatile: bool = True
    ) -> list[_Term]:
        outputs = [_Term(next(self._names), _TYPES[dtype]) for dtype in results]
        for place, operand in enumerate(operands, len(outputs)):
            if operand.ctype == "bool":  # C++ has no constraint for a predicate, so it goes through an integer.
                text = re.sub(rf"\${place}\b", "flag", text)
                text = f"{{ .reg .pred flag; setp.ne.u32 flag, ${place}, 0; {text} }}"
        text = text.replace("%", "%%").replace("$", "%")
        written = ", ".join(f'"={_CONSTRAINTS[x.ctype]}"({x.text})' for x in outputs)
        read = ", ".join(f'"{_CONSTRAINTS[x.ctype]}"({"(u32)" * (x.ctype == "bool")}{x.text})' for x in operands)
        declared = "".join(f"{x.ctype} {x.text}; " for x in outputs)
        self.statements.append(f'{declared}asm{" volatile" * volatile}("{text}" : {written} : {read});')
        return outputs

    def native(self, operation: str, result: np.dtype, source: np.dtype, operands: Sequence[_Term]) -> _Term:
        if operation == "from_half":
            text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low; }"
            return self.asm(text, [F32], operands, volatile=False)[0]
        if operation in ("convert", "bitcast") and _TYPES[result] == _TYPES[source]:
            return operands[0]
        return self._define(_TYPES[result], _expression(operation, result, source, operands))

    def address(self, name: str) -> _Term:
        return _Term(f"arguments.words[{self._arguments.index(name)}]", "u64")

    def shared_base(self) -> _Term:
        return self._define("u32", "__cvta_generic_to_shared(shared_memory)")

    def constant(self, number: np.generic) -> _Term:
        if number.dtype == BOOL:
            return _Term("true" if number else "false", "bool")
        bits = f"{int(number.view(f'u{number.itemsize}')):#x}{'ull' if number.itemsize == 8 else 'u'}"
        return _Term(f"{_FROM_BITS[number.dtype]}({bits})" if number.dtype.kind == "f" else bits, _TYPES[number.dtype])

    def variable(self, dtype: np.dtype) -> _Term:
        variable = _Term(next(self._names), _TYPES[dtype])
        self.declarations.append(f"{variable.ctype} {variable.text};")
        return variable

    def read(self, variable: _Term) -> _Term:
        return self._define(variable.ctype, variable.text)

    def write(self, variable: _Term, raw: _Term) -> None:
        self.statements.append(f"{variable.text} = {raw.text};")

    @contextlib.contextmanager
    def branch(self, condition: _Term) -> Iterator[None]:
        self.statements.append(f"if ({condition.text}) {{")
        yield
        self.statements.append("}")

    def repeat(self, condition: Callable[[], _Term]) -> Iterator[None]:
        self.statements += ["#pragma unroll 1", "while (true) {"]  # A body has unrolled what is worth it.
        self.statements.append(f"if (!{condition().text}) break;")
        yield
        self.statements.append("}")


def source(kernel: Kernel) -> str:
    """The kernel takes one structure, with 8 bytes for each of `kernel.inputs` and then of `kernel.written`."""
    emitter = _Emitter(kernel)
    kernel.execute(emitter)
    return _TEMPLATE.format(
        arguments=len(kernel.inputs) + len(kernel.written),
        threads=kernel.threads,
        blocks=kernel.occupancy,
        cluster=f"__cluster_dims__({kernel.cluster}, 1, 1)" if kernel.cluster > 1 else "",
        name=kernel.entry_point,
        body="\n".join(emitter.declarations + emitter.statements),
    )
