"""Drawing from hidden states in PyTorch, on every route."""

import io

import jax.numpy as jnp
import numpy as np
import pytest

from jsampler.output_layer import quantising
from tests.api.test_output_layer import CHECKSUMS, RELEASED, lookalikes, ordinary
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
    monkeypatch.setattr("jsampler.output_layer.choice.tightens", lambda *_: rows > 30)
    linear, layer, hidden, logits = make(device, rows, kind, dtype)
    batch = mixed_batch(rows, rows, 700, extras=("history", "sparse", "bool"))
    seeds, params, options = tensor(batch.seeds, device), tensor(batch.params, device), batch.options
    options = {name: tensor(x, device) for name, x in options.items()} | {"position": 0}
    expected = host(jt.sample(seeds, logits, params, **options))
    for screen in (True, False):
        assert_same(host(jt.sample_from_hidden(seeds, hidden, layer, params, screen=screen, **options)), expected)
    assert layer.weight.data_ptr() == linear.weight.data_ptr()


def test_few_tokens_are_left_of_a_strided_batch(device):
    _, layer, hidden, logits = make(device, 12)
    hidden, logits, params = hidden.view(3, 4, 50)[:, 1:], logits.view(3, 4, 700)[:, 1:], jt.SamplingParams(top_k=5)
    left = jt.unpack_mask(jt.screen_candidates(None, hidden, layer, params), 700)
    assert left.gather(-1, logits.topk(5).indices).all() and left.sum(-1).max() < 60
    assert draw(hidden[:0], layer).tokens.shape == (0, 3)
    assert jt.screen_candidates(None, hidden[:0], layer).shape == (0, 3, 22)
    assert draw(hidden, layer).status.tolist() == [[0] * 3] * 3


def test_the_choice_is_explained(device, request):
    _, layer, hidden, _ = make(device, 2)
    reason = "only in the GPU kernels" if request.node.callspec.params["device"] == "cpu" else "the layer has fewer"
    assert reason in jt.choose_screen(hidden, layer).reason


@pytest.mark.parametrize(
    ("message", "call"),
    {
        "unexpected keyword argument 'maks'": lambda *given: jt.screen_candidates(None, *given, maks=None),
        "unexpected keyword argument 'oder'": lambda *given: jt.choose_screen(*given, oder="joint"),
        "implementation must be one of": lambda *given: jt.choose_screen(*given, implementation="palas"),
        "implementation='pallas' cannot run": lambda *given: jt.choose_screen(*given, implementation="pallas"),
        "position is required": lambda *given: jt.sample_from_hidden(0, *given),
        "position is required beside": lambda *given: jt.screen_candidates(0, *given),
        "mask must be a tensor": lambda *given: jt.sample_from_hidden(None, *given, mask="all"),
        "layer must come from": lambda hidden, _: jt.refresh_output_layer(hidden),
    }.items(),
)
def test_a_bad_call_is_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(1, 3), jt.prepare_output_layer(torch.eye(3)))


def draw(hidden, layer, screen=True):
    return jt.sample_from_hidden(0, hidden, layer, position=0, screen=screen)


def assert_fresh(drawn, hidden, weight, bias):
    logits = hidden.double() @ weight.double().T + (0 if bias is None else bias.double())
    assert not drawn.status.any() and torch.equal(drawn.tokens, jt.sample(0, logits.float(), position=0).tokens)


def adamw(rate):
    def update(weight):
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], rate, fused=True).step()

    return update


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.data.neg_()


UPDATES = {
    "data.copy_": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "a new data": lambda weight: setattr(weight, "data", weight.data.flip(0)),
    "a new dtype": lambda weight: setattr(weight, "data", weight.data.float() * 1.01),
    "fused AdamW": adamw(0.5),
    "a tiny step": adamw(1e-3),  # In bfloat16, the larger weights stay as they were.
    "inference mode": in_inference_mode,
    "in place": lambda weight: weight.detach().neg_(),
}


@pytest.mark.parametrize("update", ["a new data", *thorough(*[name for name in UPDATES if name != "a new data"])])
def test_a_stale_layer_is_flagged_until_it_is_refreshed(device, monkeypatch, update):
    linear, layer, hidden, _ = make(device, 11, dtype=jnp.bfloat16)
    places = [x.data_ptr() for x in layer.quantised]
    UPDATES[update](linear.weight)
    assert draw(hidden, layer).status.tolist() == [jt.Status.STALE] * 11
    monkeypatch.setattr("jsampler._arrays.products._CHUNK", 50 * 300)
    assert jt.refresh_output_layer(layer) is layer and [x.data_ptr() for x in layer.quantised] == places
    for screen in (True, False):
        assert_fresh(draw(hidden, layer, screen), hidden, linear.weight, linear.bias)


@pytest.mark.thorough
def test_the_product_and_the_candidates_of_a_stale_layer_are_right(device):
    linear, layer, hidden, _ = make(device, 3)
    linear.bias.data = 9 * linear.bias.data.flip(0)
    assert_fresh(draw(hidden, layer), hidden, linear.weight, linear.bias)
    linear.weight.data = -linear.weight.data
    assert_fresh(draw(hidden, layer, screen=False), hidden, linear.weight, linear.bias)
    mask = torch.arange(700, device=device) % 3 > 0
    assert (jt.unpack_mask(jt.screen_candidates(None, hidden, layer, mask=mask), 700) == mask).all()


