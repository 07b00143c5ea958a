"""Times options and hard inputs against the call that they should be near, and the rules against repeats by length."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import jsampler
from benchmarks import cases, peers, reporting, timing
from benchmarks.cases import rotating_logits

_BATCHES = flags.DEFINE_list("batches", ["1", "32", "256"], "Rows in a call.")
_DTYPES = flags.DEFINE_list("dtypes", ["bfloat16", "float32"], "Of the logits.")
_VOCAB = flags.DEFINE_integer("vocab", 151_936, "The width of the logits.")
_CALLS = flags.DEFINE_integer("calls", 20, "Calls in a timing.")

Step = Callable[[jax.Array], Any]


def _time(step: Step, inputs: list[Any]) -> float:
    call = peers.rotating(jax.jit(step), inputs)
    wall = timing.wall_time(call, _CALLS.value)
    return sum(timing.kernel_times(call, _CALLS.value).values()) if timing.on_gpu() else wall


def _sample(params: jsampler.SamplingParams, **options: Any) -> Step:
    return lambda logits: jsampler.sample(jax.random.key(0), logits, params, **options)


def pairs() -> Iterator[tuple[str, str, Step, Step]]:
    """A case, its kind of row, its call, and the call to compare it with."""
    warm = jsampler.SamplingParams(cases.TEMPERATURE)
    usual, ids, amounts = (
        warm.replace(top_k=50, top_p=0.9),
        np.arange(4096) * (_VOCAB.value // 4096),
        np.full(4096, 1e-3),
    )
    yield "soft_cap", "zipf", _sample(usual.replace(soft_cap=30.0)), _sample(usual)
    yield "top_n_sigma", "zipf", _sample(usual.replace(top_n_sigma=4.0)), _sample(usual)
    yield "p=1e-4 against 0.9", "flat", _sample(warm.replace(top_p=1e-4)), _sample(warm.replace(top_p=0.9))
    yield "4,096 biases on one id", "zipf", _sample(usual, bias=(0 * ids, amounts)), _sample(usual, bias=(ids, amounts))
    yield "every logprob against a sort", "zipf", _sample(usual, num_logprobs=-1), lambda x: jnp.argsort(x.astype("f4"))


def repeats() -> Iterator[dict[str, Any]]:
    rules = {
        "no_repeat_ngram_mask": functools.partial(jsampler.no_repeat_ngram_mask, ngram_size=3, vocab_size=_VOCAB.value),
        "dry_bias": functools.partial(jsampler.dry_bias, vocab_size=_VOCAB.value, multiplier=0.8),
    }
    rules["dry_bias, window=512"] = functools.partial(rules["dry_bias"], window=512)
    rules["dry_bias, 8 breakers of 4"] = functools.partial(rules["dry_bias"], breakers=np.arange(32).reshape(1, 8, 4))
    for name, rule in rules.items():
        for length in (512, 4096, 32_768):
            text = jnp.asarray(cases.zipf_text(np.random.default_rng(0), 8, length, _VOCAB.value))
            for kind, tokens in (("zipf", text), ("one token", 0 * text)):
                yield {"case": f"{name}, n={length}", "rows": kind, "B": 8, "us": _time(rule, [tokens])}


def options() -> Iterator[dict[str, Any]]:
    for dtype, batch in itertools.product(_DTYPES.value, map(int, _BATCHES.value)):
        for case, kind, *steps in pairs():
            ours, other = (_time(step, rotating_logits(kind, batch, _VOCAB.value, dtype)) for step in steps)
            yield {"case": case, "rows": kind, "logits": dtype, "B": batch, "us": ours, "times the other": ours / other}


def main(_: list[str]) -> None:
    reporting.report(reporting.collect(itertools.chain(options(), repeats())))
