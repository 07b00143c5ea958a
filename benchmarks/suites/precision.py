"""Does a rare token win at its true rate? vLLM's two experiments, for stock JAX and for every path of jsampler.

    python -m benchmarks precision            # On a GPU.
    python -m benchmarks precision --small    # On a CPU: too few draws to catch stock JAX.

It exits with 1 if a count of ours is outside the 99.9% Poisson interval, or a draw of ours is 0.
"""

from __future__ import annotations

import concurrent.futures
import functools
import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from absl import flags

import jsampler
from benchmarks import reporting
from benchmarks.noise_kernel import draw_noise

_SMALL = flags.DEFINE_bool("small", False, "Runs the form that suits a CPU.")


class Size(NamedTuple):
    draws: int
    below: float
    races: int
    tail: int
    gap: float
    rows: int  # At once.


FULL = Size(draws=200_000_000, below=2.0**-24, races=100_000, tail=262_144, gap=20.5, rows=500)
SMALL = Size(draws=4_000_000, below=2.0**-17, races=1000, tail=4096, gap=11.5, rows=250)


def _verdict(count: int, expected: float) -> dict[str, Any]:
    low, high = scipy.stats.poisson.interval(0.999, expected)
    return {
        "count": count,
        "expected": expected,
        "interval": f"{low:.0f} to {high:.0f}",
        "inside": bool(low <= count <= high),
    }


def small_draws(size: Size, source: str, dtype: str) -> dict[str, Any]:
    width, chunks = 4000, []
    keys = jsampler.seed_keys(np.arange(size.rows))
    for chunk in range(size.draws // (size.rows * width)):
        if source == "stock":
            q = jax.random.exponential(jax.random.key(chunk), (size.rows, width), dtype)
        else:
            q = draw_noise(keys, chunk, width, dtype, source)
        chunks.append(((q < size.below).sum(), (q == 0).sum(), q.min()))
    below, zeros, least = np.array(jax.device_get(chunks), np.float64).T
    verdict = _verdict(int(below.sum()), size.draws * -math.expm1(-size.below))
    row = {"experiment": f"draws below 2^{math.log2(size.below):.0f}", "source": source, "noise": dtype, **verdict}
    return {**row, "zeros": int(zeros.sum()), "minimum": float(least.min())}


def _recover_from_logits(key: jax.Array, logits: jax.Array, **options: Any) -> jax.Array:
    """The draft is outside the vocabulary, so it is always rejected and the residual is the whole target."""
    drafts = jnp.full((len(logits), 1), -1, jnp.int32)
    return jsampler.rejection_sample(key, jnp.stack([logits, logits], 1), drafts, **options).tokens[:, 0]


def _recover(key: jax.Array, logits: jax.Array, **options: Any) -> jax.Array:
    """Q takes half of each token's probability, so the residual is in proportion to P."""
    p = jax.nn.softmax(logits)
    return jsampler.sample_recovered(key, p, jnp.zeros(len(p), jnp.int32), p / 2, **options)


PATHS: dict[str, Any] = {
    "sample": lambda key, x, **options: jsampler.sample(key, x, **options).tokens,
    # Dropping one token of the tail changes the expected count by less than 0.1%.
    "sample with top-k": lambda key, x, **options: (
        jsampler.sample(key, x, jsampler.SamplingParams(top_k=x.shape[1] - 1), **options).tokens
    ),
    "random_sample": lambda key, x, **options: jsampler.random_sample(key, jax.nn.softmax(x), **options),
    "draft": lambda key, x, **options: jsampler.draft(key, x, step=0, **options).tokens,
    "sample_recovered": _recover,
    "rejection_sample": _recover_from_logits,
}
STOCK: dict[str, Any] = {
    "categorical": lambda key, x, dtype: jax.random.categorical(key, x.astype(dtype)),
    "probs / exponential": lambda key, x, dtype: (
        jax.nn.softmax(x).astype(dtype) / jax.random.exponential(key, x.shape, dtype)
    ).argmax(1),
}


def tail_hits(size: Size, source: str, dtype: str, path: str) -> dict[str, Any]:
    """One token has logit 0, and `size.tail` others are `size.gap` lower."""
    if source == "stock":
        draw = functools.partial(STOCK[path], dtype=dtype)
    else:
        draw = functools.partial(PATHS[path], noise_dtype=dtype, implementation=source)

    @jax.jit
    def count(seed: jax.Array, row: jax.Array) -> jax.Array:
        return (draw(jax.random.key(seed), jnp.broadcast_to(row, (size.rows, len(row)))) != 0).sum()

    row, tail = jnp.full(size.tail + 1, -size.gap, jnp.float32).at[0].set(0), size.tail * math.exp(-size.gap)
    hits = sum(jax.device_get([count(seed, row) for seed in range(size.races // size.rows)]))
    verdict = _verdict(int(hits), size.races * tail / (1 + tail))
    return {"experiment": f"tail hits, {path}", "source": source, "noise": dtype, **verdict}


def main(_: list[str]) -> int:
    jax.config.update("jax_enable_x64", True)
    size = SMALL if _SMALL.value else FULL
    sources = ["stock", *dict.fromkeys(["xla", jsampler.choose_implementation(np.zeros(1, np.float32)).implementation])]
    kinds = [(source, dtype) for source in sources for dtype in ("float32", "float64")]
    jobs = [functools.partial(small_draws, size, *kind) for kind in kinds]
    jobs += [
        functools.partial(tail_hits, size, *kind, path)
        for kind in kinds
        for path in (STOCK if "stock" in kind else PATHS)
    ]
    rows = []
    with concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for future in reporting.progress([pool.submit(job) for job in jobs], "experiments"):
            rows.append(future.result())
            reporting.save(rows)
    reporting.report(rows)
    return int(any(row["source"] != "stock" and (not row["inside"] or row.get("zeros")) for row in rows))
