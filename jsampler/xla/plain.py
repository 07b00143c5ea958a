"""The definition of the samplers: sort each row, filter it, and race every token. It is slow, and only tests run it.

It takes the operands of `pallas_kernels.spec.operands` on one device. Rows are `[B, T, V]`.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler._arrays import bits
from jsampler.xla.processing import Rules, processed_logits, unadjusted_logits, with_safe_penalties
from jsampler.xla.ranking import canonical
from jsampler.xla.split import Split
from pallas_kernels.spec import noise
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options
from pallas_kernels.spec.soft_cap import counts_in_deviation


def log_weights(operands: Operands[jax.Array], options: Options) -> jax.Array:
    """The scaled logits less the largest, and -inf for each token that a filter drops."""
    rules = Rules.read(operands, options)
    temperature, scale, min_p, k, p = (
        x[..., None] for x in (rules.temperature, rules.scale, rules.min_p, rules.k, rules.p)
    )
    local = with_safe_penalties(Split().localise(operands, options.vocab))
    logits = canonical(processed_logits(local))
    by_rank = jnp.argsort(logits, descending=True, stable=True)
    x = jnp.take_along_axis(logits, by_rank, -1)
    top, place = x[..., :1], _indices(x)
    below_top = jnp.where(x == top, 0, x - top)

    if rules.n_sigma is not None:
        own = unadjusted_logits(local)
        counted = counts_in_deviation(jnp, own)
        own = own - own.max(-1, keepdims=True, where=counted, initial=-jnp.inf)
        reach = rules.n_sigma[..., None] * own.std(-1, keepdims=True, where=counted)
        x = jnp.where((rules.n_sigma[..., None] > 0) & (below_top < -reach), -jnp.inf, x)
    min_p_last, whole_mass, unscaled = options.order
    by_min_p = below_top >= jnp.log(min_p) * (1 if unscaled else temperature)
    by_top_k = place < jnp.where(top == jnp.inf, 1, k)
    weighed = (x > -jnp.inf) & (whole_mass | (by_top_k & (min_p_last | by_min_p)))
    weights = jnp.where(weighed, jnp.exp(below_top * (1 if unscaled else scale)), 0)
    mass_before = jnp.cumsum(weights, -1) - weights
    by_top_p = (mass_before < p * weights.sum(-1, keepdims=True)) | (p == 1) | (place == 0)
    kept = (x > -jnp.inf) & by_min_p & by_top_k & by_top_p
    return jnp.take_along_axis(jnp.where(kept, below_top * scale, -jnp.inf), jnp.argsort(by_rank), -1)


def _indices(x: jax.Array, axis: int = 2) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, axis)


def _keys(operands: Operands[jax.Array], purpose: Purpose, step: jax.Array) -> noise.Words:
    """The keys of the draws at `step` `[B, T, 1]`, counted from the call's own step."""
    if operands.key is not None:
        key = noise.row_key((operands.key[0], operands.key[1]), _indices(step, 0))
    else:
        key = operands.row_keys[:, 0, None, None], operands.row_keys[:, 1, None, None]
    if operands.step is not None:
        step = step + operands.step[:, None, None].astype(jnp.int32)
    return noise.stream(key, operands.position[:, None, None], purpose, step)


def _race(z: jax.Array, operands: Operands[jax.Array], options: Options, purpose: Purpose) -> jax.Array:
    """The lowest id with the best score `z - log(q)`, for Exp(1) noise q."""
    keys = _keys(operands, purpose, _indices(z[..., :1], 1))
    q = noise.exponential(jnp, keys, _indices(z), options.noise_dtype)
    return jnp.argmax(z.astype(jnp.promote_types(z.dtype, q.dtype)) - jnp.log(q), -1).astype(jnp.int32)


def _probs(z: jax.Array) -> jax.Array:
    return jnp.where(z > -jnp.inf, jax.nn.softmax(z), 0)


def sample(operands: Operands[jax.Array], options: Options) -> Results[jax.Array]:
    """`sample` and `draft`, which differ in their noise's purpose."""
    z = log_weights(operands, options)
    return Results(tokens=_race(z, operands, options, options.purpose), probs=_probs(z))


def rejection_sample(operands: Operands[jax.Array], options: Options) -> Results[jax.Array]:
    """The "token" method (Leviathan et al., 2023): accept draft x with chance P(x) / Q(x), or draw from (P - Q)+."""
    z, greedy = log_weights(operands, options), Rules.read(operands, options).greedy[..., None]
    assert operands.draft_tokens is not None
    drafts = bits.pad_to(operands.draft_tokens, z.shape[1], -1)
    draft_index, num_drafts = _indices(drafts, 1), operands.num_drafts[:, None]
    is_draft = _indices(z) == drafts[..., None]
    p, q = _probs(z), is_draft.astype(z.dtype)
    if operands.draft_probs is not None:
        q = q.at[:, :-1].set(jnp.maximum(canonical(operands.draft_probs.astype(z.dtype)), 0))
    q = jnp.where(greedy, 0, q)  # So a greedy row accepts its best token, and nothing else.

    p_x, q_x = (jnp.where(is_draft, x, 0).sum(-1) for x in (p, q))
    coins = noise.coin(jnp, _keys(operands, Purpose.ACCEPT, draft_index[..., None]), options.noise_dtype)[..., 0]
    passes = (p_x > 0) & (coins < (p_x / q_x).astype(coins.dtype)) & (draft_index < num_drafts)
    accepted = jnp.argmin(passes, -1, keepdims=True).astype(jnp.int32)

    residual = jnp.maximum(canonical(p - q), 0)
    residual = jnp.where((residual > 0).any(-1, keepdims=True), residual, p)
    recovered = _race(jnp.log(residual), operands, options, Purpose.RECOVER)
    following = jnp.where(accepted < num_drafts, recovered, _race(z, operands, options, options.purpose))
    tokens = jnp.where(draft_index < accepted, drafts, jnp.where(draft_index == accepted, following, -1))
    return Results(tokens=tokens, num_tokens=accepted + 1)
