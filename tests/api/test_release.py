"""Every name, seed and pickle of the release still works, except for the names that the changelog removes."""

import importlib
import io
import json
import pathlib
import pickle
import types

import jax
import numpy as np
import pytest

from tests.api import release_calls
from tests.cases import thorough

FOLDER = pathlib.Path(__file__).with_name("release")
RECORDED = json.loads((FOLDER / "recorded.json").read_text("utf-8"))
FIRST, *OTHERS = release_calls.CALLS
REMOVED = {"Generate", "LogitsProcessor"}  # From `jsampler.torch`.


class WithoutRemoved(pickle.Unpickler):
    """The recorded pickle holds a removed class beside those that must still open."""

    def find_class(self, module, name):
        return types.SimpleNamespace if name in REMOVED else super().find_class(module, name)


@pytest.mark.parametrize("name", [FIRST, *thorough(*OTHERS)])
def test_a_seed_keeps_its_tokens(compiled, name):
    assert release_calls.as_lists(release_calls.CALLS[name](implementation=compiled)) == RECORDED["results"][name]


@pytest.mark.parametrize("module", RECORDED["signatures"])
def test_every_name_takes_the_arguments_that_it_took(module):
    if module.endswith("torch"):
        pytest.importorskip("torch")
    signatures = release_calls.signatures(importlib.import_module(module))
    for name, released in RECORDED["signatures"][module].items():
        if name in REMOVED:
            with pytest.raises(ImportError, match=r"transformers\.enable"):
                getattr(importlib.import_module(module), name)
            continue
        positional = [argument for argument in released if argument[1] != "KEYWORD_ONLY"]
        assert signatures[name][: len(positional)] == positional, name
        assert all(argument in signatures[name] for argument in released), name
        assert all(has_default for *_, has_default in (x for x in signatures[name] if x not in released)), name


def test_a_seed_keeps_its_tokens_in_pytorch_at_position_0():
    torch, jt = pytest.importorskip("torch"), pytest.importorskip("jsampler.torch")
    high, low = release_calls.KEYS[1].tolist()
    tokens = jt.sample(high << 32 | low, torch.tensor(release_calls.FIRST), position=0).tokens
    assert tokens.tolist() == RECORDED["results"]["one key"]


def test_pickles_for_jax():
    stored, fresh = pickle.loads((FOLDER / "jax.pickle").read_bytes()), release_calls.jax_objects()
    assert jax.tree.structure(stored) == jax.tree.structure(fresh)
    jax.tree.map(np.testing.assert_array_equal, stored, fresh)
    assert type(stored["others"][0]) is type(fresh["others"][0])


def test_pickles_for_pytorch():
    torch, jt = pytest.importorskip("torch"), pytest.importorskip("jsampler.torch")
    stored = WithoutRemoved(io.BytesIO((FOLDER / "torch.pickle").read_bytes())).load()
    fresh = release_calls.torch_objects()
    assert stored["others"][0] == fresh["route"]
    logits = torch.linspace(0, 4, 40)[None]
    old, new = (
        jt.sample(0, logits, x["params"], history=x["history"], num_logprobs=1, position=0) for x in (stored, fresh)
    )
    torch.testing.assert_close(old, new)
