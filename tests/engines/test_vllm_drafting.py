"""Runs the checks of `vllm_drafting.py`, each with an engine in a process of its own."""

import importlib.util
import subprocess
import sys

import pytest


@pytest.mark.thorough
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed: .ci/engines runs these")
@pytest.mark.parametrize("kind", ["token", "block", "eagle3", "mtp"])
def test_drafts_and_prompt_logprobs(kind):
    subprocess.run([sys.executable, "-m", "tests.engines.vllm_drafting", kind], check=True, timeout=1800)
