"""Drawing tokens from logits or probabilities. A `seed` stands for JAX's `seed_keys(seed)`.

A seed is an integer, from which each row derives its own key, or an int64 tensor with one per row. It needs a
`position`. With None or a `torch.Generator` in its place, every call has fresh noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jsampler
from jsampler._call import limits
from jsampler._call.front_end import Arguments
from jsampler._call.types import Implementation, LogprobsMode, Order
from jsampler.results import SampleResult
from jsampler.sampling import op
from jsampler.torch._distributed.front_end import over_ranks
from jsampler.torch._front_end import IN_TORCH, InTorch
from jsampler.torch._runtime import dlpack
from jsampler.torch._runtime.wrappers import Tensors, Unwrapped, in_transform
from jsampler.torch._types import Bias, Device, FloatPerRow, Group, IntegerPerRow, Mask, Seed, Slots
from jsampler.torch.history import History
from jsampler.torch.params import DEFAULT_PARAMS, Params


def sample(
    seed: Seed,
    logits: Annotated[Tensor, "*B V"],
    params: Params = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow | None = None,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    slots: Slots | None = None,
    num_logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    return_kept: bool = False,
    max_kept: int | None = None,
    return_entropy: bool = False,
    truncate: bool = True,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
    group: Group = None,
) -> SampleResult[Tensor]:
    """Draws a token from each row, after the mask, bias, penalties, temperature and filters.

    >>> logits = torch.tensor([[1.0, 40.0, 2.0]])
    >>> jt.sample(None, logits).tokens.tolist(), jt.sample(7, logits, position=0).tokens.tolist()
    ([1], [1])

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      logits: `[..., V]`. A `DTensor` may be split on any of its axes.
      params: numbers, or tensors with a value per row.
      position: a scalar or `[B]`, which a seed requires. Each position has noise of its own.
      logprobs_mode: None stands for "raw_logprobs", but a call that returns logprobs and a kept set must name it.
      group: the process group whose ranks each pass an equal share of the vocabulary, in rank order. Every rank gets
        the whole result.
      vocab_size, history, bias, mask, order, slots, num_logprobs, return_kept, max_kept, return_entropy, truncate,
        noise_dtype, implementation: as in `jsampler.sample`.

    Returns:
      Int64 `.tokens` and int32 `.status`, both `[...]`, with any `.logprobs`, `.kept` and `.entropy` asked for.
    """
    given = dict(
        key=seed, logits=logits, params=params, position=position, history=history, bias=bias, mask=mask, slots=slots
    )
    return over_ranks(op.sample, logits, group)(
        IN_TORCH, given, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, max_kept=max_kept, return_entropy=return_entropy, truncate=truncate,
        noise_dtype=noise_dtype, implementation=implementation,
    )  # fmt: skip


def process_logits(
    logits: Annotated[Tensor, "*B V"],
    params: Params = DEFAULT_PARAMS,
    *,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
) -> Annotated[Tensor, "*B V"]:
    """The float32 logits that `sample` draws from, with dropped tokens at -inf. The result is detached.

    >>> jt.process_logits(torch.tensor([1.0, 4.0, 2.0]), jt.SamplingParams(temperature=0.5, top_k=2)).tolist()
    [-inf, 8.0, 4.0]

    Args:
      logits: `[..., V]`.
      params: scalars, or values per row.
      vocab_size, history, bias, mask, order: as in `jsampler.sample`.

    Returns:
      `[..., V]`, after the mask, bias, penalties, temperature and filters.
    """
    given = dict(logits=logits, params=params, history=history, bias=bias, mask=mask)
    return op.process_logits(IN_TORCH, given, vocab_size=vocab_size, order=order)


def random_sample(
    seed: Seed,
    probs: Annotated[Tensor, "*B V"],
    *,
    position: IntegerPerRow | None = None,
    vocab_size: int | None = None,
    noise_dtype: torch.dtype = torch.float32,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B"]:
    """Draws a token from each row of probabilities, which need not sum to 1.

    >>> jt.random_sample(None, torch.tensor([[0.0, 0.0, 0.3]])).tolist()
    [2]

    Args:
      seed: an integer or an int64 tensor with one per row; or None or a `torch.Generator`, for fresh noise.
      probs: `[..., V]`. NaN and negative values count as 0.
      position: a scalar or `[B]`, which a seed requires. Each position has noise of its own.
      vocab_size, noise_dtype, implementation: as in `jsampler.random_sample`.

    Returns:
      Int64 tokens `[...]`.
    """
    given = dict(key=seed, probs=probs, position=position)
    return op.random_sample(
        IN_TORCH, given, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation
    )


def topk_gumbel_sample(
    logits: Annotated[Tensor, "*B V"],
    noise: Annotated[Tensor, "*B V"],
    topk: IntegerPerRow = 50,
    inv_temperature: FloatPerRow = 1.0,
    *,
    implementation: Implementation = None,
) -> Annotated[Tensor, "*B 1"]:
    """Draws with the caller's noise u: the largest `logit * inv_temperature - log(-log(u))` among the top k.

    >>> logits, noise = torch.tensor([[1.0, 4.0, 2.0]]), torch.tensor([[0.999, 0.01, 0.99]])
    >>> jt.topk_gumbel_sample(logits, noise, topk=2).tolist()
    [[2]]

    Args:
      logits: `[B, V]`.
      noise: uniform values in the shape of `logits`: float32, or float64 for a float64 race. They are clamped to
        `[finfo.tiny, 1 - finfo.epsneg]`.
      topk: a scalar or `[B]`, at least 1.
      inv_temperature: a scalar or `[B]`, which multiplies the logits.
      implementation: as in `jsampler.sample`.

    Returns:
      Int64 tokens `[B, 1]`.
    """
    given = dict(logits=logits, uniform=noise, topk=topk, inv_temperature=inv_temperature)
    return op.topk_gumbel_sample(IN_TORCH, given, implementation=implementation)


def exponential_noise(
    seed: Seed,
    shape: Sequence[int],
    *,
    position: IntegerPerRow | None = None,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> Annotated[Tensor, "*B V"]:
    """The i.i.d. Exp(1) values q with which `sample` draws `argmax(z - log(q))` from logits of `shape`.

    It runs in JAX, since PyTorch's logarithm rounds differently, so a CUDA graph cannot capture it.

    >>> bool((jt.exponential_noise(7, (2, 100), position=0) > 0).all())
    True

    Args:
      seed: an integer, an int64 tensor with one for each row, or None or a `torch.Generator` for fresh noise.
      shape: `[..., V]`.
      position: a scalar or `[B]`. An integer or a tensor as `seed` needs it.
      dtype: float32 or float64.
      device: where the result goes, if no argument is a tensor.

    Returns:
      The noise, which is never 0 and never infinite. A row whose position is a tensor's and out of range is NaN.
    """
    front = InTorch.on(device, seed, position)
    where = torch.empty(0, device=front.device)
    given: Arguments = dict(key=seed, position=position)
    front.resolve_seed(given, where)
    given = front.converted(given)
    noise_type = limits.noise_type("dtype", dtype)
    tensors = {
        name: front.array("seed" if name == "key" else name, x) for name, x in given.items() if isinstance(x, Tensor)
    }

    def run(*plain: Tensor) -> Tensors:
        with dlpack.on(where.device):
            arrays = given | {name: dlpack.to_jax(dlpack.lendable(x)) for name, x in zip(tensors, plain, strict=True)}
            key = jax.lax.bitcast_convert_type(jnp.asarray(arrays["key"], jnp.int64), jnp.uint32)[..., ::-1]
            noise = jsampler.exponential_noise(key, shape, position=arrays["position"], dtype=noise_type)
            with dlpack.borrowed([noise], where.device) as (borrowed,):
                return (borrowed.clone(),)

    (noise,) = Unwrapped.apply(run, None, *tensors.values()) if in_transform() else run(*tensors.values())
    return noise
