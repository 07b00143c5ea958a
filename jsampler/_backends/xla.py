"""The back end that runs anywhere."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jsampler._backends.interface import JaxBackend
from jsampler._call.description import Call
from jsampler._call.host import standard_promotion
from jsampler.xla.sampling import MakeShard
from jsampler.xla.shard import Shard
from jsampler.xla.split import Split
from jsampler.xla.tables import gathered
from pallas_kernels.spec.operands import Operands, Results, require_all_read


@dataclasses.dataclass(frozen=True)
class Xla(JaxBackend):
    """`make_shard` gives the passes over a device's logits, which the kernels can take over."""

    make_shard: MakeShard = Shard
    name = "xla"

    def run(self, call: Call, operands: Operands[jax.Array]) -> Results[jax.Array]:
        with standard_promotion():
            rows = gathered(operands, call.options).replace(normaliser=None)  # XLA finds it again.
            watched = Operands.of(rows.named)
            results = call.operation.xla(watched, call.options, Split(call.vocab_axes), self.make_shard)
        require_all_read(f"XLA's {call.operation.name}", watched.named.keys() - watched.read)
        if operands.slots is None:
            return results
        if "status" not in call.operation.results:  # A screen or a shortlist, which leaves a padding row no token.
            return results.replace(kept=jnp.where(operands.slots[:, None, None] < 0, 0, results.named["kept"]))
        status = results.status.reshape(operands.slots.shape)
        return results.replace(status=jnp.where(operands.slots < 0, 0, status))  # Padding rows have none.
