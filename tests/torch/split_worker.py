"""One rank of `test_split.py`: python -m tests.torch.split_worker DEVICE RANK SIZE FILE.

Each rank has the whole logits too, and checks that a call on its share gives what one on the whole does.
"""

import datetime
import functools
import os
import sys

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import jsampler.torch as jt
from tests.cases import assert_same, mixed_batch

DEVICE, RANK, SIZE = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
VOCAB, WIDTH, ROWS = 997, 1002, 8
put = functools.partial(torch.tensor, device=DEVICE)


def check(actual, expected):
    assert_same(
        *jax.tree.map(
            lambda x: x.detach().float().cpu().numpy() if x.is_floating_point() else x.cpu().numpy(), (actual, expected)
        )
    )


def share(x):
    return x.chunk(SIZE, -1)[RANK].clone()


def placed(x, mesh, *placements):
    local = x
    for dim, placement in enumerate(placements):
        if placement.is_shard():
            parts = local.chunk(mesh.size(dim), placement.dim) + (local.narrow(placement.dim, 0, 0),) * SIZE
            local = parts[mesh.get_local_rank(dim)]
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=x.shape, stride=x.stride())


def case(seed, **options):
    batch = mixed_batch(seed, ROWS, WIDTH, vocab_size=VOCAB, **options)
    params = jt.SamplingParams(**{name: put(np.asarray(x)) for name, x in batch.params.given().items()})
    return batch, put(batch.logits), params


def samples(group):
    for seed in range(3):
        batch, logits, params = case(seed, extras=("sparse", "bits"))
        options = dict(
            params=params, position=put(batch.positions), vocab_size=VOCAB, mask=put(batch.options["mask"]),
            bias=tuple(map(put, batch.options["bias"])), num_logprobs=3, logprobs_mode="processed_logprobs",
            return_kept=True, return_entropy=True,
        )  # fmt: skip
        seeds = put(batch.seeds)
        check(jt.sample(seeds, share(logits), group=group, **options), jt.sample(seeds, logits, **options))

    torch.manual_seed(RANK)
    fresh = [jt.sample(None, torch.zeros(ROWS, 50, device=DEVICE), group=group).tokens.tolist() for _ in range(2)]
    everyone = [None] * SIZE
    dist.all_gather_object(everyone, fresh)
    assert everyone == [fresh] * SIZE and fresh[0] != fresh[1]


def scores_and_gradient(logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    values, entropy = jt.token_logprobs(logits, *arguments, return_entropy=True, **options)
    weights = torch.arange(1, values.numel() + 1, device=DEVICE).view(values.shape)
    # Not `backward`: to fill the `.grad` of an unevenly split leaf, PyTorch gathers it, which gloo cannot do on a GPU.
    return values, entropy, *torch.autograd.grad((values * weights).sum() + entropy.sum(), logits)


def rollout(seed):
    """Some of its kept sets overflow, one row is padding, and one has a NaN."""
    _, logits, params = case(seed, faults=False)
    drawn = jt.sample(1, logits, params, position=0, max_kept=8, vocab_size=VOCAB)
    assert drawn.kept.count.min() <= 8 < drawn.kept.count.max()
    drawn.tokens[2], logits[5, 600] = -1, torch.nan
    return logits, drawn.tokens, params, drawn.kept


def scores(group):
    logits, tokens, params, kept = rollout(0)
    score = functools.partial(scores_and_gradient, tokens=tokens, params=params, kept=kept, vocab_size=VOCAB)
    *expected, gradient = score(logits)
    check(score(share(logits), group=group), (*expected, share(gradient)))
    assert expected[0].isnan().tolist() == [i == 5 for i in range(ROWS)]
    top = functools.partial(jt.top_logprobs, tokens=tokens, num_logprobs=2, vocab_size=VOCAB)
    check(top(share(logits), group=group), top(logits))
    if SIZE == 2:
        check(torch.compile(lambda x: top(x + 0, group=group), backend="eager")(share(logits)), top(logits))


def dtensors():
    """The vocabulary does not divide among the ranks, and nor, among three, do the rows."""
    logits, tokens, params, kept = rollout(0)
    logits, mesh = logits[:, :VOCAB].contiguous(), DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    layouts = [(mesh, Shard(1))] + [(mesh, Shard(0))] * (DEVICE == "cpu")  # gloo cannot gather a DTensor on a GPU.
    if SIZE == 4:
        layouts = [(DeviceMesh(DEVICE, [[0, 1], [2, 3]]), Shard(0), Shard(1))]
    draw = functools.partial(jt.sample, 5, params=params, position=2, return_kept=True)
    score = functools.partial(scores_and_gradient, params=params, kept=kept)
    for mesh, *placements in layouts:
        split = placed(logits, mesh, *placements)
        check(draw(split), draw(logits))
        *actual, gradient = score(
            split, placed(tokens, mesh, *[p if p.is_shard(0) else Replicate() for p in placements])
        )
        *expected, whole = score(logits, tokens)
        check((*actual, gradient.to_local()), (*expected, placed(whole, mesh, *placements).to_local()))
    with pytest.raises(TypeError, match="redistribute it"):
        draw(DTensor.from_local(logits, mesh, [Partial()] * mesh.ndim))


def disagreements(group):
    """Every rank raises, and the group still works afterwards."""
    is_odd, zeros = RANK == SIZE - 1, functools.partial(torch.zeros, device=DEVICE)
    draw = functools.partial(jt.sample, position=0, group=group)
    with pytest.raises(ValueError, match=r"same call, but logits is torch.float32 \(2, [56]\) here"):
        draw(0, zeros(2, 5 + is_odd))
    with pytest.raises(ValueError, match="same call, but top_p is"):
        draw(0, zeros(2, 5), jt.SamplingParams(top_p=put([0.5, 0.5 + is_odd / 4])))
    with pytest.raises(ValueError, match="same call, but seed is"):
        draw(int(is_odd), zeros(2, 5))
    with pytest.raises(ValueError, match="tokens must have shape"):
        jt.token_logprobs(zeros(2, 5), zeros(2 + is_odd, dtype=torch.int64), group=group)
    with pytest.raises(NotImplementedError, match="temperature requires a gradient"):
        learned = jt.SamplingParams(put(0.5, requires_grad=True))
        jt.token_logprobs(zeros(2, 5), [0, 0], learned, logprobs_mode="scaled_logprobs", group=group)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(sys.argv[4], SIZE)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE, timeout=datetime.timedelta(seconds=120))
    if SIZE < 4:
        disagreements(dist.group.WORLD)
        samples(dist.group.WORLD)
        scores(dist.group.WORLD)
    dtensors()
    dist.destroy_process_group()
