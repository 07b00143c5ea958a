"""Runs kernels that take plain arrays, or their twin in XLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jsampler._backends.interface import Backend
from jsampler._backends.kernels import Interpreter, Mosaic, MosaicOrXla
from pallas_kernels.simt import in_jax
from pallas_kernels.simt.kernel import Planner

Arrays = tuple[jax.Array, ...]


def launch(backend: Mosaic | Interpreter, plan: Planner, **given: jax.Array | None) -> Arrays:
    """The outputs of the last kernel."""
    arrays = {name: x for name, x in given.items() if x is not None}
    kernels = plan({name: in_jax.describe(x) for name, x in arrays.items()})
    return tuple(map(in_jax.run(kernels, arrays, backend.launch).__getitem__, kernels[-1].outputs))


def either(
    backend: Backend[Any], by_kernels: Callable[..., Arrays], twin: Callable[..., Arrays], *arrays: Any
) -> Arrays:
    """`by_kernels(backend, *arrays)` or `twin(*arrays)`. Derivatives are always the twin's."""

    @jax.custom_jvp
    def run(*arrays: Any) -> Arrays:
        if isinstance(backend, MosaicOrXla):
            return jax.lax.platform_dependent(
                *arrays, cuda=lambda *given: by_kernels(Mosaic(backend.card), *given), default=twin
            )
        return by_kernels(backend, *arrays)

    run.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return run(*arrays) if isinstance(backend, Mosaic | MosaicOrXla | Interpreter) else twin(*arrays)
