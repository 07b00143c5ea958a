"""A lone row with no filter, raced by the whole card.

Each warp finds the two best scores of its part, roughly. A second launch compares the parts. Unless the best score
leads by a margin, it races the parts in contention exactly, so the token is always that of `sample`'s own kernel.
"""

from __future__ import annotations

import functools
import math
import operator

from pallas_kernels.block.layout import EXCHANGE_PAIRS, FULL_HEIGHT, RUN, Layout, ceil_div
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.reductions import Max
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import GROUP_LANES, Tile
from pallas_kernels.launches.row_task import status_of
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Rules, draw_key, unless_padding
from pallas_kernels.select import order
from pallas_kernels.select.weights import Softmax
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import F32, I32, U32, U64, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec import noise
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options

_RACERS, _JUDGES = 128, 256  # The threads of a block in each launch.
_WIDTHS = range(2**14, 2**18 + 1)
_MARGIN = 1e-3  # A rough score is within a tenth of this of the exact one.
_SERIES_BELOW = 2.0**-5
_NON_FINITE = 1 << 31  # Beside a part's token.


def _rough_exponential(bits: noise.Words) -> Value:
    """-log(1 - u), to one part in 10^5."""
    u = noise.uniform(sl, bits, F32)
    return sl.where(u < _SERIES_BELOW, u * (1 + u * (0.5 + u * (1 / 3))), sl.fast_log2(1 - u) * -math.log(2))


