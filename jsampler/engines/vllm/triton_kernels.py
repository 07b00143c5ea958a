"""The Triton kernels that turn vLLM's state into a sampler's operands, and its kept sets into vLLM's lists.

Each has one variant, which vLLM's own warm-up builds, so none is compiled while serving.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202

import inspect
from collections.abc import Callable
from typing import Any

from vllm.triton_utils import tl, triton


def _kernel(function: Callable[..., None]) -> Any:
    """Triton would build another variant for an integer that is 1, and for each alignment of a pointer."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


@_kernel
def begin_draw(idx_mapping, logits_indices, positions, seq_lens, prefill_len, slots, position, sampled, rejected):
    request = tl.program_id(0)
    slot = tl.load(idx_mapping + request)
    tl.store(slots + request, slot)
    tl.store(position + request, tl.load(positions + tl.load(logits_indices + request)))
    ends_prefill = tl.load(seq_lens + request) >= tl.load(prefill_len + slot)
    tl.store(sampled + request, ends_prefill.to(tl.int32))
    tl.store(rejected + request, 0)


@_kernel
def begin_verification(
    idx_mapping, cu_num_logits, logits_indices, input_ids, positions, prefill_len, slots, position, drafts,
    num_drafts, target_rows, draft_rows, padded_rows, most_drafts, cached_drafts, BLOCK: tl.constexpr,
):  # fmt: skip
    request, step = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(idx_mapping + request)
    first_row = tl.load(cu_num_logits + request)
    num_rows = tl.load(cu_num_logits + request + 1) - first_row
    first_position = tl.load(positions + tl.load(logits_indices + first_row))
    tl.store(slots + request, slot)
    tl.store(position + request, first_position)

    padded = request * (most_drafts + 1) + step
    tl.store(target_rows + padded, first_row + tl.minimum(step, num_rows - 1), step <= most_drafts)
    tl.store(padded_rows + first_row + step, padded, step < num_rows)

    # The drafts end at a -1. In the step that ends a prefill, they are placeholders that no drafter drew.
    has_draft = (step + 1 < num_rows) & (first_position >= tl.load(prefill_len + slot))
    index = tl.load(logits_indices + first_row + step + 1, has_draft, 0)
    draft = tl.load(input_ids + index, has_draft, -1)
    tl.store(drafts + request * most_drafts + step, draft, step < most_drafts)
    tl.store(draft_rows + request * most_drafts + step, slot * cached_drafts + step, step < most_drafts)
    tl.store(num_drafts + request, tl.min(tl.where(draft < 0, step, most_drafts)))


@_kernel
def keep_draft(
    slots, step, ids, probs, kept_ids, kept_probs, most_drafts, states, stride, depth, examples, most_examples,
    LISTED: tl.constexpr,
):  # fmt: skip
    """Stores a row's Q by its slot and its step until it is verified. The first rows also leave their states."""
    row, entry = tl.program_id(0).to(tl.int64), tl.arange(0, LISTED)
    slot = tl.load(slots + row).to(tl.int64)
    place = (slot * most_drafts + tl.load(step)) * LISTED + entry
    tl.store(kept_ids + place, tl.load(ids + row * LISTED + entry), slot >= 0)
    tl.store(kept_probs + place, tl.load(probs + row * LISTED + entry), slot >= 0)
    first = 0
    while (first < depth) & (row < most_examples):
        column = first + tl.arange(0, 4096)
        tl.store(
            examples + row * depth + column, tl.load(states + row * stride + column, column < depth), column < depth
        )
        first += 4096


@triton.jit
def _allow(words, tokens, live, width):
    live = live & (tokens >= 0) & (tokens < width)
    tl.atomic_or(words + (tokens >> 5), 1 << (tokens & 31), live, sem="relaxed")


