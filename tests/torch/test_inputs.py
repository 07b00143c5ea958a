"""Wrapper tensors, integer types, containers and `torch.func` in `jsampler.torch`."""

import numpy as np
import pytest

import jsampler

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

VOCAB = 40
X, IDS = torch.randn(2, VOCAB, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 5])
INTEGERS = [getattr(torch, f"{sign}int{size}") for sign in ("", "u") for size in (8, 16, 32, 64)]


class Hollow(torch.Tensor):
    """A wrapper subclass that stays one through every operation."""

    @staticmethod
    def __new__(cls, x):
        return torch.Tensor._make_wrapper_subclass(cls, x.shape, dtype=x.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Hollow(args[0])


def calls(wrap):
    """For each argument, a call that gives it wrapped."""
    history = jt.History.from_tokens(IDS[:, None], None, VOCAB)
    return {
        "logits": lambda: jt.sample(IDS, wrap(X), position=IDS).tokens,
        "seed": lambda: jt.sample(wrap(IDS), X, position=IDS).tokens,
        "position": lambda: jt.sample(IDS, X, position=wrap(IDS)).tokens,
        "tokens": lambda: jt.token_logprobs(X, wrap(IDS)),
        "mask": lambda: jt.pack_mask(wrap(X > 0)),
        "ids": lambda: jt.allowed_ids_mask([wrap(IDS), [1]], VOCAB),
        "top_k": lambda: torch.as_tensor(jt.SamplingParams(top_k=[wrap(IDS)]).top_k),
        "prompt_tokens": lambda: jt.History.from_tokens(wrap(IDS), None, VOCAB).seen,
        "rows": lambda: history.reset(wrap(IDS - 3), [[7], [8]]).seen,
    }


def assert_taken(wrap):
    for (name, call), plain in zip(calls(wrap).items(), calls(lambda x: x).values(), strict=True):
        assert type(result := call()) is torch.Tensor and torch.equal(result, plain()), name
    gradients = []
    for given in (wrap, lambda x: x):
        logits = X.clone().requires_grad_()
        gradients += torch.autograd.grad(jt.token_logprobs(given(logits), IDS).sum(), logits)
    assert torch.equal(*gradients)


def assert_refused(wrap, message, but=None):
    for name, call in calls(wrap).items():
        if name == but:
            assert torch.equal(call(), calls(lambda x: x)[name]())
            continue
        with pytest.raises(TypeError, match=f"^{name} {message}"):
            call()


def test_a_subclass_with_storage_is_taken():
    assert_taken(lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})))


def test_a_tensor_without_storage_is_named():
    assert_refused(Hollow, "must be a dense tensor")
    assert_refused(torch.Tensor.to_sparse, "must be a dense tensor")
    freed = X.clone()
    jt.sample(IDS, freed, position=IDS)
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=r"^logits must be a dense tensor"):
        jt.sample(IDS, freed, position=IDS)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_distributed_tensors():
    from torch import distributed
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        assert_taken(lambda x: DTensor.from_local(x, mesh, [Replicate()]))
        assert_taken(lambda x: all_reduce(x, "sum", mesh))
        assert_refused(lambda x: DTensor.from_local(x, mesh, [Shard(0)]), "is a DTensor", but="logits")
        assert_refused(lambda x: DTensor.from_local(x, mesh, [Partial()]), "is a DTensor")
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_integer_type_resets_the_same_rows(dtype):
    history = jt.History.from_tokens([[1], [2]], torch.tensor([[3], [4]], dtype=dtype), 32)
    history.reset_(torch.tensor([1, 7], dtype=dtype), torch.tensor([[5], [6]], dtype=dtype))
    assert history.seen.tolist() == [[0b1010], [0b100000]] and history.counts.sum(1).tolist() == [1, 0]


