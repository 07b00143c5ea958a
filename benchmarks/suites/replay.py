"""Measures how far the replay of an overflowed kept set drifts from the rollout's own set as a model is trained.

A real model samples text, and takes policy-gradient steps on it with random advantages.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from absl import flags

import jsampler.torch as jt
from benchmarks import reporting

_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
_ROLLOUTS = flags.DEFINE_integer("rollouts", 8, "Texts in the batch.")
_TOKENS = flags.DEFINE_integer("tokens", 32, "In each rollout.")
_UPDATES = flags.DEFINE_integer("updates", 4, "Steps of Adam, all on that batch.")
_RATE = flags.DEFINE_float("learning_rate", 1e-6, "Of Adam.")

_PARAMS, _MOST_KEPT = jt.SamplingParams(temperature=1.0, top_p=0.95), 64


@torch.no_grad()
def _roll_out(model: Any, text: torch.Tensor) -> torch.Tensor:
    output = model(text)
    for position in range(_TOKENS.value):
        tokens = jt.sample(0, output.logits[:, -1], _PARAMS, position=position).tokens[:, None]
        text, output = torch.cat([text, tokens], 1), model(tokens, past_key_values=output.past_key_values)
    return text


def _drift(model: Any, text: torch.Tensor) -> Iterator[dict[str, Any]]:
    tokens, optimizer = text[:, -_TOKENS.value :], torch.optim.Adam(model.parameters(), lr=_RATE.value)
    advantage = torch.randn(len(text), 1, generator=torch.Generator().manual_seed(0))
    for updates in reporting.progress(range(_UPDATES.value + 1), "updates"):
        logits = model(text[:, :-1], logits_to_keep=_TOKENS.value).logits
        if not updates:
            bits = jt.sample(0, logits, _PARAMS, position=0, return_kept=True).kept
            ids = jt.sample(0, logits, _PARAMS, position=0, max_kept=_MOST_KEPT).kept
            old, overflowed = jt.token_logprobs(logits.detach(), tokens, _PARAMS, kept=bits), ids.count > _MOST_KEPT
        replayed, true = (jt.token_logprobs(logits, tokens, _PARAMS, kept=kept) for kept in (ids, bits))
        top = jt.sample(0, logits, jt.SamplingParams(top_k=ids.count), position=0, return_kept=True).kept
        shared = jt.unpack_mask(top & bits, logits.shape[-1]).sum(-1) / ids.count
        error, moved = ((x - true).detach().abs()[overflowed] for x in (replayed, old))
        yield {
            "updates": updates,
            "overflowed, %": 100 * overflowed.float().mean().item(),
            "of the set replayed, %": 100 * shared[overflowed].mean().item(),
            "mean error of a logprob": error.mean().item(),
            "largest error": error.max().item(),
            "mean change by training": moved.mean().item(),
        }
        optimizer.zero_grad()
        (-advantage * (replayed - old).exp()).mean().backward()
        optimizer.step()


def main(_: list[str]) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL.value)
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL.value, dtype=torch.float32)
    chat = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    reporting.report(list(_drift(model, _roll_out(model, prompt.expand(_ROLLOUTS.value, -1)))))
