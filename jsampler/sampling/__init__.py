"""Drawing tokens from logits or probabilities."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jsampler._call.types import (
    AxisName,
    Bias,
    FloatPerRow,
    Floats,
    Implementation,
    IntegerPerRow,
    Key,
    LogprobsMode,
    Mask,
    Order,
    Slots,
)
from jsampler._jax.front_end import IN_JAX
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import SampleResult
from jsampler.sampling import op


def sample(
    key: Key,
    logits: Annotated[Floats, "*B V"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    position: IntegerPerRow = 0,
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
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> SampleResult[jax.Array]:
    """Draws a token from each row: the kept i with the largest `z[i] - log(q[i])`.

    Here z is `process_logits(...)` and q is `exponential_noise(...)`. The steps are mask, bias, penalties,
    temperature, the filters in their `order`, draw.

    >>> params = jsampler.SamplingParams(top_k=1)
    >>> jsampler.sample(jax.random.key(0), jnp.array([[1.0, 4.0, 2.0]]), params).tokens.tolist()
    [1]

    Args:
      key: one key, or one per row.
      logits: `[..., V]` in float32, bfloat16 or float16 (or float64 under x64).
      params: scalars, or values per row.
      position: a scalar or `[B]`. Each position has fresh noise, so one key serves a whole request.
      vocab_size: columns from here on are padding.
      history: the prompts and outputs, which the penalties need.
      bias: added to the logits: `[B, V]`, a dict `{id: value}`, a list with a dict for each row, or a tuple
        `(ids, values)` of `[B, n]` padded with id -1, or of lists of any lengths.
      mask: the allowed tokens: bool `[B, V]`, or int32 `[B, ceil(V / 32)]` bits.
      order: whose filters to match: "vllm", "transformers", "joint" (SGLang) or "temperature_last" (llama.cpp).
      slots: `[B]`. Row i then reads entry `slots[i]` of the keys, `params`, `history` and `bias`, which have N entries.
        A negative slot marks a padding row.
      num_logprobs: if given, `.logprobs` holds the drawn token's and this many top ones; with -1, all of them.
      logprobs_mode: "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits" or "scaled_logprobs".
        None stands for "raw_logprobs", but a call that returns logprobs and a kept set must name its mode.
      return_kept: whether `.kept` holds the kept set, as bits.
      max_kept: if given, `.kept` holds the kept set as `KeptIds`, with this many ids in a row.
      return_entropy: whether `.entropy` holds that of the distribution which `logprobs_mode` names.
      truncate: False leaves min-p, top-k and top-p out of the program. A row that uses one is then a bad parameter.
      noise_dtype: float32, or float64 under `jax_enable_x64`.
      implementation: "xla", "pallas", "interpret" (the kernels on the CPU), or None for the fastest that can run.
      batch_axis_name: the mesh axis that splits the first axis of `logits`.
      vocab_axis_name: the mesh axis that splits the vocabulary.

    Returns:
      Int32 `.tokens` and `.status`, both `[...]`, with any `.logprobs`, `.kept` and `.entropy` asked for.
    """
    given = dict(
        key=key, logits=logits, params=params, position=position, history=history, bias=bias, mask=mask, slots=slots
    )
    return op.sample(
        IN_JAX, given, vocab_size=vocab_size, order=order, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        return_kept=return_kept, max_kept=max_kept, return_entropy=return_entropy, truncate=truncate,
        noise_dtype=noise_dtype, implementation=implementation, batch_axis_name=batch_axis_name,
        vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def process_logits(
    logits: Annotated[Floats, "*B V"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    vocab_axis_name: AxisName = None,
) -> Annotated[jax.Array, "*B V"]:
    """The float32 logits that `sample` draws from, with dropped tokens at -inf. Float64 logits stay float64.

    >>> jsampler.process_logits(jnp.array([1.0, 4.0, 2.0]), jsampler.SamplingParams(temperature=0.5, top_k=2)).tolist()
    [-inf, 8.0, 4.0]

    Args:
      logits: `[..., V]`.
      params: scalars, or values per row.
      vocab_size, history, bias, mask, order, vocab_axis_name: as in `sample`.

    Returns:
      `[..., V]`, after the mask, bias, penalties, temperature and filters.
    """
    given = dict(logits=logits, params=params, history=history, bias=bias, mask=mask)
    return op.process_logits(IN_JAX, given, vocab_size=vocab_size, order=order, vocab_axis_name=vocab_axis_name)


def random_sample(
    key: Key,
    probs: Annotated[Floats, "*B V"],
    *,
    position: IntegerPerRow = 0,
    vocab_size: int | None = None,
    noise_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    batch_axis_name: AxisName = None,
    vocab_axis_name: AxisName = None,
) -> Annotated[jax.Array, "*B"]:
    """Draws `argmax(probs / q)` with the noise of `sample`. Rows need not sum to 1; NaN and negatives count as 0.

    >>> jsampler.random_sample(jax.random.key(0), jnp.array([[0.0, 0.0, 0.3]])).tolist()
    [2]

    Args:
      key: one key, or one per row.
      probs: `[..., V]`.
      position, vocab_size, noise_dtype, implementation, batch_axis_name, vocab_axis_name: as in `sample`.

    Returns:
      Int32 tokens `[...]`.
    """
    given = dict(key=key, probs=probs, position=position)
    return op.random_sample(
        IN_JAX, given, vocab_size=vocab_size, noise_dtype=noise_dtype, implementation=implementation,
        batch_axis_name=batch_axis_name, vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def topk_gumbel_sample(
    logits: Annotated[Floats, "*B V"],
    noise: Annotated[Floats, "*B V"],
    topk: IntegerPerRow = 50,
    inv_temperature: FloatPerRow = 1.0,
    *,
    implementation: Implementation = None,
) -> Annotated[jax.Array, "*B 1"]:
    """Draws with the caller's noise u: the largest `logit * inv_temperature - log(-log(u))` among the top k.

    >>> logits, noise = jnp.array([[1.0, 4.0, 2.0]]), jnp.array([[0.999, 0.01, 0.99]])
    >>> jsampler.topk_gumbel_sample(logits, noise, topk=2).tolist()
    [[2]]

    Args:
      logits: `[B, V]`.
      noise: uniform values in the shape of `logits`: float32, or float64 for a float64 race. They are clamped to
        `[finfo.tiny, 1 - finfo.epsneg]`.
      topk: a scalar or `[B]`, at least 1.
      inv_temperature: a scalar or `[B]`, which multiplies the logits.
      implementation: as in `sample`.

    Returns:
      Int32 tokens `[B, 1]`.
    """
    given = dict(logits=logits, uniform=noise, topk=topk, inv_temperature=inv_temperature)
    return op.topk_gumbel_sample(IN_JAX, given, implementation=implementation)
