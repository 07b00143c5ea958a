"""Keeps Python from exiting until JAX has freed the tensors that it was lent.

JAX frees a tensor on its own thread, which takes the GIL, and that aborts a process that has begun to exit.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import time
import weakref

from torch import Tensor


class _Marker:
    """A thread-local value. A thread of JAX's loses those when it gives the GIL back for good."""


_tensors: dict[int, weakref.ref[Tensor]] = {}  # That JAX still holds.
_markers: dict[int, weakref.ref[_Marker]] = {}  # Of the threads of JAX's that have freed one.
_thread = threading.local()


def add(tensor: Tensor) -> None:
    _tensors[id(tensor)] = weakref.ref(tensor, functools.partial(_note_freeing, id(tensor)))


def forget_all() -> None:
    _tensors.clear()
    _markers.clear()


def _note_freeing(key: int, _: object) -> None:
    """The thread is not done yet: PyTorch now gives up the GIL to free the memory, and then takes it again."""
    if sys._getframe().f_back is None:  # With no Python code above this, the thread is JAX's.
        _thread.marker = _Marker()
        _markers[threading.get_ident()] = weakref.ref(_thread.marker)
    del _tensors[key]


@atexit.register
def _wait() -> None:
    deadline = time.monotonic() + 2  # A traceback can hold a tensor for good.
    while (_tensors or any(marker() for marker in list(_markers.values()))) and time.monotonic() < deadline:
        time.sleep(0.001)
