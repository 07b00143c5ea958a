"""`top_n_sigma`, `soft_cap` and `compound_penalty`, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jsampler
from jsampler import SamplingParams, Status
from tests import oracle
from tests.api.test_oracle import check_extras
from tests.api.test_output_layer import make, ordinary
from tests.cases import OPTIONAL, assert_most_compared, assert_same, mixed_batch, thorough, with_drafts

KEY = np.array([0, 3], np.uint32)
EVERYTHING = (*OPTIONAL, "history", "sparse", "bits")
KEPT = dict(return_kept=True, num_logprobs=3, logprobs_mode="raw_logprobs")


@pytest.mark.parametrize(
    ("width", "extras", "order", "options"),
    [
        (700, EVERYTHING, "vllm", KEPT),
        *thorough(
            (20_001, EVERYTHING, "vllm", {}),
            (20_480, ("top_n_sigma",), "joint", {}),
            (9000, ("top_n_sigma", "dense"), "joint", dict(KEPT, logprobs_mode="processed_logprobs")),
            (3000, ("top_n_sigma", "bool"), "transformers", dict(KEPT, logprobs_mode="scaled_logprobs")),
            (3000, ("top_n_sigma", "soft_cap"), "temperature_last", {}),
        ),
    ],
)
def test_sample(implementation, width, extras, order, options):
    batch = mixed_batch(width, 32, width, dtype=jnp.bfloat16, vocab_size=width - 5, extras=extras)
    options = dict(order=order, position=batch.positions, implementation=implementation, **batch.options, **options)
    result = jax.device_get(jsampler.sample(batch.keys, batch.logits, batch.params, **options))
    compared = 0
    for i, request in enumerate(batch.requests):
        request.order = order
        row = batch.row(i)
        assert result.status[i] == row.status, request
        if not row.close:
            assert result.tokens[i] == row.draw(batch.words[i], int(batch.positions[i])), request
            check_extras(result, i, row, result.tokens[i], options)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize("method", ["token", *thorough("block", "coupled")])
def test_drafts_are_verified_under_them(implementation, method):
    batch = mixed_batch(5, 16, 300, slots=(4,), extras=EVERYTHING, window=6)
    drafts, q, _ = with_drafts(batch, 5)
    result = jsampler.rejection_sample(
        batch.keys, batch.logits, drafts, q, batch.params, method=method, position=batch.positions,
        implementation=implementation, **batch.options,
    )  # fmt: skip
    compared = 0
    for i, request in enumerate(batch.requests):
        arguments = batch.logits[i], drafts[i].tolist(), q[i], request, method, batch.masks[i]
        tokens, status, rows = oracle.verify(batch.words[i], int(batch.positions[i]), *arguments)
        if not any(row.close for row in rows):
            assert (result.tokens[i].tolist()[: result.num_tokens[i]], result.status[i]) == (tokens, status)
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.parametrize("offset", [1e6, *thorough(-3e4)])
def test_the_deviation_ignores_an_offset(implementation, offset):
    logits = np.round(np.random.default_rng(0).normal(size=(1, 40_000)) * 16) / 16
    logits[0, ::7] = -np.inf
    finite, n = logits[np.isfinite(logits)], 2.0
    boundary = np.ceil((finite.max() - n * finite.std()) * 16) / 16
    just = (finite.max() - boundary) / finite.std()  # The n at which the boundary's tokens come in.
    params = SamplingParams(top_n_sigma=[just * (1 - 2e-5), just * (1 + 2e-5)])
    moved = np.tile(logits + offset, (2, 1)).astype(np.float32)
    count = jsampler.sample(KEY, moved, params, max_kept=1, implementation=implementation).kept.count
    assert count.tolist() == [(finite > boundary).sum(), (finite >= boundary).sum()]


def test_the_cap_is_accurate_at_every_size(implementation):
    logits = np.append(np.outer([1, -1], np.geomspace(1e-6, 1e4, 60)), [3e38, -np.inf]).astype(np.float32)
    options = dict(num_logprobs=-1, logprobs_mode="raw_logits", implementation=implementation)
    ids, values, _ = jsampler.sample(KEY, logits, SamplingParams(soft_cap=30), **options).logprobs
    exact = np.where(np.isfinite(logits), 30 * np.tanh(logits.astype("f8") / 30), logits)
    np.testing.assert_allclose(values, exact[np.asarray(ids)], rtol=2e-6)


def test_a_huge_power_overflows_to_no_nan(implementation):
    history = jsampler.History.from_tokens([[]], [[0, 1, 2] * 200], 4)
    logits, params = np.array([[5, 0, -5, 1]], np.float32), SamplingParams(0.0, compound_penalty=2.0)
    assert jsampler.sample(KEY, logits, params, history=history, implementation=implementation)[:2] == (3, Status.OK)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_a_split_vocabulary_changes_nothing(implementation):
    batch = mixed_batch(2, 8, 1024, extras=EVERYTHING)
    split = jax.device_put(
        batch.logits, NamedSharding(jax.make_mesh((4,), ("v",), devices=jax.devices("cpu")), P(None, "v"))
    )
    options = dict(implementation=implementation, **batch.options, **KEPT)
    assert_same(*(jsampler.sample(batch.keys, x, batch.params, **options) for x in (split, batch.logits)))


@pytest.mark.thorough
def test_the_screen_allows_for_them(implementation):
    (layer, hidden), batch = make(ordinary, 900, 40, 32), mixed_batch(3, 32, 900, extras=EVERYTHING)
    options = dict(implementation=implementation, **batch.options)
    both = (jsampler.sample_from_hidden(KEY, hidden, layer, batch.params, screen=x, **options) for x in (True, False))
    assert_same(*both)


@pytest.mark.thorough
@pytest.mark.parametrize("with_kept", [False, True])
def test_a_trainer_replays_them(with_kept):
    logits = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32) * 9
    params = SamplingParams(top_n_sigma=1.5, soft_cap=10.0)
    drawn = jsampler.sample(KEY, logits, params, return_kept=True)
    flags, kept = jsampler.unpack_mask(drawn.kept, 50), drawn.kept if with_kept else None

    def plain(x):
        return jax.nn.log_softmax(10 * jnp.tanh(x / 10), where=flags)[np.arange(3), drawn.tokens].sum()

    options = dict(kept=kept, logprobs_mode="processed_logprobs")
    ours = jax.value_and_grad(lambda x: jsampler.token_logprobs(x, drawn.tokens, params, **options).sum())(logits)
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), ours, jax.value_and_grad(plain)(logits))


def test_none_is_absent_and_turns_a_row_off():
    assert len(jax.tree.structure(SamplingParams()).children()) == 7
    params = SamplingParams.stack([SamplingParams(soft_cap=30), None, SamplingParams(compound_penalty=2)])
    assert params == SamplingParams(*[[None] * 3] * 7, soft_cap=[30, 0, 0], compound_penalty=[1, 1, 2])
    assert jax.tree.map(lambda x: x[0], params).given().keys() == params.given().keys() and params.top_n_sigma is None
    assert SamplingParams(soft_cap=2) != SamplingParams(top_n_sigma=2)


def test_misuse_is_named_or_flagged(implementation):
    logits = np.zeros((2, 4), np.float32)
    with pytest.raises(ValueError, match="soft_cap must be finite and not negative"):
        SamplingParams(soft_cap=-1)
    with pytest.raises(ValueError, match=r"compound_penalty=2\.0 needs a history"):
        jsampler.sample(KEY, logits, SamplingParams(compound_penalty=2))
    result = jsampler.sample(
        KEY, logits, SamplingParams(top_n_sigma=[0, 1]), truncate=False, implementation=implementation
    )
    assert result.status.tolist() == [Status.OK, Status.BAD_PARAMS]
