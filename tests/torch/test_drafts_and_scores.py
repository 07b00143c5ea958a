"""Sparse drafts, the draft layer, top logprobs and the entropy give in PyTorch what they give in JAX."""

import functools

import jax
import numpy as np
import pytest

import jsampler
from jsampler.logprobs import op
from tests.api.test_draft_layer import model
from tests.cases import assert_same, capture

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

pytestmark = pytest.mark.thorough
SEEDS, PARAMS = np.arange(5), dict(temperature=[0.7, 1, 0, 1.3, 1], top_k=[20, 0, 0, 3, 0], top_p=[0.8, 0.95, 1, 1, 1])


def in_jax(result):
    return jax.tree.map(lambda x: x.cpu().numpy(), result)


def layers(device, **options):
    weight, bias, hidden = model(1100, 72, 5)
    arrays = dict(weight=weight, bias=bias, examples=hidden, **options)
    tensors = {name: torch.tensor(x, device=device) for name, x in arrays.items()}
    return jsampler.prepare_draft_layer(**arrays), jt.prepare_draft_layer(**tensors), hidden


@pytest.mark.parametrize("mapped", [False, True])
def test_a_round_of_drafts_from_hidden_states(device, mapped):
    token_map = dict(token_map=np.random.default_rng(0).permutation(1290)[:1100]) if mapped else {}
    (*both, hidden), vocab = layers(device, **token_map), 1300 if mapped else 1100
    logits = np.random.default_rng(1).normal(size=(5, 2, vocab)).astype(np.float32)

    def one_round(library, seeds, layer, put):
        options = dict(params=library.SamplingParams(**PARAMS), position=3)
        drafted = library.draft_from_hidden(
            seeds, put(hidden), layer, step=0, low_bit=True, vocab_size=vocab, **options
        )
        q = library.SparseProbs(*(x[:, None] for x in drafted.probs))
        return drafted, library.rejection_sample(seeds, put(logits), drafted.tokens[:, None], q, **options)

    put = functools.partial(torch.tensor, device=device)
    expected = one_round(jsampler, jsampler.seed_keys(SEEDS), both[0], np.asarray)
    assert_same(in_jax(one_round(jt, put(SEEDS), both[1], put)), expected)


def test_scores_and_mapped_drafts(device, monkeypatch):
    monkeypatch.setattr(op, "MOST_LOGITS", 3 * 1100)
    weight, bias, hidden = model(1100, 72, 5)
    logits, tokens, token_map = hidden @ weight.T + bias, np.array([3, -1, 1099, 7, 0]), np.arange(1100)[::-1] + 2

    def calls(library, seeds, put):
        options = dict(params=library.SamplingParams(**PARAMS), logprobs_mode="scaled_logprobs")
        return (
            library.top_logprobs(put(logits), put(tokens), 3, **options),
            library.top_logprobs_from_hidden(put(hidden), put(weight), put(tokens), 3, bias=put(bias), **options),
            library.sample(seeds, put(logits), position=1, return_entropy=True, **options),
            library.draft(seeds, put(logits), position=1, step=2, max_probs=5, token_map=put(token_map), **options),
        )

    put = functools.partial(torch.tensor, device=device)
    assert_same(in_jax(calls(jt, put(SEEDS), put)), calls(jsampler, jsampler.seed_keys(SEEDS), np.asarray))


def test_a_refresh_is_in_place():
    _, layer, hidden = layers("cpu")
    addresses, hidden = [x.data_ptr() for x in layer.quantised], torch.tensor(hidden)
    layer.weight.neg_()
    assert [x.data_ptr() for x in jt.refresh_draft_layer(layer, examples=hidden[1:]).quantised] == addresses
    fresh = jt.prepare_draft_layer(layer.weight, bias=layer.bias, examples=hidden[1:])
    assert all(map(torch.equal, layer.quantised, fresh.quantised))


def test_they_compile_whole():
    _, layer, hidden = layers("cpu")

    def calls(hidden):
        drafted = jt.draft_from_hidden(7, hidden, layer, position=0, step=0, candidates=9, low_bit=True)
        logits = hidden @ layer.weight.T
        return (
            drafted,
            jt.top_logprobs(logits, drafted.tokens, 2),
            jt.sample(7, logits, position=0, return_entropy=True),
        )

    hidden = torch.tensor(hidden)
    assert_same(in_jax(torch.compile(calls, fullgraph=True, backend="aot_eager")(hidden)), in_jax(calls(hidden)))


@pytest.mark.kernels
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
def test_a_cuda_graph_drafts_from_new_states_and_a_refreshed_layer():
    _, layer, hidden = layers("cuda", token_map=np.arange(1100)[::-1].copy())
    hidden, step = torch.tensor(hidden, device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    draft = functools.partial(
        jt.draft_from_hidden, 7, hidden, layer, jt.SamplingParams(top_k=20), position=0, step=step, low_bit=True,
        vocab_size=1200,
    )  # fmt: skip
    before, graph = in_jax(draft()), torch.cuda.CUDAGraph()
    with capture(graph):
        captured = draft()
    hidden.neg_(), step.add_(1), layer.weight.copy_(layer.weight.flip(0)), jt.refresh_draft_layer(layer)
    graph.replay()
    assert_same(in_jax(captured), in_jax(draft()))
    assert (in_jax(captured).tokens != before.tokens).any()
