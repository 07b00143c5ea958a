"""A trainer scores every token of a rollout, however its kept sets were stored, in JAX and in PyTorch."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax

import jsampler
from jsampler import KeptIds
from tests.api.test_both_front_ends import FrontEnd
from tests.cases import thorough
from tests.dense import Dense

B, H, V = 6, 8, 100
RNG = np.random.default_rng(0)
HIDDEN, WEIGHT, BIAS = (RNG.normal(size=shape).astype(np.float32) for shape in ((B, H), (V, H), V))
X = HIDDEN @ WEIGHT.T + BIAS
RANKED = np.argsort(-X).astype(np.int32)
COUNT = np.int32([2, 4, 5, 30, V, 2**31 - 1])
STALE = KeptIds(RANKED[:, [0, 50, 2, 3]], COUNT)  # The policy has moved since the rollout.
TOKENS = RANKED[:, 50]
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.fixture(params=["jax", "torch", pytest.param("cuda", marks=pytest.mark.kernels)])
def api(request):
    api = FrontEnd("jax" if request.param == "jax" else "torch")
    if request.param == "cuda":
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("PyTorch sees no GPU")
        api.put = functools.partial(api.put, device="cuda")
    return api


def on_host(x):
    return x.numpy(force=True) if hasattr(x, "detach") else np.asarray(x)


def gradients(api, function, *arrays):
    """The values of `function`, and the gradients of their sum."""
    if not api.is_torch:
        values, pullback = jax.vjp(jax.jit(function), *arrays)
        return [np.asarray(x) for x in (values, *pullback(np.ones_like(values)))]
    tensors = [api.put(x).requires_grad_() for x in arrays]
    (values := function(*tensors)).sum().backward()
    return [on_host(x) for x in (values, *(x.grad for x in tensors))]


def replayed_sets(logits):
    flags = np.argsort(np.argsort(-logits)) < np.where(COUNT > 4, COUNT, 0)[:, None]
    flags[0, STALE.ids[0, :2]] = flags[1, STALE.ids[1]] = flags[np.arange(B), TOKENS] = True
    return flags


def test_an_overflowed_set_is_the_top_tokens_and_the_scored_one(api):
    dense = Dense(np.where(replayed_sets(X), X / 0.7, -np.inf), np.full(B, 0.7), TOKENS[:, None])
    params = api.SamplingParams(0.7, top_p=0.9)
    values, gradient = gradients(api, lambda x: api.token_logprobs(x, TOKENS, params, kept=STALE), X)
    close(values, dense.logprobs[:, 0])
    close(gradient, dense.gradient(np.ones((B, 1)), np.zeros(B)))


@pytest.mark.thorough
def test_the_top_tokens_are_those_after_the_bias_and_the_mask(api):
    bias, mask = 3 * np.cos(np.arange(V, dtype=np.float32)), np.arange(V) % 3 != 0
    mask[TOKENS] = True
    z = np.where(mask, X + bias, -np.inf)
    expected = log_softmax(np.where(replayed_sets(z), z, -np.inf), 1)[np.arange(B), TOKENS]
    close(on_host(api.token_logprobs(X, TOKENS, kept=STALE, bias=bias, mask=mask)), expected)


@pytest.mark.filterwarnings("ignore:.*token_logprobs has no kernel for soft_cap")
@pytest.mark.parametrize("cap", thorough(None, 5.0))
def test_hidden_states_give_what_their_logits_do(api, monkeypatch, cap):
    """With the gradients of the layer's bias, and of a temperature where PyTorch has one."""
    monkeypatch.setattr(jsampler.logprobs.op, "MOST_LOGITS", 3 * V)
    tokens = np.stack([TOKENS, RANKED[:, 0]], 1)

    def score(from_logits, hidden, weight, bias, temperature):
        params = api.SamplingParams(temperature.detach() if cap and api.is_torch else temperature, soft_cap=cap)
        options = dict(params=params, kept=STALE, return_entropy=True)
        if from_logits:
            values, entropy = api.token_logprobs(
                (hidden[:, None] * weight[None]).sum(-1) + bias[None], tokens, **options
            )
        else:
            values, entropy = api.kept_logprobs(hidden, weight, tokens, bias=bias, **options)
        return values + (0.5 * entropy + 0 * temperature)[:, None]

    arrays = HIDDEN, WEIGHT, BIAS, np.float32([0.7, 1, 0.5, 1.3, 0.9, 0])
    ours, expected = (gradients(api, functools.partial(score, dense), *arrays) for dense in (False, True))
    for actual, wanted in zip(ours, expected, strict=True):
        close(actual, wanted, rtol=1e-3)


