"""Runs the helpers' shared logic in PyTorch's own operations, which start no JAX and which a CUDA graph can capture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jsampler._core import host, limits
from jsampler.torch.inputs import integers_on
from jsampler.torch.wrappers import in_transform, is_fake, plain

Device = torch.device | str | None


def _listed_device(value: Any) -> torch.device | None:
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        return next(filter(None, map(_listed_device, value)), None)
    return value.device if isinstance(value, Tensor) else None


class InTorch:
    """The `FrontEnd` for PyTorch. It works on `device`, or else on that of the first tensor among `arguments`."""

    def __init__(self, device: Device, *arguments: Any) -> None:
        if device is None:
            device = next((x.device for x in arguments if isinstance(x, Tensor)), None) or _listed_device(arguments)
        self.device = torch.empty(0, device=device).device

    def integers(self, name: str, value: Any) -> Tensor:
        ids = integers_on(self.device, name, value)
        has_wrapped = isinstance(value, Tensor) and value.dtype == torch.uint64
        return ids.where(ids >= 0, limits.INT32_MAX) if has_wrapped else ids

    def array(self, name: str, value: Any) -> Tensor:
        """A Python float costs no copy from the host."""
        if type(value) is float:
            return torch.full((), value, dtype=torch.float32, device=self.device)
        value = plain(name, value)
        if not isinstance(value, Tensor):
            return torch.as_tensor(np.array(host.array(name, value)), device=self.device)
        if value.device != self.device:
            raise ValueError(f"{name} is on {value.device}, but the call is on {self.device}")
        return value.detach()

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def padded(self, ids: Tensor, axes: int = 1) -> Tensor:
        return ids

    def reshaped(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.reshape(shape)

    def values(self, x: Tensor) -> np.ndarray | None:
        is_traced = torch.compiler.is_compiling() or in_transform() or is_fake(x) or x.is_meta
        return None if is_traced or (x.is_cuda and torch.cuda.is_current_stream_capturing()) else x.numpy(force=True)

    def run(self, function: Callable[..., Any], static: tuple[Any, ...], batch: tuple[int, ...], **arrays: Any) -> Any:
        result = function(*static, **arrays)
        return result.contiguous() if isinstance(result, Tensor) else result
