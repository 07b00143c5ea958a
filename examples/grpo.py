"""TRL's GRPOTrainer, with rollouts that jsampler draws and then scores under their kept sets. Needs trl 1.21.

It replaces private methods of that release, and is for one process, text alone, and a model with a plain output layer.
"""

import argparse
import tempfile
from typing import Any

import datasets
import huggingface_hub
import torch
import trl
from torch import Tensor

import jsampler.torch as jt

PARAMS = jt.SamplingParams(temperature=1.0, top_p=0.95)
MAX_KEPT = 64


def positions(attention_mask: Tensor) -> Tensor:
    return (attention_mask.cumsum(1) - 1).clamp(min=0)


class Trainer(trl.GRPOTrainer):
    """TRL carries a list of integers for each token as its `sampling_mask`. Here it holds the count, then the ids."""

    @torch.no_grad()
    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> tuple[Any, ...]:
        batch = self.processing_class.pad({"input_ids": prompt_ids}, padding_side="left", return_tensors="pt")
        new, seen, cache = batch.input_ids.to(self.model.device), batch.attention_mask.to(self.model.device), None
        stop_ids, running = new.new_tensor(self.eos_token_ids), torch.ones_like(seen[:, 0], dtype=torch.bool)
        steps: list[tuple[Tensor, ...]] = []
        while len(steps) < self.max_completion_length and running.any():
            where = positions(seen)[:, -new.shape[1] :]
            output = self.model(new, seen, where, past_key_values=cache, use_cache=True, logits_to_keep=1)
            drawn = jt.sample(
                None, output.logits[:, -1], PARAMS, max_kept=MAX_KEPT, num_logprobs=0,
                logprobs_mode="processed_logprobs",
            )  # fmt: skip
            assert drawn.logprobs is not None
            kept = torch.cat([drawn.kept.count[:, None], drawn.kept.ids], 1)
            steps.append((running, drawn.tokens, drawn.logprobs.values[:, 0], kept))
            new, seen, cache = drawn.tokens[:, None], torch.cat([seen, seen[:, -1:]], 1), output.past_key_values
            running = running & ~torch.isin(drawn.tokens, stop_ids)
        is_real, *columns = (torch.stack(column, 1) for column in zip(*steps, strict=True))
        return tuple([row[real].tolist() for row, real in zip(column, is_real, strict=True)] for column in columns)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, length: int, *, sampling_mask: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor, None]:
        states = model.base_model(input_ids, attention_mask, positions(attention_mask)).last_hidden_state
        tokens = input_ids.masked_fill(attention_mask == 0, -1)[:, -length:]
        kept = jt.KeptIds(sampling_mask[..., 1:], sampling_mask[..., 0])
        logprobs, entropy = jt.kept_logprobs(
            states[:, -length - 1 : -1], model.lm_head.weight, tokens, kept, PARAMS, return_entropy=True
        )
        self.latest = logprobs.detach()
        return logprobs, entropy, None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """The ratio is taken against the logprobs of the rollout itself, since they are of the same distribution."""
        drawn, is_real = inputs["sampling_per_token_logps"], inputs["completion_mask"] == 1
        loss = super()._compute_loss(model, inputs | {"old_per_token_logps": drawn})
        ratio, overflowed = (self.latest - drawn)[is_real].exp(), inputs["sampling_mask"][..., 0] > MAX_KEPT
        print(
            f"step {self.state.global_step}: {len(ratio)} tokens, {overflowed.sum()} overflowed, "
            f"ratio from {ratio.min():.4f} to {ratio.max():.4f}"
        )
        return loss


def short_words(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [-float(len(completion[0]["content"])) for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="in each rollout")
    parser.add_argument("--steps", type=int, default=4, help="two on each batch of rollouts")
    args = parser.parse_args()

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # Or TRL would report the run.
    topics = "a lighthouse", "a fox that lives under a railway bridge"
    prompts = [[{"role": "user", "content": f"Tell me a story about {topic}."}] for topic in topics]
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder, model_init_kwargs={"dtype": torch.float32}, bf16=False, gradient_checkpointing=False,
            per_device_train_batch_size=4, num_generations=2, num_iterations=2, max_completion_length=args.tokens,
            max_steps=args.steps, learning_rate=1e-6, save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        Trainer(args.model, short_words, config, datasets.Dataset.from_dict({"prompt": prompts})).train()


if __name__ == "__main__":
    main()
