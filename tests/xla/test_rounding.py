"""What XLA makes of the soft cap on a GPU. The card is absent, so nothing runs."""

import concurrent.futures
import multiprocessing
import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.block.card import CARDS
from pallas_kernels.spec.soft_cap import SoftCap

pytestmark = pytest.mark.assembly


def compile_into(folder):
    from tests.kernels.test_assembly import absent_gpu

    jax.config.update("jax_platforms", "cpu")
    device = absent_gpu(CARDS["h100"])
    row = jax.ShapeDtypeStruct((4096,), "f4", sharding=jax.sharding.SingleDeviceSharding(device))
    with jax.default_device(device):
        lowered = jax.jit(lambda x, cap, bias: SoftCap(jnp, cap)(x) + bias).lower(row, row, row)
        lowered.compile({"xla_dump_to": str(folder), "xla_dump_emitter_re": "llvm|ptx"})


def test_no_product_can_fuse_with_a_sum(tmp_path):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(compile_into, tmp_path).result()
    ptx = "".join(file.read_text() for file in tmp_path.rglob("*.ptx"))
    products = set(re.findall(r"mul(?:\.\w+)*\.f32\s+(%\w+)", ptx))
    terms = {
        term for line in re.findall(r"(?:add|sub)(?:\.\w+)*\.f32\s+%\w+(.*)", ptx) for term in re.findall(r"%\w+", line)
    }
    assert products and terms and not products & terms and "fma." not in ptx
