"""The table of everything that goes into a call or comes out of it.

Checking, batching, sharding and PyTorch's operator are derived from it. A back end gets each array with one batch
axis and then the axes given here, of which any of length 1 broadcasts. A table of flat rows is `[R, V]`.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, Self, TypeVar

from pallas_kernels.simt.language import LARGEST, TINY
from pallas_kernels.spec.noise import MAX_POSITION, MAX_STEP
from pallas_kernels.spec.record import Axis, Entry, Given, Kind, Maybe, Range, Record

T = TypeVar("T")

_FINITE = Range(-LARGEST, LARGEST, "finite")
_NOT_NEGATIVE = Range(0, LARGEST, "finite and not negative")
_POSITIVE = Range(TINY, LARGEST, "finite and positive")
_SHARE = Range(0, 1, "in [0, 1]")
_COUNT = Range(0, 2**31 - 1, "below 2**31")
_WHOLE_ROWS, _DRAFT_ROWS = (Axis.ROWS, Axis.TOKENS), (Axis.DRAFTS, Axis.TOKENS)
_DRAFT_LISTS = Axis.DRAFTS, Axis.LISTED


class Operands(Record[T]):
    # A call has one of these two, which sets its batch, its rows and its width.
    logits = Given(Kind.FLOATS, _WHOLE_ROWS, picked_by="target_rows")
    probs = Given(Kind.FLOATS, _WHOLE_ROWS)

    # The noise. The batch's one `key` has no batch axis; a caller's key that has becomes one of the next two.
    key = Maybe(Kind.KEYS)
    row_keys = Given(Kind.KEYS, argument="key")
    slot_keys = Maybe(Kind.KEYS, broadcasts=False, picked_by="slots", argument="key")
    position = Given(Kind.COUNTERS, legal=Range(0, MAX_POSITION, "in [0, 2**32)"))
    step = Maybe(Kind.COUNTERS, legal=Range(0, MAX_STEP, "in [0, 2**24)"))

    # The fields of `SamplingParams`.
    temperature = Given(Kind.REALS, legal=_NOT_NEGATIVE, picked_by="slots")
    top_k = Given(Kind.INTEGERS, legal=Range(-math.inf, math.inf, "an integer"), picked_by="slots")
    top_p = Given(Kind.REALS, legal=_SHARE, picked_by="slots")
    min_p = Given(Kind.REALS, legal=_SHARE, picked_by="slots")
    repetition_penalty = Given(Kind.REALS, legal=_POSITIVE, neutral=1.0, picked_by="slots")
    frequency_penalty = Given(Kind.REALS, legal=_FINITE, neutral=0.0, picked_by="slots")
    presence_penalty = Given(Kind.REALS, legal=_FINITE, neutral=0.0, picked_by="slots")
    top_n_sigma = Maybe(Kind.REALS, legal=_NOT_NEGATIVE, picked_by="slots")
    soft_cap = Maybe(Kind.REALS, legal=_NOT_NEGATIVE, picked_by="slots")
    compound_penalty = Maybe(Kind.REALS, legal=_POSITIVE, neutral=1.0, picked_by="slots")

    # What `topk_gumbel_sample` has in place of both of the above.
    uniform = Maybe(Kind.WIDE_FLOATS, _WHOLE_ROWS, broadcasts=False, argument="noise")
    topk = Given(Kind.INTEGERS, legal=Range(1, math.inf, "at least 1"))
    inv_temperature = Maybe(Kind.REALS, legal=_NOT_NEGATIVE)

    # Constraints. A bias is dense or sparse. A caller's `bias` with a row for each draft position becomes `row_bias`.
    mask = Maybe(Kind.FLAGS, _WHOLE_ROWS, optional=True)
    bias = Maybe(Kind.FLOATS, (Axis.TOKENS,), optional=True, picked_by="slots")
    row_bias = Maybe(Kind.FLOATS, _WHOLE_ROWS, argument="bias")
    bias_ids = Maybe(Kind.IDS, (Axis.ENTRIES,), argument="bias ids", picked_by="slots")
    bias_values = Given(Kind.REALS, (Axis.ENTRIES,), argument="bias values", picked_by="slots")

    # The fields of `History`: `counts`, and either `seen` or the last two.
    counts = Maybe(Kind.INT32, (Axis.TOKENS,), broadcasts=False, argument="history", picked_by="slots")
    seen = Maybe(Kind.INT32, (Axis.WORDS,), broadcasts=False, argument="history", picked_by="slots")
    recent = Maybe(Kind.IDS, (Axis.WINDOW,), broadcasts=False, argument="history", picked_by="slots")
    num_output = Given(Kind.INT32, broadcasts=False, argument="history", picked_by="slots")

    # Speculation.
    draft_tokens = Maybe(Kind.IDS, (Axis.DRAFTS,), broadcasts=False)
    draft_probs = Maybe(Kind.FLOATS, _DRAFT_ROWS, broadcasts=False, optional=True, picked_by="draft_rows")
    draft_logits = Maybe(Kind.FLOATS, _DRAFT_ROWS, broadcasts=False, optional=True, picked_by="draft_rows")
    q_ids = Maybe(Kind.IDS, _DRAFT_LISTS, broadcasts=False, argument="draft_probs.ids", picked_by="draft_rows")
    q_probs = Given(Kind.FLOATS, _DRAFT_LISTS, broadcasts=False, argument="draft_probs.probs", picked_by="draft_rows")
    draft_temperature = Maybe(Kind.REALS, optional=True, legal=_NOT_NEGATIVE, picked_by="slots")
    num_drafts = Given(Kind.INTEGERS, legal=Range(0, 2**31 - 1, "between 0 and the number of drafts"))
    stop_ids = Maybe(Kind.IDS, (Axis.STOPS,), optional=True, picked_by="slots")
    parents = Maybe(Kind.INDICES, (Axis.ROWS,))
    node_tokens = Given(Kind.IDS, (Axis.ROWS,), broadcasts=False, argument="draft_tokens")

    # Indices into tables. R changes at every step of an engine, so it travels as a number, and compiles nothing.
    slots = Maybe(Kind.INDICES, broadcasts=False, optional=True)
    target_rows = Maybe(Kind.INDICES, (Axis.ROWS,), broadcasts=False, optional=True)
    draft_rows = Maybe(Kind.INDICES, (Axis.DRAFTS,), broadcasts=False, optional=True)
    num_target_rows = Given(Kind.INTEGERS, legal=_COUNT)
    num_draft_rows = Given(Kind.INTEGERS, legal=_COUNT)
    bad_index = Maybe()  # What is left of them once XLA has gathered the rows.

    # `token_logprobs`. With a cotangent, the call is PyTorch's backward pass.
    tokens = Given(Kind.IDS, (Axis.ROWS, Axis.CHOSEN), broadcasts=False)
    kept = Maybe(Kind.FLAGS, _WHOLE_ROWS, optional=True)
    cotangent = Maybe(Kind.FLOATS, (Axis.ROWS, Axis.CHOSEN), broadcasts=False)
    entropy_cotangent = Maybe(Kind.FLOATS, (Axis.ROWS,), broadcasts=False)
    normaliser = Given(Kind.WIDE_FLOATS, (Axis.ROWS, Axis.NORMALISER), broadcasts=False)

    # `top_logprobs`.
    scored = Given(Kind.IDS, (Axis.ROWS,), broadcasts=False, argument="tokens")

    # The screen of an output layer, whose `logits` are lower bounds.
    upper = Given(Kind.FLOATS, _WHOLE_ROWS, broadcasts=False)

    # What the passes over one shard of a vocabulary are told.
    first_id = Maybe()  # Of column 0, if the vocabulary is split.
    real = Maybe()  # The columns that are not padding, if any is.
    scale = Given()  # The inverse of the checked temperature.
    top = Given()  # The largest logit of the whole row.
    cut_levels = Given()
    cut_ids = Given()

    @property
    def main(self) -> T:
        """The logits, or else the probabilities."""
        return self.logits if self.has(Operands.logits) else self.probs

    @property
    def q(self) -> T | None:
        """The rows of the drafts' distribution, in whichever form they were given."""
        return next((self.named[name] for name in ("draft_probs", "draft_logits", "q_ids") if name in self.named), None)

    @property
    def by_row(self) -> T:
        """An operand whose first axes are the batch and the rows."""
        return self.main if self.target_rows is None else self.target_rows

    @property
    def shape(self: Operands[Any]) -> tuple[int, int, int]:
        """The requests, the rows of each and their width, as a back end has them."""
        return self.by_row.shape[0], self.by_row.shape[1], self.main.shape[-1]

    def is_table(self, entry: Entry) -> bool:
        return entry.picked_by in self.named

    def has_batch(self, entry: Entry) -> bool:
        return entry is not Operands.key and not self.is_table(entry)

    def flat_index(self, entry: Entry) -> tuple[T, T] | None:
        """If `entry` is a table of flat rows, its indices and its length."""
        if entry.picked_by == "slots" or not self.is_table(entry):
            return None
        return self.named[entry.picked_by], self.named[f"num_{entry.picked_by}"]

    def flat_rows(self) -> list[tuple[T, T, int]]:
        """For each table of flat rows: its indices, its length, and how many more indices than drafts are read."""
        targets = [] if self.target_rows is None else [(self.target_rows, self.num_target_rows, 1)]
        return targets + ([] if self.draft_rows is None else [(self.draft_rows, self.num_draft_rows, 0)])

    @property
    def penalties(self) -> tuple[T, ...]:
        """The repetition, frequency and presence penalties, and then the compound one if there is one."""
        compound = () if self.compound_penalty is None else (self.compound_penalty,)
        return self.repetition_penalty, self.frequency_penalty, self.presence_penalty, *compound

    @property
    def raw(self) -> Self:
        """What the "raw" modes see of one shard."""
        return self.only(Operands.logits, Operands.soft_cap, Operands.real, Operands.first_id)


