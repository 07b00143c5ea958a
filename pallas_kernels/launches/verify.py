"""Verifies a draft from its row of logits, and leaves a *verdict* of a few words.

With the "token" and "coupled" methods a verdict needs no other row, so the team that reads a row also tosses its coin
and draws the token that would end the round there. A request's rows are verified side by side, or one team takes them
in sequence and stops at the first rejection.
"""

from __future__ import annotations

from collections.abc import Callable

from pallas_kernels.block.layout import SMALL_K
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Tile
from pallas_kernels.load.drafts import DraftSoftmax, draft_row, draft_token, num_drafts
from pallas_kernels.load.logits import RawLogits
from pallas_kernels.load.probabilities import ListedProbabilities, Probabilities
from pallas_kernels.load.request import Rules, integer, row_key
from pallas_kernels.rows.task import RowTask
from pallas_kernels.select import ranking
from pallas_kernels.select.noise_sources import KeyedNoise
from pallas_kernels.select.race import Race
from pallas_kernels.select.truncation import Truncation
from pallas_kernels.select.weights import as_weight
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import BOOL, F32, I32, U32, Value, Var
from pallas_kernels.spec import noise
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.options import Options

# The words of a verdict. Only "block" has the first four, which turn logits into P: the floor is its level and the last
# id that it admits at that level. There, the chance is P / Q at the draft. Elsewhere it is 1 if accepted, or 0.
TOP, LEVEL, LAST, INVERSE_MASS, CHANCE, STATUS, TOKEN = range(7)
VERDICT_WORDS = 8

_LIKELY_RESIDUAL = 0.2  # The share of P that a good drafter misses.
_SEQUENTIAL_DEPTH = 2  # Deeper sweeps take more than the 128 registers at which two blocks fit together.

Verdict = dict[int, Value]


class _Request:
    """What the rows of a request share. Lane j holds row j's draft, coin and key, so each costs one hash in all."""

    def __init__(self, team: Team, index: Value, options: Options, is_sequential: bool = False) -> None:
        self.team, self.index, self.options = team, index, options
        self.is_sequential = is_sequential
        operands = team.operands
        self.drafts = num_drafts(operands, index)
        self.draft = draft_token(operands, index, team.lane, options.vocab)
        key = row_key(operands, index)
        position = integer(operands.position, index)
        step = integer(operands.step, index) + team.lane
        counter = noise.counter(position, Purpose.SAMPLE, step)
        if options.method == "token":
            coin_key = noise.stream(key, position, Purpose.ACCEPT, step)
            self.coin = noise.coin(sl, coin_key, options.noise_dtype)
            counter = self._bonus_or_recovery(counter, noise.counter(position, Purpose.RECOVER, step))
        self.key = noise.threefry(key, *counter)
        self.rules = Rules.read(operands, index, options)

    def _bonus_or_recovery(self, bonus: noise.Words, recovery: noise.Words) -> noise.Words:
        """The row after the last draft samples a bonus token, and any other recovers."""
        first, second = (sl.where(self.team.lane == self.drafts, *pair) for pair in zip(bonus, recovery, strict=True))
        return first, second


class _Draft:
    """One draft and the target's row for it. The `bonus` row follows the last draft, and has none."""

    def __init__(self, request: _Request, index: Value) -> None:
        team, options = request.team, request.options
        self.request, self.index, self.rules = request, index, request.rules
        self.bonus = index == request.drafts
        self.token = sl.shuffle(request.draft, index)
        self.q = draft_row(team, request.index, index, options.vocab)
        key = sl.shuffle(request.key[0], index), sl.shuffle(request.key[1], index)
        self.noise = KeyedNoise(team, key, options.noise_dtype)
        raw = RawLogits(team, request.index, index, options.vocab)
        depth = _SEQUENTIAL_DEPTH if request.is_sequential else None
        self.task = RowTask(raw, options, exact=options.method != "coupled", rules=self.rules, depth=depth)
        self.row = self.task.row

    def _scan_beside(self, q: Probabilities) -> None:
        """Reads Q beside the logits, only to flag a NaN or +inf in it."""

        def fetch(tile: Tile) -> None:
            with sl.when(~self.bonus):
                q.prefetch(tile)

        def inspect(tile: Tile) -> None:
            with sl.when(~self.bonus):
                self.row.saw_non_finite.set(self.row.saw_non_finite | q.non_finite(tile).astype(U32))

        self.task.scan(inspect, fetch)

    def scan(self) -> None:
        if isinstance(self.q, Probabilities):
            self._scan_beside(self.q)
            return
        if isinstance(self.q, DraftSoftmax):
            is_flagged = ~self.bonus & (self.q.non_finite != 0)
            self.row.saw_non_finite.set(is_flagged.astype(U32))
        if isinstance(self.q, ListedProbabilities):
            self.row.saw_non_finite.set((~self.bonus & self.q.non_finite).astype(U32))
        self.task.scan()

    def _q_at_draft(self) -> Value:
        if isinstance(self.q, Probabilities):
            return self.q.pointer.load(self.token, where=self.token >= 0)
        return self.q.read(sl.maximum(self.token, 0), 1)()[0] if self.q else sl.constant(1, F32)

    def settle(self) -> tuple[Truncation, Value]:
        """Scans and truncates the row. Also returns P / Q at the draft."""
        row = self.row
        pending_level = row.level_at(self.token)  # This load and the next overlap the scan.
        q = self._q_at_draft()
        self.scan()
        level = pending_level()
        truncation = Truncation(row, self.rules)
        truncation.settle()
        is_kept = row.ranking.key(level, self.token) >= truncation.floor
        weight = row.weights.of(ranking.unsortable(level))
        p = sl.where(is_kept, weight * truncation.inverse_mass(), 0)
        is_possible = p > 0
        ratio = sl.where(self.rules.greedy, 1, p / sl.maximum(q, 0))
        return truncation, sl.where(is_possible, ratio, 0)

    def bound_noise(self, races: Value) -> None:
        """Most rows draw nothing, so the scan leaves this out."""
        with sl.when(races & (self.rules.k > SMALL_K)):
            self.noise.bound_all()


