"""How a row is spread over a team of blocks, and the memory that takes."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable

from pallas_kernels.block import tuning
from pallas_kernels.block.card import Card
from pallas_kernels.simt.kernel import PORTABLE_CLUSTER, Allocation
from pallas_kernels.simt.language import F32, I32, U32, U64
from pallas_kernels.spec.noise import GROUP

RUN = 4  # Consecutive tokens that one thread loads at once.
FULL_HEIGHT = 8  # Runs that a lane takes of a tile, in all but short rows.
SMALL_K = 128  # The largest k that is settled by sorting candidates.
CANDIDATES = 256  # The most candidates that are sorted.
BINS = 1024  # Of the histogram that settles any other k or p.
EXCHANGE_PAIRS = 4  # The most pairs of 32-bit words in one team reduction.
LARGE_CLUSTER = 16  # Blocks, on a card that allows more than the portable size.

_MAX_VOCAB = 2**21
_MOST_GROUPS_PER_THREAD = 31  # A thread marks its groups in one word, and their number is odd.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def max_vocab(card: Card) -> int:
    return min(_MAX_VOCAB, card.largest_cluster * 512 * _MOST_GROUPS_PER_THREAD * GROUP)


class Stage(enum.Enum):
    """How much of a row's work a launch does.

    Blocks can share a row only within a cluster. So on a card with none, one launch scans the row with many blocks
    that never meet, and a second goes on from their summary with one.
    """

    WHOLE = enum.auto()
    SCAN = enum.auto()
    AFTER_SCAN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Layout:
    """A warp reads a *tile* at a time, as `height` runs a lane. Tiles are dealt to the team's `blocks` in turn.

    Sums are taken per tile, and the tile depends on the row's size alone. So the card and the batch size, which set
    everything else, never change a result. Each warp prefetches `ahead` tiles.
    """

    width: int
    height: int
    blocks: int
    threads: int
    ahead: int = 0
    stage: Stage = Stage.WHOLE

    @property
    def cluster(self) -> int:
        return 1 if self.stage is Stage.SCAN else self.blocks

    @property
    def clustered(self) -> bool:
        return self.cluster > 1

    @property
    def resident(self) -> bool:
        """Whether the row is short enough to stay in registers, as one tile a warp."""
        return self.height <= 4 and self.width <= 8 * self.tile

    @property
    def warps(self) -> int:
        return self.threads // 32

    @property
    def tile(self) -> int:
        return 32 * RUN * self.height

    @property
    def tiles(self) -> int:
        """Per block."""
        return self.warps if self.resident else ceil_div(self.width, self.tile * self.blocks)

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
        return self.tiles * self.tile * self.blocks

    def team_memory(self) -> dict[str, Allocation]:
        """The arrays through which a team reduces."""
        pairs = 2 * EXCHANGE_PAIRS * self.warps
        return {
            "mailbox": Allocation(2, U64),
            "exchange": Allocation(pairs * self.blocks * self.clustered, U64),
            "block_exchange": Allocation(pairs, U64),
        }

    def row_memory(self, names: Iterable[str] = ("row",), *, selects: bool = True) -> dict[str, Allocation]:
        """The arrays of a team that summarises the rows `names`, and perhaps selects from them."""
        padded = self.groups_per_thread * self.threads
        memory = self.team_memory() | {
            "counters": Allocation(2, I32),
            "queue": Allocation(self.groups, I32),
            "noise_bounds": Allocation(padded, F32),
        }
        for name in names:
            memory[f"{name}_levels"] = Allocation(padded, U32)
            memory[f"{name}_masses"] = Allocation(self.tiles * self.blocks, U64)
            memory[f"{name}_bests"] = Allocation(self.threads * self.clustered, U64)
        if selects:
            memory["candidates"] = memory["sorted"] = Allocation(CANDIDATES, U64)
            memory["histogram"] = Allocation(2 * BINS, U32)
            memory["found"] = Allocation(CANDIDATES * self.clustered, U64)
        return memory


def usable_multiprocessors(card: Card, clustered: bool) -> int:
    return int(tuning.CLUSTERS_FILL * card.multiprocessors) if clustered else card.multiprocessors


def has_room(card: Card, teams: int) -> bool:
    """Whether that many full clusters leave each block a multiprocessor, and so all the registers that it wants."""
    return teams * PORTABLE_CLUSTER <= usable_multiprocessors(card, clustered=True)


def _fewest_blocks(card: Card, width: int) -> int:
    """The cluster that a row needs for its summary to leave room for a second block."""
    blocks = ceil_div(int(width * tuning.BYTES_PER_TOKEN), card.shared_bytes)
    if blocks > 2:  # Larger clusters also need more shared memory for their exchanges.
        blocks = PORTABLE_CLUSTER if blocks < PORTABLE_CLUSTER else LARGE_CLUSTER
    return min(blocks, card.largest_cluster)


def choose_layout(
    card: Card,
    rows: int,
    width: int,
    vocab: int,
    *,
    rereads: bool = False,
    heavy: bool = False,
    is_sequential: bool = False,
) -> Layout:
    """The layout for `rows` teams.

    Blocks of 256 threads are the fastest, as long as two can share a multiprocessor. A `heavy` kernel may have too
    many registers for that, and so may one whose blocks are long, so their clusters get blocks of 512. With
    `rereads`, fewer rows are in flight, so that a second pass finds them in L2. A team that `is_sequential` reads
    several rows in turn, and gets twice the blocks to shorten each turn.
    """
    # A short vocabulary in a far wider array gets full tiles too, which keeps the per-tile sums few.
    height = next((h for h in (1, 2, 4) if vocab <= 1024 * h and width <= 8192 * h), FULL_HEIGHT)
    tiles = ceil_div(width, 32 * RUN * height)
    if tiles <= 8:
        return Layout(width, height, 1, 128 if tiles <= 4 else 256, int(card.bulk_prefetch))

    room = usable_multiprocessors(card, heavy or is_sequential) * (2 if is_sequential and not heavy else 1)
    wanted = PORTABLE_CLUSTER if rereads and not heavy else room // rows
    needed = _fewest_blocks(card, width)
    blocks = max(min(wanted, PORTABLE_CLUSTER, card.largest_cluster, ceil_div(tiles, 8)), needed)

    if blocks == 1:  # A block that has a multiprocessor to itself, and no cluster to help it, should fill it.
        large = (heavy or card.largest_cluster == 1) and rows <= card.multiprocessors
    else:
        large = (heavy or blocks > wanted) and blocks <= PORTABLE_CLUSTER
    long = Layout(width, height, blocks, 256).groups_per_thread > _MOST_GROUPS_PER_THREAD
    threads = 512 if long or (large and tiles > 8 * blocks) else 256
    turns = ceil_div(tiles, blocks * threads // 32)
    if rereads and blocks > needed:  # Smaller clusters leave fewer multiprocessors idle.
        blocks = max(ceil_div(tiles, turns * threads // 32), needed)

    # With few rows in flight the wait is for latency and not for bandwidth, so a warp asks for everything at once.
    few_in_flight = rereads or rows * width <= tuning.LATENCY_BOUND * card.multiprocessors
    ahead = turns if turns <= 4 and few_in_flight and not is_sequential else 1
    return Layout(width, height, blocks, threads, ahead if card.bulk_prefetch else 0)


def in_one_turn(card: Card, teams: int, layout: Layout) -> Layout:
    """`layout` with clusters of 16 and a warp for each tile, if the card has that many to spare."""
    tiles, blocks = layout.tiles * layout.blocks, LARGE_CLUSTER
    has_spare_clusters = card.largest_cluster >= blocks and teams <= tuning.MOST_LARGE_TEAMS
    if not (has_spare_clusters and 8 * layout.blocks < tiles <= 16 * blocks):
        return layout
    return dataclasses.replace(layout, blocks=blocks, threads=128 * max(2, ceil_div(tiles, 4 * blocks)), ahead=1)


def scan_layout(card: Card, rows: int, whole: Layout) -> Layout | None:
    """The layout of a separate scan, if the card has no clusters and `whole` would leave most of it idle."""
    long = whole.height == FULL_HEIGHT and whole.tiles > 2 * whole.warps
    if card.largest_cluster > 1 or not long or 2 * rows > card.multiprocessors:
        return None
    threads, room = 256, tuning.SCANNERS * card.multiprocessors
    turns = ceil_div(rows * whole.tiles, room * threads // 32)
    return Layout(whole.width, whole.height, ceil_div(whole.tiles, turns * threads // 32), threads, stage=Stage.SCAN)
