"""Times whole decode steps of vLLM on a GPU, with the plug-in and without, in one engine.

    python -m benchmarks vllm_engine --model=Qwen/Qwen3-8B --screen

The sides take turns on the same running requests, so that drift and the length of the text touch them alike.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import random
import statistics
from collections.abc import Iterator
from typing import Any

from absl import flags

from benchmarks import reporting
from benchmarks.engine import PLUG_IN, SETTLING_STEPS, Engine, in_turn, short_prompts

_QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_MASKS = "k and p, sampling masks"
_REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "p": {"temperature": 0.7, "top_p": 0.9},
    "k and p": _QWEN,
    "k and p, min_tokens": {**_QWEN, "min_tokens": 500, "stop_token_ids": [5]},
    "k and p, a bias": {**_QWEN, "logit_bias": dict.fromkeys(range(100, 130), 1.0)},
    "k and p, a penalty, 5 logprobs": {**_QWEN, "presence_penalty": 1.5, "logprobs": 5},
    "greedy, named logprobs": {"temperature": 0, "logprob_token_ids": [4, 9]},
    _MASKS: _QWEN,
}

_MODEL = flags.DEFINE_string("model", "0.6B", "A model's name or folder; or 0.6B or 8B, for Qwen3 with random weights.")
_KINDS = flags.DEFINE_multi_enum("request", list(_REQUESTS), list(_REQUESTS), "The kinds of request.")
_BATCHES = flags.DEFINE_list("batch_sizes", ["1", "32", "256"], "Requests in a step.")
_SCREEN = flags.DEFINE_bool("screen", False, "Also times the screen of the output layer.")
_PLUG_IN = flags.DEFINE_bool("plug_in", True, "Without it, the engine is stock vLLM, for its own longest steps.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Sets of new requests. Each side has four timings on a set.")
_STEPS = flags.DEFINE_integer("steps", 8, "Steps in a timing.")
_ENGINE_ARGS = flags.DEFINE_string("engine_args", "{}", "More arguments of vllm.LLM, as JSON.")
_LOCK = flags.DEFINE_string("lock", None, "A file. Runs that share it start side by side, and take turns to be timed.")

_PROMPTS, _PROMPT_LENGTH = 4, 1024


class SwitchedEngine(Engine):
    """An engine whose sampler can be switched between steps."""

    def __init__(self) -> None:
        options: dict[str, Any] = {"max_num_seqs": max(_PROMPTS, *map(int, _BATCHES.value))}
        if _PLUG_IN.value:
            options |= PLUG_IN | {"additional_config": {"jsampler": {"screen": _SCREEN.value}}}
        super().__init__(_MODEL.value, **options | json.loads(_ENGINE_ARGS.value))
        self._classes = [(x, type(x)) for x in (self.runner.sampler, self.runner.prompt_logprobs_worker)]
        self._screened_sample, self._has_flashinfer = self.runner.sample, self.runner.sampler.use_flashinfer

    def sides(self, kind: str, batch: int) -> list[str]:
        """Those that differ for such requests."""
        ours = ["jsampler", *["with the screen"] * (_SCREEN.value and batch <= 16 and kind != _MASKS)]
        flashinfer = self._has_flashinfer and "top_p" in _REQUESTS[kind] and kind != _MASKS
        return [*ours * _PLUG_IN.value, "vLLM", *["vLLM with FlashInfer"] * flashinfer]

    def use(self, side: str) -> None:
        """The plug-in changes two classes, and its screen wraps the runner's `sample`."""
        runner = self.runner
        for part, own in self._classes:
            part.__class__ = own.__mro__[1] if side.startswith("vLLM") and _PLUG_IN.value else own
        runner.sampler.use_flashinfer = side == "vLLM with FlashInfer"
        runner.sample = self._screened_sample if side == "with the screen" else type(runner).sample.__get__(runner)

    @contextlib.contextmanager
    def _returning_masks(self) -> Iterator[None]:
        """As if the engine had been started with `return_sampling_mask`, so that one engine times every case."""
        sampler, scheduler = self.runner.sampler, self.core.engine_core.engine_core.scheduler
        before, mode = dict(vars(sampler)), "processed_logprobs"
        sampler.return_sampling_mask, sampler.logprobs_mode, scheduler.return_sampling_mask = True, mode, True
        if _PLUG_IN.value:
            sampler.settings = dataclasses.replace(sampler.settings, returns_masks=True, logprobs_mode=mode)
            sampler.calls = vars(self).setdefault("_calls_with_masks", {})
        yield
        vars(sampler).update(before)
        scheduler.return_sampling_mask = False

    @contextlib.contextmanager
    def serving_kind(self, kind: str, batch: int) -> Iterator[None]:
        with (
            self._returning_masks() if kind == _MASKS else contextlib.nullcontext(),
            self.serving(short_prompts(batch), **_REQUESTS[kind]),
        ):
            yield

    def run(self, steps: int) -> list[float]:
        """The seconds that each step took."""
        return [self.step()[0] for _ in range(steps)]