@pytest.mark.thorough
def test_lists_of_ids_as_an_engine_returns_them(api):
    """The second sequence is a token shorter, and None is a token that was drawn with no filter."""
    lists, tokens = [[[7, 3], None], [np.array([5])]], np.int32([[3, 9], [5, -1]])
    hidden, weight = np.zeros((2, 2, H), np.float32), np.ones((V, H), np.float32)
    expected = np.log([[1 / 2, 1 / V], [1, 1]])
    close(on_host(api.token_logprobs(hidden @ weight.T, tokens, kept=lists)), expected)
    close(on_host(api.kept_logprobs(hidden, weight, tokens, lists)), expected)


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([np.int32([1, 2, 3, 4])] * B, "could be ids, or the words of a bitmask"),
        ([[1, 2]] * (B - 1), f"kept must be a list of {B} entries"),
        ([1] * B, r"kept\[0\] must be a list of ids or None"),
        ([[0.5]] * B, r"kept\[0\] must be integers"),
    ],
)
def test_a_list_that_is_no_list_of_sets_is_named(api, kept, message):
    with pytest.raises((TypeError, ValueError), match=message):
        api.token_logprobs(X, TOKENS, kept=kept)


def test_a_bitmask_that_was_stored_as_lists_is_still_one():
    bits = np.asarray(jsampler.pack_mask(replayed_sets(X)))
    for stored in (list(bits), replayed_sets(X).tolist()):
        close(jsampler.token_logprobs(X, TOKENS, kept=stored), jsampler.token_logprobs(X, TOKENS, kept=bits))


def test_padding_is_safe_under_a_product_with_the_mask(api):
    tokens = np.where(np.arange(B) % 2, TOKENS, np.int32([-1, 0, -100, 0, -1, 0]))
    mask = api.put((tokens >= 0).astype(np.float32))
    values, gradient = gradients(api, lambda x: api.token_logprobs(x, tokens) * mask, X)
    close(values, np.where(tokens >= 0, log_softmax(X, 1)[np.arange(B), TOKENS], 0))
    assert not gradient[::2].any() and gradient[1::2].all()
    several = on_host(api.kept_logprobs(HIDDEN, WEIGHT, np.stack([tokens, np.full_like(tokens, -1)], 1), STALE))
    assert not several[::2].any() and (several[1::2, 1] == -np.inf).all()


def test_a_bad_bias_is_named(api):
    with pytest.raises(ValueError, match=rf"bias must have shape \({V},\)"):
        api.kept_logprobs(HIDDEN, WEIGHT, TOKENS, STALE, bias=BIAS[:-1])


@pytest.mark.thorough
def test_a_gradient_that_would_be_too_large_is_refused():
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((2,), ("v",), (jax.sharding.AxisType.Auto,), devices=devices)
    gradient = jax.grad(lambda x: jsampler.token_logprobs(x, TOKENS, vocab_axis_name="v").sum())
    split = functools.partial(jax.shard_map, gradient, mesh=mesh, in_specs=P(None, "v"), out_specs=P(None, "v"))
    logits, halves = jax.device_put(X, jax.NamedSharding(mesh, P(None, "v"))), np.stack(np.split(X, 2, 1))
    close(jax.jit(split())(logits), (np.arange(V) == TOKENS[:, None]) - np.exp(log_softmax(X, 1)))
    for untracked in (
        lambda: jax.jit(split(check_vma=False))(logits),
        lambda: jax.pmap(gradient, "v", devices=devices)(halves),
        lambda: jax.vmap(gradient, axis_name="v")(halves),
    ):
        with pytest.raises(NotImplementedError, match="check_vma=True"):
            untracked()
