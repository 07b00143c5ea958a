"""The DLPack route: JAX runs the call, on the tensors' own memory.

Each crossing costs far more than a kernel does. So numbers and small tensors go through memory that JAX holds
already, the small results come back as one array, and JAX's stream waits for PyTorch's once.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from jsampler._backends.interface import Backend, Runner
from jsampler._core.call import Call, Spec, View
from jsampler.torch import dlpack, staging
from jsampler.torch.tensors import as_operand, torch_dtype
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Entry, Kind

_POWERS_UP_TO = 256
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
def _program(call: Call, backend: Backend[jax.Array], names: tuple[str, ...]) -> Callable[..., list[jax.Array]]:
    """From the operands `names` to the results that are whole rows, and then all the others as one array of words."""

    def program(*arrays: jax.Array) -> list[jax.Array]:
        operands = Operands.of(dict(zip(names, arrays, strict=True))).map(_key_words)
        results = backend.build(call, operands)(operands).named
        wide = [results[entry.name] for entry, spec in call.results.items() if entry.is_by_token(spec.dtype)]
        small = [jax.lax.bitcast_convert_type(results[name], jnp.int32).ravel() for name, _ in _small_results(call)]
        even = jnp.zeros(sum(map(len, small)) % 2, jnp.int32)  # For a view as int64.
        return [*wide, jnp.concatenate([*small, even])] if small else wide

    return jax.jit(program)


class _Crossing:
    """A call with known shapes and strides."""

    def __init__(self, call: Call, like: Operands[Any], backend: Backend[jax.Array], why: str) -> None:
        self.call, self.device, self.why, self.rows = call, like.main.device, why, call.rows
        numbers: dict[str, View] = {}
        staged: dict[str, tuple[View, torch.Size | None]] = {}
        lent = dict(staged)
        for name, view in call.views.named.items():
            if not isinstance(given := like.named[view.source], Tensor):
                numbers[name] = view
                continue
            way = view, self._shape_in_place(given, view)
            is_small = view is not call.views.main and 0 < self._operand(given, *way).nbytes <= staging.MOST_BYTES
            (staged if is_small else lent)[name] = way
        self.numbers, self.staged, self.lent = [*numbers.values()], [*staged.values()], [*lent.values()]
        self.stages: weakref.WeakKeyDictionary[dlpack.Lane, staging.Stage] = weakref.WeakKeyDictionary()

        flat = Call(call.function, call.options, (bucket(call.rows),), Operands(), call.results)
        self.program = _program(flat, backend, (*numbers, *staged, *lent))
        self.wide = [
            (e.name, (*call.batch, *spec.shape)) for e, spec in call.results.items() if e.is_by_token(spec.dtype)
        ]
        self.small, start = [], 0
        for name, spec in _small_results(call):
            shape, size = (*call.batch, *spec.shape), spec.dtype.itemsize
            place = shape, torch.empty(shape, device="meta").stride(), start // size
            self.small.append((name, torch_dtype(spec.dtype), place))
            start += flat.rows * math.prod(spec.shape) * size

    def _shape_in_place(self, given: Tensor, view: View) -> torch.Size | None:
        """That of the operand, if it is only another view of `given`."""
        operand = as_operand(given, view, self.call.batch)
        is_same = operand.data_ptr() == given.data_ptr() and operand.is_contiguous() and given.is_contiguous()
        return operand.shape if is_same and operand.numel() else None

    def _operand(self, given: Tensor, view: View, shape: torch.Size | None) -> Tensor:
        x = as_operand(given, view, self.call.batch) if shape is None else given.detach().view(shape)
        is_by_slot = view.batch is None and view.source not in _FLAT_ROWS
        if not is_by_slot and (padding := bucket(len(x)) - len(x)):  # With real rows, since zeros are a hard case.
            x = torch.cat([x, x[-1:].expand(padding, *x.shape[1:])])
        return x

    def _copied(self, borrowed: list[Tensor]) -> Results[Tensor]:
        results = {
            name: x[: self.rows].view(shape).clone() for (name, shape), x in zip(self.wide, borrowed, strict=False)
        }
        for name, dtype, place in self.small:
            results[name] = borrowed[-1].view(dtype).as_strided(*place).clone()
        return Results.of(results)

    def _stage(self, values: Mapping[str, Any]) -> list[jax.Array]:
        tensors, lane = (
            [self._operand(values[view.source], view, shape) for view, shape in self.staged],
            dlpack.current_lane(self.device),
        )
        if (stage := self.stages.get(lane)) is None:
            stage = self.stages[lane] = staging.Stage([view.dtype for view in self.numbers], tensors, self.device)
        stage.fill([values[view.source] for view in self.numbers], tensors)
        return stage.arrays

    def __call__(self, inputs: Operands[Any]) -> Results[Tensor]:
        values = inputs.named
        with dlpack.on(self.device, self.why):
            staged = self._stage(values)
            tensors = [dlpack.lendable(self._operand(values[view.source], view, shape)) for view, shape in self.lent]
            # Every copy is queued by now, and a program starts only once all its inputs are ready.
            lent = [
                dlpack.to_jax(x, ordered=view is self.call.views.main)
                for x, (view, _) in zip(tensors, self.lent, strict=True)
            ]
            with dlpack.borrowed(self.program(*staged, *lent), self.device) as borrowed:
                return self._copied(borrowed)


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
