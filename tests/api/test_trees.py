"""`verify_tree` emits what plain sampling does, whatever the tree."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jsampler
from jsampler import SamplingParams, Status
from tests import oracle
from tests.api.test_oracle import names
from tests.cases import assert_most_compared, mixed_batch

KEY, GREEDY = np.array([1, 2], np.uint32), SamplingParams(temperature=0)

CASES = {
    "window": dict(rows=6, width=70, vocab_size=66, slots=(12,), extras=("history", "sparse", "bits"), window=3),
    "root alone": dict(rows=4, width=70, slots=(1,), extras=("history",), window=3),
    "many nodes": dict(rows=3, width=40, slots=(150,), extras=("history", "bool")),
    "wide": dict(rows=2, width=20_001, slots=(5,), dtype=jnp.bfloat16),
}


def grow(batch, i, rng):
    """A random tree in which many nodes hold the token drawn at their parent, and the oracle's row and draw at each."""
    parents, tokens, paths, rows, drawn = [-1], [5], [()], [], []
    for node in range(batch.logits.shape[1]):
        if node:
            parent = -1 if rng.random() < 0.1 else int(rng.integers(max(node - rng.choice([2, 40]), 0), node))
            parents.append(parent)
            tokens.append(drawn[parent] if rng.random() < 0.7 else int(rng.integers(-1, 80)))
            paths.append((*paths[parent], tokens[-1]))
        request = dataclasses.replace(batch.requests[i], output=(*batch.requests[i].output, *paths[node]))
        rows.append(oracle.Row(batch.logits[i, node], request, None if batch.masks is None else batch.masks[i, node]))
        drawn.append(rows[-1].draw(batch.words[i], int(batch.positions[i]) + len(paths[node])))
    return parents, tokens, rows, drawn


def walk(parents, tokens, rows, drawn):
    nodes = [0]
    while rows[nodes[-1]].kept.any():
        children = [c for c in range(1, len(parents)) if (parents[c], tokens[c]) == (nodes[-1], drawn[nodes[-1]])]
        if not children:
            break
        nodes.append(children[0])
    return nodes


@pytest.mark.parametrize("case", names(CASES, quick=["window"]))
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_against_the_oracle(implementation, case, seed):
    batch, rng = mixed_batch(seed, **CASES[case]), np.random.default_rng(seed)
    trees = [grow(batch, i, rng) for i in range(len(batch.logits))]
    result = jsampler.verify_tree(
        batch.keys, batch.logits, [tree[1] for tree in trees], [tree[0] for tree in trees], batch.params,
        position=batch.positions, implementation=implementation, **batch.options,
    )  # fmt: skip
    compared = 0
    for i, tree in enumerate(trees):
        (_, _, rows, drawn), nodes = tree, walk(*tree)
        if not any(rows[node].close for node in nodes):
            padding = [-1] * (len(rows) - len(nodes))
            assert result.nodes[i].tolist() == nodes + padding
            assert result.tokens[i].tolist() == [drawn[node] for node in nodes] + padding
            assert result.num_tokens[i] == len(nodes)
            assert result.status[i] == np.bitwise_or.reduce([rows[node].status for node in nodes])
            compared += 1
    assert_most_compared(compared, len(batch.logits))


@pytest.mark.thorough
def test_a_full_tree_gives_the_text_of_plain_sampling():
    """The model's logits depend on the last token. Every continuation of two tokens is drafted."""
    model, keys = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32), jsampler.seed_keys(np.arange(50))
    parents, tokens = [-1] + [node // 3 for node in range(12)], np.tile([0] + [0, 1, 2] * 4, (50, 1))
    params, history = SamplingParams(frequency_penalty=0.7), jsampler.History.from_tokens(tokens[:, :1], None, 3)
    result = jsampler.verify_tree(keys, model[tokens], tokens, parents, params, history=history, position=7)
    last = tokens[:, 0]
    for depth in range(3):
        last = jsampler.sample(keys, model[np.asarray(last)], params, history=history, position=7 + depth).tokens
        history = history.append(last)
        np.testing.assert_array_equal(result.tokens[:, depth], last)


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 5, 100])
def test_every_draft_of_a_long_path_is_counted(window):
    """A frequency penalty makes the greedy text go round the vocabulary, and one draft left out would break it."""
    count, logits, text = 200, np.linspace(0.5, 0, 7, dtype=np.float32), []
    for _ in range(count):
        text.append(oracle.Row(logits, oracle.Request(frequency_penalty=1, output=tuple(text), window=window)).order[0])
    params = SamplingParams(0, frequency_penalty=1)
    result = jsampler.verify_tree(
        KEY, np.tile(logits, (1, count, 1)), [[0, *text[:-1]]], np.arange(count) - 1, params,
        history=jsampler.History.from_tokens([[]], None, 7, window=window), implementation="xla",
    )  # fmt: skip
    assert result.tokens[0].tolist() == text


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 8])
def test_xla_takes_memory_linear_in_the_nodes(window):
    """One int32 for each pair of nodes would be 8,192 bytes for each node."""
    count, history = 2048, jsampler.History.from_tokens([[1]], None, 8, window=window)
    by_node, logits = jax.ShapeDtypeStruct((1, count), "i4"), jax.ShapeDtypeStruct((1, count, 8), "f4")
    verify = jax.jit(lambda *x, history: jsampler.verify_tree(*x, history=history, implementation="xla"))
    compiled = verify.lower(KEY, logits, by_node, by_node, history=history).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * count


def test_bad_parents_stops_and_slots(implementation):
    logits = np.tile(9 * np.eye(8, dtype=np.float32)[[1, 2, 3]], (6, 1, 1))
    parents = jnp.array([[7, 0, 1], [-1, 0, 2], [-1, 0, 2**31 - 1], [-1, -2, 1], [-1, 0, 1], [-1, 0, 9]])
    result = jsampler.verify_tree(
        KEY, logits, [[0, 1, 2]] * 6, parents, GREEDY, slots=[0, 0, 0, 0, 1, -1], stop_ids=[[], [2]],
        implementation=implementation,
    )  # fmt: skip
    assert result.num_tokens[:5].tolist() == [3, 2, 2, 1, 2]
    assert result.status.tolist() == [0, Status.BAD_PARAMS, Status.BAD_PARAMS, 0, 0, 0]


@pytest.mark.thorough
def test_a_deep_tree_on_a_mesh():
    logits = np.random.default_rng(0).normal(size=(2, 70, 8)).astype(np.float32)
    params, history = SamplingParams(frequency_penalty=0.5), jsampler.History.from_tokens([[1], [2]], None, 8)
    tokens, parents = np.zeros((2, 70), np.int32), np.tile(np.arange(70) - 1, (2, 1))
    for node in range(1, 70):
        tokens[:, node] = jsampler.verify_tree(KEY, logits, tokens, parents, params, history=history).tokens[
            :, node - 1
        ]
    mesh = jax.make_mesh((2, 2), ("b", "v"), devices=jax.devices("cpu"))
    split = jax.device_put(logits, jax.NamedSharding(mesh, jax.P("b", None, "v")))
    result = jsampler.verify_tree(KEY, split, tokens, parents, params, history=history)
    np.testing.assert_array_equal(np.asarray(result.tokens)[:, :-1], tokens[:, 1:])
