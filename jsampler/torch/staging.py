"""Memory that JAX imports once, and that carries a call's numbers and small tensors from then on."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jsampler.torch import dlpack
from jsampler.torch.tensors import torch_dtype

MOST_BYTES = 2**13  # Of a tensor that is staged. Copying it takes a tenth of the time of an import.

_FORMATS = {"float32": "f", "int32": "i", "int64": "q"}  # Of `struct`.


class Stage:
    """It serves one `dlpack.Lane`, whose stream waits for each call's results and so never writes during a read.

    Attributes:
      arrays: each number as an array of length 1, and then each tensor.
    """

    @torch.inference_mode(False)  # A later call may be outside that mode.
    def __init__(self, numbers: Sequence[np.dtype], like: Sequence[Tensor], device: torch.device) -> None:
        step = dlpack.ALIGNMENT[device.type]
        self._layout = struct.Struct("<" + "".join(f"{_FORMATS[x.name]}{step - x.itemsize}x" for x in numbers))
        self._bytes = np.zeros(self._layout.size, np.uint8)
        self._host = torch.from_numpy(self._bytes)
        self._numbers = torch.empty_like(self._host, device=device)
        self._tensors = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in like]
        places = [self._numbers[i * step :][: x.itemsize].view(torch_dtype(x)) for i, x in enumerate(numbers)]
        self.arrays = [dlpack.alias(x) for x in (*places, *self._tensors)]

    def fill(self, numbers: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        self._layout.pack_into(self._bytes.data, 0, *numbers)
        self._numbers.copy_(self._host, non_blocking=True)  # CUDA takes its own copy of pageable memory at once.
        for place, tensor in zip(self._tensors, tensors, strict=True):
            place.copy_(tensor.detach() if tensor.requires_grad else tensor)
