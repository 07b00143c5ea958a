"""FlashInfer, vLLM and plain PyTorch doing the same jobs. Those that are not installed are left out, with a note."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable
from inspect import signature
from typing import Any

import jax

from benchmarks.cases import TEMPERATURE
from benchmarks.timing import Call, on_gpu

_CAKE_MAX_K = 1024


@functools.cache
def optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return None


def gpu_peer(name: str) -> Any:
    return optional(name) if on_gpu() and optional("torch") else None


def tensors(tree: Any) -> Any:
    return jax.tree.map(optional("torch").from_dlpack, jax.block_until_ready(tree))


def rotating(function: Callable[..., Any], *inputs: list[Any]) -> Call:
    return lambda i: function(*[choices[i % len(choices)] for choices in inputs])


def torch_chain(logits: Any, uniform: Any, k: int) -> Any:
    """What a speech engine does in PyTorch for each codebook."""
    values, ids = logits.topk(k)
    scores = values * (1 / TEMPERATURE) - (-uniform.gather(1, ids).log()).log()
    return ids.gather(1, scores.argmax(1, keepdim=True))


def _vllm_steps(batch: int, vocab: int, params: Any) -> Any:
    """vLLM's filter and draw. It filters a float32 copy in place, so the copy counts."""
    gumbel, filters = gpu_peer("vllm.v1.worker.gpu.sample.gumbel"), gpu_peer("vllm.v1.sample.ops.topk_topp_triton")
    if not gumbel or not filters:
        return None
    torch, (temperature, k, p) = optional("torch"), tensors((params.temperature, params.top_k, params.top_p))
    slots, seeds = torch.arange(batch, dtype=torch.int32, device="cuda"), torch.arange(batch, device="cuda")
    has_k, has_p = bool((k > 0).any()), bool((p < 1).any())
    hints = {"has_topp_only_rows": bool(((k == 0) & (p < 1)).any())}  # vLLM 0.35 takes this, and 0.36 does not.
    hints = {name: x for name, x in hints.items() if name in signature(filters.apply_top_k_top_p_triton).parameters}
    k = torch.where(k > 0, k, vocab).clamp(max=vocab)

    def truncate(x: Any) -> Any:
        return filters.apply_top_k_top_p_triton(x, k if has_k else None, p if has_p else None, **hints)

    def draw(x: Any, scales: bool = False, fp64: bool = False) -> Any:
        return gumbel.gumbel_sample(x, slots, temperature, seeds, seeds, scales, False, use_fp64=fp64)

    return types.SimpleNamespace(truncate=truncate, draw=draw, filters=has_k or has_p, slots=slots)


def flashinfer_samplers(k: int, p: float) -> dict[str, Callable[[Any], Any]]:
    """Each of its ways from logits to tokens."""
    if not (fi := gpu_peer("flashinfer.sampling")):
        return {}
    calls, probs = {}, functools.partial(fi.softmax, temperature=TEMPERATURE)
    if k == 0 and p == 1:
        calls["FlashInfer"] = fi.sampling_from_logits  # It takes no temperature, and is timed without one.
    elif p == 1:
        calls["FlashInfer"] = lambda x: fi.top_k_sampling_from_probs(probs(x), k)
    elif k == 0:
        calls["FlashInfer"] = lambda x: fi.top_p_sampling_from_probs(probs(x), p)
    if k:  # This one takes no temperature either.
        calls["FlashInfer from logits"] = lambda x: fi.top_k_top_p_sampling_from_logits(x, k, p)
    if 0 < k <= _CAKE_MAX_K and (cake := gpu_peer("flashinfer.cake_sampling")):
        calls["FlashInfer cake"] = lambda x: cake.top_k_top_p_sampling_from_probs(probs(x), k, p)
    return calls


