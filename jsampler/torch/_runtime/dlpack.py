"""Lends tensors to JAX and borrows its results, with the two libraries' streams in order."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.backend import get_backend
from torch import Tensor

from jsampler.torch._runtime import lent
from jsampler.torch._runtime.tensors import numpy_dtype, torch_dtype

ALIGNMENT = {"cpu": 64, "cuda": 256}  # What XLA needs of a buffer.

# JAX results that a PyTorch stream has yet to read. JAX would reuse their memory as soon as they were dropped.
_being_read: collections.deque[tuple[torch.cuda.Event, Any]] = collections.deque()
_being_read_lock = threading.Lock()

_is_forked_from_jax = False


def _note_fork() -> None:
    """A forked child inherits JAX's queues but not the threads that serve them, so a call would wait for ever.

    Asking JAX for its back ends would start them. Whoever did start them left an entry in one of these caches.
    """
    global _is_forked_from_jax
    lent.forget_all()
    _is_forked_from_jax = any(lookup.cache_info().currsize for lookup in (jax_device, get_backend))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


def spare_gpu_memory() -> None:
    """If JAX has not started yet, tells it not to reserve most of the GPU's memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@functools.cache
def jax_device(device: torch.device) -> Any:
    """JAX's device for `device`."""
    if device.type not in ALIGNMENT:
        raise ValueError(f"jsampler.torch takes CPU and CUDA tensors, got one on {device}")
    spare_gpu_memory()
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if torch.version.hip:  # PyTorch calls AMD's cards "cuda" too, and JAX does not.
        backend, advice = "rocm", "install a build of JAX for ROCm"
    else:
        backend, advice = "cuda", "install jsampler's 'cuda12' or 'cuda13' extra"
    try:
        return next(d for d in jax.local_devices(backend=backend) if d.local_hardware_id == device.index)
    except (RuntimeError, StopIteration) as error:
        raise RuntimeError(f"this call goes through JAX, which does not see {device}: {advice}") from error


@contextlib.contextmanager
def on(device: torch.device, why: str = "this function has no kernel") -> Iterator[None]:
    """The setting of a call: both libraries on `device`, and no 64-bit value narrowed."""
    if _is_forked_from_jax:
        raise RuntimeError(
            "this call goes through JAX, which cannot run in a process that was forked after JAX had started. Start "
            'the process with multiprocessing\'s "spawn" method (multiprocessing_context="spawn" in a DataLoader), '
            "or fork before the first call."
        )
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"a CUDA graph cannot capture a call that goes through DLPack, as this one must: {why}")
        with jax.enable_x64(True), jax.default_device(jax_device(device)):
            yield


class Stream:
    """A stream, as one thread uses it. PyTorch's own `__dlpack__` makes a stream and an event anew for each tensor."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.where = torch.empty(0, device=device).__dlpack_device__()
        if self._cuda is not None:
            self._written, self._jax_stream = torch.cuda.Event(), functools.cache(torch.cuda.ExternalStream)
        # To DLPack, CUDA's default stream is 1 and ROCm's is 0.
        self.handle = None if self._cuda is None else self._cuda.cuda_stream or int(not torch.version.hip)

    def hold_back(self, stream: int | None) -> None:
        """Makes JAX's `stream` wait for all that this one has."""
        if self._cuda is not None:
            self._written.record(self._cuda)
            self._jax_stream(stream, self._cuda.device).wait_event(self._written)

    def keep_until_read(self, arrays: Sequence[jax.Array]) -> None:
        if self._cuda is not None:
            with _being_read_lock:
                while _being_read and _being_read[0][0].query():
                    _being_read.popleft()
                _being_read.append((self._cuda.record_event(), arrays))


class _Streams(threading.local):
    def __init__(self) -> None:
        self.by_handle: dict[tuple[torch.device, int], Stream] = {}


_streams = _Streams()


def current_stream(device: torch.device) -> Stream:
    key = device, torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
    return _streams.by_handle.get(key) or _streams.by_handle.setdefault(key, Stream(device))


class _Loan:
    """A tensor, as DLPack's protocol has JAX see it."""

    def __init__(self, tensor: Tensor, waits: bool) -> None:
        self._tensor, self._stream, self._waits = tensor, current_stream(tensor.device), waits

    def __dlpack_device__(self) -> Any:
        return self._stream.where

    def __dlpack__(self, stream: int | None = None, **_: Any) -> Any:
        if self._waits:
            self._stream.hold_back(stream)
        return torch.utils.dlpack.to_dlpack(self._tensor)


def lendable(tensor: Tensor) -> Tensor:
    """`tensor` in the layout that XLA needs, as a new object. This copies only if it must."""
    if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT[tensor.device.type]:
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.detach().view(-1).view(tensor.shape) if 1 in tensor.shape else tensor.detach()  # Unit axes' strides.


def to_jax(tensor: Tensor, waits: bool = True) -> jax.Array:
    """Lends a `lendable` tensor. If `waits`, whatever reads it first waits for all that the current stream has."""
    if tensor.numel() == 0:
        return jnp.zeros(tuple(tensor.shape), numpy_dtype(tensor.dtype))
    lent.add(tensor)
    return jax.dlpack.from_dlpack(_Loan(tensor, waits))


def alias(tensor: Tensor) -> jax.Array:
    """A `lendable` tensor's own memory, for good and with no wait.

    A program reads that memory when it runs, and so sees later writes. Nothing else may read the array, since JAX would
    remember its value on the host.
    """
    return jax.dlpack.from_dlpack(_Loan(tensor, waits=False), copy=False)


@contextlib.contextmanager
def borrowed(arrays: Sequence[Any], device: torch.device) -> Iterator[list[Tensor]]:
    """Views of `arrays`, to be copied inside the block.

    The current stream first waits for them, and so for every read of the inputs that they came from.
    """
    stream = current_stream(device)
    yield [
        torch.from_dlpack(x.__dlpack__(stream=stream.handle))
        if x.size
        else torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=device)
        for x in arrays
    ]
    stream.keep_until_read(arrays)
