"""One job, done by jsampler and by its rivals on the same inputs. Building one checks our output against XLA."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jsampler
from benchmarks import cases, peers
from benchmarks.cases import TEMPERATURE, Filter, rotating_logits
from benchmarks.peers import rotating
from benchmarks.timing import Call

_CHECKED_ROWS = 32


@dataclasses.dataclass
class Comparison:
    ours: Call
    rivals: dict[str, Call]
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    x64: bool = False


def row_keys(batch: int) -> jax.Array:
    return jsampler.seed_keys(np.arange(batch))


@functools.cache
def positions() -> list[jax.Array]:
    """Our time depends on the noise, so each call gets its own."""
    return [jax.device_put(np.int32(i)) for i in range(67)]


def require_equal(ours: Any, theirs: Any) -> None:
    if not np.array_equal(ours, theirs):
        raise AssertionError(f"tokens differ: {np.ravel(ours)[:16]} and {np.ravel(theirs)[:16]}")


@functools.cache
def _jitted(name: str, implementation: str | None, **static: Any) -> Any:
    return jax.jit(functools.partial(getattr(jsampler, name), implementation=implementation, **static))


def _checked(
    name: str,
    arguments: list[tuple[Any, ...]],
    named: dict[str, Any] | None = None,
    implementation: str | None = None,
    **static: Any,
) -> Comparison:
    """Our side of a comparison. Every array among the arguments has the batch as its first axis."""
    named, batch = named or {}, len(arguments[0][1])
    rows = np.linspace(0, batch - 1, _CHECKED_ROWS).astype(np.int32)  # One size, so XLA compiles once.
    some, some_named = jax.tree.map(lambda x: x[rows] if x.ndim else x, (arguments[0], named))
    ours = rotating(
        lambda args, at: _jitted(name, implementation, **static)(*args, position=at, **named), arguments, positions()
    )
    results = ours(0), _jitted(name, "xla", **static)(*some, position=positions()[0], **some_named)
    tokens, expected = (np.asarray(getattr(result, "tokens", result)) for result in results)
    require_equal(tokens[rows], expected)
    return Comparison(ours, {})


def _scratch_share(name: str, arguments: tuple[Any, ...], **static: Any) -> dict[str, float]:
    memory = _jitted(name, None, **static).lower(*arguments, position=jnp.int32(0)).compile().memory_analysis()
    return {"scratch %": 100 * memory.temp_size_in_bytes / memory.argument_size_in_bytes}


def _from_torch(logits: list[jax.Array], params: Any, **options: Any) -> Call:
    import torch

    import jsampler.torch as jt

    tensors = peers.tensors(logits)
    seeds = torch.arange(len(tensors[0]), device=tensors[0].device)
    params = peers.tensors(params)
    return rotating(
        lambda x, at: jt.sample(seeds, x, params, position=at, **options), tensors, [*range(len(positions()))]
    )


def sampling(
    batch: int, vocab: int, dtype: Any, filters: tuple[Filter, ...], kind: str = "zipf", *, fp64: bool = False,
    rivals: Callable[..., dict[str, Call]] | None = None, real_logits: str | None = None, direct: bool = False,
    implementation: str | None = None, truncate: bool = True,
) -> Comparison:  # fmt: skip
    """A `direct` comparison calls from PyTorch, and so times NVRTC's build."""
    logits = rotating_logits(kind, batch, vocab, dtype, real_logits)
    params, keys = cases.row_params(filters, batch), row_keys(batch)
    noise_dtype = "float64" if fp64 else "float32"
    with jax.enable_x64(fp64):
        comparison = _checked(
            "sample",
            [(keys, x, params) for x in logits],
            None,
            implementation,
            noise_dtype=noise_dtype,
            truncate=truncate,
        )
        if direct:
            expected, comparison.ours = (
                comparison.ours(0).tokens,
                _from_torch(logits, params, noise_dtype=noise_dtype, truncate=truncate),
            )
            require_equal(comparison.ours(0).tokens.cpu(), expected)
    comparison.rivals, comparison.x64 = rivals(logits, params) if rivals else peers.samplers(logits, params, fp64), fp64
    return comparison


def own_float32(logits: list[jax.Array], params: Any) -> dict[str, Call]:
    ours, keys = _jitted("sample", None, noise_dtype="float32"), row_keys(len(logits[0]))
    return {"jsampler fp32": rotating(lambda x, at: ours(keys, x, params, position=at), logits, positions())}


