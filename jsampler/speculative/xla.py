"""`rejection_sample` in XLA. P is the target's distribution, and Q the one that the draft was drawn from."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla import ranking
from jsampler.xla.logprobs import pick
from jsampler.xla.paths import is_stop
from jsampler.xla.sampling import MakeShard, Problem
from jsampler.xla.shard import log_weights
from jsampler.xla.split import Split
from jsampler.xla.truncation import Truncation
from jsampler.xla.weights import draft_distribution, positive, recover, widened
from pallas_kernels.spec import noise
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import GREEDY_BELOW, Options, Status
from pallas_kernels.spec.record import Entry


def _draft_softmax(local: Operands[jax.Array], split: Split, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q, and which of this shard's rows are not finite. With temperature 0 or no finite top, Q is on the draft."""
    assert local.draft_temperature is not None
    stored = widened(local, logits, -jnp.inf)
    x, temperature = ranking.canonical(stored), local.draft_temperature[:, None]
    top, is_warm = split.gather(x.max(-1)).max(0), temperature >= GREEDY_BELOW
    weights = jnp.exp(log_weights(x, top, 1 / jnp.where(is_warm, temperature, 1)))
    softmax = weights / split.total(weights.sum(-1, keepdims=True))
    q = jnp.where((is_warm & jnp.isfinite(top))[..., None], softmax, draft_distribution(local, x.shape[-1]))
    return q, ~(stored < jnp.inf).all(-1)


def _drafted_from(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Q `[B, S, V]`, and which of this shard's rows of it are not finite."""
    local = problem.local
    if local.draft_logits is not None:
        return _draft_softmax(local, problem.split, local.draft_logits)
    q = draft_distribution(local, problem.shard.shape[-1])
    if local.draft_probs is None:
        return q, jnp.zeros((1, q.shape[1]), bool)
    return q, ~(widened(local, local.draft_probs) < jnp.inf).all(-1)


def _leading(passes: jax.Array) -> jax.Array:
    return jnp.cumprod(passes, -1, jnp.int32).sum(-1, jnp.int32, keepdims=True)


def _verify(problem: Problem, truncation: Truncation, drafts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """How many drafts are accepted, the token that would replace the next, and which Q rows are not finite."""
    local, split, shard, dtype = problem.local, problem.split, problem.shard, problem.options.noise_dtype
    count, greedy = shard.shape[1] - 1, problem.rules.greedy
    assert local.draft_tokens is not None
    draft_index, tokens = jnp.arange(count, dtype=jnp.int32)[None], local.draft_tokens[..., None]
    # P(x) comes straight from the logit of x. So XLA need write out P only where a token is recovered.
    ids = bits.pad_to(tokens[..., 0], count + 1, -1)[..., None] + shard.offset
    p_x = truncation.probs_of(shard.at(ids), ids)[:, :-1, 0]
    p, (q, broken) = truncation.probs()[:, :-1], _drafted_from(problem)
    p_x, q_x, broken = split.total((p_x, pick(q, tokens)[..., 0], broken))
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
        rest = bits.pad_to(split.total(positive(p - q).sum(-1))[:, 1:], ratio.shape[1])
        w, length = w[:, 1:], draft_index + 1
        chance = jnp.where(length == drafts, w, rest / (rest + (1 - w)))
        accepted = jnp.where((length <= drafts) & ((w >= 1) | (coins < chance)), length, 0).max(-1, keepdims=True)

    at = jnp.minimum(accepted, p.shape[1] - 1)[..., None]
    p, q = (jnp.take_along_axis(x, at, 1) for x in (p, q))
    return accepted, recover(shard, split, p, jnp.where(greedy[..., None], 0, q), accepted), broken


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

    def if_emitted(entry: Entry, x: jax.Array) -> jax.Array:
        emitted = jnp.expand_dims(tokens >= 0, range(2, x.ndim))
        return jnp.where(emitted, x, jnp.asarray(entry.neutral, x.dtype))

    extras = problem.extras(tokens).map(if_emitted)
    return extras.replace(tokens=tokens, num_tokens=accepted + 1, status=jnp.bitwise_or.reduce(status, axis=-1))
