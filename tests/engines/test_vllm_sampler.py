"""The plug-in's samplers beside vLLM's own, on the same requests and logits."""

import contextlib
import importlib.util
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed: .ci/engines runs these", allow_module_level=True)

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    from tests.engines import vllm_on_cpu

    vllm_on_cpu.install()

import functools

import jax
import vllm
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

import jsampler.torch as jt
from jsampler.engines import route
from jsampler.engines import vllm as plugin
from jsampler.torch._runtime import direct, warming
from tests.engines import vllm_step
from tests.engines.vllm_step import PROMPT, STEPS, VOCAB, emitted
from tests.torch import interpreted_launch

PRECOMPILE = jt.precompile
Steps = functools.partial(vllm_step.Steps, device=DEVICE)
PENALTIES = dict(repetition_penalty=1.7, frequency_penalty=0.4, presence_penalty=0.3)
TRUNCATING = [dict(temperature=0.7, top_k=20, top_p=0.8), dict(min_p=0.2, top_p=0.9), dict(top_k=3, **PENALTIES)]
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


@pytest.fixture(autouse=True)
def _compile_on_demand(monkeypatch):
    """XLA would take minutes over the programs that a test does not use."""
    if DEVICE == "cpu":
        monkeypatch.setattr(jt, "precompile", lambda _: jt.Precompiled(0, 0, 0.0))


@pytest.fixture(params=["default", "interpreted kernels"] if DEVICE == "cpu" else ["default"])
def _each_route(request, monkeypatch):
    if request.param != "default":
        interpreted_launch.install(monkeypatch)
        monkeypatch.setattr(route, "choose", lambda _: ("pallas", "the interpreter"))
        monkeypatch.setattr(jt, "precompile", PRECOMPILE)


class Nudge(LogitsProcessor):
    """A custom processor, for the requests that ask for it."""

    def __init__(self):
        self.amounts = torch.zeros(8, device=DEVICE)

    def add_request(self, req_idx, sampling_params):
        self.amounts[req_idx] = amount = (sampling_params.extra_args or {}).get("nudge", 0.0)
        return amount != 0

    def apply(self, logits, ctx):
        return logits + self.amounts[ctx.expanded_idx_mapping, None] * (torch.arange(VOCAB, device=DEVICE) == 9)


def random_logits(rows, seed=0, width=VOCAB):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def without_words(words, **request):
    params = vllm.SamplingParams(**request)
    params._bad_words_token_ids = words
    return params


def constrained(best, second):
    """Greedy requests, each of which must move the text off the token `best`."""
    words = [[best, best, best], *([VOCAB - 1, n] for n in range(100)), [best, best, second]]
    others = [dict(logit_bias={9: 30.0}), dict(allowed_token_ids=[1, 2, 3]), dict(min_tokens=3, stop_token_ids=[best])]
    return [without_words(words, temperature=0), *(dict(temperature=0, **other) for other in [*others, PENALTIES])]


@pytest.mark.usefixtures("_each_route")
@pytest.mark.parametrize("nudge", [0.0, 30.0])
def test_greedy_text_is_the_stock_text_and_only_a_custom_processor_is_handed_back(nudge):
    row = random_logits(1)
    best, second = row[0].topk(2).indices.tolist()
    requests = [dict(temperature=0, extra_args={"nudge": nudge}), *constrained(best, second)]
    ours, stock = (Steps(requests, stock=stock, custom_logits_processors=[Nudge()]) for stock in (False, True))
    for steps in (ours, stock):
        for _ in range(6):
            steps.step(row.repeat(len(requests), 1))
    assert ours.texts == stock.texts
    assert [text[len(PROMPT) :] == [best] * 6 for text in ours.texts.values()] == [not nudge] + [False] * 5
    assert +ours.sampler.counts == {"handed_back_steps" if nudge else "fused_steps": 6}


@pytest.mark.usefixtures("_each_route")
def test_constraints_reach_every_draft_as_they_do_in_stock():
    row = random_logits(1)
    best, second = row[0].topk(2).indices.tolist()
    requests = constrained(best, second)
    ours, stock = Steps(requests), Steps(requests, stock=True)
    for drafts in ([best, best], [second, second], [best], [second, best], [9, 9]):
        for steps in (ours, stock):
            steps.step(row.repeat(len(requests) * (len(drafts) + 1), 1), [drafts] * len(requests))
        assert ours.texts == stock.texts
    assert +ours.sampler.counts == {"fused_steps": 5}


