"""The DLPack route: JAX runs the call, on the tensors' own memory.

Each crossing costs far more than a kernel does. So numbers and small tensors go through memory that JAX holds
already, the small results come back as one array, and JAX's stream waits for PyTorch's once.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from jsampler._backends.interface import Backend, Runner
from jsampler._call.description import Call, Shape, Spec, View
from jsampler.torch._runtime import dlpack
from jsampler.torch._runtime.tensors import as_operand, torch_dtype
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Entry, Kind

_POWERS_UP_TO = 256
_MOST_STAGED = 2**13  # Bytes of a tensor. Copying it takes a tenth of the time of an import.
_FORMATS = {"float32": "f", "int32": "i", "int64": "q"}  # Of `struct`.
_FLAT_ROWS = frozenset(name for name, entry in Operands.TABLE.items() if entry.picked_by not in ("", "slots"))


def bucket(rows: int) -> int:
    """The batch size that is compiled for `rows`: a power of two or, in a large batch, at most a quarter more."""
    power = 1 << (rows - 1).bit_length()
    step = power if power <= _POWERS_UP_TO else power // 8
    return -(-rows // step) * step


def _key_words(entry: Entry, x: jax.Array) -> jax.Array:
    if entry.kind is not Kind.KEYS:
        return x
    words = jax.lax.bitcast_convert_type(x, jnp.uint32)[..., ::-1]
    return words.reshape(2) if entry is Operands.key else words.reshape(-1, 2)


def _small_results(call: Call) -> list[tuple[str, Spec]]:
    """Those that are not whole rows. The widest type comes first, so that each starts on a boundary of its own."""
    small = [(entry.name, spec) for entry, spec in call.results.items() if not entry.is_by_token(spec.dtype)]
    return sorted(small, key=lambda item: -item[1].dtype.itemsize)


@functools.cache
def _program(call: Call, backend: Backend[jax.Array], rests: tuple[tuple[str, Shape], ...]) -> Callable[..., Any]:
    """From the operands to the results that are whole rows, and then all the others as one array of words.

    `rests` has each operand's name, and its shape after the first axis.
    """

    def program(*arrays: jax.Array) -> list[jax.Array]:
        named = {name: x.reshape(len(x), *rest) for (name, rest), x in zip(rests, arrays, strict=True)}
        operands = Operands.of(named).map(_key_words)
        results = backend.build(call, operands)(operands).named
        wide = [results[entry.name] for entry, spec in call.results.items() if entry.is_by_token(spec.dtype)]
        small = [jax.lax.bitcast_convert_type(results[name], jnp.int32).ravel() for name, _ in _small_results(call)]
        even = jnp.zeros(sum(map(len, small)) % 2, jnp.int32)  # For a view as int64.
        return [*wide, jnp.concatenate([*small, even])] if small else wide

    return jax.jit(program)


class _Operand:
    """How a tensor becomes an operand. It crosses without its unit axes, so most tensors need no new view."""

    def __init__(self, like: Tensor, view: View, batch: Shape) -> None:
        x, self.view, self.batch = as_operand(like, view, batch), view, batch
        rows, self.rest = len(x), tuple(x.shape[1:])
        self.shape = (rows, *[n for n in self.rest if n != 1])
        self.is_view = x.numel() and x.data_ptr() == like.data_ptr() and x.is_contiguous() and like.is_contiguous()
        self.padding = 0 if view.batch is None and view.source not in _FLAT_ROWS else bucket(rows) - rows
        self.size = (rows + self.padding) * math.prod(self.rest) * x.itemsize

    def __call__(self, values: Mapping[str, Any]) -> Tensor:
        x = values[self.view.source]
        x = x if self.is_view else as_operand(x, self.view, self.batch)
        x = x if x.shape == self.shape else x.detach().reshape(self.shape)
        if self.padding:  # With real rows, since zeros are a hard case.
            x = torch.cat([x.detach(), x.detach()[-1:].expand(self.padding, *self.shape[1:])])
        return x


class _Unpacking:
    """Copies a program's results into tensors of their own, without the padding."""

    def __init__(self, call: Call) -> None:
        self.rows, self.small, start = call.rows, [], 0
        self.wide = {e.name: (*call.batch, *x.shape) for e, x in call.results.items() if e.is_by_token(x.dtype)}
        for name, spec in _small_results(call):
            shape, size = (*call.batch, *spec.shape), spec.dtype.itemsize
            place = shape, torch.empty(shape, device="meta").stride(), start // size
            self.small.append((name, torch_dtype(spec.dtype), place))
            start += bucket(call.rows) * math.prod(spec.shape) * size

    def __call__(self, borrowed: list[Tensor]) -> Results[Tensor]:
        results, words = {}, borrowed[-1]
        for (name, shape), x in zip(self.wide.items(), borrowed, strict=False):
            results[name] = x[: self.rows].view(shape).clone()
        for name, dtype, place in self.small:
            results[name] = torch.as_strided_copy(words if dtype is words.dtype else words.view(dtype), *place)
        return Results.of(results)


