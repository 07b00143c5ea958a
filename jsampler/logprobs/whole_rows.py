"""Scores the hidden states whose kept sets overflowed, from all their logits, a few rows at a time.

A program cannot know how many there are. So it has a step for every few rows of the batch, and skips those that are
left when the overflowed rows run out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jsampler._arrays.products import add_product, linear, sum_type
from jsampler._call.host import standard_promotion
from jsampler._call.types import Implementation
from jsampler._jax.front_end import IN_JAX
from jsampler.logprobs import op
from jsampler.logprobs.op import Overflow
from jsampler.params import SamplingParams

T = TypeVar("T")
_Scores = tuple[jax.Array, jax.Array]


def _score(implementation: Implementation, logits: jax.Array, rows: Overflow) -> _Scores:
    given, options = op.whole_rows(logits, rows, SamplingParams)
    return op.token_logprobs(IN_JAX, given, True, implementation, implementation="xla", **options)


def _at(rows: jax.Array, arrays: T) -> T:
    return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), arrays)


def _with(rows: jax.Array, arrays: T, new: T) -> T:
    return jax.tree.map(lambda x, y: x.at[rows].set(y.astype(x.dtype), mode="drop"), arrays, new)


def _for_overflowed(update: Callable[[T, jax.Array], T], start: T, sizes: jax.Array, vocab: int) -> T:
    """Calls `update` with the indices of a few rows at a time. Indices past the batch fill the last call."""
    size = max(1, min(len(sizes), op.MOST_LOGITS // vocab))
    (indices,) = jnp.nonzero(sizes, size=-(-len(sizes) // size) * size, fill_value=len(sizes))

    def step(carried: T, rows: jax.Array) -> tuple[T, None]:
        return jax.lax.cond(rows[0] < len(sizes), update, lambda same, _: same, carried, rows), None

    return jax.lax.scan(step, start, indices.reshape(-1, size))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@standard_promotion()
def _flat_scores(
    implementation: Implementation, hidden: jax.Array, weight: jax.Array, bias: Any, overflow: Overflow
) -> tuple[_Scores, jax.Array]:
    def update(scores: _Scores, rows: jax.Array) -> _Scores:
        logits = linear(_at(rows, hidden), weight, bias)
        return _with(rows, scores, _score(implementation, logits, _at(rows, overflow)))

    wide = sum_type(hidden, weight)
    zeros = jnp.zeros_like(overflow.tokens, wide), jnp.zeros_like(overflow.sizes, wide)
    return _for_overflowed(update, zeros, overflow.sizes, len(weight)), weight


@standard_promotion()
def _backward(implementation: Implementation, arrays: Any, cotangents: Any) -> tuple[Any, ...]:
    (hidden, weight, bias, overflow), (by_scores, so_far) = arrays, cotangents
    wide = sum_type(hidden, weight)

    def update(sums: Any, rows: jax.Array) -> Any:
        (by_row, by_weight, by_bias), states, some = sums, _at(rows, hidden), _at(rows, overflow)

        def score(logits: jax.Array, temperature: jax.Array, soft_cap: jax.Array | None) -> _Scores:
            return _score(implementation, logits, some._replace(temperature=temperature, soft_cap=soft_cap))

        _, pullback = jax.vjp(score, linear(states, weight, bias), some.temperature, some.soft_cap)
        by_logits, *by_params = pullback(_at(rows, by_scores))
        by_states = sum(linear(part, weight.T) for part in op.in_parts(by_logits, weight))
        parts = op.in_parts(by_logits, states)  # One product takes them all, so that it adds in place.
        by_weight = add_product(by_weight, jnp.concatenate(parts).T, jnp.tile(states, (len(parts), 1)))
        by_bias = None if bias is None else by_bias + by_logits.sum(0)
        return _with(rows, by_row, (by_states, *by_params)), by_weight, by_bias

    def add_up(by_row: Any, by_weight: jax.Array, by_bias: Any) -> Any:
        start = (by_row, *jax.tree.map(lambda x: x.astype(wide), (by_weight, by_bias)))
        sums = _for_overflowed(update, start, overflow.sizes, len(weight))
        return jax.tree.map(lambda x, like: x.astype(like.dtype), sums, (by_row, by_weight, by_bias))

    by_row, by_bias = jax.tree.map(jnp.zeros_like, ((hidden, overflow.temperature, overflow.soft_cap), bias))
    sums = jax.lax.cond(overflow.sizes.any(), add_up, lambda *same: same, by_row, so_far, by_bias)
    (by_hidden, *by_params), by_weight, by_bias = sums
    return by_hidden, by_weight, by_bias, Overflow(None, None, *by_params)


_flat_scores.defvjp(lambda how, *arrays: (_flat_scores(how, *arrays), arrays), _backward)


def scores(
    implementation: Implementation, hidden: jax.Array, weight: jax.Array, bias: jax.Array | None, overflow: Overflow
) -> tuple[_Scores, jax.Array]:
    """The logprobs `[..., n]` and the entropy `[..., 1]` of the rows that overflowed, and then `weight` again.

    The caller goes on with that `weight`. Its gradient then arrives here and is added to, so a batch with no overflow
    makes no second gradient of that size.
    """
    batch, count = overflow.sizes.shape, overflow.sizes.size
    hidden, overflow = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(batch) :]), (hidden, overflow))
    (values, entropy), weight = _flat_scores(implementation, hidden, weight, bias, overflow)
    return (values.reshape(*batch, values.shape[-1]), entropy.reshape(*batch, 1)), weight
