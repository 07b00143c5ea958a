"""XLA's fast path against the plain definition, on rows that defeat each of its short cuts."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams, Status
from jsampler._call.description import OPERATIONS
from jsampler._call.host import standard_promotion
from jsampler.xla import plain
from jsampler.xla.shard import Shard
from jsampler.xla.split import Split
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import Options
from tests.cases import thorough

WIDTH = 20_011  # Wide enough for every level of groups, and no multiple of 32.
ROWS = 8

# Temperature, k, p and min-p.
FILTERS = {
    "greedy": (0, 0, 1, 0),
    "temperature": (0.9, 0, 1, 0),
    "k and p": (0.9, 50, 0.9, 0),
    "the largest k among the candidates": (2, 64, 1, 0),
    "the least k past them": (2, 65, 1, 0),
    "huge k": (5, WIDTH - 1, 1, 0),
    "huge k and p": (1, 7000, 0.6, 0),
    "p": (0.9, 0, 0.9, 0),
    "tiny p": (1, 0, 1e-4, 0),
    "p near 1": (1, 0, 0.99999, 0),
    "min-p and p": (1.5, 0, 0.5, 0.01),
}


@functools.cache
def hard_rows():
    rng = np.random.default_rng(0)
    normal, ids = rng.normal(size=WIDTH), np.arange(WIDTH)
    rows = [
        -1.3 * np.log(rng.permutation(WIDTH) + 1.0),
        np.where(ids % 2, 0.0, -0.0),
        np.round(normal),
        np.sort(normal),  # The best tokens share a few groups, the short last one among them.
        np.where(ids % 32 == 31, 0, -np.inf),  # Every group has the same maximum, and nothing else.
        np.where(rng.random(WIDTH) < 0.001, normal, -np.inf),  # Fewer tokens than candidates.
        np.where(ids % 5000 == 77, np.nan, normal * 1e-40),
        np.where(ids % 5000 == 77, np.inf, normal),
    ]
    return np.stack(rows).astype(np.float32)


def operands_of(logits, filters, position):
    """`filters` has an entry for each request."""
    temperature, k, p, min_p = np.array(filters, np.float32).T
    return dict(
        logits=logits, row_keys=np.arange(2 * len(logits), dtype=np.uint32).reshape(-1, 2),
        position=np.uint32([position]), temperature=temperature, top_k=k.astype(np.int32), top_p=p, min_p=min_p,
    )  # fmt: skip


def batches(logits, positions):
    """Each filter on all rows, then mixtures, then a batch in which one row alone needs a search."""
    filters = list(FILTERS.values())
    uniform = [[only] * ROWS for only in filters]
    mixed = [np.roll(filters, shift, 0)[:ROWS] for shift in range(3)]
    one_slow = [FILTERS["huge k and p"], *[FILTERS["k and p"]] * (ROWS - 1)]
    return [operands_of(logits, chosen, position) for chosen in (*uniform, *mixed, one_slow) for position in positions]


def fast(function, options):
    return jax.jit(lambda operands: OPERATIONS[function].xla(Operands(**operands), options, Split(), Shard).named)


@functools.cache
def defined(function, options):
    return jax.jit(lambda operands: getattr(plain, function)(Operands(**operands), options).named)


def assert_same_tokens(actual, expected, operands):
    filters = {name: operands[name] for name in ("top_k", "top_p", "position")}
    np.testing.assert_array_equal(actual["tokens"], expected["tokens"], err_msg=str(filters))


@pytest.fixture(autouse=True)
def _as_in_a_public_call():
    with standard_promotion():
        yield


@pytest.fixture
def branches(request, monkeypatch):
    """With "accelerator", the CPU runs the code that is meant for other devices."""
    if request.param == "accelerator":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
        monkeypatch.setattr("jsampler.xla.shard._FEW_TOKENS", 0)


@pytest.mark.parametrize("positions", [range(1), *thorough(range(1, 8))], ids=["once", "often"])
@pytest.mark.parametrize("branches", ["accelerator", *thorough("own")], indirect=True)
def test_sample_is_the_definition(branches, positions):
    options = Options(WIDTH)
    sample = fast("sample", options)
    for operands in batches(hard_rows()[:, None], positions):
        assert_same_tokens(sample(operands), defined("sample", options)(operands), operands)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "value"),
    [("group_race._CAUTION", 0.01), ("group_race._GROUPS_A_ROUND", 4), ("guessing.MOST_GUESSES", 1)],
)
def test_tuning_changes_no_token(monkeypatch, name, value):
    """These make the rare ways common: a threshold that nobody reaches, many rounds, and a search for top-p."""
    monkeypatch.setattr(f"jsampler.xla.{name}", value)
    options = Options(WIDTH)
    sample = fast("sample", options)
    for operands in batches(hard_rows()[:, None], range(3)):
        assert_same_tokens(sample(operands), defined("sample", options)(operands), operands)


@pytest.mark.thorough
@pytest.mark.parametrize("branches", ["own", "accelerator"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_draft_is_the_definition(branches, dtype):
    options = Options(WIDTH - 40, purpose=Purpose.DRAFT, return_probs=True)
    draft = fast("draft", options)
    for operands in batches(hard_rows()[:, None].astype(dtype), range(2)):
        operands["step"] = np.arange(ROWS, dtype=np.int32)
        actual, expected = draft(operands), defined("sample", options)(operands)
        assert_same_tokens(actual, expected, operands)
        # Rounding may move the boundary of top-p by a token.
        assert np.abs(np.asarray(actual["probs"]) - expected["probs"]).sum(-1).max() < 5e-4


@pytest.mark.thorough
@pytest.mark.parametrize("has_probs", [True, False])
def test_rejection_sample_is_the_definition(has_probs):
    options, accepted = Options(WIDTH), set()
    verify = fast("rejection_sample", options)
    logits = np.stack([np.roll(hard_rows(), shift, 1) for shift in range(3)], 1)
    for operands in batches(logits, range(1)):
        warmer = {**operands, "temperature": 1.3 * operands["temperature"], "position": operands["position"] + 9}
        drafts = defined("sample", options)(warmer)
        operands |= {"draft_tokens": drafts["tokens"][:, :2], "num_drafts": np.int32([2, 2, 2, 1, 2, 2, 0, 2])}
        operands |= {"draft_probs": drafts["probs"][:, :2]} if has_probs else {}
        actual = verify(operands)
        assert_same_tokens(actual, defined("rejection_sample", options)(operands), operands)
        accepted.update(actual["num_tokens"].ravel().tolist())
    assert accepted == {1, 2, 3}


@pytest.mark.parametrize(
    ("function", "extras"),
    [("sample", {}), *thorough(("draft", {"return_probs": True}), ("rejection_sample", {"return_kept": True}))],
)
def test_without_truncation_a_filter_is_a_bad_parameter(function, extras):
    options = Options(WIDTH, **extras)
    untruncated = fast(function, dataclasses.replace(options, truncate=False))
    reference = defined("sample", options) if function == "sample" else fast(function, options)
    allowed = [FILTERS["greedy"], FILTERS["temperature"], (1, WIDTH, 1, 0), (1, -1, 1, 0)]
    refused = [(1, 5, 1, 0), (1, 0, 0.9, 0), (1, 0, 1, 0.1), (0, 5, 1, 0)]
    logits, drafts = hard_rows()[:, None], {}
    if function == "rejection_sample":
        logits, drafts = logits.repeat(2, 1), {"draft_tokens": logits.argmax(-1), "num_drafts": np.int32([1])}

    for shift in range(ROWS):
        operands = operands_of(logits, np.roll(allowed + refused, shift, 0), shift) | drafts
        is_refused = np.roll(np.arange(ROWS) >= len(allowed), shift)
        actual = untruncated(operands)
        expected = reference({**operands, "temperature": np.where(is_refused, np.float32(-1), operands["temperature"])})
        np.testing.assert_array_equal(np.ravel(actual["status"]) & Status.BAD_PARAMS != 0, is_refused)
        for name in actual.keys() & expected.keys():
            np.testing.assert_allclose(actual[name], expected[name], rtol=2e-5 if name == "probs" else 0)


def test_without_truncation_no_filter_is_compiled():
    operands = operands_of(hard_rows()[:, None], [FILTERS["temperature"]] * ROWS, 0)
    text = fast("sample", Options(WIDTH, truncate=False)).lower(operands).as_text()
    assert "top_k" not in text
    assert text.count("stablehlo.while") <= 1  # The race's.


@pytest.mark.parametrize("function", ["sample", *thorough("draft", "rejection_sample")])
def test_lowers_for_a_tpu(function):
    """No sort anywhere is longer than a few candidates' groups, and no number has 64 bits."""
    inputs = [jax.ShapeDtypeStruct((32, 151_936), jnp.bfloat16)]
    if function == "rejection_sample":
        inputs = [jax.ShapeDtypeStruct((32, 5, 151_936), jnp.bfloat16), jax.ShapeDtypeStruct((32, 4), jnp.int32)]

    def step(key, params, *inputs):
        more = {"step": 0} if function == "draft" else {}
        return getattr(jsampler, function)(key, *inputs, params=params, implementation="xla", **more).tokens

    exported = jax.export.export(jax.jit(step), platforms=["tpu"])(jax.random.key(0), SamplingParams(), *inputs)
    text = exported.mlir_module()
    # The attributes of an operation, which are constants of the compiler's, may have 64 bits.
    values = re.sub(r"dense<[^>]*> : tensor<[^>]*>(?=[,}])", "", text)
    assert not re.findall(r"tensor<[\dx]*(?:u?i64|f64)>", values)
    sorted_widths = re.findall(
        r"(?s)(?:top_k\(|TopK\(|topk\(|stablehlo\.sort\"\(.*?\}\)).*? : \(?tensor<[\dx]*?(\d+)x[a-z]", text
    )
    assert sorted_widths and max(map(int, sorted_widths)) <= 1024
