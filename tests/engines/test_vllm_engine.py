"""The whole of vLLM on SmolLM2-135M-Instruct, on the CPU, with the plug-in and without. An engine takes minutes."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed: .ci/engines runs these"),
]

PLUG_IN = {"worker_extension_cls": "jsampler.engines.vllm.Extension"}


def speculation(method):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "rejection_sample_method": method}}


def serve(folder, options):
    command = [sys.executable, "-m", "tests.engines.vllm_serve", folder / "out.json", json.dumps(options)]
    subprocess.run(command, check=True, timeout=1800)
    return json.loads((folder / "out.json").read_text())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    results = serve(tmp_path_factory.mktemp("stock"), {})
    texts = [answer["text"] for answer in results["greedy"].values()]
    assert texts.count(texts[0]) == 1, "each option must change the text"
    return results["greedy"]


@pytest.mark.parametrize(
    "options",
    [{}, speculation("standard"), {**speculation("block"), "use_fp64_gumbel": True}],
    ids=["plain", "standard", "block in fp64"],
)
def test_greedy_output_is_stock_and_a_seed_fixes_the_text(stock, options, tmp_path):
    results = serve(tmp_path, {**PLUG_IN, **options})
    assert results["fused_steps"] > 0
    assert results["handed_back_steps"] == results["flagged_rows"] == results["compilations"] == 0
    for name, expected in stock.items():
        assert results["greedy"][name]["tokens"] == expected["tokens"], name
        for ours, theirs in zip(results["greedy"][name]["logprobs"], expected["logprobs"], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
    other_seed, same_seed, _ = results["batch"]
    assert same_seed["tokens"] == results["alone"][0]["tokens"] != other_seed["tokens"]
