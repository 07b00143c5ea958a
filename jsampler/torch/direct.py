"""The direct route: the Mosaic kernels, launched on PyTorch's current stream with no XLA in between."""

from __future__ import annotations

import math
import operator
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import guards

from jsampler.implementation import plan
from jsampler.signature import Call
from jsampler.torch.dlpack import jax_device
from jsampler.torch.tensors import as_operand, torch_dtype
from pallas_kernels import compat
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.memory import Operand

_INTEGER = Operand((), np.dtype("i8"), by_value=True)
_COPY = "copy of "


class _Launch(NamedTuple):
    launch: Callable[[int, bytes], None]
    operands: tuple[str, ...]
    pack: Callable[..., bytes]
    outputs: Mapping[str, Operand]


_compiled: dict[Any, list[_Launch]] = {}
_compiling = threading.Lock()
_thread = threading.local()


def bucket(rows: int) -> int:
    """The batch size that is compiled for `rows`. A launch's surplus blocks exit at once."""
    return 1 if rows == 1 else max(8, 1 << (rows - 1).bit_length())


def _bind_context() -> None:
    """The launcher uses the driver API, which needs a current context; a new thread has none."""
    torch.cuda.set_device(torch.cuda.current_device())
    _thread.bound = True


def _compile(kernel: Kernel, device: torch.device) -> Callable[[int, bytes], None]:
    from pallas_kernels.simt import mosaic

    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a kernel cannot be compiled during CUDA graph capture: make this call once first")
        shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in kernel.inputs.values()]
        with jax.enable_x64(True), jax.default_device(jax_device(device)):
            lowered = jax.jit(lambda *arrays: mosaic.launch(kernel, arrays)).lower(*shapes)
        torch.cuda.set_device(device)  # JAX may just have started, and left another context current.
        return compat.load_module(compat.mosaic_module(lowered))


def _load(kernel: Kernel, device: torch.device) -> _Launch:
    operands = {**kernel.inputs, **kernel.outputs}
    layout = "".join("f4x" if op.by_value and op.dtype.kind == "f" else "q" for op in operands.values())
    return _Launch(_compile(kernel, device), tuple(operands), struct.Struct(f"<{layout}").pack, kernel.outputs)


def _launches(call: Call, operands: dict[str, Operand], device: torch.device) -> list[_Launch]:
    key = (call.function, call.options, tuple(operands.items()), device)
    with _compiling:
        if key not in _compiled:
            _compiled[key] = [_load(kernel, device) for kernel in plan(call.function, operands, call.options)]
        return _compiled[key]


def _reader(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    """`operator.itemgetter`, which is quick, but always giving a sequence."""
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda items: [items[key] for key in keys]


class Direct:
    """A call with known shapes and strides. Numbers, strides and the batch size travel in the launch's arguments."""

    def __init__(self, call: Call, device: torch.device, values: Mapping[str, Any]) -> None:
        self.device, self.batch, self.copied = device, call.batch, []
        operands, constants = {"num_rows": _INTEGER}, {"num_rows": call.rows}
        numbers, tensors = {}, {}  # For each operand, its key among a call's values.
        for name, view in call.views:
            value = values[view.source]
            if not isinstance(value, Tensor):
                operands[name] = Operand((), view.dtype, by_value=True)
                numbers[name] = view.source
                continue
            tensor = as_operand(value, view, call.batch)
            if tensor.data_ptr() == value.data_ptr():
                tensors[name] = view.source
            else:
                tensors[name] = _COPY + name
                self.copied.append((name, view))
            shape = (bucket(len(tensor)), *tensor.shape[1:])
            strides = [stride if n > 1 else 0 for n, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
            alignment = view.dtype.itemsize
            if view.by_token:  # Read several elements at a time. A lone row must end on a boundary too.
                steps = [stride * alignment for stride in strides if stride] or [shape[-1] * alignment]
                alignment = math.gcd(16, tensor.data_ptr(), *steps)
            operands[name] = Operand(shape, view.dtype, alignment, strided=bool(strides))
            for axis, stride in enumerate(strides):
                operands[f"{name}_stride{axis}"], constants[f"{name}_stride{axis}"] = _INTEGER, stride

        launches = _launches(call, operands, device)
        results = {name: (*call.batch, *spec.shape) for name, spec in call.results}
        self.outputs = []
        for name, out in (item for launch in launches for item in launch.outputs.items()):
            shape = results.get(name, (call.rows, *out.shape[1:]))
            self.outputs.append((name, (shape, torch.empty(shape, device="meta").stride(), torch_dtype(out.dtype))))
        self.constants = tuple(constants.values())
        self.read_numbers, self.read_tensors = _reader([*numbers.values()]), _reader([*tensors.values()])
        order = [*constants, *numbers, *tensors, *dict(self.outputs)]
        self.launches = [(x.launch, _reader([*map(order.index, x.operands)]), x.pack) for x in launches]
        # What `torch.compile` allocates with. It takes the current device, and half the time of `torch.empty`.
        self.allocate, self.index = getattr(guards, f"_empty_strided_{device.type}"), device.index

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Tensor]:
        if torch._C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.device):
                return self(values)
        if not hasattr(_thread, "bound"):
            _bind_context()
        if self.copied:  # The copies live until the launch is queued.
            values = {
                **values,
                **{_COPY + name: as_operand(values[v.source], v, self.batch) for name, v in self.copied},
            }
        results = {name: self.allocate(*layout) for name, layout in self.outputs}
        addresses = map(Tensor.data_ptr, (*self.read_tensors(values), *results.values()))
        arguments = (*self.constants, *self.read_numbers(values), *addresses)
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        for launch, pick, pack in self.launches:
            launch(stream, pack(*pick(arguments)))
        return results