@triton.jit
def _ban(words, tokens, live, width):
    """Returns which of the tokens were allowed until now."""
    live = live & (tokens >= 0) & (tokens < width)
    bits = 1 << (tokens & 31)
    return live & (tl.atomic_and(words + (tokens >> 5), ~bits, live, sem="relaxed") & bits != 0)


@triton.jit
def _any_token_is_left(words, logits, width, BLOCK: tl.constexpr):
    found, first = 0, 0
    while (first < width) & (found == 0):
        tokens = first + tl.arange(0, BLOCK)
        allowed = (tl.load(words + (tokens >> 5), tokens < width, 0, volatile=True) >> (tokens & 31)) & 1
        values = tl.load(logits + tokens, tokens < width, 0).to(tl.float32)
        found = tl.max(tl.where(values > float("-inf"), allowed, 0))
        first += BLOCK
    return found != 0


@triton.jit
def _ban_bad_words(words, width, offsets, word_tokens, num_words, text_end, num_output, drafts, step):
    """The text is `num_output` tokens before `text_end`, and then the first `step` drafts."""
    first = 0
    while first < num_words:
        word = first + tl.arange(0, 128)
        live = word < num_words
        last = tl.load(offsets + word + 1, live, 1) - 1
        prefix = last - tl.load(offsets + word, live, 0)
        matches = live & (prefix >= 0) & (prefix <= num_output + step)
        back = 1
        while tl.max(tl.where(matches, prefix, 0)) >= back:
            drafted = tl.load(drafts + step - back, back <= step, 0)
            written = tl.load(text_end + step - back, back > step, 0)
            compares = matches & (back <= prefix)
            expected = tl.load(word_tokens + last - back, compares, 0)
            matches = matches & (~compares | (expected == drafted + written))
            back += 1
        _ban(words, tl.load(word_tokens + last, matches, 0), matches, width)
        first += 128


@triton.jit
def _mark_output(seen, width, text, start, end):
    while start < end:
        index = start + tl.arange(0, 128)
        _allow(seen, tl.load(text + index, index < end, 0), index < end, width)
        start += 128


@_kernel
def constrain(
    masks, width, slots, position, drafts, logits, logits_stride, target_rows, settings, marked, text, text_stride,
    total_len, seen, seen_stride, bias_ids, allowed_ids, stop_ids, word_offsets, offsets_stride, word_tokens,
    words_stride, MOST_BIASES: tl.constexpr, MOST_ALLOWED: tl.constexpr, MOST_STOPS: tl.constexpr,
):  # fmt: skip
    """Writes the mask of one row of logits. `settings` has the `Constraints` of each slot."""
    request, step, steps = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots + request).to(tl.int64)
    settings += slot * 9
    arrival, prompt_len, penalised = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    num_biases, num_allowed, num_words = tl.load(settings + 3), tl.load(settings + 4), tl.load(settings + 5)
    num_stops, min_len, has_grammar = tl.load(settings + 6), tl.load(settings + 7), tl.load(settings + 8)
    text += slot * text_stride
    length = tl.load(total_len + slot)

    if step == 0:
        # vLLM leaves the ids of a slot's earlier requests behind its own, and a sparse bias is padded with -1.
        entry = tl.arange(0, MOST_BIASES)
        tl.store(bias_ids + slot * MOST_BIASES + entry, -1, entry >= num_biases)
        # `History.seen` covers the output too. vLLM penalises the union of the two, so the new bits change nothing.
        if penalised:
            is_known = tl.load(marked + 2 * slot) == arrival
            start = tl.where(is_known, tl.load(marked + 2 * slot + 1), prompt_len)
            _mark_output(seen + slot * seen_stride, width, text, start, length)
            tl.debug_barrier()
            tl.store(marked + 2 * slot, arrival)
            tl.store(marked + 2 * slot + 1, length)

    num_mask_words = (width + 31) // 32
    words = masks + (request * steps + step).to(tl.int64) * num_mask_words
    first = 0
    while first < num_mask_words:
        word = first + tl.arange(0, 2048)
        tl.store(words + word, tl.where(num_allowed > 0, 0, -1), word < num_mask_words)
        first += 2048
    tl.debug_barrier()

    if num_allowed > 0:
        place = tl.arange(0, MOST_ALLOWED)
        is_listed = place < num_allowed
        _allow(words, tl.load(allowed_ids + slot * MOST_ALLOWED + place, is_listed, 0), is_listed, width)
    tl.debug_barrier()

    if (num_stops > 0) & (tl.load(position + request) + step + 1 < min_len):
        is_stop = tl.arange(0, MOST_STOPS) < num_stops
        stops = tl.load(stop_ids + slot * MOST_STOPS + tl.arange(0, MOST_STOPS), is_stop, 0)
        were_allowed = _ban(words, stops, is_stop, width)
        if has_grammar:  # A grammar that leaves nothing but stop tokens wins over `min_tokens`.
            tl.debug_barrier()
            row = tl.load(target_rows + request * steps + step, steps > 1, request).to(tl.int64)
            is_stuck = ~_any_token_is_left(words, logits + row * logits_stride, width, 4096)
            _allow(words, stops, were_allowed & is_stuck, width)
    tl.debug_barrier()

    _ban_bad_words(
        words, width, word_offsets + slot * offsets_stride, word_tokens + slot * words_stride, num_words,
        text + length, length - prompt_len, drafts + request * (steps - 1), step,
    )  # fmt: skip


