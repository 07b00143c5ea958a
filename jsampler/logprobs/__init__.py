"""The logprobs of given tokens: differentiable ones for trainers, and top ones for evaluation and serving."""

from __future__ import annotations

import functools
from typing import Annotated, Any

import jax

from jsampler._call import host
from jsampler._call.types import AxisName, Bias, Floats, Implementation, Integers, LogprobsMode, Mask, Order
from jsampler._jax.front_end import IN_JAX
from jsampler.history import History
from jsampler.logprobs import op, top
from jsampler.logprobs.kept_product import kept_products
from jsampler.logprobs.op import IdLists, Scores
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import KeptIds, Logprobs
from pallas_kernels.spec.operands import Operands


def token_logprobs(
    logits: Annotated[Floats, "*B V"],
    tokens: Annotated[Integers, "*B, or *B n"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    kept: Mask | KeptIds[Any] | IdLists | None = None,
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    logprobs_mode: LogprobsMode | None = None,
    return_entropy: bool = False,
    truncate: bool = True,
    implementation: Implementation = None,
    vocab_axis_name: AxisName = None,
) -> Scores:
    """The logprobs of `tokens` (`[...]`, or `[..., n]` chosen ids) under the distribution that `sample` draws from.

    A row with only negative tokens is padding, and has 0. Any other token outside the kept set or the vocabulary has
    -inf. Neither has a gradient. A row with a NaN logit or a bad parameter has NaN for its values and its gradient.
    This runs in XLA.

    >>> params = jsampler.SamplingParams(top_k=2)
    >>> logprobs = jsampler.token_logprobs(jnp.zeros(4), [0, 3], params, logprobs_mode="processed_logprobs")
    >>> jnp.exp(logprobs).tolist()
    [0.5, 0.0]

    Args:
      logits: `[..., V]`.
      tokens: `[...]`, or `[..., n]` chosen ids.
      params: those of the rollout.
      kept: `sample`'s kept set, as bits, `KeptIds` or lists of ids. It takes the place of min-p, top-k and top-p, so
        an unchanged policy has an importance ratio of 1, and a changed one cannot drop the token that was drawn. A set
        that overflowed is replayed as the row's top `count` tokens and its first scored one.
      logprobs_mode: that of the rollout, for the result to be what the rollout reported. Only the "processed" modes
        truncate or use `kept`. It is required with `params` and no `kept`; otherwise None stands for
        "processed_logprobs".
      return_entropy: whether to return each row's entropy too, which is that of the same distribution.
      vocab_size, history, bias, mask, order, truncate, implementation, vocab_axis_name: as in `sample`.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, `(logprobs, entropy)`.
    """
    if implementation in ("pallas", "interpret"):
        raise ValueError(f"implementation={implementation!r} cannot run: token_logprobs has no kernel in JAX")
    has_params = params is not DEFAULT_PARAMS
    given = dict(logits=logits, tokens=tokens, params=params, kept=kept, history=history, bias=bias, mask=mask)
    return op.token_logprobs(
        IN_JAX, given, has_params, implementation, vocab_size=vocab_size, order=order, logprobs_mode=logprobs_mode,
        return_entropy=return_entropy, truncate=truncate, implementation=implementation or "xla",
        vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def kept_logprobs(
    hidden: Annotated[Floats, "*B H"],
    weight: Annotated[Floats, "V H"],
    tokens: Annotated[Integers, "*B, or *B n"],
    kept: KeptIds[Any] | IdLists,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    bias: Annotated[Floats, "V"] | None = None,
    return_entropy: bool = False,
    implementation: Implementation = None,
) -> Scores:
    """`token_logprobs(hidden @ weight.T + bias, tokens, params, kept=kept)`, reading only the kept rows of `weight`.

    It computes every logit only where a set overflowed. Its sums are in float32, and it is differentiable in reverse
    mode.

    >>> kept = jsampler.KeptIds(ids=jnp.array([3, 1, -1]), count=jnp.array(2))
    >>> float(jnp.exp(jsampler.kept_logprobs(jnp.zeros(8), jnp.ones((4, 8)), 3, kept)))
    0.5

    Args:
      hidden: `[..., H]`.
      weight: the output layer, `[V, H]`.
      tokens: `[...]`, or `[..., n]` chosen ids.
      kept: what the rollout's `max_kept` returned, or lists of ids.
      params: those of the rollout.
      bias: the layer's own, `[V]`.
      return_entropy: whether to return each row's entropy too.
      implementation: that of the product, with the values that `sample` takes.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, those and the entropy.
    """
    layer, given = _layer(hidden, weight, bias), dict(tokens=tokens, kept=kept, params=params)
    products = functools.partial(kept_products, implementation, *layer.values())
    return op.kept_logprobs(IN_JAX, products, layer, given, return_entropy=return_entropy, implementation="xla")


def top_logprobs(
    logits: Annotated[Floats, "*B V"],
    tokens: Annotated[Integers, "*B"],
    num_logprobs: int,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    logprobs_mode: LogprobsMode = "raw_logprobs",
    vocab_size: int | None = None,
    history: History | None = None,
    bias: Bias | None = None,
    mask: Mask | None = None,
    order: Order = "vllm",
    truncate: bool = True,
    implementation: Implementation = None,
    vocab_axis_name: AxisName = None,
) -> Logprobs[jax.Array]:
    """What `sample(num_logprobs=...).logprobs` would be, had `tokens` been drawn. It has no gradient.

    >>> scores = jsampler.top_logprobs(jnp.array([[1.0, 4.0, 2.0]]), [0], 2)
    >>> scores.token_ids.tolist(), scores.ranks.tolist()
    ([[0, 1, 2]], [3])

    Args:
      logits: `[..., V]`.
      tokens: `[...]`. A negative one marks padding, whose row has the ids -1, the values 0 and the rank 0.
      num_logprobs: how many of each row's top tokens to list; with -1, all of them.
      params: scalars, or values per row. The "raw" modes use only their `soft_cap`.
      logprobs_mode, vocab_size, history, bias, mask, order, truncate, implementation, vocab_axis_name: as in `sample`.

    Returns:
      `Logprobs`. A row with a NaN or +inf logit, a bad parameter or a token past the vocabulary has NaN for its values.
    """
    given = dict(logits=logits, scored=tokens, params=params, history=history, bias=bias, mask=mask)
    return top.top_logprobs(
        IN_JAX, given, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode, vocab_size=vocab_size, order=order,
        truncate=truncate, implementation=implementation, vocab_axis_name=vocab_axis_name,
    )  # fmt: skip


def top_logprobs_from_hidden(
    hidden: Annotated[Floats, "*B H"],
    weight: Annotated[Floats, "V H"],
    tokens: Annotated[Integers, "*B"],
    num_logprobs: int,
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    bias: Annotated[Floats, "V"] | None = None,
    logprobs_mode: LogprobsMode = "raw_logprobs",
    vocab_size: int | None = None,
    order: Order = "vllm",
    truncate: bool = True,
    implementation: Implementation = None,
) -> Logprobs[jax.Array]:
    """`top_logprobs(hidden @ weight.T + bias, ...)`, holding at most 256 MiB of float32 logits at a time.

    >>> jsampler.top_logprobs_from_hidden(jnp.array([[1.0, 4.0, 2.0]]), jnp.eye(3), [0], 2).token_ids.tolist()
    [[0, 1, 2]]

    Args:
      hidden: `[..., H]` in float32, bfloat16 or float16.
      weight: the output layer, `[V, H]`.
      bias: the layer's own, `[V]`.
      tokens, num_logprobs, params, logprobs_mode, vocab_size, order, truncate, implementation: as in `top_logprobs`.

    Returns:
      What `top_logprobs` returns.
    """
    return top.from_hidden(
        IN_JAX, _layer(hidden, weight, bias), tokens, params, num_logprobs=num_logprobs, logprobs_mode=logprobs_mode,
        vocab_size=vocab_size, order=order, truncate=truncate, implementation=implementation,
    )  # fmt: skip


def _layer(hidden: Floats, weight: Floats, bias: Floats | None) -> dict[str, Any]:
    return {
        "hidden": host.operand(Operands.logits, hidden, "hidden"),
        "weight": host.operand(Operands.logits, weight, "weight"),
        "bias": None if bias is None else host.operand(Operands.logits, bias, "bias"),
    }
