"""`random_sample` and `sample_recovered`: the race on probabilities, or on a residual of two rows of them."""

from __future__ import annotations

from pallas_kernels.block.layout import Layout, choose_layout
from pallas_kernels.block.planning import Memory, Plan
from pallas_kernels.block.team import Team
from pallas_kernels.load.probabilities import ListedProbabilities, Probabilities, Residual
from pallas_kernels.load.request import Parameters, draw_key, integer
from pallas_kernels.load.source import Source
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.race import Race, race_weights
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import I32, Value
from pallas_kernels.simt.memory import Array, ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options


def _draw(team: Team, request: Value, _: Value, options: Options) -> None:
    operands, results, only_row = team.operands, team.results, sl.constant(0, I32)

    def row_of(probs: Array) -> Probabilities:
        return Probabilities(team, probs.at(request, only_row), options.vocab).started()

    source: Source = row_of(operands.probs)
    if operands.draft_tokens:
        draft: Source | None = operands.draft_probs and row_of(operands.draft_probs)
        if operands.q_ids:
            draft = ListedProbabilities(team, request, only_row, options.vocab)
        draft_token = sl.clamped(operands.draft_tokens.item(request, only_row), -1, options.vocab)
        source = Residual(source, draft, draft_token)
    first_id = operands.first_id and integer(operands.first_id, request)
    parameters = Parameters(operands, request)
    parameters.check_counters()

    def finish(race: Race) -> None:
        results.tokens.at(request).store(0, sl.where(parameters.good, race.token, -1), where=team.leader)
        if operands.first_id:
            results.scores.at(request).store(0, race.score, where=team.leader)

    key = draw_key(operands, request, only_row, options.purpose)
    race_weights(team, source, KeyedNoise(team, key, options.noise_dtype, first_id), finish)


def plan_weights(plan: Plan) -> None:
    """A shard, which has a `first_id`, also reports its winner's score."""
    (requests, _, width), options = plan.operands.probs.shape, plan.options
    outputs = Results(
        tokens=ArraySpec((requests, 1), options.index_dtype),
        scores=plan.operands.first_id and ArraySpec((requests, 1), options.noise_dtype),
    )
    layout = choose_layout(plan.card, requests, width, options.vocab)

    def memory(layout: Layout) -> Memory:
        return layout.row_memory(selects=False) | ListedProbabilities.memory(plan.operands)

    plan.launch("weights", _draw, outputs, layout, memory)
