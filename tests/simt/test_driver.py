"""What a launch hands to the CUDA driver."""

import ctypes
import types

from pallas_kernels.block.card import CARDS
from pallas_kernels.simt import driver
from tests.kernels.every_kernel import planned


def test_a_launch_points_the_driver_at_its_arguments(monkeypatch):
    (kernel,), launched = planned("short rows", CARDS["h100"]), []
    layout = driver.argument_layout(kernel)
    arguments = tuple(range(1, len(kernel.inputs) + len(kernel.written) + 1))

    def launch_kernel(*settings):
        *settings, pointers, _ = settings
        structure = ctypes.string_at(ctypes.c_void_p.from_address(pointers).value, layout.size)
        launched.append((*settings, layout.unpack(structure)))
        return (0,)

    monkeypatch.setattr(driver, "_library", lambda: types.SimpleNamespace(cuLaunchKernel=launch_kernel, CUstream=str))
    monkeypatch.setattr(driver, "bind", lambda _: None)
    monkeypatch.setattr(driver, "_function", lambda *_: "function")
    driver.load(kernel, b"", 0)(7, 3, arguments)
    assert launched == [("function", 3 * kernel.cluster, 1, 1, kernel.threads, 1, 1, kernel.size(), "7", arguments)]
