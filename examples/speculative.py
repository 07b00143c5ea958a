"""A small model drafts for a larger one, with each verification method. Needs the `transformers` extra.

With --two-bits, the drafts come from a 2-bit copy of the drafter's output layer.
"""

import argparse
import inspect
from typing import Any

import torch
import transformers

import jsampler.torch as jt


class Model:
    """A causal model whose cache follows the text that it is asked about."""

    def __init__(self, name: str, device: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        self.body, self.head = self.model.base_model, self.model.get_output_embeddings()
        self.cache, self.text = transformers.DynamicCache(), list[int]()
        self.draft_layer: jt.DraftLayer[torch.Tensor] | None = None
        # The argument's name changed within transformers 5.
        self.keyword = "cache" if "cache" in inspect.signature(self.body.forward).parameters else "past_key_values"

    def states(self, text: list[int], rows: int) -> torch.Tensor:
        """The hidden states `[1, rows, H]` after each of the last `rows` tokens of `text`."""
        shared = [a == b for a, b in zip(self.text, text[:-rows], strict=False)]
        cached = [*shared, False].index(False)
        if cached < len(self.text):
            self.cache.crop(cached - len(self.text))
        self.text, new = text, torch.tensor([text[cached:]], device=self.model.device)
        return self.body(new, **{self.keyword: self.cache}).last_hidden_state[:, -rows:]

    def draft(self, seed: int, text: list[int], params: jt.SamplingParams, **options: Any) -> Any:
        hidden = self.states(text, 1)[:, 0]
        if self.draft_layer is None:
            return jt.draft(seed, self.head(hidden), params, max_probs=512, **options)
        # A layer this small would not use its 2-bit copy by default.
        return jt.draft_from_hidden(seed, hidden, self.draft_layer, params, low_bit=True, **options)


def generate(
    drafter: Model, target: Model, prompt: list[int], seed: int, method: Any, args: argparse.Namespace
) -> tuple[list[int], int]:
    """The new tokens, and how many rounds they took."""
    params, output, rounds = jt.SamplingParams(args.temperature, top_p=args.top_p), list[int](), 0
    end = target.model.config.eos_token_id
    while len(output) < args.max_tokens and end not in output:
        drafts, lists = list[int](), list[Any]()
        for step in range(args.drafts):
            text = prompt + output + drafts
            drafted = drafter.draft(seed, text, params, position=len(output), step=step, method=method)
            drafts, lists = drafts + drafted.tokens.tolist(), [*lists, drafted.probs]
        probs = jt.SparseProbs(torch.stack([q.ids for q in lists], 1), torch.stack([q.probs for q in lists], 1))
        logits = target.head(target.states(prompt + output + drafts, args.drafts + 1))
        proposed = torch.tensor([drafts], device=logits.device)
        result = jt.rejection_sample(seed, logits, proposed, probs, params, position=len(output), method=method)
        output, rounds = output + result.tokens[0, : result.num_tokens[0]].tolist(), rounds + 1
    return output[: output.index(end) + 1] if end in output else output, rounds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Write a short story about a lighthouse keeper.")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", type=int, default=4, choices=range(1, 32), metavar="1..31")
    parser.add_argument("--temperature", type=float, default=0.9)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=1, help="how many texts to average the rate over")
    parser.add_argument("--two-bits", action="store_true", help="draft from a 2-bit copy of the output layer")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.target)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": args.prompt}], add_generation_prompt=True)
    drafter, target = Model(args.drafter, device), Model(args.target, device)
    if args.two_bits:
        examples = drafter.states(prompt.input_ids, len(prompt.input_ids))[0]
        drafter.draft_layer = jt.prepare_draft_layer(drafter.head.weight, examples=examples)
    for method in ("token", "block", "coupled"):
        runs = [generate(drafter, target, prompt.input_ids, seed, method, args) for seed in range(args.seeds)]
        tokens, rounds = sum(len(output) for output, _ in runs), sum(rounds for _, rounds in runs)
        print(f"\n{method}: {tokens / rounds:.2f} tokens per round ({tokens} in {rounds})")
        print(tokenizer.decode(runs[0][0], skip_special_tokens=True), flush=True)


if __name__ == "__main__":
    main()
