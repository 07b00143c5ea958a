"""`verify_tree`: one launch draws at every node, and a second follows the drawn tokens down from the root."""

from __future__ import annotations

from pallas_kernels.block.layout import Layout
from pallas_kernels.block.planning import Memory, Plan
from pallas_kernels.block.team import Team
from pallas_kernels.launches.sample import draw_row, scan_row
from pallas_kernels.launches.score import plan_emitted
from pallas_kernels.load.drafts import is_stop
from pallas_kernels.load.paths import parent_of
from pallas_kernels.load.request import unless_padding
from pallas_kernels.rows.planning import launch_on_rows
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.kernel import Allocation
from pallas_kernels.simt.language import BOOL, I32, Value, Var
from pallas_kernels.simt.memory import ArraySpec
from pallas_kernels.spec.operands import Results
from pallas_kernels.spec.options import Options, Status

MAX_NODES = 1024


def _draw(team: Team, request: Value, node: Value, options: Options) -> None:
    task, token, _ = draw_row(team, request, node, options)
    team.results.node_draws.at(request, node).store_run(0, [token, task.status()], where=team.leader)


def _link(team: Team, request: Value) -> Value:
    """Sets each node's link to its parent if it holds the token drawn there, or to -1. Returns whether all is legal."""
    operands, illegal = team.operands, Var(False, BOOL)
    assert operands.parents is not None
    parents, node_tokens = operands.parents.at(request), operands.node_tokens.at(request)
    for node in team.share_of(operands.shape[1], 1):
        parent, held = parent_of(parents, node), node_tokens.load(node)
        token, status = team.results.node_draws.at(request, sl.maximum(parent, 0)).load_run(0, 2)
        goes_on = (status & int(Status.EMPTY) == 0) & ~is_stop(operands, request, token)
        team.shared["links"].store(node, sl.where(goes_on & (held == token.astype(held.dtype)), parent, -1))
        illegal.set(illegal | ((parent < 0) & (parents.load(node) >= 0)))
    return sl.sync_count(illegal) == 0


def _first_child(team: Team, node: Value) -> Value:
    """The first node that is linked to `node`, or -1. Each warp looks for itself."""
    count, child, first = team.operands.shape[1], Var(-1, I32), Var(node + 1)
    for _ in sl.repeat_while(lambda: (child < 0) & (first < count)):
        other = first + team.lane
        linked = sl.ballot((other < count) & (team.shared["links"].load(other, where=other < count) == node))
        child.set(sl.where(linked != 0, first + sl.trailing_zeros(linked), -1))
        first.set(first + 32)
    return child.get()


def _walk(team: Team, request: Value, _: Value, options: Options) -> None:
    results = team.results
    tokens, nodes = results.tokens.at(request), results.nodes.at(request)
    status = Var(sl.where(_link(team, request), 0, int(Status.BAD_PARAMS), I32))
    node, count = Var(0, I32), Var(0, I32)
    for _step in sl.repeat_while(lambda: node >= 0):
        token, flags = results.node_draws.at(request, node.get()).load_run(0, 2)
        tokens.store(count.get(), token, where=team.leader)
        nodes.store(count.get(), node.get(), where=team.leader)
        status.set(status | flags)
        count.set(count + 1)
        node.set(_first_child(team, node.get()))
    for i in team.share_of(team.operands.shape[1], count.get()):
        tokens.store(i, sl.constant(-1, I32))
        nodes.store(i, sl.constant(-1, I32))
    results.num_tokens.at(request).store(0, count.get(), where=team.leader)
    results.status.at(request).store(0, unless_padding(team.operands, request, status.get()), where=team.leader)


def plan_tree(plan: Plan) -> None:
    (requests, nodes, _), index = plan.operands.shape, plan.options.index_dtype
    draws = Results(node_draws=ArraySpec((requests, nodes, 2), I32))
    launch_on_rows(plan.for_tokens_alone(), "draw_nodes", _draw, draws, scan_alone=scan_row)

    def memory(layout: Layout) -> Memory:
        return layout.row_memory(selects=False) | {"links": Allocation(nodes, I32)}

    by_node = ArraySpec((requests, nodes), index)
    outputs = Results(
        tokens=by_node, nodes=by_node, num_tokens=ArraySpec((requests,), index), status=ArraySpec((requests,), I32)
    )
    plan.launch("walk", _walk, outputs, Layout(1, 1, 1, 128), memory)
    plan_emitted(plan)
