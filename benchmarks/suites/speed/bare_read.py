"""A kernel that only reads an array: the floor for any sampler."""

from __future__ import annotations

import operator

import jax

from pallas_kernels.simt import in_jax, kernel, mosaic
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.memory import ArraySpec, Pointer

_THREADS, _LOADS = 256, 8


@jax.jit
def read(x: jax.Array) -> jax.Array:
    words, per_block = x.size * x.dtype.itemsize // 4, 4 * _LOADS * _THREADS

    def body(thread: kernel.Thread) -> None:
        source, first = Pointer("x", thread.arrays["x"].address, sl.U32, 16), thread.task * per_block + 4 * thread.index
        runs = [source.load_run(first + 4 * _THREADS * i, 4, stop=words) for i in range(_LOADS)]
        folded = sl.warp_reduce("or", sl.tree(operator.xor, [word for run in runs for word in run]))
        thread.arrays["out"].at(thread.task).store(thread.index // 32, folded, where=thread.index % 32 == 0)

    blocks = -(-words // per_block)
    outputs = {"out": ArraySpec((blocks, _THREADS // 32), sl.U32)}
    launch = kernel.Kernel("bare_read", body, {"x": in_jax.describe(x)}, outputs, {}, blocks, 1, _THREADS)
    return in_jax.run([launch], {"x": x}, mosaic.launch)["out"]
