"""Tensors as operands: their specs, and the views or copies that give them an operand's shape."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from jsampler._call import checking, limits
from jsampler._call.description import Call, Operation, Spec, View
from pallas_kernels.spec.operands import Operands, Results

_WIDE = {"key", *limits.COUNTERS}  # The Python integers that may not fit an int32.


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def argument(name: str, inputs: Operands[Any]) -> str:
    """The name by which the caller knows one of `inputs`."""
    return "seed" if name == "key" else checking.argument(Operands.TABLE[name], inputs)


def _spec(name: str, value: Any) -> Spec:
    if not isinstance(value, Tensor):
        return Spec((), np.dtype("f4" if isinstance(value, float) else "i8" if name in _WIDE else "i4"))
    try:
        return Spec(tuple(value.shape), numpy_dtype(value.dtype))
    except TypeError:
        raise TypeError(f"{name} cannot be {value.dtype}") from None


def describe(operation: Operation, inputs: Operands[Any], static: Mapping[str, Any]) -> Call:
    """If `static` has `processes`, they split the vocabulary."""
    specs = inputs.map(lambda entry, value: _spec(entry.name, value))
    options = {name: value for name, value in static.items() if name not in ("implementation", "processes")}
    if (processes := static.get("processes")) is None:
        return checking.check(operation, specs, index_dtype=np.dtype("i8"), **options)
    call = checking.check(operation, specs, index_dtype=np.dtype("i8"), vocab_shards=processes.size, **options)
    return dataclasses.replace(call, vocab_axes=(processes,))


def as_operand(tensor: Tensor, view: View, batch: tuple[int, ...]) -> Tensor:
    """`tensor` with its batch as one axis and its last axis contiguous. This copies only if it must."""
    tensor = tensor.detach().resolve_neg().to(torch_dtype(view.dtype)).reshape(view.shape)
    if view.batch is not None:
        rows = view.batch if math.prod(view.batch) == 1 else batch
        tensor = tensor.expand((*rows, *view.rest)).reshape(math.prod(rows), *view.rest)
    return tensor if tensor.shape[-1] == 1 or tensor.stride(-1) == 1 else tensor.contiguous()


def first_period(tensor: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, int] | None:
    """If the batch axes merge into two and no further, as in `logits[:, :-1]`: the first outer slice and its stride."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(batch, tensor.stride(), strict=False):
        if length > 1:
            merges = axes and axes[-1][1] == length * stride
            axes.append((length * (axes.pop()[0] if merges else 1), stride))
    if len(axes) != 2 or tensor.stride(-1) != 1 or tensor.is_neg():
        return None
    (_, jump), (period, stride) = axes
    return tensor.as_strided((period, *tensor.shape[len(batch) :]), (stride, *tensor.stride()[len(batch) :])), jump


def allocate(call: Call, device: torch.device) -> Results[Tensor]:
    return call.results.map(
        lambda _, spec: torch.empty((*call.batch, *spec.shape), dtype=torch_dtype(spec.dtype), device=device)
    )
