"""Qwen3-TTS's own classes, small and randomly initialised, with the plug-in and without."""

import concurrent.futures
import importlib.util
import sys
import threading
import warnings
from unittest import mock

import pytest

pytestmark = pytest.mark.thorough
if not importlib.util.find_spec("qwen_tts"):
    pytest.skip("qwen-tts is not installed: .ci/engines runs these", allow_module_level=True)

with warnings.catch_warnings(action="ignore"):
    import torch
    import transformers  # It must not take the stand-ins below for the real package.

    # Only the 25 Hz audio tokenizer uses torchaudio, which does not load beside a CPU build of PyTorch.
    for name in ("torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules.setdefault(name, mock.MagicMock())

    import qwen_tts
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration

    import jsampler.torch as jt
    from jsampler.engines.qwen_tts import enable

CODEBOOKS = 4
TEXTS = [torch.arange(10, 22)[None], torch.arange(30, 45)[None], torch.arange(50, 61)[None]]


def small_model():
    layer = dict(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1,
        head_dim=16, num_code_groups=CODEBOOKS, initializer_range=0.3,
    )  # fmt: skip
    special = "eos_token", "think", "nothink", "think_bos", "think_eos", "pad", "bos"
    talker = dict(
        layer, code_predictor_config=layer, text_hidden_size=32, text_vocab_size=100, spk_id={}, codec_language_id={},
        rope_scaling=dict(rope_type="default", mrope_section=[4, 2, 2], interleaved=True),
        **{f"codec_{name}_id": 2100 + i for i, name in enumerate(special)},
    )  # fmt: skip
    torch.manual_seed(0)
    config = Qwen3TTSConfig(
        talker, tts_model_type="voice_design", tts_pad_token_id=1, tts_bos_token_id=2, tts_eos_token_id=3
    )
    return Qwen3TTSForConditionalGeneration(config).eval()


@pytest.fixture
def model():
    model = small_model()
    enable(model)
    return model


def speak(model, texts=TEXTS, **options):
    codes, _ = model.generate(input_ids=texts, languages=["auto"] * len(texts), **{"max_new_tokens": 6, **options})
    return [request.tolist() for request in codes]


def test_greedy_codes_are_stock(model):
    greedy = dict(do_sample=False, subtalker_dosample=False, repetition_penalty=1.5)
    expected = speak(small_model(), **greedy)
    assert speak(model, **greedy) == expected
    assert speak(model, top_k=1, subtalker_top_p=0.0, repetition_penalty=1.5) == expected


def test_a_seed_gives_the_same_codes_alone_and_in_a_batch(model):
    batch = speak(model, [*TEXTS, TEXTS[2]], seed=[5, 6, 7, 2**64 - 1])
    assert speak(model, TEXTS[2:], seed=7) == [batch[2]] != [batch[3]]


def test_without_a_seed_pytorchs_generator_decides(model):
    torch.manual_seed(1)
    first, second = speak(model), speak(model)
    torch.manual_seed(1)
    assert speak(model) == first != second


def test_every_frame_and_codebook_has_fresh_noise(model):
    for head in (model.talker.codec_head, *model.talker.code_predictor.lm_head):
        torch.nn.init.zeros_(head.weight)
    (frames,) = speak(model, TEXTS[:1], seed=1, top_k=0, subtalker_top_k=0, repetition_penalty=1.0)
    codes = [code for frame in frames for code in frame]
    assert len(codes) == 5 * CODEBOOKS
    assert len(set(codes)) >= len(codes) - 2  # Chance repeats a code or two. Shared noise would repeat 4 at least.


def test_each_part_draws_from_the_stock_set_with_its_own_settings(model, monkeypatch):
    scale, top_k, top_p = (getattr(transformers, f"{name}LogitsWarper") for name in ("Temperature", "TopK", "TopP"))
    stock = {3072: [scale(0.7), top_k(20), top_p(0.8)], 2048: [scale(1.3), top_k(9), top_p(0.6)]}
    sample, widths = jt.sample, []

    def compare(seeds, scores, params, **options):
        result = sample(seeds, scores, params, return_kept=True, **options)
        widths.append(scores.shape[1])
        for warper in stock[widths[-1]]:
            scores = warper(None, scores)
        assert torch.equal(jt.unpack_mask(result.kept, widths[-1]), scores.isfinite())
        return result

    monkeypatch.setattr(jt, "sample", compare)
    speak(
        model, temperature=0.7, top_k=20, top_p=0.8, subtalker_temperature=1.3, subtalker_top_k=9, subtalker_top_p=0.6
    )
    assert widths == [3072, 2048, 2048, 2048] * 5 + [3072]


def test_the_packages_wrapper_passes_the_seed_on(monkeypatch):
    wrapper = qwen_tts.Qwen3TTSModel(small_model(), lambda text, **_: {"input_ids": TEXTS[0]})
    decoder = type("Decoder", (), {"decode": lambda _, codes: ([row["audio_codes"].tolist() for row in codes], 0)})
    wrapper.model.speech_tokenizer = decoder()
    enable(wrapper)
    spoken = [wrapper.generate_voice_design("Hi", "", max_new_tokens=4, seed=seed)[0] for seed in (3, 3, 4)]
    assert spoken[0] == spoken[1] != spoken[2]


def test_concurrent_calls_keep_their_seeds_and_their_padding(model):
    calls = [(TEXTS[:2], [1, 2]), (TEXTS[1:], [3, 4])]

    def run(call):
        return speak(model, call[0], seed=call[1], non_streaming_mode=True)

    expected = list(map(run, calls))
    barrier = threading.Barrier(2, timeout=60)

    def in_step(*_):
        barrier.wait()

    model.talker.codec_head.register_forward_hook(in_step)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, calls)) == expected


def test_a_flagged_request_warns_and_harms_no_other(model):
    clean = speak(model, seed=4)

    def spoil(module, inputs, logits):
        logits[1, :, 5] = torch.nan

    model.talker.code_predictor.lm_head[1].register_forward_hook(spoil)
    with pytest.warns(RuntimeWarning, match=r"of frame \d: row 1 is NON_FINITE$"):
        assert speak(model, seed=4)[::2] == clean[::2]


def test_what_it_cannot_do_is_refused_by_name(model):
    with pytest.raises(ValueError, match="one for each of the 3 texts, got 2"):
        speak(model, seed=[1, 2])
    model.talker.code_predictor.generation_config.typical_p = 0.5
    with pytest.raises(ValueError, match="typical_p"):
        speak(model)
    model.talker.generation_config.watermarking_config = transformers.WatermarkingConfig()
    with pytest.raises(ValueError, match="watermarking_config"):
        speak(model)
    with pytest.raises(RuntimeError, match=r"tested with qwen-tts 0\.1\.1.*no attribute 'generate'"):
        enable(torch.nn.Linear(1, 1))
