"""`jsampler.torch` on every device and route that this machine has."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from tests.api.test_redraw import stuck_batch
from tests.cases import assert_same, mixed_batch, with_drafts

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")


def tensor(x, device):
    if isinstance(x, tuple):
        return tuple(tensor(part, device) for part in x)
    if isinstance(x, jsampler.History):
        return jt.History(*(tensor(part, device) for part in (x.counts, x.seen, x.recent, x.num_output)), x.vocab_size)
    if isinstance(x, jsampler.SamplingParams):
        return jt.SamplingParams(**{name: tensor(value, device) for name, value in x.given().items()})
    if not isinstance(x, np.ndarray | jax.Array):
        return x
    if x.dtype == jnp.bfloat16:
        return torch.tensor(np.asarray(x, np.float32), device=device).bfloat16()
    return torch.tensor(np.asarray(x), device=device)


def host(result):
    return jax.tree.map(lambda x: x.numpy(force=True), result)


def both(name, device, seeds, *args, **kwargs):
    """Checks that a function gives in PyTorch what it gives in XLA."""
    kwargs.setdefault("position", 0)
    result = getattr(jt, name)(
        tensor(seeds, device), *tensor(args, device), **{key: tensor(x, device) for key, x in kwargs.items()}
    )
    assert_same(host(result), getattr(jsampler, name)(jsampler.seed_keys(seeds), *args, **kwargs, implementation="xla"))
    tokens = getattr(result, "tokens", result)
    assert (tokens.dtype, tokens.device.type) == (torch.int64, device)


def test_sample_and_draft_with_every_option(device):
    batch = mixed_batch(1, 6, 3000, vocab_size=2990, dtype=jnp.bfloat16, extras=("history", "sparse", "bits"))
    shared = dict(position=batch.positions.astype(np.int64), **batch.options)
    both(
        "sample",
        device,
        batch.seeds,
        batch.logits,
        batch.params,
        num_logprobs=3,
        return_kept=True,
        logprobs_mode="raw_logprobs",
        **shared,
    )
    both("draft", device, 2**64 - 5, batch.logits, batch.params, step=2, **shared)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["token", "block"])
def test_rejection_sample(device, method):
    batch = mixed_batch(2, 5, 301, slots=(4,), extras=("history", "dense", "bool"), window=6)
    drafts, probs, counts = with_drafts(batch, 2)
    both(
        "rejection_sample", device, batch.seeds, batch.logits, drafts.astype(np.int64), probs, batch.params,
        num_drafts=counts, position=2**32 - 2, method=method, **batch.options,
    )  # fmt: skip


def test_probability_samplers_and_other_batch_shapes(device):
    p, q = np.random.default_rng(0).dirichlet(np.ones(99), (2, 2, 3)).astype(np.float32)
    both("random_sample", device, -7, p, position=np.arange(3))
    both("random_sample", device, 2**40, p[0, 0])
    both("random_sample", device, 1, p[:0])
    both("sample_recovered", device, np.arange(6).reshape(2, 3) << 33, p, p.argmax(-1), q, step=1)


def test_topk_gumbel_sample_replaces_the_pytorch_chain(device):
    torch.manual_seed(0)
    logits, noise = torch.randn(8, 2048, device=device), torch.rand(8, 2048, device=device)
    values, ids = logits.topk(50)
    expected = ids.gather(1, (values / 0.9 - (-noise.gather(1, ids).log()).log()).argmax(1, keepdim=True))
    assert torch.equal(jt.topk_gumbel_sample(logits, noise, topk=50, inv_temperature=1 / 0.9), expected)


def test_float64_needs_no_jax_setting_and_is_not_narrowed(device):
    noise = torch.tensor([[0.5, 0.5 + 1e-12]], dtype=torch.float64, device=device)
    assert jt.topk_gumbel_sample(torch.zeros(1, 2, device=device), noise).item() == 1
    assert jt.topk_gumbel_sample(torch.zeros(1, 2, device=device), noise.float()).item() == 0
    q = jt.exponential_noise(5, (4, 500), position=3, dtype=torch.float64, device=device)
    tokens = jt.sample(5, torch.zeros(4, 500, device=device), position=3, noise_dtype=torch.float64).tokens
    assert q.dtype == torch.float64 and torch.equal(tokens, q.argmin(1))
    assert not jax.config.jax_enable_x64


def test_views_that_engines_pass(device):
    torch.manual_seed(0)
    params, big = jsampler.SamplingParams(0.8, 40, 0.9), torch.randn(4, 3, 1024, device=device)
    views = {
        "padded": big[:, 0, :1001].contiguous(), "sliced": big[:, 0, :1001], "last position": big[:, -1, 7:1008],
        "unaligned": big.flatten()[1 : 1 + 4 * 1001].view(4, 1001), "expanded": big[0, 0, :1001].expand(4, -1),
        "transposed": big.flatten()[:4004].view(1001, 4).T, "grad": big[:, 1, :1001].clone().requires_grad_(),
        "lazily negated": torch._neg_view(big[:, 0, :1001].contiguous()),
    }  # fmt: skip
    for name, view in views.items():
        expected = jsampler.sample(jsampler.seed_keys(3), host(view), params, implementation="xla").tokens.tolist()
        assert jt.sample(3, view, params, position=0).tokens.tolist() == expected, name
        with torch.inference_mode():
            assert jt.sample(3, view.clone(), params, position=0).tokens.tolist() == expected, name


@pytest.mark.thorough
def test_a_changing_batch_size_compiles_few_programs(device):
    from jsampler.torch._runtime import direct, through_jax

    logits = torch.randn(32, 50, device=device)
    expected = jsampler.sample(jsampler.seed_keys(9), host(logits), implementation="xla").tokens.tolist()
    jt.warm_up(lambda batch: jt.sample(0, logits[:batch], position=0), 32)
    compiled = len(direct._compiled), through_jax._program.cache_info().currsize
    for batch in range(1, 33):
        assert jt.sample(9, logits[:batch], position=0).tokens.tolist() == expected[:batch]
    assert (len(direct._compiled), through_jax._program.cache_info().currsize) == compiled


def test_the_route_is_reported(device, request):
    jt.sample(0, torch.zeros(2, 50, device=device), position=0)
    case = request.node.callspec.params["device"]
    assert jt.last_route()[:2] == ("direct" if "direct" in case else "dlpack", "xla" if case == "cpu" else "pallas")


@pytest.mark.parametrize("window", [None, 5])
def test_history_matches_the_jax_one(device, window):
    rng = np.random.default_rng(0)
    prompt, output, fresh = (rng.integers(-3, 70, (4, n)) for n in (6, 3, 2))
    ours = jt.History.from_tokens(tensor(prompt, device), tensor(output, device), 64, window=window)
    theirs = jsampler.History.from_tokens(prompt, output, 64, window=window)
    steps = [
        ("append", np.array([31, 63, -1, 0])), ("append", rng.integers(-1, 4, (4, 7))),
        ("reset", np.array([True, False, False, True]), fresh), ("reset", np.array([2, -1]), fresh[:2]),
    ]  # fmt: skip
    for method, *args in steps:
        before, snapshot = ours, ours.counts.clone()
        ours, theirs = getattr(ours, method)(*tensor(tuple(args), device)), getattr(theirs, method)(*args)
        assert_same(host(ours.operands()), theirs.operands())
        assert torch.equal(before.counts, snapshot)


def test_a_history_takes_unequal_prompts(device):
    prompts = [torch.tensor(prompt, device=device) for prompt in ([1, 2], [3])]
    history = jt.History.from_tokens(prompts, [[], [4, 2**40]], 32).reset_([True, False], [[5], []])
    assert history.seen.tolist() == [[0b100000], [0b11000]] and history.seen.device.type == device


def test_helpers(device):
    ids = np.array([[1, 40], [2, -1]])
    mask = jt.allowed_ids_mask(tensor(ids, device), 50)
    assert mask.device.type == device
    assert_same(host(mask), jsampler.allowed_ids_mask(ids, 50))
    assert jt.unpack_mask(mask, 50).nonzero().tolist() == [[0, 1], [0, 40], [1, 2]]
    processed = jt.process_logits(torch.ones(2, 50, device=device), jt.SamplingParams(0.5), mask=mask)
    assert processed[processed > -torch.inf].tolist() == [2, 2, 2]


def test_token_logprobs_is_differentiable(device):
    torch.manual_seed(0)
    logits, params = torch.randn(3, 40, device=device, requires_grad=True), jt.SamplingParams(0.7, 5)
    drawn = jt.sample(0, logits, params, return_kept=True, position=0)
    ours = jt.token_logprobs(logits, drawn.tokens, params, kept=drawn.kept)
    theirs = (logits / 0.7).masked_fill(~jt.unpack_mask(drawn.kept, 40), -torch.inf).log_softmax(1)
    theirs = theirs.gather(1, drawn.tokens[:, None])[:, 0]
    weights = torch.tensor([1.0, -2.0, 3.0], device=device)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x @ weights, logits)[0] for x in (ours, theirs)))
    assert jt.token_logprobs(logits, drawn.tokens[:, None][:, :0], implementation="xla").shape == (3, 0)


@pytest.mark.thorough
def test_torch_compile(device):
    outer = jsampler.SamplingParams(top_k=3)

    def step(seeds, logits, noise, position, history):
        params = jt.SamplingParams(0.8, 10, 0.9, repetition_penalty=1.2)
        result = jt.sample(seeds, logits * 2, params, position=position, history=history, num_logprobs=2)
        drafted = jt.draft(7, logits, outer, position=0, step=0)
        verified = jt.rejection_sample(7, torch.stack([logits, logits], 1), drafted.tokens[:, None], position=0)
        return result, jt.topk_gumbel_sample(logits, noise, 5), verified.tokens, history.append(result.tokens).counts

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for batch, position in ((4, 0), (4, 1), (5, 2)):
        seeds = torch.arange(batch, device=device)
        history = jt.History.from_tokens(seeds[:, None], None, 64)
        args = seeds, torch.randn(batch, 64, device=device), torch.rand(batch, 64, device=device), position, history
        assert_same(host(compiled(*args)), host(step(*args)))


LOGITS = torch.zeros(2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jt.sample(0, LOGITS.long(), position=0), TypeError, "logits must be float32.*int64"),
        (lambda: jt.sample(0, LOGITS.numpy(), position=0), TypeError, "logits must be a tensor"),
        (lambda: jt.sample(0.5, LOGITS, position=0), TypeError, "seed.*0.5"),
        (lambda: jt.sample(2**64, LOGITS, position=0), ValueError, "seed must fit 64 bits"),
        (lambda: jt.sample(torch.arange(3), LOGITS, position=0), ValueError, r"seed.*\(2,\).*\(3,\)"),
        (lambda: jt.sample(torch.arange(2).int(), LOGITS, position=0), TypeError, "seed.*int32"),
        (
            lambda: jt.sample(0, LOGITS, mask=torch.ones(2, 8, dtype=bool, device="meta"), position=0),
            ValueError,
            "mask is on meta",
        ),
        (lambda: jt.sample(0, LOGITS, position=-1), ValueError, "position.*-1"),
        (lambda: jt.sample(0, LOGITS, jt.SamplingParams(top_p=1.5), position=0), ValueError, "top_p.*1.5"),
        (lambda: jt.sample(0, LOGITS, jt.SamplingParams(top_k=torch.ones(2)), position=0), TypeError, "top_k.*float32"),
        (
            lambda: jt.sample(0, LOGITS, jt.SamplingParams(torch.ones(2).bool()), position=0),
            TypeError,
            "temperature.*bool",
        ),
        (
            lambda: jt.sample(0, LOGITS, jt.SamplingParams(presence_penalty=1), position=0),
            ValueError,
            "needs a history",
        ),
        (lambda: jt.sample(0, LOGITS, num_logprobs=[1], position=0), TypeError, "num_logprobs"),
        (lambda: jt.sample(0, LOGITS, implementation="pallas", position=0), ValueError, "NVIDIA GPU"),
        (lambda: jt.topk_gumbel_sample(LOGITS, LOGITS[:1]), ValueError, r"noise must have shape \(2, 8\)"),
        (lambda: jt.topk_gumbel_sample(LOGITS, LOGITS, 0), ValueError, "topk.*0"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_missing_pytorch_is_named():
    code = "import sys; sys.modules['torch'] = None; import jsampler.torch"
    assert "needs PyTorch" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.thorough
def test_python_does_not_exit_while_jax_holds_a_tensor():
    """A thread of JAX's that freed it during the exit would abort the process. So large a one takes a while to free.

    Exit hooks run last to first.
    """
    code = """
