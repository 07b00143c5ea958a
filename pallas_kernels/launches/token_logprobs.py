"""`token_logprobs` from one read of the logits, and its gradient from one more read and a write."""

from __future__ import annotations

import math

from pallas_kernels.block.layout import EXCHANGE_PAIRS, FULL_HEIGHT, Layout
from pallas_kernels.block.planning import Plan
from pallas_kernels.block.reductions import Max, Sum
from pallas_kernels.block.team import Team
from pallas_kernels.load.scored import ScoredRow
from pallas_kernels.select import ranking
from pallas_kernels.select.weights import UNIT, as_mass
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import BOOL, F32, I32, U32, U64, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options

MAX_CHOSEN = 256  # A thread for each.

_LN_2 = math.log(2)


class _Softmax:
    """A row's largest logit, the sum of its weights, and the sum of each weight times its exponent in base 2.

    Each thread keeps its sums relative to its own largest logit so far (Milakov and Gimelshein, 2018).
    """

    def __init__(self, row: ScoredRow, entropy: bool) -> None:
        self.row, self.top, self.mass, self.moment = row, Var(-math.inf, F32), Var(0, F32), Var(0, F32)
        for runs in row.sweep(row.vocab):
            values = [x for _, run in runs for x in run]
            self._raise_top(sl.tree(sl.maximum_or_nan, [*values, self.top]))
            exponents = [row.exponent(x, self.top) for x in values]
            weights = [sl.fast_exp2(z) for z in exponents]
            self.mass.set(self.mass + sl.total(weights))
            if entropy:
                self.moment.set(self.moment + sl.total([w * z for w, z in zip(weights, exponents, strict=True)]))
        team = row.team
        level, any_nan = team.reduce(Max(ranking.sortable(self.top)), Max((~(self.top == self.top)).astype(U32)))
        self.has_nan = any_nan != 0
        self._raise_top(ranking.unsortable(level))
        sums = team.reduce(*[Sum(as_mass(sl.absolute(x))) for x in (self.mass, self.moment)])
        self.mass.set(sums[0].astype(F32) / UNIT)
        self.moment.set(sums[1].astype(F32) / -UNIT)

    def _raise_top(self, top: Value) -> None:
        shift = self.row.exponent(self.top, top)
        weight = sl.fast_exp2(shift)
        self.moment.set(sl.fma(shift, self.mass, self.moment) * weight)
        self.mass.set(self.mass * weight)
        self.top.set(top)

    def keep_ties(self, only_first: Value) -> Value:
        """Gives all the mass to the tokens that tie for the top, in a second read. Returns the first one's id."""
        first, count, top = Var(self.row.vocab, I32), Var(0, U32), sl.flush(self.top)
        for runs in self.row.sweep(self.row.vocab):
            for start, run in runs:
                for i, x in enumerate(run):
                    first.set(sl.where(sl.flush(x) == top, sl.minimum(first, start + i), first))
                    count.set(count + (x == top).astype(U32))
        lowest, ties = self.row.team.reduce(Max(~first.view(U32)), Sum(count.get()))
        self.mass.set(sl.where(only_first, 1, ties.astype(F32)))
        self.moment.set(0)
        return (~lowest).view(I32)


