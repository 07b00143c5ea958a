"""Finds out how a call's logits are split over devices, and runs the call on each device's part."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jsampler._arrays import bits
from jsampler._call.description import Axes, Call, Shape
from pallas_kernels.spec import noise
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.record import Entry

Run = Callable[[Operands[jax.Array], Axes], Results[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes of each batch axis and of the vocabulary.

    With no `mesh`, the caller is inside a `shard_map` over them. With a mesh but no `batch`, only the compiler knows.
    """

    mesh: Any = None
    batch: tuple[Axes, ...] | None = ()
    vocab: Axes = ()
    local_shards: int = 1  # How many parts of the vocabulary there are, of which the caller passed one.
    global_shards: int = 1  # How many parts the caller's vocabulary will be split into.


def _axes(names: Any) -> Axes:
    return () if names is None else names if isinstance(names, tuple) else (names,)


def _is_bound(axis: Any) -> bool:
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    return True


def _from_spec(mesh: Any, spec: Any, shape: tuple[int, ...], batch_rank: int) -> Placement:
    """Axes of size 1 are dropped, and so is a split between one request's rows."""
    entries = [tuple(a for a in _axes(entry) if mesh.shape[a] > 1) for entry in (*spec, *[None] * len(shape))]
    for axis in (*range(batch_rank), len(shape) - 1):
        if shape[axis] % (count := math.prod(mesh.shape[a] for a in entries[axis])):
            raise ValueError(f"axis {axis} of logits with shape {shape} does not split over {entries[axis]} ({count})")
    return Placement(mesh, tuple(entries[:batch_rank]), entries[len(shape) - 1], global_shards=count)


def locate(inputs: Operands[Any], batch_axis_name: Any, vocab_axis_name: Any, verifies: bool = False) -> Placement:
    """Flat logits have no batch axis, so every device gets all their rows."""
    batch, vocab, logits = _axes(batch_axis_name), _axes(vocab_axis_name), inputs.main
    named, batch_rank = batch + vocab, logits.ndim - 1 - verifies
    if len(set(named)) < len(named):
        raise ValueError(f"batch_axis_name={batch_axis_name!r} and vocab_axis_name={vocab_axis_name!r} share an axis")
    if batch_rank < 0:
        return Placement()
    is_bound = bool(named) and all(map(_is_bound, named))
    if batch and not batch_rank and not (is_bound and inputs.target_rows is not None):
        raise ValueError(
            f"batch_axis_name={batch_axis_name!r} needs a batch axis, but logits have shape {logits.shape}"
        )
    if is_bound:
        return Placement(None, (batch,) if batch else (), vocab, math.prod(map(jax.lax.axis_size, vocab)))

    traced = isinstance(logits, jax.core.Tracer)
    sharding = jax.typeof(logits).sharding if traced else getattr(logits, "sharding", None)
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else jax.sharding.get_abstract_mesh()
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes and not _is_bound(name)]
    for argument, names in (("batch_axis_name", batch), ("vocab_axis_name", vocab)):
        if missing := [name for name in names if name not in free]:
            raise ValueError(
                f"{argument}={missing[0]!r} is not an axis of the logits' mesh (which has {free or 'none'}), "
                "or not all the named axes belong to an enclosing shard_map"
            )
    if math.prod(mesh.shape[name] for name in free) == 1:
        # An explicit axis is part of an array's type even with one device, and only `shard_map` takes it out.
        return Placement(mesh, ((),) * batch_rank) if set(free) & set(mesh.explicit_axes) else Placement()
    spec = list(sharding.spec) if isinstance(sharding, NamedSharding) else []
    spec = [tuple(a for a in _axes(entry) if a not in named) for entry in spec] + [()] * (logits.ndim - len(spec))
    spec[0], spec[-1] = batch or spec[0], vocab or spec[-1]
    if traced and not named and AxisType.Auto in mesh.axis_types and not any(spec):
        return Placement(mesh, None) if not mesh.manual_axes else Placement()
    return _from_spec(mesh, [vocab or spec[0]] if logits.ndim == 1 else spec, logits.shape, batch_rank)


def is_split(x: Any) -> bool:
    """Whether `x` may lie on several devices, as seen from here."""
    return locate(Operands(logits=x), None, None).mesh is not None


