"""One request's scalars, expanded inside the kernel: its parameters and its noise keys."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from pallas_kernels.load.drafts import num_drafts
from pallas_kernels.load.paths import path_length
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, I64, U64, Value
from pallas_kernels.simt.memory import Array
from pallas_kernels.spec import noise
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import GREEDY_BELOW, ORDERS, UNLIMITED, FilterOrder, Options


def integer(array: Array | None, request: Value) -> Value:
    """The request's value as an int32, or 0 if the call has no such operand."""
    return sl.constant(0, I32) if array is None else array.item(request).astype(I32)


def row_key(operands: Operands[Array], request: Value) -> noise.Words:
    keys = operands.key or operands.slot_keys or operands.row_keys
    if keys.spec.dtype == I64:
        low, high = sl.split(keys.item(request))
    else:
        high, low = (keys.at() if operands.key else keys.at(request)).load_run(0, 2)
    return noise.row_key((high, low), request) if operands.key else (high, low)


def draw_key(operands: Operands[Array], request: Value, draft_index: Value, purpose: noise.Purpose) -> noise.Words:
    step = integer(operands.step, request) + path_length(operands, request, draft_index)
    return noise.stream(row_key(operands, request), integer(operands.position, request), purpose, step)


def unless_padding(operands: Operands[Array], request: Value, status: Value) -> Value:
    """A row whose slot is negative has no status."""
    return status if operands.slots is None else sl.where(operands.slots.item(request) < 0, 0, status)


class Parameters:
    """Reads a request's parameters. `good` holds while each has been in the range that the table gives it."""

    def __init__(self, operands: Operands[Array], request: Value) -> None:
        self._operands, self._request, self.good = operands, request, sl.constant(True, BOOL)

    def _read(self, array: Array) -> tuple[Value, Value]:
        value, legal = array.item(self._request), Operands.TABLE[array.name].legal
        assert legal is not None
        if value.dtype == F32:
            return value, (value >= legal.least) & (value <= legal.greatest)
        return value, value.astype(I64).view(U64) <= legal.greatest  # As unsigned, a negative counter is huge.

    def real(self, array: Array) -> Value:
        value, in_range = self._read(array)
        self.good = self.good & in_range
        return value

    def penalty(self, array: Array) -> Value:
        """Its neutral value if it is bad. Without a history, any other value is."""
        (value, usable), neutral = self._read(array), Operands.TABLE[array.name].neutral
        if self._operands.counts is None:
            usable = value == neutral
        self.good = self.good & usable
        return sl.where(usable, value, neutral)

    def check_counters(self) -> None:
        """A position or a step that wrapped would repeat another's draw."""
        for _, counter in self._operands.only(Operands.position, Operands.step).items():
            if not counter.spec.by_value:  # The host has checked a number.
                self.good = self.good & self._read(counter)[1]

    def check_indices(self, num_slots: int) -> None:
        """The slot and the flat rows that the request needs must lie inside their tables."""
        operands, request = self._operands, self._request
        if operands.slots:
            self.good = self.good & (operands.slots.item(request) < num_slots)
        for rows, count, bonus in operands.flat_rows():
            needed, limit = num_drafts(operands, request) + bonus, count.item().astype(U64)
            for i in range(rows.shape[1]):
                inside = rows.at(request).load(i).astype(I64).view(U64) < limit
                self.good = self.good & (inside | (needed <= i))


class Penalties(NamedTuple):
    repetition: Value
    frequency: Value
    presence: Value
    compound: Value | None = None


def _top_k(array: Array, request: Value, vocab: int) -> Value:
    k = sl.clamped(array.item(request), 0, vocab)
    return sl.where((k == 0) | (k == vocab), UNLIMITED, k)


@dataclasses.dataclass(frozen=True)
class Rules:
    """A request's parameters, made safe. A row with a bad one is greedy, and a greedy row has k = 1 and scale 1."""

    scale: Value
    k: Value
    p: Value
    log_min_p: Value  # Times the temperature that min-p sees, so in logits.
    greedy: Value
    bad: Value
    penalties: Penalties | None = None
    truncates: bool = True  # Whether any row but a greedy one may have a filter.
    order: FilterOrder = ORDERS["vllm"]
    n_sigma: Value | None = None

    @staticmethod
    def read(operands: Operands[Array], request: Value, options: Options) -> Rules:
        parameters = Parameters(operands, request)
        if operands.inv_temperature is not None:
            k = _top_k(operands.topk, request, options.vocab)
            scale = parameters.real(operands.inv_temperature)
            bad = ~parameters.good
            p, log_min_p = sl.constant(1, F32), sl.constant(-math.inf, F32)
            return Rules(sl.where(bad, 1, scale), sl.where(bad, 1, k), p, log_min_p, greedy=bad, bad=bad)

        k = _top_k(operands.top_k, request, options.vocab)
        temperature = parameters.real(operands.temperature)
        p = parameters.real(operands.top_p)
        min_p = parameters.real(operands.min_p)
        penalties = Penalties(*map(parameters.penalty, operands.penalties))
        parameters.check_counters()
        parameters.check_indices(options.num_slots)
        for array in filter(None, (operands.draft_temperature, operands.soft_cap)):
            parameters.real(array)
        n_sigma = operands.top_n_sigma and parameters.real(operands.top_n_sigma)

        good = parameters.good
        if not options.truncate:
            good = good & (k == UNLIMITED) & (p == 1) & (min_p == 0)
            good = good if n_sigma is None else good & (n_sigma == 0)
            k, p, n_sigma = sl.constant(UNLIMITED, I32), sl.constant(1, F32), None
        greedy = ~good | (temperature < GREEDY_BELOW)
        temperature = sl.where(greedy, 1, temperature)
        k = sl.where(greedy | (p == 0), 1, k)
        reach: Value | float = -math.inf
        if options.truncate:
            reach = sl.log(min_p) if options.order.unscaled else sl.log(min_p) * temperature
        n_sigma = None if n_sigma is None else sl.where(greedy, 0, n_sigma)
        log_min_p = sl.where(good, reach, -math.inf, F32)
        scale = 1 / temperature
        p = sl.where(greedy, 1, p)
        return Rules(scale, k, p, log_min_p, greedy, ~good, penalties, options.truncate, options.order, n_sigma)
