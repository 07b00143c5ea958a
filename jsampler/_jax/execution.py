"""Runs a public call: checks it, picks the back end, and lays its arrays out as operands."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._backends.devices import device_of
from jsampler._backends.interface import Backend
from jsampler._call import checking, host
from jsampler._call.description import Axes, Call, Operation, Spec
from jsampler._call.types import Array, AxisName, Implementation
from jsampler._jax import sharding
from jsampler.implementation import resolve
from pallas_kernels.spec.operands import Operands, Results


def specs_of(inputs: Operands[Array]) -> Operands[Spec]:
    return inputs.map(lambda _, x: Spec(tuple(x.shape), np.dtype(x.dtype)))


def as_operands(inputs: Operands[Any], call: Call) -> Operands[jax.Array]:
    return call.views.map(lambda _, view: inputs.named[view.source].astype(view.dtype).reshape(view.shape))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _execute(
    inputs: Operands[jax.Array], call: Call, backend: Backend[jax.Array], placement: sharding.Placement
) -> Results[jax.Array]:
    if call.rows == 0:
        return call.results.map(lambda _, spec: jnp.zeros((*call.batch, *spec.shape), spec.dtype))
    operands = as_operands(inputs, call)
    if not call.operation.differentiable:
        operands = jax.lax.stop_gradient(operands)

    def run(part: Operands[jax.Array], vocab_axes: Axes) -> Results[jax.Array]:
        return backend.build(dataclasses.replace(call, vocab_axes=vocab_axes), part)(part)

    return sharding.distribute(run, call, operands, placement)


def execute(
    operation: Operation,
    inputs: Operands[Array],
    *,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
    **static: Any,
) -> Results[jax.Array]:
    """The results of `operation`."""
    placement = sharding.locate(inputs, batch_axis_name, vocab_axis_name, operation.verifies)
    call = checking.check(operation, specs_of(inputs), vocab_shards=placement.local_shards, **static)
    call = dataclasses.replace(call, shards=placement.global_shards)
    if call.options.noise_dtype == np.float64:
        host.require_x64("noise_dtype")
    backend = resolve(implementation, call, device_of(inputs.main), host.is_traced(inputs))
    return _execute(inputs, call, backend, placement)
