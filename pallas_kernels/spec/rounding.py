"""Float32 arithmetic that is correctly rounded on every back end, whatever its compiler would do with `*` and `/`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import Value

_GREATEST_PRODUCT = 2.0**100
_FRACTION, _EXPONENT = 0x007FFFFF, 0x7F800000
_ONE, _QUARTER = 0x3F800000, 0x3E800000  # The bits of these numbers.


def product(a: Any, b: Any) -> Any:
    """`a * b`, which must be below 2**100. No compiler can merge it with a later sum into one fused multiply-add."""
    if isinstance(a, Value):
        return sl.unfused_product(a, b)
    return jnp.minimum(a * b, _GREATEST_PRODUCT)  # XLA has no such product, but it cannot fuse across a minimum.


def reciprocal(x: Any) -> Any:
    """`1 / x`, for x from 2**-126 to 2**125. XLA divides exactly only on a CPU."""
    if isinstance(x, Value):
        return sl.reciprocal(x)
    return jax.lax.platform_dependent(x, cpu=jnp.reciprocal, default=corrected_reciprocal)


def corrected_reciprocal(x: jax.Array, rough: Any = jnp.reciprocal) -> jax.Array:
    """The correctly rounded `1 / x`, from a `rough` reciprocal that may be wrong by 32 units in the last place.

    For a significand m of 24 bits, the result's is the integer q nearest to 2**47 / m. The remainder 2**47 - q m is
    small, so a product that wraps around in int32 gives it exactly.
    """
    bits = x.view(jnp.int32)
    m = (bits & _FRACTION) + 2**23
    q = rough(((bits & _FRACTION) | _ONE).view(jnp.float32)).view(jnp.int32) - _QUARTER
    q += (((-q * m) >> 16) * (q >> 12)) >> 19  # About the remainder over m, rounded down.
    q += (-q * m > m >> 1).astype(jnp.int32)
    return (q + (_QUARTER + _ONE) - (bits & _EXPONENT)).view(jnp.float32)
