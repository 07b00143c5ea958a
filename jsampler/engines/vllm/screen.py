"""Draws a small batch from its hidden states, without most of the output layer. See docs/how-to/vllm.md."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.output import SamplerOutput

import jsampler.torch as jt
from jsampler.engines.vllm import heads
from jsampler.engines.vllm.calls import Layout, Needs
from jsampler.engines.vllm.sampler import Sampler, logger

MOST_REQUESTS = 16
FEWEST_WEIGHTS = 2**28  # A smaller layer saves less time than the screen's launches take on the host.

_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")


def _obstacle(runner: Any, head: Any) -> str | None:
    if reason := heads.obstacle(head):
        return reason
    sampler, weight = runner.sampler, head.weight
    unsupported = {
        "LoRA can change the output layer": runner.lora_config is not None,
        "the model masks some tokens itself": runner.masked_token_ids is not None,
        "NaNs are counted in every logit": sampler.compute_nans,
        "sampling masks are returned": sampler.return_sampling_mask,
        "it needs the GPU kernels": sampler.settings.implementation != "pallas",
        f"it pays from {FEWEST_WEIGHTS} weights, and the layer has {weight.numel()}": weight.numel() < FEWEST_WEIGHTS,
    }
    return next((reason for reason, holds in unsupported.items() if holds), None)


def _refuse(reason: str) -> ValueError:
    return ValueError(f"jsampler's screen cannot serve this engine: {reason}. Take it out of --additional-config.")


class Screen:
    """Takes the place of the runner's `sample` in the steps where the screen pays.

    Args:
      runner: with its model loaded and its sampler adopted.
      pool: a context in which vLLM counts new memory as weights, so that sleep mode frees it.
    """

    @torch.inference_mode()
    def __init__(self, runner: Any, pool: Any) -> None:
        self._sampler: Sampler = runner.sampler
        self._head: Any = getattr(getattr(runner.model, "language_model", runner.model), "lm_head", None)
        if obstacle := _obstacle(runner, self._head):
            raise _refuse(obstacle)
        self._width, self._dtype = self._check_product(runner.model_state.compute_sample_logits)
        weight, bias = self._weights()
        layer = jt.prepare_output_layer(weight, bias=bias)
        with pool:  # A pool would keep the scratch memory of preparing.
            self._layer = layer._replace(quantised=type(layer.quantised)(*(x.clone() for x in layer.quantised)))
        size = sum(x.nbytes for x in layer.quantised)
        runner.model_memory_usage += size
        logger.info(
            "jsampler screens steps of up to %d requests, with an int8 layer of %d MiB.", MOST_REQUESTS, size >> 20
        )
        self.is_stale = False
        self._sampler.flags.interval = 0  # A `STALE` flag must reach the host at once.
        self._operands: dict[int, dict[str, Any]] = {}
        self._sampler.companions.append(self)

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        return self._head.weight, getattr(self._head, "bias", None)

    def _check_product(self, compute_logits: Callable[[Tensor], Tensor]) -> tuple[int, torch.dtype]:
        """The width and the dtype of the logits, which must be a plain product."""
        weight, bias = self._weights()
        hidden = heads.large_states(weight)
        logits = compute_logits(hidden)
        if not heads.agree(logits, torch.nn.functional.linear(hidden, weight, bias)[:, : logits.shape[1]]):
            raise _refuse("its logits are not the plain product of the hidden states and lm_head")
        return logits.shape[1], logits.dtype

    def builds(self, _: Layout) -> list[Callable[[], Any]]:
        slots, weight = self._sampler.slots, self._head.weight
        self._no_logits = weight.new_empty(1, dtype=self._dtype)
        for needs, tables in ((0, slots.plain()), (Needs.ADJUSTMENTS, slots.adjusted(self._width))):
            params = jt.SamplingParams(**{name: tables[name] for name in _PARAMETERS})
            self._operands[needs] = {"seed": tables["key"], "params": params}
            if needs:
                history = jt.History(tables["counts"], tables["seen"], None, None, self._width)
                self._operands[needs].update(history=history, bias=(tables["bias_ids"], tables["bias_values"]))

        def build(needs: int, rows: int) -> None:
            zeros = torch.zeros(rows, dtype=torch.int32, device=weight.device)
            mask = {"mask": zeros.new_full((rows, -(-self._width // 32)), -1)} if needs else {}
            self._draw(needs, weight[:rows].clone(), {"slots": zeros, "position": zeros, **mask})

        return [functools.partial(build, needs, rows) for needs in self._operands for rows in (1, 8, MOST_REQUESTS)]

    def _draw(self, needs: int, hidden: Tensor, step: dict[str, Any]) -> Any:
        return jt.sample_from_hidden(
            hidden=hidden, layer=self._layer, screen=True, vocab_size=self._width, implementation="pallas",
            noise_dtype=self._sampler.settings.noise_dtype, **self._operands[needs], **step,
        )  # fmt: skip

    def wrap(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        """`sample` is the runner's, which computes every logit."""
        sampler = self._sampler

        def screen_or_sample(hidden_states: Tensor, batch: Any, grammar_output: Any) -> Any:
            is_small = batch.num_reqs <= MOST_REQUESTS and batch.num_draft_tokens == 0 and grammar_output is None
            if not (is_small and sampler.serving) or (needs := sampler.needs(batch)) & ~Needs.ADJUSTMENTS:
                return sample(hidden_states, batch, grammar_output)
            if self.is_stale or sampler.flags.seen & jt.Status.STALE:
                self._refresh()
            step, num_sampled, num_rejected = sampler.begin(batch)
            if needs:
                step["mask"] = sampler.slots.masks(step, self._no_logits, self._width)
            drawn = self._draw(needs, hidden_states[batch.logits_indices], step)
            output = SamplerOutput(drawn.tokens.view(-1, 1), None, None, num_sampled, num_rejected)
            sampler.counts["screened_steps"] += 1
            return (
                sampler.report(output, drawn.status, self._no_logits, batch, "fused_steps"),
                num_sampled,
                num_rejected,
            )

        return screen_or_sample

    def _refresh(self) -> None:
        weight, bias = self._weights()
        self._layer = jt.refresh_output_layer(self._layer._replace(weight=weight, bias=bias))
        self.is_stale = False
        self._sampler.flags.seen &= ~int(jt.Status.STALE)
