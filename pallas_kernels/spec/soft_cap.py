"""The soft cap and bans, defined once for XLA and for the kernels: `xp` is `jax.numpy` or `simt.language`.

The cap is `c * tanh(z / c)`, as `c / (1 + 2 / expm1(2 y))` for y = |z| / c. Each step is a correctly rounded sum,
product or reciprocal of positive numbers, or a minimum or a maximum. That has two consequences:

- Every back end gets the same bits, since no step is left to a library or to the hardware's approximations.
- It never falls as z rises, for any c. Rounding keeps order, so each sum and product does, and the two reciprocals
  reverse it twice. The screen of an output layer relies on this, as does a scan that caps only maxima.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.simt.language import LARGEST, TINY
from pallas_kernels.spec.rounding import product, reciprocal

# The lowest finite values. That of float32 lies just below bfloat16's, and so counts with it.
LOWEST_BFLOAT16, LOWEST_FLOAT16 = float(jnp.finfo(jnp.bfloat16).min), float(np.finfo(np.float16).min)

# Those of y, y**2, ... in expm1(y / 4), fitted to make the greatest relative error of tanh least. All must be positive.
COEFFICIENTS = (0.25, 0.03125007, 0.0026037574, 0.00016347186, 7.642074e-06, 4.805012e-07)
_DOUBLINGS = 3  # From expm1(y / 4) to expm1(2 y).
LINEAR_BELOW, FLAT_ABOVE = 2.0**-12, 10.0  # Beyond these, tanh(y) rounds to y and to 1.
_GREATEST_CAP = 2.0**125  # Its reciprocal is a normal number.


def is_ban(x: Any) -> Any:
    """Whether a logit is -inf, or the lowest finite value of a float type that it may have been stored in."""
    return (x <= LOWEST_BFLOAT16) | (x == LOWEST_FLOAT16)


def counts_in_deviation(xp: Any, x: Any) -> Any:
    return (xp.absolute(x) < math.inf) & ~is_ban(x)


def as_lower_bound(xp: Any, x: Any) -> Any:
    """A lower bound that is still one after the cap. Below float16's lowest value, it may bound a ban."""
    return xp.where(x < LOWEST_FLOAT16, -math.inf, x)


def as_upper_bound(xp: Any, x: Any) -> Any:
    """An upper bound that is still one after the cap. At float16's lowest value, it may bound what is no ban."""
    return xp.where(x == LOWEST_FLOAT16, LOWEST_FLOAT16 + 1, x)


def twice_tanh(xp: Any, y: Any) -> Any:
    """For a float32 from `LINEAR_BELOW` to `FLAT_ABOVE`."""
    expm1 = product(y, COEFFICIENTS[-1])
    for coefficient in COEFFICIENTS[-2::-1]:
        expm1 = product(y, expm1 + coefficient)
    for _ in range(_DOUBLINGS):
        expm1 = product(expm1, expm1 + 2)
    return reciprocal(reciprocal(expm1) + 0.5)


class SoftCap:
    """A cap for float32 logits. One that is 0, or not legal, changes nothing."""

    def __init__(self, xp: Any, cap: Any) -> None:
        self._xp, self.applies = xp, (cap >= TINY) & (cap <= LARGEST)
        cap = xp.where(self.applies, xp.minimum(cap, _GREATEST_CAP), 1)
        self._inverse = reciprocal(cap)
        self.half = xp.where(self.applies, cap * 0.5, math.inf)

    def with_bans(self, x: Any) -> Any:
        """Bans become -inf. Since float16's lies among other logits, this step alone does not keep their order."""
        return self._xp.where(self.applies & is_ban(x), -math.inf, x)

    def limit(self, size: Any) -> Any:
        """The most that a logit of this absolute value keeps of it."""
        xp = self._xp
        y = xp.minimum(xp.maximum(size * self._inverse, LINEAR_BELOW), FLAT_ABOVE)
        return self.half * twice_tanh(xp, y)

    def squashed(self, x: Any) -> Any:
        """The step that keeps order. Infinities and NaN stay as they are."""
        xp = self._xp
        size = xp.absolute(x)
        capped = xp.minimum(size, self.limit(size))
        return xp.where(size < math.inf, xp.copysign(capped, x), x)

    def __call__(self, x: Any) -> Any:
        return self.squashed(self.with_bans(x))
