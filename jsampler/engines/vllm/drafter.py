"""Draws a speculator's drafts under each request's filters, and keeps their sparse Q. See docs/how-to/vllm.md."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

import jsampler.torch as jt
from jsampler.draft_layer import op
from jsampler.engines.vllm import heads, triton_kernels
from jsampler.engines.vllm.calls import Layout
from jsampler.engines.vllm.sampler import Sampler, logger
from jsampler.speculative import token_map
from jsampler.torch._runtime import direct, through_jax
from jsampler.torch.draft_layer import refresh_in_steps
from pallas_kernels.output_layer.constants import MOST_CANDIDATES

SPECULATORS = ("EagleSpeculator", "MTPSpeculator", "StandaloneARSpeculator")
EXAMPLES, _EXAMPLES_A_ROUND = 256, 16  # The states that tune the layer.


class _AtHead(NamedTuple):
    """The arguments of the drafter's last step. An MTP model normalises the states just before it."""

    head: Any
    states: Tensor
    bias: Tensor | None
    vocab: int


class _Reached(Exception):
    """Stops the drafter at its head."""


class _Head:
    """Runs a drafter as far as its output layer."""

    def __init__(self, speculator: Any) -> None:
        self._speculator = speculator
        self._processors = [module for module in speculator.model.modules() if isinstance(module, LogitsProcessor)]

    def reach(self, hidden: Tensor) -> _AtHead | None:
        def stop(processor: Any, arguments: Any, keywords: Any) -> None:
            given = inspect.signature(processor.forward).bind(*arguments, **keywords).arguments
            bias = given.get("embedding_bias")
            raise _Reached(_AtHead(given["lm_head"], given["hidden_states"], bias, processor.org_vocab_size))

        with contextlib.ExitStack() as hooks:
            for processor in self._processors:
                hooks.enter_context(processor.register_forward_pre_hook(stop, with_kwargs=True))
            try:
                self._speculator.compute_draft_logits(hidden, 0)
            except _Reached as reached:
                return reached.args[0]
        return None


class _Tuner:
    """Tunes a layer on the states of its first rounds, with a little of the work after each round.

    Attributes:
      latest: where a draft leaves the states of its first rows.
    """

    def __init__(self, layer: jt.DraftLayer[Tensor]) -> None:
        self._layer, weight = layer, layer.weight
        self.latest, self._examples = (weight.new_zeros(n, weight.shape[1]) for n in (_EXAMPLES_A_ROUND, EXAMPLES))
        self.restart()

    def restart(self) -> None:
        self._collected, self._is_done = 0, self._layer.weight.numel() < op.FEWEST_WEIGHTS
        self._rewriting: Iterator[None] | None = None

    def after_round(self, requests: int) -> bool:
        """Returns whether this round ended the tuning."""
        if self._is_done:
            return False
        if count := min(requests, _EXAMPLES_A_ROUND, EXAMPLES - self._collected):
            self._examples[self._collected :][:count] = self.latest[:count].nan_to_num(0, 0, 0)
            self._collected += count
            return False
        self._rewriting = self._rewriting or refresh_in_steps(self._layer, self._examples)
        self._is_done = next(self._rewriting, True) is True
        return self._is_done


def _obstacle(runner: Any) -> str | None:
    speculator, verifier, parallel = runner.speculator, runner.rejection_sampler, runner.parallel_config
    if type(speculator).__name__ not in SPECULATORS:
        return f"it does not cover {type(speculator).__name__}"
    unsupported = {
        "adaptive verification reads every draft logit": speculator.enable_adaptive_verification,
        "the method of verification is lossy": verifier.is_lossy,
        "the drafter reduces its own argmax": speculator.use_local_argmax_reduction,
        "the drafts are split over ranks": parallel.tensor_parallel_size * parallel.prefill_context_parallel_size > 1,
    }
    return next((reason for reason, holds in unsupported.items() if holds), None)


class _Uncovered(Exception):
    """Drafting stays with vLLM, for the reason that it holds."""


def take_over(runner: Any, pool: Any) -> Drafter | None:
    """`runner` has adopted samplers. `pool` is a context in which vLLM counts new memory as weights."""
    try:
        return Drafter(runner, pool)
    except _Uncovered as reason:
        logger.info("jsampler leaves drafting to vLLM: %s.", reason)
        return None


