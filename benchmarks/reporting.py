"""Progress, tables and JSON, with the machine and the versions that made the figures."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import platform
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from absl import flags

import jsampler

_JSON = flags.DEFINE_string("json", None, "A file to write the results to.")

T = TypeVar("T")
_START = time.monotonic()


@functools.cache
def _installed(package: str) -> str:
    return next((d.version for d in importlib.metadata.distributions(name=package)), "?")


def _device() -> str:
    """A suite may keep JAX on the CPU while PyTorch has the GPU."""
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else jax.devices()[0].device_kind


def environment() -> dict[str, str]:
    versions = {"device": _device(), "python": platform.python_version()}
    versions.update(jsampler=jsampler.__version__, jax=jax.__version__)
    for module, package in (("torch",) * 2, ("transformers",) * 2, ("flashinfer", "flashinfer-python"), ("vllm",) * 2):
        if module in sys.modules:
            versions[module] = str(getattr(sys.modules[module], "__version__", None) or _installed(package))
    return versions


def tell(news: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {news}", file=sys.stderr, flush=True)


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    for i, item in enumerate(items):
        if i % max(1, len(items) // 10) == 0:
            tell(f"{label}: {i}/{len(items)}")
        yield item


def collect(measured: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Gathers rows as they are measured, and names and saves each."""
    rows = []
    for row in measured:
        rows.append(row)
        tell(f"row {len(rows)}: " + ", ".join(value for value in row.values() if isinstance(value, str)))
        save(rows)
    return rows


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Markdown. Fields that hold a list or a dict appear in the JSON alone."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    names = list(
        dict.fromkeys(name for row in rows for name, value in row.items() if not isinstance(value, dict | list))
    )
    lines = [names, ["---"] * len(names), *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def report(rows: Sequence[Mapping[str, Any]]) -> None:
    print(", ".join(f"{name} {version}" for name, version in environment().items()), table(rows), sep="\n", flush=True)
    save(rows)


def save(rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes the JSON file, if one was asked for. A long run does so as it goes, in case it is cut short."""
    if _JSON.value:
        with open(_JSON.value, "w") as file:
            json.dump({"environment": environment(), "results": rows}, file, indent=1)
