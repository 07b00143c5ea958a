"""An estimate of every logit, from the 2-bit copy of an output layer. `two_bits.estimates` is the plain twin.

The copy is stored in the order in which the tensor cores take it, so a warp reads its panel from start to end. One
word is a lane's share of one product, with each of the instruction's four registers in two bits of every byte.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.output_layer import int8_state
from pallas_kernels.output_layer.constants import (
    DEPTH_STEP,
    EXPONENT_BITS,
    GREATEST_POWER,
    INVERSE_POWER,
    LEAST_POWER,
    PANEL,
)
from pallas_kernels.output_layer.int8_state import across_block, as_word, load_runs, nearest_int8, own_runs
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.language import F32, I32, U32, Value, Var
from pallas_kernels.simt.memory import ArraySpec, Displaced, Pointer

_TILES = PANEL // 16  # Of a panel, each with the rows of one product.
_LOAD = 32 * 4  # The words that a warp loads at once: a tile's 128 columns, or 64 columns of eight states.
_THREADS = 128

Sums = list[list[list[Var]]]  # A lane's four, for each eight of the states and each tile.


class _Share(NamedTuple):
    """A warp multiplies a panel by `eights` of the states, and loads the codes `ahead` steps of 128 columns early.

    With one eight, a single step leaves so many registers that all the warps of a large layer run at once.
    """

    eights: int
    ahead: int

    @staticmethod
    def of(rows: int, padded: int) -> _Share:
        eights = min(ceil_div(rows, 8), 4)
        return _Share(eights, 2 if eights == 2 and padded % (2 * DEPTH_STEP) == 0 else 1)


def _first_word(state: Value, padded: int) -> Value:
    """Eight states are interleaved, 64 columns at a time."""
    return state // 8 * (2 * padded) + state % 8 * 16


def _round_state(thread: Thread) -> None:
    """A block writes one state in int8, and then half its step and three times its sum. The step is a power of 2."""
    hidden, columns = thread.arrays["hidden"], thread.arrays["columns"]
    padded = columns.shape[1]
    starts = own_runs(thread, padded)
    given = load_runs(hidden.at(thread.task), starts, hidden.shape[1])
    centres, scales = (load_runs(columns.at(sl.constant(row, I32)), starts, padded) for row in (0, 1))
    state = [(x - centre) * scale for x, centre, scale in zip(given, centres, scales, strict=True)]

    largest = across_block(thread, "largest", sl.maximum, sl.tree(sl.maximum, list(map(sl.absolute, state))))
    power = sl.clamped(largest.view(I32) & EXPONENT_BITS, LEAST_POWER, GREATEST_POWER)
    inverse_step = (INVERSE_POWER - power.view(U32)).view(F32)
    whole = [nearest_int8(x * inverse_step) for x in state]
    for i, start in enumerate(starts):
        place = _first_word(thread.task, padded) + start // 64 * _LOAD + start // 4 % 16
        thread.arrays["states"].at().store(place, as_word(whole[4 * i : 4 * i + 4]), where=start < padded)

    total = across_block(thread, "total", operator.add, sl.total(whole))
    numbers = [power.view(F32) * (1 / 128), 3 * total]
    thread.arrays["numbers"].at(thread.task).store_run(0, numbers, where=thread.index == 0)


def _add_half_step(sums: Sums, tiles: list[list[Value]], states: list[list[Value]]) -> None:
    """64 columns: two words of each tile, by four words of each eight.

    The codes of a lane's second row are not shifted down, so its sums are 4 times too large.
    """
    for (tile, words), i in itertools.product(enumerate(tiles), (0, 1)):
        registers = [bits & (0x03030303 << 2 * row) for bits in (words[i], words[i] >> 4) for row in (0, 1)]
        for of_eight, state in zip(sums, states, strict=True):
            sl.multiply_int8(registers, state[2 * i : 2 * i + 2], of_eight[tile])


def _multiply(codes: Pointer, states: Pointer, firsts: list[Value], lane: Value, steps: int, ahead: int) -> Sums:
    """`firsts` has this lane's first word in each eight of the states."""

    def load(step: Value) -> list[Value]:
        start = step * (_TILES * _LOAD) + lane * 4
        offsets = range(0, ahead * _TILES * _LOAD, _LOAD)
        return [word for offset in offsets for word in codes.load_run(Displaced(start, offset), 4, where=step < steps)]

    sums = [[[Var(0, I32) for _ in range(4)] for _ in range(_TILES)] for _ in firsts]
    in_flight = [Var(word) for word in load(sl.constant(0, I32))]
    for step in sl.loop(0, steps, ahead):
        words = [word.get() for word in in_flight]
        sl.assign(in_flight, load(step + ahead))
        starts = [first + step * (2 * _LOAD) for first in firsts]
        for i, half in itertools.product(range(ahead), (0, 1)):
            tiles = [words[(i * _TILES + tile) * 4 + 2 * half :][:2] for tile in range(_TILES)]
            offset = (2 * i + half) * _LOAD
            _add_half_step(sums, tiles, [states.load_run(Displaced(start, offset), 4) for start in starts])
    return sums


