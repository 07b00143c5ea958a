"""Tunix's plug-in: `ClusterConfig(..., rollout_engine=Rollout)`."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jsampler
from jsampler._call.types import Implementation
from jsampler.engines import reports
from jsampler.engines.hooks import Engine

ENGINE = Engine("google-tunix", tested="0.1.8")
ENGINE.require("tunix.generate.sampler:Sampler._sample", "self logits eos cache sampler_state")
ENGINE.require("tunix.generate.sampler:_SamplingState")
ENGINE.require("tunix.generate.sampler:Sampler.init_sample_state")
ENGINE.require("tunix.rl.reshard:get_shardings_on_mesh", "state mesh memory_kind")
ENGINE.require(
    "tunix.rl.rollout.vanilla_rollout:VanillaRollout.get_per_token_logps", "self prompt_tokens completion_tokens"
)

import flax  # noqa: E402
from flax import nnx  # noqa: E402
from tunix.generate import sampler as stock  # noqa: E402
from tunix.rl import common, reshard, utils  # noqa: E402
from tunix.rl.rollout import vanilla_rollout  # noqa: E402


@flax.struct.dataclass
class _State(stock._SamplingState):
    """The loop's state, with each row's flags so far."""

    flags: Any = 0


class Sampler(stock.Sampler):
    """Tunix's `Sampler`, drawing with `jsampler.sample`. Beam search stays Tunix's own.

    `seed` may also hold a key for each prompt, which then has the same text alone and in any batch. A row with a
    `Status` flag gets a `RuntimeWarning` when the batch has ended.
    """

    def __init__(
        self, *args: Any, noise_dtype: DTypeLike = jnp.float32, implementation: Implementation = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        ENGINE.require_attributes(self, "_compiled_decode_fn")
        self._noise_dtype, self._implementation = noise_dtype, implementation
        self._decode: Any = self._compiled_decode_fn  # type: ignore[has-type]
        self._compiled_decode_fn = self._decode_and_report

    def init_sample_state(self, *args: Any, **kwargs: Any) -> Any:
        """The state is donated to the loop, so it gets a copy of the caller's keys."""
        state = super().init_sample_state(*args, **kwargs)
        keys = jnp.array(state.seed)
        shape = keys.shape if jax.dtypes.issubdtype(keys.dtype, jax.dtypes.prng_key) else keys.shape[:-1]
        if shape not in ((), state.done.shape):
            raise ValueError(
                f"seed must be one key, or one for each of the {len(state.done)} prompts of the micro-batch, "
                f"got keys of shape {shape}"
            )
        return dataclasses.replace(state, seed=keys)

    def _decode_and_report(self, weights: Any, state: Any) -> Any:
        state = self._decode(weights, state)
        if isinstance(state, _State) and (flags := np.asarray(state.flags)).any():
            reports.warn(reports.describe(flags, "of a rollout"))
        return state

    def _sample(self, logits: jax.Array, eos: jax.Array, cache: Any, sampler_state: Any) -> Any:
        if sampler_state.sampling_mode == "beam_search":
            return super()._sample(logits, eos, cache, sampler_state)
        state = _State(**vars(sampler_state))
        logits, column = logits[:, -1], state.decoding_step + 1
        if state.forbidden_token_ids:
            logits = logits.at[:, state.forbidden_token_ids].set(-jnp.inf)
        logprobs = state.logprobs_buffer
        result = jsampler.sample(
            state.seed, logits, _params(state), position=column - state.num_input_tokens,
            num_logprobs=None if logprobs is None else 0, logprobs_mode="scaled_logprobs",
            noise_dtype=self._noise_dtype, implementation=self._implementation,
        )  # fmt: skip
        if result.logprobs is not None:
            logprobs = logprobs.at[:, column].set(result.logprobs.values[:, 0])
        return dataclasses.replace(
            state,
            decoding_step=column,
            token_buffer=state.token_buffer.at[:, column].set(result.tokens),
            logprobs_buffer=logprobs,
            cache=cache,
            done=state.done | jnp.isin(result.tokens, eos),
            flags=state.flags | jnp.where(state.done, 0, result.status),
        )


