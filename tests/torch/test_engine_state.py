"""Slots, flat rows, trees and the history's updates, on every route."""

import functools

import numpy as np
import pytest

import jsampler
from tests.api.test_history import check, come_and_go
from tests.api.test_tables import by_slot, flat_round
from tests.cases import assert_same, capture, mixed_batch, thorough
from tests.torch.test_routes import both, host

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

SEEDS = np.arange(11) << 35


def test_slots(device):
    batch, slots = mixed_batch(0, 6, 700, extras=("history", "sparse", "bits")), np.array([9, 0, 10, 3, 4, 7])
    options = batch.options | by_slot(batch, slots)
    del options["key"]
    both("sample", device, SEEDS, batch.logits, slots=np.array([9, -1, 10, 2**40, 4, 7]), order="joint", **options)


@pytest.mark.parametrize("q", thorough("draft_probs", "draft_logits"))
def test_flat_rows(device, q):
    _, flat = flat_round(2)
    del flat["key"]
    flat[q] = flat.pop("draft_probs")
    flat["draft_temperature"] = 1.0 if q == "draft_logits" else None
    flat["target_rows"][0, 0] = len(flat["target_logits"])  # DLPack pads the rows, and this is still outside them.
    both("rejection_sample", device, SEEDS, stop_ids=np.resize(flat["draft_tokens"][:, 1:2], (11, 1)), **flat)


@pytest.mark.thorough
def test_the_number_of_flat_rows_compiles_little(device):
    before = len(jt._runtime.direct._compiled) + jt._runtime.through_jax._program.cache_info().currsize
    for count in range(9, 17):
        logits = torch.eye(16, device=device)[:count] * 50
        result = jt.rejection_sample(
            0, logits, torch.tensor([[0]], device=device), target_rows=[[0, count - 1]], position=0
        )
        assert result.tokens.tolist() == [[0, count - 1]]
    assert len(jt._runtime.direct._compiled) + jt._runtime.through_jax._program.cache_info().currsize - before <= 1


@pytest.mark.thorough
def test_verify_tree(device):
    batch = mixed_batch(3, 3, 50, slots=(5,), extras=("history",))
    tokens = np.nan_to_num(batch.logits).argmax(-1)[:, [0, 0, 0, 1, 3]]
    both("verify_tree", device, 5, batch.logits, tokens, [-1, 0, 0, 1, 3], batch.params, stop_ids={7}, **batch.options)


@pytest.mark.parametrize("window", [None, 1, 6, 300])
def test_slots_and_resumed_requests(device, window):
    for seed, dtype in enumerate([torch.int64, torch.int32] * 2):
        tensor = functools.partial(torch.tensor, dtype=dtype, device=device)
        history, texts = come_and_go(jt.History, tensor, window, seed, copies=1 + 2 * (seed > 1))
        arrays = host((history.counts, history.seen, history.recent, history.num_output))
        check(jsampler.History(*arrays, history.vocab_size), texts, window)


def test_rows_far_apart_may_share_a_slot(device):
    history = jt.History.from_tokens(torch.zeros(3, 1, dtype=torch.int64, device=device), None, 40, window=4)
    slots = torch.full((300,), -1, device=device)
    slots[[3, 255, 256, 270, 299]] = torch.tensor([1, 2, 1, 2, 1], device=device)
    history.append_(torch.arange(300, device=device) % 40, slots=slots)
    assert history.recent.tolist() == [[-1, -1, -1, 0], [0, 3, 16, 19], [-1, 0, 15, 30]]
    assert history.counts.sum(-1).tolist() == history.num_output.tolist() == [0, 3, 2]


def test_append_is_one_launch_that_autograd_notices(device, monkeypatch):
    history = jt.History.from_tokens(torch.zeros(2, 3, 1, dtype=torch.int64, device=device), None, 40)
    if jt._runtime.direct.card_of(history.counts.device) is None:
        pytest.skip("a CPU has no kernel")
    monkeypatch.delattr("jsampler.history.op.append")
    version, tokens = history.counts._version, torch.arange(12, device=device).view(2, 6)[:, ::2]
    assert history.append_(tokens).counts.argmax(-1).tolist() == tokens.tolist()
    assert history.counts._version > version


def update(history, rows, tokens):
    history.reset_(rows, tokens[:, None], tokens[:, None] + 1).append_(tokens, slots=rows)


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 2])
def test_updates_compile(window):
    compiled, eager = (jt.History.from_tokens([[1]] * 3, None, 40, window=window) for _ in range(2))
    arguments = torch.tensor([2, -1]), torch.tensor([5, 6])
    torch.compiler.reset()
    torch.compile(update, fullgraph=True, backend="aot_eager")(compiled, *arguments)
    update(eager, *arguments)
    assert_same(host(compiled.operands()), host(eager.operands()))
    assert compiled.counts[:, 5:7].tolist() == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.kernels
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
@pytest.mark.parametrize("window", [None, 2])
def test_updates_on_cuda_never_wait_and_can_be_captured(window):
    history = jt.History.from_tokens(torch.ones(3, 1, dtype=torch.int64, device="cuda"), None, 40, window=window)
    rows, tokens, graph = torch.tensor([2, -1]).cuda(), torch.tensor([5, 6]).cuda(), torch.cuda.CUDAGraph()
    update(history, rows, tokens)
    with capture(graph):  # A wait for the device would fail the capture.
        update(history, rows, tokens)
    rows.copy_(torch.tensor([7, 0]))
    graph.replay()
    assert history.counts[:, 5:8].tolist() == [[0, 1, 1], [0, 0, 0], [1, 1, 0]]


def test_a_draft_temperature_is_refused_without_logits_even_after_a_good_call():
    arguments = 0, torch.zeros(1, 2, 8), torch.tensor([[1]])
    jt.rejection_sample(*arguments, position=0)
    with pytest.raises(ValueError, match="scales draft_logits"):
        jt.rejection_sample(*arguments, draft_temperature=0.5, position=0)


@pytest.mark.thorough
def test_flat_rows_and_trees_compile():
    def step(flat, tokens, slots):
        rows, shared = torch.arange(4).view(2, 2), dict(params=params, slots=slots, stop_ids=[3], order="joint")
        chain = jt.rejection_sample(
            0,
            flat,
            tokens,
            target_rows=rows,
            draft_logits=flat,
            draft_rows=rows[:, 1:],
            position=0,
            draft_temperature=1.0,
            **shared,
        )
        return chain, jt.verify_tree(0, flat[:4].view(2, 2, 8), tokens.expand(2, 2), [-1, 0], position=0, **shared)

    params = jt.SamplingParams(top_k=torch.tensor([1, 2, 3]))
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for count in (4, 5, 6):
        arguments = torch.arange(8.0 * count).view(-1, 8).sin(), torch.tensor([[1], [2]]), torch.tensor([2, 0])
        assert_same(host(compiled(*arguments)), host(step(*arguments)))


def test_append_refuses_a_repeated_slot():
    with pytest.raises(ValueError, match="each slot at most once"):
        jt.History.from_tokens([[]] * 3, None, 40).append_([1, 2, 3, 4], slots=[2, -1, -1, 2])
