"""A card changes the plan, and never a bit of a result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import implementation
from jsampler._backends.devices import Device, device_of
from jsampler._call.checking import check
from jsampler._call.description import Spec
from jsampler.sampling.op import SAMPLE
from pallas_kernels.block import clusters
from pallas_kernels.block.card import CARDS, Card, card_to_plan_for, named_card
from pallas_kernels.block.layout import max_vocab
from pallas_kernels.spec.operands import Operands
from tests.cases import assert_same, mixed_batch, thorough, with_drafts
from tests.kernels.every_kernel import CALLS, planned

pytestmark = pytest.mark.kernels

SMALL = CARDS["small"]
# With so little memory, a row that is quick to interpret spills every array that can be.
CRAMPED = dataclasses.replace(SMALL, shared_bytes=16 * 1024)


def assert_same_bits_on_cards(run, *cards):
    with named_card(None):
        usual = run()
    for card in cards:
        with named_card(card):
            jax.tree.map(np.testing.assert_array_equal, run(), usual)
    return usual


@pytest.mark.parametrize("mode", ["raw_logprobs", *thorough("processed_logprobs", None)])
def test_a_row_in_two_launches_and_with_spilled_arrays(kernels, mode):
    batch = mixed_batch(5, 5, 34_001, extras=("history", "sparse", "bits") if mode else ())
    options = dict(batch.options, num_logprobs=2, logprobs_mode=mode) if mode else {}
    sample = functools.partial(jsampler.sample, batch.keys, batch.logits, batch.params, **options)
    assert_same_bits_on_cards(functools.partial(sample, implementation=kernels), SMALL, CRAMPED)


@pytest.mark.parametrize("method", ["token", *thorough("block", "coupled")])
def test_verification_without_clusters(kernels, method):
    batch = mixed_batch(8, 3, 34_001, slots=(2,), extras=("history",))
    drafts, probs, counts = with_drafts(batch, 8)
    options = dict(batch.options, num_drafts=counts, method=method, implementation=kernels)
    verify = functools.partial(jsampler.rejection_sample, batch.keys, batch.logits, drafts, probs, batch.params)
    assert_same_bits_on_cards(functools.partial(verify, **options), CRAMPED)


@pytest.mark.parametrize("rows", [3, 80])
def test_262_144_tokens_with_penalties_and_logprobs_on_the_smallest_card(gpu, rows):
    batch = mixed_batch(6, rows, 2**18, extras=("history", "bits"))
    sample = functools.partial(jsampler.sample, batch.keys, batch.logits, batch.params, num_logprobs=5, **batch.options)
    result = assert_same_bits_on_cards(functools.partial(sample, implementation=gpu), SMALL)
    assert_same(result, sample(implementation="xla"))


def test_the_smallest_card_splits_few_rows_over_two_launches():
    assert [kernel.name for kernel in planned("one row", SMALL)] == ["sample_scan", "sample"]
    assert [kernel.name for kernel in planned("256 rows", SMALL)] == ["sample"]


def test_a_row_past_the_limit_of_a_card_runs_in_xla_with_the_reason():
    device = Device("an Ampere card", True, SMALL)
    logits = Spec((1, max_vocab(SMALL) + 1), np.dtype("f4"))
    call = check(SAMPLE, Operands(logits=logits))
    with named_card(None), pytest.warns(jsampler.FallbackWarning, match="at most 507904 tokens in a row"):
        assert implementation.resolve(None, call, device).name == "xla"


def test_a_card_older_than_ampere_is_named():
    device = Device.nvidia("a T4", Card((7, 5), 40, 64 * 1024), lambda: None)
    assert device.card is None and device.obstacle.endswith("8.0 or newer, and a T4 has 7.5")


@pytest.mark.thorough
@pytest.mark.parametrize(("allowed", "planned_for"), [(18, 16), (14, 8), (7, 1)])
def test_no_cluster_is_larger_than_the_driver_allows(allowed, planned_for, monkeypatch):
    monkeypatch.setattr(clusters, "largest", lambda *_: allowed)
    card = Card.of_device(0, (9, 0), 60, CARDS["h100"].shared_bytes)
    assert max(kernel.cluster for name in CALLS for kernel in planned(name, card)) == planned_for


def test_the_driver_allows_this_gpu_its_clusters(gpu):
    described = device_of(jnp.zeros(4))
    if described.name.startswith(("NVIDIA H100 80GB", "NVIDIA H200")) and "MIG" not in described.name:
        assert described.card.cluster_limit >= 16
    assert (described.card.cluster_limit > 1) == (described.card.capability >= (9, 0))


def test_a_card_cannot_stand_in_for_a_newer_one():
    with named_card(CARDS["b200"]), pytest.raises(ValueError, match="cannot run the kernels of the named"):
        card_to_plan_for(CARDS["h100"])
