"""The draws of one decoding loop."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

import jsampler.torch as jt
from jsampler._call.types import Implementation
from jsampler.engines.decoding import only
from jsampler.engines.flags import FlagReporter
from jsampler.results import SampleResult
from jsampler.torch.params import seed_of

# Odd, so that no multiple recurs, and far from the differences between the seeds that people choose.
_STRIDE = 0x9E3779B97F4A7C15
_ROWS_IN_A_LOOP = 2**32


@dataclasses.dataclass(eq=False)
class Draws:
    """The loop's last logits processor. It draws output token n at position n, and leaves no other token a score.

    Attributes:
      params: the warpers that were fused.
      seed: the call's, or None for seeds from PyTorch's generator.
      loop: how many loops the call has run before this one.
      keeps_scores: whether the loop returns its scores.
      start: the length of the ids before the first output token.
    """

    params: jt.SamplingParams
    seed: int | list[int] | None
    _: dataclasses.KW_ONLY
    loop: int
    flags: FlagReporter
    keeps_scores: bool
    noise_dtype: torch.dtype
    implementation: Implementation
    start: int | None = None

    def __post_init__(self) -> None:
        self._seeds: Tensor | None = None
        self._pending: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        position = self._position(input_ids)
        result = self._sample(scores, position)
        self._pending[position] = result.status, self._processed(scores) if self.keeps_scores else None
        return only(result.tokens, scores)

    def draft(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """An assistant's processor. The draw swaps scores with the best token, so the confidence is kept."""
        position = max(self._position(input_ids), 0)  # Another tokenizer may make the prompt shorter.
        drawn = self._sample(scores, position).tokens[:, None]
        scores = self._processed(scores)
        best = scores.max(1, keepdim=True)
        return scores.scatter(1, best.indices, scores.gather(1, drawn)).scatter_(1, drawn, best.values)

    def end_step(self, input_ids: Tensor, scores: tuple[Tensor, ...] | None, **_: object) -> bool:
        """The loop's first stopping criterion, which never stops it.

        The loop has taken its tokens by now, so the scores that it keeps get their real values. Draws after a rejected
        draft are forgotten.
        """
        length = self._position(input_ids)
        for position, (status, processed) in self._pending.items():
            if position >= length:
                break
            self.flags.add(status, f"of output token {position}")
            if scores is not None and processed is not None:
                scores[position].copy_(processed)
        self._pending.clear()
        return False

    def _position(self, input_ids: Tensor) -> int:
        if self.start is None:
            self.start = input_ids.shape[1]
        return input_ids.shape[1] - self.start

    def _processed(self, scores: Tensor) -> Tensor:
        return jt.process_logits(scores, self.params, order="transformers")

    def _sample(self, scores: Tensor, position: int) -> SampleResult[Tensor]:
        if self._seeds is None:
            self._seeds = self._row_seeds(len(scores), scores.device)
        return jt.sample(
            self._seeds.to(scores.device),
            scores,
            self.params,
            position=position,
            order="transformers",
            noise_dtype=self.noise_dtype,
            implementation=self.implementation,
        )

    def _row_seeds(self, rows: int, device: torch.device) -> Tensor:
        """Rows that share a seed lie together, as a prompt's sequences and codebooks do. The first has it unchanged."""
        if self.seed is None:
            return torch.randint(2**63 - 1, (rows,), device=device)
        seeds = self.seed if isinstance(self.seed, list) else [self.seed]
        first = self.loop * _ROWS_IN_A_LOOP
        offsets = range(first, first + rows // len(seeds))
        return torch.tensor([seed_of((seed + n * _STRIDE) % 2**64) for seed in seeds for n in offsets], device=device)