def _rough_luck(key: noise.Words, lane: Value, starts: list[Value]) -> list[Value]:
    """-log(q) for runs of tokens, as `noise.exponential` defines q. Lane i hashes group i of the warp's part."""
    group = noise.group_bits(key, (starts[0] - lane * RUN) // noise.GROUP + lane)
    least_of_group, luck = _rough_exponential(group) * (1 / noise.GROUP), []
    for run, start in enumerate(starts):
        owner = (32 * run + lane) // GROUP_LANES
        least, low_bits = sl.shuffle(least_of_group, owner), sl.shuffle(group[1], owner)
        for token in (start.view(U32) + i for i in range(RUN)):
            excess, is_least = _rough_exponential(noise.token_bits(key, token)), noise.is_least((None, low_bits), token)
            luck.append(sl.fast_log2(sl.where(is_least, least, least + excess)) * -math.log(2))
    return luck


def _race_part(team: Team, request: Value, block: Value, options: Options) -> None:
    """A warp's *part* is one tile."""
    first, part = sl.constant(0, I32), block * team.layout.warps + team.warp
    starts, source = Tile(team, part).starts, ProcessedLogits(RawLogits(team, request, first, options.vocab), None)
    in_flight, rules = [source.read(start, RUN) for start in starts], Rules.read(team.operands, request, options)
    luck = _rough_luck(draw_key(team.operands, request, first, options.purpose), team.lane, starts)
    given = [x for finish in in_flight for x in finish()]

    values, weights = [sl.flush(sl.without_nan(x)) for x in given], Softmax(rules.scale)
    top = weights.top = order.warp_max(sl.tree(sl.maximum, values))
    keeps_one = rules.greedy | (top == math.inf)
    scores = [sl.where(keeps_one, x, weights.log(x) + lucky) for x, lucky in zip(values, luck, strict=True)]
    best = order.warp_max(sl.tree(sl.maximum, scores))
    ids = [(start + i).view(U32) for start in starts for i in range(RUN)]
    token = ~sl.warp_reduce(
        "max", sl.tree(sl.maximum, [sl.where(s == best, ~i, 0) for s, i in zip(scores, ids, strict=True)])
    )
    second = order.warp_max(
        sl.tree(sl.maximum, [sl.where(i == token, -math.inf, s) for s, i in zip(scores, ids, strict=True)])
    )
    flag = sl.where(sl.ballot(~(sl.tree(sl.maximum_or_nan, given) < math.inf)) != 0, _NON_FINITE, 0, U32)
    record = [top, best, second, (token | flag).view(F32)]
    team.results.parts.at(request, part).store_run(0, record, where=team.lane == 0)


def _race_exactly(team: Team, request: Value, options: Options, weights: Softmax, parts: list[Value]) -> Value:
    """Among each thread's `parts` that are not -1. The arithmetic is that of `Race`."""
    first, best = sl.constant(0, I32), [Var(0, U32), Var(0, U32)]
    source = ProcessedLogits(RawLogits(team, request, first, options.vocab), None)
    key = draw_key(team.operands, request, first, options.purpose)
    for turn in sl.loop(0, len(parts)):
        part = sl.tree(sl.maximum, [sl.where(turn == i, part, -1) for i, part in enumerate(parts)])
        lanes = Var(sl.ballot(part >= 0))
        for _ in sl.repeat_while(lambda: lanes != 0):  # noqa: B023
            start = sl.shuffle(part, sl.trailing_zeros(lanes)) * team.layout.tile
            lanes.set(lanes & (lanes - 1))
            for token in sl.loop(start + team.lane, start + team.layout.tile, 32):
                x = sl.flush(sl.without_nan(source.read(token, 1)()[0]))
                score = weights.log(x) - sl.log(noise.exponential(sl, key, token, F32))
                for word, value in zip(
                    best, Max().merge([order.sortable(score), ~token.view(U32)], [*best]), strict=True
                ):
                    word.set(value)
    return (~team.reduce(Max(*best))[1]).view(I32)


def _judge(team: Team, request: Value, index: Value, options: Options) -> None:
    results, count = team.results, team.results.parts.shape[1]
    # Past the end, a thread repeats the last part, which changes no maximum.
    parts = [sl.minimum(team.thread + first, count - 1) for first in range(0, count, _JUDGES)]
    tops, bests, seconds, words = zip(*[results.parts.at(request, part).load_run(0, 4) for part in parts], strict=True)
    rules, ids = Rules.read(team.operands, request, options), [word.view(U32) & _NON_FINITE - 1 for word in words]

    def first_of(values: tuple[Value, ...]) -> Max:
        entries = [[order.sortable(x), ~token] for x, token in zip(values, ids, strict=True)]
        return Max(*functools.reduce(Max().merge, entries))

    flags = sl.tree(sl.maximum, [word.view(U32) for word in words])
    level, lowest, flags = team.reduce(first_of(tops), Max(flags))
    weights, token = Softmax(rules.scale), Var((~lowest).view(I32))
    top = weights.top = order.unsortable(level)
    with sl.when(~rules.greedy & (sl.absolute(top) < math.inf)):
        shifts = list(map(weights.log, tops))
        bests, seconds = (tuple(map(operator.add, scores, shifts)) for scores in (bests, seconds))
        level, leader = team.reduce(first_of(bests))
        enough = order.unsortable(level) - _MARGIN
        rivals = [sl.where(own == ~leader, second, best) for own, best, second in zip(ids, bests, seconds, strict=True)]
        token.set((~leader).view(I32))
        with sl.when(sl.sync_count(sl.tree(sl.maximum, rivals) >= enough) > 0):
            contenders = [sl.where(best >= enough, part, -1) for best, part in zip(bests, parts, strict=True)]
            token.set(_race_exactly(team, request, options, weights, contenders))
    status = unless_padding(team.operands, request, status_of(flags >= _NON_FINITE, top, rules))
    results.tokens.at(request, index).store(0, sl.where(top > -math.inf, token, 0), where=team.leader)
    results.status.at(request, index).store(0, status, where=team.leader)


def serves(plan: Plan) -> bool:
    (requests, rows, width), options = plan.operands.shape, plan.options
    tokens_alone = not options.shows_kept_set and options.num_logprobs is None
    is_plain = not options.truncate and options.noise_dtype == F32 and not Adjustments.wanted(plan.operands)
    return requests * rows == 1 and width in _WIDTHS and tokens_alone and is_plain


def plan_lone_row(plan: Plan, outputs: Results[ArraySpec]) -> None:
    """Hashing sets the time, so every multiprocessor gets at most one block if it can."""
    width, vocab = plan.operands.shape[-1], plan.options.vocab
    height = min(FULL_HEIGHT, ceil_div(vocab, _RACERS * RUN * plan.card.multiprocessors))
    blocks = ceil_div(vocab, _RACERS * RUN * height)
    parts = Results(parts=ArraySpec((1, blocks * _RACERS // 32, 4), F32))
    plan.launch("race_parts", _race_part, parts, Layout(width, height, 1, _RACERS), lambda _: {}, teams=blocks)
    memory = {"block_exchange": Allocation(2 * EXCHANGE_PAIRS * _JUDGES // 32, U64)}
    plan.launch("judge_parts", _judge, outputs, Layout(width, height, 1, _JUDGES), lambda _: memory)
