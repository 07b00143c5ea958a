"""A draft from hidden states: estimate every logit, take a shortlist, compute its real logits, and draw among them."""

from __future__ import annotations

import math
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar

from jsampler._arrays import products
from jsampler._arrays.libraries import array_namespace, device
from jsampler._call import limits
from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler._call.hidden import check_states
from jsampler.draft_layer import two_bits, xla
from jsampler.draft_layer.two_bits import TwoBits
from jsampler.output_layer import checks
from jsampler.results import DraftResult, draft_result
from jsampler.speculative import token_map
from jsampler.speculative.op import DRAFT, require_step
from pallas_kernels.output_layer.constants import MOST_CANDIDATES
from pallas_kernels.output_layer.shortlist import plan_shortlist
from pallas_kernels.spec.operands import Operands

A = TypeVar("A")

SHORTLIST = Operation("shortlist", ("kept",), xla.shortlist, plan_shortlist)

# Where the 2-bit pass pays. It saves 1.75 bytes for each weight of two, but adds four launches, and each row of the
# batch costs it about as much as reading `COLUMNS_A_ROW` columns of the layer costs the plain product.
MOST_ROWS, FEWEST_WEIGHTS, COLUMNS_A_ROW = 128, 2**26, 16


class DraftLayer(NamedTuple, Generic[A]):
    """What `prepare_draft_layer` returns. In JAX it is a pytree.

    >>> jsampler.prepare_draft_layer(jnp.eye(2), token_map=[3, 1]).token_rows.tolist()
    [-1, 1, -1, 0]

    Attributes:
      weight, bias: the caller's own.
      quantised: the 2-bit copy that ranks the tokens.
      token_rows: with a `token_map`, the row of `weight` for each of the target's ids, or -1.
    """

    weight: Annotated[A, "V H"]
    bias: Annotated[A, "V"] | None
    quantised: TwoBits[A]
    token_rows: A | None = None


class Passes(Protocol):
    """The two steps that have kernels of their own, which each library launches in its way."""

    def estimate(self, states: Any, copy: TwoBits[Any]) -> Any:
        """`two_bits.estimates`."""

    def rescore(self, states: Any, layer: DraftLayer[Any], candidates: Any) -> Any:
        """Logits that equal `all_logits` at the `candidates`, which are bits, and mean nothing elsewhere."""


def token_rows_of(front: FrontEnd, ids: Any, weight: Any) -> Any:
    """The field of `DraftLayer`, from a `token_map` or None."""
    if ids is None:
        return None
    ids = token_map.checked(front, ids, len(weight))
    if (values := front.values(ids)) is None:
        raise TypeError("prepare_draft_layer checks its token_map, so call it outside jit and graph capture")
    return front.run(token_map.inverted, (token_map.least_vocab(values),), (), token_map=ids)


def require_layer(layer: Any) -> None:
    if not isinstance(layer, DraftLayer):
        raise TypeError(f"layer must come from prepare_draft_layer, got {type(layer).__name__}")


def check_layer(layer: DraftLayer[Any]) -> None:
    checks.check_layer(layer.weight, layer.bias)
    two_bits.check_copy(layer.weight, layer.quantised)


def all_logits(states: Any, layer: DraftLayer[Any]) -> Any:
    """In the target's ids."""
    logits = products.logits(states, layer.weight, layer.bias)
    return logits if layer.token_rows is None else token_map.spread(logits, layer.token_rows)


def _for_target(layer: DraftLayer[Any], inputs: Operands[Any], vocab_size: int | None) -> DraftLayer[Any]:
    """`layer`, with a token row for each of the target's ids."""
    if (rows := layer.token_rows) is None:
        return layer
    xp, missing = array_namespace(rows), token_map.target_vocab(inputs, vocab_size, len(rows)) - len(rows)
    if not missing:
        return layer
    return layer._replace(token_rows=xp.concat([rows, xp.full((missing,), -1, dtype=rows.dtype, device=device(rows))]))


def _takes_low_bit(asked: bool | None, rows: int, weight: Any, obstacle: str | None) -> bool:
    """The choice ignores the back end, so that every back end gives the same tokens."""
    if asked is None:
        is_small_batch = 0 < rows <= MOST_ROWS and rows * COLUMNS_A_ROW <= weight.shape[1]
        return not obstacle and is_small_batch and math.prod(weight.shape) >= FEWEST_WEIGHTS
    if limits.static_flag("low_bit", asked) and obstacle:
        raise ValueError(f"low_bit=True cannot run: {obstacle}")
    return asked and rows > 0


def draft_from_hidden(
    front: FrontEnd, passes: Passes, hidden: Any, layer: DraftLayer[Any], given: Arguments, **options: Any
) -> DraftResult[Any]:
    """`options` are those of `draft`, with `candidates`, `low_bit`, and any `obstacle` to the 2-bit pass."""
    require_step(given)
    check_layer(layer)
    check_states(hidden, layer.weight)
    candidates, low_bit, obstacle = options.pop("candidates"), options.pop("low_bit"), options.pop("obstacle", None)
    candidates = None if candidates is None else limits.static_integer("candidates", candidates, 1, 2**28)
    batch = tuple(hidden.shape[:-1])
    states = hidden.reshape(math.prod(batch), hidden.shape[-1])
    front.resolve_seed(given, states, options["method"])
    inputs = front.gather(given, options)
    layer = _for_target(layer, inputs, options["vocab_size"])

    def batched(x: Any) -> Any:
        return x if len(batch) == 1 else x.reshape(*batch, x.shape[-1])

    obstacle = obstacle or (None if inputs.top_n_sigma is None else "top_n_sigma needs every logit")
    if _takes_low_bit(low_bit, len(states), layer.weight, obstacle):
        estimates = passes.estimate(states, layer.quantised)
        if layer.token_rows is not None:
            estimates = token_map.spread(estimates, layer.token_rows)
        ranking = inputs.replace(logits=batched(estimates), key=None, position=None, step=None)
        static = {name: options[name] for name in ("vocab_size", "truncate", "implementation")}
        shortlist = front.execute(SHORTLIST, ranking, {**static, "candidates": candidates}).named["kept"]
        logits = passes.rescore(states, layer, shortlist.reshape(len(states), -1))
        inputs = inputs.replace(logits=batched(logits), mask=shortlist)
    else:
        inputs = inputs.replace(logits=batched(all_logits(states, layer)))
    return draft_result(front.execute(DRAFT, inputs, {**options, "max_probs": candidates or MOST_CANDIDATES}))
