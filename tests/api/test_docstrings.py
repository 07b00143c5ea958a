"""Each public function's docstring has its arguments, its result and an example, and every example runs."""

import doctest
import importlib
import importlib.util
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler

GLOBALS = {"jax": jax, "jnp": jnp, "np": np, "jsampler": jsampler}
MODULES = [jsampler]
if importlib.util.find_spec("torch"):
    GLOBALS |= {"torch": importlib.import_module("torch"), "jt": importlib.import_module("jsampler.torch")}
    MODULES.append(GLOBALS["jt"])
    if importlib.util.find_spec("transformers"):
        import transformers

        from jsampler.engines import transformers as plug_in

        GLOBALS |= {"transformers": transformers, "enable": plug_in.enable, "disable": plug_in.disable}
        MODULES.append(plug_in)

PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
QUICK = {"jsampler.sample", "jsampler.rejection_sample", "jsampler.token_logprobs", "jsampler.exponential_noise"}


def examples():
    """A class brings those of its methods."""
    for name, value in PUBLIC.items():
        for test in doctest.DocTestFinder().find(value, name, globs=GLOBALS):
            if test.examples:
                yield pytest.param(test, id=test.name, marks=[] if name in QUICK else pytest.mark.thorough)


@pytest.mark.parametrize("example", list(examples()))
def test_example(example):
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def described_arguments(docstring):
    """An entry of `Args:` may name several, over more than one line."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", docstring, re.M)
    entries = re.findall(r"^  (\S[\w\s,*]*):", section[1], re.M) if section else []
    return set(re.findall(r"\w+", " ".join(entries)))


@pytest.mark.parametrize(
    "name", [name for name, value in PUBLIC.items() if callable(value) and not inspect.isclass(value)]
)
def test_a_docstring_is_whole(name):
    docstring, signature = inspect.getdoc(PUBLIC[name]) or "", inspect.signature(PUBLIC[name])
    assert described_arguments(docstring) == set(signature.parameters)
    assert signature.return_annotation in (None, "None") or re.search("^(Returns|Yields):", docstring, re.M)
    assert any(not example.options.get(doctest.SKIP) for example in doctest.DocTestParser().get_examples(docstring))
