"""Verification and recovery in XLA. P is the target's distribution, and Q the one that the draft was drawn from."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.speculative.xla_draft import Q, drafted_from
from jsampler.xla.paths import is_stop
from jsampler.xla.processing import out_of_range
from jsampler.xla.sampling import MakeShard, Problem, unless_absent
from jsampler.xla.shard import Shard
from jsampler.xla.split import Split
from jsampler.xla.truncation import Truncation
from jsampler.xla.weights import positive, widened
from pallas_kernels.spec import noise
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options, Status


def _recover(shard: Shard, split: Split, p: jax.Array, q: Q, step: jax.Array) -> jax.Array:
    """The race on the residual, or on P if that is empty."""
    residual = q.taken_from(p)
    weights = jnp.where(split.total((residual > 0).any(-1, keepdims=True)), residual, p)
    return split.best(shard.race_weights(weights, Purpose.RECOVER, step))


def sample_recovered(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    local, step = split.localise(operands, options.vocab), jnp.zeros((1, 1), jnp.int32)
    p, (q, _) = positive(widened(local, local.probs)), drafted_from(local, split)
    _ = local.draft_tokens  # Beside a Q, the draft changes nothing.
    return Results(
        tokens=jnp.where(out_of_range(operands), -1, _recover(make_shard(local, options), split, p, q, step))
    )


def _leading(passes: jax.Array) -> jax.Array:
    return jnp.cumprod(passes, -1, jnp.int32).sum(-1, jnp.int32, keepdims=True)


def _verify(problem: Problem, truncation: Truncation, drafts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """How many drafts are accepted, the token that would replace the next, and which Q rows are not finite."""
    local, split, shard, dtype = problem.local, problem.split, problem.shard, problem.options.noise_dtype
    count, greedy = shard.shape[1] - 1, problem.rules.greedy
    assert local.draft_tokens is not None
    draft_index, tokens = jnp.arange(count, dtype=jnp.int32)[None], local.draft_tokens
    # P(x) comes straight from the logit of x. So XLA need write out P only where a token is recovered.
    ids = bits.pad_to(tokens, count + 1, -1)[..., None] + shard.offset
    p_x = truncation.probs_of(shard.at(ids), ids)[:, :-1, 0]
    p, (q, broken) = truncation.probs()[:, :-1], drafted_from(local, split)
    p_x, q_x, broken = split.total((p_x, q.at(tokens), broken))
    ratio = jnp.where(p_x > 0, jnp.where(greedy, 1, p_x / q_x), 0)
    coins = noise.coin(jnp, shard.keys(Purpose.ACCEPT, draft_index), dtype)

    if problem.options.method == "token":
        accepted = _leading((coins < ratio) & (draft_index < drafts))
    else:
        weights = [jnp.ones_like(ratio[:, 0])]
        for j in range(ratio.shape[1]):
            weights.append(jnp.where(weights[-1] > 0, jnp.minimum(weights[-1] * ratio[:, j], 1), 0))
        w = jnp.stack(weights, 1)
        p = p * w[:, :-1, None]
        rest = bits.pad_to(split.total(q.taken_from(p).sum(-1))[:, 1:], ratio.shape[1])
        w, length = w[:, 1:], draft_index + 1
        chance = jnp.where(length == drafts, w, rest / (rest + (1 - w)))
        accepted = jnp.where((length <= drafts) & ((w >= 1) | (coins < chance)), length, 0).max(-1, keepdims=True)

    at = jnp.minimum(accepted, p.shape[1] - 1)[..., None]
    p, q = jax.tree.map(lambda x: jnp.take_along_axis(x, at, 1), (p, q))
    q = q._replace(probs=jnp.where(greedy[..., None], 0, q.probs))
    return accepted, _recover(shard, split, p, q, accepted), broken


def rejection_sample(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    problem = Problem(operands, options, split, make_shard)
    batch, positions, _ = problem.shard.shape
    draft_index = jnp.arange(positions, dtype=jnp.int32)[None]
    asked, status = operands.num_drafts[:, None], problem.status()
    drafts = jnp.broadcast_to(jnp.clip(asked, 0, positions - 1).astype(jnp.int32), (batch, 1))
    proposed = jnp.zeros((batch, 0), jnp.int32) if operands.draft_tokens is None else operands.draft_tokens
    proposed = bits.pad_to(bits.valid_ids(proposed, options.vocab), positions, -1)

    if options.method == "coupled" or positions == 1:
        following = problem.draw(draft_index <= drafts)
        agrees = (following == proposed) & (problem.rows.top > -jnp.inf)
        accepted = deciding = _leading(agrees & (draft_index < drafts))
    else:
        truncation = problem.truncate()
        accepted, recovered, broken = _verify(problem, truncation, drafts)
        bonus = truncation.draw((draft_index == drafts) & (draft_index == accepted))
        following = jnp.where(accepted < drafts, recovered, bonus)
        deciding = jnp.maximum(accepted, drafts - 1) if options.method == "block" else accepted
        broken = bits.pad_to(broken, positions) & (draft_index < drafts)
        status = status | jnp.where(broken, jnp.int32(Status.NON_FINITE), 0)

    tokens = jnp.where(draft_index < accepted, proposed, jnp.where(draft_index == accepted, following, -1))
    if operands.stop_ids is not None:
        first_stop = _leading(~is_stop(operands, tokens))
        accepted, deciding = jnp.minimum(accepted, first_stop), jnp.minimum(deciding, first_stop)
        tokens = jnp.where(draft_index <= first_stop, tokens, -1)
    status = jnp.where(draft_index <= deciding, status, 0)
    status = status | jnp.where(asked != drafts, jnp.int32(Status.BAD_PARAMS), 0)
    extras = unless_absent(problem.extras(tokens), tokens, -jnp.inf)
    return extras.replace(tokens=tokens, num_tokens=accepted + 1, status=jnp.bitwise_or.reduce(status, axis=-1))