@pytest.mark.parametrize("drafts", [None, [[7], [7], [7]]])
def test_a_grammar_that_leaves_only_a_stop_token_wins_over_min_tokens(drafts):
    request = dict(
        temperature=0, min_tokens=9, stop_token_ids=[7], structured_outputs=StructuredOutputsParams(regex="a")
    )
    requests = [request, request, dict(request, allowed_token_ids=[7, 8])]
    logits = torch.full((3, VOCAB), -torch.inf)
    logits[:, 7], logits[1:, 150] = 5.0, 1.0
    logits = logits.repeat_interleave(2 if drafts else 1, 0)
    ours, stock = (emitted(Steps(requests, stock=stock).step(logits, drafts)) for stock in (False, True))
    assert ours == stock and [tokens[0] for tokens in ours] == [7, 150, 7]


def test_a_slot_forgets_the_bias_and_the_bans_of_its_last_request():
    row = random_logits(1)
    best = int(row.argmax())
    steps = Steps([without_words([[best]], temperature=0, logit_bias={1: 1.0, 9: 30.0})])
    assert emitted(steps.step(row)) == [[9]]
    del steps.texts["0"]
    steps.state.remove_request("0")
    steps.add("1", dict(temperature=0, logit_bias={1: 0.001}))
    steps.apply()
    assert emitted(steps.step(row)) == [[best]]


@pytest.mark.usefixtures("_each_route")
@pytest.mark.parametrize("width", [VOCAB - 50, VOCAB + 56])
def test_penalties_work_on_logits_that_are_not_as_wide_as_the_vocabulary(width):
    row = random_logits(1, width=width)
    row[0, -1] = row.max() + 0.5
    ranked = [token for token in row[0].argsort(descending=True).tolist() if token not in PROMPT]
    steps = Steps(
        [dict(temperature=0, repetition_penalty=9.0, logprobs=-1), dict(temperature=0, presence_penalty=0.01)]
    )
    for _ in range(3):
        steps.step(row.repeat(2, 1))
    steps.step(row.repeat(5, 1), [ranked[3:5], [width - 1]])
    assert [text[len(PROMPT) :] for text in steps.texts.values()] == [ranked[:6], [width - 1] * 5]


def test_a_resumed_request_in_a_used_slot_is_penalised_for_its_own_output():
    row, request = random_logits(1), dict(temperature=0, repetition_penalty=9.0)
    steps, ranked = (
        Steps([request]),
        [token for token in row[0].argsort(descending=True).tolist() if token not in PROMPT],
    )
    for _ in range(5):
        steps.step(row)
    assert steps.texts.pop("0")[len(PROMPT) :] == ranked[:5]
    steps.state.remove_request("0")
    steps.add("1", request, output=[ranked[0], ranked[2]])
    steps.apply()
    assert [emitted(steps.step(row)) for _ in range(2)] == [[[ranked[1]]], [[ranked[3]]]]


