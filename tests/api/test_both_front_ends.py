"""Bad and odd inputs, for JAX and PyTorch alike. Each gives the right result, a flag, or an error that says why."""

import importlib

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jsampler
from jsampler import Status
from tests.cases import chi_square, thorough

B, V = 3, 40
X = np.random.default_rng(0).normal(size=(B, V)).astype(np.float32)
IDS = X.argmax(1).astype(np.int32)
CUBE = np.stack([X] * B, 1)  # [B, T, V], with B = T.
BY_ROW = np.float32([1, 2, 4])
PROCESSED = {"logprobs_mode": "processed_logprobs"}


class FrontEnd:
    """The functions of one front end. They put NumPy arrays on the device, and the samplers take no key."""

    SEEDED = ("sample", "draft", "random_sample", "sample_recovered", "rejection_sample", "verify_tree")

    def __init__(self, name):
        self.is_torch = name == "torch"
        self.put = pytest.importorskip("torch").tensor if self.is_torch else jax.device_put
        self.module = importlib.import_module("jsampler.torch") if self.is_torch else jsampler
        self.History, self.KeptIds = self.module.History, self.module.KeptIds

    def moved(self, x):
        if isinstance(x, tuple):
            return getattr(type(x), "_make", tuple)(map(self.moved, x))
        return self.put(x) if isinstance(x, np.ndarray) else x

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name in self.SEEDED:
                arguments = (7 if self.is_torch else jsampler.seed_keys(7), *arguments)
                options.setdefault("position", 0)
            options = {key: self.moved(x) for key, x in options.items()}
            return getattr(self.module, name)(*self.moved(arguments), **options)

        return call


@pytest.fixture(params=["jax", "torch"])
def api(request):
    return FrontEnd(request.param)


def kept(shape):
    return jsampler.KeptIds(np.zeros((*shape, 2), np.int32), np.ones(shape, np.int32))


def verify(api, **options):
    return api.rejection_sample(CUBE, np.zeros((B, 2), np.int32), **options)


REQUIRED = {
    "step is required.*step=0": lambda api: api.draft(X),
    "draft_temperature is required.*1.0": lambda api: verify(api, draft_logits=CUBE[:, 1:]),
    "logprobs_mode is required when token_logprobs": lambda api: api.token_logprobs(X, IDS, api.SamplingParams(0.7)),
    "logprobs_mode is required.*kept set": lambda api: api.sample(X, num_logprobs=0, return_kept=True),
    "logprobs_mode is required.*kept_logprobs": lambda api: api.draft(X, step=0, num_logprobs=2, max_kept=4),
    "logprobs_mode is required.*raw_logprobs": lambda api: verify(api, num_logprobs=0, max_kept=4),
}

CUBE_IDS = np.zeros((B, B), np.int32)
AMBIGUOUS = {
    "sample": lambda api, params: api.sample(CUBE, params),
    "draft": lambda api, params: api.draft(CUBE, params, step=0),
    "process_logits": lambda api, params: api.process_logits(CUBE, params),
    "token_logprobs": lambda api, params: api.token_logprobs(CUBE, CUBE_IDS, params, **PROCESSED),
    "kept_logprobs": lambda api, params: api.kept_logprobs(CUBE, X.T @ X, CUBE_IDS, kept((B, B)), params),
    "rejection_sample": lambda api, params: api.rejection_sample(CUBE[:, :, None], CUBE_IDS[..., :0], None, params),
    "verify_tree": lambda api, params: api.verify_tree(CUBE[:, :, None], CUBE_IDS[..., None], [-1], params),
    "three axes": lambda api, params: api.sample(np.stack([CUBE] * 2), params),
    "position": lambda api, _: api.random_sample(CUBE, position=IDS),
    "step": lambda api, _: api.sample_recovered(CUBE, CUBE_IDS, step=IDS),
    "mask": lambda api, _: api.sample(CUBE, mask=X > 0),
    "kept bits": lambda api, _: api.token_logprobs(CUBE, CUBE_IDS, kept=X > 0),
    "dense bias": lambda api, _: api.process_logits(CUBE, bias=X),
    "bias dicts": lambda api, _: api.sample(CUBE, bias=[{1: 2.0}] * B),
}

