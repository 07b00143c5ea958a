"""The drafts that lead to each row: those before it in a chain, or its ancestors in a tree."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla.groups import take
from pallas_kernels.spec.operands import Operands

_DRAFTS_AT_ONCE = 64


class Tree:
    """Arrays `[B, N]`. A node that is not `attached` to an earlier one hangs from the root here."""

    def __init__(self, parents: jax.Array) -> None:
        self.nodes = jax.lax.broadcasted_iota(jnp.int32, parents.shape, 1)
        self.attached = (parents >= 0) & (parents < self.nodes)
        self.parents = jnp.where(self.attached, parents, 0).astype(jnp.int32)
        self._jumps = [self.parents]  # The ancestors 1, 2, 4, ... steps up.
        while 2 ** len(self._jumps) < parents.shape[1]:
            self._jumps.append(take(self._jumps[-1], self._jumps[-1]))
        self.depths = self.sum_along_paths(jnp.ones_like(self.parents))

    def sum_along_paths(self, x: jax.Array) -> jax.Array:
        """Over each node and its ancestors, less the root."""
        x = jnp.where(self.nodes > 0, x, 0)
        for jump in self._jumps:
            x = x + take(x, jump)
        return x

    def ancestors(self, steps: jax.Array) -> jax.Array:
        """`[B, N, n]`: the nodes that are `steps` `[n]` above each node. Entries past its depth mean nothing."""
        nodes = jnp.broadcast_to(self.nodes[..., None], (*self.nodes.shape, len(steps)))
        for bit, jump in enumerate(self._jumps):
            nodes = jnp.where((steps >> bit & 1 == 1)[None, None], take(jump[:, None], nodes), nodes)
        return nodes


def path_lengths(operands: Operands[jax.Array]) -> jax.Array:
    """`[B, T]`."""
    if operands.parents is None:
        return jnp.arange(operands.shape[1], dtype=jnp.int32)[None]
    return Tree(operands.parents).depths


def latest_drafts(operands: Operands[jax.Array], count: int, skipped: jax.Array | int = 0) -> jax.Array:
    """`[B, T, count]`: the drafts on each row's path, from the latest backwards, and then -1. There must be drafts."""
    steps = jnp.arange(count, dtype=jnp.int32) + skipped
    places = path_lengths(operands)[..., None] - 1 - steps[None, None]
    if operands.parents is not None:
        tokens = take(operands.node_tokens[:, None], Tree(operands.parents).ancestors(steps))
    else:
        assert operands.draft_tokens is not None
        tokens = take(operands.draft_tokens[:, None], jnp.maximum(places, 0))
    return jnp.where(places >= 0, tokens, -1)


def with_drafts_counted(operands: Operands[jax.Array], counts: jax.Array) -> jax.Array:
    """`counts` `[B, T, V]`, plus the drafts on each row's path. Long paths go in parts, or they would take T x T."""
    longest = operands.shape[1] - 1
    at_once = min(longest, _DRAFTS_AT_ONCE)

    def add_part(part: jax.Array | int, counts: jax.Array) -> jax.Array:
        return bits.scatter_add(counts, latest_drafts(operands, at_once, part * at_once), 1)

    counts = add_part(0, counts)
    if longest == at_once:
        return counts
    parts = (path_lengths(operands).max() + (at_once - 1)) // at_once
    return jax.lax.fori_loop(jnp.int32(1), parts, add_part, counts)


def is_stop(operands: Operands[jax.Array], tokens: jax.Array) -> jax.Array:
    """For tokens `[B, T]`."""
    if operands.stop_ids is None:
        return jnp.zeros(tokens.shape, bool)
    return (tokens[..., None] == operands.stop_ids[:, None]).any(-1) & (tokens >= 0)
