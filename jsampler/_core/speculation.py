"""The numbers of a verification that follow from its other arguments, for both front ends."""

from __future__ import annotations

from typing import Any

from pallas_kernels.spec.operands import Operands


def temperature(given: Any, draft_logits: Any) -> Any:
    """`draft_temperature`, which goes with `draft_logits` alone. In a list, None stands for 1."""
    if isinstance(given, list | tuple):
        given = [1.0 if item is None else item for item in given]
    if draft_logits is not None:
        if given is None:
            raise TypeError(
                "draft_temperature is required beside draft_logits, since any other than the drafter's biases the "
                "output. Pass the temperature that the drafts were drawn at; version 0.1 assumed 1.0. Drafts that "
                "were filtered or penalised need draft_probs instead."
            )
        return given
    if given is not None and not (isinstance(given, int | float) and given == 1):
        raise ValueError("draft_temperature scales draft_logits, which is not given")
    return None


def most_drafts(inputs: Operands[Any]) -> int:
    """S. A shape that has none is refused later."""
    rows = inputs.logits.shape[:-1] if inputs.target_rows is None else inputs.target_rows.shape
    return max(rows[-1] - 1, 0) if rows else 0


def row_counts(inputs: Operands[Any]) -> dict[str, int]:
    """R, for each table of flat rows."""
    counts, q = {}, inputs.draft_logits if inputs.draft_probs is None else inputs.draft_probs
    if inputs.target_rows is not None and inputs.logits.ndim:
        counts["num_target_rows"] = inputs.logits.shape[0]
    if inputs.draft_rows is not None and q is not None and q.ndim:
        counts["num_draft_rows"] = q.shape[0]
    return counts
