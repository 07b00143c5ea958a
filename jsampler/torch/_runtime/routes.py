"""Picks the route of a call, a direct launch or DLPack. That is done once for each signature, as are the checks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jsampler._backends.devices import Device, describe_device
from jsampler._backends.interface import Backend, Runner
from jsampler._call.description import Call, Operation
from jsampler.implementation import resolve, warn_once
from jsampler.torch._runtime import direct, dlpack
from jsampler.torch._runtime.tensors import allocate, argument, describe
from jsampler.torch._runtime.through_jax import Dlpack
from jsampler.torch._runtime.wrappers import require_memory
from pallas_kernels.block.card import named_card
from pallas_kernels.simt.nvrtc import Unavailable
from pallas_kernels.spec.operands import Operands, Results

_MOST_SIGNATURES = 8192
_NUMBERS = frozenset({int, float, bool})


class Route(NamedTuple):
    """How a call ran.

    >>> result = jt.sample(None, torch.zeros(4))
    >>> jt.last_route().implementation
    'xla'

    Attributes:
      route: "direct" or "dlpack".
      implementation: "pallas", "xla" or "interpret".
      reason: why it took that route.
    """

    route: str
    implementation: str
    reason: str


class _State(threading.local):
    forced = False
    last: Route | None = None


_state = _State()
_prepared: dict[Any, tuple[Runner[Any], Route]] = {}


def last_route() -> Route | None:
    """How this thread's latest sampler call ran, and why.

    >>> result = jt.sample(None, torch.zeros(4))
    >>> jt.last_route().route
    'dlpack'

    Returns:
      The `Route`, or None if this thread has made no call.
    """
    return _state.last


@contextlib.contextmanager
def force_dlpack() -> Iterator[None]:
    """Within this block, this thread's calls go through DLPack even where a direct launch is possible.

    >>> with jt.force_dlpack():
    ...     result = jt.sample(None, torch.zeros(4))
    >>> jt.last_route().reason
    'force_dlpack is in effect'

    Returns:
      A context manager.
    """
    before, _state.forced = _state.forced, True
    try:
        yield
    finally:
        _state.forced = before


def run(operation: Operation, inputs: Operands[Any], static: Mapping[str, Any]) -> Results[Tensor]:
    """`inputs` are tensors and checked Python numbers. A key holds a number's name, and not its value."""
    options = static.values()
    key: tuple[Any, ...] = (operation, _state.forced, named_card.value, *inputs.named, *options, *map(type, options))
    try:
        for name, x in inputs.named.items():
            if type(x) not in _NUMBERS:  # A null address has a key of its own, so no prepared launch is handed one.
                key += (name, x.shape, x.stride(), x.dtype, x.device, (x.data_ptr() or 0.5) % 16, x.is_neg())
    except RuntimeError:
        _require_memory(inputs)
        raise
    try:
        runner, _state.last = _prepared[key]
    except (KeyError, TypeError):  # An option that cannot be hashed is about to be refused.
        runner = None
    if runner is None:
        _require_memory(inputs)
        if len(_prepared) >= _MOST_SIGNATURES:
            _prepared.clear()
        runner, _state.last = _prepared[key] = prepare(operation, inputs, static, _state.forced)
    return runner(inputs)


def _require_memory(inputs: Operands[Any]) -> None:
    for name, value in inputs.named.items():
        if isinstance(value, Tensor):
            require_memory(argument(name, inputs), value)


def _direct(implementation: str | None, call: Call, device: torch.device) -> Backend[Any] | str:
    """The back end of a direct launch, or why there can be none. JAX is asked about the device only in that case."""
    if call.vocab_axes:
        return "XLA merges the shards of a split vocabulary"
    if device.type != "cuda" or implementation not in (None, "pallas") or call.operation.planner is None:
        return "the implementation is not the GPU kernels"
    try:
        described = direct.describe_device(device)
    except Unavailable as missing:
        try:
            dlpack.jax_device(device)
        except RuntimeError:
            raise missing from None
        warn_once(f"jsampler.torch is going through DLPack, which is slower than a direct launch: {missing}")
        return str(missing)
    if described.card is None:
        if implementation == "pallas":
            raise ValueError(f"implementation='pallas' cannot run: {described.obstacle}")
        return str(described.obstacle)
    backend = resolve(implementation, call, described, compiler=direct.Nvrtc)
    return backend if isinstance(backend, direct.Nvrtc) else "the kernels cannot serve this call"


def _through_jax(device: torch.device, reason: str) -> Device:
    try:
        return describe_device(dlpack.jax_device(device))
    except RuntimeError as error:
        raise RuntimeError(f"{reason}, so {error}") from error


def prepare(
    operation: Operation, inputs: Operands[Any], static: Mapping[str, Any], forced: bool
) -> tuple[Runner[Any], Route]:
    """Checks a call, and builds what runs it."""
    call, implementation, device = describe(operation, inputs, static), static.get("implementation"), inputs.main.device
    for name, value in inputs.named.items():
        if isinstance(value, Tensor) and value.device != device:
            main = call.views.main.source
            raise ValueError(f"{argument(name, inputs)} is on {value.device}, but {main} are on {device}")
    dlpack.spare_gpu_memory()
    backend = "force_dlpack is in effect" if forced else _direct(implementation, call, device)
    route, reason = "direct", "the kernels can be launched directly"
    if isinstance(backend, str):
        route, reason = "dlpack", backend
        backend = Dlpack(resolve(implementation, call, _through_jax(device, reason)), reason)
    runner = backend.build(call, inputs) if call.rows else lambda _: allocate(call, device)
    return runner, Route(route, backend.name, reason)
