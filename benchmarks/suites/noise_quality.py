"""Tests the noise hard: uniformity, the lower tail, and independence of neighbouring ids, positions and seeds.

    python -m benchmarks noise_quality                 # 10^10 draws from the kernels, on a GPU.
    python -m benchmarks noise_quality --draws=1e7     # From XLA, on a CPU.

It exits with 1 if a p-value is below 1e-4.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from absl import flags

import jsampler
from benchmarks import reporting
from benchmarks.noise_kernel import draw_noise

_DRAWS = flags.DEFINE_float("draws", 1e10, "At least this many values are drawn.")

_WIDTH, _CELLS = 4096, 16
_TAILS = (8, 12, 16, 20, 24, 28, 30)
_BOTH_SMALL = 2.0**-7


@jax.jit
def _tally(q: jax.Array) -> dict[str, jax.Array]:
    """`q` is `[2 positions, seeds, ids]`. The pairs of each test are disjoint, so they are independent."""

    def histogram(cells: jax.Array) -> jax.Array:
        cells = cells.reshape(-1, 1024)  # A histogram for each column, or the additions would collide.
        return jnp.zeros((1024, _CELLS**2), jnp.int32).at[jnp.arange(1024)[None], cells].add(1).sum(0)

    def cell(values: jax.Array, cells: int) -> jax.Array:
        return jnp.minimum(-jnp.expm1(-values) * cells, cells - 1).astype(jnp.int32)

    def apart(distance: int) -> tuple[jax.Array, jax.Array]:
        blocks = q.reshape(-1, 2, distance)
        return blocks[:, 0], blocks[:, 1]

    tallies = {"uniformity": histogram(cell(q, _CELLS**2)), "zero or infinite": ((q == 0) | jnp.isinf(q)).sum()}
    tallies |= {f"below 2^-{bits}": (q < 2.0**-bits).sum() for bits in _TAILS}
    pairs = {f"ids {distance} apart": apart(distance) for distance in (1, 16, 32)}
    for name, (a, b) in {**pairs, "positions": (q[0], q[1]), "seeds": (q[:, 0::2], q[:, 1::2])}.items():
        tallies[f"{name}: joint"] = histogram(cell(a, _CELLS) * _CELLS + cell(b, _CELLS))
        tallies[f"{name}: both small"] = ((a < _BOTH_SMALL) & (b < _BOTH_SMALL)).sum()
    return tallies


def examine(draw: Callable[[jax.Array, int, int], jax.Array], draws: float) -> list[dict[str, Any]]:
    """A p-value for each test of `draw(keys, position, width)`."""
    rows = 2 * int(np.clip(draws / (16 * _WIDTH), 1, 4096))
    chunks, totals = int(np.ceil(draws / (2 * rows * _WIDTH))), dict[str, Any]()
    for chunk in reporting.progress(range(chunks), "drawing"):
        keys = jsampler.seed_keys(np.arange(rows) + chunk // 2 * rows)
        q = jnp.stack([draw(keys, 2 * (chunk % 2) + i, _WIDTH) for i in (0, 1)])
        totals = {name: totals.get(name, 0) + x.astype(np.int64) for name, x in jax.device_get(_tally(q)).items()}

    total, results = chunks * 2 * rows * _WIDTH, []
    for name, counts in totals.items():
        row: dict[str, Any] = {"test": name, "draws": total}
        if counts.ndim:
            row["p-value"] = float(scipy.stats.chisquare(counts).pvalue)
        else:
            trials, chance = total, 0.0
            if name.startswith("below"):
                chance = -np.expm1(-(2.0 ** int(name.split("^")[1])))
            elif name.endswith("small"):
                trials, chance = total // 2, np.expm1(-_BOTH_SMALL) ** 2
            row |= {"p-value": float(scipy.stats.binomtest(int(counts), trials, chance).pvalue), "count": int(counts)}
            row["expected"] = float(trials * chance)
        results.append(row)
    return results


def main(_: list[str]) -> int:
    source = jsampler.choose_implementation(np.zeros(1, np.float32)).implementation
    rows = examine(lambda keys, position, width: draw_noise(keys, position, width, "float32", source), _DRAWS.value)
    reporting.report([{**row, "source": source} for row in rows])
    return int(min(row["p-value"] for row in rows) < 1e-4)
