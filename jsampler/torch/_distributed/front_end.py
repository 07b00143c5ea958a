"""The front end for logits that are split over processes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments
from jsampler.torch._distributed import agreement, dtensors
from jsampler.torch._front_end import InTorch, make_plain
from jsampler.torch._runtime import routes
from jsampler.torch._runtime.tensors import argument, describe
from jsampler.torch._runtime.wrappers import Tensors, Unwrapped, is_differentiated
from pallas_kernels.spec.operands import Operands, Results


class _RanksDisagree(ValueError):
    """Every rank raises it, so none has to tell the others."""


def over_ranks(function: Callable[..., Any], logits: Any, group: Any) -> Callable[..., Any]:
    """`function`, which takes a front end first, for `logits` that `group` or their own mesh may split."""
    if group is None and not dtensors.is_split(logits):
        return function
    run = functools.partial(_run, function, group)
    return torch.compiler.disable(run) if torch.compiler.is_compiling() else run


def _run(
    function: Callable[..., Any], group: Any, _: InTorch, given: Arguments, *arguments: Any, **options: Any
) -> Any:
    front = _OverRanks(given["logits"], group)
    try:
        return function(front, given, *arguments, **options)
    except (TypeError, ValueError, NotImplementedError) as error:
        if not isinstance(error, _RanksDisagree):  # The other ranks are waiting to compare their calls with ours.
            agreement.compare(front.groups, front.device, {"error": f"{type(error).__name__}: {error}"})
        raise


def _whole(x: Any) -> Any:
    return x.full_tensor() if dtensors.is_split(x) else x


def _refuse_learned(operation: Operation, inputs: Operands[Any]) -> None:
    """Each rank would get only its own part of such a gradient."""
    for name, x in inputs.named.items():
        if operation.has_backward and name != "logits" and is_differentiated(x):
            raise NotImplementedError(
                f"{argument(name, inputs)} requires a gradient, which split logits give only to themselves. "
                "Apply that step to the logits yourself, or detach it."
            )


class _OverRanks(InTorch):
    device: torch.device

    def __init__(self, logits: Any, group: Any) -> None:
        if not isinstance(logits, Tensor):
            raise TypeError(f"logits must be a tensor, got {type(logits).__name__}")
        if group is not None and dtensors.is_split(logits):
            raise ValueError("logits is a split DTensor, whose mesh says how it is split: leave group out")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        super().__init__(logits.device)
        self._layout = dtensors.Layout(logits) if group is None else None
        self._vocab_group: Any = self._layout.vocab_group if self._layout else group
        self.groups = self._layout.groups if self._layout else [group]
        self._has_fresh_seed = False

    def beside(self, x: Tensor) -> InTorch:
        return self

    def vocab_shards(self, inputs: Operands[Any], options: Arguments) -> int:
        return 1 if self._layout else self._vocab_group.size()

    def resolve_seed(self, given: Arguments, like: Any, method: str | None = None) -> None:
        self._has_fresh_seed = given["key"] is None or isinstance(given["key"], torch.Generator)
        super().resolve_seed(given, like, method)

    def converted(self, given: Arguments) -> dict[str, Any]:
        return super().converted({name: x if name == "logits" else _whole(x) for name, x in given.items()})

    def integers(self, name: str, value: Any) -> Tensor:
        return super().integers(name, _whole(value))

    def _agree(self, operation: Operation, inputs: Operands[Any], options: Arguments) -> None:
        """Each rank has drawn a fresh seed of its own, if the call takes one. All go on with that of the first."""
        compared = inputs.replace(key=None) if self._has_fresh_seed else inputs
        if difference := agreement.compare(
            self.groups, self.device, agreement.terms(operation.name, compared, options)
        ):
            raise _RanksDisagree(f"the ranks that share these logits must make the same call, but {difference}")
        for group in self.groups if self._has_fresh_seed else ():
            inputs.named["key"] = agreement.all_gather(group, inputs.named["key"][None])[0, 0]

    def execute(self, operation: Operation, inputs: Operands[Any], options: Arguments) -> Results[Tensor]:
        logits = inputs.logits
        if self._layout:  # Only their shape and their type are needed for now.
            inputs.named["logits"] = torch.empty((), dtype=logits.dtype, device=self.device).expand(logits.shape)
        inputs.named.update({name: _whole(x) for name, x in inputs.named.items()})
        make_plain(inputs)
        _refuse_learned(operation, inputs)
        static = dict(options)
        if self._vocab_group is not None and self._vocab_group.size() > 1:
            static["processes"] = agreement.processes(self._vocab_group, self.device)
        call = describe(operation, inputs, options if self._layout else static)
        self._agree(operation, inputs, options)
        if not self._layout:
            return self._on_share(operation, inputs, static)
        results = self._on_share(
            operation, self._layout.part_of(call, inputs), static | {"vocab_size": call.options.vocab}
        )
        return self._layout.whole(call, results)

    def _on_share(self, operation: Operation, inputs: Operands[Any], static: Arguments) -> Results[Tensor]:
        if "processes" not in static:
            return super().execute(operation, inputs, static)
        if not operation.has_backward:
            return routes.run(operation, inputs, static)
        # As in JAX, the scores of a split vocabulary come from XLA, which works out its normaliser again.
        if static["implementation"] in ("pallas", "interpret"):
            raise ValueError(f"implementation={static['implementation']!r} cannot run: no kernel scores a share")
        static, names = {**static, "implementation": "xla"}, ["values", "entropy"][: 1 + static["return_entropy"]]

        def forward(logits: Tensor) -> Tensors:
            return tuple(map(routes.run(operation, inputs.replace(logits=logits), static).named.__getitem__, names))

        def pullback(logits: Tensor, *cotangents: Tensor) -> Tensors:
            seeds = dict(zip(("cotangent", "entropy_cotangent"), cotangents, strict=False))
            return (routes.run(operation, inputs.replace(logits=logits, **seeds), static).gradient,)

        return Results.of(dict(zip(names, Unwrapped.apply(forward, pullback, inputs.logits), strict=True)))
