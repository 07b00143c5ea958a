"""Decides at start-up what runs a plug-in's draws: the kernels, launched directly, or XLA."""

from __future__ import annotations

import os
from typing import Literal

import torch

from jsampler.torch._runtime import direct
from pallas_kernels.simt.nvrtc import Unavailable

SETTING = "JSAMPLER_IMPLEMENTATION"


def choose(device: torch.device) -> tuple[Literal["pallas", "xla"], str]:
    """The `implementation` for every call on `device`, and a description of it for the log.

    JAX on a GPU breaks an engine's graph capture. So where the kernels cannot run on one, this raises, unless the
    operator has asked for XLA.
    """
    asked = os.environ.get(SETTING) or None
    if asked not in (None, "pallas", "xla"):
        raise ValueError(f"{SETTING} must be pallas or xla, got {asked!r}")
    if asked == "xla":
        return "xla", f"XLA, because {SETTING}=xla"
    if device.type == "cpu" and asked is None:
        return "xla", "XLA, because the engine runs on a CPU"
    if device.type != "cuda":
        raise RuntimeError(f"jsampler's kernels need an NVIDIA GPU, and the engine runs on {device}")
    try:
        described = direct.describe_device(torch.empty(0, device=device).device)  # A tensor's device has its number.
        obstacle = described.obstacle
    except Unavailable as missing:
        obstacle = str(missing)
    if obstacle:
        raise RuntimeError(
            f"jsampler's kernels cannot run: {obstacle}. To sample through JAX instead, set {SETTING}=xla and turn "
            "the engine's CUDA graphs off."
        )
    return "pallas", f"GPU kernels on {described.name}"
