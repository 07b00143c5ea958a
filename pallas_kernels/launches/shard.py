"""The passes over one shard of a split vocabulary. `jsampler` merges what they return; ids here are the shard's own."""

from __future__ import annotations

from pallas_kernels.block.layout import RUN
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.reductions import Sum
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import own_tiles
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.request import Penalties, draw_key, integer
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.select import ranking
from pallas_kernels.select.logprobs import for_each_top
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.queue import Queue
from pallas_kernels.select.race import Race
from pallas_kernels.select.row import Row
from pallas_kernels.select.scan import scan
from pallas_kernels.select.weights import Softmax, as_weight, mass_from
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U32, U64, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options


def _row(team: Team, request: Value, draft_index: Value, options: Options, weighs: bool) -> Row:
    """The parameters arrive already checked, with the temperature as `scale`."""
    operands = team.operands
    penalties = operands.counts and Penalties(*(array.item(request) for array in operands.penalties))
    source = ProcessedLogits(RawLogits(team, request, draft_index, options.vocab).started(), penalties)
    queue, weights = Queue(team), Softmax(operands.scale.item(request))
    return Row(queue, source, weights, sl.constant(True, BOOL) if weighs else None)


def _floor(row: Row, level: Value, last: Value) -> Value:
    """The floor of a cut whose id may lie before or after this shard."""
    key = row.ranking.key(level, sl.clamped(last, 0, row.team.layout.span - 1))
    ends_before_shard = last < 0
    next_level = sl.maximum(level + 1, level).astype(U64) << 32
    return sl.where(ends_before_shard, next_level, key)


def _summarise(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    results, row = team.results, _row(team, request, draft_index, options, weighs=True)
    scan([row])
    summary = (results.top, row.top), (results.mass, as_weight(row.total)), (results.non_finite, row.non_finite)
    for array, value in summary:
        array.at(request, draft_index).store(0, value, where=team.leader)

    def write(place: Value, key: Value) -> None:
        results.candidate_values.at(request, draft_index).store(place, ranking.value_of(key))
        results.candidate_ids.at(request, draft_index).store(place, row.ranking.token(key))

    for_each_top(row, results.candidate_ids.shape[2], write)


def _measure(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    operands, row = team.operands, _row(team, request, draft_index, options, weighs=False)
    row.weights.top = operands.top.item(request, draft_index)
    levels, lasts = operands.cut_levels.at(request, draft_index), operands.cut_ids.at(request, draft_index)
    floors = [_floor(row, levels.load(i), lasts.load(i)) for i in range(operands.cut_ids.shape[2])]
    counts, masses = [Var(0, U32) for _ in floors], [Var(0, U64) for _ in floors]
    lowest = sl.tree(sl.minimum, floors)
    for tile in own_tiles(team):
        first = tile.starts[0]
        for start in sl.loop(first, first + team.layout.tile, 32 * RUN):  # Not unrolled, since there are many cuts.
            values = [sl.without_nan(x) for x in row.source.read(start, RUN)()]
            keys = row.keys(start, values)
            with sl.when(sl.tree(sl.maximum, keys) >= lowest):
                weights = [row.weights.of(x) for x in values]
                for floor, count, mass in zip(floors, counts, masses, strict=True):
                    count.set(count + sl.count(key >= floor for key in keys))
                    mass.set(mass + mass_from(floor, keys, weights))
    for i, (count, mass) in enumerate(zip(counts, masses, strict=True)):
        number, total = team.reduce(Sum(count), Sum(mass))
        team.results.cut_counts.at(request, draft_index).store(i, number, where=team.leader)
        team.results.cut_masses.at(request, draft_index).store(i, as_weight(total), where=team.leader)


def _race(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    operands, row = team.operands, _row(team, request, draft_index, options, weighs=True)
    key = draw_key(operands, request, draft_index, options.purpose)
    noise = KeyedNoise(team, key, options.noise_dtype, integer(operands.first_id, request))
    scan([row], noise.bound_tile)

    # Scores must be comparable between shards, so from here on weights are relative to the whole row's top.
    own_top, own_mass = row.top, row.weights.log_mass(row.total)
    row.weights.top = operands.top.item(request, draft_index)
    race = Race(row, noise)
    floor = _floor(row, operands.cut_levels.item(request, draft_index), operands.cut_ids.item(request, draft_index))
    race.above(floor, own_mass + row.weights.log(own_top))
    team.results.tokens.at(request, draft_index).store(0, race.token, where=team.leader)
    team.results.scores.at(request, draft_index).store(0, race.score, where=team.leader)


def plan_summary(plan: Plan, candidates: int) -> None:
    """The largest value, the mass relative to it, the NaN flag, and the first `candidates` tokens."""
    rows = plan.operands.shape[:2]
    outputs = Results(
        top=ArraySpec(rows, F32),
        mass=ArraySpec(rows, F32),
        non_finite=ArraySpec(rows, I32),
        candidate_values=ArraySpec((*rows, candidates), F32),
        candidate_ids=ArraySpec((*rows, candidates), I32),
    )
    launch_on_rows(plan, "shard_summary", _summarise, outputs)


def plan_measure(plan: Plan) -> None:
    """The count and the mass that each of several cuts keeps, relative to the whole row's `top`."""
    shape = plan.operands.cut_ids.shape
    outputs = Results(cut_counts=ArraySpec(shape, I32), cut_masses=ArraySpec(shape, F32))
    launch_on_rows(plan, "shard_measure", _measure, outputs)


def plan_race(plan: Plan) -> None:
    """The winner among what one cut keeps, and its score."""
    rows = plan.operands.shape[:2]
    outputs = Results(tokens=ArraySpec(rows, I32), scores=ArraySpec(rows, plan.options.noise_dtype))
    launch_on_rows(plan, "shard_race", _race, outputs)