@_kernel
def list_logprobs(
    top_ids, top_values, top_stride, count, logits, logits_stride, width, slots, named_ids, num_named, ids, values,
    columns, MOST_NAMED: tl.constexpr,
):  # fmt: skip
    """Lists a row's token, and then its request's named ids, or else the first `count` of its top tokens."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, 2 * MOST_NAMED)
    top_ids, top_values, logits = (
        top_ids + row * top_stride,
        top_values + row * top_stride,
        logits + row * logits_stride,
    )
    slot = tl.load(slots + row).to(tl.int64)
    named = tl.load(num_named + slot)
    is_top = column <= tl.where(named > 0, 0, count)
    token = tl.load(top_ids + column, is_top, 0)
    value = tl.load(top_values + column, is_top, float("-inf"))

    is_named = (column > 0) & (column <= named)
    named_token = tl.load(named_ids + slot * MOST_NAMED + column - 1, is_named, 0)
    best = tl.maximum(tl.load(top_ids + 1), 0)  # A row that emitted no token has -1.
    shift = tl.load(logits + best).to(tl.float32) - tl.load(top_values + 1)
    logit = tl.load(logits + named_token, is_named & (named_token < width), float("-inf")).to(tl.float32)
    tl.store(ids + row * columns + column, tl.where(is_named, named_token, token), column < columns)
    tl.store(values + row * columns + column, tl.where(is_named, logit - shift, value), column < columns)


@triton.jit
def _count_bits(word):
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@_kernel
def list_kept(kept, num_words, num_sampled, ids, most, counts, BLOCK: tl.constexpr):
    """Lists the first `most` set bits of a row in rising order. A row that emitted no token has none."""
    request, step = tl.program_id(0), tl.program_id(1)
    row = (request * tl.num_programs(1) + step).to(tl.int64)
    index = tl.arange(0, BLOCK)
    live = (index < num_words) & (step < tl.load(num_sampled + request))
    word = tl.load(kept + row * num_words + index, live, 0).to(tl.uint32, bitcast=True)
    sizes = _count_bits(word)
    tl.store(counts + row, tl.sum(sizes))
    place = tl.cumsum(sizes, 0) - sizes
    remaining = tl.max(sizes)
    while remaining > 0:
        higher = word & (word - 1)
        token = index * 32 + _count_bits((word ^ higher) - 1)
        tl.store(ids + row * most + place, token, (word != 0) & (place < most))
        word = higher
        place += 1
        remaining -= 1
