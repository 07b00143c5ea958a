"""Times vLLM's `Sampler`, and the draws of a Qwen3-TTS frame, with the plug-in and without."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from absl import app, flags

import jsampler.torch as jt
from benchmarks import cases, catalogue, peers, reporting, timing
from benchmarks.cases import rotating_logits
from benchmarks.timing import Call

_ENGINES = flags.DEFINE_list("engines", ["vllm", "qwen_tts"], "qwen_tts needs transformers, and no model.")
_BATCHES = flags.DEFINE_list("batches", ["1", "32", "256"], "Requests in a step.")
_VOCAB = flags.DEFINE_integer("vocab", 151_936, "The width of vLLM's logits.")
_CALLS = flags.DEFINE_integer("calls", 50, "Calls in a timing.")

_K_AND_P = {"top_k": 50, "top_p": 0.9}
_VLLM_CASES: dict[str, dict[str, Any]] = {
    "temperature": {},
    "k=50, p=0.9": _K_AND_P,
    "k, p, penalties, 5 logprobs": {**_K_AND_P, **cases.PENALTIES, "logprobs": 5},
}
_CODEBOOKS = [3072] + [2048] * 15  # The talker's, then the predictor's, as in the 12 Hz models.


def _vllm_step(logits: list[Any], plug_in: bool, **settings: Any) -> Call:
    """Each request has a prompt of 200 tokens. None has a seed, which leaves vLLM free to pick its fastest way."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.states import RequestState

    import jsampler.engines.vllm

    (batch, vocab), device = logits[0].shape, logits[0].device
    state = RequestState(batch, 256, batch, 0, vocab, device)
    config = SimpleNamespace(reasoning_config=None, speculative_config=None)
    sampler = Sampler(config, batch, vocab, device, state)
    if plug_in:
        jsampler.engines.vllm.Sampler.adopt(sampler)
    for name, prompt in enumerate(cases.zipf_text(np.random.default_rng(0), batch, 200, vocab).tolist()):
        state.add_request(str(name), len(prompt), prompt, 0, 8)
        sampler.add_request(state.req_id_to_index[str(name)], SamplingParams(temperature=cases.TEMPERATURE, **settings))
    state.apply_staged_writes()
    sampler.apply_staged_writes()
    inputs = InputBatch.make_dummy(batch, batch, InputBuffers(batch, batch, device))
    return peers.rotating(lambda x: sampler(x, inputs).sampled_token_ids, logits)


def vllm(batch: int) -> Iterator[tuple[str, Call, Call]]:
    logits = peers.tensors(rotating_logits("zipf", batch, _VOCAB.value, jnp.bfloat16))
    for name, settings in _VLLM_CASES.items():
        yield name, _vllm_step(logits, True, **settings), _vllm_step(logits, False, **settings)


def qwen_tts(batch: int) -> Iterator[tuple[str, Call, Call]]:
    """From each codebook's scores to its token, as transformers' loop does it, at qwen-tts's default settings."""
    import transformers

    from jsampler.engines.qwen_tts import Frames

    scores = [peers.tensors(rotating_logits("zipf", batch, width, jnp.float32)[0]) for width in _CODEBOOKS]
    ids = [torch.empty(batch, length) for length in range(len(_CODEBOOKS))]
    frames = Frames(torch.arange(batch, device=scores[0].device), len(_CODEBOOKS))
    params = jt.SamplingParams(temperature=0.9, top_k=50)
    warpers = transformers.TemperatureLogitsWarper(0.9), transformers.TopKLogitsWarper(50)

    def ours(_: int) -> Any:
        first = frames.first_code(params, ids[0], scores[0]).argmax(-1)
        return first, [frames.later_code(params, *pair).argmax(-1) for pair in zip(ids, scores[1:], strict=False)]

    def stock(_: int) -> Any:
        warped = (functools.reduce(lambda x, warp: warp(None, x), warpers, row) for row in scores)
        return [torch.multinomial(row.softmax(-1), 1) for row in warped]

    yield "a frame of 16 codes", ours, stock


_CASES = {"vllm": vllm, "qwen_tts": qwen_tts}
_PACKAGES = {"vllm": "vllm", "qwen_tts": "transformers"}


def _rows() -> Iterator[dict[str, Any]]:
    for engine, batch in itertools.product(_ENGINES.value, map(int, _BATCHES.value)):
        for case, *calls in _CASES[engine](batch):
            row = {"engine": engine, "case": case, "B": batch}
            for side, call in zip(("jsampler", "stock"), calls, strict=True):
                row |= timing.columns(call, _CALLS.value, f"{side}, ")
            yield row


def main(_: list[str]) -> None:
    for engine in _ENGINES.value:
        if engine not in _CASES:
            raise app.UsageError(f"--engines takes {', '.join(_CASES)}")
        catalogue.require(f"--engines={engine}", _PACKAGES[engine])
    reporting.report(reporting.collect(_rows()))
