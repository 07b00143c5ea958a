"""`verify_tree`: a draw at every node, and the one path that those draws spell."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jsampler.xla.groups import take
from jsampler.xla.paths import Tree, is_stop
from jsampler.xla.sampling import MakeShard, Problem, unless_absent
from jsampler.xla.split import Split
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Options, Status


def _greatest_at(places: jax.Array, values: jax.Array, fill: int) -> jax.Array:
    """`[B, N]`: at each place, the greatest of the `values` that `places` send there, or `fill`."""
    requests = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
    return jnp.full_like(values, fill).at[requests, places].max(values, mode="promise_in_bounds")


def verify_tree(
    operands: Operands[jax.Array], options: Options, split: Split, make_shard: MakeShard
) -> Results[jax.Array]:
    assert operands.parents is not None
    problem, tree = Problem(operands, options, split, make_shard), Tree(operands.parents)
    drawn, count = problem.draw(), operands.shape[1]
    index = jnp.arange(count, dtype=jnp.int32)[None]
    goes_on = (problem.rows.top > -jnp.inf) & ~is_stop(operands, drawn)
    matches = tree.attached & take(goes_on, tree.parents) & (take(drawn, tree.parents) == operands.node_tokens)
    first_match = -_greatest_at(tree.parents, jnp.where(matches, -index, -count), -count)  # Among each one's children.
    chosen = take(first_match, tree.parents) == index
    visited = tree.sum_along_paths(jnp.where(chosen, 0, jnp.int32(1))) == 0

    tokens, nodes = (_greatest_at(tree.depths, jnp.where(visited, x, -1), -1) for x in (drawn, index))
    illegal = ~tree.attached & (operands.parents >= 0) & (index > 0)
    status = jnp.where(visited, problem.status(), 0) | jnp.where(illegal, jnp.int32(Status.BAD_PARAMS), 0)

    def along_path(_: object, x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, jnp.expand_dims(jnp.maximum(nodes, 0), range(2, x.ndim)), 1)

    return unless_absent(problem.extras(drawn).map(along_path), tokens, -jnp.inf).replace(
        tokens=tokens, nodes=nodes, num_tokens=visited.sum(-1, jnp.int32), status=jnp.bitwise_or.reduce(status, axis=-1)
    )
