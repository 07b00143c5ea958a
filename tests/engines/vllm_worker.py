"""The plug-in inside a worker extension of the tests' own, as a user with an extension would have it."""

import psutil
import torch
from jax._src import xla_bridge  # noqa: TID251  Nothing public says whether JAX has started.

from jsampler.engines import vllm as plugin

plugin.screen.FEWEST_WEIGHTS = 0  # The test model's layer is small.


class Probe(plugin.Extension):
    def probe(self):
        return {
            "device_bytes": torch.cuda.memory_reserved(),
            "host_bytes": psutil.Process().memory_info().rss,
            "jax_has_started": xla_bridge.backends_are_initialized(),
        }

    def train(self):
        """Changes every output weight, the way that an RL framework loads new ones."""
        model = self.model_runner.model
        weight = model.lm_head.weight
        model.load_weights([("model.embed_tokens.weight", weight + 0.03 * torch.randn_like(weight))])
        return {}