def samplers(logits: list[jax.Array], params: Any, fp64: bool = False) -> dict[str, Call]:
    """Each peer that can go from `logits` to tokens under `params`."""
    (batch, vocab), calls = logits[0].shape, {}
    if vllm := _vllm_steps(batch, vocab, params):
        calls["vLLM"] = lambda x: vllm.draw(x, True, fp64)
        if vllm.filters:
            calls["vLLM"] = lambda x: vllm.draw(vllm.truncate((x / TEMPERATURE).float()), fp64=fp64)
    ks, ps = set(params.top_k.tolist()), set(params.top_p.tolist())
    if len(ks) == len(ps) == 1 and not fp64:
        calls |= flashinfer_samplers(ks.pop(), ps.pop())
    inputs = tensors(logits) if calls else []
    return {name: rotating(call, inputs) for name, call in calls.items()}


def verifiers(targets: list[jax.Array], drafts: list[Any], params: Any, by_block: bool) -> dict[str, Call]:
    """`drafts` are (scaled logits, probabilities, tokens), and `params` has a row for each target row.

    FlashInfer cannot verify by block.
    """
    (batch, slots, vocab), calls = targets[0].shape, {}
    steps, module = _vllm_steps(batch * slots, vocab, params), "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils"
    if steps and (vllm := gpu_peer(module)):
        torch = optional("torch")
        ids = functools.partial(torch.arange, dtype=torch.int32, device="cuda")
        layout = (
            ids(batch + 1) * slots, ids(batch * slots).long(), ids(batch), ids(batch).repeat_interleave(slots),
            ids(slots).repeat(batch), torch.ones(batch, device="cuda"), ids(batch).long(), slots - 1,
        )  # fmt: skip
        inputs = [
            (types.SimpleNamespace(values=logits, row_mapping=None), torch.cat([0 * x[:, :1], x], 1).flatten())
            for logits, _, x in tensors(drafts)
        ]
        prepare = (lambda x: steps.truncate(x.clone())) if steps.filters else (lambda x: x)
        calls["vLLM"] = rotating(
            lambda x, draft: vllm.rejection_sample(
                prepare(x.view(-1, vocab)), *draft, *layout, use_block_verification=by_block
            ),
            tensors(targets),
            inputs,
        )
    if not by_block and (fi := gpu_peer("flashinfer.sampling")):
        k, p = int(params.top_k[0]), float(params.top_p[0])

        def verify(x: Any, draft: Any) -> Any:
            probs = fi.softmax(x.view(-1, vocab))
            probs = fi.top_k_renorm_probs(probs, k) if k else probs
            probs = fi.top_p_renorm_probs(probs, p) if p < 1 else probs
            return fi.chain_speculative_sampling(draft[1], draft[2], probs.view(x.shape))

        calls["FlashInfer"] = rotating(verify, tensors(targets), tensors(drafts))
    return calls


def full_pipeline(logits: list[jax.Array], params: Any, history: Any, mask: jax.Array, top: int) -> dict[str, Call]:
    """vLLM's kernels for a bitmask, the penalties, temperature, top-k, top-p, the draw and raw logprobs."""
    batch, vocab = logits[0].shape
    names = ("sample.penalties", "sample.logprob", "sample.gumbel", "structured_outputs")
    penalties, logprob, gumbel, grammar = modules = [gpu_peer(f"vllm.v1.worker.gpu.{name}") for name in names]
    if not all(modules) or not (steps := _vllm_steps(batch, vocab, params)):
        return {}
    torch = optional("torch")
    bits, seen, counts, temperature = tensors((mask, history.seen, history.counts, params.temperature))
    amounts = tensors((params.repetition_penalty, params.frequency_penalty, params.presence_penalty))
    rows, starts = steps.slots, torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    zeros, blocks = torch.zeros_like(rows), (batch, -(-vocab // 8192))

    def run(raw: Any) -> Any:
        x = raw.float()
        grammar._apply_grammar_bitmask_kernel[blocks](
            x, vocab, rows, starts, bits, bits.stride(0), vocab, MASK_STRIDE=1
        )
        penalties.apply_penalties(x, rows, zeros, zeros, *amounts, seen, counts)
        gumbel.apply_temperature(x, rows, temperature)
        return logprob.compute_topk_scores(raw, top, steps.draw(steps.truncate(x)))

    return {"vLLM": rotating(run, tensors(logits))}
