"""The passes over one shard of a split vocabulary, in the kernels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla.race import Winner
from jsampler.xla.ranking import Cut
from jsampler.xla.shard import Candidates, Shard, Summary
from pallas_kernels.block.card import Card
from pallas_kernels.block.planning import Plan
from pallas_kernels.launches.shard import plan_measure, plan_race, plan_summary
from pallas_kernels.launches.weights import plan_weights
from pallas_kernels.simt import in_jax
from pallas_kernels.spec.noise import Purpose, Words
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options


class KernelShard(Shard):
    def __init__(self, operands: Operands[jax.Array], options: Options, *, launch: in_jax.Launcher, card: Card) -> None:
        super().__init__(operands, options)
        self._launch, self._card = launch, card
        self._options = dataclasses.replace(options, vocab=self.shape[-1], num_logprobs=None, return_entropy=False)
        mask, real = operands.mask, operands.real
        if real is not None:  # Padding differs between shards, so the kernels take it as a mask.
            real = real if mask is not None and mask.dtype == bool else bits.pack(real)
            mask = real if mask is None else mask & real
        unread = dict.fromkeys(("real", "draft_probs", "draft_logits", "q_ids", "q_probs", "bad_index"))
        self._inputs = operands.replace(mask=mask, **unread)

    def _run(
        self, planner: Callable[[Plan], None], inputs: Operands[jax.Array], options: Options | None = None
    ) -> Results[jax.Array]:
        plan = Plan(inputs.map(lambda _, x: in_jax.describe(x)), options or self._options, self._card)
        planner(plan)
        return Results.of(in_jax.run(plan.kernels, inputs.named, self._launch))

    def _with_cut(self, top: jax.Array, cut: Cut) -> Operands[jax.Array]:
        local_ids = jnp.maximum(cut.last, self.offset - 1) - self.offset
        return self._inputs.replace(top=top, cut_levels=cut.level, cut_ids=local_ids)

    def summary(self, size: int, wants_candidates: jax.Array) -> Summary:
        out = self._run(functools.partial(plan_summary, candidates=size), self._inputs)
        return Summary(
            out.top, out.mass, out.non_finite != 0, Candidates(out.candidate_values, out.candidate_ids + self.offset)
        )

    def measure(self, top: jax.Array, cuts: Sequence[Cut]) -> tuple[jax.Array, jax.Array]:
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts, -1), *cuts)
        out = self._run(plan_measure, self._with_cut(top, stacked))
        return out.cut_counts, out.cut_masses

    def race(self, top: jax.Array, cut: Cut, keys: Words | None) -> Winner:
        if keys is None:  # The caller's noise has no bound for the kernel to use.
            return super().race(top, cut, keys)
        out = self._run(plan_race, self._with_cut(top, cut))
        return out.scores, out.tokens + self.offset

    def race_weights(self, weights: jax.Array, purpose: Purpose, step: jax.Array) -> Winner:
        operands = self.operands
        step = step[:, 0] if operands.step is None else step[:, 0] + operands.step
        inputs = operands.only(Operands.key, Operands.row_keys, Operands.position, Operands.first_id)
        options = dataclasses.replace(self._options, purpose=purpose)
        out = self._run(plan_weights, inputs.replace(probs=weights, step=step), options)
        return out.scores, out.tokens + self.offset
