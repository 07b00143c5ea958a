"""Streams, threads, graphs and memory: what only a GPU can show of `jsampler.torch`."""

import concurrent.futures
import contextlib
import os
import time

import pytest

import jsampler
from pallas_kernels.simt import nvrtc
from tests.cases import capture, chi_square, run_python

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")
direct = pytest.importorskip("jsampler.torch._runtime.direct")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")

ROWS, VOCAB, DELAY = 8, 4096, 400_000_000  # The delay is in GPU cycles.


def peaked(token):
    return torch.zeros(ROWS, VOCAB, device="cuda").index_fill_(1, torch.tensor([token], device="cuda"), 100)


def sample_between_writes():
    """Behind a long kernel, a side stream writes the logits, samples, and overwrites them at once."""
    logits, second, third = peaked(1), peaked(2), peaked(3)
    jt.sample(0, logits, position=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        logits.copy_(second)
        tokens = jt.sample(0, logits, position=0).tokens
        logits.copy_(third)
    torch.cuda.synchronize()
    return set(tokens.tolist())


@pytest.mark.parametrize("route", [contextlib.nullcontext, jt.force_dlpack])
def test_a_call_is_ordered_on_the_current_stream(route):
    with route():
        assert sample_between_writes() == {2}


def test_the_race_shows_when_the_direct_ordering_is_removed(monkeypatch):
    other = torch.cuda.Stream()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: other.cuda_stream)
    assert sample_between_writes() == {1}


def test_the_race_shows_when_the_dlpack_ordering_is_removed(monkeypatch):
    monkeypatch.setattr(jt._runtime.dlpack.Stream, "hold_back", lambda *_: None)
    with jt.force_dlpack():
        assert sample_between_writes() == {1}


def test_the_stream_waits_for_a_slow_dlpack_call():
    logits, params = torch.randn(64, 151936, device="cuda"), jt.SamplingParams(top_p=0.9)
    expected = jt.sample(0, logits, params, implementation="xla", position=0).tokens.tolist()
    with torch.cuda.stream(torch.cuda.Stream()):
        tokens = jt.sample(0, logits, params, implementation="xla", position=0).tokens
        logits.zero_()
        assert tokens.tolist() == expected


def test_staged_arguments_are_not_overwritten_while_the_gpu_lags():
    logits, seeds = torch.randn(ROWS, VOCAB, device="cuda"), torch.arange(ROWS, device="cuda")

    def steps(streams):
        tokens = []
        for position in range(24):
            with torch.cuda.stream(streams[position % len(streams)]):
                torch.cuda._sleep(DELAY // 100 * (position < 2))
                tokens.append(jt.sample(seeds + position, logits, position=position).tokens)
        torch.cuda.synchronize()
        return torch.stack(tokens).tolist()

    expected, streams = steps([torch.cuda.current_stream()]), [torch.cuda.Stream(), torch.cuda.Stream()]
    with jt.force_dlpack():
        assert steps(streams) == steps(streams) == expected


def test_graph_replay_equals_the_eager_sequence():
    logits, seeds = torch.randn(ROWS, 32000, device="cuda"), torch.arange(ROWS, device="cuda")
    params = jt.SamplingParams(0.9, 50, 0.9, frequency_penalty=0.5)

    def decoder():
        position, history = torch.zeros_like(seeds), jt.History.from_tokens(seeds[:, None], None, 32000)

        def step():
            tokens = jt.sample(seeds, logits, params, position=position, history=history).tokens
            history.append_(tokens)
            position.add_(1)
            return tokens

        return step

    step = decoder()
    eager = [step().tolist() for _ in range(6)]
    step, graph, replayed = decoder(), torch.cuda.CUDAGraph(), []
    with capture(graph):
        tokens = step()
    for _ in range(6):
        graph.replay()
        replayed.append(tokens.tolist())
    assert replayed == eager and len(set(map(tuple, eager))) == 6


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("shape", [(VOCAB,), (ROWS, VOCAB), (2, 3, VOCAB)])
def test_without_a_seed_every_replay_has_fresh_noise(shape, own_generator):
    logits, graph = torch.zeros(shape, device="cuda"), torch.cuda.CUDAGraph()
    generator = torch.Generator("cuda") if own_generator else None
    if own_generator:
        graph.register_generator_state(generator)
    jt.sample(generator, logits)
    with capture(graph):  # A wait for the device would fail the capture.
        tokens = jt.sample(generator, logits).tokens

    def replays():
        (generator or torch).manual_seed(0)
        drawn = []
        for _ in range(8):
            graph.replay()
            drawn.append(tokens.flatten().tolist())
        return drawn

    drawn = replays()
    assert all(len(set(row)) >= 7 for row in zip(*drawn, strict=True))
    assert replays() == drawn


def test_without_a_seed_a_captured_round_of_speculation_is_lossless():
    """Seeded, with a false-alarm rate of 1e-4."""
    target, drafter = (torch.tensor(p, device="cuda").log() for p in ([0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]))
    counts = torch.zeros(4, dtype=torch.int64, device="cuda")

    def round_():
        drafted = jt.draft(None, drafter.repeat(ROWS, 1), step=0)
        verified = jt.rejection_sample(None, target.repeat(ROWS, 2, 1), drafted.tokens[:, None], drafted.probs[:, None])
        counts.add_((verified.tokens[:, :1] == torch.arange(4, device="cuda")).sum(0))

    torch.manual_seed(0)
    round_()
    with capture(graph := torch.cuda.CUDAGraph()):
        round_()
    for _ in range(2000):
        graph.replay()
    assert chi_square(counts.cpu().numpy(), [0.1, 0.2, 0.3, 0.4]) > 1e-4


def test_without_a_seed_inductor_draws_fresh_noise():
    torch.compiler.reset()
    torch.manual_seed(0)
    step = torch.compile(lambda logits: jt.sample(None, 2 * logits).tokens, fullgraph=True)
    logits = torch.zeros(ROWS, VOCAB, device="cuda")
    assert len({tuple(step(logits).tolist()) for _ in range(8)}) == 8


def test_a_long_capture_and_jax_leave_each_other_working():
    logits = peaked(5)
    with jt.force_dlpack():
        jt.sample(0, logits, position=0)
    jt.sample(0, logits, position=0)
    with capture(graph := torch.cuda.CUDAGraph()):
        time.sleep(6)  # XLA queries its streams every 5 s.
        tokens = jt.sample(0, logits, position=0).tokens
    graph.replay()
    with jt.force_dlpack():
        assert tokens.tolist() == jt.sample(0, logits, position=0).tokens.tolist() == [5] * ROWS


def test_direct_launches_do_not_start_jax():
    """Engines capture in PyTorch's default mode, which a started JAX would break."""
    code = """
import torch, jsampler.torch as jt
from jax._src import xla_bridge
logits, params = torch.randn(8, 2, 4096, device="cuda"), jt.SamplingParams(0.9, 50, 0.9, repetition_penalty=1.1)
drafts, slots = logits[:, :1].argmax(-1), torch.arange(8, device="cuda")
history = jt.History.from_tokens(drafts, None, 4096)
history.append_(drafts[:, 0]).append_(drafts[:, 0], slots=slots // 2)
jt.sample(slots, logits[:, 0], params, history=history, slots=slots, position=0, num_logprobs=5)
jt.sample(None, logits[:, 0], params, history=history, return_kept=True)
jt.sample(None, logits[:, 0], num_logprobs=-1, noise_dtype=torch.float64)
for method in ("token", "block"):
    q = dict(draft_logits=logits[:, 1:], draft_temperature=1.0)
    jt.rejection_sample(None, logits, drafts, None, params, history=history, method=method, **q)
jt.sample_from_hidden(None, logits[:, 0, :8], jt.prepare_output_layer(logits[:, 1].T), screen=True)
jt.token_logprobs(logits.requires_grad_(), drafts.expand(-1, 2)).sum().backward()
assert not xla_bridge.backends_are_initialized()
"""
    run_python(code)


@pytest.mark.parametrize(("options", "message"), [({"implementation": "xla"}, "DLPack"), ({}, "once first")])
def test_what_cannot_be_captured_raises(options, message):
    logits = torch.zeros(2, 777, device="cuda")
    with pytest.raises(RuntimeError, match=message), capture(torch.cuda.CUDAGraph()):
        jt.sample(0, logits + 1, position=0, **options)


@pytest.mark.parametrize("route", [contextlib.nullcontext, jt.force_dlpack])
def test_threads_on_their_own_streams(route):
    logits = torch.randn(ROWS, VOCAB, device="cuda")
    expected = [jt.sample(seed, logits, position=199).tokens.tolist() for seed in range(4)]

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()) if seed else contextlib.nullcontext(), route():
            return [jt.sample(seed, logits, position=position).tokens for position in range(200)][-1].tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("route", [contextlib.nullcontext, jt.force_dlpack])
