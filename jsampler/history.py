"""What the penalties know of each row's prompt and output."""

from __future__ import annotations

import dataclasses
import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._core import bits, buckets, host, limits
from jsampler._core.types import AxisName, Flags, Ids, Integers
from jsampler._ops.slots import last_of_each, slide

_FEW_TOKENS = 32  # Up to this many are checked for repeats pairwise; more go through a dense row.
_SKIP_PADDING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """A pytree of fixed size, so it can be carried through `lax.scan` and a step costs the same at any length.

    Attributes:
      counts: int32 `[B, V]`, how often each token is in the output.
      seen: int32 `[B, ceil(V / 32)]`, a bit for each token in the prompt or the output. None with a window.
      recent: int32 `[B, window]`, the tokens in the window, oldest first, after -1 padding. None without one.
      num_output: int32 `[B]`, how many of `recent` are output. None without a window.
    """

    counts: jax.Array
    seen: jax.Array | None
    recent: jax.Array | None
    num_output: jax.Array | None
    vocab_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_tokens(
        cls,
        prompt_tokens: Annotated[Ids, "*B n"],
        output_tokens: Annotated[Ids, "*B n"] | None,
        vocab_size: int,
        *,
        window: int | None = None,
    ) -> History:
        """The history of prompts `[B, P]` and outputs `[B, n]` (or None). Ids outside `[0, V)` are padding.

        Lists of unequal rows need no padding. With `window`, only the last `window` tokens of prompt plus output
        count.
        """
        vocab_size = limits.static_integer("vocab_size", vocab_size, 1)
        window = None if window is None else limits.static_integer("window", window, 1)
        prompt = host.integers("prompt_tokens", prompt_tokens)
        if prompt.ndim == 0:
            raise ValueError(f"prompt_tokens must have shape [B, P], got {prompt.shape}")
        output = None if output_tokens is None else host.integers("output_tokens", output_tokens)
        if output is not None and (output.shape[:-1] != prompt.shape[:-1] or output.ndim != prompt.ndim):
            raise ValueError(f"output_tokens must have shape {(*prompt.shape[:-1], 'n')}, got {output.shape}")

        def build(prompt: host.Array, output: host.Array | None) -> dict[str, jax.Array]:
            history = _start(prompt, vocab_size, window)
            return (history if output is None else history.append(output)).operands()

        output = None if output is None else buckets.ids(output)
        arrays = buckets.by_rows(build, prompt.shape[:-1], buckets.ids(prompt), output)
        return cls(arrays["counts"], arrays.get("seen"), arrays.get("recent"), arrays.get("num_output"), vocab_size)

    @property
    def window(self) -> int | None:
        return None if self.recent is None else self.recent.shape[-1]

    def operands(self) -> dict[str, jax.Array]:
        arrays = {"counts": self.counts, "seen": self.seen, "recent": self.recent, "num_output": self.num_output}
        return {name: array for name, array in arrays.items() if array is not None}

    def _first_id(self, vocab_axis_name: AxisName) -> Any:
        """Of the first column of `counts`."""
        if (width := self.counts.shape[-1]) == self.vocab_size:
            return 0
        if vocab_axis_name is None:
            raise ValueError(f"this history holds {width} of {self.vocab_size} tokens, so pass vocab_axis_name")
        return jax.lax.axis_index(vocab_axis_name) * width

    def append(
        self,
        tokens: Annotated[Ids, "*B, or *B n"],
        *,
        slots: Annotated[Integers, "B"] | None = None,
        vocab_axis_name: AxisName = None,
    ) -> History:
        """A history with `tokens` (`[B]` or `[B, n]`) added to the output. Padding, such as -1, is skipped.

        >>> History.from_tokens([[0], [0]], None, 3).append([[2, 2]], slots=[1]).counts.tolist()
        [[0, 0, 0], [0, 0, 2]]

        Args:
          tokens: the new output of each row.
          slots: row i of `tokens` goes to entry `slots[i]`, and one outside `[0, N)` is skipped. Slots on the host
            must be distinct. On a device, where they are not read, rows that share a slot are appended in order.
          vocab_axis_name: for use inside a `shard_map` that splits `counts` over the vocabulary.

        Returns:
          The new history.
        """
        tokens, slots = host.integers("tokens", tokens), None if slots is None else distinct_slots(slots)
        batch, first_id = appended_batch(self.counts, tokens, slots), self._first_id(vocab_axis_name)
        if tokens.ndim > len(batch) and tokens.shape[-1] == 0:
            return self
        tokens, count = buckets.ids(tokens) if tokens.ndim > len(batch) else tokens, None
        if slots is None:
            return _keeping_sharding(_append, self, tokens, first_id)
        if buckets.can_pad(slots, tokens):
            count, slots, tokens = np.int32(len(slots)), buckets.padded_rows(slots), buckets.padded_rows(tokens)
        return _keeping_sharding(_append_to_slots, self, tokens, first_id, slots, count)

    def reset(
        self,
        rows: Annotated[Flags | Integers, "bool *B, or R indices"],
        prompt_tokens: Annotated[Ids, "*B n, or R n"],
        output_tokens: Annotated[Ids, "*B n, or R n"] | None = None,
        *,
        vocab_axis_name: AxisName = None,
    ) -> History:
        """A history in which `rows` hold new prompts and, for requests that were preempted, their output so far.

        >>> History.from_tokens([[0], [0]], [[1], [1]], 3).reset([1], [[0]], [[2]]).counts.tolist()
        [[0, 1, 0], [0, 0, 1]]

        Args:
          rows: a bool `[B]`, or indices `[n]`. An index outside `[0, B)` is skipped, and of equal ones the last holds.
          prompt_tokens: `[B, P]` beside a bool, and `[n, P]` beside indices.
          output_tokens: likewise, or None.
          vocab_axis_name: as in `append`. Only outputs need it.

        Returns:
          The new history.
        """
        rows, batch = host.integers("rows", rows, or_bools=True), self.counts.shape[:-1]
        if rows.dtype != bool:
            if len(batch) != 1 or rows.ndim > 1:
                raise ValueError(f"rows must be a bool {batch}, or indices into one batch axis; got {rows.shape}")
        elif rows.shape != batch:
            raise ValueError(f"rows must have shape {batch}, got {rows.shape}")

        def text(name: str, value: Any, shape: tuple[int, ...] = rows.shape) -> host.Array:
            ids = host.integers(name, value)
            if ids.shape[:-1] != shape or ids.ndim == 0:
                raise ValueError(f"{name} must have shape {(*shape, 'P')}, got {ids.shape}")
            return buckets.ids(ids)

        texts, first_id, count = [text("prompt_tokens", prompt_tokens)], 0, None
        if output_tokens is not None:
            texts, first_id = [*texts, text("output_tokens", output_tokens)], self._first_id(vocab_axis_name)
        if rows.dtype != bool and rows.ndim and buckets.can_pad(rows, *texts):
            count, rows, texts = np.int32(len(rows)), buckets.padded_rows(rows), [*map(buckets.padded_rows, texts)]
        return _keeping_sharding(_reset, self, rows, count, first_id, *texts)


