"""Tunix's own cluster and sampler on its small test model, with the plug-in and without."""

import dataclasses
import functools
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.usefixtures("lenient_jax"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Some donated buffers"),
]

with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("tunix", reason="Tunix is not installed: .ci/engines runs these")
    import optax
    from flax import nnx
    from tunix.generate import sampler as stock
    from tunix.models.llama3 import model as llama3
    from tunix.rl import rl_cluster, utils
    from tunix.rl.rollout.base_rollout import RolloutConfig
    from tunix.tests import test_common

    from jsampler.engines.tunix import Rollout, Sampler

PROMPTS = ["hello world", "My name is Tunix", "Hello there !"]
CONFIG = RolloutConfig(
    max_tokens_to_generate=6, max_prompt_length=8, kv_cache_size=32, temperature=1.7, top_k=12, top_p=0.9,
    return_logprobs=True, eos_tokens=[99],
)  # fmt: skip


def small_model():
    config = llama3.ModelConfig(
        num_layers=1, vocab_size=22, embed_dim=32, hidden_dim=32, num_heads=4, head_dim=16, num_kv_heads=4,
        rope_theta=10_000, norm_eps=1e-5,
    )  # fmt: skip
    with nnx.use_eager_sharding(False):
        return llama3.Llama3(config, rngs=nnx.Rngs(0))


def sampler(cls, model=None):
    return cls(model or small_model(), test_common.MockVocab(), stock.CacheConfig(32, 1, 4, 16))


def mesh_of(devices):
    return jax.sharding.Mesh(np.array(devices).reshape(1, -1), ("fsdp", "tp"))


def cluster(engine, rollout_config=CONFIG, rollout_devices=None, **options):
    meshes = dict.fromkeys(rl_cluster.Role, mesh_of(jax.devices()[:1]))
    if rollout_devices:
        meshes[rl_cluster.Role.ROLLOUT] = mesh_of(rollout_devices)
    config = rl_cluster.ClusterConfig(
        role_to_mesh=meshes, rollout_engine=engine, rollout_config=rollout_config, **options,
        training_config=rl_cluster.RLTrainingConfig(actor_optimizer=optax.sgd(0.1), eval_every_n_steps=1, max_steps=1),
    )  # fmt: skip
    return rl_cluster.RLCluster(actor=small_model(), tokenizer=test_common.MockVocab(), cluster_config=config)


@pytest.mark.parametrize(
    "options", [{}, dict(forbidden_tokens=[3, 5, 17]), dict(beam_size=2), dict(top_p=0.0, temperature=0.5)], ids=str
)
def test_greedy_output_and_beam_search_are_stock(options):
    ours, theirs = (sampler(cls)(PROMPTS, 6, return_logprobs=True, **options) for cls in (Sampler, stock.Sampler))
    assert ours.text == theirs.text
    np.testing.assert_allclose(np.concatenate(ours.logprobs), np.concatenate(theirs.logprobs), atol=1e-5)


@pytest.mark.parametrize("options", [dict(top_k=6, top_p=0.8), dict(top_p=0.7), dict(top_k=-1, top_p=1.0)], ids=str)
def test_the_tokens_and_their_logprobs_are_stock(options):
    def drawn(cls):
        output = sampler(cls)(PROMPTS[:1] * 2000, 1, temperature=3.0, return_logprobs=True, eos_tokens=[99], **options)
        return dict(zip(np.concatenate(output.tokens).tolist(), np.concatenate(output.logprobs), strict=True))

    ours = drawn(Sampler)
    assert len(ours) > 2
    assert ours == pytest.approx(drawn(stock.Sampler), abs=1e-5)


def test_options_reach_the_draw():
    with pytest.raises(ValueError, match="noise_dtype is float64, which needs jax_enable_x64"):
        cluster(functools.partial(Rollout, noise_dtype=jnp.float64)).generate(PROMPTS)


def test_the_trainer_replays_a_rollouts_logprobs():
    running = cluster(Rollout)
    output = running.generate(PROMPTS)
    prompts, completions = jnp.array(output.left_padded_prompt_tokens), jnp.array(output.tokens)
    rows = np.all(np.array(output.tokens) != 0, axis=1)  # The trainer takes a drawn <pad> for padding.
    assert rows.sum() >= 2
    for replayed in (
        running.get_old_per_token_logps(prompts, completions),
        running.get_actor_per_token_logps(prompts, completions, pad_id=0, eos_id=2),
    ):
        np.testing.assert_allclose(replayed[rows], np.array(output.logprobs)[rows], atol=1e-5)


