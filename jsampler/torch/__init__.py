"""The samplers on PyTorch tensors, with the same tokens as in JAX. Seeds stand for keys, and tokens are int64."""

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError("jsampler.torch needs PyTorch: install jsampler with its 'torch' extra") from error

import typing as _typing

from jsampler.params import Status
from jsampler.results import KeptIds
from jsampler.torch.dispatch import Route, force_dlpack, last_route, warm_up
from jsampler.torch.functions import (
    draft,
    process_logits,
    random_sample,
    rejection_sample,
    sample,
    sample_recovered,
    topk_gumbel_sample,
    verify_tree,
)
from jsampler.torch.helpers import (
    allowed_ids_mask,
    bad_words_mask,
    exponential_noise,
    min_length_mask,
    pack_mask,
    unflatten_drafts,
    unpack_mask,
)
from jsampler.torch.history import History
from jsampler.torch.logprobs import kept_logprobs, token_logprobs
from jsampler.torch.output_layer import (
    OutputLayer,
    choose_screen,
    prepare_output_layer,
    refresh_output_layer,
    sample_from_hidden,
    screen_candidates,
)
from jsampler.torch.params import SamplingParams
from jsampler.torch.redraw import redraw_logits, sample_with_redraw
from jsampler.torch.repeats import dry_bias, no_repeat_ngram_mask
from jsampler.torch.warming import Precompiled, precompile

__all__ = [
    "History",
    "KeptIds",
    "OutputLayer",
    "Precompiled",
    "Route",
    "SamplingParams",
    "Status",
    "allowed_ids_mask",
    "bad_words_mask",
    "choose_screen",
    "draft",
    "dry_bias",
    "exponential_noise",
    "force_dlpack",
    "kept_logprobs",
    "last_route",
    "min_length_mask",
    "no_repeat_ngram_mask",
    "pack_mask",
    "precompile",
    "prepare_output_layer",
    "process_logits",
    "random_sample",
    "redraw_logits",
    "refresh_output_layer",
    "rejection_sample",
    "sample",
    "sample_from_hidden",
    "sample_recovered",
    "sample_with_redraw",
    "screen_candidates",
    "token_logprobs",
    "topk_gumbel_sample",
    "unflatten_drafts",
    "unpack_mask",
    "verify_tree",
    "warm_up",
]

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name for an attribute.

    def __getattr__(name: str) -> _typing.NoReturn:
        if name in ("Generate", "LogitsProcessor"):
            # `from jsampler.torch import ...` would drop the message of an AttributeError.
            raise ImportError(
                f"jsampler.torch.{name} was removed in 0.2.0. Call jsampler.engines.transformers.enable(model) once, "
                "and then model.generate(..., do_sample=True, seed=...) with transformers' own sampling options."
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
