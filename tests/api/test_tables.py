"""Slots and flat rows give what gathered arguments give, and an index outside its table harms no other row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import History, SamplingParams, Status
from pallas_kernels.block.card import CARDS, named_card
from tests.cases import assert_same, mixed_batch, thorough, with_drafts

KEY = np.array([1, 2], np.uint32)
HOSTILE = [2**31 - 1, 11, 2**30, 12]


def by_slot(batch, slots):
    """The batch's requests, scattered into tables of 11 slots whose other entries are other requests'."""
    source = np.arange(11) % len(slots)
    source[slots] = np.arange(len(slots))
    tables = dict(key=batch.keys, params=batch.params, history=batch.options["history"], bias=batch.options["bias"])
    return jax.tree.map(lambda x: x[source], tables)


def flattened(rows, counts, seed):
    """The first `counts` rows of each request, shuffled into one array, and where they went. Other indices are wild."""
    real = np.arange(rows.shape[1]) < counts[:, None]
    places = np.random.default_rng(seed).permutation(real.sum())
    flat, indices = np.zeros_like(rows[real]), np.resize(np.int32([-7, 2**31 - 1]), real.shape)
    flat[places], indices[real] = rows[real], places
    return flat, indices


@pytest.mark.parametrize(
    ("function", "extras", "window"),
    [("sample", ("history", "sparse", "bits"), None), *thorough(("draft", ("history", "dense"), 5))],
)
def test_slots_equal_gathered_arguments(implementation, function, extras, window):
    batch, slots = mixed_batch(0, 6, 700, extras=extras, window=window), np.array([9, 0, 10, 3, 4, 7])
    shared = dict(logits=batch.logits, position=batch.positions, num_logprobs=2, **batch.options)
    shared |= {"step": 0} if function == "draft" else {}
    run = getattr(jsampler, function)
    expected = run(batch.keys, params=batch.params, implementation="xla", **shared)
    assert_same(run(**shared | by_slot(batch, slots), slots=slots, implementation=implementation), expected)


def test_padding_rows_and_bad_slots(implementation):
    batch = mixed_batch(1, 6, 700, extras=("history", "sparse", "bits"), faults=False)
    slots, logits = np.array([9, 0, 10, 3, 4, 7]), batch.logits.copy()
    shared = dict(position=batch.positions, num_logprobs=2, **batch.options | by_slot(batch, slots))
    expected = jsampler.sample(logits=logits, slots=slots, implementation=implementation, **shared)
    logits[1] = np.nan
    for bad in HOSTILE:
        hostile = jnp.array([9, -bad, bad, 3, -1, 7])
        result = jsampler.sample(logits=logits, slots=hostile, implementation=implementation, **shared)
        assert result.status[jnp.array([1, 4])].tolist() == [0, 0]
        assert result.status[2] & Status.BAD_PARAMS.value
        assert_same(*(jax.tree.map(lambda x: x[jnp.array([0, 3, 5])], r) for r in (result, expected)))


def test_one_key_and_scalars_stay_by_row(implementation):
    logits = np.zeros((3, 50), np.float32)
    result = jsampler.sample(KEY, logits, SamplingParams(top_k=20), slots=[5, 99, 0], implementation=implementation)
    assert_same(result, jsampler.sample(KEY, logits, SamplingParams(top_k=20), implementation="xla"))


def flat_round(seed, *, faults=True, width=300):
    """A round as `rejection_sample` takes it padded, and as an engine holds it."""
    batch = mixed_batch(seed, 6, width, slots=(4,), extras=("history", "sparse", "bits"), window=6, faults=faults)
    (drafts, probs, counts), slots = with_drafts(batch, seed), np.array([9, 0, 10, 3, 4, 7])
    shared = dict(draft_tokens=drafts, num_drafts=counts, position=batch.positions, **batch.options)
    padded = dict(shared, key=batch.keys, target_logits=batch.logits, draft_probs=probs, params=batch.params)
    (logits, target_rows), (q, draft_rows) = flattened(batch.logits, counts + 1, seed), flattened(probs, counts, seed)
    flat = dict(target_logits=logits, draft_probs=q, target_rows=target_rows, draft_rows=draft_rows, slots=slots)
    return padded, shared | flat | by_slot(batch, slots)


@pytest.mark.parametrize("method", ["token", *thorough("block", "coupled")])
def test_flat_rows_equal_padded_ones(implementation, method):
    padded, flat = flat_round(2)
    options = dict(method=method, num_logprobs=1 if method != "token" else None)
    expected = jsampler.rejection_sample(**padded, **options, implementation="xla")
    assert_same(jsampler.rejection_sample(**flat, **options, implementation=implementation), expected)


@pytest.mark.parametrize("table", ["target_rows", "draft_rows"])
def test_a_row_outside_its_table_flags_its_request(implementation, table):
    _, flat = flat_round(2)
    expected = jsampler.rejection_sample(**flat, implementation=implementation)
    request = int(np.argmax((flat["num_drafts"] == 3) & (np.asarray(expected.status) == 0)))
    length = len(flat["target_logits" if table == "target_rows" else "draft_probs"])
    for bad in (-1, length, 2**31 - 1):
        rows = flat[table].copy()
        rows[request, -1] = bad
        result = jsampler.rejection_sample(**flat | {table: rows}, implementation=implementation)
        assert result.status[request] & Status.BAD_PARAMS.value
        assert_same(*(jax.tree.map(lambda x: np.delete(x, request, 0), r) for r in (result, expected)))


@pytest.mark.thorough
def test_a_step_with_no_drafts_has_no_draft_rows(implementation):
    logits = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float32)
    result = jsampler.rejection_sample(
        KEY, logits, [[3], [3]], np.zeros((0, 40), np.float32), num_drafts=[0, 1], target_rows=[[0], [1, 1]],
        draft_rows=[[0], [0]], implementation=implementation,
    )  # fmt: skip
    assert result.status.tolist() == [Status.OK, Status.BAD_PARAMS]
    assert result.tokens[0].tolist() == [jsampler.sample(KEY, logits).tokens[0], -1]


X, TOKENS = np.zeros((2, 3, 8), np.float32), np.zeros((2, 2), np.int32)
MISTAKES = {
    "temperature has 3 slots, but history has 5": lambda: jsampler.sample(
        KEY, X[:, 0], SamplingParams([1, 1, 1]), history=History.from_tokens([[]] * 5, None, 8), slots=[0, 1]
    ),
    r"slots must have shape \(2,\)": lambda: jsampler.sample(KEY, X[:, 0], slots=[0, 1, 2]),
    "one per slot": lambda: jsampler.sample(jsampler.seed_keys(TOKENS), X[:, 0], slots=[0, 1]),
    r"target_logits must have shape \[R, V\]": lambda: jsampler.rejection_sample(
        KEY, X, TOKENS, target_rows=[[0, 1, 2]] * 2
    ),
    r"draft_probs must have shape \[R, 8\]": lambda: jsampler.rejection_sample(
        KEY, X, TOKENS, X[:, 1:], draft_rows=TOKENS
    ),
    "neither is given": lambda: jsampler.rejection_sample(KEY, X, TOKENS, draft_rows=TOKENS),
    "not both": lambda: jsampler.rejection_sample(
        KEY, X, TOKENS, X[:, 1:], draft_logits=X[:, 1:], draft_temperature=1.0
    ),
    "scales draft_logits": lambda: jsampler.rejection_sample(KEY, X, TOKENS, X[:, 1:], draft_temperature=0.5),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.thorough
@pytest.mark.parametrize(("card", "sequential_from"), [("h100", 0), ("small", 10**9)])
def test_flat_draft_logits_in_sequence_and_in_two_launches(kernels, monkeypatch, card, sequential_from):
    _, flat = flat_round(5, width=34_001)
    flat |= dict(draft_logits=np.log(flat.pop("draft_probs") + 1e-30), order="temperature_last", draft_temperature=1.0)
    monkeypatch.setattr("pallas_kernels.block.tuning.SEQUENTIAL_FROM", sequential_from)
    with named_card(CARDS[card]):
        result = jsampler.rejection_sample(**flat, implementation=kernels)
    assert_same(result, jsampler.rejection_sample(**flat, implementation="xla"))
