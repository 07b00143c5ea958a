"""`jsampler.History` on tensors. Its updates never wait for the device, and can be compiled and captured."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from jsampler._call import host, limits
from jsampler.history import op
from jsampler.torch._front_end import InTorch
from jsampler.torch._runtime import direct
from jsampler.torch._runtime.wrappers import in_transform, plain
from jsampler.torch._types import Ids, Slots
from pallas_kernels.launches.append import MAX_TOKENS, append_kernel
from pallas_kernels.simt import driver

Rows: TypeAlias = Annotated[Ids, "bool *B, or R indices"]
Texts: TypeAlias = Annotated[Ids, "*B n, or R n"]


_INDEX_TYPES: dict[torch.dtype, np.dtype] = {torch.int32: np.dtype("i4"), torch.int64: np.dtype("i8")}

_loaded: dict[tuple[object, ...], driver.Launch] = {}


class _WithoutWaiting(InTorch):
    def integers(self, name: str, value: Any, or_bools: bool = False) -> Tensor:
        """A tensor keeps its type, which the kernel reads, and a copy from the host does not wait for the device."""
        value = plain(name, value)
        if isinstance(value, Tensor):
            return self.checked_integers(name, value, or_bools)
        if torch.compiler.is_compiling():
            return self.checked_integers(name, torch.as_tensor(value, device=self.device), or_bools)
        on_host = torch.tensor(np.asarray(host.integers(name, value, or_bools=or_bools)), device="cpu")
        return on_host.to(self.device, non_blocking=True)


@dataclasses.dataclass(frozen=True, eq=False)
class History(op.Fields[Tensor]):
    """What the penalties know of each row's prompt and output. `append_` and `reset_` update it without a copy.

    >>> jt.History.from_tokens([[0]], None, 3).append_([2]).counts.tolist()
    [[0, 0, 1]]

    Attributes:
      counts: int32 `[B, V]`, how often each token is in the output.
      seen: int32 `[B, ceil(V / 32)]`, a bit for each token in the prompt or the output. None with a window.
      recent: int32 `[B, window]`, the tokens in the window, oldest first, after -1 padding. None without one.
      num_output: int32 `[B]`, how many of `recent` are output. None without a window.
      vocab_size: V.
    """

    _package = InTorch.package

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
        """The history of some prompts, and of their outputs so far.

        >>> jt.History.from_tokens([[0, 1], [2]], [[1, 1], []], 3).counts.tolist()
        [[0, 2, 0], [0, 0, 0]]

        Args:
          prompt_tokens: `[B, P]`. Ids outside `[0, V)` are padding, and lists of unequal rows need none.
          output_tokens: `[B, n]`, or None.
          vocab_size: V.
          window: if given, only this many of the latest tokens of prompt plus output count.

        Returns:
          The history, on the prompts' device.
        """
        vocab_size, window = op.checked_sizes(vocab_size, window)
        prompt, output = op.checked_texts(_WithoutWaiting.on(None, prompt_tokens), prompt_tokens, output_tokens)
        history = cls(*op.start(prompt, vocab_size, window), vocab_size)
        return history if output is None else history.append_(output)

    def clone(self) -> History:
        """A copy that shares no tensor with this history.

        >>> history = jt.History.from_tokens([[0]], None, 2)
        >>> history.clone().append_([1]).counts.tolist(), history.counts.tolist()
        ([[0, 1]], [[0, 0]])

        Returns:
          The copy.
        """
        seen, recent, num_output = (None if x is None else x.clone() for x in (self.seen, self.recent, self.num_output))
        return History(self.counts.clone(), seen, recent, num_output, self.vocab_size)

    def append(self, tokens: Annotated[Ids, "*B, or *B n"], *, slots: Slots | None = None) -> History:
        """`append_`, on a copy.

        >>> jt.History.from_tokens([[0]], None, 2).append([1]).counts.tolist()
        [[0, 1]]

        Args:
          tokens, slots: as in `append_`.

        Returns:
          The new history.
        """
        return self.clone().append_(tokens, slots=slots)

    def reset(self, rows: Rows, prompt_tokens: Texts, output_tokens: Texts | None = None) -> History:
        """`reset_`, on a copy.

        >>> jt.History.from_tokens([[0]], [[1]], 2).reset([0], [[0]]).counts.tolist()
        [[0, 0]]

        Args:
          rows, prompt_tokens, output_tokens: as in `reset_`.

        Returns:
          The new history.
        """
        return self.clone().reset_(rows, prompt_tokens, output_tokens)

    def append_(self, tokens: Annotated[Ids, "*B, or *B n"], *, slots: Slots | None = None) -> History:
        """Adds output tokens in place. On a GPU, up to 32 tokens a row take one launch.

        >>> history = jt.History.from_tokens([[0], [0]], None, 3)
        >>> history.append_(torch.tensor([1, 2]), slots=torch.tensor([0, 0])).counts.tolist()
        [[0, 1, 1], [0, 0, 0]]

        Args:
          tokens: `[B]` or `[B, n]`. Padding, such as -1, is skipped.
          slots: row i of `tokens` goes to entry `slots[i]`, and one outside `[0, N)` is skipped. Slots in a list must
            be distinct. In a tensor, which is not read, rows that share a slot are appended in order.

        Returns:
          This history.
        """
        front = _WithoutWaiting(self.counts.device)
        tokens = front.integers("tokens", tokens)
        if limits.is_host(slots) and not torch.compiler.is_compiling():
            op.distinct_slots(slots)
        slots = None if slots is None else front.integers("slots", slots)
        op.appended_batch(self.counts, tokens, slots)
        if tokens.numel() and not _try_launch(self.operands(), self.vocab_size, tokens, slots):
            if slots is None:
                op.append(self, tokens)
            elif len(self.counts):
                op.append_to_slots(self, tokens, slots)
        return self

    def reset_(self, rows: Rows, prompt_tokens: Texts, output_tokens: Texts | None = None) -> History:
        """Gives `rows` to new requests, in place.

        >>> jt.History.from_tokens([[0], [0]], [[1], [1]], 3).reset_([1], [[0]], [[2]]).counts.tolist()
        [[0, 1, 0], [0, 0, 1]]

        Args:
          rows: a bool `[B]`, or indices `[n]`. An index outside `[0, B)` is skipped, and of equal ones the last holds.
          prompt_tokens: `[B, P]` beside a bool, and `[n, P]` beside indices.
          output_tokens: likewise, for requests that were preempted; or None.

        Returns:
          This history.
        """
        front = _WithoutWaiting(self.counts.device)
        rows = front.integers("rows", rows, or_bools=True)
        op.check_reset_rows(self.counts, rows)
        prompt, output = op.checked_texts(front, prompt_tokens, output_tokens, tuple(rows.shape))
        op.reset(self, rows, History.from_tokens(prompt, output, self.vocab_size, window=self.window))
        return self


def _is_laid_out(state: Mapping[str, Tensor], vocab: int) -> bool:
    """As `History.from_tokens` lays it out. The kernel trusts that, and a caller may have built it otherwise."""
    batch = state["counts"].shape[:-1]
    if "seen" in state:
        shapes = [(*batch, vocab), (*batch, -(-vocab // 32))]
    else:
        shapes = [(*batch, vocab), (*batch, *state["recent"].shape[-1:]), batch]
    return [x.shape for x in state.values()] == shapes and all(x.dtype is torch.int32 for x in state.values())


def _try_launch(state: Mapping[str, Tensor], vocab: int, tokens: Tensor, slots: Tensor | None) -> bool:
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
        [(_, launch)] = direct.load([append_kernel(*key)], card, device)
        _loaded[device, *key] = launch
    count = () if slots is None else (tasks,)
    direct.launch_on(device, launch, tasks, (tokens.numel() // tasks, rows, *map(Tensor.data_ptr, arrays), *count))
    torch.autograd.graph.increment_version(state.values())  # So that a backward pass that saved them notices.
    return True
