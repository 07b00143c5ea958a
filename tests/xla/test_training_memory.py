"""What XLA makes of a trainer's gradient on a GPU. The card is absent, so nothing runs."""

import concurrent.futures
import multiprocessing

import jax
import jax.numpy as jnp
import pytest

import jsampler
from pallas_kernels.block.card import CARDS

pytestmark = pytest.mark.assembly

LOGITS, PARAMS = (8, 513, 151_936), jsampler.SamplingParams(0.8)
LOSSES = {
    "plain": lambda x, ids, count: jsampler.token_logprobs(x, count, PARAMS, logprobs_mode="processed_logprobs"),
    "slice": lambda x, ids, count: jsampler.token_logprobs(
        x[:, :-1], count[:, 1:], PARAMS, logprobs_mode="processed_logprobs"
    ),
    "kept ids": lambda x, ids, count: sum(jsampler.token_logprobs(x, count, kept=(ids, count), return_entropy=True)),
}


def whole_arrays(name):
    """The types of the arrays as wide as the logits that the compiled gradient writes."""
    from tests.kernels.test_assembly import absent_gpu

    jax.config.update("jax_platforms", "cpu")
    device = absent_gpu(CARDS["h100"])
    shapes = (LOGITS, jnp.bfloat16), ((*LOGITS[:2], 64), jnp.int32), (LOGITS[:2], jnp.int32)
    arrays = [
        jax.ShapeDtypeStruct(*shape, sharding=jax.sharding.make_single_device_sharding(device)) for shape in shapes
    ]
    with jax.default_device(device):
        text = jax.jit(jax.value_and_grad(lambda *x: LOSSES[name](*x).sum())).lower(*arrays).compile().as_text()
    written = [line.partition(" fusion(") for line in text.partition("\nENTRY")[2].splitlines()]
    return [left.split(" = ")[1].partition("[")[0] for left, fused, _ in written if fused and ",151936]" in left]


@pytest.mark.parametrize("name", LOSSES)
def test_only_the_gradient_is_written(name):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(whole_arrays, name).result() == ["bf16"]