class Results(Record[T]):
    """Here INTEGERS and IDS have the front end's index type, and WIDE_FLOATS are float64 if the logits are."""

    tokens = Given(Kind.IDS, (Axis.ROWS,))
    status = Given(Kind.INT32)
    num_tokens = Given(Kind.INTEGERS)
    nodes = Given(Kind.IDS, (Axis.ROWS,))
    logprob_ids = Given(Kind.IDS, (Axis.ROWS, Axis.LOGPROBS), neutral=-1)
    logprob_values = Given(Kind.WIDE_FLOATS, (Axis.ROWS, Axis.LOGPROBS), neutral=-math.inf)
    ranks = Given(Kind.INTEGERS, (Axis.ROWS,), neutral=0)
    kept = Maybe(Kind.INT32, (Axis.ROWS, Axis.WORDS), neutral=0)
    kept_ids = Given(Kind.IDS, (Axis.ROWS, Axis.KEPT), neutral=-1)
    kept_count = Given(Kind.INTEGERS, (Axis.ROWS,), neutral=0)
    probs = Maybe(Kind.WIDE_FLOATS, _WHOLE_ROWS)
    q_ids = Given(Kind.IDS, (Axis.ROWS, Axis.LISTED))
    q_probs = Given(Kind.WIDE_FLOATS, (Axis.ROWS, Axis.LISTED))
    logits = Given(Kind.WIDE_FLOATS, _WHOLE_ROWS)
    values = Given(Kind.WIDE_FLOATS, (Axis.ROWS, Axis.CHOSEN))
    entropy = Given(Kind.WIDE_FLOATS, (Axis.ROWS,))
    # For the backward pass: the top logit, 1 / mass, the mean exponent, and a factor of the gradient (1, 0 or NaN).
    normaliser = Given(Kind.WIDE_FLOATS, (Axis.ROWS, Axis.NORMALISER))
    gradient = Given(Kind.FLOATS, _WHOLE_ROWS)

    # What the kernels leave for a library's sort. The keys are unsigned, and rise with the rank.
    sort_keys = Given()
    unsorted_values = Given(neutral=-math.inf)

    # What one launch leaves for the next.
    summary = Given()
    parts = Given()
    verdicts = Given()
    residuals = Given()
    draft_softmax = Given()
    node_draws = Given()

    # What the passes over one shard return.
    top = Given()
    mass = Given()
    non_finite = Given()
    candidate_values = Given()
    candidate_ids = Given()
    cut_counts = Given()
    cut_masses = Given()
    scores = Given()


PENALTIES = [entry for entry in Operands.TABLE.values() if entry.neutral is not None]


def require_all_read(reader: str, unread: Collection[str]) -> None:
    """An operand that a back end skipped would be an option that is accepted and ignored."""
    if unread:
        raise NotImplementedError(f"{reader} did not read {', '.join(sorted(unread))}")
