"""The speed cases and their goals. A goal is the least `rival's time / our time` that counts as met."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

from benchmarks import cases
from benchmarks.cases import FILTERS, WIDE, Filter
from benchmarks.suites.speed import comparisons, engine_state

_DTYPES = (jnp.float32, jnp.bfloat16)
_K_AND_P = Filter(50, 0.9)


class Case(NamedTuple):
    name: str
    batch: int
    vocab: int
    dtype: Any
    goal: float | None
    build: Callable[..., comparisons.Comparison]
    clock: str = "device"
    card: str | None = None  # Plans for this card in place of the real one.


def _sampling(
    name: str, batch: int, vocab: int, dtype: Any, goal: float | None, *filters: Filter, **options: Any
) -> Case:
    return Case(name, batch, vocab, dtype, goal, partial(comparisons.sampling, batch, vocab, dtype, filters, **options))


def headline(_: str | None) -> Iterator[Case]:
    for dtype, batch in itertools.product(_DTYPES, (1, 32, 256)):
        for only, goal in ((Filter(50), 3), (_K_AND_P, 3), (Filter(p=0.9), 2.5), (Filter(), None)):
            yield _sampling(str(only), batch, WIDE, dtype, goal, only)
        alone = {1: 1.1, 32: 1.8, 256: 1.1 if dtype == jnp.float32 else 3}[batch]
        yield _sampling("temperature, truncate=False", batch, WIDE, dtype, alone, Filter(), truncate=False)
        yield _sampling("temperature, fp64", batch, WIDE, dtype, 1, Filter(), fp64=True)
        yield _sampling(
            "fp64 against fp32", batch, WIDE, dtype, 0.8, Filter(), fp64=True, rivals=comparisons.own_float32
        )
    for dtype in _DTYPES:
        yield _sampling(f"{_K_AND_P} against a read", 256, WIDE, dtype, 1 / 1.5, _K_AND_P, rivals=comparisons.bare_read)
        for batch in (1, 32):
            yield _sampling("k=50", batch, 2048, dtype, 2, Filter(50))


def _through_nvrtc(case: Case) -> Case:
    return case._replace(name=f"{case.name}, NVRTC", build=partial(case.build, direct=True))


def nvrtc(_: str | None) -> Iterator[Case]:
    yield from (_through_nvrtc(case) for case in headline(None) if "against" not in case.name)


def small_card(_: str | None) -> Iterator[Case]:
    for dtype, batch, (only, goal) in itertools.product(_DTYPES, (1, 32, 256), ((_K_AND_P, 2), (Filter(p=0.9), 1.5))):
        case = _sampling(str(only), batch, WIDE, dtype, goal, only)._replace(card="small")
        yield from (case, _through_nvrtc(case))


def xla(_: str | None) -> Iterator[Case]:
    goals = {_K_AND_P: (0.33, 0.67), Filter(p=0.9): (0.25, 0.4), Filter(): (0.4, 0.4)}
    for only, by_batch in goals.items():
        for batch, goal in zip((32, 256), by_batch, strict=True):
            yield _sampling(f"{only}, XLA", batch, WIDE, jnp.float32, goal, only, implementation="xla")


def stock(_: str | None) -> Iterator[Case]:
    for batch, only in itertools.product((32, 256), (_K_AND_P, Filter(p=0.9))):
        yield _sampling(str(only), batch, WIDE, jnp.float32, 10, only, rivals=comparisons.stock_jax)


def speech(_: str | None) -> Iterator[Case]:
    for batch, vocab, k in cases.SPEECH_SHAPES:
        goal = 8 if (vocab, k) == (2048, 50) else 5
        yield Case(
            f"topk_gumbel_sample k={k}", batch, vocab, jnp.float32, goal, partial(comparisons.speech, batch, vocab, k)
        )


def speculative(_: str | None) -> Iterator[Case]:
    jobs = ((Filter(), "token", 1.8), (_K_AND_P, "token", 3), (Filter(), "block", 1.5))
    for batch, (only, method, goal) in itertools.product((1, 32), jobs):
        build = partial(comparisons.verification, batch, WIDE, only, method)
        yield Case(f"verify 4 drafts, {method}, {only}", batch, WIDE, jnp.float32, goal, build)
    for batch, method in itertools.product((1, 32), ("token", "block")):
        build = partial(comparisons.verification, batch, WIDE, Filter(), method, 512)
        yield Case(
            f"verify 4 sparse drafts, {method}", batch, WIDE, jnp.float32, 2.2 if method == "token" else None, build
        )
    for only in (Filter(), _K_AND_P):
        yield Case(f"draft, {only}", 256, WIDE, jnp.float32, 1 / 1.5, partial(comparisons.drafting, 256, WIDE, only))
    yield Case("sample_recovered", 256, WIDE, jnp.float32, 1 / 1.5, partial(comparisons.recovery, 256, WIDE))


def features(_: str | None) -> Iterator[Case]:
    for batch, steps, (plain, goal) in itertools.product((32, 256), (10, 8000), ((True, 0.5), (False, 4))):
        build = partial(comparisons.everything, batch, WIDE, steps, plain)
        yield Case(f"all options at step {steps}", batch, WIDE, jnp.bfloat16, goal, build)


def pytorch(_: str | None) -> Iterator[Case]:
    for batch, (name, goal) in itertools.product((1, 8, 32), (("eager", 4), ("graph of 15", 8))):
        build = partial(comparisons.torch_speech, batch, name != "eager")
        yield Case(f"topk_gumbel_sample k=50, {name}", batch, 2048, jnp.float32, goal, build, "wall")
    for batch, dlpack in itertools.product((1, 32), (False, True)):
        name, build = "through DLPack" if dlpack else "eager", partial(comparisons.torch_sampling, batch, WIDE, dlpack)
        yield Case(f"sample {_K_AND_P}, {name}", batch, WIDE, jnp.float32, 1 / 1.3 if dlpack else 2, build, "wall")


def engine(_: str | None) -> Iterator[Case]:
    yield Case("eager step", 32, WIDE, jnp.float32, 2.5, partial(engine_state.eager_step, 32, WIDE), "wall")
    for batch in (1, 32, 256):
        for name, history in (("slots", False), ("slots with a history", True)):
            yield Case(name, batch, WIDE, jnp.bfloat16, 1 / 1.05, partial(engine_state.slots, batch, WIDE, history))
        yield Case("flat rows", batch, WIDE, jnp.float32, 1 / 1.05, partial(engine_state.flat_rows, batch, WIDE))
        for order, only in itertools.product(("transformers", "joint", "temperature_last"), (_K_AND_P, Filter(p=0.9))):
            build = partial(engine_state.filter_order, batch, WIDE, only, order)
            yield Case(f"{only}, {order}", batch, WIDE, jnp.float32, 1 / 1.5, build)
    for batch, nodes in itertools.product((1, 32), (8, 64)):  # The goal is the rival's time plus 10 us.
        yield Case(f"tree of {nodes}", batch, WIDE, jnp.float32, None, partial(engine_state.tree, batch, WIDE, nodes))


def cliffs(real_logits: str | None) -> Iterator[Case]:
    real = cases.host_rows("real", 0, real_logits).shape[1]
    rows: list[Any] = [(kind, real if kind == "real" else WIDE, (1, 8, 32, 256, 2560)) for kind in cases.KINDS]
    rows += [("zipf", vocab, (1, 32, 256)) for vocab in cases.OTHER_VOCABS]
    for dtype, (kind, vocab, batches) in itertools.product(_DTYPES, rows):
        for batch, only in itertools.product(batches, FILTERS):
            options = {
                "kind": kind,
                "real_logits": real_logits,
                "truncate": only != Filter(),
            }  # The peers are told too.
            yield _sampling(f"{kind}, {only}", batch, vocab, dtype, 1, only, **options)
    for dtype, batch in itertools.product(_DTYPES, (32, 256, 2560)):
        yield _sampling("mixed, mixed", batch, WIDE, dtype, 1, *FILTERS, kind="mixed", real_logits=real_logits)
    for batch in (8, 32, 256):  # On flat logits this p refuses 19 draws in 20, so rows retry often.
        yield _sampling("flat, p=0.05", batch, WIDE, jnp.float32, None, Filter(p=0.05), kind="flat")


def cpu(_: str | None) -> Iterator[Case]:
    for batch in (1, 32):
        case = _sampling(str(_K_AND_P), batch, WIDE, jnp.float32, 3, _K_AND_P, rivals=comparisons.transformers_chain)
        yield case._replace(clock="wall")
