"""The rule of the repetition-aware redraw, and the distribution that it gives."""

from __future__ import annotations

import math
from typing import Any

from jsampler._arrays import rows
from jsampler._arrays.libraries import array_namespace
from jsampler._call import axes
from jsampler._call.description import Operation, Shape
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler.results import SampleResult
from jsampler.sampling import op as sampling
from jsampler.xla.sampling import sample as sample_in_xla
from pallas_kernels.launches.sample import plan_sample
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.options import Status

REDRAW = Operation("redraw", ("tokens", "status"), sample_in_xla, plan_sample, purpose=Purpose.REDRAW)

_NO_FILTERS = {"top_k": None, "top_p": None, "min_p": None, "top_n_sigma": None}


def _unfiltered(front: FrontEnd, given: Arguments) -> Arguments:
    """The arguments of the second draw."""
    return {**given, "params": front.parameters(given["params"]).replace(**_NO_FILTERS)}


def _window(front: FrontEnd, recent: Any, repeats: Any, batch: Shape) -> dict[str, Any]:
    recent = front.integers("recent", recent)
    if recent.ndim == 0 or tuple(recent.shape[:-1]) != batch:
        raise ValueError(f"recent must have shape ({', '.join(map(str, (*batch, 'n')))}), got {tuple(recent.shape)}")
    repeats = front.integers("repeats", repeats)
    shape = tuple(repeats.shape)
    if len(shape) > len(batch) or any(a not in (1, b) for a, b in zip(shape[::-1], batch[::-1], strict=False)):
        raise ValueError(f"repeats must have shape {batch} or broadcast to it, got {shape}")
    if len(shape) < len(batch):
        axes.refuse_if_ambiguous("repeats", shape, (), batch)
    return {"recent": front.padded(recent), "repeats": repeats}


def sample_with_redraw(
    front: FrontEnd, given: Arguments, recent: Any, repeats: Any, **options: Any
) -> SampleResult[Any]:
    front.resolve_seed(given, given["logits"])  # Once for both draws.
    first = sampling.sample(front, {**given}, **options)
    second = front.call(REDRAW, _unfiltered(front, given), {**options, "truncate": False}).tokens
    front = front.beside(second)
    window = _window(front, recent, repeats, tuple(second.shape))
    tokens = front.run(_choose, (), (), first=first.tokens, status=first.status, second=second, **window)
    return SampleResult(tokens, first.status)


def _choose(first: Any, status: Any, second: Any, recent: Any, repeats: Any) -> Any:
    """A row with a bad parameter is greedy, and stays so."""
    is_frequent = (repeats > 0) & ((recent == first[..., None]).sum(axis=-1) >= repeats)
    return array_namespace(first).where(is_frequent & (status & int(Status.BAD_PARAMS) == 0), second, first)


def redraw_logits(front: FrontEnd, given: Arguments, recent: Any, repeats: Any, **options: Any) -> Any:
    first = sampling.process_logits(front, {**given}, **options)
    second = sampling.process_logits(front, _unfiltered(front, given), **options)
    front = front.beside(first)
    window = _window(front, recent, repeats, tuple(first.shape[:-1]))
    return front.run(_mixture, (), (), first=first, second=second, **window)


def _probs(logits: Any) -> Any:
    xp = array_namespace(logits)
    return xp.where(logits == math.inf, 1, xp.nan_to_num(rows.softmax(logits)))


def _mixture(first: Any, second: Any, recent: Any, repeats: Any) -> Any:
    xp = array_namespace(first)
    first, second = _probs(first), _probs(second)
    is_frequent = (repeats[..., None] > 0) & (rows.counts(recent, first.shape[-1]) >= repeats[..., None])
    redrawn = xp.where(is_frequent, first, 0).sum(axis=-1, keepdims=True)
    probs = xp.where(is_frequent, 0, first) + redrawn * second
    positive = xp.where(probs > 0, probs, 1)  # A log of 0 would spoil the gradient.
    return xp.where(probs > 0, xp.log(positive), -math.inf)
