"""The functions around the samplers, on tensors. Only `exponential_noise` goes through JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jsampler
from jsampler._core import limits
from jsampler._core.types import Flags, Integers
from jsampler._ops import flat_drafts, masks
from jsampler.results import PaddedDrafts
from jsampler.torch import dlpack, seeds
from jsampler.torch.by_request import Device, InTorch
from jsampler.torch.params import number, seed_of
from jsampler.torch.types import Ids, IntegerPerRow, Mask, Seed
from jsampler.torch.wrappers import Tensors, Unwrapped, in_transform


def pack_mask(mask: Annotated[Tensor | Flags, "*B V"], *, device: Device = None) -> Annotated[Tensor, "*B W"]:
    """Packs flags into bits: token i is bit `i % 32` of word `i // 32`.

    >>> pack_mask([True, False, True]).tolist()
    [5]

    Args:
      mask: bool `[..., V]`.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 `[..., ceil(V / 32)]`.
    """
    return masks.pack_mask(InTorch(device, mask), mask)


def unpack_mask(
    mask: Annotated[Tensor | Integers, "*B W"], vocab_size: int, *, device: Device = None
) -> Annotated[Tensor, "*B V"]:
    """Unpacks bits, such as `.kept`, into flags.

    >>> unpack_mask(pack_mask([True, False, True]), 2).tolist()
    [True, False]

    Args:
      mask: int32 `[..., ceil(V / 32)]`. Any further words are ignored.
      vocab_size: V.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Bool `[..., V]`.
    """
    return masks.unpack_mask(InTorch(device, mask), mask, vocab_size)


def allowed_ids_mask(
    ids: Annotated[Ids, "*B n"], vocab_size: int, *, mask: Mask | None = None, device: Device = None
) -> Annotated[Tensor, "*B W"]:
    """Allows only `ids`. A row with no ids is left free.

    >>> unpack_mask(allowed_ids_mask([[0, 2], []], 3), 3).tolist()
    [[True, False, True], [True, True, True]]

    Args:
      ids: `[n]`, `[B, n]` padded with -1, or a list for each row.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    return masks.allowed_ids_mask(InTorch(device, ids, mask), ids, vocab_size, mask)


