"""Launches kernels that take plain tensors, and have a twin in PyTorch's own operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from jsampler.torch._runtime import direct
from jsampler.torch._runtime.tensors import numpy_dtype, torch_dtype
from pallas_kernels.block.card import Card
from pallas_kernels.simt import driver
from pallas_kernels.simt.kernel import Kernel, Planner
from pallas_kernels.simt.language import I32
from pallas_kernels.simt.memory import ArraySpec


def has_kernels(device: torch.device, implementation: str | None) -> bool:
    return implementation in (None, "pallas") and direct.card_of(device) is not None


# All that `torch.compiler.assume_constant_result` does, apart from importing Dynamo, which takes seconds.
has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _loaded(plan: Planner, card: Card, device: torch.device, *described: Any) -> list[tuple[Kernel, driver.Launch]]:
    specs = {name: ArraySpec(shape, numpy_dtype(dtype), alignment) for name, shape, dtype, alignment in described}
    return direct.load(plan(specs), card, device)


@functools.cache
def with_count(plan: Planner) -> Planner:
    """For kernels that are told the `count` of real rows, and not launched for each."""
    return lambda specs: plan({**specs, "count": ArraySpec((), I32, by_value=True)})


def _planned(rows: int) -> int:
    return max(8, direct.bucket(rows))


def launch(plan: Planner, varying: Collection[str], **given: Tensor | None) -> list[Tensor]:
    """The outputs of the last kernel, which have a row for each of the first tensor's.

    The `varying` tensors are planned for at a rounded length, so that few kernels are built.
    """
    tensors = {name: x.resolve_neg().contiguous() for name, x in given.items() if x is not None}
    first = next(iter(tensors.values()))
    rows, device, described = len(first), first.device, []
    for name, x in tensors.items():
        length = _planned(len(x)) if name in varying else len(x)
        described.append((name, (length, *x.shape[1:]), x.dtype, math.gcd(16, x.data_ptr())))
    launches = _loaded(plan, direct.card_of(device), device, *described)
    for kernel, start in launches:
        for name, spec in kernel.outputs.items():
            shape = (rows, *spec.shape[1:]) if kernel is launches[-1][0] else spec.shape
            tensors[name] = torch.empty(shape, dtype=torch_dtype(spec.dtype), device=device)
        arguments = [
            rows if name == "count" else tensors[name].data_ptr() for name in (*kernel.inputs, *kernel.outputs)
        ]
        tasks = kernel.tasks if "count" in kernel.inputs else kernel.tasks // _planned(rows) * rows
        direct.launch_on(device, start, tasks, arguments)
    return [tensors[name] for name in kernel.outputs]
