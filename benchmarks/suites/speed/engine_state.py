"""What slots, flat rows, the filter orders and trees cost over the plain call, and a whole eager step."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jsampler
from benchmarks import cases, peers
from benchmarks.cases import TEMPERATURE, Filter, rotating_logits
from benchmarks.peers import rotating
from benchmarks.suites.speed.comparisons import Comparison, drafted, positions, require_equal, row_keys
from benchmarks.timing import Call

_K_AND_P = Filter(50, 0.9)


def _timed(function: Any, arguments: list[dict[str, Any]], **static: Any) -> Call:
    run = jax.jit(functools.partial(function, **static))
    return rotating(lambda named, at: run(**named, position=at), jax.device_put(arguments), positions())


def _same_job(function: Any, ours: list[dict[str, Any]], plain: list[dict[str, Any]], name: str) -> Comparison:
    calls = _timed(function, ours), _timed(function, plain)
    require_equal(*(call(0).tokens for call in calls))
    memory = jax.jit(function).lower(**ours[0]).compile().memory_analysis()
    return Comparison(calls[0], {name: calls[1]}, {"scratch bytes": memory and memory.temp_size_in_bytes})


def _text(rows: int, vocab: int) -> np.ndarray:
    return cases.zipf_text(np.random.default_rng(0), rows, 400, vocab)


def slots(batch: int, vocab: int, with_history: bool) -> Comparison:
    """The table has twice as many slots as the batch has rows."""
    params, index = cases.row_params((_K_AND_P,), 2 * batch), np.random.default_rng(0).permutation(2 * batch)[:batch]
    tables: dict[str, Any] = {"key": row_keys(2 * batch), "params": params}
    if with_history:
        text = _text(2 * batch, vocab)
        tables["params"] = cases.with_penalties(params, 2 * batch)
        tables["history"] = jsampler.History.from_tokens(text[:, :200], text[:, 200:], vocab)
    tables = jax.device_put(tables)
    gathered = jax.tree.map(lambda x: x[index] if x.ndim else x, tables)
    logits = rotating_logits("zipf", batch, vocab, jnp.bfloat16)
    ours = [{**tables, "logits": x, "slots": index} for x in logits]
    return _same_job(jsampler.sample, ours, [{**gathered, "logits": x} for x in logits], "gathered")


def flat_rows(batch: int, vocab: int, drafts: int = 4) -> Comparison:
    params, padded, flat = jax.device_put(jsampler.SamplingParams()), [], []
    for seed, rows in enumerate(cases.rotation(cases.host_rows("zipf", vocab), batch * (drafts + 1))):
        target = rows.reshape(batch, drafts + 1, vocab)
        _, probs, tokens = drafted(target[:, :-1], params, seed)
        padded.append(dict(key=row_keys(batch), target_logits=target, draft_tokens=tokens, draft_probs=probs))
        counts = {"target_rows": len(rows), "draft_rows": batch * drafts}
        indices = {name: np.arange(count).reshape(batch, -1) for name, count in counts.items()}
        flat.append({**padded[-1], "target_logits": rows, "draft_probs": probs.reshape(-1, vocab), **indices})
    return _same_job(jsampler.rejection_sample, flat, padded, "padded")


def filter_order(batch: int, vocab: int, only: Filter, order: str) -> Comparison:
    params, logits = cases.row_params((only,), batch), rotating_logits("zipf", batch, vocab, jnp.float32)
    arguments = [{"key": row_keys(batch), "logits": x, "params": params} for x in logits]
    ours = _timed(jsampler.sample, arguments, order=order)
    require_equal(ours(0).tokens, _timed(jsampler.sample, arguments[:1], order=order, implementation="xla")(0).tokens)
    return Comparison(ours, {"the default order": _timed(jsampler.sample, arguments)})


def tree(batch: int, vocab: int, nodes: int) -> Comparison:
    """A binary tree in which each first child holds its parent's likeliest token."""
    parents, params = (np.arange(nodes) - 1) // 2, cases.row_params((_K_AND_P,), batch)
    trees, rows, row_params = [], [], cases.row_params((_K_AND_P,), batch * nodes)
    for x in rotating_logits("zipf", batch * nodes, vocab, jnp.float32):
        target = x.reshape(batch, nodes, vocab)
        tokens = target.argmax(-1)[:, parents] + (np.arange(nodes) + 1) % 2
        trees.append(
            dict(key=row_keys(batch), target_logits=target, draft_tokens=tokens, parents=parents, params=params)
        )
        rows.append(dict(key=row_keys(batch * nodes), logits=x, params=row_params))
    ours = _timed(jsampler.verify_tree, trees)
    require_equal(ours(0).tokens, _timed(jsampler.verify_tree, trees[:1], implementation="xla")(0).tokens)
    return Comparison(ours, {"sample at every node": _timed(jsampler.sample, rows)})


def eager_step(batch: int, vocab: int) -> Comparison:
    """Three penalties, k and p, the draw and the history's update, from PyTorch."""
    import torch

    import jsampler.torch as jt

    logits = peers.tensors(rotating_logits("zipf", batch, vocab, jnp.float32))
    text, seeds = (torch.tensor(x, device=logits[0].device) for x in (_text(batch, vocab), np.arange(batch)))
    history = jt.History.from_tokens(text[:, :200], text[:, 200:], vocab)
    params = jt.SamplingParams(TEMPERATURE, *_K_AND_P).replace(**cases.PENALTIES)

    def ours(i: int) -> Any:
        tokens = jt.sample(seeds, logits[i % len(logits)], params, position=i, history=history).tokens
        history.append_(tokens)
        return tokens

    counts, seen = history.counts.float(), torch.zeros_like(logits[0], dtype=torch.bool).scatter_(1, text, True)
    ones, (repetition, frequency, presence) = torch.ones_like(counts[:, :1]), cases.PENALTIES.values()

    def by_operations(draw: Any, x: Any) -> Any:
        x = torch.where(seen, torch.where(x > 0, x / repetition, x * repetition), x)
        tokens = draw(x.sub_(counts, alpha=frequency).sub_(counts.sign(), alpha=presence)).long()[:, None]
        counts.scatter_add_(1, tokens, ones)
        seen.scatter_(1, tokens, True)
        return tokens

    draws = peers.flashinfer_samplers(*_K_AND_P).items()
    return Comparison(ours, {name: rotating(functools.partial(by_operations, draw), logits) for name, draw in draws})
