"""The examples in the docs, in the docstrings and in `examples/` run."""

import ast
import doctest
import importlib
import itertools
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import pytest

import jsampler
from examples import continuous_batching as example
from tests.api.test_inputs import compilations
from tests.cases import thorough

ROOT = pathlib.Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
DOCS = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", [ROOT / "README.md", *thorough(*DOCS)], ids=lambda page: page.name)
def test_page(page):
    """A page's blocks share their names, and check themselves with assertions."""
    code = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    for module in {"torch", "transformers"} & set(re.findall(r"^import (\w+)", code, re.M)):
        pytest.importorskip(module)
    assert "assert " in code
    exec(compile(code, str(page), "exec"), {})


MORE_MODULES = "drafting", "history", "trees", "torch.functions", "torch.history", "torch.logprobs"


@pytest.mark.parametrize("module", ["logprobs", "noise", "rejection", "sampling", *thorough(*MORE_MODULES)])
def test_docstrings(module):
    if module.startswith("torch"):
        pytest.importorskip("torch")
    failed, attempted = doctest.testmod(importlib.import_module(f"jsampler.{module}"))
    assert attempted and not failed


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in jsampler.__all__ if not re.search(rf"\b{name}\b", reference)] == []


def lists_printed_by(example):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    out = subprocess.run(
        [sys.executable, ROOT / "examples" / example], env=env, stdout=subprocess.PIPE, text=True, check=True
    )
    return [ast.literal_eval(line.rpartition(": ")[2]) for line in out.stdout.splitlines()]


def test_decode_loop():
    texts = lists_printed_by("decode_loop.py")
    assert [len(text) for text in texts] == [12] * 3 and texts[0] != texts[1]


@pytest.mark.thorough
def test_speech_frame():
    frames = lists_printed_by("speech_frame.py")
    assert [len(frame) for frame in frames] == [16] * 6
    assert all(code < 2048 or (place, code) == (0, 2150) for frame in frames for place, code in enumerate(frame))


@pytest.mark.thorough
def test_tensor_parallel():
    whole, sharded = lists_printed_by("tensor_parallel.py")
    assert whole == sharded and len(whole) == 8


def test_continuous_batching_gives_each_request_its_own_text_and_stops_compiling():
    model, requests = example.make_model(), example.make_requests()
    example.serve(model, example.make_requests()[:1])
    with compilations() as events, mock.patch.object(example, "admit", wraps=example.admit) as admit:
        example.serve(model, requests)
    assert not events
    assert admit.call_count > len(requests)  # Some were preempted.
    for request in requests:
        key, history = jsampler.seed_keys(request.seed), jsampler.History.from_tokens(request.prompt, None, 200)
        for position, (last, token) in enumerate(itertools.pairwise(request.prompt[-1:] + request.output)):
            assert jsampler.sample(key, model[last], request.params, position=position, history=history).tokens == token
            history = history.append(token)
        assert request.is_finished()
