"""Every kind of kernel assembles for every family of cards, through both compilers and within its plan.

No GPU is needed, but JAX's CUDA plug-in, `ptxas` and NVRTC are: the `assembly` extra installs them.
"""

import concurrent.futures
import multiprocessing
import os
import pathlib
import re
import tempfile

import jax
import pytest
from jax.experimental import topologies

from pallas_kernels.block.card import CARDS, REGISTERS
from pallas_kernels.launches.append import append_kernel
from pallas_kernels.output_layer.rescore import flag_kernels
from pallas_kernels.simt import cuda_source, mosaic, nvrtc
from pallas_kernels.simt.language import I32, I64
from pallas_kernels.simt.memory import ArraySpec
from tests.kernels.every_kernel import CALLS, planned
from tests.simt import every_operation

pytestmark = pytest.mark.assembly

TARGETS = {"a100": "sm_80", "rtx4090": "sm_89", "h100": "sm_90a", "b200": "sm_100a", "rtx5090": "sm_120a"}

# XLA divides by these, though nothing in a kernel depends on them.
_UNUSED = """threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1536 fpus_per_core: 128
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 memory_bandwidth: 1000000000000
    l2_cache_size: 40000000 clock_rate_ghz: 1.5 device_memory_size: 80000000000 shared_memory_per_block: 49152"""


def absent_gpu(card):
    """A device that JAX can compile for."""
    jax.devices()  # This loads the plug-in.
    major, minor = card.capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # As Mosaic takes a real card.
    description = f"""platform_name: "CUDA" device_description_str: "absent" gpu_device_info {{ {_UNUSED}
        core_count: {card.multiprocessors} shared_memory_per_block_optin: {card.shared_bytes}
        shared_memory_per_core: {card.shared_bytes + 1024} registers_per_core_limit: {REGISTERS}
        registers_per_block_limit: {REGISTERS}
        cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }} }}"""
    return topologies.get_topology_desc("absent", "cuda", target_config=description, topology="1x1x1").devices[0]


def compile_with_mosaic(kernel, card):
    device = absent_gpu(card)
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding) for spec in kernel.inputs.values()]
    with jax.default_device(device), jax.enable_x64(True):
        jax.jit(lambda *arrays: mosaic.launch(kernel, arrays)).lower(*shapes).compile()


def by_mosaic(kernel, card):
    """Returns ptxas's report, and how many of the kernel's blocks make one of the compiler's."""
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    with tempfile.NamedTemporaryFile() as output:
        for descriptor in (1, 2):  # Mosaic prints from C++. This process does nothing else, so they need no restoring.
            os.dup2(output.fileno(), descriptor)
        report = pathlib.Path(output.name).read_text
        try:
            compile_with_mosaic(kernel, card)
        except jax.errors.JaxRuntimeError as error:
            raise AssertionError(report()) from error
        return report(), mosaic.halves(kernel)


def by_nvrtc(kernel, card):
    return nvrtc.compile_source(cuda_source.source(kernel), nvrtc.architecture(card.capability)).log, 1


def use_cpu():
    jax.config.update("jax_platforms", "cpu")


@pytest.fixture(scope="module", params=TARGETS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def process(name):
    """One for each card, as Mosaic's assembler keeps the first architecture that it meets."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, use_cpu) as pool:
        yield pool


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("assemble", [by_mosaic, by_nvrtc])
def test_a_kernel_stays_within_its_plan(process, assemble, name, call):
    assert process.submit(check_kernels, assemble, name, call).result()


def check_kernels(assemble, name, call):
    """Returns how many there were."""
    card, kernels = CARDS[name], planned(call, CARDS[name])
    for kernel in kernels:
        report, halves = assemble(kernel, card)
        assert f"for '{TARGETS[name]}'" in report
        registers = int(re.search(r"Used (\d+) registers", report)[1])
        static = int(next(iter(re.findall(r"(\d+) bytes smem", report)), 0))
        blocks = kernel.occupancy
        assert -(-registers // 8) * 8 * kernel.threads * blocks <= REGISTERS, (kernel.name, registers)
        # The driver keeps 1 KiB of a multiprocessor for each block.
        assert blocks // halves * (halves * kernel.size() + static + 1024) <= card.shared_bytes + 1024, kernel.name
    return len(kernels)


@pytest.mark.parametrize("window", [None, 1000])
def test_nvrtc_builds_the_kernel_that_appends(name, window):
    report, _ = by_nvrtc(append_kernel(151_936, window, I64, I32), CARDS[name])
    assert f"for '{TARGETS[name]}'" in report


def test_nvrtc_builds_the_kernel_that_flags_stale_rows(name):
    (kernel,) = flag_kernels({"status": ArraySpec((8,), I32), "changed": ArraySpec((8, 512), I32)})
    assert f"for '{TARGETS[name]}'" in by_nvrtc(kernel, CARDS[name])[0]


@pytest.mark.parametrize("assemble", [by_mosaic, by_nvrtc])
def test_every_operation_of_the_language_assembles(process, assemble, name):
    for scope in ("block", "cluster") if CARDS[name].largest_cluster > 1 else ("block",):
        assert f"for '{TARGETS[name]}'" in process.submit(report_on_operations, assemble, name, scope).result()


def report_on_operations(assemble, name, scope):
    return assemble(every_operation.kernel(scope, {}), CARDS[name])[0]
