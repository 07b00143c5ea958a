"""The collectives between ranks, and the check that they are all making the same call."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from jsampler.xla.split import Processes
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.record import Kind

_SMALL_KINDS = Kind.KEYS, Kind.REALS, Kind.INTEGERS, Kind.COUNTERS, Kind.IDS, Kind.INDICES


def all_gather(group: Any, x: Tensor) -> Tensor:
    """Every rank's `x`, on a new first axis."""
    stacked = x.new_empty((group.size(), *x.shape))
    dist.all_gather(list(stacked), x.contiguous(), group=group)
    return stacked


@functools.cache
def _processes(group: weakref.ref[Any], rank: int, size: int, device: torch.device) -> Processes:
    """Compiled programs outlive a group, and must not keep it open."""

    def gather_words(words: Any) -> np.ndarray:
        return all_gather(group(), torch.tensor(np.asarray(words), device=device)).numpy(force=True)

    return Processes(rank, size, gather_words)


def processes(group: Any, device: torch.device) -> Processes:
    return _processes(weakref.ref(group), group.rank(), group.size(), device)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def terms(name: str, inputs: Operands[Any], options: Mapping[str, Any]) -> dict[str, str]:
    """All that ranks must agree on. A difference in a small operand's values could lead to different collectives."""
    agreed = {"the function": name, **{option: repr(value) for option, value in options.items()}}
    for entry, x in inputs.items():
        text = repr(x)[:40] if not isinstance(x, Tensor) else f"{x.dtype} {tuple(x.shape)}"
        if isinstance(x, Tensor) and entry.kind in _SMALL_KINDS:
            values = x.detach().flatten().contiguous().view(torch.uint8).numpy(force=True)
            text += f" with the digest {_digest(values.tobytes())}"
        agreed["seed" if entry is Operands.key else entry.name] = text
    return agreed


def _difference(ours: Mapping[str, str], theirs: Mapping[str, str], rank: int) -> str:
    if "error" in theirs:
        return f"rank {rank} raised {theirs['error']}"
    name = next(name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name))
    return f"{name} is {ours.get(name)} here, and {theirs.get(name)} on rank {rank}"


def compare(groups: Sequence[Any], device: torch.device, agreed: dict[str, str]) -> str | None:
    """How the ranks of `groups` differ, if they do. A rank that cannot make the call passes `{"error": ...}`.

    A difference within one group travels on through the next, so every rank of a mesh learns of it.
    """
    difference = None
    for group in groups:
        digest = int(_digest(repr(sorted(agreed.items())).encode()), 16) >> 1
        if len(all_gather(group, torch.tensor([digest], device=device)).unique()) > 1:
            everyone: list[Any] = [None] * group.size()
            dist.all_gather_object(everyone, agreed, group=group)
            rank = next(rank for rank, theirs in enumerate(everyone) if theirs != agreed)
            difference = difference or _difference(agreed, everyone[rank], rank)
        agreed = {"error": difference} if difference else agreed
    return difference
