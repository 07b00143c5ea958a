"""Chooses between XLA and the kernels."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

import jax

from jsampler._backends.devices import Device
from jsampler._backends.interface import Backend
from jsampler._backends.kernels import Interpreter, Kernels, Mosaic, MosaicOrXla
from jsampler._backends.xla import Xla
from jsampler._call import limits
from jsampler._call.description import Call
from pallas_kernels.block.card import CARDS, card_to_plan_for, named_card


class FallbackWarning(UserWarning):
    """A call on a GPU runs in XLA because the kernels cannot serve it.

    To make that an error:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", jsampler.FallbackWarning)
    ...     result = jsampler.sample(jax.random.key(0), jnp.zeros(4))
    """


class Choice(NamedTuple):
    """What `choose_implementation` or `choose_screen` picked.

    >>> jsampler.choose_implementation(jnp.zeros(4)).implementation in ("xla", "pallas")
    True

    Attributes:
      implementation: its name.
      reason: why, in words.
    """

    implementation: str
    reason: str


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=5)


def _kernels(implementation: str | None, device: Device, traced: bool, compiler: type[Kernels]) -> Kernels | None:
    """Without a GPU, the interpreter takes a card with every feature, and an exported call one that runs anywhere."""
    card = device.card and card_to_plan_for(device.card)
    if implementation == "interpret":
        return Interpreter(card or named_card.value or CARDS["h100"])
    if card:
        return MosaicOrXla(card) if traced and implementation is None else compiler(card)
    # A traced call may yet be lowered for another platform, so `require_cuda` has the last word.
    if implementation == "pallas" and traced and not device.is_gpu:
        return compiler(named_card.value or CARDS["small"])
    return None


def resolve(
    implementation: str | None, call: Call, device: Device, traced: bool = False, compiler: type[Kernels] = Mosaic
) -> Backend[Any]:
    """What will run `call` on `device`. A named implementation that cannot run raises."""
    limits.one_of("implementation", implementation, (None, "xla", "pallas", "interpret"))
    if implementation == "xla" or (implementation is None and call.operation.planner is None):
        return Xla()
    kernels = _kernels(implementation, device, traced, compiler)
    obstacle = kernels.obstacle(call) if kernels else device.obstacle
    if kernels and obstacle is None:
        return kernels
    if implementation is not None:
        raise ValueError(f"implementation={implementation!r} cannot run: {obstacle}")
    if device.is_gpu:
        warn_once(f"jsampler is using XLA, not its GPU kernels: {obstacle}")
    return Xla()


def default_choice(call: Call, device: Device) -> Choice:
    """What an eager `call` runs on when it names no implementation."""
    kernels = _kernels(None, device, False, Mosaic)
    if obstacle := kernels.obstacle(call) if kernels else device.obstacle:
        return Choice("xla", obstacle)
    return Choice("pallas", f"{device.name} with JAX {jax.__version__} runs the kernels")
