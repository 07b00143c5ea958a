"""transformers' own `generate` on small random models, with the plug-in and without."""

import concurrent.futures
import copy
import doctest
import pickle
import threading

import pytest
import scipy.stats

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.0")
tokenizers = pytest.importorskip("tokenizers")

import jsampler.engines.transformers as plug_in
import jsampler.torch as jt
from jsampler.engines.transformers import disable, enable

pytestmark = pytest.mark.thorough

VOCAB = 300
OPTIONS = dict(max_new_tokens=6, temperature=0.8, top_k=20, top_p=0.9, do_sample=True)
WITH_SCORES = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)


def random_model(device, seed, layers=1):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=32, num_hidden_layers=layers, num_attention_heads=2,
        initializer_range=0.5, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).to(device).eval()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.kernels)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return request.param


@pytest.fixture
def stock(device):
    return random_model(device, 0)


@pytest.fixture
def model(stock):
    return enabled(stock)


@pytest.fixture
def prompt(device):
    return torch.tensor([[5, 6], [7, 8]], device=device)


@pytest.fixture(scope="module")
def tokenizer():
    """Token n is the nth character from U+4E00."""
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(0x4E00 + n): n for n in range(VOCAB - 6)} | letters(), merges=[])
    )
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token=chr(0x4E00), padding_side="left")


def letters():
    """transformers' stop strings put "abcdef" before each token to read it."""
    return {letter: VOCAB - 6 + n for n, letter in enumerate("abcdef")}


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens, self.ended = [], False

    def put(self, value):
        self.tokens += value.flatten().tolist()

    def end(self):
        self.ended = True


def enabled(stock):
    model = copy.deepcopy(stock)
    enable(model)
    return model


def write(model, prompt, **options):
    return model.generate(prompt, **{**OPTIONS, "attention_mask": (prompt != 0).long(), **options})


def assert_scores_are_stock(stock, ours, run, monkeypatch):
    """Makes the stock loop take our tokens. At each step it must have our scores, and we must have drawn from them."""
    drawn = []
    sample = jt.sample

    def record(*args, **kwargs):
        drawn.append(sample(*args, **kwargs))
        return drawn[-1]

    with monkeypatch.context() as patch:
        patch.setattr(jt, "sample", record)
        output = run(ours, seed=[3, 4], **WITH_SCORES)
    with monkeypatch.context() as patch:
        steps = iter(drawn)
        patch.setattr(torch, "multinomial", lambda *_, **__: next(steps).tokens[:, None])
        expected = run(stock, **WITH_SCORES)
    for field in ("sequences", "scores", "logits"):
        torch.testing.assert_close(output[field], expected[field], rtol=1e-4, atol=1e-4)
    for result, scores in zip(drawn, expected.scores, strict=False):
        assert scores.gather(1, result.tokens[:, None]).isfinite().all()
    return torch.stack([result.tokens for result in drawn], 1)


def test_the_four_warpers_are_fused_and_token_n_is_drawn_at_position_n(model, prompt, monkeypatch):
    for name in ("Temperature", "TopK", "TopP", "MinP"):
        monkeypatch.setattr(getattr(transformers, f"{name}LogitsWarper"), "__call__", None)
    monkeypatch.setattr(torch, "multinomial", None)
    text, seeds = prompt, torch.tensor([4, 9], device=prompt.device)
    params = jt.SamplingParams(0.8, 20, 0.9, 0.1)
    for position in range(6):
        result = jt.sample(seeds, model(text).logits[:, -1].detach(), params, position=position, order="transformers")
        text = torch.cat([text, result.tokens[:, None]], 1)
    assert torch.equal(write(model, prompt, min_p=0.1, seed=[4, 9]), text)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(temperature=3.0, top_p=0.8, min_p=0.2),
        dict(temperature=1e-6),
        dict(top_k=None, top_p=1.0, temperature=1.0),
        dict(top_p=0.0),
        dict(temperature=3.0, typical_p=0.5),
        dict(temperature=3.0, epsilon_cutoff=0.04, eta_cutoff=0.05),
        dict(temperature=3.0, top_h=0.6),
        dict(renormalize_logits=True),
        dict(repetition_penalty=1.7, no_repeat_ngram_size=2, suppress_tokens=list(range(100, 200))),
        dict(eos_token_id=list(range(150, VOCAB)), min_new_tokens=3),
        dict(guidance_scale=2.0),
        dict(watermarking_config=transformers.WatermarkingConfig(bias=3.0)),
        dict(logits_processor=[transformers.TopKLogitsWarper(3, min_tokens_to_keep=5)], top_p=1.0),
        dict(logits_processor=[transformers.TopPLogitsWarper(0.1, filter_value=-9.0)]),
        dict(num_return_sequences=3),
    ],
    ids=" ".join,
)
def test_every_option_gives_the_stock_scores(stock, model, prompt, options, monkeypatch):
    assert_scores_are_stock(stock, model, lambda x, **more: write(x, prompt, **options, **more), monkeypatch)
    returned = write(model, prompt, seed=1, **options, **WITH_SCORES)
    assert torch.equal(write(model, prompt, seed=1, **options), returned.sequences)


