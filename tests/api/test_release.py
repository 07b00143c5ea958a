"""Every name, seed and pickle of both releases still works, except for the names that the changelog removes.

Their output layers open in `test_output_layer.py`, here and in `tests/torch/`.
"""

import ast
import importlib
import importlib.util
import json
import os
import pathlib
import pickle

import jax
import numpy as np
import pytest

import jsampler
from tests.api import release_calls
from tests.cases import run_python, thorough

FOLDER = pathlib.Path(__file__).with_name("release")
RECORDED, LATER = (json.loads((FOLDER / name).read_text("utf-8")) for name in ("recorded.json", "7d5667b.json"))
RESULTS = RECORDED["results"] | LATER["results"]
CALLS = release_calls.CALLS | release_calls.LATER_CALLS
FIRST, *OTHERS = CALLS
REMOVED = {"Generate", "LogitsProcessor"}  # From `jsampler.torch`.
UPGRADE = r"transformers\.enable"

# The functions whose `**options` were the keywords of another, less those that they refused.
NO_EXTRAS = {"num_logprobs", "logprobs_mode", "return_kept", "max_kept"}
OPTIONS_OF = {
    "sample_from_hidden": ("sample", set()),
    "screen_candidates": ("sample", set()),
    "choose_screen": ("sample", set()),
    "sample_with_redraw": ("sample", NO_EXTRAS),
    "redraw_logits": ("process_logits", set()),
}


def stored(name):
    return pickle.loads((FOLDER / name).read_bytes())


@pytest.mark.parametrize("name", [FIRST, *thorough(*OTHERS)])
def test_a_seed_keeps_its_tokens(compiled, name):
    assert release_calls.as_lists(CALLS[name](implementation=compiled)) == RESULTS[name]


def with_options_spelt_out(signatures, name):
    arguments = signatures[name]
    if name not in OPTIONS_OF:
        return arguments
    other, refused = OPTIONS_OF[name]
    options = [x for x in signatures[other] if x[1] == "KEYWORD_ONLY" and x[0] not in refused]
    return [x for x in arguments if x[1] != "VAR_KEYWORD"] + options


@pytest.mark.parametrize("recorded", [RECORDED, LATER], ids=["e25fb9a", "7d5667b"])
@pytest.mark.parametrize("module", ["jsampler", "jsampler.torch"])
def test_every_name_takes_the_arguments_that_it_took(module, recorded):
    if module.endswith("torch"):
        pytest.importorskip("torch")
    signatures = release_calls.signatures(importlib.import_module(module))
    for name in recorded["signatures"][module]:
        if name in REMOVED:
            with pytest.raises(ImportError, match=UPGRADE):
                getattr(importlib.import_module(module), name)
            continue
        released = with_options_spelt_out(recorded["signatures"][module], name)
        positional = [argument for argument in released if argument[1] != "KEYWORD_ONLY"]
        assert signatures[name][: len(positional)] == positional, name
        assert all(argument in signatures[name] for argument in released), name
        assert all(has_default for *_, has_default in (x for x in signatures[name] if x not in released)), name


@pytest.mark.parametrize("name", LATER["documented"])
def test_every_documented_name_is_there(name):
    """A plug-in is read and not imported, since that needs its engine. `tests/engines/` runs them."""
    module, _, member = name.rpartition(".")
    if module.startswith("jsampler.engines"):
        source = pathlib.Path(importlib.util.find_spec(module).origin).read_text("utf-8")
        assert member in [getattr(node, "name", None) for node in ast.parse(source).body]
    elif member not in REMOVED:
        assert member in pytest.importorskip(module, exc_type=ImportError).__all__


def test_a_seed_keeps_its_tokens_in_pytorch_at_position_0():
    torch, jt = pytest.importorskip("torch"), pytest.importorskip("jsampler.torch")
    high, low = release_calls.KEYS[1].tolist()
    tokens = jt.sample(high << 32 | low, torch.tensor(release_calls.FIRST), position=0).tokens
    assert tokens.tolist() == RESULTS["one key"]


@pytest.mark.parametrize(
    ("name", "make"),
    [("jax.pickle", release_calls.jax_objects), ("7d5667b.jax.pickle", release_calls.later_jax_objects)],
)
def test_pickles_for_jax(name, make):
    old, fresh = stored(name), make()
    assert jax.tree.structure(old) == jax.tree.structure(fresh)
    jax.tree.map(np.testing.assert_array_equal, old, fresh)
    assert type(old["others"][0]) is type(fresh["others"][0])


@pytest.mark.parametrize(
    ("name", "make"),
    [("torch.pickle", release_calls.torch_objects), ("7d5667b.torch.pickle", release_calls.later_torch_objects)],
)
def test_pickles_for_pytorch(name, make):
    torch, jt = pytest.importorskip("torch"), pytest.importorskip("jsampler.torch")
    old, fresh = stored(name), make()
    route, *removed = old["others"]
    assert type(route) is jt.Route and route == fresh["route"]
    logits = torch.linspace(0, 4, 40)[None]
    results = [
        jt.sample(0, logits, x["params"], history=x["history"], num_logprobs=1, position=0) for x in (old, fresh)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(old["history"].operands(), fresh["history"].operands())
    assert removed
    for instance in removed:
        assert type(instance).__name__ in REMOVED and isinstance(instance.seed, int)
        with pytest.raises(ImportError, match=UPGRADE):
            instance(torch.zeros(1, 1), logits)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["torch.pickle", "7d5667b.torch.pickle", "7d5667b.removed.pickle"])
def test_a_pickle_opens_before_anything_is_imported(name):
    pytest.importorskip("torch")
    env = {**os.environ, "PYTHONPATH": str(pathlib.Path(jsampler.__file__).parents[1])}
    run_python("import pickle, sys; assert pickle.load(open(sys.argv[1], 'rb'))", FOLDER / name, env=env)
