"""The helpers in PyTorch's own operations: whatever PyTorch's settings, under its transforms, and without JAX."""

import contextlib
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import jsampler
from tests.cases import capture, thorough

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

VOCAB = 40


def arguments(seed, device="cpu"):
    rng = np.random.default_rng(seed)
    text, flags, logits = rng.integers(-1, 3, (2, 8)), rng.random((2, VOCAB)) < 0.8, rng.random((5, VOCAB), "f4")
    return [torch.tensor(x, device=device) for x in (text, flags, logits.astype("f2"), np.array([seed % 2 + 1, 3]))]


def every_helper(text, flags, logits, ends, api=jt):
    """Arrays and Python numbers alone, as a graph needs them."""
    drafts, words, bits = text[:, :2], text.reshape(2, 4, 2), api.pack_mask(flags)
    return [
        bits,
        api.unpack_mask(bits, VOCAB),
        api.allowed_ids_mask(text, VOCAB, mask=bits),
        api.bad_words_mask(text, words, VOCAB, mask=flags, draft_tokens=drafts),
        api.min_length_mask(ends, 3, text, VOCAB, mask=bits),
        api.no_repeat_ngram_mask(text, 2, VOCAB, mask=bits, draft_tokens=drafts, window=6, exempt_ids=text[:, :1]),
        api.dry_bias(text, VOCAB, multiplier=0.8, base=1.01, allowed_length=1, draft_tokens=drafts),
        api.dry_bias(text, VOCAB, multiplier=1, allowed_length=1, breakers=words[:, :1], window=ends + 4),
        *api.unflatten_drafts(logits, text[0, :3], ends, 2, draft_probs=logits[:3]),
        api.unflatten_drafts(logits[:3], text[0, :3], ends, 2, bonus_logits=logits[3:]).target_logits,
    ]


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.thorough
def test_they_give_what_jax_gives():
    given = arguments(0)
    for ours, theirs in zip(every_helper(*given), every_helper(*[x.numpy() for x in given], jsampler), strict=True):
        np.testing.assert_allclose(ours.numpy().astype("f8"), np.asarray(theirs, "f8"), rtol=2e-7)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "meta": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_setting_of_pytorch_changes_a_result(setting):
    def results():
        listed = jt.dry_bias(
            [[1, 2, 1]], VOCAB, multiplier=[0.8], base=np.float64(1.01), allowed_length=1, device="cpu"
        )
        return [*every_helper(*given), listed]

    given = arguments(0)
    with SETTINGS[setting]():
        ours = results()
    assert_equal(ours, results())
    assert ours[-1][0, 2] == np.float32(-0.8)


@pytest.mark.parametrize("setting", thorough(*SETTINGS))
def test_no_setting_of_pytorch_changes_the_redraw_or_the_noise(setting):
    def results():
        drawn = jt.sample_with_redraw(7, logits[:2], text, position=ends).tokens
        return drawn, jt.redraw_logits(logits[:2], text), jt.exponential_noise(ends, (2, VOCAB), position=1)

    text, _, logits, ends = arguments(0)
    with SETTINGS[setting]():
        ours = results()
    assert_equal(ours, results())


def test_vmap():
    slices = [arguments(0), arguments(1)]
    mapped = torch.func.vmap(every_helper)(*map(torch.stack, zip(*slices, strict=True)))
    assert_equal(mapped, [torch.stack(x) for x in zip(*[every_helper(*given) for given in slices], strict=True)])


@pytest.mark.thorough
def test_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(every_helper, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(*arguments(0)), every_helper(*arguments(0)))


def test_they_never_read_a_value():
    """Meta tensors have none, so a call that would wait for a GPU fails."""
    assert [x.shape for x in every_helper(*arguments(0, "meta"))] == [x.shape for x in every_helper(*arguments(0))]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_batch_or_text_bans_nothing(shape):
    text, everything = torch.zeros(shape, dtype=torch.int64), torch.ones(shape[0], VOCAB, dtype=torch.bool)
    mask = jt.allowed_ids_mask(text, VOCAB, mask=jt.pack_mask(everything))
    mask = jt.bad_words_mask(text, [], VOCAB, mask=jt.min_length_mask(0, 1, text, VOCAB, mask=mask))
    mask = jt.no_repeat_ngram_mask(text, 2, VOCAB, mask=mask, exempt_ids=[])
    assert torch.equal(jt.unpack_mask(mask, VOCAB), everything)
    assert torch.equal(jt.dry_bias(text, VOCAB, multiplier=1, breakers=[[1, 2]]), torch.zeros(shape[0], VOCAB))


def test_two_devices_are_refused():
    text, flags, _, _ = arguments(0)
    with pytest.raises(ValueError, match="mask is on meta, but the call is on cpu"):
        jt.allowed_ids_mask(text, VOCAB, mask=flags.to("meta"))


def test_totals_that_are_out_of_range_harm_no_other_request():
    text, _, logits, _ = arguments(0)
    padded = jt.unflatten_drafts(logits, text[0, :3], torch.tensor([1, 99]), 2, draft_probs=logits[:3])
    assert torch.equal(padded.target_logits[0, :2], logits[:2]) and padded.num_drafts.tolist() == [1, 98]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
def test_a_cuda_graph_replays_them_on_new_values():
    given = arguments(0, "cuda")
    every_helper(*given)
    with capture(graph := torch.cuda.CUDAGraph()):
        results = every_helper(*given)
    for old, new in zip(given, arguments(1), strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close([x.cpu() for x in results], every_helper(*arguments(1)))


WITHOUT_JAX = """
import jax, jsampler.torch as jt
from tests.torch.test_helpers import arguments, every_helper

every_helper(*arguments(0))
jt.bad_words_mask([[1], [2, 3]], [[1, 2]], 40, mask=jt.pack_mask([True] * 40))
jt.dry_bias([[1], [2, 3]], 40, multiplier=[1, 2], breakers=[[1, 2]])
jt.unflatten_drafts([[0.0], [1.0]], [7], [1], 1)
jax.config.update("jax_num_cpu_devices", 3)  # It raises once a back end has started.
assert jax.device_count("cpu") == 3
"""


@pytest.mark.thorough
def test_they_start_no_jax_back_end():
    root = pathlib.Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", WITHOUT_JAX], env={**os.environ, "PYTHONPATH": str(root)}, check=True)
