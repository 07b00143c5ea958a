"""What the penalties know of each row's prompt and output."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jsampler._call import host
from jsampler._call.types import AxisName, Flags, Ids, Integers
from jsampler._jax import buckets
from jsampler._jax.front_end import IN_JAX
from jsampler.history import op


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class History(op.Fields[jax.Array]):
    """A pytree of fixed size, so it can be carried through `lax.scan` and a step costs the same at any length.

    >>> jsampler.History.from_tokens([[0]], None, 3).append([2]).counts.tolist()
    [[0, 0, 1]]

    Attributes:
      counts: int32 `[B, V]`, how often each token is in the output.
      seen: int32 `[B, ceil(V / 32)]`, a bit for each token in the prompt or the output. None with a window.
      recent: int32 `[B, window]`, the tokens in the window, oldest first, after -1 padding. None without one.
      num_output: int32 `[B]`, how many of `recent` are output. None without a window.
      vocab_size: V.
    """

    _package = IN_JAX.package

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

        >>> jsampler.History.from_tokens([[0, 1], [2]], [[1, 1], []], 3).counts.tolist()
        [[0, 2, 0], [0, 0, 0]]

        Args:
          prompt_tokens: `[B, P]`. Ids outside `[0, V)` are padding, and lists of unequal rows need none.
          output_tokens: `[B, n]`, or None.
          vocab_size: V.
          window: if given, only this many of the latest tokens of prompt plus output count.

        Returns:
          The history.
        """
        vocab_size, window = op.checked_sizes(vocab_size, window)
        prompt, output = op.checked_texts(IN_JAX, prompt_tokens, output_tokens)

        def build(prompt: host.Array, output: host.Array | None) -> History:
            counts, seen, recent, num_output = _start(prompt, vocab_size, window)
            history = cls(counts, seen, recent, num_output, vocab_size)
            return history if output is None else history.append(output)

        return buckets.by_rows(build, prompt.shape[:-1], prompt, output)

    def _first_id(self, vocab_axis_name: AxisName) -> Any:
        """Of the first column of `counts`, or None if they span the vocabulary."""
        if (width := self.counts.shape[-1]) == self.vocab_size:
            return None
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

        >>> jsampler.History.from_tokens([[0], [0]], None, 3).append([[2, 2]], slots=[1]).counts.tolist()
        [[0, 0, 0], [0, 0, 2]]

        Args:
          tokens: the new output of each row.
          slots: row i of `tokens` goes to entry `slots[i]`, and one outside `[0, N)` is skipped. Slots on the host
            must be distinct. On a device, where they are not read, rows that share a slot are appended in order.
          vocab_axis_name: for use inside a `shard_map` that splits `counts` over the vocabulary.

        Returns:
          The new history.
        """
        tokens, slots = host.integers("tokens", tokens), None if slots is None else op.distinct_slots(slots)
        batch, first_id = op.appended_batch(self.counts, tokens, slots), self._first_id(vocab_axis_name)
        if tokens.ndim > len(batch) and tokens.shape[-1] == 0:
            return self
        tokens, count = buckets.ids(tokens) if tokens.ndim > len(batch) else tokens, None
        if slots is None:
            return _keeping_sharding(_append, self, tokens, first_id)
        if buckets.can_pad(slots, tokens):
            count, slots, tokens = np.int32(len(slots)), buckets.padded_rows(slots), buckets.padded_rows(tokens)
        return _keeping_sharding(_append_to_slots, self, tokens, slots, count, first_id)

    def reset(
        self,
        rows: Annotated[Flags | Integers, "bool *B, or R indices"],
        prompt_tokens: Annotated[Ids, "*B n, or R n"],
        output_tokens: Annotated[Ids, "*B n, or R n"] | None = None,
        *,
        vocab_axis_name: AxisName = None,
    ) -> History:
        """A history in which `rows` hold new prompts and, for requests that were preempted, their output so far.

        >>> jsampler.History.from_tokens([[0], [0]], [[1], [1]], 3).reset([1], [[0]], [[2]]).counts.tolist()
        [[0, 1, 0], [0, 0, 1]]

        Args:
          rows: a bool `[B]`, or indices `[n]`. An index outside `[0, B)` is skipped, and of equal ones the last holds.
          prompt_tokens: `[B, P]` beside a bool, and `[n, P]` beside indices.
          output_tokens: likewise, or None.
          vocab_axis_name: as in `append`. Only outputs need it.

        Returns:
          The new history.
        """
        rows = host.integers("rows", rows, or_bools=True)
        op.check_reset_rows(self.counts, rows)
        prompt, output = op.checked_texts(IN_JAX, prompt_tokens, output_tokens, rows.shape)
        first_id = None if output is None else self._first_id(vocab_axis_name)
        count = None
        if rows.dtype != bool and rows.ndim and buckets.can_pad(rows, prompt, output):
            count = np.int32(len(rows))
            rows, prompt, output = jax.tree.map(buckets.padded_rows, (rows, prompt, output))
        return _keeping_sharding(_reset, self, rows, count, prompt, output, first_id)


def _keeping_sharding(update: Any, history: History, *args: Any) -> History:
    """On a mesh with explicit axes, scatters need to be told the sharding of their result: it stays as it is."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, history)
    if jax.sharding.AxisType.Explicit not in (mesh := shardings.counts.mesh).axis_types:
        return update(history, *args)
    shardings = jax.tree.map(lambda s: jax.NamedSharding(mesh, s.spec), shardings)
    return jax.jit(jax.sharding.auto_axes(update, out_sharding=shardings))(history, *args)


def _first(count: jax.Array | None, indices: jax.Array) -> jax.Array:
    """Indices after the first `count` are padding, and become -1."""
    return indices if count is None else jnp.where(jnp.arange(len(indices)) < count, host.narrowed(indices), -1)


_start = jax.jit(host.standard_promotion()(op.start), static_argnums=(1, 2))


@jax.jit
@host.standard_promotion()
def _append(history: History, tokens: jax.Array, first_id: Any) -> History:
    return dataclasses.replace(history, **op.append(history, tokens, first_id))


@jax.jit
@host.standard_promotion()
def _append_to_slots(history: History, tokens: jax.Array, slots: jax.Array, count: Any, first_id: Any) -> History:
    return dataclasses.replace(history, **op.append_to_slots(history, tokens, _first(count, slots), first_id))


@jax.jit
@host.standard_promotion()
def _reset(history: History, rows: jax.Array, count: Any, prompt: jax.Array, output: Any, first_id: Any) -> History:
    counts, seen, recent, num_output = _start(prompt, history.vocab_size, history.window)
    fresh = History(counts[..., : history.counts.shape[-1]], seen, recent, num_output, history.vocab_size)
    if output is not None and output.shape[-1]:
        fresh = _append(fresh, output, first_id)
    return dataclasses.replace(history, **op.reset(history, _first(count, rows), fresh))
