"""SGLang's own sampler and back-end registry, with the plug-in and without, on a GPU if there is one. No server."""

import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
import types
import warnings
from unittest import mock

import pytest

pytestmark = pytest.mark.thorough
if not importlib.util.find_spec("sglang"):
    pytest.skip("SGLang is not installed: .ci/engines runs these", allow_module_level=True)

with warnings.catch_warnings(action="ignore"):
    import torch
    import transformers  # noqa: F401  It must not take the stand-ins below for the real package.

    # SGLang imports torchvision for its image models, and there is no build of it for the CPU tests' PyTorch.
    if not importlib.util.find_spec("torchvision"):
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "torchvision.io"):
            sys.modules.setdefault(name, mock.MagicMock())
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

    from sglang.srt import plugins, runtime_context
    from sglang.srt.layers import sampler as stock
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts

    import jsampler.torch as jt
    from jsampler.torch._runtime import direct
    from tests.api.test_inputs import compilations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
V, OFF = 500, 2**30
LOGITS = 3 * torch.randn(6, V, generator=torch.Generator().manual_seed(0)).to(DEVICE)
MIXED = [
    (1.0, 1, 1.0, 0.0),
    (0.7, 40, 0.9, 0.0),
    (1.5, OFF, 0.6, 0.0),
    (2.0, 30, 0.5, 0.3),
    (1.0, OFF, 1.0, 0.02),
    (3, 9, 1, 0),
]
GREEDY = [(1.0, 1, 1.0, 0.0)] * 6


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


@contextlib.contextmanager
def started(backend, **ranks):
    plugins.load_plugins()
    ranks = {"dp_rank": None, "attn_dp_rank": 0, **ranks}
    with (
        runtime_context.get_context().override_server_args(sampling_backend=backend, device=DEVICE),
        runtime_context.get_parallel().override(tp_group=types.SimpleNamespace(device_group=None)),
    ):
        sampler = stock.create_sampler()
        assert type(sampler).__module__.startswith("jsampler") == backend.startswith("jsampler")
        with mock.patch.object(runtime_context, "get_parallel", return_value=types.SimpleNamespace(**ranks)):
            yield sampler


def step(backend, rows, logits=LOGITS, seeds=None, masks=None, logprobs=False, steps=1, positions=None, **ranks):
    """Rows are (temperature, k, p, min_p). Returns each step's tokens, and the last step's output."""
    temperatures, top_ks, top_ps, min_ps = tensor(rows, dtype=torch.float64).T.contiguous()
    facts = SamplingFacts.from_top_ks(
        int(top_ks.min()), int(top_ks.max()), need_top_p=bool((top_ps < 1).any()), need_min_p=bool(min_ps.any())
    )
    info = SamplingBatchInfo(
        V, DEVICE, temperatures.float()[:, None], top_ps.float(), top_ks.int(), min_ps.float(),
        sampling_seeds=seeds and tensor(seeds), facts=facts,
        sampling_mask_batch_indices=masks and tensor(masks),
        sampling_support_logprobs_capture_indices=masks and torch.arange(len(masks), device=DEVICE),
    )  # fmt: skip
    with started(backend, **ranks) as sampler:
        tokens, size = [], len(rows)
        for _ in range(steps):
            output = LogitsProcessorOutput(next_token_logits=logits.to(DEVICE, copy=True))
            at = tensor(positions or [4] * size)
            tokens.append(sampler(output, info, logprobs, [3] * size, [[7, 8]] * size, at).tolist())
        if backend.startswith("jsampler"):
            sampler.flags.flush()
    return tokens, output


def test_greedy_tokens_are_stock():
    assert step("jsampler", GREEDY)[0] == step("pytorch", GREEDY)[0]