def distinct_slots(slots: Any) -> host.Array:
    """`slots` as an array. Those on the host are checked for repeats."""
    slots = host.integers("slots", slots)
    if isinstance(slots, np.ndarray) and len(np.unique(used := slots[slots >= 0])) < len(used):
        raise ValueError(f"append takes each slot at most once, got {slots.tolist()}")
    return slots


def appended_batch(counts: Any, tokens: Any, slots: Any) -> tuple[int, ...]:
    """Checks the shapes given to `append`, in either front end, and returns the batch axes of `tokens`."""
    batch = tuple(counts.shape[:-1])
    if slots is not None:
        if len(batch) != 1 or slots.ndim != 1:
            raise ValueError(f"slots and the history must each have one axis, got {tuple(slots.shape)} and {batch}")
        batch = tuple(slots.shape)
    if tokens.shape[: len(batch)] != batch or tokens.ndim > len(batch) + 1:
        raise ValueError(f"tokens must have shape {batch} or {(*batch, 'n')}, got {tuple(tokens.shape)}")
    return batch


def _keeping_sharding(update: Any, history: History, *args: Any) -> History:
    """On a mesh with explicit axes, scatters need to be told the sharding of their result: it stays as it is."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, history)
    if jax.sharding.AxisType.Explicit not in (mesh := shardings.counts.mesh).axis_types:
        return update(history, *args)
    shardings = jax.tree.map(lambda s: jax.NamedSharding(mesh, s.spec), shardings)
    return jax.jit(jax.sharding.auto_axes(update, out_sharding=shardings))(history, *args)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _start(prompt: jax.Array, vocab_size: int, window: int | None) -> History:
    prompt, counts = bits.valid_ids(prompt, vocab_size), jnp.zeros((*prompt.shape[:-1], vocab_size), jnp.int32)
    if window is None:
        return History(counts, bits.pack(bits.flags_at(prompt, vocab_size)), None, None, vocab_size)
    return History(counts, None, bits.align_right(prompt, window), jnp.zeros(prompt.shape[:-1], jnp.int32), vocab_size)


def _valid_rows(history: History, rows: jax.Array, count: jax.Array | None) -> jax.Array:
    """Indices after the first `count` are padding, and become -1 like those outside the history."""
    rows = bits.valid_ids(rows, history.counts.shape[0])
    return rows if count is None else jnp.where(jnp.arange(len(rows), dtype=jnp.int32) < count, rows, -1)


def _valid_tokens(history: History, tokens: jax.Array) -> jax.Array:
    """With a last axis, and -1 for each id outside the vocabulary."""
    return bits.valid_ids(tokens if tokens.ndim == history.counts.ndim else tokens[..., None], history.vocab_size)


def _columns(ids: jax.Array, first_id: Any) -> jax.Array:
    return jnp.where(ids >= 0, ids - first_id, -1)


@jax.jit
def _append(history: History, tokens: jax.Array, first_id: Any) -> History:
    tokens = _valid_tokens(history, tokens)
    counts = bits.scatter_add(history.counts, _columns(tokens, first_id), 1)
    if history.seen is not None:
        return dataclasses.replace(history, counts=counts, seen=_mark(history.seen, tokens))
    assert history.recent is not None and history.num_output is not None
    window, length = history.recent.shape[-1], tokens.shape[-1]
    everything = bits.align_right(jnp.concatenate([history.recent, tokens], -1), window + length)
    num_output = history.num_output + jnp.sum(tokens >= 0, -1, dtype=jnp.int32)
    age = window + length - jax.lax.broadcasted_iota(jnp.int32, tokens.shape, tokens.ndim - 1)
    leaving = jnp.where(age <= num_output[..., None], everything[..., :length], -1)
    counts = bits.scatter_add(counts, _columns(leaving, first_id), -1)
    return History(counts, None, everything[..., length:], jnp.minimum(num_output, window), history.vocab_size)


@jax.jit
def _append_to_slots(
    history: History, tokens: jax.Array, first_id: Any, slots: jax.Array, num_slots: jax.Array | None
) -> History:
    """Rows that share a slot write the same values to it, or else different elements."""
    slots = _valid_rows(history, slots, num_slots)
    rows = slots[:, None]
    tokens = jnp.where(rows >= 0, _valid_tokens(history, tokens), -1)
    if history.seen is not None:
        counts = history.counts.at[rows, _columns(tokens, first_id)].add(1, **_SKIP_PADDING)
        return dataclasses.replace(history, counts=counts, seen=_mark_slots(history.seen, rows, tokens))
    assert history.recent is not None and history.num_output is not None
    window, old, num_output = history.recent.shape[-1], history.recent[slots], history.num_output[slots]
    moves = slide(jnp, slots, tokens, num_output, window)
    leaving = jnp.where(moves.uncounts, jnp.take_along_axis(old, moves.evicted, -1), -1)
    counts = history.counts.at[rows, _columns(moves.entering, first_id)].add(1, **_SKIP_PADDING)
    counts = counts.at[rows, _columns(leaving, first_id)].add(-1, **_SKIP_PADDING)
    sources = jnp.arange(window, dtype=jnp.int32)[None] + moves.added[:, None]
    recent = history.recent.at[slots].set(jnp.take_along_axis(old, sources, -1, mode="clip"), **_SKIP_PADDING)
    recent = recent.at[rows, jnp.where(moves.entering >= 0, moves.places, -1)].set(moves.entering, **_SKIP_PADDING)
    num_output = history.num_output.at[slots].set(jnp.minimum(num_output + moves.added, window), **_SKIP_PADDING)
    return History(counts, None, recent, num_output, history.vocab_size)


def _mark_slots(seen: jax.Array, rows: jax.Array, tokens: jax.Array) -> jax.Array:
    """A scatter can add but not OR, so each pair of a slot and a token must count once. Sorting finds the repeats."""
    rows, tokens = jax.lax.sort((jnp.broadcast_to(rows, tokens.shape).ravel(), tokens.ravel()), num_keys=2)
    is_repeat = (rows == jnp.roll(rows, 1)) & (tokens == jnp.roll(tokens, 1))
    word, bit = tokens >> 5, jnp.where(is_repeat.at[:1].set(False), 0, 1 << (tokens & 31))
    return seen.at[rows, word].add(bit & ~seen[rows, word], **_SKIP_PADDING)


def _mark(seen: jax.Array, tokens: jax.Array) -> jax.Array:
    length = tokens.shape[-1]
    if length > _FEW_TOKENS:
        return seen | bits.pack(bits.flags_at(tokens, 32 * seen.shape[-1]))
    word, bit = tokens >> 5, 1 << (tokens & 31)
    earlier = jnp.broadcast_to(jnp.tri(length, k=-1, dtype=bool), (*tokens.shape, length))
    repeated = jnp.any((tokens[..., None] == tokens[..., None, :]) & earlier, -1)
    return bits.scatter_add(seen, word, jnp.where(repeated, 0, bit & ~jnp.take_along_axis(seen, word, -1)))


@jax.jit
def _reset(
    history: History, rows: jax.Array, count: jax.Array | None, first_id: Any, prompt: jax.Array,
    output: jax.Array | None = None,
) -> History:  # fmt: skip
    if rows.dtype != bool:
        rows = _valid_rows(history, rows, count)
        rows = last_of_each(jnp, rows) if rows.ndim else rows
    fresh = _start(prompt, history.vocab_size, history.window)
    fresh = dataclasses.replace(fresh, counts=fresh.counts[..., : history.counts.shape[-1]])
    if output is not None and output.shape[-1]:
        fresh = _append(fresh, output, first_id)

    def replace(old: jax.Array, new: jax.Array) -> jax.Array:
        if rows.dtype == bool:
            return jnp.where(rows.reshape(rows.shape + (1,) * (old.ndim - rows.ndim)), new, old)
        return old.at[rows].set(new, **_SKIP_PADDING)

    return jax.tree.map(replace, history, fresh)
