"""A vLLM engine in this process, which a suite drives one step at a time."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

import filelock

SETTLING_STEPS = 3  # Steps overlap, so the first few after a change are not timed.
PLUG_IN = {"worker_extension_cls": "jsampler.engines.vllm.Extension"}
# Qwen3's sizes: the hidden size, the layers, the heads and the MLP.
SHAPES = {"0.6B": (1024, 28, 16, 3072), "8B": (4096, 36, 32, 12288)}

_folder = tempfile.TemporaryDirectory()


def random_qwen(size: str, layers: int | None = None) -> str:
    """A folder with the config of a model, for vLLM's dummy weights."""
    hidden, own_layers, heads, mlp = SHAPES[size]
    config = {
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": hidden, "head_dim": 128,
        "num_hidden_layers": layers or own_layers, "num_attention_heads": heads, "num_key_value_heads": 8,
        "vocab_size": 151_936, "intermediate_size": mlp, "max_position_embeddings": 4096, "torch_dtype": "bfloat16",
    }  # fmt: skip
    folder = tempfile.mkdtemp(dir=_folder.name)
    pathlib.Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def _spread_logits(model: Any, noise: float) -> None:
    """vLLM's random weights give flat rows. These give logits a deviation of 4, about that of a real model's."""
    import torch

    with torch.no_grad():
        torch.manual_seed(0)
        model.model.embed_tokens.weight.normal_()
        model.model.norm.weight.fill_(1)
        head = model.lm_head.weight.normal_(std=4 / model.lm_head.weight.shape[1] ** 0.5)
        head.add_(torch.randn_like(head), alpha=noise * 4 / head.shape[1] ** 0.5)


def in_turn(lock: str | None) -> contextlib.AbstractContextManager[Any]:
    """Engines that share the file `lock` start side by side, and take turns to be timed."""
    return filelock.FileLock(lock) if lock else contextlib.nullcontext()


class Engine:
    """`model` is a name, a folder, or a key of `SHAPES`. A random drafter has a noisy copy of the output layer."""

    def __init__(self, model: str, **options: Any) -> None:
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        import vllm

        if is_random := model in SHAPES:
            model, options = random_qwen(model), {"load_format": "dummy", "skip_tokenizer_init": True, **options}
        self.llm = vllm.LLM(model, **{"max_model_len": 1100, "enable_prefix_caching": False, **options})
        self.core = self.llm.llm_engine
        self.runner = self.core.model_executor.driver_worker.model_runner
        if is_random:
            _spread_logits(self.runner.model, 0)
            if (drafter := self.runner.get_draft_model()) is not None:
                _spread_logits(drafter, 0.25)
            self.runner.on_target_weights_replaced()

    @contextlib.contextmanager
    def serving(self, prompts: list[Any], **request: Any) -> Iterator[None]:
        """Keeps a request for each prompt running."""
        import vllm

        params = vllm.SamplingParams(**{"max_tokens": 900, "ignore_eos": True, "detokenize": False, **request})
        names = [self.core.add_request(uuid.uuid4().hex, prompt, params) for prompt in prompts]
        yield
        self.core.abort_request(names, internal=True)
        for _ in range(SETTLING_STEPS):
            self.step()

    def step(self) -> tuple[float, list[int]]:
        """Its seconds and each request's new tokens. It leaves out the front end, which a server runs apart."""
        begun = time.perf_counter()
        outputs = self.core.engine_core.get_output().outputs
        return time.perf_counter() - begun, [len(output.new_token_ids) for output in outputs]


def short_prompts(count: int) -> list[Any]:
    return [{"prompt_token_ids": [7 + row] * 4} for row in range(count)]
