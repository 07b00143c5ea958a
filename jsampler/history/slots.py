"""Updates of a history in which several rows name one slot. They take effect in the order of the rows.

`slots` is `[B]` and `tokens` is `[B, n]`, both with -1 for padding.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jsampler._arrays.libraries import array_namespace


class Slide(NamedTuple):
    """How new tokens move the windows of their slots. Each array is `[B, n]`, except `added`.

    Attributes:
      added: `[B]`, how many tokens the row's slot gets from all the rows.
      entering: the tokens that end up in the window, and -1 for the others.
      places: where in the new window each of `entering` goes.
      evicted: for each token, the place in the old window of the token that it pushes out.
      uncounts: whether that token was output, so that its count falls.
    """

    added: Any
    entering: Any
    places: Any
    evicted: Any
    uncounts: Any


def slide(slots: Any, tokens: Any, num_output: Any, window: int) -> Slide:
    """`num_output` `[B]` is that of each row's slot, and `tokens` are all -1 in a padding row."""
    xp, dtype = array_namespace(tokens), tokens.dtype
    is_real = tokens >= 0
    lengths = xp.sum(is_real, axis=-1, dtype=dtype)
    from_rows = xp.where(slots[:, None] == slots[None, :], lengths[None, :], 0)
    added = xp.sum(from_rows, axis=-1, dtype=dtype)
    from_earlier_rows = xp.sum(xp.tril(from_rows, k=-1), axis=-1, dtype=dtype)
    rank = from_earlier_rows[:, None] + is_real.cumsum(axis=-1, dtype=dtype) - 1  # Among the slot's new tokens.
    places = window - added[:, None] + rank
    return Slide(
        added=added,
        entering=xp.where(is_real & (places >= 0), tokens, -1),
        places=places,
        evicted=rank.clip(0, window - 1),
        uncounts=is_real & (rank < window) & (rank >= window - num_output[:, None]),
    )


def last_of_each(slots: Any) -> Any:
    """`slots`, with -1 in each row whose slot a later row names too."""
    xp = array_namespace(slots)
    is_replaced = xp.any(xp.triu(slots[:, None] == slots[None, :], k=1), axis=-1)
    return xp.where(is_replaced, -1, slots)
