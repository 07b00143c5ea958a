"""The exact logits of candidate tokens and, after a screen, whether their weights are still those that it bounded."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.output_layer import checksum
from pallas_kernels.output_layer.dot import add_products, dot
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.language import F32, I32, U32, Value, Var
from pallas_kernels.simt.memory import ArraySpec, Pointer
from pallas_kernels.spec.options import Status

_WARPS = 4  # In a block: the fewest that Mosaic takes. A block holds its registers until its last warp ends.
_MOST_TEAMS = 16  # Of 32 warps, for each row.
_WORDS_IN_FLIGHT = 10
_FLAG_THREADS = 32 * _MOST_TEAMS // 4  # Each reads what four warps found.


def _dot_and_checksum(weights: Pointer, state: Pointer, depth: int, lane: Value) -> tuple[Value, Value]:
    """Both from one reading of the weights. Every lane gets the same bits."""
    total, terms = Var(0, F32), Var(0, U32)

    def add_term(start: Value, run: list[Value]) -> None:
        terms.set(terms + checksum.term([x.view(U32) for x in run], start.view(U32)))

    lane = sl.opaque(lane)  # Or each run's offsets would be kept from token to token, in up to 30 registers.
    add_products(total, weights, state, depth, lane, add_term)
    found = checksum.shortened(sl.warp_reduce("add", terms.get()))
    return sl.across_warp(operator.add, total.get()), found.view(I32).astype(F32)


def _copy_others(thread: Thread, row: Value, places: list[Value], words: list[Value]) -> None:
    """A warp takes the tokens of `words` whose bits are clear."""
    others, lane = thread.arrays["others"], thread.index % 32
    tokens = [place * 32 + lane for place in places]
    live = [
        (token < others.shape[1]) & (word >> lane.view(U32) & 1 == 0) for token, word in zip(tokens, words, strict=True)
    ]
    values = [others.at(row).load(token, where=copies) for token, copies in zip(tokens, live, strict=True)]
    for token, x, copies in zip(tokens, values, live, strict=True):
        thread.arrays["logits"].at(row).store(token, x, where=copies)


def _logit(thread: Thread, row: Value, token: Value, changed: Var) -> Value:
    arrays, lane, depth = thread.arrays, thread.index % 32, thread.arrays["weight"].shape[1]
    own = arrays["token_rows"].item(token) if "token_rows" in arrays else token
    bias = arrays["bias"].at().load(own) if "bias" in arrays else 0
    weights, state = arrays["weight"].at(own), arrays["hidden"].at(row)
    if "rows" not in arrays:
        return dot(weights, state, depth, sl.opaque(lane)) + bias
    expected = arrays["rows"].at(own).load(3)
    logit, found = _dot_and_checksum(weights, state, depth, lane)
    if "others" in arrays:  # A changed token must not raise a floor above its own bound, and so go unseen.
        return sl.where(found == expected, logit + bias, -math.inf)
    changed.set(sl.where(found == expected, changed.get(), 1))
    return logit + bias


def _rescore(thread: Thread, teams: int) -> None:
    """Likely tokens have neighbouring ids. So a warp takes one bit of many words, and not all the bits of a few."""
    arrays, lane = thread.arrays, thread.index % 32
    warp = thread.task * _WARPS + thread.index // 32
    row, team, bit = warp // (32 * teams), warp // 32 % teams, warp % 32
    words, stride = arrays["candidates"].shape[1], 32 * teams
    in_flight = min(_WORDS_IN_FLIGHT, ceil_div(words, stride))
    changed = Var(0, I32)
    for first in sl.loop(team * 32, words, stride * in_flight):
        places = [first + lane + i * stride for i in range(in_flight)]
        loaded = [arrays["candidates"].at(row).load(place, where=place < words).view(U32) for place in places]
        if "others" in arrays:
            own_places = [first + bit + i * stride for i in range(in_flight)]
            _copy_others(thread, row, own_places, [sl.shuffle(x, bit) for x in loaded])
        mine = Var(sl.tree(operator.or_, [(word >> bit.view(U32) & 1) << i for i, word in enumerate(loaded)]))
        for _ in sl.repeat_while(lambda: sl.ballot(mine != 0) != 0):  # noqa: B023
            owner = sl.trailing_zeros(sl.ballot(mine != 0))
            token = (first + owner + sl.trailing_zeros(sl.shuffle(mine.get(), owner)) * stride) * 32 + bit
            mine.set(sl.where(lane == owner, mine & (mine - 1), mine))
            arrays["logits"].at(row).store(token, _logit(thread, row, token, changed), where=lane == 0)
    if "changed" in arrays:
        arrays["changed"].at(row).store(team * 32 + bit, changed.get(), where=lane == 0)


def warps_for(words: int) -> int:
    """How many share a row of candidates. `changed` has a column for each."""
    return 32 * min(_MOST_TEAMS, ceil_div(words, 32))


def rescore_kernels(arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    """From `hidden`, `weight`, any `bias`, the `rows` of `Quantised` and the bits `candidates`, all below V.

    Without `others`, the results are `logits`, which mean nothing but at the candidates, and `changed`, a row of which
    is all 0 unless a candidate's checksum differs. With `others`, which are lower bounds, the one result is a copy of
    them with the candidates' logits, or -inf where the checksum differs.

    A draft has no `rows`, and gets the `logits` alone. Its `token_rows` may name each token's row of the weights.
    """
    (rows, words), vocab = arrays["candidates"].shape, arrays.get("token_rows", arrays["weight"]).shape[0]
    warps = warps_for(words)
    outputs = {"logits": ArraySpec((rows, vocab), F32, scratch="others" not in arrays)}
    if "rows" in arrays and "others" not in arrays:
        outputs["changed"] = ArraySpec((rows, warps), I32)
    body = functools.partial(_rescore, teams=warps // 32)
    tasks = rows * warps // _WARPS
    return [Kernel("rescore", body, dict(arrays), outputs, {}, tasks, cluster=1, threads=32 * _WARPS)]


def _flag(thread: Thread) -> None:
    arrays, row = thread.arrays, thread.task
    status = arrays["status"].item(row)
    changed = arrays["changed"].at(row).load_run(thread.index * 4, 4, stop=arrays["changed"].shape[1])
    is_stale = sl.sync_count(sl.tree(operator.or_, changed) != 0) > 0
    flagged = sl.where(is_stale, status | int(Status.STALE), status)
    arrays["flagged"].at(row).store(0, flagged, where=thread.index == 0)


def flag_kernels(arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    """From a draw's `status`, and the rescoring's `changed`, to the status with `STALE` in the rows that changed."""
    rows = arrays["status"].shape[0]
    outputs = {"flagged": ArraySpec((rows,), I32)}
    return [Kernel("flag_stale", _flag, dict(arrays), outputs, {}, rows, cluster=1, threads=_FLAG_THREADS)]
