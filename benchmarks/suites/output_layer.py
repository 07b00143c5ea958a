"""Holds `sample_from_hidden` against `sample` on real hidden states, and times it against the plain product."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from absl import app, flags

import jsampler.torch as jt
from benchmarks import cases, catalogue, reporting, timing

_PARTS = flags.DEFINE_list("parts", ["tokens", "speed", "refresh"], "What to run.")
_MODELS = flags.DEFINE_list(
    "models", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"], "Names or folders."
)
_DRAWS = flags.DEFINE_integer("draws", 1_000_000, "For each model, shared among the settings.")
_DEPTHS = flags.DEFINE_list("depths", ["1024", "4096"], "H of the random layers that are timed.")
_BATCHES = flags.DEFINE_list("batches", ["1", "8", "16", "32", "256"], "Rows in a timed call.")
_VOCAB = flags.DEFINE_integer("vocab", 151_936, "V of the random layers.")
_CALLS = flags.DEFINE_integer("calls", 20, "Calls in a timing.")

_DEVICE, _BATCH = "cuda" if torch.cuda.is_available() else "cpu", 256
_ROUNDING = 2.0**-15  # Four float32 steps at GPT-2's logits, which lie near -100.
_SETTINGS = {
    "greedy": jt.SamplingParams(0.0),
    "temperature": jt.SamplingParams(cases.TEMPERATURE),
    "min-p=0.05": jt.SamplingParams(cases.TEMPERATURE, min_p=0.05),
    "k=50, p=0.9": jt.SamplingParams(cases.TEMPERATURE, 50, 0.9),
}
_SCREENS = {"product": False, "screen": True, "default": None}
_OPENINGS = [
    "Glaciers move because", "import argparse\n", "My dear aunt,", "How do vaccines work?", "The ferry left before",
    "Step 3. Fold the dough", "Die Stadt liegt am", "Shares fell sharply after", "SELECT name FROM", "Let x be prime.",
]  # fmt: skip


@functools.cache
def real_layer(name: str) -> tuple[jt.OutputLayer, torch.Tensor]:
    """In bfloat16, with the states of the model's own text. Those of two openings tune it, and are not returned."""
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, head, states = tokenizer.eos_token, model.to(_DEVICE).get_output_embeddings(), []
    head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][:, -1].bfloat16()))
    torch.manual_seed(0)
    model.generate(
        **tokenizer(_OPENINGS, return_tensors="pt", padding=True).to(_DEVICE), min_new_tokens=128, max_new_tokens=128,
        do_sample=True, temperature=cases.TEMPERATURE, top_k=0, top_p=1.0,
    )  # fmt: skip
    hidden = torch.stack(states, 1)
    return jt.prepare_output_layer(head.weight.detach().bfloat16(), examples=hidden[:2]), hidden[2:].flatten(0, 1)


def random_layer(depth: int, alike: bool = False) -> tuple[jt.OutputLayer, torch.Tensor]:
    """Rows that are `alike` come in two kinds, so the screen leaves half of them."""
    torch.manual_seed(0)
    weight = torch.randn(_VOCAB.value, depth, device=_DEVICE, dtype=torch.bfloat16).mul_(3 / depth**0.5)
    weight = weight[torch.arange(len(weight), device=_DEVICE) % 2] if alike else weight
    return jt.prepare_output_layer(weight), torch.randn(4 * _BATCH, depth, device=_DEVICE, dtype=torch.bfloat16)


def _beyond_rounding(seed: int, logits: Any, params: jt.SamplingParams, ours: Any, theirs: Any) -> int:
    """How many rows still differ when the two tokens' logits each move by `_ROUNDING`, in favour of ours."""
    rows, nudged = torch.arange(len(logits), device=_DEVICE), logits.clone()
    step = _ROUNDING * (ours != theirs)
    nudged[rows, ours] += step
    nudged[rows, theirs] -= step
    return int((ours != jt.sample(seed, nudged, params, position=0).tokens).sum())


def tokens() -> Iterator[dict[str, Any]]:
    for name, (setting, params) in itertools.product(_MODELS.value, _SETTINGS.items()):
        layer, hidden = real_layer(name)
        batches = [(x, (x.double() @ layer.weight.double().T).float()) for x in hidden.split(_BATCH)]
        differ, beyond, counts, vocab = 0, 0, [], len(layer.weight)
        for seed in range(-(-_DRAWS.value // (_BATCH * len(_SETTINGS)))):
            states, logits = batches[seed % len(batches)]
            ours = jt.sample_from_hidden(seed, states, layer, params, position=0, screen=True).tokens
            theirs = jt.sample(seed, logits, params, position=0).tokens
            if count := int((ours != theirs).sum()):
                differ, beyond = differ + count, beyond + _beyond_rounding(seed, logits, params, ours, theirs)
            if seed < len(batches):
                candidates = jt.screen_candidates(seed, states, layer, params, position=0)
                counts.append(jt.unpack_mask(candidates, vocab).sum(-1))
        left = torch.cat(counts).float()
        yield {
            "model": name, "setting": setting, "draws": (seed + 1) * _BATCH, "differ": differ,
            "beyond rounding": beyond, "median left": left.median().item(),
            "99th percentile": left.quantile(0.99).item(), "share with all left": (left == vocab).float().mean().item(),
        }  # fmt: skip


def _draw(side: str, states: Any, layer: jt.OutputLayer, params: jt.SamplingParams, seed: int) -> Any:
    hidden = states[seed % len(states)]
    if side == "bfloat16 logits":  # As an engine does it today. Their rounding changes some tokens.
        return jt.sample(seed, hidden @ layer.weight.T, params, position=0).tokens
    return jt.sample_from_hidden(seed, hidden, layer, params, position=0, screen=_SCREENS[side]).tokens


def speed() -> Iterator[dict[str, Any]]:
    layers: dict[str, Any] = {
        f"random, H={depth}": functools.partial(random_layer, int(depth)) for depth in _DEPTHS.value
    }
    layers[f"alike, H={_DEPTHS.value[0]}"] = functools.partial(random_layer, int(_DEPTHS.value[0]), alike=True)
    for name, make in (layers | {name: functools.partial(real_layer, name) for name in _MODELS.value}).items():
        layer, hidden = make()
        for setting, batch in itertools.product(("k=50, p=0.9", "temperature"), map(int, _BATCHES.value)):
            states, params = hidden[: 4 * batch].split(batch), _SETTINGS[setting]
            row = {
                "layer": name,
                "setting": setting,
                "B": batch,
                "default": jt.choose_screen(states[0], layer, params)[0],
            }
            for side in ("bfloat16 logits", *_SCREENS):
                call = functools.partial(_draw, side, states, layer, params)
                row |= timing.columns(call, _CALLS.value, f"{side}, ")
            yield row


def _refresh(layer: jt.OutputLayer, _: int) -> torch.Tensor:
    return jt.refresh_output_layer(layer).quantised.rows


def refresh() -> Iterator[dict[str, Any]]:
    for depth in _DEPTHS.value:
        call = functools.partial(_refresh, random_layer(int(depth))[0])
        yield {"layer": f"random, H={depth}", "refresh, wall us": timing.wall_time(call, 2)}


def main(_: list[str]) -> None:
    parts = {"tokens": tokens, "speed": speed, "refresh": refresh}
    if not set(_PARTS.value) <= parts.keys():
        raise app.UsageError(f"--parts takes {', '.join(parts)}")
    if _MODELS.value and _PARTS.value != ["refresh"]:
        catalogue.require("--models", "transformers")
    reporting.report(reporting.collect(row for part in _PARTS.value for row in parts[part]()))