def test_a_key_gives_the_same_text_alone_and_in_a_batch():
    rollout = cluster(Rollout).rollout
    batch = rollout.generate([*PROMPTS, PROMPTS[1]], dataclasses.replace(CONFIG, seed=jsampler.seed_keys([5, 6, 7, 8])))
    alone = rollout.generate(
        PROMPTS[1:2], dataclasses.replace(CONFIG, seed=jsampler.seed_keys([6]), max_prompt_length=16)
    )
    assert alone.text[0] == batch.text[1] != batch.text[3]


def weights_of(model):
    return jax.tree.leaves(nnx.state(model, nnx.Param))


def test_the_rollout_has_the_stock_mesh_and_data_type():
    config = dataclasses.replace(CONFIG, top_p=None, data_type=jnp.bfloat16)
    ours, theirs = (cluster(engine, config, jax.devices()[2:4]) for engine in (Rollout, "vanilla"))
    for x, y in zip(weights_of(ours.rollout.model()), weights_of(theirs.rollout.model()), strict=True):
        assert (x.dtype, x.sharding) == (jnp.bfloat16, y.sharding)
    assert {x.dtype for x in weights_of(ours.actor_trainer.model)} == {np.dtype("float32")}
    assert ours.generate(PROMPTS).text == theirs.generate(PROMPTS).text


@pytest.mark.parametrize("place", ["shared", "other mesh", "other type", "offloaded"])
def test_the_actors_updates_reach_the_rollout(place):
    options = {
        "shared": {},
        "other mesh": dict(rollout_devices=jax.devices()[2:4]),
        "other type": dict(rollout_config=dataclasses.replace(CONFIG, data_type=jnp.bfloat16)),
        "offloaded": dict(offload_to_cpu=True),
    }[place]
    running = cluster(Rollout, **options)
    actor = running.actor_trainer.model
    shared = utils.is_sharing_weights(actor, running.rollout.model())  # By this, Tunix's learners decide to sync.
    assert shared == (place in ("shared", "offloaded"))
    running.generate(PROMPTS)
    ones = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype), x.sharding), nnx.state(actor, nnx.Param))
    nnx.update(actor, ones)
    if not shared:
        with mock.patch.object(jax, "default_backend", return_value="gpu"):  # Tunix forbids transfers on a CPU.
            running.sync_weights()
    assert all((np.asarray(x) == 1).all() for x in weights_of(running.rollout.model()))


def test_the_evaluation_may_need_a_larger_cache():
    train = dataclasses.replace(CONFIG, top_p=None)
    evaluation = dataclasses.replace(train, kv_cache_size=64, max_tokens_to_generate=40)
    configs = {rl_cluster.Mode.TRAIN: train, rl_cluster.Mode.EVAL: evaluation}
    ours, theirs = (cluster(engine, configs) for engine in (Rollout, "vanilla"))
    for mode in (*configs, rl_cluster.Mode.TRAIN):
        assert ours.generate(PROMPTS, mode=mode).text == theirs.generate(PROMPTS, mode=mode).text


@pytest.mark.parametrize("raw", [False, True])
def test_keys_serve_a_second_call_and_must_match_the_prompts(raw):
    keys = jsampler.seed_keys([5, 6, 7])
    keys = jax.random.key_data(keys) if raw else keys
    write = functools.partial(sampler(Sampler), PROMPTS, 4, top_p=0.9, temperature=2.0)
    assert write(seed=keys).text == write(seed=keys).text
    with pytest.raises(ValueError, match="one for each of the 3 prompts"):
        write(seed=keys[:1])


def test_without_a_seed_each_micro_batch_has_fresh_noise():
    assert len(set(cluster(Rollout).generate(PROMPTS[:1] * 3, micro_batch_size=1).text)) == 3


def test_a_flagged_row_warns_once_and_harms_no_other():
    options = dict(top_p=0.9, temperature=1.0, forbidden_tokens=[14], seed=3)
    clean = sampler(Sampler)(PROMPTS, 4, **options)
    model = small_model()
    table = model.embedder.input_embedding
    table[...] = table[...].at[14].set(jnp.nan)  # "Tunix", in the second prompt.
    with pytest.warns(RuntimeWarning, match=r"rollout: row 1 is NON_FINITE.EMPTY$") as caught:
        output = sampler(Sampler, model)(PROMPTS, 4, **options)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert output.text[::2] == clean.text[::2]
