"""Drafts whose distribution is a short list, and drafters with a vocabulary of their own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams, SparseProbs
from tests import oracle
from tests.api.test_oracle import names
from tests.cases import assert_most_compared, assert_same, mixed_batch, thorough, with_drafts

KEY = jax.random.key(0)
CASES = {
    "short": (dict(rows=24, width=1001, extras=("history", "sparse", "bits")), 6, "vllm"),
    "wide": (dict(rows=10, width=20480, dtype=jnp.bfloat16), 200, "transformers"),
    "whole": (dict(rows=16, width=40), 64, "temperature_last"),
    "joint": (dict(rows=16, width=3000, extras=("top_n_sigma",)), 130, "joint"),
}


def densified(sparse, width):
    ids, probs = map(np.asarray, sparse)
    dense = np.zeros((*ids.shape[:-1], width + 1), np.float32)
    np.add.at(dense, (*np.indices(ids.shape)[:-1], np.where(ids < width, ids, -1)), probs)
    return dense[..., :width]


@pytest.mark.parametrize("case", names(CASES, quick=["short"]))
def test_max_probs_keeps_the_first_tokens(implementation, case):
    shape, most, order = CASES[case]
    for seed in range(3):
        batch, compared = mixed_batch(seed, **shape), 0
        result = jsampler.draft(
            batch.keys, batch.logits, batch.params, position=batch.positions, step=2, max_probs=most, order=order,
            implementation=implementation, **batch.options,
        )  # fmt: skip
        tokens, (ids, probs), status = jax.device_get(result[:3])
        for i, request in enumerate(batch.requests):
            request.order = order
            if (row := batch.row(i)).close:
                continue
            first = [token for token in row.order if row.kept[token]][:most] or [0]
            weights = np.where(np.isin(np.arange(row.width), first), row.probs + (not row.kept.any()), 0)
            assert ids[i].tolist() == first + [-1] * (most - len(first)) and status[i] == row.status
            np.testing.assert_allclose(probs[i], np.where(ids[i] < 0, 0, weights[ids[i]] / weights.sum()), 3e-5, 1e-12)
            assert tokens[i] == oracle.race(weights, batch.words[i], int(batch.positions[i]), oracle.DRAFT, 2)
            compared += 1
        assert_most_compared(compared, len(batch.logits))


def shortened(tokens, q, seed):
    """The likeliest few tokens and the draft, shuffled among padding. A draft that is among them is listed twice."""
    rng = np.random.default_rng(seed)
    ids = np.concatenate([np.argsort(-np.nan_to_num(q, nan=2))[..., :9], tokens[..., None]], -1)
    probs = np.take_along_axis(q, ids.clip(0, q.shape[-1] - 1), -1)
    probs = np.round(probs / np.nansum(probs, -1, keepdims=True) * 4096) / 4096  # So that sums are exact.
    padding = np.full((*tokens.shape, 3), np.nan, np.float32)
    shuffle = rng.permutation(13)
    return SparseProbs(
        np.concatenate([ids, np.full(padding.shape, -1)], -1)[..., shuffle],
        np.concatenate([probs, padding], -1)[..., shuffle],
    )


@pytest.mark.parametrize(
    ("method", "rows", "width"),
    [("token", 16, 700), *thorough(("block", 16, 700), ("token", 5, 20480), ("block", 5, 20480))],
)
def test_a_list_verifies_as_its_dense_form(implementation, method, rows, width):
    for seed in range(2):
        batch = mixed_batch(seed, rows, width, slots=(4,), extras=("history",))
        tokens, q, counts = with_drafts(batch, seed)
        sparse = shortened(tokens, q, seed)
        verify = functools.partial(
            jsampler.rejection_sample, batch.keys, batch.logits, tokens, params=batch.params, num_drafts=counts,
            method=method, position=batch.positions, **batch.options,
        )  # fmt: skip
        expected = verify(densified(sparse, width), implementation="xla")
        assert_same(verify(sparse, implementation=implementation), expected)


@pytest.mark.thorough
def test_lists_in_flat_rows_and_in_recovery(implementation):
    batch = mixed_batch(3, 8, 500, slots=(3,), faults=False)
    tokens, q, _ = with_drafts(batch, 3)
    sparse = shortened(tokens, np.nan_to_num(q), 3)
    flat, dense = SparseProbs(*(x.reshape(16, -1) for x in sparse)), densified(sparse, 500)
    verify = functools.partial(jsampler.rejection_sample, KEY, batch.logits, tokens, implementation=implementation)
    backwards = SparseProbs(*(x[::-1] for x in flat))
    assert_same(verify(backwards, draft_rows=np.arange(16)[::-1].reshape(8, 2)), verify(dense))
    padded = jsampler.unflatten_drafts(np.zeros((24, 1)), tokens.ravel(), 2 * np.arange(1, 9), 2, draft_probs=flat)
    assert_same(verify(padded.draft_probs), verify(dense))

    p = jax.nn.softmax(batch.logits[:, :2])
    recover = functools.partial(jsampler.sample_recovered, KEY, p, tokens, implementation=implementation)
    assert_same(recover(sparse), recover(dense))


@pytest.mark.parametrize("method", ["coupled", *thorough("token")])
def test_a_token_map_is_a_drafter_with_bans(method):
    batch = mixed_batch(1, 12, 300, extras=("history", "sparse", "bits"))
    token_map = np.random.default_rng(0).permutation(290)[:100]
    banned = np.where(np.isin(np.arange(300), token_map), batch.logits, -np.inf).astype(np.float32)
    draft = functools.partial(jsampler.draft, batch.keys, params=batch.params, step=1, method=method, max_probs=9)
    expected = draft(banned, **batch.options)
    assert_same(draft(batch.logits[:, token_map], token_map=token_map, **batch.options), expected)


@pytest.mark.thorough
def test_the_targets_vocabulary_comes_from_the_map_or_is_required():
    draft = functools.partial(jsampler.draft, KEY, jnp.array([0.0, 50.0]), step=0)
    assert draft(token_map=[7, 2]).probs.shape == (8,)
    traced = jax.jit(draft, static_argnames="vocab_size")
    assert traced(token_map=jnp.array([7, 2]), vocab_size=10).probs.argmax() == 2
    with pytest.raises(TypeError, match="vocab_size is required"):
        traced(token_map=jnp.array([7, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(token_map=[0, 0]), "the id 0 more than once"),
        (dict(token_map=[0, -1]), r"token_map\[1\] is not one"),
        (dict(token_map=[0, 1, 2]), r"token_map must have shape \(2,\)"),
        (dict(token_map=[0, 9], vocab_size=9), "the id 9, but the target's vocabulary has 9"),
        (dict(max_probs=0), "max_probs must be in"),
    ],
)
def test_bad_drafts_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jsampler.draft(KEY, np.zeros(2, np.float32), step=0, **options)


def test_bad_lists_are_named():
    verify = functools.partial(jsampler.rejection_sample, KEY, np.zeros((1, 3, 5), np.float32), [[0, 1]])
    ids, probs = np.zeros((1, 2, 4), np.int32), np.zeros((1, 2, 4), np.float32)
    with pytest.raises(ValueError, match="must have one shape"):
        verify(SparseProbs(ids, probs[..., :3]))
    with pytest.raises(ValueError, match=r"draft_probs.ids must have shape \(1, 2, 4\)"):
        verify(SparseProbs(ids[:, :1], probs[:, :1]))
    with pytest.raises(TypeError, match=r"draft_probs\.ids must be integers"):
        verify(SparseProbs(probs, ids))


@pytest.mark.parametrize("extras", thorough(dict(return_kept=True), dict(max_kept=4)))
def test_a_tree_reports_what_the_chain_on_its_path_would(implementation, extras):
    batch = mixed_batch(2, 12, 200, slots=(3,), extras=("history",))
    drafts, _, _ = with_drafts(batch, 2)
    options = dict(params=batch.params, position=batch.positions, num_logprobs=2, **batch.options, **extras)
    options["logprobs_mode"] = "processed_logprobs" if "max_kept" in extras else "raw_logprobs"
    chain = jsampler.rejection_sample(batch.keys, batch.logits, drafts, method="coupled", **options)
    # Node 1 is a child of the root that holds no token, so the chain is nodes 0, 2 and 3.
    logits, nodes = batch.logits[:, [0, 0, 1, 2]], np.pad(drafts, ((0, 0), (2, 0)), constant_values=-1)
    tree = jsampler.verify_tree(batch.keys, logits, nodes, [-1, 0, 0, 2], implementation=implementation, **options)
    assert chain.num_tokens.max() > 1
    reported = jax.tree.map(lambda x: x[:, :3], (tree.tokens, tree.logprobs, tree.kept))
    assert_same(reported, (chain.tokens, chain.logprobs, chain.kept))
    assert (tree.logprobs.token_ids[:, 3] == -1).all()


def test_filters_come_before_the_cut():
    logits = np.log([0.4, 0.3, 0.2, 0.1]).astype(np.float32)
    probs = jsampler.draft(KEY, logits, SamplingParams(top_p=0.5), step=0, max_probs=2).probs
    np.testing.assert_allclose(probs.probs, [4 / 7, 3 / 7], 1e-6)
