"""The `torch.library` operator behind every sampler, for `torch.compile`, autograd and `torch.func`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jsampler._call import limits
from jsampler._call.description import OPERATIONS, Operation
from jsampler.torch._runtime import routes
from jsampler.torch._runtime.tensors import allocate, argument, describe
from jsampler.torch._runtime.wrappers import Tensors, Unwrapped, looped, plain
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Kind

# The operator returns a tensor for each of these, which is empty if the call has no such result.
_RESULTS = [name for name, entry in Results.TABLE.items() if entry.kind is not Kind.INTERNAL]
_CONSTANTS = {"None": None, "True": True, "False": False}


def _decode(
    spec: str, tensors: list[Tensor], integers: list[int], reals: list[float]
) -> tuple[Operation, Operands[Any], Any]:
    """A spec is the operation, then `name=text` for each argument; the text of a list's next item is its name."""
    operation, *entries = spec.split(" ")
    lists: dict[str, Any] = {"tensor": iter(tensors), "integer": iter(integers), "real": iter(reals)}
    values, static = {}, {}
    for name, text in (entry.split("=") for entry in entries):
        value: Any = next(lists[text]) if text in lists else _CONSTANTS.get(text, text)
        if name.startswith("."):
            static[name[1:]] = int(value) if text == "integer" else value
        else:
            values[name] = value
    return OPERATIONS[operation], Operands(**values), static


def _number(name: str, value: float) -> float:
    """A scalar tensor's value, brought into the type that it is passed as. A bad one stays bad."""
    if name not in limits.INTEGERS:
        return float(value)
    return value if isinstance(value, float) else max(-1, min(value, 2**32 if name in limits.COUNTERS else 2**31 - 1))


def _listed(results: Results[Tensor], beside: Tensor) -> list[Tensor]:
    found = results.named
    return [found[name] if name in found else torch.empty(0, device=beside.device) for name in _RESULTS]


@torch.library.custom_op("jsampler::call", mutates_args=())
def _call(spec: str, tensors: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    operation, inputs, static = _decode(spec, tensors, integers, reals)
    for name, value in inputs.named.items():
        if name in limits.RANGES and isinstance(value, Tensor) and value.is_cpu and value.ndim == 0:
            inputs.named[name] = _number(name, value.item())
    return _listed(routes.run(operation, inputs, static), inputs.main)


@_call.register_fake
def _(spec: str, tensors: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    operation, inputs, static = _decode(spec, tensors, integers, reals)
    return _listed(allocate(describe(operation, inputs, static), inputs.main.device), inputs.main)


@_call.register_vmap
def _(info: Any, in_dims: Any, spec: str, tensors: list[Tensor], integers: list[int], reals: list[float]) -> Any:
    results = looped(lambda *slices: _call(spec, [*slices], integers, reals), info.batch_size, in_dims[1], tensors)
    return results, [0] * len(results)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.spec, tensors, ctx.integers, ctx.reals = inputs
    ctx.save_for_backward(*tensors, output[_RESULTS.index("normaliser")])


def _backward(ctx: Any, gradients: list[Tensor]) -> Any:
    """Only an operation with a backward pass gets here. Its logits are the first tensor."""
    if "cotangent" in ctx.spec:
        raise NotImplementedError("token_logprobs has no second derivative in PyTorch")
    *tensors, normaliser = ctx.saved_tensors
    more = {"normaliser": normaliser, "cotangent": gradients[_RESULTS.index("values")]}
    if ".return_entropy=True" in ctx.spec:
        more["entropy_cotangent"] = gradients[_RESULTS.index("entropy")]
    spec = ctx.spec + "".join(f" {name}=tensor" for name in more)
    gradient = _call(spec, [*tensors, *more.values()], ctx.integers, ctx.reals)[_RESULTS.index("gradient")]
    return None, [gradient, *[None] * (len(tensors) - 1)], None if ctx.integers else [], None if ctx.reals else []


_call.register_autograd(_backward, setup_context=_remember)


def call(operation: Operation, inputs: Operands[Any], static: Mapping[str, Any]) -> Results[Tensor]:
    """`routes.run`, in a form that `torch.compile` can trace."""
    entries: list[str] = [operation.name]
    lists: dict[str, list[Any]] = {"tensor": [], "integer": [], "real": []}
    for name, value in [*inputs.named.items(), *[(f".{name}", value) for name, value in static.items()]]:
        if isinstance(value, Tensor):
            text, value = "tensor", value if operation.has_backward and name == "logits" else value.detach()
        elif name == ".noise_dtype":
            text = value.__name__ if isinstance(value, type) else str(value)
        elif isinstance(value, bool | str | None):
            text = str(value)
        else:
            text = "real" if isinstance(value, float) else "integer"
        if text in lists:
            lists[text].append(value)
        entries.append(f"{name}={text}")
    outputs = _call(" ".join(entries), lists["tensor"], lists["integer"], lists["real"])
    has_bits = "kept" in operation.results or static.get("return_kept")
    has_probs, is_sparse = static.get("return_probs"), static.get("max_probs") is not None
    absent = ["probs"] * (not has_probs) + ["q_ids"] * (not (has_probs and is_sparse))
    absent += ["kept"] * (not has_bits) + ["entropy"] * (not static.get("return_entropy"))
    absent += ["ranks"] * (static.get("num_logprobs") is None) + ["kept_ids"] * (static.get("max_kept") is None)
    return Results.of({name: out for name, out in zip(_RESULTS, outputs, strict=True) if name not in absent})


def call_in_transform(operation: Operation, inputs: Operands[Any], static: Mapping[str, Any]) -> Results[Tensor]:
    """An operation with a backward pass inside a `torch.func` transform, which takes no operator's autograd rule."""
    tensors = {name: x if name == "logits" else x.detach() for name, x in inputs.named.items() if isinstance(x, Tensor)}
    scores = ["values", "entropy"] if static["return_entropy"] else ["values"]

    def run(unwrapped: Tensors, **more: Tensor) -> Results[Tensor]:
        pairs = zip([*tensors, "cotangent", "entropy_cotangent"], unwrapped, strict=False)
        given = inputs.replace(**{name: plain(argument(name, inputs), x) for name, x in pairs}, **more)
        return routes.run(operation, given, static)

    def forward(*unwrapped: Tensor) -> Tensors:
        return tuple(map(run(unwrapped).named.__getitem__, scores))

    def pullback(*unwrapped: Tensor) -> Tensors:
        return (run(unwrapped, normaliser=run(unwrapped[: len(tensors)]).normaliser).gradient,)

    return Results.of(dict(zip(scores, Unwrapped.apply(forward, pullback, *tensors.values()), strict=True)))