def _estimate(thread: Thread, share: _Share, groups: int) -> None:
    """Neighbouring warps take the `groups` of states for one panel, so that it comes from memory once."""
    arrays = thread.arrays
    vocab, padded = arrays["rows"].shape[1], arrays["codes"].shape[1] * 4 // PANEL
    count = arrays["count"].item()
    warp = sl.shuffle(thread.task * (_THREADS // 32) + thread.index // 32, 0)
    panel, first_state = warp // groups, warp % groups * (8 * share.eights)
    lane = thread.index % 32
    line, quad = lane // 4, lane % 4
    with sl.when((panel * PANEL < vocab) & (first_state < count)):
        # Past the last state, a lane repeats that one, and stores nothing.
        own_states = [sl.minimum(first_state + 8 * i + line, count - 1) for i in range(share.eights)]
        firsts = [_first_word(state, padded) + quad * 4 for state in own_states]
        codes = arrays["codes"].at(panel).view(U32)
        sums = _multiply(codes, arrays["states"].at(), firsts, lane, padded // DEPTH_STEP, share.ahead)

        first_token = panel * PANEL + line * 8
        scales, offsets = (arrays["rows"].at(sl.constant(i, I32)).load_run(first_token, 8, stop=vocab) for i in (0, 1))
        for eight, odd in itertools.product(range(share.eights), (0, 1)):
            state = first_state + 8 * eight + quad * 2 + odd
            half_step, thrice_sum = arrays["numbers"].at(sl.minimum(state, count - 1)).load_run(0, 2)
            # The code c stands for (2 c - 3) / 2.
            products = [
                of_tile[2 * row + odd].astype(F32) * (2 / 4**row) - thrice_sum
                for of_tile in sums[eight]
                for row in (0, 1)
            ]
            logits = [sl.fma(x * half_step, *token) for x, *token in zip(products, scales, offsets, strict=True)]
            arrays["estimates"].at(state).store_run(first_token, logits, stop=vocab, where=state < count)


def estimate_kernels(arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    """From `hidden`, the `count` of its real rows and the fields of `TwoBits`, to bfloat16 `estimates`."""
    rows, vocab, padded = arrays["hidden"].shape[0], arrays["rows"].shape[1], arrays["columns"].shape[1]
    states = {
        "states": ArraySpec((8 * ceil_div(rows, 8), padded // 4), U32, scratch=True),
        "numbers": ArraySpec((rows, 2), F32),
    }
    rounding = Kernel(
        "round_state", _round_state, {name: arrays[name] for name in ("hidden", "columns")}, states,
        dict.fromkeys(("largest", "total"), int8_state.EXCHANGE), tasks=rows, cluster=1, threads=int8_state.THREADS,
    )  # fmt: skip
    share = _Share.of(rows, padded)
    groups = ceil_div(rows, 8 * share.eights)
    codes = dataclasses.replace(arrays["codes"], streamed=groups == 1)
    product = Kernel(
        "estimate_logits",
        functools.partial(_estimate, share=share, groups=groups),
        {"count": arrays["count"], "codes": codes, "rows": arrays["rows"], **states},
        {"estimates": ArraySpec((rows, vocab), np.dtype(jnp.bfloat16))},
        {},
        tasks=ceil_div(ceil_div(vocab, PANEL) * groups, _THREADS // 32),
        cluster=1,
        threads=_THREADS,
    )
    return [rounding, product]
