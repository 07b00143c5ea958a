"""The entropy of a scanned row."""

from __future__ import annotations

import math

from pallas_kernels.block.reductions import Sum
from pallas_kernels.select.row import Row
from pallas_kernels.select.weights import as_weight, mass_from
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import U64, Value, Var


def entropy(row: Row, kept: Value | None) -> Value:
    """Of the softmax over the floor `kept`, or over the whole row. It is 0 if the largest value is not finite."""
    mass, moment = Var(row.total), Var(row.moment)
    if kept is not None:
        with sl.when(~row.weighed(kept)):
            sl.assign([mass, moment], _sums_from(row, kept))
    weight = as_weight(mass)
    return sl.where(sl.absolute(row.top) < math.inf, sl.log(weight) + as_weight(moment) / weight, 0)


def _sums_from(row: Row, floor: Value) -> list[Value]:
    mass, moment = Var(0, U64), Var(0, U64)

    def visit(keys: list[Value], values: list[Value]) -> None:
        weights = [row.weights.of(x) for x in values]
        terms = [weight * row.weights.surprise(x) for weight, x in zip(weights, values, strict=True)]
        mass.set(mass + mass_from(floor, keys, weights))
        moment.set(moment + mass_from(floor, keys, terms))

    row.sweep(floor, visit)
    return row.team.reduce(Sum(mass), Sum(moment))
