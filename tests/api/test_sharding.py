"""Sharded calls give the tokens of one device, and never move a row."""

import dataclasses
import functools
import os
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jsampler
from benchmarks.suites.collectives import compiled_collectives, executed_collectives
from jsampler import SamplingParams
from tests.api.test_tables import by_slot, flat_round
from tests.cases import assert_same, mixed_batch, thorough, with_drafts

KEY = np.array([1, 2], np.uint32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_mesh(data, model, kind=AxisType.Explicit):
    return jax.make_mesh((data, model), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[: data * model])


def split(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P("data", *[None] * (x.ndim - 2), "model")))


def awkward_batch(seed, width, **options):
    """Shards are no multiple of 32 wide, and the last is padded."""
    batch = mixed_batch(seed, 8, width, vocab_size=width - 30, **options)
    batch.logits[0, ..., : width // 2] = -np.inf  # Whole shards with nothing.
    batch.logits[1, ..., 3:90] += 30  # Every winner on one shard.
    batch.logits[2, ..., : width - 30] = 1  # Ties across all of them.
    return batch


@pytest.mark.parametrize(
    ("shape", "kind"), [((2, 4), AxisType.Auto), *thorough(((1, 8), AxisType.Explicit), ((8, 1), AxisType.Explicit))]
)
def test_sample_with_every_option(shape, kind):
    mesh, static = make_mesh(*shape, kind), dict(num_logprobs=150, logprobs_mode="processed_logprobs", return_kept=True)

    @jax.jit
    def run(keys, logits, params, options):
        return jsampler.sample(keys, logits, params, vocab_size=970, **options, **static)

    for seed in range(6):
        batch = awkward_batch(seed, 1000, extras=("history", "sparse", "bits"))
        del batch.options["vocab_size"]
        assert_same(*(run(KEY, x, batch.params, batch.options) for x in (split(batch.logits, mesh), batch.logits)))


@pytest.mark.parametrize("kind", [AxisType.Explicit, *thorough(AxisType.Auto)])
def test_a_mesh_of_one_device(kind):
    x, params = np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32), SamplingParams(0.9, 50, 0.9)
    logits, run = split(x, make_mesh(1, 1, kind)), functools.partial(jsampler.sample, KEY, params=params)
    assert_same(run(logits), run(x))
    assert_same(jax.jit(run)(logits), run(x))


@pytest.mark.thorough
def test_draft_outside_jit():
    batch = awkward_batch(0, 1000, extras=("history", "dense", "bool"), window=4)
    run = functools.partial(jsampler.draft, batch.keys, params=batch.params, step=2, num_logprobs=3, **batch.options)
    result = run(logits := split(batch.logits, make_mesh(2, 4, AxisType.Auto)))
    assert_same(result, run(batch.logits))
    assert result.probs.sharding.is_equivalent_to(logits.sharding, 2)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["token", "block", "coupled"])
def test_rejection_sample(method):
    mesh = make_mesh(2, 4)
    for seed in range(4):
        batch = awkward_batch(
            seed, 600, slots=(3,), extras=("history", "bits"), window=5 if method == "block" else None
        )
        drafts, probs, counts = with_drafts(batch, seed)
        options = dict(num_drafts=counts, method=method, num_logprobs=1 if method == "token" else None, **batch.options)
        assert_same(
            jsampler.rejection_sample(
                KEY, split(batch.logits, mesh), drafts, split(probs, mesh), batch.params, **options
            ),
            jsampler.rejection_sample(KEY, batch.logits, drafts, probs, batch.params, **options),
        )


@pytest.mark.thorough
def test_the_other_functions():
    mesh, rng = make_mesh(2, 4), np.random.default_rng(0)
    p, q = rng.dirichlet(np.ones(200), (2, 8)).astype(np.float32)
    params, tokens = SamplingParams(0.7, 90, 0.9), p.argmax(1)
    for run in (
        lambda x: jsampler.random_sample(KEY, x),
        lambda x: jsampler.sample_recovered(KEY, x, tokens, q),
        lambda x: jsampler.topk_gumbel_sample(x, q * 20, 9),
        lambda x: jsampler.process_logits(x, params),
        jax.grad(lambda x: jsampler.token_logprobs(x, tokens, params, logprobs_mode="processed_logprobs").sum()),
    ):
        with jax.set_mesh(mesh):
            sharded = run(split(p, mesh))
        assert_same(sharded, run(p))