@pytest.mark.parametrize("extra", [[], [dict(temperature=0), dict(logit_bias={9: 3.0}, top_k=5)]])
@pytest.mark.parametrize("mode", MODES)
def test_kept_sets_and_logprobs_are_the_stock_ones(mode, extra):
    requests = [dict(logprobs=-1, **request) for request in TRUNCATING + extra]
    logits = random_logits(len(requests))
    logits[0, 100:] = -torch.inf  # As structured output leaves them.
    output = Steps(requests, logprobs_mode=mode).step(logits)
    ours, stock = output.logprobs_tensors, Steps(requests, logprobs_mode=mode, stock=True).step(logits).logprobs_tensors
    assert [tensor.dtype for tensor in ours[:3]] == [tensor.dtype for tensor in stock[:3]]

    def by_token(logprobs):
        ids, order = logprobs.logprob_token_ids[:, 1:].sort()
        assert ids.tolist() == [list(range(VOCAB))] * len(requests)
        return logprobs.logprobs[:, 1:].gather(1, order)

    expected, tokens = by_token(stock), output.sampled_token_ids
    torch.testing.assert_close(by_token(ours), expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(ours.logprob_token_ids[:, :1].long(), tokens)
    torch.testing.assert_close(ours.logprobs[:, :1], expected.gather(1, tokens), atol=1e-5, rtol=1e-5)
    assert ours.selected_token_ranks.tolist() == (expected >= expected.gather(1, tokens)).sum(1).tolist()


@pytest.mark.parametrize("drafts", [None, [[1, 2], [], [3]]])
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("asked", [[0, None, None], [3, 20, 1], [2, [4, 9, 11], 1], [25, [4], 0]], ids=str)
def test_any_count_of_logprobs_and_named_tokens_are_the_stock_ones(asked, mode, drafts):
    requests = [
        dict(top_k=1, **{"logprob_token_ids" if isinstance(one, list) else "logprobs": one}, **PENALTIES)
        for one in asked
    ]
    logits = random_logits(6 if drafts else 3)
    steps = [Steps(requests, logprobs_mode=mode, stock=stock) for stock in (False, True)]
    ours, stock = (one.step(logits, drafts).logprobs_tensors.tolists() for one in steps)
    assert ours.cu_num_generated_tokens == stock.cu_num_generated_tokens
    for request in range(3):
        (ids, values, ranks, _), expected = ours.slice_request(request, 1), stock.slice_request(request, 1)
        np.testing.assert_allclose(values, expected.logprobs, atol=1e-5)
        assert ids[values > -np.inf].tolist() == expected.logprob_token_ids[values > -np.inf].tolist()
        assert ranks.tolist() == expected.sampled_token_ranks.tolist()
    is_listed = all(one is None or one in range(21) for one in asked)
    assert [*+steps[0].sampler.counts] == ["fused_steps" if is_listed or "raw" in mode else "handed_back_steps"]


@pytest.mark.usefixtures("_each_route")
@pytest.mark.parametrize("drafts", [None, [[1, 2], [3]]])
@pytest.mark.parametrize("longest_list", [2048, 4])
def test_sampling_masks_are_the_stock_ones_and_stay_fused(drafts, longest_list, monkeypatch):
    monkeypatch.setattr(plugin.outputs, "MAX_COMPACT_SUPPORT", longest_list)
    requests = [dict(top_k=1, logit_bias={1: 30.0}), dict(top_k=70, top_p=0.99, logit_bias={3: -99.0}, logprobs=0)]
    logits, lists = random_logits(5 if drafts else 2), []
    for stock in (True, False):
        steps = Steps(requests, return_sampling_mask=True, logprobs_mode="processed_logprobs", stock=stock)
        output = steps.step(logits, drafts)
        masks = output.sampling_mask_tensors.to_cpu_nonblocking()
        counts = output.num_sampled.cpu().numpy()  # It waits for the copies too.
        lists.append([masks.tolists(counts).slice_request(n, counts[n]).to_nested_list() for n in range(2)])
    assert lists[0] == lists[1] and len(lists[0][1][0]) > 32
    assert +steps.sampler.counts == {"fused_steps": 1}


def test_a_trace_is_replayed_with_the_logprobs_of_its_tokens():
    requests, logits = [dict(trace_decode_token_ids=[17, 18], logprobs=2), dict(top_k=1)], random_logits(2)
    ours, stock = (Steps(requests, enable_trace_replay=True, stock=stock).step(logits) for stock in (False, True))
    assert emitted(ours) == emitted(stock) and emitted(ours)[0] == [17]
    torch.testing.assert_close(ours.logprobs_tensors[:3], stock.logprobs_tensors[:3])


def test_nothing_is_compiled_after_the_first_step(monkeypatch):
    monkeypatch.setattr(jt, "precompile", PRECOMPILE)
    size = 300 if DEVICE == "cuda" else 2
    steps = Steps([dict(temperature=0)], size=size)
    steps.step(random_logits(1))
    kernels, compiled = len(direct.loaded), []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    kinds = [dict(top_p=0.5), dict(logprobs=7), dict(min_tokens=2, stop_token_ids=[1]), dict(logprobs=0, **PENALTIES)]
    for batch in {1, 2, size // 8 + 1, size // 2, size}:
        for kind in kinds:
            for name in list(steps.texts):
                del steps.texts[name]
                steps.state.remove_request(name)
            for name in range(batch):
                steps.add(str(name), kind)
            steps.apply()
            steps.step(random_logits(batch))
            steps.step(random_logits(2 * batch + 1), [[1, 2]] + [[3]] * (batch - 1))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled and len(direct.loaded) == kernels


def test_a_seeded_request_has_the_same_text_alone_and_in_any_batch():
    request, texts = dict(seed=7, temperature=1.3, top_p=0.95, **PENALTIES), []
    for others in ([], TRUNCATING, [dict(extra_args={"nudge": 3.0})]):
        steps = Steps([*others, request], custom_logits_processors=[Nudge()])
        for step in range(6):
            steps.step(random_logits(1, step).repeat(len(others) + 1, 1))
        texts.append(steps.texts[str(len(others))])
    assert texts[0] == texts[1] == texts[2]


@pytest.mark.usefixtures("_each_route")
def test_a_seed_draws_as_the_library_does_at_the_position_of_the_last_token():
    logits, request = random_logits(3), dict(temperature=1.3, top_p=0.95)
    drawn = emitted(Steps([dict(request, seed=seed) for seed in (7, 8, 9)]).step(logits))
    seeds, params = torch.tensor([7, 8, 9], device=DEVICE), jt.SamplingParams(**request)
    assert drawn == jt.sample(seeds, logits.to(DEVICE), params, position=len(PROMPT) - 1).tokens[:, None].tolist()


@pytest.mark.parametrize("fp64", [False, True])
def test_every_path_draws_with_the_noise_that_vllm_was_asked_for(fp64, monkeypatch):
    asked, call = [], warming.Prepared.__call__
    monkeypatch.setattr(
        warming.Prepared,
        "__call__",
        lambda self, *step: asked.append(self._static["noise_dtype"]) or call(self, *step),
    )
    for request in ({}, dict(logit_bias={9: 3.0}), dict(extra_args={"nudge": 1.0})):
        steps = Steps([request], use_fp64_gumbel=fp64, custom_logits_processors=[Nudge()])
        steps.step(random_logits(1))
        steps.step(random_logits(3), [[1, 2]])
    assert asked == [torch.float64 if fp64 else torch.float32] * 6


@pytest.mark.parametrize("drafts", [None, [[1], [2]]])
def test_a_flagged_request_is_logged_and_counted_and_harms_no_other(drafts, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    steps, width = Steps([dict(seed=1), dict(seed=2)]), 2 if drafts else 1
    logits = random_logits(2 * width)
    clean = steps.step(logits, drafts, commit=False)
    logits[width:] = -torch.inf
    flagged = steps.step(logits, drafts, commit=False)
    steps.sampler.flags.flush()
    assert emitted(flagged)[0] == emitted(clean)[0] and steps.sampler.flags.flagged_rows == 1
    assert (clean.num_nans.sum(), flagged.num_nans[0], flagged.num_nans[width]) == (0, 0, 1)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
        "jsampler flagged the logits of a step: request 1 is EMPTY"
    ]


@pytest.mark.parametrize("method", ["standard", "block", "synthetic"])
@pytest.mark.parametrize("extra", [{}, dict(extra_args={"nudge": 0.1})])
def test_greedy_verification_is_the_stock_one(method, extra):
    row = random_logits(1)
    first, second, *_ = (token for token in row[0].argsort(descending=True).tolist() if token not in PROMPT)
    plain, penalised = dict(temperature=0, **extra), dict(temperature=0, repetition_penalty=9.0)
    requests = [plain, plain, plain, plain, penalised, penalised]
    drafts = [[first, first], [second], [], [first, -1], [first, second], [first, first]]
    ours, stock = (
        Steps(requests, method=method, stock=stock, custom_logits_processors=[Nudge()]) for stock in (False, True)
    )
    for steps in (ours, stock):
        steps.step(row.repeat(15, 1), drafts)
        steps.step(row.repeat(6, 1))
    assert ours.texts == stock.texts
    if method != "synthetic":
        assert [len(text) - len(PROMPT) - 1 for text in ours.texts.values()] == [3, 1, 1, 2, 3, 2]


@pytest.mark.parametrize("mode", MODES)
def test_verified_tokens_have_the_stock_logprobs(mode):
    requests, logits = [dict(logprobs=2, seed=3, **request) for request in TRUNCATING], random_logits(6)
    best = logits.argmax(1).tolist()
    drafts = [best[:2], [], best[4:5]]
    ours, stock = (Steps(requests, logprobs_mode=mode, stock=stock).step(logits, drafts) for stock in (False, True))
    starts = ours.logprobs_tensors.cu_num_generated_tokens
    rows = [start + n for start, count in zip(starts, ours.num_sampled.tolist(), strict=False) for n in range(count)]
    assert len(rows) > len(requests)
    assert ours.logprobs_tensors.logprobs[rows, 0].isfinite().all()
    torch.testing.assert_close(ours.logprobs_tensors.logprobs[rows, 1:], stock.logprobs_tensors.logprobs[rows, 1:])


@pytest.mark.parametrize(("method", "scale"), [("standard", None), ("block", None), ("standard", 0.3), ("block", 0.3)])
def test_verified_tokens_follow_the_target_whatever_the_draft_model_says(method, scale):
    """It fails by chance once in 1,000 seeds. Verifying at the target's temperature gives p < 1e-9 with a scale."""
    if scale and vllm.__version__ < "0.36":
        pytest.skip("draft_temperature_scale came with vLLM 0.36")
    count, temperature = 600, 0.7
    target, draft = torch.full((2, VOCAB), -30.0)
    target[:5], draft[:5] = torch.tensor([1.0, 0.6, 0.3, 0.0, -0.1]), torch.tensor([0.0, 0.5, 0.2, 1.0, 0.3])
    cache = SimpleNamespace(values=draft.repeat(count + 1, STEPS, 1).to(DEVICE), row_mapping=None)
    requests = [dict(seed=n, temperature=temperature, top_k=4) for n in range(count)]
    steps = Steps(requests, method=method, draft_logits=cache, draft_scale=scale)
    p, q = (target[:4].double() / temperature).softmax(0), (draft / (temperature * (scale or 1))).softmax(0)
    torch.manual_seed(0)
    drafts, q = torch.multinomial(q, count * STEPS, True).view(count, STEPS), q[:4]
    output = steps.step(target.repeat(count * (STEPS + 1), 1), drafts.tolist(), commit=False)
    first = np.bincount([tokens[0] for tokens in emitted(output)])
    assert stats.chisquare(first, count * p.numpy()).pvalue > 1e-3
    # Drafts that were taken for certain would pass less than half as often.
    assert (output.num_sampled > 1).float().mean() > torch.minimum(p, q).sum() - 0.07


def screened_runner(steps, monkeypatch, cap=None):
    monkeypatch.setattr(plugin.screen, "FEWEST_WEIGHTS", 0)
    weight = random_logits(VOCAB, width=32).to(DEVICE) / 4
    head = SimpleNamespace(weight=weight, tp_size=1, quant_method=UnquantizedEmbeddingMethod())

    def logits(hidden):
        return hidden @ head.weight.T if cap is None else cap * (hidden @ head.weight.T / cap).tanh()

    return SimpleNamespace(
        sampler=steps.sampler, model=SimpleNamespace(lm_head=head), lora_config=None, masked_token_ids=None,
        model_state=SimpleNamespace(compute_sample_logits=logits), model_memory_usage=0,
    )  # fmt: skip


@pytest.mark.parametrize("_each_route", ["default" if DEVICE == "cuda" else "interpreted kernels"], indirect=True)
@pytest.mark.usefixtures("_each_route")
def test_the_screen_draws_the_tokens_of_the_product_and_follows_new_weights(monkeypatch):
    steps = Steps([dict(temperature=0), dict(seed=1, top_k=9, logit_bias={4: 2.0}, **PENALTIES), dict(seed=2)])
    runner = screened_runner(steps, monkeypatch)
    screen = plugin.Screen(runner, contextlib.nullcontext())
    sample, weight = screen.wrap(lambda *_: "the runner's own"), runner.model.lm_head.weight
    hidden, batch = random_logits(3, width=32).to(DEVICE), steps.batch([[]] * 3)

    def agree():
        return emitted(steps.step(hidden @ weight.T, commit=False)) == emitted(sample(hidden, batch, None)[0])

    assert agree() and runner.model_memory_usage > weight.numel()
    weight.data.neg_()
    screen.is_stale = True
    assert agree() and steps.sampler.counts["screened_steps"] == 2
    weight.data.neg_()  # Nothing tells the plug-in, so the checksums must.
    sample(hidden, batch, None)
    steps.sampler.flags.flush()
    assert steps.sampler.flags.flagged_rows == 3 and agree()
    assert sample(hidden, batch, "a grammar") == "the runner's own"
    steps.add("wide", dict(top_p=0.9))
    steps.apply()
    assert sample(hidden, steps.batch([[]] * 4), None) == "the runner's own"
    with pytest.raises(ValueError, match="not the plain product"):
        plugin.Screen(screened_runner(steps, monkeypatch, cap=30.0), contextlib.nullcontext())


def test_another_sampler_or_runner_is_refused_by_name():
    class GPUWatermarkSampler(plugin.Sampler.__base__):
        pass

    with pytest.raises(ValueError, match="has a GPUWatermarkSampler"):
        plugin.Sampler.adopt(object.__new__(GPUWatermarkSampler))
    with pytest.raises(RuntimeError, match=r"tested with vllm 0\.36\.0.*model runner V2"):
        plugin.Extension.init_worker_extension(SimpleNamespace(model_runner=object()))


@pytest.mark.parametrize("settings", [{"screen": "yes"}, {"sceen": True}, True])
def test_a_misspelt_setting_is_refused(settings):
    with pytest.raises(ValueError, match="additional config takes"):
        plugin._settings(SimpleNamespace(additional_config={"jsampler": settings}))
