"""Exact, fused token sampling for JAX. `jsampler.torch` has the same functions for PyTorch."""

from jsampler.draft_layer import DraftLayer, draft_from_hidden, prepare_draft_layer, refresh_draft_layer
from jsampler.history import History
from jsampler.implementation import Choice, FallbackWarning
from jsampler.logprobs import kept_logprobs, token_logprobs, top_logprobs, top_logprobs_from_hidden
from jsampler.masks import allowed_ids_mask, bad_words_mask, min_length_mask, pack_mask, unpack_mask
from jsampler.noise import exponential_noise, seed_keys
from jsampler.output_layer import (
    OutputLayer,
    choose_screen,
    prepare_output_layer,
    refresh_output_layer,
    sample_from_hidden,
    screen_candidates,
)
from jsampler.params import SamplingParams, Status
from jsampler.repetition import dry_bias, no_repeat_ngram_mask, redraw_logits, sample_with_redraw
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
from jsampler.sampling import process_logits, random_sample, sample, topk_gumbel_sample
from jsampler.sampling.backend import choose_implementation
from jsampler.speculative import draft, rejection_sample, sample_recovered, unflatten_drafts, verify_tree

__version__ = "0.2.0"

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
    "RejectionResult",
    "SampleResult",
    "SamplingParams",
    "SparseProbs",
    "Status",
    "TreeResult",
    "allowed_ids_mask",
    "bad_words_mask",
    "choose_implementation",
    "choose_screen",
    "draft",
    "draft_from_hidden",
    "dry_bias",
    "exponential_noise",
    "kept_logprobs",
    "min_length_mask",
    "no_repeat_ngram_mask",
    "pack_mask",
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
    "seed_keys",
    "token_logprobs",
    "top_logprobs",
    "top_logprobs_from_hidden",
    "topk_gumbel_sample",
    "unflatten_drafts",
    "unpack_mask",
    "verify_tree",
]
