"""The GPU memory that `jsampler.torch` adds while PyTorch holds 90% of the card.

python -m benchmarks neighbour
"""

from __future__ import annotations

import contextlib

import torch
from absl import app

import jsampler.torch as jt
from benchmarks import reporting
from benchmarks.cases import WIDE


def _outside_pytorch() -> int:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def main(_: list[str]) -> None:
    if not torch.cuda.is_available():
        raise app.UsageError("this needs a GPU")
    held = torch.empty(int(0.9 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
    logits, params = torch.randn(256, WIDE, device="cuda"), jt.SamplingParams(0.9, 50, 0.9)
    allowed, rows = logits.topk(50).indices, []
    before = _outside_pytorch()
    for name, route in (("a plain call", contextlib.nullcontext), ("a call through DLPack", jt.force_dlpack)):
        with route():
            tokens = jt.sample(0, logits, params, position=0).tokens
        if not (tokens[:, None] == allowed).any(1).all():
            raise AssertionError("a token is outside the top k")
        added = (_outside_pytorch() - before) / 1e6
        rows.append({"after": name, "PyTorch holds, GB": held.nbytes / 1e9, "added so far, MB": added})
    reporting.report(rows)
