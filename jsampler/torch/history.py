"""`jsampler.History` on tensors. Its updates never wait for the device, and can be compiled and captured."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, TypeAlias

import jax
import numpy as np
import torch
from torch import Tensor

from jsampler._core import host, limits
from jsampler._ops.slots import last_of_each, slide
from jsampler.history import appended_batch, distinct_slots
from jsampler.torch import appending
from jsampler.torch.types import Ids, Slots
from jsampler.torch.wrappers import plain

Rows: TypeAlias = Annotated[Ids, "bool *B, or R indices"]
Texts: TypeAlias = Annotated[Ids, "*B n, or R n"]


def _tensor(name: str, value: Any, device: torch.device | None) -> Tensor:
    """A list of tensors stays on their device."""
    value = plain(name, value)
    if isinstance(value, Tensor) or torch.compiler.is_compiling():
        return torch.as_tensor(value, device=device)
    if device is None and isinstance(value, list | tuple):
        device = next((item.device for item in jax.tree.leaves(value) if isinstance(item, Tensor)), None)
    on_host = torch.tensor(np.asarray(host.integers(name, value, or_bools=name == "rows")), device="cpu")
    return on_host.to(device or torch.get_default_device(), non_blocking=True)


def _integers(name: str, tokens: Any, device: torch.device | None) -> Tensor:
    if isinstance(tokens, Tensor) and device not in (None, tokens.device):
        raise ValueError(f"{name} is on {tokens.device}, but the history is on {device}")
    tokens = _tensor(name, tokens, device)
    if tokens.numel() and (tokens.is_floating_point() or tokens.is_complex() or tokens.dtype == torch.bool):
        raise TypeError(f"{name} must be integers, got {tokens.dtype}")
    return tokens


def _token_ids(name: str, tokens: Any, vocab_size: int, device: torch.device | None = None) -> Tensor:
    tokens = _integers(name, tokens, device).long()
    return torch.where((tokens >= 0) & (tokens < vocab_size), tokens, -1)


def _add_at(target: Tensor, ids: Tensor, amounts: Tensor | int) -> Tensor:
    return target.scatter_add_(-1, ids.clamp(min=0), torch.where(ids >= 0, amounts, 0).to(target.dtype))


def _add_in_rows(target: Tensor, rows: Tensor, ids: Tensor, amounts: Tensor | int) -> None:
    """`target[rows, ids] += amounts`, skipping each id that is negative."""
    amounts = torch.where(ids >= 0, amounts, 0).to(target.dtype)
    target.index_put_((rows.clamp(min=0), ids.clamp(min=0)), amounts, accumulate=True)


def _put_rows(target: Tensor, rows: Tensor, new: Tensor) -> None:
    """`target[rows] = new`, skipping each row that is -1.

    Leaving those out would wait for the device, so they repeat the first real write, or write row 0 back.
    """
    is_real = rows >= 0
    source = torch.where(is_real, torch.arange(len(rows), device=rows.device), is_real.int().argmax())
    rows = rows[source].clamp(min=0)
    target[rows] = torch.where(is_real.any(), new[source].to(target.dtype), target[:1])


def _align_right(ids: Tensor, size: int) -> Tensor:
    """The last `size` ids that are not negative, in order, with -1 before them."""
    places = size - (ids >= 0).flip(-1).cumsum(-1).flip(-1)
    return _add_at(ids.new_full((*ids.shape[:-1], size), -1), torch.where(ids >= 0, places, -1), ids + 1)


def _mark(seen: Tensor, tokens: Tensor) -> Tensor:
    ids = tokens.sort(-1).values
    ids = torch.cat([ids[..., :1], torch.where(ids[..., 1:] == ids[..., :-1], -1, ids[..., 1:])], -1)
    word, bit = ids >> 5, torch.ones_like(ids, dtype=torch.int32) << (ids & 31).int()
    return _add_at(seen, word, bit & ~seen.gather(-1, word.clamp(min=0)))


def _mark_slots(seen: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """A scatter can add but not OR, so each pair of a slot and a token must count once. Sorting finds the repeats."""
    width = 32 * seen.shape[-1]
    pairs = torch.where(tokens >= 0, rows * width + tokens, -1).flatten().sort().values
    is_first = pairs != torch.nn.functional.pad(pairs[:-1], (1, 0), value=-1)
    rows, tokens = pairs // width, pairs % width
    word, bit = tokens >> 5, torch.ones_like(tokens, dtype=torch.int32) << (tokens & 31).int()
    _add_in_rows(seen, rows, torch.where(is_first, word, -1), bit & ~seen[rows, word])


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """The fields and methods of `jsampler.History`, with `append_` and `reset_` to update it without a copy."""

    counts: Tensor
    seen: Tensor | None
    recent: Tensor | None
    num_output: Tensor | None
    vocab_size: int

    def __post_init__(self) -> None:
        for name, array in self.operands().items():
            if type(array) is not Tensor:
                object.__setattr__(self, name, plain("history", array))

    @classmethod
    def from_tokens(
        cls,
        prompt_tokens: Annotated[Ids, "*B n"],
        output_tokens: Annotated[Ids, "*B n"] | None,
        vocab_size: int,
        *,
        window: int | None = None,
    ) -> History:
        """The history of prompts `[B, P]` and outputs `[B, n]` (or None), on the prompts' device."""
        vocab_size = limits.static_integer("vocab_size", vocab_size, 1)
        prompt = _token_ids("prompt_tokens", prompt_tokens, vocab_size)
        if prompt.ndim == 0:
            raise ValueError(f"prompt_tokens must have shape [B, P], got {tuple(prompt.shape)}")

        def zeros(*rest: int) -> Tensor:
            return prompt.new_zeros((*prompt.shape[:-1], *rest), dtype=torch.int32)

        if window is None:
            history = cls(zeros(vocab_size), _mark(zeros(-(-vocab_size // 32)), prompt), None, None, vocab_size)
        else:
            recent = _align_right(prompt, limits.static_integer("window", window, 1)).int()
            history = cls(zeros(vocab_size), None, recent, zeros(), vocab_size)
        if output_tokens is None:
            return history
        output = _token_ids("output_tokens", output_tokens, vocab_size, prompt.device)
        if output.shape[:-1] != prompt.shape[:-1] or output.ndim != prompt.ndim:
            raise ValueError(f"output_tokens must have shape {(*prompt.shape[:-1], 'n')}, got {tuple(output.shape)}")
        return history.append_(output)

    @property
    def window(self) -> int | None:
        return None if self.recent is None else self.recent.shape[-1]

    def operands(self) -> dict[str, Tensor]:
        arrays = {"counts": self.counts, "seen": self.seen, "recent": self.recent, "num_output": self.num_output}
        return {name: array for name, array in arrays.items() if array is not None}

    def clone(self) -> History:
        seen, recent, num_output = (None if x is None else x.clone() for x in (self.seen, self.recent, self.num_output))
        return History(self.counts.clone(), seen, recent, num_output, self.vocab_size)

    def append(self, tokens: Annotated[Ids, "*B, or *B n"], *, slots: Slots | None = None) -> History:
        return self.clone().append_(tokens, slots=slots)

    def reset(self, rows: Rows, prompt_tokens: Texts, output_tokens: Texts | None = None) -> History:
        return self.clone().reset_(rows, prompt_tokens, output_tokens)

    def append_(self, tokens: Annotated[Ids, "*B, or *B n"], *, slots: Slots | None = None) -> History:
        """Adds output tokens in place. On a GPU, up to 32 tokens a row take one launch.

        >>> history = History.from_tokens([[0], [0]], None, 3)
        >>> history.append_(torch.tensor([1, 2]), slots=torch.tensor([0, 0])).counts.tolist()
        [[0, 1, 1], [0, 0, 0]]

        Args:
          tokens: `[B]` or `[B, n]`. Padding, such as -1, is skipped.
          slots: row i of `tokens` goes to entry `slots[i]`, and one outside `[0, N)` is skipped. Slots in a list must
            be distinct. In a tensor, which is not read, rows that share a slot are appended in order.

        Returns:
          This history.
        """
        device = self.counts.device
        tokens = _integers("tokens", tokens, device)
        if limits.is_host(slots) and not torch.compiler.is_compiling():
            distinct_slots(slots)
        slots = None if slots is None else _integers("slots", slots, device)
        batch = appended_batch(self.counts, tokens, slots)
        if tokens.numel() and not appending.try_launch(self.operands(), self.vocab_size, tokens, slots):
            tokens = _token_ids("tokens", tokens if tokens.ndim > len(batch) else tokens[..., None], self.vocab_size)
            if slots is None:
                self._append_by_operations(tokens)
            elif len(self.counts):
                self._append_to_slots(tokens, _token_ids("slots", slots, len(self.counts)))
        return self

    def _append_by_operations(self, tokens: Tensor) -> None:
        _add_at(self.counts, tokens, 1)
        if self.seen is not None:
            _mark(self.seen, tokens)
        if self.recent is not None and self.num_output is not None:
            window, length = self.recent.shape[-1], tokens.shape[-1]
            everything = _align_right(torch.cat([self.recent.long(), tokens], -1), window + length)
            num_output = self.num_output + (tokens >= 0).sum(-1)
            age = window + length - torch.arange(length, device=tokens.device)
            _add_at(self.counts, torch.where(age <= num_output[..., None], everything[..., :length], -1), -1)
            self.recent.copy_(everything[..., length:])
            self.num_output.copy_(num_output.clamp(max=window))

    def _append_to_slots(self, tokens: Tensor, slots: Tensor) -> None:
        """Rows that share a slot write the same values to it, or else add to it."""
        rows = slots[:, None]
        tokens = torch.where(rows >= 0, tokens, -1)
        if self.seen is not None:
            _add_in_rows(self.counts, rows, tokens, 1)
            _mark_slots(self.seen, rows, tokens)
        if self.recent is not None and self.num_output is not None:
            window, old, num_output = self.recent.shape[-1], self.recent[slots].long(), self.num_output[slots]
            moves = slide(torch, slots, tokens, num_output, window)
            _add_in_rows(self.counts, rows, moves.entering, 1)
            _add_in_rows(self.counts, rows, torch.where(moves.uncounts, old.gather(-1, moves.evicted.long()), -1), -1)
            sources = torch.arange(window, device=tokens.device) + moves.added[:, None]
            shifted = torch.where(sources < window, old.gather(-1, sources.clamp(max=window - 1)), 0)
            _put_rows(self.recent, slots, shifted)
            _add_in_rows(self.recent, rows, torch.where(moves.entering >= 0, moves.places.long(), -1), moves.entering)
            _put_rows(self.num_output, slots, (num_output + moves.added).clamp(max=window))

    def reset_(self, rows: Rows, prompt_tokens: Texts, output_tokens: Texts | None = None) -> History:
        """Gives `rows` to new requests, in place.

        >>> History.from_tokens([[0], [0]], [[1], [1]], 3).reset_([1], [[0]], [[2]]).counts.tolist()
        [[0, 1, 0], [0, 0, 1]]

        Args:
          rows: a bool `[B]`, or indices `[n]`. An index outside `[0, B)` is skipped, and of equal ones the last holds.
          prompt_tokens: `[B, P]` beside a bool, and `[n, P]` beside indices.
          output_tokens: likewise, for requests that were preempted; or None.

        Returns:
          This history.
        """
        device, batch = self.counts.device, self.counts.shape[:-1]
        rows = _tensor("rows", rows, device)
        if rows.shape != batch if rows.dtype == torch.bool else len(batch) != 1 or rows.ndim > 1:
            raise ValueError(f"rows must be a bool {tuple(batch)}, or indices into one axis; got {tuple(rows.shape)}")
        rows = rows if rows.dtype == torch.bool else _token_ids("rows", rows, batch[0])
        prompt = _token_ids("prompt_tokens", prompt_tokens, self.vocab_size, device)
        if prompt.shape[:-1] != rows.shape or prompt.ndim == 0:
            raise ValueError(f"prompt_tokens must have shape {(*rows.shape, 'P')}, got {tuple(prompt.shape)}")
        fresh = History.from_tokens(prompt, output_tokens, self.vocab_size, window=self.window).operands()
        rows = rows if rows.dtype == torch.bool else last_of_each(torch, rows.reshape(-1))
        for name, old in self.operands().items():
            if rows.dtype == torch.bool:
                old.copy_(torch.where(rows.reshape(rows.shape + (1,) * (old.ndim - rows.ndim)), fresh[name], old))
            elif rows.numel() and len(old):
                _put_rows(old, rows, fresh[name].reshape(-1, *old.shape[1:]))
        return self
