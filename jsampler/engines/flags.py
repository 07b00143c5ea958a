"""Tells a decoding loop which rows had a `Status` flag, without making it wait for the device."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jsampler.engines import reports


class _Step(NamedTuple):
    status: Tensor
    where: str
    requests: Sequence[str]


class FlagReporter:
    """Copies each step's `status` to the host behind the step, and reports its flags once the copy has arrived.

    A copy costs the host nearly as much as a draw. So the steps within `interval` seconds of one share the next.
    """

    interval = 0.0  # These three are set on the class, since a pickle of version 0.1 lacks them.
    _copied_at = -math.inf
    _uncopied: tuple[_Step, ...] = ()

    def __init__(self, report: Callable[[str], None] = reports.warn) -> None:
        self.flagged_rows = 0  # Of those that have been reported.
        self.seen = 0  # Every flag that they had.
        self._report = report
        self._pending = collections.deque[tuple[Tensor, torch.Event | None, Sequence[_Step]]]()

    def add(self, status: Tensor, where: str, requests: Sequence[str] = ()) -> None:
        """`requests` names the rows, where the engine has names for them."""
        self._uncopied += (_Step(status, where, requests),)
        if not 0 <= time.monotonic() - self._copied_at < self.interval:  # A pickle's clock may be ahead of ours.
            self._copy()
        while self._pending and ((arrival := self._pending[0][1]) is None or arrival.query()):
            self._report_oldest()

    def flush(self) -> None:
        """Waits for the steps that are left, and reports them."""
        if self._uncopied:
            self._copy()
        while self._pending:
            self._report_oldest()

    def _copy(self) -> None:
        steps, self._uncopied, self._copied_at = self._uncopied, (), time.monotonic()
        status = steps[0].status if len(steps) == 1 else torch.cat([step.status.flatten() for step in steps])
        copy = status.to("cpu", non_blocking=True)
        arrival = torch.accelerator.current_stream(status.device.index).record_event() if status.is_cuda else None
        self._pending.append((copy, arrival, steps))

    def _report_oldest(self) -> None:
        copy, arrival, steps = self._pending.popleft()
        if arrival is not None:
            arrival.synchronize()
        flags = copy.numpy().ravel()
        if not (count := np.count_nonzero(flags)):
            return
        self.flagged_rows += int(count)
        self.seen |= int(np.bitwise_or.reduce(flags))
        ends = np.cumsum([step.status.numel() for step in steps])
        for step, own in zip(steps, np.split(flags, ends[:-1]), strict=True):
            if own.any():
                self._report(reports.describe(own, step.where, step.requests))