def test_inside_a_shard_map_with_a_sharded_history():
    mesh, batch = make_mesh(2, 4), mixed_batch(3, 8, 1000, extras=("history", "bits"))
    history, mask = batch.options["history"], batch.options["mask"]
    specs = jsampler.History(P("data", "model"), P("data"), None, None, 1000)

    def step(logits, params, history, mask, batch_axis_name=None, vocab_axis_name=None):
        result = jsampler.sample(
            KEY, logits, params, history=history, mask=mask, batch_axis_name=batch_axis_name,
            vocab_axis_name=vocab_axis_name,
        )  # fmt: skip
        return result, history.append(result.tokens, vocab_axis_name=vocab_axis_name)

    in_specs, arguments = (P("data", "model"), P("data"), specs, P("data")), (batch.logits, batch.params, history, mask)
    named = functools.partial(step, batch_axis_name="data", vocab_axis_name="model")
    placed = jax.device_put(arguments, jax.tree.map(lambda spec: NamedSharding(mesh, spec), in_specs))
    result, after = jax.jit(jax.shard_map(named, mesh=mesh, in_specs=in_specs, out_specs=(P("data"), specs)))(*placed)
    assert_same((result, after), step(*arguments))
    assert_same(placed[2].append(result.tokens), after)


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 3])
def test_a_history_and_masks_from_sharded_tokens(window):
    mesh, tokens = make_mesh(2, 4), np.arange(32, dtype=np.int32).reshape(8, 4) % 7

    def build(tokens):
        history = jsampler.History.from_tokens(tokens, tokens, 64, window=window)
        history = history.reset(tokens[:, 0] > 3, tokens).append(tokens[:, 1])
        return history, jsampler.allowed_ids_mask(tokens, 64), jsampler.bad_words_mask(tokens, [[3, 9]], 64)

    with jax.set_mesh(mesh):
        sharded = jax.jit(build)(jax.device_put(tokens, P("data")))
    assert_same(sharded, jax.jit(build)(tokens))


@pytest.mark.thorough
def test_naming_the_axes_of_a_global_array():
    mesh, logits = make_mesh(2, 4, AxisType.Auto), mixed_batch(0, 8, 64).logits
    run = jax.jit(functools.partial(jsampler.sample, KEY, batch_axis_name="data", vocab_axis_name="model"))
    assert_same(run(split(logits, mesh)), jsampler.sample(KEY, logits))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Explicit, *thorough(AxisType.Auto)])
def test_no_collective_is_as_large_as_a_row(kind):
    vocab, mesh = 65536, make_mesh(1, 8, kind)
    logits, history = (
        split(np.zeros((2, 3, vocab), np.float32), mesh),
        jsampler.History.from_tokens([[1], [2]], None, vocab),
    )

    def speculate(logits, params, history):
        drafted = jsampler.draft(KEY, logits[:, 0], params, history=history, num_logprobs=5, step=0)
        probs, tokens = (jnp.stack([x, x], 1) for x in (drafted.probs, drafted.tokens))
        return drafted.logprobs, jsampler.rejection_sample(KEY, logits, tokens, probs, params, history=history)

    sizes = compiled_collectives(jax.jit(speculate).lower(logits, SamplingParams(), history).compile())
    assert sizes and max(sizes) < vocab  # In bytes, for the whole batch: a quarter of one row.
    gathers = jax.jit(lambda x: x + 1, out_shardings=NamedSharding(mesh, P()))
    assert max(compiled_collectives(gathers.lower(logits).compile())) >= 4 * vocab


@pytest.mark.thorough
def test_top_k_with_top_p_takes_one_collective():
    logits = split(np.random.default_rng(0).normal(size=(2, 4096)).astype(np.float32), make_mesh(1, 8))
    with executed_collectives() as sizes:
        jax.block_until_ready(jsampler.sample(KEY, logits, SamplingParams(0.9, 50, 0.9)))
        jax.effects_barrier()
    assert len(sizes) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_needs_no_communication(kind):
    logits, params = split(np.zeros((8, 2, 300), np.float32), make_mesh(8, 1, kind)), SamplingParams(top_p=0.9)

    def run(key, x):
        drafted = jsampler.draft(key, x[:, 0], params, step=0)
        return jsampler.rejection_sample(key, x, drafted.tokens[:, None]), jsampler.random_sample(key, drafted.probs)

    assert compiled_collectives(jax.jit(run).lower(KEY, logits).compile()) == []


@pytest.mark.kernels
@pytest.mark.parametrize(("shape", "kernel"), [((8, 1), b"jsampler_sample"), ((2, 4), b"jsampler_shard_summary")])
def test_sharded_calls_lower_to_the_kernels(with_mosaic, shape, kernel):
    logits = split(np.zeros((8, 4000), np.float32), make_mesh(*shape))
    run = jax.jit(functools.partial(jsampler.sample, KEY, implementation="pallas"))
    text = run.trace(logits).lower(lowering_platforms=("cuda",)).as_text()
    assert kernel.decode() in text and ("all_gather" in text) == (shape[1] > 1)