def bare_read(logits: list[jax.Array], _: Any = None) -> dict[str, Call]:
    from benchmarks.suites.speed.bare_read import read

    return {"bare read": rotating(read, logits), "XLA row maximum": rotating(jax.jit(lambda x: x.max(1)), logits)}


def stock_jax(logits: list[jax.Array], params: Any) -> dict[str, Call]:
    k, p = int(params.top_k[0]), float(params.top_p[0])

    @jax.jit
    def draw(key: jax.Array, x: jax.Array) -> jax.Array:
        if k:
            values, ids = jax.lax.top_k(x, k)
        else:
            values, ids = jax.lax.sort_key_val(-x, jax.lax.broadcasted_iota(jnp.int32, x.shape, 1))
            values = -values
        values = values.astype(jnp.float32) / TEMPERATURE
        probs = jax.nn.softmax(values)
        choice = jax.random.categorical(key, jnp.where(jnp.cumsum(probs, 1) - probs < p, values, -jnp.inf))
        return jnp.take_along_axis(ids, choice[:, None], 1)

    return {"jitted JAX": rotating(functools.partial(draw, jax.random.key(0)), logits)}


def speech_inputs(batch: int, vocab: int) -> tuple[list[jax.Array], list[jax.Array]]:
    logits = rotating_logits("normal", batch, vocab, jnp.float32)
    return logits, [jnp.asarray(u) for u in np.random.default_rng(1).random((len(logits), batch, vocab), np.float32)]


def speech(batch: int, vocab: int, k: int) -> Comparison:
    (logits, uniform), scalars = speech_inputs(batch, vocab), (jnp.int32(k), jnp.float32(1 / TEMPERATURE))
    ours = rotating(lambda x, u: _jitted("topk_gumbel_sample", None)(x, u, *scalars), logits, uniform)
    x, u = np.asarray(logits[0], np.float64), np.asarray(uniform[0], np.float64)
    scores = np.where(x >= np.sort(x)[:, [-k]], x / TEMPERATURE - np.log(-np.log(u)), -np.inf)
    require_equal(ours(0)[:, 0], scores.argmax(1))
    if not peers.optional("torch"):
        return Comparison(ours, {})
    return Comparison(
        ours, {"PyTorch": rotating(functools.partial(peers.torch_chain, k=k), *peers.tensors((logits, uniform)))}
    )


def drafted(target: jax.Array, params: Any, seed: int, most: int | None = None) -> tuple[jax.Array, Any, jax.Array]:
    """A drafter whose logits are the target's plus noise of deviation 0.5. It may keep only its first `most` tokens."""
    logits = target + 0.5 * jax.random.normal(jax.random.key(seed), target.shape)
    logits = logits if most is None else jsampler.process_logits(logits, jsampler.SamplingParams(top_k=most))
    result = jsampler.draft(jax.random.key(seed), logits, params, step=0)
    return logits, result.probs, result.tokens


def verification(batch: int, vocab: int, only: Filter, method: str = "token", listed: int | None = None) -> Comparison:
    """Of 4 drafts. With `listed`, Q has that many tokens. We get it as `SparseProbs`, and the peers as whole rows."""
    drafts = 4
    rows = cases.rotation(cases.host_rows("zipf", vocab), batch * (drafts + 1))
    targets, keys = [x.reshape(batch, drafts + 1, vocab) for x in rows], row_keys(batch)
    params = jax.device_put(jsampler.SamplingParams(1.0, only.k, only.p))  # vLLM's verifier takes scaled logits.
    proposals = [drafted(x[:, :-1], params, seed, listed) for seed, x in enumerate(targets)]
    arguments = [
        (keys, x, tokens, jsampler.SparseProbs(*jax.lax.top_k(probs, listed)[::-1]) if listed else probs, params)
        for x, (_, probs, tokens) in zip(targets, proposals, strict=True)
    ]
    comparison = _checked("rejection_sample", arguments, method=method)
    comparison.rivals = peers.verifiers(
        targets, proposals, cases.row_params((only,), batch * (drafts + 1)), method == "block"
    )
    comparison.notes = _scratch_share("rejection_sample", arguments[0], method=method)
    return comparison


def _copy_of(logits: list[jax.Array]) -> dict[str, Call]:
    """Reads and writes one array of this size: the bytes of `draft`, and of `sample_recovered`."""
    return {"copy": rotating(jax.jit(lambda x: x + 1), logits)}


