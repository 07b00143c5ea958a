"""The direct route: the kernels, compiled by NVRTC and launched on PyTorch's current stream with no JAX in between."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import _C, Tensor
from torch._C._dynamo import guards

from jsampler._backends.devices import Device
from jsampler._backends.interface import Runner
from jsampler._backends.kernels import Kernels
from jsampler._call.description import Call, View
from jsampler.implementation import warn_once
from jsampler.torch._runtime.tensors import as_operand, first_period, torch_dtype
from pallas_kernels.block.card import Card, card_to_plan_for
from pallas_kernels.launches import plan
from pallas_kernels.simt import driver, nvrtc
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.simt.nvrtc import Unavailable
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Entry

_COPY = "copy of "

_compiled: dict[Any, list[tuple[Kernel, driver.Launch]]] = {}
_thread = threading.local()
loaded: list[str] = []  # The names of the kernels that this process has loaded.


@functools.cache
def describe_device(device: torch.device) -> Device:
    """Raises `Unavailable` if a part of CUDA that a direct launch needs is missing."""
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device.other(gpu.name, is_gpu=True)
    capability = gpu.major, gpu.minor
    card = Card.of_device(device.index, capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
    return Device.nvidia(gpu.name, card, lambda: driver.require(card.capability))


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """For the kernels that have a twin in PyTorch's own operations. None where none can be launched."""
    try:
        card = describe_device(device).card if device.type == "cuda" else None
    except Unavailable as missing:
        warn_once(f"jsampler.torch is using PyTorch's operations, which are slower than its kernels: {missing}")
        return None
    return card and card_to_plan_for(card)


def bucket(rows: int) -> int:
    """The batch size that is planned for `rows`. A launch starts the blocks of the real rows alone."""
    return 1 if rows == 1 else max(8, 1 << (rows - 1).bit_length())


def _bind_context(device: torch.device) -> None:
    driver.bind(device.index)
    _thread.bound = True


def load(
    kernels: Sequence[Kernel], card: Card, device: torch.device, recipe: str | None = None
) -> list[tuple[Kernel, driver.Launch]]:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a kernel cannot be compiled during CUDA graph capture: make this call once first")
        stands_in = card.capability != torch.cuda.get_device_capability()
        images = nvrtc.images(kernels, nvrtc.architecture(card.capability, virtual=stands_in), recipe)
        loaded.extend(kernel.name for kernel in kernels)
        return [
            (kernel, driver.load(kernel, image, device.index)) for kernel, image in zip(kernels, images, strict=True)
        ]


def launch_on(device: torch.device, launch: driver.Launch, tasks: int, arguments: Sequence[int]) -> None:
    """One launch on the current stream of `device`. `Launches` does the same for several."""
    if _C._cuda_getDevice() != device.index:
        with torch.cuda.device(device):
            return launch_on(device, launch, tasks, arguments)
    if not hasattr(_thread, "bound"):
        _bind_context(device)
    return launch(_C._cuda_getCurrentRawStream(device.index), tasks, arguments)


def _launches(
    call: Call, operands: Operands[ArraySpec], card: Card, device: torch.device
) -> list[tuple[Kernel, driver.Launch]]:
    key = (call.operation, call.options, operands, card, device)
    if key not in _compiled:
        recipe = repr((call.operation.name, call.options, operands.named, card))
        assert call.operation.planner is not None  # `obstacle` saw to that.
        kernels = plan(call.operation.planner, operands, call.options, card)
        _compiled[key] = load(kernels, card, device, recipe)
    return _compiled[key]


