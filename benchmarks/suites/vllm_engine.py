"""Times whole decode steps of vLLM on a GPU, with the plug-in and without, in one engine.

    python -m benchmarks vllm_engine --model=Qwen/Qwen3-8B --screen

The sides take turns on the same running requests, so that drift and the length of the text touch them alike.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import pathlib
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
from absl import flags

from benchmarks import reporting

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
# Qwen3's sizes: the hidden size, the layers, the heads and the MLP.
_SHAPES = {"0.6B": (1024, 28, 16, 3072), "8B": (4096, 36, 32, 12288)}

_MODEL = flags.DEFINE_string("model", "0.6B", "A model's name or folder; or 0.6B or 8B, for Qwen3 with random weights.")
_KINDS = flags.DEFINE_multi_enum("request", list(_REQUESTS), list(_REQUESTS), "The kinds of request.")
_BATCHES = flags.DEFINE_list("batch_sizes", ["1", "32", "256"], "Requests in a step.")
_SCREEN = flags.DEFINE_bool("screen", False, "Also times the screen of the output layer.")
_PLUG_IN = flags.DEFINE_bool("plug_in", True, "Without it, the engine is stock vLLM, for its own longest steps.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Sets of new requests. Each side has four timings on a set.")
_STEPS = flags.DEFINE_integer("steps", 8, "Steps in a timing.")
_ENGINE_ARGS = flags.DEFINE_string("engine_args", "{}", "More arguments of vllm.LLM, as JSON.")
_LOCK = flags.DEFINE_string("lock", None, "A file. Runs that share it start side by side, and take turns to be timed.")

_SETTLING_STEPS = 3  # Steps overlap, so the first few after a change are not timed.


def _random_qwen(size: str, folder: str) -> dict[str, Any]:
    hidden, layers, heads, mlp = _SHAPES[size]
    config = {
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": hidden, "head_dim": 128,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 151_936,
        "intermediate_size": mlp, "max_position_embeddings": 4096, "torch_dtype": "bfloat16",
    }  # fmt: skip
    pathlib.Path(folder, "config.json").write_text(json.dumps(config))
    return {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}


class Engine:
    """A vLLM engine in this process, whose sampler can be switched between steps."""

    def __init__(self) -> None:
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        import vllm

        self._folder, is_random = tempfile.TemporaryDirectory(), _MODEL.value in _SHAPES
        options: dict[str, Any] = (
            _random_qwen(_MODEL.value, self._folder.name) if is_random else {"model": _MODEL.value}
        )
        options |= {
            "max_model_len": 1024,
            "max_num_seqs": max(map(int, _BATCHES.value)),
            "enable_prefix_caching": False,
        }
        if _PLUG_IN.value:
            options["worker_extension_cls"] = "jsampler.engines.vllm.Extension"
            options["additional_config"] = {"jsampler": {"screen": _SCREEN.value}}
        self.llm = vllm.LLM(**options | json.loads(_ENGINE_ARGS.value))
        self._engine = self.llm.llm_engine
        self._runner = self._engine.model_executor.driver_worker.model_runner
        self._sampler_class, self._screened_sample = type(self._runner.sampler), self._runner.sample
        self._has_flashinfer = self._runner.sampler.use_flashinfer
        if is_random:
            self._spread_logits()

    def _spread_logits(self) -> None:
        """vLLM's random weights give flat rows. These give logits a deviation of 4, about that of a real model's."""
        import torch

        model = self._runner.model
        with torch.no_grad():
            torch.manual_seed(0)
            model.model.embed_tokens.weight.normal_()
            model.model.norm.weight.fill_(1)
            model.lm_head.weight.normal_(std=4 / model.lm_head.weight.shape[1] ** 0.5)
        self._runner.on_target_weights_replaced()

    def sides(self, kind: str, batch: int) -> list[str]:
        """Those that differ for such requests."""
        ours = ["jsampler", *["with the screen"] * (_SCREEN.value and batch <= 16 and kind != _MASKS)]
        flashinfer = self._has_flashinfer and "top_p" in _REQUESTS[kind] and kind != _MASKS
        return [*ours * _PLUG_IN.value, "vLLM", *["vLLM with FlashInfer"] * flashinfer]

    def use(self, side: str) -> None:
        """The plug-in changes the sampler's class, and its screen wraps the runner's `sample`."""
        runner, is_stock = self._runner, side.startswith("vLLM")
        runner.sampler.__class__ = self._sampler_class.__base__ if is_stock and _PLUG_IN.value else self._sampler_class
        runner.sampler.use_flashinfer = side == "vLLM with FlashInfer"
        runner.sample = self._screened_sample if side == "with the screen" else type(runner).sample.__get__(runner)

    @contextlib.contextmanager
    def _returning_masks(self) -> Iterator[None]:
        """As if the engine had been started with `return_sampling_mask`, so that one engine times every case."""
        sampler, scheduler = self._runner.sampler, self._engine.engine_core.engine_core.scheduler
        before, mode = dict(vars(sampler)), "processed_logprobs"
        sampler.return_sampling_mask, sampler.logprobs_mode, scheduler.return_sampling_mask = True, mode, True
        if _PLUG_IN.value:
            sampler.settings = dataclasses.replace(sampler.settings, returns_masks=True, logprobs_mode=mode)
            sampler.calls = vars(self).setdefault("_calls_with_masks", {})
        yield
        vars(sampler).update(before)
        scheduler.return_sampling_mask = False

    @contextlib.contextmanager
    def serving(self, kind: str, batch: int) -> Iterator[None]:
        """Keeps `batch` requests of that kind running."""
        import vllm

        params = vllm.SamplingParams(max_tokens=900, ignore_eos=True, detokenize=False, **_REQUESTS[kind])
        with self._returning_masks() if kind == _MASKS else contextlib.nullcontext():
            prompts = [{"prompt_token_ids": [7 + row] * 4} for row in range(batch)]
            names = [self._engine.add_request(uuid.uuid4().hex, prompt, params) for prompt in prompts]
            yield
            self._engine.abort_request(names, internal=True)
            self.run(_SETTLING_STEPS)

    def run(self, steps: int) -> list[float]:
        """The seconds that each step took. It leaves out the front end, which a server runs in another process."""
        seconds = []
        for _ in range(steps):
            begun = time.perf_counter()
            self._engine.engine_core.get_output()
            seconds.append(time.perf_counter() - begun)
        return seconds


def _longest_first_steps(engine: Engine, cases: list[tuple[str, int]]) -> dict[tuple[str, int], float]:
    """In seconds, when each kind of request first arrives. Sampling masks are left out: a start-up prepares those."""
    longest = {}
    for kind, batch in cases:
        if kind != _MASKS:
            engine.use(engine.sides(kind, batch)[_SCREEN.value and batch <= 16])
            with engine.serving(kind, batch):
                longest[kind, batch] = max(engine.run(2 * _SETTLING_STEPS))
    return longest


def _step_times(engine: Engine, cases: list[tuple[str, int]]) -> dict[tuple[str, int], dict[str, float]]:
    """The seconds of a step, for each case and side: the median of many short timings, since a host is noisy."""
    times: dict[tuple[str, int], dict[str, list[float]]] = {case: collections.defaultdict(list) for case in cases}
    for turn in reporting.progress(range(_ROUNDS.value), "rounds"):
        for case in cases:
            sides = engine.sides(*case)
            engine.use(sides[0])  # The plug-in must see the requests arrive.
            with engine.serving(*case):
                engine.run(_SETTLING_STEPS)
                for side in 4 * (sides[turn % len(sides) :] + sides[: turn % len(sides)]):
                    engine.use(side)
                    engine.run(_SETTLING_STEPS)
                    times[case][side].append(statistics.fmean(engine.run(_STEPS.value)))
    return {case: {side: statistics.median(x) for side, x in sides.items()} for case, sides in times.items()}


def main(_: list[str]) -> None:
    engine = Engine()
    cases = [(kind, int(batch)) for batch in _BATCHES.value for kind in _KINDS.value]
    with filelock.FileLock(_LOCK.value) if _LOCK.value else contextlib.nullcontext():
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
    reporting.report(rows)