def test_a_models_own_settings_apply_once_and_stay_as_they_were(stock, prompt, monkeypatch):
    stock.generation_config.update(do_sample=True, temperature=2.0, top_k=250, repetition_penalty=1.5)
    model = enabled(stock)
    config = transformers.GenerationConfig(do_sample=True, max_new_tokens=20)

    def run(model, seed=None, **fields):
        config.update(**fields)
        return model.generate(prompt, config, **({} if seed is None else {"seed": seed}))

    assert_scores_are_stock(stock, model, run, monkeypatch)
    assert config.do_sample and model.generation_config == stock.generation_config


def test_draws_have_the_stock_probabilities(stock, model, prompt):
    """Its false-alarm rate is 1e-4, and it tells transformers' order of the filters from vLLM's."""
    options = dict(max_new_tokens=1, temperature=3.0, top_k=40, top_p=0.8, min_p=0.2)
    first = write(stock, prompt[:1], **options, **WITH_SCORES)
    tokens = write(model, prompt[:1], **options, seed=0, num_return_sequences=4096)[:, -1]
    counts = tokens.bincount(minlength=VOCAB).cpu()

    def fits(scores):
        probs = scores[0].double().softmax(-1).cpu()
        kept = probs > 0
        return not counts[~kept].any() and scipy.stats.chisquare(counts[kept], 4096 * probs[kept]).pvalue > 1e-4

    assert fits(first.scores[0])
    assert not fits(first.scores[0] * 1.5)
    assert not fits(jt.process_logits(first.logits[0], jt.SamplingParams(3.0, 40, 0.8, 0.2), order="vllm"))


def test_a_watermark_is_as_strong_as_stock(stock, model, prompt, device):
    config = transformers.WatermarkingConfig(bias=100.0)
    marker = config.construct_processor(VOCAB, device)
    for text in (write(x, prompt[:1], max_new_tokens=40, top_k=100, top_p=1.0, watermarking_config=config)[0]
                 for x in (stock, model)):  # fmt: skip
        assert sum(text[n] in marker._get_greenlist_ids(text[:n]) for n in range(2, 42)) == 40


@pytest.mark.parametrize(
    "options",
    [
        dict(do_sample=False, repetition_penalty=1.5),
        dict(do_sample=False, num_beams=3),
        dict(do_sample=True, num_beams=3, top_k=20),
    ],
    ids=["greedy", "beams", "sampled beams"],
)
def test_greedy_and_beam_search_are_stock(stock, model, prompt, options):
    def run(model):
        torch.manual_seed(1)
        output = model.generate(prompt, max_new_tokens=8, **options, **WITH_SCORES)
        return output.sequences, output.scores

    torch.testing.assert_close(run(model), run(stock), rtol=0, atol=0)


def test_a_seeded_prompt_has_the_same_text_alone_and_padded_in_a_batch(model, device):
    batch = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8]], device=device)
    alone = write(model, batch[1:, 2:], seed=2**64 - 1, temperature=3.0)[0]
    for seed in ([11, 2**64 - 1], (11, -1), torch.tensor([11, -1]), torch.tensor([11, -1]).numpy()):
        assert torch.equal(write(model, batch, seed=seed, temperature=3.0)[1, 2:], alone)


@pytest.mark.parametrize("seed", [None, 5, [5, 6], [5, 6, 7, 8]], ids=str)
def test_every_row_and_step_has_fresh_noise_even_after_a_prompt_of_padding(model, prompt, seed):
    torch.nn.init.zeros_(model.lm_head.weight)
    tokens = write(model, 0 * prompt, top_k=0, top_p=1.0, num_return_sequences=2, seed=seed)[:, 2:]
    assert tokens.unique().numel() > 18  # Of 24. Noise shared by two rows would leave 18 at most.


def test_without_a_seed_pytorchs_generator_decides(model, prompt):
    transformers.set_seed(1)
    first, second = (write(model, prompt, temperature=3.0).tolist() for _ in range(2))
    transformers.set_seed(1)
    assert write(model, prompt, temperature=3.0).tolist() == first != second


