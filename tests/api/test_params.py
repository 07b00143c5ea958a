"""Parameters as requests bring them."""

import doctest
import importlib

import jax.numpy as jnp
import numpy as np
import pytest

import jsampler


@pytest.fixture(params=["jsampler", "jsampler.torch"])
def params(request):
    if request.param.endswith("torch"):
        pytest.importorskip("torch")
    return importlib.import_module(request.param).SamplingParams


def test_none_is_the_default(params):
    assert params(None, None, None, None, None, None, None) == params()
    assert params(top_k=[None, 5], top_p=(0.5, None)) == params(top_k=[0, 5], top_p=[0.5, 1])
    assert params(top_k=5).replace(top_k=None) == params()


def test_stack_gives_a_row_for_each(params):
    stacked = params.stack([params(0.5, top_k=7), None, params(presence_penalty=2)])
    assert stacked.temperature.tolist() == [0.5, 1, 1]
    assert (stacked.top_k.tolist(), stacked.presence_penalty.tolist()) == ([7, 0, 0], [0, 0, 2])
    assert params.stack([]).top_p.shape == (0,)
    with pytest.raises(ValueError, match=r"top_k of item 1 has shape \(2,\)"):
        params.stack([params(), params(top_k=[1, 2])])
    with pytest.raises(TypeError, match="item 0"):
        params.stack([{"top_k": 1}])


def test_host_values_compare_and_hash_by_value(params):
    assert len({params(0.5, 3), params(np.float32(0.5), np.int64(3)), params(0.5, 3, min_p=-0.0)}) == 1
    assert len({params(0.5), params([0.5]), params(0.25), params(0.5, 1)}) == 4
    assert params() != "params"


def test_device_values_compare_by_identity():
    first, second = (jsampler.SamplingParams(jnp.ones(2)) for _ in range(2))
    assert len({first, first, second}) == 2
    assert jsampler.SamplingParams.stack([jsampler.SamplingParams(jnp.float32(2)), None]).temperature.tolist() == [2, 1]


def test_minus_one_logprobs_are_the_whole_vocabulary(implementation):
    logits = np.float32([[1, 3, 2, np.nan]])
    result = jsampler.sample(
        jsampler.seed_keys(0), logits, vocab_size=3, num_logprobs=-1, implementation=implementation
    )
    assert result.logprobs.token_ids[0, 1:].tolist() == [1, 2, 0]
    np.testing.assert_allclose(np.exp(result.logprobs.values[0, 1:]).sum(), 1, rtol=1e-5)


def test_the_examples_of_the_shared_methods():
    examples = doctest.DocTestFinder().find(jsampler.params.Fields, globs={"jsampler": jsampler})
    results = [doctest.DocTestRunner().run(example) for example in examples]
    assert sum(result.attempted for result in results) == 2 and not any(result.failed for result in results)
