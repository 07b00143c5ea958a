"""A part of CUDA that is missing or too old gets a message that says what to install."""

import sys
import types

import jax
import pytest

from pallas_kernels.block import clusters
from pallas_kernels.simt import driver, nvrtc, probe


@pytest.fixture
def install(monkeypatch):
    """Stands a `cuda.bindings` in that reports the given versions, or none."""

    def install(compiler=None, for_cuda=13000, cards=(80, 90)):
        def start(_):
            if for_cuda is None:
                raise RuntimeError("Failed to dlopen libcuda.so.1")
            return (0,)

        bindings = types.SimpleNamespace(
            nvrtc=types.SimpleNamespace(nvrtcVersion=lambda: (0, *compiler), nvrtcGetSupportedArchs=lambda: (0, cards)),
            driver=types.SimpleNamespace(cuInit=start, cuDriverGetVersion=lambda: (0, for_cuda)),
        )
        monkeypatch.setitem(sys.modules, "cuda.bindings", compiler and bindings)

    libraries = nvrtc._library, driver._library
    [library.cache_clear() for library in libraries]
    yield install
    [library.cache_clear() for library in libraries]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ({}, "install cuda-bindings, of the same major version as torch.version.cuda"),
        ({"compiler": (12, 4)}, "NVRTC 12.4 is too old: install a PyTorch built for CUDA 12.8 or newer"),
        ({"compiler": (12, 8), "cards": (80,)}, "does not know compute capability 9.0: install a newer PyTorch"),
        ({"compiler": (13, 0), "for_cuda": None}, "cannot be loaded: install an NVIDIA driver for CUDA 13.0 or newer"),
        ({"compiler": (13, 0), "for_cuda": 12080}, "is for CUDA 12.8: install an NVIDIA driver for CUDA 13.0 or newer"),
    ],
)
def test_a_direct_launch_names_what_it_lacks(install, found, message):
    install(**found)
    with pytest.raises(nvrtc.Unavailable, match=message):
        driver.require((9, 0))


def test_without_the_bindings_clusters_stay_portable(install):
    install()
    assert clusters.largest(0, 1024) == 8


def test_an_old_assembler_is_named(monkeypatch):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("ptxas fatal   : Unsupported .version 8.7;\n current version is '8.4'")

    monkeypatch.setattr(probe, "_assemble", refuse)
    obstacle = probe.assembler_obstacle(None, clustered=True)
    assert "ptxas of CUDA 12.8 or newer: install" in obstacle and "8.7; current version" in obstacle