def _prompt_seconds(engine: SwitchedEngine, side: str, count: int | None) -> float:
    engine.use(side)
    prompts = [{"prompt_token_ids": list(range(i, i + _PROMPT_LENGTH))} for i in range(_PROMPTS)]
    with engine.serving(prompts, max_tokens=1, temperature=0, prompt_logprobs=count):
        total, done = 0.0, 0
        while done < len(prompts):
            seconds, tokens = engine.step()
            total, done = total + seconds, done + len(tokens)
    return total


def _prompt_rows(engine: SwitchedEngine) -> Iterator[dict[str, Any]]:
    sides = ("jsampler", "vLLM")
    for count in (None, 20):
        turns = [[_prompt_seconds(engine, side, count) for side in sides] for _ in range(3 * _ROUNDS.value)]
        ours, stock = map(statistics.median, zip(*turns, strict=True))
        request = f"prompts of {_PROMPT_LENGTH} tokens, prompt_logprobs={count}"
        yield {
            "request": request,
            "B": _PROMPTS,
            "jsampler, us": 1e6 * ours,
            "vLLM, us": 1e6 * stock,
            "times as fast": f"{stock / ours:.3f}",
        }


def _longest_first_steps(engine: SwitchedEngine, cases: list[tuple[str, int]]) -> dict[tuple[str, int], float]:
    """In seconds, when each kind of request first arrives. Sampling masks are left out: a start-up prepares those."""
    longest = {}
    for kind, batch in cases:
        if kind != _MASKS:
            engine.use(engine.sides(kind, batch)[_SCREEN.value and batch <= 16])
            with engine.serving_kind(kind, batch):
                longest[kind, batch] = max(engine.run(2 * SETTLING_STEPS))
    return longest


def _step_times(engine: SwitchedEngine, cases: list[tuple[str, int]]) -> dict[tuple[str, int], dict[str, float]]:
    """The seconds of a step, for each case and side: the median of many short timings, since a host is noisy."""
    times: dict[tuple[str, int], dict[str, list[float]]] = {case: collections.defaultdict(list) for case in cases}
    for turn in reporting.progress(range(_ROUNDS.value), "rounds"):
        for case in random.Random(turn).sample(cases, len(cases)):  # A case can slow the one that follows it.
            sides = engine.sides(*case)
            engine.use(sides[0])  # The plug-in must see the requests arrive.
            with engine.serving_kind(*case):
                engine.run(SETTLING_STEPS)
                for side in 4 * (sides[turn % len(sides) :] + sides[: turn % len(sides)]):
                    engine.use(side)
                    engine.run(SETTLING_STEPS)
                    times[case][side].append(statistics.fmean(engine.run(_STEPS.value)))
    return {case: {side: statistics.median(x) for side, x in sides.items()} for case, sides in times.items()}


def main(_: list[str]) -> None:
    engine = SwitchedEngine()
    cases = [(kind, int(batch)) for batch in _BATCHES.value for kind in _KINDS.value]
    with in_turn(_LOCK.value):
        prompt_rows = list(_prompt_rows(engine)) if _PLUG_IN.value else []
        longest = _longest_first_steps(engine, cases)
        times = _step_times(engine, cases) if _PLUG_IN.value else {case: {} for case in cases}
    rows = []
    for (kind, batch), sides in times.items():
        row: dict[str, Any] = {"request": kind, "B": batch, **{f"{side}, us": 1e6 * x for side, x in sides.items()}}
        if sides:
            ours = sides.get("with the screen", sides["jsampler"])
            row["times as fast"] = f"{min(x for side, x in sides.items() if side.startswith('vLLM')) / ours:.3f}"
            if greedy := times.get(("greedy", batch)):
                row["against stock's greedy step"] = f"{greedy['vLLM'] / ours:.3f}"
        rows.append(row | {"longest first step, ms": longest.get((kind, batch)) and 1e3 * longest[kind, batch]})
    reporting.report(rows + prompt_rows)