def drafting(batch: int, vocab: int, only: Filter) -> Comparison:
    logits = rotating_logits("zipf", batch, vocab, jnp.float32)
    arguments = [(row_keys(batch), x, cases.row_params((only,), batch)) for x in logits]
    ours = _checked("draft", arguments, step=0).ours
    return Comparison(ours, _copy_of(logits), _scratch_share("draft", arguments[0], step=0))


def recovery(batch: int, vocab: int) -> Comparison:
    logits = rotating_logits("zipf", batch, vocab, jnp.float32)
    proposals = [drafted(x, jsampler.SamplingParams(), seed) for seed, x in enumerate(logits)]
    arguments = [
        (row_keys(batch), jax.nn.softmax(x), tokens, q) for x, (_, q, tokens) in zip(logits, proposals, strict=True)
    ]
    notes = _scratch_share("sample_recovered", arguments[0])
    return Comparison(_checked("sample_recovered", arguments).ours, _copy_of(logits), notes)


def everything(batch: int, vocab: int, steps: int, against_plain: bool) -> Comparison:
    """Three penalties over `steps` output tokens, a bitmask that allows half the tokens, k, p and 5 logprobs."""
    logits, rng, keys = rotating_logits("zipf", batch, vocab, jnp.bfloat16), np.random.default_rng(0), row_keys(batch)
    plain = cases.row_params((Filter(50, 0.9),), batch)
    params, text = cases.with_penalties(plain, batch), cases.zipf_text(rng, batch, 200 + steps, vocab)
    history = jsampler.History.from_tokens(text[:, :200], text[:, 200:], vocab)
    mask = jnp.asarray(rng.integers(-(2**31), 2**31, (batch, -(-vocab // 32)), np.int32))
    comparison = _checked(
        "sample", [(keys, x, params) for x in logits], {"history": history, "mask": mask}, num_logprobs=5
    )
    if against_plain:
        comparison.rivals = {"jsampler k=50 p=0.9": own_float32(logits, plain)["jsampler fp32"]}
    else:
        comparison.rivals = peers.full_pipeline(logits, params, history, mask, 5)
    return comparison


def torch_speech(batch: int, graphed: bool) -> Comparison:
    import torch

    import jsampler.torch as jt

    inputs = peers.tensors(speech_inputs(batch, 2048))
    ours = rotating(lambda x, u: jt.topk_gumbel_sample(x, u, 50, 1 / TEMPERATURE), *inputs)
    chain = rotating(functools.partial(peers.torch_chain, k=50), *inputs)
    require_equal(ours(0).cpu(), chain(0).cpu())

    def frame(call: Call) -> Call:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # See docs/how-to/pytorch.md.
            tokens = [call(i) for i in range(15)]
        return functools.partial(lambda _, alive: graph.replay(), alive=(tokens, call))

    return Comparison(frame(ours), {"PyTorch": frame(chain)}) if graphed else Comparison(ours, {"PyTorch": chain})


def torch_sampling(batch: int, vocab: int, dlpack: bool = False) -> Comparison:
    import torch

    import jsampler.torch as jt

    logits, params = rotating_logits("zipf", batch, vocab, jnp.float32), jt.SamplingParams(TEMPERATURE, 50, 0.9)
    tensors, rivals = peers.tensors(logits), peers.samplers(logits, cases.row_params((Filter(50, 0.9),), batch))
    seeds = torch.arange(batch, device=tensors[0].device)

    def ours(i: int) -> Any:
        return jt.sample(seeds, tensors[i % len(tensors)], params, position=i).tokens

    expected = jsampler.sample(row_keys(batch), logits[0], jsampler.SamplingParams(TEMPERATURE, 50, 0.9))
    require_equal(ours(0).cpu(), expected.tokens)
    if not dlpack:
        return Comparison(ours, rivals)
    best = jax.jit(lambda x: x.argmax(1))
    round_trip = rotating(lambda x: torch.from_dlpack(best(jax.dlpack.from_dlpack(x))), tensors)
    return Comparison(jt.force_dlpack()(ours), {"bare round trip": round_trip})


def transformers_chain(logits: list[jax.Array], _: Any) -> dict[str, Call]:
    if not (transformers := peers.optional("transformers")):
        return {}
    warpers = transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper, transformers.TopPLogitsWarper
    steps = transformers.LogitsProcessorList(step(x) for step, x in zip(warpers, (TEMPERATURE, 50, 0.9), strict=True))
    return {"transformers": rotating(lambda x: steps(None, x).softmax(1).multinomial(1), peers.tensors(logits))}
