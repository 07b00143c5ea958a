"""A masked diffusion model fills in a text. Each step draws at every position, and keeps the draws that are surest."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jsampler

MASK, VOCAB, LENGTH = -1, 1000, 16


class Proposal(NamedTuple):
    """Each is `[B, T]`."""

    tokens: jax.Array
    argmax: jax.Array
    confidence: jax.Array  # The probability of the token that was drawn.
    entropy: jax.Array


Rule = Callable[[Proposal, jax.Array], jax.Array]  # Which of the masked positions to fill.


def propose(key: jax.Array, logits: jax.Array, params: jsampler.SamplingParams, step: jax.Array) -> Proposal:
    """One read of `logits [B, T, V]`. Under one key, each position of each text has its own noise at each step."""
    drawn = jsampler.sample(
        key, logits, params, position=step, num_logprobs=1, return_entropy=True, logprobs_mode="scaled_logprobs",
        truncate=False,
    )  # fmt: skip
    assert drawn.logprobs is not None and drawn.entropy is not None
    return Proposal(
        drawn.tokens, drawn.logprobs.token_ids[..., 1], jnp.exp(drawn.logprobs.values[..., 0]), drawn.entropy
    )


def most_confident(proposal: Proposal, is_masked: jax.Array, count: int = 4) -> jax.Array:
    """The rule of LLaDA (Nie et al., arXiv 2502.09992)."""
    surest_first = jnp.argsort(jnp.where(is_masked, -proposal.confidence, jnp.inf))
    return is_masked & (jnp.argsort(surest_first) < count)


def within_entropy(proposal: Proposal, is_masked: jax.Array, bound: float = 1.0) -> jax.Array:
    """The surest positions, while their entropies less the largest fit the bound (Ben-Hamu et al., 2025)."""
    surest_first = jnp.argsort(jnp.where(is_masked, proposal.entropy, jnp.inf))
    entropies = jnp.take_along_axis(proposal.entropy, surest_first, -1)
    count = (entropies.cumsum(-1) - entropies <= bound).sum(-1, keepdims=True)
    return is_masked & (jnp.argsort(surest_first) < count)


@functools.partial(jax.jit, static_argnames="rule")
def unmask(
    key: jax.Array, logits: jax.Array, text: jax.Array, params: jsampler.SamplingParams, step: jax.Array, rule: Rule
) -> jax.Array:
    proposal = propose(key, logits, params, step)
    return jnp.where(rule(proposal, text == MASK), proposal.tokens, text)


def main() -> None:
    table = 8 * jax.random.normal(jax.random.key(0), (VOCAB, VOCAB), jnp.bfloat16)
    params = jsampler.SamplingParams(temperature=0.8, soft_cap=30.0)
    for rule in (most_confident, within_entropy):
        text, steps = jnp.full((1, LENGTH), MASK), 0
        while (text == MASK).any():
            logits = table[(jnp.roll(text, 1, -1) + jnp.arange(LENGTH)) % VOCAB]  # This stands in for a model.
            text, steps = unmask(jax.random.key(1), logits, text, params, steps, rule), steps + 1
        print(f"{rule.__name__}, in {steps} steps: {text[0].tolist()}")


if __name__ == "__main__":
    main()
