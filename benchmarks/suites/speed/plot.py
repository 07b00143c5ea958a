"""The manual's plot: device time of the headline cases, for each sampler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cases import WIDE

_CASES = ("k=50 p=0.9", "k=50", "p=0.9", "temperature, truncate=False")
_COLOURS = {"jsampler": "#1b6ca8", "FlashInfer": "#e09f3e", "vLLM": "#9aa0a6"}


def plot(rows: Sequence[Mapping[str, Any]], device: str, path: str) -> None:
    rows = [
        r for r in rows if (r["suite"], r["V"], r["logits"]) == ("headline", WIDE, "float32") and r["case"] in _CASES
    ]
    batches = sorted({row["B"] for row in rows})
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, batch in zip(figure.subplots(1, len(batches), sharey=True, squeeze=False)[0], batches, strict=True):
        for row in (row for row in rows if row["B"] == batch):
            for place, (name, colour) in enumerate(_COLOURS.items()):
                if times := [time["device"] for rival, time in row["all"].items() if rival.startswith(name)]:
                    bar = axes.barh(
                        _CASES.index(row["case"]) + (place - 1) * 0.27, min(times), 0.25, color=colour, label=name
                    )
                    axes.bar_label(bar, fmt=lambda us: f"{us:,.{int(us < 100)}f}", padding=2, fontsize=8)
        axes.set(title=f"B = {batch}", xlabel="device time, µs", ylim=(len(_CASES) - 0.5, -0.5))
        axes.set(xscale="log", xlim=(1, 4 * axes.get_xlim()[1]))
        axes.set_yticks(range(len(_CASES)), _CASES)
        axes.spines[["top", "right"]].set_visible(False)
    handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    axes.legend(handles.values(), handles.keys(), loc="lower right", frameon=False)
    figure.suptitle(f"Logits to token, V = {WIDE:,}, float32, {device} (lower is better)")
    figure.savefig(path, dpi=110)
