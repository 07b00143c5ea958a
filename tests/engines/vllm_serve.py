"""Starts one vLLM engine on the CPU and saves what it writes: `python -m tests.engines.vllm_serve OUT OPTIONS`."""

import json
import os
import pathlib
import sys

from tests.engines import vllm_on_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
PROMPT = "One two three four. One two three four. One two"
GREEDY = {
    "plain": dict(logprobs=3),
    "penalties": dict(repetition_penalty=1.8, frequency_penalty=0.5, presence_penalty=0.5, logprobs=3),
    "bias": dict(logit_bias={1296: -50.0}),
    "allowed ids": dict(allowed_token_ids=[260, 284, 351]),
    "bad words": dict(bad_words=["three four"]),
    "min_tokens": dict(min_tokens=4, stop_token_ids=[30]),
}


def main(out, options):
    vllm_on_cpu.install()
    import huggingface_hub
    import jax
    import vllm
    from vllm.sampling_params import StructuredOutputsParams

    (folder,) = {os.path.dirname(huggingface_hub.hf_hub_download(MODEL, name)) for name in FILES}
    engine = vllm.LLM(
        folder, dtype="float32", max_model_len=64, max_num_seqs=4, enforce_eager=True,
        kv_cache_memory_bytes=2**27, compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False}, **options,
    )  # fmt: skip
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))

    def write(*requests):
        params = [vllm.SamplingParams(max_tokens=6, **request) for request in requests]
        outputs = [answer.outputs[0] for answer in engine.generate([PROMPT] * len(params), params, use_tqdm=False)]
        return [
            {
                "text": output.text,
                "tokens": list(output.token_ids),
                "logprobs": [
                    sorted((id, entry.logprob) for id, entry in step.items()) for step in output.logprobs or ()
                ],
            }
            for output in outputs
        ]

    greedy = {**GREEDY, "choice": dict(structured_outputs=StructuredOutputsParams(choice=[" cats", " dogs"]))}
    seeded = dict(seed=5, temperature=1.5, top_k=50, top_p=0.95, repetition_penalty=1.1)
    results = {
        "greedy": dict(zip(greedy, write(*(dict(temperature=0, **row) for row in greedy.values())), strict=True))
    }
    if "worker_extension_cls" in options:
        results.update(alone=write(seeded), batch=write(dict(seeded, seed=6), seeded, dict(logit_bias={5: 1.0})))
        results.update(engine.collective_rpc("jsampler_stats")[0])
    results["compilations"] = sum(event.endswith("backend_compile_duration") for event in compiled)
    pathlib.Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