class _Recovery(Race):
    """The race on max(P - Q, 0) while `subtracts` holds, and otherwise on P.

    The residual is at most P, so the bounds from the scan serve, and only the groups that they leave are read again.
    """

    def __init__(self, draft: _Draft, truncation: Truncation) -> None:
        super().__init__(draft.row, draft.noise)
        self.draft = draft
        self.inverse_mass = truncation.inverse_mass()
        self.total_weight = as_weight(truncation.mass, self.noise.dtype)
        self.subtracts = Var(~draft.bonus & ~draft.rules.greedy)

    def _weigher(self, token: Value) -> Callable[[Value], Value]:
        draft = self.draft
        plain = super()._weigher(token)
        pending_q = draft.q.read(token, 1) if draft.q else lambda: [(token == draft.token).astype(F32)]

        def weigh(x: Value) -> Value:
            p = self.row.weights.of(x) * self.inverse_mass
            residual = sl.flush(sl.maximum(p - pending_q()[0], 0))
            log_weight = sl.log(residual.astype(self.noise.dtype) * self.total_weight)  # On the row's own scale.
            return sl.where(self.subtracts, log_weight, plain(x))

        return weigh


def _recover(race: _Recovery, truncation: Truncation, rejected: Value) -> None:
    """Races the residual of a rejected draft, and then P if that was empty."""
    again = Var(rejected)
    for _ in sl.repeat_while(again.get):
        likely_share = sl.where(race.subtracts, _LIKELY_RESIDUAL, 1, F32)
        truncation.draw_settled(race, likely_share)
        again.set(race.subtracts & (race.key == 0))
        race.subtracts.set(False)


def _by_token(draft: _Draft) -> Verdict:
    request = draft.request
    truncation, ratio = draft.settle()
    coin = sl.shuffle(request.coin, draft.index)
    status = draft.task.status()
    accepted = coin < ratio.astype(coin.dtype)
    race = _Recovery(draft, truncation)
    if request.is_sequential:
        with sl.when(accepted):
            _prefetch(request.team, request.index, draft.index + 1, request.options)
    draft.bound_noise(~accepted)
    _recover(race, truncation, ~accepted)
    return {CHANCE: accepted.astype(F32), STATUS: status, TOKEN: race.token}


def _by_coupling(draft: _Draft) -> Verdict:
    draft.task.scan_and_bound(draft.noise)
    race = Race(draft.row, draft.noise)
    Truncation(draft.row, draft.rules).draw(race)
    accepted = (race.token == draft.token) & (race.key != 0)
    return {CHANCE: accepted.astype(F32), STATUS: draft.task.status(), TOKEN: race.token}


def _for_block(draft: _Draft) -> Verdict:
    truncation, ratio = draft.settle()
    race = Race(draft.row, draft.noise)
    draft.bound_noise(draft.bonus)
    with sl.when(draft.bonus):
        truncation.draw_settled(race)
    floor = truncation.floor.get()
    return {
        TOP: draft.row.top,
        LEVEL: ranking.level_of(floor),
        LAST: draft.row.ranking.token(floor),
        INVERSE_MASS: truncation.inverse_mass(),
        CHANCE: ratio,
        STATUS: draft.task.status(),
        TOKEN: race.token,
    }


_METHODS = {"token": _by_token, "coupled": _by_coupling, "block": _for_block}


def _prefetch(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    RawLogits(team, request, draft_index, options.vocab).prefetch_first_tiles()


def _verdict(request: _Request, draft_index: Value) -> Verdict:
    return _METHODS[request.options.method](_Draft(request, draft_index))


def verify(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    """The verdict of a row that does not exist is zeros."""
    _prefetch(team, request, draft_index, options)
    shared = _Request(team, request, options)
    verdict = [Var(0, U32) for _ in range(VERDICT_WORDS)]
    with sl.when(draft_index <= shared.drafts):
        for word, value in _verdict(shared, draft_index).items():
            verdict[word].set(value.view(U32))
    team.results.verdicts.at(request, draft_index).store_run(0, verdict, where=team.leader)


def scan_alone(team: Team, request: Value, draft_index: Value, options: Options) -> None:
    shared = _Request(team, request, options)
    with sl.when(draft_index <= shared.drafts):
        _Draft(shared, draft_index).scan()


def verify_in_sequence(team: Team, request: Value, options: Options) -> list[Value]:
    """Lane j gets the words of row j's verdict from CHANCE on, which are zeros after a rejection."""
    index = Var(0, I32)
    goes_on = Var(True, BOOL)
    _prefetch(team, request, index.get(), options)
    shared = _Request(team, request, options, is_sequential=True)
    held = {word: Var(0, U32) for word in (CHANCE, STATUS, TOKEN)}
    for _ in sl.repeat_while(goes_on.get):
        verdict = _verdict(shared, index.get())
        for word, own in held.items():
            own.set(sl.where(team.lane == index, verdict[word].view(U32), own))
        accepted = verdict[CHANCE] != 0
        goes_on.set(accepted & (index < shared.drafts))
        index.set(index + 1)
        with sl.when(goes_on):
            team.sync()  # The next scan writes to its peers.
    return [own.get() for own in held.values()]