@pytest.mark.parametrize("extra", [{}, dict(typical_p=0.9, repetition_penalty=1.2)], ids=["fused", "not fused"])
@pytest.mark.parametrize("helper", ["other model", "enabled copy", "prompt lookup", "early exit"])
def test_an_assistant_changes_no_token_and_no_score(prompt, device, helper, extra):
    stock = random_model(device, 0, layers=2)
    model = enabled(stock)
    assistant = {
        "other model": dict(assistant_model=random_model(device, 1)),
        "enabled copy": dict(assistant_model=enabled(stock)),
        "prompt lookup": dict(prompt_lookup_num_tokens=3),
        "early exit": dict(assistant_early_exit=1),
    }[helper]
    options = dict(extra, seed=4, max_new_tokens=12, temperature=2.0, suppress_tokens=list(range(12, VOCAB)))
    alone = write(model, prompt[:1], **options, **WITH_SCORES)
    helped = write(model, prompt[:1], **options, **WITH_SCORES, **assistant)
    assert torch.equal(helped.sequences, alone.sequences)
    torch.testing.assert_close(helped.scores, alone.scores, rtol=1e-3, atol=1e-3)


def test_an_assistant_that_equals_the_model_has_every_draft_accepted(stock, model, prompt):
    stock.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    write(model, prompt[:1], seed=4, temperature=3.0, max_new_tokens=12, assistant_model=stock)
    assert len(passes) == 2


def test_streamers_stop_strings_and_pipelines(model, prompt, tokenizer, device):
    streamer = Collector()
    text = write(model, prompt[:1], seed=4, streamer=streamer)[0].tolist()
    assert (streamer.tokens, streamer.ended) == (text, True)
    stopped = write(model, prompt[:1], seed=4, stop_strings=tokenizer.decode(text[3:5]), tokenizer=tokenizer)
    assert stopped[0].tolist() == text[:5]
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=device)
    start = tokenizer.decode(text[:2])
    assert pipeline(start, seed=4, **OPTIONS)[0]["generated_text"] == tokenizer.decode(text)
    answers = pipeline([start] * 4, **{**OPTIONS, "temperature": 3.0})
    assert len({answer[0]["generated_text"] for answer in answers}) == 4


def test_a_stopping_criterion_sees_the_real_scores(model, prompt):
    seen = []

    def watch(ids, scores):
        seen.append(scores[-1].isfinite().sum(1).tolist())
        return False

    write(model, prompt, top_p=1.0, stopping_criteria=[watch], **WITH_SCORES)
    assert seen == [[20, 20]] * 6


def test_an_encoder_decoder(prompt, device, monkeypatch):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCAB, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    stock = transformers.T5ForConditionalGeneration(config).to(device).eval()
    assert_scores_are_stock(stock, enabled(stock), lambda x, **more: write(x, prompt, **more), monkeypatch)


@pytest.mark.filterwarnings("ignore:RNN module weights")  # cuDNN says so of an LSTM that was copied.
def test_musicgen_with_guidance(prompt, device, monkeypatch):
    torch.manual_seed(0)
    config = transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(vocab_size=VOCAB, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2),
        audio_encoder=transformers.EncodecConfig(
            hidden_size=8, num_filters=2, codebook_size=VOCAB + 212, upsampling_ratios=[2, 2], num_lstm_layers=1,
            target_bandwidths=[240.0],
        ),
        decoder=transformers.MusicgenDecoderConfig(
            vocab_size=VOCAB, hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2, num_codebooks=2,
            pad_token_id=VOCAB, bos_token_id=VOCAB, decoder_start_token_id=VOCAB,
        ),
    )  # fmt: skip
    stock = transformers.MusicgenForConditionalGeneration(config).to(device).eval()
    stock.generation_config.update(pad_token_id=VOCAB, bos_token_id=VOCAB, decoder_start_token_id=VOCAB)

    def run(model, **more):
        return write(model, prompt, guidance_scale=3.0, **more)

    codes = assert_scores_are_stock(stock, enabled(stock), run, monkeypatch)
    assert codes.shape[0] == 4 and codes.unique().numel() > 12


def test_each_loop_of_a_call_has_fresh_noise(stock, prompt):
    class Twice(type(stock)):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs).tolist(), super().generate(*args, **kwargs).tolist()

    stock.__class__ = Twice
    first, second = write(enabled(stock), prompt, seed=1, temperature=3.0)
    assert first != second


def test_a_copy_has_its_own_weights_and_switch(model, stock, prompt):
    text = write(model, prompt, seed=4)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.nn.init.zeros_(model.lm_head.weight)
    disable(model)
    assert vars(model).keys() == vars(stock).keys()
    with pytest.raises(ValueError, match=r"not used by the model.*seed"):
        write(model, prompt, seed=4)
    for other in copies:
        assert torch.equal(write(other, prompt, seed=4), text)


