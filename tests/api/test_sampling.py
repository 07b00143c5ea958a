"""`sample`: its distribution, its behaviour under JAX's transformations, and bad rows."""

import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import SamplingParams, Status
from jsampler._cli.logit_files import model_logits
from tests import oracle
from tests.cases import FALSE_ALARM, assert_same, chi_square, mixed_batch, thorough

KEY = np.array([0, 7], np.uint32)
ZIPF = (-1.1 * np.log(np.random.default_rng(0).permutation(300) + 1)).astype(np.float32)


def frequencies(logits, params, implementation):
    tokens = jsampler.sample(KEY, np.tile(logits, (20_000, 1)), params, implementation=implementation).tokens
    return np.bincount(tokens, minlength=len(logits))


@pytest.mark.parametrize(
    "params",
    [{}, dict(temperature=0.6, top_k=50), dict(min_p=0.01), *thorough(dict(top_p=0.93), dict(top_k=200, top_p=0.95))],
)
def test_distribution(compiled, params):
    exact = oracle.Row(ZIPF, oracle.Request(**params)).probs
    assert chi_square(frequencies(ZIPF, SamplingParams(**params), compiled), exact) > FALSE_ALARM


@pytest.mark.thorough
@pytest.mark.parametrize("planted", [dict(temperature=1.04), dict(top_k=225)])
def test_the_distribution_test_catches_a_planted_bias(planted):
    exact = oracle.Row(ZIPF, oracle.Request()).probs
    assert chi_square(frequencies(ZIPF, SamplingParams(**planted), "xla"), exact) < FALSE_ALARM


def test_ties_split_evenly_at_a_low_temperature(compiled):
    logits = np.where(np.arange(300) < 2, np.float32(30), 0)
    assert chi_square(frequencies(logits, SamplingParams(1e-5), compiled), logits > 0) > FALSE_ALARM


def test_real_logits(implementation):
    logits, requests = model_logits().logits, [(0.9, 50, 0.9), (1.0, 0, 0.9), (1.3, 0, 1.0), (1.0, 1000, 0.99)]
    for position, request in enumerate(requests * 2):
        tokens = jsampler.sample(
            KEY, logits, SamplingParams(*request), position=position, implementation=implementation
        )
        rows = [oracle.Row(row, oracle.Request(*request)) for row in logits]
        assert tokens.tokens.tolist() == [row.draw(oracle.threefry(KEY, 0, i), position) for i, row in enumerate(rows)]


def test_bad_rows_are_flagged_and_harm_no_other(implementation):
    inf, nan = np.inf, np.nan
    rows = [
        ([0, nan, 90, 1, nan], 1.0, 2, Status.NON_FINITE),
        ([5, inf, 0, inf, 0], 1.0, 1, Status.NON_FINITE),
        ([inf, 0, 0, 90, nan], 1.0, 3, Status.OK),  # The +inf is masked, and the NaN is padding.
        ([-inf, -inf, -inf, -inf, 1], 1.0, 0, Status.EMPTY),
        ([nan, nan, nan, nan, 0], 1.0, 0, Status.EMPTY | Status.NON_FINITE),
        ([0, 1, 1, 0, 0], nan, 1, Status.BAD_PARAMS),
        ([0, 1, 2, 0, 0], -1.0, 2, Status.BAD_PARAMS),
        ([-0.0, 0.0, -1, -1, 0], 0.0, 0, Status.OK),
        ([-3e38, 3e38, -inf, 0, 0], 1.0, 1, Status.OK),
    ]
    logits, temperature, tokens, status = map(np.array, zip(*rows, strict=True))
    result = jsampler.sample(
        KEY, logits.astype(np.float32), SamplingParams(jnp.asarray(temperature)), vocab_size=4,
        mask=np.arange(45).reshape(9, 5) != 10, implementation=implementation,
    )  # fmt: skip
    assert (result.tokens.tolist(), result.status.tolist()) == (tokens.tolist(), status.tolist())
    assert result.logprobs is None and result.kept is None


def test_a_traced_penalty_without_a_history_is_a_bad_parameter(implementation):
    params = SamplingParams(repetition_penalty=jnp.array([1.0, 1.2]))
    result = jsampler.sample(KEY, np.zeros((2, 300), np.float32), params, implementation=implementation)
    assert result.status.tolist() == [0, Status.BAD_PARAMS] and result.tokens[1] == 0


