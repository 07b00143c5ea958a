"""Which tokens a block, a warp and a lane take."""

from __future__ import annotations

from collections.abc import Iterator

from pallas_kernels.block.layout import RUN
from pallas_kernels.block.team import Team
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import Value
from pallas_kernels.simt.memory import BlockArray, Displaced
from pallas_kernels.spec.noise import GROUP

GROUP_LANES = GROUP // RUN  # That share a group.

Runs = list[list[Value]]


class Tile:
    """A lane's view of the block's tile number `index`.

    Attributes:
      starts: the first ids of this lane's runs.
      group: the group that this lane looks after, numbered within the block.
      owner: whether it is the first lane to do so; a low tile has fewer groups than a warp has lanes.
    """

    def __init__(self, team: Team, index: Value) -> None:
        layout, lane = team.layout, team.lane
        self._lane = lane
        self.row_index = index * layout.blocks + team.rank
        first = self.row_index * layout.tile + lane * RUN
        self.starts: list[Value] = [Displaced(first, i * 32 * RUN) for i in range(layout.height)]
        # The 8 lanes of a group span a group in each run, and each looks after that of another run.
        run = lane % GROUP_LANES
        first_of_run = (index * layout.height + run % layout.height) * (32 // GROUP_LANES)
        self.group = first_of_run + lane // GROUP_LANES
        self.owner = run < layout.height

    def flags(self, word: Value) -> Runs:
        """Turns a word with a bit for each token of `group` into a flag for each token of this lane's runs."""
        place = self._lane % GROUP_LANES
        shifted = []
        for run in range(len(self.starts)):
            of_run = sl.shuffle(word, self._lane - place + run)
            shifted.append(of_run >> (place * RUN).view(sl.U32))
        return [[bits & 1 << i != 0 for i in range(RUN)] for bits in shifted]


def own_tiles(team: Team) -> Iterator[Tile]:
    if team.layout.resident:
        return iter([Tile(team, team.warp)])
    return (Tile(team, index) for index in sl.loop(team.warp, team.layout.tiles, team.layout.warps))


def clear_padding(team: Team, per_group: BlockArray) -> None:
    """An array with an element for each group is padded, so that every thread has an equal share."""
    layout = team.layout
    team.fill(per_group, 0, layout.groups, layout.groups_per_thread * layout.threads)


def local_group(team: Team, token: Value) -> tuple[Value, Value]:
    """The number of a token's group within its block, and whether that is this block."""
    layout = team.layout
    tile = token // layout.tile
    group = tile // layout.blocks * (layout.tile // GROUP) + token % layout.tile // GROUP
    return group, tile % layout.blocks == team.rank


def first_token(team: Team, group: Value) -> Value:
    layout = team.layout
    per_tile = layout.tile // GROUP
    tile = group // per_tile * layout.blocks + team.rank
    return tile * layout.tile + group % per_tile * GROUP


def groups_through(team: Team, token: Value) -> Value:
    """How many of this block's groups start at or before `token`."""
    layout = team.layout
    tile = token // layout.tile
    own_tiles_before = (tile + (layout.blocks - 1) - team.rank) // layout.blocks
    groups_before = own_tiles_before * (layout.tile // GROUP)
    is_own = tile % layout.blocks == team.rank
    return groups_before + sl.where(is_own, token % layout.tile // GROUP + 1, 0)
