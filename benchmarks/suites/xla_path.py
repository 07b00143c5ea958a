"""Times the XLA implementation, beside that of another checkout if one is named, and compares their tokens.

    python -m benchmarks xla_path --baseline=../release --only='sample zipf'

"time" is the sum of the kernels' durations on a GPU, and the process's CPU time on a CPU. "copies" is XLA's temporary
memory in float32 copies of the logits. Each checkout runs in a process of its own, and they are timed in turn.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import json
import os
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jsampler
from benchmarks import cases, reporting, timing
from benchmarks.cases import Filter

_BASELINE = flags.DEFINE_string("baseline", None, "The root of another checkout.")
_ONLY = flags.DEFINE_string("only", "", "Runs the cases whose title has this regex.")

_K_AND_P, _WIDE_K_AND_P = Filter(50, 0.9), Filter(1000, 0.95)
_FILTERS = (_K_AND_P, Filter(p=0.9), Filter())
_DRAFTS = 4


class Case(NamedTuple):
    function: str
    kind: str
    only: Filter
    batch: int
    dtype: str = "float32"
    first_row: Filter | None = None  # Its filter, if it has another.

    def __str__(self) -> str:
        exception = f", one row {self.first_row}" if self.first_row else ""
        return f"{self.function} {self.kind} {self.only}{exception} B={self.batch} {self.dtype}"


def _cases() -> Iterator[Case]:
    batches = (1, 32, 256) if timing.on_gpu() else (1, 32)
    for kind, only, batch in itertools.product(("zipf", "real", "flat", "tied"), _FILTERS, batches):
        yield Case("sample", kind, only, batch)
    for batch in batches:
        yield Case("sample", "zipf", _WIDE_K_AND_P, batch)
    for first_row, batch in itertools.product((Filter(p=0.9), _WIDE_K_AND_P), batches[1:]):
        yield Case("sample", "zipf", _K_AND_P, batch, first_row=first_row)
    for only in _FILTERS:
        yield Case("sample", "zipf", only, batches[-1], "bfloat16")
        yield Case("draft", "zipf", only, 32)
        yield Case("rejection_sample", "zipf", only, 32 if timing.on_gpu() else 4)


@functools.lru_cache(1)
def _inputs(verifies: bool, kind: str, batch: int, dtype: str) -> list[tuple[jax.Array, ...]]:
    """The logits, and any drafts with their probabilities. Calls take these in turn."""
    rows = cases.host_rows(kind, cases.WIDE)
    if not verifies:
        return [(x,) for x in cases.rotation(rows, batch, dtype, most=16)]
    targets = [x.reshape(batch, _DRAFTS + 1, -1) for x in cases.rotation(rows, batch * (_DRAFTS + 1), dtype)]
    return [(x, x[:, :-1].argmax(-1), jax.nn.softmax(x[:, :-1])) for x in targets]


def _params(case: Case) -> jsampler.SamplingParams:
    return cases.row_params((case.first_row or case.only, *[case.only] * (case.batch - 1)), case.batch)


def _program(case: Case) -> Case:
    """The case that stands for all those with the same shapes."""
    return case._replace(kind="real" if case.kind == "real" else "zipf", only=Filter(), first_row=None)


def _compile(case: Case) -> Any:
    width = cases.host_rows(case.kind, cases.WIDE).shape[1]
    shapes: list[tuple[tuple[int, ...], str]] = [((case.batch, width), case.dtype)]
    if case.function == "rejection_sample":
        drafts = (case.batch, _DRAFTS)
        shapes = [((case.batch, _DRAFTS + 1, width), case.dtype), (drafts, "int32"), ((*drafts, width), case.dtype)]
    step = {"step": 0} if case.function == "draft" else {}
    function = jax.jit(functools.partial(getattr(jsampler, case.function), implementation="xla", **step))
    keys, inputs = jsampler.seed_keys(np.arange(case.batch)), itertools.starmap(jax.ShapeDtypeStruct, shapes)
    return function.lower(keys, *inputs, _params(case), position=jnp.int32(0)).compile()


def _first_calls() -> dict[str, dict[str, float]]:
    """The CPU time of tracing and compiling, with JAX's own start-up left out."""
    results = {}
    for batch in (1, 32):
        case = Case("sample", "zipf", Filter(), batch)
        if re.search(_ONLY.value, title := f"first call B={batch}"):
            jax.clear_caches()
            cases.host_rows(case.kind, cases.WIDE), _params(case), jsampler.seed_keys(np.arange(batch)), jnp.int32(0)
            start, wall_start = time.process_time(), time.perf_counter()
            _compile(case)
            results[title] = {
                "time": 1e6 * (time.process_time() - start),
                "wall": 1e6 * (time.perf_counter() - wall_start),
            }
    return results