def test_lists_of_scalar_tensors():
    assert jt.allowed_ids_mask([[torch.tensor(1), torch.tensor(2)], list(IDS)], VOCAB).tolist() == [[6, 0], [40, 0]]
    assert jt.History.from_tokens([[1], [2]], None, 32).append_(list(IDS)).seen.tolist() == [[0b1010], [0b100100]]
    assert jt.SamplingParams(list(torch.tensor([0.5, 2], dtype=torch.bfloat16))).temperature.tolist() == [0.5, 2]


def test_a_helper_reads_a_lazily_negated_tensor():
    assert torch.equal(jt.unflatten_drafts(torch._neg_view(X), [], [0, 0], 0).target_logits[:, 0], -X)


def test_bias_as_requests_send_it():
    expected = torch.zeros(2, VOCAB)
    expected[0, IDS] = torch.tensor([2.0, -1.0])
    for bias in ([{3: 2.0, "5": -1}, None], ([[3, 5], []], [[2, -1], []]), ([IDS, []], [list(expected[0, IDS]), []])):
        assert torch.equal(jt.process_logits(torch.zeros(2, VOCAB), bias=bias), expected)


def test_high_positions_draw_what_they_draw_in_jax():
    high = 2**32 - 1
    noise = jsampler.exponential_noise(jsampler.seed_keys(IDS.numpy()), X.shape, position=[high] * 2)
    for position in (high, [high] * 2, torch.tensor([high] * 2), torch.tensor([high] * 2, dtype=torch.uint64)):
        result = jt.sample(IDS, X, position=position)
        assert result.tokens.tolist() == np.argmax(X.numpy() - np.log(noise), 1).tolist() and not result.status.any()


def test_a_tensor_position_out_of_range_is_flagged():
    for position in (torch.tensor([-1, 5]), torch.tensor([2**32 + 5, 5]), torch.tensor([2**63, 5], dtype=torch.uint64)):
        assert jt.sample(IDS, X, position=position).status.tolist() == [jt.Status.BAD_PARAMS, 0]


def test_a_nan_reaches_the_trainer():
    logits = X.clone()
    logits[0, 1] = torch.nan
    values = jt.token_logprobs(logits.requires_grad_(), IDS)
    (gradient,) = torch.autograd.grad(values.sum(), logits)
    assert values[0].isnan() and gradient[0].isnan().all()
    torch.testing.assert_close(gradient[1], torch.eye(VOCAB)[5] - X[1].softmax(0))


def test_torch_func_differentiates_token_logprobs():
    def ours(x):
        return jt.token_logprobs(x, IDS)

    def theirs(x):
        return x.log_softmax(1).gather(1, IDS[:, None])[:, 0]

    def per_sample_gradients(f):
        return lambda x: torch.func.vmap(torch.func.grad(lambda y: f(y).sum()))(torch.stack([x, 2 * x]))

    for transform in (torch.func.jacrev, lambda f: torch.func.grad(lambda x: f(x).sum()), per_sample_gradients):
        torch.testing.assert_close(transform(ours)(X), transform(theirs)(X))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.jacrev(torch.func.jacrev(ours))(X)


def test_torch_func_maps_samplers_and_helpers():
    def step(seeds, logits):
        result = jt.sample(seeds, logits, position=IDS)
        return result.tokens, jt.pack_mask(logits > 0), jt.History.from_tokens(result.tokens, None, VOCAB).seen

    seeds, logits = torch.arange(6).view(3, 2), torch.stack([X, -X, X], 1)
    expected = [torch.stack(parts) for parts in zip(*map(step, seeds, logits.unbind(1)), strict=True)]
    torch.testing.assert_close([*torch.func.vmap(step, (0, 1))(seeds, logits)], expected)


@pytest.mark.thorough
def test_torch_compile_takes_the_same_inputs():
    params = jt.SamplingParams(top_k=np.array([1, 5]))

    def step(seeds, logits):
        drawn = jt.sample(seeds, logits, params, position=2**32 - 1, bias=[{3: 20.0}, {}]).tokens
        return drawn, torch.func.vmap(lambda seed, x: jt.sample(seed, x, position=0).tokens)(seeds[None], logits[None])

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(IDS, X), step(IDS, X))
