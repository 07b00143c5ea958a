"""Two kernels that apply every operation of the per-thread language, each beside what NumPy makes of it.

A case is a name, the kernel's value, the value expected in each thread and, unless that is exact, a tolerance.
"""

import itertools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation, Kernel
from pallas_kernels.simt.language import BOOL, F32, F64, I32, I64, U32, U64, Var
from pallas_kernels.simt.memory import ArraySpec, Displaced, Mailbox

THREADS, N = 128, 256  # In a block, and in both.
MOST_CASES = 256
INDEX = np.arange(N, dtype=I32)
LANE = INDEX % 32
INTEGERS, FLOATS = (I32, U32, I64, U64), (F32, F64)
F16, BF16, U8, U16 = map(np.dtype, (np.float16, jnp.bfloat16, np.uint8, np.uint16))


class Tolerance(NamedTuple):
    relative: float = 0
    absolute: float = 0


EXACT = Tolerance()
LIBRARY = {F32: Tolerance(2.0**-21), F64: Tolerance(2.0**-50)}  # 4 units in the last place, of which CUDA allows 1.
FAST_EXP2 = Tolerance(2.0**-21)  # Twice what the language states.
FAST_LOG2 = Tolerance(2.0**-21, 2.0**-21)  # Near 1, the hardware bounds only the absolute error.


