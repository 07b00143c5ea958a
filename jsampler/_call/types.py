"""The types in public signatures. The text beside a type is its shape, in these axes:

*B  the batch: any number of leading axes        V  the vocabulary        S  the drafts of a request
n   the entries of a row, padded with -1         W  ceil(V / 32) words of bits
N   the slots of an engine                       R  flat rows              T  the nodes of a tree
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Annotated, Literal, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
Floats: TypeAlias = Array | np.floating | np.integer | float | Sequence["Floats"]
Integers: TypeAlias = Array | np.integer | int | Sequence["Integers"]
Flags: TypeAlias = Array | bool | Sequence["Flags"]
Ids: TypeAlias = Integers | Set[int] | Sequence["Ids | None"]  # Lists may have rows of any lengths.

Key: TypeAlias = Annotated[Array, "one key, or *B"]
FloatPerRow: TypeAlias = Annotated[Floats, "a scalar, or *B"]
IntegerPerRow: TypeAlias = Annotated[Integers, "a scalar, or *B"]
Mask: TypeAlias = Annotated[Flags | Integers, "bool *B V, or int32 *B W"]
Slots: TypeAlias = Annotated[Integers, "*B"]
StopIds: TypeAlias = Annotated[Ids, "n, or *B n"]
BiasDicts: TypeAlias = Mapping[int, float] | Sequence[Mapping[int, float] | None]
Bias: TypeAlias = Annotated[Floats, "*B V"] | Annotated[tuple[Ids, Floats], "*B n"] | BiasDicts

Implementation: TypeAlias = Literal["xla", "pallas", "interpret"] | None
LogprobsMode: TypeAlias = Literal[
    "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits", "scaled_logprobs"
]
Method: TypeAlias = Literal["token", "block", "coupled"]
Order: TypeAlias = Literal["vllm", "transformers", "joint", "temperature_last"]
AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None
