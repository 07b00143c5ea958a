"""Asks the CUDA driver how many blocks one cluster may have on a device. A MIG slice allows fewer than its card."""

from __future__ import annotations

import functools

from pallas_kernels.simt.bindings import checked_call
from pallas_kernels.simt.kernel import PORTABLE_CLUSTER

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"
_THREADS = 512  # Of the largest block that any kernel has.
_BLOCKS = 64  # Of a grid that every size of cluster divides.


def largest(device: int, shared_bytes: int) -> int:
    """For blocks of `shared_bytes`, on the CUDA device of that number.

    JAX does not need the package that reaches the driver, and it can compile for a card on a host that has no driver.
    Without either, the answer is the portable size.
    """
    try:
        from cuda.bindings import driver

        call = functools.partial(checked_call, driver)
        call("cuInit", 0)
    except (ImportError, RuntimeError):
        return PORTABLE_CLUSTER

    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device)))
    try:
        kernel = call("cuModuleGetFunction", call("cuModuleLoadData", _EMPTY_KERNEL), b"probe")
        names = driver.CUfunction_attribute
        call("cuFuncSetAttribute", kernel, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        call("cuFuncSetAttribute", kernel, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        launch = driver.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = _BLOCKS, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = _THREADS, 1, 1
        launch.sharedMemBytes = shared_bytes
        return call("cuOccupancyMaxPotentialClusterSize", kernel, launch)
    finally:
        call("cuCtxPopCurrent")
