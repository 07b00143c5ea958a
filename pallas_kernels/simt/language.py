"""One thread's values, arithmetic and control flow. Each operation goes to the machine that is running the body."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_kernels.simt.machine import current

BOOL, I32, U32, I64, U64, F32, F64 = map(np.dtype, ("?", "i4", "u4", "i8", "u8", "f4", "f8"))
LARGEST, TINY = float(np.finfo(F32).max), float(np.finfo(F32).tiny)
LOG2_E = math.log2(math.e)


def _binary(name: str, *, flipped: bool = False, result: np.dtype | None = None) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        other = constant(other, self.dtype)
        return apply(name, result or self.dtype, *((other, self) if flipped else (self, other)))

    return method


class Value:
    """A scalar in every thread. Operands share a dtype; a Python number takes that of the other operand."""

    __array_ufunc__ = None

    def __init__(self, raw: Any, dtype: np.dtype) -> None:
        self._raw, self.dtype = raw, dtype

    @property
    def raw(self) -> Any:
        return self._raw

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", flipped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", flipped=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", flipped=True)
    __rshift__ = _binary("shr")
    __floordiv__, __mod__ = _binary("quotient"), _binary("remainder")  # For operands that are not negative.
    __lt__, __gt__ = _binary("lt", result=BOOL), _binary("lt", flipped=True, result=BOOL)
    __le__, __ge__ = _binary("le", result=BOOL), _binary("le", flipped=True, result=BOOL)
    __eq__: Any = _binary("eq", result=BOOL)
    __ne__: Any = _binary("ne", result=BOOL)

    def __invert__(self) -> Value:
        return self ^ ~self.dtype.type(0)

    def __neg__(self) -> Value:
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no Python truth value; use when() or where()")

    def astype(self, dtype: Any) -> Value:
        """Converts the number; floats round towards zero."""
        return self if self.dtype == dtype else apply("convert", np.dtype(dtype), self)

    def view(self, dtype: Any) -> Value:
        """Reinterprets the bits."""
        return self if self.dtype == dtype else apply("bitcast", np.dtype(dtype), self)


class Var(Value):
    """A register that branches and loops can assign. Each use reads it anew; `get` takes a snapshot."""

    def __init__(self, initial: Any, dtype: np.dtype | None = None) -> None:
        self.dtype = dtype or initial.dtype
        self._cell = current.get().variable(self.dtype)
        self.set(initial)

    @property
    def raw(self) -> Any:
        return current.get().read(self._cell)

    def get(self) -> Value:
        return Value(self.raw, self.dtype)

    def set(self, value: Any) -> None:
        current.get().write(self._cell, constant(value, self.dtype).raw)


def assign(variables: Sequence[Var], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


def constant(number: Any, dtype: np.dtype) -> Value:
    """`number` as a value of `dtype`; a value passes through if it has that dtype."""
    if isinstance(number, Value):
        if number.dtype != dtype:
            raise TypeError(f"expected {dtype}, got {number.dtype}")
        return number
    return Value(current.get().constant(dtype.type(number)), dtype)


def apply(name: str, dtype: np.dtype, *operands: Value) -> Value:
    return Value(current.get().apply(name, dtype, operands[0].dtype, [x.raw for x in operands]), dtype)


def where(condition: Value, yes: Any, no: Any, dtype: np.dtype | None = None) -> Value:
    dtype = dtype or (yes if isinstance(yes, Value) else no).dtype
    return apply("select", dtype, condition, constant(yes, dtype), constant(no, dtype))


minimum, maximum = _binary("min"), _binary("max")  # A NaN operand is ignored.
maximum_or_nan = _binary("max_nan")


def clamped(value: Value, low: int, high: int) -> Value:
    """An int32 or int64 brought into [low, high], as an int32."""
    return minimum(maximum(value, low), high).astype(I32)


def without_nan(x: Value) -> Value:
    """NaN becomes -inf."""
    return maximum(x, -math.inf)


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: apply(name, x.dtype, x)


log, log1p, sqrt, floor, absolute = map(_unary, ("log", "log1p", "sqrt", "floor", "abs"))
fast_exp2, fast_log2 = _unary("exp2"), _unary("log2")  # The hardware's float32 approximations, good to 2^-22.
flush = _unary("flush")  # Subnormals and -0.0 become 0.0.
population, leading_zeros = _unary("popcount"), _unary("clz")


def trailing_zeros(x: Value) -> Value:
    """Of a uint32, as an int32; 32 if no bit is set."""
    return population(~x & (x - 1)).view(I32)


def tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduces pairwise, which keeps the chain of dependent instructions short."""
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


