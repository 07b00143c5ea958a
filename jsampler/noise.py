"""Keys from seeds, and the noise that `sample` races with."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jsampler._backends.interface import flatten
from jsampler._call import checking, host, limits
from jsampler._call.description import Call, Spec
from jsampler._call.types import IntegerPerRow, Integers, Key
from jsampler._jax.execution import as_operands, specs_of
from jsampler._jax.front_end import IN_JAX
from jsampler.sampling.op import SAMPLE
from jsampler.xla.processing import out_of_range
from jsampler.xla.race import draw_keys, exponentials
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands


def seed_keys(seeds: Annotated[Integers, "*B"]) -> Annotated[jax.Array, "*B"]:
    """Threefry keys (high word, low word) of the shape of `seeds`, which are 64-bit integers, signed or not.

    Call it outside `jit`, which would narrow the seeds to 32 bits first.

    >>> jax.random.key_data(jsampler.seed_keys([7, 2**32 + 7])).tolist()
    [[0, 7], [1, 7]]

    Args:
      seeds: an integer, or an array or nested lists of them, on the host.

    Returns:
      A key for each seed.
    """
    if host.is_traced(seeds):
        raise TypeError("seeds must be host integers: call seed_keys outside jit and pass the keys in")
    if hasattr(seeds, "dtype"):
        values = np.asarray(seeds)
    else:
        values = np.asarray(jax.tree.map(lambda x: x.tolist() if hasattr(x, "dtype") else x, seeds), object)
    if values.dtype.kind not in "iu":
        for seed in values.flat:
            if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
                raise TypeError(f"seeds must be integers, got {seed!r}")
            if not -(2**63) <= seed < 2**64:
                raise ValueError(f"seeds must fit 64 bits, got {seed}")
        values = np.array([int(seed) % 2**64 for seed in values.flat], np.uint64).reshape(values.shape)
    wide = values.astype(np.uint64)
    words = np.stack([wide >> np.uint64(32), wide], -1).astype(np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def exponential_noise(
    key: Key, shape: Sequence[int] | int, *, position: IntegerPerRow = 0, dtype: DTypeLike = jnp.float32
) -> Annotated[jax.Array, "*B V"]:
    """The i.i.d. Exp(1) values q with which `sample` draws `argmax(z - log(q))` from logits of `shape`.

    A value depends only on its row's key, the position and its token id. It is never 0 and never infinite. A row
    whose position is a device value outside [0, 2**32) is NaN.

    >>> q = jsampler.exponential_noise(jax.random.key(0), (2, 50257))
    >>> bool((q[:, :100] == jsampler.exponential_noise(jax.random.key(0), (2, 100))).all())
    True

    Args:
      key: one key, or one per row.
      shape: `[..., V]`.
      position: a scalar or `[B]`.
      dtype: float32, or float64 under `jax_enable_x64`.

    Returns:
      The noise, of that shape and dtype.
    """
    dtype = limits.noise_type("dtype", dtype)
    if dtype == np.float64:
        host.require_x64("dtype")
    sizes = shape if isinstance(shape, Sequence) else [shape]
    known = [limits.static_integer("shape", n, 0) for n in sizes if not jax.export.is_symbolic_dim(n)]
    shape = tuple(sizes)
    if not shape:
        raise ValueError("shape must end with the vocabulary, got ()")
    inputs = IN_JAX.gather(dict(key=key, position=position), {})
    call = checking.check(SAMPLE, specs_of(inputs).replace(logits=Spec((*shape[:-1], 1), dtype)))
    call = dataclasses.replace(call, views=call.views.replace(logits=None))
    return _noise(inputs, call, shape, dtype) if all(known) else jnp.zeros(shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _noise(inputs: Operands[jax.Array], call: Call, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    operands = flatten(as_operands(inputs, call), call.batch)
    with host.standard_promotion():
        keys = draw_keys(operands, call.rows, Purpose.SAMPLE, jnp.zeros((1, 1), jnp.int32))
        noise = exponentials(keys, None, shape[-1], dtype)
        return jnp.where(out_of_range(operands)[..., None], jnp.nan, noise).reshape(shape)
