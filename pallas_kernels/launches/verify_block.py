"""The "block" method's steps that span a request's rows. They rebuild P from the logits and the rows' verdicts."""

from __future__ import annotations

from pallas_kernels.block.reductions import Sum
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Runs, Tile
from pallas_kernels.launches.verify import CHANCE, TOP
from pallas_kernels.load.drafts import draft_row, draft_token, num_drafts
from pallas_kernels.load.logits import ProcessedLogits, RawLogits
from pallas_kernels.load.probabilities import Residual
from pallas_kernels.load.request import Rules, draw_key
from pallas_kernels.load.source import Pending, Source, StoredRow, TakeApart
from pallas_kernels.select import ranking
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.race import Race, race_weights
from pallas_kernels.select.weights import Softmax, as_mass, as_weight
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import F32, I32, U32, U64, Value, Var
from pallas_kernels.spec import noise
from pallas_kernels.spec.options import Options

_MARGIN = 1e-3  # Far more than the rounding of a residual's mass.


class _Target(Source):
    """`weight` times P at one row."""

    def __init__(self, team: Team, request: Value, draft_index: Value, weight: Value, rules: Rules, vocab: int) -> None:
        self.logits = ProcessedLogits(RawLogits(team, request, draft_index, vocab).started(), rules.penalties)
        self.depth, self.weights = self.logits.depth, Softmax(rules.scale)
        top, level, last, inverse_mass = team.results.verdicts.at(request, draft_index).load_run(TOP, 4)
        self.weights.top = top.view(F32)
        self.factor = inverse_mass.view(F32) * weight
        self.level, self.last = level, last.view(I32)

    def anticipate(self, tile: Tile) -> None:
        self.logits.anticipate(tile)

    def read(self, start: Value, count: int) -> Pending:
        pending = self.logits.read(start, count)

        def probability(i: int, x: Value) -> Value:
            level = ranking.level(sl.without_nan(x))
            kept = (level > self.level) | ((level == self.level) & (start + i <= self.last))
            return sl.where(kept, self.weights.of(x) * self.factor, 0)

        return lambda: [probability(i, x) for i, x in enumerate(pending())]


class _SummedResidual(Residual):
    """Adds to `mass` what a scan reads of it."""

    mass: Var

    def read_tile(self, tile: Tile, apart: TakeApart | None = None) -> Runs:
        runs = super().read_tile(tile)
        self.mass.set(self.mass + sl.where(self.subtracts, as_mass(sl.total([x for run in runs for x in run])), 0))
        return runs


class Block:
    """One request's drafts. Lane j of every warp holds row j."""

    def __init__(self, team: Team, request: Value, options: Options) -> None:
        self.team, self.request, self.options, operands = team, request, options, team.operands
        self.rows, self.drafts = operands.shape[1], num_drafts(operands, request)
        verdict = team.results.verdicts.at(request, sl.minimum(team.lane, self.rows - 1))
        ratio = verdict.load(CHANCE).view(F32)
        self.draft = draft_token(operands, request, team.lane, options.vocab)
        self.rules = Rules.read(operands, request, options)
        self.weight = running = sl.constant(1, F32)  # The paper's w: the product of the ratios so far, capped at 1.
        for row in range(1, self.rows):
            possible = running > 0  # Or else 0 might meet an infinite ratio.
            running = sl.where(possible, sl.minimum(running * sl.shuffle(ratio, row - 1), 1), 0)
            self.weight = sl.where(team.lane == row, running, self.weight)
        key = draw_key(operands, request, team.lane - 1, noise.Purpose.ACCEPT)
        self._coin = noise.coin(sl, key, options.noise_dtype)

    def _passing(self, chance: Value) -> Value:
        """A bit for each prefix that passes, if each but the whole block does so with `chance`."""
        chance = sl.where(self.team.lane == self.drafts, self.weight, chance).astype(self._coin.dtype)
        return sl.ballot((self.team.lane <= self.drafts) & ((self.weight >= 1) | (self._coin < chance)))

    def may_end_at(self, draft_index: Value) -> Value:
        """From the coins alone. A residual weighs at most w, so a prefix's chance lies between 0 and w."""
        surely, perhaps = self._passing(sl.constant(0, F32)), self._passing(self.weight + _MARGIN)
        shift = draft_index.view(U32)
        return (draft_index < self.drafts) & ((perhaps >> shift) & 1 != 0) & (surely >> shift <= 1)

    def residual(self, draft_index: Value) -> _SummedResidual:
        team, request, vocab = self.team, self.request, self.options.vocab
        q = draft_row(team, request, draft_index, vocab)
        if isinstance(q, StoredRow):
            q.prefetch_first_tiles()
        target = _Target(team, request, draft_index, sl.shuffle(self.weight, draft_index), self.rules, vocab)
        residual = _SummedResidual(target, q, sl.shuffle(self.draft, draft_index), ~self.rules.greedy)
        residual.mass = Var(0, U64)
        return residual

    def outcome(self, bonus: Value) -> tuple[Value, Value]:
        """The length of the longest prefix that passes, and the token after it. Lane j has row j's `bonus`."""
        lane = self.team.lane
        mass, recovered = self.team.results.residuals.at(self.request).load_run(2 * lane, 2, where=lane < self.rows - 1)
        accepted = 31 - sl.leading_zeros(self._passing(mass / (mass + (1 - self.weight)))).view(I32)
        return accepted, sl.shuffle(sl.where(lane == self.drafts, bonus, recovered.view(I32)), accepted)


def race_residual(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    """Leaves the residual's mass and the token recovered from it, or zeros if the round cannot end at this draft."""
    block = Block(team, request, options)
    mass = Var(0, F32)
    token = Var(0, I32)
    with sl.when(block.may_end_at(draft_index)):
        residual = block.residual(draft_index)

        def finish(race: Race) -> None:
            token.set(race.token)
            mass.set(as_weight(team.reduce(Sum(residual.mass.get()))[0]))

        key = draw_key(team.operands, request, draft_index, noise.Purpose.RECOVER)
        race_weights(team, residual, KeyedNoise(team, key, options.noise_dtype), finish)
    team.results.residuals.at(request, draft_index).store_run(0, [mass, token.view(F32)], where=team.leader)
