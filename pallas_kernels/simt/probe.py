"""Finds out whether JAX's assembler can build the kernels, by giving it the smallest."""

from __future__ import annotations

import concurrent.futures
import re
from typing import Any

import jax

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.memory import ArraySpec


def _body(thread: Thread) -> None:
    sl.sync(cluster=True)  # In a cluster, the newest instruction that any kernel has.
    thread.arrays["out"].at().store(0, thread.index)


def _assemble(device: Any, clustered: bool) -> None:
    from pallas_kernels.simt import mosaic

    kernel = Kernel("probe", _body, {}, {"out": ArraySpec((1,), sl.I32)}, {}, 1, 2 if clustered else 1, 128)
    on_device = jax.sharding.make_single_device_sharding(device)
    jax.jit(lambda: mosaic.launch(kernel, []), out_shardings=on_device).lower().compile()


def assembler_obstacle(device: Any, clustered: bool) -> str | None:
    """Why Mosaic cannot build kernels for the JAX `device`, if it cannot. Only JAX knows which `ptxas` it will take."""
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:  # It is free of the caller's trace and mesh.
        try:
            fresh_thread.submit(_assemble, device, clustered).result()
        except jax.errors.JaxRuntimeError as error:
            cause = re.sub(r"\s+", " ", str(error))[:200]
            return (
                "JAX cannot assemble them, which takes the ptxas of CUDA 12.8 or newer: install jsampler's 'cuda12' or "
                f"'cuda13' extra ({cause})"
            )
    return None
