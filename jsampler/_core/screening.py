"""The checks on an output layer, and the choice between screening it and computing every logit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jsampler._core import limits
from pallas_kernels.spec.options import ORDERS
from pallas_kernels.spec.screen import MAX_DEPTH

# Where the screen pays on an H100. It adds four launches, and saves a byte for each weight of two.
_MOST_ROWS, _FEWEST_WEIGHTS, _LARGEST_K, _LEAST_MIN_P = 16, 2**27, 256, 1e-3
_DEEP, _MANY_VALUES = 3072, 2**14  # Of H and of all the states, from which a first exact round pays.

_FLOATS = ("float32", "bfloat16", "float16")
_SHARED = {"vocab_size": None, "order": "vllm", "noise_dtype": "float32", "implementation": None}


def _require_floats(**arrays: Any) -> None:
    for name, x in arrays.items():
        if x is not None and str(x.dtype).removeprefix("torch.") not in _FLOATS:
            raise TypeError(f"{name} must be {' or '.join(_FLOATS)}, got {x.dtype}")


def check_layer(weight: Any, bias: Any, examples: Any) -> None:
    _require_floats(weight=weight, bias=bias, examples=examples)
    if weight.ndim != 2 or 0 in weight.shape or weight.shape[1] > MAX_DEPTH:
        raise ValueError(f"weight must have shape [V, H] with 1 <= H <= {MAX_DEPTH}, got {tuple(weight.shape)}")
    vocab, depth = weight.shape
    if bias is not None and tuple(bias.shape) != (vocab,):
        raise ValueError(f"bias must have shape ({vocab},), got {tuple(bias.shape)}")
    if bias is not None and not (bias < float("inf")).all():
        raise ValueError("bias must be finite or -inf, but it holds a NaN or +inf")
    if examples is not None and (tuple(examples.shape[-1:]) != (depth,) or 0 in examples.shape):
        raise ValueError(f"examples must have shape [n, {depth}] with n >= 1, got {tuple(examples.shape)}")


def check_hidden(hidden: Any, weight: Any) -> None:
    _require_floats(hidden=hidden)
    if tuple(hidden.shape[-1:]) != (weight.shape[1],):
        wanted = f"[..., {weight.shape[1]}] for a weight of shape {tuple(weight.shape)}"
        raise ValueError(f"hidden must have shape {wanted}, got {tuple(hidden.shape)}")


def _shown(options: Mapping[str, Any]) -> int | None:
    """How many top tokens the results list. None if they tell nothing of the kept set."""
    count = options.get("num_logprobs")
    if count is None:
        return 0 if options.get("return_kept") or options.get("max_kept") is not None else None
    count = limits.static_integer("num_logprobs", count, -1)
    return limits.INT32_MAX if count == -1 else count


def screen_options(params: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The static options of the screen that precedes `sample(..., params, **options)`."""
    truncate = options.get("truncate", True)
    shared = {name: options.get(name, default) for name, default in _SHARED.items()}
    return {**shared, "shown": _shown(options), "truncate": params.may_truncate() if truncate is True else truncate}


def tightens(rows: int, depth: int, static: Mapping[str, Any]) -> bool:
    """Whether to compute first the tokens with the best lower bounds, which raises a filter's floor by a radius."""
    return static["truncate"] and depth >= _DEEP and rows * depth >= _MANY_VALUES


def obstacle(options: Mapping[str, Any]) -> str | None:
    """Why no row of a call can be screened."""
    mode = options.get("logprobs_mode", "raw_logprobs")
    if options.get("num_logprobs") is not None and not str(mode).startswith("processed"):
        return f"logprobs_mode={mode!r} needs every logit"
    if options.get("batch_axis_name") is not None or options.get("vocab_axis_name") is not None:
        return "the screen runs on one device"
    return None


def _keeps_few(params: Any, options: Mapping[str, Any]) -> Any:
    """For each row, whether few tokens can matter. `launches/screen.py` has the exact rules."""
    order, shown = ORDERS[limits.one_of("order", options.get("order", "vllm"), tuple(ORDERS))], _shown(options)
    k, p, min_p = params.top_k, params.top_p, params.min_p
    by_k = (k > 0) & (k <= _LARGEST_K) & ((p == 1) | (not order.whole_mass))
    by_min_p = (min_p >= _LEAST_MIN_P) & ((p == 1) | (not order.min_p_last and not order.whole_mass)) & (not shown)
    by_race = (k <= 0) & (p == 1) & (min_p == 0) & (shown is None)
    no_sigma = params.top_n_sigma is None or params.top_n_sigma == 0
    return (by_k | by_min_p | by_race) & no_sigma & ((shown or 0) <= _LARGEST_K)


def drawback(rows: int, weight: Any, params: Any, options: Mapping[str, Any]) -> str | None:
    """Why the screen may take longer than the product, on a card that runs the kernels."""
    if not 0 < rows <= _MOST_ROWS:
        return f"the screen pays for 1 to {_MOST_ROWS} rows, and this call has {rows}"
    if weight.shape[0] * weight.shape[1] < _FEWEST_WEIGHTS:
        return f"the screen pays from {_FEWEST_WEIGHTS} weights, and the layer has fewer"
    if options.get("truncate") is False and _shown(options) is None:
        return None
    if not all(x is None or limits.is_host(x) for x in (params.top_k, params.top_p, params.min_p, params.top_n_sigma)):
        return "the filters are on the device, so a row may need every logit"
    few = _keeps_few(params, options)
    return None if (few if isinstance(few, bool) else few.all()) else "a row's filters need many of its logits"