class Drafter:
    """Takes the place of the speculator's `sample_draft`, which its CUDA graphs capture.

    Attributes:
      is_stale: whether the weights may have changed since the 2-bit copy was made.
    """

    @torch.inference_mode()
    def __init__(self, runner: Any, pool: Any) -> None:
        if obstacle := _obstacle(runner):
            raise _Uncovered(obstacle)
        self._sampler: Sampler = runner.sampler
        self._speculator = speculator = runner.speculator
        self._head = _Head(speculator)
        self._layer = self._prepare(pool)
        requests, drafts, weight = speculator.max_num_reqs, speculator.num_speculative_steps, self._layer.weight
        shape = requests, drafts, MOST_CANDIDATES
        self._q = jt.SparseProbs(
            weight.new_full(shape, -1, dtype=torch.int32), weight.new_zeros(shape, dtype=torch.float32)
        )
        self._tuner, self.is_stale = _Tuner(self._layer), False

        size = sum(x.nbytes for x in (*self._layer.quantised, *self._q))
        runner.model_memory_usage += size - (speculator.draft_logits.values.nbytes if speculator.draft_logits else 0)
        speculator.draft_logits, speculator.sample_draft = None, self._sample_draft
        speculator.propose = self._around_rounds(speculator.propose)
        runner.rejection_sampler.take_sparse(self._q)
        self._sampler.slots.are_drafted_here = True
        self._sampler.companions.append(self)
        way = (
            "a 2-bit output layer" if weight.numel() >= op.FEWEST_WEIGHTS else "the whole output layer, which is small"
        )
        logger.info("jsampler drafts from %s, and adds %d MiB.", way, size >> 20)

    def _prepare(self, pool: Any) -> jt.DraftLayer[Tensor]:
        speculator = self._speculator
        zeros = torch.zeros(2, speculator.hidden_size, dtype=speculator.dtype, device=speculator.device)
        if (found := self._head.reach(zeros)) is None:
            raise _Uncovered("the drafter computes its logits in a way of its own")
        if obstacle := heads.obstacle(found.head):
            raise _Uncovered(obstacle)
        self._width = speculator.compute_draft_logits(zeros, 0).shape[1]
        bias = None if found.bias is None else found.bias[: found.vocab]
        layer = jt.prepare_draft_layer(found.head.weight.data[: found.vocab], bias=bias)
        layer = layer._replace(token_rows=self._token_rows())
        if zeros.shape[1] != layer.weight.shape[1] or not self._is_product(layer):
            raise _Uncovered("the drafter's logits are not the plain product of the hidden states and lm_head")
        with pool:  # A pool would keep the scratch memory of preparing.
            return layer._replace(quantised=layer.quantised._replace(codes=layer.quantised.codes.clone()))

    def _token_rows(self) -> Tensor | None:
        """EAGLE-3 stores how far each of its tokens is from the target's id."""
        if (offsets := getattr(self._speculator.model, "draft_id_to_target_id", None)) is None:
            return None
        return token_map.inverted(self._width, offsets.data + torch.arange(len(offsets), device=offsets.device)).int()

    def _is_product(self, layer: jt.DraftLayer[Tensor]) -> bool:
        hidden = heads.large_states(layer.weight)
        found = self._head.reach(hidden)
        return found is not None and heads.agree(
            self._speculator.compute_draft_logits(hidden, 0), op.all_logits(found.states, layer)
        )

    def _draw(self, states: Tensor, positions: Tensor, slots: Tensor, step: Tensor) -> jt.DraftResult[Tensor]:
        tables, settings = self._sampler.slots.plain(), self._sampler.settings
        params = jt.SamplingParams(
            self._sampler.slots.draft_temperature, tables["top_k"], tables["top_p"], tables["min_p"]
        )
        return jt.draft_from_hidden(
            tables["key"], states, self._layer, params, position=positions, step=step, slots=slots,
            vocab_size=self._width, noise_dtype=settings.noise_dtype, implementation=settings.implementation,
        )  # fmt: skip

    def builds(self, _: Layout) -> list[Callable[[], Any]]:
        def build(rows: int) -> None:
            weight = self._layer.weight
            zeros = weight.new_zeros(rows, dtype=torch.int64)
            self._draw(weight.new_zeros(rows, weight.shape[1]), zeros, zeros, zeros[0])

        route = direct if self._sampler.settings.implementation == "pallas" else through_jax
        most = self._speculator.max_num_reqs
        sizes = {min(route.bucket(rows), most) for rows in range(1, most + 1)}
        return [functools.partial(build, rows) for rows in sizes]

    def _sample_draft(
        self, hidden_states: Tensor, sample_src_positions: Tensor, idx_mapping: Tensor, temperature: Tensor,
        seeds: Tensor, draft_step: Tensor, draft_logits: None,
    ) -> Tensor:  # fmt: skip
        """The temperatures and the seeds are in our own tables too, beside the filters."""
        found = self._head.reach(hidden_states)
        assert found is not None
        drafted = self._draw(found.states, sample_src_positions, idx_mapping, draft_step)
        triton_kernels.keep_draft[(len(idx_mapping),)](
            idx_mapping, draft_step, *drafted.probs, *self._q, self._q.ids.shape[1], found.states,
            found.states.stride(0), found.states.shape[1], self._tuner.latest, _EXAMPLES_A_ROUND, MOST_CANDIDATES,
        )  # fmt: skip
        return drafted.tokens

    def _around_rounds(self, propose: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(propose)
        @torch.inference_mode()
        def propose_and_tune(*arguments: Any, **keywords: Any) -> Tensor:
            if self.is_stale:
                self._refresh()
            drafts = propose(*arguments, **keywords)
            if self._sampler.serving and not keywords.get("dummy_run"):
                self._sampler.counts["draft_layer_tunings"] += self._tuner.after_round(len(drafts))
            return drafts

        return propose_and_tune

    def _refresh(self) -> None:
        """With the old tuning, until the new weights' own states have been collected."""
        if self._layer.token_rows is not None and (rows := self._token_rows()) is not None:
            self._layer.token_rows.copy_(rows)
        jt.refresh_draft_layer(self._layer)
        self._tuner.restart()
        self.is_stale = False
