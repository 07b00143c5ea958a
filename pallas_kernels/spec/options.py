"""What is static about a call, and the flags that it gives a row."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

import numpy as np

from pallas_kernels.spec.noise import Purpose

GREEDY_BELOW = 1e-5  # A temperature.
LEAST_EXPONENT = -1024.0  # Its exponential is 0, in float64 too.
_MOST_LISTED = 1024
UNLIMITED = 2**31 - 1  # The k of a row without top-k.


class Status(enum.IntFlag):
    """What was wrong with a row. Results hold these flags as int32.

    >>> jsampler.Status(3).name
    'NON_FINITE|EMPTY'
    """

    OK = 0
    NON_FINITE = 1
    EMPTY = 2
    BAD_PARAMS = 4
    STALE = 8  # The weights of an output layer changed after it was prepared.


class FilterOrder(NamedTuple):
    """Each filter keeps a prefix of the row, so an order only decides what top-p and min-p measure."""

    min_p_last: bool = False  # Top-p's mass still has the tokens that min-p drops.
    whole_mass: bool = False  # Top-p's mass is that of the whole row.
    unscaled: bool = False  # Top-p and min-p see the logits at temperature 1.


ORDERS = {
    "vllm": FilterOrder(),
    "transformers": FilterOrder(min_p_last=True),
    "joint": FilterOrder(whole_mass=True),
    "temperature_last": FilterOrder(min_p_last=True, unscaled=True),
}


@dataclasses.dataclass(frozen=True)
class Options:
    vocab: int
    noise_dtype: np.dtype = np.dtype("float32")  # noqa: RUF009
    index_dtype: np.dtype = np.dtype("int32")  # noqa: RUF009
    purpose: Purpose = Purpose.SAMPLE
    method: str = "token"
    num_logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"
    return_kept: bool = False  # As bits.
    max_kept: int | None = None  # Returns the kept set as this many ids.
    return_probs: bool = False  # As whole rows.
    max_probs: int | None = None  # A draft is drawn from the first of its kept tokens, this many at most.
    lists_probs: bool = False  # Returns those tokens and their probabilities.
    return_entropy: bool = False
    shown: int | None = None  # For a screen: the call after it shows the kept set, and lists this many top tokens.
    candidates: int | None = None  # How many tokens a shortlist has. With None, that depends on the row's top-k.
    truncate: bool = True
    order: FilterOrder = ORDERS["vllm"]
    num_slots: int = UNLIMITED  # The length of the tables that `slots` indexes, if there are any.

    @property
    def shows_kept_set(self) -> bool:
        return self.return_kept or self.max_kept is not None or self.return_probs or self.max_probs is not None

    @property
    def lists_by_sorting(self) -> bool:
        """Whether the kernels write every token's logprob, for a library to sort. They list 128 in each sweep."""
        return (self.num_logprobs or 0) > _MOST_LISTED

    def reports(self, kind: str) -> bool:
        """Whether the call returns logprobs or an entropy in a mode whose name starts with `kind`."""
        return (self.num_logprobs is not None or self.return_entropy) and self.logprobs_mode.startswith(kind)
