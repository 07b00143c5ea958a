"""The samplers on PyTorch tensors, with the same tokens as in JAX. Seeds stand for keys, and tokens are int64."""

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError("jsampler.torch needs PyTorch: install jsampler with its 'torch' extra") from error

import typing as _typing

from jsampler import _stored
from jsampler.implementation import Choice, FallbackWarning
from jsampler.params import Status
from jsampler.results import (
    DraftResult,
    KeptIds,
    Logprobs,
    PaddedDrafts,
    RejectionResult,
    SampleResult,
    SparseProbs,
    TreeResult,
)
from jsampler.torch._runtime.routes import Route, force_dlpack, last_route
from jsampler.torch._runtime.warming import Precompiled, precompile, warm_up
from jsampler.torch.draft_layer import DraftLayer, draft_from_hidden, prepare_draft_layer, refresh_draft_layer
from jsampler.torch.history import History
from jsampler.torch.logprobs import kept_logprobs, token_logprobs, top_logprobs, top_logprobs_from_hidden
from jsampler.torch.masks import allowed_ids_mask, bad_words_mask, min_length_mask, pack_mask, unpack_mask
from jsampler.torch.output_layer import (
    OutputLayer,
    choose_screen,
    prepare_output_layer,
    refresh_output_layer,
    sample_from_hidden,
    screen_candidates,
)
from jsampler.torch.params import SamplingParams
from jsampler.torch.repetition import dry_bias, no_repeat_ngram_mask, redraw_logits, sample_with_redraw
from jsampler.torch.sampling import exponential_noise, process_logits, random_sample, sample, topk_gumbel_sample
from jsampler.torch.speculative import draft, rejection_sample, sample_recovered, unflatten_drafts, verify_tree

__all__ = [
    "Choice",
    "DraftLayer",
    "DraftResult",
    "FallbackWarning",
    "History",
    "KeptIds",
    "Logprobs",
    "OutputLayer",
    "PaddedDrafts",
    "Precompiled",
    "RejectionResult",
    "Route",
    "SampleResult",
    "SamplingParams",
    "SparseProbs",
    "Status",
    "TreeResult",
    "allowed_ids_mask",
    "bad_words_mask",
    "choose_screen",
    "draft",
    "draft_from_hidden",
    "dry_bias",
    "exponential_noise",
    "force_dlpack",
    "kept_logprobs",
    "last_route",
    "min_length_mask",
    "no_repeat_ngram_mask",
    "pack_mask",
    "precompile",
    "prepare_draft_layer",
    "prepare_output_layer",
    "process_logits",
    "random_sample",
    "redraw_logits",
    "refresh_draft_layer",
    "refresh_output_layer",
    "rejection_sample",
    "sample",
    "sample_from_hidden",
    "sample_recovered",
    "sample_with_redraw",
    "screen_candidates",
    "token_logprobs",
    "top_logprobs",
    "top_logprobs_from_hidden",
    "topk_gumbel_sample",
    "unflatten_drafts",
    "unpack_mask",
    "verify_tree",
    "warm_up",
]

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name for an attribute.

    def __getattr__(name: str) -> _typing.NoReturn:
        if name in ("Generate", "LogitsProcessor"):
            raise _stored.removed(name)  # `from jsampler.torch import ...` would drop an AttributeError's message.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
