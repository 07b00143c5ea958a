"""How long the first call of a shape takes, with empty caches and then with those that it left on disk.

    python -m benchmarks startup

Each figure comes from a fresh process, once its inputs are on the device.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from typing import Any

import jax
import numpy as np

import jsampler
from benchmarks import peers, reporting
from benchmarks.cases import WIDE

_DIRECT = "sample, from PyTorch"
_PARAMS = jsampler.SamplingParams(top_k=50, top_p=0.9)  # Without a filter, less would be compiled.


def _first_call(name: str, batch: int, vocab: int, cache: str) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    key, x = jsampler.seed_keys(0), jax.device_put(np.zeros((batch, vocab), np.float32)) + 1
    drafts, target = np.zeros((batch, 4), np.int32), jax.numpy.stack([x] * 5, 1)
    history, probs = jsampler.History.from_tokens(drafts, None, vocab), target[:, :4]
    calls: dict[str, Any] = {
        "topk_gumbel_sample": lambda: jsampler.topk_gumbel_sample(x, x),
        "sample": lambda: jsampler.sample(key, x, _PARAMS),
        "sample, all options": lambda: jsampler.sample(
            key, x, _PARAMS, history=history, mask=history.seen, num_logprobs=5
        ),
        "draft": lambda: jsampler.draft(key, x, _PARAMS, step=0),
        "rejection_sample": lambda: jsampler.rejection_sample(key, target, drafts, probs, _PARAMS),
    }
    jax.block_until_ready((history, probs))
    start = time.perf_counter()
    jax.block_until_ready(calls[name]())
    return time.perf_counter() - start


def _first_direct_call(name: str, batch: int, vocab: int, cache: str) -> float:
    import torch

    import jsampler.torch as jt

    os.environ["JSAMPLER_CACHE_DIR"] = cache
    x = torch.zeros(batch, vocab, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    jt.sample(0, x, _PARAMS, position=0).tokens.tolist()
    return time.perf_counter() - start


def main(_: list[str]) -> None:
    shapes = [("topk_gumbel_sample", 32, 2048), ("sample", 1, WIDE), ("sample", 256, WIDE)]
    shapes += [(name, 32, WIDE) for name in ("sample, all options", "draft", "rejection_sample")]
    if peers.gpu_peer("torch"):
        shapes.append((_DIRECT, 32, WIDE))
    rows: list[dict[str, Any]] = [{"call": name, "B": batch, "V": vocab} for name, batch, vocab in shapes]
    workers, spawn = max(1, (os.cpu_count() or 1) // 2), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        for column in reporting.progress(("first call, s", "from the cache, s"), "passes"):
            with concurrent.futures.ProcessPoolExecutor(workers, spawn, max_tasks_per_child=1) as pool:
                futures = [
                    pool.submit(_first_direct_call if shape[0] == _DIRECT else _first_call, *shape, cache)
                    for shape in shapes
                ]
                for row, future in zip(rows, futures, strict=True):
                    row[column] = future.result()
    reporting.report(rows)
