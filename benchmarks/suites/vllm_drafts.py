"""Speculative decoding in the whole of vLLM: with the plug-in, and with stock's greedy and probabilistic drafts.

    python -m benchmarks vllm_drafts
    python -m benchmarks vllm_drafts --model=HuggingFaceTB/SmolLM2-360M-Instruct \\
        --drafter=HuggingFaceTB/SmolLM2-135M-Instruct

CUDA graphs hold the drafter, so each side has an engine of its own. They start side by side, and take turns. A draft's
chance does not depend on the batch size, so the tokens a round are a mean over the requests of all the sizes.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import json
import multiprocessing
import statistics
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from absl import flags

from benchmarks import cases, reporting
from benchmarks.engine import PLUG_IN, SETTLING_STEPS, SHAPES, Engine, in_turn, random_qwen, short_prompts

_SIDES = ["jsampler", "greedy", "probabilistic"]
_FILTERS = {"k=20, p=0.8": {"temperature": 0.7, "top_k": 20, "top_p": 0.8}, "T=1, p=0.95": {"top_p": 0.95}}

_MODEL = flags.DEFINE_string("model", "8B", "A model's name or folder; or 0.6B or 8B, for Qwen3 with random weights.")
_DRAFTER = flags.DEFINE_string("drafter", None, "Likewise. A random model gets a random drafter of one layer.")
_CHOSEN = flags.DEFINE_multi_enum("side", _SIDES, _SIDES, "Who drafts.")
_BATCHES = flags.DEFINE_list("batch_sizes", ["1", "8", "64"], "Requests in a step.")
_STEPS = flags.DEFINE_integer("steps", 30, "Timed steps for each set of requests.")
_ROUNDS = flags.DEFINE_integer("rounds", 4, "Sets of new requests in a case.")
_ENGINE_ARGS = flags.DEFINE_string("engine_args", "{}", "More arguments of vllm.LLM, as JSON.")
_LOCK = flags.DEFINE_string("lock", None, "A file, to take turns with other runs too.")


class _Trial(NamedTuple):
    """The flags, for a process of its own."""

    model: str
    drafter: str | None
    batches: list[int]
    steps: int
    rounds: int
    engine_args: dict[str, Any]
    lock: str


def _start(trial: _Trial, side: str) -> Engine:
    speculation = {
        "method": "draft_model",
        "model": trial.drafter or random_qwen(trial.model, layers=1),
        "num_speculative_tokens": 4,
        **({} if side == "jsampler" else {"draft_sample_method": side}),
    }
    options: dict[str, Any] = {
        "max_num_seqs": max(trial.batches),
        "kv_cache_memory_bytes": 2**31,
        "gpu_memory_utilization": 0.1,
    }
    options |= (PLUG_IN if side == "jsampler" else {}) | trial.engine_args
    return Engine(trial.model, speculative_config=speculation, **options)


def _prompts(engine: Engine, trial: _Trial, count: int) -> list[Any]:
    if trial.model in SHAPES:
        return short_prompts(count)
    return list(itertools.islice(itertools.cycle(cases.prompts_for(engine.llm.get_tokenizer())), count))


def _case(engine: Engine, trial: _Trial, batch: int, request: dict[str, Any]) -> tuple[float, list[float]]:
    """The seconds of a round, and each request's tokens a round."""
    seconds, by_request = [], list[float]()
    for _ in range(trial.rounds):
        with engine.serving(_prompts(engine, trial, batch), **request):
            steps = [engine.step() for _ in range(SETTLING_STEPS + trial.steps)][SETTLING_STEPS:]
        seconds += [time for time, _ in steps]
        by_request += map(statistics.fmean, zip(*(tokens for _, tokens in steps if len(tokens) == batch), strict=True))
    return statistics.median(seconds), by_request


def _rows(engine: Engine, trial: _Trial, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The error of the tokens a round is that of a mean over the requests, whose own rounds are not independent."""
    measured = {batch: _case(engine, trial, batch, request) for batch in trial.batches}
    by_request = [tokens for _, some in measured.values() for tokens in some]
    tokens = statistics.fmean(by_request)
    error = statistics.stdev(by_request) / len(by_request) ** 0.5 if len(by_request) > 1 else None
    for batch, (seconds, _) in measured.items():
        yield {
            "B": batch,
            "us a round": 1e6 * seconds,
            "tokens a round": f"{tokens:.3f}",
            "its error": error,
            "tokens/s": batch * tokens / seconds,
        }


def _run(trial: _Trial, side: str, started: Any) -> list[dict[str, Any]]:
    try:
        engine = _start(trial, side)
        with engine.serving(_prompts(engine, trial, max(trial.batches))):  # Long enough for our layer to tune itself.
            for _ in range(80):
                engine.step()
    except BaseException:
        started.abort()
        raise
    with contextlib.suppress(threading.BrokenBarrierError):  # The side that failed raises the cause.
        started.wait()
    with in_turn(trial.lock):
        device, rows = reporting.environment()["device"], []
        for name, request in _FILTERS.items():
            for row in _rows(engine, trial, request):
                rows.append({"filters": name, "drafts": side, **row, "on": device})
                reporting.tell(str(rows[-1]))  # The table waits for every side.
        return rows


def main(_: list[str]) -> None:
    spawn, sides = multiprocessing.get_context("spawn"), _CHOSEN.value
    with (
        tempfile.NamedTemporaryFile() as lock,
        spawn.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(len(sides), spawn) as pool,
    ):
        trial = _Trial(
            _MODEL.value, _DRAFTER.value, [*map(int, _BATCHES.value)], _STEPS.value, _ROUNDS.value,
            json.loads(_ENGINE_ARGS.value), _LOCK.value or lock.name,
        )  # fmt: skip
        started = manager.Barrier(len(sides))
        by_side = [run.result() for run in [pool.submit(_run, trial, side, started) for side in sides]]
    rows = []
    for case in zip(*by_side, strict=True):
        stock = max((row["tokens/s"] for row in case if row["drafts"] != "jsampler"), default=None)
        rows += [row | {"against stock's better": stock and f"{row['tokens/s'] / stock:.3f}"} for row in case]
    reporting.report(rows)