def total(values: Sequence[Value]) -> Value:
    return tree(operator.add, values)


def count(flags: Iterable[Value], dtype: np.dtype = U32) -> Value:
    """How many of `flags` hold."""
    return total([flag.astype(dtype) for flag in flags])


def opaque(x: Value) -> Value:
    """A copy of the int32 `x` that the compiler takes for a new value, so it cannot hoist what depends on it."""
    return apply("opaque", I32, x)


def fma(a: Value, b: Value, c: Value) -> Value:
    return apply("fma", a.dtype, a, b, c)


unfused_product = _binary("unfused_mul")  # Of float32. It is rounded even if a sum follows, which `*` may not be.
reciprocal = _unary("reciprocal")  # Correctly rounded, if it and its float32 operand are normal numbers.


def copysign(size: Value, sign: Value) -> Value:
    """For float32 values."""
    return ((size.view(U32) & 2**31 - 1) | (sign.view(U32) & 2**31)).view(F32)


def rounded(x: Value, dtype: np.dtype) -> Value:
    """The integer nearest to the float32 `x`."""
    return apply("round", dtype, x)


def split(x: Value) -> list[Value]:
    """The 32-bit words of `x`, least significant first."""
    if x.dtype.itemsize == 8:
        return [x.view(U64).astype(U32), (x.view(U64) >> 32).astype(U32)]
    return [x.view(U32)]


def join(words: list[Value], dtype: np.dtype) -> Value:
    """The inverse of `split`."""
    if dtype.itemsize == 8:
        return (words[0].astype(U64) | (words[1].astype(U64) << 32)).view(dtype)
    return words[0].view(dtype)


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    """Runs the block in the threads where `condition` holds. Only a `Var` carries a result out of it."""
    return current.get().branch(condition.raw)


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat_while(...)` is a while loop. It must not be left with `break` or `return`."""
    return current.get().repeat(lambda: condition().raw)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """`range`, with bounds that may differ by thread."""
    index = Var(start, I32)
    for _ in repeat_while(lambda: index < stop):
        yield index.get()
        index.set(index + step)


def shuffle(x: Value, lane: Any) -> Value:
    """`x` as it is in another lane. Like every warp operation, it needs all 32 lanes."""
    return join([apply("shuffle", U32, word, constant(lane, I32)) for word in split(x)], x.dtype)


def shuffle_xor(x: Value, distance: int) -> Value:
    return apply("shuffle_xor", U32, x.view(U32), constant(distance, I32)).view(x.dtype)


def across_warp(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a 32-bit value over the warp. Every lane gets the same bits."""
    for distance in (1, 2, 4, 8, 16):
        x = combine(x, shuffle_xor(x, distance))
    return x


def multiply_int8(left: Sequence[Value], right: Sequence[Value], sums: Sequence[Var]) -> None:
    """The warp adds a product of int8 matrices, 16 x 32 by 32 x 8, to int32 `sums`. A word holds four values.

    Lane 4 g + q holds rows g and g + 8 of `left` in turn, column g of `right`, and columns 2 q and 2 q + 1 of those
    rows of `sums`. Of the 8 words along the shared axis, it holds q and q + 4.
    """
    results = current.get().multiply_int8([x.raw for x in (*left, *right, *sums)])
    assign(sums, [Value(raw, I32) for raw in results])


def ballot(condition: Value) -> Value:
    """A bit for each lane in which `condition` holds."""
    return apply("ballot", U32, condition)


def warp_reduce(operation: str, x: Value) -> Value:
    """The warp's "add", "max" or "or" of a uint32."""
    return apply(f"warp_{operation}", U32, constant(x, U32))


def scheduling_barrier() -> None:
    """Keeps the assembler from starting what follows before what came before."""
    current.get().scheduling_barrier()


def sync(*, cluster: bool = False) -> None:
    """A barrier over the block, or over its cluster, that also orders shared memory."""
    current.get().barrier(cluster)


def sync_count(condition: Value) -> Value:
    """A block barrier that returns the number of threads in which `condition` holds."""
    return apply("sync_count", I32, condition)
