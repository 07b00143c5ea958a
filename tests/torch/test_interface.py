"""What `jsampler.torch` offers beside `jsampler`, and what importing it costs."""

import inspect
import os
import pathlib

import pytest

import jsampler
from tests.cases import run_python

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

FUNCTIONS = [name for name in jsampler.__all__ if name in jt.__all__ and inspect.isfunction(getattr(jt, name))]


@pytest.mark.thorough
def test_the_import_leaves_dynamo_out():
    code = "import sys, jsampler.torch; assert 'torch._dynamo' not in sys.modules"
    run_python(code, env={**os.environ, "PYTHONPATH": str(pathlib.Path(jsampler.__file__).parents[1])})


def test_it_has_every_name_that_is_not_about_jax():
    assert set(jsampler.__all__) - set(jt.__all__) == {"choose_implementation", "seed_keys"}
    assert jt.SampleResult is jsampler.SampleResult and jt.FallbackWarning is jsampler.FallbackWarning


@pytest.mark.parametrize("name", FUNCTIONS)
def test_twins_take_the_same_typed_arguments(name):
    in_jax, in_torch = (inspect.signature(getattr(module, name)).parameters for module in (jsampler, jt))
    shared = ["seed" if argument == "key" else argument for argument in in_jax if not argument.endswith("axis_name")]
    assert [argument for argument in in_torch if argument not in ("device", "group")] == shared
    for argument in (*in_jax.values(), *in_torch.values()):
        assert argument.kind is not argument.VAR_KEYWORD and argument.annotation is not argument.empty


def test_token_ids_may_be_lists_as_in_jax():
    logits, ids = 99 * torch.eye(4)[None, :3], [[0, 3]]
    assert jt.token_logprobs(logits[:, 0], ids).tolist() == [[0, -99]]
    assert jt.rejection_sample(0, logits, ids, position=0).tokens.tolist() == [[0, 1, -1]]
    with pytest.raises(ValueError, match="draft_tokens must have rows of one length"):
        jt.rejection_sample(0, logits.expand(2, -1, -1), [[0, 3], [0]], position=0)