REFUSED = {
    "logits must be float32": lambda api: api.sample(X.astype(np.int32)),
    "logits must have shape": lambda api: api.sample(X[:, :0]),
    "temperature must be finite and not negative": lambda api: api.SamplingParams(-1.0),
    "temperature must be finite.*nan": lambda api: api.SamplingParams([1.0, float("nan")]),
    "temperature must be a number": lambda api: api.SamplingParams("0.7"),
    "temperature must have shape": lambda api: api.sample(X, api.SamplingParams([1.0, 2.0])),
    "top_k must be an integer": lambda api: api.SamplingParams(top_k=0.9),
    r"top_p must be in \[0, 1\], got 90": lambda api: api.SamplingParams(top_p=90),
    "repetition_penalty must be finite and positive": lambda api: api.SamplingParams(repetition_penalty=0),
    "needs a history": lambda api: api.sample(X, api.SamplingParams(frequency_penalty=0.5)),
    "params must be a SamplingParams": lambda api: api.sample(X, {"temperature": 0.7}),
    "position must be in": lambda api: api.sample(X, position=-1),
    "position must be an integer": lambda api: api.sample(X, position=1.5),
    "step must be in": lambda api: api.draft(X, step=2**24),
    r"mask must have shape \(3, 2\)": lambda api: api.sample(X, mask=(X > 0).astype(np.int32)),
    "mask must be bool": lambda api: api.sample(X, mask=np.where(X > 0, 0, -np.inf).astype(np.float32)),
    "bias must be float32": lambda api: api.sample(X, bias=X > 0),
    "history must have shape": lambda api: api.sample(X, history=api.History.from_tokens([[1]] * B, None, V - 1)),
    "vocab_size must be in": lambda api: api.sample(X, vocab_size=V + 1),
    "order must be one of": lambda api: api.sample(X, order="hf"),
    "logprobs_mode must be one of": lambda api: api.sample(X, num_logprobs=0, logprobs_mode="processed"),
    "num_logprobs must be a Python integer": lambda api: api.sample(X, num_logprobs=True),
    "unexpected keyword argument 'temperature'": lambda api: api.sample(X, temperature=0.7),
    "tokens must have shape": lambda api: api.token_logprobs(CUBE, IDS),
    "tokens must be integers": lambda api: api.token_logprobs(X, BY_ROW),
    "num_drafts must be between": lambda api: verify(api, num_drafts=3),
    r"mask must have shape \(3, 3, 40\)": lambda api: verify(api, mask=X > 0),
    "draft_probs must have shape": lambda api: verify(api, draft_probs=CUBE),
    "scales draft_logits": lambda api: verify(api, draft_temperature=0.7),
    "each slot at most once": lambda api: api.History.from_tokens([[1]] * B, None, V).append([1, 2], slots=[0, 0]),
}


@pytest.mark.parametrize("message", REQUIRED)
def test_a_default_that_could_mislead_gives_the_upgrade_step(api, message):
    with pytest.raises(TypeError, match=message):
        REQUIRED[message](api)


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_argument_that_fits_two_axes_is_refused(api, case):
    with pytest.raises(ValueError, match=r"fits more than one.*\[B, 1.*\[1, T"):
        AMBIGUOUS[case](api, api.SamplingParams(BY_ROW))


@pytest.mark.thorough
def test_a_unit_axis_says_which_axis_is_meant(api):
    for temperature in (BY_ROW[:, None], BY_ROW[None], BY_ROW[1:2]):
        scaled = api.process_logits(CUBE, api.SamplingParams(temperature))
        np.testing.assert_allclose(scaled, CUBE / temperature[..., None], rtol=1e-6)


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(api, message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message](api)


def test_what_only_the_device_knows_is_flagged_and_harms_no_other_row(api):
    def run(row=X[1], temperature=1.0, top_p=0.9, position=0):
        def middle(value, others):
            return np.array([others, value, others], np.asarray(others).dtype)

        params = api.SamplingParams(middle(temperature, np.float32(1)), top_p=middle(top_p, np.float32(0.9)))
        result = api.sample(np.stack([X[0], np.float32(row), X[2]]), params, position=middle(position, np.int32(0)))
        return result.tokens.tolist(), result.status.tolist()

    (first, _, last), _ = run()
    for fault, token, status in [
        (dict(row=np.where(np.arange(V) == 9, 0, np.nan)), 9, Status.NON_FINITE),
        (dict(row=np.where(np.arange(V) >= 5, np.inf, 0)), 5, Status.NON_FINITE),
        (dict(row=np.full(V, -np.inf)), 0, Status.EMPTY),
        (dict(temperature=-1), IDS[1], Status.BAD_PARAMS),
        (dict(temperature=np.nan), IDS[1], Status.BAD_PARAMS),
        (dict(top_p=90), IDS[1], Status.BAD_PARAMS),
        (dict(position=-1), IDS[1], Status.BAD_PARAMS),
        (dict(top_p=0), IDS[1], Status.OK),
        (dict(temperature=1e-30), IDS[1], Status.OK),
        (dict(row=X[1] * 1e37), IDS[1], Status.OK),
    ]:
        assert run(**fault) == ([first, token, last], [0, status, 0]), fault


