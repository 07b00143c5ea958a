"""Launches every kernel, on rows that reach each of its branches, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck --report-api-errors no --kernel-name kns=jsampler \\
        --target-processes application-only python -m benchmarks sanitize

JSAMPLER_CARD=small gives it the kernels of a card without clusters. Each call must also repeat bit for bit.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from absl import app, flags

import jsampler
from benchmarks import cases, peers, reporting
from jsampler._backends.devices import device_of
from jsampler.xla import ranking
from pallas_kernels.block.card import CARDS, card_to_plan_for
from pallas_kernels.block.planning import Plan
from pallas_kernels.launches import shard as shards
from pallas_kernels.simt import in_jax, interpreter, mosaic
from pallas_kernels.spec.operands import Operands
from pallas_kernels.spec.options import Options

_IMPLEMENTATION = flags.DEFINE_enum("implementation", "pallas", ["pallas", "interpret"], "What to run.")
_ONLY = flags.DEFINE_string("only", "", "Runs the calls whose '<name> V=<vocab>' has this regex.")

_SHORT = 2048

Job = tuple[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def _calls(vocab: int, batch: int = len(cases.FILTERS)) -> Iterator[Job]:
    rng, key = np.random.default_rng(0), np.array([0, 1], np.uint32)
    x, params = (
        cases.host_rows("mixed", vocab)[: 2 * batch].reshape(batch, 2, vocab),
        cases.row_params(cases.FILTERS[-batch:], batch),
    )
    u, ids = rng.random((batch, vocab), np.float32), rng.integers(-1, vocab + 1, (batch, 9), np.int32)
    history, one = jsampler.History.from_tokens(ids, ids, vocab, window=12), x[:, 0].astype(np.float16)
    rich, drafts = {"history": history, "bias": (ids, u[:, :9])}, x[:, :1].argmax(-1)
    partial = functools.partial
    yield "sample", jsampler.sample, (key, one, params), {}
    yield (
        "draft",
        partial(jsampler.draft, step=0, num_logprobs=130, return_kept=True, logprobs_mode="raw_logprobs"),
        (key, one, params),
        {**rich, "mask": u > 0.1},
    )
    more = params.replace(top_n_sigma=2.0, soft_cap=30.0, compound_penalty=1.1)
    yield "more samplers", partial(jsampler.sample, order="joint"), (key, one, more), rich
    for dtype in ("float16", "bfloat16"):  # Their sort keys differ in width.
        yield f"many logprobs, {dtype}", partial(jsampler.sample, num_logprobs=-1), (key, one.astype(dtype), params), {}
    repeated = np.tile(ids % 100, 50), np.tile(np.round(u[:, :9]), 50)
    yield "repeated bias ids", jsampler.sample, (key, one, params.replace(soft_cap=30.0)), {"bias": repeated}
    yield "kept ids", partial(jsampler.sample, max_kept=130), (key, one, params), {}
    yield "topk_gumbel_sample", jsampler.topk_gumbel_sample, (one, u, params.top_k), {}
    yield "sample_recovered", jsampler.sample_recovered, (key, u, ids[:, 0], u[::-1]), {}
    verify = partial(jsampler.rejection_sample, method="block", num_logprobs=2)
    yield "verify, block", verify, (key, x, drafts, u[:, None], params), rich
    yield "verify, token", jsampler.rejection_sample, (key, x, drafts, u[:, None], params), {}
    yield from _drafts_and_scores(key, x, u, ids, params, rich)
    layer, screened = jsampler.prepare_output_layer(u.T, bias=u[0]), partial(jsampler.sample_from_hidden, screen=True)
    yield "output layer", screened, (key, u[:, :batch], layer, params), rich
    if vocab == _SHORT:
        yield from _on_a_deep_layer(rng, key, params, ids)
    yield from _with_hostile_indices(x, params, rich)
    shard = {
        "logits": one[:, None],
        "scale": u[:, 0],
        "key": key,
        "position": ids[0, :1],
        "first_id": np.array([77], np.int32),
    }
    top, cuts = one[:, None].max(-1).astype(np.float32), ranking.level(jax.numpy.asarray(x[:, :1, :3]))
    yield "shard, summary", partial(_launch, partial(shards.plan_summary, candidates=64)), (shard,), {}
    measured = {**shard, "top": top, "cut_levels": cuts, "cut_ids": ids[:, None, :3]}
    yield "shard, measure", partial(_launch, shards.plan_measure), (measured,), {}
    raced = {**measured, "cut_levels": cuts[..., 0], "cut_ids": ids[:, :1]}
    yield "shard, race", partial(_launch, shards.plan_race), (raced,), {}


def _drafts_and_scores(key: Any, x: Any, u: Any, ids: Any, params: Any, rich: dict[str, Any]) -> Iterator[Job]:
    """Some `ids` repeat, and some lie outside the vocabulary."""
    partial, one, (batch, vocab) = functools.partial, x[:, 0], u.shape
    listed = jsampler.SparseProbs(ids[:, None] % (vocab + 9) - 1, u[:, None, :9] / 4)
    for method in ("token", "block"):
        verify = partial(jsampler.rejection_sample, method=method)
        yield f"sparse Q, {method}", verify, (key, x, ids[:, :1], listed, params), {}
    for mode in ("raw_logprobs", "processed_logprobs"):
        score = partial(jsampler.top_logprobs, num_logprobs=5, logprobs_mode=mode)
        yield f"top logprobs, {mode}", score, (one, ids[:, 0]), {"params": params}
    entropy = partial(jsampler.sample, return_entropy=True, logprobs_mode="processed_logprobs")
    yield "entropy", entropy, (key, one, params), rich
    capped = key, one.astype("bfloat16"), params.replace(soft_cap=30.0)
    yield "entropy, capped", partial(jsampler.sample, return_entropy=True), capped, {}
    layer = jsampler.prepare_draft_layer(u.T[:-99], token_map=np.arange(vocab - 99)[::-1])
    drafted = partial(jsampler.draft_from_hidden, step=0, low_bit=True, vocab_size=vocab)
    yield "draft layer", drafted, (key, u[:, :batch], layer, params), {}


def _on_a_deep_layer(rng: np.random.Generator, key: Any, params: Any, ids: np.ndarray) -> Iterator[Job]:
    """Some `ids` lie outside the layer."""
    weight, hidden = (rng.normal(size=(rows, 3077)).astype(np.float16) / 8 for rows in (1000, len(ids)))
    screened = functools.partial(jsampler.sample_from_hidden, screen=True)
    yield "output layer, two rounds", screened, (key, hidden, jsampler.prepare_output_layer(weight), params), {}
    drafted, states = functools.partial(jsampler.draft_from_hidden, step=0, low_bit=True), np.resize(hidden, (43, 3077))
    yield "draft layer, many rows", drafted, (key, states, jsampler.prepare_draft_layer(weight)), {}

    def gradients(*layer: jax.Array, implementation: Any) -> Any:
        kept = jsampler.KeptIds(ids, np.arange(len(ids)))
        score = functools.partial(jsampler.kept_logprobs, tokens=ids, kept=kept, implementation=implementation)
        return jax.grad(lambda *arrays: score(*arrays).sum(), (0, 1))(*layer)

    yield "kept gradients", gradients, (hidden, weight), {}


def _with_hostile_indices(x: np.ndarray, params: jsampler.SamplingParams, tables: dict[str, Any]) -> Iterator[Job]:
    """Most slots, rows and parents lie outside their arrays."""
    (batch, _, vocab), keys = x.shape, jsampler.seed_keys(np.arange(len(x)))
    wild = np.resize(np.array([-1, batch, 2 * batch, 2**31 - 1, 1, -(2**31), 0], np.int32), (batch, 2))
    flat, tables = x.reshape(-1, vocab), {**tables, "slots": wild[:, 0]}
    for name in ("transformers", "joint", "temperature_last"):
        yield f"slots, {name}", functools.partial(jsampler.draft, step=0, order=name), (keys, x[:, 0], params), tables
    rows = {"target_rows": wild[::-1], "draft_rows": wild[:, 1:], "draft_logits": flat, "stop_ids": wild}
    verify = functools.partial(jsampler.rejection_sample, draft_temperature=1.0)
    yield "flat rows", verify, (keys, flat, x[:, :1].argmax(-1), None, params), {**tables, **rows}
    yield "tree", jsampler.verify_tree, (keys, x, x[:, ::-1].argmax(-1), wild, params), tables


def _append_from_pytorch() -> Iterator[dict[str, Any]]:
    if torch := peers.gpu_peer("torch"):
        import jsampler.torch as jt

        ids = torch.tensor([-1, 0, 3, 2**31 - 1, 0, 999, 1000, -(2**40)], device="cuda")
        for window in (None, 3, 700):
            history = jt.History.from_tokens(ids.expand(3, -1), None, 1000, window=window)
            first, second = (history.append(ids.expand(8, -1), slots=ids).counts for _ in range(2))
            torch.testing.assert_close(first, second)
            yield {"call": f"append_, window={window}", "V": 1000, "repeats": "identical"}


def _score_from_pytorch() -> Iterator[dict[str, Any]]:
    if torch := peers.gpu_peer("torch"):
        import jsampler.torch as jt

        def gradient(logits: Any, **options: Any) -> Any:
            tokens = torch.tensor([-1, 0, 0, logits.shape[-1] - 1, 2**40], device="cuda").expand(3, 2, -1)
            scores = jt.token_logprobs(
                logits[:, :-1],
                tokens,
                jt.SamplingParams(0.7),
                return_entropy=True,
                logprobs_mode="processed_logprobs",
                **options,
            )
            return torch.autograd.grad(scores, logits, [torch.ones_like(x) for x in scores])[0]

        for vocab, dtype in ((2048, torch.float32), (20_001, torch.bfloat16)):
            logits = torch.randn(3, 3, vocab, dtype=dtype, device="cuda")
            logits[0, 0, -1] = torch.inf
            for options in ({}, {"kept": jt.pack_mask(logits[:, 1:] > 0), "mask": logits[:, 1:] < 2}):
                torch.testing.assert_close(
                    *(gradient(logits.requires_grad_(), **options) for _ in range(2)), rtol=0, atol=0
                )
            yield {"call": "token_logprobs", "V": vocab, "repeats": "identical"}


def _launch(planner: Callable[[Plan], None], inputs: dict[str, Any], implementation: str) -> Any:
    """One shard's kernel, without the XLA operations that surround it in a sharded call."""
    card = card_to_plan_for(device_of(None).card or CARDS["h100"])
    plan = Plan(Operands(**jax.tree.map(in_jax.describe, inputs)), Options(inputs["logits"].shape[-1]), card)
    planner(plan)
    return in_jax.run(plan.kernels, inputs, interpreter.launch if implementation == "interpret" else mosaic.launch)


