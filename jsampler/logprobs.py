"""Differentiable logprobs, for trainers."""

from __future__ import annotations

import functools
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp

from jsampler._backends.interface import Backend
from jsampler._calls import sharding
from jsampler._calls.execution import backend_for, execute
from jsampler._calls.inputs import gather_with
from jsampler._calls.kept_product import kept_product
from jsampler._core import bits, host, required
from jsampler._core import kept as kept_sets
from jsampler._core.call import Shape, Spec
from jsampler._core.types import Array, AxisName, Bias, Floats, Implementation, Integers, LogprobsMode, Mask, Order
from jsampler.history import History
from jsampler.params import DEFAULT_PARAMS, SamplingParams
from jsampler.results import KeptIds
from jsampler.xla.kept_product import sum_type
from pallas_kernels.spec.operands import Operands

Scores: TypeAlias = Annotated[Any, "logprobs *B or *B n, or a tuple of them and the entropy *B"]


def _ids_and_count(kept: Any, batch: Shape) -> tuple[Array, Array]:
    ids, count = host.integers("kept ids", kept[0]), host.integers("kept count", kept[1])
    kept_sets.check_shapes(ids.shape, count.shape, batch)
    return ids, count


@functools.partial(jax.jit, static_argnums=2)
@host.standard_promotion()
def _members(ids: jax.Array, count: jax.Array, vocab: int) -> tuple[jax.Array, jax.Array]:
    """Each member of the sets once, among -1, and which sets overflowed. Those have no members."""
    count, most = bits.clipped(count, ids.shape[-1] + 1)[..., None], ids.shape[-1]
    ids = jnp.sort(jnp.where((jnp.arange(most) < count) & (count <= most), bits.valid_ids(ids, vocab), -1))
    repeats = jnp.diff(ids, prepend=jnp.full_like(ids[..., :1], -1)) == 0
    return jnp.where(repeats, -1, ids), count[..., 0] > most


