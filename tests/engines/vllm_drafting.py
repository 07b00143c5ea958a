"""Drafts and prompt logprobs in the whole of vLLM, on tiny random models: python -m tests.engines.vllm_drafting KIND.

On a GPU the drafts run in CUDA graphs. `test_vllm_drafting.py` starts this once for each kind of speculator.
"""

import itertools
import json
import os
import pathlib
import sys
import tempfile

import numpy as np
import pytest
import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    from tests.engines import vllm_on_cpu

    vllm_on_cpu.install()
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(NCCL_SOCKET_IFNAME="lo", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import vllm
from vllm.sampling_params import StructuredOutputsParams

import jsampler.torch as jt
from jsampler.draft_layer import op
from jsampler.engines.vllm import drafter
from tests.cases import FALSE_ALARM, chi_square

VOCAB, DEPTH, DRAFTS, PROMPT = 512, 128, 2, [3, 5, 8]
SIZES = dict(
    hidden_size=DEPTH, intermediate_size=DEPTH, num_attention_heads=2, num_key_value_heads=2, head_dim=64,
    vocab_size=VOCAB, max_position_embeddings=64, tie_word_embeddings=False, rope_theta=1e4,
)  # fmt: skip
LLAMA = dict(SIZES, architectures=["LlamaForCausalLM"], model_type="llama")
MIMO = dict(SIZES, architectures=["MiMoForCausalLM"], model_type="qwen2", num_nextn_predict_layers=1)
KINDS = {  # The target, the drafter, and the rest of the speculative config.
    "token": (LLAMA, LLAMA, dict(method="draft_model")),
    "block": (LLAMA, LLAMA, dict(method="draft_model", rejection_sample_method="block")),
    "eagle3": (LLAMA, dict(LLAMA, draft_vocab_size=VOCAB // 2), dict(method="eagle3")),
    "mtp": (MIMO, None, dict(method="mtp")),
}
FILTERS = dict(temperature=2.0, top_k=3)


def start(kind, folder):
    def saved(name, config, layers):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(dict(config, num_hidden_layers=layers)))
        return str(folder / name)

    target, draft, speculation = KINDS[kind]
    speculation = dict(speculation, num_speculative_tokens=DRAFTS, **({"model": saved("d", draft, 1)} if draft else {}))
    compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} if ON_GPU else {"custom_ops": ["none"]}
    return vllm.LLM(
        saved("target", target, 8 if kind == "eagle3" else 1), load_format="dummy", skip_tokenizer_init=True,
        dtype="bfloat16" if ON_GPU else "float32", max_model_len=32, max_num_seqs=16, max_num_batched_tokens=64,
        kv_cache_memory_bytes=2**26, gpu_memory_utilization=0.02, enforce_eager=not ON_GPU, max_logprobs=VOCAB,
        enable_prefix_caching=False, compilation_config=compilation, use_fp64_gumbel=kind == "block",
        kernel_config=dict(enable_jit_warmup=ON_GPU, enable_cutedsl_warmup=False, enable_flashinfer_autotune=False),
        speculative_config=speculation, worker_extension_cls="jsampler.engines.vllm.Extension",
    )  # fmt: skip


@torch.inference_mode()
def give_weights(model, noise=0.0, sharpness=1):
    """The layers' own weights stay near 0, so a state is little more than its last token's embedding."""
    for name, weight in model.named_parameters():
        torch.manual_seed("embed" in name)
        if "norm" in name:
            weight.fill_(sharpness)
        elif "embed" in name or "lm_head" in name:
            weight.copy_((torch.randn(weight.shape) + noise * torch.randn(weight.shape)) * 3 / DEPTH**0.5)
        elif name == "draft_id_to_target_id":
            weight.copy_(torch.arange(len(weight)))  # The target's even ids.


class Engine:
    def __init__(self, kind, folder):
        self.llm = start(kind, folder)
        self.runner = self.llm.llm_engine.model_executor.driver_worker.model_runner
        self.drafter = self.runner.speculator.sample_draft.__self__
        give_weights(self.runner.speculator.model, noise=0.15, sharpness=3)
        give_weights(self.runner.model)
        self.runner.on_target_weights_replaced()

    def generate(self, prompts, seeds=None, **options):
        params = [vllm.SamplingParams(detokenize=False, seed=seed, **options) for seed in seeds or [0] * len(prompts)]
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    def exact(self):
        """Each text of three tokens, with its probability."""
        texts = {(): 1.0}
        for _ in range(3):
            scored, longer = self.generate([[*PROMPT, *text, 0] for text in texts], max_tokens=1, prompt_logprobs=3), {}
            for (text, before), answer in zip(texts.items(), scored, strict=True):
                top = sorted(answer.prompt_logprobs[-1].items(), key=lambda item: (-item[1].logprob, item[0]))[:3]
                weights = np.exp([entry.logprob / FILTERS["temperature"] for _, entry in top])
                longer |= {
                    (*text, token): before * p for (token, _), p in zip(top, weights / weights.sum(), strict=True)
                }
            texts = longer
        return texts

    def p_value(self, exact, requests):
        answers = self.generate([PROMPT] * requests, range(requests), max_tokens=4, **FILTERS)
        texts = [tuple(answer.outputs[0].token_ids[:3]) for answer in answers]
        assert set(texts) <= set(exact)
        return chi_square(np.array([texts.count(text) for text in exact]), list(exact.values()))


def check_prompt_logprobs(engine):
    worker, prompts = engine.runner.prompt_logprobs_worker, [PROMPT, list(range(40, 60))]
    for count in (0, 5, 30, -1):
        answers = []
        for side in (type(worker).__base__, type(worker)):
            worker.__class__ = side
            scored = engine.generate(prompts, max_tokens=1, prompt_logprobs=count)
            answers.append([row for answer in scored for row in answer.prompt_logprobs[1:]])
        for token, stock, ours in zip(itertools.chain(*(prompt[1:] for prompt in prompts)), *answers, strict=True):
            assert ours[token].logprob == pytest.approx(stock[token].logprob, abs=1e-4)
            assert ON_GPU or ours[token].rank == stock[token].rank  # vLLM may name any place among tied tokens.
            top = [sorted(entry.logprob for entry in row.values())[::-1][: count % VOCAB] for row in (ours, stock)]
            assert top[0] == pytest.approx(top[1], abs=1e-4)
    assert engine.runner.sampler.counts["prompt_tokens_scored"] > 0


@torch.inference_mode()
def check_q(engine):
    """What is kept of a request's last draft is the filtered softmax of vLLM's own logits for it."""
    core, params = engine.llm.llm_engine, vllm.SamplingParams(max_tokens=20, detokenize=False, **FILTERS)
    core.add_request("q", {"prompt_token_ids": PROMPT}, params)
    core.step()
    speculator, ours = engine.runner.speculator, engine.drafter
    logits = speculator.compute_draft_logits(ours._tuner.latest[:1], 0)[0].float()
    ids, probs = (x[int(speculator.idx_mapping[0]), -1] for x in ours._q)
    assert (ids[3:] == -1).all() and int(speculator.draft_tokens[0, -1]) in ids[:3].tolist()
    torch.testing.assert_close(logits[ids[:3]], logits.topk(3).values, atol=0.3, rtol=0)
    torch.testing.assert_close(probs[:3], (logits[ids[:3]] / FILTERS["temperature"]).softmax(0), atol=0.04, rtol=0)
    while core.has_unfinished_requests():
        core.step()


@torch.inference_mode()
def check_distribution(engine):
    exact, requests, verifier = engine.exact(), 2000 if ON_GPU else 192, engine.runner.rejection_sampler
    assert engine.p_value(exact, requests) > FALSE_ALARM
    assert engine.runner.sampler.counts["draft_layer_tunings"] == 1

    def planted(*arguments):
        """Every draft that the target allows is then accepted."""
        verifier._sparse.probs.zero_()
        return type(verifier)._begin(verifier, *arguments)

    verifier._begin = planted
    assert engine.p_value(exact, requests) < FALSE_ALARM
    del verifier._begin
    engine.drafter._layer.quantised.codes.random_(256)
    engine.drafter._layer.quantised.rows[0, ::2] *= 100  # Half the tokens are now ranked by chance.
    assert engine.p_value(exact, requests) > FALSE_ALARM


def main(kind):
    op.FEWEST_WEIGHTS, op.COLUMNS_A_ROW, drafter.EXAMPLES = 0, 0, 32
    if not ON_GPU:  # XLA would take minutes over programs that are not used.
        jt.precompile = lambda _: jt.Precompiled(0, 0, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(kind, pathlib.Path(folder))
        check_q(engine)
        if kind == "token":
            check_prompt_logprobs(engine)
        if kind in ("token", "block"):
            check_distribution(engine)
        counts = engine.llm.collective_rpc("jsampler_stats")[0]
        assert counts["late_kernels"] == counts["handed_back_steps"] == counts["flagged_rows"] == 0, counts
        sampler, grammar = engine.runner.sampler, StructuredOutputsParams(choice=["a"])
        sampler.add_request(0, vllm.SamplingParams(structured_outputs=grammar))
        assert sampler.slots._host["draft_temperature"][0] == 0


if __name__ == "__main__":
    main(sys.argv[1])
