"""Top-p rollouts, stored with their kept ids, then policy-gradient steps on them. Needs the `transformers` extra."""

import argparse
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import jsampler.torch as jt

PARAMS = jt.SamplingParams(temperature=1.0, top_p=0.95)
MAX_KEPT = 64
Rollouts = dict[str, torch.Tensor]


@torch.no_grad()
def roll_out(model: Any, prompts: torch.Tensor, length: int, seed: int) -> Rollouts:
    """What an inference worker hands to the trainer."""
    text, steps = prompts, []
    for position in range(length):
        output = model(text, logits_to_keep=1)
        drawn = jt.sample(
            seed, output.logits[:, -1], PARAMS, position=position, max_kept=MAX_KEPT, num_logprobs=0,
            logprobs_mode="processed_logprobs",
        )  # fmt: skip
        assert drawn.logprobs is not None
        steps.append((drawn.tokens, drawn.logprobs.values[:, 0], drawn.kept.ids.int(), drawn.kept.count.int()))
        text = torch.cat([text, drawn.tokens[:, None]], 1)
    columns = (torch.stack(column, 1) for column in zip(*steps, strict=True))
    return {"prompts": prompts, **dict(zip(("tokens", "logprobs", "kept_ids", "kept_count"), columns, strict=True))}


def train(model: Any, rollouts: Rollouts, rewards: torch.Tensor, steps: int) -> Iterator[dict[str, float]]:
    """Clipped policy-gradient steps. Yields what each saw before its update."""
    tokens, old = rollouts["tokens"], rollouts["logprobs"]
    kept, text = jt.KeptIds(rollouts["kept_ids"], rollouts["kept_count"]), torch.cat([rollouts["prompts"], tokens], 1)
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    for _ in range(steps):
        hidden = model.base_model(text[:, :-1]).last_hidden_state[:, -tokens.shape[1] :]
        new, entropy = jt.kept_logprobs(hidden, model.lm_head.weight, tokens, kept, PARAMS, return_entropy=True)
        ratio = (new - old).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        with torch.no_grad():  # What a trainer gets that knows the temperature, but not the kept set.
            untruncated = jt.token_logprobs(
                model.lm_head(hidden), tokens, jt.SamplingParams(PARAMS.temperature), logprobs_mode="processed_logprobs"
            )
        yield {
            "ratio": ratio.mean().item(),
            "farthest from 1": (ratio - 1).abs().max().item(),
            "ratio without the kept set": (untruncated - old).exp().mean().item(),
            "entropy": entropy.mean().item(),
            "gain": gain.item(),
        }
        optimizer.zero_grad()
        (-gain).backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=24, help="in each rollout")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids.to(device)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "rollouts.pt")
        torch.save(roll_out(model, prompt.expand(args.rollouts, -1), args.tokens, args.seed), path)
        rollouts = torch.load(path)
    count = rollouts["kept_count"]
    print(f"{count.numel()} tokens keep {count.float().mean():.1f} on average; {(count > MAX_KEPT).sum()} overflowed")
    short_words = [-float(len(text)) for text in tokenizer.batch_decode(rollouts["tokens"])]
    for step, seen in enumerate(train(model, rollouts, torch.tensor(short_words, device=device), args.steps)):
        print(f"step {step}:", ", ".join(f"{name} {value:.4f}" for name, value in seen.items()))


if __name__ == "__main__":
    main()
