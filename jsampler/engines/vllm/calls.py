"""The few kinds of call that serve every request, built at start-up for every batch size."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jsampler.engines.vllm.slots import Slots
from jsampler.torch._runtime.warming import Prepared
from pallas_kernels.spec.operands import Results

LISTED = 20  # The top logprobs that a kernel lists whenever a request wants any. It is vLLM's default limit.


class Needs(enum.IntEnum):
    """Bits for what a request needs beyond its filters. A step does what any of its requests needs."""

    ADJUSTMENTS = 1  # A penalty, a bias, allowed ids, `min_tokens` or bad words.
    LOGPROBS = 2
    VLLM = 4  # vLLM's own processors must run, on a float32 copy of the logits.
    ALL_LOGITS = 8  # The screen would leave too many tokens.


_PICKS_CALL = Needs.ADJUSTMENTS | Needs.LOGPROBS


class Layout(NamedTuple):
    """All that a kernel is built for in an array of logits."""

    dtype: torch.dtype
    width: int
    strides: tuple[int, ...]
    misalignment: int  # In bytes.

    @staticmethod
    def of(logits: Tensor) -> Layout:
        return Layout(logits.dtype, logits.shape[1], logits.stride(), logits.data_ptr() % 16)

    def zeros(self, rows: int, device: torch.device) -> Tensor:
        offset = self.misalignment // self.dtype.itemsize
        memory = torch.zeros(
            offset + rows * self.strides[0] + self.width * self.strides[1], dtype=self.dtype, device=device
        )
        return memory.as_strided((rows, self.width), self.strides, offset)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What an engine fixes for all its requests."""

    implementation: str
    noise_dtype: torch.dtype
    logprobs_mode: str
    returns_masks: bool
    hands_back: bool  # Whether any request can need vLLM's processors.
    most_requests: int
    device: torch.device

    @property
    def shows_processed(self) -> bool:
        return self.logprobs_mode.startswith("processed")


class Calls:
    """The calls of one sampler on logits of one layout.

    Args:
      function: "sample" or "rejection_sample".
      example: gives a step's operands for a batch size, from logits of as many rows as it asks of its second argument.
      static: the function's own static keywords.
    """

    def __init__(
        self,
        function: str,
        example: Callable[[int, Callable[[int], Tensor]], dict[str, Any]],
        layout: Layout,
        slots: Slots,
        settings: Settings,
        **static: Any,
    ) -> None:
        static |= {"implementation": settings.implementation, "noise_dtype": settings.noise_dtype}
        listing: dict[str, Any] = {"num_logprobs": min(LISTED, layout.width), "logprobs_mode": settings.logprobs_mode}
        plain, adjusted = slots.plain(), slots.adjusted(layout.width)

        def prepare(tables: dict[str, Any], layout: Layout, **options: Any) -> tuple[Prepared, dict[str, Any]]:
            def operands(rows: int) -> dict[str, Any]:
                step = example(rows, functools.partial(layout.zeros, device=settings.device))
                if tables is adjusted:
                    leading = step.get("target_rows", step["logits"][..., 0]).shape
                    step["mask"] = step["slots"].new_full((*leading, -(-layout.width // 32)), -1)
                return tables | step

            return Prepared(function, static | options, operands, settings.most_requests), tables

        fused = functools.partial(prepare, layout=layout, return_kept=settings.returns_masks)
        self._calls: dict[int, tuple[Prepared, dict[str, Any]]] = {
            0: fused(plain),
            Needs.LOGPROBS: fused(plain, **listing),
            Needs.ADJUSTMENTS: fused(adjusted),
            Needs.ADJUSTMENTS | Needs.LOGPROBS: fused(adjusted, **listing),
        }
        if settings.hands_back:
            copied = Layout(torch.float32, layout.width, (layout.width, 1), 0)
            self._calls[Needs.VLLM] = prepare(plain, copied, return_kept=settings.shows_processed)

    def builds(self) -> list[Callable[[], None]]:
        return [build for call, _ in self._calls.values() for build in call.builds()]

    def fused(self, needs: int, step: dict[str, Any]) -> Results[Tensor]:
        call, tables = self._calls[needs & _PICKS_CALL]
        return call(step["slots"].shape[0], tables | step)

    def after_vllm(self, step: dict[str, Any]) -> Results[Tensor]:
        """The filters and the draw alone, on the float32 logits that vLLM's processors have left."""
        call, tables = self._calls[Needs.VLLM]
        return call(step["slots"].shape[0], tables | step)
