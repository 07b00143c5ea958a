"""Where a call runs, and whether the kernels can run there."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.block.card import OLDEST_CAPABILITY, Card
from pallas_kernels.simt.probe import assembler_obstacle


def _capability_obstacle(capability: tuple[int, int], name: str) -> str | None:
    if capability < OLDEST_CAPABILITY:
        return f"the kernels need compute capability 8.0 or newer, and {name} has {capability[0]}.{capability[1]}"
    return None


class Device(NamedTuple):
    """Where a call runs. It has a `card` if the kernels can run there, and otherwise the `obstacle`."""

    name: str
    is_gpu: bool
    card: Card | None = None
    obstacle: str | None = None

    @staticmethod
    def nvidia(name: str, card: Card, compiler_obstacle: Callable[[], str | None]) -> Device:
        obstacle = _capability_obstacle(card.capability, name) or compiler_obstacle()
        return Device(name, True, None if obstacle else card, obstacle)

    @staticmethod
    def other(name: str, is_gpu: bool = False) -> Device:
        return Device(name, is_gpu, None, f"the kernels need an NVIDIA GPU, and this call runs on {name}")


@functools.cache
def describe_device(device: Any) -> Device:
    if device.platform != "gpu":
        return Device.other(device.platform)
    version = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    if not version:
        return Device.other(device.device_kind, is_gpu=True)
    capability = int(version[1]), int(version[2])
    card = Card.of_device(device.local_hardware_id, capability, device.core_count, device.shared_memory_per_block_optin)
    return Device.nvidia(
        device.device_kind, card, functools.partial(assembler_obstacle, device, card.largest_cluster > 1)
    )


def device_of(x: Any) -> Device:
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        devices: set[Any] = x.sharding.device_set
        return describe_device(min(devices, key=lambda device: device.process_index != jax.process_index()))
    default = jax.default_device.value
    return describe_device(jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default)
