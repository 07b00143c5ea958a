"""Compiles ahead of time, so that no later call waits for a compiler."""

from __future__ import annotations

import bisect
import concurrent.futures
import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jsampler._call import limits
from jsampler._call.description import OPERATIONS
from jsampler.torch._runtime import direct, routes, through_jax
from jsampler.torch._runtime.direct import Launches
from pallas_kernels.simt import nvrtc
from pallas_kernels.spec.operands import Operands, Results

# The batch sizes that kernels are planned for. The last fills any card, so it serves every larger batch too.
_PLANNED_SIZES = (1, 8, 32, 64, 128, 256)


def _compiled_sizes(most: int) -> list[int]:
    """Batch sizes that between them make either route compile for every batch up to `most`."""
    return sorted({min(through_jax.bucket(rows), most) for rows in range(1, most + 1)})


def warm_up(call: Callable[[int], Any], max_batch: int = 256) -> None:
    """Compiles a call for every batch size up to `max_batch`, by making it for a few of them.

    >>> logits = torch.zeros(2, 4)
    >>> jt.warm_up(lambda batch: jt.sample(None, logits[:batch]), max_batch=2)

    Args:
      call: takes a batch size, and calls the samplers as they will be called later.
      max_batch: the largest batch.

    Returns:
      Nothing.
    """
    for batch in _compiled_sizes(limits.static_integer("max_batch", max_batch, 1)):
        call(batch)


class Precompiled(NamedTuple):
    """What `precompile` did. The XLA route has no kernels of its own, so it counts none.

    >>> jt.precompile([]).kernels
    0

    Attributes:
      kernels: how many were loaded onto the GPU.
      compiled: how many of those NVRTC built. The others were in the cache folder, or share their source.
      seconds: the time taken.
    """

    kernels: int
    compiled: int
    seconds: float


def precompile(calls: Iterable[Callable[[], Any]]) -> Precompiled:
    """Makes each call once, side by side in threads, so that their kernels are built on all of the host's cores.

    Args:
      calls: functions without arguments, each of which calls a sampler as it will be called later.

    Returns:
      The number of kernels that were loaded, how many of them were compiled, and the time taken.

    >>> logits = torch.randn(8, 100)
    >>> done = jt.precompile([lambda: jt.sample(0, logits, position=0), lambda: jt.sample(0, logits[:1], position=0)])
    >>> done.seconds > 0
    True
    """
    begun, loaded, compiled = time.perf_counter(), len(direct.loaded), len(nvrtc.compiled_here)
    inference = torch.is_inference_mode_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run(call: Callable[[], Any]) -> None:
        if stream is not None:  # A new thread starts on the default stream of the first GPU.
            torch.cuda.set_stream(stream)
        with torch.inference_mode(inference):
            call()

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(run, calls))
    return Precompiled(len(direct.loaded) - loaded, len(nvrtc.compiled_here) - compiled, time.perf_counter() - begun)


class Prepared:
    """A call of the public `function` on operands by name, for batches of up to `most` rows.

    It is built ahead for every batch size, so an engine's step compiles nothing and checks nothing.

    Args:
      function: the sampler's name.
      static: its static keywords. `implementation` is "pallas" or "xla".
      example: gives operands for a batch size. Every later call must have their names, dtypes, strides and alignments.
      most: the largest batch.
    """

    def __init__(
        self, function: str, static: Mapping[str, Any], example: Callable[[int], dict[str, Any]], most: int
    ) -> None:
        self._operation, self._static, self._example = OPERATIONS[function], static, example
        self._direct = static["implementation"] == "pallas"
        if self._direct:
            self._sizes = _PLANNED_SIZES[: bisect.bisect_left(_PLANNED_SIZES, most) + 1]
        else:
            self._sizes = tuple(_compiled_sizes(most))
        self._planned: dict[int, Launches] = {}
        self._by_rows: dict[int, Launches] = {}

    def builds(self) -> list[Callable[[], None]]:
        """For `precompile`, which must run them before the first call."""
        return [functools.partial(self._build, rows) for rows in self._sizes]

    def _build(self, rows: int) -> None:
        if not self._direct:
            self(rows, self._example(rows))
            return
        launches, _ = routes.prepare(self._operation, Operands(**self._example(rows)), self._static, forced=False)
        assert isinstance(launches, Launches)
        self._planned[rows] = launches

    def __call__(self, rows: int, operands: dict[str, Any]) -> Results[Tensor]:
        if not self._direct:
            return routes.run(self._operation, Operands.of(operands), self._static)
        if (launches := self._by_rows.get(rows)) is None:
            size = next((size for size in self._sizes if size >= rows), self._sizes[-1])
            launches = self._by_rows[rows] = self._planned[size].for_rows(rows)
        return launches(Operands.of(operands))
