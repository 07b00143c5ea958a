"""Starts `vllm serve` on loopback, in its usual several processes, and talks to it over HTTP."""

import concurrent.futures
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

MODEL = os.environ.get("JSAMPLER_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPTS = [
    "One two three four. One two three four. One two",
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, there was a",
]
PLUG_IN = [
    "--worker-extension-cls=tests.engines.vllm_worker.Probe",
    "--middleware=jsampler.engines.vllm_metrics.Metrics",
]

_PRIVATE = dict(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_HOST_IP="127.0.0.1")
_PRIVATE |= dict(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VLLM_SERVER_DEV_MODE="1")
_QUICK_START = [
    "--max-model-len=512",
    "--max-num-seqs=64",
    "--gpu-memory-utilization=0.05",
    '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}',
    '--kernel-config={"enable_cutedsl_warmup": false, "enable_flashinfer_autotune": false}',
    "--no-enable-prefix-caching",
    "--disable-uvicorn-access-log",
]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, log, *arguments, cache_bytes=2**30, **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.log, self.url = log, f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--host=127.0.0.1"]
        command += [f"--port={port}", f"--kv-cache-memory-bytes={cache_bytes}", *_QUICK_START, *arguments]
        environment = {**os.environ, **_PRIVATE, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", **environment}
        with log.open("w") as out:
            self.process = subprocess.Popen(command, env=environment, stdout=out, stderr=out, start_new_session=True)

    def ready(self, seconds=400):
        for _ in range(seconds):
            assert self.process.poll() is None, self.log.read_text()[-6000:]
            try:
                self.ask("/health")
                return self
            except OSError:
                time.sleep(1)
        raise TimeoutError(self.log.read_text()[-6000:])

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            return _DIRECT.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            with error:
                raise AssertionError(f"{body}: {error.read()}\n{self.log.read_text()[-6000:]}") from None

    def ask(self, path, body=None):
        with self.open(path, body) as answer:
            return answer.read().decode()

    def complete(self, prompt, max_tokens=32, **options):
        body = dict(prompt=prompt, max_tokens=max_tokens, return_token_ids=True, **options)
        return json.loads(self.ask("/v1/completions", body))["choices"][0]

    def call(self, method):
        return json.loads(self.ask("/collective_rpc", {"method": method}))["results"][0]

    def counts(self):
        return {
            name: int(n) for name, n in re.findall(r"jsampler_(\w+)_total{.*} (\d+)", self.ask("/jsampler/metrics"))
        }

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)", self.ask("/metrics"), re.MULTILINE)))


def random_request(rng):
    """Each option is there in about a quarter of the requests."""
    tokens = rng.sample(range(100, 40_000), 300)
    options = dict(
        temperature=rng.choice([0, 0.7, 1.5]), top_k=rng.choice([1, 20, 200, 5000]), top_p=rng.uniform(0.3, 1),
        min_p=rng.uniform(0, 0.2), seed=rng.getrandbits(62), repetition_penalty=rng.uniform(1, 1.5),
        frequency_penalty=rng.uniform(-1, 1), presence_penalty=rng.uniform(-1, 1), min_tokens=rng.randint(1, 8),
        logit_bias={token: rng.uniform(-5, 5) for token in tokens[: rng.randint(1, 300)]}, n=2,
        allowed_token_ids=tokens[: rng.randint(5, 300)], bad_words=["three four", "Paris"], logprobs=rng.randint(0, 20),
    )  # fmt: skip
    request = {name: value for name, value in options.items() if rng.random() < 0.25}
    if request.get("temperature") == 0:
        request.pop("n", None)
    if rng.random() < 0.05:
        request.update(logprobs=1, logprob_token_ids=tokens[: rng.randint(1, 9)])
    if rng.random() < 0.05:
        request = dict(structured_outputs={"choice": [" cats", " dogs"]}, min_tokens=rng.choice([0, 4]))
    return dict(prompt=rng.choice(PROMPTS) * rng.randint(1, 8), max_tokens=rng.randint(8, 96), **request)


def load(server, seconds, clients=64, most_requests=100_000):
    """Random requests from `clients` threads, of which one in ten is aborted. Returns the number of each."""
    deadline = time.monotonic() + seconds

    def client(seed):
        rng, sent, aborted = random.Random(seed), 0, 0
        while time.monotonic() < deadline and sent < most_requests // clients:
            request, sent = random_request(rng), sent + 1
            if rng.random() < 0.1:
                with server.open("/v1/completions", dict(request, stream=True, max_tokens=300)) as stream:
                    aborted += bool(stream.readline())
                continue
            for choice in json.loads(server.ask("/v1/completions", dict(request, return_token_ids=True)))["choices"]:
                assert set(choice["token_ids"]) <= set(request.get("allowed_token_ids", choice["token_ids"])), request
        return sent, aborted

    with concurrent.futures.ThreadPoolExecutor(clients) as threads:
        return [*map(sum, zip(*threads.map(client, range(seconds * clients, (seconds + 1) * clients)), strict=True))]
