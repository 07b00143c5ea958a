"""The choice between screening an output layer and computing every logit."""

from __future__ import annotations

from typing import Any, NamedTuple

from jsampler._call import limits
from jsampler._call.types import Implementation
from pallas_kernels.spec.options import ORDERS

# Where the screen pays on an H100. It adds five launches, and saves a byte for each weight of two.
_MOST_ROWS, _FEWEST_WEIGHTS, _LARGEST_K, _LEAST_MIN_P = 16, 2**27, 256, 1e-3
_DEEP, _MANY_VALUES = 3072, 2**14  # Of H and of all the states, from which a first exact round pays.


class Settings(NamedTuple):
    """The static keywords of `sample`."""

    vocab_size: int | None
    order: str
    num_logprobs: int | None
    logprobs_mode: str | None
    return_kept: bool
    max_kept: int | None
    truncate: bool
    noise_dtype: Any
    implementation: Implementation
    return_entropy: bool = False


def shown(settings: Settings) -> int | None:
    """How many top tokens the results list. None if they tell nothing of the kept set."""
    if settings.num_logprobs is None:
        return 0 if settings.return_kept or settings.max_kept is not None or settings.return_entropy else None
    count = limits.static_integer("num_logprobs", settings.num_logprobs, -1)
    return limits.INT32_MAX if count == -1 else count


def tightens(rows: int, depth: int) -> bool:
    """Whether to compute first the tokens with the best lower bounds, which raises a filter's floor by a radius."""
    return depth >= _DEEP and rows * depth >= _MANY_VALUES


def _keeps_few(params: Any, settings: Settings) -> Any:
    """For each row, whether few tokens can matter. The kernels' `screen.py` has the exact rules."""
    order, listed = ORDERS[limits.one_of("order", settings.order, tuple(ORDERS))], shown(settings)
    k, p, min_p = params.top_k, params.top_p, params.min_p
    by_k = (k > 0) & (k <= _LARGEST_K) & ((p == 1) | (not order.whole_mass))
    by_min_p = (min_p >= _LEAST_MIN_P) & ((p == 1) | (not order.min_p_last and not order.whole_mass)) & (not listed)
    by_race = (k <= 0) & (p == 1) & (min_p == 0) & (listed is None)
    no_sigma = params.top_n_sigma is None or params.top_n_sigma == 0
    return (by_k | by_min_p | by_race) & no_sigma & ((listed or 0) <= _LARGEST_K)


def drawback(rows: int, weight: Any, params: Any, settings: Settings) -> str | None:
    """Why the screen may take longer than the product, on a card that runs the kernels."""
    if not 0 < rows <= _MOST_ROWS:
        return f"the screen pays for 1 to {_MOST_ROWS} rows, and this call has {rows}"
    if weight.shape[0] * weight.shape[1] < _FEWEST_WEIGHTS:
        return f"the screen pays from {_FEWEST_WEIGHTS} weights, and the layer has fewer"
    if settings.truncate is False and shown(settings) is None:
        return None
    if not all(x is None or limits.is_host(x) for x in (params.top_k, params.top_p, params.min_p, params.top_n_sigma)):
        return "the filters are on the device, so a row may need every logit"
    few = _keeps_few(params, settings)
    return None if (few if isinstance(few, bool) else few.all()) else "a row's filters need many of its logits"
