"""Which back end `sample` runs on. The products that come before a draw take the same one."""

from __future__ import annotations

from typing import Annotated

import jax

from jsampler._backends.devices import device_of
from jsampler._backends.interface import Backend
from jsampler._call import checking, host
from jsampler._call.description import Spec
from jsampler._call.types import Array, Floats, Implementation
from jsampler.implementation import Choice, default_choice, resolve
from jsampler.sampling.op import SAMPLE
from pallas_kernels.spec.operands import Operands


def choose_implementation(logits: Annotated[Floats, "*B V"]) -> Choice:
    """What `sample` runs for `logits` when `implementation` is None, and why.

    >>> jsampler.choose_implementation(jnp.zeros((8, 50257))).implementation in ("xla", "pallas")
    True

    Args:
      logits: `[..., V]`. Only their shape, dtype and device count.

    Returns:
      A `Choice` of "pallas" or "xla", with the reason.
    """
    array = host.operand(Operands.logits, logits)
    call = checking.check(SAMPLE, Operands(logits=Spec(array.shape, array.dtype)))
    return default_choice(call, device_of(array))


def backend_for(logits: Spec, implementation: Implementation, main: Array, traced: bool) -> Backend[jax.Array]:
    """What would sample logits that are yet to be computed from `main`."""
    return resolve(implementation, checking.check(SAMPLE, Operands(logits=logits)), device_of(main), traced)
