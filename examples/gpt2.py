"""GPT-2 in plain JAX with a KV cache. It is the model of docs/tutorial.md, and holds no sampling code."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

HEAD_SIZE = 64  # In every size of GPT-2.
Model = dict[str, jax.Array]  # The weights, by their names in the checkpoint.
Cache = list[jax.Array]  # For each layer, the keys and values side by side: [B, max_length, heads, 2 * HEAD_SIZE].


def load(name: str) -> Model:
    """Downloads a checkpoint of the GPT-2 family from Hugging Face."""
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    return {key.removeprefix("transformer."): jnp.asarray(value) for key, value in weights.items()}


def empty_cache(model: Model, batch: int, max_length: int) -> Cache:
    layers = sum(key.endswith("ln_1.weight") for key in model)
    heads = model["wte.weight"].shape[1] // HEAD_SIZE
    return [jnp.zeros((batch, max_length, heads, 2 * HEAD_SIZE)) for _ in range(layers)]


def forward(model: Model, cache: Cache, tokens: jax.Array, start: jax.Array) -> tuple[jax.Array, Cache]:
    """The logits `[B, n, V]` that follow each of `tokens` `[B, n]`, and the cache with those tokens in it.

    Row b's tokens lie at `start[b]` and onwards in its text. A token attends to no later entry of the cache, so what
    padding or a rejected draft left there does no harm.
    """
    batch, count = tokens.shape
    rows = jnp.arange(batch)[:, None]
    places = start[:, None] + jnp.arange(count)
    visible = jnp.arange(cache[0].shape[1]) <= places[:, None, :, None]

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ model[f"{name}.weight"] + model[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * model[f"{name}.weight"] + model[f"{name}.bias"]

    x = model["wte.weight"][tokens] + model["wpe.weight"][places]
    new_cache = []
    for layer, entries in enumerate(cache):
        projected = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        query, key, value = jnp.unstack(projected.reshape(batch, count, 3, -1, HEAD_SIZE), axis=2)
        entries = entries.at[rows, places].set(jnp.concatenate([key, value], -1), mode="drop")
        new_cache.append(entries)
        keys, values = jnp.split(entries, 2, -1)
        attended = jax.nn.dot_product_attention(query, keys, values, mask=visible)
        x += linear(f"h.{layer}.attn.c_proj", attended.reshape(x.shape))
        inner = linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        x += linear(f"h.{layer}.mlp.c_proj", jax.nn.gelu(inner))
    return jnp.inner(norm("ln_f", x), model["wte.weight"]), new_cache
