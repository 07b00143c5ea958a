"""How a row is spread over a cluster of blocks, and the shared memory that takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from pallas_kernels.noise import GROUP
from pallas_kernels.simt.language import F32, I32, U32, U64

MAX_VOCAB = 2**21
RUN = 4  # Consecutive tokens that one thread loads at once.
HEAD = 128  # The largest k that is settled by sorting candidates.
CANDIDATES = 256  # The most candidates that are sorted.
BINS = 1024  # Of the histogram that settles any other k or p.
EXCHANGE_PAIRS = 4  # The most pairs of 32-bit words in one team reduction.

SHARED_BYTES = 226 * 1024  # Hopper's limit for a block, less Mosaic's own.

_MULTIPROCESSORS = 132
_CLUSTERED = 112  # Multiprocessors that clusters can count on filling, since none can span two processor groups.
_SMALL_BATCH = 2**21  # Tokens.
_BLOCK_TOKENS = 150 * 1024  # Past this, two blocks' summaries no longer fit one multiprocessor.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A warp reads a *tile* at a time, as `height` runs a lane. Tiles are dealt to the blocks in turn.

    Sums are taken per tile, and the tile depends on the row's size alone. So the batch size, which sets `cluster`
    and `threads`, never changes a result. Each warp prefetches `ahead` tiles.
    """

    width: int
    height: int
    cluster: int
    threads: int
    ahead: int = 1

    @property
    def resident(self) -> bool:
        """Whether the row is short enough to stay in registers, as one tile a warp."""
        return self.height <= 4 and self.width <= 8 * self.tile

    def crowded(self, rows: int) -> bool:
        """Whether `rows` wide rows make more blocks than there are multiprocessors."""
        return rows * self.cluster > _MULTIPROCESSORS and not self.resident

    @property
    def warps(self) -> int:
        return self.threads // 32

    @property
    def tile(self) -> int:
        return 32 * RUN * self.height

    @property
    def tiles(self) -> int:
        """Per block."""
        return self.warps if self.resident else ceil_div(self.width, self.tile * self.cluster)

    @property
    def groups(self) -> int:
        """Per block."""
        return self.tiles * self.tile // GROUP

    @property
    def groups_per_thread(self) -> int:
        """Odd, so that neighbouring threads' shares start in different banks."""
        return ceil_div(self.groups, self.threads) | 1

    @property
    def span(self) -> int:
        """The width, rounded up to whole tiles in every block."""
        return self.tiles * self.tile * self.cluster

    def team_memory(self) -> dict[str, tuple[int, np.dtype]]:
        pairs, cluster = 2 * EXCHANGE_PAIRS * self.warps, self.cluster * (self.cluster > 1)
        return {"mailbox": (2, U64), "exchange": (pairs * cluster, U64), "block_exchange": (pairs, U64)}

    def row_memory(self, names: Iterable[str] = ("row",), *, selects: bool = True) -> dict[str, tuple[int, np.dtype]]:
        """The shared arrays of a team that summarises the rows `names`, and perhaps selects from them."""
        padded = self.groups_per_thread * self.threads
        memory = {**self.team_memory(), "counters": (2, I32), "queue": (self.groups, I32), "luck": (padded, F32)}
        for name in names:
            memory[f"{name}_levels"] = (padded, U32)
            memory[f"{name}_masses"] = (self.tiles * self.cluster, U64)
            memory[f"{name}_bests"] = (self.threads * (self.cluster > 1), U64)
        if selects:
            memory.update(candidates=(CANDIDATES, U64), head=(CANDIDATES, U64), histogram=(2 * BINS, U32))
            memory["found"] = (CANDIDATES * (self.cluster > 1), U64)
        return memory


def choose_layout(
    rows: int, width: int, vocab: int, *, rereads: bool = False, heavy: bool = False, walks: bool = False
) -> Layout:
    """The layout for `rows` teams.

    Blocks of 256 threads are the fastest, as long as two can share a multiprocessor. A `heavy` kernel may have too
    many registers for that, and so may one whose blocks are long, so their clusters get blocks of 512. With
    `rereads`, fewer rows are in flight, so that a second pass finds them in L2. A team that `walks` reads several
    rows in turn, and gets twice the blocks to shorten each turn.
    """
    # A short vocabulary in a far wider array gets full tiles too, which keeps the per-tile sums few.
    height = next((h for h in (1, 2, 4) if vocab <= 1024 * h and width <= 8192 * h), 8)
    tiles = ceil_div(width, 32 * RUN * height)
    if tiles <= 8:
        return Layout(width, height, 1, 128 if tiles <= 4 else 256)
    blocks = _CLUSTERED if heavy else 2 * _CLUSTERED if walks else _MULTIPROCESSORS
    wanted = 8 if rereads and not heavy else blocks // rows
    needed = ceil_div(width, _BLOCK_TOKENS)
    if needed > 2:  # Larger clusters also need more shared memory for their exchanges.
        needed = 8 if width <= MAX_VOCAB // 2 else 16
    cluster = max(min(wanted, 8, ceil_div(tiles, 8)), needed)
    large = heavy and rows <= _MULTIPROCESSORS if cluster == 1 else (heavy or cluster > wanted) and cluster <= 8
    threads = 512 if large and tiles > 8 * cluster else 256
    turns = ceil_div(tiles, cluster * threads // 32)
    if rereads and cluster > needed:  # Smaller clusters leave fewer multiprocessors idle.
        cluster = max(ceil_div(tiles, turns * threads // 32), needed)
    # With few rows in flight the wait is for latency and not for bandwidth, so a warp asks for everything at once.
    eager = turns <= 4 and (rereads or rows * width <= _SMALL_BATCH) and not walks
    return Layout(width, height, cluster, threads, turns if eager else 1)
