"""Device and wall time of a call, in microseconds, for JAX and PyTorch alike."""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, cast

import jax

Call = Callable[[int], Any]  # Takes the number of the call, by which it rotates its inputs.


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _wait(result: Any) -> None:
    jax.block_until_ready(result)
    if on_gpu() and "torch" in sys.modules:
        sys.modules["torch"].cuda.synchronize()


def _repeat(call: Call, count: int) -> None:
    result = None
    for i in range(count):
        result = call(i)
    _wait(result)


class _AsItIs(jax.stages.Wrapped):
    """JAX's profiler jits any other callable, and a PyTorch call cannot be traced."""

    def __call__(self, call: Call, count: int) -> None:
        _repeat(call, count)

    trace = lower = cast(Any, None)


def kernel_times(call: Call, count: int) -> dict[str, float]:
    """The mean time per call of each kernel, from CUPTI. Copies and fills that are not kernels are left out."""
    from jax.experimental.mosaic.gpu.profiler import Cupti

    _, events = Cupti(finalize=False).measure(_AsItIs(), aggregate=False)(call, count)
    times: dict[str, float] = {}
    for name, milliseconds in events or ():
        times[name] = times.get(name, 0) + 1000 * milliseconds / count
    return times


def wall_time(call: Call, count: int, rounds: int = 3) -> float:
    """Per call, back to back: the median of `rounds` runs."""
    _repeat(call, 2)
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        _repeat(call, count)
        times.append(1e6 * (time.perf_counter() - start) / count)
    return sorted(times)[rounds // 2]


def graph_time(call: Call, count: int, replays: int = 9) -> float:
    """Per call of PyTorch's, in a CUDA graph, so with the gaps between its launches: the median of `replays`."""
    import torch

    _repeat(call, count)
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # See docs/how-to/pytorch.md.
        for i in range(count):
            call(i)
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(1000 * start.elapsed_time(end) / count for start, end in itertools.pairwise(marks))


def columns(call: Call, count: int, prefix: str = "") -> dict[str, float]:
    """A table's columns for the wall time and, on a GPU, the device time."""
    times = {f"{prefix}wall us": wall_time(call, count)}
    if on_gpu():
        times[f"{prefix}device us"] = sum(kernel_times(call, count).values())
    return times
