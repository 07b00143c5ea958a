"""Every program in `examples/` runs, as a user would start it, and prints what it should."""

import ast
import itertools
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.special

import jsampler
from examples import continuous_batching as example
from examples import diffusion
from tests.api.test_docs import ROOT, require_model
from tests.api.test_inputs import compilations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def printed_by(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}  # More threads spin while the cores are busy.
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def lists_printed_by(name):
    return [ast.literal_eval(line.rpartition(": ")[2]) for line in printed_by(name).splitlines()]


def test_every_program_has_a_test():
    programs = [path.stem for path in ROOT.glob("examples/*.py") if '"__main__"' in path.read_text("utf-8")]
    assert programs and [name for name in programs if f"test_{name}" not in globals()] == []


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


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_continuous_batching():
    texts, requests = lists_printed_by("continuous_batching.py"), example.make_requests()
    for text, request in zip(texts, requests, strict=True):
        assert len(text) == request.max_tokens or text[-1] == example.STOP


@pytest.mark.thorough
def test_diffusion():
    texts = lists_printed_by("diffusion.py")
    assert [len(text) for text in texts] == [16] * 2 and min(map(min, texts)) >= 0


@pytest.mark.thorough
def test_an_unmasking_step_equals_its_dense_float64_form():
    rng, key, params = np.random.default_rng(0), jax.random.key(3), jsampler.SamplingParams(0.8, soft_cap=30.0)
    logits = (rng.normal(size=(6, 24, 500)) * rng.uniform(2, 14, (6, 24, 1))).astype(np.float32)
    text = np.where(rng.random((6, 24)) < np.linspace(0, 1, 6)[:, None], diffusion.MASK, 7)  # From no mask to all.
    logprobs = scipy.special.log_softmax(30 * np.tanh(logits.astype(np.float64) / 30) / 0.8, -1)
    tokens = (logprobs - np.log(jsampler.exponential_noise(key, logits.shape, position=5))).argmax(-1)
    confidence = np.exp(np.take_along_axis(logprobs, tokens[..., None], -1)[..., 0])
    entropy = -(np.exp(logprobs) * logprobs).sum(-1)
    proposal = diffusion.propose(key, logits, params, 5)
    for actual, expected in zip(proposal, (tokens, logits.argmax(-1), confidence, entropy), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    def most_confident(row, masked):
        return sorted(masked, key=lambda i: -confidence[row, i])[:4]

    def within_entropy(row, masked):
        chosen = sorted(masked, key=lambda i: entropy[row, i])
        while chosen and entropy[row, chosen].sum() - entropy[row, chosen].max() > 1:
            chosen.pop()
        return chosen

    for rule in (most_confident, within_entropy):
        expected = text.copy()
        for row in range(len(text)):
            chosen = rule(row, np.flatnonzero(text[row] == diffusion.MASK))
            expected[row, chosen] = tokens[row, chosen]
        assert 1 < (expected != text)[-1].sum() < 24
        actual = diffusion.unmask(key, logits, text, params, 5, getattr(diffusion, rule.__name__))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.thorough
def test_generate():
    require_model(MODEL)
    assert "Paris" in printed_by("generate.py", "What is the capital of France?", "--max-tokens=12")


@pytest.mark.thorough
def test_from_hidden():
    require_model(MODEL)
    assert printed_by("from_hidden.py", "Name a bird.", "--tokens=4").endswith("\nthe same\n")


@pytest.mark.thorough
def test_policy_gradient():
    require_model(MODEL)
    out = printed_by("policy_gradient.py", "--rollouts=2", "--tokens=4", "--steps=1")
    assert out.startswith("8 tokens keep")
    assert float(re.search(r"step 0: ratio (\S+),", out)[1]) == pytest.approx(1, abs=1e-3)


@pytest.mark.thorough
def test_grpo():
    """Each batch of rollouts gets two steps, so the second is after an update."""
    pytest.importorskip("trl", reason="trl is not installed: .ci/engines runs this")
    require_model(MODEL)
    steps = re.findall(r"(\d+) overflowed, ratio from (\S+) to (\S+)", printed_by("grpo.py"))
    overflowed, least, most = np.array(steps, float).T
    assert overflowed.all() and (np.maximum(1 - least, most - 1) < 1e-3).tolist() == [True, False] * 2


@pytest.mark.thorough
def test_speculative():
    """A model that drafts for itself has every draft accepted, if its short list holds all that top-p keeps."""
    require_model(MODEL)
    options = "--drafts=2", "--max-tokens=6", "--temperature=0.7", "--top-p=0.5", "--two-bits"
    out = printed_by("speculative.py", f"--target={MODEL}", *options)
    assert re.findall(r"(\w+): 3.00 tokens per round", out) == ["token", "block", "coupled"]
