"""Row loading: logits with the request's bias, penalties and mask applied on the way into registers."""

from __future__ import annotations

import math
from collections.abc import Callable

from pallas_kernels import tiles
from pallas_kernels.adjustments import Adjustments, bits_at
from pallas_kernels.layout import RUN
from pallas_kernels.noise import GROUP
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.language import U32, Value, Var
from pallas_kernels.team import Team
from pallas_kernels.tiles import Pending, Runs, Source, Tile, first_token, local_group

_APART = 3  # Adjusted tokens that a lane loads at once. Few groups have more.

Finish = Callable[[list[Value]], list[Value]]


def end_at(vocab: int, start: Value, values: list[Value], fill: float = -math.inf) -> list[Value]:
    """Blanks the padding in a run that straddles the end of the vocabulary."""
    if vocab % len(values) == 0:
        return values
    return [sl.where(start < vocab - i, x, fill) for i, x in enumerate(values)]


def _masked(values: list[Value], flags: list[Value]) -> list[Value]:
    return [sl.where(keep, x, -math.inf) for keep, x in zip(flags, values, strict=True)]


class RawLogits(Source):
    """The latest tile is remembered, so that two rows can share one read."""

    depth = 4

    def __init__(self, team: Team, request: Value, slot: Value, vocab: int) -> None:
        self.team, self.vocab, self.pointer = team, vocab, team.arrays["logits"].at(request, slot)
        self._latest: tuple[Tile, Runs] | None = None

    def started(self) -> RawLogits:
        """Sets the first loads going, so that they overlap whatever comes before the scan."""
        if self.team.layout.resident:
            self.read_tile(next(tiles.own_tiles(self.team)))
        else:
            tiles.prefetch(self.team, self.pointer, self.vocab)
        return self

    def anticipate(self, tile: Tile) -> None:
        tiles.prefetch_tile(self.team, self.pointer, self.vocab, tile, self.team.layout.ahead)

    def read(self, start: Value, count: int) -> Pending:
        values = self.pointer.load_run(start, count, stop=self.vocab, fill=-math.inf)
        return lambda: end_at(self.vocab, start, values)

    def read_tile(self, tile: Tile, apart: Callable[[list[Value]], None] | None = None) -> Runs:
        if self._latest is None or not (self._latest[0] is tile or self.team.layout.resident):
            self._latest = tile, super().read_tile(tile)
        return self._latest[1]


class ProcessedLogits(Source):
    """The logits that the filters see. Making one is a block-wide step."""

    def __init__(self, raw: RawLogits, request: Value, slot: Value, penalties: tuple[Value, ...]) -> None:
        team, arrays = raw.team, raw.team.arrays
        self.raw, self.team, self.vocab = raw, team, raw.vocab
        mask = arrays["mask"].at(request, slot) if "mask" in arrays else None
        self._flags = mask if mask and mask.dtype.itemsize == 1 else None
        self._bits = None if self._flags else mask
        self._bias = arrays["bias"].at(request) if "bias" in arrays else None
        self._adjustments = None
        if Adjustments.wanted(arrays):
            self._adjustments = Adjustments(team, request, slot, raw.vocab, penalties, self._bits)
        self.depth, self.reads_any_block = (2, False) if self._adjustments else (raw.depth, True)

    def anticipate(self, tile: Tile) -> None:
        self.raw.anticipate(tile)

    def _word(self, start: Value) -> Value | None:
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
        finish = self._process(start, count, local_group(self.team, start)[0])
        return lambda: finish(logits()) if word is None else _masked(finish(logits()), bits_at(word, start, count))

    def _take_apart(self, tile: Tile, bits: Var, allowed: Value | None) -> Pending:
        """Starts loading the next few tokens of `bits`, which loses them."""
        first, pending = first_token(self.team, tile.group), []
        for _ in range(_APART):
            # An id past the vocabulary loads nothing and gives -inf.
            token = sl.where(bits != 0, first + sl.trailing_zeros(bits), self.vocab)
            pending.append((token, self.raw.read(token, 1), self._process(token, 1, tile.group)))
            bits.set(bits & (bits - 1))

        def finish() -> list[Value]:
            values = [process(logit())[0] for _, logit, process in pending]
            live = [token < self.vocab for token, _, _ in pending]
            if allowed is not None:
                live = [ok & bits_at(allowed, token, 1)[0] for ok, (token, _, _) in zip(live, pending, strict=True)]
            return _masked(values, live)

        return finish

    def read_tile(self, tile: Tile, apart: Callable[[list[Value]], None] | None = None) -> Runs:
        """Adjusted tokens are few, so in a wide row they are set apart and the rest take a cheaper way."""
        team, allowed = self.team, self._word(first_token(self.team, tile.group))
        if not self._adjustments or apart is None or team.layout.height < 8:
            if self._adjustments and not team.layout.resident:
                return super().read_tile(tile)  # In two halves, to spare registers.
            steps = [self._process(start, RUN, local_group(team, start)[0]) for start in tile.starts]
            runs = [finish(run) for finish, run in zip(steps, self.raw.read_tile(tile), strict=True)]
            return runs if allowed is None else list(map(_masked, runs, tile.flags(allowed)))

        touched = self._adjustments.touched(tile.group)
        steps, runs, bits = [self._process(x, RUN, None) for x in tile.starts], self.raw.read_tile(tile), Var(touched)
        apart(self._take_apart(tile, bits, allowed)())
        for _ in sl.repeat_while(lambda: bits != 0):
            apart(self._take_apart(tile, bits, allowed)())
        plain = tile.flags(~touched if allowed is None else allowed & ~touched)
        return [_masked(finish(run), flags) for finish, run, flags in zip(steps, runs, plain, strict=True)]
