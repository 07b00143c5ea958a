"""Every suite, described without importing it.

To add one, write a module in `suites/` with its flags and a `main(argv)`, and give it a line in `SUITES`. A suite of
`suites/speed/` is a function in its `goals.py`, and a line here with that function's name.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import NamedTuple

from absl import app


class Suite(NamedTuple):
    description: str
    module: str  # Under `benchmarks`. Suites that share one run together, and its `main` gets their names.
    packages: tuple[str, ...] = ()  # That it cannot run without.
    environment: Mapping[str, str] = {}  # Set before JAX or PyTorch is imported.


_SHARED_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# One allocation for each array, or an access past its end would land in the same pool and go unseen.
_NO_POOLS = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_JAX_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def _speed(description: str, *packages: str) -> Suite:
    return Suite(description, "suites.speed", packages, _SHARED_CARD)


SUITES = {
    "headline": _speed("Logits to token for the usual filters, beside FlashInfer and vLLM. GPU."),
    "nvrtc": _speed("The headline cases from PyTorch, on NVRTC's build of the kernels. GPU.", "torch"),
    "small_card": _speed("The kernels as they are planned for the smallest card. GPU.", "torch"),
    "xla": _speed("The XLA implementation, beside FlashInfer and vLLM. GPU."),
    "stock": _speed("Against top-k and top-p written in plain JAX. GPU."),
    "speech": _speed("topk_gumbel_sample at the sizes of speech codebooks. GPU."),
    "speculative": _speed("Drafting, verification and recovery. GPU."),
    "features": _speed("Penalties, a mask, filters and logprobs, all in one call. GPU."),
    "pytorch": _speed("The wall time of eager calls and of CUDA graphs. GPU.", "torch"),
    "engine": _speed("What slots, flat rows, filter orders and trees add to a call. GPU.", "torch"),
    "cliffs": _speed("Every filter on hard rows, at many sizes, in search of a slow case. GPU."),
    "cpu": _speed("Top-k and top-p on a CPU, beside transformers."),
    "options": Suite("What the rarer options and the rules against repeats cost.", "suites.options"),
    "output_layer": Suite("The tokens and the speed of sample_from_hidden.", "suites.output_layer", ("torch",)),
    "drafting": Suite("The speed of draft_from_hidden. GPU.", "suites.drafting", ("torch",), _SHARED_CARD),
    "acceptance": Suite(
        "How many drafts the 2-bit layer costs on real models.", "suites.acceptance", ("torch", "transformers")
    ),
    "scoring": Suite("Top logprobs and entropy, beside vLLM. GPU.", "suites.scoring", ("torch", "vllm"), _SHARED_CARD),
    "training": Suite("The time and memory of logprobs with their gradients.", "suites.training"),
    "replay": Suite(
        "How far a replayed kept set drifts as a real model is trained.", "suites.replay", ("torch", "transformers")
    ),
    "plug_ins": Suite(
        "The samplers of vLLM and Qwen3-TTS, with the plug-in and without.", "suites.plug_ins", ("torch",)
    ),
    "vllm_engine": Suite(
        "Whole decode steps of vLLM, with the plug-in and without. GPU.",
        "suites.vllm_engine",
        ("vllm",),
        _JAX_ON_THE_CPU,
    ),
    "vllm_drafts": Suite(
        "Speculative decoding in vLLM, with our drafts and with its own. GPU.",
        "suites.vllm_drafts",
        ("vllm",),
        _JAX_ON_THE_CPU,
    ),
    "xla_path": Suite("The XLA implementation, beside another checkout's.", "suites.xla_path", (), _SHARED_CARD),
    "startup": Suite("The first call of a shape, with empty caches and full ones.", "suites.startup", (), _SHARED_CARD),
    "growth": Suite("Whether time and memory level off in a long eager loop.", "suites.growth"),
    "neighbour": Suite(
        "The memory that a call adds while PyTorch fills the card. GPU.", "suites.neighbour", ("torch",)
    ),
    "collectives": Suite("The bytes that a split vocabulary exchanges, on a CPU.", "suites.collectives"),
    "torch_collectives": Suite(
        "The same from PyTorch, over processes.", "suites.torch_collectives", ("torch",), _JAX_ON_THE_CPU
    ),
    "precision": Suite("Whether a rare token wins at its true rate.", "suites.precision", ("scipy",)),
    "noise_quality": Suite("The uniformity and independence of the noise.", "suites.noise_quality", ("scipy",)),
    "sanitize": Suite("Launches every kernel, for compute-sanitizer to watch. GPU.", "suites.sanitize", (), _NO_POOLS),
    "make_logits": Suite(
        "Writes a real model's logits, for --real_logits.", "suites.make_logits", ("torch", "transformers")
    ),
}


def require(purpose: str, *packages: str) -> None:
    """Stops a run before it starts, rather than at the import that it reaches minutes later."""
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise app.UsageError(f"{purpose} needs what is not installed: pip install {' '.join(missing)}")
