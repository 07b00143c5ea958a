"""The trainer's functions from PyTorch, on every route."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from tests.cases import assert_same, mixed_batch, thorough
from tests.dense import assert_as_dense, rollout

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

from tests.torch.test_routes import host, tensor  # noqa: E402


def scores_and_gradients(function, *tensors):
    """Also returns the cotangents."""
    tensors, rng = [x.detach().requires_grad_() for x in tensors], np.random.default_rng(0)
    scores = function(*tensors)
    weights = tuple(rng.normal(size=x.shape).astype(np.float32) for x in scores)
    gradients = torch.autograd.grad(scores, tensors, tensor(weights, tensors[0].device))
    return [x.double().numpy(force=True) for x in (*scores, *gradients)], weights


def kept_of(case, device):
    return jt.KeptIds(*tensor(tuple(case.kept), device))


@pytest.mark.parametrize(
    ("width", "dtype", "extras", "mode", "kept"),
    [
        (9001, jnp.bfloat16, ("bits",), "processed_logprobs", None),
        (520, jnp.float32, ("dense",), "processed_logprobs", "bits"),
        *thorough(
            (20_000, jnp.float16, ("bool", "dense"), "scaled_logprobs", None),
            (3002, jnp.float16, (), "processed_logprobs", "flags"),
            (3072, jnp.bfloat16, ("bits", "sparse"), "raw_logprobs", "bits"),
            (5, jnp.float32, (), "processed_logprobs", None),
        ),
    ],
)
def test_values_entropy_and_gradient_are_those_of_jax(device, request, width, dtype, extras, mode, kept):
    batch = mixed_batch(width, 24, width, dtype=dtype, vocab_size=width - 2, extras=extras)
    batch.logits[0, :2], batch.logits[1], batch.logits[2, 1] = np.inf, -np.inf, np.nan
    params, rng = batch.params.replace(top_k=0, top_p=1.0, min_p=0.0), np.random.default_rng(0)
    best = np.nan_to_num(batch.logits[:, :-2].astype("f4")).argmax(-1)
    tokens = np.stack([best, best, *np.tile([[0], [1], [-1], [width - 3], [width - 1]], 24)], 1)
    flags = (rng.random(batch.logits.shape) < 0.5) | (np.arange(width) < 2)
    options = dict(logprobs_mode=mode, return_entropy=True, truncate=False, **batch.options)
    options["kept"] = {None: None, "flags": flags, "bits": jsampler.pack_mask(flags)}[kept]

    moved = {name: tensor(x, device) for name, x in options.items()}
    score = functools.partial(jt.token_logprobs, tokens=tensor(tokens, device), params=tensor(params, device), **moved)
    ours, weights = scores_and_gradients(score, tensor(batch.logits, device))
    assert jt.last_route().implementation == ("xla" if request.node.callspec.params["device"] == "cpu" else "pallas")
    scores, pullback = jax.vjp(lambda x: jsampler.token_logprobs(x, tokens, params, **options), batch.logits)
    assert_same([x.astype("f4") for x in ours[:2]], list(scores))
    tolerance = max(2 * float(jnp.finfo(dtype).eps), 1e-4)
    np.testing.assert_allclose(ours[2], pullback(weights)[0].astype("f4"), rtol=tolerance, atol=1e-4)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :-1], *thorough(lambda x: x.transpose(0, 1), lambda x: x[::2, 1:, :61])]
)
def test_a_slice_is_read_in_place(device, request, monkeypatch, view):
    logits = view(torch.randn(3, 4, 100, device=device).bfloat16())
    score = functools.partial(jt.token_logprobs, tokens=logits.argmin(-1), return_entropy=True)
    expected, _ = scores_and_gradients(score, logits.contiguous())
    if "direct" in request.node.callspec.params["device"]:
        original = jt._runtime.direct.as_operand
        monkeypatch.setattr(
            jt._runtime.direct,
            "as_operand",
            lambda x, *rest: original(x, *rest) if x.dtype != logits.dtype else pytest.fail(),
        )
    np.testing.assert_array_equal(
        *(np.concatenate(x, None) for x in (scores_and_gradients(score, logits)[0], expected))
    )


def test_a_sampler_takes_a_slice_too(device):
    logits = torch.randn(3, 4, 100, device=device)[:, 1:]
    assert torch.equal(jt.sample(0, logits, position=0).tokens, jt.sample(0, logits.contiguous(), position=0).tokens)


def test_kept_ids_are_those_of_jax(device):
    case = rollout()
    kept = jt.sample(1, tensor(case.logits, device), tensor(case.params, device), max_kept=12, position=0).kept
    assert isinstance(kept, jt.KeptIds) and kept.ids.dtype == torch.int64
    assert_same(host(kept), case.kept)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), *thorough((jnp.bfloat16, 2**-8))])
@pytest.mark.parametrize("dense", [False, True])
def test_ids_replay_as_the_dense_product_does(device, monkeypatch, dense, dtype, tolerance):
    case = rollout(dtype)
    monkeypatch.setattr(jt._kept_product, "_MOST_GATHERED", 3 * 12 * 8)
    monkeypatch.setattr(jsampler.logprobs.op, "MOST_LOGITS", 3 * len(case.weight))
    options = dict(kept=kept_of(case, device), params=tensor(case.params, device), return_entropy=True)

    def score(hidden, weight):
        if dense:
            return jt.token_logprobs(hidden.float() @ weight.float().T, tensor(case.tokens, device), **options)
        return jt.kept_logprobs(hidden, weight, tensor(case.tokens, device), **options)

    ours, weights = scores_and_gradients(score, *tensor((case.hidden, case.weight), device))
    assert_as_dense(ours, case.expected(*weights), tolerance, 5e-5)


def test_a_popular_token_loses_none_of_its_gradient(device):
    hidden = torch.ones(601, 2, dtype=torch.bfloat16, device=device)
    hidden[600] = torch.nan  # Its set is empty, so it is never read.
    weight = torch.zeros(3, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    kept = jt.KeptIds(np.tile([0, 1], (601, 1)), [2] * 600 + [0])
    jt.kept_logprobs(hidden, weight, [0] * 600 + [-1], kept).sum().backward()
    assert weight.grad.tolist() == [[300] * 2, [-300] * 2, [0] * 2]


@pytest.mark.parametrize("ids", [[31, 2, 0, 0], [2, 31, 31, 2**40]])
def test_ids_as_they_are_stored(ids):
    kept, tokens = (torch.tensor([ids]), torch.tensor([2 if 0 in ids else 4])), torch.tensor([[31, 2, 0]])
    expected = torch.tensor([[0.5, 0.5, 0]]).log()
    torch.testing.assert_close(jt.token_logprobs(torch.zeros(1, 40), tokens, kept=kept), expected)
    torch.testing.assert_close(jt.kept_logprobs(torch.zeros(1, 3), torch.ones(40, 3), tokens, kept), expected)


def test_an_empty_batch():
    kept = jt.KeptIds(torch.zeros(0, 4, dtype=torch.int64), torch.zeros(0, dtype=torch.int64))
    weight = torch.ones(5, 3, requires_grad=True)
    jt.kept_logprobs(torch.zeros(0, 3), weight, kept.count, kept).sum().backward()
    assert not weight.grad.any()


@pytest.mark.thorough
def test_torch_compile_and_autocast_change_nothing(device):
    case = rollout()
    tokens, arrays = tensor(case.tokens, device), tensor((case.hidden, case.weight), device)
    options = dict(kept=kept_of(case, device), params=tensor(case.params, device), return_entropy=True)

    def from_hidden(hidden, weight):
        return jt.kept_logprobs(hidden, weight, tokens, **options)

    def from_logits(hidden, weight):
        return jt.token_logprobs((hidden.repeat(1, 2, 1) @ weight.T)[:, :5], tokens, **options)

    compiled = [torch.compile(f, fullgraph=True, backend="aot_eager") for f in (from_hidden, from_logits)]
    for score in (*compiled, torch.autocast(device, torch.bfloat16)(from_hidden)):
        ours, weights = scores_and_gradients(score, *arrays)
        for actual, expected in zip(ours, case.expected(*weights), strict=True):
            np.testing.assert_allclose(actual, expected, atol=5e-5)


@pytest.mark.thorough
def test_torch_func_differentiates_the_entropy():
    logits, tokens = torch.randn(2, 9), torch.tensor([1, 2])
    ours = torch.func.grad(lambda x: jt.token_logprobs(x, tokens, return_entropy=True)[1].sum())(logits)
    torch.testing.assert_close(ours, torch.func.grad(lambda x: torch.special.entr(x.softmax(1)).sum())(logits))


@pytest.mark.parametrize(
    ("what", "options"),
    [("filters without a kept set", dict(params=jt.SamplingParams(top_k=2))), ("a sparse bias", dict(bias={0: 1.0}))],
)
def test_what_has_no_kernel_is_named(what, options):
    with pytest.raises(ValueError, match=f"no kernel for {what}"):
        jt.token_logprobs(
            torch.zeros(2, 9),
            torch.tensor([1, 2]),
            implementation="interpret",
            logprobs_mode="processed_logprobs",
            **options,
        )
