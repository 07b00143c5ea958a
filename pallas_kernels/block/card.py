"""What the planner knows of a GPU."""

from __future__ import annotations

import dataclasses
import os

import jax

from pallas_kernels.block import clusters

OLDEST_CAPABILITY = (8, 0)
REGISTERS = 65536  # Of a multiprocessor, on every card since Ampere.
_KIB = 1024


@dataclasses.dataclass(frozen=True)
class Card:
    """A card changes how a row is spread over blocks, and never a bit of a result.

    Attributes:
      capability: the CUDA compute capability, as (major, minor).
      multiprocessors: how many it has.
      shared_bytes: the most shared memory that one block may ask for.
      cluster_limit: the most blocks that the driver allows in a cluster.
    """

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    cluster_limit: int = 1

    @staticmethod
    def of_device(device: int, capability: tuple[int, int], multiprocessors: int, shared_bytes: int) -> Card:
        """The CUDA device of that number."""
        limit = clusters.largest(device, shared_bytes) if capability >= (9, 0) else 1
        return Card(capability, multiprocessors, shared_bytes, limit)

    @property
    def largest_cluster(self) -> int:
        """How many blocks can reach each other's shared memory. The plans are for 16, for 8, or for no clusters."""
        return next(size for size in (16, 8, 1) if size <= max(self.cluster_limit, 1))

    @property
    def bulk_prefetch(self) -> bool:
        """Whether one instruction can start moving a range of memory into L2."""
        return self.capability >= (9, 0)

    def fits(self, shared_bytes: int, blocks: int = 1) -> bool:
        """Whether `blocks` blocks of that size share a multiprocessor.

        The driver keeps 1 KiB for each block, and the first is already left out of `self.shared_bytes`. Mosaic may
        take as much again.
        """
        return blocks * (shared_bytes + _KIB) <= self.shared_bytes


# Cards that a test or a benchmark can name. "small" has the fewest features and the least memory of any.
CARDS = {
    "small": Card((8, 0), 72, 99 * _KIB),
    "a100": Card((8, 0), 108, 163 * _KIB),
    "rtx4090": Card((8, 9), 128, 99 * _KIB),
    "h100": Card((9, 0), 132, 227 * _KIB, 16),
    "b200": Card((10, 0), 148, 227 * _KIB, 16),
    "rtx5090": Card((12, 0), 170, 99 * _KIB, 8),
}


def _from_environment() -> Card | None:
    name = os.environ.get("JSAMPLER_CARD")
    if name and name not in CARDS:
        raise ValueError(f"JSAMPLER_CARD must be one of {', '.join(CARDS)}; got {name!r}")
    return CARDS[name] if name else None


# `with named_card(card):` plans for `card` in place of the real one. It is part of the key of JAX's caches.
named_card = jax.make_user_context(_from_environment())


def card_to_plan_for(real: Card) -> Card:
    """The named card if there is one, which `real` must be able to stand in for."""
    named = named_card.value
    if named is None:
        return real
    has_clusters = named.largest_cluster <= real.largest_cluster
    if named.capability > real.capability or named.shared_bytes > real.shared_bytes or not has_clusters:
        raise ValueError(f"this GPU, a {real}, cannot run the kernels of the named {named}")
    return named
