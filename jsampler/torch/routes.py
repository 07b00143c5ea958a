"""Picks the route of a call: a direct launch, or DLPack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jsampler._backends.devices import Device, describe_device
from jsampler._backends.interface import Backend, Runner
from jsampler._core.call import Call
from jsampler.implementation import resolve, warn_once
from jsampler.torch import direct, dlpack
from jsampler.torch.bridge import Dlpack
from jsampler.torch.tensors import allocate, argument, describe
from pallas_kernels.launches import PLANNERS
from pallas_kernels.simt.nvrtc import Unavailable
from pallas_kernels.spec.operands import Operands


def _direct(implementation: str | None, call: Call, device: torch.device) -> Backend[Any] | str:
    """The back end of a direct launch, or why there can be none. JAX is asked about the device only in that case."""
    if device.type != "cuda" or implementation not in (None, "pallas") or call.function not in PLANNERS:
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
    function: str, inputs: Operands[Any], static: Mapping[str, Any], forced: bool
) -> tuple[Runner[Any], str, str, str]:
    """What runs the call, and then the fields of its `Route`."""
    call, implementation, device = describe(function, inputs, static), static.get("implementation"), inputs.main.device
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
    return runner, route, backend.name, reason