def test_another_gpu(route):
    with route():
        tokens = jt.sample(0, peaked(5).to("cuda:1"), position=0).tokens
    assert tokens.device.index == 1 and set(tokens.tolist()) == {5} and torch.cuda.current_device() == 0


def test_tensors_on_different_devices():
    with pytest.raises(ValueError, match="noise is on cpu, but logits are on cuda:0"):
        jt.topk_gumbel_sample(peaked(0), torch.rand(ROWS, VOCAB))


def test_memory_stays_flat_and_jax_reserves_none():
    code = """
import resource, jax, torch, jsampler.torch as jt
logits = torch.randn(8, 4096, device="cuda")
def used(calls):
    for position in range(calls):
        jt.sample(0, logits, position=position)
    with jt.force_dlpack():
        for position in range(calls // 50):
            jt.sample(0, logits, position=position)
    torch.cuda.synchronize()
    pool = jax.devices()[0].memory_stats()["peak_pool_bytes"]
    return torch.cuda.memory_reserved(), pool, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before, after = used(5000), used(100_000)
assert all(b - a < 2**23 for a, b in zip(before, after)) and after[1] < 2**26, (before, after)
"""
    env = {name: value for name, value in os.environ.items() if name != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    run_python(code, env=env)


def test_a_direct_launch_needs_no_plug_in_and_a_second_process_compiles_nothing(tmp_path):
    code = """
import sys, torch, jsampler.torch as jt
from pallas_kernels.simt import nvrtc
if sys.argv[1] == "second":
    nvrtc.compile_source = None
tokens = jt.sample(0, 100 * torch.eye(8, 4096, device="cuda"), position=0).tokens
assert tokens.tolist() == [*range(8)] and jt.last_route().route == "direct"
"""
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JSAMPLER_CACHE_DIR": str(tmp_path)}
    for turn in ("first", "second"):
        run_python(code, turn, env=env)


def test_without_nvrtc_a_call_warns_once_and_goes_through_dlpack(monkeypatch):
    def missing(_):
        raise nvrtc.Unavailable("NVRTC is missing: install it")

    monkeypatch.setattr(direct, "describe_device", missing)
    with pytest.warns(jsampler.FallbackWarning, match="install it") as caught:
        tokens = [jt.sample(0, peaked(5)[:rows, :999], position=0).tokens.tolist() for rows in (1, 2)]
    assert tokens == [[5], [5, 5]] and len(caught) == 1 and jt.last_route().route == "dlpack"