def bad_words_mask(
    tokens: Annotated[Ids, "*B n"],
    bad_words: Annotated[Ids, "words length, or *B words length"],
    vocab_size: int,
    *,
    mask: Mask | None = None,
    draft_tokens: Annotated[Ids, "*B S"] | None = None,
    device: Device = None,
) -> Annotated[Tensor, "*B W, or *B S+1 W"]:
    """Bans each token that would complete a bad word.

    >>> unpack_mask(bad_words_mask([0, 1], [[1, 2], [2, 0]], 3), 3).tolist()
    [True, True, False]

    Args:
      tokens: `[B, n]`, the text so far, or its end. Padding with -1 may be anywhere.
      bad_words: `[W, L]` or `[B, W, L]` ids padded with -1, or such nested lists. A word with an id past the
        vocabulary bans nothing.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      draft_tokens: `[B, S]`. The result is then `[B, S + 1, ...]`, and position j sees the drafts before it.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    front = InTorch(device, tokens, bad_words, mask, draft_tokens)
    return masks.bad_words_mask(front, tokens, bad_words, vocab_size, mask, draft_tokens)


def min_length_mask(
    length: IntegerPerRow,
    min_length: IntegerPerRow,
    stop_ids: Annotated[Ids, "*B n"],
    vocab_size: int,
    *,
    mask: Mask | None = None,
    device: Device = None,
) -> Annotated[Tensor, "*B W"]:
    """Bans the stop tokens in rows that are too short, unless `mask` allows nothing else.

    >>> unpack_mask(min_length_mask([1, 5], 5, [0], 2), 2).tolist()
    [[False, True], [True, True]]

    Args:
      length: of each row's output so far. For drafts, `[B, S + 1]`; the other arguments may stay per request.
      min_length: the length from which a row may stop.
      stop_ids: `[n]`, or `[B, n]` padded with -1.
      vocab_size: V.
      mask: a mask to narrow: one for all, `[B, ...]` for each request, or `[B, S + 1, ...]` for each draft position.
      device: where the result goes, if no argument is a tensor.

    Returns:
      Int32 bits `[B, ceil(V / 32)]`, for `mask=`.
    """
    front = InTorch(device, length, min_length, stop_ids, mask)
    return masks.min_length_mask(front, length, min_length, stop_ids, vocab_size, mask)


def unflatten_drafts(
    target_logits: Annotated[Tensor, "N+B V"],
    draft_tokens: Annotated[Ids, "N"],
    cu_num_drafts: Annotated[Ids, "B"],
    max_drafts: int,
    *,
    draft_probs: Annotated[Tensor, "N V"] | None = None,
    bonus_logits: Annotated[Tensor, "B V"] | None = None,
    device: Device = None,
) -> PaddedDrafts[Tensor]:
    """Converts an engine's flat layout into the arguments of `rejection_sample`. It copies the rows.

    >>> unflatten_drafts(torch.zeros(5, 10), [7, 8, 9], [1, 3], 2).draft_tokens.tolist()
    [[7, -1], [8, 9]]

    Args:
      target_logits: `[N + B, V]`, each request's draft rows and then its bonus row; `[N, V]` with `bonus_logits`.
      draft_tokens: `[N]`, all the requests' drafts.
      cu_num_drafts: `[B]`, the running total of the draft counts, with no leading 0.
      max_drafts: S, at least the largest count.
      draft_probs: `[N, V]`.
      bonus_logits: `[B, V]`.
      device: where the result goes, if no argument is a tensor.

    Returns:
      The logits, tokens and probabilities, padded to S drafts, and each request's count.
    """
    front = InTorch(device, target_logits, draft_tokens, cu_num_drafts, draft_probs, bonus_logits)
    padded = flat_drafts.unflatten_drafts(
        front, target_logits, draft_tokens, cu_num_drafts, max_drafts, draft_probs, bonus_logits
    )
    return PaddedDrafts(*padded)


def exponential_noise(
    seed: Seed,
    shape: Sequence[int],
    *,
    position: IntegerPerRow | None = None,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> Annotated[Tensor, "*B V"]:
    """The i.i.d. Exp(1) values q with which `sample` draws `argmax(z - log(q))` from logits of `shape`.

    It runs in JAX, since PyTorch's logarithm rounds differently, so a CUDA graph cannot capture it.

    >>> bool((exponential_noise(7, (2, 100), position=0) > 0).all())
    True

    Args:
      seed: an integer, an int64 tensor with one for each row, or None or a `torch.Generator` for fresh noise.
      shape: `[..., V]`.
      position: a scalar or `[B]`. An integer or a tensor as `seed` needs it.
      dtype: float32 or float64.
      device: where the result goes, if no argument is a tensor.

    Returns:
      The noise, which is never 0 and never infinite. A row whose position is a tensor's and out of range is NaN.
    """
    front = InTorch(device, seed, position)
    seed, position = seeds.resolve(seed, position, torch.empty(0, device=front.device))
    noise_type = limits.noise_type("dtype", dtype)
    given = {"seed": seed_of(seed), "position": number("position", position)}
    tensors = {name: front.array(name, x) for name, x in given.items() if isinstance(x, Tensor)}

    def run(*plain: Tensor) -> Tensors:
        with dlpack.on(front.device):
            arrays = given | {name: dlpack.to_jax(dlpack.lendable(x)) for name, x in zip(tensors, plain, strict=True)}
            key = jax.lax.bitcast_convert_type(jnp.asarray(arrays["seed"], jnp.int64), jnp.uint32)[..., ::-1]
            noise = jsampler.exponential_noise(key, shape, position=arrays["position"], dtype=noise_type)
            with dlpack.borrowed([noise], front.device) as (borrowed,):
                return (borrowed.clone(),)

    (noise,) = Unwrapped.apply(run, None, *tensors.values()) if in_transform() else run(*tensors.values())
    return noise
