"""Parameters as Python numbers or tensors, which `torch.compile` can trace and a launch can pass by value."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch

from jsampler import params as jax_params
from jsampler._call import limits
from jsampler.params import Fields, or_default
from jsampler.torch._runtime.wrappers import is_differentiated, plain
from jsampler.torch._types import FloatPerRow, IntegerPerRow


def number(name: str, value: Any) -> Any:
    """`value` as a checked Python number, a checked NumPy array, or a tensor, which is not read."""
    kind = type(value)
    if kind is int or (kind is float and name not in limits.INTEGERS):
        least, greatest, _ = limits.RANGES[name]
        if not least <= value <= greatest:
            raise limits.out_of_range(name, value)
        if name in ("top_k", "topk"):
            return max(min(value, limits.INT32_MAX), 0)
        return value if name in limits.INTEGERS else float(value)
    if isinstance(value, torch.Tensor):
        return value
    if kind in (list, tuple) and (learned := [x for x in value if is_differentiated(x)]):
        return torch.stack([torch.as_tensor(x, device=learned[0].device).float() for x in value])
    if torch.compiler.is_compiling():
        return torch.as_tensor(value)
    if kind is np.ndarray and value.ndim == 0 and value.dtype.kind in "iuf":
        return number(name, value.item())
    if not limits.is_host(value):
        raise TypeError(f"{name} must be a number or a tensor, got {value!r}")
    array = limits.checked(name, plain(name, value))
    return array if array.ndim else array.item()


def seed_of(seed: Any) -> Any:
    """A seed tensor as it is, and an integer as the int64 with the same bits."""
    if type(seed) is int and -(2**63) <= seed < 2**63:
        return seed
    if isinstance(seed, torch.Tensor):
        if seed.dtype != torch.int64:
            raise TypeError(f"seed must be an integer or an int64 tensor, got {seed.dtype}")
        return seed
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an integer or an int64 tensor, or else None or a torch.Generator; got {seed!r}")
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit 64 bits, got {seed}")
    return int(seed) - 2**64 if seed >= 2**63 else int(seed)


@dataclasses.dataclass(frozen=True, eq=False)
class SamplingParams(Fields[FloatPerRow, IntegerPerRow]):
    """`jsampler.SamplingParams` for PyTorch. Each field is a number, a list, or a tensor with a value per row.

    >>> params = jt.SamplingParams(temperature=0.8, top_k=torch.tensor([1, 1]))
    >>> jt.sample(None, torch.eye(2), params).tokens.tolist()
    [0, 1]

    Attributes:
      temperature: divides the logits. Below 1e-5 the row is greedy.
      top_k, top_p, min_p, top_n_sigma: the filters, which are off by default.
      repetition_penalty, frequency_penalty, presence_penalty, compound_penalty: the penalties, which need a `History`.
      soft_cap: c replaces each finite logit z by `c * tanh(z / c)`, before anything else.
    """

    _values: ClassVar[dict[str, Any]]
    _penalties: ClassVar[list[str]]
    _may_truncate: ClassVar[bool]

    def __post_init__(self) -> None:
        checked = {name: number(name, or_default(name, value)) for name, value in self.given().items()}
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        # Worked out here, because every microsecond of a call shows.
        object.__setattr__(self, "_values", checked)
        object.__setattr__(self, "_penalties", self._penalties_in_use())
        object.__setattr__(self, "_may_truncate", Fields.may_truncate(self))

    def may_truncate(self) -> bool:
        return self._may_truncate

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle that lacks a newer field gets its default."""
        self.__dict__.update(state)
        self.__post_init__()

    def operands(self, has_history: bool) -> dict[str, Any]:
        """The fields by name. Without a history, a penalty that the host can see is refused."""
        if self._penalties and not has_history:
            raise limits.penalty_without_history(self._penalties[0], self._values[self._penalties[0]])
        return self._values


Params = SamplingParams | jax_params.SamplingParams
DEFAULT_PARAMS = SamplingParams()
