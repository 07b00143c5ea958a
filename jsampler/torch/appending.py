"""`History.append_` as one direct launch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from jsampler.torch import direct
from jsampler.torch.wrappers import in_transform
from pallas_kernels.launches.append import MAX_TOKENS, append_kernel
from pallas_kernels.simt import driver

_INDEX_TYPES: dict[torch.dtype, np.dtype] = {torch.int32: np.dtype("i4"), torch.int64: np.dtype("i8")}

_loaded: dict[tuple[object, ...], driver.Launch] = {}


def _is_laid_out(state: Mapping[str, Tensor], vocab: int) -> bool:
    """As `History.from_tokens` lays it out. The kernel trusts that, and a caller may have built it otherwise."""
    batch = state["counts"].shape[:-1]
    if "seen" in state:
        shapes = [(*batch, vocab), (*batch, -(-vocab // 32))]
    else:
        shapes = [(*batch, vocab), (*batch, *state["recent"].shape[-1:]), batch]
    return [x.shape for x in state.values()] == shapes and all(x.dtype is torch.int32 for x in state.values())


def try_launch(state: Mapping[str, Tensor], vocab: int, tokens: Tensor, slots: Tensor | None) -> bool:
    """Appends to the arrays `state` the `tokens`, whose shape has been checked. Returns whether the kernel could."""
    counts, device = state["counts"], state["counts"].device
    if torch.compiler.is_compiling() or in_transform() or not (card := direct.card_of(device)):
        return False
    rows, indices = counts.shape[:-1].numel(), [tokens] if slots is None else [tokens, slots]
    tasks = rows if slots is None else len(slots)
    if not 0 < tokens.numel() <= tasks * MAX_TOKENS or not all(x.dtype in _INDEX_TYPES for x in indices):
        return False
    indices = [x.resolve_neg().contiguous() for x in indices]
    arrays = [indices[0], *state.values(), *indices[1:]]
    if not all(type(x) is Tensor and x.device == device and x.is_contiguous() and x.data_ptr() for x in arrays):
        return False
    if not _is_laid_out(state, vocab):
        return False

    window = state["recent"].shape[-1] if "recent" in state else None
    key = (vocab, window, _INDEX_TYPES[tokens.dtype], None if slots is None else _INDEX_TYPES[slots.dtype])
    if (launch := _loaded.get((device, *key))) is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # No kernel can be loaded now.
            return False
        launch = _loaded[device, *key] = direct.load(append_kernel(*key), card, device)
    count = () if slots is None else (tasks,)
    direct.launch_on(device, launch, tasks, (tokens.numel() // tasks, rows, *map(Tensor.data_ptr, arrays), *count))
    torch.autograd.graph.increment_version(state.values())  # So that a backward pass that saved them notices.
    return True