def with_row_keys(operands: Operands[jax.Array], batch: Shape, first_row: Any = 0) -> Operands[jax.Array]:
    """Replaces the batch's one key by the keys that the rows derive from it."""
    if (key := operands.key) is None:
        return operands
    rows = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch) + first_row
    return operands.replace(key=None, row_keys=jnp.stack(noise.row_key((key[0], key[1]), rows), -1))


def _result_types(call: Call) -> Results[Any]:
    return call.results.map(lambda _, spec: jax.ShapeDtypeStruct((*call.batch, *spec.shape), spec.dtype))


def _partition_spec(placement: Placement, operands: Operands[Any], entry: Entry, x: Any) -> P:
    """Any row may read any entry of a table, so only the vocabulary splits one."""
    by_token, by_batch = entry.is_by_token(x.dtype), () if operands.is_table(entry) else placement.batch or ()
    batch = [axes if n > 1 else () for axes, n in zip(by_batch, x.shape, strict=False)]
    rest = [()] * (len(x.shape) - len(batch) - by_token) + [placement.vocab] * by_token
    return P(*[axes or None for axes in batch + rest])


def _by_compiler(run: Run, call: Call, operands: Operands[jax.Array]) -> Results[jax.Array]:
    """On automatic mesh axes, the split is known only once the program is partitioned."""
    result_types = _result_types(call)

    def record(arrays: Any) -> Operands[Any]:
        return Operands.of(dict(zip(operands.named, arrays, strict=True)))

    def flat(vocab: Axes, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(map(run(record(arrays), vocab).named.__getitem__, result_types.named))

    def partition(mesh: Any, arguments: Any, _: Any) -> Any:
        main = record(arguments).main
        placement = _from_spec(mesh, main.sharding.spec, main.shape, len(call.batch) * (operands.target_rows is None))
        outputs, inputs = (
            tuple(NamedSharding(mesh, _partition_spec(placement, operands, *item)) for item in arrays.items())
            for arrays in (result_types, record(arguments))
        )
        return mesh, functools.partial(flat, placement.vocab), outputs, inputs

    def factors(side: str, entry: Entry, x: Any) -> str:
        """An array in Shardy's notation, where axes that share a name are split alike."""
        shared = {i: f"b{i}" for i in range(0 if operands.is_table(entry) else len(call.batch)) if x.shape[i] > 1}
        if entry.is_by_token(x.dtype):
            shared[x.ndim - 1] = "v"
        return " ".join(shared.get(i, f"{side}_{entry.name}_{i}") for i in range(x.ndim))

    left = ", ".join(factors("in", *item) for item in operands.items())
    right = ", ".join(factors("out", *item) for item in result_types.items())
    partitioned = custom_partitioning(lambda *arrays: jax.jit(functools.partial(flat, ()))(*arrays))
    partitioned.def_partition(partition, sharding_rule=f"{left} -> {right}")
    results = jax.custom_batching.sequential_vmap(partitioned)(*operands.named.values())
    return Results.of(dict(zip(result_types.named, results, strict=True)))


def distribute(run: Run, call: Call, operands: Operands[jax.Array], placement: Placement) -> Results[jax.Array]:
    """Calls `run(operands, vocabulary axes)` on every device's part."""
    mesh = placement.mesh
    if mesh is None:
        if placement.batch:
            operands = with_row_keys(operands, call.batch, jax.lax.axis_index(placement.batch[0]) * call.rows)
        return run(operands, placement.vocab)

    def as_wide_as_main(entry: Entry, x: jax.Array) -> jax.Array:
        return bits.pad_to(x, width) if entry.is_by_token(x.dtype) and x.shape[-1] < width else x

    width = operands.main.shape[-1]
    operands = with_row_keys(operands, call.batch).map(as_wide_as_main)
    if placement.batch is None:
        return run(operands, ()) if call.operation.differentiable else _by_compiler(run, call, operands)

    spec_of, explicit = functools.partial(_partition_spec, placement, operands), set(mesh.explicit_axes)

    def on_explicit_axes(entry: Entry, x: jax.Array) -> jax.Array:
        typed = P(*[tuple(a for a in _axes(axes) if a in explicit) or None for axes in spec_of(entry, x)])
        return jax.sharding.reshard(x, NamedSharding(mesh, typed))

    split = jax.shard_map(
        lambda part: run(part, placement.vocab),
        mesh=mesh,
        in_specs=(operands.map(spec_of),),
        out_specs=_result_types(call).map(spec_of),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )
    return split(operands.map(on_explicit_axes) if explicit else operands)
