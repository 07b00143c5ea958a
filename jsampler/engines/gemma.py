"""gemma's plug-in: `gm.text.Sampler(..., sampling=Sampling(params))`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jsampler
from jsampler._call import limits
from jsampler._call.types import Implementation, Order
from jsampler.engines import reports
from jsampler.engines.hooks import Engine

ENGINE = Engine("gemma", tested="4.0.1")
ENGINE.require("gemma.gm.text:SamplingMethod.get_next_tokens", "self logits rng")

from gemma import gm  # noqa: E402


@dataclasses.dataclass(frozen=True)
class Sampling(gm.text.SamplingMethod):
    """Draws with `jsampler.sample`. A row with a `Status` flag gets a `RuntimeWarning`.

    gemma compiles its loop for each value of this class, so vary the `rng` of a call and keep these fixed.

    Args:
      params: numbers, or NumPy arrays with a value for each prompt. gemma shows no history, so penalties are refused.
      seeds: a 32-bit integer for each prompt, to take the place of its row number. With the same `rng` and seed, a
        prompt has the same text alone and in any batch.
      order, noise_dtype, implementation: as in `sample`.
    """

    params: jsampler.SamplingParams
    _: dataclasses.KW_ONLY
    seeds: Sequence[int] | None = None
    order: Order = "vllm"
    noise_dtype: DTypeLike = jnp.float32
    implementation: Implementation = None

    def __post_init__(self) -> None:
        for name, off in limits.NEUTRAL_PENALTIES.items():
            if np.any(self.params.given().get(name, off) != off):
                raise ValueError(f"{name} needs the tokens so far, which gemma does not give to a sampling method")
        if self.seeds is not None:
            seeds = np.asarray(self.seeds)
            if seeds.ndim != 1 or seeds.dtype.kind not in "iu" or seeds.min() < 0 or seeds.max() >= 2**32:
                raise ValueError(f"seeds must list an integer in [0, 2**32) for each prompt, got {self.seeds!r}")
            object.__setattr__(self, "seeds", tuple(seeds.tolist()))

    def get_next_tokens(self, logits: jax.Array, rng: jax.Array) -> jax.Array:
        if self.seeds is not None:
            if logits.shape[:-1] != (len(self.seeds),):
                raise ValueError(f"there are {len(self.seeds)} seeds for a batch of shape {logits.shape[:-1]}")
            rng = jax.vmap(jax.random.fold_in, (None, 0))(rng, np.array(self.seeds, np.uint32))
        result = jsampler.sample(
            rng, logits, self.params, order=self.order, noise_dtype=self.noise_dtype, implementation=self.implementation
        )
        # The loop carries no state of ours, so only a step that has a flag calls back to the host.
        jax.lax.cond(result.status.any(), lambda: jax.debug.callback(_warn, result.status), lambda: None)
        return result.tokens


def _warn(flags: np.ndarray) -> None:
    reports.warn(reports.describe(flags, "of a step"))
