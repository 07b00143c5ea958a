"""The chance that a draft stands, which is the sum of min(P, Q), on a real target's own text. It runs on a CPU too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from absl import flags
from torch import Tensor

import jsampler.torch as jt
from benchmarks import cases, reporting

_PAIRS = flags.DEFINE_list(
    "pairs",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct:HuggingFaceTB/SmolLM2-360M-Instruct",
        "distilbert/distilgpt2:openai-community/gpt2",
    ],
    "Each is a drafter and its target, as names or folders with a colon between.",
)
_LENGTH = flags.DEFINE_integer("length", 96, "Tokens of each text.")

_DEVICE, _TUNING_TEXTS = "cuda" if torch.cuda.is_available() else "cpu", 3
_FILTERS = {"T=0.7, k=20, p=0.8": jt.SamplingParams(0.7, 20, 0.8), "T=1, p=0.95": jt.SamplingParams(top_p=0.95)}


def _states_and_logits(drafter_name: str, target_name: str) -> tuple[Any, Tensor, Tensor]:
    """The drafter's output layer and its states `[texts, length, H]`, and the target's logits at the same places."""
    drafter, target = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(_DEVICE)
        for name in (drafter_name, target_name)
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(target_name, padding_side="left")
    tokenizer.pad_token, length = tokenizer.eos_token, _LENGTH.value
    inputs = tokenizer(cases.prompts_for(tokenizer), padding=True, return_tensors="pt").to(_DEVICE)
    torch.manual_seed(0)
    written = target.generate(
        **inputs, do_sample=True, temperature=0.8, top_p=0.95, top_k=0, min_new_tokens=length, max_new_tokens=length,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, length), value=1)
    states = drafter.base_model(written.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    return drafter.get_output_embeddings(), states[0][:, -length - 1 : -1], torch.stack(written.logits, 1)


def _acceptance(p: Tensor, q: Any) -> float:
    if isinstance(q, jt.SparseProbs):
        p, q = p.gather(1, q.ids.clamp(min=0)), q.probs
    return torch.minimum(p, q).sum(1).mean().item()


@torch.no_grad()
def _rows(drafter: str, target: str) -> Iterator[dict[str, Any]]:
    head, states, wanted = _states_and_logits(drafter, target)
    tuned, untuned = (jt.prepare_draft_layer(head.weight, examples=x) for x in (states[:_TUNING_TEXTS], None))
    hidden, wanted = (x[_TUNING_TEXTS:].flatten(0, 1) for x in (states, wanted))
    logits, options = head(hidden), dict[str, Any](position=0, step=0)
    for name, params in _FILTERS.items():
        p = jt.process_logits(wanted, params).softmax(1)
        whole = _acceptance(p, jt.draft(0, logits, params, **options).probs)
        others = {
            "2 bits": jt.draft_from_hidden(0, hidden, tuned, params, low_bit=True, **options),
            "2 bits, no examples": jt.draft_from_hidden(0, hidden, untuned, params, low_bit=True, **options),
            "plain product": jt.draft_from_hidden(0, hidden, tuned, params, low_bit=False, **options),
            "temperature alone": jt.draft(0, logits, jt.SamplingParams(params.temperature), **options),
            "greedy": jt.draft(0, logits, jt.SamplingParams(0.0), **options),
        }
        shares = {way: f"{_acceptance(p, drafted.probs) / whole:.1%}" for way, drafted in others.items()}
        yield {"drafter": drafter, "filters": name, "positions": len(p), "whole layer": whole, **shares}


def main(_: list[str]) -> None:
    reporting.report(reporting.collect(row for pair in _PAIRS.value for row in _rows(*pair.split(":"))))
