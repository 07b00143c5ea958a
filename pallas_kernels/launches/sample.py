"""`sample`, `draft` and `topk_gumbel_sample`: one launch takes logits to tokens, and to any other result."""

from __future__ import annotations

from pallas_kernels.block.planning import Plan
from pallas_kernels.block.team import Team
from pallas_kernels.launches.unfiltered import plan_unfiltered
from pallas_kernels.load.logits import RawLogits
from pallas_kernels.load.probabilities import Probabilities
from pallas_kernels.load.request import draw_key
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.rows.results import extra_outputs, write_draw, write_extras
from pallas_kernels.rows.task import RowTask
from pallas_kernels.select.noise_sources import CallerNoise, KeyedNoise
from pallas_kernels.select.race import Race
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.simt.language import I32, Value
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options


def _task(raw: RawLogits, options: Options) -> RowTask:
    return RowTask(raw, options, exact=options.shows_kept_set)


def scan_row(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    _task(RawLogits(team, request, draft_index, options.vocab), options).scan()


def draw_row(team: Team, request: Value, draft_index: Value, options: Options) -> tuple[RowTask, Value, Truncation]:
    """The value is the token."""
    raw = RawLogits(team, request, draft_index, options.vocab).started()
    noise = KeyedNoise(team, draw_key(team.operands, request, draft_index, options.purpose), options.noise_dtype)
    task = _task(raw, options)
    task.scan_and_bound(noise)

    truncation, race = Truncation(task.row, task.rules, options.max_probs), Race(task.row, noise)
    if task.exact:
        truncation.settle()
        truncation.draw_settled(race)
    else:
        truncation.draw(race)
    return task, race.token, truncation


def _draw(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    task, token, truncation = draw_row(team, request, draft_index, options)
    write_draw(team, request, draft_index, token, task.status())
    write_extras(task, token, truncation)


def _draw_with_callers_noise(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    assert team.operands.uniform is not None
    raw = RawLogits(team, request, draft_index, options.vocab).started()
    noise = CallerNoise(team.operands.uniform.at(request, draft_index), options.vocab)
    if team.layout.tiles <= team.layout.warps:  # A short row of noise is cheaper to fetch whole than to wait for.
        Probabilities(team, noise.uniform, options.vocab).prefetch_first_tiles()
    task = _task(raw, options)
    task.scan()

    truncation, race = Truncation(task.row, task.rules), Race(task.row, noise)
    truncation.settle(weigh=False)  # Nothing bounds this noise, so only kept tokens may race.
    truncation.draw_settled(race)
    team.results.tokens.at(request, draft_index).store(0, race.token, where=team.leader)


def plan_sample(plan: Plan) -> None:
    rows = plan.operands.shape[:2]
    outputs = Results(tokens=ArraySpec(rows, plan.options.index_dtype), **extra_outputs(plan).named)
    if plan.operands.uniform:
        launch_on_rows(plan, "sample", _draw_with_callers_noise, outputs, scan_alone=scan_row)
        return
    outputs = outputs.replace(status=ArraySpec(rows, I32))
    if not plan_unfiltered(plan, outputs):
        launch_on_rows(plan, "sample", _draw, outputs, scan_alone=scan_row)
