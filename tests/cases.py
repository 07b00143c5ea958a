"""Random mixed batches, as the library's arguments and as the oracle's requests."""

import dataclasses
import functools
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jsampler
from jsampler.params import FIELDS
from tests import oracle

FALSE_ALARM = 1e-4  # Of each statistical check. The seeds are fixed, so a test that passes once always does.
OPTIONAL = {"top_n_sigma": [0, 0.25, 1, 2, 5], "soft_cap": [0, 30, 50, 1e6], "compound_penalty": [1, 2, 0.5]}


def thorough(*cases):
    """Parameters that the default run leaves out. A tuple holds several arguments."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.thorough) for case in cases]


def capture(graph):
    """In PyTorch's default mode, a capture fails whenever XLA's monitor thread happens to query a stream."""
    return pytest.importorskip("torch").cuda.graph(graph, capture_error_mode="thread_local")


def assert_most_compared(compared, total):
    """A test that skips the rows that are too close to call must not skip over half of them."""
    assert compared >= max(1, total // 2), f"only {compared} of {total} rows were compared"


def run_python(code, *arguments, env=None):
    """Runs `code` in a new process, which must succeed."""
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def chi_square(counts, probs):
    """The p-value of `counts` under `probs`. Cells that expect fewer than 10 are pooled."""
    counts, expected = np.ravel(counts), np.ravel(probs) / np.sum(probs) * np.sum(counts)
    if counts[expected == 0].any():
        return 0.0
    rare = expected < 10
    counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    return scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


def random_row(rng, width, faults):
    kind = rng.integers(7)
    row = rng.normal(size=width) * rng.choice([0.3, 1, 4])
    if kind == 0:
        row = np.round(row)
    elif kind == 1:
        row = np.full(width, rng.choice([0.0, -0.0, 7.5, -3e5]))
    elif kind == 2:
        row = -1.3 * np.log(rng.permutation(width) + 1.0) + 20
    elif kind == 3:
        row[rng.random(width) < rng.choice([0.5, 0.99])] = -np.inf
    elif kind == 4:
        row = np.sort(row)[:: rng.choice([1, -1])]
    if faults and rng.random() < 0.2:
        row = row.copy()
        row[rng.integers(width, size=2) if rng.random() < 0.7 else slice(None)] = rng.choice([np.nan, np.inf, -np.inf])
    return row


@dataclasses.dataclass
class Batch:
    seeds: np.ndarray
    positions: np.ndarray
    logits: np.ndarray
    requests: list
    masks: np.ndarray | None
    options: dict
    fields: tuple = FIELDS

    @functools.cached_property
    def keys(self):
        return jsampler.seed_keys(self.seeds)

    @functools.cached_property
    def words(self):
        return np.asarray(jax.random.key_data(self.keys))

    @property
    def params(self):
        return jsampler.SamplingParams(
            **{name: jnp.array([getattr(r, name) for r in self.requests]) for name in self.fields}
        )

    def row(self, i):
        return oracle.Row(self.logits[i], self.requests[i], None if self.masks is None else self.masks[i])


def mixed_batch(
    seed, rows, width, *, slots=(), dtype=jnp.float32, vocab_size=None, extras=(), window=None, faults=True
):
    """`extras` holds any of "history", "dense", "sparse", "bool", "bits" and the optional parameters.

    Penalties and biases are short binary fractions, so that they tie in float32 exactly when they do in float64.
    """
    rng, vocab, options = np.random.default_rng(seed), vocab_size or width, {"vocab_size": vocab_size}
    logits = np.stack([random_row(rng, width, faults) for _ in range(rows * int(np.prod(slots)))])
    logits = (np.round(logits * 1024) / 1024 if extras else logits).reshape(rows, *slots, width)
    logits[..., vocab:] = rng.choice([np.nan, 1e4, np.inf])
    with np.errstate(over="ignore"):
        logits = logits.astype(dtype)
    likely = np.argsort(-np.nan_to_num(logits.astype(np.float32)).reshape(rows, -1, width)[:, 0, :vocab])[:, :6]

    def some_ids(count):
        ids = np.where(rng.random((rows, count)) < 0.5, rng.integers(-2, vocab + 2, (rows, count)), -1)
        return np.where(ids == -1, rng.permuted(np.resize(likely.T, (count, rows)).T, axis=1), ids)

    requests = []
    for _ in range(rows):
        request = oracle.Request(
            np.float32(rng.choice([0, 0.05, 0.7, 1, 1, 1.3, 5])),
            int(rng.choice([0, 0, 0, -1, 1, 5, 50, 64, 65, 128, 129, 300, vocab // 3, vocab - 1, vocab])),
            np.float32(rng.choice([1, 1, 1, 0, 0.0137, 0.5311, 0.9013, 0.9871])),
            np.float32(rng.choice([0, 0, 0, 0, 1e-4, 0.05, 1])),
            vocab_size=vocab_size, window=window,
        )  # fmt: skip
        if faults and rng.random() < 0.1:
            setattr(
                request, rng.choice(["temperature", "top_p", "min_p"]), np.float32(rng.choice([np.nan, -1, np.inf]))
            )
        requests.append(request)
    if "history" in extras:
        prompts, outputs = some_ids(7), some_ids(9)
        options["history"] = jsampler.History.from_tokens(prompts, outputs, vocab, window=window)
        for request, prompt, output in zip(requests, prompts, outputs, strict=True):
            request.prompt, request.output = tuple(prompt), tuple(output)
            request.repetition_penalty = rng.choice([1.0, 2.0, 0.5, 2.0, 4.0, -1.0 if faults else 1.0])
            request.frequency_penalty, request.presence_penalty = rng.choice([0, 0.25, -0.5, 1.5], 2)
    dense = np.zeros((rows, width), np.float32)
    if "dense" in extras:
        options["bias"] = dense = (rng.integers(-8, 9, (rows, width)) / 4).astype(np.float32)
    if "sparse" in extras:
        options["bias"] = ids, values = some_ids(12), (rng.integers(-20, 21, (rows, 12)) / 4).astype(np.float32)
        np.add.at(dense, (np.arange(rows)[:, None], ids % width), np.where((ids >= 0) & (ids < vocab), values, 0))
    for request, bias in zip(requests, dense, strict=True):
        request.bias = bias
    masks = None
    if {"bool", "bits"} & set(extras):
        masks = rng.random(logits.shape) < rng.choice([1, 0.9, 0.5, 0.01], (rows, *slots, 1))
        padded = np.pad(masks, [(0, 0)] * (masks.ndim - 1) + [(0, -width % 32)])
        options["mask"] = masks if "bool" in extras else np.packbits(padded, -1, "little").view(np.int32)
    seeds, positions = rng.integers(2**63, size=rows), rng.integers(2**31 - 99, size=rows).astype(np.int32)
    optional = tuple(name for name in OPTIONAL if name in extras)
    for name, request in itertools.product(optional, requests):
        setattr(request, name, -1.0 if faults and rng.random() < 0.05 else float(rng.choice(OPTIONAL[name])))
    return Batch(seeds, positions, logits, requests, masks, options, FIELDS + optional)


def with_drafts(batch, seed, *, probs=True):
    """Draft tokens, their probabilities and their counts: mostly plausible, and sometimes not."""
    rng, (rows, slots, width) = np.random.default_rng(seed), batch.logits.shape
    tokens, q = np.zeros((rows, slots - 1), np.int32), np.zeros((rows, slots - 1, width), np.float32)
    for i, j in np.ndindex(tokens.shape):
        row = oracle.Row(batch.logits[i, j], batch.requests[i], None if batch.masks is None else batch.masks[i, j])
        weights = row.probs * np.exp(rng.normal(size=width) * 0.7) + 0.02 / width
        q[i, j] = weights = weights / weights.sum()
        drawn, coupled = rng.choice(width, p=weights), row.draw(batch.words[i], int(batch.positions[i]) + j)
        tokens[i, j] = rng.choice([drawn, coupled, -1, width + 3], p=[0.45, 0.5, 0.025, 0.025])
        if rng.random() < 0.05:
            q[i, j, rng.integers(width)] = np.nan
    counts = np.where(rng.random(rows) < 0.6, slots - 1, rng.integers(slots, size=rows)).astype(np.int32)
    return tokens, q if probs else None, counts


def assert_same(actual, expected):
    """Results agree: integers exactly, and floats to rounding."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5 if (a < 0).any() else 1e-12, err_msg=str(path))
        else:
            np.testing.assert_array_equal(a, b, err_msg=str(path))