def _reader(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    """`operator.itemgetter`, which is quick, but always giving a sequence."""
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda items: [items[key] for key in keys]


def _strides(tensor: Tensor) -> list[int]:
    """Of every axis but the last, with 0 where it broadcasts."""
    return [stride if n > 1 else 0 for n, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]


def _array_spec(entry: Entry, tensor: Tensor, view: View) -> ArraySpec:
    """A kernel reaches flat rows by their stride alone, so one serves for any number of them."""
    length, dtype = len(tensor), view.dtype
    length = bucket(length) if view.batch is not None else length if entry.picked_by == "slots" else 1
    shape, alignment = (length, *tensor.shape[1:]), dtype.itemsize
    if entry.is_by_token(dtype):  # Read several elements at a time. A lone row must end on a boundary too.
        steps = [stride for stride in _strides(tensor) if stride] or [shape[-1]]
        alignment = math.gcd(16, tensor.data_ptr(), *[step * dtype.itemsize for step in steps])
    return ArraySpec(shape, dtype, alignment, strided=tensor.ndim > 1)


def _folded_spec(first: Tensor, jump: int, view: View, rows: int) -> tuple[ArraySpec, list[int]]:
    """The spec and the strides of logits whose rows are read in place, as copies of `first` that lie `jump` apart."""
    first = first.view(len(first), *view.rest)
    spec = _array_spec(Operands.logits, first, view)
    shape, alignment = (bucket(rows), *view.rest), math.gcd(spec.alignment, jump * view.dtype.itemsize)
    folded = dataclasses.replace(spec, shape=shape, alignment=alignment, folded=True)
    return folded, [*_strides(first), len(first), jump]


def _allocations(call: Call, kernels: Sequence[Kernel]) -> dict[str, tuple[Any, ...]]:
    """The shape, strides and dtype of everything that the kernels write, for the call's real rows."""
    written: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
    for name, spec in (item for kernel in kernels for item in kernel.written.items()):
        shape = (call.rows, math.prod(spec.shape) // bucket(call.rows))
        if result := call.results.named.get(name):
            written[name] = (*call.batch, *result.shape), spec.dtype
        elif name not in written or written[name][0] < shape:  # Launches run in turn, so they share one spill array.
            written[name] = shape, spec.dtype
    return {
        name: (shape, torch.empty(shape, device="meta").stride(), torch_dtype(dtype))
        for name, (shape, dtype) in written.items()
    }


class Launches:
    """A call with known shapes and strides. Numbers and strides travel in the launch's arguments."""

    def __init__(self, call: Call, like: Operands[Any], card: Card) -> None:
        self.device, self.batch = like.main.device, call.batch
        self.copied: dict[str, View] = {}
        strides: dict[str, int] = {}
        numbers, tensors = {}, {}  # For each operand, its key among a call's values.

        def describe(entry: Entry, view: View) -> ArraySpec:
            name, value = entry.name, like.named[view.source]
            if not isinstance(value, Tensor):
                numbers[name] = view.source
                return ArraySpec((), view.dtype, by_value=True)
            if entry is Operands.logits and view.batch and (folded := first_period(value, call.batch)):
                tensors[name], (spec, steps) = view.source, _folded_spec(*folded, view, call.rows)
                strides.update(zip(spec.stride_names(name), steps, strict=True))
                return spec
            tensor, tensors[name] = as_operand(value, view, call.batch), view.source
            if tensor.data_ptr() != value.data_ptr():
                tensors[name], self.copied[_COPY + name] = _COPY + name, view
            spec = _array_spec(entry, tensor, view)
            strides.update(zip(spec.stride_names(name), _strides(tensor), strict=True))
            return spec

        launches = _launches(call, call.views.map(describe), card, self.device)
        written = _allocations(call, [kernel for kernel, _ in launches])
        self.outputs, self.strides = list(written.items()), tuple(strides.values())
        self.read_numbers, self.read_tensors = _reader([*numbers.values()]), _reader([*tensors.values()])
        names = [*strides, *numbers, *tensors, *written]
        self.launches = []
        for kernel, launch in launches:
            pick = _reader([names.index(name) for name in (*kernel.inputs, *kernel.written)])
            self.launches.append((launch, kernel.tasks // bucket(call.rows) * call.rows, pick))
        # What `torch.compile` allocates with. It takes the current device, and half the time of `torch.empty`.
        self.allocate, self.index = getattr(guards, f"_empty_strided_{self.device.type}"), self.device.index

    def for_rows(self, rows: int) -> Launches:
        """The same kernels, for a batch of one axis and another length. Those of a lone row serve no other."""
        (planned,), other = self.batch, copy.copy(self)
        other.batch = (rows,)
        other.outputs = [(name, ((rows, *shape[1:]), *layout)) for name, (shape, *layout) in self.outputs]
        other.launches = [(launch, tasks // planned * rows, pick) for launch, tasks, pick in self.launches]
        return other

    def __call__(self, inputs: Operands[Any]) -> Results[Tensor]:
        if _C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.device):
                return self(inputs)
        if not hasattr(_thread, "bound"):
            _bind_context(self.device)
        values = inputs.named
        if self.copied:  # The copies live until the launch is queued.
            values = values | {key: as_operand(values[v.source], v, self.batch) for key, v in self.copied.items()}
        arguments, results = [*self.strides, *self.read_numbers(values)], {}
        for tensor in self.read_tensors(values):  # Plain loops take less time here than `map` or a comprehension.
            arguments.append(tensor.data_ptr())
        for name, (shape, strides, dtype) in self.outputs:
            results[name] = tensor = self.allocate(shape, strides, dtype)
            arguments.append(tensor.data_ptr())
        stream = _C._cuda_getCurrentRawStream(self.index)
        for launch, tasks, pick in self.launches:
            launch(stream, tasks, pick(arguments))
        return Results.of(results)


def _with_sorted_logprobs(out: Results[Tensor]) -> Results[Tensor]:
    """A row that emitted no token has the id -1 in every place."""
    ids, shape = out.logprob_ids, (*out.logprob_ids.shape[:-1], -1)
    signed = torch.int16 if out.sort_keys.itemsize == 2 else torch.int32  # CUDA has no sort of the unsigned ones.
    keys = out.sort_keys.view(signed).view(shape).bitwise_xor_(torch.iinfo(signed).min)
    by_rank = keys.argsort(stable=True)[..., : ids.shape[-1] - 1]
    ids[..., 1:] = torch.where(ids[..., :1] < 0, -1, by_rank)
    out.logprob_values[..., 1:] = out.unsorted_values.view(shape).gather(-1, by_rank)
    return out


class Nvrtc(Kernels):
    def build(self, call: Call, like: Operands[Any]) -> Runner[Any]:
        launches = Launches(call, like, self.card)
        return (lambda inputs: _with_sorted_logprobs(launches(inputs))) if call.options.lists_by_sorting else launches
