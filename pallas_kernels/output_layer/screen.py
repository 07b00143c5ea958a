"""From bounds on a row's logits to the tokens that can change what `sample` returns.

The soft cap, bias, penalties and masks never reverse two values of one token, so they carry bounds to bounds.
"""

from __future__ import annotations

import functools
import math

from pallas_kernels.block.layout import SMALL_K, ceil_div
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Runs, Tile, local_group, own_tiles
from pallas_kernels.load.logits import RawLogits
from pallas_kernels.load.request import draw_key
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.rows.results import write_bits
from pallas_kernels.rows.task import RowTask
from pallas_kernels.select import ranking
from pallas_kernels.select.estimate import estimate_floor
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.race import Race
from pallas_kernels.select.selection import select
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U64, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import UNLIMITED, Options
from pallas_kernels.spec.soft_cap import as_lower_bound, as_upper_bound


def _least_kept(task: RowTask, screens: Value) -> Value:
    """A value that every token reaches which the filters keep or weigh, or which the logprobs list."""
    row, rules, shown = task.row, task.rules, task.options.shown or 0
    k, floor = sl.maximum(rules.k, shown), Var(ranking.FINITE, U64)
    with sl.when(screens & (k <= SMALL_K)):
        floor.set(estimate_floor(row, floor.get(), k))
    with sl.when(screens & (k > SMALL_K) & (k != UNLIMITED)):
        floor.set(select(row, floor.get(), k.astype(U64), sl.constant(False, BOOL), k // 8))
    by_min_p = screens & ((rules.p == 1) | (not rules.order.min_p_last)) & (not shown)
    return sl.maximum(ranking.value_of(floor), sl.where(by_min_p, row.top + rules.log_min_p, -math.inf))


def _screen(team: Team, request: Value, index: Value, options: Options) -> None:
    operands = team.operands
    bounds = functools.partial(RawLogits, team, request, index, options.vocab)
    lower = bounds(loosen=functools.partial(as_lower_bound, sl)).started()
    noise = KeyedNoise(team, draw_key(operands, request, index, options.purpose), options.noise_dtype)
    task = RowTask(lower, options, exact=False)
    task.scan(noise.bound_tile)
    row, rules = task.row, task.rules

    screens = (sl.absolute(row.top) < math.inf) & ((rules.p == 1) | (not options.order.whole_mass))
    screens = screens if rules.n_sigma is None else screens & (rules.n_sigma == 0)
    least = sl.flush(_least_kept(task, screens))
    race = Race(row, noise)
    score = Var(-math.inf, F32)
    if options.shown is None:  # Without a filter only the winner matters, and its score is at least this one's.
        with sl.when(screens & (rules.k == UNLIMITED) & (rules.p == 1) & (rules.log_min_p == -math.inf)):
            race.above(sl.constant(ranking.FINITE, U64), row.weights.log_mass(row.total))
            score.set(race.score.astype(F32))
    team.sync()  # No block may end while another reads its best tokens.

    upper = task.source.over(bounds(operands.upper, functools.partial(as_upper_bound, sl)))
    unadjusted = upper.unadjusted()
    is_real = sl.constant(True, BOOL) if operands.slots is None else operands.slots.item(request) >= 0

    def read(tile: Tile) -> Runs:
        """A token that a bias bans still counts in the deviation, so there it keeps its own logit."""
        runs = upper.read_tile(tile)
        if rules.n_sigma is None or unadjusted is None:
            return runs
        by_sigma = rules.n_sigma > 0
        return [
            [sl.where(by_sigma & (x == -math.inf), own, x) for x, own in zip(*pair, strict=True)]
            for pair in zip(runs, unadjusted.read_tile(tile), strict=True)
        ]

    for tile in own_tiles(team):
        for start, values in zip(tile.starts, read(tile), strict=True):
            needed = sl.flush(sl.maximum(least, race.needed(local_group(team, start)[0], score)))
            stays = [~(sl.flush(x) < needed) & is_real for x in values]  # NaN bounds nothing.
            write_bits(team.results.named["kept"].at(request, index), start, stays, team.layout.width)


def plan_screen(plan: Plan) -> None:
    *rows, width = plan.operands.shape
    launch_on_rows(plan, "screen", _screen, Results(kept=ArraySpec((*rows, ceil_div(width, GROUP)), I32)))
