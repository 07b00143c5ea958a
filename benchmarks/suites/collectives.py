"""Bytes and collectives per step of vocabulary-sharded sampling, against an all-gather of the logits.

    python -m benchmarks collectives

It runs on CPU devices and measures no time. Bytes are the sizes of the collectives' results on one device.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jax.sharding import PartitionSpec as P

import jsampler
from benchmarks import cases, reporting
from benchmarks.cases import Filter

_BATCH = flags.DEFINE_integer("batch", 256, "B.")
_SHARDS = flags.DEFINE_integer("shards", 8, "How many parts the vocabulary is split into.")

_COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\(")


def compiled_collectives(compiled: Any) -> list[int]:
    """The bytes of each collective in a compiled program, whether or not a step reaches it."""
    arrays = (re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result) for result in _COLLECTIVE.findall(compiled.as_text()))
    return [
        sum(int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n) for bits, shape in parts)
        for parts in arrays
    ]


@contextlib.contextmanager
def executed_collectives() -> Iterator[list[int]]:
    """Collects the bytes of each all-gather that the first shard runs, for calls that are traced in the block."""
    sizes: list[int] = []
    all_gather = jax.lax.all_gather

    def counting(x: jax.Array, axes: Any, **options: Any) -> jax.Array:
        result = all_gather(x, axes, **options)
        size = result.size * result.dtype.itemsize
        jax.debug.callback(lambda shard: None if shard else sizes.append(size), jax.lax.axis_index(axes))
        return result

    jax.clear_caches()
    with mock.patch.object(jax.lax, "all_gather", counting):
        yield sizes
    jax.clear_caches()


def main(_: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _SHARDS.value)
    mesh, batch, key = jax.make_mesh((_SHARDS.value,), ("model",)), _BATCH.value, jax.random.key(0)
    whole = cases.rotation(cases.host_rows("zipf", cases.WIDE), batch, jnp.bfloat16)[0]
    logits, rows = jax.device_put(whole, jax.NamedSharding(mesh, P(None, "model"))), []
    in_program = compiled_collectives(
        jax.jit(jsampler.sample).lower(key, logits, cases.row_params((Filter(),), batch)).compile()
    )
    with executed_collectives() as sizes:
        for only in reporting.progress((Filter(50, 0.9), Filter(), Filter(p=0.9), Filter(1000, 0.95)), "counting"):
            params = cases.row_params((only,), batch)
            sizes.clear()
            sharded, expected = (jsampler.sample(key, x, params).tokens for x in (logits, whole))
            np.testing.assert_array_equal(sharded, expected)
            jax.effects_barrier()
            rows.append({
                "case": str(only), "collectives run": len(sizes), "in the program": len(in_program),
                "bytes": sum(sizes),
                "bfloat16 all-gather / ours": whole.nbytes / sum(sizes), "float32": 2 * whole.nbytes / sum(sizes),
            })  # fmt: skip
    reporting.report(rows)
