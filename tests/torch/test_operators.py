"""The custom operators pass `torch.library.opcheck`, on the arguments that compiled calls really give them."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

import jsampler.torch as jt  # noqa: E402

pytestmark = pytest.mark.thorough

B, V, H = 3, 96, 16
PARAMS = jt.SamplingParams(0.8, top_k=20, top_p=0.9)


class Recorder(TorchDispatchMode):
    """Keeps each call of one of jsampler's operators, with copies of its tensors."""

    def __init__(self, keeps_gradients):
        super().__init__()
        self.calls, self.keeps_gradients = [], keeps_gradients

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def copy(x):
            return x.detach().clone().requires_grad_(self.keeps_gradients and x.requires_grad)

        if operator.namespace == "jsampler":
            self.calls.append((operator, *tree_map_only(torch.Tensor, copy, (args, kwargs))))
        return operator(*args, **kwargs or {})


def operator_calls(function):
    """Those of a compiled `function()`, and then those of its gradient, which has no gradient of its own."""
    forward, backward = Recorder(keeps_gradients=True), Recorder(keeps_gradients=False)

    def backend(graph, _):
        def run(*inputs):
            with forward:
                return graph(*inputs)

        return run

    result = torch.compile(function, backend=backend, fullgraph=True)()
    if result.requires_grad:
        with backward:
            result.sum().backward()
    return forward.calls + backward.calls


def normal(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def sampling(device):
    logits = normal(B, V, device=device)
    options = dict(position=2, num_logprobs=2, logprobs_mode="raw_logprobs", return_kept=True)
    return lambda: jt.sample(7, logits, PARAMS, **options).tokens


def verifying(device):
    target = normal(B, 3, V, device=device)
    drafts = target[:, :2].argmax(-1)
    return lambda: jt.rejection_sample(7, target, drafts, position=0).tokens


def scoring(device):
    logits, tokens = normal(B, V, device=device).requires_grad_(), torch.arange(B, device=device)
    return lambda: torch.stack(jt.token_logprobs(logits, tokens, return_entropy=True))


def scoring_kept_ids(device):
    hidden, weight = (normal(rows, H, device=device).requires_grad_() for rows in (B, V))
    kept = jt.KeptIds(torch.arange(4 * B, device=device).view(B, 4), torch.tensor([4, 9, 3], device=device))
    return lambda: jt.kept_logprobs(hidden, weight, kept.ids[:, 1], kept)


def screening(device):
    layer = jt.prepare_output_layer(normal(V, H, device=device), bias=normal(V, device=device))
    hidden = normal(B, H, device=device)
    return lambda: jt.sample_from_hidden(7, hidden, layer, PARAMS, position=0, screen=True).tokens


def drafting(device):
    layer, hidden = jt.prepare_draft_layer(normal(V, H, device=device)), normal(B, H, device=device)
    return lambda: jt.draft_from_hidden(7, hidden, layer, PARAMS, position=0, step=0, low_bit=True).tokens


OPERATORS = {
    sampling: {"call"},
    verifying: {"call"},
    scoring: {"call"},
    scoring_kept_ids: {"kept_product", "sum_rows", "whole_rows", "whole_rows_gradients"},
    screening: {"bound_logits", "rescore"},
    drafting: {"estimate_logits", "rescore_shortlist"},
}
ON_A_GPU_ALONE = {"rescore_shortlist"}


def test_every_operator_is_covered():
    assert set().union(*OPERATORS.values()) == set(torch.ops.jsampler)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.kernels)])
@pytest.mark.parametrize("case", OPERATORS)
def test_opcheck(case, where, monkeypatch):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    # Rescoring writes only its candidates' logits, and opcheck compares all of them.
    monkeypatch.setattr("jsampler.torch._runtime.plain_kernels.torch", mock.Mock(wraps=torch, empty=torch.zeros))
    calls = operator_calls(case(where))
    expected = OPERATORS[case] - (ON_A_GPU_ALONE if where == "cpu" else set())
    assert {operator.name() for operator, *_ in calls} >= {f"jsampler::{name}" for name in expected}
    for call in calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}
