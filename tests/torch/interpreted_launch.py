"""The direct route on CPU tensors, with the interpreter in place of the GPU.

It is handed the very bytes that the GPU's launcher would be, so it checks the addresses, strides, alignments, by-value
numbers and batch buckets that the route works out.
"""

import ctypes
import dataclasses
import math
import types

import numpy as np

from jsampler.torch import history
from jsampler.torch._runtime import direct, plain_kernels, routes
from pallas_kernels.block.card import CARDS, named_card
from pallas_kernels.simt import driver
from pallas_kernels.simt.interpreter import run_in_place
from pallas_kernels.spec.operands import Operands


def _length(name, spec, arguments, rows):
    """Of an array's first axis, as the caller has it."""
    if "length" in arguments:  # The kernel that appends.
        return arguments["rows"] if spec.in_place else rows * (arguments["length"] if name == "tokens" else 1)
    if (
        name in ("weight", "weights", "rows", "columns", "table", "sources", "amounts", "codes", "token_rows")
        or (name == "bias" and len(spec.shape) == 1)
        or (name == "states" and spec.scratch)
    ):
        return spec.shape[0]
    picked_by = Operands.TABLE[name].picked_by if name in Operands.TABLE else ""
    if picked_by not in arguments:
        return min(spec.shape[0], rows)
    return spec.shape[0] if picked_by == "slots" else arguments[f"num_{picked_by}"]


def _launcher(kernel):
    specs = {**kernel.inputs, **kernel.outputs}
    planned = 1 if kernel.name == "append" else next(iter(kernel.outputs.values())).shape[0]

    def launch(_stream, tasks, numbers):
        packed = np.frombuffer(driver.argument_layout(kernel).pack(*numbers), np.int64)
        arguments, rows = dict(zip(specs, packed.tolist(), strict=False)), tasks * planned // kernel.tasks
        rows = arguments.get("count", rows)
        memory = {name: np.array([value], np.int64).view(np.uint8) for name, value in arguments.items()}
        for name, spec in specs.items():
            if not spec.by_value:
                shape, size = (_length(name, spec, arguments, rows), *spec.shape[1:]), spec.dtype.itemsize
                extent = math.prod(shape) * size
                if spec.strided:
                    strides = [arguments[f"{name}_stride{axis}"] * size for axis in range(len(shape) - 1)]
                    last_row = -(-shape[-1] * size // spec.alignment) * spec.alignment
                    if spec.folded:
                        period, jump = arguments[f"{name}_period"], arguments[f"{name}_jump"] * size
                        shape, strides = (shape[0] // period, period, *shape[1:]), [jump, *strides]
                    extent = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=False)) + last_row
                assert arguments[name] % spec.alignment == 0, name
                memory[name] = np.ctypeslib.as_array((ctypes.c_uint8 * extent).from_address(arguments[name]))
        run_in_place(dataclasses.replace(kernel, tasks=tasks), memory)

    return launch


def install(monkeypatch):
    def kernels_if_any(_implementation, call, _device):
        kernels = direct.Nvrtc(named_card.value or CARDS["h100"])
        return kernels.obstacle(call) or kernels

    monkeypatch.setattr(routes, "_direct", kernels_if_any)
    monkeypatch.setattr(routes, "_prepared", {})
    monkeypatch.setattr(direct, "load", lambda kernels, *_: [(kernel, _launcher(kernel)) for kernel in kernels])
    monkeypatch.setattr(direct, "card_of", lambda _: CARDS["h100"])
    monkeypatch.setattr(history, "_loaded", {})
    plain_kernels._loaded.cache_clear()
    monkeypatch.setattr(direct, "_bind_context", lambda _: None)
    # The direct route alone sees these. PyTorch's own code asks for the current GPU too, if there is one.
    no_gpu = types.SimpleNamespace(_cuda_getDevice=lambda: None, _cuda_getCurrentRawStream=lambda _: 0)
    monkeypatch.setattr(direct, "_C", no_gpu)