class _Stage:
    """Memory that JAX imports once, and that carries a call's numbers and small tensors from then on.

    It serves one stream, which waits for each call's results and so never writes during a read.

    Attributes:
      arrays: each number as an array of length 1, and then each tensor.
    """

    @torch.inference_mode(False)  # A later call may be outside that mode.
    def __init__(self, numbers: Sequence[np.dtype], like: Sequence[Tensor], device: torch.device) -> None:
        step = dlpack.ALIGNMENT[device.type]
        self._layout = struct.Struct("<" + "".join(f"{_FORMATS[x.name]}{step - x.itemsize}x" for x in numbers))
        self._bytes = np.zeros(self._layout.size, np.uint8)
        self._host = torch.from_numpy(self._bytes)
        self._numbers = torch.empty_like(self._host, device=device)
        self._tensors = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in like]
        places = [self._numbers[i * step :][: x.itemsize].view(torch_dtype(x)) for i, x in enumerate(numbers)]
        self.arrays = [dlpack.alias(x) for x in (*places, *self._tensors)]

    def fill(self, numbers: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        self._layout.pack_into(self._bytes.data, 0, *numbers)
        self._numbers.copy_(self._host, non_blocking=True)  # CUDA takes its own copy of pageable memory at once.
        for place, tensor in zip(self._tensors, tensors, strict=True):
            place.copy_(tensor.detach() if tensor.requires_grad else tensor)


class _Crossing:
    """A call with known shapes and strides."""

    def __init__(self, call: Call, like: Operands[Any], backend: Backend[jax.Array], why: str) -> None:
        self.device, self.why, self.unpack = like.main.device, why, _Unpacking(call)
        numbers: dict[str, View] = {}
        staged: dict[str, _Operand] = {}
        lent: dict[str, _Operand] = {}
        for name, view in call.views.named.items():
            if not isinstance(given := like.named[view.source], Tensor):
                numbers[name] = view
            elif view is call.views.main:
                main = {name: _Operand(given, view, call.batch)}
            else:
                operand = _Operand(given, view, call.batch)
                (staged if 0 < operand.size <= _MOST_STAGED else lent)[name] = operand
        self.numbers, self.staged, self.lent = [*numbers.values()], [*staged.values()], [*(lent | main).values()]
        self.stages: weakref.WeakKeyDictionary[dlpack.Stream, _Stage] = weakref.WeakKeyDictionary()

        rests = dict.fromkeys(numbers, ()) | {name: x.rest for name, x in (staged | lent | main).items()}
        flat = dataclasses.replace(call, batch=(bucket(call.rows),), views=Operands())
        self.program = _program(flat, backend, tuple(rests.items()))

    def _stage(self, values: Mapping[str, Any]) -> list[jax.Array]:
        tensors, stream = [operand(values) for operand in self.staged], dlpack.current_stream(self.device)
        if (stage := self.stages.get(stream)) is None:
            stage = self.stages[stream] = _Stage([view.dtype for view in self.numbers], tensors, self.device)
        stage.fill([values[view.source] for view in self.numbers], tensors)
        return stage.arrays

    def __call__(self, inputs: Operands[Any]) -> Results[Tensor]:
        with dlpack.on(self.device, self.why):
            arrays = [*self._stage(inputs.named)]
            *others, main = [dlpack.lendable(operand(inputs.named)) for operand in self.lent]
            # Every copy is queued by now, and a program starts only once all its inputs are ready.
            arrays += [*(dlpack.to_jax(x, waits=False) for x in others), dlpack.to_jax(main)]
            with dlpack.borrowed(self.program(*arrays), self.device) as borrowed:
                return self.unpack(borrowed)


@dataclasses.dataclass(frozen=True)
class Dlpack(Backend[Any]):
    """Runs tensors on a back end for JAX arrays. `why` says why there is no direct launch."""

    backend: Backend[jax.Array]
    why: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.backend.name

    def build(self, call: Call, like: Operands[Any]) -> Runner[Any]:
        return _Crossing(call, like, self.backend, self.why)
