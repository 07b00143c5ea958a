"""Whether the helpers' time and memory level off in an eager loop whose lengths and batch sizes keep changing.

    python -m benchmarks growth [--library=torch]

A step builds a history, appends to it, resets a row, and makes the three masks. Memory is the process's peak.
"""

from __future__ import annotations

import importlib
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import flags

from benchmarks import reporting

_LIBRARY = flags.DEFINE_enum("library", "jax", ["jax", "torch"], "Whose arrays the helpers are given.")
_STEPS = flags.DEFINE_integer("steps", 10_000, "How many steps to run.", lower_bound=10)
_BATCH = flags.DEFINE_integer("max_batch", 16, "Each step draws its batch size from 1 to this.")
_LENGTH = flags.DEFINE_integer("max_length", 2000, "Each step draws its text's length from 1 to this.")
_VOCAB = flags.DEFINE_integer("vocab", 4096, "V.")


def _step(api: Any, array: Callable[[np.ndarray], Any], rng: np.random.Generator) -> None:
    batch, length, vocab = rng.integers(1, _BATCH.value + 1), rng.integers(1, _LENGTH.value + 1), _VOCAB.value

    def ids(*shape: Any) -> Any:
        return array(rng.integers(vocab, size=shape, dtype=np.int32))

    text = ids(batch, length)
    history = api.History.from_tokens(text, None, vocab).append(ids(batch)).reset([0], ids(1, length))
    mask = api.allowed_ids_mask(ids(batch, rng.integers(1, 100)), vocab)
    mask = api.bad_words_mask(text, [[1, 2], [3]], vocab, mask=mask)
    jax.block_until_ready((history, api.min_length_mask([int(length)] * batch, 50, [2], vocab, mask=mask)))


def main(_: list[str]) -> None:
    api, array = importlib.import_module("jsampler"), jax.device_put
    if _LIBRARY.value == "torch":
        api, array = importlib.import_module("jsampler.torch"), importlib.import_module("torch").tensor
    compiled: list[str] = []

    def count(event: str, duration_secs: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(count)
    rng, rows, span = np.random.default_rng(0), [], _STEPS.value // 10
    for part in reporting.progress(range(1, 11), "tenths"):
        times = []
        for _step_number in range(span):
            start = time.perf_counter()
            _step(api, array, rng)
            times.append(1e3 * (time.perf_counter() - start))
        rows.append({
            "steps": part * span, "compilations so far": len(compiled), "mean step, ms": float(np.mean(times)),
            "median step, ms": float(np.median(times)),
            "peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        })  # fmt: skip
    reporting.report(rows)
