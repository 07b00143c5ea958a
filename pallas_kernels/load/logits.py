"""Logits, with the request's bias, penalties and mask applied on the way into registers."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Self

from pallas_kernels.block.layout import FULL_HEIGHT, RUN
from pallas_kernels.block.team import Team
from pallas_kernels.block.tiles import Runs, Tile, first_token, local_group, own_tiles
from pallas_kernels.load.additions import bits_at
from pallas_kernels.load.adjustments import Adjustments
from pallas_kernels.load.cap_table import CapTable
from pallas_kernels.load.request import Penalties
from pallas_kernels.load.source import Pending, Source, StoredLogits, TakeApart, end_at, stored_row
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import U32, Value, Var
from pallas_kernels.simt.memory import Array
from pallas_kernels.spec.noise import GROUP
from pallas_kernels.spec.soft_cap import SoftCap

_APART = 3  # Adjusted tokens that a lane loads at once. Few groups have more.

Finish = Callable[[list[Value]], list[Value]]
Step = Callable[[Value], Value]


def _after(steps: list[Step], x: Value) -> Value:
    for step in steps:
        x = step(x)
    return x


def _masked(values: list[Value], flags: list[Value]) -> list[Value]:
    return [sl.where(keep, x, -math.inf) for keep, x in zip(flags, values, strict=True)]


class RawLogits(StoredLogits):
    """One row of a request, after any soft cap. The latest tile is remembered, so that two rows share one read.

    A row of bounds on logits takes the step `loosen` before the cap.
    """

    def __init__(
        self,
        team: Team,
        request: Value,
        draft_index: Value,
        vocab: int,
        rows: Array | None = None,
        loosen: Step = lambda x: x,
    ) -> None:
        super().__init__(team, stored_row(team.operands, rows or team.operands.logits, request, draft_index), vocab)
        self.request, self.draft_index = request, draft_index
        self._latest: tuple[Tile, Runs] | None = None
        self.steps: list[Step] = []
        if team.operands.soft_cap:
            amount = team.operands.soft_cap.item(request)
            cap = CapTable(team, amount) if "caps" in team.shared else SoftCap(sl, amount)
            self.steps = [loosen, cap.with_bans, cap.squashed]

    def read(self, start: Value, count: int) -> Pending:
        stored = super().read(start, count)
        return lambda: [_after(self.steps, x) for x in stored()]

    def started(self) -> Self:
        """Sets the first loads going, so that they overlap whatever comes before the scan."""
        if self.team.layout.resident:
            self.read_tile(next(own_tiles(self.team)))
        else:
            self.prefetch_first_tiles()
        return self

    def read_tile(self, tile: Tile, apart: TakeApart | None = None) -> Runs:
        if self._latest is None or not (self._latest[0] is tile or self.team.layout.resident):
            self._latest = tile, super().read_tile(tile)
        return self._latest[1]


class ProcessedLogits(Source):
    """The logits that the filters see. Making one is a block-wide step."""

    def __init__(self, raw: RawLogits, penalties: Penalties | None) -> None:
        self.raw, self.team, self.vocab = raw, raw.team, raw.vocab
        self._raw_apart = raw  # For the tokens that are set apart, which `before_cap` leaves capped.
        operands, request = raw.team.operands, raw.request
        mask = operands.mask and operands.mask.at(request, raw.draft_index)
        self._flags = mask if mask and mask.dtype.itemsize == 1 else None
        self._bits = None if self._flags else mask
        self._bias = operands.bias and operands.bias.at(request)
        if operands.row_bias:
            self._bias = operands.row_bias.at(request, raw.draft_index)
        self._adjustments = None
        self.depth = raw.depth
        if Adjustments.wanted(operands):
            self._adjustments = Adjustments(raw.team, request, raw.draft_index, raw.vocab, penalties, self._bits)
            self.depth, self.reads_any_block = 2, False

    def over(self, raw: RawLogits) -> ProcessedLogits:
        """The same steps, on other values of the request's tokens."""
        twin = copy.copy(self)
        twin.raw = twin._raw_apart = raw
        return twin

    def unadjusted(self) -> ProcessedLogits | None:
        """The row with its soft cap and its mask alone, or None if it has no other step."""
        if not self._bias and not self._adjustments:
            return None
        twin = copy.copy(self)
        twin._bias = twin._adjustments = None
        return twin

    def before_cap(self) -> tuple[Source, Step] | None:
        """The row without its soft cap, and the cap, if the greatest capped value is always the cap of the greatest.

        It serves a scan alone, in which adjusted tokens are set apart with their final values.
        """
        if not self.raw.steps or self._bias or (self._adjustments and self.team.layout.height != FULL_HEIGHT):
            return None
        raw, steps = copy.copy(self.raw), self.raw.steps
        early = 0 if raw.pointer.dtype.itemsize == 2 else -1  # Only float32 has finite values below a ban.
        raw.steps = steps[:early]
        twin = copy.copy(self)
        twin.raw = raw
        return twin, functools.partial(_after, steps[early:])

    def anticipate(self, tile: Tile) -> None:
        self.raw.anticipate(tile)

    def _word(self, start: Value) -> Value | None:
        """The packed mask of the group of `start`."""
        return None if self._bits is None else self._bits.load(start // GROUP, where=start < self.vocab).view(U32)

    def _process(self, start: Value, count: int, group: Value | None) -> Finish:
        """Every step but a packed mask. The adjustments need the tokens' `group`, and are left out without it."""
        bias = self._bias and self._bias.load_run(start, count, stop=self.vocab)
        adjust = None if group is None or not self._adjustments else self._adjustments.read(start, group, count)
        flags = self._flags and self._flags.load_run(start, count, stop=self.vocab)

        def finish(values: list[Value]) -> list[Value]:
            if bias:
                values = [x + b for x, b in zip(values, bias, strict=True)]
            if adjust:
                values = adjust(values)
            if flags:  # Last, so that a masked NaN or +inf leaves no trace.
                values = _masked(values, [flag != 0 for flag in flags])
            return end_at(self.vocab, start, values) if bias or adjust else values

        return finish

    def read(self, start: Value, count: int) -> Pending:
        logits, word = self.raw.read(start, count), self._word(start)
        process = self._process(start, count, local_group(self.team, start)[0])

        def finish() -> list[Value]:
            values = process(logits())
            return values if word is None else _masked(values, bits_at(word, start, count))

        return finish

    def read_tile(self, tile: Tile, apart: TakeApart | None = None) -> Runs:
        team = self.team
        allowed = self._word(first_token(team, tile.group))
        if self._adjustments and apart and team.layout.height == FULL_HEIGHT:
            return self._read_tile_apart(tile, self._adjustments.touched(tile.group), allowed, apart)
        if self._adjustments and not team.layout.resident:
            return super().read_tile(tile)  # In two halves, to spare registers.
        steps = [self._process(start, RUN, local_group(team, start)[0]) for start in tile.starts]
        runs = [finish(run) for finish, run in zip(steps, self.raw.read_tile(tile), strict=True)]
        return runs if allowed is None else list(map(_masked, runs, tile.flags(allowed)))

    def _read_tile_apart(self, tile: Tile, touched: Value, allowed: Value | None, apart: TakeApart) -> Runs:
        """Adjusted tokens are few, so in a wide row they are set apart and the rest take a cheaper way."""
        steps = [self._process(start, RUN, None) for start in tile.starts]
        runs = self.raw.read_tile(tile)
        remaining = Var(touched)
        apart(self._next_adjusted(tile, remaining, allowed))  # Outside the loop, so that it overlaps the tile's loads.
        for _ in sl.repeat_while(lambda: remaining != 0):
            apart(self._next_adjusted(tile, remaining, allowed))
        plain = tile.flags(~touched if allowed is None else allowed & ~touched)
        return [_masked(finish(run), flags) for finish, run, flags in zip(steps, runs, plain, strict=True)]

    def _next_adjusted(self, tile: Tile, remaining: Var, allowed: Value | None) -> list[Value]:
        """The values of the next few tokens of `remaining`, which loses them."""
        first, tokens, in_flight = first_token(self.team, tile.group), [], []
        for _ in range(_APART):
            # An id past the vocabulary loads nothing and gives -inf.
            token = sl.where(remaining != 0, first + sl.trailing_zeros(remaining), self.vocab)
            tokens.append(token)
            in_flight.append((self._raw_apart.read(token, 1), self._process(token, 1, tile.group)))
            remaining.set(remaining & (remaining - 1))
        values = [process(logit())[0] for logit, process in in_flight]
        live = [token < self.vocab for token in tokens]
        if allowed is not None:
            live = [inside & bits_at(allowed, token, 1)[0] for inside, token in zip(live, tokens, strict=True)]
        return _masked(values, live)