import atexit, weakref, torch
atexit.register(lambda: print(lent() is None))
import jax
from jsampler.torch._runtime import dlpack
tensor = torch.ones(50_000_000)
sort = jax.jit(lambda x: x[:500_000].sort()).lower(jax.ShapeDtypeStruct(tensor.shape, "f4")).compile()
with dlpack.on(torch.device("cpu")):
    array = dlpack.to_jax(tensor)
lent = weakref.ref(tensor)
sort(array)
del array, tensor
"""
    env = {**os.environ, "JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "True\n"


def test_the_optional_parameters(device):
    batch = mixed_batch(1, 9, 300, extras=("top_n_sigma", "soft_cap", "compound_penalty", "history"))
    both("sample", device, batch.seeds, batch.logits, batch.params, **batch.options)
    both("sample", device, batch.seeds, batch.logits, jsampler.SamplingParams(soft_cap=20.0, top_n_sigma=0.5))


def test_an_optional_number_is_never_left_out_of_a_repeated_call(device):
    logits = torch.tensor([[0.0, 40.0]], device=device)
    for given, gap in (({}, 40), ({"soft_cap": 2.0}, 2), ({"compound_penalty": 1.0}, 40)):
        values = jt.sample(0, logits, jt.SamplingParams(**given), num_logprobs=2, position=0).logprobs.values
        assert float(values[0, 1] - values[0, 2]) == pytest.approx(gap)


@pytest.mark.thorough
def test_the_redraw(device):
    batch, _, recent, repeats = stuck_batch()
    arguments, options = (batch.logits, recent, batch.params), dict(repeats=repeats, **batch.options)
    both("sample_with_redraw", device, batch.seeds, *arguments, position=batch.positions, **options)
    ours = jt.redraw_logits(*tensor(arguments, device), **{name: tensor(x, device) for name, x in options.items()})
    np.testing.assert_allclose(host(ours.exp()), np.exp(jsampler.redraw_logits(*arguments, **options)), atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "interpret"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_list_of_logprobs_for_drafts(device, implementation, dtype):
    batch = mixed_batch(1, 5, 1500, slots=(3,), dtype=dtype)
    arguments = batch.logits, *with_drafts(batch, 1)[:2], batch.params
    ours = jt.rejection_sample(
        *tensor((batch.seeds, *arguments), device), num_logprobs=1200, implementation=implementation, position=0
    )
    assert_same(host(ours), jsampler.rejection_sample(batch.keys, *arguments, num_logprobs=1200, implementation="xla"))


def test_a_first_call_in_inference_mode_spoils_no_later_one(device):
    logits, seeds = torch.randn(3, 41, device=device), torch.arange(3, device=device)
    with torch.inference_mode():
        first = jt.sample(seeds, logits, position=1).tokens
    assert torch.equal(jt.sample(seeds, logits, position=1).tokens, first)
