"""What a token weighs, given its value. The token that ranks first weighs 1."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, LOG2_E, U64, Value
from pallas_kernels.spec.options import LEAST_EXPONENT

# A *mass* is a sum of weights as an integer, in which a weight of 1 is this much. That of 2^21 tokens fits 64 bits.
UNIT = 2.0**40


def as_mass(weight: Value) -> Value:
    return sl.rounded(weight * UNIT, U64)


def as_weight(mass: Value, dtype: np.dtype = F32) -> Value:
    return mass.astype(dtype) * (1 / UNIT)


def mass_from(floor: Value, keys: list[Value], weights: list[Value]) -> Value:
    """The mass of the tokens whose keys reach `floor`."""
    return as_mass(sl.total([sl.where(key >= floor, weight, 0) for key, weight in zip(keys, weights, strict=True)]))


def nucleus_target(p: Value, total: Value) -> Value:
    """The mass that top-p must reach. The product is a float32, as in XLA, so that tied rows split alike."""
    return sl.maximum(sl.rounded(p * total.astype(F32), U64), 1)


class Softmax:
    """Logits, which weigh exp(scale * (x - top)). The scan finds `top`, the largest of them."""

    top: Value

    def __init__(self, scale: Value) -> None:
        self.scale = scale

    def log(self, x: Value, dtype: np.dtype = F32) -> Value:
        below_top = x.astype(dtype) - self.top.astype(dtype)
        return sl.minimum(below_top * self.scale.astype(dtype), 0)  # The minimum turns the NaN of inf - inf into 0.

    def value_for(self, log_weight: Value) -> Value:
        """The inverse of `log`. No token that exceeds the argument by 1e-4 has a lower value."""
        return sl.fma(log_weight, 1 / self.scale, self.top)

    def of(self, x: Value) -> Value:
        return sl.fast_exp2(self.log(x) * LOG2_E)

    def mass_of(self, x: Value) -> Value:
        return as_mass(self.of(x))

    def log_mass(self, mass: Value) -> Value:
        """A mass on the scale of `log`, roughly."""
        return sl.fast_log2(as_weight(mass)) * math.log(2) + self.log(self.top)

    def surprise(self, x: Value) -> Value:
        """Minus the log of the weight. It is finite, so that it can be multiplied by the weight."""
        return -sl.maximum(self.log(x), LEAST_EXPONENT)

    def _exponents(self, values: Sequence[Value], top: Value) -> Iterator[Value]:
        """In base 2."""
        top = sl.maximum(top, -sl.LARGEST)  # Neither -inf nor 0 may meet a value of -inf.
        factor = sl.maximum(self.scale * LOG2_E, sl.TINY)
        return ((x - top) * factor for x in values)

    def sum(self, values: Sequence[Value], top: Value) -> Value:
        """Relative to a part of the row whose largest value is `top`. It is NaN if that is +inf."""
        return sl.total([sl.fast_exp2(z) for z in self._exponents(values, top)])

    def sum_and_moment(self, values: Sequence[Value], top: Value) -> tuple[Value, Value]:
        """`sum`, and the *moment* of the same weights: the sum of each times its surprise."""
        weights, moment = [], sl.constant(0, F32)
        for z in self._exponents(values, top):
            weights.append(sl.fast_exp2(z))
            moment = sl.fma(weights[-1], sl.maximum(z, LEAST_EXPONENT), moment)
        return sl.total(weights), moment * -math.log(2)


class Proportional(Softmax):
    """Values that are the weights themselves. Masses only guide the race here, so rough ratios will do."""

    def log(self, x: Value, dtype: np.dtype = F32) -> Value:
        return sl.log(x.astype(dtype))

    def value_for(self, log_weight: Value) -> Value:
        return sl.fast_exp2(log_weight * LOG2_E)

    def of(self, x: Value) -> Value:
        return sl.fast_exp2(sl.minimum(sl.fast_log2(x) - sl.fast_log2(self.top), 0))

    def sum(self, values: Sequence[Value], top: Value) -> Value:
        return sl.minimum(sl.total(values) * sl.fast_exp2(-sl.fast_log2(top)), len(values))
