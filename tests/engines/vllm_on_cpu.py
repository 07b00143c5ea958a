"""Runs vLLM's CUDA wheel on a CPU. Import this before vLLM.

The scheduler, the model runner and the samplers are vLLM's own, with their Triton kernels interpreted. Only paged
attention, which the wheel lacks for a CPU, is written here.
"""

import os
import types

import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_ENABLE_V1_MULTIPROCESSING="0")
# vLLM keeps a Triton that has no driver only if CUDA_VISIBLE_DEVICES is set and empty.
os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """A cache is [pages, heads, page size, width]. Slot -1 is padding."""
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            page, place = divmod(slot, key_cache.shape[2])
            key_cache[page, :, place], value_cache[page, :, place] = key[token], value[token]


def _attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    assert options["causal"]
    assert options["sliding_window"] <= 0
    assert not options["softcap"]
    page_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        new, places = slice(*query_start_loc[request : request + 2].tolist()), torch.arange(length)
        where = (block_table[request, places // page_size], slice(None), places % page_size)
        keys, values = (cache[where].repeat_interleave(group, 1) for cache in (key_cache, value_cache))
        scores = torch.einsum("qhd,khd->hqk", query[new], keys) * scale
        scores.masked_fill_(places > places[length - scores.shape[1] :, None], -torch.inf)
        output[new] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def install():
    import vllm.v1.worker.cpu.shm  # noqa: F401  As the CPU worker does: it replaces pinned memory and streams.
    from vllm import _cpu_ops
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.metrics import logits

    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = _store, _attention
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run this kernel. vLLM then sorts in PyTorch.
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch  # From 0.36 it is in C++.
    logits.libdevice = types.SimpleNamespace(isnan=lambda x: x != x)  # Nor has it libdevice.
