"""The front end for PyTorch. Array code runs in PyTorch's own operations, which a CUDA graph can capture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import jsampler
from jsampler._call import host, limits
from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler._jax.inputs import operand
from jsampler.torch import _learned
from jsampler.torch._runtime import custom_op, routes
from jsampler.torch._runtime.tensors import argument
from jsampler.torch._runtime.wrappers import in_transform, is_fake, plain
from jsampler.torch._types import Device
from jsampler.torch.params import SamplingParams, number, seed_of
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Kind

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, int, float})
_OPTIONAL = frozenset(name for name, entry in Operands.TABLE.items() if entry.optional)
_LISTED_KINDS = Kind.IDS, Kind.INDICES, Kind.REALS
_MAY_BE_LISTS = frozenset(name for name, entry in Operands.TABLE.items() if entry.kind in _LISTED_KINDS)
_SEEDS = 2**63 - 1
_NO_POSITION = (
    "position is required beside a seed, since one seed and one position always give the same noise. Pass "
    "position=<the number of tokens generated so far>, or seed=None for fresh noise at every call. "
    "position=0 gives the tokens of version 0.1."
)
_UNCOUPLED = (
    'method="coupled" needs the same noise in draft and in rejection_sample, and seed=None or a generator gives '
    "each call its own. Pass both the same seed and position, or use another method."
)


def _from_host(name: str, value: Any) -> np.ndarray:
    if torch.compiler.is_compiling():
        return np.atleast_1d(np.asarray(value)) if name == "stop_ids" else np.asarray(value)
    entry = Operands.TABLE[name]
    array = operand(entry, plain(entry.argument, value), entry.argument)
    return np.array(array, np.float32 if entry.kind is Kind.REALS else None)


def _listed_device(value: Any) -> torch.device | None:
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        return next(filter(None, map(_listed_device, value)), None)
    return value.device if isinstance(value, Tensor) else None


def make_plain(inputs: Operands[Any]) -> bool:
    """Turns arrays and subclasses into ordinary tensors. Returns whether any of them was fake."""
    has_fakes = False
    for name, x in list(inputs.named.items()):
        if isinstance(x, np.ndarray):
            inputs.named[name] = torch.as_tensor(x, device=inputs.main.device)
        elif isinstance(x, Tensor) and type(x) is not Tensor:
            inputs.named[name] = plain(argument(name, inputs), x)
            has_fakes = has_fakes or is_fake(x)
    return has_fakes


class InTorch(FrontEnd):
    """An operation runs where its logits are. Array code needs a `device`, from `on` or `beside`."""

    package, any_key = "jsampler.torch", 0

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device

    @classmethod
    def on(cls, device: Device, *arguments: Any) -> Self:
        """For `device`, or else for that of the first tensor among `arguments`."""
        if device is None:
            device = next((x.device for x in arguments if isinstance(x, Tensor)), None) or _listed_device(arguments)
        return cls(torch.empty(0, device=device).device)

    def beside(self, x: Tensor) -> InTorch:
        return InTorch(x.device)

    def resolve_seed(self, given: Arguments, like: Any, method: str | None = None) -> None:
        """For None or a generator, one seed is drawn on the device, and each row derives its key from it.

        The draw is an ordinary PyTorch operation, so it waits for nothing, and a CUDA graph repeats it at every replay.
        """
        seed = given["key"]
        if type(seed) in (int, Tensor) or not (seed is None or isinstance(seed, torch.Generator)):
            if given["position"] is None:
                raise TypeError(_NO_POSITION)
            return
        if method == "coupled":
            raise ValueError(_UNCOUPLED)
        device = like.device if isinstance(like, Tensor) else None  # `converted` names what is wrong with `like`.
        if seed is None:  # `torch.compile` fuses only the overload that has no generator.
            given["key"] = torch.randint(_SEEDS, (), device=device)
        else:
            given["key"] = torch.randint(_SEEDS, (), generator=seed, device=device)
        if given["position"] is None:
            given["position"] = 0

    def parameters(self, params: Any) -> SamplingParams:
        """JAX's parameters hold NumPy values, on which `torch.compile` cannot branch."""
        if isinstance(params, SamplingParams):
            return params
        if not isinstance(params, jsampler.SamplingParams):
            raise TypeError(f"params must be a SamplingParams, got {params!r}")
        return SamplingParams(**params.given())

    def converted(self, given: Arguments) -> dict[str, Any]:
        """Tensors, checked numbers, or NumPy arrays that are yet to be moved."""
        named = {}
        for name, value in given.items():
            if value is None and name in _OPTIONAL:
                continue
            if name == "key":
                named[name] = seed_of(value)
            elif type(value) is Tensor:
                named[name] = value
            elif name in limits.RANGES:
                named[name] = number(name, value)
            elif isinstance(value, Tensor):
                named[name] = value
            elif name in _MAY_BE_LISTS:
                named[name] = _from_host(name, value)
            else:
                raise TypeError(f"{argument(name, Operands.of(given))} must be a tensor, got {type(value).__name__}")
        return named

    def execute(self, operation: Operation, inputs: Operands[Any], options: Arguments) -> Results[Tensor]:
        """Straight on the call's route, or through the custom operator if a tracer or autograd must see it."""
        traced = torch.compiler.is_compiling()
        if traced or not _ORDINARY.issuperset(map(type, inputs.named.values())):
            traced = make_plain(inputs) or traced
        if operation.has_backward:
            inputs = _learned.through_logits(operation, inputs, options)
            if not traced and in_transform():
                return custom_op.call_in_transform(operation, inputs, options)
            traced = traced or inputs.logits.requires_grad
        if traced or in_transform():
            return custom_op.call(operation, inputs, options)
        return routes.run(operation, inputs, options)

    def on_device(self, name: str, x: Tensor) -> Tensor:
        if x.device != self.device:
            raise ValueError(f"{name} is on {x.device}, but the call is on {self.device}")
        return x

    def checked_integers(self, name: str, x: Tensor, or_bools: bool = False) -> Tensor:
        if x.numel() and (x.is_floating_point() or x.is_complex() or (x.dtype == torch.bool and not or_bools)):
            raise TypeError(f"{name} must be integers, got {x.dtype}")
        return self.on_device(name, x)

    def integers(self, name: str, value: Any) -> Tensor:
        """As int64. A Python integer costs no copy from the host."""
        if type(value) is int:
            return torch.full((), max(-1, min(value, limits.INT32_MAX)), device=self.device)
        value = plain(name, value)
        if not isinstance(value, Tensor):
            return torch.as_tensor(np.array(host.integers(name, value), np.int64), device=self.device)
        ids = self.checked_integers(name, value).long()
        return ids.where(ids >= 0, limits.INT32_MAX) if value.dtype == torch.uint64 else ids

    def array(self, name: str, value: Any) -> Tensor:
        """A Python float costs no copy from the host."""
        if type(value) is float:
            return torch.full((), value, dtype=torch.float32, device=self.device)
        value = plain(name, value)
        if not isinstance(value, Tensor):
            return torch.as_tensor(np.array(host.array(name, value)), device=self.device)
        return self.on_device(name, value).detach()

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def values(self, x: Tensor) -> np.ndarray | None:
        is_traced = torch.compiler.is_compiling() or in_transform() or is_fake(x) or x.is_meta
        return None if is_traced or (x.is_cuda and torch.cuda.is_current_stream_capturing()) else x.numpy(force=True)

    def run(self, function: Callable[..., Any], static: tuple[Any, ...], batch: tuple[int, ...], **arrays: Any) -> Any:
        result = function(*static, **arrays)
        return result.contiguous() if isinstance(result, Tensor) else result

    def in_chunks(self, function: Callable[[Arguments], Any], size: int, rows: Arguments) -> Any:
        chunks = zip(*(x.split(size) for x in rows.values()), strict=True)
        results = [function(dict(zip(rows, chunk, strict=True))) for chunk in chunks]
        return type(results[0])(*map(torch.cat, zip(*results, strict=True)))


IN_TORCH = InTorch()