@pytest.mark.parametrize("backend", ["jsampler", "jsampler-fp64"])
@pytest.mark.parametrize("rows", [MIXED, GREEDY], ids=["mixed", "greedy"])
def test_the_kept_sets_are_stock(backend, rows):
    def sets(backend):
        masks = step(backend, rows, masks=[0, 1, 2, 3, 5])[1].sampling_mask_output
        assert not masks.statuses.any()
        rows_of = zip(masks.token_ids.tolist(), masks.support_logprobs.tolist(), masks.lengths, strict=True)
        return [dict(zip(ids[:length], values[:length], strict=True)) for ids, values, length in rows_of]

    assert sets(backend) == [pytest.approx(row, abs=1e-5) for row in sets("pytorch")]


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("rows", [MIXED, GREEDY], ids=["mixed", "greedy"])
def test_logprobs_are_stock(rows, original, monkeypatch):
    monkeypatch.setattr(stock, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    ((tokens,), ours), (_, theirs) = (step(backend, rows, logprobs=True) for backend in ("jsampler", "pytorch"))
    for field in ("top_logprobs_val", "top_logprobs_idx", "token_ids_logprobs_val"):
        torch.testing.assert_close(getattr(ours, f"next_token_{field}"), getattr(theirs, f"next_token_{field}"))
    scaled = LOGITS if original else LOGITS / tensor(rows)[:, :1]
    torch.testing.assert_close(ours.next_token_logprobs, scaled.log_softmax(-1)[range(6), tokens])


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch():
    def drawn(rows, logits, seeds, row):
        return [step("jsampler", rows, logits, seeds, positions=[at] * len(rows))[0][0][row] for at in range(8)]

    alone = drawn(MIXED[5:], LOGITS[5:], [9], 0)
    assert drawn(MIXED, LOGITS, [1, 2, 3, 4, 5, 9], 5) == alone != drawn(MIXED[5:], LOGITS[5:], [10], 0)
    assert len(set(alone)) > 1


def test_tensor_parallel_ranks_draw_alike_and_each_step_and_row_has_fresh_noise():
    def rank(server_seed, other_draws):
        torch.manual_seed(server_seed)
        torch.rand(other_draws)
        return step("jsampler", [(1.0, OFF, 1.0, 0.0)] * 3, torch.zeros(3, V), steps=3)[0]

    tokens = rank(1, 0)
    assert rank(1, 50) == tokens != rank(2, 0)
    assert torch.tensor(tokens).unique().numel() > 6  # Noise shared by steps or by rows would leave 3.


def test_data_parallel_ranks_have_their_own_noise_but_keep_a_requests_seed():
    def ranks(**options):
        places = [dict(dp_rank=replica, attn_dp_rank=group) for replica in (0, 1) for group in (0, 1)]
        rows, logits = [(1.0, OFF, 1.0, 0.0)] * 3, torch.zeros(3, V)
        return [tuple(tokens) for at in places for tokens in step("jsampler", rows, logits, **options, **at)[0]]

    torch.manual_seed(1)
    assert len(set(ranks(steps=3))) == 12
    assert len(set(ranks(seeds=[1, 2, 3]))) == 1


def test_after_start_up_no_step_compiles_and_the_log_names_the_route(caplog):
    caplog.set_level(logging.INFO, "jsampler")
    largest = 9 if DEVICE == "cuda" else 2
    with started("jsampler") as sampler:
        runner = types.SimpleNamespace(
            sampler=sampler, watermark=None, is_draft_worker=False, max_running_requests=largest,
            model_config=types.SimpleNamespace(vocab_size=V + 4),
        )  # fmt: skip
        ModelRunner.init_sampling_pipeline(runner)
    assert f"jsampler samples with {'GPU kernels' if DEVICE == 'cuda' else 'XLA'}" in caplog.text
    kernels = len(direct.loaded)
    with compilations() as events:
        for size in range(1, largest + 1):
            for row in (*MIXED, (0.5, OFF, 1.0, 0.0)):
                for options in ({}, dict(seeds=[3] * size), dict(masks=[0]), dict(seeds=[3] * size, masks=[0])):
                    step("jsampler", [row] * size, torch.randn(size, V + 4), logprobs=True, **options)
    assert not events and len(direct.loaded) == kernels
    assert jt.last_route().route == ("direct" if DEVICE == "cuda" else "dlpack")


def test_a_flagged_row_is_logged_and_harms_no_other(caplog):
    seeds = [1, 2, 3, 4, 5, 6]
    (clean,), _ = step("jsampler", MIXED, seeds=seeds)
    (tokens,), _ = step("jsampler", MIXED, LOGITS.index_fill(0, tensor(5), -torch.inf), seeds)
    assert tokens[:5] == clean[:5]
    assert "row 5 is EMPTY" in caplog.text


def test_a_moved_hook_stops_the_start(monkeypatch):
    monkeypatch.setattr(stock.Sampler, "forward", lambda self, logits: None)
    with pytest.raises(RuntimeError, match=r"tested with sglang 1\.0\.1.*Sampler.forward takes \(self logits\)"):
        step("jsampler", GREEDY)


def test_a_newer_sglang_stops_the_start_unless_it_is_allowed(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.1.0" if name == "sglang" else version(name))
    with pytest.raises(RuntimeError, match=r"sglang up to 1\.0\.1, and 1\.1\.0"):
        step("jsampler", GREEDY)
    monkeypatch.setenv("JSAMPLER_ALLOW_UNTESTED", "1")
    assert step("jsampler", GREEDY)[0] == [LOGITS.argmax(1).tolist()]


def test_kernels_that_cannot_run_stop_the_start(monkeypatch):
    monkeypatch.setenv("JSAMPLER_IMPLEMENTATION", "pallas")
    monkeypatch.setattr(runtime_context, "get_device", lambda: types.SimpleNamespace(device="cpu"))
    with pytest.raises(RuntimeError, match="kernels need an NVIDIA GPU"):
        step("jsampler", GREEDY)
