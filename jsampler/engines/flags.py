"""Tells a decoding loop which rows had a `Status` flag, without making it wait for the device."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from jsampler.engines import reports


class FlagReporter:
    """Copies each step's `status` to the host behind the step, and reports its flags once the copy has arrived."""

    def __init__(self, report: Callable[[str], None] = reports.warn) -> None:
        self.flagged_rows = 0  # Of those that have been reported.
        self.seen = 0  # Every flag that they had.
        self._report = report
        self._pending: collections.deque[tuple[Tensor, torch.Event | None, str, Sequence[str]]]
        self._pending = collections.deque()

    def add(self, status: Tensor, where: str, requests: Sequence[str] = ()) -> None:
        """`requests` names the rows, where the engine has names for them."""
        copy, arrival = status.to("cpu", non_blocking=True), None
        if status.is_cuda:
            arrival = torch.accelerator.current_stream(status.device.index).record_event()
        self._pending.append((copy, arrival, where, requests))
        while self._pending and ((arrival := self._pending[0][1]) is None or arrival.query()):
            self._report_oldest()

    def flush(self) -> None:
        """Waits for the steps that are left, and reports them."""
        while self._pending:
            self._report_oldest()

    def _report_oldest(self) -> None:
        status, arrival, where, requests = self._pending.popleft()
        if arrival is not None:
            arrival.synchronize()
        flags = status.numpy()
        if count := np.count_nonzero(flags):
            self.flagged_rows += int(count)
            self.seen |= int(np.bitwise_or.reduce(flags, None))
            self._report(reports.describe(flags, where, requests))
