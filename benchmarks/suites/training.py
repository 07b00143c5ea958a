"""Times what a trainer does with logits, beside the plain way to do it, and reports the memory that each takes."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import jsampler
from benchmarks import cases, peers, reporting, timing
from benchmarks.timing import Call

_ROWS = flags.DEFINE_integer("rows", 4096, "Tokens in a step.")
_VOCAB = flags.DEFINE_integer("vocab", 151_936, "The width of the logits.")
_HIDDEN = flags.DEFINE_integer("hidden", 4096, "The width of a hidden state.")
_CALLS = flags.DEFINE_integer("calls", 10, "Calls in a timing.")

_KEPT, _PARAMS = 64, jsampler.SamplingParams(cases.TEMPERATURE)
Side = tuple[str, str, Call, float]  # The case, who does it, the call, and the bytes it needs beyond its inputs.


def _in_jax(case: str, name: str, function: Callable[..., Any], *arrays: Any) -> Side:
    compiled = jax.jit(function).lower(*arrays).compile()
    memory: Any = compiled.memory_analysis()
    return case, name, lambda _: compiled(*arrays), memory.temp_size_in_bytes + memory.output_size_in_bytes


def _in_torch(case: str, name: str, loss: Callable[..., Any], *tensors: Any) -> Side:
    torch = peers.optional("torch")

    def call(_: int) -> Any:
        return torch.autograd.grad(loss(*tensors).sum(), tensors)

    call(0)
    gc.collect()  # An earlier case's arrays would otherwise be freed during the call, and hide some of its memory.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(0)
    return case, name, call, torch.cuda.max_memory_allocated() - before


def _plain(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(jax.nn.log_softmax(logits.astype(jnp.float32) / cases.TEMPERATURE), tokens[:, None], 1)


def _plain_in_torch(logits: Any, tokens: Any) -> Any:
    return (logits.float() / cases.TEMPERATURE).log_softmax(-1).gather(1, tokens[:, None])


def _with_gradient(scores: Callable[..., jax.Array], count: int) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: scores(*arrays).sum(), tuple(range(count)))


def from_logits() -> Iterator[Side]:
    case, logits = (
        "gradient of token_logprobs",
        jax.random.normal(jax.random.key(0), (_ROWS.value, _VOCAB.value), "bfloat16"),
    )
    tokens = logits.argmax(-1)
    ours = functools.partial(jsampler.token_logprobs, params=_PARAMS, logprobs_mode="processed_logprobs")
    yield _in_jax(case, "jsampler", _with_gradient(ours, 1), logits, tokens)
    yield _in_jax(case, "jitted JAX", _with_gradient(_plain, 1), logits, tokens)
    if torch := peers.gpu_peer("torch"):
        import jsampler.torch as jt

        x, ids, compiled = (
            peers.tensors(logits).requires_grad_(),
            peers.tensors(tokens).long(),
            torch.compile(_plain_in_torch),
        )
        yield _in_torch(
            case, "jsampler.torch", lambda x: jt.token_logprobs(x, ids, _PARAMS, logprobs_mode="processed_logprobs"), x
        )
        yield _in_torch(case, "torch.compile", lambda x: compiled(x, ids), x)


def _counts(overflowed: float) -> jax.Array:
    """Sets that fill their ids, and a share of them with 65 to 8,192 tokens, evenly on a log scale."""
    rng = np.random.default_rng(0)
    large = np.geomspace(_KEPT + 1, min(8192, _VOCAB.value), _ROWS.value).astype(np.int32)
    return jnp.asarray(np.where(rng.random(_ROWS.value) < overflowed, rng.permutation(large), _KEPT))


def with_ids(overflowed: float) -> Iterator[Side]:
    """Their baseline is that of `from_logits`."""
    case = f"gradient of token_logprobs with ids, {overflowed:.0%} overflowed"
    some = cases.host_rows("zipf", _VOCAB.value)
    logits = jnp.asarray(some, jnp.bfloat16)[jnp.arange(_ROWS.value) % len(some)]
    kept = jsampler.KeptIds(jax.lax.top_k(logits, _KEPT)[1], _counts(overflowed))
    tokens = kept.ids[:, 0]
    ours = _with_gradient(lambda x, kept: jsampler.token_logprobs(x, tokens, _PARAMS, kept=kept), 1)
    yield _in_jax(case, "jsampler", ours, logits, kept)
    if peers.gpu_peer("torch"):
        import jsampler.torch as jt

        x, chosen, listed = peers.tensors(logits).requires_grad_(), peers.tensors(tokens).long(), peers.tensors(kept)
        yield _in_torch(case, "jsampler.torch", lambda x: jt.token_logprobs(x, chosen, _PARAMS, kept=listed), x)


def from_hidden(overflowed: float) -> Iterator[Side]:
    """The ids of a set are spread evenly, so that no row of the weights waits in a cache."""
    case = f"gradients of kept_logprobs, {overflowed:.0%} overflowed"
    rows, vocab, keys = _ROWS.value, _VOCAB.value, jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, _HIDDEN.value), "bfloat16")
    weight = 0.02 * jax.random.normal(keys[1], (vocab, _HIDDEN.value), "bfloat16")
    ids = jax.random.randint(keys[2], (rows, _KEPT), 0, vocab // _KEPT) + jnp.arange(_KEPT) * (vocab // _KEPT)
    kept, tokens = jsampler.KeptIds(ids, _counts(overflowed)), ids[:, 0]
    ours = functools.partial(jsampler.kept_logprobs, params=_PARAMS)
    yield _in_jax(case, "jsampler", _with_gradient(ours, 2), hidden, weight, tokens, kept)
    yield _in_jax(case, "jitted JAX", _with_gradient(lambda h, w, t: _plain(h @ w.T, t), 2), hidden, weight, tokens)
    if torch := peers.gpu_peer("torch"):
        import jsampler.torch as jt

        layer = [x.requires_grad_() for x in peers.tensors([hidden, weight])]
        listed, chosen = peers.tensors(kept), peers.tensors(tokens).long()
        yield _in_torch(case, "jsampler.torch", lambda h, w: jt.kept_logprobs(h, w, chosen, listed, _PARAMS), *layer)
        yield _in_torch(case, "torch.compile", torch.compile(lambda h, w: _plain_in_torch(h @ w.T, chosen)), *layer)


def rollout() -> Iterator[Side]:
    some = cases.host_rows("zipf", _VOCAB.value)
    logits = jnp.asarray(some, jnp.bfloat16)[jnp.arange(_ROWS.value) % len(some)]
    sample = functools.partial(jsampler.sample, params=_PARAMS.replace(top_k=50, top_p=0.9))
    for name, most in (("max_kept=64", _KEPT), ("plain", None)):
        yield _in_jax("sample, k=50, p=0.9", name, functools.partial(sample, max_kept=most), jax.random.key(0), logits)


def main(_: list[str]) -> None:
    replays = [sides(share) for sides in (with_ids, from_hidden) for share in (0, 0.4)]
    rows = (
        {"case": case, "by": name, "MiB": size / 2**20, **timing.columns(call, _CALLS.value)}
        for sides in (from_logits(), *replays, rollout())
        for case, name, call, size in sides
    )
    reporting.report(reporting.collect(rows))