def _measure(case: Case, program: Any) -> dict[str, Any]:
    inputs = _inputs(case.function == "rejection_sample", case.kind, case.batch, case.dtype)
    keys, params = jsampler.seed_keys(np.arange(case.batch)), _params(case)
    count = 16 if timing.on_gpu() or case.batch == 1 else 2
    positions = [jax.device_put(np.int32(i)) for i in range(count)]

    def call(i: int) -> jax.Array:
        return program(keys, *inputs[i % len(inputs)], params, position=positions[i]).tokens

    tokens = call(0).tolist()
    start = time.process_time()
    wall = timing.wall_time(call, count, rounds=1)
    cpu_time = 1e6 * (time.process_time() - start) / (count + 2)  # `wall_time` warms up with two calls.
    kernels = timing.kernel_times(call, count) if timing.on_gpu() else {}
    copies = program.memory_analysis().temp_size_in_bytes / (4 * inputs[0][0].size)
    return dict(time=sum(kernels.values()) or cpu_time, wall=wall, copies=copies, tokens=tokens, kernels=kernels)


def _work(_: list[str]) -> None:
    """Times the checkout on PYTHONPATH, with that checkout's `benchmarks` too."""
    first_calls = {} if timing.on_gpu() else _first_calls()
    chosen = [case for case in _cases() if re.search(_ONLY.value, str(case))]
    shapes = list(dict.fromkeys(map(_program, chosen)))
    for case in shapes:
        cases.host_rows(case.kind, cases.WIDE)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = dict(zip(shapes, pool.map(_compile, shapes), strict=True))
    print("ready", flush=True)
    input()
    for result in first_calls.items():
        print(json.dumps(result))
    chosen.sort(key=lambda case: (case.function, case.kind, case.batch, case.dtype))
    for case in reporting.progress(chosen, "timing"):
        print(json.dumps([str(case), _measure(case, programs[_program(case)])]), flush=True)


def _run_checkouts(roots: list[str]) -> list[dict[str, Any]]:
    command, pipe = [sys.executable, "-P", __file__, f"--only={_ONLY.value}"], subprocess.PIPE
    workers = [
        subprocess.Popen(command, env={**os.environ, "PYTHONPATH": root}, stdin=pipe, stdout=pipe, text=True)
        for root in roots
    ]
    try:
        if not all(worker.stdout and worker.stdout.readline() == "ready\n" for worker in workers):
            raise RuntimeError("a checkout failed to compile its cases")
        return [dict(map(json.loads, worker.communicate("\n")[0].splitlines())) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def main(_: list[str]) -> None:
    if _BASELINE.value and not os.path.isdir(os.path.join(_BASELINE.value, "jsampler")):
        raise app.UsageError(f"{_BASELINE.value} is not a checkout of jsampler")
    ours, *baselines = _run_checkouts(list(filter(None, [str(pathlib.Path(__file__).parents[2]), _BASELINE.value])))
    rows = []
    for title, new in ours.items():
        row = {"case": title, "time us": new["time"], "wall us": new["wall"], "copies": new.get("copies")}
        for old in (baseline[title] for baseline in baselines):
            row |= {"baseline time": old["time"], "its wall": old["wall"], "its copies": old.get("copies")}
            row["times as fast"] = old["time"] / new["time"]
            row["same tokens"] = old["tokens"] == new["tokens"] if "tokens" in new else None
        rows.append({**row, "kernels": new.get("kernels", {})})
    reporting.report(rows)


if __name__ == "__main__":  # As `_run_checkouts` starts it.
    app.run(_work)
