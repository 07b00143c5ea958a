"""What a launch that only scans hands to the one that goes on from there, through global memory.

A row's *summary* is planes of a word for each group. The first has each tile's flag for NaN and +inf, and its mass for
each row that was scanned. The others have those rows' levels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pallas_kernels.block.layout import Layout, ceil_div
from pallas_kernels.block.tiles import Tile, first_token
from pallas_kernels.select import ranking
from pallas_kernels.select.row import Row
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import U32, U64, Value
from pallas_kernels.simt.memory import Pointer
from pallas_kernels.spec.noise import GROUP

_TILE_GROUPS = 32


def _plane_size(layout: Layout) -> int:
    return ceil_div(layout.width, layout.tile) * _TILE_GROUPS


def size(layout: Layout, rows: int) -> int:
    return (1 + rows) * _plane_size(layout)


def save_tile(summary: Pointer, rows: Sequence[Row], tile: Tile) -> None:
    """Each lane copies what it has just stored in the block's memory, so this needs no barrier."""
    team = rows[0].team
    plane_size, record = _plane_size(team.layout), tile.row_index * _TILE_GROUPS
    real = record < plane_size
    group = first_token(team, tile.group) // GROUP
    summary.store(record, sl.warp_reduce("or", rows[0].saw_non_finite), where=real & (team.lane == 0))
    for plane, row in enumerate(rows, 1):
        summary.store(plane * plane_size + group, row.levels.load(tile.group), where=real)
        with sl.when(row.sums & real & (team.lane == 0)):
            summary.store_run(record + 2 * plane, sl.split(row.masses.load(tile.row_index)))


def load(summary: Pointer, rows: Sequence[Row], note_best: Sequence[Callable[[Value, Value], None]]) -> None:
    """Leaves one block as if it had scanned the rows itself. `note_best` tells each row's scan of a token."""
    team, layout = rows[0].team, rows[0].team.layout
    groups = [team.thread + first for first in range(0, layout.groups, layout.threads)]
    for plane, row in enumerate(rows, 1):
        # All the loads start before the first store, so that they wait for memory once.
        levels = [summary.load(plane * layout.groups + group, where=group < layout.groups) for group in groups]
        for group, level in zip(groups, levels, strict=True):
            row.levels.store(group, level, where=group < layout.groups)
            note_best[plane - 1](ranking.unsortable(level), group * GROUP + (GROUP - 1))
    for tile in sl.loop(team.thread, layout.tiles, layout.threads):
        record = tile * _TILE_GROUPS
        flag = summary.load(record)
        masses = [summary.load_run(record + 2 * plane, 2, where=row.sums) for plane, row in enumerate(rows, 1)]
        rows[0].saw_non_finite.set(rows[0].saw_non_finite | flag.view(U32))
        for row, words in zip(rows, masses, strict=True):
            row.masses.store(tile, sl.join(words, U64))
