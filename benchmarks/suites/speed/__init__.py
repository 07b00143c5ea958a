"""Times jsampler beside whichever of FlashInfer, vLLM, PyTorch and transformers are installed.

python -m benchmarks headline --json=speed.json --plot=speed.png
python -m benchmarks cliffs --only='flat.* B=32 '
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import re
from typing import Any

import jax
import numpy as np
from absl import app, flags

from benchmarks import catalogue, reporting, timing
from benchmarks.suites.speed import comparisons, goals
from benchmarks.suites.speed.goals import Case
from pallas_kernels.block.card import CARDS, named_card

_ONLY = flags.DEFINE_string("only", "", "Runs the cases whose '<name> B=<batch> V=<vocab> <dtype>' has this regex.")
_REAL = flags.DEFINE_string("real_logits", None, "Rows from the suite make_logits, in place of the bundled six.")
_PLOT = flags.DEFINE_string("plot", None, "A PNG file for a plot of the headline suite.")


def _title(case: Case) -> str:
    return f"{case.name} B={case.batch} V={case.vocab} {np.dtype(case.dtype).name}"


def _on_its_card(case: Case) -> contextlib.AbstractContextManager[Any]:
    return named_card(CARDS[case.card] if case.card else named_card.value)


def _compile_ahead(chosen: list[Case]) -> None:
    """Builds one comparison of each shape on several cores, so that the timed run compiles little."""

    def shape(case: Case) -> Any:
        build: Any = case.build
        if build.func is not comparisons.sampling:
            return build
        return case.card, *build.args[:3], *map(build.keywords.get, ("fp64", "direct", "implementation", "truncate"))

    def build_alone(case: Case) -> None:
        build: Any = case.build
        with _on_its_card(case):
            build(rivals=lambda *_: {}) if build.func is comparisons.sampling else build()

    distinct = {shape(case): case for case in chosen if case.clock == "device"}
    with concurrent.futures.ThreadPoolExecutor(min(12, os.cpu_count() or 1)) as pool:
        for future in reporting.progress([pool.submit(build_alone, case) for case in distinct.values()], "compiling"):
            future.result()


def measure(suite: str, case: Case) -> dict[str, Any]:
    comparison = case.build()
    calls = int(np.clip(4e8 // (case.batch * case.vocab), 16, 64 if suite == "cliffs" else 512))
    calls = 4 if not timing.on_gpu() else 512 if case.clock == "wall" else calls
    times: dict[str, dict[str, Any]] = {}
    for name, call in {"jsampler": comparison.ours, **comparison.rivals}.items():
        with jax.enable_x64(comparison.x64 and name == "jsampler"):
            walls = name == "jsampler" or case.clock == "wall"
            times[name] = {"wall": timing.wall_time(call, calls) if walls else None}
            kernels = timing.kernel_times(call, calls) if case.clock == "device" else {}
            times[name] |= {"device": sum(kernels.values()) or None, "kernels": kernels}
    ours, rivals = times["jsampler"], {name: times[name][case.clock] for name in comparison.rivals}
    row: dict[str, Any] = {"suite": suite, "case": case.name, "B": case.batch, "V": case.vocab}
    row |= {"logits": np.dtype(case.dtype).name, "device us": ours["device"], "wall us": ours["wall"]}
    if timed := {name: time for name, time in rivals.items() if time}:
        best = min(timed, key=timed.__getitem__)
        ratio = timed[best] / (ours[case.clock] or np.nan)
        row |= {"fastest rival": best, "its us": timed[best], "clock": case.clock, "ratio": ratio, "goal": case.goal}
        row["met"] = None if case.goal is None else "yes" if ratio >= case.goal else "NO"
    return {**row, **comparison.notes, "all": times}


def main(argv: list[str]) -> None:
    names = argv[1:]
    if not timing.on_gpu() and names != ["cpu"]:
        raise app.UsageError(f"JAX finds no GPU for {' '.join(names)}. The suite cpu runs without one.")
    if _PLOT.value and "headline" not in names:
        raise app.UsageError("--plot draws the headline suite")
    if _PLOT.value:
        catalogue.require("--plot", "matplotlib")
    every = [(name, case) for name in names for case in getattr(goals, name)(_REAL.value)]
    chosen = [(name, case) for name, case in every if re.search(_ONLY.value, _title(case))]
    if not chosen:
        raise app.UsageError(f"--only={_ONLY.value!r} matches no case")
    _compile_ahead([case for _, case in chosen])
    rows: list[dict[str, Any]] = []
    for suite, case in reporting.progress(chosen, "timing"):
        with _on_its_card(case):
            rows.append(measure(suite, case))
        reporting.save(rows)
    reporting.report(rows)
    if _PLOT.value:
        from benchmarks.suites.speed.plot import plot

        plot(rows, reporting.environment()["device"], _PLOT.value)
