"""The gradient of the logprobs in a temperature or a bias, against PyTorch's own operations in float64."""

import pytest

from tests.cases import thorough

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

X = torch.randn(3, 40, generator=torch.Generator().manual_seed(0)).index_fill(1, torch.tensor([7]), -torch.inf)
TOKENS, TEMPERATURE = torch.tensor([1, 2, 3]), torch.tensor([0.7, 1.0, 1.9])
BIAS = torch.linspace(-1, 1, 40).index_fill(0, torch.tensor([9]), -torch.inf)


def loss(logits, temperature, bias, mode="processed_logprobs", **options):
    tokens, params = TOKENS.to(logits.device), jt.SamplingParams(temperature)
    values, entropy = jt.token_logprobs(
        logits, tokens, params, bias=bias, logprobs_mode=mode, return_entropy=True, truncate=False, **options
    )
    return (values + 0.3 * entropy).sum()


def exact_loss(logits, temperature, bias, mode="processed_logprobs"):
    alive = [i for i in range(40) if i not in (7, 9)]  # The tokens come before both.
    scaled = (logits.double() + bias)[:, alive] / temperature[..., None]
    values = scaled if mode == "processed_logits" else scaled.log_softmax(1)
    return (values[range(3), TOKENS] + 0.3 * torch.special.entr(scaled.softmax(1)).sum(1)).sum().float()


def value_and_gradients(function, *tensors, **options):
    tensors = [x.clone().requires_grad_() for x in tensors]
    value = function(*tensors, **options)
    return [x.cpu() for x in (value, *torch.autograd.grad(value, tensors))]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["processed_logprobs", *thorough("scaled_logprobs")])
def test_a_temperature_and_a_bias_have_their_gradients(device, mode):
    ours = value_and_gradients(loss, *(x.to(device) for x in (X, TEMPERATURE, BIAS)), mode=mode)
    assert_close(ours, value_and_gradients(exact_loss, X, TEMPERATURE, BIAS, mode=mode))


@pytest.mark.thorough
def test_a_sparse_bias_a_list_of_temperatures_and_frozen_logits():
    ids = torch.tensor([2, 5, 5, -1, 9, 40])

    def ours(temperature, values):
        return loss(X, [temperature, 1.0, 2 * temperature], (ids, values), "processed_logits")

    def exact(temperature, values):
        bias = torch.zeros(40).index_add(0, ids[[0, 1, 2, 4]], values[[0, 1, 2, 4]])
        return exact_loss(X, torch.stack([temperature, torch.tensor(1.0), 2 * temperature]), bias, "processed_logits")

    learned = torch.tensor(0.7), torch.tensor([1.0, 2, -1, 5, -torch.inf, 5])
    assert_close(value_and_gradients(ours, *learned), value_and_gradients(exact, *learned))


def test_a_greedy_row_gives_its_temperature_no_gradient():
    temperature = torch.tensor([0.0, 1.0, 1.9])
    gradient = value_and_gradients(loss, X, temperature, BIAS)[2]
    assert gradient[0] == 0
    assert_close(gradient[1:], value_and_gradients(exact_loss, X, TEMPERATURE, BIAS)[2][1:])


@pytest.mark.thorough
def test_torch_compile_and_torch_func():
    expected = value_and_gradients(exact_loss, X, TEMPERATURE, BIAS)
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(value_and_gradients(compiled, X, TEMPERATURE, BIAS), expected)
    assert_close([*torch.func.grad(loss, (1, 2))(X, TEMPERATURE, BIAS)], expected[2:])
    mapped = torch.func.vmap(lambda temperature: loss(X, temperature, BIAS))
    assert_close(torch.func.grad(lambda x: mapped(x).sum())(TEMPERATURE[None])[0], expected[2])
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda temperature: loss(X, temperature, BIAS), (TEMPERATURE,), (TEMPERATURE,))


LEARNED, HISTORY = torch.tensor(1.5, requires_grad=True), jt.History.from_tokens(TOKENS[:, None], None, 40)


@pytest.mark.parametrize(
    ("message", "params", "options"),
    [
        ("soft_cap requires a gradient", dict(soft_cap=LEARNED), {}),
        ("frequency_penalty requires a gradient", dict(frequency_penalty=LEARNED), dict(history=HISTORY)),
        ("temperature requires a gradient.*soft_cap", dict(temperature=LEARNED, soft_cap=30.0), {}),
        ("temperature requires a gradient.*history", dict(temperature=LEARNED), dict(history=HISTORY)),
        ("bias values that require a gradient must be one tensor", {}, dict(bias={3: LEARNED})),
    ],
)
def test_a_gradient_that_cannot_be_given_is_refused(message, params, options):
    with pytest.raises((NotImplementedError, TypeError), match=message):
        jt.token_logprobs(X, TOKENS, jt.SamplingParams(**params), logprobs_mode="scaled_logprobs", **options)