def _score(team: Team, request: Value, index: Value, options: Options) -> None:
    row, results = ScoredRow(team, request, options), team.results
    softmax = _Softmax(row, options.return_entropy)
    top = softmax.top.get()
    bad = softmax.has_nan | row.rules.bad
    keeps_one, first = sl.constant(False, BOOL), Var(0, I32)
    if options.logprobs_mode.startswith("processed") and team.operands.kept is None:
        keeps_one = row.rules.greedy | (top == math.inf)
    with sl.when(keeps_one | (top == math.inf)):
        first.set(softmax.keep_ties(keeps_one))

    mass = sl.where(top > -math.inf, softmax.mass, 1)
    log_mass = sl.where(bad, math.nan, sl.log(mass))
    mean = softmax.moment * _LN_2 / mass
    for place in team.share_of(team.operands.tokens.shape[-1]):
        token, x = row.chosen(place)
        z = sl.where((x == top) | keeps_one, 0, (x - top) * row.scale)
        is_kept = (x > -math.inf) & (~keeps_one | (token == first))
        results.values.at(request, index).store(place, sl.where(is_kept, z, -math.inf) - log_mass)
    if options.return_entropy:
        results.entropy.at(request, index).store(0, log_mass - mean, where=team.leader)
    gate = sl.where(bad, math.nan, (~keeps_one & (sl.absolute(top) < math.inf)).astype(F32))
    results.normaliser.at(request, index).store_run(0, [top, 1 / mass, mean, gate], where=team.leader)


def _pull_back(team: Team, request: Value, index: Value, options: Options) -> None:
    """With p for the probabilities, the gradient is `scale * (cotangents - p * (their sum + e * (z - mean z)))`."""
    row, operands = ScoredRow(team, request, options), team.operands
    ids, amounts = team.shared["ids"], team.shared["amounts"]
    assert operands.cotangent is not None
    count = operands.tokens.shape[-1]
    width = operands.logits.shape[-1]
    out = team.results.gradient.at(request, index)
    top, inverse_mass, mean, gate = operands.normaliser.at(request, index).load_run(0, 4)
    floor = sl.where(gate > 0, -math.inf, math.inf, F32)  # No token of a row with a closed gate is above it.
    by_entropy = operands.entropy_cotangent and operands.entropy_cotangent.item(request, index)

    token, logit = Var(row.vocab, I32), Var(-math.inf, F32)
    for place in team.share_of(count):
        chosen, x = row.chosen(place)
        token.set(chosen)
        logit.set(x)
        ids.store(place, chosen)
        amounts.store(place, sl.where(x > floor, operands.cotangent.at(request, index).load(place), 0))
    sl.sync()
    total, own = Var(0, F32), Var(0, F32)
    for place in sl.loop(0, count):
        amount = amounts.load(place)
        total.set(total + amount)
        own.set(own + sl.where(ids.load(place) == token, amount, 0))

    def slope(x: Value, direct: Value | float = 0) -> Value:
        z = row.exponent(x, top)
        pull = total if by_entropy is None else sl.fma(by_entropy, z * _LN_2 - mean, total)
        return sl.where(x > floor, direct - sl.fast_exp2(z) * (inverse_mass * pull), 0) * (gate * row.scale)

    for runs in row.sweep(width):
        for start, run in runs:
            out.store_run(start, [slope(x) for x in run], stop=width)
    sl.sync()  # The chosen tokens are written again, and that must come second.
    out.store(token, slope(logit, own), where=token < row.vocab)


def plan_token_logprobs(plan: Plan) -> None:
    """One layout for every card and batch, so that the sums have the same bits on all."""
    operands, (requests, _, width) = plan.operands, plan.operands.shape
    layout, dtype = Layout(width, FULL_HEIGHT, 1, MAX_CHOSEN), operands.logits.dtype
    if operands.cotangent is not None:
        gradient = ArraySpec((requests, 1, width), dtype)
        memory = {"ids": Allocation(MAX_CHOSEN, I32), "amounts": Allocation(MAX_CHOSEN, F32)}
        return plan.launch("logprobs_gradient", _pull_back, Results(gradient=gradient), layout, lambda _: memory)
    outputs = Results(
        values=ArraySpec((requests, 1, operands.tokens.shape[-1]), F32),
        entropy=ArraySpec((requests, 1), F32) if plan.options.return_entropy else None,
        normaliser=ArraySpec((requests, 1, 4), F32),
    )
    memory = {"block_exchange": Allocation(2 * EXCHANGE_PAIRS * layout.warps, U64)}
    return plan.launch("logprobs", _score, outputs, layout, lambda _: memory)
