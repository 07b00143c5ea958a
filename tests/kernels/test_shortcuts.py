"""Ways that only some calls take: a tiny p, a second race, a cap on the maxima, a sorted list, repeated bias ids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from pallas_kernels.select.race import Race
from tests.cases import assert_same, mixed_batch, thorough

KEY = np.array([0, 3], np.uint32)


@pytest.mark.parametrize("order", ["vllm", *thorough("transformers", "joint", "temperature_last")])
def test_a_tiny_p_keeps_what_it_should(kernels, order):
    batch = mixed_batch(7, 12, 12_000)
    batch.logits[:3] = 0
    params = batch.params.replace(top_k=0, top_p=np.resize([1.13e-4, 0.0104, 0.0107], 12))
    params = params.replace(min_p=np.resize([0, 0, 0, 0, 0.3], 12))
    for options in ({}, {"max_kept": 200}):
        assert_same(
            *(
                jsampler.sample(KEY, batch.logits, params, order=order, implementation=x, **options)
                for x in (kernels, "xla")
            )
        )


def test_a_race_after_a_failed_guess_opens_few_groups(monkeypatch):
    """The dropped winner's group has a high bound, but what is left of it scores far below the next winner."""
    opened, open_groups = [], Race._open

    def counted(race, count, *rest):
        opened.append(np.max(count.raw))
        open_groups(race, count, *rest)

    monkeypatch.setattr(Race, "_open", counted)
    logits, params = np.zeros((24, 8000), np.float32), jsampler.SamplingParams(top_p=0.2)
    assert_same(*(jsampler.sample(KEY, logits, params, implementation=x) for x in ("interpret", "xla")))
    assert 0 < max(opened) < 60  # Of 250.


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_capping_the_maxima_alone_changes_nothing(kernels, dtype):
    """In float32 the scan caps every token."""
    batch = mixed_batch(5, 24, 9000, dtype=dtype, extras=("bits",))
    params = batch.params.replace(soft_cap=np.resize([30, 0.3, 0, 4, 1e4], 24))
    options = dict(max_kept=8, num_logprobs=2, logprobs_mode="processed_logprobs", implementation=kernels)
    narrow, wide = (
        jsampler.sample(batch.keys, x, params, **options, **batch.options)
        for x in (batch.logits, batch.logits.astype("f4"))
    )
    jax.tree.map(np.testing.assert_array_equal, narrow, wide)


@pytest.mark.parametrize(
    ("dtype", "extras", "mode"),
    [
        (jnp.bfloat16, (), "raw_logprobs"),
        *thorough(
            (jnp.bfloat16, ("soft_cap",), "raw_logits"),
            (jnp.bfloat16, ("dense",), "processed_logprobs"),
            (jnp.float16, (), "raw_logits"),
            (jnp.float32, ("bits",), "scaled_logprobs"),
        ),
    ],
)
def test_a_sorted_list_begins_as_a_short_one_does(kernels, dtype, extras, mode):
    batch = mixed_batch(3, 10, 1501, dtype=dtype, vocab_size=1490, extras=extras)
    batch.logits[0, :4] = -0.0, 1e-40, 0, -1e-40
    options = dict(logprobs_mode=mode, implementation=kernels, **batch.options)
    short, whole = (
        jsampler.sample(batch.keys, batch.logits, batch.params, num_logprobs=n, **options).logprobs for n in (1024, -1)
    )
    np.testing.assert_array_equal(whole.token_ids[:, :1025], short.token_ids)
    np.testing.assert_array_equal(whole.values[:, :1025], short.values)
    assert (np.sort(whole.token_ids[:, 1:]) == np.arange(1490)[None]).all()


@pytest.mark.thorough
def test_every_logprob_of_a_lone_wide_row(kernels):
    batch = mixed_batch(2, 1, 140_001, dtype=jnp.bfloat16, extras=("history", "bits"), faults=False)
    sample = functools.partial(
        jsampler.sample, batch.keys, batch.logits, batch.params, num_logprobs=-1, **batch.options
    )
    assert_same(sample(implementation=kernels), sample(implementation="xla"))


@pytest.mark.parametrize(("width", "entries"), [(300, 200), *thorough((40_000, 4096))])
def test_repeated_bias_ids_add_up(kernels, width, entries):
    """On one id, on one group, on many groups among padding, and with sums that cancel or are not finite."""
    rng = np.random.default_rng(0)
    pools = [width - 1], range(32, 64), [*range(0, min(width, entries // 3), 2), -1, width], [5, 6], [5, 6, 40]
    ids = np.stack([rng.choice(pool, entries) for pool in pools])
    amounts, logits = rng.integers(-64, 65, ids.shape) / 64, rng.normal(size=(len(ids), width)).astype("f4")
    ids[3:, :4], amounts[3, :2], amounts[4, :4] = [5, 5, 6, 6], [1e9, -1e9], [-np.inf, 1, np.inf, -np.inf]
    dense = np.zeros((len(ids), width + 1))
    with np.errstate(invalid="ignore"):
        np.add.at(dense, (np.arange(len(ids))[:, None], ids), amounts)
    options = dict(num_logprobs=20, logprobs_mode="processed_logits", implementation=kernels)
    sparse, whole = (
        jsampler.sample(KEY, logits, bias=x, **options) for x in ((ids, amounts), dense[:, :-1].astype("f4"))
    )
    jax.tree.map(np.testing.assert_array_equal, sparse, whole)
