"""Where a row's values come from, and how they are fetched ahead of their use."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable

from pallas_kernels.block.layout import RUN
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Runs, Tile
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import I32, Value
from pallas_kernels.simt.memory import Array, Pointer
from pallas_kernels.spec.operands import Operands

Pending = Callable[[], list[Value]]  # Loads that have been started. Calling it waits for them, and gives the values.
TakeApart = Callable[[list[Value]], None]


def end_at(vocab: int, start: Value, values: list[Value], fill: float = -math.inf) -> list[Value]:
    """Blanks the padding in a run that straddles the end of the vocabulary."""
    if vocab % len(values) == 0:
        return values
    return [sl.where(start < vocab - i, x, fill) for i, x in enumerate(values)]


def stored_row(operands: Operands[Array], rows: Array, request: Value, index: Value) -> Pointer:
    """One of a request's rows. Among flat rows it is the one that the request names, or the nearest."""
    if (flat := operands.flat_index(Operands.TABLE[rows.name])) is None:
        return rows.at(request, index)
    indices, count = flat
    place, last = indices.item(request, index), count.item().astype(I32) - 1
    return rows.at(sl.minimum(sl.clamped(place, 0, 2**31 - 1), last))


class Source(abc.ABC):
    depth: int  # How many runs a thread should have in flight in a sweep; twice as many in a scan.
    reads_any_block = True  # Or else a block gets the right values for its own tokens alone.

    @abc.abstractmethod
    def read(self, start: Value, count: int) -> Pending:
        """Starts loading `count` tokens. They may be NaN, and are -inf past the end."""

    def anticipate(self, tile: Tile) -> None:  # noqa: B027
        """May start moving into the cache a tile that the warp reads after `tile`."""

    def read_tile(self, tile: Tile, apart: TakeApart | None = None) -> Runs:
        """This lane's runs. Given `apart`, a source may leave tokens at -inf and pass them to it, in their owner."""
        runs, at_once = [], 2 * self.depth
        for first in range(0, len(tile.starts), at_once):
            in_flight = [self.read(start, RUN) for start in tile.starts[first : first + at_once]]
            runs += [finish() for finish in in_flight]
        return runs


class StoredRow(Source):
    """A row in global memory, of which the first `vocab` elements count."""

    depth = 4

    def __init__(self, team: Team, pointer: Pointer, vocab: int) -> None:
        self.team, self.pointer, self.vocab = team, pointer, vocab

    def _prefetch_from(self, start: Value) -> None:
        stop = sl.minimum(start + self.team.layout.tile, self.vocab)
        self.pointer.prefetch(start, stop, self.team.lane == 0)

    def prefetch_first_tiles(self) -> None:
        team, layout = self.team, self.team.layout
        if not layout.ahead:
            return
        first = (team.warp * layout.blocks + team.rank) * layout.tile
        stride = layout.warps * layout.blocks * layout.tile
        # In straight-line code, the assembler would put a prefetch off until the arithmetic after it is done.
        for start in sl.loop(first, min(self.vocab, layout.ahead * stride), sl.opaque(sl.constant(stride, I32))):
            self._prefetch_from(start)
        sl.scheduling_barrier()  # Or the prefetch waits until the parameters have been loaded and the key derived.

    def prefetch(self, tile: Tile, turns: int = 0) -> None:
        """Starts moving into the cache the tile that this warp reads `turns` after `tile`."""
        layout = self.team.layout
        if layout.ahead and turns * layout.warps < layout.tiles:
            self._prefetch_from((tile.row_index + turns * layout.warps * layout.blocks) * layout.tile)

    def anticipate(self, tile: Tile) -> None:
        self.prefetch(tile, self.team.layout.ahead)


class StoredLogits(StoredRow):
    def read(self, start: Value, count: int) -> Pending:
        values = self.pointer.load_run(start, count, stop=self.vocab, fill=-math.inf)
        return lambda: end_at(self.vocab, start, values)
