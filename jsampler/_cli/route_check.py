"""Compares every route that this machine has with XLA, so that a user can vouch for a card."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jsampler

_SEED, _WIDE = 7, 151_936


class _Call(NamedTuple):
    """`arguments` follow the seed, and hold NumPy arrays. `text` is each row's output so far."""

    label: str
    function: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    text: np.ndarray | None = None


class _Route(NamedTuple):
    name: str
    run: Callable[[_Call], Any]
    has_kernels: bool


def _params(rows: int, **more: float) -> jsampler.SamplingParams:
    """Rows take in turn the filters that the kernels settle in different ways."""
    k, p = np.resize([50, 0, 0, 1000, 3000], rows), np.resize([0.9, 0.9, 1, 1, 0.95], rows)
    return jsampler.SamplingParams(0.9, k, p, **more)


def _calls() -> Iterator[_Call]:
    """A call for each kind of kernel, and for each way of spreading rows over a card."""
    rng = np.random.default_rng(0)

    def logits(*shape: int) -> np.ndarray:
        return 3 * rng.standard_normal(shape, np.float32)

    yield _Call("sample, one row", "sample", (logits(1, _WIDE), _params(1)), {})
    yield _Call("sample, many rows", "sample", (logits(400, 32_000), _params(400)), {})
    yield _Call("sample, short rows", "sample", (logits(8, 2048), _params(8)), {})
    wide = logits(8, 2**18)
    options: dict[str, Any] = {"mask": rng.random(wide.shape) < 0.9, "num_logprobs": 5, "step": 0}
    text = np.argsort(wide)[:, -100::2].copy()
    yield _Call("draft, every option", "draft", (wide, _params(8, frequency_penalty=0.5)), options, text)
    for method, rows, vocab in (("token", 128, 32_000), ("block", 4, _WIDE)):
        target = logits(rows, 3, vocab)
        drafts, probs = target[:, :2].argmax(-1), np.full((rows, 2, vocab), 1 / vocab, np.float32)
        np.put_along_axis(probs, drafts[..., None], 0.5, -1)
        yield _Call(
            f"verify by {method}", "rejection_sample", (target, drafts, probs, _params(rows)), {"method": method}
        )
    flat, places = logits(12, 32_000), rng.permutation(12).reshape(4, 3)
    target, drafts = flat[places], flat[places].argmax(-1)
    options = {"target_rows": places, "draft_logits": flat, "draft_rows": places[:, :2], "stop_ids": drafts[:, 1:2]}
    options |= {"draft_temperature": 1.0, "slots": np.array([2, 1, -1, 0]), "order": "temperature_last"}
    yield _Call("verify flat rows", "rejection_sample", (flat, drafts[:, :2], None, _params(4)), options)
    tree = target, drafts[:, [0, 0, 1]], np.array([-1, 0, 1]), _params(4, presence_penalty=0.1)
    yield _Call("verify a tree", "verify_tree", tree, {"order": "joint"}, np.argsort(target[:, 0])[:, -20:].copy())
    yield _Call("random_sample", "random_sample", (np.exp(logits(8, _WIDE)),), {})


def _in_jax(implementation: str, call: _Call) -> Any:
    options = dict(call.options, implementation=implementation)
    if call.text is not None:
        options["history"] = jsampler.History.from_tokens(call.text, call.text, call.arguments[0].shape[-1])
    return getattr(jsampler, call.function)(jsampler.seed_keys(_SEED), *call.arguments, **options)


def _in_torch(device: str, forced: bool, call: _Call) -> Any:
    import torch

    import jsampler.torch as jt

    def tensor(x: Any) -> Any:
        return torch.as_tensor(x, device=device) if isinstance(x, np.ndarray) else x

    options = {name: tensor(x) for name, x in call.options.items()}
    if call.text is not None:
        options["history"] = jt.History.from_tokens(tensor(call.text), tensor(call.text), call.arguments[0].shape[-1])
    with jt.force_dlpack() if forced else contextlib.nullcontext():
        result = getattr(jt, call.function)(_SEED, *map(tensor, call.arguments), position=0, **options)
    return jax.tree.map(lambda x: x.numpy(force=True), result)


def _routes() -> Iterator[_Route]:
    has_pallas = jsampler.choose_implementation([0.0]).implementation == "pallas"
    if has_pallas:
        yield _Route("JAX, Pallas kernels", functools.partial(_in_jax, "pallas"), True)
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    import jsampler.torch as jt

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        jt.random_sample(0, torch.ones(1, 1, device="cuda"), position=0)
        if (route := jt.last_route()) and route.route == "direct":
            yield _Route("PyTorch, direct launch", functools.partial(_in_torch, "cuda", False), True)
    device = "cuda" if on_gpu and jax.default_backend() == "gpu" else "cpu"
    yield _Route(f"PyTorch, DLPack on {device}", functools.partial(_in_torch, device, True), has_pallas and on_gpu)


def _agree(result: Any, expected: Any) -> bool:
    """Integers must be equal, and floats equal to rounding."""
    pairs = zip(*(map(np.asarray, jax.tree.leaves(x)) for x in (result, expected)), strict=True)
    return all(np.allclose(a, b, 1e-4, 1e-5) if b.dtype.kind == "f" else np.array_equal(a, b) for a, b in pairs)


def check_routes() -> Iterator[tuple[str, int, list[str]]]:
    """Each route's name, how many calls it was given, and those whose results differ from XLA's.

    A route that runs XLA itself gets one call, since only the way in and out is its own.
    """
    routes = list(_routes())
    calls = list(_calls()) if any(route.has_kernels for route in routes) else [next(_calls())] * bool(routes)
    with concurrent.futures.ThreadPoolExecutor() as pool:  # Nearly all the time goes into compiling.
        expected = list(pool.map(functools.partial(_in_jax, "xla"), calls))
        for route in routes:
            given = calls if route.has_kernels else calls[:1]
            results = zip(given, pool.map(route.run, given), expected, strict=False)
            yield route.name, len(given), [call.label for call, ours, xla in results if not _agree(ours, xla)]
