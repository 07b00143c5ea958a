"""A history's arrays, the checks of its methods, and its updates.

An update returns the arrays that it changed, by name. In PyTorch it has changed them in place. `first_id` is that of
the first column of `counts`, or None if they span the vocabulary.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Generic, TypeVar

import numpy as np

from jsampler._arrays import rows, updates
from jsampler._arrays.libraries import array_namespace, dtype_name
from jsampler._call import host, limits
from jsampler._call.description import Shape
from jsampler._call.front_end import FrontEnd
from jsampler.history.slots import last_of_each, slide

A = TypeVar("A")
Arrays = dict[str, Any]

_FEW_TOKENS = 32  # Up to this many are checked for repeats pairwise; more go through a dense row.


@dataclasses.dataclass(frozen=True, eq=False)
class Fields(Generic[A]):
    """What the histories of JAX and of PyTorch share. Each array is the operand of its name."""

    counts: A
    seen: A | None
    recent: A | None
    num_output: A | None
    vocab_size: int = dataclasses.field(metadata={"static": True})

    @property
    def window(self) -> int | None:
        return None if self.recent is None else self.recent.shape[-1]  # type: ignore[attr-defined]

    def operands(self) -> dict[str, A]:
        """The arrays that this history has, by name."""
        arrays = {"counts": self.counts, "seen": self.seen, "recent": self.recent, "num_output": self.num_output}
        return {name: array for name, array in arrays.items() if array is not None}


def checked_sizes(vocab_size: int, window: int | None) -> tuple[int, int | None]:
    vocab_size = limits.static_integer("vocab_size", vocab_size, 1)
    return vocab_size, None if window is None else limits.static_integer("window", window, 1)


def checked_texts(front: FrontEnd, prompt: Any, output: Any, batch: Shape | None = None) -> tuple[Any, Any]:
    """The prompts, and the outputs or None, which must have the leading axes `batch` if that is given."""
    prompt = front.integers("prompt_tokens", prompt)
    leading = tuple(prompt.shape[:-1])
    if prompt.ndim == 0 or (batch is not None and leading != batch):
        wanted = "[B, P]" if batch is None else (*batch, "P")
        raise ValueError(f"prompt_tokens must have shape {wanted}, got {tuple(prompt.shape)}")
    if output is None:
        return front.padded(prompt), None
    output = front.integers("output_tokens", output)
    if tuple(output.shape[:-1]) != leading or output.ndim == 0:
        raise ValueError(f"output_tokens must have shape {(*leading, 'n')}, got {tuple(output.shape)}")
    return front.padded(prompt), front.padded(output)


def distinct_slots(slots: Any) -> host.Array:
    """`slots` as an array. Those on the host are checked for repeats."""
    slots = host.integers("slots", slots)
    if isinstance(slots, np.ndarray) and len(np.unique(used := slots[slots >= 0])) < len(used):
        raise ValueError(f"append takes each slot at most once, got {slots.tolist()}")
    return slots


def appended_batch(counts: Any, tokens: Any, slots: Any) -> tuple[int, ...]:
    """Checks the shapes given to `append`, and returns the batch axes of `tokens`."""
    batch = tuple(counts.shape[:-1])
    if slots is not None:
        if len(batch) != 1 or slots.ndim != 1:
            raise ValueError(f"slots and the history must each have one axis, got {tuple(slots.shape)} and {batch}")
        batch = tuple(slots.shape)
    if tokens.shape[: len(batch)] != batch or tokens.ndim > len(batch) + 1:
        raise ValueError(f"tokens must have shape {batch} or {(*batch, 'n')}, got {tuple(tokens.shape)}")
    return batch


def check_reset_rows(counts: Any, chosen: Any) -> None:
    batch, shape = tuple(counts.shape[:-1]), tuple(chosen.shape)
    if dtype_name(chosen) == "bool":
        if shape != batch:
            raise ValueError(f"rows must have shape {batch}, got {shape}")
    elif len(batch) != 1 or len(shape) > 1:
        raise ValueError(f"rows must be a bool {batch}, or indices into one batch axis; got {shape}")


def start(prompt: Any, vocab_size: int, window: int | None) -> tuple[Any, Any, Any, Any]:
    """The arrays of a history with no output yet, as its constructor takes them."""
    prompt, batch = rows.valid_ids(prompt, vocab_size), prompt.shape[:-1]
    counts = updates.zeros((*batch, vocab_size), prompt)
    if window is None:
        seen = updates.zeros((*batch, -(-vocab_size // 32)), prompt)
        return counts, updates.overwrite(seen, rows.pack(rows.flags_at(prompt, vocab_size))), None, None
    recent = updates.overwrite(updates.zeros((*batch, window), prompt), _align_right(prompt, window))
    return counts, None, recent, updates.zeros(batch, prompt)


def append(history: Any, tokens: Any, first_id: Any = None) -> Arrays:
    xp = array_namespace(tokens)
    tokens = _valid_tokens(history, tokens)
    counts = updates.add_at(history.counts, _columns(tokens, first_id), 1)
    if history.seen is not None:
        return {"counts": counts, "seen": _mark(history.seen, tokens)}
    window, length = history.window, tokens.shape[-1]
    everything = _align_right(xp.concat([xp.astype(history.recent, tokens.dtype), tokens], axis=-1), window + length)
    num_output = history.num_output + xp.sum(tokens >= 0, axis=-1, dtype=xp.int32)
    age = window + length - rows.arange(length, tokens)
    leaving = xp.where(age <= num_output[..., None], everything[..., :length], -1)
    return {
        "counts": updates.add_at(counts, _columns(leaving, first_id), -1),
        "recent": updates.overwrite(history.recent, everything[..., length:]),
        "num_output": updates.overwrite(history.num_output, num_output.clip(max=window)),
    }


def append_to_slots(history: Any, tokens: Any, slots: Any, first_id: Any = None) -> Arrays:
    """Rows that share a slot write the same values to it, or else add to it."""
    xp = array_namespace(tokens)
    slots = rows.valid_ids(slots, len(history.counts))
    targets = slots[:, None]
    tokens = xp.where(targets >= 0, _valid_tokens(history, tokens), -1)
    if history.seen is not None:
        counts = updates.add_in_rows(history.counts, targets, _columns(tokens, first_id), 1)
        return {"counts": counts, "seen": _mark_slots(history.seen, targets, tokens)}
    window, num_output = history.window, history.num_output[slots]
    old = xp.astype(history.recent[slots], tokens.dtype)
    moves = slide(slots, tokens, num_output, window)
    leaving = xp.where(moves.uncounts, rows.take(old, moves.evicted), -1)
    counts = updates.add_in_rows(history.counts, targets, _columns(moves.entering, first_id), 1)
    sources = rows.arange(window, tokens) + moves.added[:, None]
    recent = updates.put_rows(history.recent, slots, xp.where(sources < window, rows.take(old, sources), 0))
    return {
        "counts": updates.add_in_rows(counts, targets, _columns(leaving, first_id), -1),
        "recent": updates.add_in_rows(recent, targets, xp.where(moves.entering >= 0, moves.places, -1), moves.entering),
        "num_output": updates.put_rows(history.num_output, slots, (num_output + moves.added).clip(max=window)),
    }


def reset(history: Any, chosen: Any, fresh: Any) -> Arrays:
    """Puts the rows of the history `fresh` at the `chosen` flags or indices."""
    xp, by_flags = array_namespace(chosen), dtype_name(chosen) == "bool"
    if not by_flags:
        chosen = last_of_each(rows.valid_ids(chosen, len(history.counts)).flatten())

    def replaced(old: Any, new: Any) -> Any:
        if by_flags:
            flags = chosen.reshape((*chosen.shape, *[1] * (old.ndim - chosen.ndim)))
            return updates.overwrite(old, xp.where(flags, new, old))
        return updates.put_rows(old, chosen, new.reshape(len(chosen), *old.shape[1:]))

    return {name: replaced(old, getattr(fresh, name)) for name, old in history.operands().items()}


def _valid_tokens(history: Any, tokens: Any) -> Any:
    """With a last axis, and -1 for each id outside the vocabulary."""
    return rows.valid_ids(tokens if tokens.ndim == history.counts.ndim else tokens[..., None], history.vocab_size)


def _columns(ids: Any, first_id: Any) -> Any:
    return ids if first_id is None else array_namespace(ids).where(ids >= 0, ids - first_id, -1)


def _align_right(ids: Any, size: int) -> Any:
    """The last `size` ids that are not negative, oldest first, with -1 before them."""
    return array_namespace(ids).flip(rows.latest_first(ids, size), axis=-1)


def _mark(seen: Any, tokens: Any) -> Any:
    """A scatter can add but not OR, so each token must count once, and only if its bit is not yet set."""
    xp = array_namespace(tokens)
    if tokens.shape[-1] > _FEW_TOKENS:
        return updates.overwrite(seen, seen | rows.pack(rows.flags_at(tokens, 32 * seen.shape[-1])))
    index = rows.arange(tokens.shape[-1], tokens)
    is_repeat = xp.any((tokens[..., None] == tokens[..., None, :]) & (index < index[:, None]), axis=-1)
    word, bit = rows.word_and_bit(xp.where(is_repeat, -1, tokens))
    return updates.add_at(seen, word, bit & ~rows.take(seen, word))


def _mark_slots(seen: Any, targets: Any, tokens: Any) -> Any:
    """The same for each pair of a slot and a token. Sorting finds the repeats."""
    xp = array_namespace(tokens)
    targets, tokens = rows.sorted_pairs(xp.broadcast_to(targets, tokens.shape).flatten(), tokens.flatten())
    is_repeat = (targets == xp.roll(targets, 1)) & (tokens == xp.roll(tokens, 1))
    word, bit = rows.word_and_bit(xp.where(is_repeat & (rows.arange(len(tokens), tokens) > 0), -1, tokens))
    return updates.add_in_rows(seen, targets, word, bit & ~seen[targets, word])
