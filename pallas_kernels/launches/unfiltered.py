"""`sample` with no filter, which can race a row as it arrives and keep nothing of it.

A few short rows fit the registers of a cluster each. A few longer ones are cut into parts for the whole card, and a
second launch reduces those. In a large batch a team streams each row.
"""

from __future__ import annotations

from pallas_kernels.block import tuning
from pallas_kernels.block.layout import FULL_HEIGHT, LARGE_CLUSTER, Layout, ceil_div, choose_layout, has_room
from pallas_kernels.block.planning import Memory, Plan
from pallas_kernels.block.team import Team
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Rules, draw_key
from pallas_kernels.rows.planning import without_needless_prefetch
from pallas_kernels.rows.results import write_draw
from pallas_kernels.rows.task import status_of
from pallas_kernels.select.partial_argmax import ArgmaxReduction, PartialArgmax, PartLayout, PlacedPart, reduce_parts
from pallas_kernels.select.rough_race import GroupNoise, StreamingRace, score_likeliest
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import PORTABLE_CLUSTER, Allocation
from pallas_kernels.simt.language import F32, I32, U32, Value
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.noise import GROUP, Words
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options

_MOST_GROUPS = 32  # That a warp holds, since a lane hashes each.


class _Request:
    """Rules are read after the key, since their division holds up every load that follows it."""

    def __init__(self, team: Team, index: Value, options: Options) -> None:
        self.team, self.index, self.options = team, index, options
        self.row = sl.constant(0, I32)
        self.source = ProcessedLogits(RawLogits(team, index, self.row, options.vocab), None)

    def key(self) -> Words:
        return draw_key(self.team.operands, self.index, self.row, self.options.purpose)

    def rules(self) -> Rules:
        return Rules.read(self.team.operands, self.index, self.options)

    def hold(self, warp: Value, warps: int) -> tuple[Value, PartialArgmax, Rules]:
        """This lane's first token and its part. A real row's best tokens lie close, so groups are dealt in turn."""
        lane, step = self.team.lane, warps * GROUP
        first = warp * GROUP + lane
        in_flight = [self.source.read(first + start, 1) for start in range(0, self.options.vocab, step)]
        sl.scheduling_barrier()  # Or the loads wait for the key.
        groups = GroupNoise(self.key(), warp + warps * lane)
        rules = self.rules()
        logits = [finish()[0] for finish in in_flight]
        return first, score_likeliest(groups, first, step, logits, rules), rules

    def finish(self, rules: Rules, layout: PartLayout, parts: list[PlacedPart]) -> None:
        row = reduce_parts(self.team, self.source, self.key, rules, layout, parts)
        write_draw(self.team, self.index, self.row, row.token, status_of(row.non_finite, row.top, rules))


def _stream(team: Team, index: Value, _: Value, options: Options) -> None:
    request = _Request(team, index, options)
    request.source.raw.prefetch_first_tiles()
    race = StreamingRace(team, request.source, request.key(), request.rules())
    race.run()
    first, layout = race.placement()
    request.finish(race.rules, layout, [(first, race.part)])


def _race_held(team: Team, index: Value, _: Value, options: Options) -> None:
    request = _Request(team, index, options)
    warps = team.layout.blocks * team.layout.warps
    first, part, rules = request.hold(team.rank * team.layout.warps + team.warp, warps)
    request.finish(rules, PartLayout(team.lane * (warps * GROUP), step=1, length=1), [(first, part)])


def _race_parts(team: Team, index: Value, block: Value, options: Options) -> None:
    warp, records = block * team.layout.warps + team.warp, team.results.parts
    _, part, rules = _Request(team, index, options).hold(warp, records.shape[1])
    reduction = ArgmaxReduction([part], rules)
    records.at(index, warp).store_run(0, reduction.across_warp(reduction.words), where=team.lane == 0)


def _reduce_parts(team: Team, index: Value, _: Value, options: Options) -> None:
    request = _Request(team, index, options)
    warps, parts = team.results.parts.shape[1], []
    for warp in (team.thread + first for first in range(0, warps, team.layout.threads)):
        words = team.results.parts.at(index).load_run(4 * warp, 4, where=warp < warps)
        parts.append((warp * GROUP, PartialArgmax.unpack(words)))
    request.finish(request.rules(), PartLayout(team.lane, step=warps * GROUP, length=options.vocab), parts)


def _stream_memory(layout: Layout) -> Memory:
    return layout.team_memory() | {"threshold": Allocation(1, U32)}


def _plan_held(plan: Plan, outputs: Results[ArraySpec]) -> bool:
    (requests, _, width), card = plan.operands.shape, plan.card
    blocks = min(card.largest_cluster, LARGE_CLUSTER if requests == 1 else PORTABLE_CLUSTER)
    layout = Layout(width, FULL_HEIGHT, blocks, 256)
    fits = plan.options.vocab <= _MOST_GROUPS * PORTABLE_CLUSTER * layout.threads
    if not (fits and layout.clustered and has_room(card, requests)):
        return False
    plan.launch("race_held", _race_held, outputs, layout, Layout.team_memory)
    return True


def _plan_parts(plan: Plan, outputs: Results[ArraySpec]) -> bool:
    """Every multiprocessor gets one block, with a warp for each of its schedulers."""
    (requests, _, width), vocab, room = plan.operands.shape, plan.options.vocab, plan.card.multiprocessors
    if requests > 1 and requests * vocab > tuning.IN_PARTS_UP_TO * room:
        return False
    layout = Layout(width, FULL_HEIGHT, 1, 128)
    groups = min(_MOST_GROUPS, ceil_div(vocab, layout.threads * max(room // requests, 1)))
    blocks = ceil_div(vocab, layout.threads * groups)
    parts = Results(parts=ArraySpec((requests, blocks * layout.warps, 4), U32))
    plan.launch("race_parts", _race_parts, parts, layout, lambda _: {}, teams=blocks)
    plan.launch("reduce_parts", _reduce_parts, outputs, layout, Layout.team_memory)
    return True


def _plan_stream(plan: Plan, outputs: Results[ArraySpec]) -> bool:
    """A warp takes longer over a tile than in a plain scan, so this pays if it has few, or if the card is full."""
    requests, _, width = plan.operands.shape
    layout = choose_layout(plan.card, requests, width, width)
    if requests <= plan.card.multiprocessors and layout.tiles > 2 * layout.warps:
        return False
    if layout.tiles > 8 * layout.warps:
        layout = without_needless_prefetch(plan, layout)
    plan.launch("race_stream", _stream, outputs, layout, _stream_memory)
    return True


_WAYS = (_plan_held, _plan_parts, _plan_stream)


def plan_unfiltered(plan: Plan, outputs: Results[ArraySpec]) -> bool:
    """Plans the first way that suits the call, and says whether there was one."""
    (_, rows, width), options = plan.operands.shape, plan.options
    tokens_alone = not options.shows_kept_set and options.num_logprobs is None and not options.return_entropy
    is_plain = not options.truncate and options.noise_dtype == F32 and not Adjustments.wanted(plan.operands)
    is_one_wide_row = rows == 1 and width in tuning.UNFILTERED_WIDTHS
    return is_one_wide_row and tokens_alone and is_plain and any(way(plan, outputs) for way in _WAYS)
