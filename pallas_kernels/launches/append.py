"""Adds a few tokens to each row of a history, in place. Only a direct launch can run it, with a block for each row.

No two threads update one element, so it needs no atomics: of equal tokens, the first acts for all. Likewise, of
rows that share a slot, the first one's block appends them all, in order.
"""

from __future__ import annotations

import numpy as np

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.load.additions import bit_of, token_at
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation, Kernel, Thread
from pallas_kernels.simt.language import BOOL, I32, I64, U32, Value, Var
from pallas_kernels.simt.memory import ArraySpec, BlockArray, Pointer
from pallas_kernels.spec.noise import GROUP

MAX_TOKENS = 32  # Of a row. A warp finds which of them are real.

_THREADS = 256
_NUMBER = ArraySpec((), I64, by_value=True)


def _list_entering(thread: Thread, task: Value, vocab: int) -> Value:
    """Writes the task's real tokens to `entering`, in order, and returns how many there are."""
    length, lane = thread.arrays["length"].item().astype(I32), thread.index % 32
    token, is_real = token_at(thread.arrays["tokens"].at(), task * length + sl.minimum(lane, length - 1), vocab)
    is_real = is_real & (lane < length)
    real = sl.ballot(is_real)
    place = sl.population(real & (bit_of(lane) - 1)).view(I32)
    thread.shared["entering"].store(place, token, where=is_real & (thread.index < 32))
    sl.sync()
    return sl.population(real).view(I32)


def _text_at(recent: Pointer, window: int, entering: BlockArray, index: Value, where: Value) -> Value:
    """An element of the window followed by the entering tokens."""
    old = recent.load(index, where=where & (index < window))
    return sl.where(index < window, old, entering.load(index - window, where=where & (index >= window)))


def _slide_window(thread: Thread, row: Value, added: Value) -> None:
    """Also writes to `leaving` the tokens that drop out, with -1 for each that is not output."""
    recent, num_output = thread.arrays["recent"].at(row), thread.arrays["num_output"].at(row)
    window, entering, index = thread.arrays["recent"].shape[1], thread.shared["entering"], thread.index
    outputs = num_output.load()
    oldest = _text_at(recent, window, entering, index, index < added)
    thread.shared["leaving"].store(index, sl.where(index >= window - outputs, oldest, -1), where=index < added)
    for first in sl.loop(0, window, _THREADS):
        token = _text_at(recent, window, entering, first + index + added, first + index < window)
        sl.sync()
        recent.store(first + index, token, where=first + index < window)
    num_output.store(0, sl.minimum(outputs + added, window), where=index == 0)


def _count(thread: Thread, row: Value, added: Value, vocab: int) -> None:
    """Warp 0 takes the entering tokens, and warp 1 the leaving ones."""
    lists = [thread.shared[name] for name in ("entering", "leaving") if name in thread.shared]
    warp, lane, token = thread.index // 32, thread.index % 32, sl.constant(-1, I32)
    for number, tokens in enumerate(lists):
        is_mine = (warp == number) & (lane < added)
        token = sl.where(is_mine, tokens.load(lane, where=is_mine), token)
    change = Var(0, I32)
    acts = Var((token >= 0) & (token < vocab))
    for i in sl.loop(0, added):
        for number, tokens in enumerate(lists):
            same = tokens.load(i) == token
            change.set(change + sl.where(same, -1 if number else 1, 0, I32))
            acts.set(acts & ~(same & (32 * number + i < thread.index)))
    counts = thread.arrays["counts"].at(row)
    token = sl.maximum(token, 0)
    counts.store(token, counts.load(token, where=acts) + change, where=acts)


def _mark_seen(thread: Thread, row: Value, added: Value) -> None:
    entering, index = thread.shared["entering"], thread.index
    word = entering.load(index, where=index < added) // GROUP
    bits, acts = Var(0, U32), Var(index < added, BOOL)
    for i in sl.loop(0, added):
        other = entering.load(i)
        bits.set(bits | sl.where(other // GROUP == word, bit_of(other), 0))
        acts.set(acts & ~((other // GROUP == word) & (i < index)))
    seen = thread.arrays["seen"].at(row)
    seen.store(word, seen.load(word, where=acts) | bits.view(I32), where=acts)


def _append(thread: Thread, task: Value, row: Value, vocab: int) -> None:
    """Adds the tokens of `task` to the history's `row`."""
    added = _list_entering(thread, task, vocab)
    with sl.when(added > 0):
        if "seen" in thread.arrays:
            _mark_seen(thread, row, added)
        else:
            _slide_window(thread, row, added)
        _count(thread, row, added, vocab)


def _slot_of(thread: Thread, task: Value) -> Value:
    return sl.clamped(thread.arrays["slots"].item(task), -1, 2**31 - 1)


def _tasks_to_append(thread: Thread, slot: Value) -> Value:
    """How many tasks name `slot`, if this block's is the first of them. Otherwise 0."""
    count = thread.arrays["count"].item().astype(I32)
    sharing, is_earlier = Var(0, I32), Var(False, BOOL)
    for first in sl.loop(0, count, _THREADS):
        task = first + thread.index
        shares = (_slot_of(thread, sl.minimum(task, count - 1)) == slot) & (task < count)
        sharing.set(sharing + sl.sync_count(shares))
        is_earlier.set(is_earlier | (shares & (task < thread.task)))
    return sl.where(sl.sync_count(is_earlier.get()) > 0, 0, sharing.get())


def _append_to_slot(thread: Thread, slot: Value, vocab: int) -> None:
    task = Var(thread.task)
    left = Var(_tasks_to_append(thread, slot))
    for _ in sl.repeat_while(lambda: left > 0):
        with sl.when(_slot_of(thread, task.get()) == slot):
            _append(thread, task.get(), slot, vocab)
            left.set(left - 1)
            sl.sync()  # The next task reads what this one wrote.
        task.set(task + 1)


def append_kernel(vocab: int, window: int | None, tokens: np.dtype, slots: np.dtype | None) -> Kernel:
    """It takes contiguous arrays with any number of rows, each of `length` tokens.

    `rows` is the number of the history's rows, and `count` that of the slots.
    """

    def array(dtype: np.dtype, *rest: int, in_place: bool = True) -> ArraySpec:
        return ArraySpec((2, *rest), dtype, dtype.itemsize, in_place=in_place)  # Any first axis but 1 serves for all.

    inputs = {"length": _NUMBER, "rows": _NUMBER, "tokens": array(tokens, in_place=False), "counts": array(I32, vocab)}
    memory = {"entering": Allocation(MAX_TOKENS, I32)}
    if window is None:
        inputs["seen"] = array(I32, ceil_div(vocab, GROUP))
    else:
        inputs |= {"recent": array(I32, window), "num_output": array(I32)}
        memory["leaving"] = Allocation(MAX_TOKENS, I32)
    if slots is not None:
        inputs |= {"slots": array(slots, in_place=False), "count": _NUMBER}

    def body(thread: Thread) -> None:
        row = thread.task if slots is None else _slot_of(thread, thread.task)
        with sl.when((row >= 0) & (row < thread.arrays["rows"].item().astype(I32))):
            if slots is None:
                _append(thread, thread.task, row, vocab)
            else:
                _append_to_slot(thread, row, vocab)

    return Kernel("append", body, inputs, {}, memory, tasks=1, cluster=1, threads=_THREADS)
