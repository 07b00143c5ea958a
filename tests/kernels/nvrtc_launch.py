"""NVRTC in the place of Mosaic, so that every test of the kernels can run through either compiler."""

import math

import numpy as np

from pallas_kernels.block.card import named_card
from pallas_kernels.simt import driver, in_jax, nvrtc

DEVICE = 0


def _run(launch, kernel, arrays):
    driver.bind(DEVICE)
    inputs = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    outputs = [np.empty(math.prod(spec.shape) * spec.dtype.itemsize, np.uint8) for spec in kernel.written.values()]
    pointers = [driver.call("cuMemAlloc", max(array.size, 1)) for array in inputs + outputs]
    for pointer, array in zip(pointers, inputs, strict=False):
        driver.call("cuMemcpyHtoD", pointer, array.ctypes.data, array.size)
    launch(0, kernel.tasks, [int(pointer) for pointer in pointers])
    for pointer, array in zip(pointers[len(inputs) :], outputs, strict=True):
        driver.call("cuMemcpyDtoH", array.ctypes.data, pointer, array.size)
    for pointer in pointers:
        driver.call("cuMemFree", pointer)
    return [x.view(spec.dtype).reshape(spec.shape) for x, spec in zip(outputs, kernel.outputs.values(), strict=False)]


def launcher(capability):
    """For a GPU of that compute capability."""

    def launch(kernel, arrays):
        is_planned = named_card.value and kernel.name != "probe"  # The probe asks about the real card.
        planned = named_card.value.capability if is_planned else capability
        (image,) = nvrtc.images([kernel], nvrtc.architecture(planned, virtual=planned != capability))
        loaded = driver.load(kernel, image, DEVICE)
        return in_jax.on_host(lambda kernel, host: _run(loaded, kernel, host))(kernel, arrays)

    return launch
