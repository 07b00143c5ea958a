"""`vllm serve` on a GPU, with SmolLM2-135M-Instruct. The servers start side by side, which takes minutes."""

import importlib.util
import os
import pathlib
import re

import pytest

from tests.engines.vllm_server import PLUG_IN, PROMPTS, Server, load

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="a server with the kernels needs a GPU"),
]

STRICT = ["--jit-monitor-mode=error"]
GREEDY = {
    "plain": {},
    "logprobs": dict(logprobs=3),
    "penalties": dict(repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5),
    "bias": dict(logit_bias={260: -50.0, 1296: 4.0}),
    "allowed ids": dict(allowed_token_ids=[*range(250, 400)]),
    "bad words": dict(bad_words=["three four", "Paris"]),
    "min_tokens": dict(min_tokens=24, stop_token_ids=[30, 198]),
    "grammar": dict(structured_outputs={"regex": "[a-m ]{40}"}),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = pathlib.Path(os.environ.get("JSAMPLER_TEST_LOGS") or tmp_path_factory.mktemp("logs"))
    ngram = '--speculative-config={"method": "ngram", "num_speculative_tokens": 3}'
    # In float32, the model's own logits are the screen's to within rounding.
    screen = ['--additional-config={"jsampler": {"screen": true}}', '--hf-overrides={"head_dtype": "float32"}']
    checked = dict(VLLM_GPU_SYNC_CHECK="error")
    started = {
        "stock": Server(folder / "stock.log"),
        "plain": Server(folder / "plain.log", *PLUG_IN, *STRICT, **checked),
        "screen": Server(folder / "screen.log", *PLUG_IN, *STRICT, *screen, "--enable-sleep-mode", **checked),
        # A cache of about 3,000 tokens makes the scheduler preempt.
        "soak": Server(folder / "soak.log", *PLUG_IN, *STRICT, ngram, cache_bytes=2**26, **checked),
    }
    yield started
    for server in started.values():
        server.stop()


def assert_all_fused(server):
    counts = server.counts()
    assert counts["fused_steps"] > 0
    assert counts["handed_back_steps"] == counts["late_kernels"] == counts["flagged_rows"] == 0


def test_the_log_names_the_route_and_jax_stays_off(servers):
    server = servers["plain"].ready()
    assert re.search(r"route: GPU kernels on .*\n.*prepared \d+ kernels, .* in [\d.]+ s", server.log.read_text())
    assert server.counts()["fused_steps"] == 0 and not server.call("probe")["jax_has_started"]


@pytest.mark.parametrize("option", GREEDY)
def test_greedy_texts_are_the_stock_ones(servers, option):
    for prompt in PROMPTS:
        ours, stock = (
            servers[name].ready().complete(prompt, temperature=0, **GREEDY[option]) for name in ("plain", "stock")
        )
        assert ours["token_ids"] == stock["token_ids"]
        if ours["logprobs"]:
            assert ours["logprobs"]["token_logprobs"] == pytest.approx(stock["logprobs"]["token_logprobs"], abs=1e-4)


def test_a_seeded_request_repeats(servers):
    server, request = servers["plain"].ready(), dict(temperature=1.2, top_p=0.95, repetition_penalty=1.1)
    first, again, other = (server.complete(PROMPTS[3], seed=seed, **request)["token_ids"] for seed in (5, 5, 6))
    assert first == again != other


def test_a_mixed_load_compiles_nothing_and_never_waits_for_the_device(servers):
    server = servers["plain"].ready()
    assert load(server, seconds=8)[0] > 64
    assert_all_fused(server)


def test_the_screen_draws_the_tokens_of_the_whole_layer_through_sleep_and_new_weights(servers):
    server = servers["screen"].ready()

    def texts():
        """Raw logprobs need every logit, so those requests are not screened."""
        requests = [dict(temperature=0), dict(seed=1, top_k=20, top_p=0.8, min_tokens=9, repetition_penalty=1.2)]
        before = server.counts()["screened_steps"]
        whole = [server.complete(PROMPTS[3], logprobs=0, **request)["token_ids"] for request in requests]
        assert server.counts()["screened_steps"] == before
        assert [server.complete(PROMPTS[3], **request)["token_ids"] for request in requests] == whole
        assert server.counts()["screened_steps"] >= before + sum(map(len, whole))
        return whole

    first = texts()
    server.call("train")
    assert texts() != first
    server.ask("/sleep?level=2", {})
    server.ask("/wake_up", {})
    server.call("reload_weights")
    assert texts() == first
    load(server, seconds=4, clients=8)
    assert_all_fused(server)


def test_a_soak_with_aborts_preemption_and_drafts(servers):
    server = servers["soak"].ready()
    sent, aborted = load(server, seconds=20)
    before = server.call("probe")
    more = load(server, seconds=int(os.environ.get("JSAMPLER_SOAK_SECONDS", "160")))
    after = server.call("probe")
    preempted, accepted = server.metric("num_preemptions_total"), server.metric("spec_decode_num_accepted_tokens_total")
    print(f"{sent + more[0]} requests, {aborted + more[1]} aborted, {preempted} preempted, {accepted} drafts accepted")
    print(server.counts(), before, after)
    assert aborted and preempted and accepted
    assert_all_fused(server)
    # The allocators still meet a new size of batch now and then.
    assert after["device_bytes"] - before["device_bytes"] < 2**25
    assert after["host_bytes"] - before["host_bytes"] < 2**25
    assert "ERROR" not in server.log.read_text()