def _operands():
    """Random values. Those called x and y start with every pair of their type's edge cases."""
    rng, operands = np.random.default_rng(0), {}
    for dtype in (*INTEGERS, *FLOATS):
        if dtype.kind == "f":
            edges = [0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan]
            x, y = (rng.normal(size=(2, N)) * 100).astype(dtype)
            operands["positive", dtype] = np.exp(rng.uniform(-14, 14, N)).astype(dtype)
        else:
            limits = np.iinfo(dtype)
            edges = [0, 1, 2, limits.min, limits.max, limits.max // 2 + 1]
            x, y = rng.integers(limits.min, limits.max, (2, N), dtype)
        x[: len(edges) ** 2], y[: len(edges) ** 2] = np.array([*itertools.product(edges, edges)], dtype).T
        operands["x", dtype], operands["y", dtype] = x, y
    operands["tiny", F32] = np.resize(np.array([1e-40, -1e-40, -0.0, sl.TINY, -sl.TINY, 1], F32), N)
    operands |= {("x", dtype): operands["x", F32].astype(dtype) for dtype in (F16, BF16)}
    operands["x", U8] = rng.integers(256, size=N, dtype=U8)
    return operands


OPERANDS = _operands()
INPUT = np.stack([np.resize(values, 8 * N // values.itemsize).view(U32) for values in OPERANDS.values()])


class Context:
    """One of the N threads."""

    def __init__(self, thread):
        self.thread, self.shared = thread, thread.shared
        self.index = (thread.task + thread.rank) * THREADS + thread.index  # One of the two is always 0.

    def pointer(self, name, dtype):
        row = sl.constant(list(OPERANDS).index((name, dtype)), I32)
        return self.thread.arrays["input"].at(row).view(dtype)

    def operand(self, name, dtype):
        """As the kernel has it, and as NumPy does."""
        return self.pointer(name, dtype).load(self.index), OPERANDS[name, dtype]


def _any_number(context, dtype):
    (x, a), (y, b) = context.operand("x", dtype), context.operand("y", dtype)
    for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"):
        yield name, getattr(operator, name)(x, y), getattr(operator, name)(a, b)
    yield "reflected", 7 - x, 7 - a
    yield "minimum", sl.minimum(x, y), np.fmin(a, b)
    yield "maximum", sl.maximum(x, y), np.fmax(a, b)
    yield "where", sl.where(context.index % 3 == 0, x, y), np.where(INDEX % 3 == 0, a, b)
    yield "split and join", sl.join(sl.split(x), dtype), a
    if dtype.kind != "u":
        yield "negative", -x, -a


def _integers(context, dtype):
    (x, a), (y, b) = context.operand("x", dtype), context.operand("y", dtype)
    for name in ("and_", "or_", "xor"):
        yield name, getattr(operator, name)(x, y), getattr(operator, name)(a, b)
    yield "invert", ~x, ~a
    bits, greatest = 8 * dtype.itemsize, np.iinfo(dtype).max
    yield "left shift", x << (y & bits - 1), a << (b & bits - 1)
    yield "right shift", x >> (y & bits - 1), a >> (b & bits - 1)
    yield "quotient", (x & greatest) // ((y & 1023) + 1), (a & greatest) // ((b & 1023) + 1)
    yield "remainder", (x & greatest) % ((y & 1023) + 1), (a & greatest) % ((b & 1023) + 1)
    for target in (*INTEGERS, *FLOATS):
        if target != dtype:
            yield f"to {target}", x.astype(target), a.astype(target)
    if dtype.kind == "i":
        yield "clamped", sl.clamped(x, -1, 2**30), a.clip(-1, 2**30)
    else:
        yield "population", sl.population(x), [int(n).bit_count() for n in a]
        yield "leading zeros", sl.leading_zeros(x), [bits - int(n).bit_length() for n in a]
    if dtype == U32:
        yield "trailing zeros", sl.trailing_zeros(x), [(int(n) & -int(n)).bit_length() - 1 if n else 32 for n in a]


def _floats(context, dtype):
    (x, a), (y, b), (positive, c) = (context.operand(name, dtype) for name in ("x", "y", "positive"))
    yield "divide", x / y, a / b
    yield "floor", sl.floor(x), np.floor(a)
    yield "absolute", sl.absolute(x), np.abs(a)
    yield "without NaN", sl.without_nan(x), np.where(np.isnan(a), -np.inf, a)
    yield "log", sl.log(positive), np.log(c.astype(F64)), LIBRARY[dtype]
    yield "log1p", sl.log1p(positive), np.log1p(c.astype(F64)), LIBRARY[dtype]
    yield "bits", positive.view(f"u{dtype.itemsize}"), c.view(f"u{dtype.itemsize}")
    for target in (*INTEGERS, F64 if dtype == F32 else F32):
        sign = 1 if target.kind == "u" else -1
        yield f"to {target}", (positive * sign).astype(target), (c * sign).astype(target)


def _float32_alone(context):
    (x, a), (y, b), (positive, c), (tiny, d) = (context.operand(name, F32) for name in ("x", "y", "positive", "tiny"))
    yield "maximum or NaN", sl.maximum_or_nan(x, y), np.maximum(a, b)
    yield "sqrt", sl.sqrt(x), np.sqrt(a)
    yield "reciprocal", sl.reciprocal(positive), 1 / c
    # The error of a rounded product is a float32, which only a fused operation finds.
    yield "fma", sl.fma(x, y, -(x * y)), a.astype(F64) * b - a * b
    yield "unfused product", sl.unfused_product(x, y) - 1, a * b - 1
    yield "copysign", sl.copysign(positive, tiny), np.copysign(c, d)
    yield "flush", sl.flush(tiny).view(U32), np.where(d.view(U32) & 0x7F800000, d.view(U32), 0)
    yield "rounded", sl.rounded(positive * 2.0**40, U64), np.rint(c * 2.0**40).astype(U64)
    yield "rounded to even", sl.rounded(context.index.astype(F32) * 0.5, U64), np.rint(INDEX / 2)
    yield "fast exp2", sl.fast_exp2(x * 0.125), np.exp2(a.astype(F64) / 8), FAST_EXP2
    yield "fast log2", sl.fast_log2(positive), np.log2(c.astype(F64)), FAST_LOG2


def _flags_and_control(context):
    index = context.index
    (p, q), (r, s) = ([i % 2 == 0, i % 3 == 0] for i in (index, INDEX))
    for name in ("and_", "or_", "xor"):
        yield f"bool {name}", getattr(operator, name)(p, ~q), getattr(operator, name)(r, ~s)
    yield "bool to float32", p.astype(F32), r
    yield "count", sl.count([p, q, p]), 2 * r + s
    yield "opaque", sl.opaque(index), INDEX
    total = Var(0, I32)
    with sl.when(q):
        for i in sl.loop(1, index % 11, 2):
            total.set(total + i)
    sl.scheduling_barrier()
    yield "a loop in a branch", total.get(), s * (INDEX % 11 // 2) ** 2


def _by_warp(reduce, values):
    return np.repeat(reduce(values.reshape(-1, 32), axis=1), 32).astype(values.dtype)


def _warps(context):
    (x, a), (wide, w), lane = context.operand("y", U32), context.operand("y", U64), context.index % 32
    yield "shuffle", sl.shuffle(wide, (lane * 5 + 3) % 32), w[INDEX - LANE + (LANE * 5 + 3) % 32]
    yield "shuffle xor", sl.shuffle_xor(x, 5), a[INDEX ^ 5]
    yield "ballot", sl.ballot(x & 1 == 1), _by_warp(np.sum, (a & 1) << LANE.astype(U32))
    yield "across warp", sl.across_warp(operator.xor, x), _by_warp(np.bitwise_xor.reduce, a)
    sparse, b = x >> 3 & 0x0F0F00F1, a >> 3 & 0x0F0F00F1
    for name, reduce in (("add", np.sum), ("max", np.max), ("or", np.bitwise_or.reduce)):
        yield f"warp {name}", sl.warp_reduce(name, sparse), _by_warp(reduce, b)
    yield "sync count", sl.sync_count(x & 1 == 1), np.repeat((a & 1).reshape(-1, THREADS).sum(1), THREADS)


def _matrix_product(context):
    """Every warp multiplies the same 16 x 32 matrix by the transpose of an 8 x 32 one."""
    words = context.pointer("y", U64).view(U32)
    left, right = np.split(OPERANDS["y", U64].view(np.int8).reshape(-1, 32)[-24:].astype(I32), [16])
    first, row, quad = 2 * N - 24 * 8, context.index % 32 // 4, context.index % 4

    def word(below, along):
        return words.load(first + (row + below) * 8 + quad + along)

    sums = [Var(i, I32) for i in range(4)]
    sl.multiply_int8([word(0, 0), word(8, 0), word(0, 4), word(8, 4)], [word(16, 0), word(16, 4)], sums)
    for i, total in enumerate(sums):
        yield f"int8 product {i}", total.get(), (left @ right.T)[LANE // 4 + i // 2 * 8, LANE % 4 * 2 + i % 2] + i


def _global_memory(context):
    """A case whose value is a function stores its own words."""
    index, (x, a), (positive, c) = context.index, context.operand("x", U32), context.operand("positive", F32)
    for dtype in (F16, BF16, U8):
        value, stored = context.operand("x", dtype)
        yield f"load {dtype}", value, stored.astype(value.dtype)
        run = context.pointer("x", dtype).load_run(index // 8 * 8, 8)
        yield f"load a run of {dtype}", run[5], stored[INDEX // 8 * 8 + 5].astype(value.dtype)
    pointer = context.pointer("positive", F32)
    yield "load where", pointer.load(index, where=index % 2 == 0, fill=-np.inf), np.where(INDEX % 2, -np.inf, c)
    run = pointer.load_run(Displaced(index // 4 * 4, 8), 4, stop=N, fill=7)
    yield "load up to a stop", run[3], np.append(c, [7] * 8)[INDEX // 4 * 4 + 11]
    yield "item", context.thread.arrays["input"].item(sl.constant(1, I32), index), INPUT[1, :N]

    run = context.pointer("x", U32).load_run(index // 4 * 4, 4)
    yield "store a run", lambda out: out.store_run(index, run, where=index % 4 == 0), a
    for dtype, pair, expected in (
        (F16, [positive, -positive], [c, -c]),
        (BF16, [positive, -positive], [c, -c]),
        (U16, [x >> 16, x & 255], [a >> 16, a & 255]),
    ):
        words = np.stack(expected, 1).astype(dtype).view(U32)[:, 0]
        yield f"store {dtype}", lambda out, dtype=dtype, pair=pair: out.view(dtype).store_run(2 * index, pair), words


def _block_memory(context, space):
    (x, a), (y, b), own = context.operand("x", U32), context.operand("y", U32), context.thread.index
    words, tally = context.shared[f"{space} words"], context.shared[f"{space} tally"]
    words.store(own, x)
    tally.store(own, 0, where=own < 4)
    sl.sync()
    yield "load", words.load(own ^ 77, where=own % 2 == 0), np.where(INDEX % 2, 0, a[INDEX ^ 77])
    yield "load a run", words.load_run(own // 4 * 4, 4)[2], a[INDEX // 4 * 4 + 2]
    tally.increment(own % 3)
    tally.atomic("add", 3, 5, where=own < 50)
    sl.sync()
    yield "contended atomics", tally.load(own % 4), np.array([43, 43, 42, 250])[INDEX % 4]
    for name, result in (("add", a + b), ("max", np.maximum(a, b)), ("or", a | b), ("exch", b)):
        words.store(own, x)
        yield f"before atomic {name}", words.atomic(name, own, y), a
        yield f"after atomic {name}", words.load(own), result


def _labelled(label, cases):
    return ((f"{label} {name}", *rest) for name, *rest in cases)


def _in_a_block(context):
    for dtype in (*INTEGERS, *FLOATS):
        yield from _labelled(dtype, _any_number(context, dtype))
        yield from _labelled(dtype, (_floats if dtype.kind == "f" else _integers)(context, dtype))
    for cases in (_float32_alone, _flags_and_control, _warps, _matrix_product, _global_memory):
        yield from cases(context)
    for space in ("shared", "global"):
        yield from _labelled(space, _block_memory(context, space))


def _in_a_cluster(context):
    """What needs compute capability 9.0."""
    mailbox, inbox, words = Mailbox(context.shared["mailbox"]), context.shared["inbox"], context.shared["shared words"]
    context.pointer("x", U64).prefetch(sl.constant(1, I32), sl.constant(N, I32), context.index == 0)
    (x, a), (wide, w) = context.operand("x", U32), context.operand("x", U64)
    words.store(context.thread.index, x)
    sl.sync(cluster=True)
    yield "load from a peer", words.load(context.thread.index, peer=1 - context.thread.rank), a[INDEX ^ THREADS]
    sl.sync(cluster=True)
    for turn in range(3):  # The third uses the first one's counter again.
        first = mailbox.side * N
        for peer in (0, 1):
            mailbox.send(inbox, first + context.index, wide + turn, sl.constant(peer, I32), sl.constant(True, BOOL))
        mailbox.receive(N)
        yield f"mailbox round {turn}", inbox.load(first + (N - 1 - context.index)), w[::-1] + turn
    sl.sync(cluster=True)


class Expectation(NamedTuple):
    dtype: np.dtype  # Of the stored values.
    values: np.ndarray
    tolerance: Tolerance = EXACT


def kernel(scope, expectations):
    """The kernel for a "block" or a "cluster". Its body puts in `expectations` one for each row of its output."""

    def body(thread):
        context = Context(thread)
        cases = _in_a_block(context) if scope == "block" else _in_a_cluster(context)
        with np.errstate(all="ignore"):
            for row, (name, value, expected, *tolerance) in enumerate(cases):
                assert row < MOST_CASES
                out = thread.arrays["output"].at(sl.constant(row, I32))
                if callable(value):
                    value(out)
                    dtype = U32
                else:
                    dtype = U32 if value.dtype == BOOL else value.dtype
                    out.view(dtype).store(context.index, value)
                expectations[name] = Expectation(dtype, np.asarray(expected), *tolerance)
        assert len(expectations) == row + 1, "two cases have one name"

    memory = {"mailbox": Allocation(2, U64), "inbox": Allocation(2 * N, U64)}
    for space in ("shared", "global"):
        memory |= {f"{space} words": Allocation(THREADS, U32, space), f"{space} tally": Allocation(4, U32, space)}
    inputs = {"input": ArraySpec(INPUT.shape, U32)}
    outputs = {"output": ArraySpec((MOST_CASES, 2 * N), U32, scratch=True)}
    grid = dict(tasks=2, cluster=1, occupancy=2) if scope == "block" else dict(tasks=1, cluster=2)
    return Kernel(f"operations_in_a_{scope}", body, inputs, outputs, memory, threads=THREADS, **grid)
