"""The CPU back end: runs all threads in lockstep on NumPy arrays, and raises on what a GPU leaves undefined.

It finds accesses that are out of bounds or misaligned, reads of unwritten shared memory, conflicting accesses with
no barrier between them, barriers and warp operations under divergence, and outputs that were never written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.simt import in_jax
from pallas_kernels.simt.kernel import Kernel
from pallas_kernels.simt.machine import Space

_THREADS_AT_ONCE = 1 << 14
_UNWRITTEN = 0xA5


class KernelFault(RuntimeError):
    """The kernel did something whose result a GPU does not define."""


def _require(holds: Any, fault: str) -> None:
    if not np.all(holds):
        raise KernelFault(fault)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    smeared = x
    for step in range((8 * x.itemsize).bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    return 8 * x.itemsize - np.bitwise_count(smeared)


def _flush(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, 0, x)


def _pack(dtype: Any, *pair: np.ndarray) -> np.ndarray:
    low, high = (x.astype(dtype).view(np.uint16).astype(np.uint32) for x in pair)
    return low | high << 16


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "quotient": np.floor_divide,
    "remainder": np.remainder, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift, "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "ne": np.not_equal, "min": np.fmin, "max": np.fmax, "max_nan": np.maximum, "select": np.where, "log": np.log,
    "sqrt": np.sqrt, "log1p": np.log1p,
    "floor": np.floor, "abs": np.abs, "round": np.rint, "flush": _flush, "convert": lambda x: x,
    "popcount": np.bitwise_count, "clz": _leading_zeros, "opaque": lambda x: x,
    "exp2": lambda x: _flush(np.exp2(x)), "log2": lambda x: np.log2(_flush(x)), "reciprocal": np.reciprocal,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c, "unfused_mul": np.multiply,
    "from_half": lambda x: x.astype(np.uint16).view(np.float16),
    "pack_float16": lambda *pair: _pack(np.float16, *pair), "pack_bfloat16": lambda *pair: _pack(jnp.bfloat16, *pair),
}  # fmt: skip
_ACROSS_WARP: dict[str, Callable[..., Any]] = {
    "shuffle": lambda x, lane: np.take_along_axis(x, lane & 31, 1),
    "shuffle_xor": lambda x, distance: np.take_along_axis(x, distance ^ np.arange(32), 1),
    "ballot": lambda x: np.packbits(x, 1, bitorder="little").view(np.uint32),
    "warp_add": lambda x: x.sum(1, keepdims=True),
    "warp_max": lambda x: x.max(1, keepdims=True),
    "warp_or": lambda x: np.bitwise_or.reduce(x, 1, keepdims=True),
}


class _SharedMemory:
    """The blocks' shared words, with the thread and the barrier counts of each word's last access of each kind.

    Spilled arrays obey the same rules, so they follow the others here.
    """

    def __init__(self, kernel: Kernel, blocks: int) -> None:
        self.threads, self.size = kernel.threads, max((kernel.size() + kernel.size("global")) // 4, 1)
        self.words = np.zeros(blocks * self.size, np.uint32)
        self.block_barriers, self.cluster_barriers, self.rounds = np.zeros((3, blocks), np.int32)
        self.bytes_sent = np.zeros(blocks, np.int32)  # To each block, in this round.
        self.heard_from = np.zeros((blocks, kernel.cluster * kernel.threads // 32), bool)
        self.written = np.zeros(self.words.size, bool)
        kinds = ("read", "remote", "write", "atom", "send")
        self.last = {kind: np.full((4, self.words.size), -1, np.int32) for kind in kinds}

    def record(self, kind: str, words: np.ndarray, thread: np.ndarray) -> None:
        block, writes = thread // self.threads, kind in ("write", "send")
        now = np.stack([thread, self.block_barriers[block], self.cluster_barriers[block], self.rounds[block]])
        rivals = {"read": ("write", "atom", "send"), "atom": ("read", "remote", "write", "send")}.get(kind, self.last)
        for rival in rivals:
            who, block_barriers, cluster_barriers, rounds = self.last[rival][:, words]
            in_block = (who == thread) | ((who // self.threads == block) & (block_barriers < now[1]))
            nearby = rounds < now[3] if "send" in (kind, rival) else in_block
            synchronised = nearby if rival == "send" else nearby | (cluster_barriers < now[2])
            _require(synchronised, f"race in shared memory: {kind} after {rival}")
        _require(writes or self.written[words], "read of unwritten shared memory")
        _require(not writes or np.unique(words).size == words.size, "race in shared memory: two writers")
        self.last[kind][:, words], self.written[words] = now, True
        remote = (words // self.size != block) & (not writes)
        self.last["remote"][:, words[remote]] = now[:, remote]

    def check_exit(self) -> None:
        touched = self.last["remote"][2].reshape(-1, self.size).max(1)
        in_use = (touched >= self.cluster_barriers) | (self.bytes_sent > 0)
        _require(~in_use, "a block may exit while a peer uses its shared memory")


class _Lockstep:
    def __init__(self, kernel: Kernel, tasks: range, memory: Mapping[str, np.ndarray]) -> None:
        self._kernel, self._tasks, self._memory = kernel, tasks, memory
        blocks = len(tasks) * kernel.cluster
        self._thread = np.arange(blocks * kernel.threads, dtype=np.int32)
        self._block = self._thread // kernel.threads
        self._active = np.ones(self._thread.size, bool)
        self.shared = _SharedMemory(kernel, blocks)

    def _full(self, x: Any) -> np.ndarray:
        return x if x.ndim else np.full(self._thread.size, x)

    def _converged(self, size: int) -> np.ndarray:
        """Which sets of `size` threads are active; each must be so as a whole."""
        active = self._active.reshape(-1, size)
        _require(active == active[:, :1], f"an operation over {size} threads under divergence")
        return active[:, 0]

    def _live(self, where: Any) -> np.ndarray:
        return np.flatnonzero(self._active if where is None else self._active & where)

    def identity(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cluster = self._kernel.cluster
        return self._thread % self._kernel.threads, self._block % cluster, self._block // cluster + self._tasks.start

    def address(self, name: str) -> np.generic:
        operand = self._kernel.inputs.get(name)
        return self._memory[name].view(np.int64)[0] if operand and operand.by_value else np.int64(0)

    def block_memory(self, space: Space, block: Callable[[], Any]) -> np.generic:
        return np.int32(0) if space == "shared" else np.int64(self._kernel.size())

    def constant(self, number: np.generic) -> np.generic:
        return number

    def apply(self, name: str, dtype: np.dtype, source: np.dtype, raws: Sequence[Any]) -> Any:
        if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*raws).astype(dtype, copy=False)
        if name == "bitcast":
            return raws[0].view(dtype)
        if name == "sync_count":
            self.barrier(False)
            return self._full(raws[0]).reshape(-1, self._kernel.threads).sum(1, dtype=dtype)[self._block]
        self._converged(32)
        result = _ACROSS_WARP[name](*(self._full(raw).reshape(-1, 32) for raw in raws)).astype(dtype)
        return np.broadcast_to(result, (len(result), 32)).reshape(-1)

    def multiply_int8(self, operands: Sequence[Any]) -> list[Any]:
        self._converged(32)
        words = np.stack([self._full(raw).astype(np.uint32) for raw in operands[:6]])
        values = words.view(np.int8).reshape(6, -1, 8, 16).astype(np.float32)  # By warp, g, and then q with the byte.
        left, right = np.block([[values[0], values[2]], [values[1], values[3]]]), np.block([values[4], values[5]])
        product = (left @ right.mT).astype(np.int32).reshape(-1, 2, 32, 2)
        return [total + product[:, i // 2, :, i % 2].ravel() for i, total in enumerate(operands[6:])]

    def variable(self, dtype: np.dtype) -> list[Any]:
        return [dtype.type(0)]

    def read(self, cell: list[Any]) -> Any:
        return cell[0]

    def write(self, cell: list[Any], raw: Any) -> None:
        cell[0] = np.where(self._active, raw, cell[0])

    @contextlib.contextmanager
    def branch(self, condition: Any) -> Iterator[None]:
        outer, self._active = self._active, self._active & condition
        yield
        self._active = outer

    def repeat(self, condition: Callable[[], Any]) -> Iterator[None]:
        outer = self._active
        while (active := self._active & condition()).any():
            self._active = active
            yield
        self._active = outer

    def scheduling_barrier(self) -> None:
        """Nothing is reordered here."""

    def barrier(self, cluster: bool) -> None:
        self.shared.block_barriers += self._converged(self._kernel.threads)
        if cluster:
            arrived = self._converged(self._kernel.threads * self._kernel.cluster)
            self.shared.cluster_barriers += np.repeat(arrived, self._kernel.cluster)

    def open_mailbox(self, counters: Sequence[Any]) -> None:
        self._converged(self._kernel.threads * self._kernel.cluster)

    def send(self, address: Any, value: Any, counter: Any, peer: Any, where: Any) -> None:
        live, index = self._words("send", address, 8, peer, where)
        self.shared.words[index] = self._full(value)[live].view(np.uint32).reshape(-1, 2).T
        block = index[0] // self.shared.size
        np.add.at(self.shared.bytes_sent, block, 8)
        self.shared.heard_from[block, live // 32 % self.shared.heard_from.shape[1]] = True

    def receive(self, counter: Any, size: Any, phase: Any) -> None:
        shared, blocks = self.shared, self._converged(self._kernel.threads)
        _require((shared.bytes_sent[self._block] == size)[self._active], "a block awaits other bytes than were sent")
        _require(shared.heard_from[blocks], "a round in which a warp sent nothing to a block")
        shared.bytes_sent[blocks], shared.heard_from[blocks] = 0, False
        shared.rounds += blocks
        self.barrier(False)

    def _elements(self, name: str, address: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        data, unit = self._memory[name], min(width, 4)
        _require((address >= 0) & (address + width <= data.size), f"access out of the bounds of {name}")
        _require(address % width == 0, f"misaligned access to {name}")
        return data[: data.size // unit * unit].view(f"u{unit}"), address // unit + np.arange(width // unit)[:, None]

    def _spread(self, live: np.ndarray, words: np.ndarray, fill: int = 0) -> list[np.ndarray]:
        out = np.full((len(words), self._thread.size), fill, np.uint32)
        out[:, live] = words
        return list(out)

    def load_global(self, name: str, address: Any, width: int, where: Any, fill: int) -> list[np.ndarray]:
        live = self._live(where)
        data, index = self._elements(name, self._full(address)[live], width)
        return self._spread(live, data[index], fill)

    def store_global(self, name: str, address: Any, width: int, words: list[Any], where: Any) -> None:
        live = self._live(where)
        data, index = self._elements(name, self._full(address)[live], width)
        data[index] = [self._full(word)[live].astype(data.dtype) for word in words]

    def prefetch(self, name: str, address: Any, size: Any, where: Any) -> None:
        """There is no cache to warm, so this only checks the ends."""
        live = self._live(where)
        for end in (address, address + size - 16):
            self._elements(name, self._full(end)[live], 16)

    def _words(self, kind: str, address: Any, width: int, peer: Any, where: Any) -> tuple[np.ndarray, np.ndarray]:
        live = self._live(where)
        address, block = self._full(address)[live], self._block[live]
        if live.size:
            _require((address >= 0) & (address + width <= 4 * self.shared.size), "access out of shared memory")
            _require(address % width == 0, "misaligned access to shared memory")
        if peer is not None:
            peer = self._full(peer)[live]
            _require((peer >= 0) & (peer < self._kernel.cluster), "no such peer")
            block = block - block % self._kernel.cluster + peer
        words = block * self.shared.size + address // 4
        if live.size:
            # An array has one element size, so the first word stands for an element, except in a run.
            for offset in range(width // 4 if width == 16 or kind == "write" else 1):
                self.shared.record(kind, words + offset, self._thread[live])
        return live, words + np.arange(width // 4)[:, None]

    def load_block(self, space: Space, address: Any, width: int, peer: Any, where: Any) -> list[np.ndarray]:
        _require(peer is None or space == "shared", "a read of a spilled array of a peer")
        live, index = self._words("read", address, width, peer, where)
        return self._spread(live, self.shared.words[index])

    def store_block(self, space: Space, address: Any, words: list[Any], where: Any) -> None:
        live, index = self._words("write", address, 4 * len(words), None, where)
        self.shared.words[index] = [self._full(word)[live] for word in words]

    def atomic(self, space: Space, operation: str, address: Any, word: Any, where: Any) -> np.ndarray:
        live, (index,) = self._words("atom", address, 4, None, where)
        operand, old = self._full(word)[live].view(np.uint32), np.zeros(live.size, np.uint32)
        combine: Any = {"add": np.add, "max": np.maximum, "or": np.bitwise_or, "exch": lambda _, new: new}[operation]
        queued = np.lexsort((-live, index))  # Highest thread first, so that nothing can lean on thread order.
        turn = np.arange(live.size) - np.searchsorted(index[queued], index[queued])
        for now in (queued[turn == i] for i in range(turn.max(initial=-1) + 1)):
            old[now] = self.shared.words[index[now]]
            self.shared.words[index[now]] = combine(old[now], operand[now])
        return self._spread(live, old[None])[0].view(word.dtype)

    def increment(self, space: Space, address: Any) -> None:
        np.add.at(self.shared.words, self._words("atom", address, 4, None, None)[1][0], 1)


def run_in_place(kernel: Kernel, memory: Mapping[str, np.ndarray]) -> None:
    """Runs `kernel` on the bytes of each of its operands."""
    step = max(1, _THREADS_AT_ONCE // (kernel.cluster * kernel.threads))
    for first in range(0, kernel.tasks, step):
        threads = _Lockstep(kernel, range(first, min(first + step, kernel.tasks)), memory)
        with np.errstate(all="ignore"):
            kernel.execute(threads)
        threads.shared.check_exit()


def interpret(kernel: Kernel, arrays: Sequence[Any]) -> list[np.ndarray]:
    """The outputs of `kernel` for host `arrays`."""
    memory = {
        name: np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for name, array in zip(kernel.inputs, arrays, strict=True)
    }
    for name, out in kernel.outputs.items():
        memory[name] = np.full(int(np.prod(out.shape)) * out.dtype.itemsize, _UNWRITTEN, np.uint8)
    run_in_place(kernel, memory)
    for name, out in kernel.outputs.items():
        written = (memory[name][: memory[name].size // 4 * 4].reshape(-1, 4) != _UNWRITTEN).any(1)
        _require(out.scratch or written, f"part of {name} was never written")
    return [memory[name].view(out.dtype).reshape(out.shape) for name, out in kernel.outputs.items()]


launch = in_jax.on_host(interpret)
