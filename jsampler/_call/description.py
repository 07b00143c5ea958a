"""The description of an operation, and of one checked call of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.block.planning import Plan
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options

Shape = tuple[int, ...]
Axes = tuple[Hashable, ...]  # Of a mesh.


class Spec(NamedTuple):
    shape: Shape
    dtype: np.dtype


class View(NamedTuple):
    """How the input `source` becomes an operand: cast to `dtype`, with the axes `batch` and then the axes `rest`."""

    source: str
    batch: Shape | None  # As many as the call has, each its length or 1. None for one key, or a table.
    rest: Shape
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return (*(self.batch or ()), *self.rest)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """All that the checks, the back ends and PyTorch's operator know of an operation. Each is made once.

    Attributes:
      name: its name in messages, and in the graphs of `torch.compile`.
      results: the entries of `Results` that every call returns. Options add others.
      xla: its XLA form, a function of the operands, the options, a `Split` and a `MakeShard`.
      planner: adds its kernels to a plan. None if it has none.
      kernel_obstacle: why its kernels cannot serve a call, apart from the limits that all kernels share.
      purpose: of its noise. Draws with different purposes are independent.
      verifies: whether a request has several rows of logits.
      keeps_row_axis: whether its results have an axis of length 1 for the request's one row.
      differentiable: whether JAX may differentiate its XLA form.
      has_backward: whether a call with a `cotangent` gives the gradient in the logits, which PyTorch needs.
    """

    name: str
    results: tuple[str, ...]
    xla: Callable[..., Results[Any]]
    planner: Callable[[Plan], None] | None = None
    kernel_obstacle: Callable[[Call], str | None] | None = None
    purpose: Purpose = Purpose.SAMPLE
    verifies: bool = False
    keeps_row_axis: bool = False
    differentiable: bool = False
    has_backward: bool = False

    def __post_init__(self) -> None:
        if OPERATIONS.setdefault(self.name, self) is not self:
            raise ValueError(f"there is an operation called {self.name!r} already")


OPERATIONS: dict[str, Operation] = {}  # By name. Each adds itself.


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about a call of `operation`.

    Attributes:
      results: each one's axes after the batch's.
      shards: how many devices will share the width of `views.main`.
      vocab_axes: the mesh axes that split the vocabulary, once the call is on one device's part.
    """

    operation: Operation
    options: Options
    batch: Shape
    views: Operands[View]
    results: Results[Spec]
    shards: int = 1
    vocab_axes: Axes = ()

    @property
    def rows(self) -> int:
        return math.prod(self.batch)
