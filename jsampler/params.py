"""The sampling parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

import jax
import numpy as np

from jsampler._call import host, limits
from jsampler._call.types import FloatPerRow, IntegerPerRow
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import Status

__all__ = ["DEFAULT_PARAMS", "FIELDS", "Fields", "SamplingParams", "Status"]

Real = TypeVar("Real")
Integer = TypeVar("Integer")


@dataclasses.dataclass(frozen=True, eq=False)
class Fields(Generic[Real, Integer]):
    """What the parameters of JAX and of PyTorch share. Each field is the operand of its name."""

    temperature: Real | float | None = 1.0
    top_k: Integer | int | None = 0
    top_p: Real | float | None = 1.0
    min_p: Real | float | None = 0.0
    repetition_penalty: Real | float | None = 1.0
    frequency_penalty: Real | float | None = 0.0
    presence_penalty: Real | float | None = 0.0
    # These are left out of a program while they are None.
    _: dataclasses.KW_ONLY
    top_n_sigma: Real | float | None = None
    soft_cap: Real | float | None = None
    compound_penalty: Real | float | None = None

    def given(self) -> dict[str, Any]:
        """The fields that a call has, by name."""
        return {name: x for name in _OFF if (x := getattr(self, name)) is not None or name in FIELDS}

    @classmethod
    def stack(cls, params: Iterable[Fields[Any, Any] | None]) -> Self:
        """A row for each of `params`, whose fields are scalars. None stands for the defaults.

        >>> jsampler.SamplingParams.stack([jsampler.SamplingParams(top_k=5), None]).top_k.tolist()
        [5, 0]

        Args:
          params: each request's own.

        Returns:
          Parameters whose fields are `[B]`.
        """
        rows = [cls() if row is None else row for row in params]
        for i, row in enumerate(rows):
            if not isinstance(row, Fields):
                raise TypeError(f"stack takes SamplingParams, but item {i} is {row!r}")
            for name, value in row.given().items():
                if np.ndim(value):
                    raise ValueError(f"stack takes scalars, but {name} of item {i} has shape {tuple(value.shape)}")
        names = {*FIELDS, *(name for row in rows for name in row.given())}
        return cls(**{name: [getattr(row, name) for row in rows] for name in names})  # type: ignore[arg-type]

    def _by_value(self) -> tuple[Any, ...] | None:
        """None if a field is on a device, where it is never read."""
        values = self.given()
        if not all(map(limits.is_host, values.values())):
            return None
        return tuple((name, np.shape(x), *np.ravel(x).tolist()) for name, x in values.items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fields) or type(other) is not type(self):
            return NotImplemented
        return self is other or ((values := self._by_value()) is not None and values == other._by_value())

    def __hash__(self) -> int:
        return hash(self._by_value() or id(self))

    def may_truncate(self) -> bool:
        """False if the host can see that no row uses a filter."""
        filters: list[Any] = [self.top_k, self.top_p, self.min_p, 0 if self.top_n_sigma is None else self.top_n_sigma]
        if not all(map(limits.is_host, filters)):
            return True
        k, p, min_p, n_sigma = filters
        uses_one = (k > 0, p < 1, min_p > 0, n_sigma > 0)
        return any(x if isinstance(x, bool) else x.any() for x in uses_one)

    def _penalties_in_use(self) -> list[str]:
        """Those that the host can see."""
        return [name for name, off in limits.NEUTRAL_PENALTIES.items() if _differs(getattr(self, name), off)]

    def replace(self, **changes: Real | Integer | float | None) -> Self:
        """A copy with some fields changed.

        >>> int(jsampler.SamplingParams(top_k=5).replace(top_k=7).top_k)
        7

        Args:
          changes: the new value of each field that is named.

        Returns:
          The new parameters.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


FIELDS = tuple(field.name for field in dataclasses.fields(Fields) if not field.kw_only)  # Every call has these.
_OFF = {
    field.name: limits.NEUTRAL_PENALTIES.get(field.name, 0.0) if field.kw_only else field.default
    for field in dataclasses.fields(Fields)
}


def _differs(value: Any, off: float) -> bool:
    return value != off if type(value) is float else limits.is_host(value) and bool(np.any(value != off))


def or_default(name: str, value: Any) -> Any:
    """`value`, with what turns the field `name` off in place of each None."""
    if isinstance(value, list | tuple):
        return [or_default(name, item) for item in value]
    return _OFF[name] if value is None else value


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class SamplingParams(Fields[FloatPerRow, IntegerPerRow]):
    """A pytree of parameters, each a scalar or one value per row. New values never recompile.

    None, as a field or in its list, is the default. Parameters made of host values compare and hash by value.

    >>> jsampler.SamplingParams(temperature=0.8, top_k=[50, 0]).top_k.tolist()
    [50, 0]

    Attributes:
      temperature: divides the logits. Below 1e-5 the row is greedy.
      top_k: keeps exactly the first k by rank. Off if k <= 0 or k >= V.
      top_p: keeps a token if the mass before it is below p.
      min_p: keeps a token whose probability is at least `min_p` times the largest.
      repetition_penalty: divides the positive logits of tokens in the history, and multiplies the others.
      frequency_penalty: subtracted once for each time a token is in the output.
      presence_penalty: subtracted once if a token is in the output.
      top_n_sigma: keeps the logits within this many deviations of the largest. Off if 0.
      soft_cap: c replaces each finite logit z by `c * tanh(z / c)`, before anything else. Off if 0.
      compound_penalty: a repetition penalty that is raised to the token's count in the output. Off if 1.
    """

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, host.number(name, or_default(name, value)))

    def operands(self, has_history: bool) -> dict[str, Any]:
        """The fields by name. Without a history, a penalty that the host can see is refused."""
        if not has_history and (names := self._penalties_in_use()):
            raise limits.penalty_without_history(names[0], getattr(self, names[0]))
        return {name: host.operand(Operands.TABLE[name], value) for name, value in self.given().items()}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...] | None]:
        """A field that is None is no node, so a stored tree that lacks it still matches."""
        given = self.given()
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in given.items()], (*given,)[len(FIELDS) :] or None

    @classmethod
    def tree_unflatten(cls, _: tuple[str, ...] | None, leaves: Iterable[Any]) -> SamplingParams:
        params = object.__new__(cls)  # Transformations pass leaves that are not numbers, so nothing is checked.
        params.__dict__.update(zip(FIELDS + (_ or ()), leaves, strict=True))
        return params


DEFAULT_PARAMS = SamplingParams()
