"""The logprob and the rank of given tokens, with the top logprobs of their rows, from logits or from hidden states."""

from __future__ import annotations

import math
from typing import Any

from jsampler._arrays import products
from jsampler._call import limits
from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler._call.hidden import check_states, check_weights
from jsampler.logprobs import op
from jsampler.results import Logprobs
from jsampler.xla import sampling
from pallas_kernels.launches.score import plan_top_logprobs

TOP_LOGPROBS = Operation("top_logprobs", (), sampling.top_logprobs, plan_top_logprobs)


def top_logprobs(front: FrontEnd, given: Arguments, **options: Any) -> Logprobs[Any]:
    limits.static_integer("num_logprobs", options["num_logprobs"], -1)
    out = front.call(TOP_LOGPROBS, given, options)
    return Logprobs(out.logprob_ids, out.logprob_values, out.ranks)


def from_hidden(front: FrontEnd, layer: Arguments, tokens: Any, params: Any, **options: Any) -> Logprobs[Any]:
    """`layer` has the `hidden`, `weight` and `bias`."""
    hidden, weight, bias = layer.values()
    check_weights(weight, bias)
    check_states(hidden, weight)
    batch, params, tokens = tuple(hidden.shape[:-1]), front.parameters(params), front.integers("tokens", tokens)
    if tuple(tokens.shape) != batch:
        raise ValueError(f"tokens must have shape {batch}, got {tuple(tokens.shape)}")
    params.operands(False)  # Refuses a penalty, which would need a history.
    by_row = {
        name: op.by_row(front, params, name, tokens) for name, x in params.given().items() if getattr(x, "ndim", 0)
    }
    rows = {"hidden": hidden, "scored": tokens, **by_row}
    rows = {name: x.reshape(math.prod(batch), *x.shape[len(batch) :]) for name, x in rows.items()}
    options["truncate"] = limits.static_flag("truncate", options["truncate"]) and params.may_truncate()

    def score(chunk: Arguments) -> Logprobs[Any]:
        given = {"logits": products.logits(chunk.pop("hidden"), weight, bias), "scored": chunk.pop("scored")}
        return top_logprobs(front, {**given, "params": params.replace(**chunk)}, **options)

    scores = front.in_chunks(score, max(1, op.MOST_LOGITS // len(weight)), rows)
    return Logprobs(*(x.reshape((*batch, *x.shape[1:])) for x in scores))
