"""Updates of a history in which several rows name one slot. They take effect in the order of the rows.

`xp` is `jax.numpy` or `torch`. `slots` is `[B]` and `tokens` is `[B, n]`, both with -1 for padding.
"""

from __future__ import annotations

from typing import Any, NamedTuple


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


def slide(xp: Any, slots: Any, tokens: Any, num_output: Any, window: int) -> Slide:
    """`num_output` `[B]` is that of each row's slot, and `tokens` are all -1 in a padding row."""
    is_real = tokens >= 0
    lengths = xp.sum(is_real, -1, dtype=xp.int32)
    from_rows = xp.where(slots[:, None] == slots[None, :], lengths[None, :], 0)
    added = xp.sum(from_rows, -1, dtype=xp.int32)
    from_earlier_rows = xp.sum(xp.tril(from_rows, -1), -1, dtype=xp.int32)
    rank = from_earlier_rows[:, None] + xp.cumsum(is_real, -1, dtype=xp.int32) - 1  # Among the slot's new tokens.
    places = window - added[:, None] + rank
    return Slide(
        added=added,
        entering=xp.where(is_real & (places >= 0), tokens, -1),
        places=places,
        evicted=xp.clip(rank, 0, window - 1),
        uncounts=is_real & (rank < window) & (rank >= window - num_output[:, None]),
    )


def last_of_each(xp: Any, slots: Any) -> Any:
    """`slots`, with -1 in each row whose slot a later row names too."""
    is_replaced = xp.any(xp.triu(slots[:, None] == slots[None, :], 1), -1)
    return xp.where(is_replaced, -1, slots)
