"""Bounds on every logit of an output layer, from its int8 copy. `quantising.bounds` is the plain twin."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.output_layer import int8_state
from pallas_kernels.output_layer.constants import DEPTH_STEP, HUGE_NORM, LOW_PLANE, MOST, TINY_NORM
from pallas_kernels.output_layer.int8_state import across_block, as_word, load_runs, nearest_int8, own_runs
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.language import F32, I32, U32, Value, Var
from pallas_kernels.simt.memory import ArraySpec, Displaced, Pointer

_PRODUCT_THREADS = 128
_MOST_STATES = 32  # That a warp multiplies at once.
_FEW_STATES = 16


class _Share(NamedTuple):
    """What a warp takes at once: `tokens` rows of the weights, `eights` of the states, and `words` of each."""

    tokens: int
    eights: int
    words: int

    @staticmethod
    def of(rows: int, padded: int) -> _Share:
        """Long runs of a row are read fastest. But each warp reads every state, so many states call for more rows."""
        if rows <= _FEW_STATES and padded % (2 * DEPTH_STEP) == 0:
            return _Share(16, ceil_div(rows, 8), DEPTH_STEP // 2)
        return _Share(32, ceil_div(min(rows, _MOST_STATES), 8), DEPTH_STEP // 4)


def _split_state(thread: Thread) -> None:
    """A block writes one state as two int8 planes, and then its step, its norm and its product with the mean row."""
    hidden, columns, planes = (thread.arrays[name] for name in ("hidden", "columns", "planes"))
    depth, padded = hidden.shape[1], columns.shape[1]
    first_row, second_row = sl.constant(0, I32), sl.constant(1, I32)
    starts = own_runs(thread, padded)
    given = load_runs(hidden.at(thread.task), starts, depth)
    scales, mean = (load_runs(columns.at(row), starts, padded) for row in (first_row, second_row))
    state = list(map(operator.mul, given, scales))
    largest = across_block(thread, "largest", sl.maximum, sl.tree(sl.maximum, list(map(sl.absolute, state))))
    step = sl.maximum(largest, TINY_NORM) / MOST
    in_steps = [x / step for x in state]
    high = list(map(nearest_int8, in_steps))
    low = [nearest_int8((x - whole) * LOW_PLANE) for x, whole in zip(in_steps, high, strict=True)]
    for row, plane in ((first_row, high), (second_row, low)):
        for i, start in enumerate(starts):
            planes.at(thread.task, row).store(start // 4, as_word(plane[4 * i : 4 * i + 4]), where=start < padded)

    squares = across_block(thread, "squares", operator.add, sl.total([x * x for x in in_steps]))
    shift = across_block(thread, "shift", operator.add, sl.total(list(map(operator.mul, state, mean))))
    norm = step * sl.sqrt(squares)
    norm = sl.where(norm < HUGE_NORM, sl.maximum(norm, TINY_NORM), math.inf)
    thread.arrays["states"].at(thread.task).store_run(0, [step, norm, shift, shift], where=thread.index == 0)


def _multiply(
    weights: list[Pointer], planes: list[Pointer], words: int, step: int, quad: Value
) -> list[list[list[Var]]]:
    """For each pair of `weights` and each of `planes`, this lane's four sums.

    A sum does not care in which order its terms come. So a lane takes 16 consecutive bytes of each operand, though
    the instruction believes them to lie apart.
    """
    sums = [[[Var(0, I32) for _ in range(4)] for _ in planes] for _ in weights[::2]]
    for first in sl.loop(0, words, step):
        starts = [Displaced(first + quad * 4, offset) for offset in range(0, step, 16)]
        in_flight = [[row.load_run(start, 4) for row in weights] for start in starts]
        for start, rows in zip(starts, in_flight, strict=True):
            for column, plane in enumerate(planes):
                state = plane.load_run(start, 4)
                for upper, lower, totals in zip(rows[::2], rows[1::2], sums, strict=True):
                    for i in (0, 2):
                        sl.multiply_int8(
                            [upper[i], lower[i], upper[i + 1], lower[i + 1]], state[i : i + 2], totals[column]
                        )
    return sums


def _bound(thread: Thread, blocks: int, share: _Share) -> None:
    arrays, (vocab, padded) = thread.arrays, thread.arrays["weights"].shape
    count = arrays["count"].item()
    line = thread.index % 32 // 4
    quad = thread.index % 4
    first_token = (thread.task % blocks * (_PRODUCT_THREADS // 32) + thread.index // 32) * share.tokens
    tokens = [first_token + line + i for i in range(0, share.tokens, 8)]
    firsts = [thread.task // blocks * _MOST_STATES + 8 * i for i in range(share.eights)]
    # Past either end, a lane repeats the last row, and stores nothing.
    inside = [sl.minimum(token, vocab - 1) for token in tokens]
    planes = [
        arrays["planes"].at(sl.minimum(first + line, count - 1), sl.constant(plane, I32))
        for first in firsts
        for plane in (0, 1)
    ]
    numbers = [arrays["rows"].at(token).load_run(0, 4) for token in inside]
    weights = [arrays["weights"].at(token).view(U32) for token in inside]
    sums = _multiply(weights, planes, padded // 4, share.words, quad)
    biases = [arrays["bias"].at().load(token) if "bias" in arrays else 0 for token in inside]

    for eight, odd in itertools.product(range(share.eights), (0, 1)):
        row = firsts[eight] + quad * 2 + odd
        step, norm, shift, _ = arrays["states"].at(sl.minimum(row, count - 1)).load_run(0, 4)
        for i, (token, bias, (scale, by_norm, by_step, _)) in enumerate(zip(tokens, biases, numbers, strict=True)):
            high, low = (sums[i // 2][2 * eight + plane][i % 2 * 2 + odd].astype(F32) for plane in (0, 1))
            estimate = (high + low * (1 / LOW_PLANE)) * step * scale + shift
            radius = norm * by_norm + step * by_step
            for name, edge in (("lower", estimate - radius), ("upper", estimate + radius)):
                arrays[name].at(row).store(token, edge + bias, where=(token < vocab) & (row < count))


def bound_kernels(arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    """From `hidden`, the `count` of its real rows, the fields of `Quantised` and any `bias`, to `lower` and `upper`."""
    rows, (vocab, padded) = arrays["hidden"].shape[0], arrays["weights"].shape
    states = {"planes": ArraySpec((rows, 2, padded // 4), U32, scratch=True), "states": ArraySpec((rows, 4), F32)}
    exchanges = dict.fromkeys(("largest", "squares", "shift"), int8_state.EXCHANGE)
    split = Kernel(
        "split_state", _split_state, {name: arrays[name] for name in ("hidden", "columns")}, states, exchanges,
        tasks=rows, cluster=1, threads=int8_state.THREADS,
    )  # fmt: skip
    share = _Share.of(rows, padded)
    weights = dataclasses.replace(arrays["weights"], streamed=True)
    blocks = ceil_div(vocab, share.tokens * _PRODUCT_THREADS // 32)
    product = Kernel(
        "bound_logits",
        functools.partial(_bound, blocks=blocks, share=share),
        {name: spec for name, spec in arrays.items() if name not in split.inputs} | {"weights": weights} | states,
        dict.fromkeys(("lower", "upper"), ArraySpec((rows, vocab), F32)),
        {},
        tasks=blocks * ceil_div(rows, _MOST_STATES),
        cluster=1,
        threads=_PRODUCT_THREADS,
    )
    return [split, product]