@pytest.mark.thorough
def test_odd_batches(api):
    greedy = api.SamplingParams(0.0)
    assert api.sample(X[0], greedy).tokens.tolist() == IDS[0]
    assert tuple(api.sample(X[:0]).tokens.shape) == (0,)


def test_the_default_logprobs_of_a_sampler_and_of_a_trainer_agree(api):
    drawn = api.sample(X, api.SamplingParams(0.7), num_logprobs=0)
    expected = log_softmax(X.astype(np.float64), 1)[np.arange(B), np.asarray(drawn.tokens)]
    np.testing.assert_allclose(drawn.logprobs.values[:, 0], expected, atol=1e-5)
    np.testing.assert_allclose(api.token_logprobs(X, drawn.tokens), expected, atol=1e-5)


@pytest.mark.parametrize("window", [None, 3])
def test_slots_that_repeat_on_the_device_lose_no_token(api, window):
    history = api.History.from_tokens([[0], [0]], None, 8, window=window)
    history = history.append(api.put(np.int32([1, 2, 5, 1])), slots=api.put(np.int32([0, 0, 1, 0])))
    assert np.asarray(history.counts).tolist() == [[0, 2, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0]]
    if window is None:
        assert history.seen.tolist() == [[0b111], [0b100001]]
    else:
        assert history.recent.tolist() == [[1, 2, 1], [-1, 0, 5]]


@pytest.mark.thorough
def test_a_learned_temperature_has_its_gradient_from_hidden_states(api):
    weight, sets = np.eye(V, dtype=np.float32), np.argsort(-X)[:, :4].astype(np.int32)

    def total(temperature):
        listed = jsampler.KeptIds(sets, np.full(B, 4, np.int32))
        return api.kept_logprobs(X, weight, IDS, listed, api.SamplingParams(temperature)).sum()

    def exact(temperature):
        return log_softmax(np.take_along_axis(X.astype(np.float64), sets, 1) / temperature, 1)[:, 0].sum()

    if api.is_torch:
        temperature = api.put(0.7, requires_grad=True)
        total(temperature).backward()
        gradient = temperature.grad
    else:
        gradient = jax.grad(total)(0.7)
    assert float(gradient) == pytest.approx((exact(0.7001) - exact(0.6999)) / 0.0002, rel=1e-4)


def two_drafts(api, steps, rows=20_000):
    """The second token of rounds that emitted one, where the target is `[.1, .2, .3, .4]` at every position."""
    target = np.log(np.float32([0.1, 0.2, 0.3, 0.4]))
    drafted = [api.draft(np.tile(target[::-1], (rows, 1)), step=step) for step in steps]
    tokens, probs = (np.stack([getattr(x, name) for x in drafted], 1) for name in ("tokens", "probs"))
    second = np.asarray(api.rejection_sample(np.tile(target, (rows, 3, 1)), tokens, probs).tokens)[:, 1]
    return chi_square(np.bincount(second[second >= 0]), [0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(("steps", "is_exact"), thorough(((0, 1), True), ((0, 0), False)))
def test_drafts_need_steps_of_their_own(api, steps, is_exact):
    """Seeded, with a false-alarm rate of 1e-4. Equal steps are the planted bias."""
    assert (two_drafts(api, steps) > 1e-4) == is_exact


@pytest.mark.parametrize("method", thorough("token", "block"))
def test_a_forbidden_draft_may_be_padded_but_not_cut_off(api, method):
    """Seeded, with a false-alarm rate of 1e-4. Cutting off is the planted bias."""
    rows = 20_000
    drafted = api.draft(np.tile(np.log(np.float32([0.3, 0.5, 0.1, 0.1])), (rows, 1)), step=0)
    tokens, probs = np.asarray(drafted.tokens)[:, None], np.asarray(drafted.probs)[:, None]
    target, mask = np.zeros((rows, 2, 4), np.float32), np.tile(np.arange(4) > 0, (rows, 2, 1))

    def p_value(drafts, counts):
        result = api.rejection_sample(target, drafts, probs, num_drafts=counts, mask=mask, method=method)
        return chi_square(np.bincount(np.asarray(result.tokens)[:, 0]), [0, 1, 1, 1])

    is_allowed = (tokens[:, 0] > 0).astype(np.int32)
    assert p_value(np.where(tokens > 0, tokens, -1), np.ones_like(is_allowed)) > 1e-4 > p_value(tokens, is_allowed)
