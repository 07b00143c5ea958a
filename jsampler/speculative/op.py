"""The operations of speculative decoding, and the arguments that they require or work out."""

from __future__ import annotations

from typing import Any

from jsampler import results
from jsampler._call import limits
from jsampler._call.description import Operation
from jsampler._call.front_end import Arguments, FrontEnd
from jsampler.speculative import token_map, xla, xla_tree
from jsampler.xla import sampling
from pallas_kernels.launches.rejection_sample import plan_rejection
from pallas_kernels.launches.sample import plan_sample
from pallas_kernels.launches.verify_tree import plan_tree
from pallas_kernels.launches.weights import plan_weights
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands

_VERIFIED = "tokens", "status", "num_tokens"

DRAFT = Operation("draft", ("tokens", "status"), sampling.sample, plan_sample, purpose=Purpose.DRAFT)
RECOVER = Operation("sample_recovered", ("tokens",), xla.sample_recovered, plan_weights, purpose=Purpose.RECOVER)
REJECTION_SAMPLE = Operation("rejection_sample", _VERIFIED, xla.rejection_sample, plan_rejection, verifies=True)
VERIFY_TREE = Operation("verify_tree", (*_VERIFIED, "nodes"), xla_tree.verify_tree, plan_tree, verifies=True)


def require_step(given: Arguments) -> None:
    if given["step"] is None:
        raise TypeError(
            "step is required, since drafts that share a step share their noise, which biases the output. "
            "Pass step=0 for the first draft of a round, step=1 for the second, and so on."
        )


def draft(front: FrontEnd, given: Arguments, **options: Any) -> results.DraftResult[Any]:
    require_step(given)
    ids = given.pop("token_map")
    inputs = front.gather(given, options)
    if ids is not None:
        token_map.apply(front, ids, inputs, options)
    return results.draft_result(front.execute(DRAFT, inputs, options))


def _with_sparse_apart(given: Arguments) -> Arguments:
    if isinstance(given["draft_probs"], results.SparseProbs):
        given["q_ids"], given["q_probs"] = given.pop("draft_probs")
    return given


def sample_recovered(front: FrontEnd, given: Arguments, **options: Any) -> Any:
    return front.call(RECOVER, _with_sparse_apart(given), options).tokens


def verify_tree(front: FrontEnd, given: Arguments, **options: Any) -> results.TreeResult[Any]:
    return results.tree_result(front.call(VERIFY_TREE, given, options))


def rejection_sample(front: FrontEnd, given: Arguments, **options: Any) -> results.RejectionResult[Any]:
    given["draft_temperature"] = _temperature(given["draft_temperature"], given["draft_logits"])
    num_drafts = given.pop("num_drafts")
    inputs = front.gather(_with_sparse_apart(given), options)
    most = _most_drafts(inputs)
    counts = front.converted({"num_drafts": most if num_drafts is None else num_drafts, **_row_counts(inputs)})
    inputs.named.update(counts)
    if num_drafts is not None and limits.is_host(asked := counts["num_drafts"]):
        largest = asked if type(asked) is int else asked.max(initial=0)
        if largest > most:
            raise limits.out_of_range("num_drafts", f"{largest} for {most} drafts")
    return results.rejection_result(front.execute(REJECTION_SAMPLE, inputs, options))


def _temperature(given: Any, draft_logits: Any) -> Any:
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


def _most_drafts(inputs: Operands[Any]) -> int:
    """S. A shape that has none is refused later."""
    rows = inputs.logits.shape[:-1] if inputs.target_rows is None else inputs.target_rows.shape
    return max(rows[-1] - 1, 0) if rows else 0


def _row_counts(inputs: Operands[Any]) -> dict[str, int]:
    """R, for each table of flat rows."""
    counts, named = {}, inputs.named
    if "target_rows" in named and inputs.logits.ndim:
        counts["num_target_rows"] = inputs.logits.shape[0]
    if "draft_rows" in named and (q := inputs.q) is not None and q.ndim:
        counts["num_draft_rows"] = q.shape[0]
    return counts