@functools.partial(jax.jit, static_argnums=1)
def _as_bits(members: jax.Array, width: int) -> jax.Array:
    words = jnp.zeros((*members.shape[:-1], -(-width // 32)), jnp.int32)
    return bits.scatter_add(words, members >> 5, 1 << (members & 31))


@jax.jit
def _nan_in(rows: jax.Array, scores: Scores) -> Scores:
    return jax.tree.map(lambda x: jnp.where(rows if x.ndim == rows.ndim else rows[..., None], jnp.nan, x), scores)


def token_logprobs(
    logits: Annotated[Floats, "*B V"],
    tokens: Annotated[Integers, "*B, or *B n"],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    kept: Mask | KeptIds[Any] | None = None,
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

    A token outside the kept set or the vocabulary has -inf and no gradient. A row whose ids overflowed has NaN and no
    gradient. A row with a NaN logit or a bad parameter has NaN for its values and its gradient. This runs in XLA.

    >>> import jax.numpy as jnp
    >>> params = SamplingParams(top_k=2)
    >>> jnp.exp(token_logprobs(jnp.zeros(4), jnp.array([0, 3]), params, logprobs_mode="processed_logprobs")).tolist()
    [0.5, 0.0]

    The arguments are those of `sample`, and:

    Args:
      kept: `sample`'s kept set, as bits or as `KeptIds`. It takes the place of min-p, top-k and top-p, so an unchanged
        policy has an importance ratio of 1, and a changed one cannot drop the token that was drawn.
      logprobs_mode: that of the rollout, for the result to be what the rollout reported. Only the "processed" modes
        truncate or use `kept`. It is required with `params` and no `kept`; otherwise None stands for
        "processed_logprobs".
      return_entropy: whether to return each row's entropy too, which is that of the same distribution.

    Returns:
      Logprobs in the shape of `tokens` or, with `return_entropy`, `(logprobs, entropy)`.
    """
    if implementation in ("pallas", "interpret"):
        raise ValueError(f"implementation={implementation!r} cannot run: token_logprobs has no kernel in JAX")
    logprobs_mode = required.scoring_mode(logprobs_mode, params is not DEFAULT_PARAMS, kept)
    is_listed, overflowed = kept_sets.is_listed(kept), None
    inputs = gather_with(
        params, history, bias, logits=logits, tokens=tokens, kept=None if is_listed else kept, mask=mask
    )
    if is_listed and inputs.logits.ndim and str(logprobs_mode).startswith("processed"):
        width = inputs.logits.shape[-1] * sharding.locate("token_logprobs", inputs, None, vocab_axis_name).local_shards
        members, overflowed = _members(*_ids_and_count(kept, inputs.logits.shape[:-1]), width)
        inputs = inputs.replace(kept=_as_bits(members, width))
    results = execute(
        "token_logprobs", inputs, order=order, vocab_size=vocab_size, logprobs_mode=logprobs_mode,
        return_entropy=return_entropy, implementation=implementation or "xla", vocab_axis_name=vocab_axis_name,
        truncate=params.may_truncate() if truncate is True else truncate,
    )  # fmt: skip
    scores = (results.values, results.entropy) if return_entropy else results.values
    return scores if overflowed is None else _nan_in(overflowed, scores)


def _product_backend(implementation: Implementation, hidden: Array, weight: Array, members: Array) -> Backend[Any]:
    """The compiler can split XLA's gather and scatter over devices, but not the kernels."""
    if any(map(sharding.is_split, (hidden, weight, members))):
        if implementation in ("pallas", "interpret"):
            raise ValueError(f"implementation={implementation!r} cannot run: the kernels need shard_map on a mesh")
        implementation = implementation or "xla"
    logits, traced = Spec(members.shape, sum_type(hidden, weight)), host.is_traced((hidden, weight, members))
    return backend_for(logits, implementation if members.size else "xla", hidden if traced else weight, traced)


@functools.partial(jax.jit, static_argnums=0)
@host.standard_promotion()
def _kept_logits(
    backend: Backend[Any], hidden: jax.Array, weight: jax.Array, tokens: jax.Array, members: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The logits of the members, and each token's place among them."""
    tokens = bits.valid_ids(tokens, len(weight))[..., None]
    is_at = (tokens == (members if tokens.ndim == members.ndim else members[..., None, :])) & (tokens >= 0)
    return kept_product(backend, hidden, weight, members), jnp.where(is_at.any(-1), is_at.argmax(-1), -1)


def kept_logprobs(
    hidden: Annotated[Floats, "*B H"],
    weight: Annotated[Floats, "V H"],
    tokens: Annotated[Integers, "*B, or *B n"],
    kept: KeptIds[Any],
    params: SamplingParams = DEFAULT_PARAMS,
    *,
    return_entropy: bool = False,
    implementation: Implementation = None,
) -> Scores:
    """`token_logprobs(hidden @ weight.T, tokens, params, kept=kept)`, reading only the kept rows of `weight`.

    Its sums are in float32, and it is differentiable in reverse mode. `implementation` is that of the product.

    >>> import jax.numpy as jnp
    >>> kept = KeptIds(ids=jnp.array([3, 1, -1]), count=jnp.array(2))
    >>> float(jnp.exp(kept_logprobs(jnp.zeros(8), jnp.ones((4, 8)), 3, kept)))
    0.5
    """
    kept_sets.require_listed(kept)
    hidden, weight = host.operand(Operands.logits, hidden, "hidden"), host.operand(Operands.logits, weight, "weight")
    for name, x in (("hidden", hidden), ("weight", weight)):
        if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
            raise TypeError(f"{name} must be float32 or bfloat16 or float16 or float64, got {x.dtype}")
    tokens = host.integers("tokens", tokens)
    kept_sets.check_layer(hidden.shape, weight.shape, tokens.shape)
    members, overflowed = _members(*_ids_and_count(kept, hidden.shape[:-1]), len(weight))
    backend = _product_backend(implementation, hidden, weight, members)
    logits, places = _kept_logits(backend, hidden, weight, tokens, members)
    return _nan_in(overflowed, token_logprobs(logits, places, params, kept=members >= 0, return_entropy=return_entropy))
