"""`History` against a list of tokens, through any sequence of appends and resets."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jsampler import History, unpack_mask

ROWS, VOCAB = 3, 40


def check(history, texts, window):
    for row, text in enumerate(texts):
        text = [(token, output) for token, output in text if 0 <= token < VOCAB][-(window or 10**9) :]
        assert history.counts[row].tolist() == [text.count((token, True)) for token in range(VOCAB)]
        if window:
            assert history.recent[row].tolist() == [-1] * (window - len(text)) + [token for token, _ in text]
            assert history.num_output[row] == sum(output for _, output in text)
        else:
            assert set(np.flatnonzero(unpack_mask(history.seen[row], VOCAB))) == {token for token, _ in text}


@pytest.mark.parametrize("window", [None, 1, 6])
@given(seed=st.integers(0, 2**32), steps=st.lists(st.sampled_from(["one", 4, 40, "mask", "indices"]), max_size=8))
def test_history(window, seed, steps):
    rng = np.random.default_rng(seed)

    def ids(*shape):
        return rng.choice([-1, 0, 1, 2, 31, 32, 39, VOCAB, 2**32 + 1], shape)

    prompts, outputs = ids(ROWS, 5), ids(ROWS, 4)
    history = History.from_tokens(prompts, outputs, VOCAB, window=window)
    texts = [[(t, False) for t in p] + [(t, True) for t in o] for p, o in zip(prompts, outputs, strict=True)]
    for step in steps:
        if step in ("mask", "indices"):
            rows, prompts = rng.random(ROWS) < 0.5, ids(ROWS, 5)
            history = history.reset(rows if step == "mask" else np.where(rows, np.arange(ROWS), -1), prompts)
            texts = [
                [(t, False) for t in p] if new else text for text, new, p in zip(texts, rows, prompts, strict=True)
            ]
        else:
            tokens = ids(ROWS) if step == "one" else ids(ROWS, step)
            history = history.append(tokens)
            texts = [text + [(t, True) for t in np.atleast_1d(new)] for text, new in zip(texts, tokens, strict=True)]
    check(jax.device_get(history), texts, window)


def test_lists_need_no_padding():
    history = History.from_tokens([[1, 2**32 + 3], np.array([4], np.uint8), []], [[], [5, 5], [6]], VOCAB)
    history = history.append([[7], [], [8, 9]]).reset([2, 2**32], [[10, 11], [12]]).reset([], np.zeros((0, 1)))
    check(history, [[(1, False), (7, True)], [(4, False), (5, True), (5, True)], [(10, False), (11, False)]], None)
    traced = jax.jit(lambda token: history.append([token, -1, token]))(13)
    assert traced.counts[:, 13].tolist() == [1, 0, 1]


@pytest.mark.parametrize("window", [None, 64])
def test_a_long_scan_keeps_its_shapes_and_counts(window):
    tokens = np.random.default_rng(0).integers(VOCAB, size=(8000, ROWS), dtype=np.int32)
    start = History.from_tokens([[]] * ROWS, None, VOCAB, window=window)
    history, _ = jax.lax.scan(lambda history, new: (history.append(new), None), start, tokens)
    check(history, [[(t, True) for t in column] for column in tokens.T.tolist()], window)


def come_and_go(history_class, array, window, seed, copies=1):
    """Requests are given slots, emit tokens through them, and are preempted and resumed. A call may name each
    slot `copies` times."""
    rng = np.random.default_rng(seed)

    def ids(*shape):
        return rng.choice([-1, 0, 1, 2, 31, 32, 39, VOCAB, 2**31 - 1], shape)

    history, texts = history_class.from_tokens(array(np.full((ROWS, 1), -1)), None, VOCAB, window=window), [[]] * ROWS
    for length in rng.choice([0, 0, 1, 1, 4, 32, 40, 300], 12):
        slots = rng.permutation([*range(ROWS)] * copies + [-1, -5, ROWS, 2**31 - 1])
        slots = slots[: rng.integers(1, 7) if copies == 1 else 8]
        prompts, tokens = ids(len(slots), 5), ids(len(slots), length or 4)
        if length:
            history = history.append(array(tokens[:, 0] if length == 1 else tokens), slots=array(slots))
        else:
            history = history.reset(array(slots), array(prompts), array(tokens))
        for slot, prompt, output in zip(slots, prompts, tokens, strict=True):
            if 0 <= slot < ROWS:
                texts[slot] = (texts[slot] if length else [(t, False) for t in prompt]) + [(t, True) for t in output]
    return history, texts


@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 6])
def test_slots_and_resumed_requests(window):
    for seed in range(3):
        history, texts = come_and_go(History, np.asarray, window, seed)
        check(jax.device_get(history), texts, window)


@pytest.mark.parametrize("window", [None, 6])
def test_rows_that_share_a_slot_take_effect_in_order(window):
    history, texts = come_and_go(History, lambda x: jax.device_put(x.astype(np.int32)), window, 0, copies=3)
    check(jax.device_get(history), texts, window)


def test_append_refuses_a_repeated_slot_on_the_host():
    with pytest.raises(ValueError, match="each slot at most once"):
        History.from_tokens([[]] * 3, None, VOCAB).append([1, 2, 3, 4], slots=[2, -1, -1, 2])
