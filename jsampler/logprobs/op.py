"""The logprobs of given tokens, from logits or from hidden states, under a kept set in any of its forms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from jsampler._arrays import rows, updates
from jsampler._arrays.libraries import array_namespace, dtype_name
from jsampler._call.description import Call, Operation, Shape
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler.logprobs import xla
from pallas_kernels.launches.token_logprobs import MAX_CHOSEN, plan_token_logprobs

Scores: TypeAlias = Annotated[Any, "logprobs *B or *B n, or a tuple of them and the entropy *B"]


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


def token_logprobs(front: FrontEnd, given: Arguments, has_params: bool, **options: Any) -> Scores:
    if options["logprobs_mode"] is None:
        options["logprobs_mode"] = _default_mode(has_params, given["kept"])
    listed = given.pop("kept") if _is_listed(given["kept"]) else None
    inputs, overflowed = front.gather(given, options), None
    logits = inputs.logits
    if listed is not None and logits.ndim and options["logprobs_mode"] in ("processed_logprobs", "processed_logits"):
        front, width = front.beside(logits), logits.shape[-1] * front.vocab_shards(inputs, options)
        members, overflowed = _members(front, listed, tuple(logits.shape[:-1]), width)
        inputs.named["kept"] = front.run(_as_bits, (width,), (), members=members)
    results = front.execute(TOKEN_LOGPROBS, inputs, options)
    scores = (results.values, results.entropy) if options["return_entropy"] else results.values
    return scores if overflowed is None else _without(front, overflowed, scores)


def kept_logprobs(
    front: FrontEnd, product: Callable[[Any], Any], hidden: Any, weight: Any, given: Arguments, **options: Any
) -> Scores:
    """`product(ids)` gives the logits of `hidden` at `ids` `[..., N]`, and -inf where an id is -1."""
    if not _is_listed(kept := given["kept"]):
        raise TypeError(f"kept must be KeptIds, as max_kept returns it; got {type(kept).__name__}")
    for name, x in (("hidden", hidden), ("weight", weight)):
        if dtype_name(x) not in ("float32", "bfloat16", "float16", "float64"):
            raise TypeError(f"{name} must be float32 or bfloat16 or float16 or float64, got {x.dtype}")
    tokens = front.integers("tokens", given["tokens"])
    _check_layer(tuple(hidden.shape), tuple(weight.shape), tuple(tokens.shape))
    members, overflowed = _members(front, kept, tuple(hidden.shape[:-1]), len(weight))
    places, is_member = front.run(_places, (), (), tokens=tokens, members=members)
    among_members = {"logits": product(members), "tokens": places, "params": given["params"], "kept": is_member}
    scores = token_logprobs(front, among_members, True, logprobs_mode=None, truncate=True, **options)
    return _without(front, overflowed, scores)


def _is_listed(kept: Any) -> bool:
    """Whether `kept` is `KeptIds`. Two arrays of different ranks cannot be flags or bits, so they count as one too."""
    if not isinstance(kept, tuple | list) or len(kept) != 2:
        return False
    ranks = [getattr(x, "ndim", None) for x in kept]
    return hasattr(kept, "ids") or (None not in ranks and ranks[0] != ranks[1])


def _check_layer(hidden: Shape, weight: Shape, tokens: Shape) -> None:
    if not hidden or len(weight) != 2 or weight[1] != hidden[-1] or 0 in weight:
        raise ValueError(f"hidden and weight must have shapes [..., H] and [V, H], got {hidden} and {weight}")
    if hidden[:-1] not in (tokens, tokens[:-1]):
        raise ValueError(f"tokens must have shape {hidden[:-1]}, or one more axis; got {tokens}")


def _members(front: FrontEnd, kept: Any, batch: Shape, vocab: int) -> tuple[Any, Any]:
    """Each member of the sets once, among -1, and which sets overflowed. Those have no members."""
    ids, count = front.integers("kept ids", kept[0]), front.integers("kept count", kept[1])
    if tuple(count.shape) != batch or tuple(ids.shape[:-1]) != batch or ids.ndim == len(batch) or ids.shape[-1] == 0:
        wanted, found = ", ".join(map(str, (*batch, "N"))), f"{tuple(ids.shape)} and {tuple(count.shape)}"
        raise ValueError(f"kept must have ids of shape ({wanted}) and a count of shape {batch}, got {found}")
    return front.run(_distinct, (vocab,), (), ids=ids, count=count)


def _distinct(vocab: int, ids: Any, count: Any) -> tuple[Any, Any]:
    xp = array_namespace(ids)
    overflowed = count > ids.shape[-1]
    is_member = (rows.arange(ids.shape[-1], ids) < count[..., None]) & ~overflowed[..., None]
    ids = xp.sort(xp.where(is_member, rows.valid_ids(ids, vocab), -1), axis=-1)
    previous = xp.concat([xp.full_like(ids[..., :1], -1), ids[..., :-1]], axis=-1)
    return xp.where(ids == previous, -1, ids), overflowed


def _as_bits(width: int, members: Any) -> Any:
    word, bit = rows.word_and_bit(members)
    return updates.add_at(updates.zeros((*members.shape[:-1], -(-width // 32)), members), word, bit)


def _places(tokens: Any, members: Any) -> tuple[Any, Any]:
    """Each token's place among the `members`, or -1; and which places hold a member."""
    xp = array_namespace(members)
    tokens = tokens[..., None]
    is_at = (tokens == (members if tokens.ndim == members.ndim else members[..., None, :])) & (tokens >= 0)
    return xp.where(xp.any(is_at, axis=-1), xp.argmax(xp.astype(is_at, xp.uint8), axis=-1), -1), members >= 0


def _without(front: FrontEnd, overflowed: Any, scores: Scores) -> Scores:
    """`scores`, with NaN in the rows that `overflowed`."""
    if isinstance(scores, tuple):
        return tuple(_without(front, overflowed, x) for x in scores)
    return front.run(_nan_in, (), (), flags=overflowed, scores=scores)


def _nan_in(flags: Any, scores: Any) -> Any:
    return array_namespace(scores).where(flags if scores.ndim == flags.ndim else flags[..., None], math.nan, scores)