def _sequential(batch: int, vocab: int) -> Job:
    """Enough logits for one team to take each request: a cluster if the requests are few, or else half a block."""
    rows = np.tile(cases.host_rows("mixed", vocab // 8), 8)
    x, q = np.resize(rows, (batch, 2, vocab)), np.full((batch, 1, vocab), 1 / vocab, np.float32)
    arguments = np.array([0, 1], np.uint32), x, x[:, :1].argmax(-1), q, cases.row_params(cases.FILTERS, batch)
    return f"verify, token, B={batch}", jsampler.rejection_sample, arguments, {}


def _unfiltered(batch: int, vocab: int) -> Job:
    """Held, in parts, or streamed by clusters or half blocks. The hottest rows are always raced again."""
    x, temperature = np.resize(cases.host_rows("mixed", vocab), (batch, vocab)), np.resize([0.9, 1e31, 0], batch)
    arguments = np.array([0, 1], np.uint32), x.astype(np.float16), jsampler.SamplingParams(temperature)
    return (
        f"no filter, B={batch}",
        functools.partial(jsampler.sample, truncate=False),
        arguments,
        {"mask": x != x[:, :1]},
    )


def main(_: list[str]) -> None:
    def check(vocab: int, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
        run = jax.jit(functools.partial(function, implementation=_IMPLEMENTATION.value))
        jax.tree.map(np.testing.assert_array_equal, run(*args, **kwargs), run(*args, **kwargs))
        return {"call": name, "V": vocab, "repeats": "identical"}

    jobs = [(vocab, *call) for vocab in (_SHORT, 20_001) for call in _calls(vocab)]
    jobs += [(vocab, *_sequential(batch, vocab)) for batch, vocab in ((22, 120_000), (133, 20_000))]
    jobs += [
        (vocab, *_unfiltered(batch, vocab)) for batch, vocab in ((3, 20_001), (2, 70_001), (40, 20_001), (133, 20_001))
    ]
    # Without clusters, such a row takes two launches, and with every option it spills out of shared memory.
    jobs += [(2**18, *call) for call in _calls(2**18, batch=2) if call[0] in ("draft", "verify, token")]
    jobs = [job for job in jobs if re.search(_ONLY.value, f"{job[1]} V={job[0]}")]
    from_pytorch = {"append_ V=1000": _append_from_pytorch, "token_logprobs": _score_from_pytorch}
    direct = [row for name, run in from_pytorch.items() if re.search(_ONLY.value, name) for row in run()]
    if not jobs and not direct:
        raise app.UsageError(f"--only={_ONLY.value!r} matches no call")
    reporting.report([check(*job) for job in reporting.progress(jobs, "launching")] + direct)