def test_a_request_does_not_depend_on_its_slot_or_its_batch(implementation):
    batch = mixed_batch(0, 6, 300, extras=("history", "bits"))
    del batch.options["vocab_size"]

    def run(keys, logits, params, position, options):
        return jsampler.sample(keys, logits, params, position=position, implementation=implementation, **options)

    arguments = batch.keys, batch.logits, batch.params, batch.positions, batch.options
    together = run(*arguments)
    assert_same(jax.vmap(run)(*arguments), together)
    backwards = run(*jax.tree.map(lambda x: x[::-1], arguments))
    assert_same(jax.tree.map(lambda x: x[::-1], backwards), together)


@pytest.mark.thorough
def test_vmap_over_keys_alone(implementation):
    keys, run = (
        jax.random.split(jax.random.key(0), 5),
        functools.partial(jsampler.sample, implementation=implementation),
    )
    assert_same(jax.vmap(lambda key: run(key, ZIPF))(keys), run(keys, np.tile(ZIPF, (5, 1))))


@pytest.mark.parametrize("shape", [(0, 300), (2, 0, 300)])
def test_an_empty_batch(implementation, shape):
    result = jsampler.sample(KEY, np.zeros(shape, np.float32), num_logprobs=2, implementation=implementation)
    assert (result.tokens.shape, result.logprobs.values.shape) == (shape[:-1], (*shape[:-1], 3))


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_a_lone_row(self):
        result = self.variant(jsampler.sample)(KEY, ZIPF, SamplingParams(0.8, 20))
        self.assertEqual(result.tokens.shape, ())
        self.assertEqual(result.tokens, oracle.Row(ZIPF, oracle.Request(0.8, 20)).draw(KEY))


def test_new_values_never_retrace():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(key, params, position):
        return jsampler.sample(key, ZIPF, params, position=position).tokens

    assert run(jax.random.key(0), SamplingParams(0), 0) == ZIPF.argmax()
    for params in (SamplingParams(0.7, 50, 1), SamplingParams(jnp.asarray(0.5), np.int64(3), np.float64(0.9), 0)):
        run(jax.random.key(1), params, 5)


def test_sampling_inside_a_differentiated_function():
    def loss(logits):
        return logits[jsampler.sample(KEY, logits, SamplingParams(top_p=0.9)).tokens]

    assert jax.grad(loss)(jnp.asarray(ZIPF)).sum() == 1


def test_importing_touches_nothing():
    code = """
import os, sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values), dict(os.environ)
import jsampler
assert not xla_bridge.backends_are_initialized() and "torch" not in sys.modules
assert all(jax.config.values[name] == value for name, value in before[0].items()) and dict(os.environ) == before[1]
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("function", ["sample", *thorough("draft", "rejection_sample")])
def test_without_truncation_a_filter_is_a_bad_parameter(implementation, function):
    logits = np.random.default_rng(0).normal(size=(5, 9000)).astype(np.float32)
    arguments = (np.stack([logits] * 2, 1), [[0]] * 5, None) if function == "rejection_sample" else (logits,)
    step = {"step": 0} if function == "draft" else {}
    run = functools.partial(getattr(jsampler, function), jax.random.key(0), *arguments, **step)
    params = SamplingParams([0.9, 0, 1, 1, 1], [0, 0, 5, 0, 0], [1, 1, 1, 0.9, 1], [0, 0, 0, 0, 0.1])
    result = run(params, truncate=False, implementation=implementation)
    assert result.status.tolist() == [0, 0, *[jsampler.Status.BAD_PARAMS] * 3]
    assert_same(result.tokens, run(SamplingParams([0.9, 0, 0, 0, 0]), implementation="xla").tokens)
    assert result.tokens.reshape(5, -1)[1:, 0].tolist() == logits[1:].argmax(1).tolist()


def test_host_parameters_show_whether_to_compile_the_filters():
    def has_filters(params):
        return "top_k" in str(jax.make_jaxpr(lambda x: jsampler.sample(jax.random.key(0), x, params))(np.ones(9000)))

    assert not has_filters(SamplingParams(0.9, -1))
    assert all(map(has_filters, (SamplingParams(top_p=0.9), jax.device_put(SamplingParams()))))