@pytest.mark.thorough
def test_a_transposed_weight_is_followed(device):
    linear, _, hidden, _ = make(device, 3)
    kernel = torch.nn.Parameter(linear.weight.detach().T.contiguous())
    layer = jt.prepare_output_layer(kernel.T)
    assert_fresh(draw(hidden, layer), hidden, kernel.T, None)
    kernel.data.neg_()
    assert draw(hidden, layer).status.tolist() == [jt.Status.STALE] * 3
    assert_fresh(draw(hidden, jt.refresh_output_layer(layer)), hidden, kernel.T, None)
    kernel.data = -kernel.data
    with pytest.raises(ValueError, match=r"weight is a view of a tensor whose \.data was replaced"):
        draw(hidden, layer, screen=None)


def test_an_edit_of_one_row_that_pytorch_counts_is_never_missed():
    linear, layer, hidden, logits = make("cpu", 11, dtype=jnp.bfloat16)
    unlikely = logits[0].argmin()
    with torch.no_grad():
        linear.weight.mul_(1)
        assert_fresh(draw(hidden, layer), hidden, linear.weight, linear.bias)
        linear.weight[unlikely] = 99 * hidden[0]
    drawn = draw(hidden, layer)
    assert drawn.tokens[0] == unlikely and drawn.status.tolist() == [jt.Status.STALE] * 11
    left = jt.screen_candidates(None, hidden, jt.refresh_output_layer(layer))
    assert jt.unpack_mask(left, 700).sum(-1).max() < 350


def test_a_resized_weight_is_refused():
    linear, layer, hidden, _ = make("cpu", 2)
    linear.weight.data, linear.bias.data = linear.weight.data[1:], linear.bias.data[1:]
    with pytest.raises(ValueError, match=r"changed its shape to \(699, 50\)"):
        draw(hidden, layer)


def test_a_layer_from_inference_mode_is_refreshed_outside_it():
    with torch.inference_mode():
        layer = jt.prepare_output_layer(torch.eye(3))
        layer.weight.neg_()
    before = layer.quantised.weights.clone()
    assert torch.equal(jt.refresh_output_layer(layer).quantised.weights, -before)


def test_a_stored_checksum_keeps_its_value():
    assert quantising.checksums(torch, torch.arange(24.0).view(2, 12) / 7).tolist() == CHECKSUMS


def test_saved_layers_open_and_work_as_do_those_of_the_release():
    stored = torch.load(RELEASED / "torch.pt", weights_only=False)
    hidden, layer, stale = stored["hidden"], stored["layer"], stored["changed"]
    assert type(layer) is jt.OutputLayer and torch.equal(stale.weight, -layer.weight)
    assert draw(hidden, layer).tokens.tolist() == stored["tokens"]
    torch.save(layer, file := io.BytesIO())
    for opened in (layer, stale, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_fresh(draw(hidden, opened), hidden, opened.weight, opened.bias)


@pytest.mark.thorough
def test_the_screen_and_the_draw_share_fresh_noise(device):
    _, layer, hidden, logits = make(device, 8)
    ours, theirs = (torch.Generator(device).manual_seed(0) for _ in range(2))
    texts = [jt.sample_from_hidden(ours, hidden, layer, screen=True).tokens.tolist() for _ in range(2)]
    assert texts == [jt.sample(theirs, logits).tokens.tolist() for _ in range(2)] and texts[0] != texts[1]


@pytest.mark.thorough
@pytest.mark.parametrize("screen", [None, True])
def test_torch_compile_and_autocast_change_nothing(device, screen):
    (_, layer, hidden, logits), params = make(device, 11, vocab=100), jt.SamplingParams(5.0, 20, 0.9)

    def step(hidden):
        return jt.sample_from_hidden(0, hidden, layer, params, position=0, screen=screen)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for run in (compiled, torch.autocast(device, torch.bfloat16)(step)):
        assert torch.equal(run(hidden).tokens, jt.sample(0, logits, params, position=0).tokens)
    for update in ["a new data", "in place"] * 5:  # If each refresh compiled anew, `fullgraph` would raise.
        UPDATES[update](layer.weight)
        assert compiled(hidden).status.tolist() == [jt.Status.STALE if screen else 0] * 11
        jt.refresh_output_layer(layer)
    assert_same(host(compiled(hidden)), host(step(hidden)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
@pytest.mark.parametrize("screen", [False, True])
def test_a_cuda_graph_replays_it(screen):
    _, layer, hidden, logits = make("cuda", 8, dtype=jnp.bfloat16, vocab=20_000)
    params, state = jt.SamplingParams(top_k=[0, 0, 50, 50] * 2, top_p=[1, 0.9] * 4), torch.zeros_like(hidden)
    params = params.replace(top_k=tensor(params.top_k, "cuda"), top_p=tensor(params.top_p, "cuda"))
    jt.sample_from_hidden(0, state, layer, params, position=0, screen=screen)
    with capture(graph := torch.cuda.CUDAGraph()):
        tokens = jt.sample_from_hidden(0, state, layer, params, position=0, screen=screen).tokens
    state.copy_(hidden)
    graph.replay()
    assert torch.equal(tokens, jt.sample(0, logits, params, position=0).tokens)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
def test_a_cuda_graph_sees_a_stale_layer_and_its_refresh():
    linear, layer, hidden, _ = make("cuda", 8, dtype=jnp.bfloat16, vocab=20_000)
    draw(hidden, layer)
    with capture(graph := torch.cuda.CUDAGraph()):
        drawn = draw(hidden, layer)
    for update in ("a tiny step", "data.copy_"):
        UPDATES[update](linear.weight)
        graph.replay()
        assert drawn.status.tolist() == [jt.Status.STALE] * 8
        jt.refresh_output_layer(layer)
        graph.replay()
        assert_fresh(drawn, hidden, linear.weight, linear.bias)
