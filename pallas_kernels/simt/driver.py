"""Loads and launches NVRTC's kernels through the CUDA driver, with no JAX in between."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels.simt import nvrtc
from pallas_kernels.simt.bindings import checked_call
from pallas_kernels.simt.kernel import PORTABLE_CLUSTER, Kernel

Launch = Callable[[int, int, Any], None]  # Takes a stream, the number of tasks, and a number for each operand.

_MOST_ARGUMENTS = 511  # With the pointer before them, 4 KiB.


@functools.cache
def _library() -> Any:
    major = nvrtc.version()[0]  # A driver runs the cubins of every CUDA that has its major version.
    from cuda.bindings import driver

    advice = f"install an NVIDIA driver for CUDA {major}.0 or newer"
    try:
        (status,), (_, found) = driver.cuInit(0), driver.cuDriverGetVersion()
    except RuntimeError as error:
        raise nvrtc.Unavailable(f"the CUDA driver cannot be loaded: {advice}") from error
    if status:
        raise nvrtc.Unavailable(f"the CUDA driver cannot start ({status.name}): {advice}")
    if found // 1000 < major:
        raise nvrtc.Unavailable(f"the driver is for CUDA {found // 1000}.{found % 1000 // 10}: {advice}")
    return driver


def call(function: str, *arguments: Any) -> Any:
    """The first result of a function of the driver, if it has any."""
    return checked_call(_library(), function, *arguments)


def require(capability: tuple[int, int]) -> None:
    """Raises `Unavailable` unless kernels can be compiled and launched for such a card."""
    nvrtc.architecture(capability)
    _library()


@functools.cache
def _context(device: int) -> Any:
    """The one that PyTorch and JAX use."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def bind(device: int) -> None:
    """Gives this thread the device's context. A new thread has none."""
    call("cuCtxSetCurrent", _context(device))


class _Arguments(threading.local):
    """A list of one pointer, and then the structure that it points to. The driver copies that during a launch."""

    def __init__(self) -> None:
        words = np.zeros(1 + _MOST_ARGUMENTS, np.uint64)
        words[0] = words.ctypes.data + 8
        self.structure_and_list = words[1:].data, words.ctypes.data


_arguments = _Arguments()


def _function(kernel: Kernel, image: bytes) -> Any:
    function = call("cuModuleGetFunction", call("cuModuleLoadData", image), kernel.entry_point.encode())
    names = _library().CUfunction_attribute
    call("cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.size())
    if kernel.cluster > PORTABLE_CLUSTER:
        call("cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return function


def argument_layout(kernel: Kernel) -> struct.Struct:
    """Packs an address, or a value passed in its place, for each operand."""
    specs = [*kernel.inputs.values(), *kernel.written.values()]
    return struct.Struct("<" + "".join("f4x" if spec.by_value and spec.dtype.kind == "f" else "q" for spec in specs))


def load(kernel: Kernel, image: bytes, device: int) -> Launch:
    """Loads the compiled `image` of `kernel`. The device's context must be current at each launch."""
    bind(device)
    function, pack_into = _function(kernel, image), argument_layout(kernel).pack_into
    launch_kernel, cluster, threads, size = _library().cuLaunchKernel, kernel.cluster, kernel.threads, kernel.size()
    as_stream = functools.lru_cache(64)(_library().CUstream)  # Converting an integer at each launch takes longer.

    def launch(stream: int, tasks: int, arguments: Any) -> None:
        structure, pointers = _arguments.structure_and_list
        pack_into(structure, 0, *arguments)
        (status,) = launch_kernel(function, tasks * cluster, 1, 1, threads, 1, 1, size, as_stream(stream), pointers, 0)
        if status:
            raise RuntimeError(f"the launch of {kernel.name} failed with {status.name}")

    return launch
