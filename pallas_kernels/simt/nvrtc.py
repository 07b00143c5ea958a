"""Compiles a kernel's CUDA C++ with NVRTC. This needs no GPU."""

from __future__ import annotations

import collections
import functools
import hashlib
import pathlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from pallas_kernels.simt import cuda_source, disk_cache
from pallas_kernels.simt.bindings import checked_call
from pallas_kernels.simt.kernel import Kernel

OLDEST = (12, 8)  # The first CUDA with the fences that a cluster's exchanges use.
_NEW_TORCH = "a PyTorch built for CUDA 12.8 or newer"
_BINDINGS = "cuda-bindings, of the same major version as torch.version.cuda; PyTorch brings it only on Linux"

# Threads that need one source wait for the first of them, and then find its image on the disk.
_building: collections.defaultdict[int, threading.Lock] = collections.defaultdict(threading.Lock)
compiled_here: list[str] = []  # The names of the kernels that this process has compiled, and not read from the disk.


class Unavailable(RuntimeError):
    """Some part of CUDA is missing or too old. The message says what to install."""


class Compiled(NamedTuple):
    image: bytes  # A cubin, or PTX.
    log: str  # With ptxas's count of registers, for a cubin.


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise Unavailable(f"NVRTC cannot be reached: install {_BINDINGS}") from error
    try:
        found = tuple(nvrtc.nvrtcVersion()[1:])
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise Unavailable(f"NVRTC cannot be loaded ({cause}): install {_NEW_TORCH}, or nvidia-cuda-nvrtc") from error
    if found < OLDEST:
        raise Unavailable(f"NVRTC {found[0]}.{found[1]} is too old: install {_NEW_TORCH}")
    return nvrtc


def version() -> tuple[int, int]:
    return tuple(_library().nvrtcVersion()[1:])


def architecture(capability: tuple[int, int], *, virtual: bool = False) -> str:
    """NVRTC's name for a card. A `virtual` one gives PTX, which the driver compiles for any later card."""
    major, minor = capability
    if 10 * major + minor not in _call("nvrtcGetSupportedArchs"):
        found = ".".join(map(str, version()))
        raise Unavailable(f"NVRTC {found} does not know compute capability {major}.{minor}: install a newer PyTorch")
    if virtual:
        return f"compute_{major}{minor}"
    return f"sm_{major}{minor}" + "a" * (major >= 9)


def _call(function: str, *arguments: Any) -> Any:
    return checked_call(_library(), function, *arguments)


def _fetch(part: str, program: Any) -> bytes:
    buffer = bytes(_call(f"nvrtcGet{part}Size", program))
    _call(f"nvrtcGet{part}", program, buffer)
    return buffer


def _options(target: str) -> list[str]:
    # Mosaic fuses no multiplication with an addition either, so the two compilers give the same bits.
    return [f"--gpu-architecture={target}", "--fmad=false", "--disable-warnings", "--ptxas-options=--verbose"]


def compile_source(source: str, target: str) -> Compiled:
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [option.encode() for option in _options(target)]
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        log = _fetch("ProgramLog", program).decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC could not compile a kernel for {target}:\n{log}")
        return Compiled(_fetch("PTX" if target.startswith("compute") else "CUBIN", program), log)
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def _package_digest() -> str:
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def images(kernels: Sequence[Kernel], target: str, recipe: str | None = None) -> list[bytes]:
    """The compiled kernels of one call, from the disk if any process has built them before.

    Writing a kernel's source takes a tenth of a second. A `recipe` says everything that the kernels were planned from,
    and finds their images without that. If one is missing, every source is written, since a plan checks what its
    kernels read between them.
    """
    compiler = version(), _options(target)
    sources = functools.cache(lambda: [cuda_source.source(kernel) for kernel in kernels])

    def by_source(index: int) -> bytes:
        source = sources()[index]

        def build() -> bytes:
            compiled_here.append(kernels[index].name)
            return compile_source(source, target).image

        with _building[hash(source)]:
            return disk_cache.cached(repr((*compiler, source)), build)

    def by_recipe(index: int) -> bytes:
        return disk_cache.cached(repr((*compiler, _package_digest(), recipe, index)), lambda: by_source(index))

    return [(by_source if recipe is None else by_recipe)(index) for index in range(len(kernels))]