def _params(state: Any) -> jsampler.SamplingParams:
    if state.sampling_mode == "greedy":
        return jsampler.SamplingParams(temperature=0.0)
    top_k, top_p = max(state.sampling_parameters["top_k"] or 0, 0), min(state.sampling_parameters["top_p"], 1.0)
    return jsampler.SamplingParams(temperature=state.temperature, top_k=top_k, top_p=top_p)


def _placed(actor: nnx.Module, mesh: jax.sharding.Mesh | None, dtype: DTypeLike | None) -> nnx.Module:
    """The actor itself if it can serve the rollout as it is, and otherwise a copy, which Tunix then keeps in sync.

    Tunix does this for its own rollouts, but hands any other the actor as it is trained.
    """
    graph, state = nnx.split(actor)
    weights = jax.tree.leaves(nnx.state(actor, nnx.Param))
    elsewhere = mesh is not None and not mesh.empty and mesh != utils.get_pytree_mesh_info(state)
    other_type = dtype is not None and any(_is_real(x) and x.dtype != dtype for x in weights)
    if not (elsewhere or other_type):
        return actor
    if dtype is not None:
        state = jax.tree.map(lambda x: x.astype(dtype) if _is_real(x) else x, state)
    if elsewhere:
        on_device = jax.devices()[0].default_memory().kind
        state = reshard.reshard_pytree(state, reshard.get_shardings_on_mesh(state, mesh, on_device))
    return nnx.merge(graph, state, copy=True)


def _is_real(x: jax.Array) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jnp.floating)


class Rollout(vanilla_rollout.VanillaRollout):
    """Tunix's vanilla rollout on `Sampler`. `functools.partial(Rollout, noise_dtype=...)` sets that class's options."""

    def __init__(
        self,
        rollout_actor: Any,
        tokenizer: Any,
        mesh: Any,
        rollout_config: Any,
        *,
        noise_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        image_processor: Any = None,
    ) -> None:
        if not hasattr(rollout_actor, "config"):
            raise ValueError("the rollout's model must have a config attribute, which gives the shape of its cache")
        model = rollout_actor.config
        self._sampler = Sampler(
            _placed(rollout_actor, mesh, rollout_config.data_type),
            tokenizer,
            stock.CacheConfig(rollout_config.kv_cache_size, model.num_layers, model.num_kv_heads, model.head_dim),
            image_processor,
            noise_dtype=noise_dtype,
            implementation=implementation,
        )
        self._temperature = 1.0 if rollout_config.top_p is None else rollout_config.temperature
        self._unseeded_calls = itertools.count()

    def generate(self, prompts: list[str] | None, rollout_config: Any, **kwargs: Any) -> Any:
        """The cache grows for a config that needs more, as the evaluation's may: the cluster shows it only here."""
        cache = self._sampler.cache_config
        if rollout_config.kv_cache_size > cache.cache_size:
            self._sampler.cache_config = dataclasses.replace(cache, cache_size=rollout_config.kv_cache_size)
        if rollout_config.seed is None:  # Tunix would take 0 each time, and so give each micro-batch the same noise.
            rollout_config = dataclasses.replace(rollout_config, seed=next(self._unseeded_calls))
        return super().generate(prompts, rollout_config, **kwargs)

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        """With `offload_to_cpu`, Tunix hands a rollout its own weights. Taking them would cut it off from the actor."""
        own = jax.tree.leaves(nnx.state(self.model(), filter_types or ...))
        if list(map(id, jax.tree.leaves(params))) != list(map(id, own)):
            super().update_params(params, filter_types)

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> jax.Array:
        """The logprobs that `generate` gave, which are at the training rollout's temperature, as the loss's are."""
        return common.compute_per_token_logps(
            *self._sampler.model_def_and_state(), prompt_tokens=prompt_tokens, completion_tokens=completion_tokens,
            pad_id=self.pad_id(), eos_id=self.eos_id(), temperature=self._temperature,
        )  # fmt: skip
