"""Bytes and collectives of PyTorch calls whose vocabulary is split over processes, which use gloo on loopback.

It measures no time. Bytes are the sizes of the collectives' results on one rank.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from absl import flags

import jsampler.torch as jt
from benchmarks import cases, reporting
from benchmarks.cases import Filter

_BATCH = flags.DEFINE_integer("batch", 256, "B.")
_RANKS = flags.DEFINE_integer("ranks", 4, "How many processes the vocabulary is split over.")


def _calls(share: torch.Tensor) -> Iterator[tuple[str, Callable[[], Any]]]:
    group = dist.group.WORLD
    draw = functools.partial(jt.sample, 0, share, position=0, group=group)
    for only in (Filter(50, 0.9), Filter(), Filter(p=0.9)):
        yield f"sample, {only}", functools.partial(draw, jt.SamplingParams(cases.TEMPERATURE, *only))
    tokens, share = draw().tokens, share.clone().requires_grad_()
    yield "top_logprobs, 20", lambda: jt.top_logprobs(share.detach(), tokens, 20, group=group)
    yield "token_logprobs", lambda: jt.token_logprobs(share, tokens, group=group)
    yield "token_logprobs and its gradient", lambda: jt.token_logprobs(share, tokens, group=group).sum().backward()


def _count(rank: int, ranks: int, batch: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    distinct = torch.from_numpy(cases.host_rows("zipf", cases.WIDE)).bfloat16()
    whole, rows = distinct[torch.arange(batch) % len(distinct)], []
    for name, call in _calls(whole.chunk(ranks, -1)[rank].contiguous()):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
            call()
        size = sum(part.nbytes for gather in gathers.call_args_list for part in gather.args[0])
        rows.append({
            "call": name, "collectives": gathers.call_count, "bytes": size,
            "bfloat16 all-gather / ours": whole.nbytes / size,
        })  # fmt: skip
    torch.save(rows, f"{folder}/{rank}")
    dist.destroy_process_group()


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_count, (_RANKS.value, _BATCH.value, folder), _RANKS.value)
        reporting.report(torch.load(f"{folder}/0"))
