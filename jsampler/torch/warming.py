"""Compiles ahead of time, so that no later call waits for a compiler."""

from __future__ import annotations

import concurrent.futures
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from jsampler.torch import direct
from pallas_kernels.simt import nvrtc


class Precompiled(NamedTuple):
    """What `precompile` did. The XLA route has no kernels of its own, so it counts none."""

    kernels: int  # Loaded onto the GPU.
    compiled: int  # Those that NVRTC built. The others were in the cache folder, or share their source.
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
