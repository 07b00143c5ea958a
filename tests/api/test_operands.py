"""The table of operands leaves no way to misspell one, or to accept one and ignore it."""

import jax
import numpy as np
import pytest

from jsampler._backends.kernels import Interpreter
from jsampler._backends.xla import Xla
from jsampler._call.checking import check
from jsampler._jax.execution import as_operands, specs_of
from jsampler._jax.front_end import IN_JAX
from jsampler.sampling.op import RANDOM_SAMPLE
from pallas_kernels.block.card import CARDS
from pallas_kernels.spec.operands import Operands


def test_a_misspelt_name_raises():
    with pytest.raises(TypeError, match="no entry 'msak'"):
        Operands(msak=1)
    with pytest.raises(AttributeError, match="msak"):
        _ = Operands(mask=1).msak


@pytest.mark.parametrize("backend", [Xla(), Interpreter(CARDS["h100"])], ids=lambda backend: backend.name)
def test_an_operand_that_is_not_read_raises(backend):
    inputs = IN_JAX.gather(dict(key=jax.random.key(0), probs=np.ones((1, 8)), position=0, temperature=0.5), {})
    call = check(RANDOM_SAMPLE, specs_of(inputs))
    operands = jax.device_put(as_operands(inputs, call))
    with pytest.raises(Exception, match="did not read temperature"):
        jax.block_until_ready(backend.build(call, operands)(operands))
