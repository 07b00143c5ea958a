"""Tensors whose values are not in memory of their own: wrapper subclasses, and those inside `torch.func` transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

Tensors = tuple[Tensor, ...]

in_transform = torch._C._are_functorch_transforms_active


def is_differentiated(value: Any) -> bool:
    """Whether autograd, or a `torch.func` transform, is taking a derivative in `value`."""
    if not isinstance(value, Tensor):
        return False
    if not torch.compiler.is_compiling() and in_transform():
        while torch._C._functorch.is_batchedtensor(value):  # What `vmap` wraps never admits to a gradient.
            value = torch._C._functorch.get_unwrapped(value)
        if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            return True
    return value.requires_grad and torch.is_grad_enabled()


def _has_memory(x: Tensor) -> bool:
    if x.layout != torch.strided or x.is_nested:
        return False
    try:
        return x.numel() == 0 or x.is_meta or x.untyped_storage().data_ptr() != 0
    except RuntimeError:  # How PyTorch answers for some tensors without storage.
        return False


def require_memory(name: str, x: Tensor) -> None:
    if not _has_memory(x):
        kind = "nested" if x.is_nested else str(x.layout).removeprefix("torch.")
        raise TypeError(f"{name} must be a dense tensor with storage, got a {kind} {type(x).__name__} with none")


def plain(name: str, value: Any) -> Any:
    """`value`, or each tensor in nested lists, as an ordinary tensor. The gradient still flows back to a wrapper."""
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= {int, float} else [plain(name, item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if hasattr(value, "placements"):  # A DTensor, whose module is slow to import.
        if not all(placement.is_replicate() for placement in value.placements):
            raise TypeError(f"{name} is a DTensor placed as {value.placements}: replicate it, or pass .full_tensor()")
        value = value.to_local()  # type: ignore[attr-defined]
    if torch.compiler.is_compiling() or in_transform() or is_fake(value):
        return value
    if type(value) is not Tensor and not _has_memory(value):
        value = value.clone()  # The result of a collective waits in any such operation, and gives a plain tensor.
    require_memory(name, value)
    return value if type(value) is Tensor else value.as_subclass(Tensor)


def dense(name: str, value: Any) -> Tensor:
    """`plain`, for an argument that must be one tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return plain(name, value)


def looped(run: Callable[..., Any], size: int, axes: Any, tensors: Any) -> list[Tensor]:
    """A `vmap` rule that calls `run` on each slice, so a slice gives exactly what it gives alone."""
    if size == 0:
        raise ValueError("vmap needs an axis that is not empty here; call the function on the empty batch itself")
    slices = [[x] * size if axis is None else x.unbind(axis) for x, axis in zip(tensors, axes, strict=True)]
    return [torch.stack(parts) for parts in zip(*map(run, *slices), strict=True)]


class Unwrapped(torch.autograd.Function):
    """`apply(run, pullback, *tensors)` is `run(*tensors)` under `torch.func`, where `run` is given plain tensors.

    `pullback(*tensors, *cotangents)` is the gradient of the first tensor. With None, pass detached tensors.
    """

    @staticmethod
    def forward(run: Callable[..., Tensors], pullback: Callable[..., Tensors] | None, *tensors: Tensor) -> Tensors:
        return run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.pullback, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if ctx.pullback is None:
            raise NotImplementedError("token_logprobs has no second derivative in PyTorch")
        (gradient,) = Unwrapped.apply(ctx.pullback, None, *ctx.saved_tensors, *cotangents)
        return None, None, gradient, *[None] * (len(ctx.saved_tensors) - 1)

    @staticmethod
    def vmap(info: Any, in_dims: Any, run: Any, pullback: Any, *tensors: Tensor) -> Any:
        results = looped(functools.partial(Unwrapped.apply, run, pullback), info.batch_size, in_dims[2:], tensors)
        return tuple(results), (0,) * len(results)
