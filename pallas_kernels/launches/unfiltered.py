"""`sample` with no filter, which can race a row as it arrives and keep nothing of it.

Few logits are cut into parts for the whole card, and a second launch judges those. Otherwise a team streams each row.
"""

from __future__ import annotations

import functools

from pallas_kernels.block.layout import FULL_HEIGHT, Layout, ceil_div, choose_layout, scan_layout
from pallas_kernels.block.planning import Memory, Plan
from pallas_kernels.block.team import Team
from pallas_kernels.launches.row_task import status_of
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Rules, draw_key, unless_padding
from pallas_kernels.select.rough_race import Stream, rough_luck, score_all
from pallas_kernels.select.standings import Course, Part, Standings, judge
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import F32, I32, U32, Value
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.noise import GROUP, Words
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options

_WIDTHS = range(2**14, 2**19 + 1)
_IN_PARTS_UP_TO = 2048  # Logits in a call, for each multiprocessor.
_RACERS, _JUDGES = 128, 256  # The threads of a block in the two launches.


class _Request:
    """Rules are read after the key, since their division holds up every load that follows it."""

    def __init__(self, team: Team, index: Value, options: Options) -> None:
        self.team, self.index, self.options, self.row = team, index, options, sl.constant(0, I32)
        self.source = ProcessedLogits(RawLogits(team, index, self.row, options.vocab), None)

    def key(self) -> Words:
        return draw_key(self.team.operands, self.index, self.row, self.options.purpose)

    def rules(self) -> Rules:
        return Rules.read(self.team.operands, self.index, self.options)

    def finish(self, rules: Rules, course: Course, parts: list[tuple[Value, Part]]) -> None:
        team, row = self.team, judge(self.team, self.source, self.key, rules, course, parts)
        status = unless_padding(team.operands, self.index, status_of(row.non_finite, row.top, rules))
        team.results.tokens.at(self.index, self.row).store(0, row.token, where=team.leader)
        team.results.status.at(self.index, self.row).store(0, status, where=team.leader)


def _stream(team: Team, index: Value, _: Value, options: Options) -> None:
    request = _Request(team, index, options)
    request.source.raw.prefetch_first_tiles()
    stream = Stream(team, request.source, request.key(), request.rules())
    stream.run()
    first, course = stream.course
    request.finish(stream.rules, course, [(first, stream.part)])


def _race_parts(team: Team, index: Value, block: Value, options: Options, groups: int) -> None:
    """A warp's part is that many `groups`."""
    request, part = _Request(team, index, options), block * team.layout.warps + team.warp
    first = part * (groups * GROUP)
    in_flight = [request.source.read(first + GROUP * i + team.lane, 1) for i in range(groups)]
    sl.hold_order()  # Or the loads wait for the key.
    luck, rules = rough_luck(request.key(), first, team.lane, groups), request.rules()
    standings = Standings([score_all(first + team.lane, [finish()[0] for finish in in_flight], luck, rules)], rules)
    team.results.parts.at(index, part).store_run(0, standings.across_warp(standings.words), where=team.lane == 0)


def _judge_parts(team: Team, index: Value, _: Value, options: Options, groups: int) -> None:
    request, count, parts = _Request(team, index, options), team.results.parts.shape[1], []
    for part in (team.thread + first for first in range(0, count, team.layout.threads)):
        words = team.results.parts.at(index).load_run(4 * part, 4, where=part < count)
        parts.append((part * (groups * GROUP), Part.of(words)))
    request.finish(request.rules(), Course(team.lane, GROUP, groups * GROUP), parts)


def _memory(layout: Layout) -> Memory:
    return layout.team_memory() | {"bar": Allocation(1, U32)}


def _in_parts(plan: Plan) -> bool:
    requests = plan.operands.shape[0]
    return requests == 1 or requests * plan.options.vocab <= _IN_PARTS_UP_TO * plan.card.multiprocessors


def _stream_layout(plan: Plan) -> Layout:
    requests, _, width = plan.operands.shape
    return choose_layout(plan.card, requests, width, width)


def serves(plan: Plan) -> bool:
    """A card with no clusters gives a row one block, so it streams only as many rows as fill it."""
    (requests, rows, width), options = plan.operands.shape, plan.options
    tokens_alone = not options.shows_kept_set and options.num_logprobs is None
    is_plain = not options.truncate and options.noise_dtype == F32 and not Adjustments.wanted(plan.operands)
    if rows != 1 or width not in _WIDTHS or not tokens_alone or not is_plain:
        return False
    return _in_parts(plan) or not scan_layout(plan.card, requests, _stream_layout(plan))


def plan_unfiltered(plan: Plan, outputs: Results[ArraySpec]) -> None:
    if not _in_parts(plan):
        plan.launch("race", _stream, outputs, _stream_layout(plan), _memory)
        return
    # Hashing sets the time, so every multiprocessor gets one block. A lane hashes one group of its warp's part.
    (requests, _, width), vocab = plan.operands.shape, plan.options.vocab
    groups = min(32, ceil_div(vocab, _RACERS * max(plan.card.multiprocessors // requests, 1)))
    blocks = ceil_div(vocab, _RACERS * groups)
    parts = Results(parts=ArraySpec((requests, blocks * _RACERS // 32, 4), U32))
    race, decide = (functools.partial(work, groups=groups) for work in (_race_parts, _judge_parts))
    plan.launch("race_parts", race, parts, Layout(width, FULL_HEIGHT, 1, _RACERS), lambda _: {}, teams=blocks)
    plan.launch("judge_parts", decide, outputs, Layout(width, FULL_HEIGHT, 1, _JUDGES), _memory)
