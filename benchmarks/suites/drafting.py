"""Times `draft_from_hidden` against the plain product followed by `draft`, in CUDA graphs.

Random weights flatter a low-bit layer, so read these figures beside those of the suite `acceptance`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import torch
from absl import app, flags

import jsampler.torch as jt
from benchmarks import cases, reporting, timing

_DEPTHS = flags.DEFINE_list("depths", ["4096", "1024"], "H of the layers.")
_BATCHES = flags.DEFINE_list("batches", ["1", "8", "64", "128"], "Rows in a call.")

_FILTERS = {"k=20, p=0.8": jt.SamplingParams(0.7, 20, 0.8), "p=0.95": jt.SamplingParams(1.0, top_p=0.95)}
_COPIES = 6  # Of the 2-bit codes, or those of a small layer would stay in the L2 cache.
_FLOAT8 = torch.float8_e4m3fn


def _prepare(weight: torch.Tensor) -> tuple[jt.DraftLayer[torch.Tensor], dict[str, Any]]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds = timing.wall_time(lambda _: jt.prepare_draft_layer(weight).quantised.rows, 1, 1) / 1e6
    layer = jt.prepare_draft_layer(weight)
    return layer, {
        "prepare, s": seconds,
        "its peak MiB": (torch.cuda.max_memory_allocated() - before) / 2**20,
        "bytes a weight": sum(x.nbytes for x in layer.quantised) / weight.numel(),
    }


def _sides(layer: jt.DraftLayer[torch.Tensor], narrow: torch.Tensor, batch: int, params: jt.SamplingParams) -> Any:
    states = torch.randn(_COPIES, batch, layer.weight.shape[1], device="cuda", dtype=torch.bfloat16)
    layers = [layer._replace(quantised=jax.tree.map(torch.clone, layer.quantised)) for _ in states]
    one, draft = torch.ones((), device="cuda"), functools.partial(jt.draft, 0, params=params, step=0, max_probs=512)

    def by_float8(i: int) -> Any:
        return draft(torch._scaled_mm(states[i].to(_FLOAT8), narrow.T, one, one, out_dtype=torch.bfloat16), position=i)

    return {
        "jsampler": lambda i: jt.draft_from_hidden(0, states[i], layers[i], params, position=i, step=0),
        "cuBLAS and draft": lambda i: draft(states[i] @ layer.weight.T, position=i),
        "float8 and draft": by_float8,
    }


def _rows() -> Iterator[dict[str, Any]]:
    for depth in map(int, _DEPTHS.value):
        torch.manual_seed(0)
        weight = torch.randn(cases.WIDE, depth, device="cuda", dtype=torch.bfloat16).mul_(4 / depth**0.5)
        (layer, costs), narrow = _prepare(weight), weight.to(_FLOAT8)
        yield {"H": depth, **costs}
        for (name, params), batch in itertools.product(_FILTERS.items(), map(int, _BATCHES.value)):
            sides = _sides(layer, narrow, batch, params)
            times = {side: timing.graph_time(call, _COPIES) for side, call in sides.items()}
            yield {
                "H": depth, "filter": name, "B": batch, **{f"{side}, us": time for side, time in times.items()},
                "ratio": times["cuBLAS and draft"] / times["jsampler"],
                "kernels": timing.kernel_times(sides["jsampler"], _COPIES) if timing.on_gpu() else {},
            }  # fmt: skip


def main(_: list[str]) -> None:
    if not torch.cuda.is_available():
        raise app.UsageError("PyTorch finds no GPU")
    reporting.report(reporting.collect(_rows()))
