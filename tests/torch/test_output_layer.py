"""Drawing from hidden states in PyTorch, on every route."""

import io

import jax.numpy as jnp
import numpy as np
import pytest

from tests.api.test_output_layer import lookalikes, ordinary
from tests.cases import assert_same, capture, mixed_batch, thorough

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

from tests.torch.test_routes import host, tensor  # noqa: E402


def make(device, rows, kind=ordinary, dtype=np.float32, vocab=700):
    weight, hidden = (tensor(x.astype(dtype), device) for x in kind(np.random.default_rng(0), vocab, 50, rows))
    linear = torch.nn.Linear(50, vocab, device=device, dtype=weight.dtype)
    linear.weight.data = weight
    logits = hidden.double() @ weight.double().T + linear.bias.double()
    return linear, jt.prepare_output_layer(linear.weight, bias=linear.bias, examples=hidden), hidden, logits.float()


@pytest.mark.parametrize(
    ("rows", "kind", "dtype"),
    [(11, ordinary, jnp.bfloat16), *thorough((1, ordinary, np.float16), (35, lookalikes, np.float32))],
)
def test_the_result_is_that_of_sample(device, monkeypatch, rows, kind, dtype):
    monkeypatch.setattr("jsampler._core.screening.tightens", lambda *_: rows > 30)
    linear, layer, hidden, logits = make(device, rows, kind, dtype)
    batch = mixed_batch(rows, rows, 700, extras=("history", "sparse", "bool"))
    seeds, params, options = tensor(batch.seeds, device), tensor(batch.params, device), batch.options
    options = {name: tensor(x, device) for name, x in options.items()}
    expected = host(jt.sample(seeds, logits, params, **options))
    for screen in (True, False):
        assert_same(host(jt.sample_from_hidden(seeds, hidden, layer, params, screen=screen, **options)), expected)
    assert layer.weight.data_ptr() == linear.weight.data_ptr()


def test_few_tokens_are_left_of_a_strided_batch(device):
    _, layer, hidden, logits = make(device, 12)
    hidden, logits, params = hidden.view(3, 4, 50)[:, 1:], logits.view(3, 4, 700)[:, 1:], jt.SamplingParams(top_k=5)
    left = jt.unpack_mask(jt.screen_candidates(0, hidden, layer, params), 700)
    assert left.gather(-1, logits.topk(5).indices).all() and left.sum(-1).max() < 60
    assert jt.sample_from_hidden(0, hidden[:0], layer, screen=True).tokens.shape == (0, 3)


def test_the_choice_is_explained(device, request):
    _, layer, hidden, _ = make(device, 2)
    reason = "only in the GPU kernels" if request.node.callspec.params["device"] == "cpu" else "the layer has fewer"
    assert reason in jt.choose_screen(hidden, layer).reason


def test_changed_weights_are_refused_and_a_saved_layer_is_not():
    linear, layer, hidden, logits = make("cpu", 2)
    with torch.no_grad():
        linear.weight.mul_(1)
    with pytest.raises(ValueError, match="call prepare_output_layer again"):
        jt.sample_from_hidden(0, hidden, layer, screen=True)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(jt.sample_from_hidden(0, hidden, loaded, screen=True).tokens, jt.sample(0, logits).tokens)


@pytest.mark.thorough
@pytest.mark.parametrize("screen", [None, True])
def test_torch_compile_and_autocast_change_nothing(device, screen):
    (_, layer, hidden, logits), params = make(device, 40), jt.SamplingParams(5.0, 20, 0.9)

    def step(hidden):
        return jt.sample_from_hidden(0, hidden, layer, params, screen=screen).tokens

    for run in (torch.compile(step, fullgraph=True, backend="aot_eager"), torch.autocast(device, torch.bfloat16)(step)):
        assert torch.equal(run(hidden), jt.sample(0, logits, params).tokens)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
@pytest.mark.parametrize("screen", [False, True])
def test_a_cuda_graph_replays_it(screen):
    _, layer, hidden, logits = make("cuda", 8, dtype=jnp.bfloat16, vocab=20_000)
    params, state = jt.SamplingParams(top_k=[0, 0, 50, 50] * 2, top_p=[1, 0.9] * 4), torch.zeros_like(hidden)
    params = params.replace(top_k=tensor(params.top_k, "cuda"), top_p=tensor(params.top_p, "cuda"))
    jt.sample_from_hidden(0, state, layer, params, screen=screen)
    with capture(graph := torch.cuda.CUDAGraph()):
        tokens = jt.sample_from_hidden(0, state, layer, params, screen=screen).tokens
    state.copy_(hidden)
    graph.replay()
    assert torch.equal(tokens, jt.sample(0, logits, params).tokens)
