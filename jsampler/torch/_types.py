"""The types in public signatures, with the axes of `jsampler._call.types`."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

from torch import Generator, Tensor, device

from jsampler._call import types

Device: TypeAlias = device | str | None
Group: TypeAlias = Annotated[Any, "a ProcessGroup of torch.distributed, or None"]
Seed: TypeAlias = int | Annotated[Tensor, "int64: a scalar, or *B"] | Generator | None
FloatPerRow: TypeAlias = Annotated[Tensor | types.Floats, "a scalar, or *B"]
IntegerPerRow: TypeAlias = Annotated[Tensor | types.Integers, "a scalar, or *B"]
Ids: TypeAlias = Tensor | types.Ids
Mask: TypeAlias = Annotated[Tensor, "bool *B V, or int32 *B W"]
Bias: TypeAlias = Annotated[Tensor, "*B V"] | Annotated[tuple[Ids, Tensor | types.Floats], "*B n"] | types.BiasDicts
Slots: TypeAlias = Annotated[Ids, "*B"]
StopIds: TypeAlias = Annotated[Ids, "n, or *B n"]
