"""The inputs of the benchmarks. The tests use the same shapes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsampler import SamplingParams
from jsampler._cli.logit_files import model_logits

WIDE = 151_936
TEMPERATURE = 0.9
KINDS = ("zipf", "real", "normal", "flat", "tied")
OTHER_VOCABS = (32_000, 50_257, 128_256, 262_144)

# The (B, V, k) of hpc-ops' benchmark of its Qwen3-TTS sampler.
SPEECH_SHAPES = (
    (8, 64, 64), (8, 256, 16), (1, 512, 16), (16, 512, 50), (8, 1024, 32), (32, 1024, 64), (16, 1536, 50),
    (8, 2048, 16), (1, 2048, 50), (8, 2048, 50), (32, 2048, 50), (64, 2048, 64),
)  # fmt: skip

QUESTIONS = [
    "Why do leaves change colour in autumn?", "Write a function that checks whether a word is a palindrome.",
    "Make up a short tale about a clockmaker.", "How many minutes are there in a week? Explain.",
    "Suggest a vegetarian dinner for six.", "Wie funktioniert ein Kühlschrank?", "What does a database index do?",
    "Write a polite note that declines an invitation.", "Summarise the causes of the French Revolution.",
    "Give me three tips for a job interview.", "Write a SQL query that finds duplicate e-mail addresses.",
    "Describe a harbour at dawn.", "What is the difference between a virus and a bacterium?",
    "How should I start training for a marathon?", "Prove that the sum of two odd numbers is even.",
    "Plan a weekend in Lisbon.",
]  # fmt: skip

_DISTINCT_ROWS = 64
_PAST_L2 = 200e6  # Bytes: four times an H100's L2 cache.


class Filter(NamedTuple):
    k: int = 0
    p: float = 1.0

    def __str__(self) -> str:
        parts = [f"k={self.k}"] * (self.k > 0) + [f"p={self.p}"] * (self.p < 1)
        return " ".join(parts) or "temperature"


FILTERS = (
    Filter(), Filter(1), Filter(20), Filter(1000), Filter(10_000), Filter(p=0.5), Filter(p=0.95), Filter(p=0.99),
    Filter(50, 0.9), Filter(1000, 0.95), Filter(10_000, 0.99),
)  # fmt: skip


PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}


def with_penalties(params: SamplingParams, batch: int) -> SamplingParams:
    return params.replace(**{name: jnp.full(batch, amount) for name, amount in PENALTIES.items()})


def prompts_for(tokenizer: Any) -> list[str]:
    """`QUESTIONS`, in the model's chat template if it has one."""
    if not tokenizer.chat_template:
        return QUESTIONS
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)


def zipf_text(rng: np.random.Generator, rows: int, length: int, vocab: int) -> np.ndarray:
    return rng.permutation(vocab)[(rng.zipf(1.2, (rows, length)) - 1) % vocab]


def row_params(filters: tuple[Filter, ...], batch: int) -> SamplingParams:
    """Per-row parameters on the device; rows take `filters` in turn."""
    k, p = (np.resize(column, batch) for column in zip(*filters, strict=True))
    params = SamplingParams(np.full(batch, TEMPERATURE), k, p)
    return jax.device_put(params)


@functools.cache
def host_rows(kind: str, vocab: int, real_logits: str | None = None) -> np.ndarray:
    """Distinct float32 rows. "real" ones have their model's vocabulary, and "mixed" ones take the kinds in turn."""
    rng, shape = np.random.default_rng(0), (_DISTINCT_ROWS, vocab)
    if kind == "real":
        return model_logits(real_logits).logits.astype(np.float32)
    if kind == "mixed":
        parts = [host_rows(part, vocab if part != "real" else 0, real_logits) for part in KINDS]
        parts = [np.pad(x[:, :vocab], [(0, 0), (0, max(vocab - x.shape[1], 0))], "minimum") for x in parts]
        return np.stack([parts[i % len(parts)][i % len(parts[i % len(parts)])] for i in range(_DISTINCT_ROWS - 4)])
    normal = rng.standard_normal(shape, np.float32)
    if kind == "zipf":
        by_rank = np.broadcast_to(-1.3 * np.log(np.arange(1, vocab + 1, dtype=np.float32)), shape)
        return rng.permuted(by_rank, axis=1) + np.float32(0.3) * normal
    return {"normal": normal, "flat": np.zeros(shape, np.float32), "tied": np.round(normal)}[kind]


def rotation(rows: Any, batch: int, dtype: Any = jnp.float32, most: int = 64) -> list[jax.Array]:
    """Separate `[batch, V]` arrays, which together overflow the L2 cache unless that takes more than `most`."""
    pool = jnp.asarray(rows).astype(dtype)
    copies = int(
        np.clip(np.ceil(_PAST_L2 / (batch * pool[0].nbytes)), 2, most if jax.default_backend() == "gpu" else 2)
    )
    return [jnp.take(pool, (np.arange(batch) + i * batch) % len(pool), 0) for i in range(copies)]


@functools.lru_cache(2)
def rotating_logits(kind: str, batch: int, vocab: int, dtype: Any, real_logits: str | None = None) -> list[jax.Array]:
    return rotation(host_rows(kind, vocab, real_logits), batch, dtype, most=512 if vocab > 2048 else 32)