@pytest.mark.thorough
@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(8, 1), (2, 4)])
def test_the_kernels_on_a_mesh(shape):
    batch = awkward_batch(1, 1000)
    run = functools.partial(jsampler.sample, KEY, params=batch.params, **batch.options)
    assert_same(run(split(batch.logits, make_mesh(*shape)), implementation="interpret"), run(batch.logits))


def test_meshes_and_axes_that_do_not_fit():
    mesh = make_mesh(2, 4, AxisType.Auto)
    logits = jax.device_put(np.zeros((8, 30), np.float32), NamedSharding(mesh, P("data")))
    for names, message in (
        (dict(vocab_axis_name="tensor"), "vocab_axis_name='tensor' is not an axis"),
        (dict(vocab_axis_name="model"), r"axis 1 of logits with shape \(8, 30\) does not split"),
        (dict(batch_axis_name="data", vocab_axis_name="data"), "share an axis"),
    ):
        with pytest.raises(ValueError, match=message):
            jsampler.sample(KEY, logits, **names)
    with pytest.raises(ValueError, match="batch_axis_name='data' is not an axis"):
        jsampler.sample(KEY, np.zeros((8, 30), np.float32), batch_axis_name="data")


@pytest.mark.thorough
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command, env["JAX_PLATFORMS"] = [sys.executable, "-m", "tests.api.distributed_worker", address], "cpu"
    root = pathlib.Path(__file__).parents[2]
    workers = [
        subprocess.Popen([*command, str(i)], env=env, cwd=root, stdout=subprocess.PIPE, text=True) for i in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    batch = mixed_batch(5, 8, 1000)
    assert outputs == [str(jsampler.sample(KEY, batch.logits, batch.params).tokens.tolist())] * 2


@pytest.mark.parametrize("kind", thorough(AxisType.Auto, AxisType.Explicit))
def test_slots_and_flat_rows(kind):
    mesh, (_, flat) = make_mesh(2, 4, kind), flat_round(2)
    del flat["vocab_size"]
    flat |= dict(
        draft_logits=flat.pop("draft_probs"),
        stop_ids=np.resize(flat["draft_tokens"][:, 1:2], (11, 1)),
        draft_temperature=1.0,
    )
    run = jax.jit(lambda arguments: jsampler.rejection_sample(**arguments, order="temperature_last"))
    by_vocab = jax.device_put(flat["target_logits"], NamedSharding(mesh, P(None, "model")))
    assert_same(run(flat | {"target_logits": by_vocab}), run(flat))


@pytest.mark.parametrize(
    ("kind", "order", "implementation"),
    thorough((AxisType.Auto, "joint", "xla"), (AxisType.Explicit, "transformers", "interpret")),
)
def test_a_tree_with_slots(kind, order, implementation):
    mesh, batch = make_mesh(2, 4, kind), awkward_batch(3, 200, slots=(6,), extras=("history", "sparse"), window=3)
    tables, parents = by_slot(batch, slots := np.arange(8)[::-1] + 2), np.array([-1, 0, 0, 1, 2, 3])

    @functools.partial(jax.jit, static_argnums=0)
    def run(name, logits, tokens):
        options = dict(vocab_size=170, order=order, slots=slots, implementation=name)
        return jsampler.verify_tree(target_logits=logits, draft_tokens=tokens, parents=parents, **tables, **options)

    tokens = np.zeros((8, 6), np.int32)
    for depth, node in enumerate([1, 3, 5]):
        tokens[:, node] = run("xla", batch.logits, tokens).tokens[:, depth]
    expected = run("xla", batch.logits, tokens)
    assert_same(run(implementation, split(batch.logits, mesh), tokens), expected)
    assert (expected.num_tokens == 4).sum() > 4


@pytest.mark.parametrize("kind", thorough(AxisType.Auto, AxisType.Explicit))
def test_a_sharded_history_takes_slots_and_outputs(kind):
    mesh, history = make_mesh(2, 4, kind), jsampler.History.from_tokens([[1]] * 4, None, 128)
    sharded = dataclasses.replace(history, counts=split(history.counts, mesh))
    results = [h.reset([1], [[2]], [[99]]).append([70, 3], slots=[3, 1]) for h in (sharded, history)]
    assert_same(*results)
    assert np.argwhere(results[1].counts).tolist() == [[1, 3], [1, 99], [3, 70]]