def test_a_saved_model_is_the_stock_one(model, stock, prompt, tmp_path):
    write(model, prompt, seed=4)
    for name, saved in {"ours": model, "stock": stock}.items():
        saved.save_pretrained(tmp_path / name)
    ours, theirs = ({x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("ours", "stock"))
    assert ours == theirs


def test_a_wrapper_enables_the_model_inside(model, stock, prompt):
    wrapper = torch.compile(stock, backend="eager")
    enable(wrapper)
    enable(wrapper)
    assert torch.equal(write(wrapper, prompt, seed=4), write(model, prompt, seed=4))


def test_concurrent_calls_keep_their_seeds_and_settings(model, prompt):
    calls = [dict(seed=1, temperature=3.0), dict(seed=2, temperature=3.0), dict(seed=2, top_k=2)]
    expected = [write(model, prompt, **call).tolist() for call in calls]
    barrier = threading.Barrier(len(calls), timeout=60)

    def in_step(ids, scores):
        barrier.wait()
        return scores

    def run(call):
        return write(model, prompt, logits_processor=[in_step], **call).tolist()

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        assert list(pool.map(run, calls)) == expected


def test_a_flagged_row_warns_and_harms_no_other(model, prompt):
    def spoil(ids, scores):
        scores[0, 9] = torch.nan if ids.shape[1] == 7 else scores[0, 9]
        return scores

    with pytest.warns(RuntimeWarning, match="of output token 5: row 0 is NON_FINITE$"):
        flagged = write(model, prompt, seed=4, logits_processor=[spoil])
    assert torch.equal(flagged[1], write(model, prompt, seed=4)[1])


def test_other_samplers_say_that_they_do_not_use_jsampler(model, stock, prompt):
    with pytest.raises(UserWarning, match=r"generate_batch.*does not use jsampler"):  # The tests make warnings errors.
        model.generate_batch(prompt.tolist(), transformers.GenerationConfig(**OPTIONS))
    loop = transformers.GenerationMixin._sample
    torch.manual_seed(1)
    expected = write(stock, prompt, custom_generate=loop)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match=r"custom_generate.*does not use jsampler"):
        assert torch.equal(write(model, prompt, custom_generate=loop), expected)


def test_what_it_cannot_do_is_refused_by_name(model, stock, prompt):
    with pytest.raises(ValueError, match="one for each of the 2 texts, got 3"):
        write(model, prompt, seed=[1, 2, 3])
    with pytest.raises(TypeError, match="seed must be an integer"):
        write(model, prompt, seed=1.5)
    with pytest.raises(ValueError, match=r"beam search.*set_seed"):
        write(model, prompt, seed=1, num_beams=2)
    with pytest.raises(ValueError, match=r"custom_generate.*set_seed"):
        write(model, prompt, seed=1, custom_generate=transformers.GenerationMixin._sample)
    with pytest.raises(TypeError, match="a transformers model that can generate, got LlamaModel"):
        enable(stock.model)
    stock.generate = lambda: None
    with pytest.raises(ValueError, match="generate has been replaced"):
        enable(stock)
    stock.__class__ = type("Speaker", (type(stock),), {"_sample": lambda self: None})
    with pytest.raises(ValueError, match="Speaker has a decoding loop of its own"):
        enable(stock)


@pytest.mark.parametrize("name", ["LogitsProcessor", "Generate"])
def test_a_removed_hook_gives_the_upgrade_step(name):
    for use in (f"jt.{name}", f"from jsampler.torch import {name}"):
        with pytest.raises(ImportError, match=r"jsampler\.engines\.transformers\.enable\(model\)"):
            exec(use)


def test_the_docstrings_run():
    result = doctest.testmod(plug_in)
    assert result.attempted and not result.failed


def test_the_policy_gradient_example_starts_at_a_ratio_of_one(stock, prompt):
    from examples import policy_gradient

    rollouts = policy_gradient.roll_out(stock, prompt, 6, seed=0)
    first, second = policy_gradient.train(stock, rollouts, torch.arange(2.0, device=prompt.device), steps=2)
    assert first["farthest from 1"] < 1e-4 and 0.9 < first["ratio without the kept set"] < 0.99
    assert second["gain"] > first["gain"]


def test_the_example_decodes_the_same_text_from_hidden_states(stock, prompt):
    from examples import from_hidden

    assert torch.equal(*from_hidden.both_ways(stock, prompt, 6, seed=0))
