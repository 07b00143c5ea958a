"""The logprobs of given tokens, from logits or from hidden states, under a kept set in any of its forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax

from jsampler._arrays.libraries import array_namespace, dtype_name, is_tensor
from jsampler._call import limits
from jsampler._call.description import Call, Operation, Shape
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler._call.hidden import FLOATS, check_states, check_weights
from jsampler.logprobs import kept_sets, xla
from jsampler.results import KeptIds
from pallas_kernels.launches.token_logprobs import MAX_CHOSEN, plan_token_logprobs
from pallas_kernels.spec.operands import Operands

Scores: TypeAlias = Annotated[Any, "logprobs *B or *B n, or a tuple of them and the entropy *B"]
IdLists: TypeAlias = Annotated[Sequence[Any], "for each of *B, a list of ids, or None for every token"]

MOST_LOGITS = 2**26  # That a call from hidden states holds at a time.


class Overflow(NamedTuple):
    """What scoring a whole row takes, for each row of a batch. `sizes` is 0 where the set did not overflow."""

    sizes: Annotated[Any, "*B"]
    tokens: Annotated[Any, "*B n"]
    temperature: Annotated[Any, "*B"]
    soft_cap: Annotated[Any, "*B, or None"]


# From ids `[..., N]` to their logits, which are -inf for the id -1. If it is given an `Overflow`, it also gives those
# rows' logprobs `[..., n]` and entropy `[..., 1]`.
Products: TypeAlias = Callable[[Any, Overflow | None], tuple[Any, Any]]


def _kernel_obstacle(call: Call) -> str | None:
    views, mode = call.views, call.options.logprobs_mode
    lacks = {
        "a history": views.counts is not None,
        "soft_cap": views.soft_cap is not None,
        "a sparse bias": views.bias_ids is not None,
        f"logprobs_mode={mode!r}": mode.endswith("logits"),
        "filters without a kept set": mode.startswith("processed") and call.options.truncate and views.kept is None,
        f"no chosen token or over {MAX_CHOSEN} in a row": not 0 < views.tokens.rest[-1] <= MAX_CHOSEN,
    }
    return next((f"token_logprobs has no kernel for {what}" for what, holds in lacks.items() if holds), None)


TOKEN_LOGPROBS = Operation(
    "token_logprobs",
    ("values", "normaliser"),
    xla.token_logprobs,
    plan_token_logprobs,
    _kernel_obstacle,
    differentiable=True,
    has_backward=True,
)


def _default_mode(has_params: bool, kept: Any) -> str:
    """The `logprobs_mode` of a call that names none."""
    if has_params and kept is None:
        raise TypeError(
            "logprobs_mode is required when token_logprobs has params and no kept set. Pass the rollout's mode: "
            '"raw_logprobs" is what sample reports by default, and "processed_logprobs" gives the result of '
            "version 0.1."
        )
    return "processed_logprobs"


def operands(front: FrontEnd, given: Arguments, ranked_by: str | None, options: Arguments) -> Operands[Any]:
    """Of `TOKEN_LOGPROBS`. `ranked_by` is the implementation that finds the top tokens where a set overflowed."""
    kept, given["kept"] = given["kept"], None
    inputs = front.gather(given, options)
    if kept is None or not inputs.logits.ndim:
        return inputs
    front, batch = front.beside(inputs.logits), tuple(inputs.logits.shape[:-1])
    width = inputs.logits.shape[-1] * front.vocab_shards(inputs, options)
    if not kept_sets.has_ids(kept, options.get("vocab_size") or width, width):
        inputs.named.update(front.converted({"kept": kept}))
    elif options["logprobs_mode"] in ("processed_logprobs", "processed_logits"):
        ranking: Arguments = {name: options[name] for name in ("vocab_size", "vocab_axis_name") if name in options}
        tokens = _tokens(front, inputs.tokens, batch)
        bits = kept_sets.as_bits(front, kept, inputs, tokens, width, {**ranking, "implementation": ranked_by})
        inputs.named["kept"] = bits
    return inputs


def token_logprobs(
    front: FrontEnd, given: Arguments, has_params: bool, ranked_by: str | None, **options: Any
) -> Scores:
    if options["logprobs_mode"] is None:
        options["logprobs_mode"] = _default_mode(has_params, given["kept"])
    inputs = operands(front, given, ranked_by, options)
    results = front.execute(TOKEN_LOGPROBS, inputs, options)
    values = front.run(_zero_for_padding, (inputs.logits.ndim - 1,), (), tokens=inputs.tokens, values=results.values)
    return (values, results.entropy) if options["return_entropy"] else values


def _zero_for_padding(batch_rank: int, tokens: Any, values: Any) -> Any:
    """A row with only negative tokens has 0, so a product with a mask is not NaN. A bad row stays NaN."""
    if "uint" in dtype_name(tokens):
        return values
    xp = array_namespace(values)
    is_padding = tokens < 0 if tokens.ndim == batch_rank else xp.all(tokens < 0, axis=-1, keepdims=True)
    return xp.where(is_padding & (values == -math.inf), 0, values)


def whole_rows(logits: Any, rows: Overflow, params: Callable[..., Any]) -> tuple[Arguments, Arguments]:
    """The arguments and the options with which `token_logprobs` scores `rows`. `params` makes `SamplingParams`."""
    no_ids = KeptIds(array_namespace(logits).full_like(rows.sizes[:, None], -1), rows.sizes)
    given = dict(
        logits=logits, tokens=rows.tokens, kept=no_ids, params=params(rows.temperature, soft_cap=rows.soft_cap)
    )
    return given, dict(logprobs_mode="processed_logprobs", return_entropy=True, truncate=False)


def in_parts(gradient: Any, like: Any) -> list[Any]:
    """`gradient` as a sum of arrays in the type of `like`, for the tensor cores. A 16-bit type takes two."""
    xp = array_namespace(gradient)
    high = xp.astype(gradient, like.dtype)
    if like.dtype.itemsize > 2:
        return [high]
    if not is_tensor(high):
        high = jax.lax.optimization_barrier(high)  # Or XLA skips the rounding on a GPU, and the second part is 0.
    return [high, xp.astype(gradient - xp.astype(high, gradient.dtype), like.dtype)]


def kept_logprobs(front: FrontEnd, products: Products, layer: Arguments, given: Arguments, **options: Any) -> Scores:
    """`layer` has the `hidden`, `weight` and `bias` that `products` reads."""
    if not isinstance(kept := given["kept"], tuple | list):
        raise TypeError(f"kept must be KeptIds, as max_kept returns it, or lists of ids; got {type(kept).__name__}")
    allowed = (*FLOATS, "float64")
    check_weights(layer["weight"], layer["bias"], allowed)
    check_states(layer["hidden"], layer["weight"], allowed)
    batch, params = tuple(layer["hidden"].shape[:-1]), front.parameters(given["params"])
    tokens = _tokens(front, given["tokens"], batch)
    members, sizes = kept_sets.members(front, kept, batch, len(layer["weight"]))
    overflow = None
    if math.prod(batch) and kept_sets.may_overflow(front, sizes):
        temperature, cap = (by_row(front, params, name, sizes) for name in ("temperature", "soft_cap"))
        overflow = Overflow(sizes, tokens if tokens.ndim > len(batch) else tokens[..., None], temperature, cap)
    logits, whole = products(members, overflow)
    places, is_member = front.run(_places, (), (), tokens=tokens, members=members)
    among_members = {"logits": logits, "tokens": places, "params": params, "kept": is_member}
    scores = token_logprobs(front, among_members, True, None, logprobs_mode=None, truncate=True, **options)
    if overflow is None:
        return scores
    listed = scores if options["return_entropy"] else (scores,)
    merged = [front.run(_merged, (), (), sizes=sizes, listed=x, whole=y) for x, y in zip(listed, whole, strict=False)]
    values = front.run(_zero_for_padding, (len(batch),), (), tokens=tokens, values=merged[0])
    return (values, merged[1]) if options["return_entropy"] else values


def _tokens(front: FrontEnd, given: Any, batch: Shape) -> Any:
    tokens = front.integers("tokens", given)
    if batch not in (tuple(tokens.shape), tuple(tokens.shape[:-1])):
        raise ValueError(f"tokens must have shape {batch}, or one more axis; got {tuple(tokens.shape)}")
    return tokens


def by_row(front: FrontEnd, params: Any, name: str, like: Any) -> Any:
    """A parameter, with a value for each entry of `like`. A tensor keeps its gradient."""
    if (value := getattr(params, name)) is None:
        return None
    value = value if getattr(value, "requires_grad", False) else front.array(name, value)
    if value.ndim > like.ndim or any(
        a not in (1, b) for a, b in zip(value.shape[::-1], like.shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must have shape {tuple(like.shape)} or broadcast to it, got {tuple(value.shape)}")
    return front.run(_spread, (name in limits.INTEGERS,), (), value=value, like=like)


def _spread(is_integer: bool, value: Any, like: Any) -> Any:
    xp = array_namespace(like)
    dtype = value.dtype if is_integer else xp.float32
    return xp.astype(value, dtype) + xp.zeros_like(like, dtype=dtype)


def _places(tokens: Any, members: Any) -> tuple[Any, Any]:
    """Each token's place among the `members`, which is past their end if it has none; and which places hold one."""
    xp = array_namespace(members)
    is_at = tokens[..., None] == (members if tokens.ndim < members.ndim else members[..., None, :])
    places = xp.where(xp.any(is_at, axis=-1), xp.argmax(xp.astype(is_at, xp.uint8), axis=-1), members.shape[-1])
    return xp.where(tokens < 0, -1, places), members >= 0


def _merged(sizes: Any, listed: Any, whole: Any) -> Any:
    xp = array_namespace(listed)
    if listed.ndim == sizes.ndim:
        return xp.where(sizes > 0, whole[..., 0], listed)
    return xp.where(sizes[..., None] > 0, whole, listed)
