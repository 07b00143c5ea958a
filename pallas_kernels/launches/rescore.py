"""The exact logits of the tokens that the screen left. The others are copied, or left for a mask to hide."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

from pallas_kernels.block.layout import ceil_div
from pallas_kernels.load.dot import dot
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Kernel, Thread
from pallas_kernels.simt.language import F32, U32, Value, Var
from pallas_kernels.simt.memory import ArraySpec

_WARPS = 8  # In a block.
_MOST_TEAMS = 16  # Of 32 warps, for each row.
_WORDS_IN_FLIGHT = 10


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


def _rescore(thread: Thread, teams: int) -> None:
    """Likely tokens have neighbouring ids. So a warp takes one bit of many words, and not all the bits of a few."""
    arrays, lane, warp = thread.arrays, thread.index % 32, thread.task * _WARPS + thread.index // 32
    row, team, bit = warp // (32 * teams), warp // 32 % teams, warp % 32
    words, depth, stride = arrays["candidates"].shape[1], arrays["weight"].shape[1], 32 * teams
    in_flight = min(_WORDS_IN_FLIGHT, ceil_div(words, stride))
    for first in sl.loop(team * 32, words, stride * in_flight):
        places = [first + lane + i * stride for i in range(in_flight)]
        loaded = [arrays["candidates"].at(row).load(place, where=place < words).view(U32) for place in places]
        if "others" in arrays:
            _copy_others(
                thread, row, [first + bit + i * stride for i in range(in_flight)], [sl.shuffle(x, bit) for x in loaded]
            )
        mine = Var(sl.tree(operator.or_, [(word >> bit.view(U32) & 1) << i for i, word in enumerate(loaded)]))
        for _ in sl.repeat_while(lambda: sl.ballot(mine != 0) != 0):  # noqa: B023
            owner = sl.trailing_zeros(sl.ballot(mine != 0))
            token = (first + owner + sl.trailing_zeros(sl.shuffle(mine.get(), owner)) * stride) * 32 + bit
            mine.set(sl.where(lane == owner, mine & (mine - 1), mine))
            bias = arrays["bias"].at().load(token) if "bias" in arrays else 0
            logit = dot(arrays["weight"].at(token), arrays["hidden"].at(row), depth, lane)
            arrays["logits"].at(row).store(token, logit + bias, where=lane == 0)


def rescore_kernels(arrays: Mapping[str, ArraySpec]) -> list[Kernel]:
    """From `hidden`, `weight`, any `bias` and `others`, and the bits `candidates`, all below V, to `logits`."""
    (rows, words), vocab = arrays["candidates"].shape, arrays["weight"].shape[0]
    teams, logits = min(_MOST_TEAMS, ceil_div(words, 32)), ArraySpec((rows, vocab), F32, scratch="others" not in arrays)
    body, tasks = functools.partial(_rescore, teams=teams), rows * teams * 32 // _WARPS
    return [Kernel("rescore", body, dict(arrays), {"logits": logits}, {}, tasks, cluster=1, threads=32 * _WARPS)]
